"""Collectives on `torch.distributed`. A size is that of the larger buffer, as in nccl-tests."""

import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from typing import Any

import torch
from torch import distributed

from jido.backends.adapter import Launch, ProgramError, Unsupported
from jido.worker.runbook import patterns
from jido.worker.runbook.sampling import Measured, by_clock

_LIBRARIES = {"cpu": "gloo", "cuda": "nccl", "xpu": "xccl"}

Exchange = tuple[Launch, Launch, Launch]
"""Set the buffers to known values; exchange them once; check what arrived."""


def _factor(rank: int) -> int:
    """What a rank multiplies the pattern by. Sums stay exact in fp32 up to 7,000 ranks."""
    return rank % 17 + 1


def _meet(address: str | list[Any], rank: int, ranks: int, timeout: timedelta) -> Any:
    """In a file, or at a host and port. PyTorch's own listener would take every interface."""
    if isinstance(address, str):
        return distributed.FileStore(address, ranks)
    host, port = address
    if rank:
        return distributed.TCPStore(host, port, ranks, False, timeout)
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.create_server((host, port), family=family, backlog=4096).detach()
    return distributed.TCPStore(host, port, ranks, True, timeout, master_listen_fd=listener)


@contextmanager
def in_nccls_words() -> Iterator[None]:
    """PyTorch puts them, which name the cause, at the end of a long message."""
    try:
        yield
    except RuntimeError as error:
        if cause := str(error).partition("Last error:")[2].split():
            raise ProgramError(f"NCCL: {' '.join(cause)[:400]}") from error
        raise


class Rank:
    def __init__(
        self, device: Any, address: str | list[Any], rank: int, ranks: int, timeout_s: float
    ) -> None:
        library = _LIBRARIES.get(device.type)
        if not (
            library and distributed.is_available() and distributed.is_backend_available(library)
        ):
            raise Unsupported(f"this PyTorch has no collectives for {device.type} devices")
        timeout = timedelta(seconds=timeout_s)
        store = _meet(address, rank, ranks, timeout)
        distributed.init_process_group(
            library, timeout=timeout, world_size=ranks, rank=rank, store=store
        )
        self._device, self._rank, self._ranks, self._library = device, rank, ranks, library
        self._wait = getattr(torch, device.type).synchronize
        self._sum_of_factors = sum(map(_factor, range(ranks)))

    def measure(self, name: str, size_bytes: int, seconds: float) -> Measured:
        build: Callable[[int], Exchange] = getattr(self, f"_{name}")
        reset, launch, check = build(size_bytes)
        reset()
        measured = by_clock(launch, self._wait, seconds, self.slowest)
        # Last, so that a rank which finds wrong values leaves none of the others waiting.
        reset()
        launch()
        self._wait()
        check()
        measured.implementation = self._library
        return measured

    def slowest(self, seconds: float) -> float:
        shared = torch.tensor([seconds], device=self._device)
        distributed.all_reduce(shared, distributed.ReduceOp.MAX)
        return float(shared)

    def _buffers(self, *sizes_bytes: int) -> tuple[Any, Any, Launch]:
        sent, received = (patterns.empty(size, self._device) for size in sizes_bytes)
        return sent, received, lambda: (patterns.fill(sent, _factor(self._rank)), received.zero_())

    def _verify_shares(self, received: Any, start: int) -> None:
        for sender, share in enumerate(received.chunk(self._ranks)):
            patterns.verify(share, _factor(sender), start)

    def _all_reduce(self, size: int) -> Exchange:
        buffer, _, reset = self._buffers(size, 0)
        check = partial(patterns.verify, buffer, self._sum_of_factors)
        return reset, partial(distributed.all_reduce, buffer), check

    def _all_gather(self, size: int) -> Exchange:
        sent, received, reset = self._buffers(size // self._ranks, size)
        launch = partial(distributed.all_gather_into_tensor, received, sent)
        return reset, launch, partial(self._verify_shares, received, 0)

    def _reduce_scatter(self, size: int) -> Exchange:
        sent, received, reset = self._buffers(size, size // self._ranks)
        check = partial(patterns.verify, received, self._sum_of_factors, self._rank * len(received))
        return reset, partial(distributed.reduce_scatter_tensor, received, sent), check

    def _broadcast(self, size: int) -> Exchange:
        buffer, _, reset = self._buffers(size, 0)
        return reset, partial(distributed.broadcast, buffer, 0), partial(patterns.verify, buffer)

    def _all_to_all(self, size: int) -> Exchange:
        sent, received, reset = self._buffers(size, size)
        check = partial(self._verify_shares, received, self._rank * len(sent) // self._ranks)
        return reset, partial(distributed.all_to_all_single, received, sent), check

    def _send_recv(self, size: int) -> Exchange:
        """Round a ring."""
        sent, received, reset = self._buffers(size, size)
        after, before = ((self._rank + step) % self._ranks for step in (1, -1))

        def launch() -> None:
            send = distributed.P2POp(distributed.isend, sent, after)
            receive = distributed.P2POp(distributed.irecv, received, before)
            for request in distributed.batch_isend_irecv([send, receive]):
                request.wait()

        return reset, launch, partial(patterns.verify, received, _factor(before))
