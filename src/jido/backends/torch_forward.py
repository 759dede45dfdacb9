"""One forward pass of a model on PyTorch, in any of its modes."""

from collections.abc import Mapping
from dataclasses import dataclass, field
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


def _quantized(model: TorchModel) -> TorchModel:
    linear, convolution = torch_models.weights_by_kind(model.network)
    if linear <= convolution:
        raise Unsupported("PyTorch quantises linear layers only, and few of its weights are there")
    quantization = torch.ao.quantization
    how = {torch.nn.Linear: quantization.per_channel_dynamic_qconfig}
    quantization.quantize_dynamic(model.module, how, inplace=True)
    return model


@dataclass
class _TorchStream:
    adapter: Adapter
    model: TorchModel
    function: Any
    dtype: Any
    variant: ModelVariant
    changes_inputs: bool
    latest: Any = None
    graphs: dict[object, tuple[list[Any], Launch]] = field(default_factory=dict)
    """For each set of shapes, the inputs that a graph reads, and its replay."""

    def enter(self) -> None:
        torch.set_num_threads(self.variant.threads)
        torch.set_grad_enabled(False)
        torch.set_default_dtype(self.dtype if not self.model.library else torch.float32)

    def feed(self, feeds: Mapping[str, Array]) -> Launch:
        tensors = self.model.tensors(feeds, self.dtype, self.adapter.device)
        if self.variant.uses("channels_last"):
            tensors = [_channels_last(each) for each in tensors]
        call = self._replayed if self.variant.uses("graph") else self._called

        def launch() -> None:
            with torch.inference_mode():
                self.latest = self.adapter.wait(call(tensors))

        return launch

    def _called(self, tensors: list[Any]) -> Any:
        return self.function(*(map(torch.clone, tensors) if self.changes_inputs else tensors))

    def _replayed(self, tensors: list[Any]) -> Any:
        """Each call pays for the copy into the graph's own inputs, as a user's would."""
        if (shapes := tuple(each.shape for each in tensors)) not in self.graphs:
            fixed = [each.clone() for each in tensors]
            self.graphs[shapes] = fixed, captured_model(partial(self.function, *fixed))
        fixed, replay = self.graphs[shapes]
        for place, values in zip(fixed, tensors, strict=True):
            place.copy_(values)
        return replay()

    def outputs(self) -> dict[str, Array]:
        return self.model.outputs(self.latest)


def _channels_last(tensor: Any) -> Any:
    return tensor.contiguous(memory_format=torch.channels_last) if tensor.ndim == 4 else tensor


class Engine:
    def __init__(self, order: EngineOrder) -> None:
        self._adapter, self._order = Adapter(order.target), order
        self._models: dict[tuple[str, bool], TorchModel] = {}
        self.facts: dict[str, Any] = {"version": self._adapter.version}

    def _type(self, dtype: str) -> Any:
        return torch.float32 if dtype == "int8" else self._adapter.types[dtype]

    def _model(self, variant: ModelVariant) -> TorchModel:
        dtype, last = key = variant.dtype, variant.uses("channels_last")
        if dtype == "int8" and (variant.mode != "eager" or self._adapter.accelerator):
            raise Unsupported("PyTorch's int8 layers run eagerly on a CPU only")
        if variant.uses("graph") and self._adapter.device.type != "cuda":
            raise Unsupported("a CUDA graph needs an NVIDIA or AMD GPU")
        if key not in self._models:
            with torch_modules.default_dtype(torch.float32):
                model = torch_models.load(self._order.file, self._type(dtype))
            model.module.to(self._adapter.device)
            for weight in model.module.parameters() if last else ():
                weight.data = _channels_last(weight.data)
            self._models[key] = _quantized(model) if dtype == "int8" else model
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
        function = model.module
        if compiled := variant.uses("compiled"):
            torch._dynamo.config.cache_size_limit = 256
            function = torch.compile(function, dynamic=False)
        said = [model.library, "inductor" if compiled else ""]
        said.append("dynamic int8 in linear layers" if dtype == "int8" else "")
        facts = {
            "implementation": ", ".join(filter(None, said)) or None,
            "compute_dtype": None if dtype == "int8" else self._adapter.compute_dtype(dtype),
        }
        own = self._adapter, model, function, self._type(dtype), variant
        changes = not model.library and self._changes_inputs(model, feeds, dtype)
        return [_TorchStream(*own, changes) for _ in range(variant.streams)], facts

    def profile(
        self, feeds: Mapping[str, Array], variant: ModelVariant, folder: str, backward: bool
    ) -> dict[str, Any]:
        (stream,), _ = self.streams(variant, feeds)
        model, phases = stream.model, {"forward": stream.feed(feeds)}
        stream.enter()
        if backward:
            if variant.dtype == "int8":
                raise Unsupported("int8 layers have no backward pass")
            tensors = model.tensors(feeds, stream.dtype, self._adapter.device)
            step = torch_profiler.training_step(model.network, lambda: model.module(*tensors))
            phases = {"training step": step}
        return torch_profiler.record(phases, model.network, self._adapter, folder)
