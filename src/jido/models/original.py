"""A model as the user has it: what it takes, its right answers, and its form for each engine."""

import math
import platform
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np

from jido.analysis.cpu_limits import native_dtypes
from jido.backends import BACKENDS, file_cache
from jido.backends.engine import Input
from jido.errors import JidoError, UsageError
from jido.hardware.environments import cache_folder
from jido.harness.group import WorkerGroup, WorkerSpec
from jido.harness.implementation import Implementation
from jido.harness.interpreters import interpreter_for
from jido.harness.placement import CPU
from jido.harness.process import Failure
from jido.models import feeds
from jido.models.engine import LOAD_LIMIT_S, LOCAL_ONLY, Absent, Params
from jido.models.feeds import Feeds
from jido.models.inputs import OwnInputs
from jido.models.sources import Source
from jido.schema.machine import Scan
from jido.schema.model import InputKind
from jido.schema.settings import Settings
from jido.wire import Message
from jido.wording import REFERENCE_FAILED, context_too_short
from jido.worker.models.engine import feeds_in, with_arrays

CHECK_LIMIT_S = 60.0
"""After this long, no further samples are checked."""
_RANDOM_SAMPLES, _RANDOM_LIMIT_S = 8, 2.0
_ANSWER_BYTES = 512 << 20
_CALIBRATION_SAMPLES = 64


@dataclass
class Answers:
    """Of one file, to the first batches of one point."""

    outputs: list[Feeds] = field(default_factory=list)
    random: bool = False
    spent_s: float = 0.0
    author: object = None
    """Whose answer this is, where the model itself gave none."""


class Original:
    def __init__(
        self, source: Source, settings: Settings, found: Scan, own: OwnInputs | None
    ) -> None:
        assert settings.model
        self.source, self._options, self._own = source, settings.model, own
        self.tick: Callable[[], object] = lambda: None
        self._cpu, self._name = found.machine.cpu, source.facts.name
        rows, environment = [x for x in BACKENDS.values() if x.engine], found.environment
        installed = [each for each in rows if environment.backends[each.name].available]
        able = [each.name for each in installed if each.reads_onnx == source.is_onnx]
        with_tokenizers = [each.name for each in installed if each.generator]
        pythons = [interpreter_for(x, environment) for x in (*able, "numpy", *with_tokenizers)]
        self._pythons = list(dict.fromkeys([*pythons, *settings.env.values()]))
        self._workers = WorkerGroup[str](self._cpu, self._spec())
        weakref.finalize(self, self._workers.stop)
        self._samples: dict[object, Feeds] = {}
        self._answers: dict[tuple[object, Path | None], Answers] = {}
        self._files: dict[object, str | Failure] = {}
        self.described = self._insist("read", Message("describe")).fields
        self.inputs: list[Input] = [
            {"below": source.vocabulary, **each} if each["name"] == "input_ids" else each
            for each in self.described["inputs"]
        ]

    def _spec(self) -> Callable[[str, int], WorkerSpec]:
        threads, variables = self._cpu.usable_cores, {**LOCAL_ONLY, "CUDA_VISIBLE_DEVICES": ""}
        return lambda python, _: WorkerSpec(python, "originals", CPU, threads, variables)

    def close(self) -> None:
        """Give its memory back. It starts again if it is needed."""
        self._workers.stop()
        self._answers.clear()

    def _ask(
        self, request: Message, path: Path | None = None, python: str | None = None
    ) -> Message:
        """Of the first interpreter that has the packages."""
        file = self.source.file(self._options.trust_remote_code, self._own)
        request.fields["file"] = {**file, "path": str(path), "format": "onnx"} if path else file
        absent = []
        for each in [python] if python else self._pythons:
            worker = self._workers.worker(each)
            worker.tick = self.tick
            reply = worker.ask(request, LOAD_LIMIT_S)
            if "absent" not in reply.fields:
                return reply
            absent.append(reply.fields["absent"])
        raise Absent.of(absent[0])

    def _insist(self, action: str, request: Message) -> Message:
        try:
            return self._ask(request)
        except Failure as failure:
            name = self.source.path.name if self.source.path.is_file() else self._name
            kind = UsageError if request.kind in ("text", "images") else JidoError
            raise kind(f"cannot {action} {name}: {failure.reason.rstrip('.')}.") from failure

    @property
    def input_kind(self) -> InputKind:
        return self._own.kind if self._own else "random"

    def points(self) -> list[Params]:
        options, usual = self._options, self.described.get("usual", {})
        if self._own is None:
            return list(feeds.dimension_sets(self._name, self.inputs, options, usual))
        fixed = feeds.dims_of(self.inputs, self._samples_at({}))
        points = feeds.dimension_sets(self._name, self.inputs, options, {**usual, **fixed})
        for point in points:
            for dim, size in feeds.dims_of(self.inputs, self._samples_at(point)).items():
                if point.get(dim, size) != size:
                    raise UsageError(
                        f"--inputs has {size} for {dim}, so it cannot be {point[dim]}."
                    )
        return list(points)

    def behaviour(self) -> str | None:
        """A Python model's digest, or None if it cannot run."""
        request = with_arrays("behaviour", self.batch(self.points()[0]))
        try:
            return str(self._ask(request).fields["digest"])
        except Failure:
            return None

    def _samples_at(self, point: Params) -> Feeds:
        """Empty where all the inputs are drawn."""
        own, length = self._own, None
        if own and own.kind == "text":
            tokens = next((x for x in self.inputs if x["name"] == "input_ids"), None)
            if tokens is None or len(tokens["shape"]) != 2:
                raise UsageError(f"{self._name} takes no text: it has no input_ids.")
            dim = tokens["shape"][1]
            length = dim if isinstance(dim, int) else point.get(dim)
        if length not in self._samples:
            self._samples[length] = self._read_samples(length)
        return self._samples[length]

    def _read_samples(self, length: int | None) -> Feeds:
        own, arrays = self._own, {}
        if own is None:
            if self.described.get("examples"):
                request = Message("examples", {"count": _RANDOM_SAMPLES})
                arrays = feeds_in(self._insist("draw inputs for", request))
            return arrays
        if own.kind == "arrays":
            arrays = own.arrays
        elif own.kind == "text":
            request = Message("text", {"lines": own.items, "length": length})
            arrays = feeds_in(self._insist("tokenise the text for", request))
        elif any(len(each["shape"]) == 4 for each in self.inputs):
            request = Message("images", {"paths": own.items})
            arrays = feeds_in(self._insist("prepare the images for", request))
        else:
            raise UsageError(f"{self._name} takes no images.")
        return feeds.fitted(self._name, self.inputs, arrays)

    def sample_count(self, point: Params) -> int:
        """How many distinct samples there are to check."""
        samples, size = self._samples_at(point), feeds.batch_size(self.inputs, point)
        if not samples:
            return math.ceil(_RANDOM_SAMPLES / (size or 1)) * (size or 1)
        return feeds.count_of(self.inputs, samples)

    def batch(self, point: Params, number: int = 0) -> Feeds:
        return feeds.batch_of(self.inputs, point, self._samples_at(point), number)

    def check_length(self, point: Params) -> None:
        longest = self.described.get("longest")
        if longest and point.get("sequence_length", 0) > longest:
            raise Failure("skipped", context_too_short(longest, "--prompt-tokens"))

    def answers(self, point: Params, whole: bool, path: Path | None = None) -> Answers:
        """To the first batch or, if `whole`, to as many as time and memory allow.

        `path` is another ONNX file that takes the same inputs.
        """
        found = self._answers.setdefault((tuple(point.items()), path), Answers())
        if found.author:
            return found
        size = feeds.batch_size(self.inputs, point) or 1
        wanted = math.ceil(self.sample_count(point) / size) if whole else 1
        limit_s = CHECK_LIMIT_S if self._own else _RANDOM_LIMIT_S
        while len(found.outputs) < wanted and found.spent_s < limit_s:
            held = sum(x.nbytes for each in found.outputs[:1] for x in each.values())
            if held * len(found.outputs) > _ANSWER_BYTES:
                break
            began_s, request = (
                perf_counter(),
                with_arrays("answer", self.batch(point, len(found.outputs))),
            )
            try:
                reply = self._ask(request, path)
            except Failure as failure:
                raise Failure(failure.status, f"{REFERENCE_FAILED}: {failure.reason}") from failure
            found.spent_s += perf_counter() - began_s if found.outputs else 0.0
            found.outputs.append(feeds_in(reply))
            found.random |= reply.fields["random"]
        return found

    def stand_in(self, point: Params, outputs: Feeds, author: object) -> Answers:
        """Hold later engines against this one."""
        found = Answers([outputs], self.described["random"], author=author)
        self._answers[tuple(point.items()), None] = found
        return found

    def forget_answers(self, keep: Sequence[Params] = ()) -> None:
        kept = [tuple(point.items()) for point in keep]
        self._answers = {key: each for key, each in self._answers.items() if key[0] in kept}

    def is_quantized_here(self, dtype: str) -> bool:
        return dtype == "int8" and self.described["dtype"] != dtype

    def is_calibrated(self, engine: str, dtype: str) -> bool:
        """Whether that int8 form has fixed ranges, which are taken from samples."""
        when = BACKENDS[engine].calibrates
        static = when == "always" or (when == "convolutions" and self.described["convolutional"])
        return bool(static) and self.is_quantized_here(dtype)

    def file_for(self, who: Implementation, dtype: str, point: Params) -> str:
        """What that engine loads. An export or a quantisation is made once, and kept on disk."""
        backend = BACKENDS[who.backend]
        if not backend.reads_onnx:
            return str(self.source.path)
        quantized = self.is_quantized_here(dtype)
        if quantized and who.placement.device and not backend.narrows:
            raise Failure("unsupported", "jido quantises for this engine on a CPU only")
        if quantized and self.described["dtype"] != "fp32":
            raise Failure("unsupported", "only an fp32 file can be quantised")
        path = str(self.source.path)
        if not self.source.is_onnx:
            stored = "fp32" if quantized or backend.narrows else dtype
            order = {"folder": str(cache_folder() / "onnx"), "dtype": stored}
            request = with_arrays("export", self.batch(point), **order)
            path = self._made(
                ("export", stored, *point.items()), stored, lambda: self._ask(request)
            )
        if not quantized:
            return path
        shapes = [size for dim, size in point.items() if dim not in feeds.batch_dims(self.inputs)]
        key = (
            path,
            who.python,
            who.backend,
            *(shapes if self.is_calibrated(who.backend, dtype) else ()),
        )
        return self._made(key, key, lambda: self._quantize(who, Path(path), point))

    def _made(self, key: object, kind: object, make: Callable[[], Message]) -> str:
        """A failure holds for all of its `kind`, so that it is not waited for again."""
        if key not in self._files and kind not in self._files:
            try:
                self._files[key] = self._kept(make().fields)
            except Failure as failure:
                self._files[kind] = Failure("unsupported", failure.reason)
        made = self._files.get(key) or self._files[kind]
        if isinstance(made, Failure):
            raise made
        return made

    def _kept(self, reply: Mapping[str, str]) -> str:
        if "unwritable" in reply:
            raise JidoError(reply["unwritable"])
        if reply["path"] not in self._files.values():
            file_cache.hold(Path(reply["path"]))
        return reply["path"]

    def _quantize(self, who: Implementation, path: Path, point: Params) -> Message:
        stacked: Mapping[str, Any] = {}
        if self.is_calibrated(who.backend, "int8"):
            if path == self.source.path or "batch" in self._open_dims(path, who):
                point = {**point, **dict.fromkeys(feeds.batch_dims(self.inputs), 1)}
            size, count = feeds.batch_size(self.inputs, point) or 1, self.sample_count(point)
            # Every fourth of 256, so that most of the samples that are checked were not used here.
            numbers = range(0, math.ceil(count / size), math.ceil(count / _CALIBRATION_SAMPLES))
            batches = [self.batch(point, number) for number in numbers]
            stacked = {name: np.stack([each[name] for each in batches]) for name in batches[0]}
        on_x86 = platform.machine().lower() in ("x86_64", "amd64")
        saturates = on_x86 and "int8" not in (native_dtypes(self._cpu) or ())
        order = {"engine": BACKENDS[who.backend].engine, "folder": str(cache_folder() / "onnx")}
        request = with_arrays("quantize", stacked, saturates=saturates, **order)
        return self._ask(request, path, who.python)

    def _open_dims(self, path: Path, who: Implementation) -> list[str]:
        return feeds.dynamic_dims(self._ask(Message("describe"), path, who.python).fields["inputs"])
