"""Read `AXIS=VALUES`: lists, doubling ranges and stepped ranges."""

import re
from collections.abc import Mapping
from typing import Any

from jido.config.values import as_list, dtype_names, whole, words
from jido.errors import UsageError
from jido.ops.conv2d import SAME

MAX_CASES = 100_000

_RANGE = re.compile(r"(\w+)\s*\.\.\s*(\w+)(?:\s*\+\s*(\w+))?")
_PADDINGS = {"same": SAME, "valid": 0}
_TRUTH = {"true": 1, "yes": 1, "1": 1, "false": 0, "no": 0, "0": 0}


def too_many(count: int) -> UsageError:
    return UsageError(
        f"that makes {count:,} cases, and a run takes at most {MAX_CASES:,}. "
        "Use fewer values, dtypes or backends."
    )


def parse_sweeps(specs: Any) -> tuple[dict[str, list[int]], list[str]]:
    """The numeric axes with their values, and the dtypes of a `dtype` axis."""
    pairs = specs.items() if isinstance(specs, Mapping) else map(_split, as_list(specs))
    axes: dict[str, list[int]] = {}
    dtypes: list[str] = []
    for name, values in pairs:
        axis = str(name).strip().lower()
        items = words(values, f"--sweep {axis}")
        if not items:
            raise UsageError(f"--sweep {axis} has no values.")
        if axis == "dtype":
            dtypes += dtype_names(items)
            continue
        found = dict.fromkeys(axes.get(axis, []))
        for item in items:
            found.update(dict.fromkeys(_expand(axis, item)))
            if len(found) > MAX_CASES:
                raise too_many(len(found))
        axes[axis] = list(found)
    return axes, dtypes


def _split(spec: Any) -> tuple[str, str]:
    axis, _, values = str(spec).partition("=")
    if not axis or not values:
        raise UsageError(
            f"--sweep takes AXIS=VALUES, such as m=256..4096, m=256..1024+256 or batch=1,8,32; "
            f"not {str(spec)[:60]!r}."
        )
    return axis, values


def axis_value(axis: str, text: str, where: str) -> int:
    if axis in ("causal", "backward") or text.lower() in ("true", "false"):
        if text.lower() not in _TRUTH:
            raise UsageError(f"{where} must be true or false, not {text[:40]!r}.")
        return _TRUTH[text.lower()]
    if axis == "padding":
        return _PADDINGS[text.lower()] if text.lower() in _PADDINGS else whole(text, where, 0)
    return whole(text, where)


def _expand(axis: str, item: str) -> list[int]:
    where = f"--sweep {axis}"
    match = _RANGE.fullmatch(item)
    if not match:
        return [axis_value(axis, item, where)]
    first, last = whole(match[1], where), whole(match[2], where)
    if first > last:
        raise UsageError(f"{where}: {item} runs backwards. Put the smaller number first.")
    if match[3] is None:
        return [first << power for power in range((last // first).bit_length())]
    stepped = range(first, last + 1, whole(match[3], f"{where}'s step"))
    if len(stepped) > MAX_CASES:
        raise too_many(len(stepped))
    return list(stepped)
