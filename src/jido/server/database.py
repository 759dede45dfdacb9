"""Open the database, on SQLite or PostgreSQL, and bring its tables up to date."""

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

import sqlalchemy as sa
from alembic import command
from alembic.config import Config
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory
from alembic.util import CommandError
from sqlalchemy.dialects import postgresql, sqlite

from jido.errors import JidoError, UsageError
from jido.hardware.environments import data_folder

_BUSY_S = 30
_MIGRATION_LOCK = 0x6A69646F

_log = logging.getLogger("jido")


def now() -> datetime:
    return datetime.now(timezone.utc).replace(tzinfo=None)


def locate(given: str | None) -> sa.URL:
    """From a URL, the path of an SQLite file, or nothing."""
    if not given or "://" not in given:
        path = Path(given).expanduser() if given else data_folder() / "server.db"
        return sa.URL.create("sqlite", database=os.path.abspath(path))
    try:
        url = sa.make_url(given)
    except (sa.exc.ArgumentError, ValueError) as error:
        raise UsageError("--database is not a URL such as postgresql://USER@HOST/NAME.") from error
    if url.get_backend_name() in ("postgres", "postgresql"):
        return url.set(drivername="postgresql+psycopg")
    if url.get_backend_name() != "sqlite" or url.database in (None, "", ":memory:"):
        raise UsageError("--database takes an SQLite file or a postgresql:// URL.")
    return locate(url.database)


def shown(url: sa.URL) -> str:
    if url.get_backend_name() == "sqlite":
        return url.database or ""
    return url.set(drivername="postgresql", query={}).render_as_string(hide_password=True)


def connect(url: sa.URL) -> sa.Engine:
    if url.get_backend_name() != "sqlite":
        return sa.create_engine(url, pool_pre_ping=True, hide_parameters=True)
    engine = sa.create_engine(url, connect_args={"timeout": _BUSY_S}, hide_parameters=True)

    @sa.event.listens_for(engine, "connect")
    def configure(connection: Any, record: object) -> None:
        # FULL: a run that was acknowledged survives a power cut too.
        for pragma in ("synchronous=FULL", "foreign_keys=ON"):
            connection.execute(f"PRAGMA {pragma}")

    return engine


def fetch(engine: sa.Engine, query: sa.Executable) -> Sequence[sa.RowMapping]:
    with engine.connect() as connection:
        return connection.execute(query).mappings().all()


def upsert(engine: sa.Engine | sa.Connection, table: sa.Table) -> Any:
    """An INSERT that has `on_conflict_...`."""
    return (sqlite if engine.dialect.name == "sqlite" else postgresql).insert(table)


@contextmanager
def opened(given: str | None, create: bool = True, migrate: bool = True) -> Iterator[sa.Engine]:
    """Unless it may `migrate`, an older database stays as it is, and only its keys can be used."""
    url = locate(given)
    engine = connect(url)
    try:
        if url.get_backend_name() == "sqlite" and url.database:
            if not (create or os.path.exists(url.database)):
                raise JidoError(f"there is no database at {url.database}. See --database.")
            Path(url.database).parent.mkdir(parents=True, exist_ok=True)
            Path(url.database).touch(0o600)
        _migrate(engine, migrate)
        yield engine
    except CommandError as error:
        raise JidoError(f"{shown(url)} was written by a later jido. Upgrade jido.") from error
    except (sa.exc.DBAPIError, OSError) as error:
        said = str(getattr(error, "orig", None) or getattr(error, "strerror", error))
        cause = said.splitlines()[0].rstrip(".")
        raise JidoError(f"cannot use the database {shown(url)}: {cause}.") from error
    finally:
        engine.dispose()


def close(engine: sa.Engine) -> None:
    """Leave SQLite's own file whole. Until then its latest changes are in the -wal file."""
    if engine.dialect.name == "sqlite":
        with engine.connect() as connection:
            connection.exec_driver_sql("PRAGMA wal_checkpoint(TRUNCATE)")
    engine.dispose()


def _migrate(engine: sa.Engine, if_older: bool) -> None:
    """In one transaction and under a lock, since several servers may start at once."""
    config = Config()
    config.set_main_option("script_location", "jido.server:migrations")
    with engine.connect() as connection:
        if engine.dialect.name == "sqlite":
            connection.exec_driver_sql("PRAGMA journal_mode=WAL")
            connection.exec_driver_sql("BEGIN IMMEDIATE")
        else:
            connection.execute(sa.select(sa.func.pg_advisory_xact_lock(_MIGRATION_LOCK)))
        config.attributes["connection"] = connection
        own = MigrationContext.configure(connection).get_current_revision()
        scripts = ScriptDirectory.from_config(config)
        scripts.get_revision(own or "base")  # It raises for a later jido's.
        if if_older and own not in (None, head := scripts.get_current_head()):
            _log.warning("migrating the database from version %s to %s.", own, head)
        if if_older or own is None:
            command.upgrade(config, "head")
        connection.commit()
