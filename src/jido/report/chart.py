"""What a chart shows, for the terminal's plotting library or the page's to draw."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta, timezone
from typing import Any, Literal, NamedTuple, TypeVar

from jido.report import units

MAX_SERIES = 20
_MOST_COLUMN_NAMES = 16
_MOST_DECADES = 100
_MOST_DATES = 4
_EPOCH = datetime(1970, 1, 1, tzinfo=timezone.utc)
# With its margins and ticks, an axis must stay within the calendar.
_MOST_DAYS = 100_000

_Place = TypeVar("_Place", int, float)


class Point(NamedTuple):
    x: float
    y: float | None
    """None breaks the line: nothing is drawn through a case that failed."""
    interval: tuple[float, float] | None = None
    name: str = ""
    """What its series and its place do not say of it. A page shows this under the pointer."""
    number: int | None = None
    """A page draws this beside it. Its name and value are listed under the chart."""


@dataclass(frozen=True)
class Series:
    name: str
    """Empty for one that the legend leaves out."""
    points: Sequence[Point]
    hue: int
    style: Literal["curve", "dots", "line"] = "curve"
    emulated: bool = False
    faint: bool = False
    """It is the background to the other series."""


@dataclass(frozen=True)
class Axis:
    label: str
    log: bool = False
    marks: Mapping[float, str] = field(default_factory=dict)
    """The places that may have a tick, where round numbers would not do."""
    from_zero: bool = False
    unit: str = ""
    """Of a single value, where the label is more than a unit."""

    def reading(self, value: float) -> str:
        if value in self.marks:
            return units.words(self.label, self.marks[value])
        whole = abs(value) < 1e6 and value == round(value)
        figure = f"{value:,.0f}" if whole else units.three_digits(value)
        return units.words(figure, self.unit or self.label)

    def shows(self, value: float | None) -> bool:
        """A file may hold any number. An axis cannot."""
        return value is not None and (1e-30 if self.log else -1e30) <= value <= 1e30

    def limits(self, values: Iterable[float]) -> tuple[float, float]:
        scaled = [math.log10(value) if self.log else value for value in values] or [0.0]
        low, high = min(scaled), max(scaled)
        if self.from_zero and not self.log:
            return min(low, 0), high * 1.08 if high > 1e-30 else 1.0
        pad = max((high - low) * 0.06, 0.05 if self.log else max(abs(high) * 0.01, 1e-3))
        return (10 ** (low - pad), 10 ** (high + pad)) if self.log else (low - pad, high + pad)

    def ticks(self, low: float, high: float, most: int) -> dict[float, str]:
        marks = {at: text for at, text in self.marks.items() if low <= at <= high}
        return _thinned(marks or self._round_ticks(low, high, most), most)

    def _round_ticks(self, low: float, high: float, most: int) -> dict[float, str]:
        # matplotlib is slow to import, and most commands draw no chart.
        from matplotlib.ticker import Locator, LogLocator, MaxNLocator

        def ticks(locator: Locator) -> dict[float, str]:
            return {at: f"{at:g}" for at in locator.tick_values(low, high) if low <= at <= high}

        found: dict[float, str] = {}
        for factors in ((1, 2, 5), (1, 3), (1,)) if self.log else ():
            found = ticks(LogLocator(subs=factors, numticks=_MOST_DECADES))
            if len(found) <= most:
                break
        return found if len(found) > 1 else ticks(MaxNLocator(most, steps=[1, 2, 5, 10]))


def _thinned(ticks: Mapping[_Place, str], most: int) -> dict[_Place, str]:
    return dict(sorted(ticks.items())[:: max(math.ceil(len(ticks) / most), 1)])


@dataclass(frozen=True)
class DateAxis(Axis):
    """An axis that counts days from 1970."""

    label: str = "date, UTC"

    def place(self, moment: datetime) -> float:
        return (moment - _EPOCH) / timedelta(days=1)

    def shows(self, value: float | None) -> bool:
        return value is not None and abs(value) < _MOST_DAYS

    def reading(self, value: float) -> str:
        return units.moment(_date(value))

    def limits(self, values: Iterable[float]) -> tuple[float, float]:
        first, *others = list(values) or [0.0]
        low, high = super().limits([0.0, *(day - first for day in others)])
        return first + low, first + high

    def ticks(self, low: float, high: float, most: int) -> dict[float, str]:
        import matplotlib.dates

        untyped: Any = matplotlib.dates
        locator = untyped.AutoDateLocator(timezone.utc, minticks=2, maxticks=_MOST_DATES + 1)
        dates = untyped.num2date(locator.tick_values(_date(low), _date(high)), timezone.utc)
        places = {at: date for date in dates if low <= (at := self.place(date)) <= high}
        form = "%m-%d %H:%M" if any(at % 1 for at in places) else "%Y-%m-%d"
        ticks = {at: format(date, form) for at, date in places.items()}
        return _thinned(ticks, min(most, _MOST_DATES))


def _date(days: float) -> datetime:
    return _EPOCH + timedelta(seconds=round(days * 86400))


@dataclass(frozen=True)
class Plot:
    title: str
    x: Axis
    y: Axis
    series: Sequence[Series]
    caption: str = ""
    rows: Sequence[str] = ()
    """With these, y counts down named rows, intervals run along x, and x = 1 is marked."""
    band: tuple[float, float] | None = None
    """A stretch of x to shade."""
    hint: str = ""
    """What to type next. It follows the caption, except on a server's page."""

    @property
    def full_caption(self) -> str:
        return units.words(self.caption, self.hint)

    def describe(self, series: Series, point: Point) -> str:
        """A point's name and value."""
        assert point.y is not None
        row = self.rows[round(point.y)] if 0 <= round(point.y) < len(self.rows) else ""
        name = units.joined(row, point.name or series.name, series.emulated and "emulated")
        axis, value = (self.x, point.x) if self.rows else (self.y, point.y)
        said = axis.reading(value)
        if point.interval:
            said += f" (95% interval {units.extent(point.interval)})"
        if not self.rows:
            said += f" at {self.x.reading(point.x)}"
        return f"{name or self.title}: {said}"

    def numbered(self) -> list[tuple[Series, Point]]:
        own = [(each, p) for each in self.series for p in self.drawn(each) if p and p.number]
        return sorted(own, key=lambda pair: pair[1].number or 0)

    def drawn(self, series: Series) -> list[Point | None]:
        """Its points, with None for each that cannot be shown."""
        return [p if self.x.shows(p.x) and self.y.shows(p.y) else None for p in series.points]

    def limits(self) -> tuple[tuple[float, float], tuple[float, float]]:
        points = [p for series in self.series for p in self.drawn(series) if p]
        xs, ys = [p.x for p in points], [p.y for p in points if p.y is not None]
        if self.rows:
            # One wild interval must not flatten the rest. It runs off the edge instead.
            ends = [min(max(e, p.x / 3), p.x * 3) for p in points for e in p.interval or ()]
            return self.x.limits([1.0, *xs, *ends]), (len(self.rows) - 0.5, -0.5)
        least = 1 / 3 if self.y.log else -math.inf
        ends = [
            min(max(end, abs(p.y) * least), p.y * 1.5)
            for p in points
            if p.y
            for end in p.interval or ()
        ]
        return self.x.limits(xs), self.y.limits([*ys, *filter(self.y.shows, ends)])


@dataclass(frozen=True)
class Bar:
    name: str
    value: float | None
    text: str
    hue: int


@dataclass(frozen=True)
class Bars:
    title: str
    bars: Sequence[Bar]
    caption: str


@dataclass(frozen=True)
class Histogram:
    title: str
    samples_s: Sequence[float]
    caption: str


Shade = Literal["usual", "unknown", "low", "lower", "lowest"]


class Spot(NamedTuple):
    shade: Shade
    text: str
    """Its name and value."""


@dataclass(frozen=True)
class HeatMap:
    """Only a page draws one."""

    columns: Sequence[str]
    rows: Mapping[str, Sequence[Spot]]
    key: Mapping[Shade, str]
    caption: str

    @property
    def ticks(self) -> dict[int, str]:
        """As many of the columns' names as a phone has room for."""
        names = {at: units.shortened(name, 20) for at, name in enumerate(self.columns)}
        return _thinned(names, _MOST_COLUMN_NAMES)


Chart = Plot | Bars | Histogram
