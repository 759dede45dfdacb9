"""Store runs and find them. Every query sees one team's runs and the published ones, no others."""

import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import date, datetime, timedelta
from typing import Any

import sqlalchemy as sa

from jido.analysis.scoring.profiles import DEFAULT_PROFILE, ORNN_PROFILE
from jido.schema.api import Audit, Receipt, RunList, RunSummary
from jido.schema.record import Record, in_utc
from jido.schema.result import Result
from jido.server import intake, limits, variants
from jido.server.database import fetch, now, upsert
from jido.server.tables import documents, figures, runs

CURSOR = r"^[0-9]{1,18}-[0-9]{1,9}$"

DATED = sa.case(
    (runs.c.created_at > runs.c.received_at, runs.c.received_at), else_=runs.c.created_at
)
"""No run is newer than its upload, whatever its file says."""

_MICROSECOND = timedelta(microseconds=1)
_PASSING_GRADES = ("Premium", "Standard")

Row = sa.RowMapping


class Conflict(Exception):
    """The id is taken. The message says by what."""


class NoSuchRun(Exception):
    """Another team's private run is not told from one that does not exist."""

    def __str__(self) -> str:
        return "There is no such run, or it is private."


class NotOwn(Exception):
    def __str__(self) -> str:
        return "Only the team that uploaded a run can publish, withdraw or delete it."


@dataclass(frozen=True)
class Query:
    fingerprint: str | None = None
    """Its first characters will do."""
    gpu_model: str | None = None
    """Any part of the name, in any case."""
    machine: str | None = None
    """Its first characters will do."""
    kind: str | None = None
    since: date | None = None
    """A day stands for its first moment, here and in `before`."""
    before: date | None = None
    cursor: str | None = None
    limit: int = 50
    team: str | None = None
    run_ids: Sequence[str] | None = None
    oldest_first: bool = False
    """With this, a cursor gives the runs that came before it in the list."""


def visible_to(team: str | None) -> Any:
    return runs.c.published if team is None else sa.or_(runs.c.team == team, runs.c.published)


def _fields(model: type[Record], row: Row) -> dict[str, Any]:
    own = {name: value for name, value in row.items() if name in model.model_fields}
    return {k: in_utc(v) if isinstance(v, datetime) else v for k, v in own.items()}


def dated(run: RunSummary) -> datetime:
    """As `DATED`."""
    return min(run.created_at, run.received_at)


def summary(row: Row) -> RunSummary:
    """A run that failed its audit keeps its bad news only. So does `Archive.shown`."""
    run = RunSummary.model_validate(_fields(RunSummary, row))
    if run.grade:
        run.profile = ORNN_PROFILE if run.format == "ornn" else DEFAULT_PROFILE
    if run.verdict != "matches":
        run.grade = None if run.grade in _PASSING_GRADES else run.grade
        run.health = None if run.health == "pass" else run.health
    return run


def _is(row: Row) -> Any:
    """Not by its number, which SQLite gives to the next upload once the run is deleted."""
    return sa.and_(runs.c.team == row["team"], runs.c.run_id == row["run_id"])


def _cursor(row: Row) -> str:
    """Of the page that begins after this row."""
    return f"{(row['dated'] - datetime.min) // _MICROSECOND}-{row['id']}"


@contextmanager
def _publishing() -> Iterator[None]:
    try:
        yield
    except sa.exc.IntegrityError as error:
        raise Conflict("Another team has published a run with this id.") from error


@dataclass(frozen=True)
class Archive:
    engine: sa.Engine
    team: str | None
    """None for a visitor."""

    def add(self, run: intake.Run, received_at: datetime, publish: bool) -> tuple[Row, bool]:
        """The run's row, and whether it is new. The unique index settles two at once."""
        limits.check_date(run.columns["created_at"], received_at)
        packed = zlib.compress(run.body, 1)
        row = {**run.columns, "team": self.team, "published": False, "received_at": received_at}
        with _publishing(), self.engine.begin() as connection:
            keys, labels = variants.file(connection, run.machine, run.figures)
            insert = upsert(self.engine, runs).values(**row, **keys, stored_at=now())
            connection.execute(insert.on_conflict_do_nothing())
            own = (runs.c.team == self.team, runs.c.run_id == row["run_id"])
            lacks_document = ~sa.exists().where(documents.c.run == runs.c.id)
            new = connection.scalar(sa.select(runs.c.id).where(*own, lacks_document))
            if new:
                document = {"audit": run.audit.model_dump_json(), "body_zlib": packed}
                connection.execute(sa.insert(documents).values(run=new, **document))
                for model, by_name in run.figures.items():
                    columns = {"model": labels[model], **intake.figure_columns(by_name)}
                    connection.execute(sa.insert(figures).values(run=new, **columns))
            else:
                earlier = connection.scalar(sa.select(documents.c.body_zlib).join(runs).where(*own))
                assert earlier
                if not intake.same_content(zlib.decompress(earlier), run.body):
                    raise Conflict("A run with this id and other content is stored already.")
            if publish:
                connection.execute(sa.update(runs).where(*own).values(published=True))
            return connection.execute(sa.select(runs).where(*own)).mappings().one(), bool(new)

    def find(self, run_id: str) -> Row:
        """The team's own, before another's that is published under the same id."""
        query = sa.select(runs).where(runs.c.run_id == run_id, visible_to(self.team))
        rows = fetch(self.engine, query)
        if not rows:
            raise NoSuchRun
        return min(rows, key=lambda row: row["team"] != self.team)

    def own(self, run_id: str) -> Row:
        row = self.find(run_id)
        if row["team"] != self.team:
            raise NotOwn
        return row

    def _document(self, row: Row, column: sa.Column[Any]) -> Any:
        with self.engine.connect() as connection:
            found = connection.scalar(sa.select(column).join_from(documents, runs).where(_is(row)))
        if found is None:
            raise NoSuchRun
        return found

    def body(self, row: Row) -> bytes:
        return zlib.decompress(self._document(row, documents.c.body_zlib))

    def result(self, row: Row) -> Result:
        """With the server's own value of all that can be derived."""
        return intake.derived(self.body(row))

    def shown(self, row: Row) -> Result:
        """For a page: with the date that the run counts at, and nothing passed on trust."""
        result, run = self.result(row), summary(row)
        result.created_at = dated(run)
        if result.qualification and run.verdict != "matches":
            scores, health = result.qualification.scores, result.qualification.health
            scores.grade = None if scores.grade in _PASSING_GRADES else scores.grade
            if health and health.verdict == "pass":
                result.qualification.health = None
        return result

    def audit(self, row: Row) -> Audit:
        return Audit.model_validate_json(self._document(row, documents.c.audit))

    def receipt(self, row: Row) -> Receipt:
        return Receipt.model_validate({**_fields(Receipt, row), "verdict": self.audit(row)})

    def set_published(self, run_id: str, published: bool) -> None:
        change = sa.update(runs).where(_is(self.own(run_id)))
        with _publishing(), self.engine.begin() as connection:
            connection.execute(change.values(published=published))

    def delete(self, run_id: str) -> None:
        chosen = _is(self.own(run_id))
        number = sa.select(runs.c.id).where(chosen)
        with self.engine.begin() as connection:
            for table in (figures, documents):
                connection.execute(sa.delete(table).where(table.c.run.in_(number)))
            connection.execute(sa.delete(runs).where(chosen))

    def teams_of(self, machine: str) -> list[str]:
        """Those with a visible run of it: the caller's own, then in order of their first upload."""
        query = sa.select(runs.c.team).where(runs.c.machine == machine, visible_to(self.team))
        rows = fetch(self.engine, query.group_by(runs.c.team).order_by(sa.func.min(runs.c.id)))
        return sorted((row["team"] for row in rows), key=lambda team: team != self.team)

    def _conditions(self, query: Query) -> list[Any]:
        conditions = [visible_to(self.team)]
        if query.fingerprint:
            filed = runs.c.fingerprint.startswith(query.fingerprint.lower(), autoescape=True)
            hardware = sa.select(runs.c.hardware).where(filed, *conditions).correlate(None)
            conditions.append(sa.or_(filed, runs.c.hardware.in_(hardware)))
        if query.gpu_model:
            conditions.append(runs.c.gpu_model.icontains(query.gpu_model, autoescape=True))
        if query.machine:
            conditions.append(runs.c.machine.startswith(query.machine.lower(), autoescape=True))
        if query.run_ids is not None:
            conditions.append(runs.c.run_id.in_(query.run_ids))
        exact = {"kind": query.kind, "team": query.team}
        conditions += [runs.c[name] == value for name, value in exact.items() if value]
        conditions += [query.since <= DATED] if query.since else []
        conditions += [query.before > DATED] if query.before else []
        if query.cursor:
            ticks, number = map(int, query.cursor.split("-"))
            moment = datetime.min + min(ticks * _MICROSECOND, datetime.max - datetime.min)
            is_older = sa.tuple_(DATED, runs.c.id) < (moment, number)
            conditions.append(~is_older if query.oldest_first else is_older)
        return conditions

    def count(self, query: Query) -> int:
        counted = sa.select(sa.func.count().label("runs")).where(*self._conditions(query))
        return int(fetch(self.engine, counted)[0]["runs"])

    def stored_bytes(self, query: Query) -> int:
        size = sa.func.sum(sa.func.length(documents.c.body_zlib)).label("size")
        summed = sa.select(size).join_from(documents, runs).where(*self._conditions(query))
        return int(fetch(self.engine, summed)[0]["size"] or 0)

    def rows(self, query: Query) -> Sequence[Row]:
        """The newest first, with one more than asked if there is one."""
        order = map(sa.asc if query.oldest_first else sa.desc, (DATED, runs.c.id))
        selected = sa.select(runs, DATED.label("dated")).where(*self._conditions(query))
        return fetch(self.engine, selected.order_by(*order).limit(query.limit + 1))

    def listed(self, query: Query) -> RunList:
        rows = self.rows(query)
        cursor = _cursor(rows[query.limit - 1]) if len(rows) > query.limit else None
        return RunList(runs=[summary(row) for row in rows[: query.limit]], next_cursor=cursor)

    def previous_cursor(self, query: Query) -> str:
        """Of the page before the one that the query's cursor gives. The first page's is empty."""
        beyond = self.rows(replace(query, oldest_first=True))[query.limit :]
        return _cursor(beyond[0]) if beyond else ""
