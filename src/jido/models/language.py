"""A text generator at one prompt length and batch size: load it, check it, and time its passes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from jido.harness.cases import Observed, build_case
from jido.harness.process import Failure, Worker
from jido.harness.sampler import Rhythm, Sampler
from jido.models.engine import LOAD_LIMIT_S, ModelEngine, Params
from jido.models.original import Original
from jido.schema.machine import Machine
from jido.schema.model import ModelSettings
from jido.schema.record import Notice
from jido.schema.result import Case
from jido.timing.blocks import Block
from jido.wire import Message
from jido.wording import context_too_short
from jido.worker.deviation import Loss, tolerance

OPS = ("prompt", "generate")
DEFAULT_PROMPT_TOKENS = (128, 512)
DEFAULT_NEW_TOKENS = 32
DEFAULT_REPEATS = 5

_SOME_TOKENS = 256
# The machine's flag for each instruction set that matters most to llama.cpp.
_VECTOR_FLAGS = {"avx2": "avx2", "dotprod": "asimddp"}
_ONE_PASS = Rhythm(0.0, (0.0, 0.0), 1, batches_calls=False)
# Rounding in 16 bits grows with a model's depth, so no one limit both passes a deep model and
# catches a stale cache in a shallow one. A row may err by this many times what eager does.
_TIMES_EAGER = 3
_LEAST_OF_TOLERANCE, _LARGE_ERROR, _MOST_ERROR = 0.1, 0.25, 0.5

Likeliest = dict[tuple[object, str], list[list[int]]]
"""By model and point, and by engine, the best candidates for each token."""


def points(settings: ModelSettings) -> list[Params]:
    steps = settings.new_tokens or DEFAULT_NEW_TOKENS
    return [
        {"prompt_tokens": length, "batch": batch, "new_tokens": steps}
        for length in settings.prompt_tokens or DEFAULT_PROMPT_TOKENS
        for batch in settings.batch or [1]
    ]


def params(engine: ModelEngine, point: Params) -> Params:
    """An encoder's point has only the sizes of its inputs."""
    return {**point, "new_tokens": engine.options.new_tokens or DEFAULT_NEW_TOKENS}


def _tokens(point: Params) -> int:
    return point["prompt_tokens"] + point["new_tokens"] + 1


def _longest(engine: ModelEngine) -> int | None:
    geometry = engine.source.facts.geometry
    return geometry.max_context if geometry else None


def with_room(engine: ModelEngine, among: Sequence[Params] = ()) -> ModelEngine:
    """Sized for the largest of the points that the model's context holds."""
    longest = _longest(engine)
    fitting = [
        each for each in among or points(engine.options) if not longest or _tokens(each) <= longest
    ]
    return replace(
        engine,
        most_tokens=max(map(_tokens, fitting), default=0),
        most_sequences=max((each["batch"] for each in fitting), default=0),
    )


def check_context(engine: ModelEngine, point: Params) -> None:
    if _tokens(point) > engine.most_tokens:
        raise Failure(
            "skipped", context_too_short(_longest(engine) or 0, "--prompt-tokens or --new-tokens")
        )


def random_prompts(engine: ModelEngine, point: Params) -> dict[str, Any]:
    """What an engine's worker draws them by."""
    shape, below = (point["batch"], point["prompt_tokens"]), engine.source.vocabulary
    return {"shape": shape, "below": below or _SOME_TOKENS}


@dataclass(eq=False)
class Generation:
    """A variant of a text generator at one point. It is used as a `Forward` is."""

    engine: ModelEngine
    point: Params
    found: Observed
    original: Original | None = None
    """It has the inputs of an encoder. A causal model gets random tokens."""
    known: Likeliest = field(default_factory=dict)
    """Shared by the engines of a run, so that one without logits can be checked."""
    count_cpu_s: Callable[[float], object] = lambda seconds: None
    """Takes the CPU time of the programs that a pass ran, so that it is not another's."""
    workers: Sequence[Worker] = ()
    per_call_s: float = 1.0
    """Of a whole pass: the prompt and all its steps."""

    @property
    def batch(self) -> int | None:
        return self.point.get("batch")

    def named_cases(self) -> list[Case]:
        return [self.engine.named_case(op, params(self.engine, self.point)) for op in OPS]

    def _request(self, kind: str, **fields: Any) -> Message:
        return Message(kind, {"key": self.named_cases()[0].case_id, **fields})

    def make_file(self) -> None:
        """There is none to make. A point that the model cannot hold costs no worker."""
        if self.original:
            self.original.check_length(self.point)
        else:
            check_context(self.engine, self.point)

    def bind(self, workers: Sequence[Worker], whole: bool = True) -> None:
        """It has one batch, so the check is the same whether `whole` or not."""
        engine, found, point, self.workers = self.engine, self.found, self.point, workers
        how = {
            "dtype": engine.dtype,
            "threads": engine.threads,
            "mode": engine.who.variant or "eager",
        }
        order = {"variant": {"path": "", **how}, "steps": params(engine, point)["new_tokens"]}
        for number, worker in enumerate(workers):
            feeds = self.original.batch(point) if self.original else random_prompts(engine, point)
            reply = worker.ask(self._request("prompt", feeds=feeds, **order), LOAD_LIMIT_S).fields
            engine.note_facts(found, reply["facts"])
            notices = self._check(worker)
            if not number:
                found.compile_s = (found.compile_s or 0.0) + reply["load_s"]
                found.notices += notices

    def release(self) -> None:
        for worker in (each for each in self.workers if each.alive):
            with self.found.failing_alone():
                worker.ask(self._request("drop_prompt"), LOAD_LIMIT_S)
        self.workers = ()

    def _check(self, worker: Worker) -> list[Notice]:
        engine = self.engine
        if engine.backend.process_per_pass:
            cause = "llama.cpp's benchmarks show no output. --quality TEXT checks a file"
            return [] if self.found.quality else [_unchecked(cause)]
        warmed = engine.ask(worker, self._request("likeliest")).fields
        self.per_call_s, own = warmed["pass_s"], warmed["likeliest"]
        checked = worker.ask(self._request("check_logits"), LOAD_LIMIT_S).fields
        notices = (
            self._judge(Loss(**checked["loss"]), checked["usual"]) if "loss" in checked else []
        )
        key = engine.source, *params(engine, self.point).values()
        # An engine that agrees with itself in another dtype or process has shown nothing.
        others = [x for (at, by), x in self.known.items() if at == key and by != engine.who.label]
        if "unchecked" in checked:
            if others:
                _hold_to_likeliest(own, others[0])
            else:
                notices = [_unchecked(f"{checked['unchecked']}, and no other engine ran before it")]
        self.known.setdefault((key, engine.who.label), own)
        return notices

    def _judge(self, loss: Loss, usual: float | None) -> list[Notice]:
        """`usual` is the error of a plain eager pass in the same 16 bits."""
        dtype, geometry = self.engine.dtype, self.engine.source.facts.geometry
        most = tolerance(dtype, quantized_by_jido=False)
        if usual:
            # Rounding can choose another expert for a token in one pass, and not in the other.
            least = most if geometry and geometry.experts else _LEAST_OF_TOLERANCE * most
            most = min(max(_TIMES_EAGER * usual, least), _MOST_ERROR)
        self.found.judgement = judgement = loss.judgement(dtype, most)
        if judgement.fault:
            eager = f", given eager's own {usual:.1e}" if usual and not loss.fault else ""
            raise Failure("incorrect", f"{judgement.fault}{eager}")
        message = f"Its logits are {loss.relative:.0%} away from fp32's. Try a wider --dtype."
        return [Notice(code="large_error", message=message)] * (loss.relative > _LARGE_ERROR)

    def sampler(self, **plan: Any) -> Sampler:
        """A new series of its passes. `plan` has `Sampler`'s fields.

        Its `rounds` are the times to the first token, and `token_samples_s` those of a later one.
        """
        engine, found, request = self.engine, self.found, self._request("generate")

        def time_block(process: int, samples: int, calls: int, settle_s: float) -> Block | None:
            with found.failing_alone():
                worker = self.workers[process % len(self.workers)]
                replies = [engine.ask(worker, request).fields for _ in range(samples)]
                self.count_cpu_s(sum(reply["child_cpu_s"] for reply in replies))
                peaks = [found.peak_bytes, *(reply["peak_bytes"] for reply in replies)]
                found.peak_bytes = max(filter(None, peaks), default=None)
                engine.note_facts(found, replies[0]["facts"])
                prompts_s = [max(reply["prompt_s"], 1e-9) for reply in replies]
                steps_s = [max(reply["step_s"], 1e-9) for reply in replies]
                return Block(prompts_s, None, token_samples_s=steps_s)
            return None

        repeats = engine.options.repeats or DEFAULT_REPEATS
        plan = {"limit_s": LOAD_LIMIT_S, "iterations": repeats, "rhythm": _ONE_PASS, **plan}
        processes = repeats if engine.backend.process_per_pass else len(self.workers)
        return Sampler(time_block, self.per_call_s, processes, **plan)

    def cases(self, sampler: Sampler | None, machine: Machine, **facts: Any) -> list[Case]:
        """Its prompt's and its steps', from a closed sampler. `facts` are those of a `Timing`."""
        series = None, sampler.token_samples_s if sampler else None
        return [
            build_case(
                named, self.found, machine, sampler.timing(own, **facts) if sampler else None
            )
            for named, own in zip(self.named_cases(), series, strict=True)
        ]


def _unchecked(cause: str) -> Notice:
    return Notice(code="unchecked", message=f"Nothing checked its answers: {cause}.")


def _hold_to_likeliest(own: list[list[int]], other: list[list[int]]) -> None:
    """Token by token, until a near tie sends the two engines different ways."""
    for number, (ours, theirs) in enumerate(zip(own, other, strict=True), start=1):
        if not set(ours) & set(theirs):
            reason = f"its five likeliest for token {number} are all other than the first engine's"
            raise Failure("incorrect", reason)
        if ours[0] != theirs[0]:
            return


def held_back(engine: ModelEngine, built: list[str] | None) -> list[Notice]:
    if built is None or engine.who.placement.device:
        return []
    return [
        Notice(
            code="slow_build",
            message=f"This llama.cpp was built without {name.upper()}, which this CPU has, and may "
            "be up to 20 times slower for it. Build it here, with -DGGML_NATIVE=ON.",
        )
        for name, flag in _VECTOR_FLAGS.items()
        if flag in engine.cpu.flags and name not in built
    ]
