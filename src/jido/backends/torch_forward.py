"""One forward pass of a model on PyTorch, in any of its modes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from jido.backends import torch_models, torch_modules, torch_profiler
from jido.backends.adapter import Launch, Unsupported
from jido.backends.engine import EngineOrder, ModelVariant
from jido.backends.pytorch import Adapter
from jido.backends.torch_device import captured_model
from jido.backends.torch_models import TorchModel
from jido.dtypes import Array


def channels_last(tensor: Any) -> Any:
    return tensor.contiguous(memory_format=torch.channels_last) if tensor.ndim == 4 else tensor


def readied(module: Any, device: Any, mode: str, int8: bool) -> Any:
    """The module, changed in place, with its weights as that mode and dtype have them."""
    module.to(device)
    for weight in module.parameters() if "channels_last" in mode else ():
        weight.data = channels_last(weight.data)
    if int8:
        how = {torch.nn.Linear: torch.ao.quantization.per_channel_dynamic_qconfig}
        torch.ao.quantization.quantize_dynamic(module, how, inplace=True)
    return module


class ModeCaller:
    """Calls a module in one mode. `varying` has the positions of the inputs of any length."""

    def __init__(self, module: Any, mode: str, varying: Sequence[int]) -> None:
        self._function, self._mode, self._varying = module, mode, varying
        self._graphs: dict[object, tuple[list[Any], Launch]] = {}
        """For each set of shapes, the inputs that a graph reads, and its replay."""
        if "compiled" in mode:
            torch._dynamo.config.cache_size_limit = 256
            self._function = torch.compile(module, dynamic=None if varying else False)

    def arranged(self, tensors: Sequence[Any]) -> list[Any]:
        if "channels_last" in self._mode:
            tensors = list(map(channels_last, tensors))
        for at in self._varying if "compiled" in self._mode else ():
            torch._dynamo.mark_static(tensors[at], 0)
            torch._dynamo.maybe_mark_dynamic(tensors[at], 1)
        return list(tensors)

    def __call__(self, tensors: Sequence[Any]) -> Any:
        """A graph's next replay overwrites what it has returned."""
        if "graph" not in self._mode:
            return self._function(*tensors)
        if (shapes := tuple(each.shape for each in tensors)) not in self._graphs:
            fixed = [each.clone() for each in tensors]
            self._graphs[shapes] = fixed, captured_model(partial(self._function, *fixed))
        fixed, replay = self._graphs[shapes]
        for place, values in zip(fixed, tensors, strict=True):
            place.copy_(values)
        return replay()


@dataclass
class _TorchStream:
    adapter: Adapter
    model: TorchModel
    caller: ModeCaller
    dtype: Any
    variant: ModelVariant
    changes_inputs: bool
    latest: Any = None

    def enter(self) -> None:
        torch.set_num_threads(self.variant.threads)
        torch.set_grad_enabled(False)
        torch.set_default_dtype(self.dtype if not self.model.library else torch.float32)

    def feed(self, feeds: Mapping[str, Array]) -> Launch:
        call = self.caller
        tensors = call.arranged(self.model.tensors(feeds, self.dtype, self.adapter.device))
        copies = self.changes_inputs and not self.variant.uses("graph")

        def launch() -> None:
            with torch.inference_mode():
                given = list(map(torch.clone, tensors)) if copies else tensors
                self.latest = self.adapter.wait(call(given))

        return launch

    def outputs(self) -> dict[str, Array]:
        return self.model.outputs(self.latest)


class Engine:
    def __init__(self, order: EngineOrder) -> None:
        self._adapter, self._order = Adapter(order.target), order
        self._models: dict[tuple[str, bool], TorchModel] = {}
        self.facts: dict[str, Any] = {"version": self._adapter.version}

    def _type(self, dtype: str) -> Any:
        return torch.float32 if dtype == "int8" else self._adapter.types[dtype]

    def _model(self, variant: ModelVariant) -> TorchModel:
        dtype, _ = key = variant.dtype, variant.uses("channels_last")
        if dtype == "int8" and (variant.mode != "eager" or self._adapter.accelerator):
            raise Unsupported("PyTorch's int8 layers run eagerly on a CPU only")
        if variant.uses("graph") and self._adapter.device.type != "cuda":
            raise Unsupported("a CUDA graph needs an NVIDIA or AMD GPU")
        if key not in self._models:
            with torch_modules.default_dtype(torch.float32):
                model = torch_models.load(self._order.file, self._type(dtype))
            linear, convolution = torch_models.weights_by_kind(model.network)
            if dtype == "int8" and linear <= convolution:
                raise Unsupported(
                    "PyTorch quantises linear layers only, and few of its weights are there"
                )
            readied(model.module, self._adapter.device, variant.mode, dtype == "int8")
            self._models[key] = model
        return self._models[key]

    def _changes_inputs(self, model: TorchModel, feeds: Mapping[str, Array], dtype: str) -> bool:
        """Such a model gets a copy for each call, as its export does."""
        tensors = model.tensors(feeds, self._type(dtype), self._adapter.device)
        before = [each._version for each in tensors]
        with torch_modules.default_dtype(self._type(dtype)):
            model.module(*tensors)
        return before != [each._version for each in tensors]

    def streams(
        self, variant: ModelVariant, feeds: Mapping[str, Array]
    ) -> tuple[list[_TorchStream], dict[str, Any]]:
        model, dtype = self._model(variant), variant.dtype
        varying = [at for at, each in enumerate(model.inputs) if each["name"] in variant.varying]
        said = [model.library, "inductor" if variant.uses("compiled") else ""]
        said.append("dynamic int8 in linear layers" if dtype == "int8" else "")
        facts = {
            "implementation": ", ".join(filter(None, said)) or None,
            "compute_dtype": None if dtype == "int8" else self._adapter.compute_dtype(dtype),
        }
        own = (
            self._adapter,
            model,
            ModeCaller(model.module, variant.mode, varying),
            self._type(dtype),
            variant,
        )
        changes = not model.library and self._changes_inputs(model, feeds, dtype)
        return [_TorchStream(*own, changes) for _ in range(variant.streams)], facts

    def profile(
        self, feeds: Mapping[str, Array], variant: ModelVariant, folder: str
    ) -> dict[str, Any]:
        (stream,), _ = self.streams(variant, feeds)
        model, phases = stream.model, {"forward": stream.feed(feeds)}
        stream.enter()
        return torch_profiler.record(phases, model.network, self._adapter, folder)
