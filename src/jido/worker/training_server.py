"""The requests that check and time a training step. A worker serves one variant at one size."""

from time import perf_counter
from typing import Any

from jido.backends.engine import ModelVariant
from jido.wire import Message
from jido.worker import memory
from jido.worker.buffers import Offers, taken
from jido.worker.model_server import ModelServer


class TrainingServer(ModelServer):
    graph: Any
    """The `Engine` of `backends.torch_training`."""

    def __init__(self) -> None:
        super().__init__()
        self._gradients = Offers()

    def gradients(self, request: Message) -> Message:
        """Those of one backward pass, with its loss."""
        fields, began_s = request.fields, perf_counter()
        variant, feeds = ModelVariant(**fields.pop("variant")), taken(fields.pop("feeds"))
        found = self.graph.gradients(variant, feeds, **fields)
        memory.return_freed_memory()
        took_s = perf_counter() - began_s
        return Message("ok", {"offer": self._gradients.make(found), "took_s": took_s})

    def bind(self, request: Message) -> Message:
        """From here on the peak counts: the first step has made the optimizer's state."""
        reply = super().bind(request)
        # A GPU's peak so far has the workspaces that cuDNN and the compiler only tried.
        if accelerator := self.graph.adapter.accelerator:
            accelerator.allocator.reset_peak()
        return reply

    def after_steps(self, request: Message) -> Message:
        """The peak of memory so far, and whether a step was `skipped` since the last request."""
        skipped = self.graph.has_skipped()
        accelerator = self.graph.adapter.accelerator
        peak = accelerator.allocator.used_bytes() if accelerator else memory.family_peak_bytes()
        return Message("ok", {"skipped": skipped, "peak_bytes": peak or None})
