"""From the options of `jido fleet` to a roster, checked before any node is asked."""

import base64
import math
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from jido.analysis.scoring.profiles import choose_profile
from jido.config import values
from jido.config.options import make_settings
from jido.errors import JidoError, UsageError
from jido.fleet import hosts, slurm
from jido.fleet.hosts import load_roster
from jido.qualify.job import MAX_SOAK_S, read_options
from jido.schema.fleet import Order, Reach, Roster

DEFAULT_TIMEOUT_S = 3600.0

_FOR_SALLOC = ("partition", "account", "reservation", "time")


def read_reach(given: Mapping[str, Any]) -> Reach | None:
    """None if no engine is named."""
    for_slurm = [
        name for name in ("nodes", "nodelist", *_FOR_SALLOC, "slurm_option") if given[name]
    ]
    if given["hosts"] and (given["slurm"] or for_slurm):
        raise UsageError("choose one of --hosts and --slurm, with its own options.")
    if given["ssh_config"] and not given["hosts"]:
        raise UsageError("--ssh-config goes with --hosts.")
    if given["hosts"]:
        options = [f"-F{os.path.abspath(given['ssh_config'])}"] if given["ssh_config"] else []
        return Reach(engine="ssh", names=hosts.read_hosts(Path(given["hosts"])), options=options)
    if not (given["slurm"] or for_slurm):
        return None
    if given["nodes"] and given["nodelist"]:
        raise UsageError("choose one of --nodes and --nodelist.")
    if stray := [each for each in given["slurm_option"] if not each.startswith("--")]:
        raise UsageError(
            f"--slurm-option takes one long option, as in --qos=high, not {stray[0][:40]!r}."
        )
    spelt = {**given, "time": _slurm_time(given["time"] or "")}
    options = [f"--{name}={spelt[name]}" for name in _FOR_SALLOC if spelt[name]]
    reach = Reach(engine="slurm", options=[*options, *given["slurm_option"]])
    if given["nodelist"]:
        reach.names = slurm.expand(given["nodelist"])
    if given["nodes"]:
        reach.count = values.whole(given["nodes"], "--nodes", 1, hosts.MAX_NODES)
    return reach


def _slurm_time(text: str) -> str:
    """Slurm knows no units, so a duration that has one becomes minutes."""
    if re.fullmatch(r"[\d.]+\s*[^\W\d]+", text.strip()):
        return str(math.ceil(values.duration(text, "--time") / 60))
    return text


def _adjusted(reach: Reach, given: Mapping[str, Any]) -> Reach:
    if (given["python"] or "").startswith("-"):
        raise UsageError("--python takes the path of an interpreter on the nodes.")
    reach.python, reach.install = given["python"] or reach.python, given["install"] or reach.install
    reach.interface = given.get("interface") or reach.interface
    if given["parallel"]:
        reach.parallel = values.whole(given["parallel"], "--parallel", 1, 1024)
    return reach


def _order(command: str, arguments: Sequence[str], options: Mapping[str, Any]) -> Order:
    with values.noting_reads() as read:
        if command == "run":
            make_settings(options)
        else:
            devices = read_options(options).device
            choose_profile(
                options["profile"], options["reference"], devices if "cpu" in devices else ["gpu"]
            )
            if options["reference"]:
                values.read_file(Path(options["reference"]), "reference")
    files = {str(path): base64.b64encode(content).decode() for path, content in read.items()}
    return Order(arguments=[command, *arguments], cwd=os.getcwd(), files=files)


def new_roster(
    command: str, arguments: Sequence[str], options: Mapping[str, Any], given: Mapping[str, Any]
) -> Roster:
    """`arguments` spell out the ordinary command's `options`. `given` are the fleet's own."""
    reach = read_reach(given)
    if reach is None:
        raise UsageError("say where the nodes are: --slurm, or --hosts FILE.")
    order = _order(command, arguments, options)
    planned = options.get("soak") or options.get("budget")
    planned_s = values.duration(planned, "--soak or --budget") if planned else 0
    sections = (read_options(options).sections or ["interconnect"]) if command == "qualify" else []
    return Roster(
        order=order,
        reach=_adjusted(reach, given),
        node_timeout_s=_timeout_s(given) or DEFAULT_TIMEOUT_S + planned_s,
        between_nodes="interconnect" in sections and not given["no_between_nodes"],
    )


def _timeout_s(given: Mapping[str, Any]) -> float | None:
    return values.seconds(given["node_timeout"], "--node-timeout", 2 * MAX_SOAK_S)


def _in_todays_spelling(argument: str) -> str:
    """Before 0.2.0 a bare threshold of 1 or more was in percent. The nodes would now refuse it."""
    bare = re.fullmatch(r"--threshold=\s*(\d+\.?\d*)\s*", argument)
    return f"--threshold={bare[1]}%" if bare and float(bare[1]) >= 1 else argument


def resumed_roster(
    folder: Path, command: str, arguments: Sequence[str], given: Mapping[str, Any]
) -> Roster:
    """The way to the nodes may change. What they run may not."""
    roster = load_roster(folder)
    if roster is None:
        raise JidoError(f"{folder} holds no fleet to resume.")
    own = roster.order.arguments = list(map(_in_todays_spelling, roster.order.arguments))
    if own[:1] != [command] or sorted(arguments) not in ([], sorted(own[1:])):
        raise UsageError(f"--resume repeats the fleet's own command: {' '.join(own)}")
    roster.reach = _adjusted(read_reach(given) or roster.reach, given)
    roster.node_timeout_s = _timeout_s(given) or roster.node_timeout_s
    roster.between_nodes &= not given.get("no_between_nodes")
    return roster
