"""The table of backends: jido's own, and those of other packages. It imports no framework."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib import import_module
from itertools import combinations
from typing import Any, Literal


@dataclass(frozen=True)
class Backend:
    name: str
    distributions: tuple[str, ...]
    """The names under which its builds are published."""
    module: str
    """The framework's top-level module, by which jido tells that it is installed."""
    adapter: str | None = None
    """The module with its `Adapter`, relative to this package. None: it runs only models."""
    modes: tuple[str, ...] = ("eager",)
    """The usual one first."""
    xla: str | None = None
    """The mode that XLA compiles."""
    devices: tuple[str, ...] = ("cpu",)
    """The kinds that some build of it can use."""
    helpers: tuple[str, ...] = ()
    """Other modules that the adapter imports."""
    programs: tuple[str, ...] = ()
    fused: bool = False
    """Its attention and convolution need no temporaries of the full size."""
    cpu_variables: Mapping[str, str] = field(default_factory=dict)
    """Keep a worker that computes on the CPU away from accelerators."""
    forks_with: str | None = None
    """The module that is imported once for all its workers. That must not open any device."""
    precompiles: bool = False
    """Within its adapter's `untuned()`, preparing a case compiles it but times no candidates."""
    differentiates: bool = False
    """It can run a backward pass."""
    reads_onnx: bool = False
    """It can run the export of a PyTorch module."""
    package: str | None = None
    """The package that provides it, unless that is jido. Filled in when it is found."""
    fp16_sums: bool = False
    """On an accelerator, some of its fp16 kernels keep their sums in fp16, whatever is asked."""
    engine: str | None = None
    """The module whose `Engine` runs a model's forward pass, relative to this package."""
    generator: str | None = None
    """The module whose `Engine` generates text."""
    profiles: tuple[str, ...] = ()
    """The kinds of device on which its engines can time a model's operators."""
    calibrates: Literal["always", "convolutions"] | None = None
    """When the `Quantizer` beside its engine needs samples. None: it has no such class."""
    narrows: bool = False
    """It takes an fp32 file for every dtype, and its int8 form of one, on any of its devices."""
    process_per_pass: bool = False
    """Each pass of generation is a new process, which warms itself up and shows no tokens."""


_ONNXRUNTIME_BUILDS = ("", "-gpu", "-openvino", "-rocm", "-migraphx", "-directml", "-qnn")
_TRITON_BUILDS = ("triton", "triton-rocm", "pytorch-triton", "pytorch-triton-rocm")

BUILT_IN = {
    backend.name: backend
    for backend in (
        Backend("numpy", ("numpy",), "numpy", ".numpy", forks_with="numpy"),
        Backend(
            "pytorch",
            ("torch",),
            "torch",
            ".pytorch",
            ("eager", "compiled"),
            devices=("cpu", "cuda", "rocm", "xpu", "metal"),
            fused=True,
            differentiates=True,
            forks_with="torch",
            engine=".torch_forward",
            generator=".torch_generation",
            profiles=("cpu", "cuda", "rocm", "xpu", "metal"),
        ),
        Backend(
            "onnxruntime",
            tuple(f"onnxruntime{build}" for build in _ONNXRUNTIME_BUILDS),
            "onnxruntime",
            ".onnxruntime",
            modes=("compiled",),
            devices=("cpu", "cuda", "rocm", "xpu", "metal", "npu"),
            helpers=("onnx",),
            reads_onnx=True,
            fp16_sums=True,
            engine=".onnxruntime",
            profiles=("cpu",),  # It records when it launched a node, not how long a GPU took.
            calibrates="convolutions",
        ),
        Backend(
            "openvino",
            ("openvino",),
            "openvino",
            ".openvino",
            modes=("compiled",),
            devices=("cpu", "xpu", "npu"),
            fused=True,
            reads_onnx=True,
            fp16_sums=True,
            engine=".openvino",
            profiles=("cpu", "xpu", "npu"),
            calibrates="always",
            narrows=True,
        ),
        Backend(
            "jax",
            ("jax",),
            "jax",
            ".jax",
            ("compiled", "eager"),
            xla="compiled",
            devices=("cpu", "cuda", "rocm", "metal"),
            cpu_variables={"JAX_PLATFORMS": "cpu"},
            forks_with="jax",
            differentiates=True,
        ),
        Backend(
            "tensorflow",
            ("tensorflow", "tensorflow-cpu", "tensorflow-macos", "tensorflow-rocm", "tf-nightly"),
            "tensorflow",
            ".tensorflow",
            ("compiled", "eager", "xla"),
            xla="xla",
            differentiates=True,
            devices=("cpu", "cuda", "rocm"),
        ),
        Backend(
            "triton",
            _TRITON_BUILDS,
            "triton",
            ".triton",
            modes=("compiled",),
            devices=("cuda", "rocm"),
            helpers=("torch",),
            fused=True,
            precompiles=True,
            forks_with="torch",
        ),
        Backend(
            "tensorrt",
            ("tensorrt", "tensorrt-cu13", "tensorrt-cu12"),
            "tensorrt",
            ".tensorrt",
            modes=("compiled",),
            devices=("cuda",),
            helpers=("onnx",),
            reads_onnx=True,
            fp16_sums=True,
            engine=".tensorrt",
        ),
        Backend(
            "llama.cpp",
            ("ggml-python", "llama-cpp-python"),
            "ggml",
            ".ggml",
            devices=("cpu", "cuda", "rocm", "metal"),
            programs=("llama-bench", "llama-cli", "llama-server"),
            fp16_sums=True,
            generator=".llama_cpp",
            process_per_pass=True,
        ),
        Backend(
            "vllm", ("vllm",), "vllm", devices=("cpu", "cuda", "rocm", "xpu"), generator=".vllm"
        ),
        Backend(
            "deepspeed",
            ("deepspeed",),
            "deepspeed",
            devices=("cpu", "cuda", "rocm", "xpu"),
            generator=".deepspeed",
        ),
    )
}
MODES = ("eager", "compiled", "xla")
TECHNIQUES = ("compiled", "graph", "channels_last")
MODEL_MODES = (
    "eager",
    *("+".join(each) for count in (1, 2, 3) for each in combinations(TECHNIQUES, count)),
)
"""The ways in which PyTorch runs a whole model: plainly, or with some of those techniques."""
DEVICES = ("cpu", "cuda", "rocm", "xpu", "metal", "npu")
BACKEND_SPELLINGS = {"torch": "pytorch", "ort": "onnxruntime", "onnx": "onnxruntime"}

BACKENDS: dict[str, Backend]
RUNNABLE: tuple[str, ...]
ON_CPU: tuple[str, ...]


def __getattr__(name: str) -> Any:
    """The three names above include other packages' backends, so they are found on first use.

    Such a package imports this module for `Backend`, and a worker must import only its own.
    """
    if name not in ("BACKENDS", "RUNNABLE", "ON_CPU"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    backends = {**BUILT_IN, **import_module("jido.backends.plugins").installed().backends}
    runnable = tuple(name for name, backend in backends.items() if backend.adapter)
    on_cpu = tuple(name for name in runnable if "cpu" in backends[name].devices)
    globals().update(BACKENDS=backends, RUNNABLE=runnable, ON_CPU=on_cpu)
    return globals()[name]


# The devices of ONNX Runtime's execution providers.
PROVIDERS = {
    "cpu": ("cpu", "xnnpack", "dnnl", "acl", "openvino"),
    "cuda": ("cuda", "tensorrt", "nvtensorrtrtx"),
    "rocm": ("rocm", "migraphx"),
    "xpu": ("openvino",),
    "npu": ("openvino",),
    "metal": ("coreml",),
}
USUAL_PROVIDERS = ("cpu", "cuda", "rocm", "coreml")


def provider_name(full_name: str) -> str:
    return full_name.removesuffix("ExecutionProvider").lower()


# Set in every worker, since a user's kernel may import any framework.
NO_TELEMETRY = {
    "ORT_DISABLE_TELEMETRY": "1",
    "OPENVINO_TELEMETRY_OPTOUT": "1",  # For older releases, see worker/boot.py.
    "NNCF_CI": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "VLLM_NO_USAGE_STATS": "1",
}

THREAD_VARIABLES = (
    "OMP_NUM_THREADS",
    "MKL_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
    "NUMBA_NUM_THREADS",
    "PJRT_NPROC",  # XLA's CPU thread pools.
)
