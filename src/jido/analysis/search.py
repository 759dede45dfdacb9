"""Look for the fastest matmul shape, trying few of them. Shapes are (M, K, N)."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import product

Shape = tuple[int, int, int]

_CLOSE_SHARE = 0.98
_TILE = (128, 256)
_MOST_WAVES = 8
# Steps of these lengths, as shares of an axis, never fall into a common rhythm.
_SPREAD = (0.8191725, 0.6710436, 0.5497005)


def full_waves(axis: Sequence[int], sm_count: int) -> list[Shape]:
    """Shapes whose output tiles keep every SM busy to the end, squarest first, with a long K."""

    def waste(m: int, n: int) -> float:
        tiles = math.ceil(m / _TILE[0]) * math.ceil(n / _TILE[1])
        waves = math.ceil(tiles / sm_count)
        idle = 1 - tiles / (waves * sm_count) if waves <= _MOST_WAVES else 1
        return idle + 0.02 * abs(math.log(m / n))

    k = axis[len(axis) * 2 // 3]
    pairs = sorted((p for p in product(axis, axis) if p[0] <= p[1]), key=lambda p: waste(*p))
    return [(m, k, n) for m, n in pairs]


def _scattered(axis: Sequence[int], count: int) -> Iterator[Shape]:
    for number in range(count):
        m, k, n = (axis[int((0.5 + number * step) % 1 * len(axis))] for step in _SPREAD)
        yield m, k, n


def _neighbours(shape: Shape, axis: Sequence[int]) -> Iterator[Shape]:
    """Far ones first, to climb quickly. K before the others, which decide the tiling together."""
    at = [min(range(len(axis)), key=lambda index: abs(axis[index] - size)) for size in shape]
    for stride in dict.fromkeys([max(len(axis) // 4, 1), max(len(axis) // 16, 1), 1]):
        for dim, step in product((1, 0, 2), (stride, -stride)):
            if 0 <= at[dim] + step < len(axis):
                m, k, n = (axis[at[dim] + step] if d == dim else shape[d] for d in range(3))
                yield m, k, n
    yield shape[2], shape[1], shape[0]


def explore(
    axis: Sequence[int],
    seeds: Sequence[Shape],
    most: int,
    read: Callable[[Shape], float],
    spent: Callable[[], bool] = lambda: False,
) -> dict[Shape, float]:
    """Try the seeds and a scatter of others, then always an untried neighbour of the best so far.

    `read` gives a shape's rate, or 0 for one that cannot be run.
    """
    tried: dict[Shape, float] = {}
    openers = iter(dict.fromkeys([*seeds[: most // 3], *_scattered(axis, most // 3)]))
    while len(tried) < most and not (any(tried.values()) and spent()):
        ranked = sorted(tried, key=tried.__getitem__, reverse=True)
        near = (new for old in ranked for new in _neighbours(old, axis) if new not in tried)
        shape = next(openers, None) or next(near, None)
        if shape is None:
            break
        tried[shape] = read(shape)
    return {shape: rate for shape, rate in tried.items() if rate}


def leaders(tried: Mapping[Shape, float], count: int) -> list[Shape]:
    """The fastest shape, the smallest that comes close to it, and then the next fastest.

    Short calls lose less to a power cap, since the GPU draws little while its cache is emptied
    between them. On an H100, a shape that is 1% behind when rested is 9% ahead when hot.
    """
    ranked = sorted(tried, key=tried.__getitem__, reverse=True)
    close = (shape for shape in ranked if tried[shape] >= _CLOSE_SHARE * tried[ranked[0]])
    smallest = sorted(close, key=math.prod)[:1]
    return list(dict.fromkeys([*ranked[:1], *smallest, *ranked]))[:count]
