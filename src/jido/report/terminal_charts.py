"""Charts in the terminal, by plotext. It gets numbers only: names are laid out around it."""

import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import groupby
from typing import Any

import numpy as np
import plotext  # type: ignore[import-untyped]
from rich.cells import cell_len, set_cell_size
from rich.text import Text

from jido.report import units, view
from jido.report.chart import Axis, Bars, Chart, Histogram, Plot, Series
from jido.report.terminal_layout import paragraph

_COLOURS = (4, 3, 2, 1, 5, 6, 12, 11, 10, 9)
_SYMBOLS = "ox+#@%&=vs"
_EMULATED_SYMBOL, _FAINT_SYMBOL = "*", "·"
_MIN_WIDTH, _MAX_WIDTH = 24, 120
_ONE_FIGURE = threading.Lock()


def draw(chart: Chart, width: int) -> list[Text]:
    width = min(max(width, _MIN_WIDTH), _MAX_WIDTH)
    title = paragraph(chart.title, width, style="bold")
    if isinstance(chart, Bars):
        body = _bars(chart, width)
    else:
        body = _plot(chart, width) if isinstance(chart, Plot) else _histogram(chart, width)
    caption = chart.full_caption if isinstance(chart, Plot) else chart.caption
    return [*title, *body, *(paragraph(caption, width, style="dim") if caption else ())]


@contextmanager
def _figure(width: int, height: int) -> Iterator[Any]:
    with _ONE_FIGURE:
        figure = plotext.figure
        figure.clear()
        plotext.terminal.limit(False, False)
        figure.theme("colorless")
        figure.plot_size(width, height)
        yield figure


def _lines(figure: Any, trimmed: bool = True) -> list[Text]:
    lines = [Text.from_ansi(line) for line in figure.build().string().splitlines()]
    for line in lines if trimmed else ():
        line.rstrip()
    return lines


def _colour(hue: int) -> int:
    return _COLOURS[hue % len(_COLOURS)]


def _marker(symbol: str, hue: int) -> Any:
    return plotext.marker(symbol, plotext.pixel(_colour(hue)))


def _symbol(series: Series) -> str:
    if series.faint:
        return _FAINT_SYMBOL
    return _EMULATED_SYMBOL if series.emulated else _SYMBOLS[series.hue % len(_SYMBOLS)]


def _bars(chart: Bars, width: int) -> Iterator[Text]:
    names = [units.shortened(units.plain(bar.name), width // 3) for bar in chart.bars]
    texts = [units.plain(bar.text) for bar in chart.bars]
    lead = min(max(map(cell_len, names)), width // 3)
    room = max(width - lead - max(*map(cell_len, texts), 26) - 4, 4)
    most = max(bar.value or 0 for bar in chart.bars)
    with _figure(room, len(names)) as figure:
        figure.axes(False)
        for row, bar in enumerate(chart.bars):
            if bar.value:
                ends = figure.signal(
                    [0, bar.value / most], [-row] * 2, marker=_marker("▇", bar.hue)
                )
                figure.draw(ends.lines())
        for axis, limits in (("x", (0, 1)), ("y", (0.5 - len(names), 0.5))):
            figure.ruler(axis).frequency(0).alignment("edge").lim(*limits)
        drawn = _lines(figure, trimmed=False)
    for name, text, line in zip(names, texts, drawn, strict=True):
        whole = Text.assemble("  ", set_cell_size(name, lead), " ", line, " ", text)
        whole.truncate(width, overflow="ellipsis")
        yield whole


def _scaled(axis: Axis, value: float, limits: tuple[float, float]) -> float:
    """From 0 to 1, as the library works in single precision."""
    at, low, high = (math.log(each) if axis.log else each for each in (value, *limits))
    return (at - low) / (high - low)


def _rule(figure: Any, name: str, axis: Axis, limits: tuple[float, float], most: int) -> None:
    ticks = axis.ticks(*limits, max(most, 2))
    figure.ruler(name).lim(0, 1).ticks(
        [_scaled(axis, at, limits) for at in ticks], [*ticks.values()]
    )


def _plot(plot: Plot, width: int) -> Iterator[Text]:
    x_limits, y_limits = plot.limits()
    with _figure(width, 18 if width >= 60 else 14) as figure:
        lines, dots = [], []
        for series in plot.series:
            for shown, run in groupby(plot.drawn(series), key=bool):
                points = [(p.x, p.y) for p in run if p and p.y is not None]
                xs = [_scaled(plot.x, x, x_limits) for x, _ in points]
                ys = [_scaled(plot.y, y, y_limits) for _, y in points]
                if shown and series.style != "dots":
                    lines.append(
                        figure.signal(xs, ys, marker=_marker("braille", series.hue)).lines()
                    )
                if shown and series.style != "line":
                    dots.append(figure.signal(xs, ys, marker=_marker(_symbol(series), series.hue)))
        for signal in lines + dots:
            figure.draw(signal)
        _rule(figure, "x", plot.x, x_limits, width // 12)
        _rule(figure, "y", plot.y, y_limits, 6)
        drawn = _lines(figure) if lines or dots else []
    yield from drawn
    scales = [f"{axis.label} (log)" if axis.log else axis.label for axis in (plot.y, plot.x)]
    yield from paragraph(" against ".join(scales), width, style="dim")
    yield from _legend(plot, width)
    for series, point in plot.numbered():
        yield from paragraph(plot.describe(series, point), width, f"  {point.number}. ")


def _legend(plot: Plot, width: int) -> Iterator[Text]:
    line = Text()
    for series in plot.series:
        if not series.name:
            continue
        symbol = "⠒" if series.style == "line" else _symbol(series)
        name = units.shortened(units.plain(view.starred(series.name, series.emulated)), width // 2)
        entry = Text.assemble(
            "  ",
            (symbol, f"color({_colour(series.hue)})"),
            f" {name}",
        )
        if line and line.cell_len + entry.cell_len > width:
            yield line
            line = Text()
        line.append(entry)
    yield line


def _histogram(chart: Histogram, width: int) -> Iterator[Text]:
    """On a log axis, so that one slow call neither hides nor squeezes the rest into a column."""
    logs = np.log(chart.samples_s)
    limits = math.exp(logs.min() - 0.01), math.exp(logs.max() + 0.01)
    axis, bins = Axis("", log=True), width - 10
    counts, _ = np.histogram([_scaled(axis, s, limits) for s in chart.samples_s], bins, (0, 1))
    top, steps = int(counts.max()), max(width // 16, 1)
    places = [step / steps for step in range(steps + 1)]
    with _figure(width, 11) as figure:
        for position in np.flatnonzero(counts).tolist():
            column = [(position + 0.5) / bins] * 2, [0, int(counts[position])]
            figure.draw(figure.signal(*column, marker=_marker("█", 0)).lines())
        times = [units.duration(limits[0] * (limits[1] / limits[0]) ** at) for at in places]
        figure.ruler("x").alignment("edge").lim(0, 1).ticks(places, times)
        # Labels of a fixed width leave one column for each bin.
        figure.ruler("y").lim(0, top).ticks([0, top], [f"{count:8}" for count in (0, top)])
        drawn = _lines(figure)
    yield from drawn
