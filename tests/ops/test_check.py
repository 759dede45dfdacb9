import tracemalloc
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jido.config.values import parse_shape
from jido.dtypes import DEFAULT_DTYPES, pack, round_to, unpack
from jido.ops import OPERATIONS, Problem, attention, conv2d
from jido.ops.check import judge
from jido.ops.draw import draw_trial, hard_trials, odd_problems, trial_of
from jido.ops.reference import BadReference

STANDARD = [
    (op.name, shape)
    for op in OPERATIONS.values()
    for shape in (op.shapes if op.products else op.shapes[:1])
]
REAL_TYPES = {
    "fp16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "fp8_e4m3": ml_dtypes.float8_e4m3fn,
    "fp8_e5m2": ml_dtypes.float8_e5m2,
}


def problem(op, shape, dtype="fp32", **params):
    return Problem(OPERATIONS[op], parse_shape(shape), dtype, params)


@given(st.lists(st.floats(-400, 400, width=32), min_size=1), st.sampled_from(list(REAL_TYPES)))
def test_rounding_matches_the_real_types(values, dtype):
    array = np.array(values, np.float32)
    expected = array.astype(REAL_TYPES[dtype]).astype(np.float32)
    np.testing.assert_array_equal(round_to(array, dtype), expected)


@pytest.mark.parametrize("dtype", DEFAULT_DTYPES)
def test_packing_is_lossless_and_aligned(dtype):
    values = round_to(np.random.default_rng(0).standard_normal((7, 5)), dtype).T
    packed = pack(values, dtype)
    assert packed.ctypes.data % 64 == 0
    np.testing.assert_array_equal(unpack(packed, dtype), values)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", DEFAULT_DTYPES)
@pytest.mark.parametrize(("op", "shape"), STANDARD)
def test_wrong_answers_fail_at_every_standard_shape(op, shape, dtype):
    trial = draw_trial(problem(op, shape, dtype))
    right = round_to(trial.answers[0].values, dtype)
    assert judge([right], trial).fault is None
    assert "relative error" in judge([np.zeros_like(right)], trial).fault
    assert "relative error" in judge([right], draw_trial(trial.problem, trial)).fault
    assert "shape" in judge([right[..., 1:]], trial).fault
    for value, words in ((np.nan, "1 of"), (right.flat[-1] + np.abs(right).max(), "")):
        spoiled = right.copy()
        spoiled.flat[-1] = value
        assert words in judge([spoiled], trial).fault


@pytest.mark.parametrize(("op", "shape"), STANDARD)
@pytest.mark.slow
def test_tf32_cannot_pass_as_fp32(op, shape):
    trial = draw_trial(problem(op, shape))
    rounded = (round_to(x, "tf32") if x.dtype.kind == "f" else x for x in trial.operands)
    output = OPERATIONS[op].reference(*rounded)
    assert "TF32" in judge([output], trial).fault


@pytest.mark.parametrize(
    "case",
    [
        problem("matmul", "300x9x270", batch=5),
        problem("attention", "4x8x140x4", causal=True, kv_heads=2, queries=133),
        problem("conv2d", "4x3x9x9x40x3", stride=2),
        problem("conv2d", "4x4x9x9x80x3", groups=2, dilation=2, padding=0),
        problem("mlp", "40x8x8x4"),
    ],
)
def test_a_sample_is_part_of_the_whole_and_has_its_corners(case):
    trial = draw_trial(case)
    part = case.op.sample(*trial.operands, **case.keywords)
    np.testing.assert_allclose(part.values, trial.answers[0].values[part.index], atol=1e-12)
    assert trial.answers[0].shape == case.output_shape
    covered = np.zeros(trial.answers[0].shape, bool)
    covered[part.index] = True
    assert covered.flat[0]
    assert covered.flat[-1]
    assert not covered.all()


@given(st.integers(1, 20), st.integers(0, 20))
def test_causal_flops_count_the_unmasked_pairs(queries, extra):
    keys = queries + extra
    pairs = sum(key <= query + extra for query in range(queries) for key in range(keys))
    assert attention.visible(queries, keys).sum() == pairs
    case = problem("attention", f"2x3x{keys}x8", causal=True, queries=queries)
    assert case.flops == 4 * 2 * 3 * 8 * pairs


def test_flops_of_the_other_operations():
    assert problem("matmul", "2x3x5", batch=7).flops == 420
    assert problem("conv2d", "1x64x56x56x64x3").flops == 231_211_008
    assert problem("conv2d", "1x2x5x5x3x3", stride=2).flops == 2 * 3 * 9 * 2 * 9
    assert problem("mlp", "2x3x5x3").flops == 4 * (15 + 25 + 15)
    assert problem("mlp", "2x3x5x7").flops == 4 * (15 + 25 + 35 + 21)


def test_convolution_by_hand():
    x = np.arange(9.0).reshape(1, 1, 3, 3)
    right_neighbour = np.array([[0, 0, 0], [0, 0, 1], [0, 0, 0.0]]).reshape(1, 1, 3, 3)
    assert conv2d.reference(x, right_neighbour)[0, 0].tolist() == [[1, 2, 0], [4, 5, 0], [7, 8, 0]]


@pytest.mark.parametrize(("op", "shape"), STANDARD)
def test_odd_shapes_leave_a_remainder_in_every_large_dim(op, shape):
    original = problem(op, shape)
    variants = odd_problems(original)
    assert len(variants) == 2
    for variant in variants:
        for dim, old in zip(original.op.dims, original.shape, strict=True):
            assert old <= 16 or variant.size[dim] // original.op.multiples.get(dim, 1) % 2


def test_odd_shapes_obey_any_constraint():
    def invalid(m, k, n, batch):
        return "k must be a multiple of 32" if k % 32 else None

    original = Problem(replace(OPERATIONS["matmul"], invalid=invalid), (64, 64, 64), "fp32")
    assert [each.shape for each in odd_problems(original)] == [(37, 608, 23), (67, 2272, 35)]


VARIANTS = [
    problem("matmul", "5x7x3", batch=2),
    problem("attention", "2x4x9x8", causal=True, kv_heads=2, queries=5),
    problem("conv2d", "2x4x9x8x6x3", stride=2, groups=2, dilation=2),
    problem("conv2d", "2x3x9x8x5x2", padding=2),
    problem("mlp", "5x6x7x6"),
    problem("mlp", "5x6x7x4"),
    problem("rope", "2x3x5x8"),
    problem("embedding", "20x7x3"),
    *(problem(op, "5x9") for op in ("softmax", "layernorm", "rmsnorm", "swiglu", "cross_entropy")),
]


@pytest.mark.parametrize("case", VARIANTS, ids=lambda case: case.op.name)
def test_declared_gradients_agree_with_finite_differences(case):
    trial = draw_trial(replace(case, backward=True))
    undeclared = replace(trial.problem, op=replace(case.op, gradients=None))
    by_differences = trial_of(undeclared, trial.operands)
    gradients = [answer.values for answer in trial.answers]
    assert judge(gradients, by_differences).relative < 1e-6
    for at, answer in enumerate(trial.answers):
        spoiled = [*gradients[:at], 1.001 * gradients[at], *gradients[at + 1 :]]
        assert judge(spoiled, by_differences).fault.startswith(answer.name)


def test_a_reference_in_float32_gives_no_gradient_to_check_against():
    coarse = replace(OPERATIONS["softmax"], gradients=None, reference=lambda x: np.float32(x) ** 2)
    with pytest.raises(BadReference, match="too coarse"):
        draw_trial(Problem(coarse, (8, 8), "fp32", backward=True))


def test_an_int8_product_must_be_exact():
    trial = draw_trial(problem("matmul", "16x2048x16", "int8"))
    a, b = trial.operands
    assert (a.dtype, a.min(), a.max()) == (np.int8, -127, 127)
    right = np.matmul(a, b, dtype=np.int32)
    assert judge([right], trial).fault is None
    right[3, 4] += 1
    assert "1 of 256 whole numbers are wrong, by up to 1" in judge([right], trial).fault


@pytest.mark.parametrize("dtype", DEFAULT_DTYPES)
@pytest.mark.parametrize("shape", ["3x5", "64x1000"])
def test_hard_inputs_overflow_a_softmax_that_keeps_its_maximum(shape, dtype):
    ((name, hard),) = hard_trials(draw_trial(problem("softmax", shape, dtype)))
    x = np.abs(hard.operands[0]).max(), hard.operands[0]
    with np.errstate(all="ignore"):
        naive = np.exp(x[1]) / np.exp(x[1]).sum(axis=1, keepdims=True)
    assert (name, round(x[0])) == ("x", 200)
    assert "NaN" in judge([naive], hard).fault
    assert judge([round_to(OPERATIONS["softmax"].reference(x[1]), dtype)], hard).fault is None


def test_no_hard_inputs_where_the_answer_itself_would_overflow():
    exponential = replace(OPERATIONS["softmax"], reference=np.exp)
    assert not list(hard_trials(draw_trial(Problem(exponential, (8, 8), "fp32"))))


def test_a_function_of_an_operations_size_is_not_handed_later_params():
    for name, shape, params in (("matmul", (2, 3, 4), ["batch"]), ("conv2d", (1,) * 6, ["stride"])):
        op = OPERATIONS[name]
        assert list(Problem(op, shape, "fp32").size) == [*op.dims, *params]


@pytest.mark.parametrize("dtype", ["fp32", "fp16", "bf16", "fp8_e4m3"])
def test_large_operands_are_normal_repeatable_and_drawn_without_copies(dtype):
    large = problem("matmul", "2051x2049x1", dtype)
    first = draw_trial(large, whole=False)
    a, second = first.operands[0], draw_trial(large, first, whole=False).operands[0]
    np.testing.assert_array_equal(a, draw_trial(large, whole=False).operands[0])
    np.testing.assert_array_equal(a, round_to(a, dtype))
    unit = a.astype(np.float64) / large.inputs[0].scale
    assert abs(unit.mean()) < 2e-3
    assert (unit.std(), (unit**4).mean()) == pytest.approx((1, 3), rel=0.05)
    for other in (second, np.roll(a, 1), np.roll(a, 1 << 16)):
        assert abs(np.mean(a * other)) < 3e-3 * a.var()
    tracemalloc.start()
    draw_trial(large, whole=False)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 1.5 * a.nbytes
