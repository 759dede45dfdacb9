"""Sums over a run's tasks: the time of a whole workload, and how a set of solutions did."""

from collections.abc import Sequence
from dataclasses import dataclass

from jido.analysis.comparison.compare import has_samples
from jido.analysis.comparison.ranking import task_in_run
from jido.analysis.disqualification import why_disqualified
from jido.analysis.grouping import grouped
from jido.schema.result import Case, Result, Total
from jido.wording import REFERENCE_FAILED


def _work(case: Case) -> object:
    return case.op, case.shape, frozenset(x for x in case.params.items() if x[0] != "provider")


def weighted_totals(cases: Sequence[Case]) -> list[Total]:
    """For each backend and dtype or, where the works have one dtype each, for each backend."""
    totals = []
    counted = (case for case in cases if case.count is not None)
    for (device, threads), own in grouped(counted, lambda c: (c.device, c.threads)).items():
        works = [
            {_work(case) for case in each} for each in grouped(own, lambda c: c.dtype).values()
        ]
        mixed = any(each != works[0] for each in works)
        groups = {None: own} if mixed else grouped(own, lambda case: case.dtype)
        for dtype, typed in groups.items():
            tasks = len({task_in_run(case) for case in typed})
            for label, rows in grouped(typed, lambda case: case.label).items():
                timed = [c for c in rows if has_samples(c) and not why_disqualified(c)]
                time_s = sum((c.count or 0) * c.timing.median_s for c in timed if c.timing)
                totals.append(
                    Total(
                        backend=label,
                        device=device,
                        threads=threads,
                        dtype=dtype,
                        time_s=time_s if len(timed) == tasks else None,
                        missing=tasks - len(timed),
                        emulated=any(case.emulated for case in timed),
                    )
                )
    return totals


@dataclass(frozen=True)
class Tally:
    first: Case
    """One of its cases, for its name, dtype and device."""
    tried: int
    right: int
    faster: int | None
    """Right, and shown to be faster than the baseline. None if nothing was timed."""
    baseline: str | None
    unproven: int
    """They are `ok` but disqualified, and do not count as right."""
    left_out: int
    """Problems that have no solution, or could not be run. They are not among those tried."""


def tallies(result: Result) -> list[Tally]:
    """One for each kernel that solves problems from a folder, by dtype and device."""
    problems = {case.op for case in result.results} & {
        x.name for x in result.settings.op if x.in_folder
    }
    names = {kernel.name for kernel in result.settings.kernel}
    own = (case for case in result.results if case.op in problems and case.backend in names)
    found = []
    for cases in grouped(own, lambda c: (c.label, c.dtype, c.device, c.threads)).values():
        tried = [case for case in cases if _was_tried(case)]
        passed = [case for case in tried if case.status == "ok"]
        right = [case for case in passed if not why_disqualified(case)]
        speedups = [case.speedup for case in right if case.speedup]
        faster = sum(each.verdict == "faster" for each in speedups)
        found.append(
            Tally(
                cases[0],
                len(tried),
                len(right),
                None if result.settings.check_only else faster,
                speedups[0].baseline if speedups else None,
                len(passed) - len(right),
                len(problems) - len(tried),
            )
        )
    return found


def _was_tried(case: Case) -> bool:
    return case.status != "skipped" and not (case.reason or "").startswith(REFERENCE_FAILED)
