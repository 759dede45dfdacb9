"""A case's statistics, its ratio to another and its warnings, from the stored rounds alone."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import NormalDist, fmean, median
from typing import Any

import numpy as np

from jido.analysis.methods import is_kernel_time
from jido.schema.record import Notice
from jido.schema.result import Round, Ruling, Speedup, Timing, Verdict
from jido.schema.settings import Stat

_TRIM = 0.2
# A median scatters this much more than the 20% trimmed mean whose interval it borrows.
_MEDIAN_SCATTER = 1.17
_Z95 = NormalDist().inv_cdf(0.975)
_T95_FEW_DEGREES = {1: 12.706, 2: 4.303, 3: 3.182, 4: 2.776}
_MIN_PROCESS_DEGREES = 3
_MIN_ROUNDS_PER_PROCESS = 3

LUCK_GAP = math.log(1.3)
"""The least gap that counts where a side had one process, whose luck no interval can show.

Between two default runs a ratio moves by 4% at the median, and by 17% at the 90th percentile.
"""
DRIFT_GAP = math.log(2)
"""The same where the sides were not interleaved, so that the machine's drift does not cancel."""
DEVICE_GAP = math.log(1.15)
"""Either of those for a GPU's kernel time, to which the host's memory and drift matter little."""
_MIN_DRIFT_ROUNDS = 12
_DRIFT = 0.15
_NEAR_EMPTY_FACTOR = 10


@dataclass(frozen=True)
class Estimate:
    """In logarithms, so that the interval is symmetric for a ratio and its inverse."""

    centre: float
    half_width: float | None
    processes: int

    @property
    def value(self) -> float:
        return math.exp(self.centre)

    @property
    def interval(self) -> tuple[float, float] | None:
        if self.half_width is None:
            return None
        # Samples are stored to five digits, so no interval can be narrower.
        half = min(max(self.half_width, 1e-5), 20.0)
        return math.exp(self.centre - half), math.exp(self.centre + half)


def t95(degrees: int) -> float:
    """Student's two-sided 95% quantile, by its Cornish-Fisher series (right to 0.1%)."""
    if degrees in _T95_FEW_DEGREES:
        return _T95_FEW_DEGREES[degrees]
    z = _Z95
    terms = (
        (z**3 + z) / 4,
        (5 * z**5 + 16 * z**3 + 3 * z) / 96,
        (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384,
        (79 * z**9 + 776 * z**7 + 1482 * z**5 - 1920 * z**3 - 945 * z) / 92160,
    )
    return z + sum(term / degrees**power for power, term in enumerate(terms, start=1))


def widening(comparisons: int) -> float:
    """How much wider a 95% interval must be for that many to hold at once (Bonferroni)."""
    return NormalDist().inv_cdf(1 - 0.025 / max(comparisons, 1)) / _Z95


def _variance(values: Sequence[float]) -> float:
    """The standard library's is exact, in fractions, and was most of a server's work."""
    mean = fmean(values)
    return math.fsum((value - mean) ** 2 for value in values) / (len(values) - 1)


def estimate(logs: Sequence[float], processes: Sequence[int]) -> Estimate:
    """The median of one value per round, with the wider of two intervals.

    One is Yuen's, from the scatter of the rounds. The other comes from the scatter of the
    processes: memory layout can make one process slower in every round, and no number of
    rounds averages that away.
    """
    count, cut = len(logs), int(len(logs) * _TRIM)
    kept = sorted(logs)[cut : count - cut]
    by_process = defaultdict(list)
    for process, value in zip(processes, logs, strict=True):
        by_process[process].append(value)
    if count < 2:
        return Estimate(kept[0], None, 1)
    winsorized = [kept[0]] * cut + kept + [kept[-1]] * cut
    squared_error = _variance(winsorized) * (count - 1) / (len(kept) * (len(kept) - 1))
    half_width = t95(len(kept) - 1) * math.sqrt(squared_error) * _MEDIAN_SCATTER
    centres = [median(values) for values in by_process.values()]
    between = _variance(centres) / len(centres) if len(centres) > 1 else 0.0
    # With few rounds in each process, the rounds' own scatter already holds this.
    if len(centres) <= count / _MIN_ROUNDS_PER_PROCESS:
        # With one degree of freedom t is 12.7, and nothing could ever be told apart.
        quantile = t95(max(len(centres) - 1, _MIN_PROCESS_DEGREES))
        half_width = max(half_width, quantile * math.sqrt(between))
    return Estimate(median(kept), half_width, len(centres))


def trimmed_mean(samples: Sequence[float]) -> float:
    """The mean after dropping 10% at each end."""
    cut = len(samples) // 10
    return fmean(sorted(samples)[cut : len(samples) - cut])


def kept(rounds: Sequence[Round]) -> list[Round]:
    return [entry for entry in rounds if entry.dropped_reason is None]


def kept_samples(rounds: Sequence[Round]) -> list[float]:
    return [sample for entry in kept(rounds) for sample in entry.samples_s]


def centre(samples: Sequence[float], stat: Stat = "median") -> float:
    return median(samples) if stat == "median" else trimmed_mean(samples)


def shown_s(timing: Timing, stat: Stat) -> float:
    return timing.median_s if stat == "median" else timing.trimmed_mean_s


def time_estimate(rounds: Sequence[Round], stat: Stat = "median") -> Estimate:
    """Calls within a round are correlated, so each round counts once towards the interval."""
    clean = kept(rounds)
    logs = [math.log(centre(entry.samples_s, stat)) for entry in clean]
    scatter = estimate(logs, [entry.process for entry in clean])
    return replace(scatter, centre=math.log(centre(kept_samples(rounds), stat)))


def summarize(rounds: Sequence[Round], **facts: Any) -> Timing:
    samples = sorted(kept_samples(rounds))
    # What np.percentile gives, without its overhead, which was a sixth of an upload.
    p95, p99 = np.interp([0.95, 0.99], np.linspace(0, 1, len(samples)), samples)
    return Timing(
        mean_s=fmean(samples),
        median_s=median(samples),
        p95_s=float(p95),
        p99_s=float(p99),
        trimmed_mean_s=trimmed_mean(samples),
        ci95_s=time_estimate(rounds).interval,
        rounds=list(rounds),
        **facts,
    )


def paired_ratio(top: Sequence[Round], bottom: Sequence[Round], stat: Stat) -> Estimate | None:
    """One case's time over another's, round by round: what slowed both at once cancels."""
    others = {entry.round: entry for entry in kept(bottom)}
    pairs = [(entry, others[entry.round]) for entry in kept(top) if entry.round in others]
    if len(pairs) < 2:
        return None
    logs = [math.log(centre(a.samples_s, stat) / centre(b.samples_s, stat)) for a, b in pairs]
    # A slow case may have had one process only; the pairs are then grouped by the other's.
    sides = [[pair[side].process for pair in pairs] for side in (0, 1)]
    fewer, more = sorted(sides, key=lambda processes: len(set(processes)))
    return replace(estimate(logs, more), processes=len(set(fewer)))


def unpaired_ratio(top: Sequence[Round], bottom: Sequence[Round], stat: Stat) -> Estimate:
    return ratio_of(time_estimate(top, stat), time_estimate(bottom, stat))


def ratio_of(top: Estimate, bottom: Estimate, drift: float = 0.0) -> Estimate:
    """Of two independent times. `drift` is the half width that neither's own rounds can show."""
    half_width = None
    if top.half_width is not None and bottom.half_width is not None:
        half_width = math.hypot(top.half_width, bottom.half_width, drift)
    return Estimate(top.centre - bottom.centre, half_width, min(top.processes, bottom.processes))


def verdict(slowdown: Estimate, threshold: float, comparisons: int) -> Verdict:
    """Judge the ratio of a new time to an old one, as one of `comparisons` made together.

    A change must be both real (the interval excludes 1) and large enough to matter.
    """
    if slowdown.half_width is None:
        return "inconclusive"
    size, matters = abs(slowdown.centre), math.log1p(threshold)
    if size > max(slowdown.half_width * widening(comparisons), matters):
        return "slower" if slowdown.centre > 0 else "faster"
    return "same" if size + slowdown.half_width <= matters else "inconclusive"


@dataclass(frozen=True)
class LeastGap:
    """What a gap must exceed, for a cause that no interval can show."""

    size: float
    cause: str
    remedy: str

    @property
    def why(self) -> str:
        return f"{self.cause} cannot show a gap under {math.expm1(self.size):.0%}. {self.remedy}"


def one_process(size: float) -> LeastGap:
    return LeastGap(size, "one process", "Use --processes 2.")


def ruling(
    slowdown: Estimate,
    threshold: float,
    comparisons: int,
    remedy: str = "Raise --budget or --iterations, or use a quieter machine.",
    least: LeastGap | None = None,
    same_stands: bool = False,
) -> Ruling:
    """The verdict, with what it could have seen. `remedy` is what would narrow the interval.

    A gap under `least` is inconclusive, unless it is `same` and `same_stands`.
    """
    if slowdown.half_width is None:
        return Ruling(verdict="inconclusive", why=f"one round gives no interval. {remedy}")
    found, floor = verdict(slowdown, threshold, comparisons), least.size if least else 0.0
    margin, why = slowdown.half_width * widening(comparisons), None
    too_small = abs(slowdown.centre) <= floor and not (same_stands and found == "same")
    if least and too_small and (found != "inconclusive" or floor > margin):
        found, why = "inconclusive", least.why
    elif found == "inconclusive" and margin > math.log1p(threshold):
        why = f"the times vary too much to show so small a gap. {remedy}"
    elif found == "inconclusive":
        why = "the gap is too near the threshold to say on which side it lies. Raise --threshold."
    # A lead counts in its favour: it would have to be lost before any slowdown began.
    unseen = min(max(margin, floor) + min(slowdown.centre, 0), 20.0)
    resolution = threshold if found == "same" else max(round(math.expm1(unseen), 6), threshold)
    return Ruling(verdict=found, resolution=max(resolution, 0), why=why)


def speedup(
    baseline: Timing, timing: Timing, stat: Stat, threshold: float, comparisons: int
) -> Speedup:
    paired, least, by_device = None, None, is_kernel_time(timing.method)
    if baseline.interleaved and timing.interleaved:
        paired = paired_ratio(baseline.rounds, timing.rounds, stat)
    ratio = paired or unpaired_ratio(baseline.rounds, timing.rounds, stat)
    if paired is None:
        remedy = "Raise --budget, or choose a shape at which both fit in memory."
        least = LeastGap(DEVICE_GAP if by_device else DRIFT_GAP, "sides that took no turns", remedy)
    elif ratio.processes < 2:
        least = one_process(DEVICE_GAP if by_device else LUCK_GAP)
    found = ruling(replace(ratio, centre=-ratio.centre), threshold, comparisons, least=least)
    return Speedup(ratio=ratio.value, ci95=ratio.interval, **vars(found))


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
