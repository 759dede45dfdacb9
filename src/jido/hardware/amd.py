"""AMD GPUs: amd-smi, else rocm-smi, with compute units from rocminfo. Any one is enough."""

import re
import threading
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from statistics import median
from time import perf_counter
from typing import Any

from jido.hardware import telemetry
from jido.hardware.formats import amd, values
from jido.hardware.host import Host, LiveHost
from jido.hardware.survey import Survey
from jido.hardware.telemetry import GpuSample, Monitor
from jido.schema.device import Device

_AMD_SMI = "amd-smi static --asic --bus --vram --driver --json"
_AMD_SMI_ERRORS = "amd-smi metric --ecc --json"
_AMD_SMI_LIMITS = "amd-smi static --limit --json"
_ROCM_SMI = (
    "rocm-smi --showid --showproductname --showbus --showmeminfo vram --showdriverversion --json"
)
_OF_THE_MODEL = {
    "compute_capability",
    "sm_count",
    "rated_clock_mhz",
    "max_clock_mhz",
    "unified_memory",
}

# Each reading starts a Python program.
_LEAST_PAUSE_S = 0.5
_PATIENCE_S = 20.0
_GENERATIONS = {2.5: 1, 5: 2, 8: 3, 16: 4, 32: 5, 64: 6}
"""By GT/s."""
# From the MI300 on, the firmware counts its ticks, and those in which each limit held.
_TICKS = "throttle.accumulation_counter"
_LIMITS = {
    "throttle.ppt_accumulated": telemetry.POWER_CAP,
    "throttle.socket_thermal_accumulated": telemetry.THERMAL_SLOWDOWN,
    "throttle.hbm_thermal_accumulated": telemetry.THERMAL_SLOWDOWN,
    "throttle.vr_thermal_accumulated": telemetry.THERMAL_SLOWDOWN,
    "throttle.prochot_accumulated": 0x8,
}
_LEAST_OF_TICKS = 0.1
Fields = Mapping[str, Any]


def survey_amd(host: Host) -> Survey:
    asked = [
        (Survey(), _AMD_SMI.split(), amd.read_amd_smi),
        (Survey(), _ROCM_SMI.split(), amd.read_rocm_smi),
        (Survey(), ["rocminfo"], amd.read_rocminfo),
    ]
    # All at once: with a stuck driver each would use up its whole time limit in turn.
    with ThreadPoolExecutor(len(asked)) as pool:
        newer, older, listed = pool.map(lambda each: each[0].ask(host, each[1], each[2]), asked)
    survey, gpus = Survey(), newer or older
    for own, _, _ in asked:
        survey.tools.update(own.tools)
        survey.findings += own.findings
    counted = Survey().ask(host, _AMD_SMI_ERRORS.split(), amd.read_amd_smi) if newer else []
    if len(counted) == len(newer):
        for gpu, counters in zip(newer, counted, strict=True):
            gpu.ecc_uncorrected_errors = counters.ecc_uncorrected_errors
    gpu_agents = [agent for agent in listed if agent.kind == "gpu"]
    for gpu in gpus:
        _add_agent(gpu, gpu_agents)
    if any("Instinct" in (gpu.name or "") for gpu in newer):
        _add_power_limits(host, newer)
    survey.devices = [*(gpus or gpu_agents), *(agent for agent in listed if agent.kind != "gpu")]
    return survey


def _add_power_limits(host: Host, gpus: list[Device]) -> None:
    """An Instinct's usual limit is its highest. A Radeon's can be raised, and is not reported."""
    with suppress(values.Malformed):
        limits = amd.entries(host.run(_AMD_SMI_LIMITS.split()).stdout)
        for gpu, fields in zip(gpus, limits if len(limits) == len(gpus) else [], strict=False):
            now = values.first(fields, "limit.socket_power", "limit.ppt0.socket_power_limit")
            most = values.first(fields, "limit.max_power", "limit.ppt0.max_power_limit")
            gpu.power_limit_w = values.positive(now)
            if "Instinct" in (gpu.name or ""):
                gpu.default_power_limit_w = values.positive(most)


def _add_agent(gpu: Device, agents: list[Device]) -> None:
    """rocminfo omits the PCI domain, but what it adds is the same for every card of a model."""
    alike = [agent for agent in agents if gpu.pci_id and agent.pci_id == gpu.pci_id]
    here = [
        agent
        for agent in (alike if gpu.pci_id else agents)
        if agent.pci_address and (gpu.pci_address or "").endswith(agent.pci_address)
    ]
    candidates = here or alike
    if len({agent.model_dump_json(include=_OF_THE_MODEL) for agent in candidates}) != 1:
        return
    for field in _OF_THE_MODEL:
        setattr(gpu, field, getattr(candidates[0], field) or getattr(gpu, field))
    # The smi tools may give pci.ids' name for a whole family, as in "Navi 31 [RX 7900 XT/XTX]".
    name = candidates[0].name
    if name and (not gpu.name or ("[" in gpu.name and name != "AMD Radeon Graphics")):
        gpu.name = name


def _reasons(then: Fields, now: Fields) -> int | None:
    """In NVML's bits, for the time between two readings."""

    def rise(counter: str) -> float | None:
        before, after = values.number(then.get(counter)), values.number(now.get(counter))
        return None if before is None or after is None or after < before else after - before

    ticks, rises = rise(_TICKS), {counter: rise(counter) for counter in _LIMITS}
    if not ticks or rises["throttle.socket_thermal_accumulated"] is None:
        return None
    held = {_LIMITS[name] for name, own in rises.items() if (own or 0) >= _LEAST_OF_TICKS * ticks}
    return sum(held)


def sample_of(then: Fields, now: Fields, at_s: float, with_link: bool) -> GpuSample:
    dies = (value for name, value in now.items() if re.fullmatch(r"clock\.gfx(_\d+)?\.clk", name))
    clocks = list(filter(None, map(values.positive, dies)))
    power = values.first(now, "power.socket_power", "power.average_socket_power")
    link = now if with_link else {}
    return GpuSample(
        at_s,
        clock_mhz=median(clocks) if clocks else None,
        memory_clock_mhz=values.positive(now.get("clock.mem_0.clk")),
        power_w=values.positive(power),
        utilization_pct=values.number(now.get("usage.gfx_activity")),
        temperature_c=values.positive(values.first(now, "temperature.edge", "temperature.hotspot")),
        reasons=_reasons(then, now),
        pcie_width=values.count(link.get("pcie.width")),
        pcie_generation=_GENERATIONS.get(values.number(link.get("pcie.speed")) or 0),
    )


class AmdMonitor(Monitor):
    """Where amd-smi is missing or does not answer, it has no samples."""

    def __init__(self, device: Device, every_s: float) -> None:
        super().__init__(None)
        self._stopped = threading.Event()
        if device.pci_address:
            threading.Thread(target=self._poll, args=(device, every_s), daemon=True).start()

    def __exit__(self, *exception: object) -> None:
        self._stopped.set()

    def _poll(self, device: Device, every_s: float) -> None:
        # With no block named, every release prints all that it has.
        command = ["amd-smi", "metric", "--gpu", str(device.pci_address), "--json"]
        # A Radeon's driver lowers the link whenever little crosses it, under load too.
        with_link = "Instinct" in (device.name or "")
        then: Fields = {}
        while True:
            with suppress(values.Malformed):
                for now in amd.entries(LiveHost(_PATIENCE_S).run(command).stdout)[:1]:
                    self._samples.append(sample_of(then, now, perf_counter(), with_link))
                    then = now
            if self._stopped.wait(max(every_s, _LEAST_PAUSE_S)):
                return
