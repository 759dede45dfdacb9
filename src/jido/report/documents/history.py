"""Many results as the history of each machine."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence, Set
from dataclasses import replace

from jido.analysis import methods
from jido.analysis.comparison.compare import compared, timed_differently
from jido.analysis.comparison.history import Departure, Visit, departures, histories, jobs
from jido.analysis.filters import EVERYTHING, Filter
from jido.analysis.rates import operation_key
from jido.report import charts, scorecard, units, view
from jido.report.chart import MAX_SERIES, Axis, DateAxis, Plot, Point, Series
from jido.report.document import Block, Cell, Document, Note, Section, Table, as_cell, at_most
from jido.report.documents import cases, comparison, load, parts
from jido.report.documents.history_answer import MAX_CHANGES, Job, answer, changed, part, run_name
from jido.report.documents.machines import Link
from jido.report.measured import measured
from jido.schema.comparison import Comparison
from jido.schema.result import Case, Result
from jido.wording import some

_MAX_PLOTS = 12
_MAX_PLOTS_EACH = 6
_MAX_RUNS = 100
"""Those that the table lists. The answer and the charts follow from all."""


def document(
    results: Sequence[Result], only: Filter = EVERYTHING, link: Link | None = None, name: str = ""
) -> Document:
    """`name` is for results that are known to be of one machine."""
    machines = histories(results)
    sections, plots_left = [Section("", parts.filter_notes(only))], _MAX_PLOTS
    for visits in machines:
        own = [only.of(visit.result) for visit in visits]
        found = departures(own)
        by_job = [[(own[at], found[at]) for at in job] for job in jobs(own, found)]
        most = min(max(_MAX_PLOTS // len(machines), 1), _MAX_PLOTS_EACH, plots_left)
        trends = parts.plot_section("", _trends(own, by_job), most).blocks
        plots_left -= most if trends else 0
        last = visits[-1].result
        title = scorecard.subject(last) + ("" if name else f", {parts.identity(last)}")
        title = f"{last.node}: {title}" if last.node and not name else title
        listed = visits[-_MAX_RUNS:]
        changes = [_change(visit, only) for visit in listed]
        links = [link(visit.result) if link else None for visit in listed]
        blocks: list[Block] = [*answer(by_job, own[-1])]
        blocks += _standing_changes(listed, changes, found[-_MAX_RUNS:])
        blocks.append(_visits(own[-_MAX_RUNS:], changes, found[-_MAX_RUNS:], links))
        if len(listed) < len(visits):
            text = f"These are the latest {_MAX_RUNS} of {len(visits):,} runs. All of them count."
            blocks.append(Note(text, "dim"))
        sections.append(Section(title, [*blocks, *trends]))
    count = units.count(sum(map(len, machines)), "result")
    whose = "" if name else f" of {units.count(len(machines), 'machine')}"
    return Document(
        name or "History", f"{count}{whose}. Times are in UTC.", parts.present(sections)
    )


def _change(visit: Visit, only: Filter) -> Comparison | None:
    change = compared(visit.earlier, visit.result) if visit.earlier else None
    return change and only.of_comparison(change)


def _against_normal(found: Sequence[Departure]) -> Cell:
    if not found:
        return Cell(units.MISSING, "dim")
    worst = next(iter(changed(found)), found[0])
    note = units.joined(worst.verdict, worst.scope != "run" and part(worst))
    tone = parts.TONES[worst.verdict] if changed(found) else ""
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
    results: Sequence[Result],
    changes: Sequence[Comparison | None],
    found: Sequence[Sequence[Departure]],
    links: Sequence[str | None],
) -> Table:
    rows: list[list[Cell | str]] = [
        [
            Cell(units.moment(result.created_at), link=link),
            _against_normal(own),
            _outcome(result),
            measured(result),
            # Two runs alone resolve less, and would contradict the normal.
            _verdicts(change, only_lost=bool(own)),
            some(map(comparison.change, change.differences if change else [])),
        ]
        for result, change, own, link in zip(results, changes, found, links, strict=True)
    ]
    header = ["run", "speed", "outcome", "measured", "against the one before", "what differs"]
    optional = [5] if any(as_cell(row[4]).tone for row in rows) else [5, 4]
    if len({row[3] for row in rows}) == 1:
        optional.insert(0, 3)
    return Table(header, rows[::-1], "<<<<<<", optional).without_empty_columns()


def _standing_changes(
    visits: Sequence[Visit],
    changes: Sequence[Comparison | None],
    found: Sequence[Sequence[Departure]],
) -> Iterator[Note]:
    """What each case lost or gained, unless it has run well since or the normal has told."""
    later: set[str] = set()
    for visit, change, own in zip(visits[::-1], changes[::-1], found[::-1], strict=True):
        if change and visit.earlier:
            notes = list(_changes(change, later, {c.case_id for d in own for c in d.cases}))
            name = run_name(visit.result)
            if visit is visits[-1]:
                name, notes = "the newest", [*notes, *comparison.not_compared(change)]
            if notes:
                yield Note(f"In {name}, against that of {units.moment(visit.earlier.created_at)}:")
                yield from at_most(MAX_CHANGES, notes, hint="jido compare lists them all.")
            later.update(each.case_id for each in change.changed if each.regression)
        later.update(case.case_id for case in visit.result.results if case.status == "ok")


def _changes(change: Comparison, later: Set[str], judged: Set[str]) -> Iterator[Note]:
    """The worst first, without the cases that a `later` run speaks for."""
    for lost in change.changed:
        if lost.regression and lost.case_id not in later:
            yield Note(comparison.describe(lost), "bad", "lost")
    told = later | judged
    for case in sorted(change.cases, key=lambda case: -case.ratio):
        if case.verdict in ("faster", "slower") and case.case_id not in told:
            size = units.over_or_under(1 / case.ratio, "that run's")
            text = units.words(f"{view.full_name(case)}: its speed is {size}.", case.note)
            yield Note(text, parts.TONES[case.verdict], case.verdict)


def _trends(results: Sequence[Result], by_job: Sequence[Job]) -> Iterator[Plot]:
    """Of each operation and dtype, the task that was measured most often; of those, the last."""
    x = DateAxis()
    yield from _speed_trend(by_job, x)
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


def _speed_trend(by_job: Sequence[Job], x: DateAxis) -> Iterator[Plot]:
    series: list[Series] = []
    for job in by_job:
        points = [Point(x.place(run.created_at), 100 * own[0].speed) for run, own in job if own]
        if len(points) > 1 and len(series) < MAX_SERIES - 1:
            series.append(Series(measured(job[-1][0]), points, len(series)))
    if series:
        days = [x.place(run.created_at) for job in by_job for run, _ in job]
        normal = [Point(min(days), 100), Point(max(days), 100)]
        series.append(Series("normal", normal, len(series), "line"))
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
