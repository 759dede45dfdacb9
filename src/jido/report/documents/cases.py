"""The tables of a result's cases, with one row for each, and the keys to them."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from jido.analysis import expected_times
from jido.analysis.comparison.ranking import Place, Ranked
from jido.analysis.rates import operation_of
from jido.analysis.stats import shown_s
from jido.ops import OPERATIONS
from jido.report import units, view
from jido.report.document import Block, Cell, Footnote, Note, Section, Table, Tone
from jido.report.documents import parts
from jido.schema.result import Case, Result
from jido.wording import some

_METHOD_WORDS = {
    "device_events": "the device's events",
    "wall_clock": "a synchronised clock, launching included",
    "graph": "as a graph replay",
    "cold": "with a cold cache",
}
_HEADS = "batch x heads x sequence x head size"
# The other operations' dims are words already.
_SPELLED_OUT = {
    "matmul": "M x K x N (an M x K matrix times a K x N one)",
    "attention": _HEADS,
    "rope": _HEADS,
    "conv2d": "batch x input channels x height x width x output channels x kernel size",
    "mlp": "batch x inputs x hidden units x outputs",
}
_MOST_SHAPES = 24


def sections(
    result: Result, tasks: Sequence[Sequence[Ranked]], tails: bool, brief: bool
) -> Iterator[Section]:
    """One for each device. `tails` adds p95, p99 and the number of samples."""
    places = {id(each.row.case): each.place for task in tasks for each in task}
    devices = view.by_device(result.results)
    for number, (device, cases) in enumerate(devices.items(), start=1):
        where = ""
        if set(devices) - {"cpu", None}:
            where = f" on {view.device_title(result, device) or 'the whole node'}"
        key = [] if brief else shape_key(cases)
        blocks: list[Block] = [*key, _table(result, cases, places, tails, brief)]
        if number == len(devices):
            blocks += legend(result, tails)
        yield Section(f"Cases{where} ({len(cases):,})", blocks, folded=True)


def _wants_verdicts(result: Result) -> bool:
    """The user named what to compare, so the verdict matters more than the memory."""
    return bool(result.settings.own_names or result.settings.env or result.settings.baseline)


def _table(
    result: Result, cases: Sequence[Case], places: dict[int, Place | None], tails: bool, brief: bool
) -> Table:
    flops, rates = view.flops_unit(cases), filter(None, map(view.shown_rate, cases))
    rate_units = {units.converted(*each, flops)[1] for each in rates}
    unit = rate_units.pop() if len(rate_units) == 1 else ""
    rows: list[Sequence[Cell | str]] = []
    for title, own in view.by_title(cases).items():
        rows.append([title])
        rows += (_row(result, case, flops, unit, places.get(id(case)), tails) for case in own)
    statistic = "median" if result.settings.stat == "median" else "trimmed"
    header = ["dtype", "backend", statistic, "±", "p95", "p99", "samples", unit or "rate"]
    header += ["limit" if cases[0].device == "cpu" else "peak", "expected", "W", "speed-up"]
    header += ["95% interval", "verdict", "memory", "error", "place", ""]
    optional = [header.index(name) for name in _optional(result, header, tails, brief)]
    return Table(header, rows, "<<>>>>>>>>>>><>><<", optional).without_empty_columns()


def _optional(result: Result, header: Sequence[str], tails: bool, brief: bool) -> list[str]:
    """A phone keeps one figure and one verdict."""
    if not brief:
        figures = ["95% interval", "memory", "error", "expected", "W", header[8], "samples"]
        figures += ["p99", "p95", "±"]
        if _wants_verdicts(result):
            return [*figures, "place", header[7], header[2]]
        return [*figures, "verdict", "speed-up", header[7]]
    optional = ["place", "95% interval", "memory" if _wants_verdicts(result) else "verdict"]
    optional.append("expected")
    return [*optional, "memory", "error", "verdict", "W", "speed-up"] if tails else optional


def _expected(result: Result, case: Case) -> Cell:
    time = expected_times.of_case(case, result.machine.devices)
    if not (time and case.timing):
        return Cell("")
    if time.slowest_s and case.timing.median_s > time.slowest_s:
        return Cell(f"{units.duration(time.seconds)} !", "warn")
    return Cell(units.duration(time.seconds))


def _row(
    result: Result, case: Case, flops: str, unit: str, place: Place | None, tails: bool
) -> list[Cell | str]:
    named: list[Cell | str] = [view.starred(case.dtype, case.emulated), case.label]
    timing, speedup = case.timing, case.speedup
    if case.status != "ok":
        return [*named, status_with_reason(case)]
    error, said = units.error(case.error.relative if case.error else None), remarks([case])
    if timing is None and not view.rate(case):
        return [*named, replace(said, text=f"ok, error {error}", tone="good")]
    against = speedup if speedup and speedup.baseline != case.label else None
    return [
        *named,
        units.duration(shown_s(timing, result.settings.stat)) if timing else units.MISSING,
        units.margin(timing.median_s, timing.ci95_s) if timing else units.MISSING,
        *(view.tail_texts(timing) if tails and timing else ("", "", "")),
        view.rate_text(case, flops).removesuffix(f" {unit}"),
        view.limit_text(case),
        _expected(result, case),
        "" if case.power_w is None else f"{case.power_w:.0f}",
        speedup_cell(case),
        units.span(against.ci95) if against else "",
        against.verdict if against else "",
        units.size(case.peak_memory_bytes),
        error,
        parts.toned(place),
        said,
    ]


def status_with_reason(case: Case) -> Cell:
    if view.is_slow_emulation(case):
        return Cell(
            "skipped", "dim", "emulated", footnotes=[Footnote(str(case.reason), "emulated")]
        )
    status = parts.status_cell(case)
    forecast = f", about {units.duration(case.forecast_s)} a call" if case.forecast_s else ""
    footnotes = [Footnote(case.reason)] if case.reason else []
    return Cell(status.text + forecast, status.tone, case.reason or "", footnotes=footnotes)


def speedup_cell(case: Case) -> Cell:
    speedup = case.speedup
    if speedup is None or speedup.baseline == case.label:
        return Cell("baseline" if speedup else "", "dim")
    shown = round(speedup.ratio, 2)
    tone: Tone = "good" if shown >= 1.1 else "warn" if shown >= 0.9 else "bad"
    # A ratio that could be noise gets no colour.
    return Cell(units.ratio(speedup.ratio), "" if speedup.verdict == "inconclusive" else tone)


def remarks(cases: Sequence[Case]) -> Cell:
    """The warnings of a row's cases, and on an accelerator how it was timed."""
    warnings = dict(warning for case in cases for warning in view.warnings_of(case))
    footnotes = [Footnote(f"{code}: {message}", code) for code, message in warnings.items()]
    words, case = list(warnings), cases[0]
    if case.timing and case.device not in ("cpu", None):
        method = case.timing.method
        text = f"Timed by {', '.join(_METHOD_WORDS.get(each, each) for each in method.split('+'))}."
        if case.speedup and case.speedup.method not in (None, method):
            text += " The speed-up is by the clock, as both sides have that."
        footnotes.append(Footnote(text))
        words.append(method)
    return Cell("", "warn" if warnings else "dim", ", ".join(words), footnotes=footnotes)


def legend(result: Result, tails: bool = False) -> list[Note]:
    cases, said = result.results, []
    if types := dict.fromkeys(c.compute_dtype or "another type" for c in cases if c.emulated):
        said.append(f"* Emulated: stored in that dtype, computed in {' or '.join(types)}.")
    text = "± is the median's 95% interval."
    text += "" if result.kind == "model" else " The error is relative to float64."
    if baselines := dict.fromkeys(c.speedup.baseline or "the baseline" for c in cases if c.speedup):
        text += f" Speed-up is over {', '.join(baselines)}."
        text += f" Verdicts use a threshold of {result.settings.threshold * 100:.3g}%."
    if any(case.timing for case in cases):
        said.append(text)
    shared = [case for case in cases if view.limit_text(case)]
    if any(case.device == "cpu" for case in shared):
        said.append("Limit is the share of the CPU's compute limit, or in GB/s of its memory's.")
    if any(case.device != "cpu" and case.bound == "memory" for case in shared):
        said.append("Peak is the share of the compute peak, even for a row in GB/s.")
    if any(_expected(result, case).text for case in cases):
        said.append("Expected is the time of a healthy GPU. ! marks a case far slower than that.")
    if tails and any(case.timing and case.timing.calls_per_sample > 1 for case in cases):
        said.append("A sample of a brief call is the mean of several, which shortens its tail.")
    took = f" in {result.duration_s:.0f} s" if result.duration_s else ""
    tally = Note(f"{units.count(len(cases), 'case')}{took}: {tally_of(result)}.")
    return [*(Note(text, "dim") for text in said), *_few_samples(result, tails), tally]


def _few_samples(result: Result, tails: bool) -> list[Note]:
    few = [case for case in result.results if case.timing and not view.tails(case.timing)[1]]
    is_model = result.kind == "model"
    if is_model and not tails:
        few = [case for case in few if case.op == "infer"]
    if not few:
        return []
    text = f"{units.count(len(few), 'case')} had under {view.LEAST_FOR_P99} samples, too few for"
    if not (tails or is_model):
        return [Note(f"{text} the p99 in the file.", "dim")]
    text += f" a p99. A p95 needs {view.LEAST_FOR_P95}." if tails else " a p99."
    flag = {"model": "--repeats", "run": "--iterations"}.get(result.kind)
    hint = f"Raise {flag}." if flag and not result.tuning else ""
    return [Note(text, "dim", hint=hint)]


def tally_of(result: Result) -> str:
    statuses = Counter(case.status.replace("_", " ") for case in result.results)
    return ", ".join(f"{n:,} {status}" for status, n in statuses.most_common()) or "no cases"


def shape_key(cases: Iterable[Case]) -> list[Note]:
    meanings = {}
    for case in (case for case in cases if case.shape):
        if operation_of(case):
            meanings[case.op] = _dims_of(case.op)
        elif case.dims:
            meanings[case.op] = " x ".join(case.dims)
    return _shape_notes(meanings)


def shape_key_of_built_in(ops: Iterable[str]) -> list[Note]:
    return _shape_notes({op: _dims_of(op) for op in ops if op in OPERATIONS})


def _dims_of(op: str) -> str:
    return _SPELLED_OUT.get(op) or " x ".join(OPERATIONS[op].dims)


def _shape_notes(meanings: dict[str, str]) -> list[Note]:
    said = some((f"{op} is {meaning}" for op, meaning in meanings.items()), _MOST_SHAPES)
    return [Note(f"Shapes: {said}.", "dim")] if said else []
