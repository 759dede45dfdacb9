"""From a caller's arrays to the shapes that an engine was measured with, and back."""

import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from jido.backends.padding import Padding
from jido.dtypes import Array

Arrays = Mapping[str, Array]
Call = Callable[[Arrays], Arrays]
Run = Callable[[Arrays], list[Array]]


class AnyShape:
    """`build` gives each stream's call. A `rigid` engine is built anew for each set of shapes."""

    def __init__(self, setup: Mapping[str, Any], build: Callable[[Arrays], Sequence[Call]]) -> None:
        self._setup, self._build, self._padding = setup, build, Padding(**setup["padding"])
        self._built: dict[object, Sequence[Call]] = {}
        self._building = threading.Lock()
        for length in setup["measured_buckets"] or [None]:  # So that no request waits for them.
            example = {
                name: np.full(
                    (shape[0], length) if length and name in self._padding.fills else shape,
                    "mask" in name,
                    dtype,
                )
                for name, (shape, dtype) in setup["inputs"].items()
            }
            calls = self._built[self._key(example)] = build(example)
            with suppress(ValueError, IndexError, AssertionError):  # It may refuse mere zeros.
                calls[0](example)

    def streams(self) -> list[Run]:
        def stream(number: int) -> Run:
            return lambda inputs: self._run(number, inputs)

        return list(map(stream, range(self._setup["streams"])))

    def _key(self, batch: Arrays) -> object:
        varying = self._setup["varying"]
        shapes = (x.shape[:1] if name in varying else x.shape for name, x in batch.items())
        return self._setup["rigid"] and tuple(shapes)

    def _run(self, stream: int, inputs: Arrays) -> list[Array]:
        setup, padding = self._setup, self._padding
        given = {n: np.asarray(inputs[n], dtype, "C") for n, (_, dtype) in setup["inputs"].items()}
        length, longest = padding.length(given), setup["longest"]
        count = len(given[setup["batched"][0]]) if setup["batched"] else setup["batch"]
        if longest and length > longest:
            raise ValueError(f"the texts have {length} tokens, and the model takes {longest}")
        if not 0 < count <= setup["batch"]:
            raise ValueError(f"the batch has {count} samples. Give from 1 to {setup['batch']}")
        batch = padding.padded(given)
        if filled := setup["fills_batch"] and count < setup["batch"]:
            rows = np.arange(setup["batch"]) % count
            batch.update({name: batch[name][rows] for name in setup["batched"]})
        outputs = padding.cropped(self._call(stream, batch), length)
        return [outputs[name][:count] if filled else outputs[name] for name in setup["outputs"]]

    def _call(self, stream: int, batch: Arrays) -> Arrays:
        if (key := self._key(batch)) not in self._built:
            with self._building:  # A first call may compile, which one thread must do alone.
                if key not in self._built:
                    calls = self._build(batch)
                    outputs = calls[stream](batch)
                    self._built[key] = calls
                    return outputs
        return self._built[key][stream](batch)
