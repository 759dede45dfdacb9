"""The work of PyTorch's operators, from the arguments that its profiler recorded."""

import json
import math
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from jido.profiling.work import (
    AS_VIEW,
    OperatorWork,
    Shape,
    TracedTensor,
    attention,
    built_in,
    by_rows,
    convolution,
    product,
    shapes_text,
    streaming,
)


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
    return product(x, replace(weight, shape=weight.shape[::-1]), constant_b=True)


def _aten_convolution(call: _Call) -> OperatorWork:
    if call.value(6):
        x, weight = call[0], call[1]
        flops = 2 * x.size // x.shape[1] * weight.size
        return OperatorWork(
            "conv_transpose", shapes_text([x.shape, weight.shape]), (), x.dtype, flops
        )
    return convolution(call[0], call[1], call.values(3, 4, 5), call.value(8))


def _aten_convolution_backward(call: _Call) -> OperatorWork:
    if call.value(7) or not (passes := sum(call.value(10)[:2])):
        raise ValueError("its work is not known")
    return convolution(call[1], call[2], call.values(4, 5, 6), call.value(9), passes)


def _softmax(call: _Call) -> OperatorWork:
    x = call[0]
    if call.value(1) not in (-1, len(x.shape) - 1):
        return streaming("softmax", [x], [x], 5 * x.size)
    return by_rows("softmax", x, x.shape[-1])


# Which of each fused attention's booleans says that it is causal. In a backward pass, the last.
_CAUSAL_FLAGS = {
    "flash_attention": 0,
    "flash_attention_for_cpu": 0,
    "fused_attention_overrideable": 0,
    "efficient_attention": -1,
    "cudnn_attention": -2,
}


def _fused_attention(flag: int, call: _Call) -> OperatorWork:
    return attention(call[0], call[1], call[2], call.flag(flag))


def _pooling(name: str, call: _Call) -> OperatorWork:
    """Its output is the smaller part of its traffic, and is counted only by its stride."""
    x, window = call[0], call.value(1)
    shrinks = math.prod(call.value(2) or window) if name.startswith(("max", "avg")) else x.size
    return streaming(name, [x], [replace(x, shape=(x.size // shrinks,))], x.size)


_ATEN: dict[str, Callable[[_Call], OperatorWork]] = {
    "linear": lambda c: _linear(c[0], c[1]),
    **dict.fromkeys(
        ("matmul", "mm", "bmm", "mv", "_scaled_mm", "_int_mm"), lambda c: product(c[0], c[1])
    ),
    **dict.fromkeys(("addmm", "baddbmm", "_addmm_activation"), lambda c: product(c[1], c[2])),
    **dict.fromkeys(
        ("conv1d", "conv2d", "conv3d"),
        lambda c: convolution(c[0], c[1], c.values(3, 4, 5), c.value(6)),
    ),
    **dict.fromkeys(("convolution", "_convolution"), _aten_convolution),
    "convolution_backward": _aten_convolution_backward,
    "scaled_dot_product_attention": lambda c: attention(c[0], c[1], c[2], c.value(5)),
    **{
        f"_scaled_dot_product_{name}": partial(_fused_attention, flag)
        for name, flag in _CAUSAL_FLAGS.items()
    },
    **dict.fromkeys(
        (f"_scaled_dot_product_{name}_backward" for name in _CAUSAL_FLAGS),
        lambda c: attention(c[1], c[2], c[3], c.flag(-1), True),
    ),
    **dict.fromkeys(
        ("layer_norm", "native_layer_norm"),
        lambda c: by_rows("layernorm", c[0], math.prod(c.value(1))),
    ),
    "native_layer_norm_backward": lambda c: by_rows("layernorm", c[1], math.prod(c.value(2)), True),
    "rms_norm": lambda c: by_rows("rmsnorm", c[0], math.prod(c.value(1))),
    **dict.fromkeys(("softmax", "_softmax"), _softmax),
    "embedding": lambda c: built_in("embedding", (c[1].size, *c[0].shape), c[0]),
    **dict.fromkeys(
        ("batch_norm", "native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm"),
        lambda c: streaming("batch_norm", [c[0]], [c[0]], 2 * c[0].size),
    ),
    **dict.fromkeys(
        (f"{library}_batch_norm_backward" for library in ("native", "cudnn", "miopen")),
        lambda c: streaming("batch_norm_backward", [c[0], c[1]], [c[0]], 4 * c[0].size),
    ),
    "max_pool2d": lambda c: _pooling("max_pool2d", c),
    "avg_pool2d": lambda c: _pooling("avg_pool2d", c),
    "adaptive_avg_pool2d": lambda c: _pooling("adaptive_avg_pool2d", c),
    "copy_": lambda c: streaming("copy", [c[1]], [c[0]], 0),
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
            return streaming(own, read, [output], output.size)._replace(dtype=like.dtype)
        if own in _REDUCTIONS:
            return streaming(own, read[:1], [], read[0].size)
        if own == "cat":
            return OperatorWork(own, shapes_text(call.listed(0)))
    except (ValueError, TypeError, LookupError, ZeroDivisionError, AttributeError):
        pass
    try:
        read = call.tensors
        return OperatorWork(
            own, shapes_text([x.shape for x in read]), (), read[0].dtype if read else None
        )
    except (ValueError, TypeError, LookupError):
        return OperatorWork(own)
