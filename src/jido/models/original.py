"""A model as the user has it: what it takes, its right answers, and its form for each engine.

Its arrays stay in a reference worker, and go to the engines' workers by handle.
"""

import os
import platform
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from jido.analysis.cpu_limits import native_dtypes
from jido.backends import BACKENDS, file_cache
from jido.backends.engine import Input
from jido.errors import JidoError, UsageError
from jido.hardware.environments import cache_folder
from jido.harness.implementation import Implementation, interpreter_for, missing_provider
from jido.harness.process import Failure, Worker
from jido.harness.reference import ReferenceWorkers, Site
from jido.models.engine import LOCAL_ONLY, Absent, Params
from jido.models.inputs import OwnInputs, dimension_sets
from jido.models.sources import Source
from jido.schema.machine import Scan
from jido.schema.model import InputKind
from jido.schema.settings import Settings
from jido.wording import REFERENCE_FAILED, context_too_short
from jido.worker import feeds
from jido.worker.buffers import Handle
from jido.worker.deviation import Loss

CHECK_LIMIT_S = 60.0
"""After this long, no further samples are checked."""
_RANDOM_LIMIT_S = 2.0
_VARIABLES = (*LOCAL_ONLY.items(), ("CUDA_VISIBLE_DEVICES", ""))


@dataclass(frozen=True)
class Answers:
    """What the reference worker holds of one file's answers at one point."""

    batches: int
    random: bool
    author: object = None
    """Whose answer it is, where the model itself gave none."""


class Original:
    def __init__(
        self, source: Source, settings: Settings, found: Scan, own: OwnInputs | None
    ) -> None:
        assert settings.model
        self.source, self._options, self._own = source, settings.model, own
        self._cpu, self._name = found.machine.cpu, source.facts.name
        rows, environment = [x for x in BACKENDS.values() if x.engine], found.environment
        installed = [each for each in rows if environment.backends[each.name].available]
        able = [each.name for each in installed if each.reads_onnx == source.is_onnx]
        with_tokenizers = [each.name for each in installed if each.generator]
        pythons = [interpreter_for(x, environment) for x in (*able, "numpy", *with_tokenizers)]
        self._pythons = list(dict.fromkeys([*pythons, *settings.env.values()]))
        self.references = ReferenceWorkers(self._cpu)
        self._in_use: tuple[Worker, int | None, dict[str, int]] | None = None
        """The worker that has samples, the length of their text, and the sizes that they fix."""
        self.lengths: list[int] = []
        """The tokens in each of the user's texts, where they are timed at their own lengths."""
        self._pad_id = 0
        self._stand_ins: dict[str, Answers] = {}
        self._files: dict[object, str | Failure] = {}
        self._home, self.described = self._describe()
        self.inputs: list[Input] = [
            {"below": source.vocabulary, **each} if each["name"] == "input_ids" else each
            for each in self.described["inputs"]
        ]
        self._varying = self._varying_inputs()

    def _varying_inputs(self) -> list[str]:
        """Those that follow the length of the user's texts, unless that is fixed."""
        names, options = feeds.token_inputs(self.inputs), self._options
        asked = {dim.lower() for dim in options.dims}
        dims = [each["shape"][1] for each in self.inputs if each["name"] in names]
        fixed = any(isinstance(dim, int) or dim.lower() in asked for dim in dims)
        return [] if fixed or options.prompt_tokens or self.input_kind != "text" else names

    @property
    def fills(self) -> dict[str, int]:
        """The inputs to pad a text in, each with the value that pads it."""
        pad_id = self._pad_id or self.described.get("pad_id") or 0
        return {x: pad_id if x == "input_ids" else 0 for x in feeds.token_inputs(self.inputs)}

    def batch_lengths(self, point: Params) -> list[int]:
        """The longest text of each batch. The texts stay in the user's order."""
        size, count = feeds.batch_size(self.inputs, point) or 1, len(self.lengths)
        starts = range(0, count, size)
        return [max(self.lengths[(at + n) % count] for n in range(size)) for at in starts]

    def texts(self, point: Params) -> Handle:
        """Every batch of them. It is on offer until the next request."""
        return dict(self.ask_at(point, "texts")["offer"])

    def token_axes(self, point: Params) -> dict[str, list[int]]:
        return dict(self.ask_at(point, "token_axes")["axes"])

    def fixed_axes(self, who: Implementation, path: str) -> set[int]:
        """Which of the batch, 0, and the text's length, 1, that engine's file has built in."""
        inputs = self.inputs
        if path.endswith(".onnx") and not self.source.is_onnx:
            inputs = self._inputs_of(Path(path), who)
        lengths = [x["shape"][1] for x in inputs if x["name"] in self.fills]
        is_open = [bool(feeds.batch_dims(inputs)), all(isinstance(x, str) for x in lengths)]
        return {axis for axis in (0, 1) if not is_open[axis]}

    def _describe(self) -> tuple[str, dict[str, Any]]:
        """In the first interpreter that can also answer for it, if any can."""
        with self._insisting("read"):
            described, absent = [], []
            for python in self._pythons:
                try:
                    described.append((python, self._ask("describe", python)))
                except Absent as failure:
                    absent.append(failure)
                if described and described[-1][1]["answers"]:
                    return described[-1]
            if not described:
                raise absent[0]
            return described[0]

    def close(self) -> None:
        """Give its memory back. It starts again if it is needed."""
        self.references.stop()

    def _site(self, python: str | None = None) -> Site:
        return Site(python or self._home, variables=_VARIABLES)

    def _ask(self, action: str, python: str | None = None, **fields: Any) -> dict[str, Any]:
        file = self.source.file(self._options.trust_remote_code, self._own)
        reply = self.references.ask(self._site(python), "model", file=file, action=action, **fields)
        if "absent" in reply:
            raise Absent.of(reply["absent"])
        return reply

    def ask_at(self, point: Params, action: str, **fields: Any) -> dict[str, Any]:
        self._use_samples(point)
        return self._ask(action, point=point, **fields)

    @contextmanager
    def _insisting(self, action: str, kind: type[JidoError] = JidoError) -> Iterator[None]:
        try:
            yield
        except Failure as failure:
            name = self.source.path.name if self.source.path.is_file() else self._name
            raise kind(f"cannot {action} {name}: {failure.reason.rstrip('.')}.") from failure

    @property
    def input_kind(self) -> InputKind:
        return self._own.kind if self._own else "random"

    def points(self) -> list[Params]:
        options, usual = self._options, self.described.get("usual", {})
        if self._own is None:
            return list(dimension_sets(self._name, self.inputs, options, usual))
        points = dimension_sets(
            self._name, self.inputs, options, {**usual, **self._use_samples({})}
        )
        for point in points:
            for dim, size in self._use_samples(point).items():
                if point.get(dim, size) != size:
                    raise UsageError(
                        f"--inputs has {size} for {dim}, so it cannot be {point[dim]}."
                    )
        return list(points)

    def behaviour(self) -> str | None:
        """A Python model's digest, or None if it cannot run."""
        try:
            return str(self.ask_at(self.points()[0], "behaviour")["digest"])
        except Failure:
            return None

    def _use_samples(self, point: Params) -> dict[str, int]:
        """Have the worker hold the samples for that point. Returns the sizes that they fix."""
        own, length, worker = self._own, None, self.references.worker(self._site())
        if own and own.kind == "text":
            tokens = next((x for x in self.inputs if x["name"] == "input_ids"), None)
            if tokens is None or len(tokens["shape"]) != 2:
                raise UsageError(f"{self._name} takes no text: it has no input_ids.")
            dim = tokens["shape"][1]
            length = dim if isinstance(dim, int) else point.get(dim)
            length = None if self._varying else length
        if not (self._in_use and self._in_use[0] is worker):
            self._stand_ins.clear()
        if not (self._in_use and self._in_use[:2] == (worker, length)):
            self._in_use = worker, length, self._read_samples(length)
        return self._in_use[2]

    def _read_samples(self, length: int | None) -> dict[str, int]:
        own, offer = self._own, None
        if own and own.kind == "text":
            sizes = {"length": length, "longest": self.described.get("longest")}
            texts = {"lines": own.items, "pairs": own.pairs}
            reply = self._prepared("tokenise the text for", "text", **texts, **sizes)
            offer, self._pad_id = reply["offer"], reply["pad_id"]
        elif own and own.kind == "images":
            if not any(len(each["shape"]) == 4 for each in self.inputs):
                raise UsageError(f"{self._name} takes no images.")
            offer = self._prepared("prepare the images for", "images", paths=own.items)["offer"]
        order: dict[str, Any] = {"name": self._name, "inputs": self.inputs, "offer": offer}
        files, examples = own.items if own and not offer else (), self.described.get("examples")
        doing, kind = ("use --inputs with", UsageError) if own else ("draw inputs for", JidoError)
        with self._insisting(doing, kind):
            order.update(files=files, examples=examples, varying=self._varying)
            reply = self._ask("use_samples", **order)
        self.lengths = reply["lengths"] if len(set(reply["lengths"])) > 1 else []
        return dict(reply["dims"])

    def _prepared(self, doing: str, action: str, **fields: Any) -> dict[str, Any]:
        """By the first interpreter that has the packages."""
        with self._insisting(doing, UsageError):
            for python in self._pythons[:-1]:
                with suppress(Absent):
                    return self._ask(action, python, **fields)
            return self._ask(action, self._pythons[-1], **fields)

    def batch(self, point: Params, number: int = 0) -> Handle:
        """It is on offer until the next request."""
        return dict(self.ask_at(point, "batch", number=number)["offer"])

    def check_length(self, point: Params) -> None:
        longest = self.described.get("longest")
        if longest and point.get("sequence_length", 0) > longest:
            raise Failure("skipped", context_too_short(longest, "--prompt-tokens"))

    def answers(self, point: Params, whole: bool, sibling: str | None = None) -> Answers:
        """To the first batch or, if `whole`, to as many as time and memory allow.

        `sibling` is another ONNX file that takes the same inputs.
        """
        self._use_samples(point)
        if not sibling and str(point) in self._stand_ins:
            return self._stand_ins[str(point)]
        limit_s = CHECK_LIMIT_S if self._own else _RANDOM_LIMIT_S
        try:
            return Answers(
                **self.ask_at(point, "answer", whole=whole, limit_s=limit_s, sibling=sibling)
            )
        except Failure as failure:
            raise Failure(failure.status, f"{REFERENCE_FAILED}: {failure.reason}") from failure

    def stand_in(self, point: Params, outputs: Handle, author: object) -> Answers:
        """Hold later engines against this one."""
        self.ask_at(point, "stand_in", offer=outputs)
        self._stand_ins[str(point)] = Answers(1, self.described["random"], author)
        return self._stand_ins[str(point)]

    def judge(
        self, point: Params, number: int, outputs: Handle, against: Sequence[str | None]
    ) -> list[Loss]:
        """An engine's losses over the batches up to this one, against each of those files."""
        order = {"number": number, "offer": outputs, "pooling": self.source.pooling}
        order["multi_label"] = self.described.get("multi_label", False)
        return [Loss(**x) for x in self.ask_at(point, "judge", **order, against=against)["losses"]]

    def forget_answers(self, keep: Sequence[Params]) -> None:
        self._stand_ins = {
            str(x): self._stand_ins[str(x)] for x in keep if str(x) in self._stand_ins
        }
        if self._in_use and self._in_use[0].alive:
            self._ask("forget_answers", keep=keep)

    def loader_facts(self, who: Implementation, dtype: str, point: Params) -> dict[str, Any]:
        """What a written loader must know, to take other shapes than those of that point."""
        small = {**point, **dict.fromkeys(feeds.batch_dims(self.inputs), 2)}
        small = small if (feeds.batch_size(self.inputs, point) or 0) > 2 else dict(point)
        facts = self.ask_at(small, "loader_facts")
        data = {os.path.abspath(each) for each in self._own.items} if self._own else ()
        files = (x for x in facts["files"] if not Path(x).is_relative_to(cache_folder()))
        facts["files"], facts["any_length"] = [each for each in files if each not in data], True
        facts["own_length"] = 1 in self.fixed_axes(who, str(self.source.path))
        if self.fills and BACKENDS[who.backend].reads_onnx and not self.source.is_onnx:
            stored = "fp32" if dtype == "int8" or BACKENDS[who.backend].narrows else dtype
            longest = self.described.get("longest") or point["sequence_length"]
            order = {"path": self.file_for(who, stored, point), "dtype": stored}
            try:
                # Some models count two positions that no token may have.
                reply = self.ask_at(small, "holds_for_any_length", **order, longest=longest - 2)
            except Failure:  # ONNX Runtime is absent, or cannot run this export on a CPU.
                reply = {"holds": False}
            facts["any_length"] = reply["holds"]
        return facts

    def copy_graph(self, who: Implementation, path: Path, to: Path) -> list[str]:
        """An ONNX file without its notes. Returns the names of its weights' files."""
        order = {"path": str(path), "to": str(to.absolute())}
        return list(self._ask("copy_graph", who.python, **order)["weights"])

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
        if reason := missing_provider(who):
            raise Failure("unsupported", f"{who.backend} cannot use {who.place}: {reason}")
        quantized = self.is_quantized_here(dtype)
        if quantized and who.placement.device and not backend.narrows:
            raise Failure("unsupported", "jido quantises for this engine on a CPU only")
        if quantized and self.described["dtype"] != "fp32":
            raise Failure("unsupported", "only an fp32 file can be quantised")
        path = str(self.source.path)
        if not self.source.is_onnx:
            stored = "fp32" if quantized or backend.narrows else dtype
            order = {"folder": str(cache_folder() / "onnx"), "dtype": stored}
            export = partial(self.ask_at, point, "export", **order)
            path = self._made(("export", stored, *point.items()), stored, export)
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

    def _made(self, key: object, kind: object, make: Callable[[], Mapping[str, str]]) -> str:
        """A failure holds for all of its `kind`, so that it is not waited for again."""
        if key not in self._files and kind not in self._files:
            try:
                self._files[key] = self._kept(make())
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

    def _quantize(self, who: Implementation, path: Path, point: Params) -> dict[str, Any]:
        offer = None
        if self.is_calibrated(who.backend, "int8"):
            if path == self.source.path or 0 not in self.fixed_axes(who, str(path)):
                point = {**point, **dict.fromkeys(feeds.batch_dims(self.inputs), 1)}
            offer = self.ask_at(point, "calibration")["offer"]
        on_x86 = platform.machine().lower() in ("x86_64", "amd64")
        saturates = on_x86 and "int8" not in (native_dtypes(self._cpu) or ())
        order = {"engine": BACKENDS[who.backend].engine, "folder": str(cache_folder() / "onnx")}
        given = {"onnx_path": str(path), "saturates": saturates, "offer": offer}
        return self._ask("quantize", who.python, **order, **given)

    def _inputs_of(self, path: Path, who: Implementation) -> list[Input]:
        return list(self._ask("describe", who.python, onnx_path=str(path))["inputs"])
