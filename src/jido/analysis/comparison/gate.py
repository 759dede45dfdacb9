"""Why a regression gate fails. An empty list is a pass."""

from collections.abc import Mapping, Sequence

from jido.analysis.comparison.compare import timed_differently
from jido.analysis.scoring.score import meets
from jido.schema.comparison import Comparison
from jido.schema.result import Case, Result, Verdict
from jido.wording import some


def _by_verdict(verdicts: Sequence[tuple[str, Verdict]], strict: bool) -> list[str]:
    failing = ("slower", "inconclusive") if strict else ("slower",)
    found = [f"{name} is {verdict}" for name, verdict in verdicts if verdict in failing]
    return found if verdicts else ["no case was timed on both sides, so nothing was compared"]


def stored_gate(comparison: Comparison, strict: bool) -> list[str]:
    lost = [
        f"{case.case_id} was ok and is now {case.status_b or 'missing'}"
        if case.status_b != "ok"
        else f"{case.case_id} was timed and now is not"
        for case in (*comparison.changed, *comparison.only_a)
        if case.regression or (strict and case.status_a == "ok" and not timed_differently(case))
    ]
    if unlike := list(filter(timed_differently, comparison.changed)):
        which = some((case.case_id for case in unlike), 1)
        lost.append(
            f"{which} could not be compared ({unlike[0].reason}). Measure the baseline again"
        )
    return lost + _by_verdict([(case.case_id, case.verdict) for case in comparison.cases], strict)


def live_gate(result: Result, baselines: Mapping[tuple[str, str], str], strict: bool) -> list[str]:
    """Judge each case against its baseline, which `baselines` gives by device and label.

    With the user's own kernels or builds in the run, only they are on trial: a built-in backend
    that is slower than the baseline is context, not a regression.
    """
    kernels = set(result.settings.own_names)
    builds = bool(result.settings.env)
    tasks = {(_task(case.case_id), case.device, case.label): case for case in result.results}
    faults: list[str] = []
    verdicts: list[tuple[str, Verdict]] = []
    for case in result.results:
        label = baselines.get((case.device or "cpu", case.label), "")
        baseline = tasks.get((_task(case.case_id), case.device, label))
        on_trial = case.backend in kernels or builds or not kernels
        if not on_trial or baseline is case:
            continue
        if case.speedup:
            verdicts.append((case.case_id, case.speedup.verdict))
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
            verdicts.append((case.case_id, "inconclusive"))
    compared = any(case.speedup and case.speedup.baseline != case.label for case in result.results)
    return faults + _by_verdict(verdicts if compared else [], strict)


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
