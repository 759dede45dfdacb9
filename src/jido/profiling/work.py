"""What one call of an operator had to do, from the shapes that a profiler recorded.

Where the record does not tell, FLOPs and bytes are unknown. They are never guessed.
"""

import json
import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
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


def _text(shapes: Sequence[Shape]) -> str | None:
    return ", ".join("x".join(map(str, each)) for each in shapes[:3] if each) or None


def _bytes(tensors: Sequence[TracedTensor]) -> int | None:
    return sum(x.size * (x.width or 0) for x in tensors) if all(x.width for x in tensors) else None


def _built_in(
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


def _product(a: TracedTensor, b: TracedTensor, constant_b: bool = False) -> OperatorWork:
    """As `matmul` broadcasts. With one matrix on the right, all rows on the left are one."""
    left, right = (a.shape if len(a.shape) > 1 else (1, *a.shape)), b.shape
    right = right if len(right) > 1 else (*right, 1)
    (m, k), (inner, n) = left[-2:], right[-2:]
    if k != inner:
        raise ValueError("no such product")
    if math.prod(right[:-2]) == 1:
        return _built_in("matmul", (math.prod(left[:-1]), k, n), a, constant_b=constant_b)
    batch = math.prod(np.broadcast_shapes(left[:-2], right[:-2]))
    return _built_in("matmul", (m, k, n), a, batch=batch)


def _convolution(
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
        return _built_in("conv2d", (*image, weight.shape[0], window[0]), x, bool(passes), **options)
    sizes = zip(image[2:], window, stride, padding, dilation, strict=True)
    positions = image[0] * math.prod(
        (n + 2 * p - d * (r - 1) - 1) // s + 1 for n, r, s, p, d in sizes
    )
    output = replace(x, shape=(positions, weight.shape[0]))
    asked = {"backward": bool(passes), "stride": stride[0] > 1 and stride[0]}
    params = tuple(pair for pair in asked.items() if pair[1])
    flops = 2 * positions * weight.size * (passes or 1)
    shape = _text([image, weight.shape])
    return OperatorWork(f"conv{axes}d", shape, params, x.dtype, flops, _bytes([x, weight, output]))


def _attention(
    q: TracedTensor, k: TracedTensor, v: TracedTensor, causal: bool, backward: bool = False
) -> OperatorWork:
    (b, h, queries, d), (_, kv_heads, s, _) = q.shape, k.shape
    if v.shape != k.shape or queries > s or (causal and queries != s):
        pairs = b * h * queries * s
        flops = None if causal else 2 * pairs * (d + v.shape[-1]) * (2 if backward else 1)
        params = (("backward", True),) if backward else ()
        return OperatorWork(
            "attention", _text([q.shape, k.shape]), params, q.dtype, flops, _bytes([q, k, v, q])
        )
    fewer = {
        "kv_heads": kv_heads if kv_heads != h else None,
        "queries": queries if queries != s else None,
    }
    return _built_in("attention", (b, h, s, d), q, backward, causal=causal, **fewer)


def _by_rows(name: str, x: TracedTensor, width: int, backward: bool = False) -> OperatorWork:
    return _built_in(name, (x.size // width, width), x, backward)


def _streaming(
    name: str, read: Sequence[TracedTensor], written: Sequence[TracedTensor], flops: float
) -> OperatorWork:
    shape = _text([each.shape for each in read])
    return OperatorWork(name, shape, (), read[0].dtype, flops, _bytes([*read, *written]))


class _Call:
    """The arguments of one of PyTorch's operators."""

    def __init__(self, args: Mapping[str, Any]) -> None:
        self._dims = args.get("Input Dims") or args.get("Input dims") or []
        self._types, self._values = args.get("Input type") or [], args.get("Concrete Inputs")
        self._strides = args.get("Input Strides") or []

    def __getitem__(self, at: int) -> TracedTensor:
        strides = self._strides[at] if at < len(self._strides) else None
        plain = not strides or strides[-1] == 1
        return replace(TracedTensor.of(self._dims[at], self._types[at]), is_nchw=plain)

    def value(self, at: int) -> Any:
        """Recorded since PyTorch 2.1."""
        return json.loads(self._values[at].lower())  # type: ignore[index]

    def values(self, *positions: int) -> list[Any]:
        return list(map(self.value, positions))

    def flag(self, at: int) -> bool:
        """By its place among the booleans alone, around which releases have added arguments."""
        flags = [each == "True" for each in self._values or () if each in ("True", "False")]
        return bool(flags[at])

    @property
    def tensors(self) -> list[TracedTensor]:
        pairs = zip(self._dims, self._types, strict=False)
        return [TracedTensor.of(d, kind) for d, kind in pairs if d and isinstance(d[0], int)]

    def listed(self, at: int) -> list[Shape]:
        return [tuple(each) for each in self._dims[at]]


def _linear(x: TracedTensor, weight: TracedTensor) -> OperatorWork:
    return _product(x, replace(weight, shape=weight.shape[::-1]), constant_b=True)


def _aten_convolution(call: _Call) -> OperatorWork:
    if call.value(6):
        x, weight = call[0], call[1]
        flops = 2 * x.size // x.shape[1] * weight.size
        return OperatorWork("conv_transpose", _text([x.shape, weight.shape]), (), x.dtype, flops)
    return _convolution(call[0], call[1], call.values(3, 4, 5), call.value(8))


def _aten_convolution_backward(call: _Call) -> OperatorWork:
    if call.value(7) or not (passes := sum(call.value(10)[:2])):
        raise ValueError("its work is not known")
    return _convolution(call[1], call[2], call.values(4, 5, 6), call.value(9), passes)


def _softmax(call: _Call) -> OperatorWork:
    x = call[0]
    if call.value(1) not in (-1, len(x.shape) - 1):
        return _streaming("softmax", [x], [x], 5 * x.size)
    return _by_rows("softmax", x, x.shape[-1])


# Which of each fused attention's booleans says that it is causal. In a backward pass, the last.
_CAUSAL_FLAGS = {
    "flash_attention": 0,
    "flash_attention_for_cpu": 0,
    "fused_attention_overrideable": 0,
    "efficient_attention": -1,
    "cudnn_attention": -2,
}


def _fused_attention(flag: int, call: _Call) -> OperatorWork:
    return _attention(call[0], call[1], call[2], call.flag(flag))


def _pooling(name: str, call: _Call) -> OperatorWork:
    """Its output is the smaller part of its traffic, and is counted only by its stride."""
    x, window = call[0], call.value(1)
    shrinks = math.prod(call.value(2) or window) if name.startswith(("max", "avg")) else x.size
    return _streaming(name, [x], [replace(x, shape=(x.size // shrinks,))], x.size)


_ATEN: dict[str, Callable[[_Call], OperatorWork]] = {
    "linear": lambda c: _linear(c[0], c[1]),
    **dict.fromkeys(
        ("matmul", "mm", "bmm", "mv", "_scaled_mm", "_int_mm"), lambda c: _product(c[0], c[1])
    ),
    **dict.fromkeys(("addmm", "baddbmm", "_addmm_activation"), lambda c: _product(c[1], c[2])),
    **dict.fromkeys(
        ("conv1d", "conv2d", "conv3d"),
        lambda c: _convolution(c[0], c[1], c.values(3, 4, 5), c.value(6)),
    ),
    **dict.fromkeys(("convolution", "_convolution"), _aten_convolution),
    "convolution_backward": _aten_convolution_backward,
    "scaled_dot_product_attention": lambda c: _attention(c[0], c[1], c[2], c.value(5)),
    **{
        f"_scaled_dot_product_{name}": partial(_fused_attention, flag)
        for name, flag in _CAUSAL_FLAGS.items()
    },
    **dict.fromkeys(
        (f"_scaled_dot_product_{name}_backward" for name in _CAUSAL_FLAGS),
        lambda c: _attention(c[1], c[2], c[3], c.flag(-1), True),
    ),
    **dict.fromkeys(
        ("layer_norm", "native_layer_norm"),
        lambda c: _by_rows("layernorm", c[0], math.prod(c.value(1))),
    ),
    "native_layer_norm_backward": lambda c: _by_rows(
        "layernorm", c[1], math.prod(c.value(2)), True
    ),
    "rms_norm": lambda c: _by_rows("rmsnorm", c[0], math.prod(c.value(1))),
    **dict.fromkeys(("softmax", "_softmax"), _softmax),
    "embedding": lambda c: _built_in("embedding", (c[1].size, *c[0].shape), c[0]),
    **dict.fromkeys(
        ("batch_norm", "native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm"),
        lambda c: _streaming("batch_norm", [c[0]], [c[0]], 2 * c[0].size),
    ),
    **dict.fromkeys(
        (f"{library}_batch_norm_backward" for library in ("native", "cudnn", "miopen")),
        lambda c: _streaming("batch_norm_backward", [c[0], c[1]], [c[0]], 4 * c[0].size),
    ),
    "max_pool2d": lambda c: _pooling("max_pool2d", c),
    "avg_pool2d": lambda c: _pooling("avg_pool2d", c),
    "adaptive_avg_pool2d": lambda c: _pooling("adaptive_avg_pool2d", c),
    "copy_": lambda c: _streaming("copy", [c[1]], [c[0]], 0),
}
_ELEMENTWISE = re.compile(
    r"(add|r?sub|mul|div|neg|pow|r?sqrt|exp|log|tanh|sigmoid|(leaky_)?relu6?|gelu|silu|erf|sin|cos|abs"
    r"|clamp(_m(in|ax))?|hard(tanh|swish|sigmoid)|addc(mul|div)|lerp|where|masked_fill"
    r"|(threshold|gelu|silu|tanh|sigmoid)_backward)_?"
)
_REDUCTIONS = ("sum", "mean", "amax", "var", "norm", "linalg_vector_norm")
_VIEWS = re.compile(
    r"(_unsafe_)?view(_as)?|t|transpose|permute|expand(_as)?|slice|select|narrow|as_strided|(un)?squeeze"
    r"|detach|(_reshape_)?alias|split(_with_sizes)?|chunk|unbind|unflatten|empty(_like|_strided)?|lift_fresh"
)
# These do nothing unless they call another operator, such as a copy.
_MAYBE_VIEWS = ("reshape", "contiguous", "to", "flatten", "type_as", "dropout", "clone", "_to_copy")
AS_VIEW = OperatorWork(VIEWS)


def may_be_view(name: str) -> bool:
    return name.removeprefix("aten::") in _MAYBE_VIEWS


def of_pytorch(name: str, args: Mapping[str, Any]) -> OperatorWork:
    own, call = name.removeprefix("aten::"), _Call(args)
    if _VIEWS.fullmatch(own):
        return AS_VIEW
    try:
        if own in _ATEN:
            return _ATEN[own](call)
        read = call.tensors
        if _ELEMENTWISE.fullmatch(own):
            like = next((each for each in read if each.dtype != "bool"), read[0])
            output = replace(like, shape=np.broadcast_shapes(*(each.shape for each in read)))
            return _streaming(own, read, [output], output.size)._replace(dtype=like.dtype)
        if own in _REDUCTIONS:
            return _streaming(own, read[:1], [], read[0].size)
        if own == "cat":
            return OperatorWork(own, _text(call.listed(0)))
    except (ValueError, TypeError, LookupError, ZeroDivisionError, AttributeError):
        pass
    try:
        read = call.tensors
        return OperatorWork(
            own, _text([x.shape for x in read]), (), read[0].dtype if read else None
        )
    except (ValueError, TypeError, LookupError):
        return OperatorWork(own)


_ONNX_PRODUCTS = re.compile(r"(Fused)?(MatMul|Gemm)|FullyConnected")
_ONNX_INTEGER_PRODUCTS = re.compile(
    r"MatMulInteger(ToFloat)?|DynamicQuantizeMatMul|QLinearMatMul|QGemm"
)
_ONNX_CONVOLUTIONS = ("Conv", "FusedConv", "Convolution", "GroupConvolution")
_ONNX_VIEWS = ("Reshape", "Squeeze", "Unsqueeze", "Flatten", "Shape", "Identity")
_ONNX_STREAMING = re.compile(
    r"Add|Sub|Mul|Div|Pow|Sqrt|Erf|Tanh|Sigmoid|Relu|Clip|Where|Cast|Transpose|Concat|Eltwise|Convert"
    r"|(Bias|Fast|Quick)?Gelu|Reorder(Input|Output)?|(Max|(Global)?Average)Pool|Pooling|Reduce\w*|MVN"
    r"|\w*(Layer|Batch)Normalization|Softmax"
)


def _inferred_convolution(x: TracedTensor, weight: TracedTensor, y: TracedTensor) -> OperatorWork:
    """The engines record no attributes, so only a geometry that the shapes settle is replayed."""
    filters, groups = (
        y.shape[1],
        x.shape[1] * y.shape[1] * math.prod(weight.shape[2 - len(x.shape) :]) // weight.size,
    )
    window, flops = weight.shape[2 - len(x.shape) :], 2 * y.size * weight.size // filters
    if len(window) == 2 and groups:
        plain = replace(weight, shape=(filters, x.shape[1] // groups, *window))
        for stride in dict.fromkeys([round(x.shape[2] / y.shape[2]), 1]):
            for padding in (window[0] // 2, 0):
                work = _convolution(x, plain, [[stride], [padding], [1]], groups)
                if work.flops == flops:
                    return work
    return OperatorWork(
        f"conv{len(window)}d",
        _text([x.shape, weight.shape]),
        (),
        x.dtype,
        flops,
        _bytes([x, weight, y]),
    )


def of_onnx(name: str, args: Mapping[str, Any]) -> OperatorWork:
    """From ONNX Runtime's profiler, or from OpenVINO's in the same form."""
    if name in _ONNX_VIEWS:
        return AS_VIEW
    read, written = (
        [
            TracedTensor.of(shape, kind)
            for each in args.get(key) or ()
            for kind, shape in each.items()
        ]
        for key in ("input_type_shape", "output_type_shape")
    )
    try:
        x, y = read[0], written[0]
        if (integer := _ONNX_INTEGER_PRODUCTS.fullmatch(name)) or _ONNX_PRODUCTS.fullmatch(name):
            # Weights that it has repacked are left out of the record.
            stacked = len(read) > 1 and math.prod(read[1].shape[:-2]) > 1
            rows, n = y.size // y.shape[-1], y.shape[-1]
            if x.size % rows or x.size // rows not in x.shape[-2:]:
                raise ValueError("its left side is broadcast")
            like = TracedTensor((), "int8", 1) if integer else x
            if stacked:
                return _built_in(
                    "matmul", (y.shape[-2], x.size // rows, n), like, batch=rows // y.shape[-2]
                )
            return _built_in("matmul", (rows, x.size // rows, n), like, constant_b=True)
        if name in _ONNX_CONVOLUTIONS:
            return _inferred_convolution(x, read[1], y)
        if name == "LayerNormalization":
            return _by_rows("layernorm", x, read[1].size if len(read) > 1 else x.shape[-1])
        if _ONNX_STREAMING.fullmatch(name):
            return _streaming(name, read, written[:1], max(x.size, y.size))
    except (ValueError, LookupError, ZeroDivisionError):
        pass
    return OperatorWork(name, _text([x.shape for x in read]), (), read[0].dtype if read else None)
