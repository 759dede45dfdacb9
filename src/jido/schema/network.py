"""A node's InfiniBand and RoCE ports, and what stands between them and its GPUs."""

from typing import Literal

from jido.schema.record import Record


class NetworkPort(Record):
    """It holds no GUID or address, which would identify the host."""

    name: str
    """The adapter and the port's number, as in mlx5_0:1."""
    model: str | None = None
    link_layer: str | None = None
    state: str | None = None
    """active, down, init or armed."""
    physical_state: str | None = None
    """Such as linkup, polling or disabled."""
    rate_gbits: float | None = None
    errors: dict[str, int] = {}
    """The counters that could be read, under their names in sysfs."""


class Network(Record):
    ports: list[NetworkPort] = []
    gpudirect: Literal["nvidia_peermem", "nv_peer_mem", "dma-buf", "none"] | None = None
    """How an adapter reaches an NVIDIA GPU's memory."""
    iommu: Literal["off", "passthrough", "translated"] | None = None
    acs_bridges: int | None = None
    """The ports of PCIe switches above the GPUs that send peers' traffic through the CPU."""
    needs_iommu: bool | None = None
    """In a virtual machine and on Arm, translation and ACS are meant to be on."""
