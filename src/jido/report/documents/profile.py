"""The report of `jido profile`: where the time goes, what to do about it, and then the rows."""

from collections.abc import Iterator, Sequence

from jido.analysis.comparison.profiles import is_pass
from jido.analysis.grouping import grouped
from jido.analysis.operator_kinds import kind_of
from jido.report import rooflines, units, view
from jido.report.document import Block, Cell, Note, Section, Table
from jido.report.documents import cases, parts
from jido.report.documents.profile_remedies import Diagnosis, at_limit_s, commands
from jido.schema.profile import LOADING, OUTSIDE, ModelProfile, Operator, Phase
from jido.schema.result import Case, Result
from jido.wording import some

_TOP_ROWS = 12
_LEAST_GAP, _LEAST_LAG = 0.03, 0.05
_LONGEST_LAYER, _LONGEST_NAME = 44, 48


def sections(
    result: Result, profile: ModelProfile, measured: Sequence[Case], brief: bool
) -> Iterator[Section]:
    """`measured` has every case behind the figures, even those that a filter hides."""
    by_phase = grouped(profile.operators, lambda row: row.phase)
    tables, remedies = [], []
    answers: list[list[Block]] = []
    for phase in (each for each in profile.phases if each.name in by_phase and each.total_s):
        rows, title = by_phase[phase.name], f"The {view.phase_name(phase.name)}"
        remedies += (own := Diagnosis(result, profile, rows).remedies())
        totals = Note(" ".join(_totals(profile, phase, rows)))
        advice = [*(each.text for each in own), *_largest_gap(rows, phase)]
        answers.append([totals, _kinds_table(rows, phase), *map(Note, advice)])
        shown = rows[:_TOP_ROWS] if brief else rows
        blocks: list[Block] = [_table(shown, phase, brief)]
        if rest := rows[len(shown) :]:
            left = units.share(sum(row.time_s for row in rest) / phase.total_s)
            text = f"{units.count(len(rest), 'more row')}, {left} of the time; --html lists all."
            blocks.append(Note(text, "dim"))
        tables.append(Section(f"{title} of {_subject(result, profile)}", blocks))
    key = [Note(text, "dim") for text in _key(profile)]
    key += parts.methods_note(case for case in result.results if case.is_kernel)
    warnings = [Note(each.message, "warn", each.code) for each in profile.notices]
    warnings += parts.failures(result)
    if profile.is_local and not brief:
        warnings += parts.warnings(result, but="contended")
    first, *later = answers or [[]]
    summary = [
        Section("Summary", [*_contention(measured), *first]),
        *(Section("", answer) for answer in later),
        Section("", [*warnings, *commands(result, profile, remedies)]),
    ]
    if brief:
        yield from [*summary, *tables, Section("", key)]
    else:
        roofline = parts.plot_section("Roofline", rooflines.of_profile(result), 2)
        key += cases.shape_key_of_built_in(row.op for row in profile.operators if row.replayable)
        yield from [*summary, roofline, *tables, Section("", key)]
        yield Section("Not run", [*_not_replayed(profile), *parts.not_run(result)])
        yield from [parts.machine_section(result)] if profile.is_local else []


def _totals(profile: ModelProfile, phase: Phase, rows: Sequence[Operator]) -> Iterator[str]:
    lead, total = f"The {view.phase_name(phase.name)}", units.duration(phase.total_s)
    if phase.unprofiled_s:
        yield f"{lead} takes {units.duration(phase.unprofiled_s)}, and its rows add up to {total}."
    else:
        yield f"{lead} took {total}{view.on(profile.device)}."
    lag = abs(phase.profiled_s / phase.total_s - 1)
    if profile.from_trace and profile.device != "cpu" and lag > _LEAST_LAG:
        marked = units.duration(phase.profiled_s)
        yield f"The host, which does not keep in step with it, spent {marked}."
    stages = grouped((row for row in rows if row.stage and row.is_kernel), lambda row: row.stage)
    for stage, own in sorted(stages.items(), key=str):
        share = units.share(sum(row.time_s for row in own) / phase.total_s)
        yield f"The {'backward pass' if stage == 'backward' else stage} is {share} of it."
    if not any(row.bound for row in rows):
        if all(row.flops is None for row in rows):
            yield "No row's work is known, so none has a limit."
        elif profile.is_local or profile.device != "cpu":
            yield "The limits are unknown."
        else:
            yield "The trace is from another machine, whose limits are unknown."
        return
    least_s = sum(map(at_limit_s, rows))
    unknown_s = sum(row.time_s for row in rows if row.limit_s is None and row.is_kernel)
    kept = f", of which {units.duration(unknown_s)} is in rows with no known limit"
    kept = kept if unknown_s >= _LEAST_GAP * least_s else ""
    yield f"At the machine's limits it would take {units.duration(least_s)}{kept}."


def _kinds_table(rows: Sequence[Operator], phase: Phase) -> Table:
    lines = []
    for kind, own in grouped(rows, kind_of).items():
        time_s, hidden_s = sum(x.time_s for x in own), sum(x.hidden_s for x in own)
        known_s = sum(x.time_s for x in own if x.limit_s is not None)
        cells = [
            kind,
            _calls(own),
            units.duration(time_s),
            units.share(time_s / phase.total_s),
            units.duration(sum(map(at_limit_s, own))) if known_s > time_s / 2 else "",
            _hidden(hidden_s, phase),
        ]
        lines += [(time_s, cells)] if time_s or hidden_s else []
    header = ["kind", "calls", "time", "share", "at the limits", "hidden"]
    ordered = [cells for _, cells in sorted(lines, key=lambda line: -line[0])]
    return Table(header, ordered, "<>>>>>", [1, 4]).without_empty_columns()


def _largest_gap(rows: Sequence[Operator], phase: Phase) -> Iterator[str]:
    def gap_s(row: Operator) -> float:
        return row.time_s - (0.0 if row.limit_s is None else at_limit_s(row))

    row = max((row for row in rows if row.is_kernel), key=gap_s, default=None)
    if row is None or gap_s(row) < _LEAST_GAP * phase.total_s:
        return
    name = _name(row) + (f" in {row.layers[0]}" if len(row.layers) == 1 else "")
    takes = f"takes {units.duration(row.time_s)}"
    if row.limit_s is None:
        yield f"The largest row with no known limit is {name}, which {takes}."
    else:
        least = units.duration(row.limit_s)
        yield f"The row with the most to gain is {name}, which {takes} against a limit of {least}."


def _contention(measured: Sequence[Case]) -> list[Note]:
    passes, replays = filter(is_pass, measured), (case for case in measured if not is_pass(case))
    return [
        *parts.contention(
            passes, "The machine was busy, so the rows' times and shares may be wrong."
        ),
        *parts.contention(replays, "The machine was busy, so the best backends may be wrong."),
    ]


def _not_replayed(profile: ModelProfile) -> Iterator[Note]:
    left = (row for row in profile.operators if row.not_replayed and row.is_kernel)
    for reason, rows in grouped(left, lambda row: row.not_replayed).items():
        names = some(row.op for row in rows)
        yield Note(f"{units.count(len(rows), 'row')} ({names}): {reason}", "dim", "no replay")


def _subject(result: Result, profile: ModelProfile) -> str:
    passes = filter(is_pass, result.results)
    own = next(
        (
            units.joined(
                *(f"{k} {v}" for k, v in c.params.items() if k not in ("model", "provider")),
                c.dtype,
            )
            for c in passes
        ),
        "",
    )
    return units.joined(f"{profile.model} on {profile.backend}{view.on(profile.device)}", own)


def _amount(value: float | None, unit: str) -> str:
    if not value:
        return ""
    power = min(max((len(f"{value:.0f}") - 1) // 3, 0), 4)
    return f"{units.three_digits(value / 1000**power)} {' kMGT'[power].strip()}{unit}".strip()


def _name(row: Operator) -> str:
    name = view.operator_name(row)
    return name if row.stage is None or row.stage in name else f"{name} {row.stage}"


def _calls(rows: Sequence[Operator]) -> str:
    calls = sum(row.calls for row in rows if row.op not in (OUTSIDE, LOADING))
    return "" if not calls else f"{calls:,.4g}" if calls % 1 and calls < 1000 else f"{calls:,.0f}"


def _hidden(hidden_s: float, phase: Phase) -> str:
    return units.duration(hidden_s) if hidden_s >= phase.total_s / 1000 else ""


def _rate(row: Operator, flops: str) -> str:
    if not (row.bound and row.running_s):
        return ""
    if row.bound == "compute":
        return units.rate((row.flops or 0) / row.running_s / 1e12, "TFLOPS", flops)
    return units.rate((row.bytes or 0) / row.running_s / 1e9, "GB/s", flops)


def _best(row: Operator, replayed: bool) -> list[Cell | str]:
    if best := row.faster_replay:
        dtype = "" if best.dtype == row.dtype else best.dtype
        return [units.words(best.backend, dtype), units.duration(best.time_s)]
    lacking = replayed and not row.replayable and row.is_kernel
    return [Cell("none faster" if row.replays else "no replay" if lacking else "", "dim"), ""]


def _layer(row: Operator) -> str:
    """The end of its path tells layers apart."""
    name = row.layers[0]
    return name if len(name) <= _LONGEST_LAYER else f"…{name[-_LONGEST_LAYER:]}"


def _table(rows: Sequence[Operator], phase: Phase, brief: bool) -> Table:
    computing = (row for row in rows if row.bound == "compute" and row.running_s)
    flops = units.flops_unit([(row.flops or 0) / row.running_s / 1e12 for row in computing])
    replayed = any(each.replays for each in rows)
    lines: list[list[Cell | str]] = [
        [
            "" if brief else str(number),
            units.cut(_name(row), _LONGEST_NAME) if brief and not row.replayable else _name(row),
            _calls([row]),
            units.duration(row.time_s),
            units.share(row.time_s / phase.total_s),
            _hidden(row.hidden_s, phase),
            _amount(row.flops, ""),
            _amount(row.bytes, "B"),
            _rate(row, flops),
            "" if row.peak_share_pct is None else units.share(row.peak_share_pct / 100),
            row.bound or "",
            *_best(row, replayed),
            "" if brief or not row.layers else _layer(row),
        ]
        for number, row in enumerate(rows, start=1)
    ]
    header = ["", "operator", "calls", "time", "share", "hidden", "FLOPs", "bytes", "rate"]
    header += ["limit", "bound", "best backend", "its time", "heaviest layer"]
    optional = [13, 7, 6, 10, 2, 8, 5] + ([] if brief else [12, 11, 3])
    table = Table(header, lines, "><>>>>>>>><<><", optional)
    if brief:
        table = Table(
            header[1:], [x[1:] for x in lines], table.align[1:], [n - 1 for n in table.optional]
        )
    return table.without_empty_columns()


def _key(profile: ModelProfile) -> Iterator[str]:
    yield "Each figure is over all of a row's calls in one pass."
    if any(row.bound for row in profile.operators):
        whose = "the CPU's measured" if profile.device == "cpu" else "the GPU's published"
        yield f"Limit is the share of {whose} compute or memory rate, whichever binds the row."
    if any(row.bound == "link" for row in profile.operators):
        yield "A copy to or from the host is held against the rate of the GPU's PCIe link."
    if any(row.hidden_s for row in profile.operators):
        yield "Hidden time overlapped other work, and is no part of a row's time or share."
    if any(row.replays for row in profile.operators):
        caches = ", with warm caches" if profile.device == "cpu" else ""
        yield (
            f"The best backend ran that shape alone{caches}. "
            '"No replay" marks an operator that jido does not have.'
        )
    if profile.from_trace:
        yield "A saved trace includes the profiler's own overhead, mostly outside operators."
    if profile.device != "cpu" and any(each.name == "trace" for each in profile.phases):
        yield "It marks no steps, so its time is from its first kernel to its last."
    if profile.device != "cpu":
        yield "Times are those of the device's kernels. Outside operators, the device was idle."
