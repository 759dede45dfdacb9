"""TensorRT 10 or later, for operations and whole models, on strongly typed and cached engines."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import tensorrt as trt

from jido.backends import cuda_driver, file_cache, onnx_file
from jido.backends.adapter import Accelerator, Launch, Program, Target, Unsupported, exported_file
from jido.backends.cuda_driver import Buffer, CudaQueue, RawBuffer
from jido.backends.engine import EngineOrder, ModelVariant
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


def _read(path: str) -> Any:
    """The graph alone. Weights in other files stay there: one message holds only 2 GB."""
    return onnx.load(path, load_external_data=False)


class _Context:
    """One caller of an engine."""

    def __init__(self, engine: Any, queue: CudaQueue, failure: Callable[[str], Exception]) -> None:
        self._engine, self._queue, self._failure = engine, queue, failure
        self._buffers: dict[str, RawBuffer] = {}
        self._context = engine.create_execution_context()
        if self._context is None:
            raise failure("make a context")

    def bind(self, buffers: Mapping[str, RawBuffer]) -> None:
        for name, buffer in buffers.items():
            self._context.set_tensor_address(name, buffer.data_ptr())

    def enqueue(self) -> None:
        if not self._context.execute_async_v3(self._queue.stream.value):
            raise self._failure("run")

    def allocate(self, outputs: Sequence[str]) -> None:
        """Give it buffers of its own, for `feed` and `outputs`."""
        engine, self._outputs = self._engine, outputs
        for name in map(engine.get_tensor_name, range(engine.num_io_tensors)):
            shape = tuple(self._context.get_tensor_shape(name))
            if min(shape, default=0) < 0:
                raise Unsupported(f"the shape of {name} depends on the values")
            buffer = RawBuffer(shape, trt.nptype(engine.get_tensor_dtype(name)))
            self._buffers[name] = buffer.write(np.zeros(shape, bool))
        self.bind(self._buffers)

    def enter(self) -> None:
        """It uses no threads."""

    def feed(self, feeds: Mapping[str, Array]) -> Launch:
        for name in self._buffers.keys() & feeds.keys():
            self._buffers[name].write(feeds[name])

        def launch() -> None:
            self.enqueue()
            cuda_driver.synchronize()

        return launch

    def outputs(self) -> dict[str, Array]:
        return {name: self._buffers[name].read() for name in self._outputs}


class Adapter:
    version = trt.__version__

    def __init__(self, target: Target) -> None:
        if int(self.version.split(".")[0]) < 10:
            raise RuntimeError(f"TensorRT {self.version} is too old; jido needs 10 or later")
        self.target = target
        self.dtypes = target.offered(ELEMENT_TYPES)
        self._queue = CudaQueue()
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
            model = _read(path)
        else:
            model, _ = make_model(problem, operands, self.target, for_tensorrt=True)
        context, cached = self.load(model, problem.dtype == "tf32", path)
        names = [each.name for each in problem.operands if not each.constant]
        inputs = [each.name for each in model.graph.input]
        outputs = {port.name: Buffer(port.shape, port.dtype) for port in ports(model.graph.output)}
        results = list(outputs.values())

        def bind(arrays: Sequence[Any]) -> Launch:
            given = {name: arrays[names.index(name)] for name in inputs}
            context.bind({**given, **outputs})

            def launch() -> Any:
                context.enqueue()
                return results

            return launch

        return Program(
            bind,
            self.target.computes_in(problem.dtype),
            holds_constants=True,
            implementation="cached engine" if cached else "new engine",
        )

    def load(self, model: Any, tf32: bool, path: str | None) -> tuple[_Context, bool]:
        """A context for an ONNX model, and whether its engine came from the cache.

        `path` is the model's file, if it has one. The parser finds its weights beside that.
        """
        self._logger.errors.clear()
        engine, cached = self._engine(model.SerializeToString(), tf32, path)
        return _Context(engine, self._queue, self._logger.failure), cached

    def _engine(self, model: bytes, tf32: bool, path: str | None) -> tuple[Any, bool]:
        """An engine fits one release, GPU model and precision only."""
        override = os.environ.get("NVIDIA_TF32_OVERRIDE")
        weights = [Path(path).parent / x for x in onnx_file.weight_files(path)] if path else []
        key = [self.version, self.target.model, tf32, override, model, *weights]
        built = cache(lambda: self._plan(model, tf32, path))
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

    def _plan(self, model: bytes, tf32: bool, path: str | None) -> Any:
        builder = trt.Builder(self._logger)
        # Strongly typed, so that the builder cannot choose another precision for speed.
        network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
        parser = trt.OnnxParser(network, self._logger)
        # As `parse_from_file` does, but of a graph whose shapes have been fixed.
        if not (parser.parse(model, path) if path else parser.parse(model)):
            raise Unsupported(f"TensorRT cannot read this graph: {parser.get_error(0)}")
        config = builder.create_builder_config()
        (config.set_flag if tf32 else config.clear_flag)(trt.BuilderFlag.TF32)
        if (plan := builder.build_serialized_network(network, config)) is None:
            raise self._logger.failure("build an engine")
        return plan


class Engine:
    def __init__(self, order: EngineOrder) -> None:
        self._adapter = Adapter(order.target)
        self.facts: dict[str, Any] = {"version": self._adapter.version}

    def streams(
        self, variant: ModelVariant, feeds: Mapping[str, Array]
    ) -> tuple[list[_Context], dict[str, Any]]:
        """Its engine is built for these shapes."""
        if variant.dtype != onnx_file.describe(variant.path)["dtype"]:
            raise Unsupported("a strongly typed engine computes in the file's own precision")
        model = _read(variant.path)
        for node in (each for each in model.graph.input if each.name in feeds):
            for dim, size in zip(
                node.type.tensor_type.shape.dim, feeds[node.name].shape, strict=True
            ):
                dim.dim_value = size
        context, _ = self._adapter.load(model, tf32=False, path=variant.path)
        context.allocate([each.name for each in model.graph.output])
        return [context], {"compute_dtype": variant.dtype}
