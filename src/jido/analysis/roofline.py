"""A device's roofline, from measured ceilings only."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from jido.analysis.rates import headline, problem_of
from jido.analysis.shares import memory_gbs
from jido.dtypes import DTYPES
from jido.errors import UsageError
from jido.schema.machine import CpuCeilings
from jido.schema.result import Case, Result


@dataclass(frozen=True)
class Ceiling:
    value: float
    source: str
    """What reached it, in words."""
    case: Case | None = None
    """The measurement that it is, unless it is one of the CPU's own ceilings."""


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
) -> Roofline:
    """Place `cases` under the CPU's own ceilings, or else under the best of `evidence`."""
    points = [
        (case, per_byte)
        for case in cases
        if case.device == device and _tflops(case) and (per_byte := intensity(case))
    ]
    threads = {case.threads for case, _ in points}
    usable = [each for each in cpu_ceilings if device == "cpu" and each.threads in threads]
    if not usable:
        return Roofline(points, *_best_cases(evidence, device))
    # Only a qualification looks for the limit. It fills in what no loop could measure.
    tflops, memory = _best_cases((case for case in evidence if "benchmark" in case.params), device)
    own = max(usable, key=lambda each: each.threads)
    on = "on 1 thread" if own.threads == 1 else f"on {own.threads} threads"
    for dtype, rate in own.tflops.items():
        if rate:
            tflops[dtype] = Ceiling(rate, f"this run's {own.loops.get(dtype, 'FMA')} loop {on}")
    if gbs := memory_gbs(own):
        memory = Ceiling(gbs, f"this run's loops over main memory {on}")
    return Roofline(points, tflops, memory)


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
