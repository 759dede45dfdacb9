"""How good the advice of `jido recommend` is. Run it on a quiet machine.

python benchmarks/recommend.py [quick] [shapes] [model] [--keep DIR]
"""

import argparse
import json
import os
import random
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import jido
from jido.ops import OPERATIONS

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))
os.environ["PATH"] += os.pathsep + str(ROOT / ".tools" / "llama.cpp" / "bin")


def command(*words):
    done = subprocess.run(
        [sys.executable, "-m", "jido", *map(str, words)],
        capture_output=True,
        text=True,
        check=False,
    )
    # 2 is also the code of a run in which some case failed.
    if done.returncode not in (0, 2) or "Error: " in done.stderr:
        sys.exit(done.stderr)
    return done.stdout


def report(met, text):
    print(f"{'met   ' if met else 'MISSED'} {text}", flush=True)
    return met


def warn_if_busy(*files):
    cases = [case for file in files for case in jido.load(file).results]
    if busy := sum(any(each.code == "contended" for each in case.warnings) for case in cases):
        print(f"  other processes disturbed {busy} of {len(cases)} cases: repeat this when quiet")


def quick():
    times = []
    for _ in range(7):
        start = time.perf_counter()
        command("recommend")
        times.append(time.perf_counter() - start)
    median, worst = statistics.median(times), max(times)
    return report(worst <= 2, f"from the hardware alone: {median:.2f} s, at worst {worst:.2f} (2)")


def new_shapes(seed):
    """Drawn without regard to what was measured, over the sizes that models use."""
    rng, shapes = random.Random(seed), {}

    def between(low, high, step=16):
        return step * round(low * (high / low) ** rng.random() / step)

    def convolution():
        side = between(14, 64, 2)
        return between(1, 8, 1), between(32, 192), side, side, between(32, 192), 3

    draws = {
        "matmul": lambda: (between(32, 1536), between(128, 1536), between(128, 1536)),
        "attention": lambda: (1, between(4, 16, 2), between(128, 1024), rng.choice([64, 128])),
        "conv2d": convolution,
        "mlp": lambda: (between(16, 256), between(256, 1024), between(512, 2048), 512),
    }
    for op, wanted in {"matmul": 8, "attention": 4, "conv2d": 4, "mlp": 4}.items():
        shapes[op] = set()
        while len(shapes[op]) < wanted:
            shapes[op] |= {"x".join(map(str, draws[op]()))} - set(OPERATIONS[op].shapes)
    return {op: sorted(own) for op, own in shapes.items()}


def shapes(seed):
    """Learn from the standard shapes, name a backend for 20 others, and then measure those."""
    common = ["--cpu", "--dtype", "fp32", "--quiet"]
    command("run", *common, "--budget", 120, "-o", "standard.json")
    asked, advice = new_shapes(seed), {}
    for op, own in asked.items():
        question = ["--device", "cpu", "--dtype", "fp32", "--bench", op, "--shape", ",".join(own)]
        for pick in json.loads(command("recommend", "standard.json", *question, "--json"))[
            "kernels"
        ]:
            assert pick["basis"] != "measured"
            advice[op, pick["shape"]] = pick["value"]
    tables = (
        f'[[cases]]\nbench = "{op}"\nshape = {json.dumps(own)}\n' for op, own in asked.items()
    )
    Path("new.toml").write_text("".join(tables))
    command("run", *common, "--suite", "new.toml", "--budget", 210, "-o", "new.json")
    timed = [case for case in jido.load("new.json").results if case.status == "ok" and case.timing]
    warn_if_busy("standard.json", "new.json")
    close = 0
    for task, chosen in advice.items():
        own = [case for case in timed if (case.op, case.shape) == task and not case.emulated]
        times = {case.label: case.timing.median_s for case in own}
        best = min(times, key=times.get, default=None)
        loss = times[chosen] / times[best] if chosen in times else float("inf")
        close += loss <= 1.1
        print(f"  {' '.join(task):28} {chosen!s:12} {loss:5.2f}x the time of {best}")
    return report(close >= 17, f"within 10% of the best backend on {close} of 20 new shapes (17)")


def model():
    """Deeper and wider at once, and both beyond the caches, as real models are."""
    from tests.support.tiny_models import write_gguf

    if not shutil.which("llama-bench"):
        return report(False, "llama-bench is not on the PATH")
    small = write_gguf("small.gguf", layers=8, width=1024, heads=16, kv_heads=4, vocabulary=16000)
    large = write_gguf("large.gguf", layers=12, width=1536, heads=24, kv_heads=6, vocabulary=24000)
    sizes = ["--cpu", "--prompt-tokens", 31, "--new-tokens", 32, "--repeats", 5, "--quiet"]
    command("model", small, *sizes, "-o", "small.json")
    question = ["--model", large, "--device", "cpu", "--context", 64, "--json"]
    choice = json.loads(command("recommend", "small.json", *question))["model"]["choice"]
    assert choice["speed"]["basis"] == "predicted"
    command("model", large, *sizes, "-o", "large.json")
    (case,) = (each for each in jido.load("large.json").results if each.op == "generate")
    print(f"  the second model is {os.path.getsize(large) / os.path.getsize(small):.1f}x as large")
    warn_if_busy("small.json", "large.json")
    figures = [
        ("tokens/s", choice["speed"]["tokens_per_s"], 1 / case.timing.median_s, 0.25),
        ("MiB", choice["memory_bytes"] / 2**20, case.peak_memory_bytes / 2**20, 0.15),
    ]
    met = True
    for unit, predicted, measured, allowed in figures:
        off = predicted / measured - 1
        text = (
            f"predicted {predicted:.1f} {unit}, measured {measured:.1f}: {off:+.1%} ({allowed:.0%})"
        )
        met &= report(abs(off) <= allowed, text)
    return met


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help="quick, shapes, model. Default: all.")
    parser.add_argument("--seed", type=int, default=0, help="Of the 20 shapes.")
    parser.add_argument("--keep", type=Path, help="A folder for the results.")
    options = parser.parse_args()
    parts = {"quick": quick, "shapes": lambda: shapes(options.seed), "model": model}
    if unknown := set(options.parts) - set(parts):
        parser.error(f"no such part: {', '.join(unknown)}")
    with TemporaryDirectory(prefix="jido-") as scratch:
        folder = options.keep or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        os.chdir(folder)
        outcomes = [parts[name]() for name in options.parts or parts]
    sys.exit(0 if all(outcomes) else 1)


if __name__ == "__main__":
    main()
