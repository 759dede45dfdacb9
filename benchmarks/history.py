"""How often a history finds a planted change, and how often it reports one that is not there.

    python benchmarks/history.py [TRIALS]

The histories are simulated. Every case of a run shares one random shift, and has another of its
own. Both are normal in logarithms, with the same standard deviation.
"""

import math
import random
import sys
from collections.abc import Callable
from datetime import datetime, timedelta, timezone

from jido.analysis.comparison.history import LEAST_RUNS, Departure, departures
from jido.schema.machine import Cpu, Environment, Machine
from jido.schema.result import Case, Result
from jido.schema.settings import Settings

DEVICES, BENCHMARKS = 4, 6
NOISES = (0.005, 0.01, 0.02, 0.05, 0.10)

Speed = Callable[[int, int], float]
"""From a run's number and a device's."""

PLANTED: dict[str, tuple[int, Speed]] = {
    "12% drop after 3 runs": (4, lambda run, device: 0.88 if run == 3 else 1),
    "12% drop after 5 runs": (6, lambda run, device: 0.88 if run == 5 else 1),
    "12% drop after 10 runs": (11, lambda run, device: 0.88 if run == 10 else 1),
    "The same on one device of four": (11, lambda r, device: 0.88 if (r, device) == (10, 0) else 1),
    "17% decline over 12 runs": (12, lambda run, device: 0.83 ** (run / 11)),
}


def simulated(rng: random.Random, runs: int, noise: float, speed: Speed) -> list[list[Departure]]:
    results = []
    for run in range(runs):
        shared = rng.gauss(0, noise)
        cases = [
            Case(
                case_id=f"{name}/{device}",
                op="matmul",
                shape=None,
                dtype="bf16",
                backend="pytorch",
                device=f"cuda:{device}",
                params={"benchmark": str(name)},
                status="ok",
                tflops=speed(run, device) * math.exp(shared + rng.gauss(0, noise)),
            )
            for device in range(DEVICES)
            for name in range(BENCHMARKS)
        ]
        results.append(
            Result(
                run_id=str(run),
                created_at=datetime(2026, 1, 1, tzinfo=timezone.utc) + timedelta(weeks=run),
                complete=True,
                settings=Settings(),
                machine=Machine(fingerprint="", cpu=Cpu(usable_cores=1)),
                environment=Environment(),
                results=cases,
            )
        )
    return departures(results)


def caught(planted: str, noise: float, trials: int) -> float:
    """The share of histories whose last run is called slower, as a whole or in a part."""
    rng, (runs, speed) = random.Random(planted), PLANTED[planted]
    lasts = (simulated(rng, runs, noise, speed)[-1] for _ in range(trials))
    return sum(any(each.verdict == "slower" for each in last) for last in lasts) / trials


def false_alarms(noise: float, trials: int) -> float:
    """The share of a steady machine's runs in which anything is called faster or slower."""
    rng = random.Random(0)
    histories = (simulated(rng, 15, noise, lambda run, device: 1) for _ in range(trials))
    runs = [run for history in histories for run in history[LEAST_RUNS:]]
    return sum(any(e.verdict in ("faster", "slower") for e in run) for run in runs) / len(runs)


def main(trials: int) -> None:
    print("| Noise |", " | ".join(f"{noise:.1%}" for noise in NOISES), "|")
    for planted in PLANTED:
        found = (f"{caught(planted, noise, trials):.0%}" for noise in NOISES)
        print(f"| {planted} |", " | ".join(found), "|")
    print("| False alarms |", " | ".join(f"{false_alarms(n, trials):.1%}" for n in NOISES), "|")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 200)
