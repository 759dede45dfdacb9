"""CUPTI's activity records: when each kernel, copy and fill ran, by the GPU's own clock."""

import ctypes
import os
import struct
import sys
from collections.abc import Iterator
from ctypes import POINTER, byref, c_char_p, c_size_t, c_uint32, c_void_p
from functools import cache
from glob import escape, glob
from pathlib import Path
from time import perf_counter, sleep
from typing import Any

from jido.backends.cuda_cache import CudaCache
from jido.timing.records import FROM_HOST, TO_HOST, BadRecords, Records, calls_in, span_s

_COPY, _FILL, _KERNEL = _KINDS = (1, 2, 10)
_COPIES = {1: FROM_HOST, 2: TO_HOST}
_FORCED = 1
# The kind, a copy's direction, the start and the end. No release from CUDA 12.1 to 13.5 moves them.
_HEAD = struct.Struct("<IB11xQQ")
_NAME_OFFSET = 104
_Buffer = ctypes.c_uint64 * (1 << 17)
_Requested = ctypes.CFUNCTYPE(None, POINTER(c_void_p), POINTER(c_size_t), POINTER(c_size_t))
_Completed = ctypes.CFUNCTYPE(None, c_void_p, c_uint32, c_void_p, c_size_t, c_size_t)
_SELF_TEST_S = 0.002
_LONGEST_NAME = 200


class NoCupti(Exception):
    """The message says why kernels cannot be timed by their records."""


class Cupti:
    def __init__(self, path: str) -> None:
        self._library = ctypes.CDLL(path)
        self._lent: dict[int, Any] = {}
        self._filled: list[tuple[Any, int]] = []
        self._callbacks = _Requested(self._lend), _Completed(self._take_back)

    def start(self) -> None:
        # Every time, since PyTorch's profiler puts its own in their place.
        self._call("cuptiActivityRegisterCallbacks", *self._callbacks)
        self._filled.clear()
        for kind in _KINDS:
            self._call("cuptiActivityEnable", kind)

    def stop(self) -> Records:
        """Once the device is idle."""
        self._call("cuptiActivityFlushAll", _FORCED)
        for kind in _KINDS:
            self._call("cuptiActivityDisable", kind)
        filled, self._filled = self._filled, []
        return Records.of(record for each in filled for record in self._read(*each))

    def self_test(self, marks: CudaCache) -> None:
        """Two marks around a pause must come back by name, and as far apart as they were."""
        self.start()
        began_s = perf_counter()
        marks.open()
        opened_s = perf_counter()
        sleep(_SELF_TEST_S)
        paused_s = perf_counter() - opened_s
        marks.close()
        taken_s = perf_counter() - began_s
        records = self.stop()
        calls_in(records, 1)
        if not 0.9 * paused_s < span_s(records) < 1.1 * taken_s:
            raise BadRecords("CUPTI's clock disagrees with the host's")

    def _call(self, name: str, *arguments: Any) -> None:
        if code := getattr(self._library, name)(*arguments):
            self._library.cuptiGetResultString(code, byref(text := c_char_p()))
            raise BadRecords(f"{name} failed with {(text.value or b'error').decode()} ({code})")

    def _lend(self, address: Any, size: Any, most_records: Any) -> None:
        buffer = _Buffer()
        self._lent[ctypes.addressof(buffer)] = buffer
        address[0], size[0], most_records[0] = ctypes.addressof(buffer), ctypes.sizeof(buffer), 0

    def _take_back(self, context: int, stream: int, address: int, size: int, used: int) -> None:
        """It may come during a call, so the buffer is read later."""
        if buffer := self._lent.pop(address, None):
            self._filled.append((buffer, used))

    def _read(self, buffer: Any, used: int) -> Iterator[tuple[int, int, str]]:
        record = c_void_p()
        while not self._library.cuptiActivityGetNextRecord(buffer, c_size_t(used), byref(record)):
            kind, direction, start, end = _HEAD.unpack(ctypes.string_at(record, _HEAD.size))
            if kind == _KERNEL:
                name = c_char_p.from_address((record.value or 0) + _NAME_OFFSET).value
                yield start, end, _readable(name or b"(kernel)")
            elif kind in _KINDS:
                yield start, end, "(fill)" if kind == _FILL else _COPIES.get(direction, "(copy)")


@cache
def _readable(name: bytes) -> str:
    if name.startswith(b"_Z"):
        demangle = ctypes.CDLL("libstdc++.so.6")["__cxa_demangle"]
        demangle.restype = c_char_p
        name = demangle(name, None, None, None) or name
    return name.decode(errors="replace").removeprefix("void ")[:_LONGEST_NAME]


@cache
def _libraries() -> list[str]:
    """The one that the framework has loaded, since a process can use only one. Else all."""
    if sys.platform != "linux":
        return []
    mapped = (
        line.split(maxsplit=5)[-1] for line in Path("/proc/self/maps").read_text().splitlines()
    )
    if loaded := [path for path in mapped if "/libcupti" in path]:
        return loaded[:1]
    toolkit = escape(os.environ.get("CUDA_HOME", "/usr/local/cuda"))
    folders = [f"{escape(each)}/nvidia/*/lib" for each in sys.path if each]
    folders += [f"{escape(sys.prefix)}/lib", f"{toolkit}/extras/CUPTI/lib64", f"{toolkit}/lib64"]
    return [path for each in folders for path in sorted(glob(f"{each}/libcupti.so.[0-9][0-9]"))]


# A library keeps its callbacks' addresses, so none is ever dropped.
_opened = cache(Cupti)


def working_cupti(marks: CudaCache) -> Cupti:
    """The first that passes its self-test. One that is newer than the driver does not."""
    if marks.fault:
        raise NoCupti(marks.fault)
    faults = []
    for path in _libraries():
        try:
            (cupti := _opened(path)).self_test(marks)
            return cupti
        except (BadRecords, OSError, AttributeError) as error:
            faults.append(str(error))
    raise NoCupti(faults[0] if faults else "CUPTI is not installed; jido setup adds it on Linux")
