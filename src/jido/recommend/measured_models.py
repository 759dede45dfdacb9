"""What forward passes of whole models, from `jido model` and `jido tune`, say of the engines."""

from collections.abc import Iterator, Sequence

from jido.analysis.comparison import ranking
from jido.analysis.comparison.ranking import Overall, Row
from jido.analysis.grouping import grouped
from jido.recommend.evidence import cite
from jido.recommend.kernels import largest_error, margin, measured
from jido.report.units import count
from jido.report.view import setup_text
from jido.schema.recommendation import ModelPick, Pick
from jido.schema.tuning import Candidate, Tuning


def _passes(rows: Sequence[Row]) -> list[Row]:
    """A search's cases are left to its own choice: most have few samples."""
    own = (row for row in rows if row.case.op == "infer" and "model" in row.case.params)
    return [row for row in own if "streams" not in row.case.params]


def _fastest(groups: Sequence[Sequence[Row]]) -> Overall | None:
    tasks = (ranking.backend_tasks(rows, ranking.task_in_run) for rows in groups)
    return ranking.overall([task for each in tasks for task in each])


def _by_model_and_dtype(rows: Sequence[Row]) -> dict[tuple[str, str], list[Row]]:
    return grouped(_passes(rows), lambda row: (str(row.case.params["model"]), row.case.dtype or ""))


def _pick(found: Overall, reason: str) -> Pick:
    """A model's error is from its original, and a `Pick`'s from float64."""
    return measured(found, reason).model_copy(update={"relative_error": None})


def backend(rows: Sequence[Row]) -> Pick | None:
    """None unless some model ran on two engines."""
    groups = _by_model_and_dtype(rows)
    found = _fastest(list(groups.values()))
    if found is None or not found.behind:
        return _tuned_backend(rows)
    models = count(len({row.case.params["model"] for row in found.own}), "model")
    return _pick(found, f"From whole models ({models}): {margin(found)}.")


def _tuned(rows: Sequence[Row]) -> Iterator[tuple[Tuning, Candidate, Row]]:
    """Each search's choice, with its row."""
    for row in rows:
        tuning = None if row.result.is_training else row.result.tuning
        if tuning and tuning.choice and tuning.choice.case_id == row.case.case_id:
            yield tuning, tuning.choice, row


def _tuned_backend(rows: Sequence[Row]) -> Pick | None:
    for tuning, _, row in _tuned(sorted(rows, key=lambda x: x.result.created_at, reverse=True)):
        if len({each.backend for each in tuning.candidates}) > 1:
            reason = f"jido tune chose it for {tuning.model}."
            return Pick(
                value=row.case.label, basis="measured", reason=reason, citations=cite([row])
            )
    return None


def picks(rows: Sequence[Row]) -> Iterator[ModelPick]:
    for (model, dtype), own in _by_model_and_dtype(rows).items():
        if found := _fastest([own]):
            reason = f"Over {count(len(found.own), 'size')}: {margin(found)}."
            yield ModelPick(
                **_pick(found, reason).model_dump(),
                model=model,
                dtype=dtype,
                samples_per_s=max(row.metric("samples_per_s") or 0 for row in found.own) or None,
                error=largest_error(found.own),
            )
    searches = _tuned(sorted(rows, key=lambda row: row.result.created_at))
    newest = {tuning.model: (choice, row) for tuning, choice, row in searches}
    for model, (choice, row) in newest.items():
        yield ModelPick(
            value=choice.label,
            basis="measured",
            reason=f"jido tune chose {setup_text(choice)}.",
            citations=cite([row]),
            model=model,
            dtype=choice.dtype,
            samples_per_s=None if choice.ttft_p99_s else choice.samples_per_s,
            error=choice.error,
        )
