"""A model's parameters, counted from the names and shapes of its tensors."""

import json
import math
import re
import struct
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jido.model_sizes.layer_plan import down_projections
from jido.model_sizes.matrices import Kind, Matrix

Shapes = Mapping[str, Sequence[int]]

_LONGEST_HEADER = 100_000_000
_TOWER = re.compile(r"vision|visual|audio|multi_?modal|mm_projector|patch_merge")
_DRAFT = re.compile(r"(^|\.)mtp(_layers)?\.")
_BUFFER = re.compile(r"\.(attn|attention)\.(masked_)?bias$|inv_freq$|_scale(_inv)?$")
_LAYER = re.compile(r"\.layers\.(\d+)\.")
_TABLE = re.compile(r"(embed_tokens\w*|embed_in|embed_positions|embeddings?|wte|wpe)\.weight$")
_OUTPUT = re.compile(r"(^|\.)(lm_head|embed_out|output|output_layer|head)\.weight$")
_ROUTER = re.compile(r"\.(gate|router(\.\w+)?)\.weight$")
_INDEX = "model.safetensors.index.json"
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


def is_loaded(name: str, layers: int) -> bool:
    """Layers that only draft tokens are left on the disk."""
    layer = _LAYER.search(name)
    late = layer is not None and int(layer[1]) >= layers and not _TOWER.search(name)
    return not (late or _DRAFT.search(name))


def read_safetensors(folder: Path, layers: int) -> Safetensors | None:
    """None unless every part has a sound header. A clone without Git LFS has only pointers."""
    index, names = folder / _INDEX, {"model.safetensors"}
    try:
        if index.is_file():
            names = set(json.loads(index.read_bytes())["weight_map"].values())
        found = {k: v for name in names for k, v in _header(folder / Path(name).name).items()}
        found = {name: each for name, each in found.items() if is_loaded(name, layers)}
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


def indexed_bytes(folder: Path, layers: int) -> int | None:
    """The total that a safetensors index states, unless it takes in layers that are not loaded."""
    try:
        index = json.loads((folder / _INDEX).read_bytes())
        if all(is_loaded(name, layers) for name in index["weight_map"]):
            return int(index["metadata"]["total_size"])
    except (OSError, ValueError, LookupError, TypeError, OverflowError):
        pass
    return None


def _matrices(shapes: Shapes, experts: int | None) -> Iterator[Matrix]:
    kinds: dict[Kind, re.Pattern[str]] = {"table": _TABLE, "output": _OUTPUT, "router": _ROUTER}
    for full_name, shape in shapes.items():
        name = full_name.removeprefix("model.").removesuffix(".weight")
        if len(shape) == 2 and full_name.endswith(".weight"):
            kind = next((kind for kind in kinds if kinds[kind].search(full_name)), None)
            usual: Kind = "routed" if ".experts." in name else "linear"
            yield Matrix(name, shape[0], shape[1], kind or usual)
        elif len(shape) == 3 and shape[0] == experts and "conv" not in name:
            # Checkpoints keep apart the two halves that transformers fuses.
            halves = {name.replace("gate_up_proj", half) for half in ("gate_proj", "up_proj")}
            for half in sorted(halves):
                yield Matrix(half, shape[1] // len(halves), shape[2], "routed", shape[0])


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
        "matrices": list(_matrices(shapes, experts)),
        "parameters": sum(counts.values()),
        "lookup_parameters": lookups,
        "expert_parameters": sum(count for name, count in counts.items() if is_routed(name)),
        "down_projections": down_projections(down),
    }
