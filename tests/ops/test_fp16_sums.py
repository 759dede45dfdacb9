"""Sums that are kept in fp16, as a GPU's matrix units keep them, held against the real check."""

from functools import cache

import numpy as np
import pytest

from jido.dtypes import round_to
from jido.ops import OPERATIONS, Problem
from jido.ops.check import judge
from jido.ops.draw import draw_trial
from jido.ops.fp16_sums import judge_with_fp16_sums
from jido.ops.mlp import _gelu

LONG = {
    "matmul 4096": ("matmul", (48, 4096, 48), {}),
    "matmul 8192": ("matmul", (48, 8192, 48), {}),
    "attention": ("attention", (1, 1, 8192, 64), {"queries": 32}),
    "mlp": ("mlp", (16, 512, 2560, 128), {}),
    "conv2d": ("conv2d", (1, 512, 6, 6, 48, 3), {}),
}


@cache
def trial_for(name, whole=True):
    op, shape, params = LONG[name]
    return draw_trial(Problem(OPERATIONS[op], shape, "fp16", params), whole=whole)


def product(a, b, step):
    """`step` products are added exactly, and then the sum is rounded. None: only at the end."""
    total, step = np.float32(0), step or len(b)
    for at in range(0, len(b), step):
        total = round_to(total + a[:, at : at + step] @ b[at : at + step], "fp16")
    return total


def computed(trial, step, convert=lambda values: values):
    operands, name = [convert(each) for each in trial.operands], trial.problem.op.name
    if name == "matmul":
        return product(*operands, step)
    if name == "attention":
        q, k, v = (each[0, 0] for each in operands)
        scores = q @ k.T / q.shape[1] ** 0.5
        weights = np.exp(scores - scores.max(axis=1, keepdims=True))
        sums = product(round_to(weights, "fp16"), v, step)
        return (sums / weights.sum(axis=1, keepdims=True))[None, None]
    if name == "conv2d":
        x, weight = operands
        windows = np.lib.stride_tricks.sliding_window_view(
            np.pad(x[0], [(0, 0), (1, 1), (1, 1)]), (3, 3), axis=(1, 2)
        )
        patches = windows.transpose(0, 3, 4, 1, 2).reshape(weight[0].size, -1)
        sums = product(weight.reshape(len(weight), -1), patches, step)
        return sums.reshape(trial.problem.output_shape)
    x, w1, b1, w2, b2, w3, b3, projection = operands
    y = _gelu(product(_gelu(product(x, w1, step) + b1), w2, step) + b2)
    return product(y, w3, step) + b3 + product(x, projection, step)


def cut_to_bf16(values):
    return (values.view(np.uint32) & np.uint32(0xFFFF0000)).view(np.float32)


@pytest.mark.parametrize(("step", "whole"), [(16, True), (8, False)])
@pytest.mark.parametrize("name", LONG)
def test_long_fp16_sums_pass_and_are_named(name, step, whole):
    trial = trial_for(name, whole)
    output = computed(trial, step)
    assert judge([output], trial).fault
    judgement = judge_with_fp16_sums([output], trial)
    assert judgement.fault is None
    assert judgement.fp16_terms >= 4096


@pytest.mark.parametrize("name", LONG)
def test_fp32_sums_are_not_called_fp16_sums(name):
    judgement = judge_with_fp16_sums([computed(trial_for(name), None)], trial_for(name))
    assert (judgement.fault, judgement.fp16_terms) == (None, None)


@pytest.mark.parametrize("step", [None, 16])
@pytest.mark.parametrize("coarser", ["bf16", "cut to bf16", "fp8_e4m3", "fp8_e5m2"])
@pytest.mark.parametrize("name", ["matmul 4096", "matmul 8192", "attention", "mlp"])
def test_coarser_operands_do_not_pass_as_fp16_sums(name, coarser, step):
    trial = trial_for(name, whole=False)
    convert = cut_to_bf16 if coarser == "cut to bf16" else lambda x: round_to(x, coarser)
    assert judge_with_fp16_sums([computed(trial, step, convert)], trial).fault


def test_bf16_is_told_by_its_pattern_where_its_error_is_the_smaller():
    trial = trial_for("matmul 8192")
    honest = computed(trial, 16)
    in_bf16 = computed(trial, None, lambda values: round_to(values, "bf16"))
    assert judge([in_bf16], trial).relative < judge([honest], trial).relative
    for output in (in_bf16, round_to(honest, "bf16")):
        assert "pattern of bf16" in judge_with_fp16_sums([output], trial).fault


@pytest.mark.parametrize(("step", "off_by"), [(16, 0.1), (None, 0.025)])
def test_one_wrong_element_still_fails(step, off_by):
    trial = trial_for("matmul 8192")
    output = computed(trial, step)
    output[5, 7] += off_by
    assert "though most are right" in judge_with_fp16_sums([output], trial).fault


def test_a_dropped_term_still_fails():
    trial = trial_for("matmul 8192")
    a, b = trial.operands
    assert judge_with_fp16_sums([product(a[:, 1:], b[1:], 16)], trial).fault


@pytest.mark.parametrize(
    ("shape", "dtype"), [((48, 256, 48), "fp16"), ((8, 8192, 8), "fp16"), ((48, 8192, 48), "fp32")]
)
def test_short_sums_few_outputs_and_other_dtypes_get_no_allowance(shape, dtype):
    trial = draw_trial(Problem(OPERATIONS["matmul"], shape, dtype))
    right = trial.answers[0].values
    noisy = right + 3e-3 * right.std() * np.random.default_rng(0).standard_normal(right.shape)
    assert judge_with_fp16_sums([noisy], trial).fault
