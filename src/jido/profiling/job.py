"""The job of `jido profile`: a model or a saved trace, the machine's limits, then the replay."""

import platform
from collections.abc import Callable, Iterator, Mapping, Sized
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from jido.analysis.operator_kinds import FUSED, kind_of
from jido.backends import BACKENDS, RUNNABLE
from jido.config.declaration import with_keywords
from jido.dtypes import DEFAULT_DTYPES
from jido.errors import JidoError, UsageError
from jido.hardware.scan import scan
from jido.harness.placement import CPU, Placement, choose_placements
from jido.harness.session import PathLike, Progress, Session, execute, open_result
from jido.kernels.ceilings import ensure_ceilings
from jido.kernels.job import KernelJob
from jido.models import plan, training
from jido.models.job import open_models
from jido.models.options import ProfileOptions, read_settings
from jido.models.sources import Source
from jido.profiling import attribution, replay
from jido.profiling.attribution import PassTimes, attribute
from jido.profiling.live import Profiled
from jido.profiling.replay import check_suite_path, write_suite
from jido.profiling.trace_file import TraceEvents, is_trace, read_trace
from jido.report.documents.profile_remedies import MODEL_ENGINES
from jido.report.units import duration
from jido.schema.machine import Scan
from jido.schema.profile import ModelProfile, Operator, ProfileSettings
from jido.schema.record import Notice
from jido.schema.result import Result
from jido.schema.settings import DEFAULT_TIMEOUT_S, Settings

_REPLAY_S = 40.0
_USUAL_S = 70.0
_FOR_MODELS_ONLY = ("batch", "prompt_tokens", "dim", "inputs", "dtype", "backward")
_ELSEWHERE = "the trace is from another machine; --replay runs it here"


@dataclass
class ProfileJob:
    result: Result
    found: Scan
    placement: Placement
    subject: Profiled | None
    """None where the result has its profile already."""

    def measure(self, session: Session) -> None:
        result = self.result
        session.announce("loading", lambda: max(_USUAL_S - session.elapsed_s, 5.0))
        if self.subject:
            try:
                result.profile, passes = self.subject.measure(session)
            finally:
                if self.subject.original:
                    self.subject.original.close()
            session.add(passes, replacing=0)
        profile, asked = result.profile, result.settings.profile
        assert profile
        assert asked
        session.begin()
        if profile.is_local and profile.device == "cpu":
            ensure_ceilings(session, result.settings.threads or result.machine.cpu.usable_cores)
        wanted, why_not = replay.heaviest(profile), None
        if asked.replay is False or not (asked.replay or profile.is_local):
            why_not = "--no-replay was given" if asked.replay is False else _ELSEWHERE
        elif wanted:
            try:
                self._replay(session, wanted)
            except JidoError as error:
                why_not = str(error).splitlines()[0].rstrip(".")
                profile.notices.append(
                    Notice(code="no_replay", message=f"Nothing was replayed: {why_not}.")
                )
        replay.add_replays(result, wanted, why_not)

    def _replay(self, session: Session, wanted: list[Operator]) -> None:
        own, installed = self.result.settings, self.found.environment.backends
        native = [
            x for x in DEFAULT_DTYPES if x in ("fp32", *plan.native(self.placement, self.found))
        ]
        usual = (x for x in MODEL_ENGINES if self.placement.kind in BACKENDS[x].devices)
        settings = Settings(
            selections=[replay.selection(row, native) for row in wanted],
            backend=own.backend or [x for x in usual if installed[x].available] or None,
            device=[self.placement.id],
            threads=own.threads,
            env=own.env,
            no_power=True,
            timeout_s=DEFAULT_TIMEOUT_S,
            budget_s=session.elapsed_s + (own.budget_s or _REPLAY_S),
        )
        KernelJob.planned(self.result, settings, self.found).measure(session)


def _settings(given: Mapping[str, Any]) -> Settings:
    settings = read_settings(given, also=RUNNABLE)
    settings.profile = ProfileSettings(
        backward=bool(given.get("backward")), replay=given.get("replay")
    )
    return settings


def make_job(given: Mapping[str, Any], resume: PathLike | None = None) -> ProfileJob:
    settings, found = _settings(given), scan()
    result = open_result("profile", settings, found, resume)
    if settings not in (_settings({}), result.settings):
        raise UsageError("--resume uses the run's own settings. Leave the others out.")
    settings, model = result.settings, result.settings.model
    assert settings.profile
    if not model or len(model.models) != 1:
        raise UsageError("name one model, as for jido model, or one saved trace.")
    placements = choose_placements(settings.device, found)[: None if settings.device else 1]
    sizes: tuple[Sized, ...] = (
        model.batch,
        model.prompt_tokens,
        model.dtype,
        model.threads,
        placements,
        *model.dims.values(),
    )
    if any(len(each) > 1 for each in sizes):
        raise UsageError("jido profile takes one device, and one value for each size and option.")
    if model.repeats or set(settings.mode) - {"eager"}:
        raise UsageError(
            "jido profile runs eager passes of its own. Leave out --mode and --repeats."
        )
    if result.profile is None and is_trace(model.models[0]):
        if stray := [name for name in _FOR_MODELS_ONLY if given.get(name)]:
            raise UsageError(
                f"a trace has its own shapes. Leave out --{stray[0].replace('_', '-')}."
            )
        result.profile = _of_trace(Path(model.models[0]).expanduser())
    if result.profile:
        on_cpu = result.profile.device == "cpu" and not settings.device
        return ProfileJob(result, found, CPU if on_cpu else placements[0], None)
    backward, placement = settings.profile.backward, placements[0]
    if backward and "int8" in model.dtype:
        raise UsageError("int8 layers have no backward pass. Leave out --dtype.")
    admit = training.admit if backward else _refuse_gguf
    sources, originals, own = open_models(result, found, placements, admit)
    if backward:
        original = originals[sources[0]]
        engines = next(training.engines_for(original, placement, settings, found, own))
        series = plan.ModelSet(list(engines), original.points(), original)
    else:
        series = next(plan.series_on(placement, sources, originals, settings, found, own))
    return ProfileJob(result, found, placement, Profiled.among(series))


def _refuse_gguf(sources: list[Source]) -> None:
    if sources[0].facts.format == "gguf":
        raise UsageError("llama.cpp has no profiler. Give the model's transformers form.")


def _of_trace(path: Path) -> ModelProfile:
    trace = read_trace(path)
    if not (passes := attribute(trace)):
        raise UsageError(f"{path} has no operator that took any time.")
    phases, operators = attribution.make_rows(passes)
    return ModelProfile(
        model=path.name,
        backend=trace.engine,
        device=(trace.device_name or "a GPU") if trace.kernels else "cpu",
        from_trace=True,
        is_local=trace.host_name == platform.node(),
        modes=list(_modes(trace, operators)),
        total_s=sum(each.total_s for each in phases),
        phases=phases,
        operators=operators,
        notices=list(_notices(trace, passes)),
    )


def _modes(trace: TraceEvents, rows: list[Operator]) -> Iterator[Literal["compiled", "graph"]]:
    # A graph's replay leaves no mark of the compiler but its kernels' names.
    if trace.is_compiled or any(kind_of(row) == FUSED for row in rows):
        yield "compiled"
    if 2 * sum(each.launch in trace.graph_launches for each in trace.kernels) > len(trace.kernels):
        yield "graph"


def _notices(trace: TraceEvents, passes: list[PassTimes]) -> Iterator[Notice]:
    if not trace.has_shapes:
        message = (
            "The trace has no shapes, so its operators have no FLOPs or limits. To get them, "
            "record eager steps with torch.profiler.profile(record_shapes=True)."
        )
        yield Notice(code="no_shapes", message=message)
    if inherited_s := passes[0].inherited_s:
        message = (
            f"For its first {duration(inherited_s)}, the GPU ran kernels that were launched before "
            "the recording began. They are left out."
        )
        yield Notice(code="earlier_work", message=message)
    if trace.device_count > 1:
        message = (
            f"The trace has kernels on {trace.device_count} GPUs. The rows are those of the "
            "busiest one, whose idle time includes its waits for the others."
        )
        yield Notice(code="several_gpus", message=message)


@with_keywords(ProfileOptions)
def profile(
    model: PathLike,
    *,
    output: PathLike | None = None,
    save: bool = True,
    on_progress: Callable[[Progress], None] = lambda progress: None,
    **options: Any,
) -> Result:
    """Profile a model or read a trace, as `jido profile` does. The rows are in `result.profile`."""
    write = options.get("write")
    suite = None if write is None else check_suite_path(write)
    result = execute(make_job({**options, "models": model}), output, on_progress, save)
    if suite and result.profile:
        write_suite(result.profile, suite)
    return result
