"""The runbook on the CPU: its time, its search against a whole grid, its memory against STREAM.

python benchmarks/runbook.py [time] [search] [stream]
"""

import subprocess
import sys
import time
from itertools import product
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from jido.analysis.rates import headline
from jido.harness.placement import CPU
from jido.qualify import shapes, traffic
from jido.qualify.bench import Bench
from jido.qualify.job import make_job

SEARCHES = 5
LEADERS = 15
TURNS = 25
PAIRS = 7


def whole_time(bench, folder):
    began = time.perf_counter()
    command = [sys.executable, "-m", "jido", "qualify", "--cpu", "-q", "-o", folder / "cpu.json"]
    subprocess.run(command, check=True, stderr=subprocess.DEVNULL)
    print(f"jido qualify --cpu: {time.perf_counter() - began:.0f} s (target 120)")


def search_against_grid(bench, folder):
    """The machine drifts over minutes, so the grid's leaders and the winners then take turns."""
    scale = bench.scale
    for dtype in sorted({"fp32", bench.working_dtype(CPU)}):
        read = shapes.Reader(bench, CPU, dtype).rested
        grid = {shape: read(shape) for shape in product(scale.axis, repeat=3)}
        searches = []
        for _ in range(SEARCHES):
            bench.result.qualified.searches.clear()
            searches.append(shapes.shared_search(bench, CPU, dtype))
        winners = [tuple(map(int, each.winner.split("x"))) for each in searches]
        leaders = sorted(grid, key=grid.get, reverse=True)[:LEADERS]
        readings = {shape: [] for shape in [*leaders, *winners]}
        for _, shape in product(range(TURNS), readings):
            readings[shape].append(read(shape))
        rates = {shape: median(own) for shape, own in readings.items()}
        best = max(rates, key=rates.get)
        shares = ", ".join(f"{rates[shape] / rates[best]:.1%}" for shape in winners)
        tried = max(len(each.tflops) for each in searches)
        print(
            f"search, {dtype}: {shares} of the best (target 97%), in {tried} of {len(grid)} shapes"
        )
        print(f"  the best is {best}, at {rates[best]:.3f} TFLOPS; the winners were {winners}")
        print(f"  the grid's median shape has {median(grid.values()) / max(grid.values()):.0%}")


def memory_against_stream(bench, folder):
    source, program = Path(__file__).with_name("stream.c"), folder / "stream"
    subprocess.run(["gcc", "-O3", "-march=native", "-fopenmp", source, "-o", program], check=True)
    pairs = {}
    for _ in range(PAIRS):
        printed = subprocess.check_output([program, str(bench.scale.stream_bytes)], text=True)
        for name, theirs in map(str.split, printed.splitlines()):
            (case,) = traffic.stream(bench, name, CPU)
            pairs.setdefault(name, []).append((headline(case)[0], float(theirs)))
    for name, own in pairs.items():
        ours, ratio = median(a for a, _ in own), median(a / b for a, b in own)
        print(f"{name}: {ours:.1f} GB/s, {ratio:.2f} of the compiled loop (target 0.9)")


def main():
    parts = {"time": whole_time, "search": search_against_grid, "stream": memory_against_stream}
    job = make_job({"cpu": True})
    with (
        job.workers() as workers,
        TemporaryDirectory() as folder,
    ):
        for name in sys.argv[1:] or parts:
            parts[name](Bench(workers, job.scale, job.result), Path(folder))


if __name__ == "__main__":
    main()
