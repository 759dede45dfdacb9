"""The few calls of the CUDA driver that frameworks without streams or buffers of their own need.

The driver's library is on every NVIDIA machine, so this works in any environment. It uses the
primary context of the one visible GPU, which every framework shares.
"""

import ctypes
import math
import sys
import weakref
from collections.abc import Sequence
from ctypes import byref, c_size_t, c_uint64, c_void_p
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np

from jido.backends.adapter import Allocator, Launch
from jido.dtypes import Array, host_type, pack, unpack

_CAPTURE_THREAD_LOCAL = 1
_IPC_LAZY_PEER_ACCESS = 1
# A smaller allocation would share its block, and so its mapping, with others.
_IPC_BLOCK_BYTES = 2 << 20


@cache
def _library() -> Any:
    library = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    device, context = ctypes.c_int(), c_void_p()
    _check(library, "cuInit", 0)
    _check(library, "cuDeviceGet", byref(device), 0)
    _check(library, "cuDevicePrimaryCtxRetain", byref(context), device)
    _check(library, "cuCtxSetCurrent", context)
    return library


def _check(library: Any, name: str, *arguments: Any) -> None:
    if code := getattr(library, name)(*arguments):
        text = ctypes.c_char_p()
        library.cuGetErrorString(code, byref(text))
        raise RuntimeError(f"{name} failed: {(text.value or b'').decode()} (error {code})")


def call(name: str, *arguments: Any) -> None:
    _check(_library(), name, *arguments)


def synchronize() -> None:
    call("cuCtxSynchronize")


def _used_bytes() -> int:
    free, total = c_size_t(), c_size_t()
    call("cuMemGetInfo_v2", byref(free), byref(total))
    return total.value - free.value


ALLOCATOR = Allocator(_used_bytes)
"""The whole device's count. Only one worker runs at a time, so a rise is that worker's."""


def _allocate(owner: object, size: int) -> int:
    pointer = c_uint64()
    call("cuMemAlloc_v2", byref(pointer), c_size_t(size))
    weakref.finalize(owner, _library().cuMemFree_v2, pointer)
    return pointer.value


def _copy_from_host(target: int, host: Array) -> None:
    call("cuMemcpyHtoD_v2", c_uint64(target), c_void_p(host.ctypes.data), c_size_t(host.nbytes))
    synchronize()


class RawBuffer:
    """An array on the GPU, of any NumPy dtype."""

    def __init__(self, shape: tuple[int, ...], element: Any) -> None:
        self.shape, self._element = shape, np.dtype(element)
        self._pointer = _allocate(self, max(math.prod(shape) * self._element.itemsize, 1))

    def data_ptr(self) -> int:
        return self._pointer

    def write(self, values: Array) -> "RawBuffer":
        _copy_from_host(self._pointer, np.ascontiguousarray(values, self._element))
        return self

    def read(self) -> Array:
        return DeviceArray(self._pointer, tuple(self.shape), self._element, self).on_host()


class Buffer(RawBuffer):
    """One in a dtype of jido's, written and read as float32."""

    def __init__(self, shape: tuple[int, ...], dtype: str) -> None:
        super().__init__(shape, host_type(dtype))
        self._dtype = dtype

    def write(self, values: Array) -> RawBuffer:
        return super().write(pack(values, self._dtype))

    def read(self) -> Array:
        return unpack(super().read(), self._dtype)


@dataclass(frozen=True)
class DeviceArray:
    """A contiguous array in the GPU's memory, which any framework can take without a copy."""

    pointer: int
    stored_shape: tuple[int, ...]
    dtype: "np.dtype[Any]"
    owner: object
    """What keeps the memory alive."""
    axes: tuple[int, ...] | None = None
    """The order in which its axes are wanted."""

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.stored_shape[at] for at in self.axes or range(len(self.stored_shape)))

    @property
    def nbytes(self) -> int:
        return math.prod(self.stored_shape) * self.dtype.itemsize

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        """Of its elements in one row."""
        form = {"shape": (math.prod(self.stored_shape),), "typestr": self.dtype.str}
        return {**form, "data": (self.pointer, False), "version": 3, "strides": None}

    def transpose(self, axes: Sequence[int]) -> "DeviceArray":
        return replace(self, axes=tuple(axes))

    def on_host(self) -> Array:
        host = np.empty(self.stored_shape, self.dtype)
        target, size = c_void_p(host.ctypes.data), c_size_t(host.nbytes)
        call("cuMemcpyDtoH_v2", target, c_uint64(self.pointer), size)
        return host.transpose(self.axes) if self.axes else host

    def rolled(self, shift: int) -> "DeviceArray":
        """A copy whose elements have moved on by that many places, as in `numpy.roll`."""
        copy = RawBuffer(self.stored_shape, self.dtype)
        tail = shift * self.dtype.itemsize % max(self.nbytes, 1)
        _copy_on_device(copy.data_ptr() + tail, self.pointer, self.nbytes - tail)
        _copy_on_device(copy.data_ptr(), self.pointer + self.nbytes - tail, tail)
        return replace(self, pointer=copy.data_ptr(), owner=copy)


def _copy_on_device(target: int, source: int, size: int) -> None:
    if size:
        synchronize()
        call("cuMemcpyDtoD_v2", c_uint64(target), c_uint64(source), c_size_t(size))
        synchronize()


class _IpcHandle(ctypes.Structure):
    _fields_ = (("bytes", ctypes.c_ubyte * 64),)


class IpcBuffer:
    """Memory that other processes on this GPU open by its `key`. Without one, it is allocated."""

    def __init__(self, size: int, key: str | None = None) -> None:
        self.size, handle = size, _IpcHandle()
        if key is None:
            self._pointer = _allocate(self, math.ceil(size / _IPC_BLOCK_BYTES) * _IPC_BLOCK_BYTES)
            call("cuIpcGetMemHandle", byref(handle), c_uint64(self._pointer))
        else:
            pointer, handle = c_uint64(), _IpcHandle.from_buffer_copy(bytes.fromhex(key))
            call("cuIpcOpenMemHandle_v2", byref(pointer), handle, _IPC_LAZY_PEER_ACCESS)
            self._pointer = pointer.value
        self.key = bytes(handle).hex()

    def close(self) -> None:
        """In a process that opened it."""
        synchronize()
        call("cuIpcCloseMemHandle", c_uint64(self._pointer))

    def array(self, offset: int, shape: Sequence[int], dtype: str) -> DeviceArray:
        return DeviceArray(self._pointer + offset, tuple(shape), np.dtype(dtype), self)

    def write(self, offset: int, values: "Array | DeviceArray") -> None:
        if isinstance(values, DeviceArray):
            _copy_on_device(self._pointer + offset, values.pointer, values.nbytes)
        else:
            _copy_from_host(self._pointer + offset, np.ascontiguousarray(values))

    def clear(self, size: int) -> None:
        ones, words = ctypes.c_uint(0xFFFFFFFF), c_size_t(size // 4)
        synchronize()
        call("cuMemsetD32Async", c_uint64(self._pointer), ones, words, c_void_p())
        synchronize()


class CudaQueue:
    def __init__(self) -> None:
        self.stream = c_void_p()
        call("cuStreamCreate", byref(self.stream), 0)
        self._events: list[c_void_p] = []

    def record(self, event: int) -> None:
        while len(self._events) <= event:
            self._events.append(c_void_p())
            call("cuEventCreate", byref(self._events[-1]), 0)
        call("cuEventRecord", self._events[event], self.stream)

    def between_s(self, start: int, end: int) -> float:
        milliseconds = ctypes.c_float()
        call("cuEventElapsedTime", byref(milliseconds), self._events[start], self._events[end])
        return milliseconds.value / 1e3

    def drain(self) -> None:
        synchronize()

    def capture(self, launch: Launch) -> Launch:
        graph, executable = c_void_p(), c_void_p()
        call("cuStreamBeginCapture_v2", self.stream, _CAPTURE_THREAD_LOCAL)
        result = launch()
        call("cuStreamEndCapture", self.stream, byref(graph))
        call("cuGraphInstantiateWithFlags", byref(executable), graph, c_uint64(0))
        call("cuGraphDestroy", graph)

        def replay() -> Any:
            call("cuGraphLaunch", executable, self.stream)
            return result

        weakref.finalize(replay, _library().cuGraphExecDestroy, executable)
        return replay
