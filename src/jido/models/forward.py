"""One forward pass of a model on one engine: load it, check its answers, and time its blocks."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from time import perf_counter
from typing import Any

from jido.backends.padding import BUCKETS, DYNAMIC, Padding, buckets_for
from jido.harness.cases import Observed, build_case
from jido.harness.implementation import Implementation
from jido.harness.process import Failure, Worker
from jido.harness.sampler import CPU_RHYTHM, DEVICE_RHYTHM, Sampler
from jido.models.engine import LOAD_LIMIT_S, Absent, ModelEngine, Params
from jido.models.original import CHECK_LIMIT_S, Answers, Original
from jido.ops.check import Judgement
from jido.schema.machine import Machine
from jido.schema.model import Quality
from jido.schema.record import Notice
from jido.schema.result import Case
from jido.schema.tuning import DEFAULT_MIN_AGREEMENT
from jido.timing.blocks import Block
from jido.wire import Message
from jido.worker import feeds
from jido.worker.buffers import Handle
from jido.worker.deviation import Loss, tolerance

_ALLOWANCE_S = 1.5
_LARGE_ERROR = 0.25
_UNRELATED_ERROR = 0.9
# The fewest in a cycle. A large batch nearly always holds a long text, so its calls vary little.
_CYCLE_TEXTS, _CYCLE_CALLS = 12, 3
_REBUILDING_PROVIDERS = ("tensorrt", "nvtensorrtrtx", "migraphx", "coreml", "qnn")
_NO_REFERENCE = Notice(
    code="unchecked",
    message="ONNX Runtime gave no reference, so other engines are held against this unchecked one.",
)
_RANDOM = Notice(
    code="unchecked",
    message="The model draws random numbers, so no two answers agree. Only their shapes, and that "
    "they are finite, were checked.",
)
_NO_ORIGINAL = Notice(
    code="no_original",
    message="This file is quantised, and its loss is unknown: it was checked against itself only. "
    "Name the full-precision file as well, or keep it beside this one.",
)
_ONE_LENGTH = Notice(
    code="one_length",
    message="It exports for one length only, so every text is padded to the longest.",
)
_RANDOM_CALIBRATION = Notice(
    code="random_calibration",
    message="Its int8 ranges come from random inputs, so it may answer real ones badly. Give your "
    "own data with --inputs.",
)


def needs_fixed_shapes(who: Implementation) -> bool | None:
    """None for an engine and mode that take any shape, and may be faster for a fixed one."""
    techniques = who.backend_mode.split("+") if who.backend == "pytorch" else []
    builds = who.backend == "tensorrt" or who.provider in _REBUILDING_PROVIDERS
    if builds or "graph" in techniques or who.placement.kind == "npu":
        return True
    return None if who.backend == "openvino" or "compiled" in techniques else False


def paddings(original: Original, who: Implementation) -> list[str | None]:
    """The ways in which that engine and mode take the user's lengths, the likeliest first.

    It is [None] where all the samples have one length. Call it after `original.points()`.
    """
    if not original.lengths:
        return [None]
    fixed = needs_fixed_shapes(who)
    return [DYNAMIC, BUCKETS] if fixed is None else [BUCKETS if fixed else DYNAMIC]


def named_case(
    original: Original,
    engine: ModelEngine,
    point: Params,
    streams: int | None = None,
    padding: str | None = None,
) -> Case:
    params: dict[str, Any] = dict(point)
    if padding := padding or paddings(original, engine.who)[0]:
        lengths, tokens = original.lengths, original.fills
        for each in (x for x in original.inputs if x["name"] in tokens):
            params.pop(each["shape"][1], None)
        params.update(min_tokens=min(lengths), mean_tokens=round(fmean(lengths)))
        params.update(max_tokens=max(lengths), padding=padding)
    case = engine.named_case("infer", {**params, "streams": streams} if streams else params)
    case.samples_per_call = feeds.batch_size(original.inputs, point)
    return case


@dataclass(eq=False)
class Forward:
    """A variant of the model at one point, in one or more workers."""

    original: Original
    engine: ModelEngine
    point: Params
    found: Observed
    streams: int | None = None
    """None outside `jido tune`."""
    padding: str | None = None
    """One of `paddings`, and by default the first."""
    workers: Sequence[Worker] = ()
    path: str = ""
    config: dict[str, Any] | None = None
    """What the engine was told, where it takes its settings as a table."""
    per_call_s: float = 0.0
    """The mean over its lengths, where they vary."""
    padded: Padding = field(default_factory=Padding)
    """What `padding` comes to for these texts, once its file is made."""
    _has_one_length: bool = False

    def __post_init__(self) -> None:
        self.padding = self.padding or paddings(self.original, self.engine.who)[0]

    @property
    def batch(self) -> int | None:
        return feeds.batch_size(self.original.inputs, self.point)

    def named_case(self) -> Case:
        return named_case(self.original, self.engine, self.point, self.streams, self.padding)

    @property
    def _key(self) -> str:
        """Outside a search, each point replaces the last."""
        return self.named_case().case_id if self.streams else ""

    @property
    def _author(self) -> tuple[str, str]:
        """An engine that agrees with itself in another process has shown nothing."""
        return self.engine.who.label, self.engine.dtype

    @property
    def variant(self) -> dict[str, object]:
        """The fields of a worker's `ModelVariant`."""
        engine = self.engine
        how = {"dtype": engine.dtype, "threads": engine.threads, "mode": engine.who.backend_mode}
        return {"path": self.path, "streams": self.streams or 1, **how}

    def make_file(self) -> None:
        """Before its workers start, so that what cannot be exported costs none."""
        self.original.check_length(self.point)
        self.path = self.original.file_for(self.engine.who, self.engine.dtype, self.point)
        if self.padding:
            self.padded = self._padded()

    def _padded(self) -> Padding:
        original, buckets = self.original, list[int]()
        longest = max(original.lengths)
        if 1 in original.fixed_axes(self.engine.who, self.path):
            buckets, self._has_one_length = [longest], True
        elif self.padding == BUCKETS:
            buckets = buckets_for(original.batch_lengths(self.point), longest)
        return Padding(original.fills, buckets, original.token_axes(self.point) if buckets else {})

    def bind(self, workers: Sequence[Worker], whole: bool = True) -> None:
        """Unless `whole`, one batch is checked and not all the samples."""
        engine, found, self.workers = self.engine, self.found, workers
        for number, worker in enumerate(workers):
            order: dict[str, object] = {"key": self._key, "variant": self.variant}
            if self.padding:
                order.update(texts=self.original.texts(self.point), padding=vars(self.padded))
            else:
                order["feeds"] = self.original.batch(self.point)
            reply = worker.ask(Message("bind", order), LOAD_LIMIT_S).fields
            if "absent" in reply:
                raise Absent.of(reply["absent"])
            found.peak_bytes, self.per_call_s = reply["peak_bytes"], reply["per_call_s"]
            self.config = reply["facts"].get("config")
            engine.note_facts(found, reply["facts"])
            if not number:
                found.compile_s = (found.compile_s or 0.0) + reply["load_s"]
            self._check(worker, whole and not number, keep=not number)

    def check(self) -> None:
        """On all the samples, after a `bind` that was not whole."""
        self.found.notices[:] = [x for x in self.found.notices if x.code == "one_length"]
        self._check(self.workers[0], whole=True, keep=True)

    def cases(self, sampler: Sampler | None, machine: Machine, **facts: Any) -> list[Case]:
        """Its one case, from a closed sampler. `facts` are those of a `Timing`."""
        timing = sampler.timing(None, **facts) if sampler else None
        return [build_case(self.named_case(), self.found, machine, timing)]

    def release(self) -> None:
        for worker in (each for each in self.workers if each.alive):
            with self.found.failing_alone():
                worker.ask(Message("drop", {"key": self._key}), LOAD_LIMIT_S)
        self.workers = ()

    def _answer(self, worker: Worker, number: int) -> Handle:
        order = {"key": self._key, "feeds": self.original.batch(self.point, number)}
        return dict(self.engine.ask(worker, Message("answer", order)).fields["offer"])

    def _answers(self, worker: Worker, whole: bool) -> dict[str | None, Answers]:
        """What it must agree with and then, by its path, those of a more precise file."""
        original, source = self.original, self.original.source
        try:
            found: dict[str | None, Answers] = {None: original.answers(self.point, whole)}
        except Failure:
            if not source.is_onnx:
                raise
            # An engine that shares the fault will meet it, and report it.
            found = {None: original.stand_in(self.point, self._answer(worker, 0), self._author)}
        if sibling := source.original and str(source.original):
            with suppress(Failure):
                found[sibling] = original.answers(self.point, whole, sibling)
        return found

    def _losses(self, worker: Worker, against: Sequence[str | None], batches: int) -> list[Loss]:
        began_s = perf_counter()
        for number in range(batches):
            losses = self.original.judge(self.point, number, self._answer(worker, number), against)
            if losses[0].fault or perf_counter() - began_s > CHECK_LIMIT_S:
                break
        return losses

    def _check(self, worker: Worker, whole: bool, keep: bool) -> None:
        original, found, dtype = self.original, self.found, self.engine.dtype
        found.notices += [_ONE_LENGTH] if keep and self._has_one_length else []
        answers = self._answers(worker, whole)
        own, sibling = answers[None], list(answers)[-1]
        if own.author == self._author:
            found.notices += [_NO_REFERENCE] if keep else []
            return
        batches = min(each.batches for each in answers.values()) if whole else 1
        losses = self._losses(worker, list(answers), batches)
        judgement = losses[0].judgement(dtype, tolerance(dtype, original.is_quantized_here(dtype)))
        if fault := losses[0].fault if own.random else judgement.fault:
            found.judgement = None if own.random else judgement
            raise Failure("incorrect", fault)
        if keep and own.random:
            found.notices.append(_RANDOM)
        elif keep:
            self._note_loss(losses[-1], sibling)

    def _note_loss(self, loss: Loss, sibling: str | None) -> None:
        original, found, dtype = self.original, self.found, self.engine.dtype
        facts = original.source.facts
        # So far away, the file that was taken for its original is another model.
        unknown = loss.relative > _UNRELATED_ERROR if sibling else facts.quantization
        if unknown or loss.fault:
            found.notices.append(_NO_ORIGINAL)
            return
        found.judgement = Judgement(loss.relative, loss.max_abs)
        found.quality = Quality(
            against=Path(sibling).name if sibling else facts.name,
            inputs=original.input_kind,
            samples=loss.samples,
            cosine=loss.cosine,
            top1_agreement=loss.top1_agreement,
            order_agreement=loss.order_agreement,
            unmeasured_error=loss.unmeasured_error,
        )
        if loss.relative > _LARGE_ERROR:
            message = (
                f"Its outputs are {loss.relative:.0%} away from the original's. Test your task."
            )
            found.notices.append(Notice(code="large_error", message=message))
        agreed = found.quality.agreement
        if (
            original.input_kind != "random"
            and agreed is not None
            and agreed < DEFAULT_MIN_AGREEMENT
        ):
            message = (
                f"Only {agreed:.1%} of its predictions on your samples are the original's, "
                "whatever its error says. Test its accuracy."
            )
            found.notices.append(Notice(code="low_agreement", message=message))
        if original.input_kind == "random" and original.is_calibrated(
            self.engine.who.backend, dtype
        ):
            found.notices.append(_RANDOM_CALIBRATION)

    def sampler(self, **plan: Any) -> Sampler:
        """A new series of its blocks. `plan` has `Sampler`'s fields."""
        engine, found = self.engine, self.found

        def time_block(process: int, samples: int, calls: int, settle_s: float) -> Block | None:
            order = {"key": self._key, "samples": samples, "calls": calls, "settle_s": settle_s}
            order["cycle"] = sampler.cycle
            with found.failing_alone():
                reply = engine.ask(self.workers[process], Message("time_block", order))
                return Block(**reply.fields)
            return None

        usual = {
            "limit_s": engine.settings.timeout_s,
            "iterations": engine.options.repeats,
            "allowance_s": _ALLOWANCE_S,
            "rhythm": DEVICE_RHYTHM if engine.who.placement.device else CPU_RHYTHM,
            "cycle": max(_CYCLE_TEXTS // (self.batch or 1), _CYCLE_CALLS) if self.padding else 1,
        }
        sampler = Sampler(time_block, self.per_call_s, len(self.workers), **{**usual, **plan})
        return sampler
