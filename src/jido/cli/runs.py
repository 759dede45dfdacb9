import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING

import click

from jido.cli.options import examples, switch, together
from jido.cli.upload import address_options
from jido.errors import JidoError, UsageError
from jido.report.units import plain

if TYPE_CHECKING:
    from jido.client.connection import Server
    from jido.report.document import Table
    from jido.schema.api import RunSummary

_chosen_runs = together(
    click.argument("given", metavar="RUN...", nargs=-1, required=True), address_options
)


def _server(url: str | None, api_key: str | None) -> "Server":
    from jido.client.connection import Server

    return Server.chosen(url, api_key)


def _ids(server: "Server", given: Sequence[str]) -> list[str]:
    ids = [each.strip().removeprefix(f"{server.url}/runs/") for each in given]
    if odd := [each for each in ids if "/" in each or not each.strip(".")]:
        raise UsageError(
            f"{odd[0]!r} is neither a run's id nor its page on {server.url}. See: jido runs list"
        )
    return list(dict.fromkeys(ids))


def _each(ids: Sequence[str], change: Callable[[str], None], done: str) -> int:
    """The exit code. One run's failure does not stop the next."""
    from jido.cli.output import tell

    code = 0
    for run_id in ids:
        try:
            change(run_id)
            click.echo(plain(f"{done.capitalize()} {run_id}"))
        except JidoError as error:
            tell(f"Error: {run_id} was not {done}: {error}.", "red")
            code = JidoError.exit_code
    return code


def _table(found: Sequence["RunSummary"]) -> "Table":
    from jido.report import units
    from jido.report.document import Cell, Table
    from jido.report.documents.parts import toned
    from jido.schema.api import machine_id

    rows: list[list[Cell | str]] = [
        [
            run.run_id,
            units.moment(run.created_at),
            machine_id(run.machine),
            toned(run.verdict),
            "everybody" if run.published else "the team",
            run.team or "",
            run.measured or run.kind,
            run.gpu_model or run.cpu_model or "",
        ]
        for run in found
    ]
    header = ["run", "date, UTC", "machine", "verdict", "seen by", "team", "measured", "hardware"]
    return Table(header, rows, "<" * len(header), optional=[7, 5, 1])


@click.group(epilog=examples("jido runs list"))
def runs() -> None:
    """Manage your team's runs on a results server.

    A RUN is a run's id, or the address of its page.
    """


@runs.command("list", epilog=examples("jido runs list --machine 7a1657d1"))
@address_options
@switch("--all", "everybody", help="Also list the runs that other teams have published.")
@click.option("--machine", metavar="ID", default="", help="List only the runs of this machine.")
@click.option(
    "--limit",
    metavar="N",
    default=50,
    type=click.IntRange(1),
    help="The most runs to show. Default: 50.",
)
@switch("--json", "as_json", help="Print the list as JSON.")
def list_(
    url: str | None, api_key: str | None, everybody: bool, machine: str, limit: int, as_json: bool
) -> None:
    """Show your team's runs, the newest first."""
    from pydantic_core import to_json

    from jido.cli.output import show, tell
    from jido.report.terminal_layout import draw

    mine = "false" if everybody else "true"
    found, more = _server(url, api_key).runs(limit, mine=mine, machine=machine.strip())
    if as_json:
        click.echo(to_json(found, indent=2))
    elif found:
        show(partial(draw, _table(found)))
    else:
        tell("There are no such runs. Send one with jido upload FILE.")
    if more:
        tell(f"These are the newest {len(found):,}. Raise --limit to see older ones.")


@runs.command(epilog=examples("jido runs publish RUN"))
@_chosen_runs
def publish(given: tuple[str, ...], url: str | None, api_key: str | None) -> int:
    """Show runs to everybody on that server.

    They will also see your team's name.
    """
    server = _server(url, api_key)
    return _each(_ids(server, given), partial(server.set_published, published=True), "published")


@runs.command(epilog=examples("jido runs withdraw RUN"))
@_chosen_runs
def withdraw(given: tuple[str, ...], url: str | None, api_key: str | None) -> int:
    """Make runs private to your team again."""
    server = _server(url, api_key)
    return _each(_ids(server, given), partial(server.set_published, published=False), "withdrawn")


@runs.command(epilog=examples("jido runs delete RUN --yes"))
@_chosen_runs
@switch("--yes", help="Do not ask first.")
def delete(given: tuple[str, ...], url: str | None, api_key: str | None, yes: bool) -> int:
    """Remove runs from the server for good.

    Your own files stay.
    """
    from jido.report.units import count

    server = _server(url, api_key)
    ids = _ids(server, given)
    if not yes:
        if not (sys.stdin and sys.stdin.isatty()):
            raise UsageError("deleting cannot be undone, and nobody is here to ask. Add --yes.")
        question = f"Delete {count(len(ids), 'run')} from {server.url} for good?"
        click.confirm(question, abort=True, err=True)
    return _each(ids, server.delete, "deleted")
