"""Take the rounds of one of the runbook's measurements."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from time import perf_counter, sleep

from jido.backends.adapter import Launch

ROUNDS = 8

_SAMPLE_S = 5e-3
_MOST_SAMPLES = 25
_MOST_CALLS = 500
_LEAST_READINGS = 3

Sampler = Callable[[int], list[float]]
"""Makes that many calls back to back, and gives the seconds of each."""


@dataclass
class Measured:
    rounds: list[list[float]]
    """Seconds for one call."""
    method: str = "wall_clock"
    calls_per_sample: int = 1
    implementation: str | None = None
    compute_dtype: str | None = None
    relative: float | None = None
    max_abs: float | None = None
    compared: int = 0
    """Outputs held against the first one, or words of memory against what was written."""
    mismatched: int = 0
    exact: bool = False
    covered_bytes: int | None = None
    digests: list[str] = field(default_factory=list)
    """Of a training step's gradients, one for each pass."""


def per_call_s(launch: Launch, wait: Launch, calls: int) -> float:
    """One wait for all the calls, so that a device never runs dry between them."""
    start = perf_counter()
    for _ in range(calls):
        launch()
    wait()
    return max(perf_counter() - start, 1e-9) / calls


def calls_in(seconds: float, call_s: float) -> int:
    return min(math.ceil(seconds / call_s), _MOST_CALLS)


def samples_in(seconds: float, sample_s: float) -> int:
    """For each round."""
    return min(math.ceil(seconds / ROUNDS / sample_s), _MOST_SAMPLES)


def settle(sampler: Sampler, block: int, seconds: float) -> None:
    """Heat under the very load that is timed, since a GPU's clock follows its power draw."""
    ends_s = perf_counter() + seconds
    while perf_counter() < ends_s:
        sampler(block)


def readings_s(sampler: Sampler, block: int, seconds: float, rest: float = 0.0) -> list[float]:
    """After each block of calls, the device idles for `rest` times as long as they took."""
    ends_s, samples = perf_counter() + seconds, list[float]()
    while len(samples) < _LEAST_READINGS or perf_counter() < ends_s:
        samples += sampler(block)
        if rest:
            sleep(rest * sum(samples[-block:]))
    return samples


def by_clock(
    launch: Launch, wait: Launch, seconds: float, agree: Callable[[float], float] = float
) -> Measured:
    """Ranks must all make the same number of calls: `agree` gives them one estimate."""
    per_call_s(launch, wait, 1)
    call_s = agree(per_call_s(launch, wait, 2))
    calls = calls_in(_SAMPLE_S, call_s)
    samples = samples_in(seconds, calls * call_s)
    rounds = [[per_call_s(launch, wait, calls) for _ in range(samples)] for _ in range(ROUNDS)]
    return Measured(rounds, calls_per_sample=calls)
