"""The CPU: what it is, and how much of it this process may use."""

import math
import platform
import re
from collections import Counter

import archspec.cpu
import psutil

from jido import tables
from jido.hardware import resources
from jido.hardware.formats import cpuinfo, macos, values
from jido.hardware.formats.values import cpu_list
from jido.hardware.host import Host
from jido.schema.machine import Cache, CoreType, Cpu

_CPUS = "/sys/devices/system/cpu"
_NODES = "/sys/devices/system/node"
_ZEN: dict[int | None, list[str]] = {
    23: ["zen", "zen2"],
    25: ["zen3", "zen4"],
    26: ["zen5", "zen6"],
}


def read_cpu(host: Host) -> Cpu:
    found = cpuinfo.read(host.read("/proc/cpuinfo") or "")
    found = found or macos.read_sysctl(host.run(["sysctl", "hw", "machdep.cpu"]).stdout)
    if found and found.cpu:
        cpu = found.cpu
    else:
        logical = host.fact("logical_cores", psutil.cpu_count)
        model = host.fact("cpu", platform.processor) or None
        cpu = Cpu(model=model, logical_cores=logical, usable_cores=logical or 1)
        if windows := re.search(r"Family (\d+) Model (\d+)", model or ""):
            cpuinfo.add_generation(cpu, *windows.groups())
    _add_topology(host, cpu)
    if cpu.physical_cores is None:
        cpu.physical_cores = host.fact("physical_cores", lambda: psutil.cpu_count(logical=False))
    cpu.architecture = host.fact("architecture", platform.machine)
    cpu.microarchitecture = _named(cpu, host.fact("microarchitecture", _microarchitecture))
    cpu.affinity_cores = host.fact("affinity_cores", lambda: len(psutil.Process().cpu_affinity()))
    cpu.quota_cores = resources.cpu_quota_cores(host)
    # Rounded down: one thread too many for a quota is throttled throughout.
    quota = max(math.floor(cpu.quota_cores), 1) if cpu.quota_cores else None
    cpu.usable_cores = min(filter(None, [cpu.usable_cores, cpu.affinity_cores, quota]))
    cpu.governor = _governor(host)
    return cpu


def _named(cpu: Cpu, by_flags: str | None) -> str | None:
    """The flags point to an older design if a hypervisor masks one, or archspec lacks the new."""
    if by_flags and cpu.family == 6:
        names = tables.load("x86_models")["intel"].get(f"0x{cpu.model_number:02X}", [])
        # One model number covers Skylake and Cascade Lake, which only the flags tell apart.
        return by_flags if by_flags in names else names[0] if len(names) == 1 else None
    if cpu.family == 25 and by_flags == "zen3" and "avx512f" in cpu.flags:
        return "zen4"
    return by_flags if by_flags in _ZEN.get(cpu.family, [by_flags]) else None


def _microarchitecture() -> str | None:
    found = archspec.cpu.host()
    # A virtual machine that masks one flag gets a generic level, which says nothing.
    return None if found.vendor == "generic" else str(found.name)


def _sharing(host: Host, cpus: set[int], file: str) -> dict[int, set[int]]:
    """The groups that a per-CPU list describes, by first member. Each is read once."""
    groups, seen = {}, set()
    for cpu in sorted(cpus):
        if cpu not in seen and (members := cpu_list(host.read(f"{_CPUS}/cpu{cpu}/{file}"))):
            groups[cpu] = members
            seen |= members
    return groups


def _add_topology(host: Host, cpu: Cpu) -> None:
    cpus = {int(name[3:]) for name in host.entries(_CPUS) if re.fullmatch(r"cpu\d+", name)}
    cores = _sharing(host, cpus, "topology/thread_siblings_list")
    threads = sum(map(len, cores.values()))
    # A container may cut cpuinfo down to its own processors, and leave sysfs whole.
    if cores and (threads > (cpu.logical_cores or 0) or not cpu.physical_cores):
        cpu.physical_cores, cpu.logical_cores = len(cores), max(threads, cpu.logical_cores or 0)
    cpu.sockets = cpu.sockets or len(_sharing(host, cpus, "topology/core_siblings_list")) or None
    nodes = [name for name in host.entries(_NODES) if re.fullmatch(r"node\d+", name)]
    # GPU memory and CXL appear as nodes without CPUs.
    cpu.numa_nodes = sum(host.read(f"{_NODES}/{node}/cpulist") != "" for node in nodes) or None
    cpu.caches = cpu.caches or _caches(host, cpus)
    kinds = {"performance": "cpu_core", "efficiency": "cpu_atom", "low-power": "cpu_lowpower"}
    members = {
        name: cpu_list(host.read(f"/sys/devices/{unit}/cpus")) for name, unit in kinds.items()
    }
    if members["efficiency"]:
        cpu.core_types = [
            CoreType(
                name=name, physical_cores=len(own & cores.keys()) or None, logical_cores=len(own)
            )
            for name, own in members.items()
            if own
        ]


def _caches(host: Host, cpus: set[int]) -> list[Cache]:
    found: Counter[tuple[str, int]] = Counter()
    for index in host.entries(f"{_CPUS}/cpu{min(cpus, default=0)}/cache"):
        for cpu in (
            _sharing(host, cpus, f"cache/{index}/shared_cpu_list") if "index" in index else ()
        ):
            level, kind, size = (
                host.read(f"{_CPUS}/cpu{cpu}/cache/{index}/{name}")
                for name in ("level", "type", "size")
            )
            suffix = {"Data": "d", "Instruction": "i"}.get(kind or "", "")
            if level and (size_bytes := values.size_bytes(size, "B")):
                found[f"L{level}{suffix}", size_bytes] += 1
    return [Cache(name=name, size_bytes=size, count=n) for (name, size), n in sorted(found.items())]


def _governor(host: Host) -> str | None:
    """With Intel's and AMD's own drivers, "powersave" leaves the choice to a preference."""
    governor = host.read(f"{_CPUS}/cpu0/cpufreq/scaling_governor")
    preference = host.read(f"{_CPUS}/cpu0/cpufreq/energy_performance_preference")
    return f"{governor} ({preference})" if governor == "powersave" and preference else governor
