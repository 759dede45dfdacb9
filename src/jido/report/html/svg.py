"""A plot as inline SVG, by matplotlib. Its title and legend are the page's, so that they wrap."""

import hashlib
import io
import math
import re
import threading
import warnings
from collections.abc import Sequence
from typing import Any

import matplotlib
import numpy as np
from markupsafe import escape
from matplotlib.axes import Axes
from matplotlib.backends.backend_svg import FigureCanvasSVG
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from jido.report.chart import Plot, Series
from jido.report.units import plain, shortened

# Narrow enough that its text can be read on a phone. The page scales it up.
_WIDTH_IN, _HEIGHT_IN, _NUMBERED_HEIGHT_IN = 4.6, 2.9, 3.8
_CHARACTER_IN = 0.075
_POINTS_PER_INCH = 72
_NUMBER_SIZE = 10.0
_BESIDE = ((0, -8), (8, 0), (-8, 0), (0, 9), (8, -8), (-8, -8), (8, 8), (-8, 8))
_LONGEST_TITLE = 300
_GREY = "#808894"
# Mid tones, which show on a light page and on a dark one.
_COLOURS = (
    *("#2f7ed8", "#e8890c", "#1fa37a", "#d6455d", "#9467d6"),
    *("#a5714a", "#d96bb5", "#22b0c8", "#98a01c", _GREY),
)
# matplotlib's marker, and the same outline for the legend. Shapes serve where colours do not.
_SHAPES = (
    ("o", "M1 6a5 5 0 1 0 10 0a5 5 0 1 0-10 0"),
    ("s", "M2 2h8v8h-8z"),
    ("^", "M6 1l5 10h-10z"),
    ("D", "M6 1l5 5l-5 5l-5-5z"),
    ("v", "M1 1h10l-5 10z"),
    (">", "M1 1l10 5l-10 5z"),
    ("<", "M11 1v10l-10-5z"),
)
_STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",
    "text.parse_math": False,
    "text.usetex": False,
    "font.size": 9,
    "font.family": "sans-serif",
    "font.sans-serif": ["DejaVu Sans"],
}
# matplotlib reads its settings from one global table while it draws.
_SETTINGS = threading.Lock()


def draw(plot: Plot) -> str:
    # Ids must differ between the charts of a page, and not between two makings of it.
    salt = hashlib.sha256(ascii(plot).encode()).hexdigest()
    text = io.StringIO()
    with _SETTINGS, matplotlib.rc_context({**_STYLE, "svg.hashsalt": salt}):
        # The browser sets the text, in fonts of its own.
        warnings.filterwarnings("ignore", message=r"Glyph \d+ .*missing from")
        unsigned = dict.fromkeys(["Creator", "Date", "Format", "Type"])
        figure = _figure(plot)
        canvas: Any = FigureCanvasSVG(figure)
        canvas.print_svg(text, metadata=unsigned)
    drawn = text.getvalue()
    drawn = re.sub(r"<style.*?</style>", "", drawn[drawn.index("<svg") :], flags=re.DOTALL)
    drawn = re.sub(r'<g id="[^"]*"', "<g", drawn).rstrip().removesuffix("</svg>")
    return f"{drawn}{_over_the_points(plot, figure)}</svg>"


def legend_mark(series: Series) -> str:
    outline = "M0 5h12v2h-12z" if series.style == "line" else _SHAPES[series.hue % len(_SHAPES)][1]
    fill = "none" if series.emulated else _colour(series)
    return f'<path d="{outline}" stroke="{_colour(series)}" fill="{fill}"/>'


def _colour(series: Series) -> str:
    return _COLOURS[series.hue % len(_COLOURS)]


def _over_the_points(plot: Plot, figure: Figure) -> str:
    """An unseen circle with a title over each point, and the numbers of those that have one."""
    to_shares = figure.axes[0].transData - figure.transFigure
    width, height = figure.get_size_inches() * _POINTS_PER_INCH
    circles, numbers, taken = [], [], list[tuple[float, float]]()
    for series in plot.series:
        points = list(filter(None, plot.drawn(series)))
        places = np.array([(p.x, p.y) for p in points], dtype=float).reshape(-1, 2)
        for point, (across, up) in zip(points, to_shares.transform(places), strict=True):
            x, y, title = across * width, (1 - up) * height, plot.describe(series, point)
            title = escape(shortened(plain(title), _LONGEST_TITLE))
            circles.append(
                f'<circle cx="{x:.1f}" cy="{y:.1f}" r="4"><title>{title}</title></circle>'
            )
            if point.number:
                taken.append(_free_place(x, y, taken))
                x, y = taken[-1]
                numbers.append(f'<text x="{x:.1f}" y="{y:.1f}">{point.number}</text>')
    return (
        f'<g class="numbers">{"".join(numbers)}</g>'
        f'<g class="points" fill="transparent">{"".join(circles)}</g>'
    )


def _free_place(x: float, y: float, taken: Sequence[tuple[float, float]]) -> tuple[float, float]:
    """The side of a point that is clear of the other numbers, or else the least crowded."""

    def room(place: tuple[float, float]) -> float:
        return min([_NUMBER_SIZE, *(math.dist(place, other) for other in taken)])

    return max(((x + across, y + down) for across, down in _BESIDE), key=room)


def _figure(plot: Plot) -> Figure:
    x_limits, y_limits = plot.limits()
    y_ticks = (
        {float(row): _name(name, 28) for row, name in enumerate(plot.rows)}
        if plot.rows
        else plot.y.ticks(*y_limits, 6)
    )
    row_in = min(0.14 + 0.045 * len({series.hue for series in plot.series}), 0.5)
    height = _NUMBERED_HEIGHT_IN if len(plot.numbered()) > 1 else _HEIGHT_IN
    if plot.rows:
        height = 0.6 + row_in * max(len(plot.rows), 2)
    # Margins are reckoned here: asking matplotlib for them would draw everything twice.
    left = 0.15 + 0.2 * (not plot.rows) + _CHARACTER_IN * max(map(len, y_ticks.values()), default=0)
    figure = Figure(figsize=(_WIDTH_IN, height), frameon=False)
    box = left / _WIDTH_IN, 0.48 / height, 1 - (left + 0.2) / _WIDTH_IN, 1 - 0.56 / height
    axes = figure.add_axes(box, facecolor="none")
    axes.set(xscale="log" if plot.x.log else "linear", yscale="log" if plot.y.log else "linear")
    axes.set(xlim=x_limits, ylim=y_limits)
    longest = max(map(len, plot.x.marks.values()), default=4)
    x_ticks = plot.x.ticks(
        *x_limits, max(int((_WIDTH_IN - left) / _CHARACTER_IN / (longest + 4)), 3)
    )
    for axis, ticks, label in ((axes.xaxis, x_ticks, plot.x), (axes.yaxis, y_ticks, plot.y)):
        axis.set_minor_locator(NullLocator())
        axis.set_ticks(list(ticks), list(ticks.values()))
        axis.set_label_text(_name(label.label, 36) + (" (log scale)" if label.log else ""))
    axes.xaxis.set_label_coords(0.5, 0.22 / height, figure.transFigure)
    axes.xaxis.label.set_x(box[0] + box[2] / 2)
    axes.yaxis.set_label_coords(0.17 / _WIDTH_IN, box[1] + box[3] / 2, figure.transFigure)
    axes.set_title("", y=1)
    _backdrop(axes, plot, x_limits)
    for series in plot.series:
        _series(axes, plot, series)
    return figure


def _name(text: str, most: int) -> str:
    return shortened(plain(text), most)


def _backdrop(axes: Axes, plot: Plot, x_limits: tuple[float, float]) -> None:
    axes.set_frame_on(False)
    axes.set_axisbelow(True)
    axes.tick_params(length=0)
    axes.grid(axis="x" if plot.rows else "both", color=_GREY, alpha=0.25, linewidth=0.6)
    for row in range(0, len(plot.rows), 2):
        axes.axhspan(row - 0.5, row + 0.5, color=_GREY, alpha=0.1, linewidth=0)
    if plot.rows:
        axes.axvline(1, color=_GREY, linewidth=1.2)
    if plot.band:
        start, end = (min(max(at, x_limits[0]), x_limits[1]) for at in plot.band)
        axes.axvspan(start, end, color=_GREY, alpha=0.15, linewidth=0)


def _series(axes: Axes, plot: Plot, series: Series) -> None:
    points, colour = plot.drawn(series), _colour(series)
    axes.plot(
        [point.x if point else math.nan for point in points],
        [point.y if point and point.y is not None else math.nan for point in points],
        color=colour,
        linewidth=1.3,
        linestyle="none" if series.style == "dots" else "--" if series.emulated else "-",
        marker="none" if series.style == "line" else _SHAPES[series.hue % len(_SHAPES)][0],
        markersize=3 if series.faint or len(points) >= 40 else 4.5,
        alpha=0.4 if series.faint else 1,
        markerfacecolor="none" if series.emulated else colour,
        scalex=False,
        scaley=False,
    )
    # All the whiskers are one broken line, which is far quicker to draw than one line each.
    along, across = list[float](), list[float]()
    for point in points:
        if point and point.y is not None and point.interval:
            along += [*(min(max(end, 1e-30), 1e30) for end in point.interval), math.nan]
            across += [point.y if plot.rows else point.x] * 3
    if along:
        whiskers = (along, across) if plot.rows else (across, along)
        axes.plot(*whiskers, color=colour, linewidth=0.9, alpha=0.7, scalex=False, scaley=False)
