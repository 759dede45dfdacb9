"""What follows from one case alone: its statistics, its rates, its share and their warnings."""

from collections.abc import Iterator

from jido.analysis import rates, shares
from jido.analysis.statistics import notices, stats
from jido.schema.ceilings import CpuCeilings
from jido.schema.machine import Machine
from jido.schema.record import Notice
from jido.schema.result import Case, Result, Timing

_DERIVED_WARNINGS = ("drift", "few_samples", "above_ceiling", "oversubscribed", "wrong_elsewhere")
_MEASURED = ("method", "interleaved", "calls_per_sample")


def derive_cases(result: Result) -> None:
    for case in result.results:
        case.timing, case.clock_timing = map(_summarized, (case.timing, case.clock_timing))
        derive_figures(case, result.machine, result.ceilings_for(case.threads))


def _summarized(timing: Timing | None) -> Timing | None:
    if timing is None:
        return None
    found = stats.summarize(timing.rounds, **{name: getattr(timing, name) for name in _MEASURED})
    return timing.model_copy(update={name: getattr(found, name) for name in found.model_fields_set})


def derive_figures(case: Case, machine: Machine, ceilings: CpuCeilings | None) -> None:
    """`ceilings` are the CPU's, for this case's thread count."""
    case.emulated = case.compute_dtype not in (None, case.dtype)
    case.tflops, case.metrics, case.peak_share_pct, case.bound = None, [], None, None
    case.warnings = [each for each in case.warnings if each.code not in _DERIVED_WARNINGS]
    if case.timing is None or case.status != "ok":
        return
    seconds = case.timing.median_s
    case.tflops, case.metrics = rates.tflops_of(case, seconds), rates.metrics_of(case, seconds)
    share = shares.Share()
    if device := next((each for each in machine.devices if each.id == case.device), None):
        share = shares.on_accelerator(device, case)
    elif ceilings and case.is_kernel:
        share = shares.on_cpu(ceilings, case, seconds)
    case.peak_share_pct, case.bound = share.pct, share.bound
    case.warnings += filter(None, _timing_warnings(case, case.timing))
    case.warnings += _cpu_warnings(case, share, machine.cpu.usable_cores)


def _timing_warnings(case: Case, timing: Timing) -> Iterator[Notice | None]:
    """Each names its own command's option. A runbook or a profile has none for more samples."""
    if case.is_kernel:
        yield notices.drift(timing)
        yield notices.few_samples(timing)
    elif "model" in case.params and not case.op.endswith("_pass"):
        tuned = "streams" in case.params
        yield notices.few_samples(timing, "jido model --repeats" if tuned else "--repeats")


def _cpu_warnings(case: Case, share: shares.Share, cores: int) -> Iterator[Notice]:
    if share.excess:
        message = (
            f"It ran {share.excess:.1f} times as fast as the CPU's measured ceilings allow, so it "
            "has no share of them. It uses more threads than it was given or skips work, or the "
            "machine was slower when they were measured. Run it again."
        )
        yield Notice(code="above_ceiling", message=message)
    if (case.threads or 0) > cores:
        message = (
            f"{case.threads} threads were asked of {cores} usable cores, so "
            "they took turns, or the backend used fewer. Lower --threads."
        )
        yield Notice(code="oversubscribed", message=message)
