"""The report of `jido profile`: its rows, their roofline, and what could be won back."""

import shlex
from collections import defaultdict
from collections.abc import Iterator, Sequence

from jido.analysis.comparison.profiles import is_pass
from jido.analysis.grouping import grouped
from jido.report import rooflines, units, view
from jido.report.document import Block, Cell, Facts, Note, Section, Table
from jido.report.documents import cases, parts
from jido.schema.profile import OUTSIDE, ModelProfile, Operator, Phase
from jido.schema.result import Case, Result
from jido.wording import some

_TOP_ROWS = 12
_MOST_GAPS, _LEAST_GAP = 3, 0.03
_WORTH_TRYING = 0.9
_LONGEST_LAYER = 44


def sections(
    result: Result, profile: ModelProfile, measured: Sequence[Case], brief: bool
) -> Iterator[Section]:
    """`measured` has every case behind the figures, even those that a filter hides."""
    by_phase = grouped(profile.operators, lambda row: row.phase)
    tables, advice = [], []
    for phase in (each for each in profile.phases if each.name in by_phase and each.total_s):
        rows, title = by_phase[phase.name], f"The {view.phase_name(phase.name)}"
        shown = rows[:_TOP_ROWS] if brief else rows
        blocks: list[Block] = [_table(shown, phase, brief)]
        if rest := rows[len(shown) :]:
            left = units.share(sum(row.time_s for row in rest) / phase.total_s)
            text = f"{units.count(len(rest), 'more row')}, {left} of the time; --html lists all."
            blocks.append(Note(text, "dim"))
        tables.append(Section(f"{title} of {_subject(result, profile)}", blocks))
        lead = f"{title}: " if len(profile.phases) > 1 else ""
        advice.append(Note(lead + " ".join(_sentences(profile, phase, rows))))
    key = [Note(text, "dim") for text in _key(profile)]
    key += parts.methods_note(case for case in result.results if case.is_kernel)
    warnings = [Note(each.message, "warn", each.code) for each in profile.notices]
    warnings += parts.failures(result)
    if profile.is_local and not brief:
        warnings += parts.warnings(result, but="contended")
    summary = Section(
        "Summary", [*_contention(measured), *advice, *warnings, *_next_step(result, profile)]
    )
    if brief:
        yield from [*tables, Section("", key), summary]
    else:
        roofline = parts.plot_section("Roofline", rooflines.of_profile(result), 2)
        key += cases.shape_key_of_built_in(row.op for row in profile.operators if row.replayable)
        yield from [summary, roofline, *tables, Section("", key)]
        yield Section("Not run", [*_not_replayed(profile), *parts.not_run(result)])
        yield from [parts.machine_section(result)] if profile.is_local else []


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


def _best(row: Operator, replayed: bool) -> list[Cell | str]:
    if row.best_backend and row.best_time_s is not None:
        dtype = "" if row.best_dtype == row.dtype else row.best_dtype
        return [units.words(row.best_backend, dtype), units.duration(row.best_time_s)]
    lacking = replayed and not row.replayable and row.is_kernel
    return [Cell("no replay" if lacking else "", "dim"), ""]


def _layer(row: Operator) -> str:
    """The end of its path tells layers apart."""
    name = row.layers[0]
    return name if len(name) <= _LONGEST_LAYER else f"…{name[-_LONGEST_LAYER:]}"


def _table(rows: Sequence[Operator], phase: Phase, brief: bool) -> Table:
    lines: list[list[Cell | str]] = [
        [
            "" if brief else str(number),
            view.operator_name(row),
            ""
            if row.op == OUTSIDE
            else f"{row.calls:,.4g}"
            if row.calls % 1
            else f"{row.calls:,.0f}",
            units.duration(row.time_s),
            units.share(row.time_s / phase.total_s),
            _amount(row.flops, ""),
            _amount(row.bytes, "B"),
            "" if row.peak_share_pct is None else units.share(row.peak_share_pct / 100),
            row.bound or "",
            *_best(row, any(each.replays for each in rows)),
            "" if brief or not row.layers else _layer(row),
        ]
        for number, row in enumerate(rows, start=1)
    ]
    header = ["", "operator", "calls", "time", "share", "FLOPs", "bytes", "limit", "bound"]
    header += ["best backend", "its time", "heaviest layer"]
    optional = [11, 6, 5, 8, 2] + ([] if brief else [10, 9, 3])
    table = Table(header, lines, "><>>>>>><<><", optional)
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
    if any(row.replays for row in profile.operators):
        caches = ", with warm caches" if profile.device == "cpu" else ""
        yield (
            f"The best backend ran that shape alone{caches}. "
            '"No replay" marks an operator that jido does not have.'
        )
    if profile.from_trace:
        yield "A saved trace includes the profiler's own overhead, mostly outside operators."
    if profile.device != "cpu":
        yield "Times are those of the device's kernels. Outside operators, the device was idle."


def _at_limit_s(row: Operator) -> float:
    """A compiler removes views and the time between operators. The unknown stays as it is."""
    if not row.is_kernel:
        return 0.0
    return row.time_s if row.limit_s is None else min(row.limit_s, row.time_s)


def _gap(row: Operator, phase: Phase) -> str:
    where = (
        f" in {row.layers[0]}" if row.layers and (len(row.layers) == 1 or row.op == OUTSIDE) else ""
    )
    name = f"the time {OUTSIDE}" if row.op == OUTSIDE else view.operator_name(row)
    if row.limit_s is None and row.is_kernel:
        return f"{name}{where} ({units.duration(row.time_s)}, with no known limit)"
    return f"{name}{where} ({units.duration(row.time_s - _at_limit_s(row))})"


def _sentences(profile: ModelProfile, phase: Phase, rows: Sequence[Operator]) -> Iterator[str]:
    plain = phase.unprofiled_s
    rows_s = units.duration(phase.total_s)
    yield (
        f"It takes {units.duration(plain)}, and its rows add up to {rows_s}."
        if plain
        else f"It took {rows_s}."
    )
    if not any(row.bound for row in rows):
        elsewhere = "" if profile.is_local else "The trace is from another machine, whose "
        yield f"{elsewhere or 'The '}limits are unknown."
        largest = units.share(rows[0].time_s / phase.total_s)
        yield f"The largest row is {view.operator_name(rows[0])}, with {largest}."
    else:
        least_s = sum(map(_at_limit_s, rows))
        unknown = [row for row in rows if row.limit_s is None and row.is_kernel]
        unknown_s = sum(row.time_s for row in unknown)
        kept = f", of which {units.duration(unknown_s)} is in rows with no known limit"
        kept = kept if unknown_s >= _LEAST_GAP * least_s else ""
        yield f"At the machine's limits it would take {units.duration(least_s)}{kept}."

        def gap_s(row: Operator) -> float:
            return row.time_s - (0.0 if row.limit_s is None else _at_limit_s(row))

        gaps = sorted(rows, key=gap_s, reverse=True)[:_MOST_GAPS]
        if named := [_gap(row, phase) for row in gaps if gap_s(row) >= _LEAST_GAP * phase.total_s]:
            yield f"The largest {'gaps are' if named[1:] else 'gap is'} {'; '.join(named)}."
    if profile.is_local and (best := _best_engine(profile, rows)):
        (backend, dtype), now_s, then_s = best
        if then_s < _WORTH_TRYING * now_s:
            yield (
                f"Try {backend} in {dtype}: the replayed rows would take about "
                f"{units.duration(then_s)} there, and take {units.duration(now_s)} now. That is a "
                "sum of kernel times, and only an estimate, since engines fuse operators."
            )
        else:
            yield (
                "By a sum of kernel times, which is only an estimate, no other engine or dtype "
                "gains a tenth on the replayed rows. One that fuses operators still may."
            )


def _best_engine(
    profile: ModelProfile, rows: Sequence[Operator]
) -> tuple[tuple[str, str], float, float] | None:
    """Of the others that ran every replayed row.

    Alone, a kernel has warm caches. So a row's time in the model is scaled by how the other's
    replay compares with its own engine's, and never to less than its limit.
    """
    replayed = [row for row in rows if row.replays]
    estimates = defaultdict(list)
    for row in replayed:
        times_s = {(each.backend, each.dtype): each.time_s for each in row.replays}
        own_s = times_s.pop((profile.backend, row.dtype or ""), None) or row.time_s
        for (backend, dtype), time_s in times_s.items():
            floor_s = _at_limit_s(row) if row.limit_s and dtype == row.dtype else 0.0
            estimates[backend, dtype].append(max(row.time_s * time_s / (own_s or 1.0), floor_s))
    sums = {key: sum(each) for key, each in estimates.items() if len(each) == len(replayed)}
    best = min(sums, key=lambda key: sums[key], default=None)
    return (best, sum(row.time_s for row in replayed), sums[best]) if best else None


def _next_step(result: Result, profile: ModelProfile) -> list[Block]:
    """The command that measures the whole model, which alone can confirm an estimate."""
    model, asked = result.settings.model, result.settings.profile
    if profile.from_trace or not (model and model.models) or (asked and asked.backward):
        return []
    generates = any(each.name == "decode" for each in profile.phases)
    words = ["jido", "model" if generates else "tune", model.models[0]]
    sizes: dict[str, Sequence[object]] = {
        "--prompt-tokens": model.prompt_tokens,
        "--inputs": model.inputs,
    }
    sizes["--dim"] = [f"{name}={own[0]}" for name, own in model.dims.items() if own]
    words += (str(word) for flag, own in sizes.items() for each in own for word in (flag, each))
    words += ["--device", profile.device] if result.settings.device else []
    words += ["--trust-remote-code"] if model.trust_remote_code else []
    return [Facts([("Confirm with", shlex.join(words))], commands=True, is_hint=True)]
