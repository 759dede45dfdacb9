"""The web pages. A visitor sees published runs, and signs in with a key to see its team's."""

from dataclasses import replace
from datetime import date
from typing import Annotated

from fastapi import APIRouter, HTTPException, Query
from fastapi.responses import HTMLResponse
from pydantic import BeforeValidator

from jido.report import scorecard
from jido.report.document import Document, Note, Section
from jido.report.documents import history, machines, parts, run
from jido.schema.api import machine_id
from jido.schema.result import Result
from jido.server import archive, leaderboard, limits, ranking, views
from jido.server.api import RunId
from jido.server.archive import Archive
from jido.server.gate import TEXT
from jido.server.visitor import Visitor

MOST_COMPARED = 8
MOST_HISTORY_RUNS, MOST_HISTORY_BYTES = 2_000, 64 << 20
"""The bytes are those of the compressed documents."""

_MOST_TICKED = 200

router = APIRouter(include_in_schema=False, default_response_class=HTMLResponse)

Text = Annotated[str, Query(pattern=TEXT)]
# A form sends an empty field as an empty string.
Day = Annotated[date | None, BeforeValidator(lambda text: text or None)]
Cursor = Annotated[
    Annotated[str, Query(pattern=archive.CURSOR)] | None, BeforeValidator(lambda text: text or None)
]
Ticked = Annotated[list[str], Query(default_factory=list, max_length=_MOST_TICKED)]


def _address(result: Result) -> str:
    return views.run_link(result.run_id)


def _own_team(runs: Archive, mine: bool) -> str | None:
    if mine and runs.team is None:
        raise HTTPException(401, "Sign in to see your team's runs.")
    return runs.team if mine else None


@router.get("/")
def runs_page(
    visitor: Visitor,
    run: Ticked,
    fingerprint: Text = "",
    gpu_model: Text = "",
    machine: Text = "",
    since: Day = None,
    before: Day = None,
    mine: bool = False,
    cursor: Cursor = None,
    deleted: bool = False,
) -> str:
    runs = visitor.runs
    texts = {"fingerprint": fingerprint, "gpu_model": gpu_model, "machine": machine}
    names = fingerprint.strip(), gpu_model.strip(), machine.strip()
    query = archive.Query(*names, since=since, before=before, team=_own_team(runs, mine))
    found = runs.listed(turned := replace(query, cursor=cursor))
    elsewhere = set(filter(limits.is_run_id, run)) - {each.run_id for each in found.runs}
    kept = runs.listed(archive.Query(run_ids=list(elsewhere), limit=_MOST_TICKED)).runs
    whose = f"Those of {runs.team}, and the published ones." if runs.team else "The published ones."
    return visitor.page(
        Document("Runs", f"Those of {runs.team}." if mine else whose, []),
        "runs",
        listing=views.runs_table(found.runs, runs.team, run),
        kept=views.runs_table(kept, runs.team, run),
        shown=len(found.runs),
        total=runs.count(query),
        asked={**texts, "since": since or "", "before": before or "", "mine": mine},
        newer=runs.previous_cursor(turned) if cursor else None,
        older=found.next_cursor,
        deleted=deleted,
    )


@router.get("/runs/{run_id}")
def run_page(visitor: Visitor, run_id: RunId) -> str:
    runs = visitor.runs
    row = runs.find(run_id)
    summary, result = archive.summary(row), runs.shown(row)
    sections = [
        views.verdict(summary, runs.audit(row), result),
        leaderboard.standing(summary, ranking.percentiles(runs, row)),
    ]
    return visitor.page(
        run.document(result),
        "run",
        tab=f"{summary.measured or summary.kind}, machine {machine_id(summary.machine)}",
        title=f"{scorecard.subject(result)}, machine {machine_id(summary.machine)}",
        above=parts.present(sections),
        run=summary,
        history=views.machine_link(summary.machine, summary.team),
    )


@router.get("/machines/{machine}")
def machine_page(visitor: Visitor, machine: str, team: Text = "", since: Day = None) -> str:
    """Every run counts, as in `jido report`. A part of them could give another answer."""
    runs = visitor.runs
    teams = runs.teams_of(machine) if machine.isalnum() else []
    if not teams or (team and team not in teams):
        raise HTTPException(404, "There is no such machine, or its runs are private.")
    team = team or teams[0]
    query = archive.Query(machine=machine, team=team, since=since, limit=MOST_HISTORY_RUNS)
    rows = runs.rows(query)
    name = f"Machine {machine_id(machine)} of {team}"
    if len(rows) > MOST_HISTORY_RUNS or runs.stored_bytes(query) > MOST_HISTORY_BYTES:
        text = "It has too many runs for one page. Choose the day on which its history begins."
        document = Document(name, "", [Section("", [Note(text, "warn", "no answer")])])
    else:
        results = [runs.shown(row) for row in reversed(rows) if row["verdict"] == "matches"]
        document = history.document(results, link=_address, name=name)
    above = [
        views.other_teams(machine, [each for each in teams if each != team]),
        views.left_out(list(map(archive.summary, rows)), runs.team),
    ]
    asked = {"machine": machine_id(machine), "team": team, "since": since or ""}
    return visitor.page(document, "machine", above=parts.present(above), asked=asked)


@router.get("/compare")
def compare_page(visitor: Visitor, run: Ticked) -> str:
    runs, ids = visitor.runs, list(dict.fromkeys(run))
    if not 2 <= len(ids) <= MOST_COMPARED or not all(map(limits.is_run_id, ids)):
        raise HTTPException(422, f"Tick 2 to {MOST_COMPARED} runs in the list to compare them.")
    rows = sorted(map(runs.find, ids), key=lambda row: archive.dated(archive.summary(row)))
    sound = [row for row in rows if row["verdict"] == "matches"]
    above = parts.present([views.left_out(list(map(archive.summary, rows)), runs.team)])
    if len(sound) < 2:
        document = Document("Comparison", "Fewer than two of these runs can be trusted.", [])
    else:
        names = views.names(list(map(archive.summary, sound)))
        results = [runs.shown(row) for row in sound]
        document = machines.document(results, names=names, link=_address, every_case=True)
    return visitor.page(document, above=above)


@router.get("/leaderboard")
def leaderboard_page(
    visitor: Visitor,
    model: Text = "",
    figure: Text = "",
    machine: Text = "",
    mine: bool = False,
    page: Annotated[int | None, Query(ge=1)] = None,
) -> str:
    runs = visitor.runs
    if not model:
        return visitor.page(leaderboard.models(ranking.models(runs)))
    boards = ranking.leaderboards(runs, model)
    if not boards or (figure and figure not in boards):
        raise HTTPException(404, "No visible run has that figure for that model.")
    figure = figure or leaderboard.first_figure(boards)
    view = leaderboard.View(model, figure, machine.strip().lower(), _own_team(runs, mine), page)
    document, turns = leaderboard.document(boards, view, runs.team)
    return visitor.page(document, "leaderboard", view=view, turns=turns)
