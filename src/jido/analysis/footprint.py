"""The bytes that a model takes in an engine: its weights, its KV cache and the engine's own."""

from dataclasses import dataclass, replace
from typing import Any

from jido import tables
from jido.dtypes import DTYPES
from jido.schema.geometry import CacheGroup, Geometry

ENGINES = ("llama.cpp", "vllm", "pytorch")
STEP_TOKENS = {"llama.cpp": 512, "vllm": 4096}
"""The most that one pass takes of a prompt. transformers takes all of it."""
_STEPS_IN_FLIGHT = {"llama.cpp": 1, "vllm": 2}
"""A window's cache also holds the passes under way. vLLM schedules one while another runs."""
_CACHE_PAGE = 256
_K_QUANT_BLOCK = 256
_MXFP4_BITS = 4.25
_BITS = {dtype.family: 8 * dtype.width_bytes for dtype in DTYPES.values()}


@dataclass(frozen=True)
class Weights:
    name: str
    total: float
    lookup: float
    experts: float


@dataclass(frozen=True)
class Usage:
    """A model in an engine, with its context full."""

    engine: str
    geometry: Geometry
    weights: Weights
    context: int
    batch: int
    kv_bits: int = 16


def engine_facts(engine: str, kind: str) -> dict[str, Any]:
    engines = tables.load("inference")["engines"]
    facts: dict[str, Any] = engines[engine].get(kind) or engines["pytorch"][kind]
    return facts


def _weights(name: str, model: Geometry, layers: float, table: float, output: float) -> Weights:
    """From the bits that each part has for a weight."""
    last = model.vocabulary * model.width
    inner = max(model.parameters - model.lookup_parameters - last - model.expert_parameters, 0)
    # Models that were trained in MXFP4 keep it for their experts.
    experts = model.expert_parameters * (_MXFP4_BITS if "mxfp4" in name.lower() else layers) / 8
    lookup = model.lookup_parameters * table / 8
    return Weights(name, (inner * layers + last * output) / 8 + lookup + experts, lookup, experts)


def as_stored(model: Geometry) -> Weights:
    name, lookup = model.quantization or "", model.lookup_bytes or 0
    return Weights(name, model.tensor_bytes or 0, lookup, model.expert_bytes or 0)


def as_gguf(model: Geometry, name: str) -> Weights:
    bits = tables.load("inference")["quantizations"]["Q8_0" if name == "MXFP4_MOE" else name]
    odd = model.width % _K_QUANT_BLOCK > 0
    if odd and "odd" in bits:
        weights = _weights(name, model, bits["odd"], bits["odd"], 8.5)
    else:
        weights = _weights(name, model, bits["layers"], bits["table"], bits["output"])
    # So far the down projections were taken to fall back when the other matrices do.
    for down in model.down_projections:
        change = (down.row_length % _K_QUANT_BLOCK > 0) - odd
        more = change * down.parameters * bits.get("odd_down", 0) / 8
        experts = weights.experts + (more if down.routed else 0)
        weights = replace(weights, total=weights.total + more, experts=experts)
    return weights


def _with_towers(weights: Weights, size: float) -> Weights:
    """Like the input table, they take memory and are not read for each token."""
    return replace(weights, total=weights.total + size, lookup=weights.lookup + size)


def as_dtype(model: Geometry, dtype: str) -> Weights:
    """Quantising leaves the embeddings and the output layer in 16 bits."""
    bits = _BITS.get(dtype, 16)
    wide = max(bits, 16)
    return _with_towers(_weights(dtype, model, bits, wide, wide), model.tower_parameters * wide / 8)


def as_published(model: Geometry) -> Weights | None:
    """Of a checkpoint that is quantised already. None if its size is unknown."""
    if model.quantization is None:
        return None
    if model.checkpoint_bytes:
        lookup = min(2 * (model.lookup_parameters + model.tower_parameters), model.checkpoint_bytes)
        share = model.expert_parameters / max(model.parameters - model.lookup_parameters, 1)
        lookup = lookup if model.lookup_bytes is None else model.lookup_bytes
        experts = model.expert_bytes or share * (model.checkpoint_bytes - lookup)
        return Weights(model.quantization, model.checkpoint_bytes, lookup, experts)
    if model.quantization_bits is None:
        return None
    # Only older results have a width in place of a size, and their figures must stay as they were.
    bits = model.quantization_bits + 0.25 * (model.quantization_bits < 8)
    return _weights(
        model.quantization, model, 16 if model.quantization == "mxfp4" else bits, 16, 16
    )


def _value_bytes(load: Usage) -> float:
    """llama.cpp's 8-bit cache has a scale for each 32 values."""
    bits = 32 if load.weights.name == "fp32" and load.kv_bits == 16 else load.kv_bits
    return (bits + 0.5 * (bits == 8 and load.engine == "llama.cpp")) / 8


def _groups(load: Usage) -> list[CacheGroup]:
    """As the engine keeps them. A GGUF's windows are llama.cpp's already."""
    model = load.geometry
    slides = (
        model.tensor_bytes or model.architecture in tables.load("families")["llama_cpp"]["slides"]
    )
    if load.engine != "llama.cpp" or slides:
        return model.cache_groups
    return [group.model_copy(update={"window": None}) for group in model.cache_groups]


def _seen(group: CacheGroup, context: int) -> int:
    return group.layers * min(context, group.window or context)


def attended(model: Geometry, context: int) -> int:
    """How many cached tokens a new one looks at, summed over the layers."""
    sliding = model.sliding_layers * min(context, model.sliding_window or 0)
    return (model.cached_layers - model.sliding_layers) * context + sliding


def paged(tokens: int) -> int:
    return -(-tokens // _CACHE_PAGE) * _CACHE_PAGE


def _group_bytes(load: Usage, group: CacheGroup) -> float:
    """For one sequence."""
    tokens = load.context
    if group.window:
        in_flight = _STEPS_IN_FLIGHT.get(load.engine, 0) * STEP_TOKENS.get(load.engine, 0)
        tokens = min(tokens, group.window + in_flight)
    return group.layers * paged(tokens) * group.values * _value_bytes(load)


def _state_bytes(load: Usage) -> int:
    return 4 * load.geometry.state_values


def cache_bytes(load: Usage, ranks: int = 1) -> float:
    """On each of `ranks` GPUs. One holds at least a whole KV head, or all of a latent."""
    cache = sum(_group_bytes(load, each) / min(ranks, each.kv_heads) for each in _groups(load))
    return load.batch * (cache + _state_bytes(load) / ranks)


def context_checkpoint_bytes(load: Usage) -> float:
    """llama-server copies windows and recurrent state to the host, to go back in a sequence."""
    windows = sum(_group_bytes(load, each) for each in _groups(load) if each.window)
    return windows + _state_bytes(load)


def read_bytes(load: Usage) -> tuple[float, float, float]:
    """What a decoding step reads: common weights, the experts that are chosen, and the cache."""
    model, weights = load.geometry, load.weights
    unchosen = 1 - (model.active_experts or 1) / (model.experts or 1)
    values = sum(_seen(group, load.context) * group.values for group in _groups(load))
    cache = load.batch * (values * _value_bytes(load) + _state_bytes(load))
    common = max(weights.total - weights.lookup - weights.experts, 1)
    return common, weights.experts * (1 - unchosen**load.batch), cache


def working_bytes(load: Usage, kind: str) -> float:
    """On each device: the engine itself, and the activations of one pass."""
    model, prompt = load.geometry, load.context * load.batch
    tokens = min(STEP_TOKENS.get(load.engine, prompt), prompt)
    layer = 3 * model.feed_forward + 4 * model.width
    if load.engine != "llama.cpp":
        if load.engine == "pytorch" and model.latent_size:
            # transformers caches the latent, and expands it for one layer at a time.
            layer += model.heads * (model.head_size + model.value_size)
        values = tokens * layer * (4 if load.weights.name == "fp32" else 2)
    elif kind == "cpu":
        values = tokens * (4 * layer + 6 * load.context)
    else:
        # Room for every token's logits is reserved. On a CPU those pages are never touched.
        values = tokens * (4 * max(layer, model.vocabulary + model.width) + 6 * load.context)
    logits = 4 * model.vocabulary * load.batch
    return float(values + logits + (engine_facts(load.engine, kind)["base_mib"] << 20))


def whole_bytes(load: Usage, kind: str, unified: bool = False) -> float:
    """On one device. llama.cpp leaves the input table on the host."""
    apart = load.engine == "llama.cpp" and kind != "cpu" and not unified
    weights = load.weights.total - load.weights.lookup * apart
    return weights + cache_bytes(load) + working_bytes(load, kind)
