"""A device's roofline: its cases under a CPU's measured ceilings, or a GPU's published peaks."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from jido.analysis.rates import headline, problem_of
from jido.analysis.shares import memory_gbs
from jido.dtypes import DTYPES
from jido.errors import UsageError
from jido.schema.device import Device
from jido.schema.machine import CpuCeilings
from jido.schema.result import Case, Result


@dataclass(frozen=True)
class Ceiling:
    value: float
    source: str
    """Where it comes from, in words."""
    case: Case | None = None
    """The measurement that it is, unless it is one of the device's own ceilings."""


@dataclass(frozen=True)
class Roofline:
    points: list[tuple[Case, float]]
    """Each case with its FLOPs per byte of operands and output."""
    tflops: dict[str, Ceiling]
    """By dtype. One that only ever ran emulated has none."""
    bandwidth_gbs: Ceiling | None


def intensity(case: Case) -> float | None:
    problem = problem_of(case)
    if problem is None or problem.dtype not in DTYPES or problem.flops <= 0:
        return None
    return problem.flops / problem.bytes_moved if problem.bytes_moved > 0 else None


def roofline(
    cases: Sequence[Case],
    evidence: Iterable[Case],
    device: str | None,
    cpu_ceilings: Sequence[CpuCeilings] = (),
    accelerators: Sequence[Device] = (),
) -> Roofline:
    """Place `cases` under their device's ceilings. A CPU with none gets `evidence`'s best."""
    points = [
        (case, per_byte)
        for case in cases
        if case.device == device and _tflops(case) and (per_byte := intensity(case))
    ]
    threads = {case.threads for case, _ in points}
    usable = [each for each in cpu_ceilings if device == "cpu" and each.threads in threads]
    if not usable and device in ("cpu", None):
        return Roofline(points, *_best_cases(evidence, device))
    # Only a qualification looks for the limit. It fills in what is neither measured nor published.
    tflops, memory = _best_cases((case for case in evidence if "benchmark" in case.params), device)
    if usable:
        own, own_memory = _measured(max(usable, key=lambda each: each.threads))
    else:
        own, own_memory = _published(next((x for x in accelerators if x.id == device), None))
    return Roofline(points, tflops | own, own_memory or memory)


def _measured(cpu: CpuCeilings) -> tuple[dict[str, Ceiling], Ceiling | None]:
    on = "on 1 thread" if cpu.threads == 1 else f"on {cpu.threads} threads"
    tflops = {
        dtype: Ceiling(rate, f"this run's {cpu.loops.get(dtype, 'FMA')} loop {on}")
        for dtype, rate in cpu.tflops.items()
        if rate
    }
    gbs = memory_gbs(cpu)
    return tflops, Ceiling(gbs, f"this run's loops over main memory {on}") if gbs else None


def _published(device: Device | None) -> tuple[dict[str, Ceiling], Ceiling | None]:
    if device is None or not device.is_whole:
        return {}, None
    source, peaks, gbs = "the device's peak", device.peak_tflops or {}, device.peak_bandwidth_gbs
    tflops = {dtype: Ceiling(rate, source) for dtype, rate in peaks.items() if rate > 0}
    return tflops, Ceiling(gbs, source) if gbs and gbs > 0 else None


def _best_cases(
    evidence: Iterable[Case], device: str | None
) -> tuple[dict[str, Ceiling], Ceiling | None]:
    tflops: dict[str, Ceiling] = {}
    copies = []
    for case in evidence:
        if case.device != device or case.emulated:
            continue
        # An operand_bandwidth is no evidence: small operands never leave the cache, and large
        # ones wait for arithmetic.
        if case.params.get("benchmark") == "copy":
            figure = headline(case)
            if figure and figure[1] == "GB/s":
                copies.append(Ceiling(figure[0], "the qualification's copy", case))
        elif (rate := _tflops(case)) and case.dtype and _does_all_its_flops(case):
            best = tflops.get(case.dtype)
            if best is None or rate > best.value:
                tflops[case.dtype] = Ceiling(rate, f"{case.op} {case.shape}, {case.label}", case)
    return tflops, max(copies, key=lambda each: each.value, default=None)


def _tflops(case: Case) -> float | None:
    return case.tflops if case.status == "ok" and case.tflops and case.tflops > 0 else None


def _does_all_its_flops(case: Case) -> bool:
    """A convolution by Winograd's method is credited with arithmetic that it never did."""
    problem = problem_of(case)
    return problem is not None and problem.op.max_saving == 1


def check_lender(result: Result, lender: Result) -> None:
    """Ceilings may come from another result, but only from one of the same machine."""
    if not result.machine.same_host(lender.machine):
        raise UsageError("--ceilings names a result of another machine. Give one of this machine.")
    if lender.kind == "model":
        raise UsageError(
            "--ceilings takes a result of jido qualify or jido run, not of jido model."
        )
