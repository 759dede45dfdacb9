"""Read a node's InfiniBand and RoCE ports from sysfs, with GPUDirect, the IOMMU and ACS."""

import re
import struct
from collections.abc import Iterator, Sequence
from pathlib import Path

from jido import network_faults
from jido.hardware.formats import infiniband, values
from jido.hardware.host import Host, read_int
from jido.hardware.scrub import GUID_NAME
from jido.schema.machine import Machine
from jido.schema.network import Network, NetworkPort

_ADAPTERS = "/sys/class/infiniband"
_BUS = "/sys/bus/pci/devices"
_EXTENDED_CAPABILITIES, _ACS, _REDIRECTS = 0x100, 0x000D, 0b1100


def _ports(host: Host) -> Iterator[NetworkPort]:
    for position, adapter in enumerate(host.entries(_ADAPTERS)):
        folder = f"{_ADAPTERS}/{adapter}"
        # Boards with one chip differ in their ports and their purpose.
        model = " ".join(
            filter(None, (host.read(f"{folder}/{x}") for x in ("hca_type", "board_id")))
        )
        name = f"rdma{position}" if GUID_NAME.search(adapter) else adapter
        for number in host.entries(f"{folder}/ports") or ["1"]:
            own = f"{folder}/ports/{number}"
            fields = {
                x: host.read(f"{own}/{x}") for x in ("state", "phys_state", "rate", "link_layer")
            }
            port = infiniband.port(f"{name}:{number}", model, fields)
            for counter in network_faults.ERROR_COUNTERS:
                if (count := read_int(host, f"{own}/counters/{counter}")) is not None:
                    port.errors[counter] = count
            # Amazon's EFA is listed here too, and has neither kind of link.
            if (
                port.link_layer in (None, "InfiniBand", "Ethernet")
                and fields["link_layer"] != "Unknown"
            ):
                yield port


def _gpudirect(host: Host) -> str | None:
    for module in ("nvidia_peermem", "nv_peer_mem"):
        if host.read(f"/sys/module/{module}/initstate") == "live":
            return module
    taint = host.read("/sys/module/nvidia/taint")
    if taint is None:
        return None
    if "P" in taint:
        return "none"
    # The open driver needs no module from Linux 5.12 on. Older kernels may have had it backported.
    release = re.findall(r"\d+", host.read("/proc/sys/kernel/osrelease") or "")[:2]
    return "dma-buf" if [*map(int, release)] >= [5, 12] else None


def _iommu(host: Host, addresses: Sequence[str]) -> str | None:
    folders = [f"{_BUS}/{address}" for address in addresses]
    kinds = {host.read(f"{folder}/iommu_group/type") for folder in folders}
    if kinds & {"DMA", "DMA-FQ"}:
        return "translated"
    if kinds == {"identity"}:
        return "passthrough"
    ungrouped = (host.read(f"{x}/vendor") and not host.link(f"{x}/iommu_group") for x in folders)
    return "off" if kinds == {None} and all(ungrouped) else None


def _redirects(config: bytes) -> bool:
    at = _EXTENDED_CAPABILITIES
    for _ in range(len(config) // 4):  # A damaged list may run in a circle.
        if not _EXTENDED_CAPABILITIES <= at <= len(config) - 8:
            break
        kind, following, _, control = struct.unpack_from("<4H", config, at)
        if kind == _ACS:
            return bool(control & _REDIRECTS)
        at = following >> 4
    return False


def acs_bridges(bus: Path, addresses: Sequence[str]) -> int | None:
    """None without root, since other users get only the start of a configuration space."""
    bridges: set[Path] = set()
    for address in addresses:
        above = (bus / address).resolve(strict=True).parents
        # The last is the CPU's own port, which such traffic has to reach anyway.
        bridges.update([each for each in above if values.pci_address(each.name)][:-1])
    configs = [(bridge / "config").read_bytes() for bridge in bridges]
    if not addresses or any(len(config) <= _EXTENDED_CAPABILITIES for config in configs):
        return None
    return sum(map(_redirects, configs))


def read_network(host: Host, machine: Machine) -> Network | None:
    ports = list(_ports(host))
    gpus = [d for d in machine.devices if d.kind == "gpu" and d.vendor in ("nvidia", "amd")]
    if not (ports and gpus):
        return Network(ports=ports) if ports else None
    addresses = [gpu.pci_address for gpu in gpus if gpu.pci_address]
    virtual = re.search(r"\bhypervisor\b", host.read("/proc/cpuinfo") or "") or any(
        gpu.virtualization in ("passthrough", "vgpu") for gpu in gpus
    )
    return Network.model_validate(
        {
            "ports": ports,
            "gpudirect": _gpudirect(host),
            "iommu": _iommu(host, addresses),
            "acs_bridges": host.fact("acs_bridges", lambda: acs_bridges(Path(_BUS), addresses)),
            "needs_iommu": bool(virtual) or machine.cpu.architecture == "aarch64",
        }
    )
