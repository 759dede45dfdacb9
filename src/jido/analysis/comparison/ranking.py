"""The one ranking: of the rows at one task, and of backends, dtypes or threads over many."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

from pydantic import ValidationError

from jido.analysis import methods, stats, undisturbed
from jido.analysis.comparison import compare
from jido.analysis.comparison.noise import Noise
from jido.analysis.disqualification import why_disqualified
from jido.analysis.grouping import grouped, mutually_alike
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
    by_call: bool = False
    """Its case stands with its call time alone, as `by_call_time` leaves it."""

    def by_call_time(self) -> "Row":
        return replace(self, case=methods.by_call_time(self.case), by_call=True)

    def undisturbed(self, rounds: int) -> "Row":
        """As it stands beside rows of other runs, with the best of that many rounds."""
        return replace(self, case=undisturbed.case_of(self.case, self.result.settings.stat, rounds))

    @cached_property
    def ok(self) -> bool:
        withdrawn = any(each.code == "wrong_elsewhere" for each in self.case.warnings)
        return compare.has_samples(self.case) and not (withdrawn or why_disqualified(self.case))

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
    call_times_s: tuple[float, float] | None = None
    """The first row's and its own, where `behind` is their ratio and not that of `seconds`."""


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
    params = frozenset(x for x in case.params.items() if x[0] not in ("provider", "padding"))
    return case.device, case.op, case.shape, params, case.dtype, case.threads


def operation_name(case: Case | Named) -> str:
    """A qualification's benchmark, or else the operation."""
    return str(case.params.get("benchmark", case.op))


def equal_operations(cases: Sequence[Case | Named]) -> list[float]:
    """Weights for a mean, so that a sweep of forty sizes does not outvote the other operations."""
    counts = Counter(map(operation_name, cases))
    return [1 / counts[operation_name(case)] for case in cases]


def _times_s(first: Row, other: Row) -> tuple[float, float] | None:
    """By one method: a device's clock leaves out a launch that the host's counts."""
    if (sides := methods.shared_timings(first.case, other.case)) is None:
        return None
    stat = compare.shared_stat(first.result, other.result)
    return stats.shown_s(sides[0], stat), stats.shown_s(sides[1], stat)


def _time_ratio(first: Row, other: Row) -> float | None:
    times_s = _times_s(first, other)
    return times_s[1] / times_s[0] if times_s else None


def slowdown(first: Row, other: Row, comparisons: int) -> Slowdown | None:
    """Round by round where both took turns in one run, and otherwise as `jido compare` does."""
    a, b, settings = first.case, other.case, first.result.settings
    sides, ratio = methods.shared_timings(a, b), _time_ratio(first, other)
    if sides is None or ratio is None:
        return None
    try:
        if first.result is other.result and task_in_run(a) == task_in_run(b):
            speedup = stats.speedup(*sides, settings.stat, max(settings.threshold, 0), comparisons)
            return Slowdown(ratio, None, compare.within_run(speedup, a, b).verdict)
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


def _comparable(rows: Sequence[Row]) -> list[Row]:
    """The most rows of which every two compare. On a tie, those of the newer method."""
    kinds = grouped(rows, lambda row: (methods.device_kind(row.case), *row.case.timings)).values()
    # A CPU compares with a GPU's runs of both methods, and joins the first group that it meets.
    newer_first = sorted(kinds, key=lambda own: not methods.is_rested(own[0].case))
    groups = mutually_alike(newer_first, lambda a, b: _times_s(a[0], b[0]) is not None)
    members = ({row for own in group for row in own} for group in groups)
    most = max(members, key=len, default=set())
    return [row for row in rows if row in most]


def fastest_first(rows: Sequence[Row]) -> list[Row]:
    """Those that can be ranked, by the best method that they all have, or else by call time."""
    sound = _comparable([row for row in native_if_any(rows) if row.ok])
    if not sound:
        return []
    shared = [name for name in sound[0].case.timings if all(name in r.case.timings for r in sound)]
    stat = compare.shared_stat(*(row.result for row in sound))

    def time_for_same_work(row: Row) -> float:
        timings = row.case.timings
        timing = timings[shared[0]] if shared else [*timings.values()][-1]
        # Each qualification finds its own best shape.
        work = tflops_of(row.case, 1.0) if "benchmark" in row.case.params else None
        return stats.shown_s(timing, stat) / (work or 1.0)

    return sorted(sound, key=time_for_same_work)


def mixes_methods(rows: Iterable[Row]) -> bool:
    return len({row.case.timing.method for row in rows if row.case.timing}) > 1


def unbeaten(order: Sequence[Row]) -> Row | None:
    """Of rows from `fastest_first`, the one that no other beats by the best method of the two.

    There may be none: one kernel can be the shorter, and yet take the longer to launch.
    """
    if not mixes_methods(order):
        return order[0]
    return next((r for r in order if all((_time_ratio(r, x) or 1) >= 1 for x in order)), None)


def rank(rows: Sequence[Row], comparisons: int | None = None) -> list[Ranked]:
    """The rows of one task, the ranked ones first. `comparisons` is by default its own number."""
    order = fastest_first(rows)
    best = unbeaten(order) if order else None
    if best and mixes_methods(order):
        order.sort(key=lambda row: (row is not best, _time_ratio(best, row) or 1))
    ranked = []
    for row in order[1:]:
        pair = (order[0], row) if best else (order[0].by_call_time(), row.by_call_time())
        behind = slowdown(*pair, comparisons or len(order) - 1)
        assert behind
        by_call = not best or (mixes_methods(pair) and any(x.case.clock_timing for x in pair))
        # Round by round it may be the faster although its median is longer. That settles nothing.
        place: Place = "inconclusive" if behind.verdict == "faster" else behind.verdict
        ranked.append(Ranked(row, place, behind, _times_s(*pair) if by_call else None))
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
    """Each row's greatest against the fastest by any method, so that none is negative."""
    sound = _comparable([row for row in task.values() if row.ok])
    timed = [(name, timing, row) for row in sound for name, timing in row.case.timings.items()]
    bests = [
        min(own, key=lambda each: stats.shown_s(each[1], each[2].result.settings.stat))[2]
        for own in grouped(timed, lambda each: each[0]).values()
    ]
    ratios = {row: max(_time_ratio(best, row) or 1 for best in bests) for row in sound}
    return {
        name: min(math.log(ratios[row]), _WORST_LOSS) if row.ok else _WORST_LOSS
        for name, row in task.items()
        if row in ratios or not row.ok
    }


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
