"""A training step in the reference worker: its loss and gradients in fp32, and its FLOPs.

A GPU's batch is too large to train on the host. So the reference takes a few samples, and the
worker that is judged repeats them to fill its batch. A mean over the batch is then the same, and
what is checked has the very shapes that are timed.
"""

import math
import re
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils import flop_counter
from torch.utils._python_dispatch import TorchDispatchMode

from jido.backends import torch_losses, torch_modules
from jido.backends.adapter import Unsupported
from jido.backends.engine import ModelFile
from jido.backends.torch_losses import Loss
from jido.backends.torch_models import TorchModel
from jido.dtypes import DTYPES
from jido.ops.gaps import gap
from jido.worker import feeds, memory
from jido.worker.buffers import Handle, Offers, taken
from jido.worker.feeds import Feeds
from jido.worker.model_reference import Fields, ModelWorkload, Point

_SAMPLES, _SAMPLES_FOR_BATCH_NORM = 2, 8
_LONG_TEXT = 256
_LEAST_ROUNDING = 2.0**-20  # An fp32 sum is off by several of its last bits.
_HEAVY = re.compile(r"mm|conv|rnn|lstm|attention|linear")


def _attention_flops(passes: int) -> Any:
    def flops(*shapes: Any, **_: Any) -> int:
        query, key, value = shapes[passes - 1 : passes + 2]  # A gradient comes first, if any.
        return int(passes * 2 * math.prod(query[:-1]) * key[-2] * (query[-1] + value[-1]))

    return flops


def _convolution_backward_flops(*given: Any, **_: Any) -> int:
    gradient, x, weight, transposed, wanted = *given[:3], given[7], given[10]
    return int(sum(wanted[:2]) * flop_counter.conv_flop_count(x, weight, gradient, transposed))


# PyTorch's counter lacks the CPU's attention, and overlooks a convolution's groups going backward.
_FORMULAS = {
    torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: _attention_flops(1),
    torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward: _attention_flops(2),
    torch.ops.aten.convolution_backward: _convolution_backward_flops,
}


class _Uncounted(TorchDispatchMode):  # type: ignore[misc]
    """Notes whether an operator ran that may hold products, and that has no formula."""

    seen = False

    def __torch_dispatch__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        known = function.overloadpacket in flop_counter.flop_registry.keys() | _FORMULAS.keys()
        is_foreign = function.namespace not in ("aten", "prim", "prims")
        self.seen |= not known and bool(is_foreign or _HEAVY.search(function.__name__))
        return function(*args, **(kwargs or {}))


@contextmanager
def _rounding(network: Any, dtype: str) -> Iterator[None]:
    """Disturb each layer's output by as much as rounding it to `dtype` could."""
    chance = torch.Generator().manual_seed(0)
    most = max(2.0 ** -(DTYPES[dtype].mantissa_bits + 1), _LEAST_ROUNDING)

    def disturbed(layer: Any, given: Any, output: Any) -> Any:
        if not (isinstance(output, torch.Tensor) and output.is_floating_point()):
            return output
        return output * torch.empty_like(output).uniform_(1 - most, 1 + most, generator=chance)

    with ExitStack() as hooks:
        for layer in network.modules():
            if not (any(layer.children()) or isinstance(layer, torch.jit.ScriptModule)):
                hooks.enter_context(layer.register_forward_hook(disturbed))
        yield


def distance(found: Mapping[str, Any], wanted: Mapping[str, Any]) -> Fields:
    """The larger of the loss's and the gradients' `relative` errors, or else a `fault`."""
    if lacking := [name for name, x in wanted.items() if x.any() and name not in found]:
        return {"fault": f"it gives no {lacking[0]}"}
    gaps = {name: gap(x, wanted.get(name, 0 * x)) for name, x in found.items()}
    if broken := [name for name, each in gaps.items() if each.not_finite]:
        return {"fault": f"its {broken[0]} has NaN or infinite values"}
    loss, gradients = gaps.pop("loss"), gaps.values()
    off, size = (math.hypot(*(getattr(x, key) for x in gradients)) for key in ("error", "size"))
    return {
        # A loss of a model's own may lie near zero by chance.
        "relative": max(loss.error / max(loss.size, 1.0), off / (size or 1.0)),
        "max_abs": max(each.max_abs for each in (loss, *gradients)),
    }


@dataclass
class _Pass:
    """One backward pass in fp32."""

    gradients: Feeds
    facts: Fields
    sensitivity: dict[str, float] = field(default_factory=dict)


class TrainingWorkload(ModelWorkload):
    def __init__(self, file: ModelFile) -> None:
        super().__init__(file)
        self._passes: dict[str, _Pass] = {}
        self._samples_offer = Offers()

    @property
    def _model(self) -> TorchModel:
        model: TorchModel = self._original().model
        return model

    def _loss(self, batch: Feeds, copies: int = 1) -> Loss:
        tensors = self._model.tensors(batch, torch.float32)
        return Loss.of(self._model, [torch_losses.repeated(x, copies) for x in tensors], copies)

    def _is_random(self, loss: Loss) -> bool:
        before = torch.get_rng_state()
        first, second = loss(), loss()
        return not (torch.equal(before, torch.get_rng_state()) and first.isclose(second, 1e-4))

    def _part_of(self, point: Point) -> tuple[Point, int]:
        """The sizes of a few samples, and how many copies of them stand for the whole batch."""
        size, network = point.get("batch", 1), self._model.network
        most = 1 if point.get("sequence_length", 0) > _LONG_TEXT else _SAMPLES
        if any(isinstance(each, torch_losses.BATCH_NORM) for each in network.modules()):
            most = _SAMPLES_FOR_BATCH_NORM
        count = max(each for each in range(1, most + 1) if not size % each)
        part = {**point, "batch": count}
        if count < size:
            with torch_losses.training_mode(network, without_dropout=True):
                try:  # A loss may be a sum, or compare the samples with each other.
                    once, twice = (self._loss(self._batch(part), n)() for n in (1, 2))
                except (RuntimeError, ValueError, IndexError):
                    return point, 1
                if once.isclose(twice, 1e-4) or self._is_random(self._loss(self._batch(part))):
                    return part, size // count
        return point, 1

    def _gradients(self, loss: Loss) -> Feeds:
        with torch.enable_grad():
            (value := loss()).backward()
        return torch_losses.taken_gradients(self._model.network, value)

    def _answered(self, batch: Feeds) -> _Pass:
        network, saved = self._model.network, dict[int, int]()
        if not (trained := [each for each in network.parameters() if each.requires_grad]):
            raise Unsupported("it has no weights to train")

        def note(tensor: Any) -> Any:
            if tensor.layout == torch.strided:
                saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor.detach()

        with torch_losses.training_mode(network):
            has_dropout = self._is_random(self._loss(batch))
        with torch_losses.training_mode(network, has_dropout):
            loss = self._loss(batch)
            is_random = has_dropout and self._is_random(loss)
            with (
                torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor),
                _Uncounted() as uncounted,
                flop_counter.FlopCounterMode(display=False, custom_mapping=_FORMULAS) as counter,
            ):
                gradients = self._gradients(loss)
        for weight in network.parameters():
            saved.pop(weight.untyped_storage().data_ptr(), None)
        facts = {
            "has_dropout": has_dropout,
            "is_random": is_random,
            "flops": 0 if uncounted.seen else counter.get_total_flops(),
            "saved_bytes": sum(saved.values()),
            "trained_bytes": sum(each.nbytes for each in trained),
        }
        return _Pass(gradients, facts)

    def train(self, point: Point, dtype: str) -> Fields:
        """What a worker needs for its check, and what the whole batch takes.

        `sensitivity` is how far rounding to `dtype` moves this model's gradients.
        """
        with torch_modules.WithoutCuda():
            part, copies = self._part_of(point)
            batch, key = self._batch(part), str(part)
            if key not in self._passes:
                self._passes[key] = self._answered(batch)
            own, network = self._passes[key], self._model.network
            if fault := distance(own.gradients, own.gradients).get("fault"):
                raise Unsupported(f"even in fp32, {fault}")
            if dtype not in own.sensitivity:
                with torch_losses.training_mode(network, own.facts["has_dropout"]):
                    loss = self._loss(batch)
                    with _rounding(network, dtype):
                        moved = distance(self._gradients(loss), own.gradients)
                own.sensitivity[dtype] = moved.get("relative", 1.0)
        memory.return_freed_memory()
        return {
            **own.facts,
            **{name: copies * own.facts[name] for name in ("flops", "saved_bytes")},
            "sensitivity": own.sensitivity[dtype],
            "samples": feeds.batch_size(self._inputs, part) or 1,
            "copies": copies,
            "key": key,
            "offer": self._samples_offer.make(batch),
        }

    def judge_gradients(self, point: Point, key: str | None, offer: Handle) -> Fields:
        """Without the `key` of a pass, only that they are finite."""
        found = taken(offer)
        return distance(found, self._passes[key].gradients if key else found)
