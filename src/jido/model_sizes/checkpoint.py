"""A model's parameters, counted from the names and shapes of its tensors."""

import json
import math
import re
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jido.model_sizes.layer_plan import down_projections

Shapes = Mapping[str, Sequence[int]]

_LONGEST_HEADER = 100_000_000
_TOWER = re.compile(r"vision|visual|audio|multi_?modal|mm_projector|patch_merge")
_DRAFT = re.compile(r"(^|\.)mtp(_layers)?\.")
_BUFFER = re.compile(r"\.(attn|attention)\.(masked_)?bias$|inv_freq$|_scale(_inv)?$")
_LAYER = re.compile(r"\.layers\.(\d+)\.")
_TABLE = re.compile(r"(embed_tokens\w*|embed_in|embed_positions|embeddings?|wte|wpe)\.weight$")
_OUTPUT = re.compile(r"(^|\.)(lm_head|embed_out|output|output_layer|head)\.weight$")
_DOWN = re.compile(r"\.(down_proj|w2|fc2|dense_4h_to_h|output_linear)(\.weight)?$")


@dataclass(frozen=True)
class Safetensors:
    shapes: Shapes
    """Of the language model."""
    tower_parameters: int
    size_bytes: int
    packed: bool
    """Several weights share an integer, so the shapes do not count them."""


def _header(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        (length,) = struct.unpack("<Q", file.read(8))
        if length > _LONGEST_HEADER:
            raise ValueError("no header is so long")
        header: dict[str, Any] = json.loads(file.read(length))
    header.pop("__metadata__", None)
    return header


def _is_loaded(name: str, layers: int) -> bool:
    """Layers that only draft tokens are left on the disk."""
    layer = _LAYER.search(name)
    late = layer is not None and int(layer[1]) >= layers and not _TOWER.search(name)
    return not (late or _DRAFT.search(name))


def read_safetensors(folder: Path, layers: int) -> Safetensors | None:
    """None unless every part has a sound header. A clone without Git LFS has only pointers."""
    index, names = folder / "model.safetensors.index.json", {"model.safetensors"}
    try:
        if index.is_file():
            names = set(json.loads(index.read_bytes())["weight_map"].values())
        found = {k: v for name in names for k, v in _header(folder / Path(name).name).items()}
        found = {name: each for name, each in found.items() if _is_loaded(name, layers)}
        shapes = {k: list(map(int, v["shape"])) for k, v in found.items() if not _BUFFER.search(k)}
        size = sum(int(v["data_offsets"][1]) - int(v["data_offsets"][0]) for v in found.values())
        packed = any(found[name]["dtype"] in ("U8", "I8", "U32", "I32") for name in shapes)
    except (OSError, ValueError, LookupError, TypeError, AttributeError, struct.error):
        return None
    own = {name: shape for name, shape in shapes.items() if not _TOWER.search(name)}
    numbers = {int(layer[1]) for name in own if (layer := _LAYER.search(name))}
    if not any(map(_TABLE.search, own)) or 0 < len(numbers) < layers:
        return None
    towers = sum(math.prod(shape) for name, shape in shapes.items() if name not in own)
    return Safetensors(own, towers, size, packed)


def sizes(
    shapes: Shapes, outline: dict[str, Any], experts: int | None, tied: bool
) -> dict[str, Any]:
    def is_routed(name: str) -> bool:
        stacked = len(shapes[name]) == 3 and shapes[name][0] == experts and "conv" not in name
        return ".experts." in name or stacked

    width = outline["width"]
    counts = {k: math.prod(v) for k, v in shapes.items() if not (tied and _OUTPUT.search(k))}
    lookups = sum(count for name, count in counts.items() if _TABLE.search(name))
    if not any(map(_OUTPUT.search, counts)):
        lookups = max(lookups - outline["vocabulary"] * width, 0)
    # Some families store their experts transposed.
    down = [
        (shape[-2] if shape[-1] == width else shape[-1], counts[name], is_routed(name))
        for name, shape in shapes.items()
        if _DOWN.search(name) and len(shape) > 1
    ]
    return {
        "parameters": sum(counts.values()),
        "lookup_parameters": lookups,
        "expert_parameters": sum(count for name, count in counts.items() if is_routed(name)),
        "down_projections": down_projections(down),
    }
