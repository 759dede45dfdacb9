"""Ornn-I, Ornn-T and the grade, from the stored measurements alone."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Literal

from jido.analysis.rates import headline
from jido.analysis.runbook import BENCHMARKS, by_benchmark
from jido.schema.qualification import GpuScore, Grade, Profile, Qualification, Scores
from jido.schema.result import Case, Result

SCORED = {
    term: [each.name for each in BENCHMARKS if each.term == term]
    for term in ("bw", "fp8", "bf16", "ar")
}
NO_HARDWARE = "the device has no arithmetic for this dtype"
"""The reason that tells a device without a dtype from a PyTorch without a kernel for it."""

INDICES = {"Ornn-I": {"bw": 55, "fp8": 45}, "Ornn-T": {"bf16": 55, "ar": 45}}
NAMES = {"bw": "BW", "fp8": "FP8", "bf16": "BF16", "ar": "AR"}
# The least composite, and the least of each index.
_GRADES: tuple[tuple[Grade, int, int], ...] = (("Premium", 90, 80), ("Standard", 70, 60))
Ratios = Mapping[str, float | None]
"""By component. None: its evidence is missing. One that does not apply is left out."""


@dataclass(frozen=True)
class Term:
    state: Literal["measured", "wrong", "absent", "missing"]
    """`wrong`: the answers were. `absent`: the hardware cannot do it."""
    value: float | None = None
    reason: str = ""


def gather(result: Result) -> dict[str, dict[str, Term]]:
    """For every device that was to be qualified, whether or not it has any case."""
    devices, cases = result.qualified.devices, by_benchmark(result)
    found = {}
    for device in devices:
        found[device] = {
            name: _weigh([_case_of(cases[benchmark], device) for benchmark in benchmarks])
            for name, benchmarks in SCORED.items()
        }
        if len(devices) == 1 and device != "cpu":
            found[device]["ar"] = Term("absent")
    return found


def _case_of(cases: list[Case], device: str) -> Case | None:
    return next((case for case in cases if case.device in (device, None)), None)


def _weigh(cases: list[Case | None]) -> Term:
    """The best of the alternatives, provided that none of them failed."""
    ran = [case for case in cases if case]
    if wrong := next((case for case in ran if case.status == "incorrect"), None):
        return Term("wrong", reason=wrong.reason or "")
    if ran and all(case.reason == NO_HARDWARE for case in ran):
        return Term("absent")
    values = [figure[0] for case in ran if not case.emulated and (figure := headline(case))]
    failure = next((case for case in ran if case.failed), None)
    if values and not failure and len(ran) == len(cases):
        return Term("measured", max(values))
    culprit = failure or next((case for case in ran if case.reason), None)
    return Term("missing", reason=(culprit and culprit.reason) or "it was not run")


def index(name: str, ratios: Ratios) -> float | None:
    weights = {part: weight for part, weight in INDICES[name].items() if part in ratios}
    known = [
        (weight, ratio) for part, weight in weights.items() if (ratio := ratios[part]) is not None
    ]
    if not weights or len(known) < len(weights):
        return None
    return 100 * known[0][1] if len(known) == 1 else sum(w * ratio for w, ratio in known)


def grade_of(ornn_i: float | None, ornn_t: float | None) -> Grade:
    if ornn_i is None or ornn_t is None:
        return "incomplete"
    composite, least = (ornn_i + ornn_t) / 2, min(ornn_i, ornn_t)
    return next((g for g, both, each in _GRADES if composite >= both and least >= each), "Below")


def score(result: Result, profile: Profile | None) -> Scores:
    """Each GPU by the formulas, then the minimum. No GPU is ever left out of it."""
    options = result.qualified.options
    if options.quick:
        return Scores(notes=["A quick check is no qualification, and has no grade."])
    if options.sections == ["storage"]:
        return Scores(notes=["Storage enters health, and no grade."])
    if profile is None:
        return Scores(notes=["A CPU is graded only against a --reference."])
    evidence = gather(result)
    remarks: dict[str, list[str]] = defaultdict(list)
    per_gpu = []
    for device, found in evidence.items():
        ratios = {}
        for part, reference in reference_values(profile).items():
            ratio, applies, remark = _ratio(part, found[part], reference)
            ratios.update({part: ratio} if applies else {})
            remarks[remark].append(device)
        ornn_i, ornn_t = (index(name, ratios) for name in INDICES)
        per_gpu.append(GpuScore(device=device, ornn_i=ornn_i, ornn_t=ornn_t, components=ratios))
    notes = [
        text if len(devices) == len(evidence) else f"{', '.join(devices)}: {text}"
        for text, devices in remarks.items()
        if text
    ]
    scores = Scores(profile=profile, per_gpu=per_gpu, notes=notes)
    if absent := absent_gpus(result.qualified):
        notes.append(f"{absent} of the node's GPUs could not be measured, so there is no minimum.")
    else:
        scores.ornn_i = _least(gpu.ornn_i for gpu in per_gpu)
        scores.ornn_t = _least(gpu.ornn_t for gpu in per_gpu)
    for part in NAMES:
        if ratios_found := [gpu.components[part] for gpu in per_gpu if part in gpu.components]:
            scores.components[part] = _least(ratios_found)
    if scores.ornn_i is not None and scores.ornn_t is not None:
        scores.composite = (scores.ornn_i + scores.ornn_t) / 2
    if profile.references.ar_approximate and "ar" in scores.components:
        notes.append("The all-reduce reference is approximate: it is for another number of GPUs.")
    scores.grade = grade_of(scores.ornn_i, scores.ornn_t)
    # A GPU far faster than the reference could otherwise make up for a term that it got wrong.
    if any(each.state == "wrong" for found in evidence.values() for each in found.values()):
        scores.grade = "Below"
    scores.notes = notes
    return scores


def reference_values(profile: Profile) -> dict[str, float | None]:
    given = profile.references
    return {
        "bw": given.bw_gbs,
        "fp8": given.fp8_tflops,
        "bf16": given.bf16_tflops,
        "ar": given.ar_gbs,
    }


def _ratio(part: str, found: Term, reference: float | None) -> tuple[float | None, bool, str]:
    """The ratio, whether the term applies, and what to say of it."""
    name = NAMES[part]
    title, weights = next(entry for entry in INDICES.items() if part in entry[1])
    other = next(NAMES[each] for each in weights if each != part)
    instead = f"{title} is 100 x {other}/{other}_ref"
    if found.state == "wrong":
        remark = f"{name} scores 0 and the grade is Below, for wrong answers: {found.reason}."
        return 0.0, True, remark
    if part == "ar" and found.state == "absent":
        return None, False, f"With one GPU, all-reduce is not applicable: {instead}."
    if reference is None:
        return None, False, f"The reference has no {name}: {instead}."
    if found.state == "absent":
        return 0.0, True, f"There is no {name} in this hardware, so that term scores 0."
    if found.value is None:
        return None, True, f"{name} is missing: {found.reason.rstrip('.')}."
    return found.value / reference, True, ""


def _least(values: Iterable[float | None]) -> float | None:
    every = list(values)
    known = [value for value in every if value is not None]
    return min(known) if known and len(known) == len(every) else None


def absent_gpus(qualification: Qualification) -> int:
    """Those that were rented, or that the driver knows of, and were gone before the first step."""
    expect, before = qualification.options.expect, qualification.before
    short = expect.count - len(qualification.devices) if expect and expect.count else 0
    chosen = any(":" in word for word in qualification.options.device)
    return max(short, before.lost_gpus if before and not chosen else 0, 0)


def meets(grade: Grade | None, required: str) -> bool:
    return grade == "Premium" or (grade == "Standard" and required == "standard")
