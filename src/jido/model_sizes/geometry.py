"""A model's dimensions, from a GGUF's header or a Hugging Face config.json.

A config.json is sized by its family's formula, its tensors or transformers, or else refused.
"""

import json
import re
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from jido import tables
from jido.config.values import read_file
from jido.errors import UsageError
from jido.model_sizes import (
    checkpoint,
    formula,
    gguf_header,
    layer_plan,
    meta_device,
    quantized,
    schemes,
    towers,
)
from jido.model_sizes.keys import Keys, UnknownStructure
from jido.schema.geometry import Geometry

_DTYPES = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32"}
_TEXT_PARTS = ("text_config", "llm_config")
_SAME_BYTES = 0.03
_GENERATES = re.compile("CausalLM|LMHead|ConditionalGeneration")
_LAYERS = ("num_hidden_layers", "n_layer", "num_layers", "n_layers")
_STRUCTURE = re.compile(
    r"expert|moe|mamba|ssm|linear_|conv_|lora_rank|^index_|compress|sparse|shared|swa_|kv_|ffn"
    r"|intermediate|head_dim|_heads|hybrid|recurrent|latent|block_(conf|type)|_type_list"
    r"|layer_(type|pattern|period|ind|ids)|attn_layer|attention_layer|_per_layer|proj_dim"
)
_NO_SIZE = re.compile(
    r"loss|coef|eps|dropout|scal(e|ing)|norm|_act|dtype|bias|^mtp_|mtp_|chunk_size|capacity|gate$"
    r"|gating|rout(er|ing)|theta|_dt_|expand$|qk_head_dim|rotary|activation|parallel|_impl"
)


def _language_part(config: dict[str, Any]) -> dict[str, Any]:
    classes = str(config.get("architectures") or "CausalLM")
    inner = next((config[key] for key in _TEXT_PARTS if config.get(key)), config)
    known = str(config.get("model_type")) in tables.load("families")["config"]
    if config.get("is_encoder_decoder") or not (known or _GENERATES.search(classes)):
        raise ValueError("it is not a decoder that generates text")
    if not isinstance(inner, dict):
        raise ValueError("its text_config is not a JSON object")
    # Whether the tables are tied may be said outside the text part only.
    outer = {key: config[key] for key in ("tie_word_embeddings",) if key in config}
    return outer | inner


def _outline(keys: Keys) -> dict[str, Any]:
    listed = layer_plan.listed_kinds(keys)
    counted = (
        keys.overlaid({_LAYERS[-1]: len(listed)}) if listed and not keys.number(*_LAYERS) else keys
    )
    longest = keys.number("max_position_embeddings", "n_positions", "max_seq_len", "seq_length")
    return {
        "layers": counted.layers(*_LAYERS),
        "width": keys.need("hidden_size", "n_embd", "n_embed", "d_model"),
        "vocabulary": keys.need("vocab_size", "padded_vocab_size"),
        "max_context": longest or None,
    }


def _unread(keys: Keys, text: dict[str, Any], family: layer_plan.Family) -> list[str]:
    """The settings that look like structure, and that no formula has asked for."""
    if text.get("word_embed_proj_dim") == text.get("hidden_size"):
        keys.asked.add("word_embed_proj_dim")
    return [
        name
        for name, value in text.items()
        if value and value is not True and name not in keys.asked
        # Other text names a method, and no size.
        if not isinstance(value, str) or "pattern" in name
        if _STRUCTURE.search(name) and not _NO_SIZE.search(name)
        if name not in family.get("ignores", ())
    ]


def _by_formula(
    keys: Keys, text: dict[str, Any], family: layer_plan.Family | None, has_tensors: bool
) -> dict[str, Any]:
    """With tensors to count, a decoder of any family will do, so long as its cache is plain."""
    outline = _outline(keys)
    unknown = UnknownStructure(
        f"jido has no formula for the family {str(text.get('model_type'))[:40]!r}"
    )
    try:
        fields = outline | formula.sizes(keys, family or {}, outline)
    except ValueError as error:
        if family is None:
            raise unknown from error
        raise
    if strange := _unread(keys, text, family or {}):
        raise UnknownStructure(f"jido has no formula for its {', '.join(strange[:3])[:120]}")
    slides = layer_plan.window(keys) and keys.get("use_sliding_window") is not False
    if family is None and (not has_tensors or (slides and not fields["sliding_layers"])):
        raise unknown
    return fields


def _by_transformers(config: dict[str, Any], unread: list[str]) -> tuple[Keys, dict[str, Any]]:
    built = meta_device.build(config)
    if ignored := [name for name in unread if name in built["unused"]]:
        raise UnknownStructure(f"transformers does not read {ignored[0][:40]}")
    keys = Keys(built["settings"])
    outline = _outline(keys)
    counts = checkpoint.sizes(
        built["shapes"], outline, keys.number(*layer_plan.EXPERTS), tied=False
    )
    return keys, outline | counts | meta_device.sizes(built, keys, outline["width"])


def _experts(keys: Keys, fields: dict[str, Any]) -> dict[str, Any]:
    routed = fields["expert_parameters"]
    if not routed:
        return {"active_parameters": fields["parameters"]}
    experts = keys.need(*layer_plan.EXPERTS)
    chosen = min(experts, keys.need(*layer_plan.CHOSEN))
    active = fields["parameters"] - routed + routed * chosen // experts
    return {"active_parameters": active, "experts": experts, "active_experts": chosen}


def _indexed_bytes(folder: Path | None, fields: dict[str, Any]) -> int | None:
    total = checkpoint.indexed_bytes(folder, fields["layers"]) if folder else None
    # Some quantisers copy the original's index, or count two bytes for each fp8 weight.
    count = fields["parameters"] + fields["tower_parameters"]
    return total if total and count / 8 < total < 1.95 * count else None


def _published_bytes(
    estimate: Callable[[], dict[str, int]], in_files: int | None, in_index: int | None
) -> dict[str, int]:
    """The files' size wins, and an index's unless the estimate contradicts it."""
    if (stated := in_files or in_index) is None:
        return estimate()
    try:
        parts = estimate()
    except (UnknownStructure, ValueError):
        return {"checkpoint_bytes": stated}
    if abs(parts["checkpoint_bytes"] / stated - 1) < _SAME_BYTES:
        return parts | {"checkpoint_bytes": stated}
    if not in_files:  # It may have been copied from an original that was quantised too.
        by_settings = parts["checkpoint_bytes"] / 1e9
        raise UnknownStructure(
            f"its index states {stated / 1e9:.3g} GB where its settings give {by_settings:.3g} GB"
        )
    return {"checkpoint_bytes": stated}


def _describe(config: dict[str, Any], folder: Path | None, with_bytes: bool) -> Geometry:
    """`folder` may hold the model's safetensors."""
    text = _language_part(config)
    architecture = Keys(text).text("model_type")
    family = tables.load("families")["config"].get(architecture)
    keys = Keys({**(family or {}).get("defaults", {}), **text})
    outline, section = _outline(keys), quantized.section_of(config, text, folder)
    quantization = schemes.method_of(section) if section else None
    stored = checkpoint.read_safetensors(folder, outline["layers"]) if folder else None
    shapes = stored.shapes if stored and not (quantization or stored.packed) else None
    try:
        fields = _by_formula(keys, text, family, shapes is not None)
        fields["counted"] = "formula"
        if shapes:
            experts, tied = keys.number(*layer_plan.EXPERTS), keys.flag("tie_word_embeddings")
            fields |= checkpoint.sizes(shapes, outline, experts, tied) | {"counted": "tensors"}
    except UnknownStructure as unknown:
        try:
            keys, fields = _by_transformers(config, _unread(keys, text, family or {}))
        except UnknownStructure as unbuilt:
            raise UnknownStructure(
                f"{unknown}, and {unbuilt}.\nA GGUF of the model would settle it, or a "
                "transformers that can build it, or for a plain decoder its folder of safetensors. "
                "For a rough answer give its size, such as 30B-A3B."
            ) from unbuilt
        fields["counted"], family = "tensors", None  # Its matrices have their own names already.
    matrices, encoders = fields.pop("matrices"), towers.count(config, fields["width"])
    if stored and not stored.packed:
        fields["tower_parameters"] = stored.tower_parameters
    elif encoders and encoders.is_known and encoders.parameters:
        fields["tower_parameters"] = encoders.parameters
    else:
        fields["tower_parameters"] = stored.tower_parameters if stored else 0
        if not stored and any(map(config.get, (*_TEXT_PARTS, "vision_config"))):
            fields["counted"] = "roughly"  # The towers for images and sound are left out.
    if stored:
        fields["checkpoint_bytes"] = stored.size_bytes
        if stored.packed and stored.size_bytes < 1.5 * fields["parameters"]:
            quantization = quantization or "quantized"
    if section and with_bytes:
        estimate = partial(quantized.sizes, section, matrices, family or {}, fields, encoders)
        try:
            in_files = stored.size_bytes if stored else None
            fields |= _published_bytes(estimate, in_files, _indexed_bytes(folder, fields))
        except (UnknownStructure, ValueError) as cause:
            raise UnknownStructure(
                f"its weights are {quantization!s:.40}, and {cause}.\nGive its folder with the "
                "safetensors, or the config.json of the original model."
            ) from cause
    return Geometry(
        architecture=architecture,
        **fields,
        **_experts(keys, fields),
        dtype=_DTYPES.get(Keys({**text, **config}).text("dtype", "torch_dtype") or ""),
        quantization=quantization,
    )


@contextmanager
def _reading(path: Path, what: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UsageError(f"cannot read {error.filename or path}: {error.strerror}.") from error
    except ValidationError as error:
        first = error.errors()[0]
        cause = f"{first['loc'][0]} is {str(first['input'])[:40]}"
        raise UsageError(f"cannot use {path} as {what}: {cause}.") from error
    except (struct.error, OverflowError, RecursionError) as error:
        raise UsageError(f"cannot use {path} as {what}: it is cut short or damaged.") from error
    except UnknownStructure as error:
        raise UsageError(f"cannot size {path}: {error}") from error
    except ValueError as error:
        raise UsageError(f"cannot use {path} as {what}: {error}.") from error


def read_gguf(path: Path) -> Geometry:
    """`path` may be any one part of a split model."""
    with _reading(path, "a GGUF language model"):
        return gguf_header.describe(path)


def read_config(path: Path, with_bytes: bool = True) -> Geometry:
    """Without `with_bytes`, a quantised checkpoint is neither sized nor refused."""
    content = read_file(path, "configuration")
    with _reading(path, "a language model's config.json"):
        try:
            config = json.loads(content)
        except ValueError as error:
            raise ValueError(f"it is not JSON ({error})") from error
        if not isinstance(config, dict):
            raise ValueError("it is not a JSON object")
        return _describe(config, path.parent if path.name == "config.json" else None, with_bytes)
