"""One forward pass of a model on PyTorch, eager or compiled."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from jido.backends import torch_models, torch_modules, torch_profiler
from jido.backends.adapter import Launch, Unsupported
from jido.backends.engine import EngineOrder, ModelVariant
from jido.backends.pytorch import Adapter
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
    threads: int
    changes_inputs: bool
    latest: Any = None

    def enter(self) -> None:
        torch.set_num_threads(self.threads)
        torch.set_grad_enabled(False)
        torch.set_default_dtype(self.dtype if not self.model.library else torch.float32)

    def feed(self, feeds: Mapping[str, Array]) -> Launch:
        tensors = self.model.tensors(feeds, self.dtype, self.adapter.device)
        function, wait, copies = self.function, self.adapter.wait, self.changes_inputs

        def launch() -> None:
            with torch.inference_mode():
                self.latest = wait(function(*(map(torch.clone, tensors) if copies else tensors)))

        return launch

    def outputs(self) -> dict[str, Array]:
        return self.model.outputs(self.latest)


class Engine:
    def __init__(self, order: EngineOrder) -> None:
        self._adapter, self._order = Adapter(order.target), order
        self._models: dict[str, TorchModel] = {}
        self._compiled = order.target.mode == "compiled"
        self.facts: dict[str, Any] = {"version": self._adapter.version}

    def _type(self, dtype: str) -> Any:
        return torch.float32 if dtype == "int8" else self._adapter.types[dtype]

    def _model(self, dtype: str) -> TorchModel:
        if dtype == "int8" and (self._compiled or self._adapter.accelerator):
            raise Unsupported("PyTorch's int8 layers run eagerly on a CPU only")
        if dtype not in self._models:
            with torch_modules.default_dtype(torch.float32):
                model = torch_models.load(self._order.file, self._type(dtype))
            model.module.to(self._adapter.device)
            self._models[dtype] = _quantized(model) if dtype == "int8" else model
        return self._models[dtype]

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
        model, dtype = self._model(variant.dtype), variant.dtype
        function = model.module
        if self._compiled:
            torch._dynamo.config.cache_size_limit = 256
            function = torch.compile(function, dynamic=False)
        said = [model.library, "inductor" if self._compiled else ""]
        said.append("dynamic int8 in linear layers" if dtype == "int8" else "")
        facts = {
            "implementation": ", ".join(filter(None, said)) or None,
            "compute_dtype": None if dtype == "int8" else self._adapter.compute_dtype(dtype),
        }
        own = self._adapter, model, function, self._type(dtype), variant.threads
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
