"""The faults of a node's network, for `info`, `inspect` and `qualify` alike."""

from collections.abc import Iterator, Sequence

from jido.schema.network import Network, NetworkPort
from jido.schema.record import Notice

ERROR_COUNTERS = (
    *("link_downed", "link_error_recovery", "symbol_error", "port_rcv_errors"),
    *("port_xmit_discards", "local_link_integrity_errors", "excessive_buffer_overrun_errors"),
)
# A compute fabric has a port for each GPU. Ports beyond those serve storage, or nothing.
SET_UP = ("GPUDirect RDMA", "the IOMMU", "ACS")
"""The checks that may need root."""

_FABRIC_SIZES = (4, 8)
_FABRIC_GBITS = 100


def active(ports: Sequence[NetworkPort]) -> list[NetworkPort]:
    return [port for port in ports if port.state == "active"]


def _fault(port: NetworkPort, like: Sequence[NetworkPort], fastest: float) -> Notice | None:
    rates = [each.rate_gbits or 0 for each in active(like)]
    full = rates.count(fastest)
    short = any(size / 2 < full < size <= len(like) for size in _FABRIC_SIZES)
    # Storage never has as many ports as the fabric.
    mixed = len(rates) >= max(2 * full, _FABRIC_SIZES[0]) and full
    beside = f"{full} ports like it run at {fastest:g} Gb/s"
    code, remedy = "port_down", "Check its cable, its transceiver and the switch's port"
    if port.state in ("init", "initializing", "armed"):
        what, remedy = "has a link, but is not active", "Check the subnet manager"
    elif port.physical_state == "linkerrorrecovery":
        what = "is recovering from errors on its link"
    elif port.state == "down" and short:
        what = f"is down, while {beside}"
    elif port.physical_state == "polling" and port.errors.get("link_downed"):
        what = "has lost the link that it had"
    elif port.state == "active" and (short or mixed) and (port.rate_gbits or fastest) < fastest:
        code, what = "slow_port", f"runs at {port.rate_gbits:g} Gb/s, while {beside}"
    else:
        return None
    return Notice(code=code, message=f"Port {port.name} {what}. {remedy}.")


def port_faults(ports: Sequence[NetworkPort]) -> Iterator[Notice]:
    """A port is held only against those of its model and link layer, in the fastest fabric."""
    fastest = max((port.rate_gbits or 0 for port in active(ports)), default=0)
    kinds: dict[tuple[str | None, str | None], list[NetworkPort]] = {}
    for port in ports:
        kinds.setdefault((port.model, port.link_layer), []).append(port)
    for like in kinds.values():
        yield from filter(None, (_fault(port, like, fastest) for port in like))


def has_fabric(network: Network) -> bool:
    """Most servers' ordinary Ethernet adapters can do RoCE, and are not there for the GPUs."""
    fast = [port for port in active(network.ports) if (port.rate_gbits or 0) >= _FABRIC_GBITS]
    return len(fast) >= _FABRIC_SIZES[0] or any(port.link_layer == "InfiniBand" for port in fast)


def faults(network: Network) -> Iterator[Notice]:
    yield from port_faults(network.ports)
    if not has_fabric(network):
        return
    if network.gpudirect == "none":
        message = (
            "GPUDirect RDMA has no kernel module, so traffic between nodes passes through the "
            "host's memory. Run modprobe nvidia-peermem, or use NVIDIA's open kernel driver."
        )
        yield Notice(code="no_gpudirect", message=message)
    if network.iommu == "translated" and not network.needs_iommu:
        message = (
            "The IOMMU translates the GPUs' addresses, which slows or breaks direct copies to "
            "them. Boot with iommu=pt."
        )
        yield Notice(code="iommu_translates", message=message)
    if network.acs_bridges and not network.needs_iommu:
        message = (
            f"ACS is on at {network.acs_bridges} of the PCIe switch ports above the GPUs, so "
            "direct copies go through the CPU. Switch it off in the BIOS or with setpci."
        )
        yield Notice(code="acs_on", message=message)


def coverage(network: Network, with_gpus: bool = False) -> tuple[list[str], list[str]]:
    """What was checked, and what was not, for want of the facts."""
    if not network.ports:
        return [], []
    up = active(network.ports)
    known = {
        "network ports": all(p.state for p in network.ports) and all(p.rate_gbits for p in up),
    }
    if not up and sum(p.physical_state == "polling" for p in network.ports) >= _FABRIC_SIZES[0]:
        known["network ports"] = False  # They may have no cables, or the whole fabric is down.
    if with_gpus and has_fabric(network):
        gpudirect, iommu, acs = SET_UP
        known[gpudirect] = network.gpudirect is not None
        if not network.needs_iommu:
            known |= {iommu: bool(network.iommu), acs: network.acs_bridges is not None}
    return [t for t in known if known[t]], [t for t in known if not known[t]]


def changes(before: NetworkPort, after: NetworkPort) -> Iterator[Notice]:
    """Of a port that was active. Counts from before the run are no fault: a reboot leaves some."""
    grown = {
        name: rise
        for name, count in before.errors.items()
        if (rise := after.errors.get(name, count) - count) > 0
    }
    if grown.pop("link_downed", 0) or after.state not in ("active", None):
        message = f"Port {before.name} went down during the run. Check its cable and transceiver."
        yield Notice(code="port_dropped", message=message)
    elif before.rate_gbits and after.rate_gbits and after.rate_gbits < before.rate_gbits:
        rates = f"from {before.rate_gbits:g} to {after.rate_gbits:g} Gb/s"
        yield Notice(code="slow_port", message=f"Port {before.name} fell {rates} during the run.")
    if grown:
        counts = ", ".join(f"{name} by {rise:,}" for name, rise in grown.items())
        message = f"Error counters of port {before.name} grew during the run: {counts}."
        yield Notice(code="port_errors", message=message)
