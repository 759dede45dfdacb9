"""An operation's reference, which may be the user's code, and the gradients that follow from it."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from jido.dtypes import WHOLE_TYPES, Array
from jido.ops.check import Answer
from jido.ops.gaps import norm
from jido.ops.operation import Problem
from jido.ops.programs import flattened

_DIRECTIONS = 6
_STEP = 2.0**-26
_MOST_NOISE = 1e-3


class BadReference(Exception):
    """It gave nothing that an answer could be held against."""


def widened(problem: Problem, operands: Sequence[Array]) -> list[Array]:
    """Copies in float64, or in int64 for operands that are integers in every dtype."""
    types = (
        ("bool" if each.dtype == "bool" else "int64") if each.dtype in WHOLE_TYPES else "float64"
        for each in problem.operands
    )
    return [values.astype(wide) for values, wide in zip(operands, types, strict=False)]


def outputs_of(problem: Problem, wide: Sequence[Array], copy: bool = True) -> list[Array]:
    """Unless `copy`, the reference may change the operands that are declared to change."""
    pairs = zip(problem.inputs, wide, strict=True)
    given = [values.copy() if copy and operand.in_place else values for operand, values in pairs]
    outputs = list(map(np.asarray, flattened(problem.op.reference(*given, **problem.keywords))))
    for output in outputs:
        if output.dtype.kind not in "fiub":
            raise BadReference(f"it returned {output.dtype} values, not real numbers")
        if output.dtype.kind == "f" and np.isnan(output).any():
            raise BadReference("it returned NaN. Give its operands values that it is defined for")
    return [
        each.astype(np.float64, copy=False) if each.dtype.kind == "f" else each for each in outputs
    ]


def gradient_answers(problem: Problem, wide: Sequence[Array]) -> list[Answer]:
    """One for each differentiable input. `wide` holds the inputs, then the outputs' gradients."""
    count, positions = len(problem.inputs), problem.differentiable
    inputs, upstream = wide[:count], wide[count:]
    names = [f"the gradient of {problem.inputs[at].name}" for at in positions]
    if not problem.op.gradients:
        slopes = _slopes_at(problem, inputs, upstream)
        return [
            _by_differences(slopes, at, inputs[at], name, problem.tolerance)
            for at, name in zip(positions, names, strict=True)
        ]
    given = flattened(problem.op.gradients(*upstream, *inputs, **problem.keywords))
    if [np.shape(each) for each in given] != [inputs[at].shape for at in positions]:
        raise BadReference("gradients must return one array for each operand that has a gradient")
    return [
        Answer(np.shape(values), np.asarray(values, np.float64), problem.tolerance, name)
        for values, name in zip(given, names, strict=True)
    ]


def _slopes_at(
    problem: Problem, inputs: Sequence[Array], upstream: Sequence[Array]
) -> Callable[[int, Array], float]:
    def floats(given: Sequence[Array]) -> list[Array]:
        return [each.copy() for each in outputs_of(problem, given) if each.dtype.kind == "f"]

    centre = floats(inputs)

    def change(at: int, step: Array) -> float:
        """In the outputs, weighted by their gradients, when one input moves by `step`."""
        moved = floats([*inputs[:at], inputs[at] + step, *inputs[at + 1 :]])
        parts = zip(upstream, moved, centre, strict=True)
        return sum(float((weight * (after - before)).sum()) for weight, after, before in parts)

    return change


def _by_differences(
    change: Callable[[int, Array], float], at: int, values: Array, name: str, tolerance: float
) -> Answer:
    """A gradient's error along random directions is about as large as its whole error."""
    chance = np.random.default_rng(at)
    signs = chance.integers(0, 2, (_DIRECTIONS, values.size), np.int8) * np.int8(2) - np.int8(1)
    step = _STEP * (norm(values) / math.sqrt(values.size) or 1.0)
    ahead, behind = (
        np.array([change(at, side * row.reshape(values.shape)) for row in signs]) / side
        for side in (np.float64(step), np.float64(-step))
    )
    slopes, gaps = (ahead + behind) / 2, np.abs(ahead - behind)
    noise = float(np.median(gaps)) / (norm(slopes) / math.sqrt(_DIRECTIONS) or 1.0)
    # A reference that rounds to float32 does not notice so small a step.
    if not noise < _MOST_NOISE or (
        not slopes.any() and change(at, 1e4 * step * signs[0].reshape(values.shape))
    ):
        raise BadReference(
            f"it is too coarse to give {name} by finite differences. Keep it in float64, or "
            "declare gradients"
        )
    smooth = gaps <= 10 * np.median(gaps)  # The others have crossed a kink, such as ReLU's.
    return Answer(
        values.shape, slopes[smooth], tolerance + 4 * noise, name, directions=signs[smooth]
    )
