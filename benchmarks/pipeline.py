"""What it costs to check a large module, and how many bytes a default run sends through pipes.

Run it with nothing else running:  .venv/bin/python benchmarks/pipeline.py
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jido
from jido import wire

PAIRS = 3
PROBLEMS = {
    "softmax": ("x.softmax(1)", "x.log_softmax(1).exp_()"),
    "sum": ("x.sum(1, keepdim=True)", "x.view(len(x), -1, 64).sum(2).sum(1, keepdim=True)"),
}
MODULE = """
import torch
class Model(torch.nn.Module):
    def forward(self, x):
        return {}
class ModelNew(torch.nn.Module):
    def forward(self, x):
        return {}
def get_inputs():
    return [torch.randn(4096, 32768)]
"""
PLAIN = """
import torch, problem
with torch.no_grad():
    for trial in range(3):
        (x,) = problem.get_inputs()
        right = problem.Model()(x.double())
        assert (problem.ModelNew()(x).double() - right).norm() < 1e-5 * right.norm()
"""
CHECK = "-m jido run --op problem.py --kernel problem.py:ModelNew --backend pytorch --mode eager"


def seconds(folder, *arguments):
    began = time.perf_counter()
    subprocess.run([sys.executable, *arguments], cwd=folder, stdout=subprocess.DEVNULL, check=True)
    return time.perf_counter() - began


def checking(folder):
    for name, forms in PROBLEMS.items():
        (folder / "problem.py").write_text(MODULE.format(*forms))
        check = *CHECK.split(), "--cpu", "--check-only", "--quiet"
        pairs = [(seconds(folder, *check), seconds(folder, "-c", PLAIN)) for _ in range(PAIRS)]
        own, plain = map(statistics.median, zip(*pairs, strict=True))
        ratio = statistics.median(a / b for a, b in pairs)
        print(f"--check-only, {name} of 512 MiB: {own:.1f} s over {plain:.1f} s = {ratio:.2f}")


def piped_bytes(**options):
    """Of all the requests and replies of one run."""
    total, send, receive = 0, wire.send, wire.receive

    class Counting:
        def __init__(self, stream):
            self.flush, self._stream = stream.flush, stream

        def write(self, data):
            nonlocal total
            total += self._stream.write(data)

        def readline(self, limit):
            nonlocal total
            total += len(line := self._stream.readline(limit))
            return line

    wire.send = lambda stream, message: send(Counting(stream), message)
    wire.receive = lambda stream: receive(Counting(stream))
    try:
        jido.run(save=False, **options)
    finally:
        wire.send, wire.receive = send, receive
    return total


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        if "pipes" not in sys.argv:
            checking(Path(scratch))
        if "checking" not in sys.argv:
            print(f"A default run's pipes: {piped_bytes() / 1e6:.1f} MB")
