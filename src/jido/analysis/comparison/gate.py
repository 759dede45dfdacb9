"""Why a regression gate fails, and how large a slowdown it could have seen."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from jido.analysis.comparison.compare import timed_differently
from jido.analysis.disqualification import why_disqualified
from jido.analysis.scoring.score import meets
from jido.schema.comparison import Comparison
from jido.schema.result import Case, Result, Ruling, resolution_of
from jido.wording import some

_COARSEST = 0.25
"""A gate that would miss a larger slowdown than this has shown nothing."""
_NO_BASELINE = Ruling(
    verdict="inconclusive", why="its baseline has no time to compare. Choose another --baseline."
)


@dataclass(frozen=True)
class Gate:
    faults: list[str]
    """An empty list is a pass."""
    reach: str | None = None
    """A sentence on the slowdowns that it could have seen. None if it compared nothing."""


def _gate(
    lost: list[str], named: Sequence[tuple[str, Ruling]], threshold: float, strict: bool
) -> Gate:
    rulings = [each for _, each in named if each is not _NO_BASELINE]
    if not rulings:
        return Gate([*lost, "no case was timed on both sides, so nothing was compared"])
    failing = ("slower", "inconclusive") if strict else ("slower",)
    faults = lost + [
        f"{name} is {each.verdict}" + (f": {each.why}" if each.why else "")
        for name, each in named
        if each.verdict in failing
    ]
    limit = max(_COARSEST, threshold)
    blind = [each for each in rulings if _is_blind(each, limit)]
    if len(blind) > len(rulings) / 2 and (undecided := [x.why for x in blind if x.why]):
        ((why, _),) = Counter(undecided).most_common(1)
        where = _in_cases(len(blind), len(rulings))
        faults.append(f"it could not have seen a slowdown of {_percent(limit)}{where}: {why}")
    return Gate(faults, _reach(rulings, len(blind), limit))


def _is_blind(ruling: Ruling, limit: float) -> bool:
    return ruling.resolution is None or ruling.resolution > limit


def _percent(share: float) -> str:
    return f"{math.ceil(round(100 * share, 6)):,}%"


def _in_cases(count: int, of: int) -> str:
    return f" in {count:,} of {of:,} cases" if of > 1 else ""


def _reach(rulings: Sequence[Ruling], blind: int, limit: float) -> str:
    if (least := resolution_of(rulings)) is None:
        return f"The gate could not have seen any slowdown{_in_cases(blind, len(rulings))}."
    seen = sum(not _is_blind(each, least) for each in rulings)
    text = f"The gate could have seen a slowdown of {_percent(least)}"
    text += f"{_in_cases(seen, len(rulings))}."
    if blind and least <= limit:
        text += f" In {blind:,} it could have missed one of {_percent(limit)}."
    return text


def stored_gate(comparison: Comparison, strict: bool) -> Gate:
    unpaired = (*comparison.changed, *comparison.only_a, *comparison.only_b)
    lost = [f"{x.case_id} is disqualified: {x.reason}" for x in unpaired if x.disqualified == "B"]
    lost += [
        f"{case.case_id} was ok and is now {case.status_b or 'missing'}"
        if case.status_b != "ok"
        else f"{case.case_id} was timed and now is not"
        for case in unpaired
        if not case.disqualified
        and (case.regression or (strict and case.status_a == "ok" and not timed_differently(case)))
    ]
    if unlike := list(filter(timed_differently, comparison.changed)):
        which = some((case.case_id for case in unlike), 1)
        lost.append(
            f"{which} could not be compared ({unlike[0].reason}). Measure the baseline again"
        )
    named: list[tuple[str, Ruling]] = [(case.case_id, case) for case in comparison.cases]
    if change := comparison.capacity:
        named.append((f"the capacity, from {change.a} to {change.b},", change))
    return _gate(lost, named, comparison.threshold, strict)


def live_gate(result: Result, baselines: Mapping[tuple[str, str], str], strict: bool) -> Gate:
    """Judge the cases on trial. `baselines` gives each one's baseline, by device and label."""
    kernels = set(result.settings.own_names)
    tasks = {(_task(case.case_id), case.device, case.label): case for case in result.results}
    faults: list[str] = []
    named: list[tuple[str, Ruling]] = []
    for case in result.results:
        label = baselines.get((case.device or "cpu", case.label), "")
        baseline = tasks.get((_task(case.case_id), case.device, label))
        if why := why_disqualified(case, result):
            faults.append(f"{case.case_id} is disqualified: {why}")
        elif baseline is case or not result.settings.puts_on_trial(case.backend):
            continue
        elif case.speedup:
            named.append((case.case_id, case.speedup))
        elif case.failed:
            faults.append(
                f"{case.case_id} is {case.status}" + (f": {case.reason}" if case.reason else "")
            )
        elif baseline and baseline.failed:
            faults.append(f"{case.case_id} has no baseline: {baseline.label} is {baseline.status}")
        elif (
            baseline
            and baseline.timing
            and (_two_versions(case, baseline, kernels) or case.status == "skipped")
        ):
            faults.append(f"{case.case_id} is {case.status}, though {baseline.label} was timed")
        elif case.timing:
            named.append((case.case_id, _NO_BASELINE))
    return _gate(faults, named, result.settings.threshold, strict)


def _two_versions(case: Case, baseline: Case, kernels: set[str]) -> bool:
    """Two versions of one thing, where a case that only the baseline covers has been lost."""
    return case.backend == baseline.backend or {case.backend, baseline.backend} <= kernels


def _task(case_id: str) -> str:
    """A case's id less its label, mode and device."""
    return case_id.rsplit("/", 3)[0]


def qualification_gate(result: Result, required: str | None) -> list[str]:
    """What falls short of --require and --expect."""
    qualification = result.qualified
    grade, faults = qualification.scores.grade, []
    if required and not meets(grade, required):
        faults.append(f"the grade is {grade}, and {required.capitalize()} was required")
    for each in qualification.health.findings if qualification.health else []:
        if each.outcome == "fail" and (required or each.code in ("not_as_expected", "slice")):
            faults.append(f"{each.device}: {each.message}" if each.device else each.message)
    return faults
