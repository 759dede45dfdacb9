"""A folder's storage, through files that have no name, so that not even a kill leaves one behind.

Every page that is written says where it belongs and in which pass it was written. So storage can
neither compress nor deduplicate it, and a write that is lost or misplaced shows.
"""

import errno
import mmap
import os
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import asdict
from tempfile import TemporaryFile
from time import perf_counter

import numpy as np

from jido.backends.adapter import BadOutput, ProgramError, Unsupported
from jido.dtypes import Array
from jido.wire import Message
from jido.worker.runbook.sampling import ROUNDS, Measured

PAGE_BYTES = 4096
BLOCK_BYTES = 8 << 20
STREAMS = 8
"""Blocks in flight. One alone would not fill an array of drives, or a parallel file system."""
PASSES = 3

_PAGES = BLOCK_BYTES // PAGE_BYTES


def _buffer() -> Array:
    """A block, with a row for each page. Direct I/O needs memory that begins on a page."""
    pages = np.frombuffer(mmap.mmap(-1, BLOCK_BYTES), np.int64).reshape(_PAGES, -1)
    pages.fill(0)  # So that no timed call waits for the memory.
    return pages


def _bypass_cache(file: int) -> bool:
    import fcntl

    with suppress(OSError):
        if sys.platform == "darwin":
            fcntl.fcntl(file, fcntl.F_NOCACHE, 1)
        else:
            fcntl.fcntl(file, fcntl.F_SETFL, fcntl.fcntl(file, fcntl.F_GETFL) | os.O_DIRECT)
        return True
    return False


class Scratch:
    """One unnamed file, and what it should hold."""

    def __init__(self, folder: str) -> None:
        # It uses O_TMPFILE, and where the file system lacks that, removes the new name at once.
        self._file = TemporaryFile(dir=folder, prefix=".jido-", buffering=0)  # noqa: SIM115
        self.file, self.blocks, self.direct, self._pass = self._file.fileno(), 0, False, 0
        self._rng = np.random.default_rng()
        self._sent, self._received = ([_buffer() for _ in range(STREAMS)] for _ in range(2))
        self._noise = self._rng.integers(1 << 63, size=self._sent[0].shape)
        for buffer in self._sent:
            buffer[:] = self._noise

    def close(self) -> None:
        self._file.close()

    def bypass_cache(self) -> None:
        self.direct = _bypass_cache(self.file)

    def _stamps(self, pages: Array) -> Array:
        return pages + (self._pass << 48)

    def _write(self, stream: int, block: int) -> None:
        buffer = self._sent[stream]
        buffer[:, 0] = self._stamps(np.arange(block * _PAGES, (block + 1) * _PAGES))
        data, done = buffer.data.cast("B"), 0
        while done < BLOCK_BYTES:  # After a short write, the next one names the cause.
            done += os.pwrite(self.file, data[done:], block * BLOCK_BYTES + done)

    def _read(self, stream: int, block: int) -> None:
        data, done = self._received[stream].data.cast("B"), 0
        while done < BLOCK_BYTES:
            if not (got := os.preadv(self.file, [data[done:]], block * BLOCK_BYTES + done)):
                raise BadOutput("the file is shorter than what was written to it")
            done += got

    def _check(self, found: Array, pages: Array) -> None:
        wrong = (found[:, 1:] != self._noise[pages % _PAGES, 1:]).any(axis=1)
        if count := np.count_nonzero(wrong | (found[:, 0] != self._stamps(pages))):
            raise BadOutput(f"{count:,} of {len(pages):,} pages did not hold what was written")

    def _read_and_check(self, stream: int, block: int) -> None:
        self._read(stream, block)
        self._check(self._received[stream], np.arange(block * _PAGES, (block + 1) * _PAGES))

    def _in_streams(self, move: Callable[[int, int], None]) -> None:
        """Each stream goes through a part of its own, from start to end."""
        each = self.blocks // STREAMS

        def run(stream: int) -> None:
            for block in range(stream * each, (stream + 1) * each):
                move(stream, block)

        with ThreadPoolExecutor(STREAMS) as pool:
            list(pool.map(run, range(STREAMS)))

    def _forget(self) -> None:
        """Without direct I/O, ask the kernel at least to drop what it has cached."""
        if sys.platform == "linux" and not self.direct:
            os.posix_fadvise(self.file, 0, 0, os.POSIX_FADV_DONTNEED)

    def lay_out(self, most_bytes: int, seconds: float) -> None:
        """Grow for about that long, so that slow storage gets a small file."""
        ends_s = perf_counter() + seconds
        with ThreadPoolExecutor(STREAMS) as pool:
            while not self.blocks or (
                perf_counter() < ends_s and (self.blocks + STREAMS) * BLOCK_BYTES <= most_bytes
            ):
                first, self.blocks = self.blocks, self.blocks + STREAMS
                os.ftruncate(self.file, self.blocks * BLOCK_BYTES)
                list(pool.map(self._write, range(STREAMS), range(first, self.blocks)))
                os.fsync(self.file)

    def write_s(self) -> float:
        """For one block, in a pass over the file."""
        self._pass += 1
        began_s = perf_counter()
        self._in_streams(self._write)
        os.fsync(self.file)
        return (perf_counter() - began_s) / self.blocks

    def read_s(self) -> float:
        self._forget()
        began_s = perf_counter()
        self._in_streams(self._read)
        return (perf_counter() - began_s) / self.blocks

    def random_read_s(self, seconds: float) -> float:
        """The mean for one page at a time. Each is checked afterwards."""
        self._forget()
        found, spent_s, reads = self._received[0], 0.0, 0
        slots = [[page.data] for page in found]
        while not reads or spent_s < seconds:
            pages, done = self._rng.integers(self.blocks * _PAGES, size=_PAGES), 0
            offsets = (pages * PAGE_BYTES).tolist()
            began_s = perf_counter()
            for slot, offset in zip(slots, offsets, strict=True):
                os.preadv(self.file, slot, offset)
                done += 1
                if (took_s := perf_counter() - began_s) > seconds - spent_s:
                    break
            self._check(found[:done], pages[:done])
            spent_s, reads = spent_s + took_s, reads + done
        return spent_s / reads

    def checkpoint_s(self, size_bytes: int) -> float:
        """As a training job saves one: a single writer, through the page cache, and then a sync."""
        self.blocks, began_s = size_bytes // BLOCK_BYTES, perf_counter()
        for block in range(self.blocks):
            self._write(0, block)
        os.fsync(self.file)
        return perf_counter() - began_s

    def verify(self) -> None:
        """In a pass of its own, since a pause would let a throttled disk save up its allowance."""
        self._forget()
        self._in_streams(self._read_and_check)


@contextmanager
def _naming_errors() -> Iterator[None]:
    """Without the folder's path."""
    if not hasattr(os, "preadv"):
        raise Unsupported("storage is measured only on Linux and macOS")
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise Unsupported("the folder has too little room") from error
        raise ProgramError(f"the storage gave an error: {error.strerror}") from error


class StorageServer:
    """Reads and writes share one file."""

    user_file = None

    def __init__(self) -> None:
        self._scratch: Scratch | None = None

    def is_spoiled_by(self, request: Message) -> bool:
        return True  # Its end frees the file.

    def measure(self, request: Message) -> Message:
        with _naming_errors():
            measured = self._measure(**request.fields)
        assert self._scratch
        return Message("ok", {**asdict(measured), "direct": self._scratch.direct})

    def _measure(self, name: str, folder: str, size_bytes: int, seconds: float) -> Measured:
        if name == "checkpoint":
            return self._checkpoint(folder, size_bytes)
        if not (scratch := self._scratch):
            scratch = self._scratch = Scratch(folder)
            scratch.bypass_cache()
            scratch.lay_out(size_bytes, seconds)
        if name == "random_read":
            return Measured([[scratch.random_read_s(seconds / ROUNDS)] for _ in range(ROUNDS)])
        one_pass = scratch.write_s if name == "write" else scratch.read_s
        rounds = [[one_pass()] for _ in range(PASSES)]
        scratch.verify()
        return Measured(rounds, calls_per_sample=scratch.blocks)

    def _checkpoint(self, folder: str, size_bytes: int) -> Measured:
        if self._scratch:
            self._scratch.close()
        scratch = self._scratch = Scratch(folder)
        seconds = scratch.checkpoint_s(size_bytes)
        scratch.bypass_cache()
        scratch.verify()
        return Measured([[seconds]])
