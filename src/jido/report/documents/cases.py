"""The tables of a result's cases, with one row for each, and the keys to them."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from jido.analysis import expected_times, methods
from jido.analysis.comparison.ranking import Place, Ranked, task_in_run
from jido.analysis.disqualification import counted_status
from jido.analysis.rates import operation_of
from jido.analysis.stats import shown_s
from jido.ops import OPERATIONS
from jido.report import units, view
from jido.report.document import Block, Cell, Footnote, Note, Section, Table, Tone
from jido.report.documents import parts
from jido.schema.result import Case, Result
from jido.schema.settings import Stat
from jido.wording import some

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
# Two times of three digits each give their ratio to about this much.
_ROUNDING = 0.02


@dataclass(frozen=True)
class _Layout:
    """What the rows of one table share."""

    flops: str
    unit: str
    """That of every rate, if they have one."""
    both_rates: bool
    """Some kernels wait for memory and some do not, so each unit has a column."""
    both_times: bool
    """Some rows have a time by the device's clock, so call times have a column of their own."""
    one_method: bool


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
        blocks += _methods_key(cases)
        if number == len(devices):
            blocks += legend(result, tails)
        yield Section(f"Cases{where} ({len(cases):,})", blocks, folded=True)


def _wants_verdicts(result: Result) -> bool:
    """The user named what to compare, so the verdict matters more than the memory."""
    return bool(result.settings.own_names or result.settings.env or result.settings.baseline)


def _timed_as(cases: Iterable[Case]) -> list[str]:
    on_gpus = (case for case in cases if case.timing and case.device not in ("cpu", None))
    return list(dict.fromkeys(map(methods.case_in_words, on_gpus)))


def _methods_key(cases: Sequence[Case]) -> list[Note]:
    """Where the rows differ, each says how it was timed."""
    ways = _timed_as(cases)
    text = units.words(
        len(ways) == 1 and view.sentence(ways[0]),
        any(case.clock_timing for case in cases)
        and "Call is the host's time for a call and the wait for it, launching included.",
        ways[1:] and "The rows were not all timed alike, so each says what its rate is by.",
    )
    return [Note(text, "dim")] if text else []


def _layout(cases: Sequence[Case]) -> _Layout:
    flops = view.flops_unit(cases)
    rated = [(case, rate) for case in cases if (rate := view.shown_rate(case))]
    found = {units.converted(*rate, flops)[1] for _, rate in rated}
    return _Layout(
        flops,
        unit=min(found) if len(found) == 1 else "",
        both_rates=found == {flops, "GB/s"} and all(case.is_kernel for case, _ in rated),
        both_times=any(case.clock_timing for case in cases),
        one_method=len(_timed_as(cases)) < 2,
    )


def _table(
    result: Result, cases: Sequence[Case], places: dict[int, Place | None], tails: bool, brief: bool
) -> Table:
    layout, paired = _layout(cases), _round_by_round(result)
    rows: list[Sequence[Cell | str]] = []
    for title, own in view.by_title(cases).items():
        rows.append([title])
        rows += (_row(result, c, layout, places.get(id(c)), id(c) in paired, tails) for c in own)
    time = "median" if result.settings.stat == "median" else "trimmed"
    if layout.both_times:
        clocks = {methods.clock_of(c.timing.method) for c in cases if c.timing and c.clock_timing}
        time = "kernel" if clocks == {"cupti"} else "device"
    rates = [layout.flops, "GB/s"] if layout.both_rates else [layout.unit or "rate", ""]
    header = ["dtype", "backend", "call", time, "±", "p95", "p99", "samples", *rates]
    header += ["limit", "expected", "W", "speed-up", "95% interval", "verdict", "memory", "error"]
    header += ["place", ""]
    names = _optional(result, time, list(filter(None, rates)), layout, tails, brief)
    optional = [header.index(name) for name in names]
    return Table(header, rows, "<<>>>>>>>>>>>>><>><<", optional).without_empty_columns()


def _optional(
    result: Result, time: str, rates: Sequence[str], layout: _Layout, tails: bool, brief: bool
) -> list[str]:
    """A phone keeps one figure and one verdict."""
    if not brief:
        figures = ["95% interval", "memory", "error", "expected", "W", "samples", "p99", "p95"]
        figures += ["limit", "±"]
        if _wants_verdicts(result):
            return [*figures, "place", *rates, "call", time]
        return [*figures, "verdict", "speed-up", *rates]
    optional = ["place", "95% interval", "memory" if _wants_verdicts(result) else "verdict"]
    if tails:
        return [*optional, "expected", "memory", "error", "verdict", "W", "speed-up"]
    wider = layout.both_times or layout.both_rates
    return [*optional, *(("memory", "error", "W") if wider else ()), "expected"]


def _round_by_round(result: Result) -> set[int]:
    """The ids of the cases whose speed-up is visibly not the ratio of the two times shown."""
    found = set()
    named = {(task_in_run(case), case.label): case for case in result.results}
    for case in result.results:
        baseline = case.speedup and named.get((task_in_run(case), case.speedup.baseline or ""))
        if case.speedup and baseline and (sides := methods.shared_timings(baseline, case)):
            then, now = (shown_s(each, result.settings.stat) for each in sides)
            if abs(case.speedup.ratio * now / then - 1) > _ROUNDING:
                found.add(id(case))
    return found


def _expected(result: Result, case: Case) -> Cell:
    time = expected_times.of_case(case, result.machine.devices)
    # A kernel's expected time has no launching in it, and a small one's call time little else.
    if not (time and case.timing) or (case.is_kernel and not methods.on_device(case.timing.method)):
        return Cell("")
    if time.slowest_s and case.timing.median_s > time.slowest_s:
        return Cell(f"{units.duration(time.seconds)} !", "warn")
    return Cell(units.duration(time.seconds))


def _times(case: Case, layout: _Layout, stat: Stat) -> list[str]:
    """The call time, where that has a column, and then the time that heads the others."""
    own, *call = [units.duration(shown_s(x, stat)) for x in case.timings.values()] or [
        units.MISSING
    ]
    if layout.both_times and case.timing and not methods.on_device(case.timing.method):
        return [own, units.MISSING]
    return ["".join(call), own]


def _rates(case: Case, layout: _Layout) -> list[str]:
    if not layout.both_rates:
        return [view.rate_text(case, layout.flops).removesuffix(f" {layout.unit}"), ""]
    flops = case.tflops and units.converted(case.tflops, "TFLOPS", layout.flops)[0]
    return [units.three_digits(x) if x else units.MISSING for x in (flops, view.operand_gbs(case))]


def _row(
    result: Result, case: Case, layout: _Layout, place: Place | None, paired: bool, tails: bool
) -> list[Cell | str]:
    named: list[Cell | str] = [view.starred(case.dtype, case.emulated), case.label]
    timing, speedup = case.timing, case.speedup
    if case.status != "ok":
        return [*named, status_with_reason(case)]
    error = units.error(case.error.relative if case.error else None)
    said = remarks([case], [] if layout.one_method else _timed_as([case]), paired)
    if timing is None and not view.rate(case):
        return [*named, replace(said, text=f"ok, error {error}", tone="good")]
    against = speedup if speedup and speedup.baseline != case.label else None
    return [
        *named,
        *_times(case, layout, result.settings.stat),
        units.margin(timing.median_s, timing.ci95_s) if timing else units.MISSING,
        *(view.tail_texts(timing) if tails and timing else ("", "", "")),
        *_rates(case, layout),
        view.limit_text(case, result),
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


def remarks(cases: Sequence[Case], ways: Sequence[str] = (), paired: bool = False) -> Cell:
    """The warnings of a row's cases, the `ways` in which it was timed, and how its speed-up was."""
    warnings = dict(warning for case in cases for warning in view.warnings_of(case))
    said = {code: Footnote(f"{code}: {message}", code) for code, message in warnings.items()}
    said |= {way: Footnote(view.sentence(way)) for way in ways}
    if view.speedup_by_call(cases[0]):
        said["speed-up by call time"] = Footnote(
            "Its speed-up is by call time, since it and the baseline share no other."
        )
    if paired:
        said["speed-up round by round"] = Footnote(
            "Its speed-up is the median of each round's ratio. The times moved between rounds, so "
            "that is not the ratio of the two times shown."
        )
    note = ("; " if ways else ", ").join(said)
    return Cell("", "warn" if warnings else "dim", note, footnotes=list(said.values()))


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
    shared = [case for case in cases if view.limit_text(case, result)]
    if any(case.device == "cpu" for case in shared):
        said.append("Limit is the share of the CPU's compute or memory limit, whichever binds.")
    if any(case.device != "cpu" for case in shared):
        said.append("Limit is the share of the GPU's peak FLOPS or GB/s, whichever binds.")
    if any(_expected(result, case).text for case in cases):
        said.append("Expected is the time of a healthy GPU. ! marks a case far slower than that.")
    if tails and any(case.timing and case.timing.calls_per_sample > 1 for case in cases):
        said.append("A sample of a brief call is the mean of several, which shortens its tail.")
    took = f" in {result.duration_s:.0f} s" if result.duration_s else ""
    rest = "" if result.complete or result.qualification else " Others may not have run."
    tally = Note(f"{units.count(len(cases), 'case')}{took}: {tally_of(result)}.{rest}")
    against = (c.speedup for c in cases if c.speedup and c.speedup.baseline != c.label)
    notes = [*(Note(text, "dim") for text in said), *parts.why_inconclusive(against)]
    return [*notes, *_few_samples(result, tails), tally]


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
    statuses = Counter(counted_status(case, result).replace("_", " ") for case in result.results)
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
