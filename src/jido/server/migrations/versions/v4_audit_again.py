"""Audit, describe and rank the stored runs again, by today's rules."""

import zlib

import sqlalchemy as sa
from alembic import op

from jido.schema.api import Audit
from jido.server import intake, limits, variants

revision = "4"
down_revision = "3"

_JUDGED = ("kind", "grade", "ornn_i", "ornn_t", "health", "verdict")
_runs = sa.table("runs", *map(sa.column, ("id", "machine", "measured", *_JUDGED)))
_documents = sa.table("documents", *map(sa.column, ("run", "audit", "body_zlib")))
_figures = sa.table("figures", *map(sa.column, ("run", "model", "by_name", "packed")))


def upgrade() -> None:
    op.add_column("runs", sa.Column("measured", sa.Text))
    connection = op.get_bind()
    for number in connection.scalars(sa.select(_runs.c.id).order_by(_runs.c.id)).all():
        _audit_again(connection, number)


def _audit_again(connection: sa.Connection, number: int) -> None:
    own = _documents.c.run == number
    stored = connection.execute(sa.select(_documents).where(own)).one()
    connection.execute(sa.delete(_figures).where(_figures.c.run == number))
    try:
        run = intake.take_in(zlib.decompress(stored.body_zlib))
    except limits.Unacceptable as error:
        audit = Audit(status="mismatch", checked=0, notes=[f"It cannot be recomputed. {error}"])
        judged = {**dict.fromkeys(_JUDGED[1:]), "verdict": audit.status}
    else:
        audit, judged = run.audit, {name: run.columns[name] for name in ("measured", *_JUDGED)}
        keys, labels = variants.file(connection, run.machine, run.figures)
        judged["machine"] = keys["machine"]
        for model, by_name in run.figures.items():
            columns = {"model": labels[model], **intake.figure_columns(by_name)}
            connection.execute(sa.insert(_figures).values(run=number, **columns))
    connection.execute(sa.update(_runs).where(_runs.c.id == number).values(judged))
    # A verdict that has not changed stays as its uploader received it.
    earlier = Audit.model_validate_json(stored.audit)
    if earlier.model_copy(update={"checked": audit.checked}).model_dump() != audit.model_dump():
        connection.execute(sa.update(_documents).where(own).values(audit=audit.model_dump_json()))
