"""`jido.model` and `jido.tune`, and the way from their options to a job."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from jido.backends import file_cache
from jido.config.declaration import with_keywords
from jido.errors import JidoError, UsageError, failing_to
from jido.hardware.scan import scan
from jido.harness.placement import Placement, choose_placements
from jido.harness.session import PathLike, Progress, execute, open_result
from jido.models import perplexity, plan, training
from jido.models.inputs import OwnInputs, read_inputs
from jido.models.measurer import ModelJob
from jido.models.options import ModelOptions, TuneOptions, read_settings
from jido.models.original import Original
from jido.models.sources import Source, find_sources
from jido.models.tuning import write as writing
from jido.models.tuning.destination import claimed
from jido.models.tuning.job import TuneJob, check_tunable
from jido.models.tuning.training import TrainingSearch
from jido.schema.machine import Scan
from jido.schema.result import Result


def make_job(
    given: Mapping[str, Any], resume: PathLike | None = None, tuning: bool = False
) -> ModelJob | TuneJob | training.TrainingJob | TrainingSearch:
    settings, found = read_settings(given, tuning), scan()
    result = open_result("model", settings, found, resume)
    if settings not in (read_settings({}, tuning), result.settings):
        raise UsageError("--resume uses the run's own settings. Leave the others out.")
    settings, model = result.settings, result.settings.model
    if not (model and model.models):
        raise UsageError(
            "name a model: a GGUF, ONNX or Python file, a folder, or a name on Hugging Face."
        )
    if tuning and not model.tune:
        raise UsageError(f"{resume} is a result of jido model, not of jido tune.")
    # A model is slow to load, so by default it goes to the best device alone.
    placements = choose_placements(settings.device, found)[: None if settings.device else 1]
    text = perplexity.read_quality_text(model.quality) if model.quality else None
    refuse = partial(check_tunable, placements=placements, model=model) if model.tune else None
    sources, originals, own = open_models(result, found, placements, refuse)
    if not result.complete:
        _hold_to_digests(result, sources, originals, resumed=resume is not None)
    if model.train and model.tune:
        return TrainingSearch(result, originals[sources[0]], placements[0], found, own)
    if model.train:
        return training.TrainingJob(result, list(originals.values()), placements, found, own)
    if model.tune:
        job = TuneJob(result, sources[0], originals.get(sources[0]), placements[0], found, own)
        if given.get("write") is not None:
            writing.check_writable(job)
        return job
    series = [
        each
        for placement in placements
        for each in plan.series_on(placement, sources, originals, settings, found, own)
    ]
    return ModelJob(result, series, text)


def _hold_to_digests(
    result: Result, sources: Sequence[Source], originals: Mapping[Source, Original], resumed: bool
) -> None:
    """Note each model's digest, which on resuming must be the one that the run began with."""
    for source, facts in zip(sources, result.models, strict=True):
        if resumed and facts.digest is None:
            raise JidoError(
                f"this result does not record the content of {facts.name}, so jido cannot tell "
                "whether it has changed. Start a new run."
            )
        with failing_to(f"read {facts.name}"):
            digest: str | None = source.digest()
        if facts.format == "module":
            behaviour = originals[source].behaviour()
            digest = behaviour and file_cache.digest([digest, behaviour])
            if len(sources) > 1:
                originals[source].close()
        if resumed and digest != facts.digest:
            raise JidoError(f"{facts.name} has changed since this run began. Start a new run.")
        facts.digest = digest


def open_models(
    result: Result,
    found: Scan,
    placements: Sequence[Placement],
    refuse: Callable[[list[Source]], None] | None = None,
) -> tuple[list[Source], dict[Source, Original], OwnInputs | None]:
    """Find and read the models of a result's settings. `refuse` sees them before any is loaded."""
    settings, model = result.settings, result.settings.model
    assert model
    own = read_inputs(model.inputs)
    sources = find_sources(model.models, model.trust_remote_code)
    if model.train:
        training.admit(sources)
    if refuse:
        refuse(sources)
    for source in sources:
        plan.implementations(source, placements[0], settings, found)
    originals = plan.open_originals(sources, settings, found, own)
    plan.check_all_used(settings, sources, list(originals.values()))
    facts, before = [each.facts for each in sources], result.models
    if before and [m.size_bytes for m in before] != [m.size_bytes for m in facts]:
        raise JidoError("a model has changed since this run began. Start a new run.")
    if before and [m.inputs_sha256 for m in before] != [m.inputs_sha256 for m in facts]:
        raise JidoError("the inputs have changed since this run began. Start a new run.")
    result.models = before or facts
    return sources, originals, own


@with_keywords(ModelOptions)
def model(
    models: PathLike | Sequence[PathLike] | None = None,
    *,
    output: PathLike | None = None,
    resume: PathLike | None = None,
    save: bool = True,
    on_progress: Callable[[Progress], None] = lambda progress: None,
    **options: Any,
) -> Result:
    """Measure models, as `jido model` does with the flags of the same names.

    The result is saved at `result.path` unless `save` is false. A case that fails is a row of the
    result, and a request that cannot be run raises `JidoError`.
    """
    job = make_job({**options, "models": models}, resume)
    result = execute(job, output, on_progress, save)
    job.require_a_measurement()
    return result


@with_keywords(TuneOptions)
def tune(
    model: PathLike,
    *,
    output: PathLike | None = None,
    save: bool = True,
    on_progress: Callable[[Progress], None] = lambda progress: None,
    **options: Any,
) -> Result:
    """Search, as `jido tune` does. `max_p99` is in seconds, or text such as "50ms".

    The answer is `result.tuning`, whose `choice` is None if no setup meets the limits.
    """
    with claimed(TuneOptions.read(options).write) as folder:
        job = make_job({**options, "models": model}, tuning=True)
        result = execute(job, output, on_progress, save)
        job.require_a_measurement()
        if folder and isinstance(job, TuneJob) and job.chosen:
            writing.write(job, folder)
    return result
