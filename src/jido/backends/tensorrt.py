"""TensorRT 10 or later, on strongly typed engines built from the ONNX graphs and cached."""

import os
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import tensorrt as trt

from jido.backends import cuda_driver, file_cache
from jido.backends.adapter import Accelerator, Launch, Program, Target, Unsupported, exported_file
from jido.backends.cuda_driver import Buffer, CudaQueue
from jido.backends.onnx_graphs import ELEMENT_TYPES, make_model, ports
from jido.dtypes import Array
from jido.ops import Problem


class _Logger(trt.ILogger):  # type: ignore[misc]
    """TensorRT returns None or False, and tells only its logger why."""

    def __init__(self) -> None:
        trt.ILogger.__init__(self)
        self.errors: list[str] = []

    def log(self, severity: Any, message: str) -> None:
        if int(severity) <= int(trt.ILogger.Severity.ERROR):
            self.errors.append(message)

    def failure(self, what: str) -> RuntimeError:
        return RuntimeError(f"TensorRT could not {what}: {' '.join(self.errors[:2])}")


class Adapter:
    version = trt.__version__

    def __init__(self, target: Target) -> None:
        if int(self.version.split(".")[0]) < 10:
            raise RuntimeError(f"TensorRT {self.version} is too old; jido needs 10 or later")
        self.target = target
        self.dtypes = target.offered(ELEMENT_TYPES)
        self._queue = CudaQueue(target.flush_bytes)
        self.accelerator = Accelerator(cuda_driver.ALLOCATOR, self._queue)
        self._logger = _Logger()
        self._runtime = trt.Runtime(self._logger)

    def place(self, values: Array, dtype: str) -> Any:
        return Buffer(values.shape, dtype).write(values)

    def overwrite(self, array: Any, values: Array, dtype: str) -> Any:
        return array.write(values)

    def fetch(self, result: Any) -> Array:
        return result.read() if isinstance(result, Buffer) else np.asarray(result)

    def wait(self, result: Any) -> object:
        cuda_driver.synchronize()
        return result

    def build(self, problem: Problem, operands: Sequence[Array]) -> Program:
        if path := exported_file(problem):
            model = onnx.load(path)
        else:
            model, _ = make_model(problem, operands, self.target, for_tensorrt=True)
        if path and Path(f"{path}.data").exists() and os.path.getsize(f"{path}.data") >> 31:
            raise Unsupported("jido gives TensorRT models of up to 2 GB")
        _, context, cached = self.load(model.SerializeToString(), problem.dtype == "tf32")
        names = [each.name for each in problem.operands if not each.constant]
        inputs = [each.name for each in model.graph.input]
        outputs = {port.name: Buffer(port.shape, port.dtype) for port in ports(model.graph.output)}
        results = list(outputs.values())

        def bind(arrays: Sequence[Any]) -> Launch:
            given = {name: arrays[names.index(name)] for name in inputs}
            for name, array in {**given, **outputs}.items():
                context.set_tensor_address(name, array.data_ptr())

            def launch() -> Any:
                self.enqueue(context)
                return results

            return launch

        return Program(
            bind,
            self.target.computes_in(problem.dtype),
            holds_constants=True,
            implementation="cached engine" if cached else "new engine",
        )

    def load(self, model: bytes, tf32: bool) -> tuple[Any, Any, bool]:
        """An engine, a context for it, and whether it came from the cache."""
        self._logger.errors.clear()
        engine, cached = self._engine(model, tf32)
        if (context := engine.create_execution_context()) is None:
            raise self._logger.failure("make a context")
        return engine, context, cached

    def enqueue(self, context: Any) -> None:
        if not context.execute_async_v3(self._queue.stream.value):
            raise self._logger.failure("run")

    def _engine(self, model: bytes, tf32: bool) -> tuple[Any, bool]:
        """An engine fits one release, GPU model and precision only."""
        override = os.environ.get("NVIDIA_TF32_OVERRIDE")
        key = [self.version, self.target.model, tf32, override, model]
        built = cache(lambda: self._plan(model, tf32))
        folder = Path(self.target.cache_folder, "tensorrt")
        entry = file_cache.cached(folder, key, lambda to: (to / "plan").write_bytes(built()))
        if entry and not built.cache_info().currsize:
            with suppress(OSError):  # Another run may have trimmed it away.
                plan = (entry / "plan").read_bytes()
                if (engine := self._runtime.deserialize_cuda_engine(plan)) is not None:
                    return engine, True
        if (engine := self._runtime.deserialize_cuda_engine(built())) is None:
            raise self._logger.failure("load its engine")
        return engine, False

    def _plan(self, model: bytes, tf32: bool) -> Any:
        builder = trt.Builder(self._logger)
        # Strongly typed, so that the builder cannot choose another precision for speed.
        network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
        parser = trt.OnnxParser(network, self._logger)
        if not parser.parse(model):
            raise Unsupported(f"TensorRT cannot read this graph: {parser.get_error(0)}")
        config = builder.create_builder_config()
        (config.set_flag if tf32 else config.clear_flag)(trt.BuilderFlag.TF32)
        if (plan := builder.build_serialized_network(network, config)) is None:
            raise self._logger.failure("build an engine")
        return plan
