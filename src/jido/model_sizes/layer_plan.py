"""Which blocks each layer has, under each family's spelling, and the groups of like layers."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from jido.model_sizes.keys import Keys, UnknownStructure
from jido.schema.geometry import CacheGroup, DownProjections

Down = tuple[int, int, bool]
"""A down projection: its row length, its parameters, and whether it is a routed expert's."""
Family = Mapping[str, Any]
"""A row of data/families.toml."""

EXPERTS = ("num_local_experts", "n_routed_experts", "num_experts", "moe_num_experts")
CHOSEN = (
    "num_experts_per_tok",
    "experts_per_token",
    "top_k_experts",
    "moe_k",
    "moe_topk",
    "moe_top_k",
    "num_experts_per_token",
)
_LISTS = ("layer_types", "layers_block_type", "hybrid_override_pattern")
_SPELLINGS = {
    "full": ("full_attention", "attention", "*"),
    "sliding": ("sliding_attention", "chunked_attention"),
    "recurrent": ("linear_attention", "mamba", "M"),
    "dense": ("mlp", "-"),
    "sparse": ("moe", "E"),
}
_KINDS = {spelling: kind for kind, spellings in _SPELLINGS.items() for spelling in spellings}


def listed_kinds(keys: Keys) -> list[str] | None:
    found = {name: value for name in _LISTS if (value := keys.get(name))}
    for name, value in found.items():
        if not isinstance(value, list if name in _LISTS[:2] else str) or not all(
            isinstance(each, str) for each in value
        ):
            raise ValueError(f"{name} is not a list of layers")
        return list(value)
    return None


def window(keys: Keys) -> int | None:
    if keys.get("sliding_window") == -1:
        return None
    return keys.number("sliding_window", "sliding_window_size", "attention_chunk_size") or None


def _unlisted_kinds(keys: Keys, family: Family, layers: int) -> list[str]:
    if slides := keys.by_layer("hybrid_layer_pattern", layers):
        return ["sliding" if each else "full" for each in slides]
    if interval := keys.number("full_attention_interval"):
        return ["recurrent" if (n + 1) % interval else "full" for n in range(layers)]
    period = family.get("period")
    if family.get("recurrent") or (
        period is None and window(keys) and keys.flag("use_sliding_window")
    ):
        raise UnknownStructure("it does not list the kind of each layer")
    if period is None:
        return ["full"] * layers
    if period:
        period = keys.number("sliding_window_pattern", "_sliding_window_pattern") or period
    return ["full" if period and (n + 1) % period == 0 else "sliding" for n in range(layers)]


def layer_kinds(keys: Keys, family: Family, layers: int) -> list[str]:
    listed = listed_kinds(keys)
    if listed is None:
        kinds = _unlisted_kinds(keys, family, layers)
    elif len(listed) != layers:
        raise ValueError(f"it has {layers} layers, and lists the kinds of {len(listed)}")
    else:
        # A list settles what these would.
        keys.asked.update(("full_attention_interval", "hybrid_layer_pattern"))
        kinds = [_KINDS.get(each, each) for each in listed]
    known = {"full", "sliding"}
    if family.get("recurrent"):
        known.add("recurrent")
    if family.get("blocks"):
        known |= {"dense", "sparse"}
    if strange := sorted(set(kinds) - known):
        raise UnknownStructure(f"jido has no formula for its {strange[0][:40]!r} layers")
    if family.get("gemma4"):
        kinds[-1] = "full"
    return kinds


def sparse_layers(keys: Keys, layers: int) -> list[bool]:
    """Whether each has routed experts."""
    step = (
        keys.number("decoder_sparse_step", "interleave_moe_layer_step", "moe_layer_interval") or 1
    )
    first = keys.number("first_k_dense_replace", "moe_layer_start_index") or 0
    last = None if keys.get("moe_layer_end_index") == -1 else keys.number("moe_layer_end_index")
    dense, named = keys.numbers("mlp_only_layers"), keys.numbers("moe_layers")
    kinds, often = keys.get("mlp_layer_types"), keys.by_layer("moe_layer_freq", layers)
    if (keys.number(*EXPERTS) or 0) < 2 or keys.get("enable_moe_block") is False:
        return [False] * layers
    if kinds:
        if not isinstance(kinds, list) or len(kinds) != layers:
            raise ValueError("mlp_layer_types is not a list of its layers")
        if any(kind not in ("dense", "sparse") for kind in kinds):
            raise UnknownStructure("jido has no formula for some of its mlp_layer_types")
        return [kind == "sparse" for kind in kinds]
    if named:
        return [n in named for n in range(layers)]
    return [
        first <= n <= (layers if last is None else last)
        and (n + 1) % step == 0
        and n not in dense
        and (often is None or (often[n] > 0 and n % often[n] == 0))
        for n in range(layers)
    ]


class LayerCache(NamedTuple):
    kv_heads: int
    values: int
    window: int | None


def cache_fields(caches: Sequence[LayerCache]) -> dict[str, Any]:
    windows = [cache.window for cache in caches if cache.window]
    return {
        "caches": [CacheGroup(layers=n, **each._asdict()) for each, n in Counter(caches).items()],
        "cached_layers": len(caches),
        "sliding_layers": len(windows),
        "sliding_window": max(windows, default=None),
    }


def down_projections(matrices: Iterable[Down]) -> list[DownProjections]:
    totals: Counter[tuple[int, bool]] = Counter()
    for row_length, parameters, routed in matrices:
        totals[row_length, routed] += parameters
    return [
        DownProjections(row_length=row_length, parameters=parameters, routed=routed)
        for (row_length, routed), parameters in sorted(totals.items())
        if parameters
    ]
