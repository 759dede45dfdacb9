"""nvidia-smi's lists and maps: `-L`, `nvlink -s` and `topo -m`."""

import re

from jido.hardware.formats import values
from jido.hardware.formats.nvidia_query import note_sharing
from jido.schema.device import Device, GpuReading, MigSlice
from jido.schema.inspection import Inspection

_GPU = re.compile(r"^[ \t]*GPU (\d+): (.*?) \(UUID: ([^)\n]*)\)", re.MULTILINE)
_NO_LINKS = re.compile(r"all links are inactive|does not have or support nvlink", re.IGNORECASE)
_LINK_KIND = re.compile(r"X|NV\d+|SYS|SOC|NODE|PHB|PXB|PIX|C2C")
_CPUS = re.compile(r"\d+(-\d+)?(,\d+(-\d+)?)*,?")


def read_list(output: str) -> Inspection | None:
    """`-L`, and `nvlink -s` or `-e`, which put each GPU's links under the same line."""
    _, *parts = _GPU.split(output)
    if not parts:
        return None
    found = Inspection(tool="nvidia-smi")
    for index, name, uuid, body in zip(*(parts[n::4] for n in range(4)), strict=True):
        device = Device(id=f"gpu:{index}", vendor="nvidia", name=name, uuid=values.text(uuid))
        note_sharing(device)
        device.mig_slices = [
            MigSlice(profile=profile, uuid=uuid)
            for profile, uuid in re.findall(r"MIG (\S+)\s+Device\s+\d+: \(UUID: ([^)]*)\)", body)
        ]
        if device.mig_slices or "in MIG mode" in body:
            device.mig_enabled = True
        speeds = [float(speed) for speed in re.findall(r"Link \d+: (\d+(?:\.\d+)?) GB/s", body)]
        if speeds or _NO_LINKS.search(body) or "<inactive>" in body:
            device.nvlink_active_links = len(speeds)
            device.nvlink_link_gbs = min(speeds, default=None)
        counter = r"Link \d+: (?:Recovery Errors|Link recovery \w+ events): +(\d{1,15})"
        if recoveries := re.findall(counter, body):
            device.reading = GpuReading(nvlink_recoveries=sum(map(int, recoveries)))
        found.devices.append(device)
    return found


def read_topology(output: str) -> Inspection | None:
    """Cells are told by their content: tabs are uneven, and gone from anything pasted."""
    rows = [line.split() for line in output.splitlines()]
    header = next((row for row in rows if row[:1] == ["GPU0"] and "X" not in row), None)
    gpus = [row for row in rows if row and re.fullmatch(r"GPU\d+", row[0]) and "X" in row]
    if header is None or not gpus:
        return None
    peers = header[: header.index("CPU")] if "CPU" in header else header
    legend = dict(re.findall(r"^\s*(NIC\d+): (\S+)", output, re.MULTILINE))
    nics = {peer: legend.get(peer) for peer in peers if not peer.startswith("GPU")}
    found = Inspection(tool="nvidia-smi", nics=nics)
    for name, *cells in gpus:
        kinds, rest = cells[: len(peers)], cells[len(peers) :]
        if len(kinds) < len(peers) or not all(map(_LINK_KIND.fullmatch, kinds)):
            raise values.Malformed(f"the row of {name} does not match the header")
        has_cpus = bool(rest and _CPUS.fullmatch(rest[0]))
        node = rest[1] if len(rest) > 1 and (has_cpus or len(rest) > 2) else ""
        device = Device(
            id=f"gpu:{name[3:]}",
            vendor="nvidia",
            links={peer: kind for peer, kind in zip(peers, kinds, strict=True) if kind != "X"},
            cpu_affinity=rest[0] if has_cpus else None,
            numa_node=int(node) if node.isdecimal() else None,
        )
        found.devices.append(device)
    return found
