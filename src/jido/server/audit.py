"""The verdict on a run: whether all that it states follows from its samples and facts."""

from collections.abc import Iterator

from jido.analysis import cpu_limits, rates
from jido.analysis.derive import derive
from jido.analysis.scoring.profiles import REFERENCE
from jido.analysis.scoring.score import INDICES, grade_of, index
from jido.schema.api import Audit, MetricDetail, Verification
from jido.schema.ornn import OrnnClaim
from jido.schema.profile import MOST_PASSES_KEPT
from jido.schema.result import Result
from jido.server import releases
from jido.server.differences import SCORE_TOLERANCE, Pair, agree, copied, mismatch, pairs
from jido.server.facts import correct_facts, update_peaks

_MOST_LISTED = 50


def audit(result: Result, claim: OrnnClaim | None = None) -> Audit:
    """Leaves the derived values in `result`. `claim` is an ornn-bench report's own scores."""
    if claim:
        compared = list(_claimed(claim, result))
        notes = ["An ornn-bench report has no samples, so only its scores were recomputed."]
    else:
        compared, notes = _compared(result)
    wrong = [pair for pair in compared if not agree(*pair)]
    beyond = [
        f"{case.case_id[:200]}: {fault}"
        for case in result.results
        if (fault := rates.beyond_hardware(case, result.machine))
    ]
    beyond += _impossible_ceilings(result)
    return Audit(
        status="implausible" if beyond else "mismatch" if wrong else "matches",
        checked=len(compared),
        mismatched=len(wrong),
        mismatches=[mismatch(*pair) for pair in wrong[:_MOST_LISTED]],
        implausible=beyond[:_MOST_LISTED],
        notes=list(dict.fromkeys(notes)),
    )


def derive_today(result: Result) -> None:
    """Leave in `result` what the server shows: all that follows by today's table of GPUs."""
    update_peaks(result)
    correct_facts(result)
    derive(result)


def _compared(result: Result) -> tuple[list[Pair], list[str]]:
    """A file's shares are held to the peaks that it states, and those peaks to today's."""
    claimed = copied(result)
    derive_today(result)
    as_then = result
    if result.machine.devices != claimed.machine.devices:
        correct_facts(as_then := copied(claimed))
        derive(as_then)
        as_then.machine, as_then.qualification = result.machine, result.qualification
    health, notes = releases.allow_for_health(claimed, result) if result.qualification else ([], [])
    notes += releases.allow_for_peaks(claimed, result)
    releases.allow_for_releases(claimed, as_then)
    return [*pairs(claimed, as_then), *health], [*notes, *_taken_on_trust(result)]


def _taken_on_trust(result: Result) -> Iterator[str]:
    if any(case.timing and rates.has_own_operation(case, result) for case in result.results):
        yield "The FLOPs of an operation that is not built in are taken on trust."
    if result.load:
        yield "A load test's counts of probes, and any estimate of its speed, are taken on trust."
    if result.profile:
        yield "A profile's calls, and the work of operators that jido lacks, are taken on trust."
        if any(phase.passes >= MOST_PASSES_KEPT for phase in result.profile.phases):
            yield "It has more passes than a file keeps, so its rows' times are taken on trust too."
    profile = result.qualification and result.qualification.scores.profile
    if profile and profile.name == REFERENCE:
        yield (
            "It is scored against the uploader's reference node, whose figures are taken on trust."
        )


def _impossible_ceilings(result: Result) -> Iterator[str]:
    for ceilings in result.ceilings:
        for dtype, tflops in ceilings.tflops.items():
            if tflops and tflops > (most := cpu_limits.ceiling_tflops(result.machine.cpu, dtype)):
                yield (
                    f"the {dtype[:20]} ceiling of {tflops:.4g} TFLOPS is beyond this CPU "
                    f"(at most {most:.4g})"
                )


def _claimed(claim: OrnnClaim, result: Result) -> Iterator[Pair]:
    """A score that the report leaves null claims nothing."""
    true = result.qualified.scores
    stated: list[Pair] = [
        ("scores.ornn_i", claim.ornn_i, true.ornn_i),
        ("scores.ornn_t", claim.ornn_t, true.ornn_t),
        ("scores.qualification", claim.qualification, true.grade),
        *(
            (f"scores.components.{p}", r, true.components.get(p))
            for p, r in claim.components.items()
            if r
        ),
    ]
    return (pair for pair in stated if pair[1] is not None)


def verify(claim: OrnnClaim) -> Verification:
    """As ornn-bench's server does: from the ratios alone, all four of which the formulas need."""
    usable = {part: ratio for part, ratio in claim.components.items() if 0 <= ratio < 1e100}
    ornn_i, ornn_t = (
        index(name, {p: usable.get(p) for p in parts}) for name, parts in INDICES.items()
    )
    grade = None if ornn_i is None or ornn_t is None else grade_of(ornn_i, ornn_t)
    details = []
    for name, given, right in (("ornn_i", claim.ornn_i, ornn_i), ("ornn_t", claim.ornn_t, ornn_t)):
        delta = None if given is None or right is None else abs(given - right)
        match = given == right if delta is None else delta <= SCORE_TOLERANCE
        details.append(
            MetricDetail(
                metric=name, submitted=given, server_computed=right, match=match, delta=delta
            )
        )
    details.append(MetricDetail(metric="qualification", match=claim.qualification == grade))
    return Verification(
        status="verified" if all(each.match for each in details) else "mismatch",
        server_ornn_i=ornn_i,
        server_ornn_t=ornn_t,
        server_qualification=grade,
        metric_details=details,
        tolerance=SCORE_TOLERANCE,
    )
