"""A GPU, NPU or FPGA."""

from typing import Literal

from jido import tables
from jido.schema.record import Record

PeakSource = Literal["table", "formula", "tool"]


class MigSlice(Record):
    profile: str | None = None
    uuid: str | None = None
    memory_bytes: int | None = None
    sm_count: int | None = None


class GpuReading(Record):
    """A GPU's passing state when it was read."""

    clock_mhz: float | None = None
    temperature_c: float | None = None
    clock_reasons: list[str] | None = None
    """What held its clock down, under nvidia-smi's names."""
    remap_pending: bool | None = None
    remap_failed: bool | None = None
    beyond_repair: bool | None = None
    """Its SRAM errors passed NVIDIA's threshold, or its memory is marked unrepairable."""
    needs_reset: bool | None = None
    pcie_replays: int | None = None
    nvlink_recoveries: int | None = None
    tenants: int | None = None
    """Compute processes."""
    failed: list[str] = []
    """The readings for which the driver gave an error."""


class GpuState(GpuReading):
    """A checkup's reading, with the counters and links that are compared across a run."""

    answers: bool | None = None
    ecc_enabled: bool | None = None
    ecc: dict[str, int] = {}
    """Counters that could be read: corrected and uncorrected, each volatile and aggregate."""
    remapped_rows: int | None = None
    """Or retired pages, before Ampere."""
    nvlink_active_links: int | None = None
    nvlink_errors: int | None = None
    """Checkups store the count of `nvlink_recoveries` under this name."""
    nvlink_errors_read: bool | None = None
    pcie_width: int | None = None
    paths: dict[str, str] | None = None
    """How each other GPU is reached, in the terms of `nvidia-smi topo`."""


class Device(Record):
    id: str = ""
    """`cuda:N` is CUDA's own ordinal. Other ids only number the devices of this scan."""
    kind: Literal["gpu", "npu", "fpga"] = "gpu"
    vendor: str
    name: str | None = None
    state: Literal["ready", "driver_only", "no_driver"] = "ready"
    """`driver_only`: a kernel driver holds it, but no vendor library or tool answered for it."""
    uuid: str | None = None
    pci_address: str | None = None
    pci_id: str | None = None
    numa_node: int | None = None
    cpu_affinity: str | None = None

    kernel_driver: str | None = None
    driver_version: str | None = None
    cuda_version: str | None = None
    """The newest CUDA that the driver supports."""

    compute_capability: str | None = None
    """NVIDIA's, such as 9.0, or AMD's target, such as gfx942."""
    sm_count: int | None = None
    """NVIDIA's SMs, AMD's compute units or Apple's GPU cores."""
    rated_clock_mhz: float | None = None
    max_clock_mhz: float | None = None
    l2_cache_bytes: int | None = None

    memory_bytes: int | None = None
    unified_memory: bool | None = None
    memory_clock_mhz: float | None = None
    memory_bus_bits: int | None = None
    ecc_enabled: bool | None = None
    ecc_uncorrected_errors: int | None = None
    """Since the driver was loaded."""

    power_limit_w: float | None = None
    default_power_limit_w: float | None = None
    pcie_max_generation: int | None = None
    pcie_width: int | None = None
    pcie_max_width: int | None = None
    nvlink_active_links: int | None = None
    nvlink_link_gbs: float | None = None
    links: dict[str, str] | None = None
    """How each peer is reached, in the terms of `nvidia-smi topo`."""

    virtualization: Literal["none", "passthrough", "vgpu", "host"] | None = None
    exclusive: bool | None = None
    """Its compute mode admits one process at a time."""
    partition: bool | None = None
    """It is one compute partition of a larger GPU."""
    mig_enabled: bool | None = None
    mig_slices: list[MigSlice] = []
    reading: GpuReading | None = None

    peak_tflops: dict[str, float] | None = None
    """Dense rates by dtype, with fp32 accumulation."""
    peak_tflops_source: PeakSource | None = None
    peak_bandwidth_gbs: float | None = None
    peak_bandwidth_source: PeakSource | None = None

    @property
    def short_name(self) -> str:
        return tables.without_vendor(self.name)

    @property
    def is_whole(self) -> bool:
        """Not a MIG slice, a vGPU or a partition, whose share of the GPU nobody publishes."""
        sliced = self.partition or self.mig_enabled or " MIG " in (self.name or "")
        return not sliced and self.virtualization != "vgpu"

    @property
    def power_is_lowered(self) -> bool:
        limit, usual = self.power_limit_w, self.default_power_limit_w
        return bool(limit and usual and limit < 0.95 * usual)

    def complete_from(self, other: "Device") -> None:
        """Take from another reading of the same device whatever this one lacks."""
        for name, value in other:
            if getattr(self, name) in (None, []):
                setattr(self, name, value)
