"""What an accelerator adds to a run: its own memory, events, graphs, disturbances and power."""

from collections.abc import Hashable, Sequence
from time import perf_counter

from jido.hardware import telemetry
from jido.harness.group import START_LIMIT_S
from jido.harness.process import Failure
from jido.harness.sampler import DEVICE_RHYTHM
from jido.harness.scheduler import Scheduler
from jido.kernels.budget import Budget
from jido.kernels.case_run import CaseRun, StartOver
from jido.kernels.plan import Plan
from jido.schema.record import Notice
from jido.timing.device import Load
from jido.wire import Message

# By work, not by time, so that a case is timed the same way by every backend and in every run.
_GRAPH_BELOW_FLOPS = 2e9
_CALLS_IN_A_WARM_GRAPH = 32

_HOST_COPIES = Notice(
    code="host_copies",
    message="This backend cannot leave its output on the device, so the time includes a copy.",
)


class AcceleratorTiming:
    rhythm = DEVICE_RHYTHM

    def __init__(self, plan: Plan, budget: Budget, scheduler: Scheduler) -> None:
        self._plan, self._budget, self._scheduler = plan, budget, scheduler
        self._uncapturable: dict[Hashable, str] = {}
        """It lasts for the run, since each failed capture costs a worker."""

    def fit_together(self, runs: Sequence[CaseRun]) -> bool:
        plan, placement = self._plan, self._plan.placement
        if plan.solitary and len(runs) > 1:
            return False
        if not placement.memory_bytes or len(runs) == 1 == plan.processes:
            return True
        return sum(run.who.device_bytes(run.task.problem) for run in runs) <= plan.device_room

    def before_timing(self, run: CaseRun) -> None:
        if run.who.command:
            return
        settings, kind = self._plan.settings, (run.who, run.task.problem.op.name)
        # Now, since a first call holds the autotuner's workspaces, and a graph its own pool.
        run.note_peak(run.ask(Message("peak")).fields["peak_bytes"])
        small = run.task.problem.flops < _GRAPH_BELOW_FLOPS
        graph = settings.graph == "on" or (settings.graph == "auto" and small)
        notices = [_HOST_COPIES] if run.built.get("copies_to_host") else []
        if graph and (reason := self._uncapturable.get(kind)):
            message = f"It cannot be replayed as a graph, so launching may be in its time: {reason}"
            graph = False
            notices.append(Notice(code="no_graph", message=message))
        run.found.notices += [each for each in notices if each not in run.found.notices]
        calls = _CALLS_IN_A_WARM_GRAPH if graph and small and settings.warm_cache else 1
        try:
            armed = run.ask(Message("arm", {"graph": graph, "calls": calls}), START_LIMIT_S)
        except Failure as failure:
            if not graph:
                raise
            self._uncapturable[kind] = failure.reason
            raise StartOver from failure
        run.method = armed.fields["events"] or armed.fields["clock"]
        run.clock_method = armed.fields["events"] and armed.fields["clock"]

    def after_timing(self, run: CaseRun) -> None:
        """Run the case alone, for its power draw."""
        solo_s = self._budget.solo_s if self._plan.reads_power(run.task) else 0.0
        scheduler, now_s, device = self._scheduler, perf_counter(), self._plan.placement.device
        recent, sampler = scheduler.monitor.between(now_s - 1, now_s), run.found.sampler
        alone = recent and not scheduler.has_tenant(recent) and not run.who.command
        if not (sampler and solo_s and alone and device and device.is_whole) or self._budget.spent:
            return
        request = Message("keep_busy", {"seconds": solo_s, "per_call_s": sampler.per_call_s})
        load = Load(**run.ask(request, solo_s).fields)
        samples = scheduler.monitor.between(load.began_s, load.ended_s)
        if scheduler.has_tenant(samples):
            return
        case, draw = run.named, telemetry.steady_draw(samples, load.began_s)
        case.gpu_utilization_pct, case.gpu_temperature_c = draw.utilization_pct, draw.temperature_c
        case.gpu_clock_mhz, case.gpu_memory_clock_mhz = draw.clock_mhz, draw.memory_clock_mhz
        if draw.power_w:
            case.power_w = round(draw.power_w, 1)
            case.energy_j = draw.power_w * (load.ended_s - load.began_s) / load.calls

    def calibration_gflops(self, reset: bool) -> None:
        return None
