"""What a whole run shows of how much its times would move if it were repeated."""

import math
from functools import cached_property
from statistics import median, stdev

from jido.analysis import stats
from jido.analysis.grouping import grouped
from jido.analysis.stats import t95
from jido.schema.result import Case, Result, Timing

_LONG_SPAN_S = 10.0
_LEAST_DEGREES = 3

Calibrations = tuple[float, float]


def is_spread(timing: Timing) -> bool:
    """Its rounds cover so long a time that their own scatter holds the machine's drift."""
    return (timing.span_s or 0) >= _LONG_SPAN_S and len(stats.kept(timing.rounds)) > 1


def _peers(case: Case) -> tuple[object, ...]:
    return case.label, case.device, case.threads


class Noise:
    def __init__(self, result: Result) -> None:
        self._result = result
        self._shifts: dict[Noise, dict[Calibrations, float]] = {}

    def drift(self, timing: Timing) -> float:
        """How far the machine moved during the run, in ways that these rounds could not see."""
        return max(self._restlessness, 0.0 if is_spread(timing) else self._round_half_width)

    def half_width(self, case: Case, timing: Timing) -> float:
        """For a spread case. A few rounds can agree by chance, so its peers count for more."""
        own = stats.time_estimate(timing.rounds).variance
        typical, count = self._typical.get(_peers(case), (own, 1))
        return t95(_LEAST_DEGREES + count) * math.sqrt((own + 2 * typical) / 3)

    def case_shifts(self, later: "Noise") -> dict[Calibrations, float]:
        """The median change of the spread cases that were timed beside each pair of readings."""
        if later not in self._shifts:
            changes: dict[Calibrations, list[float]] = {}
            for case_id in self._spread.keys() & later._spread.keys():
                a, b = self._spread[case_id][1], later._spread[case_id][1]
                if a.yardstick_gflops and b.yardstick_gflops:
                    readings = a.yardstick_gflops, b.yardstick_gflops
                    changes.setdefault(readings, []).append(math.log(b.median_s / a.median_s))
            self._shifts[later] = {readings: median(logs) for readings, logs in changes.items()}
        return self._shifts[later]

    @cached_property
    def _spread(self) -> dict[str, tuple[Case, Timing]]:
        timed = ((case, case.timing) for case in self._result.results if case.timing)
        return {case.case_id: (case, timing) for case, timing in timed if is_spread(timing)}

    @cached_property
    def _typical(self) -> dict[tuple[object, ...], tuple[float, int]]:
        found = {}
        for peers, pairs in grouped(self._spread.values(), lambda pair: _peers(pair[0])).items():
            variances = [stats.time_estimate(timing.rounds).variance for _, timing in pairs]
            found[peers] = stats.trimmed_mean(variances), len(variances)
        return found

    @cached_property
    def _round_half_width(self) -> float:
        """Of a single round, among the spread cases."""
        series = (stats.kept(timing.rounds) for _, timing in self._spread.values())
        scatters = [stdev(math.log(median(each.samples_s)) for each in kept) for kept in series]
        return 2 * median(scatters) if scatters else 0.0

    @cached_property
    def _restlessness(self) -> float:
        """The calibration kernel's standard deviation between stretches of the run."""
        by_threads: dict[int | None, set[float]] = {}
        for case in self._result.results:
            if case.timing and (gflops := case.timing.yardstick_gflops):
                by_threads.setdefault(case.threads, set()).add(math.log(gflops))
        distances = []
        for logs in by_threads.values():
            middle = median(logs)
            distances += [abs(value - middle) for value in logs]
        return 1.48 * median(distances) if distances else 0.0
