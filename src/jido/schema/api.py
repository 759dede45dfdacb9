"""What the results server answers."""

from datetime import datetime
from typing import Literal

from jido.schema.machine import ID_LENGTH
from jido.schema.record import Record

VerdictStatus = Literal["matches", "mismatch", "implausible"]


def machine_id(machine: str) -> str:
    """The `Machine.id` of a run that a server has filed under `machine`."""
    return machine[:ID_LENGTH]


class Mismatch(Record):
    figure: str
    submitted: float | str | None
    recomputed: float | str | None
    difference_pct: float | None = None


class Audit(Record):
    """What the server found when it recomputed a run."""

    status: VerdictStatus
    checked: int
    """How many figures it recomputed."""
    mismatched: int = 0
    mismatches: list[Mismatch] = []
    """The first fifty."""
    implausible: list[str] = []
    notes: list[str] = []


class Receipt(Record):
    run_id: str
    received_at: datetime
    stored_at: datetime
    published: bool | None = None
    machine: str | None = None
    verdict: Audit | None = None


class RunSummary(Record):
    run_id: str
    format: Literal["jido", "ornn"]
    kind: str
    measured: str | None = None
    """What the run measured, in words."""
    created_at: datetime
    received_at: datetime
    fingerprint: str
    machine: str
    """One host with one kind of hardware, under either of its fingerprints."""
    team: str | None = None
    """The one that uploaded it. Two teams' runs never count as those of one machine."""
    cpu_model: str | None
    gpu_model: str | None
    gpu_count: int
    grade: str | None
    """Recomputed, as are the scores. Never Premium or Standard unless the verdict is `matches`."""
    profile: str | None = None
    """What it is graded against. Grades against different profiles do not compare."""
    ornn_i: float | None
    ornn_t: float | None
    health: str | None
    verdict: VerdictStatus
    published: bool


class RunList(Record):
    runs: list[RunSummary]
    next_cursor: str | None


class Percentile(Record):
    model: str
    figure: str
    value: float
    machines: int
    """Of that model with that figure, each counted once, this one included."""
    percentile: float | None
    """The share of the others that it beats, a tie counting half. Null where it is alone."""
    median: float
    place: int | None = None
    """1 is the highest value. Equal values share a place."""


class Percentiles(Record):
    run_id: str
    figures: list[Percentile]


class MetricDetail(Record):
    metric: str
    submitted: float | None = None
    server_computed: float | None = None
    match: bool
    delta: float | None = None


class Verification(Record):
    status: Literal["verified", "mismatch"]
    server_ornn_i: float | None
    server_ornn_t: float | None
    server_qualification: str | None
    metric_details: list[MetricDetail]
    tolerance: float


class ServiceHealth(Record):
    status: Literal["ok"] = "ok"
    version: str
    service: str = "jido"


class ErrorReply(Record):
    detail: str
