"""Many results as the history of each machine."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import takewhile

from jido.analysis import methods
from jido.analysis.comparison.compare import timed_differently
from jido.analysis.comparison.history import LEAST_RUNS, Departure, Visit, departures, histories
from jido.analysis.comparison.ranking import operation_name
from jido.analysis.filters import EVERYTHING, Filter
from jido.analysis.rates import operation_key
from jido.report import charts, scorecard, units, view
from jido.report.chart import Axis, DateAxis, Plot, Point, Series
from jido.report.document import Block, Cell, Document, Note, Section, Table, as_cell, at_most
from jido.report.documents import cases, comparison, load, parts
from jido.report.documents.machines import Link
from jido.schema.comparison import Comparison
from jido.schema.result import Case, Result
from jido.wording import some

_MAX_PLOTS = 12
_MAX_PLOTS_EACH = 6
_MAX_CHANGES = 12


def document(
    results: Sequence[Result], only: Filter = EVERYTHING, link: Link | None = None, name: str = ""
) -> Document:
    """`name` is for results that are known to be of one machine."""
    machines = histories(results)
    sections, plots_left = [Section("", parts.filter_notes(only))], _MAX_PLOTS
    for visits in machines:
        shown = [
            replace(v, result=only.of(v.result), change=v.change and only.of_comparison(v.change))
            for v in visits
        ]
        own = [visit.result for visit in shown]
        found = departures(own)
        most = min(max(_MAX_PLOTS // len(machines), 1), _MAX_PLOTS_EACH, plots_left)
        trends = parts.plot_section("", _trends(own, found), most).blocks
        plots_left -= most if trends else 0
        last = visits[-1].result
        host = f", host {last.machine.host_id[:8]}" if last.machine.host_id else ""
        title = scorecard.subject(last) + ("" if name else f", {parts.identity(last)}{host}")
        title = f"{last.node}: {title}" if last.node and not name else title
        table = _visits(shown, found, [link(visit.result) if link else None for visit in visits])
        blocks = [*_answer(own, found), *_latest(shown[-1], found[-1]), table, *trends]
        sections.append(Section(title, blocks))
    count = units.count(sum(map(len, machines)), "result")
    whose = "" if name else f" of {units.count(len(machines), 'machine')}"
    return Document(
        name or "History", f"{count}{whose}. Times are in UTC.", parts.present(sections)
    )


def _part(departure: Departure) -> str:
    case = departure.cases[0]
    return {
        "run": "the whole run",
        "device": case.device or "the node",
        "backend": case.label,
        "operation": operation_name(case),
        "case": view.full_name(case),
    }[departure.scope]


def _size(departure: Departure) -> str:
    return units.over_or_under(departure.speed, "its normal")


def _changed(found: Sequence[Departure]) -> list[Departure]:
    """The slowest first."""
    return sorted((d for d in found if d.verdict in ("faster", "slower")), key=lambda d: d.speed)


def _since(results: Sequence[Result], found: Sequence[Sequence[Departure]], verdict: str) -> str:
    judged = [(result, own[0]) for result, own in zip(results, found, strict=True) if own]
    streak = list(takewhile(lambda pair: pair[1].verdict == verdict, reversed(judged)))
    if len(streak) < 2:
        return ""
    began = units.moment(streak[-1][0].created_at)
    return f"It has been {verdict} for {len(streak):,} runs, since {began}."


def _answer(results: Sequence[Result], found: Sequence[Sequence[Departure]]) -> list[Note]:
    """How the newest result stands against the machine's normal."""
    if not found[-1]:
        text = (
            f"The newest run is not held against a normal. That takes {LEAST_RUNS} earlier runs "
            "of the same cases, undisturbed by other work."
        )
        return [Note(text, "dim")]
    whole, *others = found[-1]
    text = f"The newest run's speed is {_size(whole)}."
    if whole.verdict == "inconclusive":
        text += " Chance could explain that, and could hide a small change. More runs will tell."
    elif whole.verdict != "same":
        text = units.words(text, _since(results, found, whole.verdict))
    notes = [
        Note(
            f"In the newest run, {_part(each)} is {_size(each)}.",
            parts.TONES[each.verdict],
            each.verdict,
        )
        for each in _changed(others)
    ]
    overall = Note(text, parts.TONES.get(whole.verdict, ""), whole.verdict)
    began, ended = map(units.moment, whole.normal_dates)
    key = f"The normal is the median of its runs from {began} to {ended}. "
    key += f"From run to run it varies by about {whole.spread:.0%}."
    if notes and not _changed([whole]):  # One slow GPU matters more than a normal mean.
        overall = replace(overall, text=f"As a whole, its speed is {_size(whole)}.")
        return [*at_most(_MAX_CHANGES, notes), overall, Note(key, "dim")]
    return [overall, *at_most(_MAX_CHANGES, notes), Note(key, "dim")]


def _against_normal(found: Sequence[Departure]) -> Cell:
    if not found:
        return Cell(units.MISSING, "dim")
    worst = next(iter(_changed(found)), found[0])
    note = units.joined(worst.verdict, worst.scope != "run" and _part(worst))
    tone = parts.TONES[worst.verdict] if _changed(found) else ""
    return Cell(units.over_or_under(worst.speed, "normal"), tone, note)


def _verdicts(change: Comparison | None, only_lost: bool) -> Cell:
    if change is None:
        return Cell(units.MISSING, "dim")
    counts: Counter[str] = Counter(case.verdict for case in change.cases if not only_lost)
    counts["lost"] = sum(case.regression for case in change.changed)
    counts["timed differently"] = sum(map(timed_differently, change.changed))
    order = ("lost", "slower", "faster", "same", "inconclusive", "timed differently")
    text = ", ".join(f"{counts[word]:,} {word}" for word in order if counts[word])
    worse = counts["lost"] or counts["slower"]
    return Cell(text or units.MISSING, "bad" if worse else "good" if counts["faster"] else "")


def _outcome(result: Result) -> Cell:
    text, bad = cases.tally_of(result), any(case.failed for case in result.results)
    if result.qualification:
        grade, health, *_ = parts.grade_cells(result)
        text, bad = f"{grade.text}, health {health.text}", "bad" in (grade.tone, health.tone)
    if result.load:
        host = "" if result.load.server.is_local else "On another host: "
        text = host + load.sentence(result)
    return Cell(text, "bad" if bad else "", "" if result.complete else "unfinished")


def _visits(
    visits: Sequence[Visit], found: Sequence[Sequence[Departure]], links: Sequence[str | None]
) -> Table:
    rows: list[list[Cell | str]] = [
        [
            Cell(units.moment(visit.result.created_at), link=link),
            _against_normal(own),
            _outcome(visit.result),
            visit.result.kind,
            # Two runs alone resolve less, and would contradict the normal.
            _verdicts(visit.change, only_lost=bool(own)),
            some(map(comparison.change, visit.change.differences if visit.change else [])),
        ]
        for visit, own, link in zip(visits, found, links, strict=True)
    ]
    header = ["measured", "speed", "outcome", "kind", "against the one before", "what differs"]
    optional = [3, 5] if any(as_cell(row[4]).tone for row in rows) else [3, 5, 4]
    return Table(header, rows[::-1], "<<<<<<", optional).without_empty_columns()


def _latest(visit: Visit, found: Sequence[Departure]) -> list[Block]:
    """What the newest result lost or gained, the worst first, unless the normal has told."""
    if not (visit.change and visit.earlier):
        return []
    lost = (case for case in visit.change.changed if case.regression)
    notes = [Note(comparison.describe(case), "bad", "lost") for case in lost]
    notes += comparison.not_compared(visit.change)
    judged = {case.case_id for each in found for case in each.cases}
    for case in sorted(visit.change.cases, key=lambda case: -case.ratio):
        if case.verdict in ("faster", "slower") and case.case_id not in judged:
            size = units.over_or_under(1 / case.ratio, "that run's")
            text = units.words(f"{view.full_name(case)}: its speed is {size}.", case.note)
            notes.append(Note(text, parts.TONES[case.verdict], case.verdict))
    lead = Note(f"The newest, against that of {units.moment(visit.earlier.created_at)}:")
    return (
        [lead, *at_most(_MAX_CHANGES, notes, hint="jido compare lists them all.")] if notes else []
    )


def _trends(results: Sequence[Result], found: Sequence[Sequence[Departure]]) -> Iterator[Plot]:
    """Of each operation and dtype, the task that was measured most often; of those, the last."""
    x = DateAxis()
    yield from _speed_trend(results, found, x)
    yield from _score_trend(results, x)
    works: dict[object, dict[str, list[tuple[float, Case]]]] = defaultdict(
        lambda: defaultdict(list)
    )
    for result in results:
        for case in [] if result.qualification or result.load else result.results:
            title = view.title(case, with_threads="/threads=" in case.case_id)
            title = f"{title} {case.dtype or ''}".strip() + view.on(case.device)
            works[case.device, view.work(case), case.dtype, operation_key(case)][title].append(
                (x.place(result.created_at), case)
            )
    hue = charts.hues(case.label for result in results for case in result.results)

    def times(points: Sequence[tuple[float, Case]]) -> int:
        return len({day for day, case in points if case.status == "ok"})

    # Each operation gets a chart before any gets a second.
    turns: Counter[str] = Counter()
    ordered = []
    for tasks in works.values():
        title, points = max(reversed(tasks.items()), key=lambda pair: times(pair[1]))
        alike = _timed_as_last(points)
        if times(alike) > 1 and (plot := charts.curves(title, x, alike, hue)):
            if left := len(points) - len(alike):
                said = f"Left out, as timed differently: {units.count(left, 'earlier point')}."
                plot = replace(plot, caption=units.words(plot.caption, said))
            turns[points[0][1].op] += 1
            ordered.append((turns[points[0][1].op], plot))
    yield from (plot for _, plot in sorted(ordered, key=lambda pair: pair[0]))


def _timed_as_last(points: Sequence[tuple[float, Case]]) -> list[tuple[float, Case]]:
    """A change of method would be drawn as a change of speed."""
    last = {case.label: case for _, case in points if case.timing}

    def is_alike(case: Case) -> bool:
        same = methods.case_in_words(case) == methods.case_in_words(last[case.label])
        return same and not any(methods.is_outdated(case, other) for other in last.values())

    return [(day, case) for day, case in points if not case.timing or is_alike(case)]


def _speed_trend(
    results: Sequence[Result], found: Sequence[Sequence[Departure]], x: DateAxis
) -> Iterator[Plot]:
    points = [
        Point(x.place(result.created_at), 100 * own[0].speed)
        for result, own in zip(results, found, strict=True)
        if own
    ]
    if len(points) > 1:
        normal = [Point(x.place(results[0].created_at), 100), Point(points[-1].x, 100)]
        series = [Series("the whole run", points, 0), Series("normal", normal, 1, "line")]
        yield Plot("Speed against its normal", x, Axis("% of normal"), series)


def _score_trend(results: Sequence[Result], x: DateAxis) -> Iterator[Plot]:
    """Only scores against the references of the newest make one curve."""
    scored = [
        (x.place(result.created_at), result.qualification.scores)
        for result in results
        if result.qualification and result.qualification.scores.profile
    ]
    alike = [(n, scores) for n, scores in scored if scores.profile == scored[-1][1].profile]
    if len(alike) > 1 and (profile := alike[-1][1].profile):
        series = [
            Series(name, [Point(n, scorecard.indices(scores)[name]) for n, scores in alike], hue)
            for hue, name in enumerate(("Ornn-I", "Ornn-T"))
        ]
        title = f"Scores against {scorecard.profile_name(profile)}"
        yield Plot(title, x, Axis("score", from_zero=True), series)
