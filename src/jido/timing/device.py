"""Time work that a device finishes later: by its records or its events, and by the host's clock."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from time import perf_counter, sleep
from typing import Any, Protocol

from jido.timing.blocks import CHANCE, Block, Inspect, Timeable, Timer, time_block
from jido.timing.records import BadRecords, Records

Launch = Callable[[], Any]

_MOST_EVICTIONS = 16
_LEAD = 1.5
# An H100 keeps its full clock if it rests for as long as it works. Other cards have less to spare.
_REST_FACTOR = 2
_LEAST_HEAVY_S = 5e-5
_LONGEST_REST_S = 0.1


class Queue(Protocol):
    """A device's stream of work. Only `drain` waits."""

    def record(self, event: int) -> None:
        """Have the device note the time when it gets here. Events are numbered from 0."""

    def between_s(self, start: int, end: int) -> float: ...

    def drain(self) -> None:
        """Wait for the whole device, not this stream alone."""

    def capture(self, launch: Launch) -> Launch | None:
        """A replay of `launch` as a graph, with its result; None where there are no graphs."""


class DeviceCache(Protocol):
    """A device's cache, as it can be emptied for every framework."""

    state: str | None
    """How a call finds it: `clean`, `cold` with dirty lines, or None if it is left warm."""
    opened: int

    def evict(self) -> None:
        """Without waiting."""

    def open(self) -> None:
        """Empty it, mark the start of a call, and wait for the device."""

    def close(self) -> None:
        """Wait for the device, and mark the end of the call."""


class ActivitySource(Protocol):
    def start(self) -> None: ...

    def stop(self) -> Records: ...


def method_name(*parts: object) -> str:
    return "+".join(str(part) for part in parts if part)


def rest(call_s: float) -> None:
    """Back to back, heavy calls drift in and out of a GPU's power cap."""
    if call_s > _LEAST_HEAVY_S:
        sleep(min(_REST_FACTOR * call_s, _LONGEST_REST_S))


@dataclass(frozen=True)
class RestedTimer(Timer):
    """Each call is made alone, between the cache's marks."""

    cache: DeviceCache | None = None

    def per_call_s(self, calls: int, inspect: Inspect | None = None) -> float:
        assert self.cache
        total_s = 0.0
        for _ in range(calls):
            self.cache.open()
            start = self.clock()
            self.wait(result := self.launch())
            call_s = max(self.clock() - start, 1e-9)
            self.cache.close()
            if inspect:
                inspect(result)
            del result  # Else two outputs would be held at once.
            rest(call_s)
            total_s += call_s
        return total_s / calls


class EventTimer:
    """Each sample is `calls` calls between two events."""

    def __init__(
        self,
        queue: Queue,
        launch: Launch,
        emptied_by: DeviceCache | Callable[[], object] | None,
        graph: bool = False,
        calls: int = 1,
    ) -> None:
        """With a `DeviceCache`, the device rests after each sample. Else they run back to back."""

        def several() -> Any:
            for _ in range(calls - 1):
                launch()
            return launch()

        self._queue, self.calls = queue, calls
        self._cache = None if callable(emptied_by) else emptied_by
        self._evict: Any = getattr(emptied_by, "evict", emptied_by)
        # A graph holds addresses only, so whatever the call owns, such as a scale, is kept here.
        self._direct = several if calls > 1 else launch
        self.replay = queue.capture(self._direct) if graph else None
        self.launch = self.replay or self._direct
        self._evictions = self._evictions_to_lead() if emptied_by else 0
        state = (self._cache.state, "rested") if self._cache else (emptied_by and "cold",)
        self.method = method_name("device_events", self.replay and "graph", *state)

    def capture_again(self) -> None:
        """After other work, which may have replaced a buffer that the graph uses."""
        if self.replay:
            self._direct()  # It may allocate or compile, which a capture does not allow.
            self.replay = self._queue.capture(self._direct)
            self.launch = self.replay or self._direct

    def _evictions_to_lead(self) -> int:
        """Evicting also keeps the device busy while the host queues the call behind it.

        With too little of it the device would reach the first event early, and count its wait
        for the host as the kernel's time.
        """
        queue, host_s, evict_s = self._queue, math.inf, math.inf
        for _ in range(3):
            self._evict()
            start = perf_counter()
            queue.record(0)
            self._evict()
            queue.record(1)
            self.launch()
            host_s = min(host_s, perf_counter() - start)
            queue.drain()
            evict_s = min(evict_s, queue.between_s(0, 1))
        return min(math.ceil(_LEAD * host_s / max(evict_s, 1e-6)), _MOST_EVICTIONS)

    def samples_s(self, count: int, inspect: Inspect | None = None) -> list[float]:
        queue = self._queue
        for sample in range(count):
            if self._cache:
                self._cache.open()
            for _ in range(self._evictions):
                self._evict()
            result = None  # Else two outputs would be held at once.
            queue.record(2 * sample)
            result = self.launch()
            queue.record(2 * sample + 1)
            if self._cache:
                queue.drain()
                rest(queue.between_s(2 * sample, 2 * sample + 1))
        queue.drain()
        if inspect:
            inspect(result)
        spans = (queue.between_s(2 * sample, 2 * sample + 1) for sample in range(count))
        return [max(span, 1e-9) / self.calls for span in spans]


def _either(inspect: Inspect | None) -> tuple[Inspect | None, Inspect | None]:
    """A reply holds one output, from either series."""
    return (inspect, None) if CHANCE.random() < 0.5 else (None, inspect)


def time_by_events(
    events: EventTimer, timer: Timeable, samples: int, settle_s: float, inspect: Inspect | None
) -> Block:
    """Settle under the very load that is timed, since a GPU's clock follows its power draw."""
    start, (first, second) = perf_counter(), _either(inspect)
    while perf_counter() - start < settle_s:
        events.samples_s(samples)
    by_events = events.samples_s(samples, first)
    if first and settle_s:
        events.samples_s(samples)  # The device has been idle.
    by_clock = time_block(timer, samples, 1, 0.0, second)
    return Block(by_events, by_clock.waited_s, by_clock.samples_s)


class Recording:
    """The records of the marked calls that are made until `finish`."""

    def __init__(self, recorder: ActivitySource, cache: DeviceCache) -> None:
        self._recorder, self._cache, self._opened = recorder, cache, cache.opened
        self._fault: str | None = None
        try:
            recorder.start()
        except BadRecords as error:
            self._fault = str(error)

    def finish(self) -> dict[str, Any]:
        """For a reply."""
        try:
            records = self._recorder.stop()
        except BadRecords as error:
            return {"fault": self._fault or str(error)}
        return {
            "fault": self._fault,
            "records": records,
            "calls": self._cache.opened - self._opened,
        }


def time_by_records(
    recording: Recording, timer: Timeable, samples: int, settle_s: float, inspect: Inspect | None
) -> tuple[Block, dict[str, Any]]:
    """The call times come from calls of their own, since recording slows each launch."""
    first, second = _either(inspect)
    try:
        time_block(timer, samples, 1, settle_s, first)
    finally:
        recorded = recording.finish()
    return time_block(timer, samples, 1, 0.0, second), recorded


@dataclass(frozen=True)
class Burst:
    """Calls back to back, with a warm cache. Processes share the `perf_counter` of its times."""

    calls: int
    began_s: float
    launched_s: float
    ended_s: float

    @property
    def seconds(self) -> float:
        return self.ended_s - self.began_s


def burst(
    timer: Timer, events: EventTimer | None, queue: Queue | None, calls: int, limit_s: float
) -> Burst:
    """Without a `queue`, another thread may do the launching, so each result is waited for.

    That happens one call late, which keeps the device at work.
    """
    launch, each = (events.launch, events.calls) if events else (timer.launch, 1)
    made, began_s = each, perf_counter()
    result = launch()
    while made < calls and perf_counter() - began_s < limit_s:
        earlier, result = None if queue else result, None  # Else two outputs are held at once.
        result = launch()
        if not queue:
            timer.wait(earlier)
        del earlier
        made += each
    if not queue:
        timer.wait(result)
    launched_s = perf_counter()
    if queue:
        queue.drain()
    return Burst(made, began_s, launched_s, perf_counter())
