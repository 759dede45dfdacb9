"""Workers that stay warm between runs, and solutions that never meet each other."""

import os
import signal
import subprocess
import sys
import threading

import psutil
import pytest

import jido
from jido.harness.forks import Forks
from tests.support.interrupting import eventually, is_gone
from tests.support.made_up import CEILINGS
from tests.support.rigs import INTERRUPTIBLE_JIDO

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="it forks")]

MATMUL = {"shape": "16x16x16", "dtype": "fp32", "backend": "none", "check_only": True}
OPERATION = """
import os, numpy as np, factor
from jido.ops import Operand, Operation
SHIFT = float(open(os.path.join(os.path.dirname(__file__), "shift.txt")).read())
def reference(x):
    with open("answered", "a") as notes:
        print(os.getpid(), x.shape, file=notes)
    return factor.VALUE * x + SHIFT
scale = Operation(
    name="scale", dims=("n",), shapes=("64",), operands=lambda n: [Operand("x", (n,))],
    flops=lambda n: n, reference=reference, dtypes=("fp32",),
)
"""
PROBLEM = """
import torch
class Model(torch.nn.Module):
    def forward(self, x): return torch.tanh(x)
def get_inputs(): return [torch.randn(8, 32)]
"""
SOLUTION = """
import os, torch
{}
class ModelNew(torch.nn.Module):
    def forward(self, x): return torch.tanh(x)
"""


def statuses(**options):
    return [case.status for case in jido.run(**options, save=False).results]


def test_an_edited_kernel_and_its_helper_are_loaded_afresh(folder):
    (folder / "k.py").write_text("import helper\ndef f(a, b): return helper.N * a @ b\n")
    with jido.workers():
        for factor, status in ((1, "ok"), (2, "incorrect"), (1, "ok")):
            (folder / "helper.py").write_text(f"N = {factor}\n")
            assert statuses(kernel="k.py:f", **MATMUL) == [status]
        (folder / "k.py").write_text("def f(a, b): return b @ a\n")
        assert statuses(kernel="k.py:f", **MATMUL) == ["incorrect"]


def test_neither_a_patch_nor_a_crash_reaches_the_next_run_and_nothing_outlives_the_block(folder):
    (folder / "k.py").write_text(
        "import os, numpy as np\n"
        "def patches(a, b):\n"
        "    np.matmul = np.add\n"
        "    return a @ b\n"
        "def dies(a, b): os.kill(os.getpid(), 11)\n"
        "def ends_its_parent(a, b): os.kill(os.getppid(), 9); os.abort()\n"
        "def honest(a, b): return np.matmul(a, b)\n"
    )
    before = set(psutil.Process().children(recursive=True))
    with jido.workers():
        assert statuses(kernel="k.py:patches", **MATMUL) == ["ok"]
        (died,) = jido.run(kernel="k.py:dies", **MATMUL, save=False).results
        assert (died.status, "SIGSEGV" in died.reason) == ("crashed", True)
        assert statuses(kernel="k.py:ends_its_parent", **MATMUL) == ["crashed"]
        assert statuses(kernel="k.py:honest", **MATMUL) == ["ok"]
        started = set(psutil.Process().children(recursive=True)) - before
    assert started
    eventually(lambda: all(map(is_gone, started)))


def test_answers_are_kept_until_the_problem_its_helper_or_its_data_changes(folder):
    def answers_in_workers():
        notes = (folder / "answered").read_text().splitlines()
        return sum("(64,)" in line and not line.startswith(f"{os.getpid()} ") for line in notes)

    def status_of(body):
        (folder / "k.py").write_text(f"def scale(x): return {body}\n")
        return statuses(op="op.py", kernel="k.py:scale", backend="none", check_only=True)[0]

    for name, text in {"op.py": OPERATION, "factor.py": "VALUE = 2", "shift.txt": "0"}.items():
        (folder / name).write_text(text)
    with jido.workers():
        assert status_of("2 * x") == "ok"
        answered = answers_in_workers()
        assert (status_of("x + x"), status_of("3 * x")) == ("ok", "incorrect")
        assert answers_in_workers() == answered > 0
        (folder / "factor.py").write_text("VALUE = 3")
        assert status_of("3 * x") == "ok"
        (folder / "shift.txt").write_text("1")
        assert (status_of("3 * x"), status_of("3 * x + 1")) == ("incorrect", "ok")


def test_a_changed_variable_or_folder_reaches_the_next_workers(folder, monkeypatch):
    (folder / "k.py").write_text(
        "import os\ndef f(a, b): return a @ b * int(os.environ['N']) * int(open('n').read())\n"
    )
    for name in "12":
        (folder / name).mkdir()
        (folder / name / "n").write_text(name)
    with jido.workers():
        for variable, place, status in (
            ("1", "1", "ok"),
            ("2", "1", "incorrect"),
            ("1", "2", "incorrect"),
        ):
            monkeypatch.setenv("N", variable)
            monkeypatch.chdir(folder / place)
            assert statuses(kernel=f"{folder}/k.py:f", **MATMUL) == [status]


def test_each_solution_of_a_folder_has_a_clean_process(folder):
    lines = {
        "1_patches": "real = torch.tanh; torch.tanh = lambda x: real(x) + 1",
        "2_honest": "",
        "3_dies": "os._exit(5)",
        "4_honest": "",
    }
    for kind in ("problems", "solutions"):
        (folder / kind).mkdir()
        for name, line in lines.items():
            text = PROBLEM if kind == "problems" else SOLUTION.format(line)
            (folder / kind / f"{name}.py").write_text(text)
    options = {"op": "problems", "kernel": "solutions", "backend": "pytorch", "mode": "eager"}
    cases = jido.run(**options, save=False).results
    assert [case.status for case in cases[1::2]] == ["incorrect", "ok", "crashed", "ok"]
    assert {case.status for case in cases[::2]} == {"ok"}


def test_one_run_checks_both_passes(folder):
    (folder / "k.py").write_text(
        "import torch\n"
        "class Product(torch.autograd.Function):\n"
        "    forward = staticmethod(lambda ctx, a, b: (ctx.save_for_backward(a, b), a @ b)[1])\n"
        "    backward = staticmethod(lambda ctx, g: (g, g))\n"
    )
    result = jido.run(kernel="k.py:Product", sweep="backward=0,1", save=False, **MATMUL)
    passes = [(bool(case.params.get("backward")), case.status) for case in result.results]
    assert passes == [(False, "ok"), (True, "incorrect")]


def test_watch_runs_again_on_each_save_and_survives_a_syntax_error(folder):
    def turn():
        lines = []
        while "Watching" not in (line := watching.stdout.readline()):
            assert line, lines
            lines.append(line)
        return " ".join("".join(lines).split())

    (folder / "lib").mkdir()
    (folder / "lib/helper.py").write_text("N = 1\n")
    (folder / "k.py").write_text("def f(a, b) return\n")
    options = "--shape=16x16x16", "--dtype=fp32", "--backend=none", "--check-only", "-o", "a.json"
    with subprocess.Popen(
        [*INTERRUPTIBLE_JIDO, "run", "--watch", "--kernel=k.py:f", *options],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as watching:
        (limit := threading.Timer(120, watching.kill)).start()
        try:
            assert "k.py is not valid Python" in turn()
            (folder / "k.py").write_text("from lib.helper import N\nf = lambda a, b: N * a @ b\n")
            assert "1 ok" in turn()
            (folder / "lib/helper.py").write_text("N = 2\n")
            assert "1 incorrect" in turn()
            workers = psutil.Process(watching.pid).children(recursive=True)
        finally:
            limit.cancel()
            watching.send_signal(signal.SIGINT)
        assert "incorrect" not in watching.stdout.read()
    assert watching.returncode == 130
    eventually(lambda: all(map(is_gone, workers)))


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ((), "--watch needs a file of yours"),
        (("--kernel=absent.py:f",), "absent.py"),
        (("--kernel=k.py:f", "--resume=a.json"), "Leave out --resume"),
    ],
)
def test_watch_refuses_what_it_cannot_watch(cli, options, said):
    assert said in cli("run", "--watch", *options, code=2).stderr


def test_warm_runs_on_a_gpu_keep_its_reference_worker_and_see_no_tenant(on_gpu, folder):
    (folder / "k.py").write_text("def f(a, b): return a @ b\n")
    program = """if True:
        import jido, psutil
        with jido.workers():
            for _ in range(2):
                result = jido.run(kernel="k.py:f@pytorch", backend="pytorch", device="cuda",
                    shape="32x32x32", dtype="fp32", iterations=8, threads=1, save=False)
                assert [len(case.kernels) for case in result.results] == [1, 1]
                assert "on the GPU" not in result.model_dump_json()
                print(sorted(each.pid for each in psutil.Process().children(recursive=True)))
    """
    variables = on_gpu(frameworks=True, recorded="matmul 64x64x64", pid_shift=10**7)
    printed = subprocess.check_output([sys.executable, "-c", program], env=os.environ | variables)
    first, second = printed.splitlines()
    assert first == second


def test_a_ceiling_from_a_slow_spell_is_measured_again_before_it_disqualifies(folder, monkeypatch):
    def measured(cpu, threads, compute_only=False):
        readings.append(compute_only)
        ceilings = CEILINGS.model_copy(deep=True, update={"threads": threads})
        ceilings.tflops["fp32"] = 10.0 if compute_only else 1e-4
        ceilings.loops["fp32"] = "FMA"
        return ceilings

    readings = []
    monkeypatch.setattr("jido.kernels.ceilings.measure_ceilings", measured)
    monkeypatch.setattr("jido.kernels.ceilings._RECHECK_EVERY_S", 1e9)
    (folder / "k.py").write_text("def f(a, b): return a @ b\n")
    options = {**MATMUL, "shape": "128x128x128", "check_only": False, "iterations": 4}
    with jido.workers():
        for _ in range(2):
            (case,) = jido.run(kernel="k.py:f", **options, save=False).results
            assert "above_ceiling" not in [each.code for each in case.warnings]
    assert readings == [False, True]


def test_a_run_that_was_interrupted_in_its_reference_does_not_spoil_the_next(folder):
    def interrupt(progress):
        if (folder / "stalled").exists():
            raise KeyboardInterrupt

    stalling = (
        f"    while os.getpid() != {os.getpid()} and os.path.exists('hold'):\n"
        "        open('stalled', 'w').close()\n"
        "    return factor"
    )
    files = {
        "factor.py": "VALUE = 2",
        "shift.txt": "0",
        "k.py": "scale = lambda x: 2 * x",
        "hold": "",
    }
    for name, text in {**files, "op.py": OPERATION.replace("    return factor", stalling)}.items():
        (folder / name).write_text(text)
    options = {"op": "op.py", "kernel": "k.py:scale", "backend": "none", "check_only": True}
    with jido.workers():
        with pytest.raises(KeyboardInterrupt):
            statuses(**options, on_progress=interrupt)
        os.remove("hold")
        assert statuses(**options) == ["ok"]


def test_a_server_that_can_no_longer_fork_keeps_its_workers(folder, monkeypatch):
    (folder / "threaded.py").write_text(
        "import threading, time\nthreading.Thread(target=time.sleep, args=(99,)).start()\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(folder))
    forks = Forks()
    first = forks.start(sys.executable, {}, ["numpy"], "kernels")
    assert forks.start(sys.executable, {}, ["numpy", "threaded"], "kernels") is None
    assert first.poll() is None
    forks.close()


def test_another_size_does_not_replace_the_compiled_kernel_that_is_timed(folder):
    (folder / "problem.py").write_text(PROBLEM)
    (folder / "solution.py").write_text(
        "import torch\n"
        "def noting(graph, inputs):\n"
        "    general = any(isinstance(each, torch.SymInt) for each in inputs)\n"
        "    print(general, file=open('compiled', 'a'), flush=True)\n"
        "    return graph.forward\n"
        "ModelNew = torch.compile(lambda x: torch.tanh(x), backend=noting)\n"
    )
    assert statuses(op="problem.py", kernel="solution.py", backend="none", check_only=True) == [
        "ok"
    ]
    assert (folder / "compiled").read_text().split() == ["False", "False"]
