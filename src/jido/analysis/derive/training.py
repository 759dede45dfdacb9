"""The trials of `jido tune --train`: which fit, which is the largest, and which the fastest."""

from jido.analysis.derive.tuning import candidate_of
from jido.analysis.rates import throughput
from jido.schema.model import TuneSettings
from jido.schema.result import Case, Result
from jido.schema.tuning import Candidate, Standing, Tuning

USABLE_SHARE = 0.85
"""The rest of the memory is headroom: for a GPU's context, fragments, and a batch that varies."""
MOST_ERROR = 0.5
"""Gradients further than this from fp32's cannot be told from wrong ones."""


def derive_training_search(result: Result, tuning: Tuning) -> None:
    limits = (result.settings.model and result.settings.model.tune) or TuneSettings()
    tuning.max_p99_s = limits.max_p99_s
    tuning.max_error = MOST_ERROR if limits.max_error is None else limits.max_error
    found = [_candidate(case, tuning) for case in filter(throughput, result.results)]
    tuning.candidates = sorted(found, key=lambda each: -each.samples_per_s)
    # Some models' gradients can be judged only at some batches. The answer says if it is unchecked.
    allowed = ("not_chosen", "unchecked") if limits.max_error is None else ("not_chosen",)
    usable = [each for each in tuning.candidates if each.standing in allowed]
    checked = [each for each in usable if each.standing != "unchecked"]
    tuning.choice = choice = next(iter(checked or usable), None)
    if choice:
        choice.standing = "chosen"
    fitting = (each for each in usable if each.peak_memory_bytes)
    tuning.largest = max(fitting, key=lambda each: each.batch, default=None)
    tuning.baseline = baseline = next(iter(found), None)
    tuning.gain = choice.samples_per_s / baseline.samples_per_s if choice and baseline else None


def _candidate(case: Case, tuning: Tuning) -> Candidate:
    candidate = candidate_of(case)
    candidate.peak_memory_bytes = case.peak_memory_bytes
    candidate.standing = _standing(candidate, tuning)
    return candidate


def _standing(candidate: Candidate, tuning: Tuning) -> Standing:
    if (candidate.peak_memory_bytes or 0) > USABLE_SHARE * (tuning.memory_bytes or 0):
        return "over_memory"
    if tuning.max_p99_s and candidate.p99_s > tuning.max_p99_s:
        return "over_p99"
    if candidate.error is None:
        return "unchecked"
    return "over_error" if candidate.error > tuning.max_error else "not_chosen"
