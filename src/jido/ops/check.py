"""The judgement of a backend's outputs against the right answers."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from jido.dtypes import DTYPES, Array
from jido.ops.gaps import (
    Discrepancy,
    Recomputed,
    cast,
    count,
    gap,
    is_float,
    namespace,
    norm,
    pieces,
)
from jido.ops.operation import Problem

MOST_TOLERANCE = 0.5
"""A relative error past which a check says little, since that of zeros is 1."""
_MOST_UNSURE = 0.5
_LEAST_DEPENDENCE = 1e-3


@dataclass(frozen=True)
class Answer:
    """What one output must be."""

    shape: tuple[int, ...]
    values: Any
    """A NumPy array, a PyTorch tensor, or `Recomputed`. A part of an output is always NumPy's."""
    tolerance: float | None
    """Of the relative L2 error. None: the values are whole numbers, and must be met exactly."""
    name: str = "the output"
    index: Any = ...
    """The part of the output that `values` holds."""
    directions: Array | None = None
    """If given, `values` holds the flat output's product with each of these rows of signs."""
    unsure: Any = None
    """True where an element has no one right value, so that any will do."""
    max_abs: float = 0.0
    """One element may be off by this much, even where `tolerance` allows less."""
    floor: float = 0.0
    """Errors count against an output of at least this size, where the true one is nearly zero."""
    returned: bool = True
    state: int | None = None
    """Its position among the operands that change in place, if it ends up in one."""


@dataclass(frozen=True)
class Trial:
    """One set of operands with its answers."""

    problem: Problem
    operands: list[Any]
    answers: Sequence[Answer]


@dataclass(frozen=True)
class Judgement:
    relative: float | None = None
    max_abs: float | None = None
    fault: str | None = None
    fp16_terms: int | None = None
    """Set if the output passes only as sums of this many terms that were kept in fp16."""


def judge(outputs: Sequence[Any], trial: Trial) -> Judgement:
    """`outputs` are those that a call returned, and then the operands that change in place."""
    problem = trial.problem
    in_place = 0 if problem.backward else sum(each.in_place for each in problem.inputs)
    returned, states = list(outputs[: len(outputs) - in_place]), outputs[len(outputs) - in_place :]
    wanted = [answer for answer in trial.answers if answer.returned]
    if not returned and all(answer.state is not None for answer in wanted):
        returned = [states[answer.state or 0] for answer in wanted]
    if wanted and len(returned) != len(wanted):
        given = f"{len(returned)} array{'' if len(returned) == 1 else 's'}" if returned else "None"
        return Judgement(fault=f"it returned {given}, and the reference {len(wanted)}")
    pairs = list(zip(returned, wanted, strict=False))
    pairs += [(states[each.state or 0], each) for each in trial.answers if not each.returned]
    found = [judge_one(output, answer, problem.dtype) for output, answer in pairs]
    return max(found, key=lambda each: (bool(each.fault), each.relative or 0.0))


def judge_one(output: Any, answer: Answer, dtype: str) -> Judgement:
    """The output is an array of the same kind as the answer's values."""
    if (shape := tuple(output.shape)) != answer.shape:
        return Judgement(fault=f"{answer.name} has shape {shape}, not {answer.shape}")
    where = "" if answer.name == "the output" else f"{answer.name}: "
    if answer.directions is None:
        found = gap(output[answer.index], answer.values, answer.unsure)
    else:
        products = np.einsum("ij,j->i", answer.directions, output.ravel(), dtype=np.float64)
        found = gap(products, answer.values)
        found.size = max(norm(output) * math.sqrt(found.elements), found.size / 2)
    bad, among = found.not_finite, found.elements
    if answer.index is not ... or answer.directions is not None:
        bad, among = count(~np.isfinite(output)), output.size
    if bad:
        return Judgement(fault=f"{where}{bad} of {among} outputs are NaN or infinite")
    if not found.elements:
        return Judgement()
    if answer.tolerance is None:
        return _judge_exactly(output[answer.index], answer, found, where)
    relative, fault = _relative(found, answer.floor), None
    max_abs = found.max_abs if answer.directions is None else None
    most_abs = max(2 * answer.tolerance * max(found.peak, answer.floor), answer.max_abs)
    if not relative <= answer.tolerance:
        fault = f"{where}relative error {relative:.1e} against float64; "
        fault += f"{dtype} allows {answer.tolerance:.1e}"
        if dtype == "fp32" and relative < DTYPES["bf16"].tolerance:
            fault += " (TF32, 16-bit arithmetic or an approximation would explain it)"
    elif max_abs and max_abs > most_abs:  # One wrong element in a million hardly moves the norm.
        fault = f"{where}an output is off by {max_abs:.2g}, though most are right"
    return (
        Judgement(relative, max_abs, fault) if math.isfinite(relative) else Judgement(fault=fault)
    )


def _relative(found: Discrepancy, floor: float) -> float:
    return found.error / (max(found.size, floor * math.sqrt(found.elements)) or 1.0)


def _judge_exactly(output: Any, answer: Answer, found: Discrepancy, where: str) -> Judgement:
    """Sums that a backend hands over as floats may be rounded to those, and no further."""
    wrong = 0
    for right, got, unsure in pieces(answer.values, output, answer.unsure):
        differs = got != (cast(right, got.dtype) if is_float(got) else right)
        wrong += count(differs if unsure is None else differs & ~unsure)
    fault = f"{where}{wrong} of {found.elements} whole numbers are wrong, "
    fault += f"by up to {found.max_abs:.10g}"
    return Judgement(_relative(found, 0.0), found.max_abs, fault if wrong else None)


def distance(a: Answer, b: Answer) -> float:
    """How far apart two answers for one output are, as a share of the first."""
    if tuple(a.values.shape) != tuple(b.values.shape):
        return math.inf
    found = gap(b.values, a.values)
    if not math.isfinite(found.error + found.size):
        if isinstance(a.values, Recomputed):
            return math.inf
        finite = namespace(a.values).isfinite
        found = gap(b.values, a.values, ~(finite(a.values) & finite(b.values)))
    return _relative(found, a.floor)


def is_checkable(trial: Trial) -> bool:
    """Not where it draws random numbers, or most of an output is NaN or infinite."""
    unsure = (each.unsure for each in trial.answers if each.unsure is not None)
    return all(count(each) <= _MOST_UNSURE * math.prod(each.shape) for each in unsure)


def is_lax(trial: Trial) -> bool:
    """The reference's own rounding is so large that an output may be far off, and pass."""
    return any((each.tolerance or 0) > MOST_TOLERANCE for each in trial.answers)


def depends_on_inputs(first: Trial, second: Trial) -> bool:
    """Enough so that a kernel which ignored them would clearly fail."""
    return any(
        distance(a, b) > 3 * (a.tolerance or 0) + _LEAST_DEPENDENCE
        for a, b in zip(first.answers, second.answers, strict=True)
    )
