"""Texts of several lengths: how far a batch is padded, and which batches stand for all."""

import math
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean

import numpy as np

from jido.dtypes import Array

DYNAMIC, BUCKETS = "dynamic", "buckets"
_MOST_BUCKETS, _BUCKET_STEP, _LEAST_SAVING = 4, 8, 0.03


@dataclass(frozen=True)
class Padding:
    """How a batch of texts gets to a length that an engine takes, and its outputs get back."""

    fills: Mapping[str, int] = field(default_factory=dict)
    """The inputs whose second axis counts tokens, each with the value that pads it."""
    buckets: Sequence[int] = ()
    """The lengths to pad to, from the shortest. Without any, a batch keeps its own."""
    token_axes: Mapping[str, Sequence[int]] = field(default_factory=dict)
    """For each output, the axes that count tokens."""

    def length(self, inputs: Mapping[str, Array]) -> int:
        return max((inputs[name].shape[1] for name in self.fills), default=0)

    def padded(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        """On the right, which moves no token, to the shortest bucket that holds the batch."""
        length = self.length(inputs)
        more = next((each - length for each in self.buckets if each >= length), 0)
        return {
            name: np.pad(values, ((0, 0), (0, more)), constant_values=self.fills[name])
            if more and name in self.fills
            else values
            for name, values in inputs.items()
        }

    def cropped(self, outputs: Mapping[str, Array], length: int) -> dict[str, Array]:
        found = dict(outputs)
        for name, axes in self.token_axes.items():
            kept = (slice(length if at in axes else None) for at in range(found[name].ndim))
            found[name] = found[name][tuple(kept)]
        return found


def trimmed(inputs: Mapping[str, Array], names: Sequence[str]) -> dict[str, Array]:
    """A batch padded only to its longest text, on whichever side its tokenizer pads."""
    if not names:
        return dict(inputs)
    real = np.flatnonzero(inputs["attention_mask"].any(0))
    kept = slice(real[0], real[-1] + 1) if len(real) else slice(1)
    return {n: np.ascontiguousarray(x[:, kept]) if n in names else x for n, x in inputs.items()}


def buckets_for(lengths: Sequence[int], longest: int) -> list[int]:
    """A few lengths that leave batches of those `lengths` with little padding."""

    def tokens(buckets: Sequence[int]) -> int:
        return sum(min(each for each in buckets if each >= length) for length in lengths)

    steps = sorted({min(math.ceil(x / _BUCKET_STEP) * _BUCKET_STEP, longest) for x in lengths})
    chosen = steps[-1:]
    while len(chosen) < _MOST_BUCKETS:
        best = min(([*chosen, each] for each in steps), key=tokens)
        if tokens(best) > (1 - _LEAST_SAVING) * tokens(chosen):
            break  # Each bucket has to be compiled.
        chosen = best
    return sorted(chosen)


def cycle_of(lengths: Sequence[int], calls: int) -> list[int]:
    """The batches for that many calls, with the spread and the mean of all the `lengths`.

    They are shuffled, since a server's requests do not come sorted.
    """
    ranked = sorted([*range(len(lengths))] * calls, key=lengths.__getitem__)
    chosen, owed = [], 0.0
    for end in range(len(ranked), 0, -len(lengths)):  # The longest leave the most to make up for.
        alike = ranked[end - len(lengths) : end]
        owed += fmean(lengths[each] for each in alike)
        chosen.append(min((abs(lengths[each] - owed), each) for each in alike)[1])
        owed -= lengths[chosen[-1]]
    random.Random(0).shuffle(chosen)
    return chosen
