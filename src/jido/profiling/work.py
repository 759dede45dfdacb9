"""What one call of an operator had to do, from the shapes that a profiler recorded.

Where the record does not tell, FLOPs and bytes are unknown. They are never guessed.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from jido.dtypes import DTYPES
from jido.ops import OPERATIONS, Problem
from jido.schema.profile import VIEWS

Shape = tuple[int, ...]

_PRODUCTS = ("matmul", "conv", "attention")
_TYPES = {
    **dict.fromkeys(("float", "f32"), ("fp32", 4)),
    **dict.fromkeys(("c10::Half", "float16", "f16"), ("fp16", 2)),
    **dict.fromkeys(("c10::BFloat16", "bfloat16", "bf16"), ("bf16", 2)),
    **dict.fromkeys(("signed char", "unsigned char", "int8", "uint8", "i8", "u8"), ("int8", 1)),
    **dict.fromkeys(("long int", "long", "long long", "__int64", "int64", "i64"), ("int64", 8)),
    **dict.fromkeys(("int", "int32", "i32"), ("int32", 4)),
    **dict.fromkeys(("c10::Float8_e4m3fn", "c10::Float8_e4m3fnuz"), ("fp8_e4m3", 1)),
    **dict.fromkeys(("c10::Float8_e5m2", "c10::Float8_e5m2fnuz"), ("fp8_e5m2", 1)),
    "double": ("fp64", 8),
    "bool": ("bool", 1),
}


class OperatorWork(NamedTuple):
    op: str
    shape: str | None = None
    params: tuple[tuple[str, Any], ...] = ()
    dtype: str | None = None
    flops: float | None = None
    bytes: float | None = None
    replayable: bool = False

    @property
    def is_product(self) -> bool:
        return self.flops is not None and self.op.startswith(_PRODUCTS)


AS_VIEW = OperatorWork(VIEWS)


@dataclass(frozen=True)
class TracedTensor:
    shape: Shape
    dtype: str | None
    width: int | None
    is_nchw: bool = False
    """PyTorch holds it with its last axis innermost."""

    @classmethod
    def of(cls, shape: Sequence[int], kind: str) -> "TracedTensor":
        return cls(tuple(map(int, shape)), *_TYPES.get(kind, (None, None)))

    @property
    def size(self) -> int:
        return math.prod(self.shape)


def shapes_text(shapes: Sequence[Shape]) -> str | None:
    return ", ".join("x".join(map(str, each)) for each in shapes[:3] if each) or None


def bytes_of(tensors: Sequence[TracedTensor]) -> int | None:
    return sum(x.size * (x.width or 0) for x in tensors) if all(x.width for x in tensors) else None


def built_in(
    name: str, shape: Shape, like: TracedTensor, backward: bool = False, **given: Any
) -> OperatorWork:
    """One of jido's own operations, whose work is declared with it."""
    op = OPERATIONS[name]
    params = {key: value for key, value in given.items() if value != op.params[key]}
    known = like.dtype in DTYPES and like.width != 1
    problem = Problem(op, shape, like.dtype if like.dtype and known else "fp32", params, backward)
    if min(shape) < 1 or problem.fault:
        raise ValueError("no such problem")
    moved = (
        problem.bytes_moved * like.width / DTYPES[problem.dtype].width_bytes if like.width else None
    )
    asked = tuple(sorted(problem.asked.items()))
    return OperatorWork(name, problem.shape_text, asked, like.dtype, problem.flops, moved, known)


def product(a: TracedTensor, b: TracedTensor, constant_b: bool = False) -> OperatorWork:
    """As `matmul` broadcasts. With one matrix on the right, all rows on the left are one."""
    left, right = (a.shape if len(a.shape) > 1 else (1, *a.shape)), b.shape
    right = right if len(right) > 1 else (*right, 1)
    (m, k), (inner, n) = left[-2:], right[-2:]
    if k != inner:
        raise ValueError("no such product")
    if math.prod(right[:-2]) == 1:
        return built_in("matmul", (math.prod(left[:-1]), k, n), a, constant_b=constant_b)
    batch = math.prod(np.broadcast_shapes(left[:-2], right[:-2]))
    return built_in("matmul", (m, k, n), a, batch=batch)


def convolution(
    x: TracedTensor,
    weight: TracedTensor,
    steps: Sequence[Sequence[int]],
    groups: int,
    passes: int = 0,
) -> OperatorWork:
    """`steps` are the strides, paddings and dilations. `passes` counts a backward's gradients."""
    axes = len(weight.shape) - 2
    image = x.shape if len(x.shape) == axes + 2 else (1, *x.shape)
    stride, padding, dilation = ([*each] * axes if len(each) == 1 else each for each in steps)
    window = weight.shape[2:]
    square = axes == 2 and all(each[0] == each[1] for each in (window, stride, padding, dilation))
    if square and passes in (0, 2):
        options = {
            "stride": stride[0],
            "dilation": dilation[0],
            "groups": groups,
            "nchw": x.is_nchw,
        }
        if 2 * padding[0] != dilation[0] * (window[0] - 1):  # Else it is the usual "same".
            options["padding"] = padding[0]
        return built_in("conv2d", (*image, weight.shape[0], window[0]), x, bool(passes), **options)
    sizes = zip(image[2:], window, stride, padding, dilation, strict=True)
    positions = image[0] * math.prod(
        (n + 2 * p - d * (r - 1) - 1) // s + 1 for n, r, s, p, d in sizes
    )
    output = replace(x, shape=(positions, weight.shape[0]))
    asked = {"backward": bool(passes), "stride": stride[0] > 1 and stride[0]}
    params = tuple(pair for pair in asked.items() if pair[1])
    flops = 2 * positions * weight.size * (passes or 1)
    shape = shapes_text([image, weight.shape])
    return OperatorWork(
        f"conv{axes}d", shape, params, x.dtype, flops, bytes_of([x, weight, output])
    )


def attention(
    q: TracedTensor, k: TracedTensor, v: TracedTensor, causal: bool, backward: bool = False
) -> OperatorWork:
    (b, h, queries, d), (_, kv_heads, s, _) = q.shape, k.shape
    if v.shape != k.shape or queries > s or (causal and queries != s):
        pairs = b * h * queries * s
        flops = None if causal else 2 * pairs * (d + v.shape[-1]) * (2 if backward else 1)
        params = (("backward", True),) if backward else ()
        return OperatorWork(
            "attention",
            shapes_text([q.shape, k.shape]),
            params,
            q.dtype,
            flops,
            bytes_of([q, k, v, q]),
        )
    fewer = {
        "kv_heads": kv_heads if kv_heads != h else None,
        "queries": queries if queries != s else None,
    }
    return built_in("attention", (b, h, s, d), q, backward, causal=causal, **fewer)


def by_rows(name: str, x: TracedTensor, width: int, backward: bool = False) -> OperatorWork:
    return built_in(name, (x.size // width, width), x, backward)


def streaming(
    name: str, read: Sequence[TracedTensor], written: Sequence[TracedTensor], flops: float
) -> OperatorWork:
    shape = shapes_text([each.shape for each in read])
    return OperatorWork(name, shape, (), read[0].dtype, flops, bytes_of([*read, *written]))
