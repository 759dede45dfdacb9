"""The candidates of `jido tune`, their standings and the gain."""

from jido.analysis.rates import throughput
from jido.analysis.stats import kept_samples
from jido.schema.result import Case, Result
from jido.schema.tuning import CONFIRMING_CALLS, Candidate, Standing, Tuning


def derive_tuning(result: Result, tuning: Tuning) -> None:
    """Which candidate the search chose is a fact, as long as it is within the limits."""
    stated = {each.case_id: each for each in tuning.candidates}
    found = []
    for case in filter(throughput, result.results):
        candidate = candidate_of(case)
        # A case names no mode for an engine that has one, and no threads on an accelerator.
        if own := stated.get(case.case_id):
            candidate.mode, candidate.threads = case.mode or own.mode, case.threads or own.threads
            candidate.confirmed = own.confirmed and candidate.samples >= CONFIRMING_CALLS
            candidate.standing = own.standing
        candidate.standing = _standing(candidate, tuning, result)
        tuning.model = str(case.params["model"])
        found.append(candidate)
    tuning.candidates = sorted(found, key=lambda each: -each.samples_per_s)
    tuning.choice = choice = next((each for each in found if each.standing == "chosen"), None)
    tuning.baseline = baseline = next(iter(found), None)
    tuning.gain = choice.samples_per_s / baseline.samples_per_s if choice and baseline else None


def candidate_of(case: Case) -> Candidate:
    """As far as its timed case says."""
    assert case.timing
    streams = case.params.get("streams")
    return Candidate(
        backend=case.backend,
        mode=case.mode or "",
        dtype=case.dtype or "",
        threads=case.threads or 1,
        streams=streams if isinstance(streams, int) else 1,
        batch=case.samples_per_call or 1,
        samples_per_s=throughput(case) or 0.0,
        p99_s=case.timing.p99_s,
        samples=len(kept_samples(case.timing.rounds)),
        error=case.error.relative if case.error else None,
        median_s=case.timing.median_s,
        label=case.label,
        device=case.device or "",
        quality=case.quality,
        standing="unchecked",
        case_id=case.case_id,
    )


def _standing(candidate: Candidate, tuning: Tuning, result: Result) -> Standing:
    if candidate.error is None:
        # With no limit set, the model's own dtype passes. Only the search knew which that is.
        if candidate.standing in ("unchecked", "over_error"):
            return candidate.standing
        model = result.settings.model
        if model and model.tune and model.tune.max_error is not None:
            return "unchecked"
    elif candidate.error > tuning.max_error:
        return "over_error"
    if tuning.max_p99_s and candidate.p99_s > tuning.max_p99_s:
        return "over_p99"
    chosen = tuning.choice and tuning.choice.case_id == candidate.case_id
    return "chosen" if chosen else "not_chosen"
