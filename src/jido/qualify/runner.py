"""The job of `jido qualify`: take a node through the steps that it lacks, saving after each."""

import logging
from dataclasses import dataclass
from time import perf_counter

from jido.analysis.health.node_checks import POST_FLIGHT, PRE_FLIGHT, Node
from jido.analysis.health.verdict import problem_in
from jido.analysis.runbook import BY_NAME
from jido.errors import JidoError
from jido.hardware.checkup import take_checkup
from jido.harness.implementation import interpreter_for
from jido.harness.placement import Placement
from jido.harness.process import Failure
from jido.harness.session import Session
from jido.qualify.bench import Bench, NotApplicable
from jido.qualify.compute import raise_maxima
from jido.qualify.recorder import Recorder, new_xids
from jido.qualify.scale import Scale
from jido.qualify.steps import PROCEDURES, StepSize, is_waiting
from jido.qualify.workers import NodeWorkers, World
from jido.schema.qualification import Step
from jido.schema.result import Case, Result

log = logging.getLogger("jido")

INSTALL_PYTORCH = "Install a build for this machine: jido setup pytorch"


@dataclass(frozen=True)
class QualifyJob:
    result: Result
    placements: list[Placement]
    scale: Scale

    def planned_s(self, step: Step) -> float:
        benchmark, placements = BY_NAME[step.benchmark], self.placements
        own = next((each for each in placements if each.id == step.devices[0]), placements[0])
        size = StepSize(benchmark, own, placements, self.scale)
        return PROCEDURES[benchmark.procedure].planned_s(size)

    def left_s(self) -> float:
        return sum(map(self.planned_s, filter(is_waiting, self.result.qualified.steps)))

    def workers(self, session: Session | None = None, world: World | None = None) -> NodeWorkers:
        python, cpu = interpreter_for("pytorch", self.result.environment), self.result.machine.cpu
        tick = session.tick if session else lambda: None
        return NodeWorkers(python, self.placements, cpu, self.scale.timeout_s, tick, world)

    def measure(self, session: Session) -> None:
        qualification, gpus = self.result.qualified, Node.of(self.result).gpus
        self._announce(session, "pre-flight")
        if qualification.before is None:
            qualification.before = take_checkup(gpus)
            self._settle_checks("pre-flight", loud=True)
        with (
            self.workers(session) as workers,
            Recorder(workers, qualification, self.left_s()) as recorder,
        ):
            self._announce(session, "starting workers")
            if qualification.options.quick:
                workers.double_as_ranks({})
            if qualification.options.needs_pytorch:
                self._check_availability(session, workers)
            session.begin()
            bench = Bench(workers, self.scale, self.result, recorder)
            for step in filter(is_waiting, qualification.steps):
                self._take(session, step, bench, recorder)
                recorder.flush()
                session.save()
            workers.stop()
            self._announce(session, "post-flight")
            self._post_flight(recorder)

    def _announce(self, session: Session, doing: str, planned_s: float = 0.0) -> None:
        due_s, later_s = perf_counter() + planned_s, self.left_s() - planned_s
        session.announce(doing, lambda: later_s + max(due_s - perf_counter(), 0.0))

    def _check_availability(self, session: Session, workers: NodeWorkers) -> None:
        """A device that fails alone is a finding. If all do, the fault is PyTorch's."""
        failures = workers.start_on(self.placements)
        if len(failures) == len(self.placements):
            placement, failure = next(iter(failures.items()))
            problem = problem_in(failure.reason)
            advice = f"{problem.cause}. {problem.remedy}" if problem else INSTALL_PYTORCH
            raise JidoError(f"PyTorch cannot use {placement.id}: {failure.reason}\n{advice}")
        version = workers.facts[next(p for p in self.placements if p not in failures)]["version"]
        found = session.software("pytorch").model_copy(update={"version": version})
        session.record("pytorch", None, found, in_use=bool(self.result.results))

    def _take(self, session: Session, step: Step, bench: Bench, recorder: Recorder) -> None:
        benchmark = BY_NAME[step.benchmark]
        own = [each for each in self.placements if each.id in step.devices]
        alone = benchmark.scope != "all"
        doing = f"{step.devices[0]} {step.benchmark}" if alone else step.benchmark
        self._announce(session, doing, self.planned_s(step))
        began_s, cases = recorder.now_s(), []
        recorder.mark()
        try:
            if not own:
                raise Failure("crashed", "no worker can use this GPU; see jido info")
            perform = PROCEDURES[benchmark.procedure].perform
            cases = perform(bench, benchmark.name, own[0] if alone else own, **benchmark.arguments)
            _conclude(step, cases)
        except NotApplicable as reason:
            step.status, step.reason = "skipped", str(reason)
        except Failure as failure:
            # Another tool's trouble is not the node's, unless it found wrong values.
            step.reason, step.failed = failure.reason, not own or failure.status == "incorrect"
        if step.section != "storage" and any(case.status != "unsupported" for case in cases):
            step.conditions = {each.id: recorder.since_mark(each) for each in own}
        step.integrity = {
            device: found
            for (name, device), found in bench.integrity.items()
            if name == step.benchmark and device in step.devices
        }
        for case in cases:
            if seen := step.conditions.get(case.device or ""):
                case.power_w, case.gpu_clock_mhz = seen.power_w, seen.clock_mhz
                case.gpu_temperature_c = seen.temperature_c
        self.result.results += cases  # Not to the journal: a step and its cases are saved as one.
        raise_maxima(self.result)
        step.began_s, step.ended_s = began_s, recorder.now_s()

    def _post_flight(self, recorder: Recorder) -> None:
        qualification, gpus = self.result.qualified, Node.of(self.result).gpus
        qualification.after = take_checkup(gpus)
        recorder.flush()
        qualification.xids = new_xids(qualification, {gpu.pci_address for gpu in gpus})
        checkups = qualification.before, qualification.after
        sources = {
            "kernel log": all(each and each.logged_xids is not None for each in checkups),
            "NVML events": recorder.hears_xids,
        }
        qualification.xid_sources = [name for name, heard in sources.items() if heard]
        self._settle_checks("post-flight")

    def _settle_checks(self, section: str, loud: bool = False) -> None:
        node = Node.of(self.result)
        for step in (each for each in node.qualification.steps if each.section == section):
            check, _ = {**PRE_FLIGHT, **POST_FLIGHT}[step.benchmark]
            if not node.gpus:
                step.status, step.reason = "skipped", "it applies to GPUs"
                continue
            findings = list(check(node))
            faults = [each for each in findings if each.outcome == "fail"]
            unread = [each for each in findings if each.outcome == "not_checked"]
            step.failed = bool(faults)
            step.status, step.reason = "produced", faults[0].message if faults else None
            if unread and not faults:
                step.status, step.reason = "skipped", f"not checked: {unread[0].message}"
            for fault in faults if loud else ():  # Whoever pays by the hour wants to know now.
                log.warning("%s", ": ".join(filter(None, [fault.device, fault.message])))


def _conclude(step: Step, cases: list[Case]) -> None:
    if failure := next((case for case in cases if case.failed), None):
        step.status, step.reason, step.failed = "missing", failure.reason, True
    elif cases and all(case.status != "ok" for case in cases):
        step.status, step.reason = "skipped", cases[0].reason
    else:
        step.status = "produced"
