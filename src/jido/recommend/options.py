"""Each way to run a model on a machine: whether it fits, where, and how fast."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from jido import tables
from jido.analysis import footprint
from jido.analysis.footprint import Usage, Weights
from jido.dtypes import DTYPES
from jido.recommend import fitting, load_tests, speed, trials
from jido.recommend.speed import DevicePace
from jido.recommend.subject import Subject
from jido.recommend.target import Hardware, Room
from jido.schema.geometry import Geometry
from jido.schema.recommendation import Option, Speed
from jido.schema.result import Result


@dataclass(frozen=True)
class Setting:
    """All that is the same for every option."""

    target: Hardware
    room: Room
    paces: dict[str, DevicePace]
    dtype: str
    context: int
    batch: int
    kv_bits: int
    load_tests: Sequence[Result] = ()


def _gguf_forms(subject: Subject) -> list[Weights]:
    model = subject.geometry
    names = list(tables.load("inference")["quantizations"])
    if "mxfp4" in (model.quantization or "").lower():
        names = ["MXFP4_MOE"]
    forms = {name: footprint.as_gguf(model, name) for name in names}
    if subject.gguf:
        forms[model.quantization or ""] = footprint.as_stored(model)
    return sorted(forms.values(), key=lambda form: -form.total)


def forms(subject: Subject, setting: Setting) -> Iterator[tuple[str, Weights]]:
    model, target = subject.geometry, setting.target
    published = footprint.as_published(model)
    if not (subject.gguf or subject.hosted):
        if target.runs_vllm and setting.room.gpus:
            half = "bf16" if "bf16" in target.native_dtypes else "fp16"
            if half == "bf16" or not subject.needs_bf16_in_vllm:
                yield "vllm", published or footprint.as_dtype(model, half)
            elif not published:
                yield "vllm", footprint.as_dtype(model, "fp32")
            if not published and target.has_fp8:
                yield "vllm", footprint.as_dtype(model, "fp8")
        if not published and setting.kv_bits == 16:
            yield "pytorch", footprint.as_dtype(model, DTYPES[setting.dtype].stored_as)
    for weights in _gguf_forms(subject):
        yield "llama.cpp", weights


def _quality(engine: str, name: str, model: Geometry) -> str | None:
    loss = tables.load("inference")["quantizations"].get(name, {}).get("perplexity")
    if engine == "llama.cpp":
        return f"perplexity +{loss:.2g} on Llama-3-8B" if loss else None
    return "not measured: check your task" if name == "fp8" != model.quantization else None


def _speed(load: Usage, fit: fitting.Fit, setting: Setting) -> Speed | None:
    """A load test of this very form replaces an estimate, and `jido model` replaces both."""
    found = speed.expect(load, fit, setting.paces)
    alone = load_tests.measured_alone(setting.load_tests, load)
    if not (found and alone and found.basis == "estimate"):
        return found
    rate, context, result = alone
    then = speed.expect(replace(load, context=context, batch=1), fit, setting.paces)
    return load_tests.scaled(found, rate / then.tokens_per_s, result) if then else found


def option_of(load: Usage, setting: Setting) -> Option:
    room = setting.room
    pace = setting.paces[room.gpus[0].place.id if room.gpus else "cpu"]
    extra, basis = trials.extra_bytes(pace.trials, load, pace.kind)
    fit, failure = fitting.place(load, room, extra), trials.failure(pace.trials, load)
    whole = fit is not None and len(fit.pools) == (1 if room.gpus else 0) and not fit.on_host
    if failure == "incorrect" or (failure and whole):
        fit = None
    option = Option(
        engine=load.engine,
        quantization=load.weights.name,
        quality=_quality(load.engine, load.weights.name, load.geometry),
        weights_bytes=round(load.weights.total),
        kv_cache_bytes=round(footprint.cache_bytes(load)),
        memory_bytes=round(fit.total if fit else footprint.whole_bytes(load, pace.kind) + extra),
        memory_basis=basis if whole or not fit else "estimate",
        fits=fit is not None,
        failed=None if fit else failure,
    )
    everywhere = [trial for each in setting.paces.values() for trial in each.trials]
    if scored := trials.scored(everywhere, load):
        quality, from_precise = scored
        option.quality = f"perplexity {quality.perplexity:.4g} on your text"
        if quality.kl_divergence is not None:
            option.quality += (
                f", and KL divergence {quality.kl_divergence:.2g} from {quality.against}"
            )
        option.kl_divergence = quality.kl_divergence if from_precise else None
        if from_precise and quality.kl_divergence is None:
            option.kl_divergence = 0.0  # It is the base.
    if not failure:
        option.max_context = fitting.longest_context(
            load, lambda each: fitting.place(each, room, extra, offload=False) is not None
        )
    if fit:
        option.where, option.devices = fit.where, [pool.place.id for pool in fit.pools] or ["cpu"]
        option.layers_by_gpu = list(fit.layers) if load.engine == "llama.cpp" else []
        option.cpu_expert_layers, option.host_bytes = fit.cpu_expert_layers, round(fit.on_host)
        option.speed = _speed(load, fit, setting)
    return option


def list_options(subject: Subject, setting: Setting) -> list[Option]:
    sizes = setting.context, setting.batch, setting.kv_bits
    return [
        option_of(Usage(engine, subject.geometry, weights, *sizes), setting)
        for engine, weights in forms(subject, setting)
    ]
