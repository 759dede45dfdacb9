"""A config.json's sizes, added up block by block. Most biases and small norms are left out."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from jido.model_sizes import layer_plan
from jido.model_sizes.keys import Keys
from jido.model_sizes.layer_plan import (
    CHOSEN,
    EXPERTS,
    Family,
    LayerCache,
    cache_fields,
    down_projections,
)
from jido.model_sizes.matrices import Kind, Matrix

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
    matrices: list[Matrix]
    cache: LayerCache | None = None
    state: int = 0
    inner: int = 0
    """The feed-forward width that one token meets."""
    others: int = 0
    """The parameters outside its matrices."""


def _block(name: str, **shapes: tuple[int, int]) -> list[Matrix]:
    return [Matrix(f"{name}.{own}", *shape) for own, shape in shapes.items() if all(shape)]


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
    shapes = {"o_proj": (width, heads * value)}
    if latent:
        rank = keys.need("kv_lora_rank")
        if query_rank := keys.number("q_lora_rank"):
            shapes |= {"q_a_proj": (query_rank, width), "q_b_proj": (heads * size, query_rank)}
        else:
            shapes["q_proj"] = heads * size, width
        shapes["kv_a_proj_with_mqa"] = latent, width
        shapes["kv_b_proj"] = heads * (keys.need("qk_nope_head_dim") + value), rank
        return _LayerPart(_block("self_attn", **shapes), LayerCache(1, latent, window))
    shapes["q_proj"] = heads * size * (2 if family.get("gated") else 1), width
    if borrows:
        return _LayerPart(_block("self_attn", **shapes))
    shapes["k_proj"] = kv_heads * size, width
    if not (kind == "full" and keys.flag("attention_k_eq_v")):
        shapes["v_proj"] = kv_heads * value, width
    cache = LayerCache(kv_heads, kv_heads * (size + value), window)
    return _LayerPart(_block("self_attn", **shapes), cache)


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
    return _LayerPart(
        _block("mamba", in_proj=(inner + mixed + heads, width), out_proj=(width, inner)),
        state=(kernel - 1) * mixed + inner * size,
        others=mixed * (kernel + 1) + 3 * heads + inner,
    )


def _delta(keys: Keys, width: int) -> _LayerPart:
    """A gated delta net."""
    heads, size = keys.need("linear_num_value_heads"), keys.need("linear_key_head_dim")
    inner, kernel = heads * keys.need("linear_value_head_dim"), keys.need("linear_conv_kernel_dim")
    mixed = inner + 2 * keys.need("linear_num_key_heads") * size
    matrices = _block(
        "linear_attn",
        in_proj_qkv=(mixed, width),
        in_proj_z=(inner, width),
        in_proj_b=(heads, width),
        in_proj_a=(heads, width),
        out_proj=(width, inner),
    )
    return _LayerPart(matrices, state=(kernel - 1) * mixed + inner * size, others=mixed * kernel)


def _inner(keys: Keys, family: Family, width: int) -> int:
    if family.get("matrices") == 2 or not family:
        return keys.number(*INNER) or 4 * width
    return keys.need(*INNER)


def _feed_forward(name: str, family: Family, width: int, inner: int) -> list[Matrix]:
    gate = inner if family.get("matrices", 3) == 3 else 0
    return _block(name, gate_proj=(gate, width), up_proj=(inner, width), down_proj=(width, inner))


def _sparse(keys: Keys, family: Family, width: int) -> _LayerPart:
    experts = keys.need(*EXPERTS)
    narrow = keys.number("moe_intermediate_size") or _inner(keys, family, width)
    copies = keys.number("n_shared_experts", "moe_num_shared_experts") or 0
    shared = keys.number(*_SHARED) or narrow * copies
    if family.get("gemma4"):
        shared = _inner(keys, family, width)
    latent = keys.number("moe_latent_size") or 0
    expert = _feed_forward("mlp.experts", family, latent or width, narrow)
    matrices = [
        Matrix("mlp.gate", experts, width, "router"),
        *(replace(each, kind="routed", copies=experts) for each in expert),
        *_feed_forward("mlp.shared_experts", family, width, shared),
        *_block("mlp", fc1_latent_proj=(latent, width), fc2_latent_proj=(width, latent)),
    ]
    return _LayerPart(matrices, inner=min(experts, keys.need(*CHOSEN)) * narrow + shared)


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


def _parts(
    common: Keys, family: Family, layers: int, width: int
) -> Iterator[tuple[int, _LayerPart]]:
    """Each block, with the number of its layer."""
    kinds = layer_plan.layer_kinds(common, family, layers)
    sparse = layer_plan.sparse_layers(common, layers)
    borrowing = (common.number("num_kv_shared_layers") or 0) if family.get("gemma4") else 0
    for number, kind in enumerate(kinds):
        keys, borrows = _own_keys(common, family, kind, number), number >= layers - borrowing
        if kind == "recurrent":
            yield number, (_mamba2 if family["recurrent"] == "mamba2" else _delta)(keys, width)
        elif kind in ("full", "sliding"):
            yield number, _attention(keys, family, width, kind, borrows)
        if family.get("blocks") and kind not in ("dense", "sparse"):
            continue
        if kind == "sparse" or (sparse[number] and not family.get("blocks")):
            yield number, _sparse(keys, family, width)
            continue
        # Llama 4 and Granite name the width of their dense layers apart.
        inner = keys.number("intermediate_size_mlp") or _inner(keys, family, width)
        if keys.text("model_type") == "granitemoehybrid":
            inner = keys.need("shared_intermediate_size")
        inner *= 2 if borrows and keys.flag("use_double_wide_mlp") else 1
        yield number, _LayerPart(_feed_forward("mlp", family, width, inner), inner=inner)


def _outside_blocks(keys: Keys, family: Family, outline: dict[str, Any]) -> Iterator[Matrix]:
    layers, width, vocabulary = outline["layers"], outline["width"], outline["vocabulary"]
    yield Matrix("embed_tokens", vocabulary, width, "table")
    if not keys.flag("tie_word_embeddings"):
        yield Matrix("lm_head", vocabulary, width, "output")
    if family.get("positions"):
        yield Matrix("embed_positions", outline["max_context"] or 0, width, "table")
    if family.get("gemma4"):
        extra = keys.number("hidden_size_per_layer_input") or 0
        rows = keys.number("vocab_size_per_layer_input") or 0
        yield Matrix("embed_tokens_per_layer", rows, layers * extra, "table")
        yield Matrix("per_layer_model_projection", layers * extra, width)
        for number in range(layers):
            yield Matrix(f"layers.{number}.per_layer_input_gate", extra, width)
            yield Matrix(f"layers.{number}.per_layer_projection", width, extra)


def sizes(keys: Keys, family: Family, outline: dict[str, Any]) -> dict[str, Any]:
    """The fields of a geometry beyond its `outline`, and its `matrices`."""
    width = outline["width"]
    # A model without dense layers still names their width.
    keys.asked.update((*INNER, "intermediate_size_mlp"))
    matrices, parts = list(_outside_blocks(keys, family, outline)), []
    for number, part in _parts(keys, family, outline["layers"], width):
        parts.append(part)
        matrices += [replace(each, name=f"layers.{number}.{each.name}") for each in part.matrices]
    # Each block has a norm before it, as has the output layer.
    others = sum(part.others + width for part in parts) + width
    tied = outline["vocabulary"] * width if keys.flag("tie_word_embeddings") else 0
    widest = max(parts, key=lambda part: (_count(part.matrices, "routed"), part.inner))
    return {
        "matrices": matrices,
        "parameters": sum(each.parameters for each in matrices) + others,
        "lookup_parameters": _count(matrices, "table") - tied,
        "expert_parameters": _count(matrices, "routed"),
        "feed_forward": widest.inner or width,
        **head_sizes(keys, width),
        **cache_fields([part.cache for part in parts if part.cache]),
        "state_values": sum(part.state for part in parts),
        "down_projections": down_projections(
            (each.columns, each.parameters, each.kind == "routed")
            for each in matrices
            if each.name.endswith(".down_proj")
        ),
    }


def _count(matrices: list[Matrix], kind: Kind) -> int:
    return sum(each.parameters for each in matrices if each.kind == kind)
