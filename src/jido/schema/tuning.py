"""What `jido tune` adds to a result. Each candidate is also one of the result's cases."""

from typing import Literal

from jido.schema.model import Quality
from jido.schema.record import Notice, Record

CONFIRMING_CALLS = 300
"""The fewest by which a p99 counts as confirmed."""

Standing = Literal["chosen", "not_chosen", "over_p99", "over_error", "unchecked"]


class Candidate(Record):
    backend: str
    mode: str
    dtype: str
    threads: int
    """For each stream."""
    streams: int
    batch: int
    samples_per_s: float
    """Of all the streams together."""
    p99_s: float
    """Of one call, which answers a whole batch."""
    samples: int
    """How many calls were timed."""
    error: float | None
    """The relative L2 error of its outputs. None where it is unknown."""
    median_s: float
    label: str
    device: str
    quality: Quality | None = None
    standing: Standing
    confirmed: bool = False
    """Its figures are from a new process, after the search."""
    case_id: str


class Tuning(Record):
    model: str
    max_p99_s: float | None
    max_error: float
    choice: Candidate | None = None
    baseline: Candidate | None = None
    """The model as it would be run untuned."""
    gain: float | None = None
    """The choice's throughput over the baseline's, taken in turns."""
    candidates: list[Candidate] = []
    """The most samples a second first."""
    notices: list[Notice] = []
