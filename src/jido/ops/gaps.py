"""How far one array lies from another, for NumPy's arrays and PyTorch's tensors alike.

Arrays are read in pieces, so that no temporary grows with them.
"""

import math
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

# On a CPU a piece stays in the cache. On a GPU it is worth the launches.
_HOST_PIECE, _DEVICE_PIECE = 1 << 17, 1 << 25


@dataclass(frozen=True)
class Recomputed:
    """An answer too large to keep. It is worked out again, piece by piece, whenever it is read."""

    shape: tuple[int, ...]
    pieces: Callable[[], Iterator[Any]]
    """They follow each other along the first axis."""


def namespace(values: Any) -> Any:
    """The module whose functions take these values."""
    return np if isinstance(values, np.ndarray | np.generic) else sys.modules["torch"]


def is_float(values: Any) -> bool:
    if isinstance(values, Recomputed):
        return True
    return bool(values.dtype.kind == "f" if namespace(values) is np else values.is_floating_point())


def cast(values: Any, dtype: Any) -> Any:
    return values.astype(dtype, copy=False) if namespace(values) is np else values.to(dtype)


def widened(values: Any) -> Any:
    return cast(values, namespace(values).float64)


def on_host(values: Any) -> Any:
    return values if namespace(values) is np else values.cpu().numpy()


def pieces(first: Any, *others: Any) -> Iterator[list[Any]]:
    """Flat pieces of arrays of one shape, side by side. An array that is None stays None."""
    if isinstance(first, Recomputed):
        own = [x.pieces() if isinstance(x, Recomputed) else None for x in others]
        start = 0
        for part in first.pieces():
            rows, start = slice(start, start + len(part)), start + len(part)
            parts = (
                next(parts) if parts else None if x is None else x[rows]
                for x, parts in zip(others, own, strict=True)
            )
            yield from pieces(part, *parts)
        return
    step = _HOST_PIECE if str(getattr(first, "device", "cpu")) == "cpu" else _DEVICE_PIECE
    flat = [None if each is None else each.reshape(-1) for each in (first, *others)]
    for start in range(0, math.prod(first.shape), step):
        yield [None if each is None else each[start : start + step] for each in flat]


def dot(a: Any, b: Any) -> float:
    """Of flat arrays in float64."""
    # Not NumPy's own: BLAS would leave its threads spinning beside the next timed block.
    return float(np.einsum("i,i->", a, b) if namespace(a) is np else a @ b)


def norm(values: Any) -> float:
    wide = (widened(part) for (part,) in pieces(values))
    return math.sqrt(sum(dot(part, part) for part in wide))


def count(flags: Any) -> int:
    return int(namespace(flags).count_nonzero(flags))


def same(a: Any, b: Any) -> bool:
    """Whether they hold the same values. NaN is the same as NaN."""
    return tuple(a.shape) == tuple(b.shape) and all(
        (x == y).all() or ((x == y) | ((x != x) & (y != y))).all() for x, y in pieces(a, b)
    )


def _largest(values: Any) -> float:
    return max(float(values.max()), -float(values.min()))


@dataclass
class Discrepancy:
    """Between an output and what was expected, over the elements that have one right value."""

    error: float = 0.0
    max_abs: float = 0.0
    size: float = 0.0
    peak: float = 0.0
    """`error` and `size` are L2 norms, and these two the largest elements."""
    elements: int = 0
    not_finite: int = 0
    """Of the output's elements."""


def gap(output: Any, expected: Any, unsure: Any = None) -> Discrepancy:
    """An infinity that is met, as a masked score is, counts for nothing."""
    found = Discrepancy()
    for wanted, given, left_out in pieces(expected, output, unsure):
        xp = namespace(wanted)
        right, got = widened(wanted), widened(given)
        if left_out is not None:
            right, got = right[~left_out], got[~left_out]
        with np.errstate(all="ignore"):
            if not math.isfinite(size := dot(right, right)):
                kept = ~(xp.isinf(right) & (got == right))
                right, got = right[kept], got[kept]
                size = dot(right, right)
            if not len(right):
                continue
            off = got - right
            if not math.isfinite(error := dot(off, off)):
                found.not_finite += count(~xp.isfinite(got))
        found.error, found.size = found.error + error, found.size + size
        found.max_abs = max(found.max_abs, _largest(off))
        found.peak = max(found.peak, _largest(right))
        found.elements += len(right)
    found.error, found.size = math.sqrt(found.error), math.sqrt(found.size)
    return found
