"""The tables of `jido model`: one for each model and device, with a row for each engine."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from jido.analysis import decoding
from jido.analysis.grouping import grouped
from jido.report import units, view
from jido.report.document import Block, Cell, Note, Section, Table
from jido.report.documents.cases import legend, remarks, speedup_cell, status_with_reason
from jido.schema.model import ModelFacts, Quality
from jido.schema.result import Case, Result

_TOKENS_KEY = "First is the time to the first token. Tokens a second are for the whole batch."
_LIMIT_KEY = (
    "The limit is the rate at which the GPU's memory can deliver the weights and the cache that "
    "each step reads."
)
_LOGITS_KEY = "The error is the logits' relative distance from those of a pass without a cache."
_LENGTHS = ("min_tokens", "mean_tokens", "max_tokens")
_NOUNS = {"arrays": "sample", "text": "line", "images": "image"}


def sections(result: Result, brief: bool) -> Iterator[Section]:
    """GGUF files have one engine, so they share a table."""
    ggufs = {model.name: model for model in result.models if model.format == "gguf"}
    tables: dict[tuple[str | None, str, bool], list[Case]] = defaultdict(list)
    for case in result.results:
        name = str(case.params.get("model"))
        tables[case.device, "llama.cpp" if name in ggufs else name, case.op == "infer"].append(case)
    for number, ((device, name, forward), cases) in enumerate(tables.items(), start=1):
        table = _forward_table(cases, brief) if forward else _generation_table(cases, ggufs, brief)
        blocks: list[Block] = [table]
        if number == len(tables):
            if any(case.op != "infer" for case in result.results):
                blocks += _generation_key(
                    [case for case in result.results if case.op == "generate"]
                )
            blocks += quality_key(result.results)
            blocks += legend(result, tails=not brief)
        what = ", generating," if (device, name, True) in tables and not forward else ""
        yield Section(f"{name}{what} on {view.device_title(result, device) or 'cpu'}", blocks)


def _generation_key(steps: Sequence[Case]) -> list[Note]:
    said = [_TOKENS_KEY]
    said += [_LIMIT_KEY] * any(map(limit_text, steps))
    said += [_LOGITS_KEY] * any(case.error for case in steps)
    return [Note(text, "dim") for text in said]


def limit_text(case: Case) -> str:
    """A generator's share of its memory's limit. It is blank where that is unknown."""
    return next((units.share(x.value / 100) for x in case.metrics if x.name == decoding.SHARE), "")


def inputs_text(quality: Quality) -> str:
    if quality.perplexity is not None:
        return f"{units.count(quality.samples, 'token')} of your text"
    if quality.inputs == "random":
        return units.count(quality.samples, "random input")
    return f"{units.count(quality.samples, _NOUNS[quality.inputs])} of yours"


def quality_key(cases: Sequence[Case]) -> list[Note]:
    """What the errors were measured from, and on which data."""
    measured = [case.quality for case in cases if case.quality]
    said = []
    for (against, scored), own in grouped(
        measured, lambda q: (q.against, bool(q.perplexity))
    ).items():
        inputs = inputs_text(min(own, key=lambda each: each.samples))
        if len({each.samples for each in own}) > 1:
            inputs = f"at least {inputs}"
        if scored and any(each.kl_divergence is not None for each in own):
            said.append(f"Perplexity is over {inputs}. KL and top-1 are against {against}.")
        elif scored:
            said.append(f"The perplexity of {against} is over {inputs}.")
        else:
            said.append(
                f"The error is the outputs' relative distance from {against}'s, on {inputs}."
            )
    notes = [Note(text, "dim") for text in said]
    if any(each.inputs == "random" for each in measured):
        hint = "Give your own with --inputs."
        notes.append(Note("Real inputs can give another error.", "dim", hint=hint))
    return notes


def error_text(relative: float | None) -> str:
    """With two digits where the second may decide."""
    return f"{relative:.2g}" if relative and relative >= 0.001 else units.error(relative)


def quality_cells(quality: Quality | None) -> list[str]:
    """Cosine, top-1 agreement, perplexity and KL divergence. None is rounded up to perfect."""
    if quality is None:
        return ["", "", "", ""]
    cosine, top1 = quality.cosine, quality.top1_agreement
    return [
        "" if cosine is None else f"{cosine:.4f}",
        _agreement_text(top1),
        "" if quality.perplexity is None else f"{quality.perplexity:.4g}",
        "" if quality.kl_divergence is None else f"{quality.kl_divergence:.2g}",
    ]


def _agreement_text(share: float | None) -> str:
    return "" if share is None else "100%" if share == 1 else f"{min(share, 0.999):.1%}"


def order_text(quality: Quality | None) -> str:
    return _agreement_text(quality.order_agreement if quality else None)


def sizes(case: Case, with_threads: bool = False) -> str:
    threads = units.count(case.threads, "thread") if with_threads and case.threads else ""
    if "prompt_tokens" in case.params:
        prompt, new, batch = map(case.params.get, ("prompt_tokens", "new_tokens", "batch"))
        return units.joined(f"{prompt} prompt tokens, {new} new, batch {batch}", threads)
    left_out = ("model", "provider", "padding", *_LENGTHS)
    own = [f"{k} {v}" for k, v in case.params.items() if k not in left_out]
    if "padding" in case.params:
        least, mean, most = map(case.params.get, _LENGTHS)
        own.insert(1, f"texts of {least} to {most} tokens ({mean} on average)")
    return units.joined(", ".join(own) or "fixed shapes", threads)


def _by_point(cases: Sequence[Case]) -> dict[str, list[Case]]:
    threads_vary = len({case.threads for case in cases}) > 1
    return grouped(cases, lambda case: sizes(case, threads_vary))


def _forward_table(cases: Sequence[Case], brief: bool) -> Table:
    rows: list[Sequence[Cell | str]] = []
    for point, own in _by_point(cases).items():
        rows += [[point], *(_forward_row(case, brief) for case in own)]
    unit = "samples/s" if any(case.samples_per_call for case in cases) else "runs/s"
    header = ["engine", "dtype", "median", "±", "p95", "p99", "calls", unit, "error", "cosine"]
    header += ["top-1", "order", "speed-up", "verdict", "memory", ""]
    names = ["memory", "±", "median", "speed-up"]
    if not brief:  # A page stacks the columns that remain, so it need not lose the times.
        names = ["calls", "p95", "cosine", "order", "top-1", "memory", "±", "speed-up", "error"]
    optional = [header.index(name) for name in names]
    return Table(header, rows, "<<>>>>>>>>>>><><", optional).without_empty_columns()


def engine_text(case: Case) -> str:
    return f"{case.label} in buckets" if case.params.get("padding") == "buckets" else case.label


def _forward_row(case: Case, brief: bool) -> list[Cell | str]:
    row: list[Cell | str] = [engine_text(case), view.starred(case.dtype, case.emulated)]
    timing, rate, speedup = case.timing, view.rate(case), case.speedup
    if case.status != "ok" or not timing:
        return [*row, status_with_reason(case)]
    p95, p99, calls = view.tail_texts(timing)
    return [
        *row,
        units.duration(timing.median_s),
        units.margin(timing.median_s, timing.ci95_s),
        *(("", p99, "") if brief else (p95, p99, calls)),
        units.three_digits(rate[0]) if rate else "",
        error_text(case.error.relative if case.error else None),
        *quality_cells(case.quality)[:2],
        order_text(case.quality),
        speedup_cell(case),
        speedup.verdict if speedup and speedup.baseline != case.label else "",
        units.size(case.peak_memory_bytes),
        remarks([case]),
    ]


def _generation_table(cases: Sequence[Case], ggufs: dict[str, ModelFacts], brief: bool) -> Table:
    def file_of(case: Case) -> ModelFacts | None:
        return ggufs.get(str(case.params.get("model")))

    rows: list[Sequence[Cell | str]] = []
    for point, own in _by_point(cases).items():
        own.sort(key=lambda case: file.size_bytes if (file := file_of(case)) else 0)
        engines = grouped(own, lambda case: (case.params.get("model"), case.dtype, case.label))
        rows += [[point], *(_generation_row(each, file_of(each[0])) for each in engines.values())]
    header = ["model", "size"] if file_of(cases[0]) else ["engine", "dtype"]
    header += ["first", "prompt/s", "±", "new/s", "±", "of limit", "error", "perplexity", "KL"]
    header += ["top-1", "speed-up", "verdict", "memory", ""]
    margins = [at for at, name in enumerate(header) if name == "±"]
    names = ["top-1", "memory", "first", "error", "prompt/s", "verdict"]
    if not brief:
        names = ["top-1", "memory", "error", "prompt/s", "KL", "perplexity", "of limit", "speed-up"]
    optional = [*margins, *map(header.index, names)]
    return Table(header, rows, "<>>>>>>>>>>>><><", optional).without_empty_columns()


def _generation_row(cases: Sequence[Case], file: ModelFacts | None) -> list[Cell | str]:
    """A prompt and its generation share a row, whose speed-up is that of generation."""
    first, last = cases[0], cases[-1]
    row: list[Cell | str] = [first.label, view.starred(first.dtype, first.emulated)]
    if file:
        row = [file.name, units.size(file.size_bytes)]
    if untimed := [case for case in cases if case.status != "ok" or not case.timing]:
        return [*row, status_with_reason(untimed[0])]
    timed = {case.op: (case, case.timing) for case in cases if case.timing}
    row.append(units.duration(timed["prompt"][1].median_s) if "prompt" in timed else "")
    for op in ("prompt", "generate"):
        case, timing = timed.get(op, (None, None))
        rate = view.rate(case) if case else None
        row.append(units.three_digits(rate[0]) if rate else "")
        row.append(units.margin(timing.median_s, timing.ci95_s) if timing and rate else "")
    _, top1, perplexity, divergence = quality_cells(first.quality)
    verdict = last.speedup.verdict if last.speedup and last.speedup.baseline != last.label else ""
    row += [limit_text(last), error_text(last.error.relative) if last.error else ""]
    row += [perplexity, divergence, top1, speedup_cell(last), verdict]
    return [*row, units.size(first.peak_memory_bytes), remarks(cases)]
