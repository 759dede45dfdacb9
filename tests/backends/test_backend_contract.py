"""jido's own backends pass the public contract, and have more kernels than it asks for."""

import os
import subprocess
import sys

import pytest

import jido
from jido.backends import ON_CPU, RUNNABLE
from jido.contract import *  # noqa: F403
from jido.ops import OPERATIONS
from tests.support.rigs import DATA, H100

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", params=ON_CPU)
def backend(request):
    return request.param


def test_only_bf16_and_what_ggml_lacks_may_be_unsupported(result, backend):
    for case in result.results:
        in_fp32_only = case.dtype == "fp16" and not OPERATIONS[case.op].products
        lacking = in_fp32_only or case.op == "cross_entropy" or "groups" in case.params
        excused = case.dtype == "bf16" or (backend == "llama.cpp" and lacking)
        assert case.status == "ok" or excused, (case.case_id, case.reason)


def test_numpy_and_onnxruntime_on_x86_always_widen(result, backend):
    on_x86 = result.machine.cpu.architecture == "x86_64"
    halves = [case for case in result.results if case.status == "ok" and case.dtype != "fp32"]
    assert halves
    if backend == "numpy" or (backend == "onnxruntime" and on_x86):
        assert {(case.compute_dtype, case.emulated) for case in halves} == {("fp32", True)}


def test_a_kernel_gets_its_backends_arrays_with_telemetry_off(monkeypatch):
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY")
    monkeypatch.setenv("CI", "the user's own")
    names = {"torch": "pytorch", "jax": "jax", "onnxruntime": "ort", "openvino": "openvino"}
    kernels = [f"{DATA}/kernels.py:on_{name}@{backend}" for name, backend in names.items()]
    kernels.append(f"{DATA}/kernels.py:telemetry_is_off")
    found = jido.run(
        shape="32x48x16", dtype="fp32", backend="none", kernel=kernels, check_only=True, save=False
    )
    assert [(case.status, case.reason) for case in found.results] == [("ok", None)] * 5


BUILD_UNKNOWN = """
import dataclasses, importlib, sys, pytest
from jido.backends.adapter import Target, Unsupported
from jido.ops import DEFAULT_OPERATIONS, Problem
from jido.ops.draw import draw_trial

module = importlib.import_module("jido.backends." + sys.argv[1])
adapter = module.Adapter(Target("cpu", 1, None, "compiled"))
for op in DEFAULT_OPERATIONS.values():
    shape = tuple(map(int, op.shapes[0].split("x")))
    problem = Problem(dataclasses.replace(op, name="other"), shape, "fp32")
    with pytest.raises(Unsupported, match="no other kernel"):
        adapter.build(problem, draw_trial(problem).operands)
"""


@pytest.mark.parametrize("name", [name for name in RUNNABLE if name not in ON_CPU])
def test_adapters_for_gpus_alone_refuse_an_unknown_operation(name, libraries, folder):
    """No worker starts for them here, so they are built on the stand-in driver."""
    standins = {
        "LD_LIBRARY_PATH": str(libraries),
        "PYTHONPATH": os.pathsep.join([str(DATA / "standin_modules"), *sys.path]),
        "STANDIN_GPUS": H100,
        "STANDIN_CUDA": "0",
        "STANDIN_STATE": str(folder / "gpu"),
    }
    command = [sys.executable, "-c", BUILD_UNKNOWN, name]
    subprocess.run(command, env={**os.environ, **standins}, check=True)
