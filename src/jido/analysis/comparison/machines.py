"""Rank machines task by task: which row stands for each, and against which."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from itertools import combinations

from jido.analysis import undisturbed
from jido.analysis.comparison.gap import TimeGap, gap_of
from jido.analysis.comparison.profiles import is_pass
from jido.analysis.comparison.ranking import (
    Ranked,
    Row,
    fastest_first,
    mixes_methods,
    native_if_any,
    rank,
    rows_of,
    slowdown,
    unbeaten,
)
from jido.analysis.grouping import grouped
from jido.analysis.rates import headline, operation_key
from jido.schema.result import Case, Result
from jido.schema.settings import DEFAULT_THRESHOLD

MachineTask = dict[int, Ranked]
"""By the machine's position among the results, the ranked ones first."""


def _task(case: Case) -> Hashable:
    """What was asked for, less who did it and where."""
    params = frozenset(pair for pair in case.params.items() if pair[0] not in ("provider", "peer"))
    threads = tuple(part for part in case.case_id.split("/") if part.startswith("threads="))
    shape = None if "benchmark" in case.params else case.shape  # Each node finds its own best.
    return operation_key(case), shape, params, case.dtype, threads


def _representative(rows: Sequence[Row]) -> Row:
    """A run's fastest backend. A qualification's weakest device, as in its score."""
    failed = [row for row in rows if row.case.failed]
    if "benchmark" in rows[0].case.params:
        rated = [(figure[0], row) for row in rows if (figure := headline(row.case))]
        if failed or not rated:
            return (failed or rows)[0]
        return min(rated, key=lambda pair: pair[0])[1]
    by_device = grouped(native_if_any(rows), lambda row: row.case.device)
    # Devices are timed by different methods, and none may drop out for being outnumbered.
    orders = filter(None, map(fastest_first, by_device.values()))
    best = [unbeaten(order) or order[0] for order in orders]
    return min(best, key=lambda row: row.seconds) if best else (failed or rows)[0]


def _representatives(task: dict[int, list[Row]]) -> dict[Row, int]:
    """Where those that compare were not timed alike, each machine stands by its call times."""
    chosen = {_representative(own): machine for machine, own in task.items()}
    if mixes_methods(fastest_first(list(chosen))):
        chosen = {_representative([r.by_call_time() for r in own]): at for at, own in task.items()}
    rounds = undisturbed.shared_rounds([r.case.timing for r in chosen if r.ok and r.case.timing])
    return {row.undisturbed(rounds): machine for row, machine in chosen.items()}


def _shared_backends(task: dict[int, list[Row]]) -> dict[int, list[Row]]:
    """Only the backends that every machine tried, where one of them was timed."""
    tried = [{row.case.label for row in own if row.ok or row.case.failed} for own in task.values()]
    shared = set.intersection(*tried)
    kept = {at: [row for row in own if row.case.label in shared] for at, own in task.items()}
    return kept if any(row.ok for own in kept.values() for row in own) else task


def on_one_hardware(results: Sequence[Result]) -> bool:
    return all(a.machine.same_hardware(b.machine) for a, b in combinations(results, 2))


def rank_machines(results: Sequence[Result]) -> list[MachineTask]:
    """Each task that two or more results have.

    Different hardware needs different backends. On equal hardware, one more backend would pass
    for a faster machine, so there the backends must be the same.
    """
    tasks: dict[Hashable, dict[int, list[Row]]] = defaultdict(lambda: defaultdict(list))
    # Profiles are judged by their whole passes. Their replays did not run in the model.
    by_passes = all(any(map(is_pass, result.results)) for result in results)
    for machine, result in enumerate(results):
        for row in rows_of(result):
            if is_pass(row.case) or not by_passes:
                tasks[_task(row.case)][machine].append(row)
    shared = [task for task in tasks.values() if len(task) > 1]
    if on_one_hardware(results):
        shared = list(map(_shared_backends, shared))
    chosen = list(map(_representatives, shared))
    chosen = [own for own in chosen if any(r.case.status == "ok" or r.case.failed for r in own)]
    comparisons = sum(len(fastest_first(list(own))[1:]) for own in chosen)
    return [{own[each.row]: each for each in rank(list(own), comparisons)} for own in chosen]


def gap_between(tasks: Sequence[MachineTask], first: int, second: int) -> TimeGap | None:
    """Over the tasks at which both were ranked, the native ones if there are any."""
    comparisons = sum(max(sum(bool(e.place) for e in task.values()) - 1, 0) for task in tasks)
    shared = [
        task for task in tasks if all(at in task and task[at].place for at in (first, second))
    ]
    native = [task for task in shared if not task[first].row.case.emulated]
    parts = [
        (task[second].row.case, found)
        for task in native or shared
        if (found := slowdown(task[first].row, task[second].row, comparisons))
    ]
    return gap_of(parts, DEFAULT_THRESHOLD)


def leader(tasks: Sequence[MachineTask], machines: int) -> int:
    """The one that is left when each in turn is held against the fastest so far."""
    ranked = [at for at in range(machines) if any(at in task and task[at].place for task in tasks)]
    best = ranked[0] if ranked else 0
    for other in ranked[1:]:
        if (gap := gap_between(tasks, best, other)) and gap.ratio < 1:
            best = other
    return best
