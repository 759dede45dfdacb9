"""Work out all that follows from a result's samples and facts.

A command records facts only, and its session calls `derive` before each save. The server calls it
on each upload, so a field that is derived here is also audited there.
"""

from jido.analysis.derive.cases import derive_cases, derive_speedups, withdraw_wrong_kernels
from jido.analysis.derive.load import derive_load
from jido.analysis.derive.older_files import recover_facts
from jido.analysis.derive.profile import derive_profile
from jido.analysis.derive.training import derive_training_search
from jido.analysis.derive.tuning import derive_tuning
from jido.analysis.health.performance_checks import figures
from jido.analysis.health.verdict import health_of
from jido.analysis.runbook import by_benchmark
from jido.analysis.scoring.score import score
from jido.analysis.totals import weighted_totals
from jido.schema.qualification import Qualification
from jido.schema.result import Result


def derive(result: Result) -> None:
    """Overwrite each derived value in place. It reads nothing but `result` and jido's tables."""
    recover_facts(result)
    derive_cases(result)
    derive_speedups(result.results, result)
    if result.kind == "run":
        withdraw_wrong_kernels(result.results)
    result.totals = weighted_totals(result.results)
    if result.tuning and result.is_training:
        derive_training_search(result, result.tuning)
    elif result.tuning:
        derive_tuning(result, result.tuning)
    if result.profile:
        derive_profile(result, result.profile)
    if result.load:
        derive_load(result, result.load)
    if result.qualification:
        _derive_qualification(result, result.qualification)


def _derive_qualification(result: Result, qualification: Qualification) -> None:
    cases = by_benchmark(result)
    for check in qualification.cross_checks:
        check.ours, check.unit = figures(cases[check.benchmark]).get(check.device, (0.0, ""))
    qualification.scores = score(result, qualification.scores.profile)
    qualification.health = health_of(result)
