"""What follows from a case's samples: its statistics, rates, share, warnings and speed-up."""

from collections.abc import Hashable, Iterator, Sequence

from jido.analysis import decoding, rates, shares, stats
from jido.analysis.comparison.compare import within_run
from jido.analysis.comparison.ranking import task_in_run, where_wrong
from jido.analysis.disqualification import why_disqualified
from jido.analysis.grouping import grouped
from jido.analysis.methods import shared_timings
from jido.schema.machine import CpuCeilings, Machine
from jido.schema.record import Notice
from jido.schema.result import Case, Result, Speedup, Timing
from jido.schema.settings import Settings

_DERIVED_WARNINGS = ("drift", "few_samples", "above_ceiling", "oversubscribed", "wrong_elsewhere")
_MEASURED = ("method", "interleaved", "calls_per_sample")


def derive_cases(result: Result) -> None:
    for case in result.results:
        case.timing, case.clock_timing = map(_summarized, (case.timing, case.clock_timing))
        derive_figures(case, result.machine, result.ceilings_for(case.threads))
        case.metrics += decoding.share_of_limit(case, result)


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
        yield stats.drift(timing)
        yield stats.few_samples(timing)
    elif "model" in case.params and not case.op.endswith("_pass"):
        tuned = "streams" in case.params
        yield stats.few_samples(timing, "jido model --repeats" if tuned else "--repeats")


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


def derive_speedups(cases: Sequence[Case], result: Result, planned: int = 0) -> None:
    """`planned` is how many comparisons the whole run will make, where `cases` are only a part."""
    pairs = list(with_baselines(cases, result))
    baselines = {case.baseline for case in cases}
    made = sum(case.is_kernel and case.label not in baselines for case in cases)
    for case in cases:
        case.speedup = None
    _add_speedups(pairs, result.settings, max(planned, made) or len(pairs))


def timed_tasks(cases: Sequence[Case]) -> list[list[Case]]:
    """The timed cases of each task."""

    def task(case: Case) -> Hashable:
        # A thread count that was asked for and the default one can be the same work, timed twice.
        return task_in_run(case), "/threads=" in case.case_id

    return list(grouped((c for c in cases if c.timing and c.status == "ok"), task).values())


def with_baselines(cases: Sequence[Case], result: Result) -> Iterator[tuple[Case, Case]]:
    """A kernel names its baseline. A model's is the first engine that ran the same work."""
    model = result.settings.model
    if result.kind == "model" and model and model.tune:
        return  # A search times its setups in different rounds.
    for task in timed_tasks(cases):
        if result.kind == "model":
            yield from ((case, task[0]) for case in task[1:])
        else:
            by_label = {case.label: case for case in task}
            yield from ((c, by_label[c.baseline]) for c in task if c.baseline in by_label)


def _add_speedups(pairs: Sequence[tuple[Case, Case]], settings: Settings, comparisons: int) -> None:
    """Give each case its ratio to the baseline beside it, as one of that many comparisons."""
    for case, baseline in pairs:
        if why_disqualified(case) or why_disqualified(baseline):
            continue
        if sides := shared_timings(baseline, case):
            speedup = stats.speedup(*sides, settings.stat, settings.threshold, comparisons)
            if case is baseline:
                speedup = Speedup(ratio=1.0, ci95=(1.0, 1.0), verdict="same")
            else:
                speedup = within_run(speedup, baseline, case)
            speedup.baseline, speedup.method = baseline.label, sides[1].method
            case.speedup = speedup


def is_withdrawn(case: Case) -> bool:
    return any(each.code == "wrong_elsewhere" for each in case.warnings)


def withdraw_wrong_kernels(cases: Sequence[Case]) -> None:
    """What was wrong at one shape may only have escaped notice at the others."""
    wrong = {where_wrong(case): case for case in cases if case.status == "incorrect"}
    for case in cases:
        other = wrong.get(where_wrong(case))
        if other and case.timing and not is_withdrawn(case):
            message = f"It was incorrect at {other.shape}, so it is not ranked at any shape."
            case.warnings.append(Notice(code="wrong_elsewhere", message=message))
            case.speedup = None
