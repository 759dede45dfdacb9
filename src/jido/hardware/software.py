"""What is installed: backends from package metadata, compilers and tools from the PATH."""

import logging
import os
import platform
import re
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import jido
from jido.backends import BACKENDS, Backend, plugins
from jido.hardware.environments import (
    Manifest,
    manifest_of,
    measured_python,
    origin_of,
    python_of,
    python_version,
    version_of,
)
from jido.hardware.host import Host, LiveHost, find_program
from jido.hardware.survey import NOT_INSTALLED
from jido.schema.machine import Environment, Software

log = logging.getLogger("jido")

COMPILERS = ("gcc", "clang", "nvcc", "hipcc", "icx")
TOOLS = (
    "nvidia-smi",
    "amd-smi",
    "rocm-smi",
    "rocminfo",
    "sycl-ls",
    "nvbandwidth",
    "all_reduce_perf",
)

# A fixed list: the rest of the environment may hold secrets.
PERFORMANCE_VARIABLES = (
    *("OMP_NUM_THREADS", "OMP_PROC_BIND", "OMP_PLACES", "OMP_WAIT_POLICY", "GOMP_CPU_AFFINITY"),
    *("KMP_AFFINITY", "KMP_BLOCKTIME", "MKL_NUM_THREADS", "MKL_ENABLE_INSTRUCTIONS", "MKL_CBWR"),
    *("OPENBLAS_NUM_THREADS", "OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE", "ATEN_CPU_CAPABILITY"),
    *("ONEDNN_MAX_CPU_ISA", "DNNL_MAX_CPU_ISA", "ONEDNN_DEFAULT_FPMATH_MODE", "XLA_FLAGS"),
    *("NPY_DISABLE_CPU_FEATURES", "CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER"),
    *("CUDA_LAUNCH_BLOCKING", "NVIDIA_TF32_OVERRIDE", "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE"),
    *("HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "HSA_OVERRIDE_GFX_VERSION"),
    *("NCCL_ALGO", "NCCL_PROTO", "NCCL_NVLS_ENABLE", "NCCL_P2P_DISABLE", "NCCL_IB_DISABLE"),
)
_MISSING = {"available": False, "reason": NOT_INSTALLED}


def prefers_own(backend: Backend, managed_build: str) -> bool:
    """A package beside jido wins, unless only the managed build is known to reach a GPU."""
    own = _beside_jido(backend)
    as_good = managed_build == "cpu" or own.get("build") not in (None, "cpu")
    return own["available"] and origin_of(backend.module) is not None and as_good


def _managed(backend: Backend) -> Manifest | None:
    """The environment from `jido setup`, if that is where the backend runs."""
    made = manifest_of(backend.name)
    return made if made and not prefers_own(backend, made.build) else None


def interpreter_of(backend: str) -> str:
    """The Python in which a backend runs, for callers that have no scan."""
    return str(python_of(backend)) if _managed(BACKENDS[backend]) else measured_python()


def _installed(backend: Backend) -> dict[str, Any]:
    if managed := _managed(backend):
        return {"available": True, "managed": True, **managed.model_dump()}
    return _beside_jido(backend)


def _backends() -> dict[str, Any]:
    for _, reason in plugins.installed().refusals:
        log.warning("%s.", reason)
    return {name: _installed(backend) for name, backend in BACKENDS.items()}


def _beside_jido(backend: Backend) -> dict[str, Any]:
    """Imports nothing: that would take seconds, and a broken install could crash the scan."""
    version = version_of(*backend.distributions)
    if not (version or origin_of(backend.module)):
        if not any(map(shutil.which, backend.programs)):
            return _MISSING
        reason = f"for jido model only; jido setup {backend.name} adds its kernels"
        return {"available": True, "reason": reason}
    if missing := [helper for helper in backend.helpers if not origin_of(helper)]:
        reason = f"needs a helper: pip install {' '.join(missing)}"
        return {"available": False, "version": version, "reason": reason}
    return {"available": True, "version": version, "build": _build(backend, version)}


def _build(backend: Backend, version: str | None) -> str | None:
    """Which accelerator a framework was built for, where its files say."""
    if backend.name == "jax":
        for major in (13, 12):
            if version_of(f"jax-cuda{major}-plugin"):
                return f"cuda {major}"
    origin = origin_of("torch") if backend.name in ("pytorch", "triton") else None
    if origin is None:
        return None
    # The default wheel's version has no +cu tag, but this generated file always says.
    source = LiveHost().read(str(Path(origin).with_name("version.py"))) or ""
    built = dict(re.findall(r"^(cuda|hip|xpu)\b.*= *['\"]([\d.]+)", source, re.MULTILINE))
    if "cuda" in built:
        return f"cuda {built['cuda']}"
    if "hip" in built:
        return "rocm " + ".".join(built["hip"].split(".")[:2])
    if "xpu" in built:
        return "xpu"
    # On a Mac the one build has Metal too.
    return "cpu" if (source or "+cpu" in (version or "")) and sys.platform != "darwin" else None


def _compiler(host: Host, name: str) -> Software:
    run = host.run([name, "--version"])
    if run.state == "missing":
        return Software.model_validate(_MISSING)
    if run.state != "ran":
        return Software(available=False, reason=f"failed: {run.complaint}")
    # Brackets hold the packager's version, as in "gcc (Debian 12.2.0-14) 12.2.0".
    version = re.search(r"\d+\.\d+\.\d+", re.sub(r"\([^)]*\)", "", run.stdout))
    return Software(available=True, version=version[0] if version else None)


def _tool(name: str) -> dict[str, Any]:
    return {"available": True} if find_program(name) else {**_MISSING, "state": "missing"}


def _variables() -> dict[str, str]:
    return {name: os.environ[name] for name in PERFORMANCE_VARIABLES if name in os.environ}


def read_environment(host: Host) -> Environment:
    with ThreadPoolExecutor(len(COMPILERS)) as pool:
        compilers = pool.map(partial(_compiler, host), COMPILERS)
        backends = host.fact("backends", _backends)
        return Environment(
            jido=jido.__version__,
            python=host.fact("python", python_version),
            os=host.fact("os", lambda: f"{platform.system()} {platform.release()}"),
            backends=backends or {},
            compilers=dict(zip(COMPILERS, compilers, strict=True)),
            tools=host.fact("tools", lambda: {name: _tool(name) for name in TOOLS}) or {},
            variables=host.fact("variables", _variables) or {},
        )
