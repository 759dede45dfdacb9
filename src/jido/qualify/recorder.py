"""Record every GPU's telemetry and Xids for as long as the runbook lasts."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import reduce
from itertools import groupby
from operator import or_
from statistics import median
from time import perf_counter
from typing import Any

from jido.hardware import telemetry
from jido.hardware.amd import AmdMonitor
from jido.hardware.formats import kernel_log
from jido.hardware.telemetry import GpuSample, Monitor
from jido.harness.disturbance import Evidence, Watch
from jido.harness.placement import Placement
from jido.qualify.workers import NodeWorkers
from jido.schema.device import Device
from jido.schema.qualification import Conditions, Qualification, Trace, Xid

_EVERY_S = 0.1
_MOST_SAMPLES = 20_000
_TRACE_POINTS = 900
_REASONS = {
    "idle": 0x1,
    "clock_setting": 0x2 | 0x100,
    "power_cap": telemetry.POWER_CAP,
    "sync_boost": 0x10,
    "heat": telemetry.THERMAL_SLOWDOWN,
    "hardware_slowdown": telemetry.HARDWARE_SLOWDOWN,
}
_MONITORS: dict[str, Callable[[Device, float], Monitor]] = {
    "cuda": lambda device, every_s: Monitor(device.uuid, every_s),
    "rocm": AmdMonitor,
}
_NAMED_BITS = sum(_REASONS.values())
# NVML lists a process for a moment after it has gone.
_TENANT_SHARE = 0.3
# A step is judged whole, where a few brief waits would not move its median.
_WAIT_WEIGHT = 0.25


class Recorder(ExitStack):
    def __init__(
        self, workers: NodeWorkers, qualification: Qualification, planned_s: float
    ) -> None:
        super().__init__()
        self._workers, self._qualification = workers, qualification
        earlier_s = max((step.ended_s or 0.0 for step in qualification.steps), default=0.0)
        earlier_s = max([earlier_s, *(each.at_s[-1] for each in qualification.traces if each.at_s)])
        self._zero_s = perf_counter() - earlier_s
        self._point_s = max(planned_s / _TRACE_POINTS, 1.0)
        every_s = max(planned_s / _MOST_SAMPLES, _EVERY_S)
        self._monitors = {
            each: self.enter_context(_MONITORS[each.kind](each.device, every_s))
            for each in workers.placements
            if each.device and each.kind in _MONITORS
        }
        self._heard = dict.fromkeys(workers.placements, False)
        self._watch = Watch(workers.cpu_s)
        self.callback(self.flush)
        self.mark()

    def now_s(self) -> float:
        """On the traces' clock, which goes on where an earlier session ended."""
        return round(perf_counter() - self._zero_s, 2)

    def mark(self) -> None:
        self._mark_s, self._reading = perf_counter(), self._watch.read()
        self._waited_s = self._workers.waited_s()

    def disturbance(self, device: str | None) -> str | None:
        """What has disturbed that device since the mark. None stands for all of them."""
        own = [each for each in self._workers.placements if device in (each.id, None)]
        if own[0].device:
            return "other_tenant" if any(self.since_mark(p).other_tenant for p in own) else None
        waited_s = max(self._workers.waited_s() - self._waited_s, 0.0) * _WAIT_WEIGHT
        step = Evidence(self._reading, self._watch.read(), waited_s)
        return self._watch.judge(step, self._workers.cpu.usable_cores)

    def since_mark(self, placement: Placement) -> Conditions:
        if placement.device is None:
            crowded = self.disturbance(placement.id) in ("other_processes", "run_queue_wait")
            return Conditions(other_tenant=crowded)
        monitor = self._monitors.get(placement)
        samples = monitor.between(self._mark_s, perf_counter()) if monitor else []
        conditions = summarize(samples)
        if listed := [each for each in samples if each.pids is not None]:
            shared = sum(telemetry.has_tenant([each], self._workers.pids, 1) for each in listed)
            conditions.other_tenant = shared > _TENANT_SHARE * len(listed)
        return conditions

    def flush(self) -> None:
        """Add what has come in to the stored traces and Xids."""
        qualification = self._qualification
        for placement, monitor in self._monitors.items():
            assert placement.device
            samples = monitor.take_new()
            trace = next((t for t in qualification.traces if t.device == placement.id), None)
            if samples and trace is None:
                qualification.traces.append(trace := Trace(device=placement.id))
            if trace:
                self._extend(trace, samples)
            codes = [code for sample in samples for code in sample.xids or []]
            qualification.xids += (
                kernel_log.classify(c, placement.device.pci_address) for c in codes
            )
            if samples:
                self._heard[placement] = samples[-1].xids is not None

    @property
    def hears_xids(self) -> bool:
        return all(self._heard.values())

    def _extend(self, trace: Trace, samples: Sequence[GpuSample]) -> None:
        for _, group in groupby(samples, key=lambda each: each.at_s // self._point_s):
            near = list(group)
            seen = summarize(near)
            bits = [each.reasons for each in near if each.reasons is not None]
            trace.at_s.append(round(near[-1].at_s - self._zero_s, 1))
            trace.temperature_c.append(seen.temperature_c)
            trace.power_w.append(seen.power_w)
            trace.clock_mhz.append(seen.clock_mhz)
            trace.reasons.append(reduce(or_, bits) if bits else None)


def _reason_names(bits: int) -> Iterator[str]:
    # The driver sets its general slowdown bit along with the thermal one.
    hidden = 0x8 if bits & telemetry.THERMAL_SLOWDOWN else 0
    yield from (name for name, mask in _REASONS.items() if bits & mask & ~hidden)
    if unknown := bits & ~_NAMED_BITS:
        yield hex(unknown)


def summarize(samples: Sequence[GpuSample]) -> Conditions:
    def over(name: str, pick: Callable[[list[Any]], Any]) -> Any:
        known = [value for each in samples if (value := getattr(each, name)) is not None]
        return round(pick(known), 1) if known else None

    bits = [each.reasons for each in samples if each.reasons is not None]
    counts = Counter(name for each in bits for name in _reason_names(each))
    shares = {name: round(count / len(bits), 3) for name, count in counts.items()}
    return Conditions(
        temperature_c=over("temperature_c", max),
        power_w=over("power_w", median),
        clock_mhz=over("clock_mhz", median),
        pcie_width=over("pcie_width", max),
        pcie_generation=over("pcie_generation", max),
        reasons=shares if bits else None,
    )


def new_xids(qualification: Qualification, addresses: set[str | None]) -> list[Xid]:
    """The log's entries since the start, for these GPUs or a switch, and events that it lacks."""
    before = qualification.before.logged_xids if qualification.before else None
    after = qualification.after.logged_xids if qualification.after else None
    if before is None or after is None:
        return qualification.xids
    old = Counter(each.model_dump_json() for each in before)
    logged = []
    for xid in after:
        old[xid.model_dump_json()] -= 1
        if old[xid.model_dump_json()] < 0 and (xid.switch or xid.pci_address in addresses):
            logged.append(xid)
    known = {(each.pci_address, each.code) for each in logged}
    return logged + [
        each for each in qualification.xids if (each.pci_address, each.code) not in known
    ]
