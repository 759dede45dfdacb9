"""A training step of a fixed decoder with random weights, in plain PyTorch."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from jido.backends.adapter import BadOutput, Unsupported
from jido.backends.pytorch import Adapter
from jido.backends.torch_training import TrainingStep
from jido.worker.runbook.sampling import Measured, by_clock, per_call_s, settle

_HEAD_WIDTH = 128
_GRADIENT_PASSES = 2

_linear = partial(nn.Linear, bias=False)


class _DecoderBlock(nn.Module):  # type: ignore[misc]
    def __init__(self, width: int) -> None:
        super().__init__()
        self.before_attention, self.before_mlp = nn.RMSNorm(width), nn.RMSNorm(width)
        self.qkv, self.mixed = _linear(width, 3 * width), _linear(width, width)
        self.up, self.down = _linear(width, 8 * width), _linear(4 * width, width)

    def forward(self, x: Any) -> Any:
        heads = self.qkv(self.before_attention(x)).unflatten(-1, (3, -1, _HEAD_WIDTH))
        queries, keys, values = heads.permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(queries, keys, values, is_causal=True)
        x = x + self.mixed(attended.transpose(1, 2).flatten(2))
        gate, up = self.up(self.before_mlp(x)).chunk(2, -1)
        return x + self.down(functional.silu(gate) * up)


def decoder(layers: int, width: int) -> Any:
    """`analysis.runbook.decoder_flops` counts its work."""
    words = 16 * width
    blocks = (_DecoderBlock(width) for _ in range(layers))
    return nn.Sequential(
        nn.Embedding(words, width), *blocks, nn.RMSNorm(width), _linear(width, words)
    )


@contextmanager
def _deterministic() -> Iterator[None]:
    torch.use_deterministic_algorithms(True)
    try:
        yield
    except RuntimeError as error:
        if "deterministic" not in str(error):
            raise
        raise Unsupported("PyTorch has no deterministic kernels for it here") from error
    finally:
        torch.use_deterministic_algorithms(False)


class Training:
    """Every device gets the same weights. With a `rank`, it gets a batch of its own, and exchanges
    its gradients with the others."""

    def __init__(
        self, adapter: Adapter, shape: Sequence[int], dtype: str, rank: int | None = None
    ) -> None:
        batch, length, layers, width = shape
        self._wait, self._dtype = partial(adapter.wait, None), adapter.compute_dtype(dtype)
        torch.manual_seed(0)
        with adapter.device, torch.enable_grad():
            self._model = model = decoder(layers, width)
            torch.manual_seed(1 + (rank or 0))
            words = torch.randint(model[0].num_embeddings, (batch, length + 1))
        if rank is not None:
            with torch.enable_grad():
                model = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)

        def loss() -> Any:
            logits = model(words[:, :-1]).flatten(0, 1).float()
            return functional.cross_entropy(logits, words[:, 1:].flatten())

        self._step = TrainingStep(loss, self._model.parameters(), dtype)

    def _digest(self) -> str:
        """Of the gradients' bits, summed along each axis, so that only the sums leave the device.

        Any one wrong value changes them, and so do two that would cancel in a single sum.
        """
        digest = hashlib.sha256()
        for weight in self._model.parameters():
            bits = weight.grad.view(torch.int32).reshape(len(weight), -1)
            for axis in (0, 1):
                digest.update(bits.sum(axis, dtype=torch.int64).cpu().numpy().tobytes())
        return digest.hexdigest()[:16]

    def gradients(self) -> Measured:
        found = Measured([])
        with _deterministic():
            for _ in range(_GRADIENT_PASSES):
                self._step.gradients()
                found.digests.append(self._digest())
        return found

    def timed(
        self, seconds: float, heat_s: float = 0.0, agree: Callable[[float], float] = float
    ) -> Measured:
        per_call_s(self._step, self._wait, 1)  # The optimizer's state is made in its first step.
        settle(lambda calls: [per_call_s(self._step, self._wait, calls)], 1, heat_s)
        measured = by_clock(self._step, self._wait, seconds, agree)
        if not self._step().isfinite():
            raise BadOutput("its loss became NaN or infinite")
        measured.compute_dtype, measured.digests = self._dtype, [self._digest()]
        return measured
