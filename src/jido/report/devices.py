"""Devices, CPUs and findings in words, for a scan, an inspected file and a report."""

from collections.abc import Iterator, Sequence
from itertools import groupby

from jido.analysis.comparison.differences import generation
from jido.report import units
from jido.report.document import Cell, Fact
from jido.report.units import joined, words
from jido.schema.device import Device
from jido.schema.machine import Cpu, Environment, Machine
from jido.schema.network import Network

_STATES = {"no_driver": "no working driver", "driver_only": "driver only, not listed by any tool"}
_OWN = {"id", "uuid", "pci_address", "numa_node", "reading"}


def _cores(cpu: Cpu, live: bool) -> str:
    limits = joined(
        cpu.affinity_cores not in (None, cpu.logical_cores) and f"affinity {cpu.affinity_cores}",
        cpu.quota_cores and f"quota {cpu.quota_cores:g}",
    )
    return joined(
        cpu.physical_cores and f"{cpu.physical_cores} physical",
        cpu.logical_cores and f"{cpu.logical_cores} logical",
        (live or cpu.usable_cores < (cpu.logical_cores or 0))
        and f"{cpu.usable_cores} usable" + (f" ({limits})" if limits else ""),
    )


def cpu_facts(cpu: Cpu, live: bool) -> dict[str, str]:
    kinds = (f"{core.physical_cores or core.logical_cores} {core.name}" for core in cpu.core_types)
    caches = (
        f"{cache.name} {units.times(cache.count or 1, units.size(cache.size_bytes))}"
        for cache in cpu.caches
        if cache.name != "L1i"
    )
    return {
        "cpu": joined(cpu.model or "unknown", cpu.microarchitecture, generation(cpu)),
        "cores": _cores(cpu, live),
        "core types": joined(*kinds) if len(cpu.core_types) > 1 else "",
        "layout": joined(
            cpu.sockets and units.count(cpu.sockets, "socket"),
            cpu.numa_nodes and units.count(cpu.numa_nodes, "NUMA node"),
            cpu.governor and f"governor {cpu.governor}",
        ),
        "caches": joined(*caches),
        "flags": " ".join(cpu.flags),
    }


def host_pairs(machine: Machine, environment: Environment) -> list[Fact]:
    memory = units.size(machine.memory_bytes or None)
    if machine.installed_memory_bytes:
        memory += f" of {units.size(machine.installed_memory_bytes)} installed"
    if machine.memory_limit_bytes:
        memory += f"; this container may use {units.size(machine.memory_limit_bytes)}"
    facts = {
        "machine": machine.host_id and machine.id,
        "fingerprint": machine.fingerprint[:12],
        "system": joined(environment.os, machine.cpu.architecture),
        **cpu_facts(machine.cpu, live=bool(machine.cpu.usable_cores)),
        "memory": memory,
        "variables": " ".join(f"{name}={value}" for name, value in environment.variables.items()),
    }
    return [(name, text) for name, text in facts.items() if text]


def _peaks(device: Device) -> str:
    rates = {name.partition("_")[0]: rate for name, rate in (device.peak_tflops or {}).items()}
    listed = joined(*(f"{name} {rate:.4g}" for name, rate in rates.items()))
    parts = (
        listed and f"{listed} TFLOPS ({device.peak_tflops_source})",
        device.peak_bandwidth_gbs
        and f"{device.peak_bandwidth_gbs:.0f} GB/s ({device.peak_bandwidth_source})",
    )
    return "; ".join(str(part) for part in parts if part)


def _details(device: Device) -> dict[str, str]:
    unit = {"nvidia": "SM", "amd": "compute unit"}.get(device.vendor, "core")
    capability = device.compute_capability
    slices = (
        words(part.profile, part.memory_bytes and units.size(part.memory_bytes)) or "slice"
        for part in device.mig_slices
    )
    narrowed = device.pcie_width and device.pcie_max_width not in (None, device.pcie_width)
    pcie = words(
        device.pcie_max_generation and f"gen {device.pcie_max_generation}",
        device.pcie_width and f"x{device.pcie_width}",
        narrowed and f"of x{device.pcie_max_width}",
    )
    return {
        "compute": joined(
            capability
            and (capability if capability.startswith("gfx") else f"capability {capability}"),
            device.sm_count and units.count(device.sm_count, unit),
            device.max_clock_mhz and f"up to {device.max_clock_mhz:.0f} MHz",
            device.power_limit_w and f"{device.power_limit_w:g} W",
        ),
        "memory": joined(
            device.memory_bytes and units.size(device.memory_bytes),
            device.unified_memory and "shared with the CPU",
            device.ecc_enabled is not None and f"ECC {'on' if device.ecc_enabled else 'off'}",
        ),
        "peak": _peaks(device),
        "sharing": joined(
            device.virtualization == "vgpu" and "a vGPU slice",
            device.partition and "a partition",
            device.mig_enabled and f"MIG with {units.count(len(device.mig_slices), 'known slice')}",
            *slices,
        ),
        "links": joined(
            pcie and f"PCIe {pcie}",
            device.nvlink_active_links is not None
            and units.count(device.nvlink_active_links, "active NVLink"),
            device.nvlink_link_gbs and f"{device.nvlink_link_gbs:g} GB/s each",
            *(f"{peer} by {kind}" for peer, kind in (device.links or {}).items()),
            device.cpu_affinity and f"CPUs {device.cpu_affinity}",
        ),
        "driver": joined(
            words(device.kernel_driver, device.driver_version),
            device.cuda_version and f"up to CUDA {device.cuda_version}",
        ),
    }


def device_facts(devices: Sequence[Device]) -> Iterator[tuple[str, str, dict[str, str]]]:
    """Ids, name and details. Neighbours that are alike come once, so the odd one out stands out."""
    for _, alike in groupby(devices, key=lambda device: device.model_dump(exclude=_OWN)):
        group = list(alike)
        first = group[0]
        ids = first.id if len(group) == 1 else f"{first.id}-{group[-1].id.rpartition(':')[2]}"
        name = first.name or words(first.vendor, first.kind.upper(), first.pci_id)
        title = joined(units.times(len(group), name), _STATES.get(first.state))
        details = {
            **_details(first),
            "address": " ".join(d.pci_address or "" for d in group).strip(),
        }
        yield ids, title, details


def coverage_pairs(checked: Sequence[str], not_checked: Sequence[str]) -> list[Fact]:
    pairs = ("checked", ", ".join(checked)), ("not checked", ", ".join(not_checked))
    return [pair for pair in pairs if pair[1]]


def device_pairs(devices: Sequence[Device]) -> Iterator[Fact]:
    for ids, title, details in device_facts(devices):
        yield ids, Cell(title, "warn" if title.endswith(tuple(_STATES.values())) else "")
        yield from ((f"  {label}", text) for label, text in details.items() if text)


def network_pairs(network: Network | None) -> Iterator[Fact]:
    """Ports that are alike come once, so the odd one out stands out."""
    if network is None:
        return
    kinds: dict[str, list[str]] = {}
    for port in network.ports:
        rate = port.rate_gbits and f"{port.rate_gbits:g} Gb/s"
        kind = joined(port.link_layer, port.state or "state unknown", rate)
        kinds.setdefault(kind, []).append(port.name)
    for kind, names in kinds.items():
        yield units.count(len(names), "port"), f"{kind}: {' '.join(names)}"
    acs = None if network.acs_bridges is None else "on" if network.acs_bridges else "off"
    set_up = ("GPUDirect", network.gpudirect), ("IOMMU", network.iommu), ("ACS", acs)
    yield from ((name, value) for name, value in set_up if value)
