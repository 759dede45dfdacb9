"""The parameters of a model's encoders for images and sound, from its config.json."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from jido import tables
from jido.model_sizes.keys import Keys

_SECTIONS = ("vision_config", "audio_config")
_WIDTH = ("embed_dim", "hidden_size", "vt_hidden_size", "d_model", "width")
_DEPTH = ("depth", "num_hidden_layers", "vt_num_hidden_layers", "encoder_layers", "layers")
_INNER = ("intermediate_size", "vt_intermediate_size", "encoder_ffn_dim")


class Towers(NamedTuple):
    parameters: int
    is_known: bool
    """False if one is of an unknown family, and was counted as a plain transformer."""


def _tower(keys: Keys, family: Mapping[str, Any], text_width: int) -> int:
    width = keys.need(*_WIDTH)
    inner = keys.number(*_INNER) or 4 * width
    count: int = keys.need(*_DEPTH) * width * (4 * width + family.get("matrices", 2) * inner)
    if family.get("merges"):
        merged = width * (keys.number("spatial_merge_size") or 2) ** 2
        mergers = 1 + len(keys.numbers("deepstack_visual_indexes"))
        return count + mergers * merged * (merged + text_width)
    return count + width * (text_width + 2 * (keys.number("position_embedding_size") or 0))


def count(config: Mapping[str, Any], text_width: int) -> Towers | None:
    """None if the config has an encoder without its sizes."""
    families, total, is_known = tables.load("families")["towers"], 0, True
    for section in filter(None, map(config.get, _SECTIONS)):
        if not isinstance(section, dict):
            return None
        name = Keys(section).text("model_type") or Keys(config).text("model_type") or ""
        family = families.get(name.removesuffix("_vision"))
        is_known &= family is not None
        try:
            total += _tower(Keys(section), family or {}, text_width)
        except ValueError:
            return None
    return Towers(total, is_known)
