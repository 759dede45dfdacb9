"""A case's time in its least disturbed rounds, by which runs that took no turns are compared.

Other work on a host only ever slows a round, so the best round repeats far better than the median
of all. A GPU's own clock does not feel the host, and in a qualification the slow rounds are the
evidence of throttling. Both keep the centre of all their samples.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean, median, stdev

from jido.analysis import methods, stats
from jido.analysis.grouping import grouped
from jido.analysis.stats import Estimate
from jido.schema.result import Case, Round, Timing
from jido.schema.settings import Stat

_MOST_ROUNDS = 8
"""The best of more rounds is lower, so a long series counts as the best of this many."""
_STEADY_ROUNDS, _STEADY_SHARE = 3, 0.4
_RESTLESS = math.log(1.1)
_RESTLESS_DOUBT = 0.03
"""Where some rounds were far slower than the best, that may have been slowed by this much."""


def applies(case: Case, timing: Timing) -> bool:
    return not (methods.on_device(timing.method) or "benchmark" in case.params)


def shared_rounds(timings: Sequence[Timing]) -> int:
    """Of how many rounds each may take its best."""
    return min([_MOST_ROUNDS, *(len(stats.kept(each.rounds)) for each in timings)])


def _logs(rounds: Sequence[Round], stat: Stat) -> list[float]:
    return sorted(math.log(stats.centre(each.samples_s, stat)) for each in stats.kept(rounds))


def _best_of(logs: Sequence[float], count: int) -> float:
    """The least of `count` of these sorted values, averaged over every way to choose them."""
    count = min(count, len(logs))
    ways = math.comb(len(logs), count)
    return math.fsum(
        math.comb(len(logs) - 1 - place, count - 1) / ways * value
        for place, value in enumerate(logs)
    )


def luck(timing: Timing, stat: Stat = "median") -> float:
    """How far a process stays behind the best round, if too steadily for a disturbance."""
    gaps, best = [0.0], math.log(time_s(timing, stat))
    for own in grouped(stats.kept(timing.rounds), lambda each: each.process).values():
        logs = _logs(own, stat)
        gap, scatter = median(logs) - best, logs[-1 - len(logs) // 4] - logs[0]
        if len(logs) >= _STEADY_ROUNDS and scatter < _STEADY_SHARE * gap:
            gaps.append(gap)
    return max(gaps)


def time_s(timing: Timing, stat: Stat = "median", count: int = _MOST_ROUNDS) -> float:
    """`count` is from `shared_rounds`."""
    return math.exp(_best_of(_logs(timing.rounds, stat), count))


def lead(timing: Timing, stat: Stat = "median", count: int = _MOST_ROUNDS) -> float:
    """What the best round owes to the second half of its rounds. Little, if others confirm it."""
    logs = _logs(timing.rounds, stat)
    return _best_of(logs, max(min(count, len(logs)) // 2, 1)) - _best_of(logs, count)


def is_restless(timing: Timing, stat: Stat) -> bool:
    logs = _logs(timing.rounds, stat)
    return logs[-1] - logs[0] > _RESTLESS


def estimates(timings: Sequence[Timing], stat: Stat, run_doubts: Sequence[float]) -> list[Estimate]:
    """Of the sides of a comparison. A few rounds can agree by chance, where a run's do not."""
    count, found = shared_rounds(timings), []
    bests = [math.log(time_s(timing, stat, count)) for timing in timings]
    for timing, best, run_doubt in zip(timings, bests, run_doubts, strict=True):
        rounds = stats.kept(timing.rounds)
        restless = _RESTLESS_DOUBT if is_restless(timing, stat) else 0.0
        # A lucky process can explain only its own side's lead.
        lucky = luck(timing, stat) if best == min(bests) else 0.0
        half_width = max(lead(timing, stat, count), run_doubt, restless, lucky)
        processes = len({each.process for each in rounds})
        found.append(Estimate(best, half_width if rounds[1:] else None, processes))
    return found


def with_slow_calls(time: Estimate, timing: Timing) -> Estimate:
    """That time as a mean: raised by what each round's slow calls add to its median."""
    rounds = stats.kept(timing.rounds)
    if time.half_width is None or len(rounds) < 2:
        return time
    excess = [fmean(each.samples_s) / median(each.samples_s) for each in rounds]
    mean = fmean(excess)
    doubt = stats.t95(len(excess) - 1) * stdev(excess) / math.sqrt(len(excess)) / mean
    half_width = math.hypot(time.half_width, doubt)
    return replace(time, centre=time.centre + math.log(mean), half_width=half_width)


def case_of(case: Case, stat: Stat = "median", count: int = _MOST_ROUNDS) -> Case:
    """The case with that time as its centre, and the rates that follow."""
    timing = case.timing
    if not (timing and applies(case, timing) and stats.kept(timing.rounds)):
        return case
    seconds = time_s(timing, stat, count)
    centres = {"median_s": seconds, "trimmed_mean_s": seconds, "ci95_s": None}
    return methods.retimed(case, timing.model_copy(update=centres))
