"""What `jido recommend` answers."""

import shlex
from collections.abc import Iterator, Sequence

from jido.report.document import Block, Cell, Document, Fact, Facts, Note, Section, Table, Tone
from jido.report.documents import parts
from jido.report.documents.models import error_text
from jido.report.units import MISSING, count, duration, ratio, size, three_digits
from jido.schema.recommendation import (
    Citation,
    KernelPick,
    ModelAdvice,
    ModelPick,
    Option,
    Pick,
    Recommendation,
    Speed,
)

_TONES: dict[str, Tone] = {"estimate": "warn", "predicted": "", "measured": "good"}
_FAILURES = {"incorrect": "wrong answers", "out_of_memory": "ran out of memory"}


class _Sources:
    """Numbers the cited files."""

    def __init__(self) -> None:
        self._cases: dict[str, set[str]] = {}

    def mark(self, citations: Sequence[Citation]) -> str:
        names = [each.file or f"run {each.run_id}" for each in citations]
        for name, each in zip(names, citations, strict=True):
            self._cases.setdefault(name, set()).update(each.case_ids)
        return "".join(f" [{list(self._cases).index(name) + 1}]" for name in names)

    def facts(self) -> Facts:
        cited = [f"{name}, {count(len(cases), 'case')}" for name, cases in self._cases.items()]
        pairs = [(f"Source [{number}]", text) for number, text in enumerate(cited, start=1)]
        return Facts(pairs, commands=True)


def _error(pick: Pick) -> str:
    return MISSING if pick.relative_error is None else f"{pick.relative_error:.1e}"


def _pick(pick: Pick, sources: _Sources) -> Cell:
    names = " = ".join([pick.value or "none", *pick.tied])
    doubt = ", inconclusive" if pick.inconclusive else ", a tie" if pick.tied else ""
    reason = pick.reason
    if pick.relative_error is not None:
        reason += f" Error against float64: up to {_error(pick)}."
    basis = f"{pick.basis}{doubt}{sources.mark(pick.citations)}"
    return Cell(f"{names} ({basis})", "warn" if pick.inconclusive else _TONES[pick.basis], reason)


def _kernels(kernels: Sequence[KernelPick], sources: _Sources) -> Iterator[Section]:
    if kernels[0].shape:
        for pick in kernels:
            time = f": {duration(pick.time_s)}" if pick.time_s else ""
            facts = Facts([("Backend", _pick(pick, sources))])
            yield Section(f"{pick.op} {pick.shape} {pick.dtype}{time}", [facts])
        return
    marks = sources.mark(list({c.run_id: c for k in kernels for c in k.citations}.values()))
    rows = []
    for pick in kernels:
        sources.mark(pick.citations)
        lead = ratio(pick.lead) if pick.lead else MISSING
        others = parts.not_slower(pick.tied, pick.inconclusive)
        rows.append(
            [pick.op, pick.dtype, pick.value or "none", lead, _error(pick), "; ".join(others)]
        )
    table = Table(["op", "dtype", "backend", "lead", "error", "others"], rows, "<<<>><")
    yield Section(f"Fastest by operation (measured{marks})", [table])


def _measured_models(picks: Sequence[ModelPick], sources: _Sources) -> Section:
    pairs: list[Fact] = []
    for pick in picks:
        cell = _pick(pick, sources)
        rate = f" Up to {three_digits(pick.samples_per_s)} samples/s." if pick.samples_per_s else ""
        error = "unknown" if pick.error is None else f"up to {error_text(pick.error)}"
        note = f"{cell.note}{rate} Error against the original: {error}."
        pairs.append((pick.dtype, Cell(f"{pick.model}: {cell.text}", cell.tone, note)))
    return Section("Your models", [Facts(pairs)])


def _rate(value: float) -> str:
    """Two digits: more would claim what an estimate does not know."""
    return f"{float(f'{value:.2g}'):,g}" if value < 1e5 else f"{value:.1e}"


def _span(speed: Speed | None) -> str:
    if speed is None:
        return MISSING
    return "-".join(dict.fromkeys(map(_rate, speed.range or [speed.tokens_per_s])))


def _where(option: Option, layers: int) -> str:
    gpus = option.devices[0] if len(option.devices) == 1 else f"{len(option.devices)} GPUs"
    if option.where == "layers_on_cpu":
        return f"{layers + 1 - sum(option.layers_by_gpu)} layers on cpu"
    if option.where == "experts_on_cpu":
        return "experts on cpu"
    return gpus if option.fits else _FAILURES.get(option.failed or "", "does not fit")


def _billions(parameters: int) -> str:
    return f"{parameters / 1e9:.1f}B" if parameters >= 1e9 else f"{parameters / 1e6:.3g}M"


def _options(model: ModelAdvice) -> Table:
    rows = []
    for each in model.options:
        chosen = each == model.choice
        tone: Tone = "good" if chosen else "" if each.fits else "dim"
        texts = ["*" if chosen else "", each.engine, each.quantization, size(each.memory_bytes)]
        texts += [_where(each, model.geometry.layers), _span(each.speed)]
        basis = Cell(each.speed.basis, _TONES[each.speed.basis]) if each.speed else Cell("")
        divergence = "" if each.kl_divergence is None else f"{each.kl_divergence:.2g}"
        rows.append([*(Cell(text, tone) for text in texts), basis, Cell(divergence, tone)])
    header = ["", "engine", "weights", "memory", "where", "tokens/s", "", "KL"]
    return Table(header, rows, "<<<><><>").without_empty_columns()


def _choice(choice: Option, sources: _Sources) -> Iterator[Fact]:
    memory = f"{size(choice.memory_bytes)} ({choice.memory_basis}). Weights "
    memory += f"{size(choice.weights_bytes)}, KV cache {size(choice.kv_cache_bytes)}."
    if choice.host_bytes:
        memory += f" {size(choice.host_bytes)} of it is in RAM."
    elif choice.max_context:
        memory += f" Up to {choice.max_context:,} tokens of context fit on this machine."
    yield "Memory", memory
    if choice.quality:
        yield "Quality", choice.quality
    if speed := choice.speed:
        text = f"{_rate(speed.tokens_per_s)} tokens/s with the context full"
        if speed.prompt_tokens_per_s:
            text += f", {_rate(speed.prompt_tokens_per_s)} for the prompt"
        yield "Speed", f"{text} ({speed.basis}{sources.mark(speed.citations)}). {speed.reason}"
    else:
        yield "Speed", "Unknown, as this device's bandwidth is."


def _free(model: ModelAdvice) -> str:
    gpus = {device: size(free) for device, free in model.free_bytes.items() if device != "cpu"}
    each = [f"{device} {free}" for device, free in gpus.items()]
    if len(gpus) > 1 and len(set(gpus.values())) == 1:
        each = [f"{len(gpus)} GPUs with {min(gpus.values())} each"]
    return ", ".join([*each, f"RAM {size(model.free_bytes['cpu'])}"])


def _commands(*pairs: tuple[str, str | None]) -> Facts:
    return Facts([(name, text) for name, text in pairs if text], commands=True)


def _model(answer: Recommendation, model: ModelAdvice, sources: _Sources) -> Section:
    shape = model.geometry
    active = f" ({_billions(shape.active_parameters)} active)" if shape.experts else ""
    title = f"{model.name}: {_billions(shape.parameters)} parameters{active}, "
    title += f"context {model.context:,}, batch {model.batch}"
    blocks: list[Block] = [Facts([("Free", _free(model))]), _options(model)]
    if model.served:
        blocks.append(Facts([("Served", _pick(pick, sources)) for pick in model.served]))
    if (choice := model.choice) is None:
        return Section(title, [*blocks, Facts([("Run", model.reason)])])
    run = f"{choice.quantization} on {choice.engine}. {model.reason}"
    blocks.append(Facts([("Run", run), *_choice(choice, sources)]))
    if launch := answer.settings.vllm if choice.engine == "vllm" else answer.settings.llama_cpp:
        variables = " ".join(f"{name}={value}" for name, value in launch.variables.items())
        arguments = shlex.join(launch.arguments)
        blocks.append(_commands(("Arguments", arguments), ("Environment", variables)))
    return Section(title, [*blocks, _commands(("Check", model.check))])


def document(answer: Recommendation) -> Document:
    sources = _Sources()
    name = f" ({answer.device_name})" if answer.device_name else ""
    picks = {"Dtype": answer.dtype, "Threads": answer.threads, "Attention": answer.attention}
    first: list[Block] = [
        Facts([("Backend", _pick(answer.backend, sources))]),
        _commands(("Install", answer.install)),
        Facts([(label, _pick(pick, sources)) for label, pick in picks.items()]),
    ]
    sections = [Section(f"For {answer.device}{name}", first)]
    if answer.kernels:
        sections += _kernels(answer.kernels, sources)
    if answer.measured_models:
        sections.append(_measured_models(answer.measured_models, sources))
    if answer.model:
        sections.append(_model(answer, answer.model, sources))
    last: list[Block] = [Note(each.message, "warn", "Note:") for each in answer.notices]
    last.append(sources.facts())
    if answer.backend.basis == "estimate":
        last.append(Note("jido run replaces these estimates with measurements."))
    if answer.model and answer.model.load:
        last += [Note("Once its server runs, this checks the advice under load:")]
        last += [_commands(("Load", answer.model.load))]
    return Document("", "", [*sections, Section("", last)])
