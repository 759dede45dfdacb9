"""Profile a model in a worker: its passes under the engine's profiler, in turns with plain ones."""

from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

from jido.analysis.stats import summarize
from jido.backends import BACKENDS
from jido.errors import JidoError, UsageError
from jido.harness.cases import Observed, build_case
from jido.harness.group import WorkerGroup
from jido.harness.process import Failure
from jido.harness.scheduler import Scheduler
from jido.harness.session import Session
from jido.models import language
from jido.models.engine import LOAD_LIMIT_S, ModelEngine, Params
from jido.models.forward import Forward
from jido.models.measurer import load, scheduler_for
from jido.models.original import Original
from jido.models.plan import ModelSet
from jido.models.training import StepRun, TrainingEngine
from jido.profiling.attribution import PassTimes, attribute, make_rows
from jido.profiling.trace_file import read_trace
from jido.schema.profile import ModelProfile
from jido.schema.record import Notice
from jido.schema.result import Case, Round
from jido.wire import Message

_TOLERANCE = 0.1


@dataclass
class Profiled:
    """One engine at one point."""

    engine: ModelEngine
    point: Params
    original: Original | None

    @classmethod
    def among(cls, series: ModelSet) -> "Profiled":
        """The first engine that has a profiler. Those that the user named are in their order."""
        source, asked = series.engines[0].source, series.engines[0].settings.backend or []
        rows = [x for x in BACKENDS.values() if x.profiles and x.reads_onnx == source.is_onnx]
        able = [x for x in series.engines if x.backend in rows and not x.who.variant]
        able = [each for each in able if each.who.placement.kind in each.backend.profiles]
        if not able:
            where = " on a CPU" if source.is_onnx else ""
            names = " or ".join(each.name for each in rows)
            raise UsageError(
                f"{source.facts.name} is profiled by {names}{where}. Add that to --backend."
            )
        able.sort(key=lambda x: (asked.index(x.who.backend) if asked else 0, not x.who.env))
        return cls(able[0], series.points[0], series.original)

    def measure(self, session: Session) -> tuple[ModelProfile, list[Case]]:
        engine, found = self.engine, Observed()
        group = WorkerGroup[ModelEngine](engine.cpu, lambda x, n: x.launch(n), session.tick)
        scheduler = scheduler_for(engine.who.placement, group, self.original, session)
        with group as workers, scheduler, TemporaryDirectory(prefix="jido-") as folder:
            try:
                said = self._record(session, workers, scheduler, found, folder)
            except Failure as failure:
                name = engine.source.facts.name
                raise JidoError(
                    f"cannot profile {name}: {failure.reason.rstrip('.')}."
                ) from failure
            try:
                passes = [x for name in said["traces"] for x in attribute(read_trace(Path(name)))]
            except UsageError as error:
                message = f"the profiler saw no operator of {engine.source.facts.name} at work."
                raise JidoError(message) from error
            named = attribute(read_trace(Path(said["layers"]))) if said.get("layers") else []
        rounds_s: dict[str, list[list[float]]] = said["unprofiled"]
        if engine.source.is_onnx:
            passes = _without_warm_up(passes, said["warm_up"])
        plain_s = {
            phase: median(x for each in own for x in each) for phase, own in rounds_s.items()
        }
        phases, operators = make_rows(passes, named, plain_s)
        profile = ModelProfile(
            model=engine.source.facts.name,
            backend=engine.who.label,
            device=engine.who.placement.id,
            total_s=sum(each.total_s for each in phases),
            phases=phases,
            operators=operators,
            notices=[each for each in found.notices if each.code != "contended"],
        )
        for phase in phases:
            if abs((ratio := phase.total_s / plain_s[phase.name]) - 1) > _TOLERANCE:
                message = (
                    f"The rows of the {phase.name} add up to {ratio:.0%} of a pass without the "
                    "profiler. It slows brief operators, and the machine's speed may have moved."
                )
                profile.notices.append(Notice(code="profiler_overhead", message=message))
        return profile, [self._case(session, found, *each) for each in rounds_s.items()]

    def _record(
        self,
        session: Session,
        workers: WorkerGroup[ModelEngine],
        scheduler: Scheduler,
        found: Observed,
        folder: str,
    ) -> dict[str, Any]:
        engine, original = self.engine, self.original
        order: dict[str, object] = {"folder": folder}
        if original is None:
            language.check_context(engine, self.point)
            feeds = language.random_prompts(engine, self.point)
            (worker,) = load(session, workers, engine, found, 1)
        else:
            kind = StepRun if isinstance(engine, TrainingEngine) else Forward
            forward = kind(original, engine, self.point, found)  # type: ignore[arg-type]
            forward.make_file()
            (worker,) = load(session, workers, engine, found, 1)
            forward.bind([worker], whole=False)
            forward.release()
            feeds, order["variant"] = original.batch(self.point), forward.variant
        session.announce(f"profiling {engine.source.facts.name}")
        limit_s = max(LOAD_LIMIT_S, engine.settings.timeout_s)
        with scheduler.watching(found, engine.threads):
            return worker.ask(Message("profile", {**order, "feeds": feeds}), limit_s).fields

    def _case(
        self, session: Session, found: Observed, phase: str, rounds_s: list[list[float]]
    ) -> Case:
        """The plain passes, so that two profiles compare, and gate, as whole passes too."""
        sizes = {name: size for name, size in self.point.items() if name != "new_tokens"}
        named = self.engine.named_case(f"{phase.replace(' ', '_')}_pass", sizes)
        rounds = [Round(round=n, process=0, samples_s=each) for n, each in enumerate(rounds_s)]
        timing = summarize(rounds, method="wall_clock", interleaved=False, calls_per_sample=1)
        contended = [each for each in found.notices if each.code == "contended"]
        return build_case(named, replace(found, notices=contended), session.result.machine, timing)


def _without_warm_up(passes: list[PassTimes], count: int) -> list[PassTimes]:
    """An engine's profiler records from its first call on."""
    return [replace(each, phase="forward") for each in passes[count:]]
