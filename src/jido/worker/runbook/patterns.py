"""Buffers whose every value is known, so that copies, collectives and memory are checked whole."""

import random
from collections.abc import Iterator
from contextlib import suppress
from time import perf_counter
from typing import Any

import torch

from jido.backends.adapter import BadOutput
from jido.worker.runbook.sampling import Measured

PERIOD = 251
"""A prime, so that a block which lands in the wrong place does not fit there."""

_PART = PERIOD << 14
_CHUNK_BYTES = 64 << 20
# For the pattern, what a comparison holds, and kernels that the driver has yet to load.
_RESERVED_BYTES = 384 << 20


def empty(size_bytes: int, device: Any, pinned: bool = False) -> Any:
    return torch.empty(size_bytes // 4, dtype=torch.float32, device=device, pin_memory=pinned)


def _parts(buffer: Any, factor: float, start: int) -> Iterator[tuple[Any, Any]]:
    """Small whole numbers, whose sums over ranks are exact in any order."""
    positions = torch.arange(min(_PART, len(buffer)), dtype=torch.int32, device=buffer.device)
    wanted = ((positions + start % PERIOD) % PERIOD + 1).float().mul_(factor)
    return ((part, wanted[: len(part)]) for part in buffer.split(_PART))


def fill(buffer: Any, factor: float = 1.0) -> Any:
    for part, wanted in _parts(buffer, factor, 0):
        part.copy_(wanted)
    return buffer


def verify(buffer: Any, factor: float = 1.0, start: int = 0) -> None:
    """`start` is where in a filled buffer these values came from."""
    parts = _parts(buffer, factor, start)
    if wrong := sum(int((a != b).sum()) for a, b in parts if not torch.equal(a, b)):
        raise BadOutput(f"{wrong:,} of {len(buffer):,} values are wrong")


def total(count: int) -> int:
    """The sum of a filled buffer."""
    periods, rest = divmod(count, PERIOD)
    return (periods * PERIOD * (PERIOD + 1) + rest * (rest + 1)) // 2


def _allocate(device: Any, size_bytes: int, chunk_bytes: int) -> list[Any]:
    """As much of that as there is. Small pieces also fit memory that is fragmented."""
    if device.type == "cuda":
        size_bytes = min(size_bytes, torch.cuda.mem_get_info()[0] - _RESERVED_BYTES)
    chunks = [torch.empty(chunk_bytes // 8, dtype=torch.int64, device=device)]
    with suppress(torch.cuda.OutOfMemoryError):
        while (len(chunks) + 1) * chunk_bytes <= size_bytes:
            chunks.append(torch.empty_like(chunks[0]))
        return chunks
    return chunks[: -_RESERVED_BYTES // chunk_bytes] or chunks[:1]


def _wrong_words(chunks: list[Any], pattern: Any, keys: list[int]) -> int:
    """All are written before any is read, so two addresses that reach one cell show too."""
    for chunk, key in zip(chunks, keys, strict=True):
        torch.bitwise_xor(pattern, key, out=chunk)
    wrong = torch.zeros((), dtype=torch.int64, device=pattern.device)
    for chunk, key in zip(chunks, keys, strict=True):
        wrong += torch.count_nonzero(chunk.bitwise_xor_(pattern) != key)
    return int(wrong)


def memory_test(device: Any, size_bytes: int, seconds: float) -> Measured:
    """Each random pattern is followed by its complement, so every bit holds both values."""
    chunk_bytes, draw = min(_CHUNK_BYTES, size_bytes // 16 * 8), random.Random(0)
    pattern = torch.empty(chunk_bytes // 8, dtype=torch.int64).random_(-(1 << 63), None).to(device)
    chunks = _allocate(device, size_bytes, chunk_bytes)
    found = Measured([], exact=True, covered_bytes=len(chunks) * chunk_bytes)
    ends_s = perf_counter() + seconds
    while not found.compared or perf_counter() < ends_s:
        keys = [draw.getrandbits(64) - (1 << 63) for _ in chunks]
        for each in (keys, [~key for key in keys]):
            found.mismatched += _wrong_words(chunks, pattern, each)
            found.compared += len(chunks) * len(pattern)
    return found
