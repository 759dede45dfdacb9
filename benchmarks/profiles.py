"""`jido profile` on real models, and on a large trace.

    .venv/bin/python benchmarks/profiles.py [MODEL | trace ...]

It takes about four minutes. Run nothing else meanwhile.
"""

import json
import resource
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import jido

MODELS = (
    "microsoft/resnet-50",
    "sentence-transformers/all-MiniLM-L6-v2",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
)


def of_model(name):
    began = time.perf_counter()
    profile = jido.profile(name, save=False).profile
    print(f"{name}: {time.perf_counter() - began:.0f} s")
    for phase in profile.phases:
        rows = [row for row in profile.operators if row.phase == phase.name]
        inside_s = sum(row.time_s for row in rows if row.op != "outside operators")
        replayed = [
            each.time_s / row.time_s
            for row in rows
            for each in row.replays
            if (each.backend, each.dtype) == (profile.backend, row.dtype)
        ]
        sums = (each / phase.unprofiled_s for each in (phase.total_s, inside_s, phase.profiled_s))
        print("  {}: rows {:.2f}, operators {:.2f}, profiled {:.2f}".format(phase.name, *sums))
        print(f"  {len(replayed)} replays over their rows: {median(replayed):.2f} at the median")
    if convolutions := [row for row in profile.operators if row.op == "conv2d"]:
        calls, flops = (sum(getattr(x, key) for x in convolutions) for key in ("calls", "flops"))
        print(f"  {calls} convolutions, {flops / 1e9:.3f} GFLOP")


def of_large_trace(events=4_000_000):
    args = {"Input Dims": [[128, 384], [384, 384]], "Input type": ["float"] * 2, "Ev Idx": 123456}
    args |= {"Input Strides": [[384, 1], [384, 1]], "Concrete Inputs": ["", ""], "External id": 1}
    line = json.dumps({"ph": "X", "cat": "cpu_op", "name": "aten::mm", "dur": 8.5, "args": args})
    with tempfile.TemporaryDirectory() as folder:
        with (path := Path(folder, "trace.json")).open("w") as file:
            file.write('{"traceEvents": [\n')
            file.writelines(f'{line[:-1]}, "ts": {10 * n}.125}},\n' for n in range(events))
            file.write("{}]}")
        began = time.perf_counter()
        jido.profile(path, save=False)
        seconds, size = time.perf_counter() - began, path.stat().st_size
    held = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print(f"{size / 1e9:.2f} GB of trace: {seconds:.0f} s, {held / 1e6:.1f} GB of memory")
    print(f"  {seconds / size * 1e9:.0f} s a GB (target: 45)")


if __name__ == "__main__":
    for name in sys.argv[1:] or (*MODELS, "trace"):
        of_large_trace() if name == "trace" else of_model(name)
