"""Several results side by side, as a comparison of machines."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import get_args

from jido.analysis import methods
from jido.analysis.comparison.compare import compared
from jido.analysis.comparison.gap import TimeGap
from jido.analysis.comparison.machines import (
    MachineTask,
    gap_between,
    leader,
    on_one_hardware,
    rank_machines,
)
from jido.analysis.comparison.ranking import Place
from jido.analysis.filters import EVERYTHING, Filter
from jido.analysis.grouping import grouped
from jido.report import scorecard, units, view
from jido.report.document import Block, Cell, Document, Facts, Note, Section, Table, at_most
from jido.report.documents import comparison, load, parts
from jido.report.measured import measured
from jido.schema.comparison import Named
from jido.schema.result import Case, Result
from jido.wording import some

Link = Callable[[Result], str | None]
"""The address of a result's own page."""

_MAX_PROBLEMS = 20
_PLACES = get_args(Place)


def names_of(results: Sequence[Result]) -> list[str]:
    """By their hardware if that tells them apart, else by their files, else by number."""
    subjects = [scorecard.subject(result) for result in results]
    stems = [r.path.stem if r.path else name for r, name in zip(results, subjects, strict=True)]
    numbered = [f"{name} ({number})" for number, name in enumerate(subjects, start=1)]
    return next(names for names in (subjects, stems, numbered) if len(set(names)) == len(names))


def document(
    wholes: Sequence[Result],
    only: Filter = EVERYTHING,
    names: Sequence[str] | None = None,
    link: Link | None = None,
    every_case: bool = False,
) -> Document:
    """With `every_case`, two results are also compared case by case."""
    results, names = [only.of(whole) for whole in wholes], names or names_of(wholes)
    if all(each.load for each in wholes):
        return _load_tests(wholes, names)
    tasks = rank_machines(results)
    heads = [
        Cell(name, link=link(whole) if link else None)
        for name, whole in zip(names, wholes, strict=True)
    ]
    first = leader(tasks, len(results))
    behind = {
        other: gap_between(tasks, first, other) for other in range(len(results)) if other != first
    }
    cautions = [*_failed(names, tasks), *parts.filter_notes(only), *_unlike(results, names, tasks)]
    answer = _answer(names, first, behind, apart := _timed_apart(names, tasks))
    sections = [
        Section("", [*answer, *apart, *_by_call_time(tasks), *cautions]),
        Section("Machines", _overview(results, heads, tasks, behind)),
        Section("Scorecards", _scorecards(results, heads)),
        Section("What is wrong", at_most(_MAX_PROBLEMS, _problems(results, names), "see each")),
        Section("Machine by operation", _heat_map(names, tasks)),
        Section("Benchmarks", _benchmarks(results, names)),
        Section(f"Tasks ({len(tasks):,})", _tasks(names, tasks), folded=True),
    ]
    if len(wholes) == 2:
        sections += _by_case(wholes, names, first, only, every_case)
    subtitle = f"{units.count(len(results), 'result')}, {units.count(len(tasks), 'shared task')}"
    return Document("Comparison of machines", subtitle, parts.present(sections))


def _load_tests(results: Sequence[Result], names: Sequence[str]) -> Document:
    """Each one's own answer. Two are also held against each other."""
    said = [
        (name, Cell(load.sentence(each), note=each.settings.load.workload))
        for name, each in zip(names, results, strict=True)
        if each.settings.load
    ]
    sections = [Section("", [Facts(said)])]
    if len(results) == 2 and (found := compared(*results)):
        sections.append(Section("", [Note(f"A is {names[0]}, and B is {names[1]}.", "dim")]))
        sections += comparison.document(found).sections
    return Document("Comparison of servers", units.count(len(results), "result"), sections)


def _answer(
    names: Sequence[str], first: int, behind: Mapping[int, TimeGap | None], apart: Sequence[Note]
) -> list[Note]:
    known = {other: gap for other, gap in behind.items() if gap}
    if not known:
        lacking = "was timed alike on" if apart else "has samples from"
        text = f"No task {lacking} two of them, so none can be called faster."
        return [Note(text, "warn", "no answer")]
    if len(behind) == 1:
        ((other, gap),) = known.items()
        found = comparison.answer(gap, names[first], names[other])
        return (
            [found, comparison.grounds(gap, names[other], "task", _task_name)]
            if gap.parts[1:]
            else [found]
        )
    nearest, furthest = (pick(known, key=lambda at: known[at].ratio) for pick in (min, max))
    ends = dict.fromkeys(units.ratio(known[at].ratio) for at in (nearest, furthest))
    size = f"The others take {' to '.join(ends)} its time"
    size += f", and {names[furthest]} the most." if len(ends) > 1 else "."
    close = [names[at] for at, gap in behind.items() if not gap or gap.verdict != "slower"]
    if not close:
        return [Note(f"{names[first]} is the fastest. {size}", "good", "fastest")]
    text = f"{names[first]} has the best times, but is not shown to be faster than {some(close)}."
    alike = all(gap and gap.verdict in ("same", "slower") for gap in behind.values())
    return [Note(f"{text} {size}", "" if alike else "warn", "same" if alike else "inconclusive")]


def _timed_apart(names: Sequence[str], tasks: Sequence[MachineTask]) -> list[Note]:
    """Rows that are sound, and yet not ranked, since their times do not compare."""
    found = [
        (at, each.row.case, first, lead.row.case)
        for task in tasks
        for first, lead in list(task.items())[:1]
        for at, each in task.items()
        if lead.behind and each.row.ok and not each.behind
        if each.row.case.emulated == lead.row.case.emulated
    ]
    notes = []
    for own in grouped(found, lambda each: each[0]).values():
        at, case, first, lead = own[0]
        text = (
            f"{names[at]} is not ranked at {units.count(len(own), 'task')}, since it was timed "
            f"differently. It has {methods.case_in_words(case)}; {names[first]} has "
            f"{methods.case_in_words(lead)}. Measure it again, with the same jido and options."
        )
        notes.append(Note(text, "warn", "methods"))
    return at_most(_MAX_PROBLEMS, notes)


def _by_call_time(tasks: Sequence[MachineTask]) -> list[Note]:
    count = sum(any(each.row.by_call for each in task.values()) for task in tasks)
    text = (
        f"In {units.count(count, 'task')} the times and rates are those of whole calls, launching "
        "included, since the machines share no time by a device's own clock."
    )
    return [Note(text, "", "call time")] if count else []


def _failed(names: Sequence[str], tasks: Sequence[MachineTask]) -> list[Note]:
    """The fastest at what it finished may not be the one to choose."""
    counts = Counter(at for task in tasks for at, each in task.items() if each.row.case.failed)
    said = [f"{names[at]} failed {units.count(count, 'task')}" for at, count in counts.items()]
    return [Note(f"{some(said, 8)}. The times leave those out.", "bad", "failed")] if said else []


def _unlike(
    results: Sequence[Result], names: Sequence[str], tasks: Sequence[MachineTask]
) -> list[Note]:
    """A backend that only some have run must not pass for a difference between machines."""
    ran = [{case.label for case in each.results if case.status == "ok"} for each in results]
    ran_by_all = set.intersection(*filter(None, ran)) if any(ran) else set()
    extras = [
        f"{name} has {some(sorted(own - ran_by_all), 6)}"
        for name, own in zip(names, ran, strict=True)
        if own - ran_by_all
    ]
    if not extras:
        return []
    text = f"These ran different backends: {'; '.join(extras)}. "
    mixed = sum(len({e.row.case.label for e in task.values() if e.place}) > 1 for task in tasks)
    if on_one_hardware(results):
        text += "The hardware is the same, so a task counts the backends that all ran, if any. "
    if mixed:
        text += f"In {units.count(mixed, 'task')} the gap is between backends as well as machines."
    return [Note(text.strip(), "warn", "backends")]


def _by_case(
    pair: Sequence[Result], names: Sequence[str], first: int, only: Filter, every_case: bool
) -> list[Section]:
    """A task has one row of each machine, so its counts are not those of `jido compare`.

    A is the faster, so that these ratios point the same way as the others.
    """
    found = compared(pair[first], pair[1 - first])
    if not found:
        return []
    found = only.of_comparison(found)
    rest = comparison.sections(found) if every_case else []
    lead = Note(f"A is {names[first]} and B is {names[1 - first]}. {comparison.summary(found)}")
    return [Section("Case by case", [lead]), *rest] if found.cases or rest else []


def _overview(
    results: Sequence[Result],
    heads: Sequence[Cell],
    tasks: Sequence[MachineTask],
    behind: Mapping[int, TimeGap | None],
) -> list[Block]:
    places: Counter[tuple[int, str | None]] = Counter(
        (machine, each.place)
        for task in tasks
        for machine, each in task.items()
        if not each.row.case.emulated
    )
    rows: list[list[Cell | str]] = []
    for machine, (result, head) in enumerate(zip(results, heads, strict=True)):
        subject, hardware = scorecard.subject(result), parts.hardware(result)
        counts = [f"{places[machine, place]:,}" for place in _PLACES]
        about = hardware if subject in hardware else subject
        about = about.removeprefix(head.text).removeprefix(", ") if subject == head.text else about
        time = Cell(units.ratio(1) if machine not in behind and any(behind.values()) else "")
        if gap := behind.get(machine):
            time = Cell(units.ratio(gap.ratio), parts.TONES.get(gap.verdict, ""), gap.verdict)
        rows.append(
            [
                head,
                time,
                *counts,
                about,
                units.moment(result.created_at),
            ]
        )
    key = (
        "The time is over that of the best, with each operation counting equally. The other "
        'figures count tasks. "Same" means shown to be close. An inconclusive gap is one that '
        "noise, contention or the luck of one process could explain: to settle it, measure again "
        "on quiet machines with a larger --budget. A run counts with its fastest native backend, "
        "and a qualification with its weakest device."
    )
    if not any(place for _, place in places):
        key = "No task was timed natively and alike on two of them, so nothing is ranked."
    header = ["machine", "time", *_PLACES, "hardware", "date, UTC"]
    table = Table(header, rows, "<>>>>><<", optional=[7, 3, 2, 4, 5, 6])
    return [table, *_what_each_measured(results, heads), Note(key, "dim")]


def _what_each_measured(results: Sequence[Result], heads: Sequence[Cell]) -> list[Note]:
    alike = grouped(zip(results, heads, strict=True), lambda pair: measured(pair[0]))
    notes = [
        Note(f"{some(head.text for _, head in own) if len(alike) > 1 else 'Measured'}: {what}.")
        for what, own in alike.items()
    ]
    return at_most(_MAX_PROBLEMS, notes)


def _scorecards(results: Sequence[Result], heads: Sequence[Cell]) -> list[Block]:
    rows = [
        [head, *parts.grade_cells(result)]
        for result, head in zip(results, heads, strict=True)
        if result.qualification
    ]
    text = "These were scored against different references, so their grades do not compare."
    mixed = Note(text, "warn", hint="--profile sets one.")
    table = Table(["machine", *parts.GRADE_HEADER], rows, "<" + parts.GRADE_ALIGN)
    if len({row[-1] for row in rows}) > 1:
        return [table, mixed]
    return [table] if rows else []


def _problems(results: Sequence[Result], names: Sequence[str]) -> list[Note]:
    found = []
    for result, name in zip(results, names, strict=True):
        health = result.qualification.health if result.qualification else None
        notes = [note for note in parts.problems(result) if note.tone != "dim"]
        if health:
            faults = [each for each in health.findings if each.outcome in ("warn", "fail")]
            notes = [Note(text, parts.TONES[o], o) for o, text in scorecard.merged(faults)]
        notes += parts.unfinished(result)
        found += [Note(f"{name}: {note.text}", note.tone, note.badge) for note in notes]
    return sorted(found, key=lambda note: note.tone != "bad")


def _task_name(case: Case | Named) -> str:
    threads = [part for part in case.case_id.split("/") if part.startswith("threads=")]
    if benchmark := case.params.get("benchmark"):
        size = case.params.get("bytes")
        return f"{benchmark} {units.size(size) if isinstance(size, int) else ''}".strip()
    return units.words(view.title(case), *threads, case.dtype)


def _heat_map(names: Sequence[str], tasks: Sequence[MachineTask]) -> list[Block]:
    def work(task: MachineTask) -> str:
        case = next(iter(task.values())).row.case
        name = case.params.get("benchmark") or units.words(view.work(case), case.dtype)
        return view.starred(str(name), case.emulated)

    groups = grouped((task for task in tasks if next(iter(task.values())).place), work)
    flops = _flops_unit(tasks)
    rows = [
        [Cell(name), *(_heat(machine, group, flops) for machine in range(len(names)))]
        for name, group in groups.items()
    ]
    table = Table(["", *names], rows, "<" + ">" * len(names))
    key = units.words(
        "Time over that of each task's fastest. It and the rate beside it are geometric means over "
        "the tasks that it finished. ? marks one that is inconclusive at some task. A run's times "
        "by the host's clock are those of its least disturbed rounds.",
        any(each.row.case.emulated for task in tasks for each in task.values()) and parts.EMULATED,
    )
    return [table, Note(key, "dim")] if rows else []


def _flops_unit(tasks: Sequence[MachineTask]) -> str:
    return view.flops_unit(each.row.case for task in tasks for each in task.values())


def _heat(machine: int, tasks: Sequence[MachineTask], flops: str) -> Cell:
    own = [task[machine] for task in tasks if machine in task]
    ranked = [each for each in own if each.place]
    peers = [each.row.case for task in tasks for each in task.values()]
    return parts.share_cell(own, ranked, len(tasks), flops, peers, lambda x: units.ratio(1 / x))


def _benchmarks(results: Sequence[Result], names: Sequence[str]) -> list[Block]:
    """Figures alone, which an imported report and a node of another size have too."""
    flops = view.flops_unit(c for each in results if each.qualification for c in each.results)
    columns = [
        (name, {line.name: line for line in scorecard.lines(result, flops)})
        for name, result in zip(names, results, strict=True)
        if result.qualification
    ]

    def cell(line: scorecard.Line | None) -> Cell:
        if line is None or line.failed:
            return Cell(line.detail, "bad") if line else Cell("")
        return Cell(view.starred(f"{line.span} {line.unit}", "(emulated)" in line.detail))

    rows = [
        [Cell(benchmark), *(cell(lines.get(benchmark)) for _, lines in columns)]
        for benchmark in dict.fromkeys(name for _, lines in columns for name in lines)
    ]
    header = ["least to most", *(name for name, _ in columns)]
    return [Table(header, rows, "<" + ">" * len(columns))] if rows else []


def _tasks(names: Sequence[str], tasks: Sequence[MachineTask]) -> list[Block]:
    rows: list[list[Cell | str]] = []
    flops = _flops_unit(tasks)
    every = (each.row.case for task in tasks for each in task.values())
    mixed = len({methods.case_in_words(case) for case in every if case.timing}) > 1
    for task in tasks:
        peers = [each.row.case for each in task.values()]
        for position, (machine, each) in enumerate(task.items()):
            case, against = each.row.case, each.behind if position else None
            if not position:
                rows.append([_task_name(case)])
            rows.append(
                [
                    names[machine],
                    view.starred(case.label, case.emulated) + view.on(case.device),
                    view.rate_text(case, flops, peers),
                    units.ratio(against.ratio) if against else "",
                    units.span(against.ci95) if against else "",
                    parts.toned(each.place, note=" ".join(view.doubts(case)))
                    if each.place
                    else parts.unranked_cell(case),
                    methods.case_in_words(case) if case.timing and mixed else "",
                ]
            )
    header = ["machine", "backend", "rate", "time", "95% interval", "", "timed as"]
    key = "The time is over that of each task's first row."
    table = Table(header, rows, "<<>>><<", optional=[4, 6, 1]).without_empty_columns()
    return [table, Note(key, "dim")] if rows else []
