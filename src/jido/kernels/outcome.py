"""What a kernel's case has beyond any other: its name, its true precision, and a second timing."""

import math
from dataclasses import replace
from typing import Any

from jido.analysis.stats import near_empty_call
from jido.dtypes import DTYPES
from jido.harness.cases import Observed, build_case
from jido.harness.reference import WEAK_CHECK
from jido.kernels.case_run import CaseRun
from jido.kernels.user_checks import ReusedWork
from jido.schema.record import Notice
from jido.schema.result import Case, Result, Timing

_PRINTED = Notice(
    code="printed",
    message="It printed while it was timed, and the printing is part of its time. Remove it.",
)
_CONVERTED = Notice(
    code="output_converted",
    message="It returns something other than a plain array of its backend, so converting that is "
    "part of its time.",
)
_CALLS_CONTENDED = Notice(
    code="call_time_contended",
    message="The host was busy, so the call time may be too high. The kernel time does not "
    "depend on the host.",
)
_DRAW = (
    *("gpu_utilization_pct", "gpu_temperature_c", "gpu_clock_mhz", "gpu_memory_clock_mhz"),
    *("power_w", "energy_j", "sustained_s", "held_clock_mhz"),
)


def kernel_case(run: CaseRun, result: Result, calibration_gflops: float | None) -> Case:
    """As it stands. The run may go on."""
    problem, machine, sampler = run.task.problem, result.machine, run.found.sampler
    doubts = [x for x in run.workload.notices if x != WEAK_CHECK or run.is_weakly_checked]
    found = replace(
        run.found,
        notices=[*doubts, *run.found.notices],
        sampler=sampler.snapshot() if sampler else None,
    )
    # What no hardware could do is named as such.
    reused = found.failure if isinstance(found.failure, ReusedWork) else None
    found.failure = None if reused else found.failure
    claimed, widened = run.built.get("compute_dtype"), _widened(run)
    if claimed == problem.dtype != "fp32" and not problem.op.products:
        claimed = None  # Such a kernel widens each element, or does not, out of sight.
    # Allowing TF32 does not make a library use it. Only the error shows whether it did.
    only_allowed = DTYPES[problem.dtype].stored_as != problem.dtype
    found.compute_dtype = (widened or claimed) if only_allowed else (claimed or widened)
    found.implementation = run.built.get("implementation")
    if run.is_compiled:
        found.compile_s = run.built.get("build_s")
    if found.judgement and found.judgement.fp16_terms:
        found.notices.append(_fp16_sums(found.judgement.fp16_terms))
    timing, by_clock = _timings(run, found, calibration_gflops)
    if timing:
        if run.built.get("converted"):
            found.notices.append(_CONVERTED)
        if run.printed:
            found.notices.append(_PRINTED)
        if not by_clock and (brief := near_empty_call(timing, run.facts["empty_call_s"])):
            found.notices.append(brief)
    case = build_case(
        run.named, found, machine, timing, problem, result.ceilings_for(run.named.threads)
    )
    if reused and not case.failed:
        case = build_case(run.named, replace(found, failure=reused), machine)
    if case.timing:
        return case.model_copy(update={"clock_timing": by_clock, "kernels": [*run.clock.kernels]})
    return case.model_copy(update=dict.fromkeys(_DRAW))


def _fp16_sums(terms: int) -> Notice:
    return Notice(
        code="fp16_sums",
        message=f"Its error is above fp16's usual limit, and fits sums of {terms:,} terms that "
        "are kept in fp16. Other rows may add in fp32, which is more exact and can be slower.",
    )


def _widened(run: CaseRun) -> str | None:
    """An answer far too exact for its dtype was computed, and returned, in a wider one."""
    problem = run.task.problem
    relative = run.found.judgement.relative if run.found.judgement else None
    if problem.dtype == "fp32" or DTYPES[problem.dtype].exact_products:
        return None
    if relative is None or math.prod(problem.output_shape) < 16:
        return None
    return "fp32" if 0 < relative < DTYPES["fp32"].tolerance / 3 else None


def _timings(
    run: CaseRun, found: Observed, calibration_gflops: float | None
) -> tuple[Timing | None, Timing | None]:
    """The timing to show, and the call time if that is another. `found` gets their notices."""
    clock, method, calls = run.clock, run.clock.call_method, None
    if found.sampler and clock.method and clock.doubt:
        found.sampler = found.sampler.of_call_times()
        found.notices.append(clock.doubt)
    elif found.sampler and clock.method:
        method, calls = clock.method, found.sampler.of_call_times()
    if not (sampler := found.end_rounds()):
        return None, None
    facts: dict[str, Any] = {"interleaved": run.interleaved, "warmup_calls": run.warmup_calls}
    timing = sampler.timing(method=method, yardstick_gflops=calibration_gflops, **facts)
    if calls and calls.close() and all(each.code != "contended" for each in found.notices):
        found.notices.append(_CALLS_CONTENDED)
    return timing, calls.timing(method=clock.call_method, **facts) if calls else None
