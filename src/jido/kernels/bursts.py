"""A case's calls back to back on an accelerator: to audit its timer, and for its sustained rate."""

import math
from statistics import median
from time import perf_counter

from jido.hardware import telemetry
from jido.harness.cases import Observed
from jido.harness.sampler import Sampler
from jido.harness.scheduler import Scheduler
from jido.kernels.case_run import CaseRun
from jido.kernels.device_clock import AuditedBurst
from jido.timing.device import Burst
from jido.wire import Message

# A busy host delays the parent too, so a doubt stands only if longer bursts confirm it.
_AUDITS_S = (0.025, 0.025, 0.1, 0.5)
_TELLING_S = 0.015
# Of calls that share the GPU or the host's cores with other work.
_DISTURBED_SLOWDOWN = 4.0
_SUSTAINED_BURST_S = 0.06
_HISTORY_S = 30.0


def _burst(run: CaseRun, seconds: float, per_call_s: float) -> Burst:
    request = Message("burst", {"calls": math.ceil(seconds / per_call_s), "limit_s": seconds})
    return Burst(**run.ask(request, seconds).fields)


def audit(run: CaseRun, sampler: Sampler, scheduler: Scheduler) -> None:
    """A kernel can change anything in its worker, but not the parent's clock."""
    per_call_s = sampler.per_call_s
    # Beside a tenant, a backend that waits inside each call waits for a whole turn each time.
    if_disturbed = _DISTURBED_SLOWDOWN if run.users_code else math.inf
    audits = []
    for seconds in _AUDITS_S:
        with scheduler.watching(watched := Observed(), 1):
            found = _audited(run, sampler, seconds, per_call_s)
        per_call_s = min(per_call_s, found.parent_s / found.burst.calls)
        if found.parent_s < _TELLING_S and seconds < _AUDITS_S[-1]:
            continue  # Calls back to back can be far quicker than those that are waited for.
        slowdown = if_disturbed if watched.notices else 1.0
        audits.append((found, slowdown, bool(watched.notices)))
        if found.clock_is_true and found.records_are_true and found.is_explained(slowdown):
            break
    # The parent may have been held up in the last of them.
    found, slowdown, disturbed = next((x for x in audits[::-1] if x[0].clock_is_true), audits[-1])
    run.clock.conclude(found, slowdown)
    if not disturbed:
        run.named.gpu_utilization_pct = found.utilization_pct


def _audited(run: CaseRun, sampler: Sampler, seconds: float, per_call_s: float) -> AuditedBurst:
    clock = run.clock
    if clock.has_records:
        run.ask(Message("start_recording"))
    began_s = perf_counter()
    burst = _burst(run, seconds, per_call_s)
    parent_s = perf_counter() - began_s
    if clock.has_records:
        return clock.audit(burst, parent_s, run.ask(Message("finish_recording")).fields)
    if not clock.method:
        return AuditedBurst(burst, parent_s)
    samples_s = (sample for entry in sampler.rounds for sample in entry.samples_s)
    return AuditedBurst(burst, parent_s, burst.calls * median(samples_s))


def sustain(run: CaseRun, sampler: Sampler, scheduler: Scheduler, seconds: float) -> None:
    """Alone on the GPU, with NVML's readings."""
    monitor, began_s = scheduler.monitor, perf_counter()
    recent = monitor.between(began_s - 1, began_s)
    if not recent or scheduler.has_tenant(recent):
        return
    per_call_s, settled = sampler.per_call_s, list[Burst]()
    while not settled or perf_counter() - began_s < seconds:
        burst = _burst(run, _SUSTAINED_BURST_S, per_call_s)
        per_call_s = burst.seconds / burst.calls
        if burst.began_s - began_s > telemetry.RAMP_S:
            settled.append(burst)
    if scheduler.has_tenant(monitor.between(began_s, burst.ended_s)):
        return
    case = run.named
    draw = telemetry.steady_draw(monitor.between(began_s - _HISTORY_S, burst.ended_s), began_s)
    case.sustained_s = median(each.seconds / each.calls for each in settled)
    case.gpu_clock_mhz, case.gpu_memory_clock_mhz = draw.clock_mhz, draw.memory_clock_mhz
    case.gpu_temperature_c = draw.temperature_c
    if case.gpu_utilization_pct is None:
        case.gpu_utilization_pct = draw.utilization_pct
    if draw.power_w:
        per_call_s = (burst.ended_s - settled[0].began_s) / sum(each.calls for each in settled)
        case.power_w, case.energy_j = round(draw.power_w, 1), draw.power_w * per_call_s
