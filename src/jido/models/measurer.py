"""The job of `jido model`: each series of engines, point by point."""

from collections.abc import Sequence
from contextlib import closing, nullcontext
from dataclasses import dataclass, field
from itertools import groupby

from jido.errors import JidoError
from jido.harness.cases import Observed
from jido.harness.group import WorkerGroup
from jido.harness.placement import Placement
from jido.harness.process import Worker
from jido.harness.scheduler import Scheduler, TimeLeft
from jido.harness.session import Session, refuse_if_changed
from jido.models import language
from jido.models.engine import Absent, ModelEngine, Params
from jido.models.forward import Forward
from jido.models.language import Generation
from jido.models.original import Original
from jido.models.perplexity import Perplexities
from jido.models.plan import ModelSet
from jido.schema.result import Case, Result

_FIRST_GUESS_S = 20.0
_PATIENCE_S = 2.0


@dataclass
class ModelJob:
    result: Result
    series: list[ModelSet]
    quality_text: str | None = None
    not_loaded: list[str] = field(default_factory=list)

    def measure(self, session: Session) -> None:
        cpu = self.result.machine.cpu
        with WorkerGroup[ModelEngine](cpu, ModelEngine.launch, session.tick) as workers:
            measurer = _ModelMeasurer(session, workers, self.series, self.quality_text)
            for original, own in groupby(self.series, lambda series: series.original):
                with closing(original) if original else nullcontext():
                    for series in own:
                        placement = series.engines[0].who.placement
                        with scheduler_for(placement, workers, original, session) as scheduler:
                            measurer.measure(series, scheduler)
        self.not_loaded = [f"{each.who.label}: {why}" for each, why in workers.broken.items()]

    def require_a_measurement(self) -> None:
        require_a_measurement(self.result.results, self.not_loaded)


def require_a_measurement(cases: Sequence[Case], not_loaded: Sequence[str] = ()) -> None:
    if not any(case.timing or case.failed for case in cases):
        reasons = [f"{case.label}: {case.reason}" for case in cases] or not_loaded
        raise JidoError(f"nothing could be measured. {'; '.join(dict.fromkeys(reasons))}.")


def scheduler_for(
    placement: Placement,
    workers: WorkerGroup[ModelEngine],
    original: Original | None,
    session: Session,
) -> Scheduler:
    if original is None:
        return Scheduler(placement, [workers], session.tick)
    original.references.tick = session.tick
    return Scheduler(placement, [workers, original.references], session.tick)


def load(
    session: Session,
    workers: WorkerGroup[ModelEngine],
    engine: ModelEngine,
    found: Observed,
    processes: int,
) -> list[Worker]:
    """One at a time, since a GPU counts the memory of all processes together."""
    loaded = [workers.worker(engine, number) for number in range(processes)]
    who, facts, result = engine.who, workers.facts[engine], session.result
    said = {"version": facts["version"], "cpu_features": facts.get("cpu_features")}
    software = session.software(who.backend, who.env)
    software = software.model_copy(update={"available": True, "reason": None, **said})
    earlier = [
        c for c in result.results if c.timing and (c.backend, c.env) == (who.backend, who.env)
    ]
    session.record(who.backend, who.env, software, in_use=bool(earlier))
    if engine.generates and engine.source.facts.format == "transformers":
        # That library is half of the engine.
        own = (c for c in earlier if c.params["model"] == engine.source.facts.name)
        for case in (c for c in own if c.op in language.OPS):
            if (case.dtype, case.device) == (engine.dtype, who.placement.id):
                refuse_if_changed(who.label, case.implementation, facts["implementation"])
    for model in result.models:
        if model.name == engine.source.facts.name:
            model.parameters = facts.get("parameters") or model.parameters
    found.compile_s = facts["load_s"]
    engine.note_facts(found, facts)
    found.notices += language.held_back(engine, facts.get("cpu_features"))
    return loaded


class _ModelMeasurer:
    def __init__(
        self,
        session: Session,
        workers: WorkerGroup[ModelEngine],
        series: Sequence[ModelSet],
        quality_text: str | None,
    ) -> None:
        self._session, self._workers = session, workers
        self._saved = {case.case_id for case in session.result.results}
        waiting = (self._waiting(each, each.engines, x) for each in series for x in each.points)
        self._time_left = TimeLeft(sum(map(len, waiting)))
        self._likeliest: language.Likeliest = {}
        self._perplexities = Perplexities(quality_text)

    def _waiting(
        self, series: ModelSet, engines: Sequence[ModelEngine], point: Params
    ) -> list[ModelEngine]:
        return [e for e in engines if series.named_cases(e, point)[0].case_id not in self._saved]

    def _left_s(self) -> float:
        return max(self._time_left.seconds(_FIRST_GUESS_S), 1.0)

    def measure(self, series: ModelSet, scheduler: Scheduler) -> None:
        """In turns at each point if memory holds them all, else one after another."""
        copies, session = series.copies_that_fit(), self._session
        if any(self._waiting(series, series.engines, point) for point in series.points):
            session.announce(f"{series.engines[0].source.facts.name}", self._left_s)
            self._perplexities.measure(series.engines, self._workers, session.announce)
        for group in [series.engines] if copies else [[each] for each in series.engines]:
            for point in series.points:
                if engines := self._waiting(series, group, point):
                    self._measure(series, engines, point, copies, scheduler)
                if series.original:
                    series.original.forget_answers(series.points[:1])
            self._workers.stop()

    def _variant(
        self, series: ModelSet, engine: ModelEngine, point: Params
    ) -> Forward | Generation:
        found, original = Observed(), series.original
        if original and not engine.generates:
            return Forward(original, engine, point, found)
        self._perplexities.note(engine, found)
        return Generation(engine, point, found, original, self._likeliest, self._workers.count_s)

    def _measure(
        self,
        series: ModelSet,
        engines: list[ModelEngine],
        point: Params,
        copies: int,
        scheduler: Scheduler,
    ) -> None:
        session, first = self._session, engines[0]
        sizes = " x ".join(map(str, point.values()))
        variants = [self._variant(series, engine, point) for engine in engines]
        for each in variants:
            engine, found = each.engine, each.found
            session.announce(f"{engine.who.label} {engine.dtype} {sizes}", self._left_s)
            with found.failing_alone():
                each.make_file()
                processes = 1 if engine.generates else min(max(copies, 1), 2)
                each.bind(load(session, self._workers, engine, found, processes))
                found.sampler = each.sampler()
        session.announce(f"{first.source.facts.name} {sizes}")
        scheduler.time([each.found for each in variants], first.threads, _PATIENCE_S)
        cases, machine = [], session.result.machine
        facts = {"method": "wall_clock", "interleaved": bool(copies)}
        for each in variants:
            if isinstance(each.found.failure, Absent) and each.engine.who.env:
                continue  # What another interpreter has is known only now.
            cases += each.cases(each.found.end_rounds(), machine, **facts)
        session.add(cases)
        for each in variants:
            each.release()
        self._time_left.finish(len(engines))
