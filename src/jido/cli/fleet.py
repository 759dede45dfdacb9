import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from jido.cli.measuring import RESULT_OPTIONS
from jido.cli.options import (
    CASE_FAILED,
    LazyCommand,
    examples,
    gate_exit_code,
    many,
    switch,
    together,
)
from jido.cli.qualify import qualify
from jido.cli.report import one_format, print_document, print_fleet
from jido.cli.run import run
from jido.cli.upload import chosen_server, send_all, upload_options
from jido.errors import JidoError

if TYPE_CHECKING:
    from jido.schema.fleet import FleetReport, Roster

_NOT_FOR_NODES = ("dry_run", "listing", *RESULT_OPTIONS)
_GATE_OPTIONS = ("--require", "--expect", "--quick", "--fail-on")

_gate_option = switch(
    "--fail-on-outliers", help="Exit with 3 if a node is slow or failing, or has no result."
)
_fleet_options = together(
    switch(
        "--slurm",
        help="Reach the nodes through Slurm: in this allocation, or in a new, exclusive one.",
    ),
    click.option("--nodes", metavar="N", help="How many nodes Slurm should choose."),
    click.option("--nodelist", metavar="LIST", help="The nodes to use, such as gpu[01-16]."),
    click.option("--partition", metavar="NAME", help="The partition of the new allocation."),
    click.option("--account", metavar="NAME", help="The account of the new allocation."),
    click.option(
        "--reservation",
        metavar="NAME",
        help="The reservation to use. It may be one for maintenance.",
    ),
    click.option(
        "--time",
        "--time-limit",
        "time",
        metavar="LIMIT",
        help="The time limit of the new allocation, such as 2h. It also takes Slurm's forms, "
        "in which a bare number is in minutes.",
    ),
    many(
        "--slurm-option",
        metavar="OPTION",
        help="Any other option for that allocation, such as --slurm-option=--qos=high.",
    ),
    click.option(
        "--hosts",
        metavar="FILE",
        help="Reach the nodes through ssh. Each line of the file is [USER@]HOST[:PORT].",
    ),
    click.option(
        "--ssh-config", metavar="FILE", help="An ssh configuration to use in place of your own."
    ),
    click.option(
        "--parallel", metavar="N", help="How many nodes work at once. Default: 32, or 256 in Slurm."
    ),
    click.option(
        "--python",
        metavar="PATH",
        help="The interpreter to measure on the nodes. Default: python3, or in Slurm this one.",
    ),
    switch(
        "--install",
        help="Install this jido on the nodes that have none, apart from their packages.",
    ),
    click.option(
        "--node-timeout",
        metavar="TIME",
        help="When a node counts as hung. Default: an hour, plus any --soak or --budget.",
    ),
    click.option(
        "-o",
        "--output",
        metavar="FOLDER",
        help="The folder for the results. Default: a new one under jido-results/.",
    ),
    click.option(
        "--resume",
        metavar="[FOLDER]",
        is_flag=False,
        flag_value="",
        help="Repeat the nodes that have no result.",
    ),
    _gate_option,
    upload_options,
    switch("-q", "--quiet", help="Show only the state of each node."),
)


@click.group(
    epilog=examples("jido fleet qualify --hosts hosts.txt -o week1", "jido fleet report week1")
)
def fleet() -> None:
    """Measure many nodes, and name the bad ones.

    The nodes are reached through Slurm or ssh.
    """


def _passed_on(command: click.Command) -> list[click.Parameter]:
    return [each for each in command.params if each.name not in _NOT_FOR_NODES]


def _arguments(command: click.Command, options: Mapping[str, Any]) -> list[str]:
    spelt = []
    for parameter in _passed_on(command):
        flag, value = parameter.opts[-1], options[parameter.name or ""]
        for each in value if parameter.multiple else [value]:
            spelt += [] if each in (None, False) else [flag if each is True else f"{flag}={each}"]
    return spelt


def _gate(report: "FleetReport") -> list[str]:
    return [
        f"{name} has no result" if name in report.missing else f"{name} is slow, failing or lost"
        for name in report.exclude
    ]


def _dispatch(command: click.Command, given: dict[str, Any]) -> int:
    from jido.cli.fleet_view import live_view
    from jido.cli.output import tell
    from jido.fleet import request
    from jido.fleet.assess import assess
    from jido.fleet.dispatch import Dispatch
    from jido.fleet.hosts import file_name, new_folder
    from jido.report.documents.fleet import document
    from jido.schema.fleet import BETWEEN_FILE

    name = command.name or ""
    options = {each.name or "": given.pop(each.name or "") for each in _passed_on(command)}
    server = chosen_server(given["upload"], given["url"], given["api_key"], given["publish"])
    if given["resume"] is None:
        roster = request.new_roster(name, _arguments(command, options), options, given)
        folder = new_folder(given["output"])
    else:
        if not (given["resume"] or given["output"]):
            raise click.UsageError("--resume needs the fleet's folder.")
        folder = Path(given["resume"] or given["output"])
        roster = request.resumed_roster(folder, name, _arguments(command, options), given)
    again = f"jido fleet {name} --resume {shlex.quote(str(folder))}"
    try:
        with live_view(roster) as update:
            Dispatch(roster, folder, update).run()
    except KeyboardInterrupt:
        finish = f" Finish with: {again}" if folder.is_dir() else ""
        tell(f"The work on the nodes is cancelled.{finish}")
        raise
    report = assess(folder)
    if not given["quiet"]:
        print_document(document(report, folder.name, baselines=False))
        tell(f"Saved {folder}")
    if report.missing:
        tell(f"To repeat the nodes without a result: {again}")
    files = [folder / each for each in (*map(file_name, roster.nodes), BETWEEN_FILE)]
    sent = send_all(server, [file for file in files if file.exists()], given["publish"])
    return _exit_code(roster, report, given["fail_on_outliers"], sent)


def _exit_code(roster: "Roster", report: "FleetReport", fail_on_outliers: bool, sent: int) -> int:
    nodes = roster.nodes.items()
    gated = [f"{name} did not pass" for name, m in nodes if m.state == "done" and m.exit_code == 3]
    if fail_on_outliers:
        gated += _gate(report)
    elif any(each.startswith(_GATE_OPTIONS) for each in roster.order.arguments):
        # A node without a result has not shown that it meets what was asked of every node.
        gated += [f"{name} has no result" for name in report.missing]
    faults = report.between and report.between.faults
    troubled = report.missing or faults or any(member.exit_code for _, member in nodes)
    nothing = 0 if report.groups else JidoError.exit_code
    return gate_exit_code(gated) or nothing or sent or (CASE_FAILED if troubled else 0)


@fleet.command(
    "run",
    cls=LazyCommand,
    complete=lambda own: own + _passed_on(run),
    epilog=examples("jido fleet run --hosts hosts.txt --install --bench matmul"),
)
@_fleet_options
def fleet_run(**given: Any) -> int:
    """Time the same kernels on every node.

    It takes the options of `jido run`.
    """
    return _dispatch(run, given)


@fleet.command(
    "qualify",
    cls=LazyCommand,
    complete=lambda own: own + _passed_on(qualify),
    epilog=examples("jido fleet qualify --slurm --nodelist 'gpu[01-64]' --expect 8xH100 -o week1"),
)
@_fleet_options
@switch("--no-between-nodes", help="Leave out the collectives between nodes.")
@click.option("--interface", metavar="NAME", help="The network for those collectives, such as ib0.")
def fleet_qualify(**given: Any) -> int:
    """Qualify every node, and the network between them.

    It takes the options of `jido qualify`. With --quick it leaves the network out.
    """
    given["no_between_nodes"] |= given["quick"]
    return _dispatch(qualify, given)


@fleet.command("report", epilog=examples("jido fleet report week1 --html week1.html"))
@click.argument("folder", type=click.Path(path_type=Path))
@click.option("--html", metavar="FILE", help="Write one page that opens offline. Use - for stdout.")
@switch("--markdown", help="Print Markdown.")
@switch("--json", "as_json", help="Print the report as JSON.")
@switch("--exclude", help="Print only the bad and unmeasured nodes, for Slurm's --exclude.")
@switch("--plain", help="No colour, and 80 columns on any terminal.")
@_gate_option
def fleet_report(
    folder: Path,
    html: str | None,
    markdown: bool,
    as_json: bool,
    exclude: bool,
    plain: bool,
    fail_on_outliers: bool,
) -> int:
    """Name the outliers in any folder of results."""
    from jido.cli import output
    from jido.fleet.assess import assess
    from jido.fleet.hosts import is_name

    one_format(json=as_json, plain=plain, markdown=markdown, exclude=exclude, html=html)
    output.check_page_path(html)
    if as_json or exclude:
        with output.without_collecting():
            report = assess(folder)
    else:
        report = print_fleet(folder, markdown, html, plain)
    if as_json:
        output.emit(report.model_dump_json(indent=2) + "\n")
    elif exclude:
        # It goes into a command line, and a file can name its node anything.
        for odd in (name for name in report.exclude if not is_name(name)):
            output.tell(f"Warning: left out {odd[:60]!r}, which is no node's name.", "yellow")
        click.echo(",".join(filter(is_name, report.exclude)))
    return gate_exit_code(_gate(report) if fail_on_outliers else [])


@fleet.command("rank", hidden=True)
@switch("--cpu")
@many("--device")
@click.option("--timeout")
def fleet_rank(**options: Any) -> None:
    """A node's part in the collectives between nodes."""
    from jido.fleet.rank import serve

    serve(options)
