"""Memory traffic within a device, to and from its host, and between two devices."""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import torch

from jido.backends.adapter import BadOutput, Launch
from jido.worker.runbook import patterns
from jido.worker.runbook.sampling import Measured, by_clock, per_call_s


def _waiter(devices: Sequence[Any]) -> Launch:
    def wait() -> None:
        for device in devices:
            if device.type == "mps":
                torch.mps.synchronize()
            else:
                getattr(torch, device.type).synchronize(device)

    return wait


def _fastest(kernels: dict[str, Launch], device: Any, seconds: float, clear: Launch) -> Measured:
    """Which kernel comes nearest to the memory's limit differs from one device to the next."""
    wait = _waiter([device])
    wait()
    best = dict.fromkeys(kernels, math.inf)
    for _ in range(3):
        for name, kernel in kernels.items():
            best[name] = min(best[name], per_call_s(kernel, wait, 2))
    name = min(best, key=best.__getitem__)
    clear()
    measured = by_clock(kernels[name], wait, seconds)
    measured.implementation = name
    return measured


def _copy(device: Any, size_bytes: int, seconds: float) -> Measured:
    source = patterns.fill(patterns.empty(size_bytes, device))
    target = patterns.empty(size_bytes, device)
    kernels: dict[str, Launch] = {
        "copy_": partial(target.copy_, source),
        "elementwise": partial(torch.mul, source, 1.0, out=target),
    }
    threads = torch.get_num_threads()
    with ThreadPoolExecutor(threads) as pool:
        if device.type == "cpu":
            # The C library's copy writes past the cache, so it need not read its target first.
            halves = [np.array_split(buffer.numpy(), threads) for buffer in (target, source)]
            kernels["memmove"] = lambda: list(pool.map(np.copyto, *halves))
        measured = _fastest(kernels, device, seconds, target.zero_)
    patterns.verify(target)
    return measured


def _read(device: Any, size_bytes: int, seconds: float) -> Measured:
    source = patterns.fill(patterns.empty(size_bytes, device))
    kernels = {"sum": source.sum, "dot": partial(torch.dot, source, source)}
    measured = _fastest(kernels, device, seconds, lambda: None)
    found, wanted = float(source.sum()), patterns.total(len(source))
    if not math.isclose(found, wanted, rel_tol=1e-3):
        raise BadOutput(f"the buffer's sum is {found:.6g}, not {wanted:.6g}")
    patterns.verify(source)
    return measured


def _write(device: Any, size_bytes: int, seconds: float) -> Measured:
    # Not zeros, which some devices write without touching the memory.
    target, value = patterns.empty(size_bytes, device), 1.25
    measured = _fastest({"fill_": partial(target.fill_, value)}, device, seconds, target.zero_)
    if not float(target.min()) == float(target.max()) == value:
        raise BadOutput("the buffer does not hold what was written")
    return measured


def _triad(device: Any, size_bytes: int, seconds: float) -> Measured:
    a, b, target = (patterns.empty(size_bytes, device) for _ in range(3))
    kernel = partial(torch.add, patterns.fill(a), patterns.fill(b, 2), alpha=3, out=target)
    measured = _fastest({"add": kernel}, device, seconds, target.zero_)
    patterns.verify(target, 7)
    return measured


LOCAL: dict[str, Callable[..., Measured]] = {
    "copy": _copy,
    "read": _read,
    "write": _write,
    "triad": _triad,
}


def transfer(routes: Sequence[Sequence[str]], size_bytes: int, seconds: float) -> Measured:
    """Copy along all the routes at once. Each is a source and a target, such as cpu and cuda:1."""
    ends = [[torch.device(name) for name in route] for route in routes]
    devices = list({device for route in ends for device in route})
    pinned = any(device.type in ("cuda", "xpu") for device in devices)
    copies = []
    for route in ends:
        source, target = (patterns.empty(size_bytes, d, pinned and d.type == "cpu") for d in route)
        # PyTorch orders a copy behind the current stream of both its ends. On shared streams
        # the two directions would take turns.
        modules = [(getattr(torch, d.type), d) for d in route if d.type in ("cuda", "xpu")]
        streams = [(module, module.Stream(device)) for module, device in modules]
        copies.append((patterns.fill(source), target.zero_(), streams))

    def launch() -> None:
        for source, target, streams in copies:
            with ExitStack() as stack:
                for module, stream in streams:
                    stack.enter_context(module.stream(stream))
                target.copy_(source, non_blocking=True)

    wait = _waiter(devices)
    wait()
    measured = by_clock(launch, wait, seconds)
    for _, target, _ in copies:
        patterns.verify(target)
    if all(device.type == "cuda" for device in devices):
        direct = torch.cuda.can_device_access_peer(*(device.index for device in ends[0]))
        measured.implementation = "peer to peer" if direct else "through the host"
    return measured
