"""The loss on which a PyTorch model is trained, and its gradients in a form that can be checked.

A model comes without labels, so its targets are drawn, the same way in every process.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.nn import functional

from jido.backends.adapter import Unsupported
from jido.backends.torch_models import TorchModel
from jido.dtypes import Array

BATCH_NORM = torch.nn.modules.batchnorm._BatchNorm

_IGNORED = -100
_SUMS = 4093  # A prime, so that no sum follows a column of a matrix.


def repeated(tensor: Any, copies: int) -> Any:
    return torch.cat([tensor] * copies) if copies > 1 else tensor


def _next_tokens(ids: Any, mask: Any) -> Any:
    labels = ids if mask is None else ids.masked_fill(mask == 0, _IGNORED)
    if not (labels[:, 1:] != _IGNORED).any():
        raise Unsupported("a language model learns from texts of two tokens or more")
    return functional.pad(labels[:, 1:], (0, 1), value=_IGNORED)


def _drawn_target(name: str, output: Any, copies: int, chance: Any) -> Any:
    """Classes for logits, and else values. A scalar is a loss already, and has none."""
    if not output.ndim:
        return None
    shape = (len(output) // copies, *output.shape[1:])
    if "logits" in name and output.ndim in (2, 3) and shape[-1] > 1:
        target = torch.randint(shape[-1], shape[:-1], generator=chance)
    else:
        target = torch.randn(shape, generator=chance)
    return repeated(target, copies).to(output.device)


def _term(output: Any, target: Any) -> Any:
    if target is None:
        return output.float()
    if target.is_floating_point():
        return functional.mse_loss(output.float(), target)
    return functional.cross_entropy(output.float().flatten(0, -2), target.flatten())


def _loss(module: Any, tensors: Sequence[Any], targets: dict[int, Any]) -> Any:
    outputs = module(*tensors)
    return sum(_term(outputs[at], target) for at, target in targets.items())


@dataclass(frozen=True)
class Loss:
    """A call gives the loss of one batch."""

    function: Callable[[Sequence[Any], dict[int, Any]], Any]
    tensors: Sequence[Any]
    targets: dict[int, Any]
    """By the position of their outputs."""
    changes_inputs: bool

    @classmethod
    def of(cls, model: TorchModel, tensors: Sequence[Any], copies: int = 1) -> "Loss":
        """`tensors` hold that many copies of the samples."""
        named = {spec["name"]: x for spec, x in zip(model.inputs, tensors, strict=True)}
        mask, is_causal = named.get("attention_mask"), model.facts.get("is_causal")
        if is_causal and mask is not None and mask.all():
            # A compiled model cannot see that a mask is empty, and would give up flash attention.
            named["attention_mask"] = None
        given = [x if x is None else x.clone() for x in named.values()]
        with torch.no_grad():
            outputs = model.module(*given)
        names = getattr(model.module, "output_names", None) or [""] * len(outputs)
        floats = {at: x for at, x in enumerate(outputs) if x.is_floating_point()}
        scalars = {at: x for at, x in floats.items() if not x.ndim}
        if not floats:
            raise Unsupported("no output of it has a gradient")
        if is_causal:
            targets = {0: _next_tokens(named["input_ids"], mask)}
        else:
            chance = torch.Generator().manual_seed(0)
            trained = (scalars or floats).items()
            targets = {at: _drawn_target(names[at], x, copies, chance) for at, x in trained}
        changes = not model.library and any(each._version for each in given)
        return cls(partial(_loss, model.module), list(named.values()), targets, changes)

    def __call__(self) -> Any:
        tensors = [x.clone() for x in self.tensors] if self.changes_inputs else self.tensors
        loss = self.function(tensors, self.targets)
        if torch.is_grad_enabled() and not loss.requires_grad:
            raise Unsupported("no output of it has a gradient")
        return loss


@contextmanager
def training_mode(network: Any, without_dropout: bool = False) -> Iterator[None]:
    """Many models drop values by a function, which only their evaluation mode turns off."""
    network.train(not without_dropout)
    rates = {}
    for part in network.modules() if without_dropout else ():
        if isinstance(part, BATCH_NORM | torch.nn.RNNBase):  # cuDNN trains no other RNN.
            part.train()
        if isinstance(part, torch.nn.RNNBase):
            rates[part], part.dropout = part.dropout, 0.0
    try:
        yield
    finally:
        network.eval()
        for part, rate in rates.items():
            part.dropout = rate


def taken_gradients(network: Any, loss: Any) -> dict[str, Array]:
    """The loss, and each gradient folded into a few thousand sums. The gradients are freed.

    Every element is in one sum, with a random sign, so distances between gradients are kept.
    """
    found, chance = {"loss": loss.detach()}, torch.Generator().manual_seed(0)
    for name, weight in network.named_parameters():
        signs = 2.0 * torch.randint(2, (math.ceil(weight.numel() / _SUMS),), generator=chance) - 1
        if weight.grad is not None:
            flat, weight.grad = weight.grad.flatten(), None
            if len(flat) > _SUMS:
                rows = functional.pad(flat, (0, -len(flat) % _SUMS)).view(-1, _SUMS)
                flat = rows.mul_(signs.to(rows)[:, None]).sum(0)
            found[f"gradient of {name}"] = flat
    return {name: values.float().cpu().numpy() for name, values in found.items()}
