"""One case's readings of a device's clock, and whether the parent's own clock bears them out."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from jido.analysis.methods import is_kernel_time
from jido.harness.process import Failure
from jido.schema.record import Notice
from jido.timing.blocks import Block
from jido.timing.device import Burst
from jido.timing.records import Activity, BadRecords, Records, busy_s, calls_in, span_s, visits_host

REQUEST_S = 2e-3
"""What a request to a worker and its reply may add to the parent's time."""

_MOST_NAMES = 64
# Launching may take this long for a call, and this much more for each kernel. On an H100, a call
# of JAX took up to 190 us beyond its kernel, and a backward pass 26 us for each of its five.
_CALL_S, _LAUNCH_S = 4e-4, 6e-5
_BETWEEN_KERNELS_S = 3e-6
_AGREEMENT = 1.1
_RECORDS_SLACK = 1.05
# Events time rested calls, and the burst that they are held against may meet the power cap.
_EVENTS_SLACK = 1.5

_INSTEAD = "so the call time is given."
_HOST_WORK = Notice(
    code="host_work",
    message=f"It spends far longer on the host than launching its kernels takes, {_INSTEAD}",
)
_VISITS_HOST = Notice(code="host_work", message=f"It copies data to the host and back, {_INSTEAD}")
_NO_KERNELS = Notice(code="no_kernels", message=f"It launched nothing on the GPU, {_INSTEAD}")
_EVENTS_MISSED_WORK = Notice(
    code="events_missed_work",
    message=f"The device's events saw only part of each call, {_INSTEAD} The rest ran on the host, "
    "or on another stream.",
)


def no_cupti(reason: str) -> Notice:
    return Notice(code="no_cupti", message=f"Its kernels could not be timed by CUPTI: {reason}")


def false_clock(share: float) -> Failure:
    reason = f"its worker's clock shows only {share:.0%} of the time that its calls take"
    return Failure("incorrect", reason)


@dataclass(frozen=True)
class AuditedBurst:
    """A burst, with what the parent's clock and the device's say of it."""

    burst: Burst
    parent_s: float
    device_s: float | None = None
    """In which the device worked, if it has a clock."""
    kernels: int = 0
    span_s: float | None = None
    """Of its records, if it has any."""

    @property
    def _certain_s(self) -> float:
        return self.parent_s - REQUEST_S

    @property
    def clock_is_true(self) -> bool:
        return _AGREEMENT * self.burst.seconds > self._certain_s

    @property
    def records_are_true(self) -> bool:
        span_s = self.parent_s if self.span_s is None else self.span_s
        return self._certain_s / _AGREEMENT < span_s < _AGREEMENT * self.parent_s

    @property
    def utilization_pct(self) -> float | None:
        if self.span_s is None or self.device_s is None or not self.records_are_true:
            return None
        return round(min(100 * self.device_s / self.burst.seconds, 100), 1)

    def is_explained(self, slowdown: float) -> bool:
        """By the device's work and by launching. `slowdown` allows for a disturbance."""
        if self.device_s is None:
            return True
        burst, kernels = self.burst, self.kernels or self.burst.calls
        slack = _EVENTS_SLACK if self.span_s is None else _RECORDS_SLACK
        working_s = slowdown * (slack * self.device_s + kernels * _BETWEEN_KERNELS_S)
        allowed_s = slowdown * (burst.calls * _CALL_S + kernels * _LAUNCH_S)
        return self._certain_s < working_s + min(burst.launched_s - burst.began_s, allowed_s)


@dataclass
class DeviceClock:
    method: str | None = None
    """None on a CPU, and wherever only the host's clock can be read."""
    call_method: str = "wall_clock"
    kernels: dict[str, None] = field(default_factory=dict)
    doubt: Notice | None = None
    """Why its times cannot be used."""
    _armed: bool = False

    @property
    def has_records(self) -> bool:
        return is_kernel_time(self.method or "")

    def arm(self, method: str | None, call_method: str) -> None:
        """In each of the case's workers."""
        if not self._armed:
            self.method, self.call_method, self._armed = method, call_method, True
        elif self.method and method != self.method:
            self.distrust(no_cupti("it worked in only some of the workers"))

    def distrust(self, notice: Notice) -> None:
        self.doubt = self.doubt or notice

    def read(self, fields: dict[str, Any]) -> Block:
        """A worker's reply as a block: the device's times with the call times beside them."""
        recorded = fields.pop("recorded", None)
        fields.pop("outputs", None)
        block = Block(**fields)
        call_s = block.clock_samples_s or block.samples_s
        if not self.method:
            return replace(block, samples_s=call_s, clock_samples_s=None)
        device_s = recorded and self._kernel_times_s(self._calls(recorded))[-len(call_s) :]
        return replace(block, samples_s=device_s or block.samples_s, clock_samples_s=call_s)

    def audit(self, burst: Burst, parent_s: float, recorded: Mapping[str, Any]) -> AuditedBurst:
        for activities in self._calls(recorded):
            span = span_s(Records(*recorded["records"]))
            return AuditedBurst(burst, parent_s, busy_s(activities), len(activities), span)
        return AuditedBurst(burst, parent_s)

    def conclude(self, audit: AuditedBurst, slowdown: float) -> None:
        if not audit.clock_is_true:
            raise false_clock(audit.burst.seconds / audit.parent_s)
        if not audit.records_are_true:
            self.distrust(no_cupti("CUPTI's clock disagrees with the host's"))
        elif not audit.is_explained(slowdown):
            self.distrust(_HOST_WORK if self.has_records else _EVENTS_MISSED_WORK)

    def _calls(self, recorded: Mapping[str, Any]) -> list[list[Activity]]:
        try:
            if recorded["fault"]:
                raise BadRecords(recorded["fault"])
            return calls_in(Records(*recorded["records"]), recorded["calls"])
        except BadRecords as error:
            self.distrust(no_cupti(str(error)))
            return []

    def _kernel_times_s(self, calls: list[list[Activity]]) -> list[float]:
        idle = sum(not each for each in calls)
        if 0 < idle < len(calls):
            reason = f"it launched nothing on the GPU in {idle} of {len(calls)} calls"
            raise Failure("incorrect", f"{reason}, so it skips work or keeps its answer")
        if idle:
            self.distrust(_NO_KERNELS)
            return []
        if any(map(visits_host, calls)):
            self.distrust(_VISITS_HOST)
        for _, _, name in (activity for each in calls for activity in each):
            if len(self.kernels) < _MOST_NAMES:
                self.kernels[name] = None
        return [max(busy_s(each), 1e-9) for each in calls]
