"""The rates that an accelerator, and its PCIe link, cannot exceed.

A GPU in the table is held to its row, whatever peak a file claims, and a slice to its whole GPU's.
"""

from dataclasses import dataclass

from jido import tables
from jido.dtypes import DTYPES
from jido.schema.device import Device
from jido.schema.result import Case

_NEWEST_GENERATION = 6

_DATA_CENTRE_BOOST = 1.15
_ROUNDING = 1.02
# For overclocked memory, and for any peak that is only an estimate.
_OVERCLOCK = 1.25
_BEYOND_ANY_DEVICE_TFLOPS = 50_000.0
_BEYOND_ANY_DEVICE_GBS = 100_000.0


@dataclass(frozen=True)
class PcieLink:
    generation: int
    lanes: int = 16

    @property
    def gbs(self) -> float:
        """A lane carries about 1 GB/s in the third generation, and each one doubles it."""
        return self.lanes * 2.0 ** (min(self.generation, 9) - 3)

    def __str__(self) -> str:
        return f"PCIe {self.generation}.0 x{self.lanes}"


def built_for(device: Device) -> PcieLink | None:
    """The card's own link. A vGPU has all of its card's."""
    row = tables.gpu(tables.split_vgpu(device.name)[0])
    major = row.get("architecture", "").partition(".")[0]
    generation = row.get("pcie_generation") or tables.load("gpus")["links"]["pcie"].get(major)
    return PcieLink(generation, row.get("pcie_lanes", 16)) if generation else None


def reported(device: Device) -> PcieLink | None:
    if not (device.pcie_max_generation and device.pcie_max_width):
        return None
    return PcieLink(device.pcie_max_generation, device.pcie_max_width)


def slowest_carrying(gbs: float) -> list[PcieLink]:
    """The links, all equally fast, that a copy at this rate would fill best."""
    links = [
        PcieLink(generation, lanes)
        for generation in range(3, _NEWEST_GENERATION + 1)
        for lanes in (16, 8, 4, 2, 1)
    ]
    least = min((link.gbs for link in links if link.gbs >= gbs), default=None)
    return [link for link in links if link.gbs == least]


def ceiling_tflops(device: Device, dtype: str) -> float:
    row = tables.gpu(device.name)
    if "tflops" in row:
        peaks, key = row["tflops"], DTYPES[dtype].family if dtype in DTYPES else dtype
        boost, doubled = row.get("boost", _DATA_CENTRE_BOOST), key in row.get("doubled", ())
    else:  # The formula may have missed a doubled rate.
        peaks, key, boost, doubled = device.peak_tflops or {}, dtype, _OVERCLOCK, True
    if not peaks.get(key):
        return _BEYOND_ANY_DEVICE_TFLOPS
    # Three 16-bit products can make one that is as exact as fp32's.
    in_parts = peaks.get("fp16", 0) / 3 if dtype == "fp32" else 0
    return float(boost * max(2 * peaks[key] if doubled else peaks[key], in_parts))


def ceiling_gbs(device: Device | None) -> float:
    """For buffers far larger than the caches."""
    row = tables.gpu(device.name if device else None)
    peak: float | None = row.get("bandwidth_gbs") or (device.peak_bandwidth_gbs if device else None)
    if not peak:
        return _BEYOND_ANY_DEVICE_GBS
    return peak * (_ROUNDING if "tflops" in row and "boost" not in row else _OVERCLOCK)


def known_by_name(name: str) -> Device:
    """A GPU of which only the name is known, as in a trace, with the peaks of its row."""
    device = Device(vendor="unknown", name=name)
    row = tables.gpu(name) if device.is_whole else {}
    peaks = row.get("tflops", {})
    device.peak_tflops = {x.name: peaks[x.family] for x in DTYPES.values() if x.family in peaks}
    device.peak_bandwidth_gbs = row.get("bandwidth_gbs")
    return device


def link_gbs(device: Device, link: str) -> float | None:
    """One way, over all its links of the kind `pcie` or `nvlink`."""
    if link == "pcie":
        card = built_for(device)
        return PcieLink(card.generation).gbs if card else None
    generation = (device.compute_capability or "").partition(".")[0]
    each = tables.load("gpus")["links"]["nvlink_gbs"].get(generation, 0)
    return float(each * tables.gpu(device.name).get("nvlinks", 0)) or None


def peak_share_pct(device: Device, case: Case) -> float | None:
    peak = (device.peak_tflops or {}).get(case.compute_dtype or case.dtype or "")
    if not (peak and case.tflops and device.is_whole):
        return None
    return round(100 * case.tflops / peak, 2)
