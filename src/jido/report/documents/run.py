"""The report of one result: of kernels, of models, or of a qualification."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain

from jido.analysis.comparison import ranking
from jido.analysis.comparison.ranking import Overall, Ranked, Row
from jido.analysis.filters import EVERYTHING, Filter
from jido.analysis.grouping import grouped
from jido.report import charts, rooflines, scorecard, units, view
from jido.report.document import Block, Cell, Document, Note, Section, Table, Tiles
from jido.report.documents import (
    cases,
    gpu_times,
    load,
    models,
    parts,
    profile,
    qualification,
    training,
    tuning,
)
from jido.report.measured import measured
from jido.schema.result import Case, Result

_MAX_COLUMNS = 40
_BEST_OF = {"prompt": "best prompt", "generate": "best generation", "infer": "best inference"}

Work = tuple[str | None, str, str]
"""A device, an operation and a dtype."""


def document(
    whole: Result,
    only: Filter = EVERYTHING,
    ceilings: Result | None = None,
    brief: bool = False,
    tails: bool = False,
) -> Document:
    """`ceilings` is another result of the machine, whose measurements join the roofline's.

    A `brief` one is for the terminal. It has no charts, and says nothing twice. It has each
    case's p95, p99 and number of samples only with `tails`.
    """
    if whole.load:
        return load.document(whole, whole.load, brief)
    result, subject = only.of(whole), scorecard.subject(whole)
    evidence = [*whole.results, *(ceilings.results if ceilings else [])]
    hardware = parts.hardware(whole).removeprefix(subject).removeprefix(", ")
    tasks = [] if brief or result.qualification else ranking.rank_run(result)
    sections: Iterable[Section]
    if result.qualification:
        sections = qualification.sections(result, evidence, brief)
    elif result.profile:
        sections = profile.sections(result, result.profile, whole.results, brief)
    elif result.tuning and result.is_training:
        sections = training.search_sections(result, result.tuning, whole.results, brief)
    elif result.tuning:
        sections = tuning.sections(result, result.tuning, whole.results, brief)
    else:
        sections = _brief_sections(result) if brief else _sections(result, evidence, tasks)
    summed_up = brief and (result.qualification or result.kind in ("model", "profile"))
    if tails or not summed_up:
        sections = chain(sections, cases.sections(result, tasks, tails or not brief, brief))
        sections = chain(sections, gpu_times.sections(result, brief))
    cautions = Section(
        "", [*parts.filter_notes(only), *parts.unfinished(whole), *parts.ceilings(whole)]
    )
    if whole.profile and not whole.profile.is_local:
        hardware = "The trace was read here, and recorded on another machine"
    what = "" if brief else measured(whole)
    return Document(
        f"{subject}, {parts.identity(whole)}",
        " · ".join(filter(None, [what, hardware, f"{units.moment(whole.created_at)} UTC"])),
        parts.present(
            [
                cautions,
                *sections,
                parts.totals(result),
                Section("Solutions", parts.solutions(result)),
            ]
        ),
    )


def _brief_sections(result: Result) -> Iterator[Section]:
    fastest = fastest_by_work(result)
    if result.settings.check_only:
        return
    if result.kind != "model":
        yield Section("Fastest", _fastest(result, fastest))
        return
    if contested := {work: found for work, found in fastest.items() if found.behind}:
        yield Section("Fastest", _fastest(result, contested))
    yield Section("Models", _models(result, {}))
    yield from (training if result.is_training else models).sections(result, brief=True)


def _sections(
    result: Result, evidence: Sequence[Case], tasks: Sequence[Sequence[Ranked]]
) -> Iterator[Section]:
    yield Section("", [_tiles(result)])
    if not result.settings.check_only:
        yield Section("Fastest", _fastest(result, fastest_by_work(result)), narrow=True)
    yield Section("What is wrong", parts.problems(result) or [_no_problem(result)], narrow=True)
    yield Section("Backend by operation", list(_heat_maps(result, tasks)))
    yield Section("Models", _models(result, _BEST_OF))
    if result.kind == "model":
        yield from (training if result.is_training else models).sections(result, brief=False)
    yield Section("Not run", parts.not_run(result))
    yield parts.plot_section("Speed against size", charts.speed_against_size(result), 2)
    note = "Right of the line is faster than the baseline. Whiskers are 95% intervals."
    yield parts.plot_section("Speed-ups", charts.speedups(result), 6, note)
    note = "Whiskers are 95% intervals. A line breaks where a case has no sound figure."
    yield parts.plot_section("Sweeps", charts.sweep_curves(result), 6, note)
    roofline = parts.plot_section("Roofline", rooflines.of_result(result, evidence), 2)
    yield replace(roofline, narrow=True)
    yield replace(parts.machine_section(result), narrow=True)


def _no_problem(result: Result) -> Note:
    """Green is for a finished run in which every case ran."""
    if left := sum(case.status != "ok" for case in result.results):
        ran = "No case that ran failed or has a warning."
        of = f"of {len(result.results):,}" if result.complete else "or more"
        return Note(f"{ran} {left:,} {of} did not run: see Not run.")
    if not result.complete:
        return Note("No case has failed or has a warning so far.")
    return Note("No case failed or has a warning.", "good", "ok")


def work_of(case: Case) -> Work:
    return case.device, view.work(case), case.dtype or ""


def fastest_by_work(result: Result) -> dict[Work, Overall]:
    groups = grouped(ranking.rows_of(result), lambda row: work_of(row.case))
    return {
        work: found
        for work, rows in groups.items()
        if (found := ranking.overall(ranking.backend_tasks(rows, ranking.task_in_run)))
    }


def _tiles(result: Result) -> Tiles:
    own = result.results
    ok, failed = sum(case.status == "ok" for case in own), sum(case.failed for case in own)
    warned = sum(bool(view.warnings_of(case)) for case in own)
    left = len(own) - ok - failed
    # A file does not hold the cases whose turn never came.
    not_run = f"{left:,}" if result.complete else f"{left:,} or more" if left else "unknown"
    return Tiles(
        [
            Cell(f"{ok:,}", "" if ok else "bad", "cases ok"),
            Cell(f"{failed:,}", "bad" if failed else "", "failed"),
            Cell(f"{warned:,}", "warn" if warned else "", "with warnings"),
            Cell(not_run, "" if result.complete else "warn", "not run"),
        ]
    )


def _ahead(
    name: str, own: Sequence[Row], of_first: Sequence[Row], flops: str, peers: Sequence[Case | None]
) -> str:
    """With its rate, where that is above the first's best."""
    best = view.best(row.case for row in (*of_first, *own))
    return f"{name} ({view.rate_text(best, flops, peers)})" if best and best.label == name else name


def _fastest(result: Result, fastest: dict[Work, Overall]) -> list[Block]:
    if not fastest:
        return [Note("No backend has a time and only right answers, so none is ranked.", "warn")]
    rows: list[list[Cell | str]] = []
    bests = {work: view.best(row.case for row in own.own) for work, own in fastest.items()}
    flops = view.flops_unit(bests.values())
    for (device, op, dtype), found in fastest.items():
        best = bests[device, op, dtype]
        peers = [case for work, case in bests.items() if work[:2] == (device, op)]
        emulated, unclear = found.own[0].case.emulated, found.having("inconclusive")
        others = parts.not_slower(found.having("same"), unclear)
        if found.ahead:
            ahead = (
                _ahead(name, own, found.own, flops, peers) for name, own in found.ahead.items()
            )
            others.append(f"faster at some shapes: {', '.join(ahead)}")
        rows.append(
            [
                op + view.on(device),
                view.starred(dtype, emulated),
                Cell(found.first, "" if emulated or unclear else "good"),
                view.rate_text(best, flops, peers),
                view.limit_text(best, result),
                "; ".join(others),
            ]
        )
    table = Table(["operation", "dtype", "backend", "its best", "limit", "others"], rows, "<<<>><")
    key = []
    if any(set(found.verdicts.values()) - {"slower"} for found in fastest.values()):
        key.append('"Same" means shown to be close. An inconclusive gap may be small or large.')
    if any(found.having("inconclusive") for found in fastest.values()):
        key.append(parts.UNSETTLED)
    if any(found.own[0].case.emulated for found in fastest.values()):
        key.append(parts.EMULATED)
    ranked = (row.case for found in fastest.values() for row in found.rows)
    notes = [*(Note(text, "dim") for text in key), *parts.methods_note(ranked)]
    return [table.without_empty_columns(), *notes]


def _heat_maps(result: Result, tasks: Sequence[Sequence[Ranked]]) -> Iterator[Block]:
    ranked = any(task[0].behind for task in tasks)
    if not ranked or all(len(task) < 2 for task in tasks):
        return
    groups = grouped(tasks, lambda task: work_of(task[0].row.case))
    devices = view.by_device(result.results)
    key = parts.shares_key(result.results)
    for device, on_device in devices.items():
        labels = list(dict.fromkeys(case.label for case in on_device))
        if len(labels) > _MAX_COLUMNS:
            key += f" The first {_MAX_COLUMNS} of {len(labels):,} backends are shown."
            del labels[_MAX_COLUMNS:]
        rows, flops = [], view.flops_unit(on_device)
        for (own, op, dtype), group in groups.items():
            ranks = [each for task in group for each in task]
            ran = any(each.row.case.status == "ok" or each.row.case.failed for each in ranks)
            if own == device and ran:
                firsts = ranking.native_if_any([task[0].row for task in group if task[0].behind])
                name = view.starred(f"{op} {dtype}".strip(), any(r.case.emulated for r in firsts))
                rows.append([Cell(name), *(_heat(label, ranks, firsts, flops) for label in labels)])
        corner = view.device_title(result, device) if len(devices) > 1 else ""
        yield Table([corner, *labels], rows, "<" + ">" * len(labels))
    yield Note(key, "dim")
    yield from parts.methods_note(result.results)


def _heat(label: str, ranks: Sequence[Ranked], firsts: Sequence[Row], flops: str) -> Cell:
    """`firsts` has the fastest row of each task that counts."""
    own = [each for each in ranks if each.row.case.label == label]
    emulated = any(row.case.emulated for row in firsts)
    ranked = [each for each in own if each.behind and each.row.case.emulated == emulated]
    return parts.share_cell(own, ranked, len(firsts), flops, [each.row.case for each in ranks])


def _models(result: Result, best_of: dict[str, str]) -> list[Block]:
    def best(model: str, op: str) -> Cell:
        own = [c for c in result.results if (c.params.get("model"), c.op) == (model, op)]
        case = view.best(case for case in own if view.rate(case) and not case.emulated)
        return Cell(view.rate_text(case), note=case.label) if case else Cell("")

    rows: list[list[Cell | str]] = [
        [
            model.name,
            units.words(model.task or model.format, model.quantization),
            f"{model.parameters:,}" if model.parameters else "",
            units.size(model.size_bytes),
            *(best(model.name, op) for op in best_of),
        ]
        for model in result.models
    ]
    header = ["model", "kind", "parameters", "size", *best_of.values()]
    table = Table(header, rows, "<<".ljust(len(header), ">"), [2, 1, 3] if best_of else [])
    return [table.without_empty_columns()] if rows else []
