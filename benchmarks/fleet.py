"""The fleet report on 1,000 simulated 8-GPU nodes, ten of them 15% slow in compute."""

import json
import os
import random
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

sys.path.insert(0, str(Path(__file__).parent.parent))
from tests.support.simulated_fleet import simulate

NODES = 1000


def trial(seed, folder):
    slow = {f"node{number}" for number in random.Random(seed).sample(range(NODES), 10)}

    def speed(name, case, section):
        return 0.85 if name in slow and section == "compute" else 1.0

    simulate(folder, NODES, speed, gpus=8, seed=seed)
    began = time.perf_counter()
    command = [sys.executable, "-m", "jido", "fleet", "report", folder, "--json"]
    process = subprocess.Popen(command, stdout=subprocess.PIPE)
    named = set(json.load(process.stdout)["exclude"])
    peak_mb, took_s = os.wait4(process.pid, 0)[2].ru_maxrss / 1e3, time.perf_counter() - began
    size_mb = sum(file.stat().st_size for file in folder.iterdir()) / 1e6
    print(
        f"{len(named & slow)} of 10 named, {len(named - slow)} false alarms (at most 2), in "
        f"{took_s:.1f} s (30) and {peak_mb:.0f} MB (1000), from {size_mb:.0f} MB of files"
    )


if __name__ == "__main__":
    for number in range(3):
        with TemporaryDirectory() as scratch:
            trial(number, Path(scratch))
