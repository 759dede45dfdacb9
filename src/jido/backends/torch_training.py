"""A whole training step on PyTorch: forward, backward and the optimizer."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from jido.backends import torch_losses, torch_models
from jido.backends.adapter import BadOutput, Launch, Unsupported
from jido.backends.engine import EngineOrder, ModelVariant
from jido.backends.pytorch import TYPES, Adapter
from jido.dtypes import Array

_OPTIMIZERS = {"adamw": torch.optim.AdamW, "sgd": torch.optim.SGD}
_MOST_HALVINGS = 32
_SCALE_MARGIN = 4
_NEVER = 1 << 30


def autocast(device: Any, dtype: str) -> Any:
    return torch.autocast(device.type, TYPES[dtype], enabled=dtype != "fp32")


class TrainingStep:
    """Each call is one step on the loss of `loss_of()`, which it returns without waiting.

    The weights stay fp32, and `dtype` is that of autocast. At the default rate of zero the
    optimizer does all its work and the weights keep their values. With a real rate, a model soon
    learns a repeated batch by heart, and its gradients sink into slow denormals.
    """

    def __init__(
        self,
        loss_of: Callable[[], Any],
        weights: Iterable[Any],
        dtype: str = "fp32",
        optimizer: str = "adamw",
        rate: float = 0.0,
    ) -> None:
        trained = [each for each in weights if each.requires_grad]
        if not trained:
            raise Unsupported("it has no weights to train")
        self._loss_of, self._dtype, self._device = loss_of, dtype, trained[0].device
        self.optimizer = _OPTIMIZERS[optimizer](trained, rate, fused=True)
        # A scale that grows ends in an overflow, and the scaler then skips that step.
        self._scaler = torch.amp.GradScaler(
            self._device.type, growth_interval=_NEVER, enabled=dtype == "fp16"
        )
        self._scale: float | None = None

    def _backward(self) -> Any:
        self.optimizer.zero_grad()
        with torch.enable_grad():
            with autocast(self._device, self._dtype):
                loss = self._loss_of()
            self._scaler.scale(loss).backward()
        return loss.detach()

    def gradients(self) -> Any:
        """The loss, with the true gradients left in the weights. It settles fp16's loss scale."""
        for _ in range(_MOST_HALVINGS):
            loss, scale = self._backward(), self._scaler.get_scale()
            if not loss.isfinite():
                raise BadOutput(f"its loss is NaN or infinite in {self._dtype}")
            self._scaler.unscale_(self.optimizer)
            self._scaler.update()
            if self._scaler.get_scale() == scale:
                return loss
        raise BadOutput("its gradients overflow in fp16 at any loss scale")

    def __call__(self) -> Any:
        if self._scale is None:
            if self._scaler.is_enabled():
                self.gradients()
                self._scaler.update(self._scaler.get_scale() / _SCALE_MARGIN)
            self._scale = self._scaler.get_scale()
        loss = self._backward()
        self._scaler.step(self.optimizer)
        self._scaler.update()
        return loss

    def has_skipped(self) -> bool:
        """Whether an overflow has cost a step its update, since this was last asked."""
        before, self._scale = self._scale, self._scaler.get_scale()
        return before not in (None, self._scale)


@dataclass
class _TrainingStream:
    engine: "Engine"
    variant: ModelVariant
    step: TrainingStep | None = None
    loss: Any = None

    def enter(self) -> None:
        torch.set_num_threads(self.variant.threads)

    def feed(self, feeds: Mapping[str, Array]) -> Launch:
        self.engine.model.network.train()
        self.step = step = self.engine.step_on(feeds, self.variant)

        def launch() -> None:
            self.loss = self.engine.adapter.wait(step())

        return launch

    def outputs(self) -> dict[str, Array]:
        return {"loss": self.engine.adapter.fetch(self.loss)}


def _channels_last(tensor: Any) -> Any:
    return tensor.contiguous(memory_format=torch.channels_last) if tensor.ndim == 4 else tensor


class Engine:
    """It trains one variant, so that its process's memory is that variant's."""

    stream: _TrainingStream

    def __init__(self, order: EngineOrder) -> None:
        self.adapter, self._optimizer = Adapter(order.target), order.optimizer
        self.model = torch_models.load(order.file, torch.float32)
        self.model.module.to(self.adapter.device)
        self.facts: dict[str, Any] = {"version": self.adapter.version}

    def step_on(
        self, feeds: Mapping[str, Array], variant: ModelVariant, copies: int = 1
    ) -> TrainingStep:
        """On that many copies of the batch, which all have the same targets."""
        model, weights = self.model, list(self.model.network.parameters())
        tensors = model.tensors(feeds, torch.float32, self.adapter.device)
        tensors = [torch_losses.repeated(each, copies) for each in tensors]
        if variant.uses("channels_last"):
            tensors = list(map(_channels_last, tensors))
            for weight in weights:
                weight.data = _channels_last(weight.data)
        with autocast((weights or tensors)[0].device, variant.dtype):
            loss = torch_losses.Loss.of(model, tensors, copies)
        if variant.uses("compiled"):
            loss = replace(loss, function=torch.compile(loss.function, dynamic=False))
        return TrainingStep(loss, weights, variant.dtype, self._optimizer)

    def gradients(
        self, variant: ModelVariant, feeds: Mapping[str, Array], copies: int, has_dropout: bool
    ) -> dict[str, Array]:
        with torch_losses.training_mode(self.model.network, without_dropout=has_dropout):
            loss = self.step_on(feeds, variant, copies).gradients()
        return torch_losses.taken_gradients(self.model.network, loss)

    def streams(
        self, variant: ModelVariant, feeds: Mapping[str, Array]
    ) -> tuple[list[_TrainingStream], dict[str, Any]]:
        said = [self.model.library, "inductor" if variant.uses("compiled") else ""]
        facts = {
            "implementation": ", ".join(filter(None, said)) or None,
            "compute_dtype": self.adapter.compute_dtype(variant.dtype),
        }
        self.stream = _TrainingStream(self, variant)
        return [self.stream], facts

    def has_skipped(self) -> bool:
        """Raises if its latest step was unsound."""
        if not self.stream.loss.isfinite():
            raise BadOutput("its loss became NaN or infinite")
        assert self.stream.step
        return self.stream.step.has_skipped()
