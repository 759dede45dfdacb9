"""A PyTorch model as it was published: what it takes, its answers in fp32, and its export."""

import sys
import sysconfig
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from jido.backends import file_cache, torch_models, torch_modules
from jido.backends.adapter import Unsupported
from jido.backends.engine import ModelFile
from jido.dtypes import DTYPES, Array
from jido.ops.reference import BadReference
from jido.worker import onnx_export

_VARYING = ("batch", "sequence_length", "audio_samples", "frames")


class _WithFloat32Ports(torch.nn.Module):  # type: ignore[misc]
    """NumPy has no bf16, so an export in any dtype takes and gives fp32."""

    def __init__(self, module: Any, dtype: Any) -> None:
        super().__init__()
        self.module, self._dtype = module, dtype

    def forward(self, *tensors: Any) -> tuple[Any, ...]:
        given = (x.to(self._dtype, copy=True) if x.is_floating_point() else x for x in tensors)
        return tuple(y.float() if y.is_floating_point() else y for y in self.module(*given))


class _Calls(TorchDispatchMode):  # type: ignore[misc]
    """Notes each operator with its arguments, and the values of tensors that no operator made."""

    def __init__(self, inputs: Sequence[Any]) -> None:
        super().__init__()
        self.noted: list[str] = []
        self._known = WeakIdKeyDictionary((each, "an input") for each in inputs)

    def _named(self, tensor: Any) -> str:
        if tensor not in self._known:
            self._known[tensor] = onnx_export.tensor_digest(tensor)
        return f"{self._known[tensor]} {tensor.dtype} {tensor.shape}"

    def __torch_dispatch__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        plain = torch.Tensor | int | float | complex | str | torch.dtype | torch.memory_format
        given = [each for each in tree_leaves((args, kwargs)) if isinstance(each, plain)]
        self.noted.append(f"{function} {tree_map_only(torch.Tensor, self._named, given)}")
        result = function(*args, **(kwargs or {}))
        for each in torch_modules.tensors_in([result]):
            self._known[each] = len(self.noted)
        return result


def _users_code() -> list[str]:
    """The digests of the imported files that belong to no installed package, nor to jido."""
    files = (getattr(each, "__dict__", {}).get("__file__") for each in list(sys.modules.values()))
    others = Path(sysconfig.get_path("stdlib")), Path(__file__).parents[2]
    return sorted(
        file_cache.digest([file])
        for file in {Path(each) for each in files if isinstance(each, str)}
        if not {"site-packages", "dist-packages"} & set(file.parts)
        and not any(map(file.is_relative_to, others))
        and file.is_file()
    )


class TorchOriginal:
    def __init__(self, file: ModelFile) -> None:
        torch.set_grad_enabled(False)
        self._file, self.model = file, torch_models.load(file, torch.float32)
        self.network = self.model.network
        self._exports: dict[object, str] = {}
        self._only_fixed = False

    def describe(self) -> dict[str, Any]:
        weights = list(self.network.parameters())
        linear, convolution = torch_models.weights_by_kind(self.network)
        return {
            **self.model.facts,
            "inputs": self.model.inputs,
            "pad_id": getattr(getattr(self.network, "config", None), "pad_token_id", None),
            "dtype": "fp32",
            "parameters": sum(each.numel() for each in weights),
            "weights_bytes": sum(each.nbytes for each in weights),
            "convolutional": convolution > linear,
        }

    def examples(self, count: int) -> dict[str, Array]:
        """From a file's own get_inputs(), which alone knows what values are legal."""
        draws: list[list[Any]] = []
        batch = self.model.facts["usual"]["batch"]
        while len(draws) * (batch or count) < count:
            drawn = torch_modules.drawn_inputs(self._file.path, len(draws))
            draws.append([x.detach() for x in torch_modules.tensors_in(drawn)])
        joined = (torch.cat(each) if batch else each[0] for each in zip(*draws, strict=True))
        return {
            spec["name"]: (x.float() if x.is_floating_point() else x).numpy()
            for spec, x in zip(self.model.inputs, joined, strict=True)
        }

    def answer(self, feeds: Mapping[str, Array]) -> tuple[dict[str, Array], bool]:
        """The outputs, and whether it drew random numbers for them."""
        before, model = torch.get_rng_state(), self.model
        with torch_modules.WithoutCuda():
            outputs = model.outputs(model.module(*model.tensors(feeds, torch.float32)))
        if not outputs:
            raise BadReference("it returns no tensor")
        return outputs, not torch.equal(before, torch.get_rng_state())

    def behaviour(self, feeds: Mapping[str, Array]) -> str:
        """A digest of its code, and of what one pass does, which a configuration may decide."""
        tensors = self.model.tensors(feeds, torch.float32)
        torch_modules.seed(0)
        with torch_modules.WithoutCuda(), _Calls(tensors) as calls:
            self.model.module(*tensors)
        return file_cache.digest([*_users_code(), *calls.noted])

    def export(self, folder: Path, dtype: str, feeds: Mapping[str, Array]) -> str:
        """With its batch and length left open, unless it can be exported only for one shape."""
        inputs = self.model.inputs
        fixed = [feeds[each["name"]].shape for each in inputs]
        varying = [
            [name if name in _VARYING else size for name, size in zip(x["shape"], y, strict=True)]
            for x, y in zip(inputs, fixed, strict=True)
        ]

        def entry(shapes: Sequence[Sequence[int | str]]) -> str:
            if (key := (dtype, *map(tuple, shapes))) not in self._exports:
                self._exports[key] = self._export(folder, dtype, feeds, shapes)
            return self._exports[key]

        if varying != list(map(list, fixed)) and not self._only_fixed:
            try:
                return entry(varying)
            except Unsupported:
                self._only_fixed = True
        return entry(fixed)

    def _export(
        self,
        folder: Path,
        dtype: str,
        feeds: Mapping[str, Array],
        shapes: Sequence[Sequence[int | str]],
    ) -> str:
        narrow, model = getattr(torch, DTYPES[dtype].spellings[0]), self.model
        if narrow != torch.float32:
            model = torch_models.load(self._file, narrow)
        axes = [{at: d for at, d in enumerate(shape) if isinstance(d, str)} for shape in shapes]
        example = {}
        for spec, own in zip(model.inputs, axes, strict=True):
            values = feeds[spec["name"]]
            for at, name in own.items():  # The exporter takes a size of 1 for a constant.
                size = 2 if name == "batch" else max(values.shape[at], 2)
                values = np.take(values, range(size), at, mode="wrap")
            example[spec["name"]] = values
        tensors, module = (
            model.tensors(example, torch.float32),
            _WithFloat32Ports(model.module, narrow),
        )
        with torch_modules.default_dtype(narrow), torch_modules.WithoutCuda():
            names = list(model.outputs(module(*tensors)))
        with torch_modules.default_dtype(narrow):
            path = onnx_export.exported(
                module,
                tensors,
                folder,
                input_names=[each["name"] for each in model.inputs],
                output_names=names,
                dynamic_shapes=(tuple(axes),) if any(axes) else None,
            )
        if any(axes):
            from jido.backends import onnx_file

            got = onnx_file.describe(str(path))["inputs"]
            sizes = (x["shape"][at] for x, own in zip(got, axes, strict=False) for at in own)
            if not all(isinstance(size, str) for size in sizes):
                raise Unsupported("the exporter fixed a size that was to stay open")
        return str(path)
