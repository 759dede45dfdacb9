"""`ibstat`, `ibstatus`, and perftest's bandwidth tests, such as `ib_write_bw`."""

import re
from collections.abc import Mapping

from jido import network_faults
from jido.hardware.formats import values
from jido.schema.inspection import Inspection, Measurement
from jido.schema.network import Network, NetworkPort
from jido.schema.record import Notice

_ADAPTER = re.compile(r"^[ \t]*(?:CA|Infiniband device) '([^'\n]+)'(?: port (\d+))?", re.MULTILINE)
_PORT = re.compile(r"^[ \t]*Port (\d+):", re.MULTILINE)
_PANIC = re.compile(r"ibpanic: [^\n]{0,160}")
_TITLE = re.compile(r"(?:RDMA_Write|RDMA_Read|Send) (Bidirectional )?BW Test")
_UNIT = re.compile(r"BW average\[(Gb|MB|MiB)/sec\]")
_ROW = re.compile(r" *(\d{1,12})\s+\d+\s+[\d.]+\s+(\d{1,9}\.\d+)\s+[\d.]+(?:\s|$)")
_FAILURE = re.compile(
    r"(Couldn't (connect|allocate|create|post)|Failed to (modify QP|exchange|complete|create)"
    r"|Completion with error|Unable to (init|open|find)|Port number \d+ state is)[^\n]{0,100}"
)
# perftest's MB is 2**20 bytes.
_GBITS = {"Gb": 1, "MB": 8 * 2**20 / 1e9, "MiB": 8 * 2**20 / 1e9}


def port(name: str, model: str | None, fields: Mapping[str, str | None]) -> NetworkPort:
    """sysfs and ibstatus put a number before each state."""
    state, physical = (
        (values.text(values.first(fields, *keys)) or "").rpartition(" ")[2].lower() or None
        for keys in (["state"], ["phys_state", "physical_state"])
    )
    return NetworkPort(
        name=name,
        model=model or None,
        link_layer=values.text(fields.get("link_layer")),
        state=state,
        physical_state=physical,
        # A port that is down shows a default.
        rate_gbits=None if state == "down" else values.positive(fields.get("rate")),
    )


def read_ports(text: str) -> Inspection | None:
    _, *parts = _ADAPTER.split(text)
    panic = _PANIC.search(text)
    if not (parts or panic):
        return None
    ports: dict[str, NetworkPort] = {}
    for adapter, only, body in zip(parts[::3], parts[1::3], parts[2::3], strict=True):
        head, *own = _PORT.split(body)
        model = values.labelled(head).get("ca_type")
        for number, block in zip(own[::2], own[1::2], strict=True) if own else [(only or 1, head)]:
            name = f"{adapter}:{number}"
            if name not in ports or ports[name].state == "active":  # A fault in any reading counts.
                ports[name] = port(name, model, values.labelled(block))
    network = Network(ports=list(ports.values()))
    found = Inspection(tool="ibstat", network=network)
    found.findings += network_faults.port_faults(network.ports)
    found.checked, found.not_checked = network_faults.coverage(network)
    found.not_checked.append("the ports' error counters")
    down = sum(each.state == "down" for each in network.ports)
    if down > len(found.findings):
        found.not_checked.append("whether the ports that are down should be up")
    if panic:
        found.findings.append(Notice(code="tool_failed", message=f'ibstat failed: "{panic[0]}".'))
    return found


def read_bandwidth(text: str) -> Inspection | None:
    if not (_TITLE.search(text) or _UNIT.search(text)):
        return None
    found = Inspection(tool="perftest")
    adapter, scale, name = None, None, "one way"
    for line in text.splitlines():
        if title := _TITLE.search(line):
            name = "both ways" if title[1] else "one way"
        elif device := re.search(r"\bDevice +: (\S+)", line):
            adapter = device[1]
        elif unit := _UNIT.search(line):
            scale = _GBITS[unit[1]]
        elif scale and (row := _ROW.match(line)):
            gbits, size = round(float(row[2]) * scale, 2), int(row[1])
            found.measurements.append(
                Measurement(name=name, value=gbits, unit="Gb/s", device=adapter, size=size)
            )
    if failure := _FAILURE.search(text):
        found.findings.append(Notice(code="tool_failed", message=f'It failed: "{failure[0]}".'))
    elif not found.measurements:
        message = "The log ends before the first result: it was cut short, or the run hung."
        found.findings.append(Notice(code="cut_short", message=message))
    return found
