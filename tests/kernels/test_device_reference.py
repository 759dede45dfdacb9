"""Answers on the device, and CUDA IPC, on a stand-in GPU that PyTorch and JAX take for real."""

from collections import Counter

import pytest

import jido
from tests.support.rigs import DATA, ROOT

pytestmark = pytest.mark.slow

QUICK = ("--cuda", "--iterations=4", "--no-power", "--graph=off", "-o", "a.json")
MATMUL = ("--shape=48x64x32", "--dtype=fp32", "--backend=pytorch", "--processes=1")
KERNELS = """
import itertools, torch
calls, kept = itertools.count(), {}
def right(a, b): return a @ b
def on_the_host(a, b): return (a @ b).numpy()
def rarely_wrong(a, b): return a @ b + (next(calls) % 20 == 19)
def remembers(a, b): return kept.setdefault(a.shape, a @ b)
def spoils_its_operand(a, b): return (a @ b, b.zero_())[0]
def too_large(a, b): return torch.zeros(2000, 2000)
"""


@pytest.fixture
def run(cli, on_gpu, folder):
    def go(*arguments, code=0, **standin):
        variables = on_gpu(frameworks=True, **standin)
        done = cli("run", *QUICK, *arguments, env=variables, code=code)
        return jido.load("a.json").results, " ".join(done.stderr.split())

    return go


def test_both_frameworks_get_their_operands_from_the_device_in_every_layout(run):
    shapes = "--bench=matmul,attention,conv2d", "--shape=48x64x32,1x2x32x12,2x4x9x9x8x3"
    cases, said = run(*shapes, "--dtype=fp32,fp16", "--backend=pytorch,jax", "--processes=2")
    assert [(case.status, case.device) for case in cases] == [("ok", "cuda:0")] * 12
    assert all({each.process for each in case.timing.rounds} == {0, 1} for case in cases)
    assert "host" not in said


def test_the_workers_share_out_what_they_compile_ahead(run, folder):
    shapes = "--shape=48x64x32,32x64x48,40x64x40,64x16x64"
    cases, _ = run(shapes, "--dtype=fp32", "--backend=pytorch", "--processes=2", precompiles="by")
    assert [case.status for case in cases] == ["ok"] * 4
    assert list(Counter((folder / "by").read_text().split()).values()) == [2, 2]


def test_wrong_kernels_fail_on_the_device_as_on_the_host(run, folder):
    (folder / "k.py").write_text(KERNELS)
    expected = {
        "right": "",
        "on_the_host": "",
        "rarely_wrong": "right at first",
        "remembers": "on new operands",
        "spoils_its_operand": "overwrote its operand b",
        "too_large": "has shape (2000, 2000), not (48, 32)",
    }
    kernels = [f"--kernel=k.py:{name}@pytorch" for name in expected]
    cases, said = run(*MATMUL, "--backend=none", *kernels, code=2)
    for case in (each for each in cases if each.backend in expected):
        assert case.status == ("incorrect" if expected[case.backend] else "ok"), case.reason
        assert expected[case.backend] in (case.reason or "")
    assert "host" not in said.replace("on_the_host", "")


@pytest.mark.parametrize("passes", [(), ("--backward",)])
def test_a_module_is_answered_on_the_device(run, passes):
    problem, solution = (
        ROOT / f"examples/modules/{kind}/2_conv_block.py" for kind in ("problems", "solutions")
    )
    options = f"--op={problem}", f"--kernel={solution}:ModelNew", "--mode=eager", "--processes=1"
    cases, said = run(*options, "--backend=pytorch", *passes)
    assert [case.status for case in cases] == ["ok", "ok"]
    assert "host" not in said


def test_other_weights_inputs_and_sizes_are_answered_on_the_device(run):
    folder = DATA / "wrong_modules"
    options = f"--op={folder}", f"--kernel={folder}", "--backend=none", "--processes=1"
    cases, said = run(*options, code=2)
    found = {case.op: case for case in cases}
    assert found["norm_with_wrong_weights"].reason.startswith("with perturbed weights")
    assert found["never_negative"].reason.startswith("with signed, uneven inputs")
    assert "wrong_at_other_size" in [each.code for each in found["tail_left_out"].warnings]
    assert "host" not in said


@pytest.mark.parametrize("ipc", ["no_handle", "refused", "crash", "zeros"])
def test_ipc_that_fails_its_self_test_gives_way_to_the_hosts_buffers(run, ipc):
    (case,), said = run(*MATMUL, ipc=ipc)
    assert (case.status, case.error.relative < 1e-6) == ("ok", True)
    assert ("gets its operands through the host" in said) == (ipc != "no_handle")


def test_numpy_overrules_a_device_whose_float64_is_wrong(run):
    (case,), said = run(*MATMUL, bad_float64=1)
    assert case.status == "ok"
    assert "matmul is checked on the host" in said
    assert "differs between the device and NumPy" in said
