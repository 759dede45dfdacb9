"""Hold an upload's facts to each other and to today's tables, before anything is derived from them.

A client knows its facts. Here one that the rest of the file contradicts is overwritten, so the
audit finds it changed.
"""

import math
import re
from statistics import fmean, median, median_high, median_low

from jido.analysis.derive.cases import timed_tasks
from jido.analysis.derive.tuning import asked_of, set_limits
from jido.analysis.grouping import grouped
from jido.analysis.rates import has_own_operation, problem_of
from jido.analysis.runbook import BENCHMARKS, by_benchmark
from jido.analysis.scoring.profiles import REFERENCE, choose_profile, profile_names
from jido.dtypes import DTYPES
from jido.hardware.peaks import add_peaks
from jido.ops import fp16_sums
from jido.ops.check import MOST_TOLERANCE
from jido.schema.profile import MOST_PASSES_KEPT, OTHERS, OUTSIDE, ModelProfile, Operator
from jido.schema.qualification import Profile, Qualification
from jido.schema.result import Case, Result
from jido.worker.deviation import tolerance

PEAK_FIELDS = ("peak_tflops", "peak_tflops_source", "peak_bandwidth_gbs", "peak_bandwidth_source")

_KERNEL_ID = re.compile(r"(?P<op>\w+)\.v\d+/(?P<shape>\d[\dx]*)/(?:\w+=[^/]*/)*(?P<dtype>\w+)/")
_UNTIMED_OPS = ("memory_test", "gradients")
_MEASURING = {each.name for each in BENCHMARKS}
_DOUBTS = ("unchecked", "weak_check", "large_error")
"""Past `MOST_TOLERANCE`, jido calls an answer wrong or gives it one of these."""
_ROUNDING = 1e-3
"""The time of each pass is stored to four digits."""


def update_peaks(result: Result) -> None:
    """A device that the table and the formulas do not know keeps the peaks that it came with."""
    today = [device.model_copy() for device in result.machine.devices]
    add_peaks(today)
    for device, known in zip(result.machine.devices, today, strict=True):
        for field in PEAK_FIELDS:
            setattr(device, field, getattr(known, field) or getattr(device, field))


def correct_facts(result: Result) -> None:
    for case in result.results:
        _correct_case(case, result)
    for task in timed_tasks(result.results):
        least = min((c.work for c in task if c.work), key=lambda work: work.flops, default=None)
        for case in task:
            case.work = least
    if result.tuning and not result.is_training:
        set_limits(result.tuning, asked_of(result))
    if result.load:
        result.kind = "load"
    if result.profile:
        _correct_profile(result.profile)
    if result.qualification:
        _correct_qualification(result, result.qualification)


def _correct_case(case: Case, result: Result) -> None:
    if case.is_kernel and (named := _KERNEL_ID.match(case.case_id)):
        case.op, case.shape, case.dtype = named["op"], named["shape"], named["dtype"]
    if not (has_own_operation(case, result) or (case.op == "train" and not case.is_kernel)):
        case.work = None
    untimed = result.settings.check_only or case.op in _UNTIMED_OPS
    if case.status == "ok" and not (case.timing or untimed):
        case.status, case.reason = "skipped", "the file has no samples of it"
    error = case.error.relative if case.error else None
    if case.status == "ok" and error is not None and not abs(error) <= _most_error(case, result):
        case.status, case.reason = "incorrect", f"the file gives it a relative error of {error:.2g}"


def _most_error(case: Case, result: Result) -> float:
    """That which a case can have and be `ok`. A file does not state a user's own tolerance."""
    if case.dtype in DTYPES and (problem := problem_of(case)):
        return max(problem.tolerance, fp16_sums.MOST_ERROR if case.dtype == "fp16" else 0)
    if case.op == "infer" and case.quality and case.quality.against == case.params.get("model"):
        return tolerance(case.dtype or "", quantized_by_jido=True)
    if result.environment.jido == "0.1.0" and has_own_operation(case, result):
        return math.inf  # That release passed any error that the reference's rounding explained.
    return math.inf if any(each.code in _DOUBTS for each in case.warnings) else MOST_TOLERANCE


def _correct_profile(profile: ModelProfile) -> None:
    for row in profile.operators:
        row.time_s = _time_s(row)
        if row.replayable:
            _correct_work(row)
    by_phase = grouped(profile.operators, lambda row: row.phase)
    for phase in profile.phases:
        kept = max((len(row.passes_s) for row in by_phase.get(phase.name, [])), default=0)
        phase.passes = kept if kept < MOST_PASSES_KEPT else max(phase.passes, kept)


def _time_s(row: Operator) -> float:
    """The stated time where the passes bear it out, since it has more digits than they do."""
    passes_s = row.passes_s
    if len(passes_s) >= MOST_PASSES_KEPT or row.op == OTHERS:
        return row.time_s
    if not passes_s:
        return 0.0
    # The mean is taken where passes differ in their calls.
    centres = median(passes_s), fmean(passes_s)
    if any(math.isclose(row.time_s, each, rel_tol=_ROUNDING) for each in centres):
        return row.time_s
    if row.op == OUTSIDE and not median_low(passes_s):  # A gap that would be negative is 0.
        return min(row.time_s, median_high(passes_s))
    return centres[0]


def _correct_work(row: Operator) -> None:
    named = row.model_dump(include={"op", "shape", "params", "dtype"})
    problem = problem_of(Case(**named, case_id="", backend="", status="ok", built_in=True))
    row.flops = row.calls * problem.flops if problem else None
    if problem and row.dtype in DTYPES and row.dtype != "int8":
        row.bytes = row.calls * problem.bytes_moved


def _correct_qualification(result: Result, qualification: Qualification) -> None:
    # An imported report has no checks of the node, so claiming to be one would hide them.
    result.kind, qualification.imported_from = "qualify", None
    measured = (case.device for case in result.results if case.device)
    qualification.devices = list(dict.fromkeys([*qualification.devices, *measured]))
    cases = by_benchmark(result)
    for step in (each for each in qualification.steps if each.benchmark in _MEASURING):
        own = [case for case in cases[step.benchmark] if case.device in (None, *step.devices)]
        step.failed = step.failed or any(case.failed for case in own)
        if step.status == "produced" and not any(case.status == "ok" for case in own):
            step.status = "missing"
    qualification.scores.profile = _references(qualification)


def _references(qualification: Qualification) -> Profile | None:
    """Only the uploader's reference node is taken as it is stated."""
    stated, devices = qualification.scores.profile, qualification.devices
    if stated and stated.name == REFERENCE:
        return stated
    known = stated and stated.name in profile_names() and "cpu" not in devices
    return choose_profile(stated.name if stated and known else None, None, devices)
