"""Makes the CPU builds of PyTorch and JAX pass for CUDA builds, on the GPU of busy_gpu.c.

That GPU's memory is the host's, so they compute as ever. What is faked is only how they name the
device, and how they take another process's memory through `__cuda_array_interface__`.
With STANDIN_RECORDED, each product also runs that recorded case there, and copies show.
With STANDIN_BAD_FLOAT64, the device's float64 products are slightly wrong.
With STANDIN_PRECOMPILES, PyTorch compiles ahead as Triton does, and notes its pid in that file.
"""

import ctypes
import math
import os
import sys
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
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

    import cuda_graphs
    import recorded_kernels

    products = (torch.matmul, torch.mm, torch.Tensor.matmul, torch.Tensor.__matmul__)
    to_host, from_host = (recorded_kernels.kernel(x, 1.5e-6) for x in ("(to host)", "(from host)"))
    copies = {torch.Tensor.cpu: to_host, torch.Tensor.item: to_host, torch.Tensor.cuda: from_host}
    copies[torch.Tensor.copy_] = recorded_kernels.kernel("(copy)", 1.5e-6)
    streams = []

    def on_gpu(function, first):
        if function in products and first.dtype != torch.float64:
            recorded_kernels.replay(_RECORDED, aside=bool(streams))
        elif function is torch.autograd.grad:
            recorded_kernels.replay("backward")
        elif function in copies:
            recorded_kernels.launch(copies[function])
            driver().synchronize()

    class Stream:
        def wait_stream(self, other):
            driver().synchronize()

    @contextmanager
    def stream(chosen):
        streams.append(chosen)
        yield
        streams.pop()

    class OnCpu(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function is torch.Tensor.to:
                args = ["cpu" if is_cuda(each) else each for each in args]
            if cuda_graphs.CAPTURING and function in cuda_graphs.TO_HOST:
                raise RuntimeError(cuda_graphs.REFUSAL)
            if _RECORDED:
                on_gpu(function, args[0] if args else None)
            if function is torch.Tensor.cuda:
                return args[0]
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
            driver().call("cuEventCreate", ctypes.byref(self._event), 0)

        def record(self):
            driver().call("cuEventRecord", self._event, None)

        def elapsed_time(self, end):
            milliseconds = ctypes.c_float()
            driver().call("cuEventElapsedTime", ctypes.byref(milliseconds), self._event, end._event)
            return milliseconds.value

    generator = torch.Generator
    vars(torch.cuda).update(
        is_available=lambda: True,
        synchronize=lambda: driver().synchronize(),
        Event=Event,
        Stream=Stream,
        stream=stream,
        current_stream=Stream,
        CUDAGraph=cuda_graphs.Graph,
        graph=cuda_graphs.capturing,
        is_current_stream_capturing=lambda: bool(cuda_graphs.CAPTURING),
        get_rng_state=lambda: torch.zeros(1),
        get_device_capability=lambda device=None: (9, 0),
        set_rng_state=lambda state: None,
        **dict.fromkeys(("max_memory_allocated", "memory_allocated", "memory_reserved"), int),
        **dict.fromkeys(("reset_peak_memory_stats", "empty_cache"), lambda: None),
    )
    torch.version.cuda, torch.Tensor.is_cuda = "13.0", property(lambda tensor: True)
    torch.Generator = type("Generator", (generator,), {"__new__": lambda *_: generator()})
    os.environ["TORCHINDUCTOR_TRITON_DISABLE_DEVICE_DETECTION"] = "1"
    # Dynamo traces and guards as ever. Inductor would write kernels for a GPU that is not there.
    torch.compile = partial(torch.compile, backend="eager")
    OnCpu().__enter__()


def _on_jax(jax):
    devices, as_array = jax.devices, jax.numpy.asarray
    jax.devices = lambda kind=None: devices("cpu")
    jax.numpy.asarray = lambda x, *rest, **more: as_array(
        _array_at(x) if hasattr(type(x), "on_host") else x, *rest, **more
    )


def _on_jax_adapter(module):
    import recorded_kernels

    from jido.backends.cuda_driver import synchronize

    build, wait = module.Adapter.build, module.Adapter.wait

    def building(adapter, problem, operands):
        program = build(adapter, problem, operands)

        def bind(arrays):
            launch = program.bind(arrays)
            return lambda: (recorded_kernels.replay(_RECORDED), launch())[1]

        return replace(program, bind=bind)

    module.Adapter.build = building
    module.Adapter.wait = lambda adapter, result: (synchronize(), wait(adapter, result))[1]


def _on_software(software):
    software._build = lambda backend, version: "cuda 13.0" if backend.name in _BUILT else None


def _on_backends(backends):
    vars(backends.BUILT_IN["pytorch"])["precompiles"] = True


@contextmanager
def _untuned(adapter):
    yield
    with open(os.environ["STANDIN_PRECOMPILES"], "a") as notes:
        print(os.getpid(), file=notes)


_RECORDED = os.environ.get("STANDIN_RECORDED")
_BUILT = ("pytorch", "jax")
_PATCHES = {"torch": _on_torch, "jax": _on_jax, "jido.hardware.software": _on_software}
if _RECORDED:
    _PATCHES["jido.backends.jax"] = _on_jax_adapter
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
