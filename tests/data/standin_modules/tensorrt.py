"""Stands in for TensorRT, on the GPU of busy_gpu.c. ONNX's reference code gives the answers.

A call runs the recorded case STANDIN_RECORDED, or else one kernel of STANDIN_KERNEL_S, and keeps
the host for STANDIN_LAUNCH_S. An engine holds STANDIN_ENGINE_MIB. With STANDIN_FP16_SUMS, a
product's sums are kept in fp16, even if casts ask for fp32.
"""

import ctypes
import math
import os
import time
from enum import IntEnum
from types import SimpleNamespace

import numpy as np
import onnx
import recorded_kernels
from onnx.reference import ReferenceEvaluator

from jido.backends.cuda_driver import Buffer
from jido.dtypes import round_to

__version__ = "10.9.0"
NetworkDefinitionCreationFlag = IntEnum("Flag", ["EXPLICIT_BATCH", "STRONGLY_TYPED"], start=0)
BuilderFlag = IntEnum("BuilderFlag", ["TF32"])

nptype = onnx.helper.tensor_dtype_to_np_dtype

_KERNEL = recorded_kernels.kernel("gemm", float(os.environ.get("STANDIN_KERNEL_S", "0.001")))
_LAUNCH_S = float(os.environ.get("STANDIN_LAUNCH_S", "0"))


class ILogger:
    Severity = IntEnum("Severity", ["INTERNAL_ERROR", "ERROR", "WARNING"], start=0)


class _Config(set):
    set_flag, clear_flag = set.add, set.discard


class Builder:
    def __init__(self, logger):
        self.create_network = lambda flags: SimpleNamespace()
        self.create_builder_config = lambda: _Config([BuilderFlag.TF32])

    def build_serialized_network(self, network, config):
        return bytes([BuilderFlag.TF32 in config]) + network.model


class OnnxParser:
    def __init__(self, network, logger):
        self._network = network

    def parse(self, model, path=None):
        """Weights in other files are found beside `path`. A message has a limit, as at 2 GB."""
        if len(model) > int(os.environ.get("STANDIN_MESSAGE_BYTES", "2147483647")):
            raise ValueError("Message onnx.ModelProto exceeds maximum protobuf size")
        whole = onnx.load_from_string(model)
        onnx.load_external_data_for_model(whole, os.path.dirname(path or ""))
        self._network.model = whole.SerializeToString()
        return True


class Runtime:
    def __init__(self, logger):
        pass

    def deserialize_cuda_engine(self, plan):
        graph = onnx.load_from_string(plan[1:]).graph
        kinds = {n.name: n.type.tensor_type.elem_type for n in [*graph.input, *graph.output]}
        return SimpleNamespace(
            create_execution_context=lambda: _Context(plan),
            num_io_tensors=len(kinds),
            get_tensor_name=list(kinds).__getitem__,
            get_tensor_dtype=kinds.__getitem__,
        )


class _Context:
    def __init__(self, plan):
        self._tf32 = plan[0] and "STANDIN_IGNORES_TF32" not in os.environ
        self._model, self._addresses = onnx.load_from_string(plan[1:]), {}
        self.set_tensor_address = self._addresses.__setitem__
        self._work = recorded_kernels.Work(self._compute)
        if mib := int(os.environ.get("STANDIN_ENGINE_MIB", "0")):
            self._held = Buffer((mib << 18,), "fp32")

    def get_tensor_shape(self, name):
        graph = onnx.shape_inference.infer_shapes(self._model).graph
        (node,) = (each for each in [*graph.input, *graph.output] if each.name == name)
        return [axis.dim_value or -1 for axis in node.type.tensor_type.shape.dim]

    def execute_async_v3(self, stream):
        until = time.perf_counter() + _LAUNCH_S
        while time.perf_counter() < until:
            pass
        if case := os.environ.get("STANDIN_RECORDED"):
            recorded_kernels.replay(case, self._work, persists="STANDIN_PERSISTS" in os.environ)
        else:
            recorded_kernels.launch(_KERNEL, self._work)
        return True

    def _view(self, name, shape, dtype):
        size = math.prod(shape) * dtype.itemsize
        return np.frombuffer((ctypes.c_char * size).from_address(self._addresses[name]), dtype)

    def _compute(self):
        feeds = {}
        for node in self._model.graph.input:
            kind = node.type.tensor_type
            shape = [axis.dim_value for axis in kind.shape.dim]
            dtype = onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type)
            values = self._view(node.name, shape, dtype).reshape(shape).astype(np.float32)
            feeds[node.name] = round_to(values, "tf32") if self._tf32 else values
        if "STANDIN_FP16_SUMS" in os.environ:
            answer = np.float16(0)
            for at in range(0, len(feeds["b"]), 16):
                answer = np.float16(answer + feeds["a"][:, at : at + 16] @ feeds["b"][at : at + 16])
        else:
            (answer,) = ReferenceEvaluator(self._model).run(None, feeds)
        self._view(self._model.graph.output[0].name, answer.shape, dtype)[:] = answer.ravel()
