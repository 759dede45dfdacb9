"""The work of ONNX Runtime's and OpenVINO's operators, from their inputs and outputs."""

import math
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from jido.profiling.work import (
    AS_VIEW,
    OperatorWork,
    TracedTensor,
    built_in,
    by_rows,
    bytes_of,
    convolution,
    shapes_text,
    streaming,
)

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
                work = convolution(x, plain, [[stride], [padding], [1]], groups)
                if work.flops == flops:
                    return work
    return OperatorWork(
        f"conv{len(window)}d",
        shapes_text([x.shape, weight.shape]),
        (),
        x.dtype,
        flops,
        bytes_of([x, weight, y]),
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
                return built_in(
                    "matmul", (y.shape[-2], x.size // rows, n), like, batch=rows // y.shape[-2]
                )
            return built_in("matmul", (rows, x.size // rows, n), like, constant_b=True)
        if name in _ONNX_CONVOLUTIONS:
            return _inferred_convolution(x, read[1], y)
        if name == "LayerNormalization":
            return by_rows("layernorm", x, read[1].size if len(read) > 1 else x.shape[-1])
        if _ONNX_STREAMING.fullmatch(name):
            return streaming(name, read, written[:1], max(x.size, y.size))
    except (ValueError, LookupError, ZeroDivisionError):
        pass
    return OperatorWork(
        name, shapes_text([x.shape for x in read]), (), read[0].dtype if read else None
    )
