"""The same transformers model, through DeepSpeed's inference engine."""

from typing import Any

import deepspeed

from jido.backends import torch_generation
from jido.backends.engine import EngineOrder


class Engine(torch_generation.Engine):
    def _placed(self, model: Any, order: EngineOrder) -> Any:
        # Its fused kernels are for CUDA, and are compiled on first use.
        inject = order.target.device == "cuda"
        engine = deepspeed.init_inference(
            model, dtype=self._adapter.types[order.dtype], replace_with_kernel_inject=inject
        )
        injected = any("DeepSpeed" in type(layer).__name__ for layer in engine.module.modules())
        kernels = "DeepSpeed's kernels" if injected else "no kernels injected"
        self.facts["version"] = deepspeed.__version__
        self.facts["implementation"] += f", {kernels}"
        return engine
