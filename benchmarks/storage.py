"""Hold the passes of `jido qualify --storage` against fio's, in turns, in under two minutes.

python benchmarks/storage.py [FOLDER]

It needs Linux, fio, and an idle machine. Both tools use the same unnamed file, so that they meet
the same blocks of the disk.
"""

import json
import os
import subprocess
import sys
from collections import defaultdict
from contextlib import closing
from functools import partial
from statistics import fmean, median
from time import perf_counter

from jido.worker.runbook.storage import BLOCK_BYTES, PAGE_BYTES, PASSES, STREAMS, Scratch

LIMIT_S, PASS_S, FILE_BYTES, CHECKPOINT_BYTES = 100, 1.0, 1 << 30, 1 << 28


def fio_gbs(scratch, kind, **options):
    file = f"/proc/{os.getpid()}/fd/{scratch.file}"
    command = ["fio", "--name=turn", f"--filename={file}", f"--rw={kind}", "--ioengine=psync"]
    command += ["--thread", "--group_reporting", "--output-format=json", "--fallocate=none"]
    command += (f"--{name}={value}" for name, value in options.items())
    (job,) = json.loads(subprocess.check_output(command))["jobs"]
    return job["write" if kind == "write" else "read"]["bw_bytes"] / 1e9


def turn(folder, scratch):
    """Each name with fio's rate and jido's. jido writes last, so the file holds what it expects."""
    size = scratch.blocks * BLOCK_BYTES
    parts = {"numjobs": STREAMS, "size": size // STREAMS, "offset_increment": size // STREAMS}
    large = partial(fio_gbs, scratch, direct=1, bs=BLOCK_BYTES, **parts)
    yield "write", large("write", end_fsync=1), BLOCK_BYTES / scratch.write_s() / 1e9
    scratch.verify()  # The first reader after a write may find other caches than the second.
    theirs = large("read", loops=PASSES)
    yield "read", theirs, BLOCK_BYTES / fmean(scratch.read_s() for _ in range(PASSES)) / 1e9
    small = {"bs": PAGE_BYTES, "size": size, "time_based": 1, "runtime": f"{PASS_S:g}"}
    theirs = fio_gbs(scratch, "randread", direct=1, norandommap=1, randrepeat=0, **small)
    yield "random_read", theirs, PAGE_BYTES / scratch.random_read_s(PASS_S) / 1e9
    with closing(Scratch(folder)) as new:
        new.checkpoint_s(CHECKPOINT_BYTES)  # So that both tools get pages that were just freed.
    with closing(Scratch(folder)) as new:
        whole = {"bs": BLOCK_BYTES, "size": CHECKPOINT_BYTES, "create_on_open": 1}
        theirs = fio_gbs(new, "write", end_fsync=1, **whole)
    with closing(Scratch(folder)) as new:
        yield "checkpoint", theirs, CHECKPOINT_BYTES / new.checkpoint_s(CHECKPOINT_BYTES) / 1e9


def main(folder="."):
    pairs, began_s, turn_s = defaultdict(list), perf_counter(), 0.0
    with closing(Scratch(folder)) as scratch:
        scratch.bypass_cache()
        scratch.lay_out(FILE_BYTES, 2 * PASS_S)
        while perf_counter() - began_s + turn_s < LIMIT_S:
            turn_began_s = perf_counter()
            for name, theirs, ours in turn(folder, scratch):
                pairs[name].append((ours, theirs))
            turn_s = perf_counter() - turn_began_s
    for name, own in pairs.items():
        ratios = sorted(a / b for a, b in own)
        print(
            f"{name}: {median(a for a, _ in own):.3g} GB/s, {median(ratios):.2f} of fio's "
            f"(target 0.9 to 1.1); {len(own)} turns gave {ratios[0]:.2f} to {ratios[-1]:.2f}"
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
