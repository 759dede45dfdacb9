"""Compare runs that were taken at different times, or on different machines.

Such runs took no turns, so each case stands with its undisturbed rounds.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import median
from typing import Any, TypeVar

from pydantic import ValidationError

from jido.analysis import methods, stats, undisturbed
from jido.analysis.comparison.differences import differences
from jido.analysis.comparison.load_tests import compare_load_tests
from jido.analysis.comparison.noise import Noise
from jido.analysis.comparison.profiles import is_pass, operator_changes
from jido.analysis.disqualification import why_disqualified
from jido.analysis.methods import shared_timings
from jido.analysis.rates import operation_of, tflops_of
from jido.analysis.stats import Estimate, LeastGap
from jido.errors import UsageError
from jido.schema.comparison import ComparedCase, Comparison, Named, OperatorChange, Unpaired
from jido.schema.result import Case, Result, Ruling, Timing, Total, Verdict, resolution_of
from jido.schema.settings import DEFAULT_THRESHOLD, Stat

_LEAST_DRIFT = 0.03
_LEAST_SPREAD_DRIFT = 0.01
"""Where the rounds cover so long a time that they hold the machine's drift themselves."""
_LONG_SPAN_S = 10.0
_FORECAST_SLACK = 2.0
_CONTENDED = "{} was contended."
_CALL_TIMES = "Both are call times"
_TIMED_DIFFERENTLY = "timed differently: "
_TAKE_TURNS = "Let both sides take turns in one run."
_REMEDY = "Measure both again with a larger --budget, or let them take turns in one run."
# On a shared host, the best round of 3% of unchanged cases moves by more than this.
_APART_GAP = math.log(1.1)
_BY_THE_MEAN = "Some calls are slower, though the median does not show it. These times are means."

AnyRuling = TypeVar("AnyRuling", bound=Ruling)


@dataclass(frozen=True)
class Terms:
    threshold: float
    stat: Stat = "median"
    comparisons: int = 1
    noise: tuple[Noise, Noise] | None = None
    """Of the runs that the two cases come from."""
    same_host: bool = True
    same_calibration: bool = False


def terms_of(
    a: Result, b: Result, threshold: float, comparisons: int, noise: tuple[Noise, Noise]
) -> Terms:
    same_host = a.machine.same_host(b.machine)
    calibrated = same_host and _calibration_build(a) == _calibration_build(b)
    return Terms(threshold, shared_stat(a, b), comparisons, noise, same_host, calibrated)


def shared_stat(*results: Result) -> Stat:
    chosen = {each.settings.stat for each in results}
    return chosen.pop() if len(chosen) == 1 else "median"


def has_samples(case: Case) -> bool:
    """An imported figure has none, so nothing can be said of its gap to another."""
    kept = (stats.kept(timing.rounds) for timing in case.timings.values())
    return case.status == "ok" and case.timing is not None and all(kept)


def contended(case: Case) -> bool:
    return any(warning.code == "contended" for warning in case.warnings)


def despite_contention(ruling: AnyRuling, a: Case, b: Case) -> AnyRuling:
    """A disturbed side could hide a slowdown of any size, or make one up."""
    sides = shared_timings(a, b)
    if not sides or not any(disturbed := _contended_sides(a, b, sides)):
        return ruling
    if _unless_explained(ruling.verdict, *disturbed) != "inconclusive":
        return ruling
    why = "other work disturbed the timing. Measure again on a quiet machine."
    return ruling.model_copy(update={"verdict": "inconclusive", "resolution": None, "why": why})


def _contended_sides(a: Case, b: Case, used: tuple[Timing, Timing]) -> list[bool]:
    """A busy host spoils a GPU's call time, and leaves its kernel time sound."""
    return [
        contended(case if timing is case.timing else methods.by_call_time(case))
        for case, timing in zip((a, b), used, strict=True)
    ]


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


def within_run(ruling: AnyRuling, a: Case, b: Case) -> AnyRuling:
    """Backends suffer very unequally from a neighbour. Two builds or kernels, in turns, do not."""
    alike = a.backend == b.backend or a.is_users or b.is_users
    in_turns = all(case.timing and case.timing.interleaved for case in (a, b))
    return ruling if alike and in_turns else despite_contention(ruling, a, b)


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
    if a.load and b.load:
        return compare_load_tests(a, b, threshold)
    matched = _matched_devices(a, b)
    in_a, in_b = ({_key(case, matched): case for case in side.results} for side in (a, b))
    pairs = [(case, in_b[key]) for key, case in in_a.items() if key in in_b]
    timed = [pair for pair in pairs if _comparable(*pair)]
    terms = terms_of(a, b, threshold, len(timed), (Noise(a), Noise(b)))
    cases = [compare_cases(*pair, terms) for pair in timed]
    return Comparison(
        threshold=threshold,
        same_host=a.machine.same_host(b.machine),
        resolution=resolution_of(cases),
        cases=cases,
        changed=[_unpaired(*pair, b) for pair in pairs if _changed(*pair, b)],
        only_a=[_unpaired(case, None, b) for key, case in in_a.items() if key not in in_b],
        only_b=[_unpaired(None, case, b) for key, case in in_b.items() if key not in in_a],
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
    if why := why_disqualified(a) or why_disqualified(b):
        raise UsageError(f"one of those cases is disqualified, and does not compare ({why})")
    return compare_cases(a, b, Terms(threshold))


def compare_interleaved(a: Case, b: Case, threshold: float) -> ComparedCase:
    """Two functions of one process: there is no other process whose luck could differ."""
    assert a.timing
    assert b.timing
    sides = b.timing.rounds, a.timing.rounds
    slowdown = stats.paired_ratio(*sides, "median") or stats.unpaired_ratio(*sides, "median")
    ruling = stats.ruling(slowdown, threshold, 1, "Try again on a quieter machine.")
    return ComparedCase(
        **_name(b),
        **vars(ruling),
        time_a_s=a.timing.median_s,
        time_b_s=b.timing.median_s,
        ratio=slowdown.value,
        ci95=slowdown.interval,
        mean_ratio=b.timing.mean_s / a.timing.mean_s,
    )


def _comparable(a: Case, b: Case) -> bool:
    sound = a.status == b.status == "ok" and not (why_disqualified(a) or why_disqualified(b))
    return sound and shared_timings(a, b) is not None


def _changed(a: Case, b: Case, of_b: Result) -> bool:
    differs = a.status != b.status or a.timing or b.timing or why_disqualified(b, of_b)
    return not _comparable(a, b) and bool(differs)


def _calibration_build(result: Result) -> object:
    numpy = result.environment.backends.get("numpy")
    blas = {k: v for k, v in result.environment.variables.items() if k.startswith(("OPENB", "MKL"))}
    return numpy and numpy.version, blas


def _is_brief(timings: Sequence[Timing]) -> bool:
    """One slow spell of the host may have covered all of a side's rounds."""
    return any((each.span_s or 0) < _LONG_SPAN_S for each in timings)


def _one_process_gap(case: Case, timings: Sequence[Timing]) -> LeastGap:
    in_runbook, on_gpu = "benchmark" in case.params, case.device not in ("cpu", None)
    size = stats.DRIFT_GAP if _is_brief(timings) else stats.LUCK_GAP
    if methods.is_kernel_time(timings[0].method) or (in_runbook and on_gpu):
        size = stats.DEVICE_GAP
    if case.is_kernel and case.device:
        return stats.one_process(size)
    return LeastGap(size, "one process", _TAKE_TURNS)  # Only `jido run` has --processes.


def _least_gaps(a: Case, b: Case, timings: Sequence[Timing], terms: Terms) -> Iterator[LeastGap]:
    if any(len({each.process for each in stats.kept(x.rounds)}) < 2 for x in timings):
        yield _one_process_gap(a, timings)
    if not undisturbed.applies(a, timings[0]):
        return
    if not terms.same_host:
        yield LeastGap(_APART_GAP, "runs on two machines", "Let both sides take turns on one.")
    elif any(undisturbed.is_restless(each, terms.stat) for each in timings):
        yield LeastGap(_APART_GAP, "saved runs of a restless machine", _TAKE_TURNS)
    if a.threads == b.threads and (shift := abs(_machine_shift(timings, terms))) > _LEAST_DRIFT:
        # In steps of 5%, so that a report has few different sentences.
        moved = math.ceil(20 * math.expm1(shift + math.log1p(DEFAULT_THRESHOLD))) / 20
        yield LeastGap(
            math.log1p(moved), "runs between which the machine's speed moved", _TAKE_TURNS
        )


def _machine_shift(timings: Sequence[Timing], terms: Terms) -> float:
    """The calibration kernel's change. In long runs, only as far as the median case felt it."""
    before, after = (each.yardstick_gflops for each in timings)
    if not (before and after and terms.same_calibration and terms.noise):
        return 0.0
    shift = math.log(before / after)
    if _is_brief(timings):
        return shift
    return median([0.0, shift, terms.noise[0].shift_to(terms.noise[1])])


def _times(case: Case, timings: Sequence[Timing], terms: Terms) -> list[Estimate]:
    if not undisturbed.applies(case, timings[0]):
        return [stats.time_estimate(each.rounds, terms.stat) for each in timings]
    doubts = [each.doubt for each in terms.noise] if terms.noise else [0.0, 0.0]
    return undisturbed.estimates(timings, terms.stat, doubts)


def compare_cases(a: Case, b: Case, terms: Terms) -> ComparedCase:
    if (timings := shared_timings(a, b)) is None:
        raise UsageError("those two cases were timed by different methods, and do not compare.")
    first, second = timings
    notes = _precision_note(a, b)
    if a.shape != b.shape and "benchmark" in a.params:
        second = _for_same_work(a, b, second)
        notes.append(f"A's best shape is {a.shape}. B's time is scaled to that much work.")
    notes += _method_note(a, b, first)
    least = max(_least_gaps(a, b, (first, second), terms), key=lambda x: x.size, default=None)
    spread = terms.same_host and undisturbed.applies(a, first) and not _is_brief((first, second))

    def judged(old: Estimate, new: Estimate) -> ComparedCase:
        slowdown = stats.ratio_of(new, old, _LEAST_SPREAD_DRIFT if spread else _LEAST_DRIFT)
        ruling = stats.ruling(slowdown, terms.threshold, terms.comparisons, _REMEDY, least, True)
        ruling = despite_contention(ruling, a, b)
        if first.rounds == second.rounds and not slowdown.centre:
            ruling = Ruling(verdict="same", resolution=max(terms.threshold, 0))
        return ComparedCase(
            **_name(b),
            **vars(ruling),
            time_a_s=old.value,
            time_b_s=new.value,
            ratio=slowdown.value,
            ci95=slowdown.interval,
            mean_ratio=second.mean_s / first.mean_s,
        )

    times = _times(a, (first, second), terms)
    found = judged(*times)
    if found.verdict != "slower":
        by_mean = judged(*map(undisturbed.with_slow_calls, times, (first, second)))
        if by_mean.verdict == "slower":
            found = by_mean
            notes.append(_BY_THE_MEAN)
    disturbed = zip("AB", _contended_sides(a, b, timings), strict=True)
    notes += [_CONTENDED.format(side) for side, is_contended in disturbed if is_contended]
    found.note = " ".join(notes) or None
    return found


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


def _unpaired(a: Case | None, b: Case | None, of_b: Result) -> Unpaired:
    case = b or a
    assert case
    statuses = {"status_a": a.status if a else None, "status_b": b.status if b else None}
    found = Unpaired.model_validate({**_name(case), **statuses})
    if b and (why := why_disqualified(b, of_b)):
        found.disqualified, found.reason = "B", why
        found.regression = found.status_a == "ok"
        return found
    if a and found.status_b == "ok" and (why := why_disqualified(a)):
        found.disqualified, found.reason = "A", why
        return found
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
    found.reason, found.regression = reason, regression
    return found
