"""Where a model's bytes go: one GPU, several, partly the host, or nowhere."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from jido.analysis.footprint import Usage, cache_bytes, read_bytes, whole_bytes, working_bytes
from jido.recommend.target import GIB, GpuPool, Room
from jido.schema.recommendation import Where

_VLLM_SHARE = 0.9
_HEADROOM_BYTES = GIB // 2
"""Left on a GPU for its driver, a display, and pools that grow as it runs."""
_LONGEST = 1 << 20


@dataclass(frozen=True)
class Fit:
    where: Where
    total: float
    pools: tuple[GpuPool, ...] = ()
    layers: tuple[int, ...] = ()
    cpu_expert_layers: int = 0
    on_host: float = 0.0
    host_share: float = 0.0
    """Of the bytes that a decoding step reads."""


def vllm_share(pool: GpuPool) -> float:
    """Its --gpu-memory-utilization is of the total, and it will not start with less free."""
    free = math.floor(100 * (pool.free - _HEADROOM_BYTES) / pool.total) / 100
    return max(min(_VLLM_SHARE, free), 0)


def _tensor_parallel(load: Usage, room: Room) -> Fit | None:
    model, first = load.geometry, room.gpus[0].place
    alike = [pool for pool in room.gpus if _model(pool) == _model(room.gpus[0])]
    for ranks in (1, 2, 4, 8, 16):
        kv_heads = (group.kv_heads for group in model.cache_groups)
        uneven = model.heads % ranks or any(each % ranks and ranks % each for each in kv_heads)
        if ranks > len(alike) or uneven:
            continue
        each = load.weights.total / ranks + cache_bytes(load, ranks)
        each += working_bytes(load, first.kind)
        if all(each <= vllm_share(pool) * pool.total for pool in alike[:ranks]):
            return Fit("gpu", each * ranks, tuple(alike[:ranks]))
    return None


def _model(pool: GpuPool) -> str | None:
    return pool.place.device.name if pool.place.device else None


def _deal(sizes: list[float], rooms: list[float]) -> list[int]:
    """How many of the last layers each GPU takes. llama.cpp offloads from the end."""
    left, counts = list(sizes), []
    for free in reversed(rooms):
        taken, used = 0, 0.0
        while left and used + left[-1] <= free:
            used += left.pop()
            taken += 1
        counts.append(taken)
    return counts[::-1]


def _balanced(sizes: list[float], rooms: list[float]) -> list[int] | None:
    """All layers, leaving each GPU about the same share of its room."""
    for percent in range(1, 101):
        counts = _deal(sizes, [free * percent / 100 for free in rooms])
        if sum(counts) == len(sizes):
            return counts
    return None


def _by_layers(load: Usage, room: Room, offload: bool) -> Fit | None:
    model, weights = load.geometry, load.weights
    working = working_bytes(load, room.gpus[0].place.kind)
    stored = weights.total - weights.lookup
    # The output layer is never narrower than the rest, and at least 6.6 bits.
    bits = max(8 * weights.total / model.parameters, 6.5625)
    output = min(model.vocabulary * model.width * bits / 8, stored - weights.experts)
    layer, experts = (stored - output + cache_bytes(load)), weights.experts / model.layers
    sizes = [layer / model.layers] * model.layers + [output]
    pools = [pool for pool in room.gpus if pool.free > working]
    rooms = [pool.free - working for pool in pools]

    def fit(where: Where, counts: list[int], on_host: float, share: float, moved: int = 0) -> Fit:
        used = {pool: n for pool, n in zip(pools, counts, strict=False) if n}
        total = sum(sizes) + working * len(used)
        return Fit(where, total, tuple(used), tuple(used.values()), moved, on_host, share)

    for number in range(1, len(pools) + 1):
        if counts := _balanced(sizes, rooms[:number]):
            return fit("gpu", counts, 0, 0)
    spare = room.host - weights.lookup - working_bytes(load, "cpu")
    if not offload:
        return None
    # A token reads few of the experts, so they are the cheapest bytes to leave on the host.
    for moved in range(1, model.layers + 1) if experts else ():
        counts = _deal([size - experts * (n < moved) for n, size in enumerate(sizes)], rooms)
        if sum(counts) == len(sizes) and moved * experts <= spare:
            share = read_bytes(load)[1] / sum(read_bytes(load)) * moved / model.layers
            return fit("experts_on_cpu", counts, moved * experts, share, moved)
    counts = _deal(sizes, rooms)
    left = sum(sizes[: len(sizes) - sum(counts)])
    if sum(counts) > 1 and left <= spare:
        return fit("layers_on_cpu", counts, left, left / sum(sizes))
    return None


def place(load: Usage, room: Room, extra: float = 0.0, offload: bool = True) -> Fit | None:
    """`extra` is what measurements showed the engine to take beyond the estimate."""
    if room.gpus:
        kept = int(extra) + _HEADROOM_BYTES * (not room.unified)
        pools = tuple(replace(pool, free=pool.free - kept) for pool in room.gpus)
        first, less = pools[0], replace(room, gpus=pools)
        whole = whole_bytes(load, first.place.kind, room.unified)
        if load.engine == "vllm":
            return _tensor_parallel(load, room)
        if whole <= first.free:
            return Fit("gpu", whole + extra, (first,), (load.geometry.layers + 1,))
        if load.engine != "llama.cpp":
            return None
        if not room.unified and (split := _by_layers(load, less, offload)):
            return replace(split, total=split.total + extra * len(split.pools))
        if not offload:
            return None
    need = whole_bytes(load, "cpu") + extra * (not room.gpus)
    return Fit("cpu", need, host_share=1.0) if need <= room.host else None


def longest_context(load: Usage, fits: Callable[[Usage], bool]) -> int | None:
    low, high = 0, load.geometry.max_context or _LONGEST
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if fits(replace(load, context=middle)) else (low, middle - 1)
    return low or None
