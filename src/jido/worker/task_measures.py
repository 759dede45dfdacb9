"""What a model's output is for, and how well a variant's answers serve that task."""

import re
from dataclasses import dataclass, field

import numpy as np

from jido.dtypes import Array

_CLASSES = re.compile("logit|prob|score|class|label", re.IGNORECASE)
_VECTORS = re.compile("hidden|embed|pool|feature", re.IGNORECASE)
_THRESHOLDS = {"logit": 0.0, "prob": 0.5}
"""Where an output of one column, with that in its name, turns from no to yes."""

_NEAR_TIE = 0.02
"""Of the original's median lead. Any rounding decides such a prediction, so it is left out."""
_MOST_RANKED = 1024
_EXCELLENT_COSINE, _LEAST_COSINE = 0.999, 0.99


def _agreement(leads: Array, losses: Array) -> float:
    """`losses` are how far, by the original's scores, the variant's choices fall behind."""
    finite = leads[np.isfinite(leads)]
    tie = _NEAR_TIE * np.median(finite) if finite.size else 0.0
    return float(np.mean(losses <= tie))


@dataclass
class TaskMeasures:
    """Those of one output. Where its name does not tell the task, a matrix gets each that fits."""

    name: str
    pooling: str | None
    multi_label: bool
    """Each of its logits is a yes or no of its own."""
    cosines: list[float] = field(default_factory=list)
    _leads: list[Array] = field(default_factory=list)
    _losses: list[Array] = field(default_factory=list)
    _scores: list[Array] = field(default_factory=list)

    def add(self, found: Array, right: Array, real: Array | None, whole_numbers: bool) -> None:
        """Samples lie along the first axis. `real` marks the tokens that are not padding."""
        classes, vectors = _CLASSES.search(self.name), _VECTORS.search(self.name)
        either = not (classes or vectors) and right.ndim == 2
        if whole_numbers:
            differ = found != right
            self._note(np.zeros(1), differ if real is None else differ[real])
        elif right.size == len(right) and real is None:
            self._add_scores(found.ravel(), right.ravel())
        elif self.multi_label and classes and right.ndim == 2:
            changed = np.where((found > 0) == (right > 0), 0, abs(right))
            self._note(abs(right).min(1), changed.max(1))
        elif right.shape[-1] > 1 and right.size:
            if classes or either:
                self._add_classes(found, right, real)
            if (vectors and not classes) or either:
                self._add_vectors(self._pooled(found, real), self._pooled(right, real))

    def _note(self, leads: Array, losses: Array) -> None:
        self._leads.append(leads.ravel())
        self._losses.append(losses.ravel())

    def _add_scores(self, found: Array, right: Array) -> None:
        """One number for each sample is a ranker's score, or a classifier's yes or no."""
        self._scores.append(np.stack([found, right]))
        for word, threshold in _THRESHOLDS.items():
            if word in self.name.lower():
                lead = abs(right - threshold)
                self._note(lead, np.where((found > threshold) == (right > threshold), 0, lead))

    def _add_classes(self, found: Array, right: Array, real: Array | None) -> None:
        if right.ndim > 3:  # A segmentation's classes are its channels.
            found, right = np.moveaxis(found, 1, -1), np.moveaxis(right, 1, -1)
        elif real is not None and right.ndim == 2:  # Its classes are the text's positions.
            found, right = np.where(real, found, -np.inf), np.where(real, right, -np.inf)
        elif real is not None:
            found, right = found[real], right[real]
        if right.shape[-1] == 1:  # One channel is a yes or no for each pixel.
            found, right = (np.concatenate([x, np.zeros_like(x)], -1) for x in (found, right))
        second, best = np.moveaxis(np.partition(right, -2)[..., -2:], -1, 0)
        chosen = np.take_along_axis(right, found.argmax(-1)[..., np.newaxis], -1)[..., 0]
        with np.errstate(invalid="ignore"):
            self._note(best - second, np.where(chosen == best, 0, best - chosen))

    def _add_vectors(self, a: Array, b: Array) -> None:
        sizes = np.sqrt((a * a).sum(1) * (b * b).sum(1))
        known = np.isfinite(sizes) & (sizes > 0)
        self.cosines += ((a * b).sum(1)[known] / sizes[known]).tolist()

    def _pooled(self, states: Array, real: Array | None) -> Array:
        if states.ndim != 3:
            return states.reshape(len(states), -1)
        real = np.ones(states.shape[:2], bool) if real is None else real
        if self.pooling in ("cls", "lasttoken"):
            last = real.shape[1] - 1 - real[:, ::-1].argmax(1)
            at = real.argmax(1) if self.pooling == "cls" else last
            return np.asarray(states[np.arange(len(states)), at])
        return np.asarray(np.where(real[..., np.newaxis], states, 0).sum(1))

    @property
    def cosine(self) -> float | None:
        return min(float(np.mean(self.cosines)), 1.0) if self.cosines else None

    @property
    def top1_agreement(self) -> float | None:
        if not any(each.size for each in self._losses):
            return None
        return _agreement(np.concatenate(self._leads), np.concatenate(self._losses))

    @property
    def order_agreement(self) -> float | None:
        """The share of pairs of samples that are in the original's order."""
        found, right = np.concatenate(self._scores or [np.empty((2, 0))], 1)[:, :_MOST_RANKED]
        a, b = np.triu_indices(len(right), 1)
        if not len(a):
            return None
        gaps = right[a] - right[b]
        kept = np.sign(found[a] - found[b]) == np.sign(gaps)
        return _agreement(abs(gaps), np.where(kept, 0, abs(gaps)))

    @property
    def vouches(self) -> bool:
        """Whether it is a classifier's or a ranker's by name, or an embedding that is excellent."""
        if _CLASSES.search(self.name):
            return bool(self._losses or self._scores)
        excellent = (self.cosine or 0) >= _EXCELLENT_COSINE and min(self.cosines) >= _LEAST_COSINE
        return excellent and bool(_VECTORS.search(self.name))
