"""Each machine's results in order of time, held against the one before and against its normal.

Two runs alone cannot show how far a machine moves from run to run. A history can, so it resolves
smaller changes than `compare` does. The normal stays where it began, or a slow decline would take
it along. Only a lasting gain moves it.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from itertools import chain
from statistics import fmean, median
from typing import Literal

from jido.analysis import methods, stats, undisturbed
from jido.analysis.comparison.compare import contended
from jido.analysis.comparison.ranking import equal_operations, operation_name
from jido.analysis.disqualification import why_disqualified
from jido.analysis.grouping import grouped, mutually_alike
from jido.analysis.rates import headline, operation_key
from jido.analysis.stats import Estimate, t95
from jido.schema.result import Case, Result, Verdict
from jido.schema.settings import DEFAULT_THRESHOLD

LEAST_RUNS, NORMAL_RUNS = 3, 5

_CHANGES = {"faster", "slower"}
_LASTING_RUNS = 3
_MOST_STEPS = 20
_LEAST_SPREAD = 0.01
_WILDEST_STEP = 4.0
"""In median steps. A larger one is a change of level, and says nothing of the spread."""
_MEDIAN_VARIANCE = math.pi / 2
_LOOKS = 20
"""Every run is judged, so an interval that is wrong once in twenty would cry wolf."""

Scope = Literal["run", "device", "backend", "operation", "case"]

_SCOPES: dict[Scope, Callable[[Case], Hashable]] = {
    "run": lambda case: None,
    "device": lambda case: case.device,
    "backend": lambda case: case.label,
    "operation": operation_name,
    "case": id,
}


@dataclass(frozen=True)
class Visit:
    result: Result
    earlier: Result | None
    """The latest one before it that measured some of the same cases."""


def histories(results: Sequence[Result]) -> list[list[Visit]]:
    """Identical machines are told apart by their host. A copy of a file counts once."""
    in_order = sorted(results, key=_age)
    stated = grouped(in_order, lambda r: (r.machine.host_id, r.machine.outline().model_dump_json()))
    hosts = mutually_alike(stated.values(), lambda a, b: a[0].machine.same_host(b[0].machine))
    merged = (sorted(chain(*own), key=_age) for own in hosts)
    return [_visits(list({(r.run_id, r.created_at): r for r in own}.values())) for own in merged]


def _age(result: Result) -> tuple[datetime, bool, int]:
    """Of two states of one run, the further one comes last."""
    return result.created_at, result.complete, len(result.results)


def _visits(results: Sequence[Result]) -> list[Visit]:
    visits = []
    last_measured: dict[str, int] = {}
    for position, result in enumerate(results):
        seen = [last_measured[c.case_id] for c in result.results if c.case_id in last_measured]
        visits.append(Visit(result, results[max(seen)] if seen else None))
        last_measured.update({c.case_id: position for c in result.results if c.status == "ok"})
    return visits


@dataclass(frozen=True)
class Departure:
    """How some cases of one result stand, together, against their normal."""

    scope: Scope
    cases: Sequence[Case]
    speed: float
    """Over the normal speed, as a geometric mean."""
    verdict: Verdict
    spread: float
    """The standard deviation from run to run, as a share."""
    normal_dates: tuple[datetime, datetime]


@dataclass
class _Series:
    """One case over time, in logarithms of its speed."""

    normal: list[tuple[datetime, float]] = field(default_factory=list)
    gains: list[tuple[datetime, float]] = field(default_factory=list)
    steps: list[tuple[int, float]] = field(default_factory=list)
    """Each run's number, and its change from the one before."""
    last: float | None = None

    def add(self, number: int, when: datetime, value: float, shown: set[Verdict]) -> None:
        if self.last is not None:
            self.steps = [*self.steps[1 - _MOST_STEPS :], (number, value - self.last)]
        self.last = value
        self.gains = [*self.gains, (when, value)] if shown & _CHANGES == {"faster"} else []
        if len(self.gains) == _LASTING_RUNS:
            self.normal, self.gains = self.gains, []
        elif len(self.normal) < NORMAL_RUNS and not shown & _CHANGES:
            self.normal.append((when, value))


@dataclass(frozen=True)
class _Reading:
    case: Case
    value: float
    series: _Series

    @property
    def gap(self) -> float:
        return self.value - median(value for _, value in self.series.normal)


def departures(results: Sequence[Result]) -> list[list[Departure]]:
    """For each of one machine's results, which are in order of time.

    A result's first departure is that of the whole run. The rest are the parts that changed in a
    way that no wider one explains. It has none until its cases were measured often enough.
    """
    known: dict[Hashable, _Series] = defaultdict(_Series)
    found = []
    for number, result in enumerate(results):
        readings = [_Reading(c, _log_speed(c), known[key]) for key, c in _counted(result).items()]
        judged = _judged([each for each in readings if len(each.series.normal) >= LEAST_RUNS])
        shown: dict[int, set[Verdict]] = defaultdict(set)
        for departure in judged:
            for case in departure.cases:
                shown[id(case)].add(departure.verdict)
        for each in readings:
            each.series.add(number, result.created_at, each.value, shown[id(each.case)])
        found.append(_unexplained(judged))
    return found


def jobs(results: Sequence[Result], found: Sequence[Sequence[Departure]]) -> list[list[int]]:
    """The positions of each job's runs among one machine's results, the newest job first.

    A run is the newest of a job unless later runs have most of its cases, and most of each part
    that is slower. The job's earlier runs are those that have most of that run's cases.
    """
    counted = list(map(_counted, results))
    later: set[Hashable] = set()
    positions = []
    for last, own in reversed(list(enumerate(counted))):
        only_here = {id(case) for key, case in own.items() if key not in later}
        parts = [list(own.values()), *(d.cases for d in found[last] if d.verdict == "slower")]
        if any(2 * len(only_here.intersection(map(id, part))) > len(part) for part in parts):
            shared = (len(each.keys() & own.keys()) for each in counted[: last + 1])
            positions.append([at for at, count in enumerate(shared) if 2 * count > len(own)])
        later.update(own)
    return positions


def _counted(result: Result) -> dict[Hashable, Case]:
    """A contended case says nothing of the machine, so it is neither judged nor remembered."""
    counted: dict[Hashable, Case] = {}
    for case in result.results:
        rate = _rate(case)
        sound = case.status == "ok" and not (contended(case) or why_disqualified(case))
        if sound and (rate > 0 if rate is not None else case.timing):
            work = operation_key(case), None if rate else case.shape, case.dtype
            who = case.label, case.device, case.threads, result.settings.warm_cache
            counted[work, frozenset(case.params.items()), who, methods.case_in_words(case)] = case
    return counted


def _rate(case: Case) -> float | None:
    """Each qualification finds its own best shape, so there only the rates compare."""
    figure = headline(case) if "benchmark" in case.params else None
    return figure[0] if figure else None


def _log_speed(case: Case) -> float:
    if rate := _rate(case):
        return math.log(rate)
    assert case.timing
    by_best_rounds = undisturbed.applies(case, case.timing)
    return -math.log(undisturbed.time_s(case.timing) if by_best_rounds else case.timing.median_s)


def _judged(readings: Sequence[_Reading]) -> list[Departure]:
    """The widest scope first. A part that is the whole of a wider one is judged once."""
    judged, seen = [], set()
    for scope, key in _SCOPES.items():
        parts = list(grouped(readings, lambda each: key(each.case)).values())  # noqa: B023
        spreads = [_spread(part) for part in parts]
        typical = median(spread for spread, _ in spreads) if parts else 0.0
        for part, (spread, steps) in zip(parts, spreads, strict=True):
            members = frozenset(id(each) for each in part)
            if members not in seen:
                seen.add(members)
                # A few runs of one part can agree by chance, where those of its peers do not.
                judged.append(_judge(scope, part, max(spread, typical), steps, len(parts)))
    return judged


def _spread(readings: Sequence[_Reading]) -> tuple[float, int]:
    """From the steps between runs, which a decline hardly widens, and with their number."""
    by_run: dict[int, list[float]] = defaultdict(list)
    for each in readings:
        for number, step in each.series.steps:
            by_run[number].append(step)
    steps = [abs(fmean(own)) for own in by_run.values()]
    most = _WILDEST_STEP * median(steps)
    spread = math.sqrt(fmean(min(step, most) ** 2 for step in steps) / 2)
    return max(spread, _LEAST_SPREAD), len(steps)


def _judge(
    scope: Scope, readings: Sequence[_Reading], spread: float, steps: int, peers: int
) -> Departure:
    cases = [each.case for each in readings]
    weights = equal_operations(cases)
    gap = sum(w * each.gap for w, each in zip(weights, readings, strict=True)) / sum(weights)
    gap = min(max(gap, -50.0), 50.0)
    runs = min(len(each.series.normal) for each in readings)
    half_width = t95(steps) * spread * math.sqrt(1 + _MEDIAN_VARIANCE / runs)
    verdict = stats.verdict(Estimate(-gap, half_width, 1), DEFAULT_THRESHOLD, _LOOKS * peers)
    normals = [each.series.normal for each in readings]
    dates = min(own[0][0] for own in normals), max(own[-1][0] for own in normals)
    return Departure(scope, cases, math.exp(gap), verdict, spread, dates)


def _unexplained(judged: Sequence[Departure]) -> list[Departure]:
    kept: list[Departure] = []
    explained: dict[int, list[float]] = defaultdict(list)
    for each in judged:
        changed = each.verdict in _CHANGES
        gaps = (
            min((abs(math.log(each.speed / s)) for s in explained[id(case)]), default=math.inf)
            for case in each.cases
        )
        if not kept or (changed and max(gaps) > max(DEFAULT_THRESHOLD, 3 * each.spread)):
            kept.append(each)
            for case in each.cases if changed else ():
                explained[id(case)].append(each.speed)
    return kept
