"""Other weights for a module, and how a solution comes by a module's weights."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from fnmatch import fnmatchcase
from typing import Any
from zlib import crc32

import torch
from torch.nn.modules import module as hooks
from torch.overrides import TorchFunctionMode

from jido.ops.programs import flattened

_SHIFT = 0.3
_LEAST_GAIN = 0.1
_INITIALISERS = {"uniform_", "normal_", "fill_", "zero_", "constant_", "kaiming_uniform_"}
_OF_THE_FORM = {"dim", "size", "numel", "is_floating_point"}


def weights_of(module: Any) -> dict[str, Any]:
    """Its parameters, and then its buffers."""
    return {**dict(module.named_parameters()), **dict(module.named_buffers())}


def is_uniform(tensor: Any) -> bool:
    return bool(tensor.numel() and tensor.min() == tensor.max())


def is_learned(name: str, tensor: Any) -> bool:
    return bool(tensor.requires_grad) or _leaf(name).startswith("running_")


def _leaf(name: str) -> str:
    return name.rpartition(".")[2]


def perturbed(model: Any, fixed: Collection[str]) -> dict[str, Any]:
    """New values for the weights that a checkpoint could change, but for the patterns `fixed`.

    Any other buffer with a pattern in it is a mask or a table, which a solution may build in.
    """
    saved = model.state_dict().keys()
    return {
        name: _perturbed(name, x)
        for name, x in weights_of(model).items()
        if name in saved and x.is_floating_point() and x.numel()
        if is_learned(name, x) or (x.numel() > 1 and is_uniform(x))
        if not any(fnmatchcase(name, pattern) for pattern in fixed)
    }


def _perturbed(name: str, tensor: Any) -> Any:
    """The same in every process. What is positive throughout, as a variance is, stays so."""
    chance, values = torch.Generator().manual_seed(crc32(name.encode())), tensor.detach().cpu()
    new = torch.rand(values.shape, generator=chance).add_(0.5)
    if values.min() > 0 or ("var" in _leaf(name) and values.min() == 0):
        # A gain that starts at 1e-6 would hide all that it multiplies.
        return new.mul_(values.clamp(min=_LEAST_GAIN) if is_uniform(values) else values).to(tensor)
    new.mul_(values)
    if values.squeeze().ndim < 2:
        new.add_(torch.randn(values.shape, generator=chance), alpha=_SHIFT)
    elif not values.any():
        new.normal_(std=values[0].numel() ** -0.5, generator=chance)
    return new.to(tensor)


def matched(solution: Any, model: Any, kind: str) -> dict[str, Any]:
    """The solution's tensors under the model's names: by name, or else in order.

    `kind` is named_parameters or named_buffers.
    """
    own, right = (dict(getattr(each, kind)()) for each in (solution, model))
    named = {n: own[n] for n, x in right.items() if n in own and own[n].shape == x.shape}
    in_order = [x.shape for x in own.values()] == [x.shape for x in right.values()]
    if len(named) < len(right) and in_order:
        return dict(zip(right, own.values(), strict=True))
    return named


def _equal(a: Any, b: Any) -> bool:
    """In any shape, since a gain may be kept ready to broadcast."""
    alike = (a.numel(), a.dtype) == (b.numel(), b.dtype)
    return alike and bool(torch.equal(a.reshape(-1), b.reshape(-1).to(a.device)))


def _is_view(getter: Any) -> bool:
    return getattr(getter.__self__, "__name__", None) in ("data", "T", "mT")


Registered = dict[int, tuple[str, Any]]
"""By id and in the order of their making: weights, with their names in their layers."""


@contextmanager
def noting_weights(noted: Registered) -> Iterator[None]:
    def note(module: Any, name: str, tensor: Any) -> None:
        if type(tensor) in (torch.Tensor, torch.nn.Parameter):
            noted[id(tensor)] = name, tensor

    with (
        hooks.register_module_parameter_registration_hook(note),
        hooks.register_module_buffer_registration_hook(note),
    ):
        yield


class Handover(TorchFunctionMode):  # type: ignore[misc]
    """Gives one module the weights `given`, in place of those that `model` was built with.

    A constructor may fold or repack the weights that it has just drawn, and giving it others
    afterwards would come too late. So while it runs, a weight that holds the model's values gets
    the given ones as soon as it is read.
    """

    def __init__(self, model: Any, made: Registered, given: Mapping[str, Any]) -> None:
        super().__init__()
        self._model, self._fresh = model, weights_of(model)
        self._given = {**self._fresh, **given}
        # A layer may be made before those that it is listed after, as a ResNet's shortcut is.
        ranks = {key: rank for rank, key in enumerate(made)}
        self._as_made = sorted(self._fresh, key=lambda name: ranks.get(id(self._fresh[name]), 0))
        self._watched: Registered = {}
        self._taken: dict[int, str] = {}
        self.lacking: list[str] = []
        """After `finish`: the model's weights for which the module has no place."""
        self.spare: list[Any] = []
        """After `finish`: the module's floating-point tensors that the model does not have."""

    @contextmanager
    def watching(self) -> Iterator[None]:
        with noting_weights(self._watched), self:
            yield

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = getattr(function, "__name__", "")
        tensors = [x for x in flattened([args, kwargs]) if isinstance(x, torch.Tensor)]
        if name in _INITIALISERS:
            for key in [k for k in self._taken if self._watched[k][1].is_set_to(tensors[0])]:
                del self._taken[key]
        elif name not in _OF_THE_FORM and (name != "__get__" or _is_view(function)):
            for tensor in tensors:
                if id(tensor) in self._watched and id(tensor) not in self._taken:
                    self._give_by_value(tensor, self._as_made)
        return function(*args, **(kwargs or {}))

    def _give_by_value(self, tensor: Any, names: Collection[str]) -> None:
        """Many weights start as ones or zeros. Their names, kinds and order tell them apart."""
        free = [name for name in names if _equal(self._fresh[name], tensor)]
        if not free:
            return
        peers = {
            key: (leaf, x)
            for key, (leaf, x) in self._watched.items()
            if (self._taken[key] in free if key in self._taken else _equal(x, tensor))
        }
        tests: list[Callable[[str, str, Any], bool]] = [
            lambda name, leaf, x: _leaf(name) == leaf,
            lambda name, leaf, x: type(self._fresh[name]) is type(x),
            lambda name, leaf, x: True,
        ]
        for fits in tests:
            for key, peer in list(peers.items()):
                if name := next((each for each in free if fits(each, *peer)), None):
                    if key == id(tensor):
                        self._taken[key] = name
                        self._give(name, tensor)
                        return
                    free.remove(name)
                    del peers[key]

    def _give(self, name: str, tensor: Any) -> None:
        tensor.detach().copy_(self._given[name].detach().reshape(tensor.shape))

    def finish(self, module: Any) -> None:
        """Give it the rest, and leave alone what its constructor made of the given weights."""
        places = {
            **matched(module, self._model, "named_parameters"),
            **matched(module, self._model, "named_buffers"),
        }
        read = set(self._taken.values())
        for name, tensor in places.items():
            taken = self._taken.get(id(tensor))
            as_given = taken is not None and _equal(tensor, self._given[taken])
            if name not in read or as_given or _equal(tensor, self._fresh[name]):
                self._give(name, tensor)
        known = {*map(id, places.values()), *self._taken}
        rest = {n: x for n, x in weights_of(module).items() if id(x) not in known}
        unplaced = [name for name in self._fresh if name not in places and name not in read]
        self._watched, self._taken = {id(x): (_leaf(n), x) for n, x in rest.items()}, {}
        for tensor in rest.values():
            self._give_by_value(tensor, unplaced)
        self.lacking = [name for name in unplaced if name not in self._taken.values()]
        self.spare = [
            x for x in rest.values() if id(x) not in self._taken and x.is_floating_point()
        ]
