"""Phrases that messages of every layer need."""

from collections.abc import Iterable

REFERENCE_FAILED = "the reference failed"
SMALLEST_SHAPE_ONLY = (
    "it is emulated, so it gets the smallest shape only; name it with --dtype or --shape to run it"
)


def some(names: Iterable[str], most: int = 3, between: str = ", ") -> str:
    """a, b, c and 4 more"""
    distinct = list(dict.fromkeys(names))
    more = f" and {len(distinct) - most:,} more" if len(distinct) > most else ""
    return between.join(distinct[:most]) + more


def context_too_short(tokens: int, options: str) -> str:
    return f"the model's context holds only {tokens:,} tokens; lower {options}"
