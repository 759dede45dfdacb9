"""A large run in one screen: which backend is fastest at what, and what went wrong."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from rich.cells import cell_len

from jido.analysis.comparison.ranking import Overall
from jido.analysis.disqualification import counted_status
from jido.analysis.grouping import grouped
from jido.report import scorecard, terminal, units, view
from jido.report.document import Block, Cell, Document, Facts, Note, Section, Table, Tone, as_cell
from jido.report.documents import cases, parts
from jido.report.documents.run import Work, fastest_by_work, work_of
from jido.schema.result import Case, Result
from jido.wording import some

_MOST_NAME, _LEAST_NAME = 24, 6
_VERDICT_MARKS = {"same": "=", "inconclusive": "?"}
_MARKS = {
    "?": "inconclusive",
    "=": "same",
    "+": "faster at some shapes",
    "!": "failed at some",
    "*": "emulated",
    "-": "not ranked",
}

_USUAL_HEIGHT = 24
_FEW_PROBLEMS = 4
_FEW_ROWS = 4


@dataclass(frozen=True)
class _GridRow:
    work: Work
    cells: dict[str, Cell]
    winner: str
    best: Case | None
    limit: str

    @property
    def emulated(self) -> bool:
        return self.best is not None and self.best.emulated

    @property
    def name(self) -> str:
        device, op, dtype = self.work
        name = units.words(device != "cpu" and device, units.shortened(op, 16), dtype)
        return view.starred(name, self.emulated)


class Grid:
    def __init__(self, result: Result) -> None:
        fastest = fastest_by_work(result)
        self._rows = [
            _row(result, work, own, fastest.get(work))
            for work, own in grouped(result.results, work_of).items()
            if any(case.status == "ok" or case.failed for case in own)
        ]
        self._mixed = view.mixed_methods(result.results)
        self.native = sum(not row.emulated for row in self._rows)

    def __len__(self) -> int:
        return len(self._rows)

    def blocks(self, most: int, width: int) -> list[Block]:
        rows = self._chosen(most)
        if not rows:
            return []
        labels = list(dict.fromkeys(label for row in rows for label in row.cells))
        table, shown = _fitted(rows, labels, width)
        marks = {mark for row in rows for name in shown for mark in _text(row, name)}
        marks |= {mark for row in rows for mark in _text(row, row.winner)}
        marks |= {"*" for row in rows if row.emulated}
        key = [f"{mark} {meaning}" for mark, meaning in _MARKS.items() if mark in marks]
        left = len(self) - len(rows)
        kind = "emulated row" if len(rows) >= self.native else "row"
        hidden = units.joined(
            left and units.count(left, kind),
            len(labels) > len(shown) and units.count(len(labels) - len(shown), "backend"),
        )
        said = units.words(
            "%" in marks and "Speed as a share of the best's.",
            key and f"{', '.join(key)}.",
            hidden and f"Not shown: {hidden}.",
            self._mixed,
        )
        return [table, Note(said, "dim")] if said else [table]

    def _chosen(self, most: int) -> list[_GridRow]:
        """Native rows come first, and each operation and device gets one before any gets two."""
        order = {
            row.work: (row.emulated, position)
            for own in grouped(self._rows, lambda row: (*row.work[:2], row.emulated)).values()
            for position, row in enumerate(own)
        }
        chosen = set(sorted((row.work for row in self._rows), key=order.__getitem__)[:most])
        return [row for row in self._rows if row.work in chosen]


def _row(result: Result, work: Work, cases: Sequence[Case], found: Overall | None) -> _GridRow:
    by_label = grouped(cases, lambda case: case.label)
    cells = {label: _cell(label, own, found) for label, own in by_label.items()}
    if found is None:
        return _GridRow(work, cells, "", None, "")
    best = view.best(row.case for row in found.own)
    return _GridRow(work, cells, found.first, best, view.limit_text(best, result))


def _cell(label: str, own: Sequence[Case], found: Overall | None) -> Cell:
    if any(case.status == "incorrect" or "wrong_elsewhere" in view.doubts(case) for case in own):
        return Cell("wrong", "bad")
    failed = "!" if any(case.failed for case in own) else ""
    if found and label == found.first:
        if found.having("inconclusive"):
            return Cell(f"best?{failed}", "warn")
        if not found.behind:
            return Cell(f"only{failed}")
        same = "=" if found.having("same") else ""
        return Cell(f"best{same}{failed}", "" if found.own[0].case.emulated else "good")
    if found and label in found.behind:
        verdict, ahead = found.verdicts[label], "+" if label in found.ahead else ""
        text = units.share(1 / found.behind[label]) + _VERDICT_MARKS.get(verdict, "")
        return Cell(text + ahead + failed, "warn" if verdict == "inconclusive" else "")
    if failed:
        return Cell("failed", "bad")
    return Cell("*" if any(case.emulated for case in own) else "-", "dim")


def _text(row: _GridRow, label: str) -> str:
    return row.cells[label].text if label in row.cells else ""


def _fitted(rows: Sequence[_GridRow], labels: list[str], width: int) -> tuple[Table, list[str]]:
    """Names are cut, and then the backends that win least are left out. Gives those that stay."""
    for most in range(_MOST_NAME, _LEAST_NAME - 1, -1):
        names = _names(labels, most)
        # A column names the winner as long as there is room for whole names.
        for named in (True, False) if most == _MOST_NAME else (False,):
            table = _table(rows, names, named)
            if _width(table) <= width and len(set(names.values())) == len(names):
                return table, labels
    wins, names = Counter(row.winner for row in rows), _names(labels, 2 * _LEAST_NAME)
    kept = {label: names[label] for label in sorted(labels, key=lambda label: -wins[label])}
    while kept and _width(_table(rows, kept, named=True)) > width:
        kept.popitem()
    return _table(rows, kept, named=True), list(kept)


def _names(labels: Sequence[str], most: int) -> dict[str, str]:
    """By label. Those that begin alike keep their ends."""
    starts = Counter(units.cut(label, most) for label in labels)
    return {
        label: (units.cut if starts[units.cut(label, most)] == 1 else units.shortened)(label, most)
        for label in labels
    }


def _table(rows: Sequence[_GridRow], names: dict[str, str], named: bool) -> Table:
    flops = view.flops_unit(row.best for row in rows)
    body: list[list[Cell | str]] = [
        [
            row.name,
            *(row.cells.get(label, "") for label in names),
            _winner(row) if named else "",
            view.rate_text(row.best, flops, (x.best for x in rows if x.work[:2] == row.work[:2])),
            row.limit,
        ]
        for row in rows
    ]
    header = ["", *names.values(), "fastest", "its best", "limit"]
    return Table(header, body, "<" + ">" * len(names) + "<>>").without_empty_columns()


def _winner(row: _GridRow) -> Cell:
    cell = row.cells.get(row.winner, Cell(""))
    marks = "".join(mark for mark in cell.text if mark in _MARKS)
    return Cell(units.shortened(row.winner, _MOST_NAME) + marks, cell.tone)


def _width(table: Table) -> int:
    columns = zip(table.header, *table.rows, strict=True)
    return sum(1 + max(cell_len(as_cell(cell).text) for cell in own) for own in columns) - 1


@dataclass(frozen=True)
class _Problem:
    kind: str
    number: int
    cause: str
    tone: Tone


def document(result: Result, command: str, width: int, height: int) -> Document:
    """The fullest that leaves a line for the prompt. `command` shows everything."""
    grid, problems = Grid(result), list(_problems(result))
    closing = Facts([("Saved. See all:", command)], commands=True)
    took = f" in {result.duration_s:.0f} s" if result.duration_s else ""
    title = f"{scorecard.subject(result)}: {units.count(len(result.results), 'case')}{took}"
    limits = units.words(*(note.text for note in parts.ceilings(result)))
    solved = parts.solutions(result)
    known = sorted((x for x in result.totals if x.time_s), key=lambda each: each.time_s or 0)
    sums = (units.words(x.backend, x.dtype, units.duration(x.time_s or 0)) for x in known)
    weighted = [Note(f"Weighted total: {some(sums) or 'unknown'}.")] if result.totals else []
    ok = sum(counted_status(case, result) == "ok" for case in result.results)

    def arranged(rows: int, listed: int, whole_causes: bool = False) -> Document:
        notes = _notes(problems, listed, None if whole_causes else width)
        blocks: list[Block] = [*grid.blocks(rows, width - 2), *parts.unfinished(result), *notes]
        blocks += [*solved, *weighted]
        return Document(
            units.shortened(f"{title}, {ok:,} ok", width),
            limits if rows else "",
            [Section("", [*blocks, closing])],
        )

    def attempts() -> Iterator[tuple[Document, int]]:
        rows, listed = min(len(grid), height), min(len(problems), height)
        for lines in (min(height, _USUAL_HEIGHT), height):
            yield arranged(rows, listed, whole_causes=True), lines
            yield arranged(rows, listed), lines
        # Emulated rows give way first, and failures last.
        for least_rows, least_listed in ((grid.native, _FEW_PROBLEMS), (_FEW_ROWS, 1), (0, 0)):
            while rows > least_rows:
                rows -= 1
                yield arranged(rows, listed), height
            while listed > least_listed:
                listed -= 1
                yield arranged(rows, listed), height

    fitting = (each for each, lines in attempts() if terminal.height(each, width) < lines)
    least = Document("", "", [Section("", [Note(f"{cases.tally_of(result)}."), closing])])
    return next(fitting, least)


def _problems(result: Result) -> Iterator[_Problem]:
    """The worst first."""
    failed = (case for case in result.results if case.failed)
    for own in grouped(failed, lambda case: (case.status, case.label)).values():
        kind = parts.status_cell(own[0]).text
        yield _Problem(kind, len(own), _of_backend(own, own[0].reason), "bad")
    warned = ((case, *each) for case in result.results for each in view.warnings_of(case))
    by_code = grouped(warned, lambda each: each[1])
    if wrong := by_code.pop("wrong_elsewhere", []):
        cause = _of_backend([case for case, _, _ in wrong], "incorrect at another shape")
        yield _Problem("unranked", len(wrong), cause, "bad")
    for code, found in by_code.items():
        (first, _, cause), labels = found[0], {case.label for case, _, _ in found}
        who = f"{units.shortened(first.label, 20)}: " if len(labels) == 1 else ""
        yield _Problem(code.replace("_", " "), len(found), who + cause, "warn")
    for finding in result.environment.findings:
        yield _Problem("machine warning", 1, finding.message, "warn")
    skipped = [parts.why_not_run(case) for case in result.results if case.status == "skipped"]
    for reasons in grouped(skipped, view.cause_of).values():
        yield _Problem("skipped", len(reasons), reasons[0], "dim")
    if unsupported := [case for case in result.results if case.status == "unsupported"]:
        causes = grouped(unsupported, lambda case: view.cause_of(parts.why_not_run(case)))
        said = (_of_backend(own, parts.why_not_run(own[0])) for own in causes.values())
        yield _Problem("unsupported", len(unsupported), "; ".join(said), "dim")


def _of_backend(own: Sequence[Case], cause: str | None) -> str:
    who = some((units.shortened(case.label, 20) for case in own), 2)
    what = some((case.op for case in own), 1)
    return f"{who} at {what}: {cause}" if cause else f"{who} at {what}"


def _notes(problems: Sequence[_Problem], listed: int, width: int | None) -> list[Note]:
    """The first `listed` have their causes, in one line of `width`. The others are counted."""
    notes = [
        Note(each.cause, each.tone, f"{each.number:,} {each.kind}") for each in problems[:listed]
    ]
    if rest := problems[listed:]:
        counts = Counter[str]()
        for each in rest:
            counts[each.kind] += each.number
        text = ", ".join(f"{number:,} {kind}" for kind, number in counts.items())
        counted = [Note(text, rest[0].tone, "and" if listed else "")]
    else:
        counted = []
    if width:
        room = max(width - max((len(note.badge) for note in notes), default=0) - 3, 20)
        notes = [replace(note, text=units.cut(note.text, room)) for note in notes]
    return notes + counted
