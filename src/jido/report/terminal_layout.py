"""Tables and paragraphs made to fit the terminal. Nothing here reads markup.

`rich.table` has no cell that spans columns, and takes several times as long for a large run.
"""

from collections.abc import Iterator, Sequence
from textwrap import wrap

from rich.cells import cell_len
from rich.text import Text

from jido.report.document import Cell, Footnote, Table, as_cell
from jido.report.units import plain, shortened

_Styled = tuple[str, str]

_LEAST_NAME_WIDTH = 12
_LEAST_WRAPPED_WIDTH = 24
_LINES_BETWEEN_HEADERS = 24

STYLES = {"": "", "good": "green", "warn": "yellow", "bad": "red", "dim": "dim"}
"""By a document's tone."""


def paragraph(
    text: str, width: int, lead: str = "", style: str = "", least: int = 20
) -> Iterator[Text]:
    """Wrapped text, hanging under `lead`."""
    lead = plain(lead)
    lines = wrap(plain(text), max(width - cell_len(lead), least), break_on_hyphens=False) or [""]
    for position, line in enumerate(lines):
        yield Text((" " * cell_len(lead) if position else lead) + line, style)


class _Footnotes:
    """Those of one kind share a number, and the first is quoted."""

    def __init__(self) -> None:
        self._kinds: dict[str, tuple[int, dict[str, None]]] = {}

    def mark(self, footnote: Footnote) -> str:
        kind = footnote.kind or footnote.text
        number, texts = self._kinds.setdefault(kind, (len(self._kinds) + 1, {}))
        texts[footnote.text] = None
        return f"[{number}]"

    def lines(self, width: int) -> Iterator[Text]:
        if self._kinds:
            yield Text()
        for number, (first, *others) in self._kinds.values():
            more = " (That is the first; --json has each case's own.)" if others else ""
            yield from paragraph(first + more, width, f"[{number}] ")


def draw(table: Table, width: int) -> Iterator[Text]:
    """Where it is too wide, optional columns go, and then the last wraps or a name is shortened.

    What is still too wide goes on underneath, with its first column again.
    """
    footnotes = _Footnotes()
    header = [(plain(name), "dim") for name in table.header]
    rows = [[_styled(as_cell(cell), footnotes) for cell in row] for row in table.rows]
    if any(len(row) == 1 for row in rows):
        for row in [header, *(row for row in rows if len(row) > 1)]:
            row[0] = f" {row[0][0]}", row[0][1]
    widths = _widths(header, rows)
    for at in table.optional:
        if at in widths and sum(widths.values()) + 2 * (len(widths) - 1) > width:
            del widths[at]
    for number, part in enumerate(_fitted(widths, table.align, width)):
        if number:
            yield Text()
        yield from _lines(header, rows, part, table.align, width)
    yield from footnotes.lines(width)


def _styled(cell: Cell, footnotes: _Footnotes) -> _Styled:
    note = f"({cell.note})" if cell.text and cell.note else cell.note
    note = "".join(map(footnotes.mark, cell.footnotes)) or note
    style = STYLES[cell.tone] if cell.tone in ("", "dim") else f"bold {STYLES[cell.tone]}"
    return plain(f"{cell.text} {note}".strip()), style


def _widths(header: Sequence[_Styled], rows: Sequence[Sequence[_Styled]]) -> dict[int, int]:
    """By column, of those that have anything in them. A short row's last cell runs on."""
    widths = {0: 0}
    for row in rows:
        for at, (text, _) in enumerate(row if len(row) == len(header) else row[:-1]):
            if text:
                widths[at] = max(widths.get(at, 0), cell_len(text))
    return {at: max(widths[at], cell_len(header[at][0])) for at in sorted(widths)}


def _fitted(widths: dict[int, int], align: str, width: int) -> list[dict[int, int]]:
    """The columns of each part, with their widths."""
    excess = sum(widths.values()) + len(widths) - 1 - width
    if excess <= 0:
        return [widths]
    last = max(widths)
    room = widths[last] - excess - len(widths) + 1
    if align[last] == "<" and room >= _LEAST_WRAPPED_WIDTH:
        return [{**widths, last: room}]
    widest = max(widths, key=lambda at: widths[at] if align[at] == "<" else 0)
    if align[widest] == "<" and widths[widest] - excess >= _LEAST_NAME_WIDTH:
        return [{**widths, widest: widths[widest] - excess}]
    most = max(width // 2 - 1, 9)
    (_, first), *others = ((at, min(own, most)) for at, own in widths.items())
    parts = [{0: first}]
    for at, own in others:
        if len(parts[-1]) > 1 and sum(parts[-1].values()) + len(parts[-1]) + own > width:
            parts.append({0: first})
        parts[-1][at] = own
    return parts


def _lines(
    header: Sequence[_Styled],
    rows: Sequence[Sequence[_Styled]],
    widths: dict[int, int],
    align: str,
    width: int,
) -> Iterator[Text]:
    gap = "  " if sum(widths.values()) + 2 * (len(widths) - 1) <= width else " "
    last = max(widths)

    def lines(row: Sequence[_Styled]) -> Iterator[Text]:
        line, whole = Text(), len(row) == len(header)
        cells = [(at, *row[at]) for at in widths if whole or at < len(row) - 1]
        # The end of a row wraps under itself.
        end = None if whole else row[-1]
        if whole and last and align[last] == "<":
            end = cells.pop()[1:]
        for at, text, style in cells:
            shown = shortened(text, widths[at])
            pad = " " * (widths[at] - cell_len(shown))
            left, right = ("", pad) if align[at] == "<" else (pad, "")
            line.append(left).append(shown, style).append(right + gap)
        if end and cell_len(end[0]) > width - line.cell_len:
            first, *rest = paragraph(end[0], width, " " * line.cell_len, end[1], least=1)
            yield from (line + first[line.cell_len :], *rest)
            return
        if end:
            line.append(*end)
        line.rstrip()
        yield line

    has_header = any(text.strip() for text, _ in header) and any(
        len(r) == len(header) for r in rows
    )
    if has_header:
        yield from lines(header)
    since_header = 0
    for row in rows:
        if len(row) > 1:
            yield from lines(row)
        else:
            if has_header and since_header > _LINES_BETWEEN_HEADERS:
                yield from (Text(), *lines(header))
                since_header = 0
            yield from paragraph(row[0][0], width, style="bold")
        since_header += 1
