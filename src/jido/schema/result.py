"""The result document. A run has cases, a case has rounds, a round has samples."""

import math
from collections.abc import Iterable
from pathlib import Path
from statistics import median_low
from typing import Annotated, Any, Literal

from pydantic import AwareDatetime, Field, PrivateAttr, field_validator

from jido import _notebook
from jido.backends import BUILT_IN, MODEL_MODES, USUAL_PROVIDERS
from jido.schema.load import LoadTest
from jido.schema.machine import CpuCeilings, Environment, Machine
from jido.schema.model import ModelFacts, Quality
from jido.schema.profile import ModelProfile
from jido.schema.qualification import Qualification
from jido.schema.record import Notice, Record
from jido.schema.settings import Settings
from jido.schema.tuning import Tuning

SCHEMA_VERSION = 1

Kind = Literal["run", "model", "qualify", "profile", "load"]
Status = Literal["ok", "incorrect", "unsupported", "skipped", "timeout", "out_of_memory", "crashed"]
Verdict = Literal["faster", "slower", "same", "inconclusive"]
Bound = Literal["compute", "memory"]
Positive = Annotated[float, Field(ge=1e-30, le=1e30)]
Interval = tuple[Positive, Positive]


class Round(Record):
    round: int
    process: int
    samples_s: Annotated[list[Positive], Field(min_length=1)]
    dropped_reason: str | None = None


class Timing(Record):
    mean_s: Positive
    median_s: Positive
    p95_s: Positive
    p99_s: Positive
    trimmed_mean_s: Positive
    ci95_s: Interval | None
    method: str
    interleaved: bool
    calls_per_sample: int
    warmup_calls: int | None = None
    yardstick_gflops: Positive | None = None
    """The calibration kernel's rate during these rounds."""
    span_s: Positive | None = None
    """From the start of its first round to the end of its last."""
    rounds: list[Round] = Field(repr=False)

    @field_validator("rounds")
    @classmethod
    def _some_round_is_kept(cls, rounds: list[Round]) -> list[Round]:
        if all(entry.dropped_reason for entry in rounds):
            raise ValueError("at least one round must be kept")
        return rounds


class Ruling(Record):
    verdict: Verdict
    resolution: Annotated[float, Field(ge=0)] | None = None
    """The least slowdown that would have been seen, as a share. Null if none would have been."""
    why: str | None = None
    """Why the verdict is `inconclusive`, and what would settle it."""


def resolution_of(rulings: Iterable[Ruling]) -> float | None:
    """The least slowdown that at least half of them would have seen."""
    known = [math.inf if each.resolution is None else each.resolution for each in rulings]
    middle = median_low(known or [math.inf])
    return middle if middle < math.inf else None


class Speedup(Ruling):
    ratio: Positive
    """The baseline's time over this row's."""
    ci95: Interval | None
    baseline: str | None = None
    method: str | None = None
    """How both sides of the ratio were timed."""


class Metric(Record):
    name: str
    value: float
    unit: str
    higher_is_better: bool


class Error(Record):
    relative: float | None = None
    max_abs: float | None = None


class Work(Record):
    """What one call does."""

    flops: Annotated[float, Field(ge=0)]
    bytes_moved: Annotated[int, Field(ge=0)]
    max_saving: Positive = 1.0
    """By how many times an algorithm may undercut `flops`."""


class Case(Record):
    case_id: str
    op: str
    op_version: int = 1
    built_in: bool | None = None
    """Whether the operation is jido's own. A user's may have the same name."""
    shape: str | None
    dims: list[str] | None = None
    """What the numbers of `shape` mean, for an operation that is not built in."""
    work: Work | None = None
    """As declared by an operation that is not built in."""
    params: dict[str, bool | int | float | str | None] = {}
    dtype: str | None
    count: Annotated[float, Field(ge=0, le=1e15)] | None = None
    """How often a workload calls it, where a suite or a shape list says."""
    backend: str
    mode: str | None = None
    device: str | None = None
    threads: int | None = None
    env: str | None = None
    status: Status
    reason: str | None = None
    reason_code: str | None = None
    """In an upload: which of jido's own reasons stands in place of the text in the file."""
    compute_dtype: str | None = None
    emulated: bool = False
    implementation: str | None = None
    compile_s: float | None = None
    forecast_s: float | None = None
    """The time that a call was expected to take, where that is why the case was skipped."""
    timing: Timing | None = None
    clock_timing: Timing | None = None
    """The call time, by the host's clock, where `timing` is by the device's own."""
    kernels: list[str] = []
    """The names of the kernels, copies and fills that its timed calls ran on a GPU."""
    held_clock_mhz: Positive | None = None
    """The GPU's clock while it was timed."""
    sustained_s: Positive | None = None
    """The time of one call among calls back to back, once the GPU's power cap has settled."""
    tflops: float | None = None
    peak_share_pct: float | None = None
    """On a CPU, of the limit that `bound` names. On an accelerator, of the compute peak."""
    bound: Bound | None = None
    metrics: list[Metric] = []
    baseline: str | None = None
    """The label of the case that a kernel is to be compared with, at the same task."""
    speedup: Speedup | None = None
    peak_memory_bytes: int | None = None
    gpu_utilization_pct: float | None = None
    energy_j: float | None = None
    """Of one call, for the whole board."""
    power_w: float | None = None
    gpu_clock_mhz: float | None = None
    gpu_memory_clock_mhz: float | None = None
    gpu_temperature_c: float | None = None
    error: Error | None = None
    quality: Quality | None = None
    samples_per_call: int | None = None
    """The batch of a model's forward pass."""
    warnings: list[Notice] = []

    @property
    def failed(self) -> bool:
        return self.status not in ("ok", "unsupported", "skipped")

    @property
    def is_kernel(self) -> bool:
        """It is a case of `jido run`, or a replay of `jido profile`."""
        return not any(isinstance(self.params.get(key), str) for key in ("benchmark", "model"))

    @property
    def is_users(self) -> bool:
        """It ran a user's kernel or program."""
        return self.mode in ("custom", "external")

    @property
    def label(self) -> str:
        return label(self.backend, self.env, self.mode, self.params.get("provider"))

    @property
    def timings(self) -> dict[str, Timing]:
        """By method, the better one first."""
        return {each.method: each for each in (self.timing, self.clock_timing) if each}


class Total(Record):
    """The sum of a backend's median times, each times its case's `count`."""

    backend: str
    """Its label."""
    device: str | None
    threads: int | None
    dtype: str | None
    """None where the workload mixes several."""
    time_s: float | None
    """None unless every case has a time."""
    missing: int = 0
    emulated: bool = False


def label(backend: str, env: str | None, mode: str | None = None, provider: object = None) -> str:
    """An implementation's name, as in pytorch:compiled@nightly. What is usual is left out."""
    unusual = backend in BUILT_IN and mode in BUILT_IN[backend].modes[1:]
    unusual |= backend == "pytorch" and mode in MODEL_MODES[1:]
    named = backend == "onnxruntime" and provider not in (None, *USUAL_PROVIDERS)
    parts = [backend, mode if unusual else None, str(provider) if named else None]
    return ":".join(filter(None, parts)) + (f"@{env}" if env else "")


class Result(Record):
    format: Literal["jido"] = "jido"
    schema_version: Literal[1] = 1
    kind: Kind = "run"
    run_id: str
    created_at: AwareDatetime
    complete: bool
    duration_s: float | None = None
    node: str | None = None
    """Its name in a fleet. An upload leaves it out."""
    settings: Settings
    machine: Machine
    environment: Environment
    ceilings: list[CpuCeilings] = []
    """One for each thread count."""
    results: list[Case] = Field(default=[], repr=False)
    models: list[ModelFacts] = []
    tuning: Tuning | None = None
    profile: ModelProfile | None = Field(default=None, repr=False)
    load: LoadTest | None = Field(default=None, repr=False)
    totals: list[Total] = []
    qualification: Qualification | None = Field(default=None, repr=False)

    _path: Path | None = PrivateAttr(default=None)

    @property
    def qualified(self) -> Qualification:
        """For code that is given only results of `jido qualify`."""
        assert self.qualification
        return self.qualification

    @property
    def is_training(self) -> bool:
        return bool(self.settings.model and self.settings.model.train)

    @property
    def path(self) -> Path | None:
        """The file that this was read from or saved to."""
        return self._path

    @property
    def resolution(self) -> float | None:
        """The least slowdown that a gate could have seen in at least half of its cases."""
        tried = (case for case in self.results if self.settings.puts_on_trial(case.backend))
        return resolution_of(
            c.speedup for c in tried if c.speedup and c.speedup.baseline != c.label
        )

    def to_pandas(self) -> Any:
        """A DataFrame with a row for each case, as in the CSV, or for a profile's operators."""
        return _notebook().cases_frame(self)

    def _repr_html_(self) -> str:
        return str(_notebook().result_html(self))

    def ceilings_for(self, threads: int | None) -> CpuCeilings | None:
        return next((each for each in self.ceilings if each.threads == threads), None)


def json_schema() -> dict[str, Any]:
    dialect = "https://json-schema.org/draft/2020-12/schema"
    return {"$schema": dialect, **Result.model_json_schema()}
