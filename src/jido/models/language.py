"""A language model at one prompt length and batch size."""

from dataclasses import replace
from typing import Any

from jido.harness.cases import Observed
from jido.harness.group import WorkerGroup
from jido.harness.process import Failure
from jido.harness.sampler import Sampler
from jido.models.engine import LOAD_LIMIT_S, ModelEngine, Params
from jido.schema.model import ModelSettings
from jido.schema.record import Notice
from jido.timing.blocks import Block
from jido.wire import Message
from jido.wording import context_too_short

OPS = ("prompt", "generate")
DEFAULT_PROMPT_TOKENS = (128, 512)
DEFAULT_NEW_TOKENS = 32
DEFAULT_REPEATS = 5

_SOME_TOKENS = 256
# The machine's flag for each instruction set that matters most to llama.cpp.
_VECTOR_FLAGS = {"avx2": "avx2", "dotprod": "asimddp"}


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


def with_room(engine: ModelEngine) -> ModelEngine:
    """Sized for the largest of the points that the model's context holds."""
    longest = _longest(engine)
    fitting = [each for each in points(engine.options) if not longest or _tokens(each) <= longest]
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


def make_ready(
    engine: ModelEngine,
    found: Observed,
    workers: WorkerGroup[ModelEngine],
    point: Params,
    known: dict[object, list[int]],
    prompts: dict[str, Any] | None = None,
) -> None:
    """`known` keeps each model's first answer at each point, for the later engines to match.

    `prompts` are the inputs of an encoder. A causal model gets random tokens.
    """
    worker, size = workers.worker(engine), tuple(point.values())
    engine.ask(worker, Message("prompt", {"feeds": prompts or random_prompts(engine, point)}))
    request = Message("generate", {"steps": point["new_tokens"]})
    repeats, processes = engine.options.repeats or DEFAULT_REPEATS, 1
    if engine.backend.process_per_pass:
        processes = repeats
        found.notices += _held_back(engine, workers.facts[engine].get("cpu_features"))
    else:
        likeliest = engine.ask(worker, request).fields["likeliest"]
        if not set(known.setdefault((engine.source, *size), likeliest)) & set(likeliest):
            reason = "its five likeliest first tokens are all other than the first engine's"
            raise Failure("incorrect", reason)

    def time_block(process: int, samples: int, calls: int, settle_s: float) -> Block | None:
        with found.failing_alone():
            replies = [engine.ask(worker, request).fields for _ in range(samples)]
            workers.ended_cpu_s += sum(reply["child_cpu_s"] for reply in replies)
            peaks = [found.peak_bytes, *(reply["peak_bytes"] for reply in replies)]
            found.peak_bytes = max(filter(None, peaks), default=None)
            engine.note_facts(found, replies[0]["facts"])
            prompts_s = [max(reply["prompt_s"], 1e-9) for reply in replies]
            steps_s = [max(reply["step_s"], 1e-9) for reply in replies]
            return Block(prompts_s, None, token_samples_s=steps_s)
        return None

    found.sampler = Sampler(time_block, 1.0, processes, LOAD_LIMIT_S, repeats)


def _held_back(engine: ModelEngine, built: list[str] | None) -> list[Notice]:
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
