"""When a case is not wrong, and yet cannot count as right."""

from jido.schema.load import LoadTest
from jido.schema.result import Case, Result

# `less_work` is absent: a solution may simplify the algebra, and its answers were checked.
_DISQUALIFYING = ("unchecked", "weak_check", "above_ceiling")


def why_disqualified(case: Case, result: Result | None = None) -> str | None:
    """Why this case of a user's solution is never ranked and fails every gate, or else None.

    It needs no timings. Given the case's `result`, it also finds a solution that ran nowhere.
    """
    if not case.is_users:
        return None
    for warning in case.warnings:
        if warning.code in _DISQUALIFYING:
            return f"{warning.code}: {warning.message}"
    if case.status == "unsupported" and result and _declined_throughout(case, result):
        return f"it ran none of its cases: {case.reason}"
    return None


def is_unchecked(case: Case) -> bool:
    return any(warning.code == "unchecked" for warning in case.warnings)


def counted_status(case: Case, result: Result) -> str:
    """The status under which a case is counted, which is `ok` only if it counts as right."""
    if not case.failed and why_disqualified(case, result):
        return "disqualified"
    if case.status != "ok":
        return case.status
    if result.load:
        return _status_of_level(case.params.get("users") or case.params.get("rate"), result.load)
    return "unchecked" if is_unchecked(case) else "ok"


def _status_of_level(level: object, load: LoadTest) -> str:
    """A few probes can all be right at a level above one where some went wrong."""
    for point in (each for each in load.points if each.level == level):
        if point.is_failing:
            return "failing"
        if any(each.wrong for each in load.points if each.level <= point.level):
            return "suspect"
        if load.answers != "unchecked" and point.probes > point.excused:
            return "ok"
    return "unchecked"


def unproven_cases(result: Result) -> list[Case]:
    """The cases that did not fail and were not shown to be right, with solutions never reached."""
    return [
        case
        for case in result.results
        if counted_status(case, result) in ("disqualified", "unchecked")
        or (case.status == "skipped" and case.backend in result.settings.own_names)
    ]


def _declined_throughout(case: Case, result: Result) -> bool:
    """The solutions from one folder share a name, and each answers for its own problem."""
    if case.backend not in result.settings.own_names:
        return False  # A user's operation need not have a formulation for every backend.
    of_folder = any(each.name == case.backend and each.op for each in result.settings.kernel)
    return all(
        other.status in ("unsupported", "skipped")
        for other in result.results
        if other.backend == case.backend and (other.op == case.op or not of_folder)
    )
