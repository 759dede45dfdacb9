"""What an ONNX file takes, and what it is made of."""

import math
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

import onnx

from jido.backends.adapter import Unsupported

_FLOATS = {
    onnx.TensorProto.FLOAT: "fp32",
    onnx.TensorProto.FLOAT16: "fp16",
    onnx.TensorProto.BFLOAT16: "bf16",
}
_RANDOM = re.compile("Random|Bernoulli|Multinomial")
_QUANTIZED = ("Quantize", "QLinear", "Integer", "QGemm", "QAttention")


def describe(path: str) -> dict[str, Any]:
    graph = onnx.load(path, load_external_data=False).graph
    weights = {each.name: each for each in graph.initializer}
    counts: Counter[int] = Counter()
    for each in weights.values():
        counts[each.data_type] += math.prod(each.dims)
    inputs = [_input(each) for each in graph.input if each.name not in weights]
    kinds = {node.op_type for node in graph.node}
    floats = [kind for kind, _ in counts.most_common()] + [
        each.type.tensor_type.elem_type for each in graph.input
    ]
    dtype = next((_FLOATS[kind] for kind in floats if kind in _FLOATS), "fp32")
    if kinds & {"MatMulNBits", "MatMulBnb4"}:
        dtype = "int4"
    elif any(word in kind for kind in kinds for word in _QUANTIZED):
        dtype = "int8"
    # Packed weights hold several to an element.
    parameters = None if dtype == "int4" else sum(counts.values())
    in_convolutions = Counter[bool]()
    for node in graph.node:
        if re.match("Conv|MatMul|Gemm", node.op_type) and node.input[1] in weights:
            in_convolutions[node.op_type.startswith("Conv")] += math.prod(
                weights[node.input[1]].dims
            )
    return {
        "inputs": inputs,
        "outputs": [each.name for each in graph.output],
        "dtype": dtype,
        "parameters": parameters,
        "files": _weight_files(graph),
        "convolutional": in_convolutions[True] > in_convolutions[False],
        "random": any(map(_RANDOM.match, _operators(graph))),
    }


def weight_files(path: str) -> list[str]:
    """The names of the files beside it that hold its weights."""
    return _weight_files(onnx.load(path, load_external_data=False).graph)


def copy_without_notes(path: str, to: str) -> list[str]:
    """Exporters note each node's stack trace, with paths and source. Returns its weights' files."""
    model, files = onnx.load(path, load_external_data=False), set[str]()

    def clear(message: Any) -> None:
        if isinstance(message, onnx.TensorProto):
            files.update(each.value for each in message.external_data if each.key == "location")
        for field in message.DESCRIPTOR.fields:
            if field.name in ("doc_string", "metadata_props"):
                message.ClearField(field.name)
            elif field.message_type and hasattr(inner := getattr(message, field.name), "add"):
                for each in inner:
                    clear(each)
            elif field.message_type and message.HasField(field.name):
                clear(inner)

    clear(model)
    with open(to, "wb") as file:
        file.write(model.SerializeToString())
    return sorted(files)


def _tensors(graph: Any) -> Iterator[Any]:
    yield from graph.initializer
    for each in (each for node in graph.node for each in node.attribute):
        yield from _tensors(each.g) if each.HasField("g") else [each.t]


def _weight_files(graph: Any) -> list[str]:
    entries = (entry for each in _tensors(graph) for entry in each.external_data)
    return sorted({entry.value for entry in entries if entry.key == "location"})


def filter_shapes(path: str) -> set[tuple[int, ...]]:
    """Of all that may be a convolution's weights."""
    graph = onnx.load(path, load_external_data=False).graph
    constants = [each.t for node in graph.node for each in node.attribute if each.HasField("t")]
    return {tuple(each.dims) for each in (*graph.initializer, *constants) if len(each.dims) > 2}


def _operators(graph: Any) -> Iterator[str]:
    for node in graph.node:
        yield node.op_type
        for inner in (each.g for each in node.attribute if each.HasField("g")):
            yield from _operators(inner)


def _input(node: Any) -> dict[str, Any]:
    """A dynamic dimension is its name, or INPUT.AXIS if it has none."""
    tensor = node.type.tensor_type
    element = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type) if tensor.elem_type else None
    if element is None or element.kind not in "fiub" or not tensor.HasField("shape"):
        raise Unsupported(f"its input {node.name} is not a tensor of plain numbers and known rank")
    shape = [
        dim.dim_value if dim.dim_value > 0 else dim.dim_param or f"{node.name}.{axis}"
        for axis, dim in enumerate(tensor.shape.dim)
    ]
    return {"name": node.name, "dtype": element.name, "shape": shape}
