"""Which model runs on which engine, in which dtypes and at which sizes."""

import logging
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from jido.analysis.cpu_limits import native_dtypes
from jido.backends import BACKENDS, MODEL_MODES
from jido.errors import JidoError, UsageError, unknown_name
from jido.hardware.resources import free_bytes
from jido.harness.implementation import Implementation, by_provider, interpreter_for, reaching
from jido.harness.placement import Placement
from jido.models import forward, language
from jido.models.engine import ModelEngine, Params
from jido.models.inputs import OwnInputs
from jido.models.options import check_tokens, engines_of, thread_counts
from jido.models.original import Original
from jido.models.sources import Source
from jido.schema.machine import Scan
from jido.schema.model import ModelSettings
from jido.schema.result import Case
from jido.schema.settings import Settings
from jido.worker import feeds

log = logging.getLogger("jido")

_FRAMEWORK_BYTES = 1 << 30
# The weights may be widened to fp32, and an engine may keep a repacked copy beside them.
_WEIGHT_COPIES = 3
_INSTALL = {
    "gguf": "Put llama.cpp's llama-bench on the PATH; jido setup llama.cpp says how to get it.",
    "onnx": "Install one: jido setup onnxruntime openvino",
}


@dataclass(frozen=True)
class ModelSet:
    """Engines that take the same points."""

    engines: list[ModelEngine]
    points: list[Params]
    original: Original | None = None
    """None for a causal model."""

    def named_cases(self, engine: ModelEngine, point: Params) -> list[Case]:
        if engine.generates:
            return [engine.named_case(op, language.params(engine, point)) for op in language.OPS]
        assert self.original
        return [forward.named_case(self.original, engine, point)]

    def copies_that_fit(self) -> int:
        first = self.engines[0]
        if first.source.facts.format == "gguf":
            return 1  # Each pass loads its model anew.
        if (device := first.who.placement.device) and (device.exclusive or first.source.is_causal):
            return 0  # vLLM sizes itself by the GPU's free memory.
        sizes = (each.source.facts.size_bytes for each in self.engines)
        needed = sum(_FRAMEWORK_BYTES + _WEIGHT_COPIES * size for size in sizes)
        return (first.who.placement.memory_bytes or free_bytes()) // needed


def usual_modes(
    source: Source, original: Original | None, placement: Placement, model: ModelSettings
) -> list[str]:
    """PyTorch's modes that an expert would try."""
    graphs = placement.kind in ("cuda", "rocm") and not model.train
    if source.is_causal and not model.train:
        if graphs:
            return ["eager", "graph", "compiled+graph"]
        # On a CPU, compiling takes longer than all the rest, and seldom gains much.
        return ["eager", "compiled"] if placement.device or model.tune else ["eager"]
    shapes = [each["shape"] for each in original.inputs] if original else []
    images = original and original.described["convolutional"] and 4 in map(len, shapes)
    useless = {"graph": not graphs, "channels_last": not images}
    modes = [x for x in MODEL_MODES if not any(map(useless.get, x.split("+")))]
    # On a CPU, the compiler chooses the layout itself.
    return [x for x in modes if placement.device or x != "compiled+channels_last"]


def implementations(
    source: Source,
    placement: Placement,
    settings: Settings,
    found: Scan,
    original: Original | None = None,
) -> list[Implementation]:
    assert settings.model
    kind, environment, chosen = source.facts.format, found.environment, []
    for engine in engines_of(source):
        named = engine in (settings.backend or ())
        fits = placement.kind in BACKENDS[engine].devices
        if not (named or (fits and settings.backend is None)):
            continue
        if kind == "gguf":
            own, pythons = bool(shutil.which("llama-bench")), dict[str | None, str]()
        else:
            own, pythons = environment.backends[engine].available, dict(settings.env.items())
        if own or (named and not pythons):
            pythons = {None: interpreter_for(engine, environment), **pythons}
        modes = [usual := BACKENDS[engine].modes[0]]
        if engine == "pytorch":
            modes = settings.mode or usual_modes(source, original, placement, settings.model)
        for env, python in pythons.items() if fits else ():
            for mode in modes:
                variant = None if mode == usual else mode
                who = Implementation(engine, engine, python, env, placement=placement)
                chosen += by_provider(replace(who, variant=variant, is_named=named))
    if not chosen:
        install = _INSTALL.get(kind, "Install one: pip install torch transformers")
        remedy = "Change --backend or --device." if settings.backend else install
        raise JidoError(
            f"no engine here runs {source.facts.name} on {placement.id}. "
            f"It takes: {', '.join(engines_of(source))}.\n{remedy}"
        )
    return reaching(chosen, environment) or chosen  # Its rows will then say why.


def native(placement: Placement, found: Scan) -> Sequence[str]:
    own = placement.native_dtypes if placement.device else native_dtypes(found.machine.cpu)
    return own or ()


def usual_dtype(source: Source, placement: Placement, found: Scan) -> str:
    if source.facts.format == "gguf":
        return source.facts.quantization or "gguf"
    if placement.device:
        return "bf16" if "bf16" in native(placement, found) and source.is_causal else "fp16"
    return "bf16" if "bf16" in native(placement, found) and source.is_causal else "fp32"


def open_originals(
    sources: Sequence[Source], settings: Settings, found: Scan, own: OwnInputs | None
) -> dict[Source, Original]:
    """Read each model that is timed by its forward pass, and complete its facts."""
    originals = {}
    for source in (each for each in sources if not each.is_causal):
        originals[source] = original = Original(source, settings, found, own)
        facts, said = source.facts, original.described
        facts.parameters, facts.task = said["parameters"], said.get("task")
        facts.quantization = said["dtype"] if "int" in said["dtype"] else None
        facts.inputs_sha256 = own.sha256 if own else None
        if source.is_onnx:
            source.files = [source.path, *(source.path.parent / name for name in said["files"])]
            facts.size_bytes = sum(file.stat().st_size for file in source.files if file.is_file())
        elif facts.format == "module":
            facts.size_bytes = said["weights_bytes"]
        if len(sources) > 1:
            original.close()
    for source, original in originals.items():
        source.original = source.original or _named_original(original, list(originals.values()))
    return originals


def _named_original(variant: Original, others: Sequence[Original]) -> Path | None:
    """The one named fp32 file that has the same ports, and about as many weights."""

    def ports(each: Original) -> object:
        return each.described["inputs"], each.described["outputs"]

    if not variant.source.is_onnx or variant.described["dtype"] == "fp32":
        return None
    precise = (x for x in others if x.source.is_onnx and x.described["dtype"] == "fp32")
    count = variant.described["parameters"]  # None where they are packed.
    sized = (x for x in precise if not count or 0.8 < x.described["parameters"] / count < 1.25)
    alike = [each.source.path for each in sized if ports(each) == ports(variant)]
    return alike[0] if len(alike) == 1 else None


def series_on(
    placement: Placement,
    sources: Sequence[Source],
    originals: dict[Source, Original],
    settings: Settings,
    found: Scan,
    own: OwnInputs | None,
) -> Iterator[ModelSet]:
    """GGUF files share one series, so that their speeds are taken in turns and compare."""
    model, cpu = settings.model, found.machine.cpu
    assert model
    counts: Sequence[int | None] = thread_counts(settings) or [None]
    for threads in counts[: 1 if placement.device else None]:
        engines = {
            source: [
                ModelEngine(
                    source, who, "", settings, cpu, threads, source.is_causal, own_inputs=own
                )
                for who in implementations(
                    source, placement, settings, found, originals.get(source)
                )
            ]
            for source in sources
        }
        ggufs = [
            language.with_room(replace(each, dtype=usual_dtype(source, placement, found)))
            for source in sources
            if source.facts.format == "gguf"
            for each in engines[source]
        ]
        if ggufs:
            yield ModelSet(ggufs, language.points(model))
        for source in (each for each in sources if each.facts.format != "gguf"):
            original = originals.get(source)
            usual = usual_dtype(source, placement, found)
            for dtype in model.dtype or [
                original.described["dtype"] if original and source.is_onnx else usual
            ]:
                typed = [replace(each, dtype=dtype) for each in engines[source]]
                yield from _series(typed, model, original)


def _series(
    engines: list[ModelEngine], model: ModelSettings, original: Original | None
) -> Iterator[ModelSet]:
    if original is None:
        yield ModelSet(list(map(language.with_room, engines)), language.points(model))
        return
    yield ModelSet(engines, original.points(), original)
    eager = [x for x in engines if x.backend.generator and not x.who.variant]
    if original.described.get("generates") and eager and engines[0].dtype != "int8":
        yield ModelSet([replace(x, generates=True) for x in eager], original.points(), original)


def check_all_used(
    settings: Settings, sources: Sequence[Source], originals: Sequence[Original]
) -> None:
    """An option that no model takes is a mistake, not something to pass over."""
    model, kinds = settings.model, {each.facts.format for each in sources}
    assert model
    if model.dtype and kinds == {"gguf"}:
        raise UsageError("a GGUF file has its own precision. Leave out --dtype.")
    if "int8" in model.dtype and not originals:
        raise UsageError("jido does not quantise a language model. Measure a GGUF file of it.")
    if model.quality and "gguf" not in kinds:
        raise UsageError("--quality is for GGUF files. Give other models their data with --inputs.")
    if model.inputs and not originals:
        raise UsageError("a language model takes no --inputs. For GGUF files there is --quality.")
    if settings.mode and kinds <= {"gguf", "onnx"}:
        raise UsageError("--mode is for a PyTorch model. Leave it out.")
    if len(originals) < len(sources):
        check_tokens(max(model.prompt_tokens or language.DEFAULT_PROMPT_TOKENS), model)
    if (model.prompt_tokens or model.new_tokens) and kinds == {"onnx"}:
        raise UsageError("an ONNX file takes its sizes from --dim NAME=SIZES.")
    if len(originals) == len(sources):
        if model.prompt_tokens and not any(feeds.length_dims(each.inputs) for each in originals):
            raise UsageError("no model here takes text. Leave out --prompt-tokens.")
        if model.new_tokens and not any(each.described.get("generates") for each in originals):
            log.warning("--new-tokens has no effect: %s generates no text.", sources[0].facts.name)
    dynamic = [dim for each in originals for dim in feeds.dynamic_dims(each.inputs)]
    if stray := [name for name in model.dims if name.lower() not in map(str.lower, dynamic)]:
        raise unknown_name("dynamic dimension", stray[0], dynamic or ["none"])
