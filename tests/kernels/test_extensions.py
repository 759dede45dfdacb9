"""Kernels that PyTorch compiles from C++ as their file is imported."""

import os
import sys

import psutil
import pytest

import jido
from jido.ops.user_code import describe
from tests.support.interrupting import eventually

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="it uses g++")]

# Without PyTorch's own headers a build takes a second, not half a minute.
LIGHT = """
import ctypes, torch
from torch.utils.cpp_extension import load_inline
library = ctypes.CDLL(load_inline(
    "same_name", 'extern "C" float factor() {{ return {}; }}', is_python_module=False,
    no_implicit_headers=True))
library.factor.restype = ctypes.c_float
def f(a, b): return library.factor() * a @ b
"""
WHOLE = """
from torch.utils.cpp_extension import load_inline
source = "torch::Tensor product(torch::Tensor a, torch::Tensor b) { return a.mm(b); }"
f = load_inline("whole", source, functions=["product"], extra_cflags=["-O0"]).product
"""
MATMUL = {"shape": "16x16x16", "dtype": "fp32", "backend": "none", "save": False}


@pytest.fixture
def compiler(folder, monkeypatch):
    """It notes each source that it compiles, and stalls while the file `stall` exists."""
    script = folder / "noting-g++"
    script.write_text(
        f'#!/bin/sh\ncase "$*" in *" -c "*) echo $$ >> {folder}/compiled\n'
        f'while [ -e {folder}/stall ]; do sleep 0.1; done;; esac\nexec g++ "$@"\n'
    )
    script.chmod(0o755)
    monkeypatch.setenv("CXX", str(script))
    return lambda: (folder / "compiled").read_text().split()


def test_an_extension_is_built_once_for_all_workers_and_all_runs(folder, compiler):
    (folder / "k.py").write_text(WHOLE)
    with jido.workers():
        for _ in range(2):
            (case,) = jido.run(kernel="k.py:f@pytorch", processes=3, iterations=6, **MATMUL).results
            assert case.status == "ok", case.reason
            assert {entry.process for entry in case.timing.rounds} == {0, 1, 2}
    assert len(compiler()) == 1


def test_two_files_that_give_their_extensions_one_name_each_get_their_own(folder, compiler):
    for name, factor in (("right", 1), ("wrong", 2)):
        (folder / f"{name}.py").write_text(LIGHT.format(factor))
    kernels = [f"{name}={name}.py:f@pytorch" for name in ("right", "wrong")]
    cases = jido.run(kernel=kernels, processes=2, iterations=4, **MATMUL).results
    assert [case.status for case in cases] == ["ok", "incorrect"]
    assert len(compiler()) == 2


def test_the_compilers_diagnostic_is_the_reason(folder):
    (folder / "k.py").write_text(LIGHT.format("misspelt"))
    (case,) = jido.run(kernel="k.py:f@pytorch", check_only=True, **MATMUL).results
    assert case.status == "crashed"
    assert "main.cpp:1:" in case.reason
    assert "was not declared in this scope" in case.reason


def test_a_killed_build_leaves_no_compiler_and_no_lock(folder, compiler, monkeypatch):
    (folder / "k.py").write_text(LIGHT.format(1))
    (folder / "stall").touch()

    def interrupt(progress):
        if (folder / "compiled").exists():
            raise KeyboardInterrupt

    options = {"kernel": "k.py:f@pytorch", "check_only": True, **MATMUL}
    with pytest.raises(KeyboardInterrupt):
        jido.run(on_progress=interrupt, **options)
    stalled = int(compiler()[0])
    eventually(
        lambda: not psutil.pid_exists(stalled) or psutil.Process(stalled).status() == "zombie"
    )
    os.remove("stall")
    assert [case.status for case in jido.run(**options).results] == ["ok"]


@pytest.mark.parametrize(
    ("line", "kept"),
    [
        (
            '/a/b/cuda.cu(7): error: identifier "x" is undefined',
            'cuda.cu(7): error: identifier "x"',
        ),
        ("/a/main.cpp:1:10: fatal error: no.h: No such file", "main.cpp:1:10: fatal error: no.h"),
        ("ld: main.o: undefined reference to `f()'", "undefined reference to `f()'"),
        ("NameError('BLOCK is not defined')", "BLOCK is not defined"),
    ],
)
def test_a_long_message_keeps_its_cause(line, kept):
    text = describe(RuntimeError(f"Error building extension 'e': {'c++ -I/x ' * 200}\n{line}\n"))
    assert "Error building extension 'e'" in text
    assert kept in text
    assert len(text) < 500


def test_solutions_that_build_in_their_constructors_keep_apart_too(folder, compiler):
    (folder / "problem.py").write_text(
        "import torch\n"
        "class Model(torch.nn.Module):\n"
        "    def forward(self, a, b): return a @ b\n"
        "def get_inputs(): return [torch.randn(8, 8), torch.randn(8, 8)]\n"
    )
    for name, factor in (("right", 1), ("wrong", 2)):
        (folder / f"{name}.py").write_text(
            "import torch\n"
            "class ModelNew(torch.nn.Module):\n"
            "    def __init__(self):\n"
            "        super().__init__()\n"
            f"        exec({LIGHT.format(factor)!r}, globals())\n"
            "    def forward(self, a, b): return f(a, b)\n"
        )
    kernels = [f"{name}={name}.py" for name in ("right", "wrong")]
    options = {"backend": "none", "processes": 2, "iterations": 4, "save": False}
    cases = jido.run(op="problem.py", kernel=kernels, **options).results
    assert [case.status for case in cases] == ["ok", "incorrect"], [x.reason for x in cases]
    assert len(compiler()) == 2
