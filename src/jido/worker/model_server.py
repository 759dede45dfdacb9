"""The requests that time a model on one engine."""

import os
from collections.abc import Mapping, Sequence
from time import perf_counter

from jido.backends import cuda_driver
from jido.backends.adapter import NoDevice, Target, Unsupported
from jido.backends.engine import (
    EngineOrder,
    GraphEngine,
    ModelFile,
    ModelVariant,
    Stream,
)
from jido.dtypes import Array
from jido.timing import blocks
from jido.timing.streams import Streams
from jido.wire import Message
from jido.worker import memory
from jido.worker.buffers import Offers
from jido.worker.failures import absent_reply
from jido.worker.generation import GenerationRequests
from jido.worker.generation import feeds_of as _feeds
from jido.worker.lifetime import dying_with_parent

_WARM_LIMIT_S = 0.5


class _Bound:
    """A variant with its inputs in place."""

    def __init__(self, streams: Sequence[Stream], feeds: Mapping[str, Array]) -> None:
        self._streams, self._launches = streams, [each.feed(feeds) for each in streams]
        self._together = Streams([each.enter for each in streams]) if len(streams) > 1 else None

    def answer(self, feeds: Mapping[str, Array]) -> dict[str, Array]:
        """By the first stream, while the others work on what they have."""
        self._launches[0] = self._streams[0].feed(feeds)
        if self._together:
            self._together.time_block(self._launches, 0, 0.0)
        else:
            self._timer().per_call_s(1)
        return self._streams[0].outputs()

    def _timer(self) -> blocks.Timer:
        self._streams[0].enter()
        return blocks.Timer(self._launches[0], lambda result: result)

    def warm(self) -> float | None:
        """The time of a call."""
        if self._together:
            return min(self._together.time_block(self._launches, 1, 0.0).samples_s)
        return blocks.warm_until_steady(self._timer(), _WARM_LIMIT_S).per_call_s

    def first_call(self) -> None:
        """It may compile, which one thread must do alone."""
        self._timer().per_call_s(1)

    def time_block(self, samples: int, calls: int, settle_s: float) -> blocks.Block:
        if self._together:
            return self._together.time_block(self._launches, samples, settle_s)
        return blocks.time_block(self._timer(), samples, calls, settle_s)

    def close(self) -> None:
        if self._together:
            self._together.close()


class ModelServer(GenerationRequests):
    user_file: str | None = None
    graph: GraphEngine

    def __init__(self) -> None:
        self._bound: dict[str, _Bound] = {}
        self._held_bytes, self._offers = 0, Offers()
        self.decoders = {}

    def is_spoiled_by(self, request: Message) -> bool:
        """An engine keeps its streams to itself, so a lost device shows in the next request."""
        return False

    def open(self, request: Message) -> Message:
        """Import the engine. A language engine also loads its model."""
        fields, began_s = request.fields, perf_counter()
        self.target = Target(**fields["order"].pop("target"))
        file = ModelFile(**fields["order"].pop("file"))
        self.user_file = file.path
        order = EngineOrder(
            file, target=self.target, tie_child=dying_with_parent(), **fields["order"]
        )
        try:
            module = memory.imported(fields["engine"], "jido.backends")
            self.language = self.graph = module.Engine(order)
        except NoDevice as error:
            raise Unsupported(error) from error
        except ModuleNotFoundError as error:
            return absent_reply(error)
        children = memory.family(os.getpid())[1:]
        return Message(
            "ok", {**self.graph.facts, "load_s": perf_counter() - began_s, "children": children}
        )

    def profile(self, request: Message) -> Message:
        """The paths of the traces, and the times of plain passes."""
        fields, feeds = request.fields, _feeds(request.fields.pop("feeds"))
        if "variant" in fields:
            fields["variant"] = ModelVariant(**fields["variant"])
        return Message("ok", self.graph.profile(feeds, **fields))  # type: ignore[attr-defined]

    def bind(self, request: Message) -> Message:
        """Load a variant for these shapes and warm it up. It replaces the one with its key."""
        # The device's count is of all processes, so only this one's own rises are added up.
        feeds = _feeds(request.fields["feeds"])
        on_cuda, began_s = self.target.device == "cuda", perf_counter()
        before = cuda_driver.ALLOCATOR.used_bytes() if on_cuda else 0
        try:
            streams, facts = self.graph.streams(ModelVariant(**request.fields["variant"]), feeds)
        except ModuleNotFoundError as error:
            return absent_reply(error)
        self.drop(request)
        bound = self._bound[request.fields["key"]] = _Bound(streams, feeds)
        bound.first_call()
        load_s = perf_counter() - began_s
        memory.reset_family_peak()
        per_call_s = bound.warm()
        peak_bytes = memory.family_peak_bytes() if self.target.device == "cpu" else None
        if on_cuda:
            self._held_bytes += cuda_driver.ALLOCATOR.used_bytes() - before
            peak_bytes = max(self._held_bytes, 0) or None
        figures = {"per_call_s": per_call_s, "peak_bytes": peak_bytes, "load_s": load_s}
        return Message("ok", {**figures, "facts": facts})

    def answer(self, request: Message) -> Message:
        outputs = self._bound[request.fields["key"]].answer(_feeds(request.fields["feeds"]))
        return Message("ok", {"offer": self._offers.make(outputs)})

    def time_block(self, request: Message) -> Message:
        bound = self._bound[request.fields.pop("key")]
        return Message("ok", vars(bound.time_block(**request.fields)))

    def drop(self, request: Message) -> Message:
        if bound := self._bound.pop(request.fields["key"], None):
            bound.close()
        return Message("ok")
