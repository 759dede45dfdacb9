"""Hold a result against its derived form, value by value. No field is named, so none is missed."""

import math
from collections.abc import Iterator
from typing import Any, TypeVar

from jido.schema.api import Mismatch
from jido.schema.record import Record

SCORE_TOLERANCE = 0.01

_RELATIVE_TOLERANCE = 1e-4
_LONGEST_TEXT = 300
_RAW = ("rounds", "traces", "log")
_PROSE = ("warnings", "notices", "notes", "reason", "source", "why")
"""Sentences, which releases word differently. The server shows its own where it has them."""

Pair = tuple[str, Any, Any]
"""A figure's name, what was submitted, and what it should be."""
Part = TypeVar("Part")


def copied(part: Part) -> Part:
    """All but the samples, which are most of a result and are never changed."""
    found: Any = part
    if isinstance(part, Record):
        found = part.model_copy()
        vars(found).update({k: copied(v) for k, v in vars(part).items() if k not in _RAW})
    elif isinstance(part, list):
        found = list(map(copied, part))
    elif isinstance(part, dict):
        found = {key: copied(value) for key, value in part.items()}
    copy: Part = found
    return copy


def pairs(claimed: Any, derived: Any, name: str = "") -> Iterator[Pair]:
    """Each value that was derived anew. A field that the file leaves out claims nothing."""
    if claimed is derived:
        return
    if isinstance(claimed, Record) and isinstance(derived, Record):
        for field, value in vars(claimed).items():
            if field in claimed.model_fields_set and field not in (*_RAW, *_PROSE):
                yield from pairs(value, getattr(derived, field), _inside(name, field))
    elif isinstance(claimed, dict) and isinstance(derived, dict):
        for key in {**claimed, **derived}:
            yield from pairs(claimed.get(key), derived.get(key), _inside(name, key))
    elif isinstance(claimed, list | tuple) and isinstance(derived, list | tuple):
        if len(claimed) != len(derived):
            yield f"{name} (how many)", len(claimed), len(derived)
        for position, (own, right) in enumerate(zip(claimed, derived, strict=False)):
            yield from pairs(own, right, _entry(name, position, own))
    else:
        yield name, claimed, derived


def _inside(name: str, field: str) -> str:
    if name in ("", "qualification"):
        return field
    return name + field if name.endswith(": ") else f"{name}.{field}"


def _entry(name: str, position: int, entry: Any) -> str:
    if name == "results":
        return f"{entry.case_id[:200]}: "
    labels = (getattr(entry, field, None) for field in ("id", "name", "benchmark", "op", "device"))
    return f"{name}[{str(next(filter(None, labels), position))[:60]}]"


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def agree(figure: str, submitted: Any, recomputed: Any) -> bool:
    if _is_number(submitted) and _is_number(recomputed):
        slack = SCORE_TOLERANCE if figure.endswith(("ornn_i", "ornn_t")) else 0.0
        return math.isclose(submitted, recomputed, rel_tol=_RELATIVE_TOLERANCE, abs_tol=slack)
    return bool(submitted == recomputed)


def _shown(value: Any) -> float | str | None:
    if value is None or _is_number(value):
        number: float | None = value
        return number
    if isinstance(value, Record | dict | list | tuple):
        return "given"
    return str(value).lower() if isinstance(value, bool) else str(value)[:_LONGEST_TEXT]


def mismatch(figure: str, submitted: Any, recomputed: Any) -> Mismatch:
    found = Mismatch(
        figure=figure[:_LONGEST_TEXT], submitted=_shown(submitted), recomputed=_shown(recomputed)
    )
    if _is_number(submitted) and _is_number(recomputed) and recomputed:
        found.difference_pct = round(min(max(100 * (submitted / recomputed - 1), -1e15), 1e15), 3)
    return found
