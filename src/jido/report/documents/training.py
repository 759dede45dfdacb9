"""The reports of `--train`: a table of steps for each model, and the answer of a search."""

from collections.abc import Iterator, Sequence

from jido.analysis.derive.training import USABLE_SHARE
from jido.analysis.grouping import grouped
from jido.analysis.rates import throughput
from jido.report import units, view
from jido.report.document import Block, Cell, Note, Section, Table
from jido.report.documents import models, parts
from jido.report.documents.cases import legend, remarks, speedup_cell, status_with_reason
from jido.schema.result import Case, Result
from jido.schema.tuning import Candidate, Tuning

_STEP = (
    "A step is the forward pass, the backward pass and a fused optimizer, with fp32 weights. The "
    "dtype is that of autocast."
)
_FLOPS = (
    "Its FLOPs are those of the products, convolutions and attention of both passes, with no "
    "discount for a causal mask: for a transformer, 6 x weights + 12 x layers x width x length "
    "for each token."
)
_SHARE = "Peak is TFLOPS over the GPU's dense peak in that dtype (MFU)."
_MEMORY = {
    True: "Memory is the peak of the whole process.",
    False: "A GPU's memory is the peak of its tensors, without the context and the cache.",
}


def sections(result: Result, brief: bool) -> Iterator[Section]:
    tables = grouped(result.results, lambda case: (case.device, case.params.get("model")))
    for number, ((device, name), cases) in enumerate(tables.items(), start=1):
        blocks: list[Block] = [_table(cases, result.tuning)]
        if number == len(tables):
            blocks += [Note(text, "dim") for text in _key(result.results)]
            blocks += (x for x in legend(result) if not x.text.startswith("Limit"))  # Not shown.
        yield Section(f"{name}, training, on {view.device_title(result, device) or 'cpu'}", blocks)


def _key(cases: Sequence[Case]) -> Iterator[str]:
    has_share = any(case.peak_share_pct is not None for case in cases)
    yield units.words(_STEP, any(case.tflops for case in cases) and _FLOPS, has_share and _SHARE)
    places = {case.device == "cpu" for case in cases if case.peak_memory_bytes}
    yield from (_MEMORY[each] for each in sorted(places))
    if checked := [case.quality for case in cases if case.quality]:
        inputs = models.inputs_text(min(checked, key=lambda each: each.samples))
        yield (
            "The error is the relative distance of the loss or the gradients from fp32's, "
            f"without dropout, on {inputs}."
        )


def _table(cases: Sequence[Case], tuning: Tuning | None) -> Table:
    standings = {each.case_id: each.standing for each in tuning.candidates} if tuning else {}
    threads_vary = len({case.threads for case in cases}) > 1

    def shared(case: Case) -> str:
        params = {key: value for key, value in case.params.items() if key != "batch"}
        return models.sizes(case.model_copy(update={"params": params}), threads_vary)

    rows: list[Sequence[Cell | str]] = []
    for point, own in grouped(cases, shared).items():
        rows += [[point], *(_row(case, standings.get(case.case_id, "")) for case in own)]
    unit = "samples/s" if any(case.samples_per_call for case in cases) else "steps/s"
    header = ["engine", "dtype", "batch", "step", "±", unit, "tokens/s", "TFLOPS", "peak", "memory"]
    header += ["error", "speed-up", "verdict", "limits", ""]
    names = ["TFLOPS", "±", "speed-up", *[unit] * any(map(_tokens_per_s, cases))]
    optional = [header.index(name) for name in names]
    return Table(header, rows, "<<>>>>>>>>>><<<", optional).without_empty_columns()


def _tokens_per_s(case: Case) -> float | None:
    return next((each.value for each in case.metrics if each.name == "tokens_per_s"), None)


def _row(case: Case, standing: str) -> list[Cell | str]:
    row: list[Cell | str] = [case.label, view.starred(case.dtype, case.emulated)]
    row.append(str(case.samples_per_call or ""))
    if case.status != "ok" or not case.timing:
        return [*row, status_with_reason(case)]
    rates = (throughput(case), _tokens_per_s(case), case.tflops)
    error, said = case.error.relative if case.error else None, standing.replace("_", " ")
    return [
        *row,
        units.duration(case.timing.median_s),
        units.margin(case.timing.median_s, case.timing.ci95_s),
        *(units.three_digits(each) if each else "" for each in rates),
        "" if case.peak_share_pct is None else units.share(case.peak_share_pct / 100),
        units.size(case.peak_memory_bytes),
        Cell("unchecked", "warn") if error is None else models.error_text(error),
        speedup_cell(case),
        case.speedup.verdict if case.speedup else "",
        Cell("" if said == "not chosen" else said, "good" if said == "chosen" else "warn"),
        remarks([case]),
    ]


def search_sections(
    result: Result, tuning: Tuning, measured: Sequence[Case], brief: bool
) -> list[Section]:
    """`measured` has every trial, even those that a filter hides."""
    busy = parts.contention(measured, "The machine was busy, so the fastest may be another.")
    notes = [Note(each.message, "warn", each.code) for each in tuning.notices]
    answer = Section(f"Choice for {tuning.model}", [*_answer(tuning), *busy, *notes])
    trials = list(sections(result, brief))
    # A terminal is read from its last line, and a page from its first.
    return [*trials, answer] if brief else [answer, *trials, parts.machine_section(result)]


def _setup(candidate: Candidate, figure: str) -> str:
    doubt = ", unchecked" if candidate.error is None else ""
    return f"{candidate.batch:,} ({candidate.label} in {candidate.dtype}, {figure}{doubt})"


def _answer(tuning: Tuning) -> list[Note]:
    choice, largest, room = tuning.choice, tuning.largest, tuning.memory_bytes or 0
    within = units.size(round(USABLE_SHARE * room))
    headroom = f"A batch fits if its peak is within {within}, which is {USABLE_SHARE:.0%} of the "
    key = Note(f"{headroom}{units.size(room)} that it may use.", "dim")
    if choice is None:
        return [Note("No batch that was tried ran within the limits.", "bad"), key]
    fastest = _setup(choice, f"{units.three_digits(choice.samples_per_s)} samples/s")
    faster = (each for each in tuning.candidates if each.samples_per_s > choice.samples_per_s)
    which = " that was checked" * any(each.standing == "unchecked" for each in faster)
    fastest = f"the fastest{which} is {fastest}."
    fastest += " No batch that could be checked ran within the limits." * (choice.error is None)
    if largest is None:
        return [Note(f"The largest batch is unknown, and {fastest}", "warn")]
    fits = _setup(largest, units.size(largest.peak_memory_bytes))
    said = f"The largest batch found to fit is {fits}, and {fastest}"
    return [Note(said, "warn" if None in (choice.error, largest.error) else "good"), key]
