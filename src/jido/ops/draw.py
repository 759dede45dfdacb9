"""Seeded operands, and the answers that an operation's reference gives for them."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from jido.dtypes import DTYPES, WHOLE_TYPES, Array, largest, round_to
from jido.ops import is_built_in
from jido.ops.check import Answer, Trial, distance
from jido.ops.gaps import is_float, namespace, norm
from jido.ops.operation import Operand, Problem
from jido.ops.reference import BadReference, gradient_answers, outputs_of, widened
from jido.ops.uneven import ANY, uneven_trial

HARD_PEAK = 200.0
"""Its exponential overflows fp32, and its square still fits in fp16."""
ERROR_MULTIPLE = 8
"""Of an error that no implementation can avoid."""
FEW_OUTPUTS = 16

_WHOLE_CHECK_FLOPS = 1e10
_DRAWS_FOR_FEW_OUTPUTS = 8
_MOST_HARD_TRIALS = 3
_MOST_DRAWN_SINGLY = 1 << 20
_TABLE_SIZE = 1 << 16


def draw_trial(problem: Problem, after: Trial | None = None, whole: bool = True) -> Trial:
    """The problem's first trial or, given that, one with its weights and new activations.

    Unless `whole`, a sample of the answer will do, as it does for a very large problem.
    """
    seed = 0 if after is None else _DRAWS_FOR_FEW_OUTPUTS
    trial = _draw(problem, seed, after, whole)
    if problem.backward or trial.answers[0].values.size >= FEW_OUTPUTS:
        return trial
    # A lone output may cancel to nearly zero, where any rounding is a large relative error.
    others = (
        _draw(problem, seed + extra, after, whole) for extra in range(1, _DRAWS_FOR_FEW_OUTPUTS)
    )
    return max([trial, *others], key=lambda candidate: norm(candidate.answers[0].values))


def _draw(problem: Problem, seed: int, weights_from: Trial | None, whole: bool) -> Trial:
    def one(position: int, operand: Operand) -> Array:
        if operand.constant and weights_from:
            return np.asarray(weights_from.operands[position])
        return drawn(operand, problem.dtype_of(operand), np.random.default_rng([seed, position]))

    operands = [one(*each) for each in enumerate(problem.inputs)]
    if problem.backward:
        outputs = outputs_of(problem, widened(problem, operands))
        shapes = [each.shape for each in outputs if each.dtype.kind == "f"]
        if not (shapes and problem.differentiable):
            raise BadReference("it has no floating-point output and operand, and so no gradient")
        problem = replace(problem, upstream_shapes=shapes)
        operands += [one(*each) for each in enumerate(problem.upstream, len(operands))]
    return trial_of(problem, operands, whole)


def drawn(operand: Operand, dtype: str, chance: np.random.Generator) -> Array:
    stored_as = DTYPES[dtype].stored_as if dtype in DTYPES else dtype
    if operand.generate:
        values = np.asarray(operand.generate(chance))
        if values.shape != tuple(operand.shape):
            shapes = f"{values.shape}, not {tuple(operand.shape)}"
            raise BadReference(f"{operand.name} was generated with the shape {shapes}")
    elif dtype in WHOLE_TYPES or operand.high:
        high = 2 if dtype == "bool" else operand.high or (256 if dtype == "uint8" else None)
        low = 0 if high else -127
        values = chance.integers(low, high or 128, operand.shape, "int64" if high else "int8")
    elif math.prod(operand.shape) > _MOST_DRAWN_SINGLY:
        return _picked(operand, stored_as, chance)
    else:
        values = chance.standard_normal(operand.shape, np.float32)
        values *= operand.scale
    return np.asarray(round_to(values, stored_as))


def _picked(operand: Operand, dtype: str, chance: np.random.Generator) -> Array:
    """Each element is picked at random from a table of normal values that are already rounded.

    That is several times faster than drawing and rounding each, and needs no large temporaries.
    """
    half = round_to(chance.standard_normal(_TABLE_SIZE // 2) * operand.scale, dtype)
    table = np.concatenate([half, -half])  # Any mean but zero would add up in a long sum.
    values = np.empty(math.prod(operand.shape), np.float32)
    for start in range(0, values.size, _TABLE_SIZE):
        part = values[start : start + _TABLE_SIZE]
        picks = np.frombuffer(chance.bytes(2 * part.size), "<u2")
        table.take(picks, out=part, mode="wrap")  # In the default mode, `out` is buffered.
    return values.reshape(operand.shape)


def trial_of(problem: Problem, operands: list[Array], whole: bool = True) -> Trial:
    if problem.backward:
        return Trial(problem, operands, gradient_answers(problem, widened(problem, operands)))
    if problem.op.sample and (problem.flops > _WHOLE_CHECK_FLOPS or not whole):
        part = problem.op.sample(*operands, **problem.keywords)
        answer = answer_of(problem, np.asarray(part.values))
        return Trial(
            problem, operands, [replace(answer, shape=problem.output_shape, index=part.index)]
        )
    wide = widened(problem, operands)
    outputs = outputs_of(problem, wide, copy=False)
    names = (
        ["the output"] if len(outputs) == 1 else [f"output {n + 1}" for n in range(len(outputs))]
    )
    answers = [answer_of(problem, *each) for each in zip(outputs, names, strict=True)]
    in_place = [at for at, operand in enumerate(problem.inputs) if operand.in_place]
    for state, at in enumerate(in_place):
        if among := [n for n, output in enumerate(outputs) if output is wide[at]]:
            answers[among[0]] = replace(answers[among[0]], state=state)
        elif not np.array_equal(wide[at], operands[at]):
            answer = answer_of(problem, wide[at], f"the operand {problem.inputs[at].name}")
            answers.append(replace(answer, returned=False, state=state))
    if not answers:
        raise BadReference("it returned nothing, and changed no operand that is in_place")
    return Trial(problem, operands, answers)


def answer_of(problem: Problem, values: Any, name: str = "the output") -> Answer:
    floats = is_float(values)
    exact = not floats or (problem.dtype in WHOLE_TYPES and bool((values == values.round()).all()))
    own = problem.op.tolerance is not None and floats
    if namespace(values) is np:
        values = np.asarray(values, order="C")
    tolerance = None if exact and not own else problem.tolerance
    return Answer(tuple(values.shape), values, tolerance, name)


Solve = Callable[[Problem, list[Any]], Trial]
_SAMPLED = partial(trial_of, whole=False)


def hard_trials(trial: Trial, solve: Solve = _SAMPLED) -> Iterator[tuple[str, Trial]]:
    """With one activation at a time so large that a careless exponential overflows."""
    problem = trial.problem
    if DTYPES[problem.dtype].exact_products:
        return
    floats = [
        at
        for at, each in enumerate(problem.inputs)
        if not (each.constant or each.high or each.dtype in WHOLE_TYPES)
        and (each.generate is None if each.hard is None else each.hard)
    ]
    for at in floats[:_MOST_HARD_TRIALS]:
        operand, operands = problem.inputs[at], list(trial.operands)
        peak = max(float(operands[at].max()), float(operands[at].min()), key=abs)
        scale = HARD_PEAK / (peak or 1.0)  # Its largest value is then positive.
        operands[at] = _rounded(operands[at] * scale, DTYPES[problem.dtype_of(operand)].stored_as)
        if hard := _hard_trial(problem, operands, solve):
            yield operand.name, hard


def uneven_trials(trial: Trial) -> Iterator[tuple[str, Trial]]:
    """With signed, uneven values for examples. Operands that jido draws have them already."""
    problem = trial.problem
    inputs = enumerate(problem.inputs)
    free = [at for at, x in inputs if x.example and not (x.constant or x.dtype in WHOLE_TYPES)]

    def attempt(operands: list[Any]) -> Trial | None:
        for at in free:
            dtype = problem.dtype_of(problem.inputs[at])
            operands[at] = _rounded(operands[at], DTYPES[dtype].stored_as)
        return _hard_trial(problem, operands, trial_of, slack=1)

    if uneven := uneven_trial(trial.operands, dict.fromkeys(free, ANY), attempt):
        yield "inputs", uneven


def _rounded(values: Any, dtype: str) -> Any:
    if (xp := namespace(values)) is np:
        return np.asarray(round_to(values, dtype))
    return values.to(getattr(xp, DTYPES[dtype].spellings[0])).float()


def _nudged(values: Any, step: float, chance: np.random.Generator) -> Any:
    if (xp := namespace(values)) is np:
        return values * (1 + step * chance.uniform(-1, 1, values.shape))
    return values * xp.empty_like(values, dtype=xp.float64).uniform_(1 - step, 1 + step)


def _hard_trial(
    problem: Problem, operands: list[Any], solve: Solve, slack: float = ERROR_MULTIPLE
) -> Trial | None:
    """Large inputs magnify rounding, and the tolerance grows by as much.

    None where the operation has no answer for them that fits the dtype.
    """
    chance, step = np.random.default_rng(0), 2.0 ** -DTYPES[problem.dtype].mantissa_bits
    nudged = [_nudged(each, step, chance) if is_float(each) else each for each in operands]
    try:
        with np.errstate(all="ignore"):
            hard, near = solve(problem, operands), solve(problem, nudged)
    except Exception:  # A user's reference may raise anything for inputs that it never expected.
        if is_built_in(problem.op):
            raise
        return None
    answers = []
    for answer, other in zip(hard.answers, near.answers, strict=False):
        peak = float(abs(answer.values).max()) if math.prod(answer.values.shape) else 0.0
        if not peak < largest(problem.dtype) / ERROR_MULTIPLE:
            return None
        answers.append(loosened(answer, problem.dtype, distance(answer, other), slack))
    return replace(hard, answers=answers)


def loosened(
    answer: Answer, dtype: str, unavoidable: float = 0.0, slack: float = ERROR_MULTIPLE
) -> Answer:
    """For hard inputs. A saturated output, such as a sigmoid's gradient, may be next to nothing."""
    if answer.tolerance is None:
        return answer
    tolerance = max(slack * answer.tolerance, ERROR_MULTIPLE * unavoidable)
    floor = max(answer.floor, 2.0 ** -DTYPES[dtype].mantissa_bits)
    return replace(answer, tolerance=tolerance, max_abs=np.inf, floor=floor)


def odd_problems(problem: Problem) -> list[Problem]:
    """Small variants with sizes that no tile divides, where a kernel's edge handling shows.

    Where the operation allows no odd size, it gets the least multiple of one that it allows.
    """
    variants: list[Problem] = []
    for sizes in ((37, 19, 23, 29, 13, 11), (67, 71, 35, 33, 17, 7)):
        # A small dim (a filter's width, the heads) usually selects code, not a loop bound.
        odd = {
            at: size
            for at, size in enumerate(sizes[: len(problem.shape)])
            if problem.shape[at] > 16
        }
        variant = _resized(problem, odd)
        if variant.fault:
            variant = problem
            for at, size in odd.items():
                declared = problem.op.multiples.get(problem.op.dims[at], 1)
                tries = (_resized(variant, {at: size * declared * 2**n}) for n in range(8))
                variant = next((each for each in tries if not each.fault), variant)
        if variant.shape not in [problem.shape, *(each.shape for each in variants)]:
            variants.append(variant)
    return variants


def _resized(problem: Problem, sizes: dict[int, int]) -> Problem:
    return replace(problem, shape=tuple(sizes.get(*pair) for pair in enumerate(problem.shape)))
