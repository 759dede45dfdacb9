"""A GPU's activity records. A worker passes them on as they are, and the parent reads them."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

OPEN, CLOSE = "jido_open", "jido_close"
"""The kernels that run before and after each call."""
TO_HOST, FROM_HOST = "(copy to the host)", "(copy from the host)"

Activity = tuple[int, int, str]
"""Its start and end in nanoseconds, and its name."""


class BadRecords(Exception):
    """They are missing or incomplete, and so say nothing of the calls."""


class Records(NamedTuple):
    """In a form that is brief in JSON: each span ends with the number of its name."""

    names: Sequence[str]
    spans: Sequence[Sequence[int]]

    @classmethod
    def of(cls, activities: Iterable[Activity]) -> "Records":
        numbers: dict[str, int] = {}
        spans = [(a, b, numbers.setdefault(name, len(numbers))) for a, b, name in activities]
        return cls(list(numbers), sorted(spans))


def calls_in(records: Records, count: int) -> list[list[Activity]]:
    """What ran in each of `count` marked calls, on any stream."""
    if not all(0 < start <= end for start, end, _ in records.spans):
        raise BadRecords("CUPTI gave a record without its times")
    calls, marks = list[list[Activity]](), list[str]()
    for start, end, number in records.spans:
        if (name := records.names[number]) in (OPEN, CLOSE):
            marks.append(name)
            if name == OPEN:
                calls.append([])
        elif marks[-1:] == [OPEN]:
            calls[-1].append((start, end, name))
    if marks != [OPEN, CLOSE] * count:
        raise BadRecords("CUPTI did not record every call; a profiler may be using it")
    return calls


def span_s(records: Records) -> float:
    """From the first mark to the last."""
    starts = [start for start, _, number in records.spans if records.names[number] in (OPEN, CLOSE)]
    return (starts[-1] - starts[0]) / 1e9


def busy_s(activities: Iterable[Activity]) -> float:
    """The time in which any of them ran: overlaps count once, and waits for the host not at all."""
    busy_ns = counted_to = 0
    for start, end, _ in activities:
        if end > counted_to:
            busy_ns += end - max(start, counted_to)
            counted_to = end
    return busy_ns / 1e9


def visits_host(activities: Iterable[Activity]) -> bool:
    """Whether data went to the host and then came back."""
    names = (name for _, _, name in activities)
    return TO_HOST in names and FROM_HOST in names  # The second search goes on from the first.
