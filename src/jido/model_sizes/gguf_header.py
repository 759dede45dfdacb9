"""A GGUF's header as a geometry. The gguf package's reader takes seconds over a vocabulary."""

import math
import os
import re
import struct
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from jido import tables
from jido.model_sizes.keys import Keys
from jido.model_sizes.layer_plan import LayerCache, cache_fields, down_projections
from jido.schema.geometry import Geometry

_PART = re.compile(r"-\d{5}(-of-(\d{5})\.gguf)$", re.IGNORECASE)
_TABLES = ("position_embd.weight", "per_layer_token_embd.weight")
_SCALARS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q"}
_SCALARS[12] = "d"
_STRING, _ARRAY = 8, 9
_LONGEST_KEPT = 4096


@dataclass(frozen=True)
class _Tensor:
    name: str
    shape: tuple[int, ...]
    type: str
    size_bytes: int

    @property
    def values(self) -> int:
        return math.prod(self.shape)


class _Cursor:
    """Reads the file in place: mapping a whole model would not fit under `ulimit -v`."""

    def __init__(self, file: BinaryIO) -> None:
        self.file, self.size = file, os.fstat(file.fileno()).st_size
        # A version read in the wrong byte order has its low half empty.
        self.order = ">" if file.read(2) == b"\0\0" else "<"
        file.seek(4)

    def take(self, code: str) -> tuple[Any, ...]:
        return struct.unpack(self.order + code, self.file.read(struct.calcsize(self.order + code)))

    def skip(self, count: int) -> None:
        if count > self.size:
            raise ValueError("it is cut short or damaged")
        self.file.seek(count, os.SEEK_CUR)

    def string(self) -> str:
        (length,) = self.take("Q")
        kept = self.file.read(min(length, _LONGEST_KEPT))
        self.skip(length - len(kept))
        return kept.decode(errors="replace")

    def value(self, kind: int) -> Any:
        if kind == _STRING:
            return self.string()
        if kind == _ARRAY:
            return self._array(*self.take("IQ"))
        if kind not in _SCALARS:
            raise ValueError("its header is damaged")
        return self.take(_SCALARS[kind])[0]

    def _array(self, kind: int, count: int) -> list[Any] | None:
        """None for the tokenizer's long lists, which are stepped over."""
        if count > self.size - self.file.tell():
            raise ValueError("it is cut short or damaged")
        if count <= _LONGEST_KEPT:
            return [self.value(kind) for _ in range(count)]
        if kind in _SCALARS:
            self.skip(count * struct.calcsize(_SCALARS[kind]))
        elif kind == _STRING:
            for _ in range(count):
                self.skip(*self.take("Q"))
        else:
            raise ValueError("its header is damaged")
        return None


def _read_header(path: Path) -> tuple[dict[str, Any], list[_Tensor]]:
    with path.open("rb") as file:
        if file.read(4) != b"GGUF":
            raise ValueError("it does not begin with GGUF")
        return _parse(_Cursor(file))


def _parse(cursor: _Cursor) -> tuple[dict[str, Any], list[_Tensor]]:
    from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

    version, tensor_count, key_count = cursor.take("IQQ")
    if version not in (2, 3):
        raise ValueError(f"it is of version {version}, and jido reads 2 and 3")
    if tensor_count + key_count > 10**6:
        raise ValueError("its header is damaged")
    keys = {cursor.string(): cursor.value(*cursor.take("I")) for _ in range(key_count)}
    tensors, end = [], 0
    for _ in range(tensor_count):
        name, (rank,) = cursor.string(), cursor.take("I")
        if not 1 <= rank <= 4:
            raise ValueError("its header is damaged")
        *shape, kind, offset = cursor.take(f"{rank}QIQ")
        if kind not in GGML_QUANT_SIZES:
            raise ValueError(f"tensor type {kind} is newer than the gguf package; upgrade that")
        block, block_bytes = GGML_QUANT_SIZES[kind]
        size = math.prod(shape) * block_bytes // block
        tensors.append(_Tensor(name, tuple(shape), GGMLQuantizationType(kind).name, size))
        end = max(end, offset + size)
    if cursor.file.tell() + end > cursor.size:
        raise ValueError("it is cut short; download it again")
    return keys, tensors


def _whole(path: Path) -> tuple[dict[str, Any], list[_Tensor]]:
    keys, tensors = _read_header(path)
    count = Keys(keys).number("split.count") or 1
    if count == 1:
        return keys, tensors
    if not (named := _PART.search(path.name)) or int(named[2]) != count:
        raise ValueError(f"it is one of {count} parts, and not named as llama-gguf-split does")
    stem = path.name[: named.start()]
    parts = [_read_header(path.with_name(f"{stem}-{n + 1:05}{named[1]}")) for n in range(count)]
    return parts[0][0], [tensor for _, held in parts for tensor in held]


def _quantization(keys: Keys, tensors: list[_Tensor]) -> str:
    from gguf import LlamaFileType

    names = {kind.value: kind.name.partition("_")[2] for kind in LlamaFileType}
    if named := names.get(keys.number("general.file_type")):  # type: ignore[arg-type]
        return named
    shares: Counter[str] = Counter()
    for tensor in tensors:
        shares[tensor.type] += tensor.values
    return shares.most_common(1)[0][0]


def _windows(keys: Keys, architecture: str, layers: int) -> list[int | None]:
    """Where the file is silent, llama.cpp has the pattern in its code, or keeps the whole cache."""
    families = tables.load("families")
    window = keys.number("attention.sliding_window")
    if window is None:
        window = families["gguf_window"].get(architecture)
    if not window or architecture in families["llama_cpp"]["ignores_window"]:
        return [None] * layers
    pattern = keys.numbers("attention.sliding_window_pattern")
    if len(pattern) > 1:
        slides = keys.by_layer("attention.sliding_window_pattern", layers) or []
        return [window if each else None for each in slides]
    period = pattern[0] if pattern else families["gguf_period"].get(architecture)
    return [window if period and (n + 1) % period else None for n in range(layers)]


def _layer_state(keys: Keys, width: int, heads: int) -> int:
    """Source: n_embd_r and n_embd_s in llama.cpp's src/llama-hparams.cpp."""
    if size := keys.number("wkv.head_size"):
        return width * (size + (keys.number("token_shift_count") or 2))
    if kept := keys.number("shortconv.l_cache"):
        return width * (kept - 1)
    past = max((keys.number("ssm.conv_kernel") or 0) - 1, 0)
    if size := keys.number("kda.head_dim"):
        return heads * size * (3 * past + size)
    inner, size = keys.number("ssm.inner_size") or 0, keys.number("ssm.state_size") or 0
    return past * (inner + 2 * (keys.number("ssm.group_count") or 0) * size) + inner * size


def _memory(keys: Keys, architecture: str, layers: int, width: int) -> tuple[list[LayerCache], int]:
    """Each layer's cache, and the values of all recurrent state."""
    heads = keys.by_layer("attention.head_count", layers) or [0] * layers
    kv_heads = keys.by_layer("attention.head_count_kv", layers) or heads
    inner = keys.by_layer("feed_forward_length", layers) or [0] * layers
    interval = keys.number("full_attention_interval") or 1
    windows, state = _windows(keys, architecture, layers), _layer_state(keys, width, max(heads))
    # The last layers may only draft tokens, or read the caches of earlier ones.
    own = layers - (keys.number("nextn_predict_layers") or 0)
    borrowing = keys.number("attention.shared_kv_layers") or 0
    usual = width // max(heads) if max(heads) else 0
    caches, recurrent = [], 0
    for n in range(own - borrowing):
        attends = heads[n] and kv_heads[n] and (n + 1) % interval == 0
        if not attends or keys.number("wkv.head_size"):
            # In Nemotron-H a layer is one block, and may be a feed-forward one.
            recurrent += not (architecture.startswith("nemotron_h") and inner[n])
            continue
        recurrent += architecture == "falcon-h1"
        suffix = "_swa" if windows[n] else ""
        key, value = (
            keys.number(f"attention.{part}_length{suffix}", f"attention.{part}_length") or usual
            for part in ("key", "value")
        )
        # Files from before llama.cpp had latent attention name its rank, but cache every head.
        if keys.number("attention.key_length_mla"):
            caches.append(LayerCache(1, key, windows[n]))
        else:
            caches.append(LayerCache(kv_heads[n], kv_heads[n] * (key + value), windows[n]))
    return caches, recurrent * state


def describe(path: Path) -> Geometry:
    everything, tensors = _whole(path)
    architecture = Keys(everything).text("general.architecture") or ""
    keys = Keys({name.removeprefix(f"{architecture}."): v for name, v in everything.items()})
    by_name = {tensor.name: tensor for tensor in tensors}
    if "token_embd.weight" not in by_name:
        raise ValueError("it has no token embeddings: it is an adapter, a projector or the like")
    layers, width = keys.layers("block_count"), keys.need("embedding_length")
    heads = keys.number("attention.head_count") or 0
    usual = width // heads if heads else 0
    head_size = keys.number("attention.key_length_mla", "attention.key_length") or usual
    latent = keys.number("attention.key_length_mla") and keys.need("attention.key_length")

    looked_up = (*_TABLES, "token_embd.weight") if "output.weight" in by_name else _TABLES
    lookups = [by_name[name] for name in looked_up if name in by_name]
    routed = [tensor for tensor in tensors if "_exps." in tensor.name]
    experts = keys.need("expert_count") if routed else None
    chosen = min(keys.need("expert_used_count"), experts) if experts else None
    parameters = sum(tensor.values for tensor in tensors)
    expert_parameters = sum(tensor.values for tensor in routed)
    idle = expert_parameters * (experts - chosen) // experts if experts and chosen else 0
    inner = keys.number("feed_forward_length") or 4 * width
    if chosen:
        inner = chosen * (keys.number("expert_feed_forward_length") or inner)
    caches, state = _memory(keys, architecture, layers, width)
    down = [
        (t.shape[0], t.values, "_exps." in t.name)
        for t in tensors
        if ".ffn_down" in t.name and len(t.shape) > 1 and t.name.endswith(".weight")
    ]
    return Geometry(
        architecture=architecture,
        counted="tensors",
        parameters=parameters,
        active_parameters=parameters - idle,
        lookup_parameters=sum(tensor.values for tensor in lookups),
        expert_parameters=expert_parameters,
        experts=experts,
        active_experts=chosen,
        layers=layers,
        width=width,
        feed_forward=inner,
        vocabulary=by_name["token_embd.weight"].shape[-1],
        heads=heads,
        kv_heads=keys.number("attention.head_count_kv") or heads,
        head_size=head_size,
        value_size=keys.number("attention.value_length_mla", "attention.value_length") or usual,
        latent_size=latent or None,
        **cache_fields(caches),
        state_values=state,
        down_projections=down_projections(down),
        max_context=keys.number("context_length") or None,
        quantization=_quantization(keys, tensors),
        tensor_bytes=sum(tensor.size_bytes for tensor in tensors),
        lookup_bytes=sum(tensor.size_bytes for tensor in lookups),
        expert_bytes=sum(tensor.size_bytes for tensor in routed),
    )
