"""The report of `jido tune`: the choice, and the trade-off that it was made from."""

from collections.abc import Iterator, Sequence
from itertools import takewhile

from jido.analysis.comparison.compare import contended
from jido.analysis.grouping import grouped
from jido.report import charts, units, view
from jido.report.document import Block, Cell, Facts, Note, Plots, Section, Table, Tone
from jido.report.documents import models, parts
from jido.report.view import setup_text
from jido.schema.result import Case, Result
from jido.schema.tuning import INEXACT, Candidate, Standing, Tuning

_STANDINGS: dict[Standing, tuple[str, Tone]] = {
    "chosen": ("chosen", "good"),
    "over_p99": ("over p99", "warn"),
    "over_ttft": ("over first token", "warn"),
    "changes_predictions": ("changes predictions", "warn"),
    "over_error": ("over error", "warn"),
    "unchecked": ("unchecked", "warn"),
    "not_chosen": ("", ""),
}
_LATENCY = (
    "A call's latency is that of the engine answering one whole batch, with its inputs in place "
    "and the other streams busy. It leaves out tokenising or decoding, the wait for a batch to "
    "fill, any queue and the network."
)
_TOKENS = (
    "Tokens a second are those after the first, for the whole batch. A token's time is the mean of "
    "one pass. Tokenising, any queue and the network are left out."
)
_SURE_P99 = 300


def sections(
    result: Result, tuning: Tuning, measured: Sequence[Case], brief: bool
) -> Iterator[Section]:
    """`measured` has every case behind the choice, even those that a filter hides."""
    picked = {case.case_id: case for case in result.results}
    tuning = tuning.model_copy(
        update={"candidates": [x for x in tuning.candidates if x.case_id in picked]}
    )
    notes = [Note(each.message, "warn", each.code) for each in tuning.notices]
    shown = _worth_showing(tuning) if brief else tuning.candidates
    key = [*(Note(text, "dim") for text in _key(shown)), *models.quality_key(result.results)]
    if not brief:
        notes += parts.machine_warnings(result)
    if len(shown) < len(tuning.candidates):
        left = len(tuning.candidates) - len(shown)
        text = f"{units.count(left, 'slower setup')} left out; --markdown and --html list all."
        key.append(Note(text, "dim"))
    table: list[Block] = [_table(shown, picked, brief), *key] if shown else []
    # A setup that lost while it was disturbed may be the best one.
    busy = parts.contention(
        measured, "The machine was busy, so the choice and its figures may be wrong."
    )
    choice = Section(f"Choice for {tuning.model}", [*busy, *_choice(result, tuning), *notes])
    evidence = [
        Section("Trade-off", [*table, *(Plots([plot]) for plot in charts.trade_off(result))]),
        Section("Not measured", list(_not_measured(result))),
    ]
    # A terminal is read from its last line, and a page from its first.
    yield from [*evidence, choice] if brief else [choice, *evidence, parts.machine_section(result)]


def _generates(candidates: Sequence[Candidate]) -> bool:
    return any(each.ttft_p99_s for each in candidates)


def _key(shown: Sequence[Candidate]) -> Iterator[str]:
    least = view.LEAST_FOR_P99
    if _generates(shown):
        yield _TOKENS
        yield f"Under {least} passes are too few for a p99, so max marks the slowest pass instead."
        return
    yield _LATENCY
    if any(each.samples < least for each in shown):
        yield f"Under {least} calls are too few for a p99, so max marks the slowest call instead."
    if any(least <= each.samples < _SURE_P99 for each in shown):
        yield f"A p99 from fewer than {_SURE_P99} calls is only a guide."
    above = takewhile(lambda each: each.standing != "chosen", shown)
    chosen = any(each.standing == "chosen" for each in shown)
    if chosen and any(each.standing == "not_chosen" and not each.confirmed for each in above):
        yield "The choice was timed again in a new process. Some rows above it were not."


def _worth_showing(tuning: Tuning) -> list[Candidate]:
    """Each engine's and dtype's best, and those that no other beats in both speed and latency."""
    everyone = tuning.candidates
    families = grouped(everyone, lambda each: (each.label, each.dtype))
    usable = [each for each in everyone if each.standing not in INEXACT]

    def is_beaten(own: Candidate) -> bool:
        return any(x.samples_per_s > own.samples_per_s and x.p99_s < own.p99_s for x in usable)

    kept = [each[0] for each in families.values()] + [x for x in usable if not is_beaten(x)]
    return [x for x in everyone if x in kept or x.confirmed or x == tuning.baseline]


def _latency(candidate: Candidate, case: Case) -> Cell:
    time_s, is_p99 = view.latency(candidate, case)
    return Cell(units.duration(time_s)) if is_p99 else Cell(f"max {units.duration(time_s)}", "dim")


def _usual_times(case: Case, brief: bool) -> list[str]:
    """Its median and p95."""
    if brief or not case.timing:
        return ["", ""]
    return [units.duration(case.timing.median_s), view.tail_texts(case.timing)[0]]


def _table(candidates: Sequence[Candidate], cases: dict[str, Case], brief: bool) -> Table:
    rows: list[list[Cell | str]] = [
        [
            models.engine_text(cases[each.case_id]),
            each.dtype,
            f"{each.streams}x{each.threads}" if each.device == "cpu" else "",
            str(each.batch),
            units.three_digits(each.samples_per_s),
            *_usual_times(cases[each.case_id], brief),
            _latency(each, cases[each.case_id]),
            units.duration(each.ttft_p99_s) if each.ttft_p99_s else "",
            f"{each.samples:,}",
            models.error_text(each.error),
            *models.quality_cells(each.quality)[:2],
            models.order_text(each.quality),
            Cell(*_STANDINGS[each.standing], "contended" if contended(cases[each.case_id]) else ""),
        ]
        for each in candidates
    ]
    header = [
        "engine",
        "dtype",
        "streams x threads",
        "batch",
        view.rate_unit(candidates[0]),
        "median",
    ]
    tail, calls = ("later tokens", "passes") if _generates(candidates) else ("p99", "calls")
    header += ["p95", tail, "first token", calls, "error", "cosine", "top-1", "order", "limits"]
    names = ["cosine", "order", "top-1"] + ([] if brief else ["p95", "median", calls, "error"])
    optional = [header.index(name) for name in names]
    return Table(header, rows, "<<>>>>>>>>>>>><", optional).without_empty_columns()


def _not_measured(result: Result) -> Iterator[Block]:
    untimed = (case for case in result.results if not case.timing)
    for (status, reason), cases in grouped(untimed, lambda c: (c.status, c.reason)).items():
        who = ", ".join(dict.fromkeys(f"{case.label} {case.dtype}" for case in cases))
        why = (reason or "no reason was recorded").rstrip(".")
        yield Note(f"{who}: {why}.", parts.status_cell(cases[0]).tone, status)


def _tail(result: Result, candidate: Candidate) -> str:
    case = next((case for case in result.results if case.case_id == candidate.case_id), None)
    time_s, is_p99 = view.latency(candidate, case)
    if candidate.ttft_p99_s:
        first, later = units.duration(candidate.ttft_p99_s), units.duration(time_s)
        return f"{first} to the first token and {later} for each later one"
    return f"a {'p99' if is_p99 else 'slowest call'} of {units.duration(time_s)}"


def _limits(result: Result, tuning: Tuning) -> str:
    asked = result.settings.model.tune if result.settings.model else None
    p99, first = (x and units.duration(x) for x in (tuning.max_p99_s, tuning.max_ttft_s))
    error = f"an error of {tuning.max_error:g}"
    if _generates(tuning.candidates):
        limits = [first and f"{first} to the first token", p99 and f"{p99} for each later token"]
        limits += [error if asked and asked.max_error is not None else ""]
    else:
        predicts = any(each.quality and each.quality.agreement for each in tuning.candidates)
        agreement = predicts and tuning.min_agreement and f"{100 * tuning.min_agreement:g}%"
        limits = [p99 and f"a p99 of {p99}", error, agreement and f"an agreement of {agreement}"]
    return units.joined(*limits) or "none"


def _no_choice(result: Result, tuning: Tuning) -> str:
    """It speaks only of what was tried."""
    count, limits = len(tuning.candidates), _limits(result, tuning)
    if not count:
        text = "None of the setups that were tried could be measured."
    elif count == 1:
        text = f"The one setup that was timed misses the limits: {limits}."
    else:
        text = f"None of the {count} setups that were timed meets the limits: {limits}."
    untried = f"Not tried: {', '.join(tuning.untried)}." if tuning.untried else ""
    return " ".join(filter(None, [text, _nearest(result, tuning), untried]))


def _accuracy(choice: Candidate, tuning: Tuning) -> str:
    cosine, top1, *_ = models.quality_cells(choice.quality)
    order, inputs = models.order_text(choice.quality), choice.quality
    text = units.joined(
        "unknown" if choice.error is None else models.error_text(choice.error),
        cosine and f"cosine {cosine}",
        top1 and f"top-1 agreement {top1}",
        order and f"order agreement {order}",
        inputs and f"on {models.inputs_text(inputs)}",
    )
    is_excused = choice.quality and (choice.error or 0) > tuning.max_error
    return f"{text}. The task's own measure outweighs the raw error" if is_excused else text


def _choice(result: Result, tuning: Tuning) -> list[Block]:
    choice, baseline = tuning.choice, tuning.baseline
    if choice is None:
        return [Note(_no_choice(result, tuning), "bad")]
    sizes = (case for case in result.results if case.case_id == choice.case_id)
    rate = f"{units.three_digits(choice.samples_per_s)} {view.rate_unit(choice)}"
    calls = f"{choice.samples:,} {'passes' if choice.ttft_p99_s else 'calls'}"
    unchecked = any(each.code == "unchecked" for each in tuning.notices)
    pairs = [
        ("Run it on", Cell(setup_text(choice), "warn" if unchecked else "good")),
        *(("Inputs", Cell(models.sizes(case).partition(", streams")[0])) for case in sizes),
        ("Speed", Cell(f"{rate}, with {_tail(result, choice)}, over {calls} in a new process")),
        ("Error", Cell(_accuracy(choice, tuning))),
        ("Limits", Cell(_limits(result, tuning))),
    ]
    if baseline and tuning.gain:
        gain = f"{units.ratio(tuning.gain)} the throughput of {setup_text(baseline)}"
        pairs.append(
            ("Gain", Cell("none: the plain setup is best" if baseline == choice else gain))
        )
    return [Facts(pairs)]


def _nearest(result: Result, tuning: Tuning) -> str:
    def excess(each: Candidate) -> float:
        pairs = ((each.p99_s, tuning.max_p99_s), (each.ttft_p99_s, tuning.max_ttft_s))
        return max((time_s / limit_s for time_s, limit_s in pairs if time_s and limit_s), default=0)

    if exact := [each for each in tuning.candidates if each.standing not in INEXACT]:
        best = min([each for each in exact if each.confirmed] or exact, key=excess)
        return f"The nearest is {setup_text(best)}, with {_tail(result, best)}."
    errors = [each.error for each in tuning.candidates if each.error is not None]
    return f"The least error is {models.error_text(min(errors))}." if errors else ""
