"""Facts about hardware, and scoring profiles: the files in `data`, each row with its source."""

import re
import sys
from collections import ChainMap
from collections.abc import Callable, Mapping
from functools import cache, lru_cache
from importlib import resources
from typing import Any

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

parse_toml: Callable[[str], dict[str, Any]] = tomllib.loads


@cache
def load(name: str) -> dict[str, Any]:
    file = resources.files("jido") / "data" / f"{name}.toml"
    return parse_toml(file.read_text(encoding="utf-8"))


def without_vendor(name: str | None) -> str:
    return re.sub(r"^(NVIDIA|AMD) ", "", name or "")


def split_vgpu(name: str | None) -> tuple[str, int | None]:
    """The card behind a vGPU such as L4-6Q, and the profile's GB. Other names stay whole."""
    profile = re.fullmatch(r"(?:GRID )?(\w+)-(\d{1,3})[QCBA]", without_vendor(name))
    if not profile:
        return name or "", None
    card = profile[1] if gpu(profile[1]) else f"Tesla {profile[1]}"
    return card, int(profile[2])


@lru_cache(maxsize=256)
def gpu(name: str | None) -> Mapping[str, Any]:
    """The row for a driver's name, with what holds for its families. Empty for an unknown one."""
    table, model = load("gpus"), without_vendor(name)
    rows = (*table["gpus"].items(), *table["families"].items())
    return ChainMap(*(row for key, row in rows if re.fullmatch(key, model, re.I | re.S)))
