"""What `jido qualify` adds to a result. Its measurements are the result's ordinary cases."""

from typing import Literal

from pydantic import Field

from jido.schema.device import GpuState
from jido.schema.network import Network
from jido.schema.record import Record

RUNBOOK_VERSION = 1

Section = Literal[
    "pre-flight",
    "compute",
    "memory",
    "interconnect",
    "thermal",
    "training",
    "storage",
    "quick",
    "post-flight",
]
Grade = Literal["Premium", "Standard", "Below", "incomplete"]
Outcome = Literal["pass", "warn", "fail", "not_checked"]


class Expectation(Record):
    count: int | None = None
    model: str | None = None


class RunbookOptions(Record):
    device: list[str] = []
    sections: list[Section] = []
    """Empty: all of them."""
    expect: Expectation | None = None
    soak_s: float | None = None
    timeout_s: float | None = None
    cross_check: bool = True
    quick: bool = False
    """A check of half a minute, which is no qualification, and has no grade."""
    storage: str | None = None
    """The folder whose storage is measured. An upload hides it."""

    @property
    def needs_pytorch(self) -> bool:
        return self.sections != ["storage"]


class Conditions(Record):
    """A GPU while a step loaded it."""

    temperature_c: float | None = None
    """The highest."""
    power_w: float | None = None
    clock_mhz: float | None = None
    pcie_width: int | None = None
    pcie_generation: int | None = None
    reasons: dict[str, float] | None = None
    """The share of the time for which each reason held its clock down."""
    other_tenant: bool | None = None


class Integrity(Record):
    """What a load, the memory test or the gradients showed of silent corruption on one device."""

    compared: int
    """Products held against the first one, or 8-byte words against what was written."""
    mismatched: int
    exact: bool
    """Bit for bit. Otherwise the kernel does not repeat itself, and rounding was allowed for."""
    covered_bytes: int | None = None
    """How much memory the memory test took."""
    digest: str | None = None
    """Of the training step's gradients. Identical GPUs with the same software have one."""


class Storage(Record):
    file_system: str | None = None
    direct: bool | None = None
    """Whether reads and writes went past the page cache."""


class Step(Record):
    """One line of the manifest: a benchmark on its devices, or a check."""

    benchmark: str
    section: Section
    devices: list[str] = []
    status: Literal["produced", "skipped", "missing"] = "missing"
    reason: str | None = None
    failed: bool = False
    began_s: float | None = None
    """On the traces' clock. None until the step has had its turn."""
    ended_s: float | None = None
    conditions: dict[str, Conditions] = {}
    integrity: dict[str, Integrity] = {}


class Xid(Record):
    """An error that NVIDIA's driver reported for a GPU or, as an SXid, for an NVSwitch."""

    code: int
    switch: bool = False
    pci_address: str | None = None
    at: str | None = None
    """The log's own timestamp."""
    kind: str
    fatal: bool
    advice: str


class Checkup(Record):
    """The node before or after the runbook."""

    gpus: dict[str, GpuState] = {}
    lost_gpus: int = 0
    """Those that the driver knows of, and cannot name."""
    shared_memory_bytes: int | None = None
    logged_xids: list[Xid] | None = None
    """None: the kernel log is closed."""
    network: Network | None = None


class Search(Record):
    """The shapes tried for one dtype, on the first of a set of identical GPUs."""

    model: str
    dtype: str
    device: str
    tflops: dict[str, float]
    """Quick readings by shape, MxKxN. They only choose the finalists."""
    hot_tflops: dict[str, float] = {}
    """The finalists once the power cap has settled. The winner is then measured afresh."""
    winner: str


class Trace(Record):
    device: str
    at_s: list[float] = []
    temperature_c: list[float | None] = []
    power_w: list[float | None] = []
    clock_mhz: list[float | None] = []
    reasons: list[int | None] = []


class CrossCheck(Record):
    """One of jido's figures beside another tool's."""

    tool: str
    benchmark: str
    device: str | None = None
    ours: float
    theirs: float
    unit: str


class Finding(Record):
    code: str
    outcome: Outcome
    device: str | None = None
    message: str
    cause: str | None = None
    """power_cap, heat, hardware_slowdown, clock_setting, narrow_link, slow_link, dead_link,
    other_tenant or set_up. The first, where the message names several."""


class Health(Record):
    verdict: Literal["pass", "warn", "fail"]
    findings: list[Finding] = []


class References(Record):
    bw_gbs: float | None = Field(default=None, ge=1e-9)
    fp8_tflops: float | None = Field(default=None, ge=1e-9)
    bf16_tflops: float | None = Field(default=None, ge=1e-9)
    ar_gbs: float | None = Field(default=None, ge=1e-9)
    ar_approximate: bool = False


class Profile(Record):
    name: str
    version: int = 1
    source: str | None = None
    references: References
    """Those that applied to this node."""


class GpuScore(Record):
    device: str
    ornn_i: float | None = None
    ornn_t: float | None = None
    components: dict[str, float | None] = {}
    """bw, fp8, bf16 and ar, as ratios to the references."""


class Scores(Record):
    profile: Profile | None = None
    ornn_i: float | None = None
    ornn_t: float | None = None
    composite: float | None = None
    grade: Grade | None = None
    """None where no profile applies."""
    components: dict[str, float | None] = {}
    per_gpu: list[GpuScore] = []
    notes: list[str] = []


class Qualification(Record):
    runbook_version: int = RUNBOOK_VERSION
    imported_from: str | None = None
    options: RunbookOptions = Field(default_factory=RunbookOptions)
    devices: list[str]
    scores: Scores = Field(default_factory=Scores)
    health: Health | None = None
    steps: list[Step] = []
    before: Checkup | None = None
    after: Checkup | None = None
    xids: list[Xid] = []
    """Those that came during the run."""
    xid_sources: list[str] = []
    set_up: dict[str, bool] = {}
    """Problems of the machine's set-up that stopped NCCL, and whether each was worked around."""
    storage: Storage | None = None
    searches: list[Search] = []
    cross_checks: list[CrossCheck] = []
    traces: list[Trace] = Field(default=[], repr=False)
