"""Buffers that workers share: in the host's memory, or in an NVIDIA GPU's through CUDA IPC.

Only their handles pass through the parent, and the system frees a buffer when its owner ends,
however it ends. On a GPU the reference worker owns them all.
"""

import math
import mmap
import os
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from jido.backends.cuda_driver import DeviceArray, IpcBuffer
from jido.dtypes import Array

HOST, CUDA = "host", "cuda"
_ALIGNMENT = 256
_PREFIX = "jido-buffer-"

Shared = Array | DeviceArray
Form = tuple[Sequence[int], str]
"""An array's shape and NumPy type."""
Handle = dict[str, Any]
"""`memory`, `key` and `size` open a buffer. `places` has each array's offset and form."""


class SharedBuffer(Protocol):
    key: str
    size: int

    def array(self, offset: int, shape: Sequence[int], dtype: str) -> Any:
        """A view, which keeps the buffer open."""

    def write(self, offset: int, values: Any) -> None: ...

    def clear(self, size: int) -> None:
        """Fill its first bytes with ones, which is NaN in any float."""


class HostBuffer:
    """A file that is mapped. On Linux it has no name, and takes none of /dev/shm's room."""

    def __init__(self, size: int, key: str | None = None, writable: bool = True) -> None:
        """Unless `writable`, what this process writes stays its own."""
        self.size = size
        if key is None:
            self._file, self.key = _new_file()
            self._file.truncate(size)
        else:
            self._file, self.key = open(key, "r+b" if writable else "rb", opener=_open), key  # noqa: SIM115
        access = mmap.ACCESS_WRITE if writable else mmap.ACCESS_COPY
        self._mapped = mmap.mmap(self._file.fileno(), size, access=access)

    def __del__(self) -> None:
        with suppress(AttributeError):
            self._file.close()

    def array(self, offset: int, shape: Sequence[int], dtype: str) -> Array:
        return np.ndarray(tuple(shape), dtype, self._mapped, offset)

    def write(self, offset: int, values: Any) -> None:
        """Through the file, which is faster than touching each page, and fails without a signal."""
        self._file.seek(offset)
        self._file.write(np.ascontiguousarray(values).reshape(-1).view(np.uint8).data)
        self._file.flush()

    def clear(self, size: int) -> None:
        self.array(0, [size], "u1").fill(0xFF)


def _new_file() -> tuple[Any, str]:
    if sys.platform != "linux":
        named = tempfile.NamedTemporaryFile(prefix=f"{_PREFIX}{os.getpid()}-")  # noqa: SIM115
        return named, named.name
    # Some builds of Python lack memfd_create.
    in_memory = hasattr(os, "memfd_create")
    file = os.fdopen(os.memfd_create("jido"), "r+b") if in_memory else tempfile.TemporaryFile()  # noqa: SIM115
    return file, f"/proc/{os.getpid()}/fd/{file.fileno()}"


def _open(path: str, flags: int) -> int:
    return os.open(path, flags | getattr(os, "O_TEMPORARY", 0))


def remove_files(pid: int) -> None:
    """Those of a worker that has ended. Only on macOS do a buffer's files outlive it."""
    if sys.platform == "darwin":
        for file in Path(tempfile.gettempdir()).glob(f"{_PREFIX}{pid}-*"):
            file.unlink(missing_ok=True)


_KINDS: dict[str, Callable[..., SharedBuffer]] = {HOST: HostBuffer, CUDA: IpcBuffer}


def form_of(values: Shared) -> Form:
    return list(values.shape), values.dtype.str


def laid_out(forms: Sequence[Form]) -> tuple[list[Any], int]:
    """Each array's offset and form, and the bytes that they take together."""
    places, size = [], 0
    for shape, dtype in forms:
        places.append([size, shape, dtype])
        size = end_of(places[-1])
    return places, size


def end_of(place: Sequence[Any]) -> int:
    offset, shape, dtype = place
    size = math.prod(shape) * np.dtype(dtype).itemsize
    return 0 if offset is None else int(offset + math.ceil(size / _ALIGNMENT) * _ALIGNMENT)


def allocate(memory: str, forms: Sequence[Form]) -> tuple[SharedBuffer, Handle]:
    places, size = laid_out(forms)
    buffer = _KINDS[memory](max(size, _ALIGNMENT))
    return buffer, {"memory": memory, "key": buffer.key, "size": buffer.size, "places": places}


def fill(buffer: SharedBuffer, arrays: Sequence[Shared]) -> list[Any]:
    """Returns their places. One that does not fit has no offset."""
    places, _ = laid_out(list(map(form_of, arrays)))
    for place, values in zip(places, arrays, strict=True):
        if end_of(place) > buffer.size:
            place[0] = None
        else:
            buffer.write(place[0], values)
    return places


def arrays_at(buffer: SharedBuffer, places: Sequence[Any]) -> list[Any]:
    """One that did not fit has its shape, for the judge to name, and no value that could pass."""
    return [
        np.broadcast_to(np.float32("nan"), shape) if at is None else buffer.array(at, shape, dtype)
        for at, shape, dtype in places
    ]


class Borrowed:
    """The buffers that one case has opened.

    A GPU's stay open until `close`, which must come before their owner frees them. The host's are
    mapped only while their arrays are in use, so that they do not count as the case's memory.
    """

    def __init__(self) -> None:
        self._on_device: dict[str, IpcBuffer] = {}

    def buffer(self, handle: Handle, writable: bool = True) -> SharedBuffer:
        size, key = handle["size"], handle["key"]
        if handle["memory"] == HOST:
            return HostBuffer(size, key, writable)
        if key not in self._on_device:
            self._on_device[key] = IpcBuffer(size, key)
        return self._on_device[key]

    def arrays(self, handle: Handle) -> list[Any]:
        return arrays_at(self.buffer(handle, writable=False), handle["places"])

    def close(self) -> None:
        while self._on_device:
            self._on_device.popitem()[1].close()


def of_numbers(named: Mapping[str, Any]) -> dict[str, Array]:
    """Without what is not an array of plain numbers, such as a classifier's labels."""
    return {n: x for n, x in named.items() if isinstance(x, np.ndarray) and x.dtype.kind in "fiub"}


class Offers:
    """Named arrays for another worker. Each offer stands until the next is made."""

    def make(self, named: Mapping[str, Any]) -> Handle:
        plain = of_numbers(named)
        self._buffer, handle = allocate(HOST, list(map(form_of, plain.values())))
        fill(self._buffer, list(plain.values()))
        return {**handle, "names": list(plain)}


def taken(offer: Handle) -> dict[str, Array]:
    """Copies of an offer's arrays."""
    return dict(zip(offer["names"], map(np.array, Borrowed().arrays(offer)), strict=True))
