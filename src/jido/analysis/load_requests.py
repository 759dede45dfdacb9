"""The requests of one level of load: their figures, intervals, and whether they meet the limits.

Requests that overlap suffer together, so nothing here takes them to be independent.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from jido.analysis.stats import t95
from jido.schema.load import LoadPoint, LoadSettings, RequestLog, Span

Column = np.ndarray[Any, Any]

MAY_MISS = 0.05

# Wald's sequential test tells a share of misses of half that from one of twice that.
_PER_MISS, _PER_HIT = math.log(0.10 / 0.025), math.log(0.90 / 0.975)
_SURE, _LIKELY = math.log(19), math.log(9)
_LEAST_BY_MARGIN, _LASTING_REQUESTS = 20, 40
_TOLERANCE_FACTOR = 2.4
"""With 20 normal values, 95% of all lie under their mean and this many deviations (Owen)."""
_MOST_REQUESTS, _MOST_TURNS = 300, 12
"""After both, the share is too near 5% for a test, and counts as it is."""
_BATCHES = (4, 8)
_LEAST_IN_BATCH = 5
_LEAST_BURST = 4
_LEAST_HALF_WIDTH = 0.002


@dataclass(frozen=True)
class Requests:
    """Columns, with NaN for what is unknown."""

    due_s: Column
    end_s: Column
    outcome: Column
    ttft_s: Column
    """For a request that still waits, the time that it has waited."""
    tpot_s: Column
    tokens: Column
    chunks: Column
    prompt_tokens: Column
    cached_tokens: Column

    def __len__(self) -> int:
        return len(self.due_s)

    def __getitem__(self, which: Any) -> "Requests":
        return Requests(*(getattr(self, each.name)[which] for each in fields(self)))

    @property
    def ok(self) -> Column:
        return np.asarray(self.outcome == "ok")

    @property
    def is_open(self) -> Column:
        return np.asarray(self.outcome == "open")

    @property
    def failed(self) -> Column:
        return ~(self.ok | self.is_open)


def read_log(log: RequestLog) -> Requests:
    own = {k: np.array(getattr(log, k), float) for k in RequestLog.model_fields if k != "outcome"}
    outcome, first = np.array(log.outcome, str), own.pop("first_s")
    later = own["tokens"] - own.pop("first_tokens")
    streamed = (outcome == "ok") & (later > 0) & (own["chunks"] > 1)
    tpot = np.where(streamed, (own.pop("last_s") - first) / np.fmax(later, 1), np.nan)
    ttft = np.where(np.isnan(first) & (outcome == "open"), own["end_s"], first)
    return Requests(outcome=outcome, ttft_s=ttft, tpot_s=np.maximum(tpot, 0), **own)


def counted(point: LoadPoint, limits: LoadSettings) -> Requests:
    """Those after the warm-up that ended, and those under way that are late already.

    Leaving out all that are under way would leave out the slowest. But a miss shows sooner than a
    whole reply, so one amid replies that still stream waits until the replies up to it have ended.
    """
    every = read_log(point.log or RequestLog())
    own = every[every.due_s >= point.from_s]
    longest = own.ttft_s[own.ok].max(initial=0) if own.ok.any() else math.inf
    late = own.ttft_s > (limits.max_ttft_s or (2 * longest if point.rate else math.inf))
    began = ~late & (own.ttft_s < own.end_s)
    streaming = own.due_s[began & own.is_open]
    ended_in_turn = began & (own.due_s < streaming.min(initial=math.inf))
    known_to = own.due_s[own.ok | ended_in_turn].max(initial=-math.inf)
    too_soon = (known_to < own.due_s) & (own.due_s < streaming.max(initial=-math.inf))
    return own[(~own.is_open | late) & ~too_soon]


def strain(requests: Requests, limits: LoadSettings) -> Column:
    """Each one's time over its nearest limit. It is infinite where that cannot be shown to hold."""
    found = np.zeros(len(requests))
    if limits.max_ttft_s:
        found = requests.ttft_s / limits.max_ttft_s
    if limits.max_tpot_s:
        no_second_token = (requests.tokens == 1) | requests.is_open
        found = np.maximum(found, np.where(no_second_token, 0, requests.tpot_s / limits.max_tpot_s))
    return np.where(requests.failed | np.isnan(found), math.inf, found)


def usual_strain(requests: Requests, limits: LoadSettings) -> float:
    """The strain that 95% of them stay within."""
    strains = np.sort(strain(requests, limits))
    return float(strains[-1 - int(MAY_MISS * len(strains))]) if len(strains) else math.inf


def _bursts(missed: Requests, limits: LoadSettings) -> int:
    """How many misses did not overlap. One stall makes many requests late, and is one event."""
    late = missed.ttft_s > (limits.max_ttft_s or math.inf)
    ends = missed.due_s + np.where(late, missed.ttft_s, missed.end_s)
    count, free = 0, -math.inf
    for end, due in sorted(zip(ends.tolist(), missed.due_s.tolist(), strict=True)):
        if due >= free - 1e-5:
            count, free = count + 1, end
    return count


def in_flight(point: LoadPoint, requests: Requests) -> int:
    """How many requests are under way at once."""
    typical_s = float(np.median(requests.end_s)) if len(requests) else 0.0
    return point.concurrency or max(round((point.rate or 0) * typical_s), 1)


def meets(requests: Requests, limits: LoadSettings, users: int, sure: bool) -> bool | None:
    """Whether 95% meet the limits, or None while it is too soon to say.

    Unless it must be `sure`, it is a first impression, which only steers a search.
    """
    strains = strain(requests, limits)
    count, misses = len(requests), int((strains > 1).sum())
    within = misses <= MAY_MISS * count
    evidence = misses * _PER_MISS + (count - misses) * _PER_HIT
    bursts = _bursts(requests[strains > 1], limits)
    evidence *= bursts / misses if misses else 1
    if count >= max(_MOST_REQUESTS, _MOST_TURNS * users):
        return within
    if not within:
        all_turns_missed = misses >= max(0.5 * count, 3 * users, 3)
        needed = _SURE if sure and misses < 0.8 * count else _LIKELY
        # A level that is still over after this many is so near that either answer would do.
        lasting = count >= max(_LASTING_REQUESTS, 4 * users) and bursts > 1
        return False if evidence >= needed or all_turns_missed or lasting else None
    if not sure:
        return True if count >= max(3, users / 2) else None
    if evidence <= -_SURE and count >= 3 * users:
        return True
    if misses or count < max(_LEAST_BY_MARGIN, 2 * users):
        return None
    # Times far inside the limits say more than the mere count of those that met them.
    logs = np.log(np.maximum(strains, 1e-9))
    return True if logs.mean() + _TOLERANCE_FACTOR * logs.std(ddof=1) < 0 else None


def percentile(values: Column, percent: float) -> float | None:
    known = values[~np.isnan(values)]
    return float(np.percentile(known, percent)) if len(known) else None


def mean(values: Column) -> float | None:
    known = values[~np.isnan(values)]
    return float(known.mean()) if len(known) else None


def output_tokens(requests: Requests) -> float | None:
    """Of those that succeeded. One that reported none is taken to be like the others."""
    if not requests.ok.any():
        return 0.0
    each = mean(requests.tokens[requests.ok])
    return None if each is None else each * int(requests.ok.sum())


def successes(requests: Requests) -> float:
    return float(requests.ok.sum())


def closed_rate(
    requests: Requests, users: int, amount: Callable[[Requests], float | None]
) -> float | None:
    """By Little's law, so that it does not matter where in a request the level began or ended."""
    ended = requests[~requests.is_open]
    total, seconds = amount(ended), float(ended.end_s.sum())
    return users * total / seconds if seconds and total is not None else None


def batches(requests: Requests, users: int, least: int = _LEAST_IN_BATCH) -> list[list[Requests]]:
    """Ways to cut them into stretches of time, each so long that all users have a turn in it."""
    ways = (n for n in _BATCHES if len(requests) >= n * max(users, least))
    return [[requests[part] for part in np.array_split(np.arange(len(requests)), n)] for n in ways]


def half_width(ways: list[list[float | None]]) -> float | None:
    """By batch means. Long batches hold slow swings and short ones are many: the wider counts."""
    known = [np.array(each, float) for each in ways if None not in each]
    widths = (t95(len(x) - 1) * float(x.std(ddof=1)) / math.sqrt(len(x)) for x in known)
    return max(widths, default=None)


def interval(value: float | None, ways: list[list[float | None]]) -> Span | None:
    """Around a positive figure, given its value in each batch. Latencies are skewed, so in logs."""
    if not value or (half := half_width(ways)) is None:
        return None
    factor = math.exp(min(max(half / value, _LEAST_HALF_WIDTH), 5))
    return value / factor, value * factor


def share_interval(share: float, count: int, ways: list[list[float | None]]) -> Span | None:
    """Wilson's, for as many independent requests as would scatter like these batches."""
    if (half := half_width(ways)) is None:
        return None
    z = 1.96
    # Misses come in bursts, and a stretch without one says nothing of their size.
    most = count / _LEAST_BURST
    n = min(most, max(share * (1 - share) * (z / half) ** 2, 1)) if half else most
    centre = (share + z * z / (2 * n)) / (1 + z * z / n)
    reach = z * math.sqrt(share * (1 - share) / n + (z / (2 * n)) ** 2) / (1 + z * z / n)
    return round(max(centre - reach, 0), 9), round(min(centre + reach, 1), 9)
