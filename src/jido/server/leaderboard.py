"""What the pages say of a machine's place among those of its model."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import median
from urllib.parse import urlencode

from markupsafe import Markup

from jido.report import units
from jido.report.document import Block, Cell, Document, Note, Section, Table, at_most
from jido.report.documents.parts import toned
from jido.report.scorecard import floored
from jido.report.units import over_or_under
from jido.schema.api import Percentile, RunSummary, machine_id
from jido.server.ranking import Place
from jido.server.views import machine_cell, run_link

PLACES_A_PAGE = 200

_FEW_MACHINES = 5
_MOST_NAMED = 5
_COMPOSITE = "composite score"

Boards = Mapping[str, Sequence[Place]]


@dataclass(frozen=True)
class View:
    model: str
    figure: str = ""
    machine: str = ""
    """The start of the id of one to point out."""
    only_team: str | None = None
    page: int | None = None
    """By default the one that has `machine`."""

    @property
    def link(self) -> str:
        asked = {"model": self.model, "figure": self.figure, "machine": self.machine}
        asked |= {"mine": "true" if self.only_team else "", "page": str(self.page or "")}
        return "/leaderboard?" + urlencode({name: text for name, text in asked.items() if text})

    def points_at(self, place: Place) -> bool:
        return bool(self.machine) and place.run["machine"].startswith(self.machine)


def ordinal(number: int) -> str:
    ending = "th" if 11 <= number % 100 <= 13 else {1: "st", 2: "nd", 3: "rd"}.get(number % 10)
    return f"{number:,}{ending or 'th'}"


def _value(figure: str, value: float) -> str:
    """A score reads as it does on the scorecard."""
    return floored(value) if figure.endswith((_COMPOSITE, "Ornn-I", "Ornn-T")) else f"{value:.4g}"


def _against(value: float, middle: float) -> str:
    return over_or_under(value / middle, "the median") if middle else units.MISSING


def _in_words(place: int, machines: int, value: float, middle: float) -> str:
    if machines == 1:
        return "the only one of its model"
    return f"{ordinal(place)} of {machines:,}, {_against(value, middle)}"


def standing(run: RunSummary, percentiles: Sequence[Percentile]) -> Section:
    def words(each: Percentile) -> str:
        return _in_words(each.place or 1, each.machines, each.value, each.median)

    if not percentiles:
        return Section("", [])
    ranked = [each for each in percentiles if each.machines > 1 and each.median]
    if not ranked:
        note = Note("No other machine of this model that you can see has these figures.", "dim")
        return Section("Is it normal?", [note])
    ranked.sort(key=lambda each: each.value / each.median)
    composite = [each for each in ranked if each.figure.endswith(_COMPOSITE)][:1]
    blocks: list[Block] = [
        Note(f"By {each.figure} it is {words(each)}.") for each in composite if each != ranked[0]
    ]
    lead = f"By its weakest figure, {ranked[0].figure}," if ranked[1:] else f"By {ranked[0].figure}"
    blocks.append(Note(f"{lead} it is {words(ranked[0])}."))
    if (fewest := min(each.machines for each in ranked)) < _FEW_MACHINES:
        blocks.append(Note(f"A place among {fewest} machines says little.", "warn"))
    several_models = len({each.model for each in ranked}) > 1
    rows: list[list[Cell | str]] = [
        [
            Cell(
                each.figure,
                note=each.model if several_models else "",
                link=View(each.model, each.figure, machine_id(run.machine)).link,
            ),
            words(each),
            _value(each.figure, each.value),
            _value(each.figure, each.median),
            f"{each.percentile:.0f}",
        ]
        for each in ranked
    ]
    header = ["Figure", "Place", "This run", "Median", "Percentile"]
    return Section("Is it normal?", [*blocks, Table(header, rows, "<<>>>", optional=[4, 3])])


def models(counts: Sequence[tuple[str, int]]) -> Document:
    rows = [(Cell(model, link=View(model).link), f"{count:,}") for model, count in counts]
    table = Table(["Model", "Machines"], rows, "<>")
    block = table if rows else Note("No visible run has a figure to rank.")
    return Document(
        "Leaderboard",
        "Machines are ranked among those of their model.",
        [Section("Choose a model", [block])],
    )


def first_figure(boards: Boards) -> str:
    return min(boards, key=lambda name: (name != _COMPOSITE, -len(boards[name])))


def _found(places: Sequence[Place], middle: float, view: View, viewer: str | None) -> list[Note]:
    """The machine that was asked for, or else the best and the worst of the viewer's."""

    def said(place: Place) -> str:
        words = _in_words(place.number, len(places), place.value, middle)
        return f"{machine_id(place.run['machine'])} of {place.run['team']} is {words}."

    if view.machine:
        notes = [Note(f"Machine {said(place)}") for place in places if view.points_at(place)]
        missing = Note(f"No machine whose id starts with {view.machine} has this figure.", "warn")
        return at_most(_MOST_NAMED, notes) or [missing]
    own = [place for place in places if place.run["team"] == viewer]
    if len(own) < 2:
        return [Note(f"Your machine {said(place)}") for place in own]
    return [
        Note(f"The best of your {len(own):,} machines: {said(own[0])}"),
        Note(f"The worst: {said(own[-1])}"),
    ]


def _row(place: Place, middle: float, view: View, viewer: str | None) -> list[Cell | str]:
    run, number = place.run, f"{place.number:,}"
    if view.points_at(place) or (not view.machine and run["team"] == viewer):
        number = Markup("<mark>{}</mark>").format(number)
    return [
        number,
        machine_cell(run["machine"], run["team"], viewer),
        Cell(_value(view.figure, place.value), note=_against(place.value, middle)),
        toned(run["health"]),
        str(run["gpu_count"] or ""),
        Cell(f"{run['dated']:%Y-%m-%d}", link=run_link(run["run_id"])),
    ]


def _figures(boards: Boards, view: View) -> Section:
    rows: list[list[Cell | str]] = [
        [
            Cell(name, link=replace(view, figure=name, page=None).link),
            _value(name, median(place.value for place in own)),
            f"{len(own):,}",
        ]
        for name, own in boards.items()
    ]
    blocks: list[Block] = [Table(["Figure", "Median", "Machines"], rows, "<>>")]
    plain = [re.sub(r" \(.*\), TFLOPS$", ", TFLOPS", name) for name in boards]
    if len(set(plain)) < len(plain):
        text = (
            "Runs that were timed differently do not compare, so each method has a figure of its "
            "own. One that names no method is from an earlier jido: measure those machines again."
        )
        blocks.append(Note(text, "dim"))
    return Section("Other figures", blocks)


def document(boards: Boards, view: View, viewer: str | None) -> tuple[Document, dict[str, str]]:
    """One page of places, and the links to those beside it."""
    places = boards[view.figure]
    middle = median(place.value for place in places)
    listed = [place for place in places if view.only_team in (None, place.run["team"])]
    pointed = next((at for at, place in enumerate(listed) if view.points_at(place)), 0)
    last = max(math.ceil(len(listed) / PLACES_A_PAGE), 1)
    page = min(view.page or pointed // PLACES_A_PAGE + 1, last)
    start = (page - 1) * PLACES_A_PAGE
    shown = listed[start : start + PLACES_A_PAGE]
    blocks: list[Block] = [*_found(places, middle, view, viewer)]
    if last > 1:
        blocks.append(Note(f"Rows {start + 1:,} to {start + len(shown):,} of {len(listed):,}."))
    rows = [_row(place, middle, view, viewer) for place in shown]
    table = Table(["Place", "Machine", "Value", "Health", "GPUs", "Run"], rows, "><><><", [4, 5])
    key = (
        "Each machine counts by its latest run that the server could verify. The order is of the "
        "figures alone. To learn whether a gap is real, compare the two runs."
    )
    blocks += [table, Note(key, "dim")] if rows else [Note("Your team has no machine here.")]
    beside = {"Higher places": page - 1, "Lower places": page + 1}
    turns = {text: replace(view, page=at).link for text, at in beside.items() if 1 <= at <= last}
    subtitle = f"Leaderboard of {units.count(len(places), 'machine')}"
    sections = [Section(view.figure, blocks), _figures(boards, view)]
    return Document(view.model, subtitle, sections), turns
