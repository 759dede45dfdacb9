"""What differs between timing on a CPU and on an accelerator."""

from collections.abc import Hashable, Sequence
from contextlib import suppress
from statistics import median
from time import perf_counter

from jido.analysis.stats import trimmed_mean
from jido.hardware import telemetry
from jido.harness.group import START_LIMIT_S
from jido.harness.implementation import Implementation
from jido.harness.pool import PROBE, Pool
from jido.harness.process import Failure, Worker
from jido.harness.sampler import CPU_RHYTHM, DEVICE_RHYTHM, RESTED_RHYTHM
from jido.harness.scheduler import Scheduler
from jido.kernels import bursts
from jido.kernels.budget import Budget
from jido.kernels.case_run import CaseRun, StartOver
from jido.kernels.cpu_clock import audit_clock
from jido.kernels.device_clock import no_cupti
from jido.kernels.plan import Plan
from jido.schema.record import Notice
from jido.wire import Message

# By work, not by time, so that a case is timed the same way by every backend and in every run.
_GRAPH_BELOW_FLOPS = 2e9
_CALLS_IN_A_WARM_GRAPH = 32
_CUPTI_S = 30.0

_HOST_COPIES = Notice(
    code="host_copies",
    message="This backend cannot leave its output on the device, so the time includes a copy.",
)

CALIBRATION_KERNEL = Implementation("calibration", "numpy")
_EVERY_S = 0.25
_LONGEST_EXTRA_CALL_S = 0.05
_BLOCK = {"samples": 7, "calls": 1, "settle_s": 0.003}


class AcceleratorTiming:
    def __init__(self, plan: Plan, budget: Budget, scheduler: Scheduler) -> None:
        self._plan, self._budget, self._scheduler = plan, budget, scheduler
        self.rhythm = RESTED_RHYTHM if plan.placement.kind == "cuda" else DEVICE_RHYTHM
        # These last for the run, since each such failure costs a worker.
        self._uncapturable: dict[Hashable, str] = {}
        self._without_cupti: dict[Implementation, str] = {}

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
        notices = [_HOST_COPIES] if run.built.get("copies_to_host") else []
        recorded = self._plan.placement.kind == "cuda" and settings.graph != "on"
        if recorded and (reason := self._cupti_fault(run)):
            recorded = False
            notices.append(no_cupti(reason))
        small = run.task.problem.flops < _GRAPH_BELOW_FLOPS
        graph = not recorded and (settings.graph == "on" or (settings.graph == "auto" and small))
        if graph and (reason := self._uncapturable.get(kind)):
            message = f"It cannot be replayed as a graph, so launching may be in its time: {reason}"
            graph = False
            notices.append(Notice(code="no_graph", message=message))
        run.found.notices += [each for each in notices if each not in run.found.notices]
        calls = _CALLS_IN_A_WARM_GRAPH if graph and small and settings.warm_cache else 1
        arm = Message("arm", {"recorded": recorded, "graph": graph, "calls": calls})
        try:
            run.clock.arm(**run.ask(arm, START_LIMIT_S).fields)
        except Failure as failure:
            if not graph:
                raise
            self._uncapturable[kind] = failure.reason
            raise StartOver from failure

    def _cupti_fault(self, run: CaseRun) -> str | None:
        assert run.worker
        if reason := self._without_cupti.get(run.who):
            return reason
        try:
            fault: str | None = run.worker.ask(Message("test_cupti"), _CUPTI_S).fields["fault"]
        except Failure as failure:
            self._without_cupti[run.who] = failure.reason
            raise StartOver from failure
        return fault

    def after_timing(self, run: CaseRun) -> None:
        if run.who.command or not (sampler := run.found.sampler):
            return
        run.named.held_clock_mhz = telemetry.typical(
            sample.clock_mhz or None
            for seen in sampler.evidence
            for sample in self._scheduler.monitor.between(seen.before.at_s, seen.after.at_s)
        )
        if sampler.rounds and (run.clock.method or run.users_code):
            bursts.audit(run, sampler, self._scheduler)
        solo_s, device = self._budget.solo_s, self._plan.placement.device
        wanted = solo_s and self._plan.reads_power(run.task) and not self._budget.spent
        if wanted and device and device.is_whole:
            bursts.sustain(run, sampler, self._scheduler, solo_s)

    def calibration_gflops(self, reset: bool) -> None:
        return None


class CpuTiming:
    """A fixed calibration kernel is timed between the rounds of every task.

    Its time shows how the machine itself was doing, which lets two runs taken at different times
    be compared without mistaking a slow afternoon for a slow build.
    """

    rhythm = CPU_RHYTHM

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._prepared: Worker | None = None
        self._times_s: list[float] = []
        self._last_s = 0.0

    def fit_together(self, runs: Sequence[CaseRun]) -> bool:
        return True

    def before_timing(self, run: CaseRun) -> None:
        """Read its memory again, without what a first call sets up once."""
        if run.process == 0 and not run.users_code and run.first_call_s < _LONGEST_EXTRA_CALL_S:
            run.note_peak(run.ask(Message("peak")).fields["peak_bytes"])

    def after_timing(self, run: CaseRun) -> None:
        if run.users_code and not run.who.command and run.found.sampler:
            audit_clock(run)

    def after_round(self) -> None:
        if self._times_s and perf_counter() - self._last_s < _EVERY_S:
            return
        with suppress(Failure):
            worker = self._pool.worker(CALIBRATION_KERNEL, 0)
            if worker is not self._prepared:
                worker.ask(self._pool.probe().preparing(), START_LIMIT_S)
                self._prepared = worker
            block = worker.ask(Message("time_block", dict(_BLOCK)), START_LIMIT_S)
            self._times_s.append(median(block.fields["samples_s"]))
        self._last_s = perf_counter()

    def calibration_gflops(self, reset: bool) -> float | None:
        """Its typical rate since the last reset."""
        times_s = self._times_s
        if reset:
            self._times_s = []
        if not times_s:
            return None
        # It often has two speeds, between which a median would jump.
        return round(PROBE.flops / trimmed_mean(times_s) / 1e9, 3)
