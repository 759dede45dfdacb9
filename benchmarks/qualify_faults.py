"""Plant each fault that `jido qualify` claims to find, and count false alarms on healthy nodes.

python benchmarks/qualify_faults.py [faults] [healthy] [quick] [corruption]

It needs gcc, the `dev` extra, and the public measurements that tests.support.measured_node reads.
"""

import logging
import sys
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp

import pytest

sys.path.insert(0, str(Path(__file__).parent.parent))
from tests.support import measured_node
from tests.support.planted_faults import CORRUPTIONS, FAULTS, HEALTHY, corrupted_case
from tests.support.rigs import build_libraries
from tests.support.standin_node import StandinNode

FAULT_SEEDS, HEALTHY_SEEDS = 3, 6


@contextmanager
def node_of(folder, *shape):
    with pytest.MonkeyPatch.context() as patch:
        yield measured_node.build(StandinNode(Path(mkdtemp(dir=folder)), folder, patch), *shape)


def faults(folder, *options):
    for fault in FAULTS:
        found, codes = 0, set()
        for seed in range(FAULT_SEEDS):
            with node_of(folder, "H100", 4, seed) as node:
                fault.plant(node)
                found += fault.is_found(node.qualify(*fault.arguments, *options, code=None))
                codes.add(node.exit_code)
        exits = " or ".join(map(str, sorted(codes)))
        print(f"| {fault.name} | {found} of {FAULT_SEEDS} | exit {exits} |", flush=True)


def healthy(folder, *options):
    for name in measured_node.MODELS:
        alarms = []
        for seed in range(HEALTHY_SEEDS):
            with node_of(folder, name, 8, seed) as node:
                HEALTHY(node)
                health = node.qualify(*options, code=None).qualification.health
            if health.verdict != "pass":
                alarms.append([f"{each.outcome}: {each.message}" for each in health.findings])
        print(
            f"8 x {name}: {len(alarms)} false alarms in {HEALTHY_SEEDS} nodes", *alarms, flush=True
        )


def quick(folder):
    faults(folder, "--quick")
    healthy(folder, "--quick")


def corruption(folder):
    for name in CORRUPTIONS:
        with pytest.MonkeyPatch.context() as patch:
            case = corrupted_case(name, Path(mkdtemp(dir=folder)), patch)
        print(f"| {name} | {'found' if case.status == 'incorrect' else 'missed'} |", flush=True)


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    parts = {part.__name__: part for part in (faults, healthy, quick, corruption)}
    with TemporaryDirectory() as scratch:
        build_libraries(Path(scratch))
        for chosen in sys.argv[1:] or parts:
            parts[chosen](Path(scratch))
