"""Apply the health rules to a machine's GPUs, network and kernel log, and say which applied."""

from collections import Counter
from collections.abc import Iterator, Sequence
from shutil import disk_usage
from typing import NamedTuple

from jido import gpu_faults, network_faults, tables
from jido.hardware.formats import amdgpu_log, kernel_log
from jido.hardware.host import Host, LiveHost
from jido.schema.device import Device, GpuReading
from jido.schema.machine import Environment, Machine
from jido.schema.record import Notice
from jido.wording import some

# A V100 board joins its GPUs unevenly on purpose, with one or two links for a pair.
_FEWEST_LINKS_OF_AN_EVEN_BOARD = 4


class _Rule(NamedTuple):
    topic: str
    known: bool
    faults: dict[str, str | None]


def _peers(gpu: Device) -> list[int]:
    """The number of NVLinks to each other GPU, by `nvidia-smi topo`."""
    paths = (path for peer, path in (gpu.links or {}).items() if peer.startswith("GPU"))
    return [int(path[2:]) if path[:2] == "NV" and path[2:].isdecimal() else 0 for path in paths]


class _Twins:
    """The most that any GPU of one model shows. A file may list thousands."""

    def __init__(self, gpus: Sequence[Device]) -> None:
        self.count = len(gpus)
        self.active_links = max(gpu.nvlink_active_links or 0 for gpu in gpus)
        self.power_limit_w = max(gpu.power_limit_w or 0 for gpu in gpus)
        self.links_to_a_peer = max(max(_peers(gpu), default=0) for gpu in gpus)
        self.cut_off = sum(map(_is_cut_off, gpus))


def _is_cut_off(gpu: Device) -> bool:
    return _peers(gpu).count(0) > 1


def _links_in_topology(gpu: Device, twins: _Twins) -> str | None:
    own = max(_peers(gpu), default=0)
    # Bridges join pairs, and may leave a card out. Only on a board do all others reach each other.
    on_a_board = twins.count > 3 and twins.cut_off == _is_cut_off(gpu)
    if twins.links_to_a_peer < _FEWEST_LINKS_OF_AN_EVEN_BOARD or not (own or on_a_board):
        return None
    return gpu_faults.dead_link(own, twins.links_to_a_peer)


def _nvlinks(gpu: Device, twins: _Twins) -> Iterator[_Rule]:
    built = tables.gpu(gpu.name).get("nvlinks") if gpu.is_whole else None
    active = gpu.nvlink_active_links
    most = twins.active_links
    if active is not None and gpu.is_whole:
        # A lone GPU in a virtual machine has its NVLinks switched off.
        few = gpu_faults.few_links(active, built) if active or twins.count > 1 else None
        dead = gpu_faults.dead_link(active, most)
        yield _Rule("NVLinks", True, {"dead_link": dead, "few_links": None if dead else few})
    elif _peers(gpu):
        yield _Rule("NVLinks", True, {"dead_link": _links_in_topology(gpu, twins)})
    elif built or most:
        yield _Rule("NVLinks", False, {})


def _power(gpu: Device, twins: _Twins) -> _Rule:
    limit, most = gpu.power_limit_w, twins.power_limit_w
    if gpu.default_power_limit_w:
        return _Rule("power limit", bool(limit), {"power_capped": gpu_faults.power_capped(gpu)})
    # A name that nvidia-smi's table cut short may stand for several models.
    named = gpu.name and "..." not in gpu.name
    if named and limit and gpu.model_copy(update={"default_power_limit_w": most}).power_is_lowered:
        fault = f"is limited to {limit:g} W, and another GPU of its model to {most:g} W."
        return _Rule("power limit", True, {"power_capped": fault})
    return _Rule("power limit", False, {})


def _link_errors(reading: GpuReading) -> str | None:
    if reading.nvlink_recoveries:
        what = f"NVLinks that had to recover {reading.nvlink_recoveries:,} times"
    elif (reading.pcie_replays or 0) > gpu_faults.MANY_REPLAYS:
        what = f"a PCIe link that resent {reading.pcie_replays:,} packets"
    else:
        return None
    return f"has {what} since the last reset. If the count rises under load, the link is faulty."


def _tenants(count: int | None) -> str | None:
    if not count:
        return None
    return f"is in use by {count} process{'' if count == 1 else 'es'}, which may slow a benchmark."


def _rules(gpu: Device, twins: _Twins) -> Iterator[_Rule]:
    now = gpu.reading or GpuReading()
    yield _Rule(
        "PCIe width",
        bool(gpu.pcie_width and gpu.pcie_max_width),
        {"narrow_pcie_link": gpu_faults.narrow_link(gpu, gpu.pcie_width)},
    )
    yield _power(gpu, twins)
    yield _Rule(
        "ECC errors",
        gpu.ecc_uncorrected_errors is not None,
        {
            "ecc_errors": gpu_faults.ecc_errors(gpu.ecc_uncorrected_errors),
            "ecc_off": gpu_faults.ecc_off(gpu.ecc_enabled),
        },
    )
    yield _Rule(
        "memory repairs",
        now.remap_pending is not None or now.remap_failed is not None,
        {
            "remap_failed": gpu_faults.remap_failed(now),
            "remap_pending": gpu_faults.remap_pending(now),
            "beyond_repair": gpu_faults.beyond_repair(now),
        },
    )
    yield _Rule(
        "the need for a reset",
        now.needs_reset is not None,
        {
            "needs_reset": gpu_faults.needs_reset(now),
            "failed_readings": gpu_faults.failed_readings(now),
        },
    )
    yield _Rule(
        "slowdowns", now.clock_reasons is not None, {"throttled": gpu_faults.throttled(gpu, now)}
    )
    if now.clock_reasons is None and now.temperature_c is not None:
        yield _Rule("temperature", True, {"hot": gpu_faults.hot(now.temperature_c)})
    yield from _nvlinks(gpu, twins)
    counted = now.pcie_replays is not None or now.nvlink_recoveries is not None
    yield _Rule("link errors", counted, {"link_errors": _link_errors(now)})
    if gpu.nvlink_active_links and now.nvlink_recoveries is None:
        yield _Rule("NVLink errors", False, {})
    yield _Rule("other processes", now.tenants is not None, {"other_tenant": _tenants(now.tenants)})


def _applied(devices: Sequence[Device]) -> Iterator[tuple[Device, _Rule]]:
    models: dict[str | None, list[Device]] = {}
    gpus = [device for device in devices if device.kind == "gpu"]
    for gpu in gpus:
        models.setdefault(gpu.name, []).append(gpu)
    twins = {name: _Twins(same) for name, same in models.items()}
    for gpu in gpus:
        yield from ((gpu, rule) for rule in _rules(gpu, twins[gpu.name]))


def faults(devices: Sequence[Device]) -> Iterator[Notice]:
    common: dict[str, list[str]] = {}
    for gpu, rule in _applied(devices):
        for code, fault in rule.faults.items():
            if fault and code in ("other_tenant", "ecc_off"):
                common.setdefault(f"{code} {fault}", []).append(gpu.id)
            elif fault:
                yield Notice(code=code, message=f"{gpu.id} {fault}")
    for gpu in devices:
        if gpu.kind == "gpu" and (fault := gpu_faults.sliced(gpu)):
            common.setdefault(f"slice {fault}", []).append(gpu.id)
    # How a node is set up and used is mostly the same on all its GPUs, and is said once.
    for key, ids in common.items():
        code, _, fault = key.partition(" ")
        who = ids[0] if len(ids) == 1 else f"Each of {some(ids, 8)}"
        yield Notice(code=code, message=f"{who} {fault}")
    # Other vendors build a small GPU into the processor, beside any card.
    names = Counter(d.name for d in devices if d.vendor == "nvidia" and d.state == "ready")
    have = [f"{count} x {name}" for name, count in names.items() if name]
    if len(have) > 1:
        yield Notice(code="mixed_models", message=f"The GPUs are not all alike: {some(have, 4)}.")


def coverage(devices: Sequence[Device]) -> tuple[list[str], list[str]]:
    """What was checked on every GPU, and what was not, for want of the facts."""
    unknown: dict[str, list[str]] = {}
    asked: Counter[str] = Counter()
    for gpu, rule in _applied(devices):
        asked[rule.topic] += 1
        unknown.setdefault(rule.topic, []).extend([] if rule.known else [gpu.id])
    return [topic for topic, ids in unknown.items() if not ids], [
        topic if len(ids) == asked[topic] else f"{topic} of {some(ids)}"
        for topic, ids in unknown.items()
        if ids
    ]


def read_kernel_log(host: Host) -> str | None:
    log = host.run(["dmesg"])
    # gVisor answers with a made-up log, in which no error ever appears.
    if log.state != "ran" or not log.stdout.strip() or "Starting gVisor" in log.stdout:
        return None
    return log.stdout


def shared_memory_bytes(host: Host) -> int | None:
    free: int | None = host.fact("shm", lambda: disk_usage("/dev/shm").free)
    return free


def _fatal_errors() -> list[dict[str, str]] | None:
    """Read past any recording, which must not hold the log with its names and addresses."""
    log = read_kernel_log(LiveHost())
    if log is None:
        return None
    found = [*kernel_log.findings(kernel_log.xids(log)), *amdgpu_log.findings(log)]
    return [each.model_dump() for each in found if each.code.startswith("fatal")]


def add_health(host: Host, machine: Machine, environment: Environment) -> None:
    gpus = [d for d in machine.devices if d.kind == "gpu" and d.vendor in ("nvidia", "amd")]
    environment.checked, environment.not_checked = coverage(machine.devices)
    if machine.network:
        checked, not_checked = network_faults.coverage(machine.network, bool(gpus))
        environment.checked += checked
        environment.not_checked += not_checked
        environment.findings += network_faults.faults(machine.network)
    if not gpus:
        return
    errors = host.fact("fatal_gpu_errors", _fatal_errors)
    (environment.not_checked if errors is None else environment.checked).append("the kernel log")
    environment.findings += map(Notice.model_validate, errors or [])
    cards = sum(gpu.state == "ready" and not gpu.unified_memory for gpu in gpus)
    free = shared_memory_bytes(host) if cards > 1 else None
    if free is not None and (message := gpu_faults.small_shared_memory(free, cards)):
        environment.findings.append(Notice(code="small_shared_memory", message=message))
