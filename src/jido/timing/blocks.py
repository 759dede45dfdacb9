"""Warm a call up, and time one block of samples. The clock is passed in, so tests can script it."""

import gc
import math
import os
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import count, repeat
from statistics import median
from time import perf_counter
from typing import Any, Protocol

_MIN_SAMPLE_S = 1e-4
_WARM_CHUNK_S = 2e-3
_STEADY_CHUNKS = 3
_IMPROVEMENT = 0.97
CHANCE = random.SystemRandom()  # A kernel can seed the usual one.
Inspect = Callable[[Any], object]
_SAVING = 0.87
_LEAST_SAVING_S = 2e-6
_LEAST_PAIRS = 6
_MOST_PAIRS = 48


def waited_s(pid: str = "self") -> float | None:
    tasks = f"/proc/{pid}/task"
    if not os.path.exists(f"/proc/{pid}/schedstat"):
        return None
    total_ns = 0
    for thread in os.listdir(tasks):
        # A thread may end between the listing and the read.
        with suppress(OSError), open(f"{tasks}/{thread}/schedstat", "rb", buffering=0) as file:
            total_ns += int(file.read(128).split()[1])
    return total_ns / 1e9


class Timeable(Protocol):
    def clock(self) -> float: ...

    def per_call_s(self, calls: int, inspect: Inspect | None = None) -> float:
        """Make that many calls, each waited for. `inspect` gets the last result, off the clock."""

    def waited_s(self) -> float | None:
        """How long the threads that do the work have waited for a core so far."""


@dataclass(frozen=True)
class Timer:
    launch: Callable[[], Any]
    wait: Callable[[Any], object]
    clock: Callable[[], float] = perf_counter

    def per_call_s(self, calls: int, inspect: Inspect | None = None) -> float:
        launch, wait, clock = self.launch, self.wait, self.clock
        turns = repeat(None, calls - 1 if inspect else calls)
        start = clock()
        for _ in turns:
            wait(launch())
        if inspect:
            wait(last := launch())
        elapsed_s = clock() - start
        if inspect:
            inspect(last)
        return max(elapsed_s, 1e-9) / calls

    def waited_s(self) -> float | None:
        return waited_s()


@dataclass(frozen=True)
class Warmed:
    per_call_s: float | None
    calls: int


@dataclass(frozen=True)
class Block:
    samples_s: list[float]
    waited_s: float | None
    """How long the process's threads were ready to run but had no core."""
    clock_samples_s: list[float] | None = None
    """The same calls by a synchronised clock, where `samples_s` come from a device's own."""
    token_samples_s: list[float] | None = None
    """One step of generation, where `samples_s` are a language model's times for its prompt."""


def calls_per_sample(per_call_s: float) -> int:
    """Batch calls so short that reading the clock would be part of the figure."""
    return math.ceil(_MIN_SAMPLE_S / per_call_s) if per_call_s < _MIN_SAMPLE_S / 2 else 1


def warm_until_steady(timer: Timeable, limit_s: float) -> Warmed:
    """Call in chunks until several in a row bring no improvement, or the time is up."""
    deadline = timer.clock() + limit_s
    best, steady, chunk, calls = math.inf, 0, 1, 0
    while True:
        per_call = timer.per_call_s(chunk)
        calls += chunk
        steady = 0 if per_call < best * _IMPROVEMENT else steady + 1
        best = min(best, per_call)
        if steady >= _STEADY_CHUNKS or timer.clock() + per_call > deadline:
            return Warmed(best, calls)
        chunk = min(chunk * 10, math.ceil(_WARM_CHUNK_S / best))


def warm_fixed(timer: Timeable, calls: int, limit_s: float) -> Warmed:
    """Make `calls` calls, giving up as soon as they plainly cannot end within the limit."""
    start = timer.clock()
    best = math.inf
    for done in range(1, calls + 1):
        best = min(best, timer.per_call_s(1))
        if done >= 2 and timer.clock() - start + best * (calls - done) > limit_s:
            return Warmed(best, done)
    return Warmed(best if calls else None, calls)


def time_block(
    timer: Timeable, samples: int, calls: int, settle_s: float, inspect: Inspect | None = None
) -> Block:
    """Time `samples` samples of `calls` calls each. `inspect` gets the result of any one.

    The block first runs untimed for `settle_s`: another process has just had the caches, and
    this one's threads are still waking.
    """
    inspected = CHANCE.randrange(samples) if inspect else None
    with collector_paused():
        waited_before, start = timer.waited_s(), timer.clock()
        while timer.clock() - start < settle_s:
            timer.per_call_s(calls)
        samples_s = []
        for sample in range(samples):
            samples_s.append(timer.per_call_s(calls, inspect if sample == inspected else None))
            if sample == inspected and settle_s and sample + 1 < samples:
                timer.per_call_s(calls)  # The inspection has had the caches.
        waited_after = timer.waited_s()
    if waited_before is None or waited_after is None:
        return Block(samples_s, None)
    return Block(samples_s, max(waited_after - waited_before, 0.0))


def empty_call_s() -> float:
    """What the harness reads for a Python function that does nothing."""
    timer = Timer(lambda: None, lambda result: result)
    return min(timer.per_call_s(1000) for _ in range(5))


@contextmanager
def collector_paused() -> Iterator[None]:
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def repeat_share(call_s: Callable[[int], float], limit_s: float) -> float | None:
    """A repeated call's time over a first one's, if it is clearly less.

    `call_s(n)` writes the n-th of a series of operands, and times one call. So both calls of a
    pair find the caches and the threads in the same state.
    """
    deadline, shares, alike = perf_counter() + limit_s, [], 0
    for pair in count(1):
        first_s, again_s = call_s(pair), call_s(pair)
        shares.append(again_s / first_s)
        alike += again_s > min(_SAVING * first_s, first_s - _LEAST_SAVING_S)
        if alike > 3 + pair // 6:
            return None
        if pair == _MOST_PAIRS or perf_counter() > deadline:
            break
    return median(shares) if pair >= _LEAST_PAIRS and alike <= pair // 4 else None
