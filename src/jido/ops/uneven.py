"""Signed, uneven inputs made from a problem's own, for NumPy's arrays and PyTorch's tensors alike.

Examples are often all positive and alike throughout. Half of an activation function can then be
left out, and any part of an input stands for the whole.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from jido.ops.check import Trial
from jido.ops.gaps import cast, namespace, same

ANY, POSITIVE, FIXED = DOMAINS = ("any", "positive", "fixed")

_MILD = "mild"
_MOST_FACTOR = 5.0
_MEAN_FACTOR = 0.6  # With none, sums would cancel, and their rounding would be all that is left.
_MOST_TRIED_ALONE = 4
_NOISE_LENGTH = 65521  # A prime, so that it lines up with no axis.

Attempt = Callable[[list[Any]], Trial | None]
"""The trial of these operands, unless the reference has no finite answer for them."""


def uneven_trial(
    operands: Sequence[Any], domains: Mapping[int, str], attempt: Attempt
) -> Trial | None:
    """The boldest that the reference can answer. `domains` has the operands that may change."""
    free = {at: x for at, x in domains.items() if x != FIXED and not _is_coded(operands[at])}
    for styles in _styles(free) if free else ():
        changed = [_uneven(x, styles[at], at) if at in free else x for at, x in enumerate(operands)]
        if trial := attempt(changed):
            return trial
    return None


def _styles(domains: Mapping[int, str]) -> Iterator[Mapping[int, str]]:
    signed = [at for at, domain in domains.items() if domain == ANY]
    positive = dict.fromkeys(domains, POSITIVE)
    if signed:
        yield domains
        yield {**positive, **dict.fromkeys(signed, _MILD)}
    if len(signed) > 1:
        yield from ({**domains, at: POSITIVE} for at in signed[::-1][:_MOST_TRIED_ALONE])
    if len(signed) > 2:
        yield from ({**positive, at: ANY} for at in signed[:_MOST_TRIED_ALONE])
    yield positive


def _is_coded(values: Any) -> bool:
    """Whether it is a mask, a set of signs or rows of probabilities, which mean what they are."""
    if not math.prod(values.shape):
        return True
    low, high = float(values.min()), float(values.max())
    if low == high:
        return not math.isfinite(low)
    if (low, high) in ((0, 1), (-1, 1)) or (low <= -1e4 and high == 0):
        return bool(((values == low) | (values == high)).all())
    return low >= 0 and float(abs(values.sum(-1) - 1).max()) < 1e-2


def _uneven(values: Any, style: str, seed: int) -> Any:
    """Each value gets a factor, so zeros stay, as in a triangular matrix. So does symmetry."""
    xp, factors = namespace(values), _factors(values, np.random.default_rng(seed))
    if values.ndim > 1 and same(values, values.swapaxes(-1, -2)):
        factors = (factors + factors.swapaxes(-1, -2)) / 2
    factors = factors.clip(-_MOST_FACTOR, _MOST_FACTOR)
    if not values.any():
        return (abs(factors) if style == POSITIVE else factors) / _MOST_FACTOR
    if style == POSITIVE:  # And no larger, since it may be a probability.
        new = values * (0.55 + 0.45 * factors / _MOST_FACTOR)
    else:
        new = abs(values) * (factors.clip(-0.9, 0.9) if style == _MILD else factors)
    if float(values.min()) < float(values.max()) and same(values, values.round()):
        new = new.round()
    return cast(xp.where(xp.isfinite(values), new, values), values.dtype)


def _factors(like: Any, chance: np.random.Generator) -> Any:
    """Noise, with a slope and a pattern along each axis, so that no part is like the whole."""

    def own(values: Any) -> Any:
        values = values.astype(np.float32)
        return values if namespace(like) is np else like.new_tensor(values)

    size, axes = math.prod(like.shape), sum(length > 1 for length in like.shape)
    noise = own(_MEAN_FACTOR + 1.4 * chance.standard_normal(min(size, _NOISE_LENGTH)))
    factors = (
        namespace(like).tile(noise, (math.ceil(size / len(noise)),))[:size].reshape(like.shape)
    )
    for axis, length in enumerate(like.shape):
        if length > 1:
            along = np.linspace(-1.5, 1.5, length) + 0.7 * chance.standard_normal(length)
            factors += own(along / axes**0.5).reshape(-1, *[1] * (like.ndim - 1 - axis))
    return factors
