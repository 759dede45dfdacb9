"""A fleet's nodes: their names, the file that lists them, and the folder of their results."""

import re
from datetime import datetime, timezone
from pathlib import Path

from jido.config.values import read_text
from jido.errors import JidoError, UsageError
from jido.harness.session import RESULTS_FOLDER
from jido.schema import store
from jido.schema.fleet import ROSTER_FILE, Roster

MAX_NODES = 10_000

_HOST = re.compile(r"(\w[\w.-]{0,63}@)?[A-Za-z0-9][\w.-]{0,200}(:\d{1,5})?", re.ASCII)
_HEADERS = ("host", "hosts", "hostname", "hostnames", "host name", "nodes")


def is_name(text: str) -> bool:
    """It cannot pass for an option, a path or code."""
    return bool(_HOST.fullmatch(text))


def file_name(node: str) -> str:
    return f"{node.replace(':', '+')}.json"


def read_hosts(path: Path) -> list[str]:
    """One on each line. Comments and MPI's `slots=8` are passed over."""
    hosts: dict[str, str] = {}
    for number, line in enumerate(read_text(path, "hosts file").splitlines(), start=1):
        text = re.sub(r"\s+(max[-_])?slots=\d+", "", line.partition("#")[0]).strip(" \t\xa0,;\"'")
        if not text or (not hosts and text.lower() in _HEADERS):
            continue
        if not is_name(text):
            raise UsageError(
                f"{path}, line {number}: {text[:60]!r} is not one host. Write [USER@]HOST[:PORT] "
                "on each line, and begin any other text with #."
            )
        hosts.setdefault(text.lower(), text)
    if not 0 < len(hosts) <= MAX_NODES:
        raise UsageError(f"{path} lists {len(hosts):,} hosts. It must have 1 to {MAX_NODES:,}.")
    return list(hosts.values())


def new_folder(output: str | None) -> Path:
    default = Path(RESULTS_FOLDER, f"fleet-{datetime.now(timezone.utc):%Y%m%d-%H%M%S}")
    folder = Path(output).expanduser() if output else default
    if (folder / ROSTER_FILE).exists():
        raise UsageError(f"{folder} holds a fleet already. Use --resume, or another --output.")
    if next(folder.glob("*.json"), None):
        raise UsageError(
            f"{folder} holds other results, which would pass for nodes. Choose another --output."
        )
    return folder


def load_roster(folder: Path) -> Roster | None:
    file = folder / ROSTER_FILE
    if not file.is_file():
        return None
    with store.naming_damage(file):
        roster = Roster.model_validate(store.read_json(file))
    if not all(map(is_name, [*roster.nodes, *roster.reach.names])):
        raise JidoError(f"{file} is damaged: it lists something that is no node's name.")
    return roster


def save_roster(roster: Roster, folder: Path) -> None:
    store.replace_file(folder / ROSTER_FILE, [roster.model_dump_json(indent=1), "\n"])
