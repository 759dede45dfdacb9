"""How far a variant's answers lie from the original's."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from jido.dtypes import DTYPES, Array
from jido.ops.check import Judgement
from jido.ops.gaps import gap
from jido.worker.task_measures import TaskMeasures

# Engines round a quantised file's activations differently.
_QUANTIZED_TOLERANCE = 0.25
# A quantiser may lose much and still have done its job. Past this, little of the answer is left.
_QUANTIZER_TOLERANCE = 0.5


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
    """How far the answers so far lie from the right ones. Each figure is the worst output's."""

    samples: int
    fault: str | None = None
    relative: float = 0.0
    max_abs: float = 0.0
    cosine: float | None = None
    top1_agreement: float | None = None
    order_agreement: float | None = None
    unmeasured_error: float | None = None

    def judgement(self, dtype: str, most: float) -> Judgement:
        if self.fault:
            return Judgement(fault=self.fault)
        fault = f"it differs by {self.relative:.1e} from the reference; {dtype} allows {most:.1e}"
        return Judgement(self.relative, self.max_abs, fault if self.relative > most else None)


class Deviation:
    """Takes batch after batch. Padding counts for nothing."""

    def __init__(self, pooling: str | None = None, multi_label: bool = False) -> None:
        self.samples = 0
        self.fault: str | None = None
        self._pooling, self._multi_label, self._max_abs = pooling, multi_label, 0.0
        self._squares: dict[str, list[float]] = defaultdict(lambda: [0.0, 0.0])
        self._tasks: dict[str, TaskMeasures] = {}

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
        for name, right in wanted.items():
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
            if by_sample or (batch is None and right.ndim == 2):  # Its rows may be samples.
                task = self._tasks.setdefault(
                    name, TaskMeasures(name, self._pooling, self._multi_label)
                )
                task.add(pair[0], pair[1], real, right.dtype.kind != "f")

    def loss(self) -> Loss:
        if self.fault or not self._squares:
            return Loss(self.samples, self.fault or "it has no output of numbers to compare")
        errors = {name: math.sqrt(off / (size or 1)) for name, (off, size) in self._squares.items()}
        tasks = self._tasks.values()
        vouched = {each.name for each in tasks if each.vouches}
        return Loss(
            self.samples,
            None,
            max(errors.values()),
            self._max_abs,
            _worst(each.cosine for each in tasks),
            _worst(each.top1_agreement for each in tasks),
            _worst(each.order_agreement for each in tasks),
            max((errors[name] for name in errors.keys() - vouched), default=0.0),
        )


def _worst(measures: Iterable[float | None]) -> float | None:
    return min((each for each in measures if each is not None), default=None)
