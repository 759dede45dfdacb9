"""How far a variant's answers lie from the original's."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from jido.dtypes import DTYPES, Array
from jido.ops.check import Judgement
from jido.ops.gaps import gap

# Engines round a quantised file's activations differently.
_QUANTIZED_TOLERANCE = 0.25
# A quantiser may lose much and still have done its job. Past this, little of the answer is left.
_QUANTIZER_TOLERANCE = 0.5

_CLASSES = re.compile("logit|prob|score|class", re.IGNORECASE)
_VECTORS = re.compile("hidden|embed|pool|feature", re.IGNORECASE)


def tolerance(dtype: str, quantized_by_jido: bool) -> float:
    usual = _QUANTIZER_TOLERANCE if quantized_by_jido else _QUANTIZED_TOLERANCE
    return (DTYPES[dtype].model_tolerance if dtype in DTYPES else None) or usual


def padding_mask(feeds: Mapping[str, Array]) -> Array | None:
    """A tokenizer's. Other models' masks of that name may mean the opposite."""
    mask = feeds.get("attention_mask")
    if mask is None or "input_ids" not in feeds or mask.ndim != 2 or mask.dtype.kind == "b":
        return None
    return mask if np.isin(mask, (0, 1)).all() and mask.any(1).all() else None


@dataclass(frozen=True)
class Loss:
    """How far the answers so far lie from the right ones. `relative` is the worst output's."""

    samples: int
    fault: str | None = None
    relative: float = 0.0
    max_abs: float = 0.0
    cosine: float | None = None
    top1_agreement: float | None = None

    def judgement(self, dtype: str, most: float) -> Judgement:
        if self.fault:
            return Judgement(fault=self.fault)
        fault = f"it differs by {self.relative:.1e} from the reference; {dtype} allows {most:.1e}"
        return Judgement(self.relative, self.max_abs, fault if self.relative > most else None)


class Deviation:
    """Takes batch after batch. Padding counts for nothing."""

    def __init__(self, pooling: str | None = None) -> None:
        self.samples = 0
        self.fault: str | None = None
        self._pooling, self._max_abs = pooling, 0.0
        self._squares: dict[str, list[float]] = defaultdict(lambda: [0.0, 0.0])
        self._cosines: list[float] = []
        self._agreed: list[bool] = []

    def add(
        self,
        found: Mapping[str, Array],
        wanted: Mapping[str, Array],
        mask: Array | None = None,
        batch: int | None = None,
        fresh: int = 1,
    ) -> None:
        """The first `fresh` of the batch's samples have not been seen before."""
        self.samples += fresh
        for position, (name, right) in enumerate(wanted.items()):
            values = found.get(name)
            if values is None or values.shape != right.shape:
                self.fault = f"its output {name} is missing, or has another shape"
                return
            by_sample = batch is not None and right.shape[:1] == (batch,)
            # A matrix has a column for each token only if it scores them, as a span's ends do.
            has_tokens = right.ndim > 2 or name.endswith("_logits")
            by_token = mask is not None and has_tokens and right.shape[:2] == mask.shape
            pair = [np.asarray(x[:fresh] if by_sample else x, np.float64) for x in (values, right)]
            real = mask[: len(pair[0])] != 0 if mask is not None and by_token else None
            got, expected = (each if real is None else each[real] for each in pair)
            off = gap(got, expected, ~np.isfinite(expected))
            if off.not_finite:
                self.fault = f"its output {name} has NaN or infinite values"
                return
            self._squares[name][0] += off.error**2
            self._squares[name][1] += off.size**2
            self._max_abs = max(self._max_abs, off.max_abs)
            if by_sample and not position and right.dtype.kind == "f" and right.ndim > 1:
                self._add_for_task(name, pair, real)

    def _add_for_task(self, name: str, pair: list[Array], real: Array | None) -> None:
        """By the first output. Where its name does not tell the task, a matrix gets both."""
        classes, vectors = _CLASSES.search(name), _VECTORS.search(name)
        either = not (classes or vectors) and pair[0].ndim == 2
        if pair[0].shape[-1] < 2:
            return
        if classes or either:
            axis = 1 if pair[0].ndim > 3 else -1  # A segmentation's classes are its channels.
            if real is not None and pair[0].ndim == 2:  # Its classes are the text's positions.
                pair, real = [np.where(real, each, -np.inf) for each in pair], None
            same = pair[0].argmax(axis) == pair[1].argmax(axis)
            self._agreed += (same if real is None else same[real]).ravel().tolist()
        if (vectors and not classes) or either:
            a, b = (self._pooled(each, real) for each in pair)
            sizes = np.sqrt((a * a).sum(1) * (b * b).sum(1))
            known = np.isfinite(sizes) & (sizes > 0)
            self._cosines += ((a * b).sum(1)[known] / sizes[known]).tolist()

    def _pooled(self, states: Array, real: Array | None) -> Array:
        if states.ndim != 3:
            return states.reshape(len(states), -1)
        real = np.ones(states.shape[:2], bool) if real is None else real
        if self._pooling in ("cls", "lasttoken"):
            last = real.shape[1] - 1 - real[:, ::-1].argmax(1)
            at = real.argmax(1) if self._pooling == "cls" else last
            return np.asarray(states[np.arange(len(states)), at])
        return np.asarray(np.where(real[..., np.newaxis], states, 0).sum(1))

    def loss(self) -> Loss:
        if self.fault or not self._squares:
            return Loss(self.samples, self.fault or "it has no output of numbers to compare")
        worst = max(math.sqrt(off / (size or 1.0)) for off, size in self._squares.values())
        cosine = min(fmean(self._cosines), 1.0) if self._cosines else None
        agreement = fmean(self._agreed) if self._agreed else None
        return Loss(self.samples, None, worst, self._max_abs, cosine, agreement)
