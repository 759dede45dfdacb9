"""When a user's solution is not wrong, and yet cannot count as right."""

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


def _declined_throughout(case: Case, result: Result) -> bool:
    """The solutions from one folder share a name, and each answers for its own problem."""
    of_folder = any(each.name == case.backend and each.op for each in result.settings.kernel)
    return all(
        other.status in ("unsupported", "skipped")
        for other in result.results
        if other.backend == case.backend and (other.op == case.op or not of_folder)
    )
