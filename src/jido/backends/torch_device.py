"""PyTorch's accelerators: CUDA, ROCm (which it also calls cuda), XPU and MPS."""

import os
from functools import cache, partial
from typing import Any

import numpy as np
import torch

from jido.backends.adapter import Accelerator, Allocator, Launch, NoDevice, NoGraph, Sharing, Target
from jido.backends.cuda_driver import DeviceArray
from jido.dtypes import Array
from jido.ops.gaps import same
from jido.ops.programs import Layout

_TYPES = {"cpu": "cpu", "cuda": "cuda", "rocm": "cuda", "xpu": "xpu", "metal": "mps"}


class TorchQueue:
    def __init__(self, device: Any) -> None:
        self._module = getattr(torch, device.type)
        self._events: list[Any] = []
        self._elapsed_ms = self._module.Event.elapsed_time  # Before a user's code can replace it.

    def record(self, event: int) -> None:
        while len(self._events) <= event:
            self._events.append(self._module.Event(enable_timing=True))
        self._events[event].record()

    def between_s(self, start: int, end: int) -> float:
        return float(self._elapsed_ms(self._events[start], self._events[end])) / 1e3

    def drain(self) -> None:
        self._module.synchronize()

    def capture(self, launch: Launch) -> Launch | None:
        return captured(launch) if self._module is torch.cuda else None


def captured(launch: Launch, warm_up_calls: int = 1) -> Launch:
    """The call as a CUDA graph. Its inputs and its result stay at the same addresses."""
    # Libraries set a workspace up for each stream, which they may not do during a capture.
    stream = _capture_stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for _ in range(warm_up_calls):
            launch()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        result = launch()

    def replay(keeps_alive: Launch = launch) -> Any:
        """A graph holds only addresses, so what the call reads must be held for it."""
        graph.replay()
        return result

    return replay


def captured_model(launch: Launch) -> Launch:
    """A model's call as a CUDA graph, after three calls that the caller must allow for."""
    launch()  # What fails here is no fault of the graph.
    try:
        return captured(launch, 2)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        # The error that ends a capture hides the one that broke it.
        cause = str(error.__context__ or error).strip().partition("\n")[0][:200]
        raise NoGraph(f"it cannot be captured as a CUDA graph: {cause}") from error


@cache
def _capture_stream() -> Any:
    return torch.cuda.Stream()


def find_device(target: Target) -> Any:
    kind = _TYPES[target.device]
    builds = {"cuda": torch.version.cuda, "rocm": torch.version.hip}
    if target.device in builds and not builds[target.device]:
        raise NoDevice(f"PyTorch {torch.__version__} is not built for {target.device}")
    if kind != "cpu" and not getattr(torch, kind).is_available():
        if kind == "cuda":
            torch.cuda.init()  # Raises the cause, such as a driver that is too old.
        raise NoDevice(f"PyTorch {torch.__version__} finds no {target.device} device")
    if target.device == "rocm":
        # Else each convolution copies channels-last tensors to the other order and back.
        os.environ.setdefault("PYTORCH_MIOPEN_SUGGEST_NHWC", "1")
    return torch.device(kind)


def choose_device(target: Target, index: int) -> None:
    """For a rank, which sees its peers' devices beside its own."""
    getattr(torch, find_device(target).type).set_device(index)


def allow_tf32(allowed: bool) -> None:
    """Convolutions have a switch of their own, which is on by default."""
    torch.set_float32_matmul_precision("high" if allowed else "highest")
    torch.backends.cudnn.allow_tf32 = allowed


def as_tensor(values: Array | DeviceArray) -> Any:
    """Of the same memory."""
    if not isinstance(values, DeviceArray):
        return torch.from_numpy(values)
    tensor = torch.as_tensor(values, device="cuda").view(values.stored_shape)
    return tensor.permute(values.axes) if values.axes else tensor


def as_device_array(result: Any, axes: Layout | None = None) -> DeviceArray | None:
    if not (type(result) in (torch.Tensor, torch.nn.Parameter) and result.is_cuda):
        return None
    if result.is_complex() or result.layout != torch.strided:
        return None
    tensor = result.detach().permute(axes) if axes else result.detach()
    tensor = (tensor.float() if tensor.is_floating_point() else tensor).contiguous().resolve_neg()
    dtype = np.dtype(str(tensor.dtype).removeprefix("torch."))
    return DeviceArray(tensor.data_ptr(), tuple(tensor.shape), dtype, tensor)


def _equal(a: DeviceArray, b: DeviceArray) -> bool:
    return same(as_tensor(a), as_tensor(b))


def accelerator(device: Any, target: Target) -> Accelerator | None:
    if device.type == "cpu":
        return None
    module = getattr(torch, device.type)
    if device.type == "mps":
        # Its events read the host's clock in a completion handler, so they add nothing.
        return Accelerator(Allocator(module.driver_allocated_memory, give_back=module.empty_cache))
    # On ROCm it means MIOpen's exhaustive search, which takes many minutes for one shape.
    torch.backends.cudnn.benchmark = target.device != "rocm"
    allocator = Allocator(
        module.max_memory_allocated, module.reset_peak_memory_stats, module.empty_cache
    )
    sharing = Sharing(as_device_array, _equal) if target.device == "cuda" else None
    scratch = cache(partial(torch.empty, target.flush_bytes // 4, dtype=torch.int32, device=device))
    queue = TorchQueue(device)
    return Accelerator(allocator, queue, allow_tf32, sharing, lambda: scratch().zero_())
