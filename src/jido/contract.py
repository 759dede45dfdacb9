"""What every backend must do, as pytest tests that run it in real workers.

A backend's own tests are these, with a fixture that names it (see docs/backends.md):

    from jido.contract import *

    @pytest.fixture(scope="module")
    def backend():
        return "mine"
"""

import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import pytest

import jido
from jido.backends import plugins
from jido.dtypes import DEFAULT_DTYPES, DTYPES, native_on_cpu
from jido.harness.implementation import Implementation
from jido.harness.pool import Pool
from jido.harness.process import Failure, Worker
from jido.harness.reference import Workload
from jido.ops import DEFAULT_OPERATIONS, OPERATIONS, Problem
from jido.schema.result import Result
from jido.wire import Message

_LIMIT_S = 120
# Odd sizes and every variant, so that a wrong layout, mask or padding cannot hide.
SUITE = """
iterations = 2
warmup = 0
processes = 1
[[cases]]
bench = "matmul"
shape = "33x47x29"
sweep = { batch = [1, 3] }
[[cases]]
bench = "attention"
shape = "2x4x19x16"
sweep = { causal = [false, true], kv_heads = [4, 2], queries = [19, 5, 1] }
[[cases]]
bench = "attention"
shape = "1x2x1025x4"
[[cases]]
bench = "conv2d"
shape = ["2x5x11x14x7x3", "1x3x9x8x4x2"]
sweep = { stride = [1, 2] }
[[cases]]
bench = "conv2d"
shape = "2x6x11x14x4x3"
sweep = { groups = [1, 2], dilation = [2], padding = ["same", 0] }
[[cases]]
bench = "mlp"
shape = ["5x24x40x24", "5x24x40x17"]
[[cases]]
bench = ["softmax", "layernorm", "rmsnorm", "swiglu", "cross_entropy"]
shape = "19x37"
[[cases]]
bench = "rope"
shape = "2x3x19x10"
[[cases]]
bench = "embedding"
shape = "19x37x11"
"""
_HARD_SUITE = """
check_only = true
dtype = ["fp32", "fp16"]
[[cases]]
bench = ["softmax", "swiglu", "cross_entropy", "layernorm", "rmsnorm"]
shape = "19x37"
[[cases]]
bench = "attention"
shape = "2x4x19x16"
[[cases]]
bench = ["matmul", "conv2d"]
shape = ["33x470x29", "2x6x11x14x4x3"]
dtype = "int8"
"""
_RENAMED_OPERATIONS = """
from dataclasses import replace
from jido.ops import OPERATIONS
globals().update({name: replace(op, name="not_" + name) for name, op in OPERATIONS.items()})
"""


@pytest.fixture(scope="module")
def result(backend: str, tmp_path_factory: pytest.TempPathFactory) -> Result:
    suite = tmp_path_factory.mktemp("suite") / "contract.toml"
    suite.write_text(SUITE)
    return jido.run(suite=suite, backend=backend, device="cpu", save=False)


@pytest.fixture(scope="module")
def pool(backend: str) -> Iterator[Pool]:
    with Pool(jido.scan().machine.cpu, _LIMIT_S) as pool:
        pool.use_threads(1)
        yield pool


@pytest.fixture(scope="module")
def worker(backend: str, pool: Pool) -> Worker:
    return pool.worker(Implementation(backend, backend), 0)


def test_listing_it_imports_neither_its_framework_nor_its_adapter(backend: str) -> None:
    row = plugins.find(backend)
    script = "import sys; from jido.backends import BACKENDS; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not ({row.module, row.adapter, *row.helpers} - {"numpy"}).intersection(loaded)


def test_every_case_is_right_or_unsupported_with_a_reason(result: Result) -> None:
    assert len(result.results) == 32 * len(DEFAULT_DTYPES)
    for case in result.results:
        assert case.status in ("ok", "unsupported"), (case.case_id, case.reason)
        assert (case.reason is None) == (case.status == "ok"), case.case_id
    assert any(case.status == "ok" for case in result.results)


def test_every_ok_case_has_all_its_figures(result: Result) -> None:
    for case in (case for case in result.results if case.status == "ok"):
        timing, relative = case.timing, case.error.relative if case.error else None
        assert timing, case.case_id
        assert timing.ci95_s, case.case_id
        assert sum(len(entry.samples_s) for entry in timing.rounds) == 2
        assert timing.ci95_s[0] <= timing.median_s <= timing.p95_s <= timing.p99_s
        assert (case.tflops or 0) > 0 or case.op == "embedding", case.case_id
        # Only Linux has a peak that can be reset.
        assert (case.peak_memory_bytes or 0) > 0 or sys.platform != "linux", case.case_id
        assert relative is not None, case.case_id
        assert relative < DTYPES[str(case.dtype)].tolerance, case.case_id
        assert relative > 0 or case.op == "embedding", case.case_id


def test_fp32_is_really_fp32(result: Result) -> None:
    for case in result.results:
        if case.error and case.dtype == "fp32":
            assert (case.compute_dtype, case.emulated) == ("fp32", False), case.case_id
            assert (case.error.relative or 0) < 2e-6, case.case_id


def test_a_dtype_that_the_cpu_lacks_is_never_called_native(result: Result) -> None:
    native = native_on_cpu(result.machine.cpu.flags or ()) or DTYPES
    for case in result.results:
        if case.status == "ok" and case.dtype not in native:
            assert (case.compute_dtype, case.emulated) == ("fp32", True), case.case_id


def test_hard_inputs_and_int8_are_right_or_unsupported(backend: str, tmp_path: Path) -> None:
    (suite := tmp_path / "hard.toml").write_text(_HARD_SUITE)
    for case in jido.run(suite=suite, backend=backend, device="cpu", save=False).results:
        assert case.status in ("ok", "unsupported"), (case.case_id, case.reason)


def test_the_imported_version_is_the_installed_one(result: Result, backend: str) -> None:
    imported, listed = (each.environment.backends[backend] for each in (result, jido.scan()))
    assert imported.available
    assert imported.version
    assert imported.version.split("+")[0] == str(listed.version).split("+")[0]


def test_one_thread_means_one_core_and_the_work_is_waited_for(worker: Worker, pool: Pool) -> None:
    problem = Problem(OPERATIONS["matmul"], (1024, 1024, 1024), "fp32")
    worker.ask(Workload(pool.references, problem).preparing(), _LIMIT_S)
    cpu_s, start = worker.cpu_s(), time.perf_counter()
    request = Message("time_block", {"samples": 10, "calls": 1, "settle_s": 0})
    samples = worker.ask(request, _LIMIT_S).fields["samples_s"]
    assert (worker.cpu_s() - cpu_s) / (time.perf_counter() - start) < 1.2
    # No core reaches 5 TFLOPS in fp32; an unawaited launch reads hundreds.
    assert problem.flops / min(samples) < 5e12


def test_an_unknown_operation_is_unsupported(worker: Worker, pool: Pool, tmp_path: Path) -> None:
    """Each has the operands of a known one, so an adapter that guesses would succeed."""
    (file := tmp_path / "renamed.py").write_text(_RENAMED_OPERATIONS)
    for name, op in DEFAULT_OPERATIONS.items():
        shape = tuple(map(int, op.shapes[0].split("x")))
        problem = Problem(replace(op, name=f"not_{name}"), shape, "fp32")
        request = Workload(pool.references, problem, str(file)).preparing()
        with pytest.raises(Failure) as raised:
            worker.ask(request, _LIMIT_S)
        assert raised.value.status == "unsupported", raised.value.reason
