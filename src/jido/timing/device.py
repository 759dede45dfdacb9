"""Time work that a device finishes later: by its own events, and by a synchronised clock."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import compress
from time import perf_counter
from typing import Any, Protocol

from jido.timing.blocks import CHANCE, Block, Inspect, Timer, time_block

Launch = Callable[[], Any]

_MOST_EVICTIONS = 16
_LEAD = 1.5
_LOAD_CHUNK_S = 0.02


class Queue(Protocol):
    """A device's stream of work. Only `drain` waits."""

    def record(self, event: int) -> None:
        """Have the device note the time when it gets here. Events are numbered from 0."""

    def between_s(self, start: int, end: int) -> float: ...

    def evict(self) -> None:
        """Overwrite a buffer larger than the device's caches."""

    def drain(self) -> None:
        """Wait for the whole device, not this stream alone."""

    def capture(self, launch: Launch) -> Launch | None:
        """A replay of `launch` as a graph, with its result; None where there are no graphs."""


@dataclass(frozen=True)
class ColdTimer(Timer):
    cache: Queue | None = None

    def per_call_s(self, calls: int, inspect: Inspect | None = None) -> float:
        assert self.cache
        total_s = 0.0
        for _ in range(calls):
            self.cache.evict()
            self.cache.drain()
            total_s += super().per_call_s(1, inspect)
        return total_s / calls


class EventTimer:
    """Each sample is `calls` calls between two events, and nothing waits until the last."""

    def __init__(self, queue: Queue, launch: Launch, cold: bool, graph: bool, calls: int) -> None:
        def several() -> Any:
            for _ in range(calls - 1):
                launch()
            return launch()

        self._queue, self._calls = queue, calls
        # A graph holds addresses only, so whatever the call owns, such as a scale, is kept here.
        self._direct = several if calls > 1 else launch
        self.replay = queue.capture(self._direct) if graph else None
        self._launch = self.replay or self._direct
        self._evictions = self._evictions_to_lead() if cold else 0
        self.method = "+".join(
            compress(("device_events", "graph", "cold"), (True, self.replay, cold))
        )

    def capture_again(self) -> None:
        """After other work, which may have replaced a buffer that the graph uses."""
        if self.replay:
            self._direct()  # It may allocate or compile, which a capture does not allow.
            self.replay = self._queue.capture(self._direct)
            self._launch = self.replay or self._direct

    def _evictions_to_lead(self) -> int:
        """Evicting also keeps the device busy while the host queues the call behind it.

        With too little of it the device would reach the first event early, and count its wait
        for the host as the kernel's time.
        """
        queue, host_s, evict_s = self._queue, math.inf, math.inf
        for _ in range(3):
            queue.evict()
            start = perf_counter()
            queue.record(0)
            queue.evict()
            queue.record(1)
            self._launch()
            host_s = min(host_s, perf_counter() - start)
            queue.drain()
            evict_s = min(evict_s, queue.between_s(0, 1))
        return min(math.ceil(_LEAD * host_s / max(evict_s, 1e-6)), _MOST_EVICTIONS)

    def samples_s(self, count: int, inspect: Inspect | None = None) -> list[float]:
        queue = self._queue
        for sample in range(count):
            for _ in range(self._evictions):
                queue.evict()
            result = None  # Else two outputs would be held at once.
            queue.record(2 * sample)
            result = self._launch()
            queue.record(2 * sample + 1)
        queue.drain()
        if inspect:
            inspect(result)
        spans = (queue.between_s(2 * sample, 2 * sample + 1) for sample in range(count))
        return [max(span, 1e-9) / self._calls for span in spans]

    def run(self, calls: int) -> int:
        """Make about that many calls back to back, and say how many."""
        launches = math.ceil(calls / self._calls)
        for _ in range(launches):
            self._launch()
        self._queue.drain()
        return launches * self._calls


def time_device_block(
    events: EventTimer, timer: Timer, samples: int, settle_s: float, inspect: Inspect | None = None
) -> Block:
    """Settle under the very load that is timed, since a GPU's clock follows its power draw."""
    start = perf_counter()
    while perf_counter() - start < settle_s:
        events.samples_s(samples)
    # A reply holds one output, from either series.
    of_events = CHANCE.random() < 0.5
    by_events = events.samples_s(samples, inspect if of_events else None)
    if inspect and of_events and settle_s:
        events.samples_s(samples)  # The device has been idle.
    by_clock = time_block(timer, samples, 1, 0.0, None if of_events else inspect)
    return Block(by_events, by_clock.waited_s, by_clock.samples_s)


@dataclass(frozen=True)
class Load:
    """A spell of nothing but calls, on `perf_counter`'s scale, which processes share."""

    began_s: float
    ended_s: float
    calls: int


def keep_busy(events: EventTimer | None, timer: Timer, seconds: float, per_call_s: float) -> Load:
    """Run calls without evictions, so that what the device draws is the kernel's own."""
    chunk, calls, began = math.ceil(_LOAD_CHUNK_S / per_call_s), 0, perf_counter()
    while perf_counter() - began < seconds:
        if events:
            calls += events.run(min(chunk, 1000))
        else:
            timer.wait(timer.launch())
            calls += 1
    return Load(began, perf_counter(), calls)
