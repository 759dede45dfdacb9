"""Recover the two facts that files of jido 0.1 state only through their derived values."""

from collections import Counter
from collections.abc import Sequence

from jido.analysis.derive.cases import timed_tasks
from jido.analysis.rates import has_own_operation
from jido.schema.result import Case, Result, Work


def recover_facts(result: Result) -> None:
    for task in timed_tasks([case for case in result.results if case.is_kernel]):
        _recover_baselines(task, several=bool(result.settings.env))
        if has_own_operation(task[0], result) and not all(case.work for case in task):
            work = _least_work(task)
            for case in task:
                case.work = case.work or work


def _recover_baselines(task: Sequence[Case], several: bool) -> None:
    """From the speed-ups. Only interpreters give one task `several` baselines."""
    labels = {case.label for case in task}
    stated = [(c, c.speedup.baseline or "") for c in task if c.speedup and not c.baseline]
    votes = Counter(label for _, label in stated if label in labels)
    usual = votes.most_common(1)[0][0] if votes else task[0].label
    for case, label in stated:
        case.baseline = label if several and label in labels else usual


def _least_work(task: Sequence[Case]) -> Work | None:
    """From the rates. It is the same for all these cases, so a raised rate does not raise it."""
    flops, moved = list[float](), list[int]()
    for case in task:
        assert case.timing
        seconds = case.timing.median_s
        flops.append(max(case.tflops or 0, 0) * 1e12 * seconds)
        moved += (round(each.value * 1e9 * seconds) for each in case.metrics)
    if min(moved, default=0) < 1:
        return None
    # Only a declared saving leaves a share above 100%.
    saving = max(1.0, *((case.peak_share_pct or 0) / 100 for case in task))
    return Work(flops=min(flops), bytes_moved=min(moved), max_saving=saving)
