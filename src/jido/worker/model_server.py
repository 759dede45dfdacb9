"""The requests that time a model on one engine."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import cycle as repeating
from statistics import fmean
from time import perf_counter
from typing import Any

from jido.backends import cuda_driver
from jido.backends.adapter import Launch, NoDevice, Target, Unsupported
from jido.backends.engine import (
    EngineOrder,
    GraphEngine,
    ModelFile,
    ModelVariant,
    Stream,
)
from jido.backends.padding import Padding, cycle_of, trimmed
from jido.dtypes import Array
from jido.timing import blocks
from jido.timing.streams import Streams
from jido.wire import Message
from jido.worker import memory
from jido.worker.buffers import Offers, taken
from jido.worker.failures import absent_reply
from jido.worker.generation import GenerationRequests
from jido.worker.generation import feeds_of as _feeds
from jido.worker.lifetime import dying_with_parent

_WARM_LIMIT_S = 0.5
_WARM_CYCLE = 4


def _batches(fields: Mapping[str, Any], padding: Padding) -> list[dict[str, Array]]:
    """The one batch of a request, or each batch of the user's texts at its own length."""
    if "texts" not in fields:
        return [_feeds(fields["feeds"])]
    given, names = taken(fields["texts"]), list(padding.fills)
    stacks = zip(*(given[name] for name in names), strict=True)
    return [trimmed({**given, **dict(zip(names, x, strict=True))}, names) for x in stacks]


def _in_turn(launches: Sequence[Launch], first: int) -> Launch:
    if len(launches) == 1:
        return launches[0]
    turns = repeating([*launches[first:], *launches[:first]])

    def launch() -> object:
        return next(turns)()

    return launch


class _Bound:
    """A variant with its inputs in place."""

    def __init__(
        self,
        graph: GraphEngine,
        variant: ModelVariant,
        batches: Sequence[Mapping[str, Array]],
        padding: Padding,
    ) -> None:
        self._padding, self._lengths = padding, list(map(padding.length, batches))
        self._batches = list(map(padding.padded, batches))
        variant = replace(variant, varying=() if padding.buckets else tuple(padding.fills))
        self._streams: dict[int, Sequence[Stream]] = {}
        """By bucket."""
        self._launches: dict[int, list[Launch]] = {}
        """By batch, one for each stream."""
        for batch in sorted(self._batches, key=padding.length, reverse=True):
            if (bucket := self._bucket(batch)) not in self._streams:
                self._streams[bucket], self.facts = graph.streams(variant, batch)
                self._call(batch)  # It may compile, which one thread must do alone.
        enters = [each.enter for each in self._streams[bucket]]
        self._together = Streams(enters) if len(enters) > 1 else None

    def _bucket(self, batch: Mapping[str, Array]) -> int:
        return self._padding.length(batch) if self._padding.buckets else 0

    def _call(self, batch: Mapping[str, Array]) -> None:
        stream = self._streams[self._bucket(batch)][0]
        stream.enter()
        stream.feed(batch)()

    def _fed(self, number: int) -> list[Launch]:
        if number not in self._launches:
            batch = self._batches[number]
            self._launches[number] = [x.feed(batch) for x in self._streams[self._bucket(batch)]]
            if len(self._batches) > 1:  # A server has soon seen every length.
                self._call(batch)
        return self._launches[number]

    def _cycles(self, calls: int) -> list[Launch]:
        """For each stream, the same batches from another start."""
        by_stream = list(zip(*map(self._fed, cycle_of(self._lengths, calls)), strict=True))
        return [_in_turn(own, n * calls // len(by_stream)) for n, own in enumerate(by_stream)]

    def answer(self, feeds: Mapping[str, Array]) -> dict[str, Array]:
        """By the first stream, while the others work on what they have."""
        own = trimmed(feeds, list(self._padding.fills))
        batch = self._padding.padded(own)
        stream = self._streams[self._bucket(batch)][0]
        if self._together:
            others = self._cycles(1)[1:]
            self._together.time_block([stream.feed(batch), *others], 0, 0.0)
        else:
            self._call(batch)
        return self._padding.cropped(stream.outputs(), self._padding.length(own))

    def _timer(self, launch: Launch) -> blocks.Timer:
        next(iter(self._streams.values()))[0].enter()
        return blocks.Timer(launch, lambda result: result)

    def warm(self) -> float | None:
        """The time of a call."""
        if len(self._batches) > 1:
            return fmean(self.time_block(_WARM_CYCLE, 1, 0.0, _WARM_CYCLE).samples_s)
        if self._together:
            return min(self.time_block(1, 1, 0.0).samples_s)
        return blocks.warm_until_steady(self._timer(*self._cycles(1)), _WARM_LIMIT_S).per_call_s

    def time_block(self, samples: int, calls: int, settle_s: float, cycle: int = 1) -> blocks.Block:
        launches = self._cycles(cycle)
        if self._together:
            return self._together.time_block(launches, samples, settle_s)
        return blocks.time_block(self._timer(*launches), samples, calls, settle_s)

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
        padding = Padding(**request.fields.get("padding", {}))
        variant, batches = (
            ModelVariant(**request.fields["variant"]),
            _batches(request.fields, padding),
        )
        on_cuda, began_s = self.target.device == "cuda", perf_counter()
        before = cuda_driver.ALLOCATOR.used_bytes() if on_cuda else 0
        try:
            bound = _Bound(self.graph, variant, batches, padding)
        except ModuleNotFoundError as error:
            return absent_reply(error)
        self.drop(request)
        self._bound[request.fields["key"]] = bound
        load_s = perf_counter() - began_s
        memory.reset_family_peak()
        per_call_s = bound.warm()
        peak_bytes = memory.family_peak_bytes() if self.target.device == "cpu" else None
        if on_cuda:
            self._held_bytes += cuda_driver.ALLOCATOR.used_bytes() - before
            peak_bytes = max(self._held_bytes, 0) or None
        figures = {"per_call_s": per_call_s, "peak_bytes": peak_bytes, "load_s": load_s}
        return Message("ok", {**figures, "facts": bound.facts})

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
