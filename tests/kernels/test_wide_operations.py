"""Operations of the user's own, in all their forms, and the five example kernels."""

import re
import shlex

import pytest

import jido
from jido.analysis.rates import problem_of
from jido.config.options import make_settings
from jido.config.problems import make_tasks
from jido.server.audit import audit
from tests.support.rigs import ROOT

pytestmark = pytest.mark.slow

OPERATION = """
import numpy as np
from jido.ops import Operand, Operation

{code}

OP = Operation(
    name={name!r}, dims=("rows", "width"), shapes=("24x64",),
    flops=lambda rows, width: rows * width,
    operands=lambda rows, width: {operands}, reference=reference, {more}
)
"""
X = 'Operand("x", (rows, width))'


@pytest.fixture
def statuses(folder):
    def run(code, kernels="", operands=f"[{X}]", more="", name="mine", **options):
        source = OPERATION.format(code=code, name=name, operands=operands, more=more)
        (folder / "op.py").write_text(source)
        usual = {"backend": "none", "dtype": "fp32", "check_only": True, "save": False}
        specs = [f"op.py:{each}" for each in kernels.split()]
        run.result = jido.run(op="op.py", kernel=specs, **{**usual, **options})
        return {case.label: case.reason or case.status for case in run.result.results}

    return run


@pytest.mark.parametrize(
    "file", sorted((ROOT / "examples/kernels").glob("*.py")), ids=lambda f: f.stem
)
def test_the_examples_run_as_their_first_lines_say(file, cli):
    command = re.search(r"jido (run .*?)\n\"\"\"", file.read_text(), re.DOTALL)[1]
    arguments = [each.replace("examples/", f"{ROOT}/examples/") for each in shlex.split(command)]
    cli(*arguments, "--iterations=2", "--processes=1", "-o", "a.json")
    own = [
        case for case in jido.load("a.json").results if case.backend not in jido.backends.BACKENDS
    ]
    assert own
    assert all(case.timing for case in own), [case.reason for case in own]


def test_several_outputs_and_operands_of_every_kind(statuses):
    code = """
def reference(x, ids, mask, ends):
    assert (ids.dtype, mask.dtype) == (np.int64, bool) and (np.diff(ends) >= 0).all()
    return np.where(mask, x, 0)[ids] + ends, x.argmax(axis=1)
def right(x, ids, mask, ends):
    assert (ids.dtype, mask.dtype, ends.dtype) == (np.int32, bool, np.float32)
    return [(x * mask)[ids] + ends, x.argmax(axis=1)]
def on_jax(x, ids, mask, ends): return (x * mask)[ids] + ends, x.argmax(axis=1)
def on_torch(x, ids, mask, ends): return (x * mask)[ids] + ends, x.argmax(1)
def wrong_index(*operands): return right(*operands)[0], right(*operands)[1] + 1
def only_one(*operands): return right(*operands)[0]
"""
    operands = f"""[{X}, Operand("ids", (9,), dtype="int32", high=rows),
        Operand("mask", (width,), dtype="bool"),
        Operand("ends", (width,), generate=lambda chance: np.sort(chance.random(width)))]"""
    found = statuses(code, "right on_jax@jax on_torch@torch wrong_index only_one", operands)
    assert [found[name] for name in ("right", "on_jax", "on_torch")] == ["ok"] * 3
    assert found["wrong_index"].startswith("output 2: 24 of 24 whole numbers are wrong")
    assert found["only_one"] == "it returned 1 array, and the reference 2"


def test_an_operand_that_changes_in_place_is_put_back_and_checked(statuses):
    code = """
def reference(x, total): total += x
def right(x, total): total += x
def forgets(x, total): return total + x
def spoils_x(x, total): total += x; x += 1
"""
    operands = f'[{X}, Operand("total", (rows, width), in_place=True)]'
    found = statuses(
        code, "right forgets spoils_x", operands, check_only=False, budget=6, processes=1
    )
    assert found["right"] == "ok"
    assert statuses.result.results[0].timing
    assert found["forgets"].startswith("the operand total: relative error")
    assert "overwrote its operand x" in found["spoils_x"]


def test_a_tolerance_and_multiples_of_its_own(statuses):
    code = """
def reference(x): return x + 1
def rough(x):
    assert x.shape[1] % 16 == 0
    return (x + 1) * 1.001
def whole_tiles(x): return (x + 1) * (np.arange(len(x)) < len(x) // 8 * 8)[:, None]
"""
    assert "allows 3.0e-05" in statuses(code, "rough")["rough"]
    found = statuses(code, "rough whole_tiles", more='tolerance=2e-3, multiples={"width": 16}')
    assert found["rough"] == "ok"
    assert not statuses.result.results[0].warnings
    assert found["whole_tiles"].startswith("at the odd shape 37x304")
    with pytest.raises(jido.UsageError, match="width must be a multiple of 16"):
        statuses(code, "rough", more='multiples={"width": 16}', shape="8x24")


def test_a_failing_reference_is_named(statuses):
    code = "def reference(x): return x.reshape(24, -1)\ndef same(x): return x"
    assert statuses(code, "same", shape="5x5")["same"].startswith(
        "the reference failed: ValueError"
    )
    assert statuses(code, "same")["same"] == "ok"
    assert "the reference failed" in statuses.result.results[0].warnings[0].message
    with pytest.raises(jido.UsageError, match="the reference failed at 24x64: it returned NaN"):
        statuses("def reference(x): return np.log(x)", "reference")


SOFTMAX = """
def naive(x): return np.exp(x) / np.exp(x).sum(axis=1, keepdims=True)
def reference(x): return naive(x)
def stable(x): return naive(x - x.max(axis=1, keepdims=True))
def naive_loss(logits, labels): return -np.log(naive(logits)[np.arange(len(labels)), labels])
"""


def test_an_exponential_without_the_maximum_fails(statuses):
    found = statuses(SOFTMAX, "naive stable")
    assert found["stable"] == "ok"
    assert found["naive"].startswith("with x as large as 200")
    for bench, kernel in (("softmax", "naive"), ("cross_entropy", "naive_loss")):
        options = {
            "shape": "8x32",
            "dtype": "fp32",
            "backend": "none",
            "iterations": 2,
            "save": False,
        }
        (case,) = jido.run(bench=bench, kernel=f"op.py:{kernel}", **options).results
        assert (case.status, "subtract the maximum" in case.reason) == ("incorrect", True)


def test_a_users_operation_may_have_a_built_in_name(statuses):
    statuses(
        "def reference(x): return 2 * x",
        "reference",
        name="rmsnorm",
        check_only=False,
        iterations=2,
    )
    (case,) = statuses.result.results
    assert (case.op, case.status, problem_of(case)) == ("rmsnorm", "ok", None)
    case.built_in = None  # As in a file from before it was built in.
    assert audit(statuses.result).status == "matches"


def test_compiled_mode_applies_to_a_users_operation(statuses):
    code = """
def reference(x): return x + 1
def on_torch(x):
    import torch
    return x + (1 if torch.compiler.is_compiling() else 2)
def on_jax(x):
    import jax
    return x + (1 if isinstance(x, jax.core.Tracer) else 2)
"""
    more = 'implementations={"pytorch": on_torch, "jax": on_jax}'
    found = statuses(code, more=more, backend="pytorch,jax", mode="eager,compiled")
    assert [label for label, status in found.items() if status == "ok"] == [
        "pytorch:compiled",
        "jax",
    ]
    assert len(found) == 4
    with pytest.raises(jido.UsageError, match="cannot be the baseline: mine has no pytorch"):
        statuses(code, "reference", backend="pytorch", mode="compiled", baseline="pytorch:compiled")


BACKWARD_SUITE = """
backward = true
check_only = true
dtype = ["fp32", "bf16"]
[[cases]]
bench = ["matmul", "mlp", "embedding"]
shape = ["33x47x29", "5x24x40x17"]
[[cases]]
bench = "attention"
shape = "2x4x19x16"
sweep = { causal = [true], kv_heads = [2], queries = [19, 5] }
[[cases]]
bench = "conv2d"
shape = "2x6x11x14x4x3"
sweep = { stride = [1, 2] }
[[cases]]
bench = ["softmax", "layernorm", "rmsnorm", "swiglu", "cross_entropy", "rope"]
shape = ["19x37", "2x3x19x10"]
"""


def test_every_operation_has_a_right_backward_pass_on_three_backends(folder):
    (folder / "suite.toml").write_text(BACKWARD_SUITE)
    cases = jido.run(suite="suite.toml", save=False).results
    assert {case.backend for case in cases} == {"pytorch", "jax", "tensorflow"}
    assert {case.op for case in cases} == set(jido.ops.OPERATIONS)
    assert [(case.case_id, case.reason) for case in cases if case.status != "ok"] == []
    assert all(case.params["backward"] is True for case in cases)


def test_a_backward_pass_is_timed_alone_and_each_gradient_is_checked(statuses):
    code = """
import time, torch
def reference(x, gain): return np.tanh(x) * gain
class Right(torch.autograd.Function):
    @staticmethod
    def forward(context, x, gain):
        time.sleep(0.02)
        context.save_for_backward(x.tanh(), gain)
        return x.tanh() * gain
    @staticmethod
    def backward(context, dy):
        y, gain = context.saved_tensors
        return dy * gain * (1 - y * y), (dy * y).sum(0)
class WrongGain(Right):
    @staticmethod
    def backward(context, dy):
        y, gain = context.saved_tensors
        return dy * gain * (1 - y * y), (dy * y).mean(0)
"""
    operands = f'[{X}, Operand("gain", (width,), constant=True)]'
    options = {"backward": True, "check_only": False, "iterations": 4, "processes": 1}
    found = statuses(code, "Right WrongGain reference@numpy", operands, **options)
    assert found["Right"] == "ok"
    assert statuses.result.results[0].timing.median_s < 0.02  # Less than the forward pass sleeps.
    assert found["WrongGain"].startswith("the gradient of gain: relative error")
    assert found["reference"] == "numpy has no backward pass; add @pytorch to the kernel"


@pytest.mark.parametrize("mode", ["eager", "compiled"])
def test_backward_rows_survive_the_servers_audit(mode):
    options = {"shape": "32x48x16", "dtype": "fp32", "iterations": 4, "processes": 1, "save": False}
    result = jido.run(backward=True, mode=mode, **options)
    assert [case.status for case in result.results] == ["ok"] * 3
    for case in result.results:
        assert case.tflops * 1e12 * case.timing.median_s == pytest.approx(4 * 32 * 48 * 16)
    assert audit(result).status == "matches"


def test_int8_rows_are_exact_and_say_what_ran():
    options = {"shape": "64x256x48,1x16x9x9x8x3", "iterations": 2, "processes": 1, "save": False}
    result = jido.run(dtype="int8", **options)
    timed = [case for case in result.results if case.status != "unsupported"]
    assert {case.backend for case in timed} >= {"numpy", "pytorch", "onnxruntime", "jax"}
    for case in timed:
        assert (case.status, case.error.max_abs) == ("ok", 0), (case.case_id, case.reason)
        assert case.emulated == (case.compute_dtype == "int32")
    if "avx512_vnni" in result.machine.cpu.flags:
        native = {case.backend for case in timed if case.compute_dtype == "int8"}
        assert native >= {"pytorch", "onnxruntime", "openvino"}
    assert audit(result).status == "matches"


def test_the_default_stays_four_operations_and_a_shape_list_may_name_any(folder):
    def asked(**options):
        tasks = make_tasks(make_settings({"dtype": "fp32", **options}), 1)
        return list(dict.fromkeys((t.problem.op.name, *t.problem.params.items()) for t in tasks))

    assert asked() == [("matmul",), ("attention",), ("conv2d",), ("mlp",)]
    assert len(asked(bench="ALL")) == 11
    assert asked(shape="8x8x8") == [("matmul",)]
    (folder / "a.csv").write_text("tokens,width,m,k,n\n1,2,8,8,8\n")
    assert asked(shape="a.csv") == [("matmul",)]
    (folder / "b.csv").write_text("op,shape,padding\nsoftmax,8x8,\nconv2d,1x4x8x8x4x3,Valid\n")
    assert asked(shape="b.csv") == [("softmax",), ("conv2d", ("padding", 0))]
    with pytest.raises(jido.UsageError, match=r"groups \(3\) must divide"):
        asked(bench="conv2d", sweep="groups=3")


def test_a_kernel_that_refuses_numpy_gets_the_one_backend_named(folder):
    (folder / "k.py").write_text(
        "import numpy\ndef torchy(a, b): return a.mm(b)\n"
        "def plain(a, b):\n    assert type(a) is numpy.ndarray\n    return a @ b\n"
    )
    options = {"shape": "8x8x8", "dtype": "fp32", "check_only": True, "save": False}
    result = jido.run(kernel=["k.py:torchy", "k.py:plain"], backend="pytorch", **options)
    assert [case.status for case in result.results] == ["ok"] * 3
    assert [kernel.backend for kernel in result.settings.kernel] == ["pytorch", "numpy"]
    (case,) = jido.run(kernel="k.py:torchy", backend="none", **options).results
    assert "add @pytorch" in case.reason
