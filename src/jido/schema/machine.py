"""The scan: hardware, and the software that can use it. Unknown is None throughout."""

from hashlib import sha256
from typing import Annotated, Any, Literal

from pydantic import Field

from jido.schema.device import Device
from jido.schema.network import Network
from jido.schema.record import Notice, Record

# Linux has named these since 2018 or before. A kernel upgrade can add the later ones.
_LASTING_FLAGS = {"avx", "avx2", "fma", "avx512f", "avx512_vnni"}

ID_LENGTH = 8

Rate = Annotated[float, Field(ge=1e-30, le=1e30)]


def key_of(*parts: object) -> str:
    """A hash that servers have stored, and that must never change."""
    return sha256(ascii(parts).encode()).hexdigest()[:24]


class CoreType(Record):
    name: str
    part: str | None = None
    """Arm's implementer and part numbers."""
    physical_cores: int | None = None
    logical_cores: int | None = None


class Cache(Record):
    name: str
    size_bytes: int
    count: int | None = None


class Cpu(Record):
    model: str | None = None
    family: int | None = None
    model_number: int | None = None
    """With `family`, an x86 CPU's generation. A cloud gives several generations one name."""
    architecture: str | None = None
    microarchitecture: str | None = None
    sockets: int | None = None
    physical_cores: int | None = None
    logical_cores: int | None = None
    affinity_cores: int | None = None
    quota_cores: float | None = None
    usable_cores: int
    core_types: list[CoreType] = []
    caches: list[Cache] = []
    numa_nodes: int | None = None
    governor: str | None = None
    flags: list[str] = []

    def agrees_with(self, other: "Cpu") -> bool:
        """By what both state, and no upgrade changes. `microarchitecture` follows the flags."""
        generations = {(cpu.family, cpu.model_number) for cpu in (self, other) if cpu.family}
        levels = {cache.name for cache in self.caches} & {cache.name for cache in other.caches}
        own, others = (
            {(cache.name, cache.size_bytes) for cache in cpu.caches if cache.name in levels}
            | _LASTING_FLAGS.intersection(cpu.flags)
            for cpu in (self, other)
        )
        return len(generations) < 2 and own == others


class Machine(Record):
    fingerprint: str
    former_fingerprint: str | None = None
    """The one that jido 0.1.0 gave it, without the CPU's family and model, if that differs."""
    host_id: str | None = None
    cpu: Cpu
    memory_bytes: int | None = None
    installed_memory_bytes: int | None = None
    memory_limit_bytes: int | None = None
    devices: list[Device] = []
    hidden_devices: list[Device] = []
    """In the machine, but kept from this process by a container or a variable."""
    network: Network | None = None
    """None without an InfiniBand or RoCE port."""

    @property
    def fingerprints(self) -> list[str]:
        """Results of this hardware may be filed under any. Other CPUs may share the last."""
        return [self.fingerprint, *filter(None, [self.former_fingerprint])]

    @property
    def id(self) -> str:
        """What reports and servers call this host with this hardware. An upgrade keeps it."""
        return key_of(self.fingerprints[-1], self.host_id)[:ID_LENGTH]

    def same_hardware(self, other: "Machine") -> bool:
        """Not transitive: a result without a CPU family can agree with two that differ."""
        filed = self.fingerprint in other.fingerprints or other.fingerprint in self.fingerprints
        return filed and self.cpu.agrees_with(other.cpu)

    def same_host(self, other: "Machine") -> bool:
        return self.host_id == other.host_id and self.same_hardware(other)

    def outline(self) -> "Machine":
        """Only what `same_hardware` reads, for those who keep thousands."""
        cpu = {"family", "model_number", "flags", "caches", "usable_cores"}
        kept: dict[str, Any] = {"fingerprint": True, "former_fingerprint": True, "cpu": cpu}
        return Machine.model_validate(self.model_dump(include=kept))


class Software(Record):
    available: bool
    version: str | None = None
    reason: str | None = None
    build: str | None = None
    """What a framework was built for: cpu, cuda 12.8, rocm 6.4 or xpu."""
    cpu_features: list[str] | None = None
    """The instructions that a llama.cpp build was compiled for."""
    managed: bool | None = None
    """It comes from the environment that `jido setup` made for it."""
    state: Literal["ok", "missing", "failed", "no_device"] | None = None
    """How a vendor tool answered, where it was asked."""
    devices: dict[str, str] | None = None
    """For each device that a backend was tried on: "ok", or what went wrong."""


class Interpreter(Record):
    """Another Python whose backends took part."""

    python: str | None = None
    backends: dict[str, Software] = {}


class Environment(Record):
    jido: str | None = None
    python: str | None = None
    os: str | None = None
    backends: dict[str, Software] = {}
    compilers: dict[str, Software] = {}
    tools: dict[str, Software] = {}
    variables: dict[str, str] = {}
    envs: dict[str, Interpreter] = {}
    findings: list[Notice] = []
    checked: list[str] = []
    not_checked: list[str] = []
    """The parts of the GPUs' health whose facts could be read, and could not."""


class Scan(Record):
    machine: Machine
    environment: Environment


class ReadRate(Record):
    working_set_bytes: int
    """Of all threads together."""
    gbs: Rate | None


class CpuCeilings(Record):
    threads: int
    tflops: dict[str, Rate | None] = {}
    """For each dtype that the CPU has instructions for."""
    loops: dict[str, str] = {}
    """The loop that reached each of `tflops`."""
    triad_gbs: Rate | None = None
    """Of main memory, as STREAM counts it."""
    reads: list[ReadRate] = []
    """From the first cache out to main memory."""
    reasons: dict[str, str] = {}
    """Why a figure is null: by dtype, `triad` or `read`."""
    duration_s: float | None = None
