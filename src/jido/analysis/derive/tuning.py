"""The candidates of `jido tune`, their standings and the gain."""

import math

from jido.analysis.rates import throughput
from jido.analysis.stats import kept_samples
from jido.schema.model import TuneSettings
from jido.schema.result import Case, Result
from jido.schema.tuning import (
    CONFIRMING_CALLS,
    CONFIRMING_PASSES,
    DEFAULT_MAX_ERROR,
    DEFAULT_MIN_AGREEMENT,
    INEXACT,
    Candidate,
    Standing,
    Tuning,
)

LEAST_PREDICTIONS = 100
"""Fewer samples cannot show that 99% of the predictions agree."""
_MOST_EXCUSED_ERROR = 0.1


def asked_of(result: Result) -> TuneSettings:
    return (result.settings.model and result.settings.model.tune) or TuneSettings()


def set_limits(tuning: Tuning, asked: TuneSettings) -> None:
    """A result from before there was a limit on agreement stays without one."""
    tuning.max_p99_s, tuning.max_ttft_s = asked.max_p99_s or asked.max_tpot_s, asked.max_ttft_s
    tuning.max_error = DEFAULT_MAX_ERROR if asked.max_error is None else asked.max_error
    if asked.min_agreement is not None:
        tuning.min_agreement = asked.min_agreement
    elif tuning.min_agreement is not None:
        tuning.min_agreement = DEFAULT_MIN_AGREEMENT


def derive_tuning(result: Result, tuning: Tuning) -> None:
    """Which candidate the search chose is a fact, as long as it is within the limits."""
    stated = {each.case_id: each for each in tuning.candidates}
    found, by_id = [], {case.case_id: case for case in result.results}
    for case in filter(throughput, result.results):
        candidate, least = candidate_of(case), CONFIRMING_CALLS
        if case.op == "generate":
            prompt = by_id.get(case.case_id.replace("generate", "prompt", 1))
            candidate.ttft_p99_s = prompt.timing.p99_s if prompt and prompt.timing else None
            least = CONFIRMING_PASSES
        # A case names no mode for an engine that has one, and no threads on an accelerator.
        if own := stated.get(case.case_id):
            candidate.mode, candidate.threads = case.mode or own.mode, case.threads or own.threads
            candidate.confirmed = own.confirmed and candidate.samples >= least
            candidate.standing = own.standing
        candidate.standing = _standing(candidate, tuning, result)
        tuning.model = str(case.params["model"])
        found.append(candidate)
    tuning.candidates = sorted(found, key=lambda each: -each.samples_per_s)
    tuning.choice = choice = next((each for each in found if each.standing == "chosen"), None)
    tuning.baseline = baseline = next(iter(found), None)
    tuning.gain = choice.samples_per_s / baseline.samples_per_s if choice and baseline else None
    cut_short = tuning.untried and any(each.code == "budget" for each in tuning.notices)
    if cut_short and choice is baseline:  # A plainer setup may never have been timed.
        tuning.gain = None


def candidate_of(case: Case) -> Candidate:
    """As far as its timed case says."""
    assert case.timing
    streams, batch = case.params.get("streams"), case.params.get("batch")
    return Candidate(
        backend=case.backend,
        mode=case.mode or "",
        dtype=case.dtype or "",
        threads=case.threads or 1,
        streams=streams if isinstance(streams, int) else 1,
        batch=batch
        if case.op == "generate" and isinstance(batch, int)
        else case.samples_per_call or 1,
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


def inexactness(candidate: Candidate, tuning: Tuning, asked: TuneSettings) -> Standing | None:
    """Why a candidate whose error is known may not be chosen, if it may not."""
    assert candidate.error is not None
    quality, error = candidate.quality, candidate.error
    if candidate.case_id.startswith("generate") and asked.max_error is None:
        return None  # It has been held to the error of plain PyTorch in its dtype.
    if not quality or tuning.min_agreement is None:
        return "over_error" if error > tuning.max_error else None
    is_real, is_integer = quality.inputs != "random", candidate.dtype == "int8"
    if quality.agreement is None:
        # Real inputs have outliers that can wreck int8, however small its error on others.
        shown = is_real or not is_integer
    elif quality.agreement < tuning.min_agreement:
        return "changes_predictions"
    else:
        shown = is_real and quality.samples >= LEAST_PREDICTIONS
    excused = asked.max_error is None and shown and error <= _MOST_EXCUSED_ERROR
    if excused and quality.unmeasured_error is not None:
        error = quality.unmeasured_error
    if error > tuning.max_error:
        return "over_error"
    by_default = asked.max_error is None and asked.min_agreement is None
    return "unchecked" if by_default and is_integer and not shown else None


def _standing(candidate: Candidate, tuning: Tuning, result: Result) -> Standing:
    asked = asked_of(result)
    if candidate.error is None:
        # With no limit set, the model's own dtype passes. Only the search knew which that is.
        if candidate.standing in INEXACT:
            return candidate.standing
        if asked.max_error is not None:
            return "unchecked"
    elif standing := inexactness(candidate, tuning, asked):
        return standing
    if tuning.max_p99_s and candidate.p99_s > tuning.max_p99_s:
        return "over_p99"
    if tuning.max_ttft_s and (candidate.ttft_p99_s or math.inf) > tuning.max_ttft_s:
        return "over_ttft"
    chosen = tuning.choice and tuning.choice.case_id == candidate.case_id
    return "chosen" if chosen else "not_chosen"
