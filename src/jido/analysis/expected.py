"""What a GPU of a given model should reach."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from jido import tables
from jido.analysis import gpu_limits
from jido.dtypes import DTYPES
from jido.schema.device import Device
from jido.schema.qualification import Outcome

# GPUs of one node differ by 5% or more. DCGM's pass marks are 75% of a measured value.
_WARN_SHARE, _FAIL_SHARE = 0.88, 0.75
# For a figure that was taken in a way that a healthy GPU need not match here.
_WARN_OF_NEAREST, _FAIL_OF_NEAREST = 0.7, 0.5
# Cards with little power to spend reach under half of their matrix peak, and are healthy.
_LEAST_OF_COMPUTE_PEAK, _LEAST_OF_MEMORY_PEAK = 0.3, 0.6


@dataclass(frozen=True)
class Range:
    warn_below: float
    basis: str
    """Completes "... against": where the range comes from, with its figure."""
    fail_below: float = 0.0
    """Only a measurement of healthy parts is firm enough to fail one."""

    def outcome(self, value: float) -> Outcome:
        return "fail" if value < self.fail_below else "warn" if value < self.warn_below else "pass"


def model_facts(device: Device) -> Mapping[str, Any]:
    """Its row in the table of GPUs, which says nothing of a slice."""
    return tables.gpu(device.name) if device.is_whole else {}


def _healthy(device: Device, figure: str) -> Any:
    return model_facts(device).get("healthy", {}).get(figure)


def for_ranks(by_ranks: Mapping[str, float], ranks: int) -> tuple[float, bool]:
    """The figure for the nearest number of GPUs, and whether that is only approximate."""
    nearest = min(by_ranks, key=lambda count: abs(int(count) - ranks))
    return by_ranks[nearest], int(nearest) != ranks


def _measured(value: float, unit: str) -> Range:
    return Range(_WARN_SHARE * value, f"{value:g} {unit} on healthy ones", _FAIL_SHARE * value)


def matmul_range(device: Device, dtype: str, burst: bool = False) -> Range | None:
    """For the best shape, on a hot GPU. With `burst`, for the first moments of a cool one."""
    # Published for bf16 and e4m3. Their twins draw more or less power, so get more room.
    published = {"fp16": "bf16", "fp8_e5m2": "fp8_e4m3"}.get(dtype, dtype)
    family = DTYPES[published].family if published in DTYPES else ""
    facts = model_facts(device)
    if value := (burst and facts.get("burst", {}).get(family)) or _healthy(device, family):
        if dtype == published:
            return _measured(value, "TFLOPS")
        return Range(_FAIL_SHARE * value, f"{value:g} TFLOPS in {family} on healthy ones")
    if value := facts.get("nearest", {}).get(family):
        basis = f"{value:g} TFLOPS {facts['nearest']['taken']}"
        return Range(_WARN_OF_NEAREST * value, basis, _FAIL_OF_NEAREST * value)
    peak = (device.peak_tflops or {}).get(dtype)
    return Range(_LEAST_OF_COMPUTE_PEAK * peak, f"a peak of {peak:g} TFLOPS") if peak else None


def load_range(device: Device) -> Range | None:
    """For 8192 cubed in bf16 at the power cap, where an H100 is a tenth under its best shape."""
    value = _healthy(device, "load")
    return _measured(value, "TFLOPS at the power cap") if value else None


def copy_range(device: Device) -> Range | None:
    """Counting bytes read plus bytes written."""
    if value := _healthy(device, "copy"):
        return _measured(value, "GB/s")
    card, profile_gb = tables.split_vgpu(device.name)
    if profile_gb and (whole_gb := tables.gpu(card).get("vgpu_memory_gb")):
        # vGPUs take turns on the card. Each has at least the share that it has of the memory.
        share = tables.gpu(card)["bandwidth_gbs"] * profile_gb / whole_gb
        basis = f"a peak of {share:.0f} GB/s for a slice with {profile_gb} of {whole_gb} GB"
        return Range(_LEAST_OF_MEMORY_PEAK * share, basis)
    peak = device.peak_bandwidth_gbs
    return Range(_LEAST_OF_MEMORY_PEAK * peak, f"a peak of {peak:g} GB/s") if peak else None


def copies_by_pcie(device: Device) -> bool:
    """Whether a PCIe link limits its copies to the host. A MIG slice also has fewer engines."""
    row = tables.gpu(device.name)
    direct = device.unified_memory or row.get("unified_memory") or row.get("direct_to_cpu")
    return not direct and (device.is_whole or device.virtualization == "vgpu")


def host_range(device: Device) -> Range | None:
    """By the slower of the reported link and the card's own, else by the slowest one rented."""
    if not copies_by_pcie(device):
        return None
    fit, reported = tables.load("expected")["copies"], gpu_limits.reported(device)
    links = filter(None, (reported, gpu_limits.built_for(device)))
    link = min(links, key=lambda each: each.gbs, default=None)
    if link is None:
        least = fit["least_of_link"] * fit["slowest_link_gbs"]
        usual = fit["usual_of_link"] * fit["slowest_link_gbs"]
        return Range(least, f"about {usual:.0f} GB/s on the slowest links of rented hosts")
    basis = f"about {fit['usual_of_link'] * link.gbs:.0f} GB/s on {link}"
    if reported and device.virtualization == "none" and device.pcie_width == link.lanes:
        return Range(fit["least_of_link"] * link.gbs, basis)
    # Many hosts wire half of the lanes, or hide an older generation behind a switch.
    return Range(fit["least_of_card"] * link.gbs, f"{basis}, or half that on many rented hosts")


def unswitched_peer_range(device: Device) -> Range | None:
    """For GPUs without NVSwitch. A slower pair may only be further apart, so it is no fault."""
    if value := _healthy(device, "one_link"):
        return Range(_FAIL_SHARE * value, f"{value:g} GB/s over one NVLink")
    link = gpu_limits.built_for(device)
    has_nvlink = model_facts(device).get("nvlinks") or "SXM" in (device.name or "")
    if has_nvlink or not (link and device.is_whole and copies_by_pcie(device)):
        return None
    least = tables.load("expected")["copies"]["least_between_gpus"] * link.gbs
    return Range(least, f"{least:.0f} GB/s or more between cards on {link}")


def peer_range(device: Device, gpus: int = 8) -> Range | None:
    """The published figures are for NVSwitch. A board of four has none, and a third of the links
    for each pair."""
    value = _healthy(device, "peer")
    if value and gpus <= 4:
        return Range(_FAIL_SHARE * value / 3, f"{value / 3:.0f} GB/s on a board without NVSwitch")
    return Range(_FAIL_SHARE * value, f"{value:g} GB/s through NVSwitch") if value else None


def all_reduce_range(device: Device, ranks: int) -> Range | None:
    """For a large message within one node."""
    by_ranks = model_facts(device).get("all_reduce")
    if not by_ranks or ranks < 2:
        return None
    value, approximate = for_ranks(by_ranks, ranks)
    if approximate:
        return Range(_FAIL_SHARE * value, f"about {value:g} GB/s on healthy nodes")
    # Without in-switch reduction, which virtual machines often lack, a ring reaches about 370.
    return Range(_WARN_SHARE * value, f"{value:g} GB/s on healthy nodes", 0.65 * value)
