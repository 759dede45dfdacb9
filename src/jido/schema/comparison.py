"""The outcome of comparing two runs. Ratios are B's time over A's, and verdicts describe B."""

from typing import Any, Literal

from jido import _notebook
from jido.schema.record import Record
from jido.schema.result import Interval, Ruling, Status, Total, Verdict


class Named(Record):
    """What identifies a case to a reader."""

    case_id: str
    op: str
    shape: str | None
    params: dict[str, bool | int | float | str | None] = {}
    dtype: str | None
    backend: str
    mode: str | None = None
    device: str | None = None
    env: str | None = None
    threads: int | None = None


class ComparedCase(Ruling, Named):
    time_a_s: float
    time_b_s: float
    ratio: float
    ci95: Interval | None
    mean_ratio: float | None = None
    """Of the means of all calls, in disturbed rounds too."""
    note: str | None = None


class Unpaired(Named):
    """A case that was timed on one side at most. A side that lacks it has no status."""

    status_a: Status | None
    status_b: Status | None
    reason: str | None = None
    regression: bool = False
    disqualified: Literal["A", "B"] | None = None
    """The side whose solution cannot count as right. Where both cannot, B."""


class Difference(Record):
    section: str
    name: str
    a: str | None
    b: str | None


class OperatorChange(Record):
    """One row of two profiles. A side that lacks it has no calls and no time."""

    op: str
    shape: str | None
    params: dict[str, bool | int | None] = {}
    phase: str
    layers: list[str] = []
    calls_a: int | float
    calls_b: int | float
    time_a_s: float
    time_b_s: float
    change_s: float
    verdict: Verdict


class CapacityChange(Ruling):
    """The capacities of two load tests. `slower` means that B serves less."""

    a: str
    b: str


class Comparison(Record):
    threshold: float
    same_host: bool
    resolution: float | None = None
    """The least slowdown that could have been seen in at least half of the cases."""
    cases: list[ComparedCase] = []
    changed: list[Unpaired] = []
    only_a: list[Unpaired] = []
    only_b: list[Unpaired] = []
    differences: list[Difference] = []
    operators: list[OperatorChange] = []
    """For two profiles, the largest change first."""
    capacity: CapacityChange | None = None
    """For two load tests, where their points settle it."""
    totals: list[tuple[Total, Total]] = []
    """The weighted totals that both runs have for one workload."""

    def to_pandas(self) -> Any:
        """A DataFrame with a row for each case, and the columns of the CSV."""
        return _notebook().comparison_frame(self)

    def _repr_html_(self) -> str:
        return str(_notebook().comparison_html(self))
