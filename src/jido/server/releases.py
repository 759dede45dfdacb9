"""What an honest file may say otherwise than today's server, because the rules have moved.

The version that a file names is only a claim, so every file gets the same latitude. In each of
these the server shows its own value.
"""

from collections.abc import Iterator
from math import log

from jido.analysis import stats
from jido.analysis.comparison.compare import despite_contention
from jido.analysis.derive.cases import is_withdrawn, with_baselines
from jido.analysis.disqualification import why_disqualified
from jido.analysis.health.node_checks import Node
from jido.analysis.health.verdict import health_of
from jido.analysis.runbook import benchmark_named
from jido.schema.qualification import Finding, Health
from jido.schema.result import Case, Result, Speedup, Verdict
from jido.server.differences import Pair
from jido.server.facts import PEAK_FIELDS

_ADDED_FIELDS = ("bound", "peak_share_pct", "work", "baseline")
_PEAKS_MOVE_BY = 1.25
_RANGES_MOVE_BY = 1.15
_PAST_ANY_RANGE = 1000.0
"""jido 0.1 held a GPU's soak only against the other GPUs', and a common factor keeps that."""
_LASTING_FINDINGS = (
    *("wrong_answers", "test_failed", "not_as_expected", "gpu_lost", "new_ecc_errors"),
    *("remap_failed", "remap_pending", "corrected_ecc_errors", "old_ecc_errors", "ecc_off"),
    *("dead_link", "xid", "throttled", "decay", "slow"),
)
"""Every release makes these from the same evidence."""


def allow_for_releases(claimed: Result, derived: Result) -> None:
    """Where `claimed` differs as an honest file may, give it the derived value."""
    baselines = {id(case): other for case, other in with_baselines(derived.results, derived)}
    for stated, case in zip(claimed.results, derived.results, strict=True):
        # Releases have added figures, and a file that was saved again has them empty.
        for field in _ADDED_FIELDS:
            setattr(stated, field, getattr(stated, field) or getattr(case, field))
        own = {each.name: each for each in stated.metrics}
        if len(own) == len(stated.metrics):
            stated.metrics = [*(own.pop(x.name, x) for x in case.metrics), *own.values()]
        # Releases have ranked kernels that were wrong elsewhere, or are now disqualified.
        if is_withdrawn(case) or any(map(why_disqualified, (case, baselines.get(id(case), case)))):
            stated.speedup = None
        if stated.speedup and case.speedup:
            _allow_for_caution(stated.speedup, case, baselines[id(case)], derived)
    disqualified = {case.label for case in derived.results if why_disqualified(case)}
    for at, total in enumerate(derived.totals[: len(claimed.totals)]):
        if total.backend in disqualified:
            claimed.totals[at] = total
    if claimed.profile and derived.profile:
        # Releases have called the fastest replay the best, even where it was slower than its row.
        for row in claimed.profile.operators:
            first = next(iter(row.replays), None)
            named = first and (row.best_backend, row.best_time_s) == (first.backend, first.time_s)
            if named and not row.faster_replay:
                row.best_backend = row.best_dtype = row.best_time_s = None
    if claimed.tuning and derived.tuning:
        # jido 0.1 kept the baseline's last timing, which may not be that from beside the choice.
        others = [x for x in derived.tuning.candidates if x.confirmed and x.standing != "chosen"]
        if others and derived.tuning.max_p99_s:
            claimed.tuning.gain = derived.tuning.gain


def _allow_for_caution(stated: Speedup, case: Case, baseline: Case, result: Result) -> None:
    today = case.speedup
    assert today
    if stated.resolution is None:
        stated.resolution = today.resolution
    if stated.verdict != today.verdict and stated.verdict in _fair_verdicts(case, baseline, result):
        stated.verdict = today.verdict


def _fair_verdicts(case: Case, baseline: Case, result: Result) -> Iterator[Verdict]:
    """Releases differ in how they count comparisons, and in their caution."""
    assert case.speedup
    method, settings = case.speedup.method or "", result.settings
    if case is baseline or method not in baseline.timings:
        return
    sides = baseline.timings[method], case.timings[method]
    for comparisons in (1, 2 * len(result.results)):
        found = stats.speedup(*sides, settings.stat, settings.threshold, comparisons)
        yield from (found.verdict, despite_contention(found, baseline, case).verdict)
    if abs(log(case.speedup.ratio)) <= stats.DRIFT_GAP:
        yield "inconclusive"


def allow_for_peaks(claimed: Result, derived: Result) -> Iterator[str]:
    """Yields a note for each model whose peaks the table has corrected."""
    for stated, device in zip(claimed.machine.devices, derived.machine.devices, strict=True):
        today = device.peak_tflops or {}
        pairs = [(rate, today[x]) for x, rate in (stated.peak_tflops or {}).items() if x in today]
        if stated.peak_bandwidth_gbs and device.peak_bandwidth_gbs:
            pairs.append((stated.peak_bandwidth_gbs, device.peak_bandwidth_gbs))
        if all(now / _PEAKS_MOVE_BY <= then <= now * _PEAKS_MOVE_BY for then, now in pairs):
            for field in PEAK_FIELDS:
                setattr(stated, field, getattr(device, field))
            if any(then != now for then, now in pairs):
                yield f"The file has other peaks for {device.short_name[:80]}. Today's are used."


def allow_for_health(claimed: Result, derived: Result) -> tuple[list[Pair], list[str]]:
    """A verdict stands if it follows from its own findings, and they lack none that lasts.

    Returns those that they lack, and a note if today's verdict is another.
    """
    stated, today = claimed.qualified.health, derived.qualified.health
    assert today
    claimed.qualified.health = today
    if stated is None:
        return [], []
    given = {(each.code, each.outcome) for each in stated.findings}

    def is_lacking(finding: Finding) -> bool:
        told = given & {(finding.code, finding.outcome), (finding.code, "fail")}
        return finding.code in _LASTING_FINDINGS and not told

    beyond_doubt = _beyond_doubt(claimed, derived) if any(map(is_lacking, today.findings)) else []
    hidden: list[Pair] = [
        (f"health.findings[{each.code}]", None, each.message)
        for each in filter(is_lacking, beyond_doubt)
    ]
    if stated.verdict == today.verdict:
        return hidden, []
    if hidden or stated.verdict != _verdict_of(stated):
        return [("health.verdict", stated.verdict, today.verdict), *hidden], []
    return [], [
        f"The file gives health as {stated.verdict}. By today's rules it is {today.verdict}, "
        "which is what is shown."
    ]


def _verdict_of(health: Health) -> str:
    outcomes = {each.outcome for each in health.findings} - {"pass"}
    return "fail" if "fail" in outcomes else "warn" if outcomes else "pass"


def _beyond_doubt(claimed: Result, derived: Result) -> list[Finding]:
    """By the figures that every release has a range for, raised by as much as a range moves."""
    cases = []
    for case in derived.results:
        benchmark = benchmark_named(case.params.get("benchmark"))
        if case.failed or benchmark.term or benchmark.name == "soak":
            factor = _RANGES_MOVE_BY if benchmark.term else _PAST_ANY_RANGE
            metrics = [x.model_copy(update={"value": x.value * factor}) for x in case.metrics]
            raised = {"tflops": case.tflops and case.tflops * factor, "metrics": metrics}
            cases.append(case.model_copy(update=raised))
    findings = health_of(derived.model_copy(update={"results": cases})).findings
    # A release that knew no peak of a GPU had no range for it.
    ranged = all(gpu.peak_tflops for gpu in Node.of(claimed).gpus)
    return [x for x in findings if ranged or x.code != "slow"]
