"""Compare runs that were taken at different times, or on different machines.

A case's own interval covers only the time in which it was measured. So drift is added here: the
more, the shorter that time was and the less steady the calibration kernel, which every run times
beside its cases. On one host, that kernel also shows how far the machine had moved in between.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import median
from typing import Any

from pydantic import ValidationError

from jido.analysis import methods, stats
from jido.analysis.comparison.differences import differences
from jido.analysis.comparison.noise import Noise, is_spread
from jido.analysis.comparison.profiles import is_pass, operator_changes
from jido.analysis.methods import shared_timings
from jido.analysis.rates import operation_of, tflops_of
from jido.analysis.stats import Estimate
from jido.errors import UsageError
from jido.schema.comparison import ComparedCase, Comparison, Named, OperatorChange, Unpaired
from jido.schema.result import Case, Result, Timing, Total, Verdict
from jido.schema.settings import DEFAULT_THRESHOLD, Stat

_LEAST_DRIFT = 0.03
_LEAST_SPREAD_DRIFT = 0.01
_UNCALIBRATED_DRIFT = 0.10
_FORECAST_SLACK = 2.0
_CONTENDED = "{} was contended."
_CALL_TIMES = "Both are call times"
_TIMED_DIFFERENTLY = "timed differently: "
# A runbook has one process on each GPU, where the layout of host memory matters little.
_RUNBOOK_GAP = math.log(1.15)


@dataclass(frozen=True)
class Terms:
    threshold: float
    stat: Stat = "median"
    comparisons: int = 1
    noise: tuple[Noise, Noise] | None = None
    """Of the runs that the two cases come from."""
    same_calibration: bool = False


def terms_of(
    a: Result, b: Result, threshold: float, comparisons: int, noise: tuple[Noise, Noise]
) -> Terms:
    same = a.machine.same_host(b.machine) and _calibration_build(a) == _calibration_build(b)
    return Terms(threshold, shared_stat(a, b), comparisons, noise, same)


def shared_stat(*results: Result) -> Stat:
    chosen = {each.settings.stat for each in results}
    return chosen.pop() if len(chosen) == 1 else "median"


def has_samples(case: Case) -> bool:
    """An imported figure has none, so nothing can be said of its gap to another."""
    kept = (stats.kept(timing.rounds) for timing in case.timings.values())
    return case.status == "ok" and case.timing is not None and all(kept)


def contended(case: Case) -> bool:
    return any(warning.code == "contended" for warning in case.warnings)


def despite_contention(verdict: Verdict, a: Case, b: Case) -> Verdict:
    return _unless_explained(verdict, contended(a), contended(b))


def _unless_explained(verdict: Verdict, a_contended: bool, b_contended: bool) -> Verdict:
    """Contention only ever slows, so it cannot explain the disturbed side being the faster."""
    explained = (a_contended and verdict != "slower") or (b_contended and verdict != "faster")
    return "inconclusive" if explained else verdict


def contended_cases(comparison: Comparison, side: str) -> int:
    """How many of the compared cases were contended on side A or B."""
    return sum(_CONTENDED.format(side) in (case.note or "") for case in comparison.cases)


def is_by_call_time(case: ComparedCase) -> bool:
    """It ran on an accelerator on some side, whose own clock does not count here."""
    return _CALL_TIMES in (case.note or "")


def timed_differently(case: Unpaired) -> bool:
    """Both sides have a time, and the two do not compare."""
    return case.status_b == "ok" and (case.reason or "").startswith(_TIMED_DIFFERENTLY)


def within_run(verdict: Verdict, a: Case, b: Case) -> Verdict:
    """Backends suffer very unequally from a neighbour. Two builds or kernels, in turns, do not."""
    alike = a.backend == b.backend or {a.mode, b.mode} & {"custom", "external"}
    in_turns = all(case.timing and case.timing.interleaved for case in (a, b))
    return verdict if alike and in_turns else despite_contention(verdict, a, b)


def with_cases(result: Result, cases: Sequence[Case]) -> Result:
    return result.model_copy(update={"results": list(cases)})


def compared(a: Result, b: Result) -> Comparison | None:
    """For a report, which shows any file. None where its numbers are beyond all arithmetic."""
    a, b = (
        with_cases(side, [c for c in side.results if has_samples(c) or not c.timings or c.failed])
        for side in (a, b)
    )
    try:
        return compare_results(a, b, DEFAULT_THRESHOLD)
    except (OverflowError, ValidationError):
        return None


def compare_results(a: Result, b: Result, threshold: float) -> Comparison:
    matched = _matched_devices(a, b)
    in_a, in_b = ({_key(case, matched): case for case in side.results} for side in (a, b))
    pairs = [(case, in_b[key]) for key, case in in_a.items() if key in in_b]
    timed = [pair for pair in pairs if _comparable(*pair)]
    terms = terms_of(a, b, threshold, len(timed), (Noise(a), Noise(b)))
    cases = [compare_cases(*pair, terms) for pair in timed]
    return Comparison(
        threshold=threshold,
        same_host=a.machine.same_host(b.machine),
        cases=cases,
        changed=[_unpaired(*pair) for pair in pairs if _changed(*pair)],
        only_a=[_unpaired(case, None) for key, case in in_a.items() if key not in in_b],
        only_b=[_unpaired(None, case) for key, case in in_b.items() if key not in in_a],
        differences=differences(a, b),
        operators=_operators(a, b, cases),
        totals=_paired_totals(a, b),
    )


def _operators(a: Result, b: Result, cases: Sequence[ComparedCase]) -> list[OperatorChange]:
    """A profile's rows are as disturbed as the passes that were timed beside them."""
    if not (a.profile and b.profile):
        return []
    disturbed = [any(map(contended, filter(is_pass, side.results))) for side in (a, b)]
    changes = operator_changes(a.profile, b.profile, cases)
    for each in changes:
        each.verdict = _unless_explained(each.verdict, *disturbed)
    return changes


def _paired_totals(a: Result, b: Result) -> list[tuple[Total, Total]]:
    def workload(result: Result) -> set[object]:
        return {(case.op, case.shape, case.count) for case in result.results}

    def timed_by(result: Result, total: Total) -> set[str]:
        own = (c for c in result.results if (c.label, c.device) == (total.backend, total.device))
        return {methods.case_in_words(case) for case in own if case.timing}

    before = {(each.backend, each.dtype, each.device): each for each in a.totals}
    if workload(a) != workload(b) or len(before) < len(a.totals):
        return []
    pairs = ((before.get((each.backend, each.dtype, each.device)), each) for each in b.totals)
    known = ((old, new) for old, new in pairs if old and old.time_s and new.time_s)
    return [(old, new) for old, new in known if timed_by(a, old) == timed_by(b, new)]


def _matched_devices(a: Result, b: Result) -> set[str | None]:
    """Each run's one accelerator, or else its one device. They compare, whatever their names."""
    for left_out in ({"cpu", None}, {None}):
        first, second = ({case.device for case in side.results} - left_out for side in (a, b))
        if len(first) == len(second) == 1:
            return first ^ second
    return set()


def _key(case: Case, matched: set[str | None]) -> tuple[str, bool]:
    name = case.case_id.rpartition("/")[0] if case.device in matched else case.case_id
    return name, not operation_of(case)


def compare_stored(a: Case, b: Case, threshold: float) -> ComparedCase:
    return compare_cases(a, b, Terms(threshold))


def compare_interleaved(a: Case, b: Case, threshold: float) -> ComparedCase:
    """Two functions of one process: there is no other process whose luck could differ."""
    assert a.timing
    assert b.timing
    sides = b.timing.rounds, a.timing.rounds
    slowdown = stats.paired_ratio(*sides, "median") or stats.unpaired_ratio(*sides, "median")
    return ComparedCase(
        **_name(b),
        time_a_s=a.timing.median_s,
        time_b_s=b.timing.median_s,
        ratio=slowdown.value,
        ci95=slowdown.interval,
        verdict=stats.verdict(slowdown, threshold, 1),
    )


def _comparable(a: Case, b: Case) -> bool:
    return a.status == b.status == "ok" and shared_timings(a, b) is not None


def _changed(a: Case, b: Case) -> bool:
    return not _comparable(a, b) and bool(a.status != b.status or a.timing or b.timing)


def _calibration_build(result: Result) -> object:
    numpy = result.environment.backends.get("numpy")
    blas = {k: v for k, v in result.environment.variables.items() if k.startswith(("OPENB", "MKL"))}
    return numpy and numpy.version, blas


def _drift(first: Timing, second: Timing, terms: Terms) -> float:
    """Half the width of a 95% interval, in logarithms."""
    if methods.on_device(first.method):
        return _LEAST_DRIFT  # The host's restlessness does not reach them.
    # Without one calibration kernel on both sides, the machine's movement is unknown.
    least = _UNCALIBRATED_DRIFT
    if terms.same_calibration and first.yardstick_gflops and second.yardstick_gflops:
        least = _LEAST_SPREAD_DRIFT if is_spread(first) and is_spread(second) else _LEAST_DRIFT
    if not terms.noise:
        return least
    return max(least, math.hypot(terms.noise[0].drift(first), terms.noise[1].drift(second)))


def _machine_shift(first: Timing, second: Timing, terms: Terms) -> float:
    """The calibration kernel's change, as far as the cases that were timed beside it agree."""
    before, after = first.yardstick_gflops, second.yardstick_gflops
    if methods.on_device(first.method) or not (before and after and terms.noise):
        return 0.0
    shift = math.log(before / after)
    if is_spread(first) and is_spread(second):
        felt = terms.noise[0].case_shifts(terms.noise[1]).get((before, after), shift)
        return median([0.0, shift, felt])
    return shift


def compare_cases(a: Case, b: Case, terms: Terms) -> ComparedCase:
    if (timings := shared_timings(a, b)) is None:
        raise UsageError("those two cases were timed by different methods, and do not compare.")
    first, second = timings
    rescaled = a.shape != b.shape and "benchmark" in a.params
    if rescaled:
        second = _for_same_work(a, b, second)
    time_a, time_b = (stats.shown_s(timing, terms.stat) for timing in (first, second))
    own = stats.unpaired_ratio(second.rounds, first.rounds, terms.stat)
    if terms.noise and is_spread(first) and is_spread(second):
        sides = terms.noise[0].half_width(a, first), terms.noise[1].half_width(b, second)
        own = replace(own, half_width=math.hypot(*sides))
    calibrated = terms.same_calibration and a.threads == b.threads
    shift = _machine_shift(first, second, terms) if calibrated else 0.0
    drift = _drift(first, second, terms)
    half_width = None if own.half_width is None else math.hypot(own.half_width, drift)
    raw = Estimate(math.log(time_b / time_a), half_width, own.processes)
    # The case may have felt all of the machine's shift, or none: a verdict must hold for both.
    corrected = replace(raw, centre=raw.centre - shift)
    verdicts = {
        stats.verdict(each, terms.threshold, terms.comparisons) for each in (raw, corrected)
    }
    verdict: Verdict = verdicts.pop() if len(verdicts) == 1 else "inconclusive"
    ends = [*(raw.interval or ()), *(corrected.interval or ())]
    notes = _precision_note(a, b)
    if rescaled:
        notes.append(f"A's best shape is {a.shape}. B's time is scaled to that much work.")
    notes += _method_note(a, b, first)
    on_gpu_runbook = "benchmark" in a.params and a.device not in ("cpu", None)
    least_gap = _RUNBOOK_GAP if on_gpu_runbook else stats.DRIFT_GAP
    if own.processes < 2 and verdict != "same" and abs(raw.centre) < least_gap:
        verdict = "inconclusive"
    verdict = despite_contention(verdict, a, b)
    notes += [_CONTENDED.format(side) for side, case in (("A", a), ("B", b)) if contended(case)]
    if (time_a, first.rounds) == (time_b, second.rounds):
        verdict = "same"
    return ComparedCase(
        **_name(b),
        time_a_s=time_a,
        time_b_s=time_b,
        ratio=time_b / time_a,
        ci95=(min(ends), max(ends)) if ends else None,
        verdict=verdict,
        note=" ".join(notes) or None,
    )


def _for_same_work(a: Case, b: Case, timing: Timing) -> Timing:
    """Each qualification finds its own best shape."""
    scale = (tflops_of(a, 1.0) or 1.0) / (tflops_of(b, 1.0) or 1.0)
    rounds = [
        each.model_copy(update={"samples_s": [sample * scale for sample in each.samples_s]})
        for each in timing.rounds
    ]
    return stats.summarize(
        rounds, **timing.model_dump(include={"method", "interleaved", "calls_per_sample"})
    )


def _method_note(a: Case, b: Case, used: Timing) -> list[str]:
    if methods.on_device(used.method):
        return []
    if methods.device_kind(a) != methods.device_kind(b):
        return [f"{_CALL_TIMES}, since A ran on {a.device} and B on {b.device}."]
    if a.clock_timing or b.clock_timing or (a.is_kernel and a.device not in ("cpu", None)):
        return [f"{_CALL_TIMES}, launching included: the two share no time by the device's clock."]
    return []


def _precision_note(a: Case, b: Case) -> list[str]:
    if a.compute_dtype == b.compute_dtype:
        return []
    computed = [case.compute_dtype or "an unknown type" for case in (a, b)]
    return [f"A computed in {computed[0]}, B in {computed[1]}."]


def _name(case: Case) -> dict[str, Any]:
    return {field: getattr(case, field) for field in Named.model_fields}


def _unpaired(a: Case | None, b: Case | None) -> Unpaired:
    case = b or a
    assert case
    regression = a is not None and a.status == "ok"
    reason = b.reason if b else None
    if a and b and a.status == b.status == "ok" and not (a.timing and b.timing):
        reason = f"{'B' if a.timing else 'A'} was checked but not timed"
    if a and a.timing and b:
        if b.timing and a.status == b.status == "ok":
            first, second = map(methods.case_in_words, (a, b))
            reason, regression = f"{_TIMED_DIFFERENTLY}A has {first}; B has {second}", False
        # A slow case near the budget's edge is timed in one run and skipped in the next.
        if b.forecast_s and b.forecast_s < _FORECAST_SLACK * a.timing.median_s:
            regression = False
    elif b and b.status == "ok":
        regression = False
    return Unpaired(
        **_name(case),
        status_a=a.status if a else None,
        status_b=b.status if b else None,
        reason=reason,
        regression=regression,
    )
