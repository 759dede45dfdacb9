"""Outside evidence that a block was disturbed. How long the block took is never evidence."""

import math
import sys
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from time import perf_counter

import psutil

from jido.hardware import resources
from jido.hardware.host import LiveHost
from jido.schema.record import Notice

# The system counts idle time in 10 ms ticks, so a block is judged with its surroundings.
MARGIN_S = 0.1
_TICK_S = 0.01
_LOST_SHARE = 0.03
_SOME_CORES = 0.1
_CROWDED_SHARE = 0.25
_HISTORY_S = 2.0
_HOST_CAUSES = {
    "run_queue_wait": "other processes were using the cores. Stop them, or use fewer --threads",
    "other_processes": "other processes were using the cores. Stop them, or use fewer --threads",
    "steal_time": "the hypervisor gave the cores to other guests. Try later, or a dedicated host",
    "cgroup_throttling": "the CPU quota ran out. Raise the quota, or use fewer --threads",
}
DEVICE_CAUSES = {
    "thermal_slowdown": "the GPU slowed down for heat. Check its cooling",
    "hardware_slowdown": "the GPU's hardware cut its clock. Check its power supply and cooling",
    "other_tenant": "another process was on the GPU. Stop it, or choose another --device",
}


@dataclass(frozen=True)
class Reading:
    """Running totals, over the cores that this run may use."""

    at_s: float
    idle_s: float
    stolen_s: float
    own_s: float
    throttled_s: float


@dataclass(frozen=True)
class Evidence:
    before: Reading
    after: Reading
    waited_s: float | None


def disturbance(
    block: Evidence, first: Reading, last: Reading, cores: int, threads: int
) -> str | None:
    """Why a block should be dropped, given the readings that enclose its surroundings."""
    block_s, window_s = block.after.at_s - block.before.at_s, last.at_s - first.at_s
    if block.after.throttled_s - block.before.throttled_s > _LOST_SHARE * block_s:
        return "cgroup_throttling"
    stolen_s = last.stolen_s - first.stolen_s
    stolen_here = block.after.stolen_s > block.before.stolen_s
    if stolen_here and stolen_s - _TICK_S > _LOST_SHARE * window_s * cores:
        return "steal_time"
    accounted_s = last.idle_s - first.idle_s + last.own_s - first.own_s + stolen_s
    others = cores - (accounted_s + _TICK_S * math.sqrt(cores)) / window_s
    # Waiting alone proves nothing: JAX's threads queue behind each other on a quiet machine.
    if others > _SOME_CORES and (block.waited_s or 0) > _LOST_SHARE * block_s:
        return "run_queue_wait"
    if others > _CROWDED_SHARE * cores and others + threads > cores + _SOME_CORES:
        return "other_processes"
    return None


def contended(what: str, reason: str) -> Notice:
    cause = (_HOST_CAUSES | DEVICE_CAUSES)[reason]
    message = f"{what} disturbed, so the time may be too high: {cause}."
    return Notice(code="contended", message=message)


class Watch:
    """Keeps the readings taken around blocks, and judges each block by those near it."""

    def __init__(
        self,
        own_cpu_s: Callable[[], float],
        on_device: Callable[[float, float], str | None] = lambda start_s, end_s: None,
    ) -> None:
        """`on_device` says what disturbed an accelerator between two moments."""
        self._own_cpu_s, self._on_device = own_cpu_s, on_device
        self._host = LiveHost()
        everything = range(len(psutil.cpu_times(percpu=True)))
        allowed = getattr(psutil.Process(), "cpu_affinity", lambda: everything)()
        self._cores: Sequence[int] = [core for core in allowed if core in everything] or everything
        self._confined = len(self._cores) < len(everything)
        limited = sys.platform == "linux" and resources.cpu_quota_cores(self._host) is not None
        self._cgroups = resources.folders(self._host, "cpu") if limited else []
        self._readings: list[Reading] = []
        self.read()

    def read(self) -> Reading:
        if self._confined:
            per_core = psutil.cpu_times(percpu=True)
            times = [per_core[core] for core in self._cores]
        else:
            times = [psutil.cpu_times()]
        reading = Reading(
            at_s=perf_counter(),
            idle_s=sum(entry.idle + getattr(entry, "iowait", 0) for entry in times),
            stolen_s=sum(getattr(entry, "steal", 0) for entry in times),
            own_s=self._own_cpu_s(),
            throttled_s=sum(map(self._throttled_s, self._cgroups)),
        )
        self._readings.append(reading)
        return reading

    def restart(self) -> None:
        """After work of this run's that `own_cpu_s` does not count."""
        self._readings.clear()
        self.read()

    def forget_old(self) -> None:
        del self._readings[: self._position_before(perf_counter() - _HISTORY_S)]

    def remembers(self, block: Evidence) -> bool:
        return self._readings[0].at_s <= block.before.at_s

    def judge(self, block: Evidence, threads: int) -> str | None:
        if reason := self._on_device(block.before.at_s, block.after.at_s):
            return reason
        readings = self._readings
        first = readings[self._position_before(block.before.at_s - MARGIN_S)]
        end = bisect_left(readings, block.after.at_s + MARGIN_S, key=lambda entry: entry.at_s)
        last = readings[min(end, len(readings) - 1)]
        if last.idle_s == 0:
            return None  # Some sandboxes report no CPU times at all.
        return disturbance(block, first, last, len(self._cores), threads)

    def _position_before(self, at_s: float) -> int:
        return max(bisect_right(self._readings, at_s, key=lambda entry: entry.at_s) - 1, 0)

    def _throttled_s(self, folder: str) -> float:
        stat = resources.counters(self._host, f"{folder}/cpu.stat")
        return stat.get("throttled_usec", 0) / 1e6 + stat.get("throttled_time", 0) / 1e9
