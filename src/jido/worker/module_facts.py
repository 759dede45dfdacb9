"""What can be known of a PyTorch module before it is answered: its shapes, work and domain."""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

from jido.backends.torch_modules import (
    OfTensors,
    WithoutCuda,
    built,
    drawn_inputs,
    example_arguments,
    problem_file,
    tensors_in,
)
from jido.dtypes import DTYPES, SPELLINGS, WHOLE_TYPES
from jido.ops.reference import BadReference
from jido.ops.uneven import ANY, DOMAINS


class _LiveElements(TorchDispatchMode):  # type: ignore[misc]
    """Counts the most elements that a pass holds at once, beyond what it was given."""

    def __init__(self) -> None:
        super().__init__()
        self.live = self.peak = 0

    def __torch_dispatch__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **(kwargs or {}))
        if not (function.is_view or function._schema.is_mutable):
            for tensor in tensors_in([result]):
                self.live += tensor.numel()
                weakref.finalize(tensor, self._freed, tensor.numel())
            self.peak = max(self.peak, self.live)
        return result

    def _freed(self, elements: int) -> None:
        self.live -= elements


def _dtype_name(tensor: Any) -> str:
    name = str(tensor.dtype).removeprefix("torch.")
    if name not in (*WHOLE_TYPES, "float64") and name not in SPELLINGS:
        raise BadReference(f"it has a tensor of {name}, which jido cannot check")
    return "fp32" if name == "float64" else SPELLINGS.get(name, name)


def torch_dtype(dtype: str) -> Any:
    return getattr(torch, DTYPES[DTYPES[dtype].stored_as].spellings[0])


def describe(path: str, room_elements: int) -> dict[str, Any]:
    """On the meta device, which allocates nothing, unless the module needs real values."""
    problem_file(path)
    try:
        with torch.device("meta"):
            return _traced(path, built(path).to("meta"), example_arguments(path), "meta")
    except Exception:
        tensors = tensors_in(arguments := example_arguments(path))
        if (elements := sum(each.numel() for each in tensors)) > room_elements:
            raise MemoryError(f"its inputs alone have {elements:,} elements") from None
        del arguments, tensors
        return _traced(path, built(path), drawn_inputs(path, 0), "cpu")


def _traced(path: str, model: Any, arguments: list[Any], device: str) -> dict[str, Any]:
    tensors = [each.detach().to(device) for each in tensors_in(arguments)]
    if not tensors:
        raise BadReference("get_inputs() gives no tensor")
    dtypes = list(map(_dtype_name, tensors))
    dtype = next((each for each in dtypes if each not in WHOLE_TYPES), "fp32")
    tensors, model = in_dtype(tensors, torch_dtype(dtype)), model.to(torch_dtype(dtype))
    versions = [each._version for each in tensors]
    buffers = {name: (each, each._version) for name, each in model.named_buffers()}
    with WithoutCuda(), FlopCounterMode(display=False) as counter, _LiveElements() as elements:
        outputs = OfTensors(model, arguments)(*tensors)
    if not outputs:
        raise BadReference("it returns no tensor")
    after = dict(model.named_buffers(remove_duplicate=False))
    return {
        "path": path,
        "dtype": dtype,
        "inputs": [
            {
                "shape": list(x.shape),
                "dtype": name if name in WHOLE_TYPES else None,
                "in_place": x._version != version,
            }
            for x, name, version in zip(tensors, dtypes, versions, strict=True)
        ],
        "only_tensors": all(isinstance(each, torch.Tensor) for each in arguments),
        "outputs": [list(each.shape) for each in outputs],
        "state": [n for n, (x, v) in buffers.items() if x._version != v or after.get(n) is not x],
        "weights": sum(each.numel() for each in (*model.parameters(), *model.buffers())),
        "flops": counter.get_total_flops(),
        "peak": elements.peak,
        **_declared(problem_file(path), model, len(tensors)),
    }


def _declared(file: Any, model: Any, inputs: int) -> dict[str, Any]:
    """What the file, or the module itself, says of the values that it is meant for."""

    def listed(name: str, default: Any) -> list[str]:
        value = getattr(model, name, getattr(file, name, default))
        values = list(value) if isinstance(value, list | tuple) else [value]
        if not all(isinstance(each, str) for each in values):
            raise BadReference(f"{name} must be a string, or a list of strings")
        return values

    domains = listed("INPUT_DOMAIN", ANY)
    domains *= inputs if len(domains) == 1 else 1
    if len(domains) != inputs or not set(domains) <= set(DOMAINS):
        known = ", ".join(map(repr, DOMAINS))
        raise BadReference(f"INPUT_DOMAIN takes one of {known}, or a list with one for each tensor")
    return {"domains": domains, "fixed_weights": listed("FIXED_WEIGHTS", [])}


def in_dtype(tensors: Sequence[Any], dtype: Any) -> list[Any]:
    """Copies."""
    return [x.to(dtype if x.is_floating_point() else x.dtype, copy=True) for x in tensors]
