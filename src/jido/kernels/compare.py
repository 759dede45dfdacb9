"""`jido.compare`, for whatever two things a program has in hand."""

import os
from collections.abc import Callable
from typing import Any

from jido.analysis.comparison.compare import compare_interleaved, compare_results, compare_stored
from jido.config.options import GateOptions
from jido.config.values import share
from jido.errors import JidoError, UsageError
from jido.kernels.agreement import disagreement, snapshot
from jido.kernels.in_process import measure_together
from jido.schema.comparison import Comparison
from jido.schema.result import Case, Result
from jido.schema.store import load

Side = Result | str | os.PathLike[str] | Case | Callable[[], Any]

_BUDGET_S = 4.0


def compare(
    a: Side, b: Side, *, threshold: float | str | None = None, check: bool | float | str = False
) -> Comparison:
    """Compare B with A: two results or their paths, two measured cases, or two functions.

    Two functions are timed now, interleaved, which is much sharper than two `measure` calls.
    With `check`, they must first give the same result, or `JidoError` is raised. It may be the
    relative error to accept, as 0.01 or "1%".
    """
    matters = GateOptions.read({"threshold": threshold}).threshold
    a, b = (load(side) if isinstance(side, str | os.PathLike) else side for side in (a, b))
    if check is not False:
        _check_agreement(a, b, None if check is True else share(check, "check"))
    if isinstance(a, Result) and isinstance(b, Result):
        return compare_results(a, b, matters)
    if isinstance(a, Case) and isinstance(b, Case) and a.timing and b.timing:
        case = compare_stored(a, b, matters)
    elif callable(a) and callable(b):
        first, second = measure_together({"a": a, "b": b}, _BUDGET_S)
        case = compare_interleaved(first, second, matters)
    else:
        raise UsageError("compare takes two results or paths, two timed cases, or two functions.")
    return Comparison(threshold=matters, same_host=True, cases=[case])


def _check_agreement(a: object, b: object, tolerance: float | None) -> None:
    if not (callable(a) and callable(b)):
        raise UsageError("check= is for two functions. A saved run has been checked already.")
    first, second = snapshot(a()), snapshot(b())
    if not first and not second:
        raise UsageError("check= needs functions that return their results.")
    if fault := disagreement(first, second, tolerance):
        raise JidoError(f"the two functions disagree, so they were not timed: {fault}.")
