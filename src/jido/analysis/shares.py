"""Which limit binds a case, compute or memory, and how much of that limit the case reached."""

from dataclasses import dataclass

from jido.analysis import gpu_limits
from jido.analysis.rates import work_of
from jido.dtypes import DTYPES, WHOLE_TYPES
from jido.schema.device import Device
from jido.schema.machine import CpuCeilings, Machine
from jido.schema.result import Bound, Case

_NOISE = 1.1
_WITHIN_MEMORY = ("copy", "read", "write", "triad")


@dataclass(frozen=True)
class Share:
    pct: float | None = None
    bound: Bound | None = None
    excess: float | None = None
    """How many times faster than the ceilings allow it ran. It then has no share."""


def memory_gbs(ceilings: CpuCeilings) -> float | None:
    """Main memory's. Reading alone can beat the triad, whose writes cost an uncounted read."""
    read = ceilings.reads[-1].gbs if ceilings.reads else None
    return max(ceilings.triad_gbs, read) if ceilings.triad_gbs and read else None


def bandwidth_gbs(ceilings: CpuCeilings, moved_bytes: int) -> float | None:
    """That of the next smaller working set, since operands stay in cache between timed calls."""
    reads = ceilings.reads
    fitting = [at for at, each in enumerate(reads) if each.working_set_bytes <= moved_bytes]
    from_there = reads[max(fitting, default=0) :]
    if len(from_there) < 2:
        return memory_gbs(ceilings)
    if from_there[0].gbs is None:
        return None
    # What a larger working set reached, a smaller one can.
    return max(ceilings.triad_gbs or 0, *(each.gbs or 0 for each in from_there))


@dataclass(frozen=True)
class LeastTime:
    """What some work would take at each of a machine's two limits."""

    compute_s: float
    memory_s: float

    @property
    def seconds(self) -> float:
        return max(self.compute_s, self.memory_s)

    def share(self, seconds: float, max_saving: float) -> Share:
        excess = max(self.compute_s / max_saving, self.memory_s) / seconds
        if excess > _NOISE:
            return Share(excess=excess)
        return Share(round(100 * self.seconds / seconds, 2), _bound(self.compute_s, self.memory_s))


def least_on_cpu(
    ceilings: CpuCeilings, dtype: str, flops: float, moved_bytes: float, working_set_bytes: int
) -> LeastTime | None:
    fp32, gbs = ceilings.tflops.get("fp32"), bandwidth_gbs(ceilings, working_set_bytes)
    # A dtype that the CPU has no instructions for is widened. No loop measures integers or fp64.
    tflops = (
        ceilings.tflops.get(dtype, fp32) if dtype in DTYPES and dtype not in WHOLE_TYPES else None
    )
    if not (gbs and (at_least := tflops or fp32)):
        return None
    least = LeastTime(flops / at_least / 1e12, moved_bytes / gbs / 1e9)
    # What waits for memory at fp32's rate would at any higher one, too.
    return None if tflops is None and least.compute_s > least.memory_s else least


def least_on_accelerator(
    device: Device, dtype: str, flops: float, moved_bytes: float
) -> LeastTime | None:
    tflops, gbs = (device.peak_tflops or {}).get(dtype), device.peak_bandwidth_gbs
    return LeastTime(flops / tflops / 1e12, moved_bytes / gbs / 1e9) if tflops and gbs else None


def on_cpu(ceilings: CpuCeilings, case: Case, seconds: float) -> Share:
    if (work := work_of(case)) is None:
        return Share()
    dtype = case.dtype if case.dtype in WHOLE_TYPES else case.compute_dtype or case.dtype
    least = least_on_cpu(ceilings, dtype or "fp32", work.flops, work.bytes_moved, work.bytes_moved)
    return least.share(seconds, work.max_saving) if least else Share()


def on_accelerator(device: Device, case: Case) -> Share:
    """As a result stores it: always of the compute peak. Reports show `of_binding_limit`."""
    pct, work = gpu_limits.peak_share_pct(device, case), work_of(case)
    if pct is None or work is None:
        return Share(pct)
    dtype = case.compute_dtype or case.dtype or ""
    least = least_on_accelerator(device, dtype, work.flops, work.bytes_moved)
    return Share(pct, _bound(least.compute_s, least.memory_s) if least else None)


def of_binding_limit(case: Case, machine: Machine) -> float | None:
    """In percent. It is not stored, so that the files of every release have it."""
    if case.status != "ok":
        return None
    device = next((each for each in machine.devices if each.id == case.device), None)
    if device is None:
        return case.peak_share_pct
    if (gbs := _moved_gbs(case)) is None:
        return None
    of_compute = case.peak_share_pct if case.tflops else 0.0
    if of_compute is None or not (device.is_whole and device.peak_bandwidth_gbs):
        return None  # Either limit may be the one that binds.
    of_memory = gbs / device.peak_bandwidth_gbs
    # Far above the memory's rate, its operands stayed in a cache, whose rate is not published.
    return max(of_compute, round(100 * of_memory, 2)) if of_memory <= _NOISE else None


def _moved_gbs(case: Case) -> float | None:
    """Through its device's own memory. A transfer is bound by a link instead."""
    name = "bandwidth" if case.params.get("benchmark") in _WITHIN_MEMORY else "operand_bandwidth"
    if stored := next((each.value for each in case.metrics if each.name == name), None):
        return stored
    work = work_of(case)
    return work.bytes_moved / case.timing.median_s / 1e9 if work and case.timing else None


def _bound(compute_s: float, memory_s: float) -> Bound:
    return "compute" if compute_s > memory_s else "memory"
