"""Advice on one model, with the arguments that follow from it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from jido.errors import JidoError, UsageError
from jido.harness.placement import CPU
from jido.recommend import evidence, launch, load_tests, speed
from jido.recommend.options import Setting, list_options
from jido.recommend.question import Question
from jido.recommend.subject import Subject
from jido.recommend.target import GIB, Hardware, find_room
from jido.report.units import size
from jido.schema.recommendation import Launch, ModelAdvice, Option
from jido.schema.record import Notice
from jido.schema.result import Result

# Best first. F16 is twice as slow as Q8_0, for nothing that perplexity shows.
_GOOD = ("MXFP4_MOE", "Q8_0", "Q6_K", "Q5_K_M", "Q4_K_M")
_POOR = ("Q3_K_M", "Q2_K")
_COMFORTABLE_TOKENS_PER_S = 20
_MOST_DIVERGENCE = 0.06
"""In nats a token. It is a judgement, meant to lie between a usual Q4_K_M and Q3_K_M."""
_SERVER_GPU_BYTES = 38 * GIB

_DEFAULT_CONTEXT = 4096


def _vllm_serves(option: Option) -> bool:
    return option.engine == "vllm" and option.fits and option.quantization != "mlx"


def _served(options: Sequence[Option], setting: Setting) -> tuple[Option, str] | None:
    """vLLM's batching pays on a server. For one user on a small card it only takes memory."""
    fitting = list(filter(_vllm_serves, options))
    if not fitting:
        return None
    room = setting.room
    if setting.batch == 1 and (room.unified or room.gpus[0].total < _SERVER_GPU_BYTES):
        return None
    first = next(each for each in options if each.engine == "vllm")
    why = "as published" if fitting[0] is first else f"in fp8, since {first.quantization} does not"
    copies = len(room.gpus) // len(fitting[0].devices)
    more = f" There is room for {copies} such servers." if copies > 1 else ""
    return fitting[0], f"vLLM batches requests best, and the model fits {why}.{more}"


def _slowest(option: Option) -> float:
    speed = option.speed
    return (speed.range[0] if speed.range else speed.tokens_per_s) if speed else 0.0


def _keeps_quality(option: Option) -> bool:
    if option.kl_divergence is None:
        return option.quantization in _GOOD
    return option.kl_divergence <= _MOST_DIVERGENCE


def _better_in_both(chosen: Option, options: Sequence[Option]) -> Option | None:
    """A form that is more accurate and also faster, as where the smaller one is slow to unpack."""

    def is_better(other: Option) -> bool:
        if not (other.engine == chosen.engine and other.fits and other.speed and chosen.speed):
            return False
        accurate = other.weights_bytes > chosen.weights_bytes
        if other.kl_divergence is not None and chosen.kl_divergence is not None:
            accurate = other.kl_divergence < chosen.kl_divergence
        return accurate and other.speed.tokens_per_s > chosen.speed.tokens_per_s

    return max(filter(is_better, options), key=_slowest, default=None)


def _quantized(options: Sequence[Option], setting: Setting) -> tuple[Option, str] | None:
    found = _by_table(options, setting)
    if found and (better := _better_in_both(found[0], options)):
        while best := _better_in_both(better, options):
            better = best
        return better, f"It is both faster here and more accurate than {found[0].quantization}."
    return found


def _by_table(options: Sequence[Option], setting: Setting) -> tuple[Option, str] | None:
    """The options come from the largest to the smallest."""
    fitting = [each for each in options if each.engine == "llama.cpp" and each.fits]
    known = [x for x in fitting if x.quantization in (*_GOOD, *_POOR) or x.kl_divergence]
    good = [each for each in known if _keeps_quality(each)]
    poor = [each for each in known if each not in good]
    home = "gpu" if setting.room.gpus else "cpu"
    if whole := [each for each in good if each.where == home]:
        if not any(each.speed for each in whole):
            return whole[0], "It is the most accurate quantisation that fits."
        least = _COMFORTABLE_TOKENS_PER_S
        for each in whole:
            if _slowest(each) / setting.batch >= least:
                return each, f"It is the most accurate that fits and should reach {least} tokens/s."
        why = "It is the fastest that keeps quality"
        scored = any(each.kl_divergence for each in known)
        why += " on your text." if scored else ", which falls quickly below 4 bits."
        return max(reversed(whole), key=_slowest), why
    if good and good[-1].where == "experts_on_cpu":
        return good[-1], "Experts that the GPU cannot hold stay in RAM; a token reads few of them."
    if poor and poor[0].quantization != _POOR[-1] and poor[0].where == home:
        return poor[0], "No better form fits whole. It loses some quality; a smaller model may not."
    if good:
        why = "The GPU cannot hold it, so the CPU sets the pace. A smaller model is faster."
        return good[-1], why
    if poor:
        return poor[0], "Only 3 bits or fewer fit, at a clear loss. Prefer a smaller model."
    return None


def choose(
    subject: Subject, options: Sequence[Option], setting: Setting
) -> tuple[Option | None, str]:
    asked = next((each for each in options if each.quantization == subject.quantization), None)
    if asked and asked.fits:
        whole = [each for each in options if each.where == "gpu"]
        if asked.where != "gpu" and whole:
            return asked, f"It needs the CPU's help; {whole[0].quantization} would not."
        better = _better_in_both(asked, options)
        more = f" {better.quantization} should be both faster and more accurate." if better else ""
        return asked, f"It fits as it is.{more}"
    if found := _served(options, setting) or _quantized(options, setting):
        return found[0], (f"{asked.quantization} does not fit. " if asked else "") + found[1]
    least = min(options, key=lambda option: option.memory_bytes)
    reason = f"Nothing fits: even {least.quantization} needs {size(least.memory_bytes)}."
    if least.max_context:
        reason += f" It would fit with --context {least.max_context}."
    return None, reason


@dataclass(frozen=True)
class ModelPlan:
    advice: ModelAdvice
    llama_cpp: Launch | None
    vllm: Launch | None
    notices: list[Notice]


def _context(subject: Subject, asked: int | None) -> int:
    longest = subject.geometry.max_context
    if asked and longest and asked > longest:
        raise UsageError(f"{subject.name} holds only {longest:,} tokens. Lower --context.")
    return asked or max(min(_DEFAULT_CONTEXT, longest or _DEFAULT_CONTEXT), 8)


def _notices(subject: Subject, options: Sequence[Option], setting: Setting) -> Iterator[Notice]:
    def notice(code: str, message: str) -> Notice:
        return Notice(code=code, message=message)

    model, room = subject.geometry, setting.room
    if model.counted == "roughly" and model.architecture is None and not subject.weights:
        message = "Its layers and KV heads are a typical model's. Give a config.json to be sure."
        yield notice("typical_model", message)
    elif model.counted == "roughly":
        message = "Its image and sound encoders were not counted. Give its folder of safetensors."
        yield notice("rough_count", message)
    if subject.quantization and all(o.quantization != subject.quantization for o in options):
        yield notice("unknown_quantization", f"The size of {subject.quantization} is not known.")
    if model.quantization == "mlx":
        message = "vLLM does not load MLX's weights. Serve them with mlx-lm, or name the original."
        yield notice("mlx_weights", message)
    target = setting.target
    if (
        subject.needs_bf16_in_vllm
        and target.runs_vllm
        and "bf16" not in target.native_dtypes
        and subject.quantization is None
    ):
        message = (
            "This GPU lacks bfloat16, and vLLM refuses float16 for this model: it needs float32."
        )
        yield notice("no_float16", message)
    if room.unread:
        yield notice("assumed_idle", "Free memory was not read, so the machine is taken as idle.")
    if setting.target.gpus and not room.gpus:
        message = "The GPU's memory is unknown, so this is for the CPU. Give it with --memory."
        yield notice("unknown_memory", message)
    if setting.target.kind == "metal" and any(each.where == "cpu" for each in options):
        message = (
            "macOS keeps part of the memory from the GPU; sysctl iogpu.wired_limit_mb sets it."
        )
        yield notice("wired_limit", message)
    used = {device for each in options for device in each.devices}
    if setting.target.kind == "rocm" and len(used - {"cpu"}) < len(setting.target.gpus) > 1:
        yield notice("rocm_order", "ROCm may number the GPUs otherwise; check HIP_VISIBLE_DEVICES.")


def setting_of(
    target: Hardware,
    results: Sequence[Result],
    memory_bytes: int | None,
    dtype: str,
    context: int,
    batch: int,
    kv_bits: int,
) -> Setting:
    machine, room = target.scan.machine, find_room(target, memory_bytes)
    if not (memory_bytes or machine.memory_bytes or (room.gpus and not room.unified)):
        raise JidoError("this machine's memory is unknown. Give it with --memory.")
    paces = {
        place.id: speed.pace_of(place, machine.cpu, evidence.rows_on(place, results, target.scan))
        for place in (*target.gpus, CPU)
    }
    tests = [each for each in results if each.load]
    return Setting(target, room, paces, dtype, context, batch, kv_bits, tests)


def plan_model(
    question: Question, target: Hardware, results: Sequence[Result], dtype: str, threads: int
) -> ModelPlan:
    subject = question.subject
    assert subject
    context = _context(subject, question.context)
    sizes = context, question.batch, question.kv_bits
    setting = setting_of(target, results, question.memory_bytes, dtype, *sizes)
    room = setting.room
    options = list_options(subject, setting)
    chosen, reason = choose(subject, options, setting)
    ggufs = [each for each in options if each.engine == "llama.cpp"]
    gguf = choose(subject, ggufs, setting)[0]
    served = next(filter(_vllm_serves, options), None)
    launches = {
        "llama.cpp": launch.llama_cpp(subject, gguf, setting, threads) if gguf else None,
        "vllm": launch.vllm(subject, served, setting) if served else None,
    }
    own = launches[chosen.engine] if chosen else None
    advice = ModelAdvice(
        name=subject.name,
        geometry=subject.geometry,
        context=context,
        batch=question.batch,
        kv_bits=question.kv_bits,
        free_bytes={**{pool.place.id: pool.free for pool in room.gpus}, "cpu": room.host},
        options=options,
        choice=chosen,
        reason=reason,
        check=launch.check(subject, chosen, setting, own, threads) if chosen and own else None,
        load=launch.load_check(subject, chosen, setting) if chosen and own else None,
        served=load_tests.served(results, subject.geometry),
    )
    notices = list(_notices(subject, options, setting))
    return ModelPlan(advice, launches["llama.cpp"], launches["vllm"], notices)
