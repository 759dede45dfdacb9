"""What the server's pages say of runs, in the blocks of the HTML report."""

from collections.abc import Collection, Sequence
from datetime import timedelta
from urllib.parse import urlencode

from markupsafe import Markup

from jido.report import scorecard, units
from jido.report.audit import audit_lines
from jido.report.document import Block, Cell, Note, Section, Table
from jido.report.documents.parts import TONES, toned
from jido.schema.api import Audit, RunSummary, machine_id
from jido.schema.result import Result
from jido.server.archive import dated

_CLOCK_ERROR = timedelta(hours=1)
_MOST_LEFT_OUT = 20
_TICK = Markup(
    '<input type="checkbox" name="run" value="{0}" aria-label="Compare {0}" '
    'data-enter="compare"{1}>'
)


def run_link(run_id: str) -> str:
    return f"/runs/{run_id}"


def machine_link(machine: str, team: str | None) -> str:
    return f"/machines/{machine}?" + urlencode({"team": team})


def machine_cell(machine: str, team: str | None, viewer: str | None) -> Cell:
    note = f"{team} (yours)" if team == viewer else team or ""
    return Cell(machine_id(machine), note=note, link=machine_link(machine, team))


def _misdated(run: RunSummary) -> str:
    if run.created_at - run.received_at < _CLOCK_ERROR:
        return ""
    return f"its file says {run.created_at:%Y-%m-%d}"


def _grade(run: RunSummary) -> Cell:
    if not run.grade:
        return Cell("not graded" if run.profile else "", "dim")
    scores = " / ".join(map(scorecard.floored, (run.ornn_i, run.ornn_t)))
    return toned(run.grade, note=f"{scores} against {run.profile}")


def runs_table(
    runs: Sequence[RunSummary], viewer: str | None, ticked: Collection[str] | None = None
) -> list[Block]:
    """With `ticked`, each run has a box to tick."""
    header = ["Run (UTC)", "Measured", "Machine", "Verdict", "Grade"]
    header += ["Health", "Hardware", "Seen by"]
    rows: list[list[Cell | str]] = [
        [
            Cell(units.moment(dated(run)), note=_misdated(run), link=run_link(run.run_id)),
            run.measured or run.kind,
            machine_cell(run.machine, run.team, viewer),
            toned(run.verdict),
            _grade(run),
            toned(run.health),
            f"{run.gpu_count} x {run.gpu_model}" if run.gpu_model else run.cpu_model or "",
            "everybody" if run.published else "the team",
        ]
        for run in runs
    ]
    if ticked is not None:
        header.insert(0, "")
        for run, row in zip(runs, rows, strict=True):
            row.insert(0, _TICK.format(run.run_id, " checked" if run.run_id in ticked else ""))
    optional = [header.index("Seen by")]
    blocks: list[Block] = [Table(header, rows, "<" * len(header), optional)] if rows else []
    if len({run.profile for run in runs if run.grade}) > 1:
        text = (
            "These grades do not compare. A report of ornn-bench is graded against that tool's "
            "own references, so one measurement can get two different grades."
        )
        blocks.insert(0, Note(text, "warn", "references differ"))
    return blocks


def left_out(runs: Sequence[RunSummary], viewer: str | None) -> Section:
    doubted = [run for run in runs if run.verdict != "matches"]
    text = f"The server could not verify {units.count(len(doubted), 'run')}."
    note = Note(f"{text} Such a run counts in no comparison.", "bad")
    listed = runs_table(doubted[:_MOST_LEFT_OUT], viewer)
    return Section("Left out", [note, *listed] if doubted else [])


def other_teams(machine: str, teams: Sequence[str]) -> Section:
    text = "Other teams have uploaded runs that claim this machine. Those are kept apart."
    rows = [[Cell(team, link=machine_link(machine, team))] for team in teams]
    return Section("Other teams", [Note(text), Table(["Team"], rows, "<")] if rows else [])


def names(runs: Sequence[RunSummary]) -> list[str]:
    """The shortest that tell them apart."""
    several_teams = len({run.team for run in runs}) > 1
    machines = [
        units.words("Machine", machine_id(run.machine), several_teams and f"of {run.team}")
        for run in runs
    ]
    pairs = list(zip(machines, runs, strict=True))
    jobs = [f"{name} ({run.measured or run.kind})" for name, run in pairs]
    days = [f"{name} on {dated(run):%Y-%m-%d}" for name, run in pairs]
    moments = [f"{name} on {units.moment(dated(run))}" for name, run in pairs]
    numbered = [f"{name} ({number})" for number, name in enumerate(machines, start=1)]
    choices = machines, days, jobs, moments, numbered
    return next(own for own in choices if len(set(own)) == len(own))


def verdict(run: RunSummary, audit: Audit, result: Result) -> Section:
    first, *rest = audit_lines(audit)
    notes = [Note(first, TONES[audit.status], "verdict"), *map(Note, rest)]
    if run.verdict != "matches":
        text = "It is shown as recomputed. It gets no passing grade and no place among machines."
        notes.append(Note(text, "bad"))
    if misdated := _misdated(run):
        notes.append(Note(f"It is dated by its upload, since {misdated}.", "warn"))
    profile = result.qualification.scores.profile if result.qualification else None
    if run.grade and profile and profile.name != run.profile:
        text = f"This page grades it against {scorecard.profile_name(profile)}, as its team chose. "
        notes.append(Note(f"{text}Lists use {run.profile}, where it is {run.grade}.", "warn"))
    return Section("Recomputed by the server", notes)
