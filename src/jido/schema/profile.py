"""What `jido profile` adds to a result. The rows that it replayed are the result's cases."""

from typing import Annotated, Literal

from pydantic import Field

from jido.schema.record import Notice, Record

OUTSIDE, LOADING, VIEWS = "outside operators", "loading data", "views"
"""The rows that are no kernel's time."""
OTHERS = "all others"
"""The row that sums those for which a profile has no room."""
MOST_PASSES_KEPT = 50

Seconds = Annotated[float, Field(ge=0, le=1e30)]
Amount = Annotated[float, Field(ge=0, le=1e30)]
Stage = Literal["backward", "optimizer"]


class ProfileSettings(Record):
    backward: bool = False
    replay: bool | None = None
    """None: unless the trace is from another machine."""


class ReplayTime(Record):
    backend: str
    """Its label."""
    dtype: str
    time_s: Seconds
    case_id: str


class Operator(Record):
    """One operator at one shape. Times, FLOPs and bytes are over all its calls in one pass."""

    op: str
    shape: str | None
    params: dict[str, bool | int | None] = {}
    dtype: str | None = None
    phase: str
    stage: Stage | None = None
    """The part of a training step that called it, unless that is the forward pass."""
    calls: int | float
    time_s: Seconds
    """Each moment of a pass belongs to one row."""
    hidden_s: Seconds = 0.0
    """How much longer it ran, in moments that went to other work."""
    share: Seconds
    """Of `total_s`."""
    flops: Amount | None = None
    bytes: Amount | None = None
    peak_share_pct: float | None = None
    bound: Literal["compute", "memory", "link"] | None = None
    limit_s: Seconds | None = None
    """Its time at the limit that `bound` names."""
    best_backend: str | None = None
    """That of the fastest replay, if it beats the row."""
    best_dtype: str | None = None
    best_time_s: Seconds | None = None
    replays: list[ReplayTime] = []
    """The sound and native ones, the fastest first."""
    not_replayed: str | None = None
    replayable: bool = False
    """`op`, `shape` and `params` are those of one of jido's operations."""
    layers: list[str] = []
    """Those of the model in which most of its time is spent, the largest first."""
    passes_s: list[Seconds] = []
    """Its time in each profiled pass."""

    @property
    def is_kernel(self) -> bool:
        return self.op not in (OUTSIDE, LOADING, VIEWS)

    @property
    def crosses_link(self) -> bool:
        """It is a copy between the host and a device."""
        return "from_host" in self.params or "to_host" in self.params

    @property
    def running_s(self) -> float:
        """The time that its rates follow from."""
        return self.time_s + self.hidden_s

    @property
    def faster_replay(self) -> ReplayTime | None:
        return next((each for each in self.replays if each.time_s < self.running_s), None)

    @property
    def key(self) -> tuple[object, ...]:
        return self.phase, self.op, self.shape, tuple(sorted(self.params.items())), self.dtype


class Phase(Record):
    name: str
    """`forward`, `training step`, `prompt`, `decode`, or for a saved trace `step` or `trace`."""
    total_s: Seconds
    """The sum of its rows."""
    profiled_s: Seconds
    """Between its marks on the host, with the profiler's own overhead."""
    unprofiled_s: Seconds | None = None
    passes: int


class ModelProfile(Record):
    model: str
    backend: str
    device: str
    """`cpu`, or the accelerator's id or name."""
    from_trace: bool = False
    is_local: bool = True
    """It was recorded on the result's machine."""
    modes: list[Literal["compiled", "graph"]] = []
    """Those that a saved trace shows in use."""
    total_s: Seconds
    phases: list[Phase]
    operators: list[Operator]
    """By phase, and then the longest first."""
    notices: list[Notice] = []
