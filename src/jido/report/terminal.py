"""A document in the terminal. Nothing here reads markup, so users' text stays text."""

import math
from collections.abc import Iterator, Sequence

from rich.text import Text

from jido.report.chart import Chart
from jido.report.document import Block, Document, Facts, Note, Plots, Section, Table, Tiles, as_cell
from jido.report.terminal_layout import STYLES, draw, paragraph
from jido.report.units import plain

_LABEL_WIDTH, _MAX_LABEL_WIDTH = 13, 26
_BAR_WIDTH = 40


def render(document: Document, width: int) -> Iterator[Text]:
    headed = bool(document.title)
    if headed:
        yield from paragraph(document.title, width, style="bold")
    if document.subtitle:
        yield from paragraph(document.subtitle, width, style="dim")
    for position, section in enumerate(document.sections):
        if headed or position:
            yield Text()
        yield from _section(section, width)


def height(document: Document, width: int) -> int:
    """The lines that it takes, counting those that the terminal has to fold."""
    return sum(max(math.ceil(line.cell_len / width), 1) for line in render(document, width))


def render_sections(sections: Sequence[Section], width: int) -> Iterator[Text]:
    return render(Document("", "", sections), width)


def render_charts(charts: Sequence[Chart], width: int) -> Iterator[Text]:
    from jido.report import terminal_charts

    for position, chart in enumerate(charts):
        if position:
            yield Text()
        yield from terminal_charts.draw(chart, width)


def _section(section: Section, width: int) -> Iterator[Text]:
    if section.title:
        yield from paragraph(section.title, width, style="bold underline")
    badges = [len(block.badge) for block in section.blocks if isinstance(block, Note)]
    indent = "  " if any(isinstance(block, Facts) for block in section.blocks) else ""
    previous: Block | None = None
    for block in section.blocks:
        if isinstance(previous, Table | Tiles):
            yield Text()
        previous = block
        if isinstance(block, Table):
            lines = draw(block, width - len(indent))
            yield from (Text(indent) + line if indent else line for line in lines)
        elif isinstance(block, Note):
            lead = f"  {block.badge:{max(badges)}} " if block.badge else ""
            yield from paragraph(block.full_text, width, lead, STYLES[block.tone])
        elif isinstance(block, Tiles):
            yield from _tiles(block, width)
        elif isinstance(block, Facts):
            yield from _facts(block, width)
        elif isinstance(block, Plots):
            # A dot for each backend within one row needs more than a line of text.
            yield from render_charts([plot for plot in block.plots if not plot.rows], width)


def _tiles(tiles: Tiles, width: int) -> Iterator[Text]:
    line = Text()
    for position, cell in enumerate(cell for cell in tiles.cells if cell.share is None):
        text, style = plain(cell.text), f"bold {STYLES[cell.tone]}"
        if tiles.graded and not position:
            line.append("  ").append(f"[ {text.upper()} ]", f"{style} reverse")
        else:
            line.append(f"  {plain(cell.note)}: ").append(text, style)
    yield line
    gauges = [cell for cell in tiles.cells if cell.share is not None]
    if gauges:
        yield Text()
    for cell in gauges:
        share = cell.share or 0
        style = "green" if share >= 0.8 else "yellow" if share >= 0.6 else "red"
        drawn = _gauge(share, min(_BAR_WIDTH, width - 21), style)
        yield Text.assemble(plain(f"  {cell.note:10}{cell.text:>6}  "), drawn)


def _gauge(share: float, width: int, style: str) -> Text:
    """Filled to an eighth of a cell, and never beyond its width."""
    whole, eighths = divmod(round(min(max(share, 0), 1) * width * 8), 8)
    filled = "█" * whole + " ▏▎▍▌▋▊▉"[eighths].strip()
    return Text.assemble((filled, style), ("·" * (width - len(filled)), "dim"))


def _facts(facts: Facts, width: int) -> Iterator[Text]:
    lengths = [len(name) for name, _ in facts.pairs if len(name) <= _MAX_LABEL_WIDTH]
    label_width = max([_LABEL_WIDTH, *lengths])
    for name, given in facts.pairs:
        cell, lead = as_cell(given), f"  {name:{label_width}} "
        if facts.commands:
            yield Text(plain(lead + cell.text))
        else:
            yield from paragraph(cell.text, width, lead, STYLES[cell.tone])
        if cell.note:
            yield from paragraph(cell.note, width, " " * len(lead), "dim")
