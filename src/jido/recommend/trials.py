"""Runs of `jido model`, as evidence for a model that may not have been run."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from jido.analysis import footprint
from jido.analysis.comparison.ranking import Row
from jido.analysis.decoding import usage_of
from jido.analysis.footprint import Usage
from jido.schema.model import Quality
from jido.schema.recommendation import Basis

_SAME_CONTEXT = 0.02
_PRECISE = ("F32", "F16", "BF16", "Q8_0")


@dataclass(frozen=True)
class ModelTrial:
    row: Row
    """Its generate case."""
    prompt: Row | None
    load: Usage

    @property
    def title(self) -> str:
        case = self.row.case
        threads = f", {case.threads} threads" if case.threads and case.device == "cpu" else ""
        return f"{case.params['model']} ({case.dtype}, context {self.load.context:,}{threads})"

    def is_of(self, load: Usage) -> bool:
        """The same model in the same form, at any context and batch."""
        own = self.load
        return (own.engine, own.geometry, own.weights) == (load.engine, load.geometry, load.weights)

    def matches(self, load: Usage) -> bool:
        near = abs(self.load.context / load.context - 1) <= _SAME_CONTEXT
        return self.is_of(load) and near and (self.load.batch, 16) == (load.batch, load.kv_bits)


def read_trials(rows: Sequence[Row]) -> list[ModelTrial]:
    def point(row: Row) -> tuple[object, ...]:
        case = row.case
        return row.result.run_id, case.label, case.dtype, str(sorted(case.params.items()))

    prompts = {point(row): row for row in rows if row.case.op == "prompt" and row.ok}
    own = (x for x in rows if x.case.op == "generate" and x.case.backend in footprint.ENGINES)
    # The advice is for transformers as it comes, which a graph can outrun several times.
    steps = (row for row in own if row.case.mode in (None, "eager"))
    loads = ((row, usage_of(row.case, row.result)) for row in steps)
    return [ModelTrial(row, prompts.get(point(row)), load) for row, load in loads if load]


def remoteness(trial: ModelTrial, load: Usage) -> float:
    """About how many doublings lie between them."""
    own = trial.load
    sizes = sum(footprint.read_bytes(own)[:2]), sum(footprint.read_bytes(load)[:2])
    apart = abs(math.log2(sizes[0] / sizes[1])) + 2 * abs(math.log2(own.batch / load.batch))
    apart += 2 * (own.weights.name != load.weights.name)
    apart += 2 * (bool(own.geometry.experts) != bool(load.geometry.experts))
    return apart + abs(math.log2(own.context / load.context)) / 4


def nearest(trials: Sequence[ModelTrial], load: Usage) -> ModelTrial | None:
    usable = [each for each in trials if each.row.ok and each.load.engine == load.engine]

    def rank(trial: ModelTrial) -> tuple[bool, float, float]:
        return not trial.matches(load), remoteness(trial, load), trial.row.seconds

    return min(usable, key=rank, default=None)


def failure(trials: Sequence[ModelTrial], load: Usage) -> str | None:
    """Why this was seen not to work on one device."""
    for trial in trials:
        smaller = trial.load.context <= load.context and trial.load.batch <= load.batch
        status = trial.row.case.status
        if trial.is_of(load) and (status == "incorrect" or (status == "out_of_memory" and smaller)):
            return status
    return None


def extra_bytes(trials: Sequence[ModelTrial], load: Usage, kind: str) -> tuple[float, Basis]:
    """What the engine took beyond the estimate, carried over to this load."""
    # vLLM takes what it is allowed, whatever it needs.
    peaked = [each for each in trials if each.row.case.peak_memory_bytes and load.engine != "vllm"]
    if not (trial := nearest(peaked, load)):
        return 0.0, "estimate"
    own = trial.load
    extra = (trial.row.case.peak_memory_bytes or 0) - footprint.whole_bytes(own, kind)
    if kind != "cpu" and extra < 0:  # A device's figure leaves out the driver's context.
        return 0.0, "estimate"
    if trial.matches(load):
        return extra, "measured"
    # Much more than the engine's own is a second, repacked copy of the weights.
    working = footprint.working_bytes(own, kind)
    copied = min(max((extra - working / 2) / own.weights.total, 0), 1)
    constant = max(extra - copied * own.weights.total, -working / 2)
    return constant + copied * load.weights.total, "predicted"


def scored(trials: Sequence[ModelTrial], load: Usage) -> tuple[Quality, bool] | None:
    """The newest perplexity of that model in that type, and whether its base was precise."""
    own = [
        each.row
        for each in trials
        if (each.load.engine, each.load.weights.name) == (load.engine, load.weights.name)
        and each.load.geometry.outline == load.geometry.outline
        and each.row.case.quality
    ]
    row = max(own, key=lambda each: each.result.created_at, default=None)
    if row is None or (quality := row.case.quality) is None or quality.perplexity is None:
        return None
    bases = (each.quantization for each in row.result.models if each.name == quality.against)
    return quality, next(bases, None) in _PRECISE
