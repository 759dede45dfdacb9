"""Another size for a module's inputs, found by trying which of their axes it lets change."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import torch

_ODD_SIZES = (131, 67, 37, 19, 13, 7, 5, 3)
_MOST_TRIES = 16

Axis = tuple[int, int]
"""The position of an input, and an axis of it."""


def cut(inputs: Sequence[Any], shapes: Sequence[Sequence[int]]) -> list[Any]:
    """A corner of each input. Integers may be indices into an axis, and then shrink with it."""
    pairs = list(zip(inputs, shapes, strict=True))
    shrunk = [(a, b) for x, shape in pairs for a, b in zip(x.shape, shape, strict=True) if b < a]
    parts = [x[tuple(map(slice, shape))].contiguous() for x, shape in pairs]
    for at, x in enumerate(parts):
        if not (x.is_floating_point() or x.dtype == torch.bool) and x.numel():
            most = int(x.max())
            if ends := [new for old, new in shrunk if new <= most <= old]:
                parts[at] = torch.where(x < 0, x, x % min(ends))
    return parts


def other_size(
    inputs: Sequence[Any], call: Callable[[list[Any]], Sequence[Any]]
) -> dict[str, Any] | None:
    """The shapes of inputs and outputs, with an odd length wherever `call` takes one."""
    shapes, found, tries = [list(x.shape) for x in inputs], None, 0
    for axes in _tied_axes(inputs):
        lengths = {shapes[at][axis] for at, axis in axes}
        if lengths != {inputs[axes[0][0]].shape[axes[0][1]]}:
            continue
        for length in _odd_lengths(lengths.pop(), shapes):
            if (tries := tries + 1) > _MOST_TRIES:
                return found
            tried = [
                [length if (at, axis) in axes else old for axis, old in enumerate(shape)]
                for at, shape in enumerate(shapes)
            ]
            with suppress(Exception):  # A module may refuse a size in any way.
                outputs = [list(y.shape) for y in call(cut(inputs, tried))]
                shapes, found = tried, {"inputs": tried, "outputs": outputs}
                break
    return found


def _tied_axes(inputs: Sequence[Any]) -> Iterator[list[Axis]]:
    """Axes of one length may have to change together: all of them, or those in one position."""
    by_length: dict[int, list[Axis]] = {}
    for at, x in enumerate(inputs):
        for axis, length in enumerate(x.shape):
            by_length.setdefault(length, []).append((at, axis))
    for axes in by_length.values():
        yield axes
        if len(positions := sorted({axis for _, axis in axes})) > 1:
            yield from ([each for each in axes if each[1] == axis] for axis in positions)


def _odd_lengths(length: int, shapes: Sequence[Sequence[int]]) -> list[int]:
    """A small one that no other axis has, and the nearest, for a network that pools deeply."""
    shorter = [each for each in _ODD_SIZES if each < length]
    unused = [each for each in shorter if not any(each in shape for shape in shapes)]
    return list(dict.fromkeys([*(unused or shorter)[:1], length - 1])) if shorter else []
