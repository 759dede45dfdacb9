"""A problem file in KernelBench's form: its `Model`, built the same way in every process."""

import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from jido.ops.programs import flattened
from jido.ops.user_code import load_module


def seed(number: int) -> None:
    torch.manual_seed(number)
    np.random.seed(number)
    random.seed(number)


class WithoutCuda(TorchFunctionMode):  # type: ignore[misc]
    """Many files put their inputs on a GPU. jido places them itself."""

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        def on_cuda(value: Any) -> bool:
            return isinstance(value, str | torch.device) and str(value).startswith("cuda")

        if function is torch.Tensor.cuda:
            return args[0]
        here = torch.get_default_device()
        if function is torch.Tensor.to:
            args = [here if on_cuda(each) else each for each in args]
        return function(*args, **{k: here if on_cuda(v) else v for k, v in (kwargs or {}).items()})


def problem_file(path: str) -> Any:
    seed(0)  # It may draw something as it is imported.
    with WithoutCuda():
        return load_module(path)


def drawn_inputs(path: str, number: int) -> list[Any]:
    file = problem_file(path)
    seed(1 + number)
    with WithoutCuda():
        inputs = file.get_inputs()
    return list(inputs) if isinstance(inputs, list | tuple) else [inputs]


def built(
    path: str, kind: Any = None, during: Callable[[], AbstractContextManager[Any]] = nullcontext
) -> Any:
    """The file's `Model`, or another class with the same arguments, in evaluation mode."""
    file = problem_file(path)
    seed(0)
    with WithoutCuda():
        arguments: Any = getattr(file, "get_init_inputs", list)()
        # Some files give positional arguments and then keywords.
        split = len(arguments) == 2 and list(map(type, arguments)) == [list, dict]
        positional, keywords = arguments if split else (arguments, {})
        with during():
            model = (kind or file.Model)(*positional, **keywords)
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"{type(model).__name__} is no torch.nn.Module")
    for part in model.modules():
        # As buffers, plain tensors follow the model to its dtype and device.
        for name, value in list(vars(part).items()):
            if type(value) is torch.Tensor:
                delattr(part, name)
                part.register_buffer(name, value.detach(), persistent=False)
    return model.eval()


@contextmanager
def default_dtype(dtype: Any) -> Iterator[None]:
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


class OfTensors(torch.nn.Module):  # type: ignore[misc]
    """A model as a function of its tensor inputs alone, which starts each call in one state."""

    def __init__(self, model: Any, arguments: Sequence[Any], state: Sequence[str] = ()) -> None:
        """`arguments` are those of one call. `state` names the buffers that a call changes."""
        super().__init__()
        self.model = model
        self._arguments = _filled(list(arguments), lambda: _Placeholder)
        buffers = dict(model.named_buffers()) if state else {}
        paths = (name.rpartition(".") for name in state if name in buffers)
        self._state = [(model.get_submodule(owner), name) for owner, _, name in paths]
        self.eval()

    @property
    def is_plain(self) -> bool:
        """Whether the model can just as well be called itself."""
        return not self._state and all(each is _Placeholder for each in self._arguments)

    def forward(self, *tensors: Any) -> tuple[Any, ...]:
        given = iter(tensors)
        kept = [getattr(part, name) for part, name in self._state]
        for (part, name), value in zip(self._state, kept, strict=True):
            setattr(part, name, value.clone())
        outputs = self.model(*_filled(self._arguments, lambda: next(given)))
        for (part, name), value in zip(self._state, kept, strict=True):
            setattr(part, name, value)
        return tuple(_returned(outputs))


def _returned(outputs: Any) -> Iterator[Any]:
    for each in flattened(outputs):
        if isinstance(each, torch.Tensor):
            yield each
        elif is_dataclass(each):
            yield from _returned([getattr(each, field.name) for field in fields(each)])


class _Placeholder:
    """Where a tensor goes."""


def _filled(value: Any, fill: Callable[[], Any]) -> Any:
    if isinstance(value, dict):
        return {key: _filled(each, fill) for key, each in value.items()}
    if type(value) in (list, tuple):
        return type(value)([_filled(each, fill) for each in value])
    return fill() if value is _Placeholder or isinstance(value, torch.Tensor) else value


def tensors_in(arguments: Sequence[Any]) -> list[Any]:
    return [each for each in flattened(list(arguments)) if isinstance(each, torch.Tensor)]


def example_arguments(path: str) -> list[Any]:
    """Those of the first call, without allocating them where the file allows that."""
    problem_file(path)
    try:
        with torch.device("meta"):
            arguments = drawn_inputs(path, 0)
        if all(isinstance(each, torch.Tensor) for each in flattened(arguments)):
            return arguments
    except (RuntimeError, TypeError):
        pass
    return drawn_inputs(path, 0)  # A scalar may be drawn at random, after the tensors.


def argument_forms(facts: Mapping[str, Any]) -> list[Any]:
    """For `OfTensors`. The meta device takes a second to start, so it is avoided."""
    if facts["only_tensors"]:
        return [_Placeholder] * len(facts["inputs"])
    return example_arguments(facts["path"])
