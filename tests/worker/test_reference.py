"""The reference worker's own parts: answers by PyTorch, answers in pieces, and shared buffers."""

import math
import os

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from jido.backends.adapter import Target
from jido.config.values import parse_shape
from jido.ops import OPERATIONS, Problem, gaps
from jido.ops.check import depends_on_inputs, judge
from jido.ops.draw import trial_of
from jido.ops.lookup import module_operation
from jido.worker import buffers, modules
from jido.worker.module_facts import describe
from jido.worker.torch_reference import DeviceOperation, TorchReference

VARIANTS = [
    ("matmul", "5x7x9", {"batch": 2}),
    ("matmul", "5x7x9", {"constant_b": True}),
    ("attention", "2x4x9x8", {}),
    ("attention", "2x4x9x8", {"causal": True, "kv_heads": 2, "queries": 5}),
    ("conv2d", "2x4x9x8x6x3", {"stride": 2, "groups": 2, "dilation": 2}),
    ("conv2d", "2x3x9x8x5x2", {}),
    ("mlp", "5x6x7x4", {}),
    ("rope", "2x3x5x8", {}),
    ("embedding", "20x7x3", {}),
    *((op, "19x9", {}) for op in ("softmax", "layernorm", "rmsnorm", "swiglu", "cross_entropy")),
]
MODULE = """
import torch
class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(16, 16)
    def forward(self, x, w):
        return {}
def get_inputs():
    return [torch.randn(64, 16), torch.randn({}, 16)]
"""


@pytest.fixture
def reference():
    threads = torch.get_num_threads()
    with torch.no_grad():
        yield TorchReference(Target("cpu", threads, None, "eager"))


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize(("op", "shape", "params"), VARIANTS)
def test_pytorchs_answers_are_numpys(reference, op, shape, params, backward):
    problem = Problem(OPERATIONS[op], parse_shape(shape), "bf16", params, backward)
    workload = DeviceOperation(reference, problem)
    first = workload.draw(None)
    trials = [first, workload.draw(first), *(trial for _, trial in workload.hard(first))]
    assert depends_on_inputs(*trials[:2])
    for trial in trials:
        authority = trial_of(problem, [each.numpy() for each in trial.operands])
        for own, right in zip(trial.answers, authority.answers, strict=True):
            assert own.name == right.name
            np.testing.assert_allclose(own.values.numpy(), right.values, rtol=1e-8, atol=1e-9)


@pytest.mark.parametrize("dtype", ["int8", "fp8_e4m3", "fp8_e5m2", "tf32"])
def test_products_in_the_other_dtypes_are_answered_too(reference, dtype):
    trial = DeviceOperation(reference, Problem(OPERATIONS["matmul"], (8, 32, 8), dtype)).draw(None)
    (authority,) = trial_of(trial.problem, [each.numpy() for each in trial.operands]).answers
    assert trial.answers[0].tolerance == authority.tolerance
    assert judge([torch.from_numpy(authority.values)], trial).fault is None


@pytest.mark.parametrize("most_answer_bytes", [1 << 30, 0])
@pytest.mark.parametrize(
    ("forward", "rows", "by_sample"),
    [
        ("self.layer(x) * w", 64, True),
        ("x @ w", 16, True),
        ("x.repeat(1, 4) @ w", 64, True),
        ("x.softmax(0) + w", 64, False),
        ("x + w * (1 + 1e-6 * len(x))", 64, False),
        ("x + 1e-6 * w.mean(0)", 64, True),
        ("x + w + 1e-6 * x.cumsum(0)", 64, False),
    ],
)
def test_a_large_batch_is_answered_in_pieces_if_its_samples_are_independent(
    reference, tmp_path, monkeypatch, forward, rows, by_sample, most_answer_bytes
):
    (file := tmp_path / "problem.py").write_text(MODULE.format(forward, rows))
    op = module_operation("problem", describe(str(file), 1 << 20))
    problem = Problem(op, (64, 16), "fp32")
    whole = modules.ModuleWorkload(reference, problem, 1 << 30).draw(None)
    monkeypatch.setattr(modules, "_HOST_PIECE", 64)
    workload = modules.ModuleWorkload(reference, problem, most_answer_bytes)
    first = workload.draw(None)
    recomputed = isinstance(first.answers[0].values, gaps.Recomputed)
    assert recomputed == (by_sample and not most_answer_bytes)
    right = whole.answers[0].values
    assert judge([right], first).relative < 1e-14
    assert depends_on_inputs(first, workload.draw(first))
    right[-1, -1] += 0.1
    assert judge([right], first).fault


@given(st.integers(1, 40), st.integers(0, 2**32 - 1), st.sampled_from([np.asarray, torch.asarray]))
def test_a_gap_is_the_same_in_pieces_and_in_either_library(size, seed, as_array):
    chance = np.random.default_rng(seed)
    expected, output = chance.standard_normal((2, size))
    unsure = chance.random(size) < 0.2
    masked = ~unsure & (chance.random(size) < 0.2)
    expected[masked], output[masked], output[unsure] = -math.inf, -math.inf, math.nan
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(gaps, "_HOST_PIECE", 7)
        found = gaps.gap(*map(as_array, (output, expected, unsure)))
    right, got = (each[~(unsure | masked)] for each in (expected, output))
    assert (found.elements, found.not_finite) == (len(right), 0)
    assert (found.error, found.size) == pytest.approx(
        tuple(map(np.linalg.norm, (got - right, right)))
    )
    assert found.max_abs == np.abs(got - right).max(initial=0)


def test_a_host_buffer_has_no_name_and_its_reader_cannot_change_it():
    before = os.listdir("/dev/shm")
    arrays = [np.arange(6.0).reshape(2, 3).T, np.array(True), np.zeros((0, 4), np.int8)]
    buffer, handle = buffers.allocate(buffers.HOST, list(map(buffers.form_of, arrays)))
    buffers.fill(buffer, arrays)
    buffers.Borrowed().arrays(handle)[0][:] = -1
    for values, shared in zip(arrays, buffers.Borrowed().arrays(handle), strict=True):
        np.testing.assert_array_equal(shared, values, strict=True)
    assert os.listdir("/dev/shm") == before


def test_buffers_are_files_where_there_is_no_proc(monkeypatch, tmp_path):
    monkeypatch.setattr(buffers.sys, "platform", "darwin")
    monkeypatch.setattr(buffers.tempfile, "tempdir", str(tmp_path))
    buffer, handle = buffers.allocate(buffers.HOST, [([3], "<f4")])
    buffers.fill(buffer, [np.ones(3, np.float32)])
    assert buffers.Borrowed().arrays(handle)[0].tolist() == [1, 1, 1]
    os.link(buffer.key, f"{buffer.key}-left-by-a-kill")
    del buffer
    buffers.remove_files(os.getpid())
    assert not list(tmp_path.iterdir())
