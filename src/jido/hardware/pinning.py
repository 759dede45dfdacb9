"""The variables that leave a process one accelerator to see."""

import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from jido.hardware import resources
from jido.hardware.host import LiveHost
from jido.schema.device import Device

LOOPBACK = "lo" if sys.platform == "linux" else "lo0"
ON_LOOPBACK = dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), LOOPBACK)

KFD_NODES = Path("/sys/class/kfd/kfd/topology/nodes")


def pinning_variables(
    kind: str, device: Device, peers: Sequence[Device], variables: Mapping[str, str]
) -> dict[str, str] | None:
    """None where it cannot be told from its peers, since a row must name the right device."""
    if kind == "cuda":
        return {"CUDA_VISIBLE_DEVICES": _cuda_name(device, variables)}
    if len(peers) == 1:
        return {}
    if kind == "rocm":
        return _rocm(device, variables)
    addresses = sorted(peer.pci_address or "" for peer in peers if peer.state != "no_driver")
    if kind == "xpu" and all(addresses):
        position = addresses.index(device.pci_address or "")
        return {
            "ZE_ENABLE_PCI_ID_DEVICE_ORDER": "1",
            "ZE_FLAT_DEVICE_HIERARCHY": "COMPOSITE",
            "ZE_AFFINITY_MASK": str(position),
        }
    return None


def joint_variables(pinnings: Sequence[Mapping[str, str]]) -> dict[str, str]:
    """Those that show a process several accelerators, numbered in this order."""
    joint = dict(pinnings[0])
    for name in joint.keys() & {"CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "ZE_AFFINITY_MASK"}:
        joint[name] = ",".join(pinning[name] for pinning in pinnings)
    if "ROCR_VISIBLE_DEVICES" in joint:
        every = ",".join(map(str, range(len(pinnings))))
        joint.update(HIP_VISIBLE_DEVICES=every, CUDA_VISIBLE_DEVICES=every)
    return joint


def _cuda_name(device: Device, variables: Mapping[str, str]) -> str:
    if device.uuid and not device.mig_enabled:
        return device.uuid
    ordinal = int(device.id.partition(":")[2])
    chosen = variables.get("CUDA_VISIBLE_DEVICES", "").split(",")
    return (chosen[ordinal].strip() if ordinal < len(chosen) else "") or str(ordinal)


def _rocm(device: Device, variables: Mapping[str, str]) -> dict[str, str] | None:
    """ROCm numbers GPUs in the order of the kernel's topology, which is not the bus's."""
    addresses = _kfd_addresses()
    if addresses.count(device.pci_address or "") != 1:
        return None
    position = addresses.index(device.pci_address or "")
    # Each of the user's variables selects among what the one before it left.
    allowed = list(range(len(addresses)))
    hip = variables.get("HIP_VISIBLE_DEVICES", variables.get("CUDA_VISIBLE_DEVICES"))
    for chosen in (variables.get("ROCR_VISIBLE_DEVICES"), hip):
        if chosen is not None:
            picks = [int(word) for word in chosen.split(",") if word.strip().isdecimal()]
            allowed = [allowed[pick] for pick in picks if pick < len(allowed)]
    if position not in allowed:
        return None
    only = dict.fromkeys(("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"), "0")
    return {"ROCR_VISIBLE_DEVICES": str(position), **only}


def _kfd_addresses() -> list[str]:
    """A container cannot read the nodes of GPUs that it was not given, and ROCm skips them too."""
    addresses = []
    for node in sorted(KFD_NODES.glob("[0-9]*"), key=lambda path: int(path.name)):
        facts = resources.counters(LiveHost(), str(node / "properties"))
        if facts.get("simd_count"):
            place, domain = facts.get("location_id", 0), facts.get("domain", 0)
            addresses.append(f"{domain:04x}:{place >> 8:02x}:{place >> 3 & 31:02x}.{place & 7}")
    return addresses
