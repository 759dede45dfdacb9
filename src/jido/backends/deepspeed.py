"""The same transformers model, through DeepSpeed's inference engine."""

from typing import Any

import deepspeed

from jido.backends import torch_generation
from jido.backends.engine import EngineOrder


def _is_injected(model: Any) -> bool:
    return any("DeepSpeed" in type(layer).__name__ for layer in model.modules())


class Engine(torch_generation.Engine):
    def __init__(self, order: EngineOrder) -> None:
        super().__init__(order)
        self.facts["version"] = deepspeed.__version__

    def _placed(self, model: Any, dtype: Any) -> Any:
        # Its fused kernels are for CUDA, and are compiled on first use.
        inject = self._order.target.device == "cuda"
        engine = deepspeed.init_inference(model, dtype=dtype, replace_with_kernel_inject=inject)
        kernels = "DeepSpeed's kernels" if _is_injected(engine.module) else "no kernels injected"
        library = self.facts["implementation"].partition(",")[0]
        self.facts["implementation"] = f"{library}, {kernels}"
        return engine

    def _is_its_own_reference(self, model: Any) -> bool:
        """Injection replaces the very layers that would give the reference."""
        return not _is_injected(model)
