"""What `jido tune` adds to a result. Each candidate is also one of the result's cases."""

from typing import Literal

from jido.schema.model import Quality
from jido.schema.record import Notice, Record

CONFIRMING_CALLS, CONFIRMING_PASSES = 300, 10
"""The fewest by which a setup counts as confirmed. A text generator's pass is many calls."""

DEFAULT_MAX_ERROR, DEFAULT_MIN_AGREEMENT = 0.02, 0.99

Standing = Literal[
    "chosen",
    "not_chosen",
    "over_p99",
    "over_ttft",
    "over_error",
    "over_memory",
    "changes_predictions",
    "unchecked",
]
INEXACT: tuple[Standing, ...] = ("over_error", "changes_predictions", "unchecked")


class Candidate(Record):
    backend: str
    mode: str
    dtype: str
    threads: int
    """For each stream."""
    streams: int
    batch: int
    samples_per_s: float
    """Of all the streams together. A text generator's samples are its tokens after the first."""
    p99_s: float
    """Of one call, which answers a whole batch, or of a pass's mean time for a later token."""
    ttft_p99_s: float | None = None
    """Only a text generator has it."""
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
    peak_memory_bytes: int | None = None
    """Of a training step."""


class Tuning(Record):
    model: str
    max_p99_s: float | None
    max_ttft_s: float | None = None
    max_error: float
    min_agreement: float | None = None
    """None in results from before 0.2.0, which went by the error alone."""
    choice: Candidate | None = None
    baseline: Candidate | None = None
    """The model as it would be run untuned."""
    gain: float | None = None
    """The choice's throughput over the baseline's, taken in turns."""
    memory_bytes: int | None = None
    """What a training step could use, with its headroom."""
    largest: Candidate | None = None
    """In training, the largest batch that was within the limits."""
    candidates: list[Candidate] = []
    """The most samples a second first."""
    untried: list[str] = []
    """The engines, modes and dtypes that were never loaded."""
    notices: list[Notice] = []
