"""Which build of each backend suits a machine."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass, field

from jido.backends import BACKENDS
from jido.errors import JidoError
from jido.harness.placement import kind_of
from jido.schema.device import Device
from jido.schema.machine import Machine

TORCH_INDEXES = {
    "cpu": "cpu",
    "cuda 12": "cu126",
    "cuda 12.8": "cu128",
    "cuda 13": "cu130",
    "rocm": "auto",
    "xpu": "xpu",
}
"""The values of uv's `--torch-backend`. The lowest uv that jido allows must know them all."""

_PREFERENCE = ("cuda", "rocm", "metal", "xpu")
_ONNX = "onnx>=1.18"
# It times the kernels. The other backends' own CUDA wheels bring it.
_CUPTI = {"cuda 12": "nvidia-cuda-cupti-cu12", "cuda 13": "nvidia-cuda-cupti>=13,<14"}
_WITHOUT_CUPTI = ("onnxruntime", "tensorrt", "llama.cpp")
_VOLTA, _TURING = 7.0, 7.5
# These builds need Python 3.11. A driver for CUDA 13 also runs CUDA 12.
_ON_PYTHON_3_10 = {
    ("onnxruntime", "cuda 13"): "cuda 12",
    ("jax", "cuda 13"): "cuda 12",
    ("jax", "rocm"): "cpu",
}
_GGML_OPTIONS = {"cuda": "-DGGML_CUDA=ON", "rocm": "-DGGML_HIP=ON", "metal": "-DGGML_METAL=ON"}
_GGML_COMPILERS = {"cuda": "nvcc", "rocm": "hipcc"}

# By backend and flavour. A flavour that is not listed gets the CPU's build, if there is one.
_REQUIREMENTS: dict[str, Mapping[str, tuple[str, ...]]] = {
    "numpy": {"cpu": ()},
    "pytorch": dict.fromkeys(
        ("cpu", "cuda 12", "cuda 13", "rocm", "xpu", "metal"),
        (
            "torch>=2.6",
            "transformers>=4.56",
            "onnxscript>=0.3",
            "pillow>=10",
            "ninja",
            "setuptools",
        ),
    ),
    "triton": dict.fromkeys(("cuda 12", "cuda 13", "rocm"), ("torch>=2.8",)),
    "onnxruntime": {
        "cpu": ("onnxruntime>=1.23", _ONNX),
        "metal": ("onnxruntime>=1.23", _ONNX),
        "cuda 12": ("onnxruntime-gpu[cuda,cudnn]>=1.23,<1.27", _ONNX),
        "cuda 13": ("onnxruntime-gpu[cuda,cudnn]>=1.27", _ONNX),
        "rocm": ("onnxruntime-migraphx", _ONNX),
        "xpu": ("onnxruntime-openvino", _ONNX),
    },
    "openvino": dict.fromkeys(("cpu", "xpu"), ("openvino>=2025.0", "nncf>=2.15", _ONNX)),
    "jax": {
        "cpu": ("jax>=0.5",),
        "cuda 12": ("jax[cuda12]>=0.5",),
        "cuda 13": ("jax[cuda13]>=0.7",),
        "rocm": ("jax[rocm7-local]>=0.8",),
        "metal": ("jax==0.5.0", "jax-metal"),  # Apple's plug-in has not followed JAX since.
    },
    # It has no CUDA 13 build, and newer drivers run CUDA 12.
    "tensorflow": {
        "cpu": ("tensorflow>=2.16",),
        **dict.fromkeys(("cuda 12", "cuda 13"), ("tensorflow[and-cuda]>=2.16",)),
    },
    "tensorrt": {"cuda 12": ("tensorrt-cu12>=10", _ONNX), "cuda 13": ("tensorrt-cu13>=10", _ONNX)},
    "llama.cpp": dict.fromkeys(
        ("cpu", "cuda 12", "cuda 13", "rocm", "metal"), ("ggml-python>=0.0.45",)
    ),
}


@dataclass(frozen=True)
class Build:
    backend: str
    flavour: str
    """cpu, cuda 12, cuda 13, rocm, xpu or metal."""
    requirements: tuple[str, ...]
    options: tuple[str, ...] = ()
    """For `uv pip install`."""
    variables: Mapping[str, str] = field(default_factory=dict)
    compiler: str | None = None
    """The vendor's, where it is built from source."""
    advice: str | None = None

    @property
    def kind(self) -> str:
        return self.flavour.split()[0]


def _gpus(machine: Machine, kind: str) -> list[Device]:
    found = [each for each in (*machine.devices, *machine.hidden_devices) if kind_of(each) == kind]
    return [each for each in found if each.state != "no_driver"]


def _capabilities(machine: Machine) -> list[float]:
    return [
        float(gpu.compute_capability) for gpu in _gpus(machine, "cuda") if gpu.compute_capability
    ]


def machine_flavour(machine: Machine, cuda: int | None) -> str:
    """`cuda` is the user's choice, which needs no GPU: an image may be built elsewhere."""
    kind = "cuda" if cuda else next((kind for kind in _PREFERENCE if _gpus(machine, kind)), "cpu")
    if kind != "cuda":
        return kind
    versions = [gpu.cuda_version for gpu in _gpus(machine, "cuda") if gpu.cuda_version]
    newest = int(versions[0].split(".")[0]) if versions else None
    too_old = any(capability < _TURING for capability in _capabilities(machine))
    if cuda == 13 and too_old:
        raise JidoError("CUDA 13 has dropped this GPU's architecture. Use --cuda12.")
    chosen = cuda or (13 if (newest or 0) >= 13 and not too_old else 12)
    if newest and newest < chosen:
        other = ", or use --cuda12" if newest == 12 else ""
        raise JidoError(
            f"the driver runs CUDA up to {versions[0]}, not {chosen}. Update it{other}."
        )
    return f"cuda {chosen}"


def choose_build(backend: str, flavour: str, machine: Machine) -> Build | None:
    """None where it needs an accelerator that the machine lacks, or is another package's."""
    builds = _REQUIREMENTS.get(backend, {})
    flavour = flavour if flavour in builds else "cpu"
    if sys.version_info < (3, 11):
        flavour = _ON_PYTHON_3_10.get((backend, flavour), flavour)
    if flavour not in builds:
        return None
    requirements = ("numpy>=1.24", *builds[flavour])
    if backend == "tensorrt":
        oldest = min(_capabilities(machine), default=_TURING)
        if oldest < _VOLTA:
            return None
        if oldest < _TURING:  # 10.5 dropped Volta.
            requirements = tuple(x + ",<10.5" if "tensorrt" in x else x for x in requirements)
    if sys.platform == "linux" and backend in _WITHOUT_CUPTI and flavour in _CUPTI:
        requirements += (_CUPTI[flavour],)
    if backend == "llama.cpp":
        return _ggml_build(flavour, requirements)
    needs_torch = "torch" in (BACKENDS[backend].module, *BACKENDS[backend].helpers)
    index = _torch_index(flavour, machine) if needs_torch else None
    return Build(backend, flavour, requirements, ("--torch-backend", index) if index else ())


def _torch_index(flavour: str, machine: Machine) -> str | None:
    # Only 12.8 has Blackwell's kernels, and only 12.6 those of Volta and older.
    if flavour == "cuda 12" and any(capability >= 10 for capability in _capabilities(machine)):
        return TORCH_INDEXES["cuda 12.8"]
    return TORCH_INDEXES.get(flavour)


def _ggml_build(flavour: str, requirements: tuple[str, ...]) -> Build:
    kind = flavour.split()[0]
    option = _GGML_OPTIONS.get(kind, "-DGGML_NATIVE=ON")
    command = (
        "git clone https://github.com/ggml-org/llama.cpp && "
        f"cmake -S llama.cpp -B llama.cpp/build {option} && "
        "cmake --build llama.cpp/build -j --target llama-bench"
    )
    return Build(
        "llama.cpp",
        flavour,
        requirements,
        # uv's cache does not know the compiler's options, and might return another build.
        ("--no-binary", "ggml-python", "--no-cache"),
        {"CMAKE_ARGS": option},
        _GGML_COMPILERS.get(kind),
        f"For a llama-bench that uses the {'CPU' if kind == 'cpu' else 'GPU'}: "
        + ("brew install llama.cpp" if kind == "metal" else command),
    )
