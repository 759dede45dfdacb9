"""Warnings that follow from a case's own rounds."""

import math
from statistics import median

from jido.analysis.statistics.stats import kept, kept_samples, unpaired_ratio
from jido.schema.record import Notice
from jido.schema.result import Timing

_MIN_DRIFT_ROUNDS = 12
_DRIFT = 0.15
_NEAR_EMPTY_FACTOR = 10


def timing_notices(timing: Timing, empty_call_s: float) -> list[Notice]:
    found = (drift(timing), few_samples(timing), near_empty_call(timing, empty_call_s))
    return [notice for notice in found if notice]


def drift(timing: Timing) -> Notice | None:
    """A trend, not a spell or a step: each third of the rounds lies well beyond the last."""
    rounds = kept(timing.rounds)
    if len(rounds) < _MIN_DRIFT_ROUNDS:
        return None
    third = len(rounds) // 3
    parts = rounds[:third], rounds[third:-third], rounds[-third:]
    early, middle, late = (median(kept_samples(part)) for part in parts)
    change = unpaired_ratio(parts[2], parts[0], "median")
    if late == early or not 0.25 < (middle - early) / (late - early) < 0.75:
        return None
    if abs(change.centre) <= max(math.log1p(_DRIFT), change.half_width or 0):
        return None
    cause = "heat, a power limit or a leak" if late > early else "an unfinished warm-up"
    return Notice(
        code="drift",
        message=f"The time moved by {change.value - 1:+.0%} while it was measured. The cause may "
        f"be {cause}, or other work on the same host. Run it again with a larger --budget.",
    )


def few_samples(timing: Timing, option: str = "--iterations") -> Notice | None:
    count = len(kept_samples(timing.rounds))
    if count >= 100:
        return None
    tails = "p95 and p99 are" if count < 20 else "p99 is"
    return Notice(
        code="few_samples",
        message=f"With {count} samples, {tails} little more than the slowest one. "
        f"For tails, use {option} 100 or more.",
    )


def near_empty_call(timing: Timing, empty_call_s: float) -> Notice | None:
    if timing.median_s >= _NEAR_EMPTY_FACTOR * empty_call_s:
        return None
    return Notice(
        code="near_empty_call",
        message=f"An empty call takes {empty_call_s * 1e9:.0f} ns, over a tenth of this time, so "
        "Python's own overhead is much of the figure. Give each call more work.",
    )
