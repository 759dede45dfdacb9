"""The state of a node's GPUs at one moment: error counters, links, tenants and the kernel log."""

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

from jido.hardware.formats import kernel_log
from jido.hardware.host import Host, LiveHost
from jido.hardware.node_health import read_kernel_log, shared_memory_bytes
from jido.hardware.nvml import read_state
from jido.hardware.scan import scan_host
from jido.schema.device import Device, GpuReading, GpuState
from jido.schema.qualification import Checkup, Xid

# A node of eight GPUs that has just been under load can take several seconds to answer.
_PATIENCE_S = 20.0


def take_checkup(devices: Sequence[Device]) -> Checkup:
    if not devices:
        return Checkup()
    host = LiveHost(_PATIENCE_S)
    found = scan_host(host)
    names = {device.uuid: device.id for device in devices if device.uuid}
    with ThreadPoolExecutor(len(devices)) as pool:
        states = pool.map(lambda d: _state(host, d, found.machine.devices, names), devices)
        return Checkup(
            gpus=dict(zip((device.id for device in devices), states, strict=True)),
            network=found.machine.network,
            lost_gpus=sum(each.code == "gpu_lost" for each in found.environment.findings),
            shared_memory_bytes=shared_memory_bytes(host),
            logged_xids=_logged_xids(host) if devices[0].vendor == "nvidia" else None,
        )


def _state(host: Host, was: Device, listed: Sequence[Device], names: Mapping[str, str]) -> GpuState:
    """What any vendor's scan says, and on top of that what NVML says."""
    identity = (was.uuid, was.pci_address, was.name)
    now = next((d for d in listed if (d.uuid, d.pci_address, d.name) == identity), None)
    if now is None or now.state != was.state or now.state == "no_driver":
        return GpuState(answers=False)
    state = GpuState(
        **dict(now.reading or GpuReading()),
        answers=True,
        ecc_enabled=now.ecc_enabled,
        nvlink_active_links=now.nvlink_active_links,
        pcie_width=now.pcie_width,
        paths=now.links,
    )
    if now.ecc_uncorrected_errors is not None:
        state.ecc["uncorrected_volatile"] = now.ecc_uncorrected_errors
    if now.vendor == "nvidia" and now.uuid:
        probed = read_state(host, now.uuid, names)
        state = state.model_copy(update={k: v for k, v in probed if v not in (None, {}, [])})
    return state


def _logged_xids(host: Host) -> list[Xid] | None:
    log = read_kernel_log(host)
    return None if log is None else kernel_log.xids(log)
