"""The device that advice is for, and the machine around it."""

import re
from dataclasses import dataclass

from jido.dtypes import DTYPES
from jido.errors import JidoError
from jido.hardware import resources
from jido.hardware.devices import INTEL_BUILT_IN_ADDRESS
from jido.hardware.host import LiveHost, read_int
from jido.harness.placement import CPU, Placement, kind_of
from jido.schema.device import Device
from jido.schema.machine import Scan

_FEWEST_USEFUL_AMD_UNITS = 20
_VLLM_ON_AMD = ("gfx90a", "gfx94", "gfx95", "gfx110", "gfx115", "gfx120")

GIB = 1 << 30
_NVIDIA_FREE = ["nvidia-smi", "--query-gpu=uuid,memory.free", "--format=csv,noheader,nounits"]
_SYSTEM_SHARE, _LEAST_SYSTEM_BYTES = 0.05, 3 * GIB


@dataclass(frozen=True)
class Hardware:
    scan: Scan
    live: bool
    """It is the machine that this runs on, so its free memory can be read."""
    place: Placement
    gpus: tuple[Placement, ...]
    """Those that a model may be spread over, `place` first."""

    @property
    def kind(self) -> str:
        return self.place.kind

    @property
    def name(self) -> str | None:
        return self.place.device.name if self.place.device else self.scan.machine.cpu.model

    @property
    def architecture(self) -> str:
        return (self.place.device and self.place.device.compute_capability) or ""

    @property
    def capability(self) -> float:
        """NVIDIA's, or 0."""
        known = self.kind == "cuda" and re.fullmatch(r"\d+\.\d+", self.architecture)
        return float(self.architecture) if known else 0.0

    @property
    def native_dtypes(self) -> list[str]:
        return (self.place.native_dtypes or []) if self.capability or self.kind == "rocm" else []

    @property
    def has_fp8(self) -> bool:
        return any(DTYPES[name].family == "fp8" for name in self.native_dtypes)

    @property
    def runs_vllm(self) -> bool:
        suits = self.capability >= 7.5 or self.architecture.startswith(_VLLM_ON_AMD)
        return suits and not (self.scan.environment.os or "").startswith(("Windows", "Darwin"))


def _usable(device: Device) -> bool:
    # Intel's frameworks bring their own runtime.
    answers = device.state == "ready" or (device.vendor, device.state) == ("intel", "driver_only")
    return device.kind == "gpu" and kind_of(device) is not None and answers


def is_minor(device: Device) -> bool:
    """An integrated GPU that is no safer a bet than the cores beside it."""
    if device.vendor == "intel":
        card = re.search(r"Arc|Data Center", device.name or "")
        return device.pci_address == INTEL_BUILT_IN_ADDRESS or not card
    return device.vendor == "amd" and 0 < (device.sm_count or 0) < _FEWEST_USEFUL_AMD_UNITS


def choose_target(scan: Scan, live: bool, asked: list[str]) -> Hardware:
    """By default the GPU with the most memory, and with it the others of its make."""
    devices = [each for each in scan.machine.devices if _usable(each)]
    if not asked:
        chosen = [each for each in devices if not is_minor(each)]
    else:
        names = {each.id: {each.id, each.kind, kind_of(each)} for each in devices}
        for word in asked:
            if word != "cpu" and not any(word in each for each in names.values()):
                have = ", ".join(["cpu", *names])
                raise JidoError(f"cannot advise on {word}. The usable devices are: {have}.")
        chosen = [each for each in devices if names[each.id] & set(asked)]
    places = [Placement(each.id, kind_of(each) or "", each) for each in chosen]
    places.sort(key=lambda place: -((place.memory_bytes or 0) >> 30))
    if not places:
        return Hardware(scan, live, CPU, ())
    first = places[0]
    # One process sees one MIG slice.
    alone = first.device is not None and first.device.mig_enabled
    peers = [first] if alone else [place for place in places if place.kind == first.kind]
    return Hardware(scan, live, first, tuple(peers))


@dataclass(frozen=True)
class GpuPool:
    place: Placement
    total: int
    free: int


@dataclass(frozen=True)
class Room:
    host: int
    gpus: tuple[GpuPool, ...]
    """The roomiest first."""
    unified: bool
    """The GPU's memory is a part of the host's."""
    unread: tuple[str, ...]
    """The devices whose free memory is assumed."""


def _free_on_gpus(target: Hardware) -> dict[str, int]:
    host, found = LiveHost(), {}
    lines = host.run(_NVIDIA_FREE).stdout.splitlines() if target.kind == "cuda" else []
    mebibytes = dict(line.replace(" ", "").partition(",")[::2] for line in lines)
    for place in target.gpus:
        device = place.device
        if device is None or device.mig_enabled:
            continue
        used = read_int(host, f"/sys/bus/pci/devices/{device.pci_address}/mem_info_vram_used")
        if (free := mebibytes.get(device.uuid or "", "")).isdecimal():
            found[place.id] = int(free) << 20
        elif used is not None and device.memory_bytes and not device.partition:
            found[place.id] = max(device.memory_bytes - used, 0)
    return found


def _metal_limit(total: int) -> int:
    """What macOS lets the GPU hold unless iogpu.wired_limit_mb is raised."""
    return total * 3 // 4 if total > 32 * GIB else total * 2 // 3


def find_room(target: Hardware, given: int | None) -> Room:
    """`given` is the user's figure for the target, or for each of its GPUs."""
    machine = target.scan.machine
    total = machine.memory_bytes or 0
    idle = max(total - max(int(total * _SYSTEM_SHARE), min(_LEAST_SYSTEM_BYTES, total // 4)), 0)
    host = resources.free_bytes() if target.live else min(idle, machine.memory_limit_bytes or idle)
    unread = () if target.live or given else ("cpu",)
    if target.place.device is None:
        return Room(given or host, (), False, unread)
    if target.place.device.unified_memory:
        limit = _metal_limit(total) if target.kind == "metal" else total
        pool = GpuPool(target.place, max(total, given or 0), given or min(limit, host))
        return Room(given or host, (pool,), True, unread)
    read = _free_on_gpus(target) if target.live and not given else {}
    sizes = {place: max(place.memory_bytes or 0, given or 0) for place in target.gpus}
    pools = [GpuPool(p, size, given or read.get(p.id, size)) for p, size in sizes.items() if size]
    pools.sort(key=lambda pool: -round(pool.free / GIB))
    unread_gpus = [pool.place.id for pool in pools if pool.place.id not in read and not given]
    return Room(host, tuple(pools), False, (*unread_gpus, *unread))
