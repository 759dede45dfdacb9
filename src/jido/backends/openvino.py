"""OpenVINO: its adapter, its engine for whole models, and NNCF as its quantiser.

The precision is set explicitly, and read back from the executed graph.
"""

import json
from collections.abc import Mapping, Sequence
from importlib.metadata import PackageNotFoundError, version
from itertools import takewhile
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import openvino as ov
from openvino import opset13 as ops

from jido.backends.adapter import (
    Accelerator,
    Allocator,
    Launch,
    NoDevice,
    Program,
    Target,
    Unsupported,
    exported_file,
)
from jido.backends.engine import Batches, EngineOrder, ModelVariant, in_turns
from jido.dtypes import WHOLE_TYPES, Array, pack, unpack
from jido.ops import Problem, formulated
from jido.ops.programs import Recipe, arranged
from jido.timing.blocks import Timer

_FLOATS = {"fp32": ov.Type.f32, "fp16": ov.Type.f16, "bf16": ov.Type.bf16}
_TYPES = {**_FLOATS, **{name: ov.Type(np.dtype(name)) for name in WHOLE_TYPES}}
_DTYPE_OF = {element.get_type_name(): dtype for dtype, element in _TYPES.items()}
_PRODUCT_LAYERS = ("MatMul", "FullyConnected", "Convolution", "ScaledDotProductAttention")


def _quantized(node: Any, constant: bool) -> Any:
    """int8 values in the one form for which the plug-in picks its integer kernels."""
    if constant:
        return ops.multiply(ops.convert(node, "f32"), np.float32(1))
    ends = [np.float32(each) for each in (-128, 127)]
    return ops.fake_quantize(ops.convert(node, "f32"), *ends, *ends, 256)


def _model(recipe: Recipe, problem: Problem, operands: Sequence[Array]) -> Any:
    nodes, parameters = [], []
    for operand, values in zip(problem.operands, operands, strict=True):
        dtype = problem.dtype_of(operand)
        if operand.constant:
            node = ov.op.Constant(_host_tensor(values, dtype))
        else:
            node = ops.parameter(
                arranged(values, recipe.layouts.get(operand.name)).shape, _TYPES[dtype]
            )
            node.output(0).set_names({operand.name})
            parameters.append(node)
        nodes.append(_quantized(node, operand.constant) if dtype == "int8" else node)
    return ov.Model([recipe.build(*nodes)], parameters)


def _executed(compiled: Any) -> tuple[str | None, str | None]:
    """The precision and the primitive of the layers that multiply."""
    layers = [
        [
            node.rt_info[key].astype(str)
            for key in ("layerType", "runtimePrecision", "primitiveType")
        ]
        for node in compiled.get_runtime_model().get_ordered_ops()
    ]
    products = [layer for layer in layers if layer[0] in _PRODUCT_LAYERS]
    precisions = {layer[1] for layer in products}
    if not products:
        # Fused attention is an anonymous Subgraph, compiled at the model's precision.
        precisions = {compiled.get_property("INFERENCE_PRECISION_HINT").get_type_name()}
    dtype = _DTYPE_OF.get(precisions.pop()) if len(precisions) == 1 else None
    dtype = "int8" if dtype == "uint8" else dtype
    return dtype, products[0][2] if products else None


def _write(tensor: Any, values: Array, dtype: str) -> Any:
    # NumPy has no bf16, so such a tensor shows its memory as fp16.
    tensor.data[...] = pack(values, dtype).view(np.float16) if dtype == "bf16" else values
    return tensor


def _host_tensor(values: Array, dtype: str) -> Any:
    return _write(ov.Tensor(_TYPES[dtype], ov.Shape(values.shape)), values, dtype)


def _taken(model: Any, named: Mapping[str, Any]) -> dict[str, Any]:
    """Those of the named arrays that a model has an input for."""
    names = {name for port in model.inputs for name in port.names}
    return {name: array for name, array in named.items() if name in names}


def reshaped(model: Any, inputs: Mapping[str, Array], varying: Sequence[str]) -> Any:
    """For the shapes of these inputs, which is fastest, but for any length of those `varying`."""
    shapes = {name: list(values.shape) for name, values in _taken(model, inputs).items()}
    for name in shapes.keys() & varying:
        shapes[name][1] = -1
    model.reshape({name: ov.PartialShape(shape) for name, shape in shapes.items()})
    return model


class ModelRequest:
    """One caller of a whole model. It reads the inputs where they are, and copies the outputs."""

    def __init__(self, compiled: Any) -> None:
        self.request, self._latest = compiled.create_infer_request(), list[Array]()
        self._takes = {name for port in compiled.inputs for name in port.names}
        self._gives = [port.names for port in compiled.outputs]

    def enter(self) -> None:
        """A compiled model brings its own threads."""

    def feed(self, feeds: Mapping[str, Array]) -> Launch:
        request, given = self.request, {n: x for n, x in feeds.items() if n in self._takes}

        def launch() -> None:
            self._latest = list(request.infer(given, share_inputs=True).values())

        return launch

    def outputs(self) -> dict[str, Array]:
        return {n: x for names, x in zip(self._gives, self._latest, strict=True) for n in names}


class _Request:
    """One caller of a compiled model."""

    def __init__(self, compiled: Any) -> None:
        self._compiled, self.request = compiled, compiled.create_infer_request()

    def bind(self, tensors: Mapping[str, Any]) -> None:
        for name, tensor in _taken(self._compiled, tensors).items():
            self.request.set_tensor(name, tensor)

    def host_launch(self) -> Launch:
        request = self.request
        outputs, infer = request.output_tensors, request.infer
        moving = any(port.partial_shape.is_dynamic for port in request.model_outputs)

        def launch() -> Any:
            infer(share_outputs=True)
            return request.output_tensors if moving else outputs

        return launch

    def device_launch(self, outputs: Sequence[Any]) -> Launch:
        request = self.request
        for position, output in enumerate(outputs):
            request.set_output_tensor(position, output)

        def launch() -> Any:
            request.start_async()  # infer() would copy the output to the host.
            request.wait()
            return outputs

        return launch


def find_device(core: Any, device: str) -> str:
    if device == "cpu":
        return "CPU"
    kind = "NPU" if device == "npu" else "GPU"
    # The GPU plug-in lists every OpenCL device, other vendors' too.
    found = [
        name
        for name in core.available_devices
        if name.startswith(kind) and "Intel" in core.get_property(name, "FULL_DEVICE_NAME")
    ]
    if len(found) != 1:
        raise NoDevice(f"OpenVINO finds {len(found)} Intel {kind}s where it needs exactly one")
    return str(found[0])


class Adapter:
    version = ov.__version__.split("-")[0]

    def __init__(self, target: Target) -> None:
        self.target = target
        self.core = ov.Core()
        self._device = find_device(self.core, target.device)
        self._capabilities = self.core.get_property(self._device, "OPTIMIZATION_CAPABILITIES")
        on_cpu = target.device == "cpu"
        self.dtypes = [
            dtype
            for dtype in target.offered(_TYPES)
            if on_cpu or dtype.upper() in self._capabilities
        ]
        self._remote_dtypes: dict[int, str] = {}
        self.accelerator = None if on_cpu else Accelerator(Allocator(self._device_bytes))

    def _device_bytes(self) -> int:
        if self.target.device == "npu":
            return int(self.core.get_property(self._device, "NPU_DEVICE_ALLOC_MEM_SIZE"))
        return sum(self.core.get_property(self._device, "GPU_MEMORY_STATISTICS").values())

    def _tensor(self, shape: Any, dtype: str) -> Any:
        """It owns its memory; one made from an array would only borrow it."""
        if not self.accelerator:
            return ov.Tensor(_TYPES[dtype], ov.Shape(shape))
        context = self.core.get_default_context(self._device)
        if self.target.device == "npu":
            return context.create_host_tensor(_TYPES[dtype], ov.Shape(shape))
        tensor = context.create_tensor(_TYPES[dtype], ov.Shape(shape), {})
        self._remote_dtypes[id(tensor)] = dtype  # Such a tensor does not tell Python its type.
        return tensor

    def place(self, values: Array, dtype: str) -> Any:
        return self.overwrite(self._tensor(values.shape, dtype), values, dtype)

    def overwrite(self, array: Any, values: Array, dtype: str) -> Any:
        if isinstance(array, ov.RemoteTensor):
            array.copy_from(_host_tensor(values, dtype))
        else:
            _write(array, values, dtype)
        return array

    def fetch(self, result: Any) -> Array:
        if isinstance(result, ov.RemoteTensor):
            host = ov.Tensor(_TYPES[self._remote_dtypes[id(result)]], result.get_shape())
            result.copy_to(host)
            result = host
        if not isinstance(result, ov.Tensor):
            return np.asarray(result)
        dtype = _DTYPE_OF[result.element_type.get_type_name()]
        return unpack(result.data, dtype)

    def wait(self, result: Any) -> object:
        """A synchronous request returns only when it has finished."""
        return result

    def build(self, problem: Problem, operands: Sequence[Array]) -> Program:
        if problem.dtype == "int8" and self.target.computes_in("int8") == "int32":
            raise Unsupported("without VNNI, OpenVINO's int8 sums saturate and are not exact")
        recipe: Recipe | None = None
        if path := exported_file(problem):
            model = self.read(path)
        else:
            recipe = formulated(problem, "openvino", self.target)
            assert recipe
            model = _model(recipe, problem, operands)
        compiled = self.compile(model, self.config(problem.dtype, self.target.threads))
        request = _Request(compiled)
        if self.accelerator:
            outputs = [
                self._tensor(port.shape, _DTYPE_OF[port.element_type.get_type_name()])
                for port in compiled.outputs
            ]
            launch = request.device_launch(outputs)
        else:
            launch = request.host_launch()
        names = [each.name for each in problem.operands if not each.constant]

        def bind(arrays: Sequence[Any]) -> Launch:
            request.bind(dict(zip(names, arrays, strict=True)))
            return launch

        layouts = (recipe.layouts, recipe.output_layout) if recipe else ({}, None)
        if self.accelerator:
            return Program(bind, None if problem.dtype == "int8" else problem.dtype, *layouts, True)
        ran, primitive = self.computed(compiled)
        return Program(bind, ran, *layouts, True, primitive)

    def computed(self, compiled: Any) -> tuple[str | None, str | None]:
        """The dtype that a CPU really computes the products in, and their primitive."""
        ran, primitive = _executed(compiled)
        return ran and self.target.computes_in(ran), primitive

    def read(self, path: str) -> Any:
        try:
            return self.core.read_model(path)
        except Exception as error:
            lacking = [line for line in str(error).splitlines() if "No conversion" in line]
            if lacking:
                raise Unsupported(f"OpenVINO cannot read it: {lacking[0].strip('- ')}") from error
            raise

    def config(self, dtype: str, threads: int, streams: int = 1) -> dict[str, str]:
        """`threads` is for each stream."""
        # Left alone, or asked for a type that it lacks, the plug-in silently picks bf16.
        precision = dtype if dtype in _FLOATS and dtype.upper() in self._capabilities else "fp32"
        config = {"INFERENCE_PRECISION_HINT": _TYPES[precision].get_type_name()}
        config.update(
            {"NUM_STREAMS": str(streams)} if streams > 1 else {"PERFORMANCE_HINT": "LATENCY"}
        )
        if self._device == "CPU":
            config["INFERENCE_NUM_THREADS"] = str(threads * streams)
            config["DYNAMIC_QUANTIZATION_GROUP_SIZE"] = "0"
        return config

    def compile(self, model: Any, config: dict[str, str]) -> Any:
        return self.core.compile_model(model, self._device, config)


def _ports(ports: Any) -> list[dict[str, list[int]]]:
    fixed = takewhile(lambda port: port.get_partial_shape().is_static, ports)
    return [{port.get_element_type().get_type_name(): list(port.get_shape())} for port in fixed]


class Engine:
    def __init__(self, order: EngineOrder) -> None:
        self._adapter = Adapter(order.target)
        self.facts: dict[str, Any] = {"version": self._adapter.version}

    def _compiled(
        self, variant: ModelVariant, feeds: Mapping[str, Array], config: dict[str, str]
    ) -> Any:
        model = reshaped(self._adapter.read(variant.path), feeds, variant.varying)
        return self._adapter.compile(model, config)

    def profile(
        self, feeds: Mapping[str, Array], variant: ModelVariant, folder: str
    ) -> dict[str, Any]:
        """Its counters hold each layer's mean time. They are saved in ONNX Runtime's form."""
        config = self._adapter.config(variant.dtype, variant.threads)
        counted = self._compiled(variant, feeds, {**config, "PERF_COUNT": "YES"})
        plain, stream = ModelRequest(self._compiled(variant, feeds, config)), ModelRequest(counted)
        timer, walls_s = Timer(stream.feed(feeds), lambda result: result), []
        said = in_turns(plain.feed(feeds), lambda: walls_s.append(timer.per_call_s(1)))
        layers = {x.get_friendly_name(): x for x in counted.get_runtime_model().get_ordered_ops()}
        events, at_us = [], 0.0
        for each in stream.request.profiling_info:
            if (length_us := each.real_time.total_seconds() * 1e6) and each.node_name in layers:
                layer = layers[each.node_name]
                args = {
                    "op_name": layer.rt_info["layerType"].astype(str),
                    "input_type_shape": _ports(layer.inputs()),
                    "output_type_shape": _ports(layer.outputs()),
                }
                name = f"{each.node_name}_kernel_time"
                events.append(
                    {"cat": "Node", "name": name, "ts": at_us, "dur": length_us, "args": args}
                )
                at_us += length_us
        whole_us = max(fmean(walls_s) * 1e6, at_us)
        events.append({"cat": "Session", "name": "model_run", "ts": 0, "dur": whole_us})
        (path := Path(folder, "trace.json")).write_text(
            json.dumps([{**x, "ph": "X"} for x in events])
        )
        return {**said, "warm_up": 0, "traces": [str(path)]}

    def streams(
        self, variant: ModelVariant, feeds: Mapping[str, Array]
    ) -> tuple[list[ModelRequest], dict[str, Any]]:
        adapter = self._adapter
        config = adapter.config(variant.dtype, variant.threads, variant.streams)
        compiled = self._compiled(variant, feeds, config)
        facts: dict[str, Any] = {"config": config}
        if not adapter.accelerator and not variant.dtype.startswith("int"):
            facts["compute_dtype"], facts["implementation"] = adapter.computed(compiled)
        return [ModelRequest(compiled) for _ in range(variant.streams)], facts


class Quantizer:
    file_name = "model.xml"

    def __init__(self) -> None:
        try:
            self.versions = ov.__version__, version("nncf")
        except PackageNotFoundError as error:
            raise ModuleNotFoundError(name="nncf") from error

    def write(self, path: Path, to: Path, batches: Batches, saturates: bool) -> None:
        import nncf

        model = ov.Core().read_model(path)
        fed = [_taken(model, batch) for batch in batches]
        attends = sum(each.get_type_name() == "Softmax" for each in model.get_ops()) > 1
        fix = nncf.OverflowFix.ENABLE if saturates else nncf.OverflowFix.DISABLE
        quantized = nncf.quantize(
            model,
            nncf.Dataset(fed),
            subset_size=len(fed),
            model_type=nncf.ModelType.TRANSFORMER if attends else None,
            advanced_parameters=nncf.AdvancedQuantizationParameters(overflow_fix=fix),
        )
        if not any(each.get_type_name() == "FakeQuantize" for each in quantized.get_ops()):
            raise Unsupported("it has no weights that NNCF quantises")
        try:
            ov.save_model(quantized, to, compress_to_fp16=False)
        except RuntimeError as error:
            raise OSError(str(error).strip().splitlines()[-1]) from error
