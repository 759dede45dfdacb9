"""Each case's ratio to its baseline, and which kernels may not have one."""

from collections.abc import Hashable, Iterator, Sequence

from jido.analysis.comparison.compare import shared_method, within_run
from jido.analysis.comparison.ranking import task_in_run, where_wrong
from jido.analysis.grouping import grouped
from jido.analysis.statistics import stats
from jido.schema.record import Notice
from jido.schema.result import Case, Result
from jido.schema.settings import Settings


def derive_speedups(cases: Sequence[Case], result: Result, planned: int = 0) -> None:
    """`planned` is how many comparisons the whole run will make, where `cases` are only a part."""
    pairs = list(with_baselines(cases, result))
    baselines = {case.baseline for case in cases}
    made = sum(case.is_kernel and case.label not in baselines for case in cases)
    for case in cases:
        case.speedup = None
    _add_speedups(pairs, result.settings, max(planned, made) or len(pairs))


def timed_tasks(cases: Sequence[Case]) -> list[list[Case]]:
    """The timed cases of each task."""

    def task(case: Case) -> Hashable:
        # A thread count that was asked for and the default one can be the same work, timed twice.
        return task_in_run(case), "/threads=" in case.case_id

    return list(grouped((c for c in cases if c.timing and c.status == "ok"), task).values())


def with_baselines(cases: Sequence[Case], result: Result) -> Iterator[tuple[Case, Case]]:
    """A kernel names its baseline. A model's is the first engine that ran the same work."""
    model = result.settings.model
    if result.kind == "model" and model and model.tune:
        return  # A search times its setups in different rounds.
    for task in timed_tasks(cases):
        if result.kind == "model":
            yield from ((case, task[0]) for case in task[1:])
        else:
            by_label = {case.label: case for case in task}
            yield from ((c, by_label[c.baseline]) for c in task if c.baseline in by_label)


def _add_speedups(pairs: Sequence[tuple[Case, Case]], settings: Settings, comparisons: int) -> None:
    """Give each case its ratio to the baseline beside it, as one of that many comparisons."""
    for case, baseline in pairs:
        if method := shared_method(case, baseline):
            sides = baseline.timings[method], case.timings[method]
            case.speedup = speedup = stats.speedup(
                *sides, settings.stat, settings.threshold, comparisons
            )
            speedup.baseline, speedup.method = baseline.label, method
            speedup.verdict = within_run(speedup.verdict, baseline, case)
            if case is baseline:
                speedup.ratio, speedup.ci95, speedup.verdict = 1.0, (1.0, 1.0), "same"


def is_withdrawn(case: Case) -> bool:
    return any(each.code == "wrong_elsewhere" for each in case.warnings)


def withdraw_wrong_kernels(cases: Sequence[Case]) -> None:
    """What was wrong at one shape may only have escaped notice at the others."""
    wrong = {where_wrong(case): case for case in cases if case.status == "incorrect"}
    for case in cases:
        other = wrong.get(where_wrong(case))
        if other and case.timing and not is_withdrawn(case):
            message = f"It was incorrect at {other.shape}, so it is not ranked at any shape."
            case.warnings.append(Notice(code="wrong_elsewhere", message=message))
            case.speedup = None
