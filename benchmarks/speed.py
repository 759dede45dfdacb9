"""The time and memory of a default run, and how much of it is spent in timed calls.

Run it with nothing else running:  .venv/bin/python benchmarks/speed.py
"""

import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

import jido

JIDO = [str(Path(sys.executable).with_name("jido"))]
FIVE = "numpy,pytorch,onnxruntime,openvino,jax"


def watched(*arguments, children=True):
    """Run jido, and return its wall time and the most resident memory that it had, summed."""
    start, peak = time.perf_counter(), 0
    with psutil.Popen([*JIDO, *map(str, arguments)], stdout=subprocess.DEVNULL) as process:
        while True:
            with suppress(psutil.Error):
                family = [process, *(process.children() if children else [])]
                peak = max(peak, sum(member.memory_info().rss for member in family))
            with suppress(psutil.TimeoutExpired):
                code = process.wait(0.5 if children else 0.1)
                break
    assert code == 0, arguments
    return time.perf_counter() - start, peak


def timed_s(case):
    samples_s = sum(sum(each.samples_s) for each in case.timing.rounds)
    return samples_s * case.timing.calls_per_sample


def main(folder):
    for backends in (["--backend", FIVE], []):
        seconds, peak = watched("run", *backends, "--quiet", "-o", folder / "run.json")
        cases = jido.load(folder / "run.json").results
        native = sum(timed_s(case) for case in cases if case.timing and not case.emulated)
        print(
            f"jido run      {len({case.backend for case in cases})} backends: {seconds:.0f} s,"
            f" {peak / 1e9:.2f} GB, {native / seconds:.0%} in timed calls of native cases"
            "   (targets for five: 45, 4 and 40%)"
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
