"""Functions and objects given from Python, DataFrames, and the pytest fixture."""

import csv
import io
import os
import subprocess
import sys
import threading
import time

import numpy as np
import pytest

import jido
from jido.ops import Operand, Operation
from jido.report import spreadsheet
from tests.support.rigs import DATA

SMALL = {"shape": "24x32x40", "dtype": "fp32", "processes": 1, "iterations": 4, "save": False}


@pytest.mark.slow
def test_closures_and_an_operation_object_run_in_workers():
    parent, factor = os.getpid(), 3

    def tripled(x):
        assert os.getpid() != parent
        return x * factor

    op = Operation(
        name="triple",
        dims=("length",),
        shapes=("64",),
        operands=lambda length: [Operand("x", (length,))],
        flops=lambda length: length,
        reference=lambda x: x * factor,
    )
    options = {**SMALL, "shape": None, "backend": "none"}
    result = jido.run(op=op, kernel=[tripled, lambda x: x, lambda x: x + x + x], **options)
    found = [(case.backend, case.status) for case in result.results]
    assert found == [("tripled", "ok"), ("kernel", "incorrect"), ("kernel2", "ok")]
    assert list(result.to_pandas()["length"]) == [64] * 3


@pytest.mark.slow
def test_a_module_and_a_function_from_a_cell_with_no_file(folder):
    cell = """
import torch, jido
model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.GELU())
def mine(x): return torch.nn.functional.gelu(x @ model[0].weight.T + model[0].bias)
x = torch.randn(4, 8)
result = jido.run(op=model, inputs=[x], kernel=mine, backend="onnxruntime", check_only=True)
print(*(f"{case.label}={case.reason or case.status}" for case in result.results))
"""
    done = subprocess.run([sys.executable], input=cell, text=True, capture_output=True, check=False)
    assert done.stdout.split() == ["onnxruntime=ok", "mine=ok"], done.stderr


@pytest.mark.slow
def test_the_gate_raises_with_the_result():
    with pytest.raises(jido.GateError, match="incorrect: relative error") as raised:
        jido.run(
            kernel={"off": lambda a, b: a @ b + 1}, backend="numpy", fail_on_slower=True, **SMALL
        )
    assert [case.status for case in raised.value.result.results] == ["ok", "incorrect"]


def test_what_cannot_be_sent_is_refused():
    lock = threading.Lock()
    with pytest.raises(jido.UsageError, match="cannot be sent to a worker"):
        jido.run(kernel=lambda a, b: lock, **SMALL)
    with pytest.raises(jido.UsageError, match="needs examples"):
        jido.run(op=np.tanh)


def test_compare_can_check_that_two_functions_agree(monkeypatch):
    monkeypatch.setattr("jido.kernels.in_process._BUDGET_S", 0.05)
    x, out = np.linspace(0, 1, 50, dtype=np.float32), np.empty(50, np.float32)
    assert jido.compare(lambda: (x * 3, "a"), lambda: (x + x + x, "a"), check=True).cases
    assert jido.compare(lambda: x, lambda: x * 1.01, check=0.02).cases
    for a, b in (
        (lambda: x, lambda: x * 1.01),
        (lambda: np.add(x, 1, out=out), lambda: np.add(x, 2, out=out)),
        (lambda: sorted([2, 1]), lambda: [2, 1]),
        (lambda: x, lambda: x[:5]),
        (lambda: x, lambda: None),
    ):
        with pytest.raises(jido.JidoError, match="disagree"):
            jido.compare(a, b, check=True)
    with pytest.raises(jido.UsageError, match="return their results"):
        jido.compare(lambda: time.sleep(0), lambda: None, check=True)


def test_a_result_is_a_dataframe_and_draws_itself():
    result = jido.load(DATA / "result-v1.json")
    frame, rows = result.to_pandas(), csv.DictReader(io.StringIO(spreadsheet.of_results([result])))
    assert list(frame.columns) == rows.fieldnames
    products = frame[(frame.op == "matmul") & (frame.status == "ok")]
    assert list(
        2 * products.m * products.k * products.n / products.median_s / 1e12
    ) == pytest.approx(list(products.tflops))
    assert (products["operand_bandwidth (GB/s)"] > 0).all()
    comparison = jido.compare(result, result)
    assert set(comparison.to_pandas().ratio.dropna()) == {1.0}
    for drawn in (result._repr_html_(), comparison._repr_html_()):
        assert drawn.startswith("<iframe sandbox")
        assert drawn.count("<") == 2
        assert "matmul" in drawn


TESTS = """
import sys, time
import numpy as np

def softmax(x):
    y = np.exp(x - x.max(1, keepdims=True))
    return y / y.sum(1, keepdims=True)

X = [np.random.default_rng(0).normal(size=(16, 32)).astype("float32")]

def test_unused():
    assert [name for name in sys.modules if name.startswith("jido.")] == ["jido.pytest_plugin"]

def test_right(check_kernel):
    def waiting(x):
        time.sleep(0.002)
        return softmax(x)
    assert check_kernel(softmax, waiting, X, budget=6).results[1].timing

def test_wrong(check_kernel):
    check_kernel(lambda x: softmax(x) * 1.01, "softmax", shape="8x8", check_only=True)

def test_slower(check_kernel):
    check_kernel(lambda x: time.sleep(0.003) or softmax(x), softmax, X, budget=6)

def test_unsupported(check_kernel):
    check_kernel(softmax, "softmax", shape="8x8", dtype="bf16", check_only=True)

def test_pytorch(check_kernel):
    import torch
    check_kernel(lambda x: x * x.sigmoid(), torch.nn.SiLU(), [torch.randn(9, 9)], check_only=True)
"""


@pytest.mark.slow
def test_the_pytest_fixture(folder):
    (folder / "test_mine.py").write_text(TESTS)
    command = [sys.executable, "-m", "pytest", "-v", "--basetemp=temp", "test_mine.py"]
    said = subprocess.run(command, capture_output=True, text=True, check=False).stdout
    for name in ("unused", "right", "pytorch"):
        assert f"test_{name} PASSED" in said, said
    for name, cause in (
        ("wrong", "is incorrect"),
        ("slower", "is slower"),
        ("unsupported", "has no bf16"),
    ):
        assert f"test_{name} FAILED" in said, said
        assert cause in said
