"""A config.json's sizes, added up block by block. Most biases and small norms are left out."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from jido.model_sizes import layer_plan
from jido.model_sizes.keys import Keys
from jido.model_sizes.layer_plan import (
    CHOSEN,
    EXPERTS,
    Down,
    Family,
    LayerCache,
    cache_fields,
    down_projections,
)

HEADS = ("num_attention_heads", "n_head", "n_heads")
INNER = ("intermediate_size", "n_inner", "ffn_dim", "ffn_hidden_size")
_KV_HEADS = ("num_key_value_heads", "num_kv_heads", "multi_query_group_num")
_SHARED = (
    "shared_expert_intermediate_size",
    "shared_intermediate_size",
    "moe_shared_expert_intermediate_size",
)


@dataclass(frozen=True)
class _LayerPart:
    parameters: int
    """Without routed experts."""
    cache: LayerCache | None = None
    state: int = 0
    routed: int = 0
    inner: int = 0
    """The feed-forward width that one token meets."""
    down: tuple[Down, ...] = ()


def head_sizes(keys: Keys, width: int) -> dict[str, Any]:
    heads = keys.need(*HEADS)
    kv_heads = keys.number(*_KV_HEADS) or heads
    size = keys.number("attention_head_dim", "head_dim") or width // heads
    latent = None
    if rank := keys.number("kv_lora_rank"):
        rotary = keys.need("qk_rope_head_dim")
        kv_heads, size, latent = heads, keys.need("qk_nope_head_dim") + rotary, rank + rotary
    elif keys.flag("multi_query") and not keys.flag("new_decoder_architecture"):
        kv_heads = 1
    value = keys.need("v_head_dim") if latent else keys.number("v_head_dim") or size
    return {
        "heads": heads,
        "kv_heads": kv_heads,
        "head_size": size,
        "value_size": value,
        "latent_size": latent,
    }


def _attention(keys: Keys, family: Family, width: int, kind: str, borrows: bool) -> _LayerPart:
    heads, kv_heads, size, value, latent = head_sizes(keys, width).values()
    window = layer_plan.window(keys) if kind == "sliding" else None
    count = heads * value * width
    if latent:
        rank, query_rank = keys.need("kv_lora_rank"), keys.number("q_lora_rank")
        count += query_rank * (width + heads * size) if query_rank else width * heads * size
        count += width * latent + heads * rank * (keys.need("qk_nope_head_dim") + value)
        return _LayerPart(count, LayerCache(1, latent, window))
    count += width * heads * size * (2 if family.get("gated") else 1)
    if borrows:
        return _LayerPart(count)
    one_matrix = kind == "full" and keys.flag("attention_k_eq_v")
    count += width * kv_heads * (size if one_matrix else size + value)
    return _LayerPart(count, LayerCache(kv_heads, kv_heads * (size + value), window))


def _mamba2(keys: Keys, width: int) -> _LayerPart:
    heads, size = (
        keys.need("mamba_num_heads", "mamba_n_heads"),
        keys.need("ssm_state_size", "mamba_d_state"),
    )
    if keys.get("mamba_d_head") == "auto":
        inner = keys.need("mamba_expand") * width
    else:
        inner = heads * keys.need("mamba_head_dim", "mamba_d_head")
    kernel = keys.need("conv_kernel", "mamba_d_conv")
    mixed = inner + 2 * keys.need("n_groups", "mamba_n_groups") * size
    count = width * (2 * inner + mixed + heads) + mixed * (kernel + 1) + 3 * heads + inner
    return _LayerPart(count, state=(kernel - 1) * mixed + inner * size)


def _delta(keys: Keys, width: int) -> _LayerPart:
    """A gated delta net."""
    heads, size = keys.need("linear_num_value_heads"), keys.need("linear_key_head_dim")
    inner, kernel = heads * keys.need("linear_value_head_dim"), keys.need("linear_conv_kernel_dim")
    mixed = inner + 2 * keys.need("linear_num_key_heads") * size
    count = width * (2 * inner + mixed + 2 * heads) + mixed * kernel
    return _LayerPart(count, state=(kernel - 1) * mixed + inner * size)


def _inner(keys: Keys, family: Family, width: int) -> int:
    if family.get("matrices") == 2 or not family:
        return keys.number(*INNER) or 4 * width
    return keys.need(*INNER)


def _dense(family: Family, width: int, inner: int) -> _LayerPart:
    count = family.get("matrices", 3) * width * inner
    return _LayerPart(count, inner=inner, down=((inner, width * inner, False),))


def _sparse(keys: Keys, family: Family, width: int) -> _LayerPart:
    experts, matrices = keys.need(*EXPERTS), family.get("matrices", 3)
    narrow = keys.number("moe_intermediate_size") or _inner(keys, family, width)
    copies = keys.number("n_shared_experts", "moe_num_shared_experts") or 0
    shared = keys.number(*_SHARED) or narrow * copies
    if family.get("gemma4"):
        shared = _inner(keys, family, width)
    latent = keys.number("moe_latent_size")
    count = width * (matrices * shared + experts + 2 * (latent or 0))
    matrix = experts * narrow * (latent or width)
    return _LayerPart(
        count,
        routed=matrices * matrix,
        inner=min(experts, keys.need(*CHOSEN)) * narrow + shared,
        down=((narrow, matrix, True), (shared, width * shared, False)),
    )


def _own_keys(keys: Keys, family: Family, kind: str, number: int) -> Keys:
    """With what this layer has in place of the common settings."""
    listed = keys.get("per_layer_config")
    own: dict[str, Any] = {}
    if isinstance(listed, dict):
        for name, settings in listed.items():
            if name.isdecimal() and int(name) == number and isinstance(settings, dict):
                own = settings
    elif listed is not None:
        raise ValueError("per_layer_config is not a JSON object")
    elif kind == "full" and family.get("gemma4"):
        own["head_dim"] = keys.need("global_head_dim")
        if (heads := keys.number("num_global_key_value_heads")) and keys.flag("attention_k_eq_v"):
            own["num_key_value_heads"] = heads
    if kind == "sliding":
        for name in ("num_attention_heads", "num_key_value_heads", "head_dim", "v_head_dim"):
            if value := keys.number(f"swa_{name}"):
                own[name] = value
        # transformers does not save the key, and doubles the heads in its code.
        if keys.text("model_type") == "mimo_v2_flash" and "num_key_value_heads" not in own:
            own["num_key_value_heads"] = 2 * keys.need(*_KV_HEADS)
    return keys.overlaid(own) if own else keys


def _parts(common: Keys, family: Family, layers: int, width: int) -> Iterator[_LayerPart]:
    kinds = layer_plan.layer_kinds(common, family, layers)
    sparse = layer_plan.sparse_layers(common, layers)
    borrowing = (common.number("num_kv_shared_layers") or 0) if family.get("gemma4") else 0
    for number, kind in enumerate(kinds):
        keys, borrows = _own_keys(common, family, kind, number), number >= layers - borrowing
        if kind == "recurrent":
            yield _mamba2(keys, width) if family["recurrent"] == "mamba2" else _delta(keys, width)
        elif kind in ("full", "sliding"):
            yield _attention(keys, family, width, kind, borrows)
        if family.get("blocks") and kind not in ("dense", "sparse"):
            continue
        if kind == "sparse" or (sparse[number] and not family.get("blocks")):
            yield _sparse(keys, family, width)
            continue
        # Llama 4 and Granite name the width of their dense layers apart.
        inner = keys.number("intermediate_size_mlp") or _inner(keys, family, width)
        if keys.text("model_type") == "granitemoehybrid":
            inner = keys.need("shared_intermediate_size")
        yield _dense(
            family, width, inner * (2 if borrows and keys.flag("use_double_wide_mlp") else 1)
        )


def sizes(keys: Keys, family: Family, outline: dict[str, Any]) -> dict[str, Any]:
    """The fields of a geometry beyond its `outline`."""
    layers, width, vocabulary = outline["layers"], outline["width"], outline["vocabulary"]
    # A model without dense layers still names their width.
    keys.asked.update((*INNER, "intermediate_size_mlp"))
    parts = list(_parts(keys, family, layers, width))
    rows = 0 if keys.flag("tie_word_embeddings") else vocabulary
    positions = (outline["max_context"] or 0) if family.get("positions") else 0
    lookups = width * (rows + positions)
    # Each block has a norm before it, as has the output layer.
    count = sum(part.parameters + width for part in parts) + width * (vocabulary + 1)
    if family.get("gemma4"):
        extra = keys.number("hidden_size_per_layer_input") or 0
        lookups += layers * extra * (keys.number("vocab_size_per_layer_input") or 0)
        count += 3 * layers * extra * width
    routed = sum(part.routed for part in parts)
    return {
        "parameters": count + lookups + routed,
        "lookup_parameters": lookups,
        "expert_parameters": routed,
        "feed_forward": max(parts, key=lambda part: (part.routed, part.inner)).inner or width,
        **head_sizes(keys, width),
        **cache_fields([part.cache for part in parts if part.cache]),
        "state_values": sum(part.state for part in parts),
        "down_projections": down_projections(each for part in parts for each in part.down),
    }
