"""How long a kernel's author waits: a warm turn, ten pytest tests, and a folder of solutions.

python benchmarks/author_loop.py turns | ratios | tests | folder PROBLEMS

PROBLEMS is a level of KernelBench. Twenty of its problems are shrunk, and each `Model` is its own
solution.
"""

import math
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import jido

TURNS = 8
_SOFTMAX = {
    "numpy": "import numpy as np\ndef softmax(x):\n"
    "    e = np.exp(x - x.max(-1, keepdims=True))\n    return e / e.sum(-1, keepdims=True)\n",
    "pytorch": "def softmax(x):\n"
    "    e = (x - x.amax(-1, keepdim=True)).exp()\n    return e / e.sum(-1, keepdim=True)\n",
}
_PROBLEM = """import torch
class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(256, 256)
    def forward(self, x):
        return torch.relu(self.layer(x)) * 2
def get_inputs():
    return [torch.randn(128, 256)]
"""
_SOLUTION = _PROBLEM.replace("Model", "ModelNew").replace("relu", "relu_")
_TESTS = """import pytest, torch
def silu(x): return x * torch.sigmoid(x)
@pytest.mark.parametrize("rows", range(32, 352, 32))
def test_silu(check_kernel, rows):
    check_kernel(silu, lambda x: x / (1 + torch.exp(-x)), inputs=[torch.randn(rows, 512)])
"""


def workloads(folder):
    """Each with the file that is edited, its text, and the options."""
    file = folder / "kernel.py"
    for backend, source in _SOFTMAX.items():
        for shape in ("64x256", "256x1024"):
            options = {"bench": "softmax", "shape": shape, "dtype": "fp32", "backend": backend}
            kernel = f"{file}:softmax@{backend}"
            yield f"{backend} softmax {shape}", file, source, {**options, "kernel": kernel}
    (folder / "problem.py").write_text(_PROBLEM)
    options = {"op": folder / "problem.py", "backend": "pytorch", "mode": "eager"}
    yield "a module", file, _SOLUTION, {**options, "kernel": f"{file}:ModelNew"}


def turn(file, source, **options):
    file.write_text(f"{source}# {time.time()}\n")
    began_s = time.perf_counter()
    *_, case = jido.run(save=False, **options).results
    assert case.status == "ok", case.reason
    return time.perf_counter() - began_s, case


def turns(folder):
    for name, file, source, options in workloads(folder):
        with jido.workers():
            first_s, case = turn(file, source, **options)
            checked, timed = (
                median(turn(file, source, check_only=only, **options)[0] for _ in range(TURNS))
                for only in (True, False)
            )
        print(
            f"{name:26} kernel {case.timing.median_s * 1e3:.2f} ms; first turn {first_s:.1f} s; "
            f"check only {checked:.2f} s; check and time {timed:.2f} s"
        )


def ratios(folder):
    """Warm turns and fresh runs alternate, since the machine drifts."""
    for name, file, source, options in workloads(folder):
        warm, fresh, fresh_s = [], [], []
        for _ in range(3):
            seconds, case = turn(file, source, **options)
            fresh.append(case.speedup.ratio)
            fresh_s.append(seconds)
            with jido.workers():
                warm += [turn(file, source, **options)[1].speedup.ratio for _ in range(3)]
        scatter = [
            median(abs(math.log(each / median(own))) for each in own) for own in (warm, fresh)
        ]
        print(
            f"{name:26} warm / fresh {median(warm) / median(fresh):.3f}; a turn's scatter "
            f"{scatter[0]:.1%}, a fresh run's {scatter[1]:.1%}; a fresh run {median(fresh_s):.1f} s"
        )


def _command_s(folder, *arguments):
    began_s = time.perf_counter()
    code = subprocess.call([sys.executable, "-m", *arguments], cwd=folder)
    return f"{time.perf_counter() - began_s:.1f} s, exit code {code}"


def tests(folder):
    (folder / "test_silu.py").write_text(_TESTS)
    print("ten tests:", _command_s(folder, "pytest", "-q"))


def solutions(folder, problems):
    from false_alarms import is_small, shrunk

    sources = {
        file.name: shrunk(file.read_text(), 32) for file in sorted(Path(problems).glob("*.py"))
    }
    chosen = [name for name, source in sources.items() if is_small(source)][::4][:20]
    for kind, ending in (("problems", ""), ("solutions", "\nModelNew = Model\n")):
        (folder / kind).mkdir()
        for name in chosen:
            (folder / kind / name).write_text(sources[name] + ending)
    options = (
        "--op=problems",
        "--kernel=solutions",
        "--backend=pytorch",
        "--mode=eager",
        "-qoa.json",
    )
    taken = _command_s(folder, "jido", "run", *options)
    print(taken, Counter(case.status for case in jido.load(folder / "a.json").results))


if __name__ == "__main__":
    parts = {"turns": turns, "ratios": ratios, "tests": tests, "folder": solutions}
    with TemporaryDirectory() as scratch:
        parts[sys.argv[1]](Path(scratch), *sys.argv[2:])
