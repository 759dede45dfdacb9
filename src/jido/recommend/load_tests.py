"""Results of `jido load`, as evidence of what a model's server does on this machine."""

from collections.abc import Sequence

from jido.analysis.derive.load_notices import one_user_tokens_per_s
from jido.analysis.footprint import Usage
from jido.report.documents.load import sentence
from jido.schema.geometry import Geometry
from jido.schema.load import LoadTest
from jido.schema.recommendation import Citation, Pick, Speed
from jido.schema.result import Result

_SPREAD = 1.3
"""The server's threads and build are unknown, and the context and batch are not those asked."""


def _of_model(results: Sequence[Result], model: Geometry) -> list[tuple[Result, LoadTest]]:
    """The newest first. A server on another host says nothing of this machine."""
    return [
        (each, load)
        for each in sorted(results, key=lambda each: each.created_at, reverse=True)
        if (load := each.load) and load.server.is_local and load.expected and load.points
        if tuple(load.expected.outline) == model.outline
    ]


def _cite(result: Result) -> list[Citation]:
    file = str(result.path) if result.path else None
    return [Citation(file=file, run_id=result.run_id, case_ids=[c.case_id for c in result.results])]


def served(results: Sequence[Result], model: Geometry) -> list[Pick]:
    """The newest answer for each form of the model."""
    picks: dict[str, Pick] = {}
    for result, load in _of_model(results, model):
        assert load.expected
        assert result.settings.load
        form = f"{load.expected.quantization} on {load.server.engine or load.expected.engine}"
        reason = f"{sentence(result)} With {result.settings.load.workload}."
        pick = Pick(value=form, basis="measured", reason=reason, citations=_cite(result))
        picks.setdefault(form, pick)
    return list(picks.values())


def measured_alone(results: Sequence[Result], usage: Usage) -> tuple[float, int, Result] | None:
    """One user's tokens a second from a server of that very form, and the context that it had."""
    for result, load in _of_model(results, usage.geometry):
        assert load.expected
        form = load.expected.engine, load.expected.quantization
        doubted = load.answers == "wrong" or any(n.code == "above_ceiling" for n in load.notices)
        rate = one_user_tokens_per_s(load)
        if rate and not doubted and form == (usage.engine, usage.weights.name):
            return rate, load.expected.context, result
    return None


def scaled(estimate: Speed, factor: float, result: Result) -> Speed:
    rate = estimate.tokens_per_s * factor
    return Speed(
        tokens_per_s=rate,
        range=(rate / _SPREAD, rate * _SPREAD),
        basis="predicted",
        reason="Scaled from what its server gave one user in jido load.",
        citations=_cite(result),
    )
