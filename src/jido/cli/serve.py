import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING

import click

from jido.cli.options import examples
from jido.errors import JidoError, UsageError

if TYPE_CHECKING:
    from sqlalchemy import Engine

_RATE = click.IntRange(0, 10**9)

database_option = click.option(
    "--database",
    metavar="FILE|URL",
    envvar="JIDO_DATABASE",
    show_envvar=True,
    help="An SQLite file or a postgresql:// URL. Default: server.db in jido's data folder.",
)


class _PortOption(click.Option):
    def resolve_envvar_value(self, ctx: click.Context) -> str | None:
        """Kubernetes gives every pod JIDO_PORT=tcp://... when a service is named jido."""
        values = (os.environ.get(name, "") for name in self.envvar or ())
        return next((value for value in values if value and "://" not in value), None)


@contextmanager
def _database(given: str | None, create: bool = True, migrate: bool = False) -> Iterator["Engine"]:
    """Only the server migrates. An older one may still be running when a key is changed."""
    try:
        import fastapi  # noqa: F401
        import uvicorn  # noqa: F401

        from jido.server.database import opened
    except ImportError as error:
        raise JidoError(
            f'the server needs {error.name}.\nInstall it: pip install "jido[server]"'
        ) from error
    with opened(given, create, migrate) as engine:
        yield engine


@click.command(
    context_settings={"auto_envvar_prefix": "JIDO", "show_default": True},
    epilog=examples("jido serve --port 8000"),
)
@database_option
@click.option("--host", metavar="ADDRESS", default="127.0.0.1", help="The address to listen on.")
@click.option(
    "--port",
    cls=_PortOption,
    default=8000,
    type=click.IntRange(1, 65535),
    envvar=["JIDO_PORT", "PORT"],
    metavar="PORT",
    help="The port to listen on.",
)
@click.option(
    "--workers",
    metavar="N",
    default=1,
    type=click.IntRange(1, 256),
    help="The number of processes.",
)
@click.option(
    "--rate-limit",
    default=60,
    metavar="N",
    type=_RATE,
    help="How many uploads, other requests and pages a key may have each minute. Use 0 for no "
    "limit.",
)
@click.option(
    "--max-body-mib",
    metavar="N",
    default=64,
    type=click.IntRange(1, 1000),
    help="The size of the largest upload.",
)
@click.option(
    "--request-timeout",
    default="30s",
    metavar="TIME",
    help="How long to wait for the rest of a request.",
)
def serve(
    database: str | None,
    host: str,
    port: int,
    workers: int,
    rate_limit: int,
    max_body_mib: int,
    request_timeout: str,
) -> None:
    """Run the results server.

    Make a key for it with `jido keys create`. Each option can also be set by a variable, such as
    JIDO_WORKERS.
    """
    import socket

    from jido.cli.output import tell
    from jido.config.values import duration

    request_timeout_s = duration(request_timeout, "--request-timeout", 1, 3600)
    with _database(database, migrate=True) as engine:
        import uvicorn

        from jido.server.access import list_keys
        from jido.server.app import HEADERS
        from jido.server.database import shown
        from jido.server.protocol import TimedProtocol

        keyless = all(key["revoked_at"] for key in list_keys(engine))
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        socket.create_server((host, port), family=family).close()
    except OSError as error:
        cause = str(error.strerror).partition(" (while")[0]
        raise JidoError(
            f"cannot listen on {host}:{port}: {cause}. Change --port or --host."
        ) from error
    tell(f"Serving {shown(engine.url)} at http://{host}:{port}")
    if keyless:
        where = " --database ..." if database else ""
        tell(f"It has no API key yet. Make one: jido keys create TEAM{where}")
    os.environ.update(
        JIDO_DATABASE=database or "",
        JIDO_RATE_LIMIT=str(rate_limit),
        JIDO_MAX_BODY_MIB=str(max_body_mib),
        JIDO_REQUEST_TIMEOUT=str(request_timeout_s),
    )
    uvicorn.run(
        "jido.server.app:from_environment",
        factory=True,
        host=host,
        port=port,
        workers=workers,
        headers=HEADERS,
        http=TimedProtocol,
    )


@click.group(epilog=examples("jido keys create lab"))
def keys() -> None:
    """Create, list and revoke the server's API keys."""


@keys.command(epilog=examples("jido keys create lab --name nightly"))
@click.argument("team")
@click.option("--name", help="What the key is for.")
@click.option(
    "--rate-limit",
    metavar="N",
    type=_RATE,
    help="This key's requests a minute, or 0 for no limit. Default: the server's limit.",
)
@database_option
def create(team: str, name: str | None, rate_limit: int | None, database: str | None) -> None:
    """Make a key, and print it once.

    The keys of one TEAM share their runs.
    """
    from jido.cli.output import tell

    team = team.strip().lower()
    if not (team and all(text.isprintable() and len(text) <= 100 for text in (team, name or ""))):
        raise UsageError("a team and a name are up to 100 printable characters.")
    with _database(database) as engine:
        from jido.server.access import create_key

        number, secret = create_key(engine, team, name, rate_limit)
    click.echo(secret)
    tell(f"That is key {number}, of the team {team}. Only its hash is stored, so copy it now.")


@keys.command("list", epilog=examples("jido keys list"))
@click.option("--json", "as_json", is_flag=True, help="Print the list as JSON.")
@database_option
def list_(as_json: bool, database: str | None) -> None:
    """Show every key, without its secret."""
    from pydantic_core import to_json

    from jido.cli.output import show
    from jido.report.document import Table
    from jido.report.terminal_layout import draw

    with _database(database, create=False) as engine:
        from jido.server.access import list_keys

        found = list_keys(engine)
    if as_json:
        click.echo(to_json(list(map(dict, found)), indent=2))
        return
    header, rows = ["id", "team", "name", "a minute", "created", "revoked"], []
    for key in found:
        rate = {None: "default", 0: "any"}.get(key["rate_limit"], str(key["rate_limit"]))
        days = (
            f"{key[when]:%Y-%m-%d}" if key[when] else "" for when in ("created_at", "revoked_at")
        )
        rows.append([str(key["id"]), key["team"], key["name"] or "", rate, *days])
    show(partial(draw, Table(header, rows, "><<><<")))


@keys.command(epilog=examples("jido keys revoke 3"))
@click.argument("number", metavar="ID")
@database_option
def revoke(number: str, database: str | None) -> None:
    """Stop a key and its browser sessions at once.

    Its team's runs stay. `jido keys list` shows each key's ID.
    """
    from jido.cli.output import tell

    with _database(database, create=False) as engine:
        from jido.server.access import revoke_key

        # The argument is not echoed, in case it is the secret itself.
        if not (number.isdecimal() and len(number) < 10 and revoke_key(engine, int(number))):
            raise UsageError("there is no key with that id. See: jido keys list")
    tell(f"Key {number} is revoked.")
