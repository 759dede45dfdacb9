"""A fleet's folder has one ordinary result for each node, and two files of its own."""

from typing import Literal

from jido.schema.record import Record

ROSTER_FILE = "_fleet.json"
BETWEEN_FILE = "_between-nodes.json"
"""An ordinary result too. Its cases name nodes by their place in `Roster.between`."""

LINK_CAUSE = "its network link"

NodeState = Literal["waiting", "running", "done", "lost", "cancelled"]


class Order(Record):
    """The ordinary command, and the user's files that it reads."""

    arguments: list[str]
    cwd: str
    files: dict[str, str] = {}
    """By absolute path, in Base64."""


class Reach(Record):
    """How the nodes are reached."""

    engine: Literal["ssh", "slurm"]
    names: list[str] = []
    count: int | None = None
    """Of nodes for Slurm to choose."""
    options: list[str] = []
    """For ssh, or for salloc."""
    python: str | None = None
    install: bool = False
    parallel: int | None = None
    interface: str | None = None


class Member(Record):
    state: NodeState = "waiting"
    detail: str | None = None
    """What it is doing, or why it is lost."""
    exit_code: int | None = None


class Roster(Record):
    format: Literal["jido-fleet"] = "jido-fleet"
    schema_version: Literal[1] = 1
    order: Order
    reach: Reach
    node_timeout_s: float
    between_nodes: bool = False
    nodes: dict[str, Member] = {}
    between: list[str] = []
    """The nodes that took part in the collectives."""


class Gap(Record):
    metric: str
    devices: list[str] = []
    """Several share a gap only where their figures round alike."""
    gap_pct: float
    """How far it is under the baseline."""
    value: float | None = None
    baseline: float | None = None
    unit: str | None = None


class Outlier(Record):
    node: str
    gaps: list[Gap] = []
    """A whole section's first, then single metrics, the worst first."""
    faults: list[str] = []
    """What failed there."""
    cause: str | None = None
    """Every likely cause, with its devices, joined by semicolons."""


class Variant(Record):
    """A fact in which some nodes of a group differ from most."""

    name: str
    usual: str | None
    value: str | None
    nodes: list[str]


class Group(Record):
    fingerprint: str
    kind: str
    hardware: str
    nodes: list[str]
    grades: dict[str, int] = {}
    baselines: dict[str, float] = {}
    shares: dict[str, list[float | None]] = {}
    """By metric and in the order of `nodes`: its weakest device's figure over the baseline."""
    outliers: list[Outlier] = []
    differences: list[Variant] = []
    notes: list[str] = []


class Between(Record):
    nodes: list[str]
    busbw_gbs: dict[str, float] = {}
    """Of each collective across all of them."""
    best_pair_gbs: dict[str, float] = {}
    """Each node's best all-reduce with any partner."""
    faults: list[str] = []
    outliers: list[Outlier] = []


class FleetReport(Record):
    groups: list[Group]
    missing: dict[str, Member] = {}
    between: Between | None = None
    exclude: list[str] = []
    """Outliers, and nodes with no finished result."""
