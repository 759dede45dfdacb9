"""The check for a library that may keep its sums in fp16, and cannot be told not to.

Such a sum's error grows with its length, and soon passes the error of bf16 operands. So the size
of the error cannot tell the two apart, and its pattern has to.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from jido.dtypes import DTYPES, Array, round_to
from jido.ops.check import Judgement, Trial, judge
from jido.ops.gaps import norm, on_host
from jido.ops.operation import Problem

_ROUNDING = 2.0**-12
"""A little over the root mean square of fp16's relative rounding errors."""
_TERMS_IN_A_ROUNDING = 8
"""Matrix units add 8 or 16 products exactly, and then round."""
MOST_ERROR = DTYPES["bf16"].tolerance / 2
_ELEMENT_SPREAD = 3
"""Large sums are rounded more coarsely, so single elements err by more than the norm suggests."""
_LEAST_VALUES = 256
"""With fewer, an error could follow bf16's by chance."""
_MOST_LIKENESS = 0.3
"""It is 0 for fp16 operands, 1 for operands rounded to bf16, and -0.5 for ones cut to it."""


def _sum_length(problem: Problem) -> int:
    """0 where fp16 sums are not allowed for."""
    op = problem.op
    if problem.dtype != "fp16" or problem.backward or not (op.sum_length and op.sample):
        return 0
    return op.sum_length(**problem.size)


def judge_with_fp16_sums(outputs: Sequence[Any], trial: Trial) -> Judgement:
    """As `judge`, except for an error that fp16 sums explain and a coarser dtype does not."""
    strict, answer, terms = judge(outputs, trial), trial.answers[0], _sum_length(trial.problem)
    if not (strict.fault and strict.relative and answer.tolerance):
        return strict
    # The roundings add up as a random walk does, and a partial sum has half the final variance.
    of_sums = _ROUNDING * math.sqrt(terms / _TERMS_IN_A_ROUNDING / 2)
    # It follows this output's own error, so that one wrong element stands out as it did.
    tolerance = _ELEMENT_SPREAD * min(of_sums, strict.relative)
    if tolerance <= answer.tolerance or math.prod(answer.values.shape) < _LEAST_VALUES:
        return strict
    allowed = min(math.hypot(answer.tolerance, of_sums), MOST_ERROR)
    if strict.relative > allowed:
        return replace(strict, fault=f"{strict.fault}, or {allowed:.1e} with sums in fp16")
    wider = judge(outputs, replace(trial, answers=[replace(answer, tolerance=tolerance)]))
    if wider.fault:
        return wider
    if _shows_bf16(on_host(outputs[0]), trial):
        return replace(strict, fault=f"{strict.fault} (the error has the pattern of bf16)")
    return replace(wider, fp16_terms=terms)


def _shows_bf16(output: Array, trial: Trial) -> bool:
    """By a sample of the output, which every operation with long sums has."""
    problem, operands = trial.problem, list(map(on_host, trial.operands))
    assert problem.op.sample
    right = problem.op.sample(*operands, **problem.keywords)
    values = output[right.index]
    if np.array_equal(values, round_to(values, "bf16")):
        return True
    coarse = (round_to(each, "bf16") for each in operands)
    shift = problem.op.sample(*coarse, **problem.keywords).values - right.values
    return abs(float(np.sum((values - right.values) * shift))) > _MOST_LIKENESS * norm(shift) ** 2
