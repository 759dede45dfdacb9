"""Makes the CPU builds of PyTorch and JAX pass for CUDA builds, on the GPU of busy_gpu.c.

That GPU's memory is the host's, so they compute as ever. What is faked is only how they name the
device, and how they take another process's memory through `__cuda_array_interface__`.
With STANDIN_BAD_FLOAT64, the device's float64 products are slightly wrong.
With STANDIN_PRECOMPILES, PyTorch compiles ahead as Triton does, and notes its pid in that file.
"""

import ctypes
import math
import os
import sys
from contextlib import contextmanager
from importlib.machinery import PathFinder
from types import SimpleNamespace


def _array_at(values):
    import numpy as np

    said = values.__cuda_array_interface__
    assert (said["version"], said["strides"]) == (3, None)
    size = math.prod(said["shape"]) * np.dtype(said["typestr"]).itemsize
    memory = (ctypes.c_char * size).from_address(said["data"][0])
    memory.owner = values
    return np.frombuffer(memory, said["typestr"]).reshape(said["shape"])


def _on_torch(torch):
    def is_cuda(value):
        return isinstance(value, str | torch.device) and str(value).startswith("cuda")

    class OnCpu(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function is torch.Tensor.to:
                args = ["cpu" if is_cuda(each) else each for each in args]
            if function is torch.as_tensor and hasattr(type(args[0]), "on_host"):
                return torch.from_numpy(_array_at(args[0]))
            result = function(
                *args, **{k: "cpu" if is_cuda(v) else v for k, v in (kwargs or {}).items()}
            )
            spoiled = "STANDIN_BAD_FLOAT64" in os.environ and function is torch.matmul
            return result * (1 + 1e-7) if spoiled and len(result) != 64 else result

    def driver():
        from jido.backends import cuda_driver

        return cuda_driver

    class Event:
        def __init__(self, enable_timing):
            self._event = ctypes.c_void_p()
            driver()._call("cuEventCreate", ctypes.byref(self._event), 0)

        def record(self):
            driver()._call("cuEventRecord", self._event, None)

        def elapsed_time(self, end):
            milliseconds = ctypes.c_float()
            driver()._call(
                "cuEventElapsedTime", ctypes.byref(milliseconds), self._event, end._event
            )
            return milliseconds.value

    generator = torch.Generator
    vars(torch.cuda).update(
        is_available=lambda: True,
        synchronize=lambda: driver().synchronize(),
        Event=Event,
        get_rng_state=lambda: torch.zeros(1),
        **dict.fromkeys(("max_memory_allocated", "memory_allocated", "memory_reserved"), int),
        **dict.fromkeys(("reset_peak_memory_stats", "empty_cache"), lambda: None),
    )
    torch.version.cuda, torch.Tensor.is_cuda = "13.0", True
    torch.Generator = type("Generator", (generator,), {"__new__": lambda *_: generator()})
    OnCpu().__enter__()


def _on_jax(jax):
    devices, as_array = jax.devices, jax.numpy.asarray
    jax.devices = lambda kind=None: devices("cpu")
    jax.numpy.asarray = lambda x, *rest, **more: as_array(
        _array_at(x) if hasattr(type(x), "on_host") else x, *rest, **more
    )


def _on_software(software):
    software._build = lambda backend, version: "cuda 13.0" if backend.name in _BUILT else None


def _on_backends(backends):
    vars(backends.BUILT_IN["pytorch"])["precompiles"] = True


@contextmanager
def _untuned(adapter):
    yield
    with open(os.environ["STANDIN_PRECOMPILES"], "a") as notes:
        print(os.getpid(), file=notes)


_BUILT = ("pytorch", "jax")
_PATCHES = {"torch": _on_torch, "jax": _on_jax, "jido.hardware.software": _on_software}
if "STANDIN_PRECOMPILES" in os.environ:
    _PATCHES["jido.backends"] = _on_backends
    _PATCHES["jido.backends.pytorch"] = lambda module: setattr(module.Adapter, "untuned", _untuned)


def _find_spec(name, path=None, target=None):
    if name not in _PATCHES or not (spec := PathFinder.find_spec(name, path)):
        return None
    run = spec.loader.exec_module
    spec.loader.exec_module = lambda module: (run(module), _PATCHES[name](module))
    return spec


sys.meta_path.insert(0, SimpleNamespace(find_spec=_find_spec))
