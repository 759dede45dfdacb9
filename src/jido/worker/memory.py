"""The peak memory of a case or a model: from Linux's high-water mark, or from its device."""

import ctypes
import gc
import os
import sys
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any

from jido.backends.adapter import Allocator

_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_LIBC = ctypes.CDLL(None) if sys.platform == "linux" else None


def _set_allocator(option: int, value: int) -> None:
    if _LIBC and hasattr(_LIBC, "mallopt"):
        _LIBC.mallopt(option, value)


def keep_freed_memory() -> None:
    """Put glibc's allocator where a long-running process ends up: reusing what was freed.

    By default its thresholds follow the largest block freed so far, so whether a call pays
    for page faults would depend on which cases ran before it.
    """
    _set_allocator(_M_MMAP_THRESHOLD, 32 << 20)
    _set_allocator(_M_TRIM_THRESHOLD, 1 << 30)


def imported(name: str, package: str | None = None) -> Any:
    """A framework makes many objects as it is imported, which no collection need ever visit."""
    gc.disable()
    try:
        return import_module(name, package)
    finally:
        gc.freeze()
        gc.enable()


def return_freed_memory() -> None:
    gc.collect()
    if _LIBC and hasattr(_LIBC, "malloc_trim"):
        _LIBC.malloc_trim(0)


def _status_bytes(pid: int | str = "self") -> dict[str, int]:
    """Empty off Linux, and for a process that has ended."""
    with suppress(OSError):
        lines = (line.split() for line in Path(f"/proc/{pid}/status").read_bytes().splitlines())
        return {line[0].decode()[:-1]: int(line[1]) * 1024 for line in lines if line[-1] == b"kB"}
    return {}


def _reset_peak(pid: int | str = "self") -> bool:
    with suppress(OSError):
        return Path(f"/proc/{pid}/clear_refs").write_text("5") > 0
    return False


def family(pid: int) -> list[int]:
    """A process and its descendants, on Linux."""
    found = [pid]
    for listing in Path(f"/proc/{pid}/task").glob("*/children"):
        with suppress(OSError):
            found += (each for child in listing.read_text().split() for each in family(int(child)))
    return found


def reset_family_peak() -> None:
    for pid in family(os.getpid()):
        _reset_peak(pid)


def family_peak_bytes() -> int | None:
    """For a model: mapped weights and the framework count, since it takes them to run it."""
    return sum(_status_bytes(pid).get("VmHWM", 0) for pid in family(os.getpid())) or None


class Meter:
    """Counts from the moment it is made, before the case's operands arrive."""

    def __init__(self) -> None:
        return_freed_memory()
        self._usable = _reset_peak()
        self._before = _status_bytes().get("RssAnon", 0) if self._usable else 0

    def start_call(self) -> None:
        """Forget the peak so far, which is that of receiving and compiling."""
        return_freed_memory()
        _reset_peak()

    def peak_bytes(self) -> int | None:
        status = _status_bytes() if self._usable else {}
        if "RssAnon" not in status:
            return None
        # Library code that the call paged in is not its memory, and nor are shared operands.
        return status["VmHWM"] - status["RssFile"] - status.get("RssShmem", 0) - self._before


class DeviceMeter:
    """One case's own: what it holds between calls, and what a call adds to that."""

    def __init__(self, allocator: Allocator | None) -> None:
        self._allocator, self._held, self._before = allocator, 0, 0
        if allocator:
            allocator.give_back()
        self.start_call()

    def count_what_stays(self) -> None:
        """Of all that was allocated since `start_call`."""
        before = self._before
        self.start_call()
        self._held += self._before - before

    def start_call(self) -> None:
        if self._allocator:
            self._allocator.reset_peak()
            self._before = self._allocator.used_bytes()

    def peak_bytes(self) -> int | None:
        return self._held + self._allocator.used_bytes() - self._before if self._allocator else None
