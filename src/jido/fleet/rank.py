"""A node's part in the collectives between nodes: `jido fleet rank`, which the controller starts.

It answers each line of JSON on stdin with one on stdout.
"""

import ipaddress
import json
import os
import socket
import sys
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import psutil

from jido.analysis.runbook import BENCHMARKS
from jido.errors import JidoError
from jido.hardware.pinning import LOOPBACK
from jido.qualify import traffic
from jido.qualify.bench import Bench
from jido.qualify.job import make_job
from jido.qualify.runner import QualifyJob
from jido.qualify.steps import PROCEDURES
from jido.qualify.workers import World
from jido.schema.result import Case

# The network may be plain Ethernet, where 8 GiB takes minutes.
_LARGEST_MESSAGE_BYTES = 1 << 30
_FAMILIES = (socket.AF_INET, socket.AF_INET6)


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def _own_address(known: str | None, interface: str | None) -> tuple[str, dict[str, str]]:
    """And the variables that keep the libraries there: by its name, gloo often finds loopback."""
    owned = {
        name: [each.address for family in _FAMILIES for each in entries if each.family == family]
        for name, entries in psutil.net_if_addrs().items()
    }
    if interface:
        if not owned.get(interface):
            raise JidoError(f"it has no address on {interface}.")
        address = owned[interface][0]
    else:
        by_ssh = os.environ.get("SSH_CONNECTION", "").split()[2:3]
        try:
            address = str(
                socket.getaddrinfo(known or (by_ssh or [socket.gethostname()])[0], None)[0][4][0]
            )
        except OSError as error:
            raise JidoError(f"its address is unknown ({error}). Name an --interface.") from error
        # Debian gives a host's own name the address 127.0.1.1, which no other node can reach.
        if _is_loopback(address) and not by_ssh and known not in (address, "localhost"):
            outward = (each for own in owned.values() for each in own if not _is_loopback(each))
            address = next(outward, address)
        if _is_loopback(address):
            interface = LOOPBACK
    named = interface or next((name for name, own in owned.items() if address in own), None)
    variables = {
        "GLOO_SOCKET_IFNAME": os.environ.get("GLOO_SOCKET_IFNAME", named),
        "NCCL_SOCKET_IFNAME": interface,
    }
    return address, {name: value for name, value in variables.items() if value}


def _free_port(address: str) -> int:
    with socket.create_server((address, 0), family=_FAMILIES[":" in address]) as taken:
        return int(taken.getsockname()[1])


def _measure(job: QualifyJob, world: World, order: dict[str, Any]) -> Iterator[Case]:
    scale = replace(job.scale, **order["sizes"])
    with job.workers(world=world) as workers:
        bench = Bench(workers, scale, job.result)
        if order["pair"]:
            yield traffic.exchange(
                bench, "pair", "all_reduce", scale.message_bytes, scale.measure_s
            )
            return
        for each in (b for b in BENCHMARKS if b.section == "interconnect"):
            cases = PROCEDURES[each.procedure].perform(bench, each.name, job.placements)
            yield from cases
            if any(case.status != "ok" for case in cases):
                return  # The nodes would not find each other again.


def serve(options: dict[str, Any]) -> None:
    job = make_job(options)
    hello = json.loads(sys.stdin.readline())
    address, variables = _own_address(hello["address"], hello["interface"])
    sizes = {name: getattr(job.scale, name) for name in ("message_bytes", "large_message_bytes")}
    sizes = {name: min(size, _LARGEST_MESSAGE_BYTES) for name, size in sizes.items()}
    about = {"ranks": len(job.placements), "kind": job.placements[0].kind, "sizes": sizes}
    print(json.dumps(about), flush=True)
    for order in map(json.loads, sys.stdin):
        if order == "where":
            answer: object = [address, _free_port(address)]
        else:
            world = World(tuple(order["meeting"]), order["first_rank"], order["ranks"], variables)
            answer = [case.model_dump(mode="json") for case in _measure(job, world, order)]
        print(json.dumps(answer), flush=True)
