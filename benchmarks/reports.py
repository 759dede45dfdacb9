"""How long a report of 2,000 cases takes, from the command's start to its end, in each format.

Run it with nothing else running:  .venv/bin/python benchmarks/reports.py
"""

import random
import statistics
import subprocess
import sys
import tempfile
import time
from datetime import datetime, timedelta, timezone
from itertools import product
from pathlib import Path

import jido
from jido.analysis import stats
from jido.analysis.rates import tflops_of
from jido.schema import store
from jido.schema.result import Case, Result, Round
from jido.schema.settings import Selection, Settings

TARGET_S = 5
REPEATS = 3
SHAPES = {
    "matmul": "{}x256x256",
    "attention": "{}x8x256x64",
    "conv2d": "{}x64x56x56x64x3",
    "mlp": "{}x768x2048x1024",
}
DTYPES = ("fp32", "fp16", "bf16", "tf32")
BACKENDS = ("pytorch", "numpy", "onnxruntime", "openvino", "jax")
SIZES = list(range(8, 208, 8))
ROUNDS, SAMPLES = 30, 10


def invented_case(rng, op, size, dtype, backend):
    shape = SHAPES[op].format(size)
    case_id = f"{op}.v1/{shape}/{dtype}/{backend}/eager/cpu"
    named = {"op": op, "shape": shape, "dtype": dtype, "backend": backend, "device": "cpu"}
    case = Case(case_id=case_id, status="ok", **named)
    time_s = tflops_of(case, 1.0) / rng.uniform(0.1, 0.4)
    rounds = [
        Round(
            round=number,
            process=number % 2,
            samples_s=[
                float(f"{time_s * rng.lognormvariate(0, 0.05):.5g}") for _ in range(SAMPLES)
            ],
        )
        for number in range(ROUNDS)
    ]
    case.timing = stats.summarize(rounds, method="wall_clock", interleaved=True, calls_per_sample=1)
    case.tflops = tflops_of(case, case.timing.median_s)
    return case


def invented(scan, day, sizes):
    """The times are random. Only their number matters here."""
    rng, cases = random.Random(day), []
    for task in product(SHAPES, sizes, DTYPES):
        others = [invented_case(rng, *task, backend) for backend in BACKENDS]
        for case in others:
            case.speedup = stats.speedup(others[0].timing, case.timing, "median", 0.05, 1)
            case.speedup.baseline = BACKENDS[0]
        cases += others
    return Result(
        run_id=f"day-{day}",
        created_at=datetime(2026, 1, 1, tzinfo=timezone.utc) + timedelta(days=day),
        complete=True,
        settings=Settings(selections=[Selection(sweep={"m": sizes, "batch": sizes})]),
        machine=scan.machine,
        environment=scan.environment,
        results=cases,
    )


def seconds(*arguments):
    def once():
        start = time.perf_counter()
        command = [sys.executable, "-m", "jido", *map(str, arguments)]
        subprocess.run(command, capture_output=True, check=True)
        return time.perf_counter() - start

    return statistics.median(once() for _ in range(REPEATS))


def main(folder):
    scan, one, history = jido.scan(), folder / "one.json", folder / "history"
    store.save(invented(scan, 0, SIZES), one)
    history.mkdir()
    for day in range(5):
        store.save(invented(scan, day, SIZES[:5]), history / f"{day}.json")
    formats = {
        "terminal": ["--plain"],
        "html": ["--html", folder / "page.html"],
        "markdown": ["--markdown"],
        "csv": ["--csv"],
    }
    charts = {"charts": ["--chart", "bars,sweep,distribution,roofline"]}
    subjects = {
        "one run": ([one], formats | charts),
        "five machines": (sorted(history.iterdir()), formats),
        "a history of five": ([history], formats),
    }
    print(f"2,000 cases of {ROUNDS * SAMPLES} samples, median of {REPEATS}   (target {TARGET_S} s)")
    slowest = 0.0
    for subject, (paths, options) in subjects.items():
        times = {name: seconds("report", *paths, *option) for name, option in options.items()}
        print(f"{subject:19}" + "  ".join(f"{name} {took:.1f} s" for name, took in times.items()))
        slowest = max(slowest, *times.values())
    return slowest <= TARGET_S


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(0 if main(Path(scratch)) else 1)
