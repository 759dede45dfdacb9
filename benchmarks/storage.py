"""Hold `jido qualify --storage` against fio, in turns, in under two minutes.

python benchmarks/storage.py [FOLDER]

It needs fio, and nothing else on that disk. Both tools go through the same patterns.
"""

import json
import subprocess
import sys
from collections import defaultdict
from dataclasses import replace
from statistics import median
from tempfile import TemporaryDirectory
from time import perf_counter

from jido.analysis.rates import headline
from jido.harness.session import execute
from jido.qualify.job import make_job
from jido.worker.runbook.storage import BLOCK_BYTES, PAGE_BYTES, PASSES, STREAMS

LIMIT_S, FILE_BYTES, PASS_S = 100, 1 << 29, 1.0


def jido_gbs(folder):
    job = make_job({"storage": folder, "storage_only": True})
    sizes = {"storage_bytes": FILE_BYTES, "checkpoint_bytes": FILE_BYTES, "storage_s": PASS_S}
    result = execute(replace(job, scale=replace(job.scale, **sizes)), save=False)
    write, *_, checkpoint = result.results
    sizes = write.timing.calls_per_sample * BLOCK_BYTES, checkpoint.params["bytes"]
    return {case.op: headline(case)[0] for case in result.results}, sizes


def fio(file, kind, **options):
    """With the sync, which fio's own bandwidth includes in its run time."""
    spelt = [f"--{name}={value}" for name, value in options.items()]
    command = ["fio", "--name=turn", f"--filename={file}", f"--rw={kind}", "--ioengine=psync"]
    command += ["--group_reporting", "--output-format=json", "--fallocate=none", *spelt]
    (job,) = json.loads(subprocess.check_output(command))["jobs"]
    return job["write" if kind == "write" else "read"]["bw_bytes"] / 1e9


def fio_gbs(folder, size, checkpoint_size):
    each = size // STREAMS
    streams = {"bs": BLOCK_BYTES, "numjobs": STREAMS, "size": each, "offset_increment": each}
    with TemporaryDirectory(dir=folder) as own:

        def passes(kind, count=PASSES):
            rates = (fio(f"{own}/a", kind, direct=1, end_fsync=1, **streams) for _ in range(count))
            return median(rates)

        passes("write", 1)  # The file's blocks are allocated, as jido's are.
        small = {"bs": PAGE_BYTES, "size": size, "time_based": 1, "runtime": f"{PASS_S:g}"}
        whole = {"bs": BLOCK_BYTES, "size": checkpoint_size, "end_fsync": 1}
        return {
            "storage_write": passes("write"),
            "storage_read": passes("read"),
            "storage_random_read": fio(f"{own}/a", "randread", direct=1, norandommap=1, **small),
            "storage_checkpoint": fio(f"{own}/b", "write", **whole),
        }


def main(folder="."):
    pairs, began_s, turn_s = defaultdict(list), perf_counter(), 0.0
    while perf_counter() - began_s + turn_s < LIMIT_S:
        turn_began_s = perf_counter()
        ours, sizes = jido_gbs(folder)
        for name, theirs in fio_gbs(folder, *sizes).items():
            pairs[name].append((ours[name], theirs))
        turn_s = perf_counter() - turn_began_s
    for name, own in pairs.items():
        ratios = sorted(a / b for a, b in own)
        print(
            f"{name}: {median(a for a, _ in own):.3g} GB/s, {median(ratios):.2f} of fio's "
            f"(target 0.9 to 1.1); {len(own)} turns gave {ratios[0]:.2f} to {ratios[-1]:.2f}"
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
