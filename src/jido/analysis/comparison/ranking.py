"""The one ranking: of the rows at one task, and of backends, dtypes or threads over many."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from pydantic import ValidationError

from jido.analysis import stats
from jido.analysis.comparison import compare
from jido.analysis.comparison.noise import Noise
from jido.analysis.grouping import grouped
from jido.analysis.rates import tflops_of
from jido.schema.comparison import Named
from jido.schema.result import Case, Interval, Result, Verdict
from jido.schema.settings import DEFAULT_THRESHOLD

Place = Literal["fastest", "same", "inconclusive", "slower"]

# What failing a task costs. No loss counts for more, so that one odd task cannot decide.
_WORST_LOSS = math.log(4)
_LEAST_SLOWER_SHARE = 0.25


@dataclass(frozen=True, eq=False)
class Row:
    """A case, with what is needed to compare it with one from elsewhere."""

    case: Case
    result: Result
    noise: Noise

    @cached_property
    def ok(self) -> bool:
        withdrawn = any(each.code == "wrong_elsewhere" for each in self.case.warnings)
        return compare.has_samples(self.case) and not withdrawn

    @property
    def seconds(self) -> float:
        timing = self.case.timing
        return stats.shown_s(timing, self.result.settings.stat) if timing and self.ok else math.inf

    def metric(self, name: str) -> float | None:
        found = (each.value for each in self.case.metrics if each.name == name and each.value > 0)
        return next(found, None)


@dataclass(frozen=True)
class Slowdown:
    """One row's time over another's."""

    ratio: float
    ci95: Interval | None
    verdict: Verdict


@dataclass(frozen=True)
class Ranked:
    row: Row
    place: Place | None = None
    """None where it is not ranked, or is the only one that is."""
    behind: Slowdown | None = None
    """Against the first row. None where it is not ranked."""


Task = Mapping[str, Row]
"""The row of each backend, dtype or thread count at one piece of work."""


@dataclass(frozen=True)
class Overall:
    """Which is fastest over several tasks."""

    first: str
    behind: dict[str, float]
    """Each other one's time over the first's where both ran, nearest first."""
    verdicts: dict[str, Verdict]
    """Of those same others."""
    ahead: dict[str, list[Row]]
    """The rows of any other that were shown to be faster than the first's."""
    own: list[Row]
    rows: list[Row]

    def having(self, verdict: Verdict) -> list[str]:
        return [name for name in self.behind if self.verdicts[name] == verdict]

    @property
    def runner_up(self) -> str | None:
        """The nearest that is slower where it ran, and not only for the tasks that it failed."""
        return next((name for name in self.having("slower") if self.behind[name] > 1), None)


def rows_of(result: Result) -> list[Row]:
    noise = Noise(result)
    return [Row(case, result, noise) for case in result.results]


def task_in_run(case: Case) -> Hashable:
    """Cases of one result that share this were measured in the same rounds."""
    params = frozenset(pair for pair in case.params.items() if pair[0] != "provider")
    return case.device, case.op, case.shape, params, case.dtype, case.threads


def operation_name(case: Case | Named) -> str:
    """A qualification's benchmark, or else the operation."""
    return str(case.params.get("benchmark", case.op))


def equal_operations(cases: Sequence[Case | Named]) -> list[float]:
    """Weights for a mean, so that a sweep of forty sizes does not outvote the other operations."""
    counts = Counter(map(operation_name, cases))
    return [1 / counts[operation_name(case)] for case in cases]


def _time_ratio(first: Row, other: Row) -> float | None:
    """By one method: a device's events leave out a launch that the clock counts."""
    method = compare.shared_method(first.case, other.case)
    if method is None:
        return None
    stat = compare.shared_stat(first.result, other.result)
    times = [stats.shown_s(row.case.timings[method], stat) for row in (first, other)]
    return times[1] / times[0]


def slowdown(first: Row, other: Row, comparisons: int) -> Slowdown | None:
    """Round by round where both took turns in one run, and otherwise as `jido compare` does."""
    a, b, settings = first.case, other.case, first.result.settings
    method, ratio = compare.shared_method(a, b), _time_ratio(first, other)
    if method is None or ratio is None:
        return None
    try:
        if first.result is other.result and task_in_run(a) == task_in_run(b):
            sides = a.timings[method], b.timings[method]
            speedup = stats.speedup(*sides, settings.stat, max(settings.threshold, 0), comparisons)
            return Slowdown(ratio, None, compare.within_run(speedup.verdict, a, b))
        noise = first.noise, other.noise
        terms = compare.terms_of(first.result, other.result, DEFAULT_THRESHOLD, comparisons, noise)
        found = compare.compare_cases(a, b, terms)
        return Slowdown(found.ratio, found.ci95, found.verdict)
    except (OverflowError, ValidationError):
        # Beyond the thirty orders of magnitude that a ratio can hold.
        return Slowdown(ratio, None, "inconclusive")


def native_if_any(rows: Sequence[Row]) -> list[Row]:
    """Emulated rows count only where nothing ran natively."""
    native = [row for row in rows if not row.case.emulated]
    return native if any(row.ok for row in native) else list(rows)


def fastest_first(rows: Sequence[Row]) -> list[Row]:
    """Those that can be ranked, by the one method of timing that most of them share."""
    sound = [row for row in native_if_any(rows) if row.ok]
    if not sound:
        return []
    ((method, _),) = Counter(name for row in sound for name in row.case.timings).most_common(1)
    stat = compare.shared_stat(*(row.result for row in sound))

    def time_for_same_work(row: Row) -> float:
        # Each qualification finds its own best shape.
        work = tflops_of(row.case, 1.0) if "benchmark" in row.case.params else None
        return stats.shown_s(row.case.timings[method], stat) / (work or 1.0)

    return sorted((row for row in sound if method in row.case.timings), key=time_for_same_work)


def rank(rows: Sequence[Row], comparisons: int | None = None) -> list[Ranked]:
    """The rows of one task, the ranked ones first. `comparisons` is by default its own number."""
    order = fastest_first(rows)
    ranked = []
    for row in order[1:]:
        behind = slowdown(order[0], row, comparisons or len(order) - 1)
        assert behind
        # Round by round it may be the faster although its median is longer. That settles nothing.
        place: Place = "inconclusive" if behind.verdict == "faster" else behind.verdict
        ranked.append(Ranked(row, place, behind))
    if order:
        places = {each.place for each in ranked}
        doubts: tuple[Place, ...] = ("inconclusive", "same")
        first: Place = next((each for each in doubts if each in places), "fastest")
        ranked.insert(0, Ranked(order[0], first if ranked else None, Slowdown(1.0, None, "same")))
    placed = set(order)
    return ranked + [Ranked(row) for row in rows if row not in placed]


def rank_run(result: Result) -> list[list[Ranked]]:
    """Each task of one result."""
    groups = grouped(rows_of(result), lambda row: task_in_run(row.case))
    return list(map(rank, groups.values()))


def says_nothing(case: Case) -> bool:
    """It was not timed, and not for any fault or slowness of its own."""
    return case.timing is None and case.status in ("ok", "skipped") and not case.forecast_s


def where_wrong(case: Case) -> Hashable:
    """A wrong answer at one shape counts against all the cases that share this."""
    return (
        case.label,
        case.op,
        case.dtype,
        case.device,
        *map(case.params.get, ("model", "backward")),
    )


def never_wrong(rows: Sequence[Row]) -> list[Row]:
    wrong = {where_wrong(row.case) for row in rows if row.case.status == "incorrect"}
    return [row for row in rows if where_wrong(row.case) not in wrong]


def tasks(
    rows: Iterable[Row], task: Callable[[Case], Hashable], name: Callable[[Case], str]
) -> list[Task]:
    """Of several rows with one name at one task, the fastest counts."""
    found: dict[Hashable, dict[str, Row]] = defaultdict(dict)
    for row in rows:
        own, named = found[task(row.case)], name(row.case)
        if not says_nothing(row.case) and (named not in own or row.seconds < own[named].seconds):
            own[named] = row
    return [own for own in found.values() if any(row.ok for row in own.values())]


def backend_tasks(rows: Sequence[Row], task: Callable[[Case], Hashable]) -> list[Task]:
    """`rows` are those of one operation in one dtype."""
    return tasks(native_if_any(never_wrong(rows)), task, lambda case: case.label)


def _losses(task: Task) -> dict[str, float]:
    best, losses = min(task.values(), key=lambda row: row.seconds), {}
    for name, row in task.items():
        if not row.ok:
            losses[name] = _WORST_LOSS
        elif ratio := _time_ratio(best, row):
            losses[name] = min(math.log(ratio), _WORST_LOSS)
    return losses


def _mean(weighted: Sequence[tuple[float, float]]) -> float:
    return sum(w * value for w, value in weighted) / sum(w for w, _ in weighted)


def _at_task(task: Task, first: str, other: str) -> Verdict:
    if not task[other].ok:
        return "slower"
    found = slowdown(task[first], task[other], sum(row.ok for row in task.values()) - 1)
    return found.verdict if found else "inconclusive"


def over_tasks(verdicts: Sequence[tuple[float, Verdict]], gap: float, threshold: float) -> Verdict:
    if all(verdict == "same" for _, verdict in verdicts):
        return "same"
    slower = _mean([(weight, verdict == "slower") for weight, verdict in verdicts])
    matters = gap >= math.log1p(max(threshold, 0))
    return "slower" if matters and slower >= _LEAST_SLOWER_SHARE else "inconclusive"


def overall(given: Sequence[Task], weights: Sequence[float] | None = None) -> Overall | None:
    """The first is the one that loses least, on average, to each task's fastest."""
    weighted = list(zip(weights or [1.0] * len(given), given, strict=True))
    # Coming first alone proves nothing.
    weighted = [pair for pair in weighted if len(pair[1]) > 1] or weighted
    losses: dict[str, list[tuple[float, float]]] = defaultdict(list)
    for weight, task in weighted:
        for name, loss in _losses(task).items():
            losses[name].append((weight, loss))
    able = {name for _, task in weighted for name, row in task.items() if row.ok and name in losses}
    if not able:
        return None
    # Nor does being fastest at the few tasks that it ran.
    reach = {name: sum(weight for weight, _ in losses[name]) for name in able}
    broad = {name for name in able if reach[name] >= max(reach.values()) / 2}
    first, *others = sorted(able, key=lambda name: (name not in broad, _mean(losses[name]), name))
    ran = [(weight, task) for weight, task in weighted if first in task and task[first].ok]
    own = [task[first] for _, task in ran]
    behind, verdicts, ahead = {}, {}, {}
    for name in others:
        met = [(w, task, _at_task(task, first, name)) for w, task in ran if name in task]
        if faster := [task[name] for _, task, verdict in met if verdict == "faster"]:
            ahead[name] = faster
        ratios = [(w, _time_ratio(task[first], task[name])) for w, task, _ in met if task[name].ok]
        logs = [(weight, math.log(ratio)) for weight, ratio in ratios if ratio]
        if logs and name in broad:
            behind[name] = math.exp(_mean(logs))
            # The losses also count the tasks that it failed.
            gap = max(_mean(logs), _mean(losses[name]) - _mean(losses[first]))
            each = [(weight, verdict) for weight, _, verdict in met]
            verdicts[name] = over_tasks(each, gap, own[0].result.settings.threshold)
    rows = [row for _, task in weighted for row in task.values() if row.ok]
    nearest_first = dict(sorted(behind.items(), key=lambda item: item[1]))
    return Overall(first, nearest_first, verdicts, ahead, own, rows)
