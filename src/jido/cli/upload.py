import json
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import quote

import click

from jido.cli.options import examples, switch, together
from jido.errors import JidoError, UsageError
from jido.report.units import plain

if TYPE_CHECKING:
    from jido.client.connection import Server

address_options = together(
    click.option("--url", metavar="URL", help="The results server. Default: $JIDO_API_URL."),
    click.option("--api-key", metavar="KEY", help="Its key. Default: $JIDO_API_KEY."),
)
server_options = together(
    address_options,
    switch("--publish", help="Show the run to everybody there, not to your team alone."),
)
upload_options = together(switch("--upload", help="Send the result to a server."), server_options)


def chosen_server(
    upload: bool, url: str | None, api_key: str | None, publish: bool
) -> "Server | None":
    """Before anything is measured."""
    if not upload:
        if url or publish:
            raise UsageError("--url and --publish go with --upload.")
        return None
    from jido.client.connection import Server

    return Server.chosen(url, api_key)


def send_all(
    server: "Server | None",
    paths: Sequence[Path | None],
    publish: bool,
    verify: bool = True,
    as_ornn: bool = False,
) -> int:
    """The exit code. One file's failure does not stop the next."""
    if server is None:
        return 0
    from jido.cli.output import tell
    from jido.client.payload import payload

    code = 0
    for path in filter(None, paths):
        try:
            body = payload(path, as_ornn)
        except JidoError as error:
            tell(f"Error: {error}", "red")
            code = JidoError.exit_code
            continue
        try:
            _send(server, path.name, body, publish, verify)
        except JidoError as error:
            flags = ["--publish"] if publish else []
            flags += ["--format", "ornn"] if as_ornn else []
            later = shlex.join(["jido", "upload", str(path), "--url", server.url, *flags])
            tell(f"Error: the upload failed: {str(error).rstrip('.')}.", "red")
            tell(f"The file is unchanged. To send it once that is mended: {later}")
            code = JidoError.exit_code
    return code


def _send(server: "Server", name: str, body: bytes, publish: bool, verify: bool) -> None:
    from jido.report.audit import audit_lines
    from jido.schema.api import machine_id

    receipt, new = server.upload(body, publish)
    page = (
        f"{server.url}/runs/{quote(receipt.run_id, safe='')}" if receipt.verdict else receipt.run_id
    )
    seen = {None: "", True: ", published", False: ", private"}[receipt.published]
    click.echo(plain(f"{'Uploaded' if new else 'Already uploaded'} {name}{seen}: {page}"))
    lines = []
    if verify and receipt.verdict:
        lines = audit_lines(receipt.verdict)
    elif verify and (scores := json.loads(body).get("scores")):
        # ornn-bench's own server gives no verdict with its receipt.
        claim = {
            key: scores.get(key) for key in ("components", "ornn_i", "ornn_t", "qualification")
        }
        found = server.verify(json.dumps(claim).encode())
        lines = [f"{found.status}."] + [
            f"{each.metric} is {each.submitted}, and recomputes to {each.server_computed}"
            for each in found.metric_details
            if not each.match
        ]
    for position, line in enumerate(lines):
        click.echo(("  " if position else "Verdict: ") + plain(line))
    if receipt.machine:
        click.echo(f"Machine: {plain(machine_id(receipt.machine))}")


@click.command(
    epilog=examples(
        "jido upload run.json --url https://jido.example.org", "jido upload run.json --dry-run"
    )
)
@click.argument("files", nargs=-1, required=True, type=click.Path(path_type=Path))
@server_options
@click.option(
    "--verify/--no-verify",
    default=True,
    help="Whether to print the server's verdict. Default: yes.",
)
@click.option(
    "--format",
    "form",
    type=click.Choice(["jido", "ornn"], case_sensitive=False),
    help="Use ornn to send a qualification as an ornn-bench report.",
)
@switch("--dry-run", help="Print exactly what would be sent, and send nothing.")
def upload(
    files: tuple[Path, ...],
    url: str | None,
    api_key: str | None,
    publish: bool,
    verify: bool,
    form: str | None,
    dry_run: bool,
) -> int:
    """Send saved results to a results server.

    FILES are results, reports of ornn-bench, or folders of them. Host names, user names, serials
    and paths are removed first. The server works out every figure again from the samples.
    """
    from jido.client.payload import payload
    from jido.schema.fleet import ROSTER_FILE

    inside = (sorted(path.rglob("*.json")) or [path] if path.is_dir() else [path] for path in files)
    files = tuple(file for found in inside for file in found if file.name != ROSTER_FILE)
    if dry_run:
        for file in files:
            click.echo(payload(file, form == "ornn"))
        return 0
    return send_all(
        chosen_server(True, url, api_key, publish), files, publish, verify, form == "ornn"
    )
