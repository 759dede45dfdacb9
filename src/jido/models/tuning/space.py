"""What `jido tune` may choose from."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import zip_longest

from jido.analysis.grouping import grouped
from jido.errors import UsageError
from jido.hardware.resources import free_bytes
from jido.harness.implementation import Implementation
from jido.harness.placement import Placement
from jido.harness.process import Failure
from jido.models import language, plan
from jido.models.engine import Params
from jido.models.forward import paddings
from jido.models.options import thread_counts
from jido.models.original import Original
from jido.models.sources import Source
from jido.schema.machine import Scan
from jido.schema.model import ModelSettings
from jido.schema.settings import Settings
from jido.worker import feeds

_CPU_BATCHES = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)
_DEVICE_BATCHES = (*_CPU_BATCHES, 96, 128, 192, 256, 384, 512)
_MOST_LAYOUTS = 6
_CACHE_VALUE_BYTES, _CACHE_SHARE = 2, 0.5


@dataclass(frozen=True)
class Family:
    """The setups that share their answers: one engine, mode and dtype."""

    who: Implementation
    dtype: str
    padding: str | None = None
    """One of `forward.paddings`."""

    @property
    def name(self) -> str:
        return f"{self.who.label} {self.dtype}"

    @property
    def engine(self) -> object:
        return self.who.backend, self.who.env, self.who.provider

    @property
    def kind(self) -> object:
        """What the modes of one engine and dtype have in common."""
        return self.engine, self.dtype

    @property
    def techniques(self) -> set[str]:
        return set(self.who.variant.split("+") if self.who.variant else ())

    @property
    def compiles(self) -> bool:
        return "compiled" in self.techniques


@dataclass(frozen=True)
class Setup:
    family: Family
    threads: int
    streams: int
    batch: int


@dataclass(frozen=True)
class Space:
    families: list[Family]
    """The plainest first."""
    layouts: list[tuple[int, int]]
    """Threads for each stream, and streams. The plainest first."""
    points: dict[int, Params]
    """By batch, from the smallest."""
    uncalibrated: list[Family]
    """Left out, since their int8 needs real samples."""

    @property
    def on_device(self) -> bool:
        return bool(self.families[0].who.placement.device)

    def likeliest_first(self) -> list[Family]:
        """Every engine has its first turn before any has a second."""

        def rank(family: Family) -> tuple[bool, bool, int]:
            if not self.on_device:
                return False, family.compiles, len(family.techniques)
            return family.dtype not in ("fp16", "bf16"), family.compiles, -len(family.techniques)

        engines = grouped(sorted(self.families, key=rank), lambda family: family.engine)
        return [x for turn in zip_longest(*engines.values()) for x in turn if x]

    def __iter__(self) -> Iterator[Setup]:
        for family in self.families:
            for layout in self.layouts:
                yield from (Setup(family, *layout, batch) for batch in self.points)


def layouts(cores: int, threads: list[int], streams: list[int]) -> list[tuple[int, int]]:
    """The ways to share out the cores. A very small model does best on a single one."""
    if threads and streams:
        return [(each, count) for each in threads for count in streams]
    if streams:
        return [(max(cores // count, 1), count) for count in streams]
    if threads:
        pairs = [(each, count) for each in threads for count in (1, max(cores // each, 1))]
        return list(dict.fromkeys(pairs))
    halves = sorted({cores >> n for n in range(cores.bit_length())}, reverse=True)
    while len(halves) > _MOST_LAYOUTS:
        del halves[1]
    return list(dict.fromkeys([*((each, cores // each) for each in halves), (1, 1)]))


def _takes_any_batch(original: Original, point: Params) -> bool:
    """The first axes of a Python file's inputs may agree by chance, as a square product's do."""
    if original.source.facts.format != "module":
        return True
    try:
        original.answers({**point, "batch": 2 if point["batch"] == 1 else 1}, whole=False)
    except Failure:
        return False
    return True


def _points(original: Original, settings: Settings, on_device: bool) -> dict[int, Params]:
    assert settings.model
    inputs, asked = original.inputs, original.points()
    batches = feeds.batch_dims(inputs)
    if len({tuple(v for d, v in point.items() if d not in batches) for point in asked}) > 1:
        raise UsageError("jido tune takes one size for each dimension but the batch.")
    named = any(dim.lower() in map(str.lower, settings.model.dims) for dim in batches)
    if batches and not (settings.model.batch or named) and _takes_any_batch(original, asked[0]):
        sizes = _DEVICE_BATCHES if on_device else _CPU_BATCHES
        asked = [{**asked[0], **dict.fromkeys(batches, size)} for size in sizes]
        asked = [x for x in asked if feeds.elements(inputs, x) <= feeds.MAX_ELEMENTS]
    return dict(sorted(((feeds.batch_size(inputs, x) or 1, x) for x in asked), key=lambda x: x[0]))


def _is_worth_trying(family: Family, original: Original) -> bool:
    """Of the dtypes that were not asked for."""
    who, dtype = family.who, family.dtype
    if dtype == original.described["dtype"]:
        return True
    if dtype == "int8":
        eager = who.backend == "pytorch" and not who.variant
        able = not original.described["convolutional"] if eager else who.backend != "pytorch"
        return able and not who.placement.device
    # The others need an export in that dtype, and on a CPU would widen it again.
    exported = who.placement.device and dtype == "fp16" and not original.source.is_onnx
    return who.backend in ("pytorch", "openvino") or bool(exported)


def _generator_points(source: Source, placement: Placement, model: ModelSettings) -> list[Params]:
    if len(model.prompt_tokens) > 1:
        raise UsageError("jido tune takes one size for each dimension but the batch.")
    batches = model.batch or (_DEVICE_BATCHES if placement.device else _CPU_BATCHES)
    lengths = model.prompt_tokens or language.DEFAULT_PROMPT_TOKENS[:1]
    sizes = {"batch": sorted(batches), "prompt_tokens": lengths}
    first, *larger = language.points(model.model_copy(update=sizes))
    if model.batch or not (geometry := source.facts.geometry):
        return [first, *larger]
    # vLLM sets aside the cache of the largest batch as it starts.
    values = sum(each.layers * each.values for each in geometry.cache_groups)
    sequence_bytes = _CACHE_VALUE_BYTES * values * (first["prompt_tokens"] + first["new_tokens"])
    room = (placement.memory_bytes or free_bytes()) - source.facts.size_bytes
    return [first, *(x for x in larger if x["batch"] * sequence_bytes <= _CACHE_SHARE * room)]


def _generator_space(
    source: Source, placement: Placement, settings: Settings, found: Scan
) -> Space:
    """It keeps its usual dtype, since no measure says that another writes the same text."""
    model, cores = settings.model, found.machine.cpu.usable_cores
    assert model
    usual = plan.usual_dtype(source, placement, found)
    engines = plan.implementations(source, placement, settings, found)
    families = [Family(who, dtype) for dtype in model.dtype or [usual] for who in engines]
    # Decoding is bound by memory, which half of many cores can fill with less waiting.
    halved = source.facts.format == "gguf" and cores > 2
    threads = thread_counts(settings) or ([cores, cores // 2] if halved else [cores])
    shares = [(each, 1) for each in threads[: 1 if placement.device else None]]
    points = {each["batch"]: each for each in _generator_points(source, placement, model)}
    return Space(families, shares, points, [])


def space_of(
    source: Source, original: Original | None, placement: Placement, settings: Settings, found: Scan
) -> Space:
    if original is None:
        return _generator_space(source, placement, settings, found)
    model, own = settings.model, original.described["dtype"]
    assert model
    assert model.tune
    narrow = [each for each in ("fp16", "bf16") if each in plan.native(placement, found)]
    dtypes = model.dtype or ([own, *narrow, "int8"] if own == "fp32" else [own])
    engines = plan.implementations(source, placement, settings, found, original)
    points = _points(original, settings, bool(placement.device))
    families = [
        Family(who, x, p) for x in dtypes for who in engines for p in paddings(original, who)
    ]
    uncalibrated = []
    if not model.dtype:
        families = [each for each in families if _is_worth_trying(each, original)]
        if original.input_kind == "random":
            uncalibrated = [x for x in families if original.is_calibrated(x.who.backend, x.dtype)]
    cores = found.machine.cpu.usable_cores
    shares = layouts(cores, thread_counts(settings), model.tune.streams)
    if placement.device:
        if set(model.tune.streams) - {1}:
            raise UsageError("jido tune runs one stream on an accelerator. Leave out --streams.")
        shares = shares[:1]
    return Space([x for x in families if x not in uncalibrated], shares, points, uncalibrated)
