"""ONNX Runtime: its adapter, its engine for whole models, and its quantiser."""

import ctypes
import json
import mmap
import os
import platform
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import onnx
import onnxruntime as ort
from onnxruntime.capi import onnxruntime_pybind11_state as errors

from jido.backends import cuda_driver, onnx_file, provider_name
from jido.backends.adapter import (
    Accelerator,
    Declined,
    Launch,
    NoDevice,
    Program,
    Target,
    Unsupported,
    exported_file,
    with_first_call,
)
from jido.backends.cuda_driver import Buffer
from jido.backends.engine import Batches, EngineOrder, ModelVariant, in_turns
from jido.backends.onnx_graphs import DTYPE_OF, ELEMENT_TYPES, Port, make_model, ports
from jido.dtypes import DTYPES, Array, pack, unpack, width_bytes
from jido.ops import Problem
from jido.ops.programs import Graph

_OPENVINO_DEVICES = {"cpu": "CPU", "xpu": "GPU", "npu": "NPU"}
_REFUSED_FALLBACK = "fallback to CPU EP has been explicitly disabled"
# Each session has threads of its own, which would spin on through the next case's block.
# With one pool for the process, ONNX Runtime would refuse the sessions of a user's kernel.
_SHORT_SPIN = (
    ("session.intra_op.spin_duration_us", "1000")
    if tuple(map(int, ort.__version__.split(".")[:2])) >= (1, 26)
    else ("session.force_spinning_stop", "1")
)
_CHANNEL_BLOCK = 16


def session_options(threads: int, takes_turns: bool) -> Any:
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    if takes_turns:
        options.add_session_config_entry(*_SHORT_SPIN)
    return options


def prepare_runtime(on_cuda: bool, provider: str) -> None:
    ort.disable_telemetry_events()
    if on_cuda:
        if provider != "CUDAExecutionProvider":
            os.environ["NVIDIA_TF32_OVERRIDE"] = "0"  # TensorRT's providers have no switch.
        ort.preload_dlls()  # It does not find the CUDA libraries of pip's packages by itself.


def session_on(providers: Sequence[tuple[str, dict[str, Any]]], model: Any, options: Any) -> Any:
    session = ort.InferenceSession(model, options, providers, enable_fallback=False)
    # A provider that fails to load is only logged, and the session runs on the CPU.
    if session.get_providers()[0] != (wanted := providers[0][0]):
        raise RuntimeError(f"{wanted} did not load, and the CPU would have run instead")
    return session


def _provider_options(provider: str, target: Target, dtype: str) -> dict[str, Any]:
    """Each provider has its own way of being told the precision."""
    halves = {f"trt_{half}_enable": True for half in ("fp16", "bf16") if dtype == half}
    options: dict[str, dict[str, Any]] = {
        "cuda": {"use_tf32": int(dtype == "tf32"), "arena_extend_strategy": "kSameAsRequested"},
        "tensorrt": halves,
        "coreml": {"ModelFormat": "MLProgram", "MLComputeUnits": "CPUAndGPU"},
        "openvino": {"device_type": _OPENVINO_DEVICES.get(target.device), "precision": "ACCURACY"},
    }
    return options.get(provider, {})


def _memory(value: Any) -> Array:
    """A byte view of an OrtValue, which cannot hand bf16 to NumPy itself."""
    width = width_bytes(DTYPE_OF[value.element_type()])
    size = int(np.prod(value.shape())) * width
    return np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(value.data_ptr()))


class _Binding:
    """One caller of a session, with its inputs and outputs bound so that a call copies nothing."""

    def __init__(self, session: Any, device: str) -> None:
        self._session, self._memory = session, "cuda" if device == "cuda" else "cpu"
        self._names = [each.name for each in session.get_outputs()]
        self._latest: Callable[[], list[Array]] = list

    def to_arrays(
        self, inputs: Iterable[tuple[Port, Any]], outputs: Sequence[tuple[Port, Any]]
    ) -> Launch:
        """For arrays that are placed already. A host input is copied to the device, once."""
        binding, run = self._session.io_binding(), self._session.run_with_iobinding
        for attach, pairs in ((binding.bind_input, inputs), (binding.bind_output, outputs)):
            for port, array in pairs:
                element = ELEMENT_TYPES[port.dtype]
                attach(port.name, self._memory, 0, element, port.shape, array.data_ptr())
        results = [array for _, array in outputs]

        def launch() -> Any:
            run(binding)
            return results

        return launch

    def enter(self) -> None:
        """A session brings its own threads."""

    def feed(self, feeds: Mapping[str, Array]) -> Launch:
        """For a whole model, whose outputs the session allocates."""
        session, memory, names = self._session, self._memory, self._names
        given = {each.name: feeds[each.name] for each in session.get_inputs()}

        def on_host() -> None:
            outputs = session.run(names, given)
            self._latest = lambda: outputs

        if memory == "cpu":  # As a user calls it. There is no copy for a binding to save.
            return on_host
        binding = session.io_binding()
        placed = {n: ort.OrtValue.ortvalue_from_numpy(x, memory, 0) for n, x in given.items()}
        for name, value in placed.items():
            binding.bind_ortvalue_input(name, value)

        def launch(keeps_alive: object = placed) -> None:
            for name in names:  # Afresh, since an output's shape may depend on the values.
                binding.bind_output(name, memory)
            session.run_with_iobinding(binding)
            binding.synchronize_outputs()
            self._latest = binding.copy_outputs_to_cpu

        return launch

    def outputs(self) -> dict[str, Array]:
        return dict(zip(self._names, self._latest(), strict=True))


def _require_tensorrt() -> None:
    """The GPU wheel lists this provider whether or not TensorRT is installed."""
    library = Path(ort.__file__).parent / "capi" / "libonnxruntime_providers_tensorrt.so"
    if not library.exists():
        return
    with (
        library.open("rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content,
    ):
        needed = re.search(rb"libnvinfer\.so\.\d+", content)
        name = needed[0].decode() if needed else None
    try:
        ctypes.CDLL(name)
    except OSError as error:
        raise Declined(f"its TensorRT provider needs {name}, which is not installed") from error


class Adapter:
    version = ort.__version__
    ON_ARM = platform.machine().lower() in ("aarch64", "arm64")

    def __init__(self, target: Target) -> None:
        self.target = target
        self._name = target.provider or target.device
        installed = {provider_name(name): name for name in ort.get_available_providers()}
        if self._name not in installed:
            raise NoDevice(f"this build of ONNX Runtime has no provider for {target.device}")
        self._provider = installed[self._name]
        self._on_cuda = target.device == "cuda"
        self.dtypes = target.offered(ELEMENT_TYPES if self._name == "cuda" else DTYPE_OF.values())
        self.accelerator = None
        if target.device != "cpu":
            self.accelerator = Accelerator(cuda_driver.ALLOCATOR if self._on_cuda else None)
        prepare_runtime(self._on_cuda, self._provider)
        if self._name == "tensorrt":
            _require_tensorrt()

    def place(self, values: Array, dtype: str) -> Any:
        if self._on_cuda:
            return Buffer(values.shape, dtype).write(values)
        packed = pack(values, dtype)
        return ort.OrtValue.ortvalue_from_numpy_with_onnx_type(packed, ELEMENT_TYPES[dtype])

    def overwrite(self, array: Any, values: Array, dtype: str) -> Any:
        if self._on_cuda:
            return array.write(values)
        _memory(array)[:] = pack(values, dtype).reshape(-1).view(np.uint8)
        return array

    def fetch(self, result: Any) -> Array:
        if isinstance(result, Buffer):
            return result.read()
        if not isinstance(result, ort.OrtValue):
            return np.asarray(result)
        return unpack(_memory(result), DTYPE_OF[result.element_type()]).reshape(result.shape())

    def wait(self, result: Any) -> object:
        """A run whose output is bound to host memory returns only when it has finished."""
        if self._on_cuda:
            cuda_driver.synchronize()
        return result

    def build(self, problem: Problem, operands: Sequence[Array]) -> Program:
        if path := exported_file(problem):
            model, graph = onnx.load(path, load_external_data=False), Graph([])
        else:
            model, graph = make_model(problem, operands, replace(self.target, provider=self._name))
        inputs, outputs = ports(model.graph.input), ports(model.graph.output)
        session, compute_dtype = self._open(path or model, problem.dtype)
        caller, layout = _Binding(session, self.target.device), graph.output_layout
        # A graph may declare two axes as one.
        shapes = [[problem.output_shape[a] for a in layout] if layout else x.shape for x in outputs]
        results = [
            (port, self.place(np.zeros(shape, np.float32), port.dtype))
            for shape, port in zip(shapes, outputs, strict=True)
        ]
        names = [each.name for each in problem.operands if not each.constant]

        def bind(arrays: Sequence[Any]) -> Launch:
            return caller.to_arrays(((x, arrays[names.index(x.name)]) for x in inputs), results)

        return Program(
            with_first_call(bind) if self.accelerator else bind,
            compute_dtype,
            graph.layouts,
            graph.output_layout,
            holds_constants=True,
            implementation=self._provider,
            copies_to_host=self.target.device not in ("cpu", "cuda", "metal"),
        )

    def _open(self, model: Any, dtype: str) -> tuple[Any, str | None]:
        options = session_options(self.target.threads, takes_turns=True)
        if self._name != "cpu":
            # The casts around a missing kernel are the CPU provider's, so none can hide here.
            options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
            known = self._name == "cuda" or dtype == "fp32"
            computed = self.target.computes_in(dtype)
            session = self.session(model, options, dtype)
            return session, computed if known or computed == DTYPES[dtype].widened_to else None
        if dtype == "int8":  # It picks its kernel by the CPU's flags alone.
            return self.session(model, options, dtype), self.target.computes_in(dtype)
        # ONNX Runtime has 16-bit CPU arithmetic for Arm only; on x86 some kernels widen
        # internally, with no Cast to see.
        if dtype == "fp32" or not self.ON_ARM:
            return self.session(model, options, dtype), "fp32"
        with TemporaryDirectory(prefix="jido-") as folder:
            options.optimized_model_filepath = str(Path(folder, "optimized.onnx"))
            session = self.session(model, options, dtype)
            nodes = onnx.load(options.optimized_model_filepath).graph.node
        widened = any(node.op_type == "Cast" for node in nodes)
        return session, "fp32" if widened else self.target.computes_in(dtype)

    def providers(self, dtype: str) -> list[tuple[str, dict[str, Any]]]:
        return [(self._provider, _provider_options(self._name, self.target, dtype))]

    def session(self, model: Any, options: Any, dtype: str) -> Any:
        """`model` is a path, or a model in memory."""
        source = model if isinstance(model, str) else model.SerializeToString()
        try:
            return session_on(self.providers(dtype), source, options)
        except (errors.NotImplemented, errors.InvalidGraph) as error:
            cause = str(error).split(" : ", 3)[-1].removesuffix(" node with name ''")
            cause = re.sub(r"^Load model from .* failed: ?", "", cause)
            raise Unsupported(f"ONNX Runtime has no {dtype} kernel here: {cause}") from error
        except errors.Fail as error:
            if _REFUSED_FALLBACK not in str(error):
                raise
            raise Unsupported(
                f"{self._provider} lacks a {dtype} kernel or its own libraries, and the CPU would "
                "have run instead"
            ) from error


class Engine:
    def __init__(self, order: EngineOrder) -> None:
        self._adapter, self._order = Adapter(order.target), order
        self._sessions: WeakValueDictionary[object, Any] = WeakValueDictionary()
        self.facts: dict[str, Any] = {"version": self._adapter.version}

    def _session(self, variant: ModelVariant, stream: int) -> Any:
        """Streams of one thread can share a session. Others would share its threads too."""
        key = variant.path, variant.threads, stream if variant.threads > 1 else 0
        if (session := self._sessions.get(key)) is None:
            options = session_options(variant.threads, takes_turns=self._order.shared)
            session = self._adapter.session(variant.path, options, variant.dtype)
            self._sessions[key] = session
        return session

    def streams(
        self, variant: ModelVariant, feeds: Mapping[str, Array]
    ) -> tuple[list[_Binding], dict[str, Any]]:
        device, dtype = self._order.target.device, variant.dtype
        if dtype != onnx_file.describe(variant.path)["dtype"]:
            raise Unsupported("ONNX Runtime computes in the file's own precision")
        sessions = [self._session(variant, stream) for stream in range(variant.streams)]
        widened = dtype in ("fp16", "bf16") and device == "cpu"
        facts = {
            "config": {"providers": self._adapter.providers(dtype)},
            "implementation": sessions[0].get_providers()[0],
            "compute_dtype": dtype if not widened else None if Adapter.ON_ARM else "fp32",
        }
        return [_Binding(each, device) for each in sessions], facts

    def profile(
        self, feeds: Mapping[str, Array], variant: ModelVariant, folder: str
    ) -> dict[str, Any]:
        sessions = []
        for records in (False, True):
            options = session_options(variant.threads, takes_turns=True)
            options.enable_profiling, options.profile_file_prefix = records, f"{folder}/trace"
            sessions.append(self._adapter.session(variant.path, options, variant.dtype))
        plain, profiled = (_Binding(each, "cpu").feed(feeds) for each in sessions)
        said = in_turns(plain, profiled)
        _unpad(trace := Path(sessions[1].end_profiling()), onnx_file.filter_shapes(variant.path))
        return {**said, "traces": [str(trace)]}


def _unpad(trace: Path, filters: set[tuple[int, ...]]) -> None:
    """It pads a convolution's channels to whole vectors, which is no work of the model's."""
    events = json.loads(trace.read_bytes())
    for args in (each["args"] for each in events if each.get("args", {}).get("op_name") == "Conv"):
        x, weight, *_ = (next(iter(each.values())) for each in args["input_type_shape"])
        if tuple(weight) in filters:
            continue
        near = [
            own
            for own in filters
            if list(own[2:]) == weight[2:]
            and all(0 <= weight[n] - own[n] < _CHANNEL_BLOCK for n in (0, 1))
        ]
        if len(near) != 1:
            del args["input_type_shape"][1:]
            continue
        filters_out, seen = near[0][:2]
        x[1] = filters_out if seen == 1 and x[1] > 1 else seen * (x[1] // weight[1])
        weight[:2] = filters_out, seen
        next(iter(args["output_type_shape"][0].values()))[1] = filters_out
    trace.write_text(json.dumps(events))


class OnnxOriginal:
    """On the CPU, node by node as the file has them, with nothing fused."""

    def __init__(self, path: str) -> None:
        options = session_options(int(os.environ["OMP_NUM_THREADS"]), takes_turns=False)
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        self._session = ort.InferenceSession(path, options, ["CPUExecutionProvider"])
        self._random = onnx_file.describe(path)["random"]

    def answer(self, feeds: Mapping[str, Array]) -> tuple[dict[str, Array], bool]:
        names = [each.name for each in self._session.get_outputs()]
        given = {each.name: feeds[each.name] for each in self._session.get_inputs()}
        return dict(zip(names, self._session.run(names, given), strict=True)), self._random


class _Calibration:
    """`quantize_static` takes any object with this method as its reader."""

    def __init__(self, batches: Batches) -> None:
        self._left = iter(batches)

    def get_next(self) -> Any:
        return next(self._left, None)


class Quantizer:
    file_name = "model.onnx"
    versions = (ort.__version__,)

    def write(self, path: Path, to: Path, batches: Batches, saturates: bool) -> None:
        """Static with `batches`, else dynamic: its makers' advice for convolutions and the rest."""
        from onnxruntime import quantization

        model = onnx.load(path)
        del model.graph.value_info[:]  # It transposes weights, and would then trip over these.
        options = {"per_channel": True, "reduce_range": saturates, "use_external_data_format": True}
        if batches:
            unsigned = quantization.QuantType.QUInt8
            quantization.quantize_static(
                model, to, _Calibration(batches), activation_type=unsigned, **options
            )
        else:
            quantization.quantize_dynamic(model, to, ["MatMul", "LSTM"], **options)
        if onnx_file.describe(str(to))["dtype"] != "int8":
            raise Unsupported("it has no weights that ONNX Runtime quantises")
