"""`jido.compare`, for whatever two things a program has in hand."""

import os
from collections.abc import Callable
from typing import Any

import numpy as np

from jido.analysis.comparison.compare import compare_interleaved, compare_results, compare_stored
from jido.config.options import GateOptions
from jido.config.values import share
from jido.dtypes import DTYPES, SPELLINGS
from jido.errors import JidoError, UsageError
from jido.kernels.in_process import measure_together
from jido.ops.check import Answer, judge_one
from jido.ops.programs import flattened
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
    first, second = _snapshot(a()), _snapshot(b())
    if not first and not second:
        raise UsageError("check= needs functions that return their results.")
    if fault := _disagreement(first, second, tolerance):
        raise JidoError(f"the two functions disagree, so they were not timed: {fault}.")


def _snapshot(result: Any) -> list[tuple[Any, str]]:
    """Each part with its dtype. Arrays are copied, since the other function may reuse them."""
    parts = []
    for part in flattened(result):
        name = str(getattr(part, "dtype", "")).removeprefix("torch.").removeprefix("<dtype: '")
        dtype = SPELLINGS.get(name.removesuffix("'>"), "fp32")
        if hasattr(part, "detach"):
            on_host = part.detach().cpu()
            parts.append(
                (np.array(on_host.double() if part.is_floating_point() else on_host), dtype)
            )
        elif hasattr(part, "__array__") or isinstance(part, float):
            values = np.array(part)
            parts.append((values.astype(float) if values.dtype.kind == "V" else values, dtype))
        else:
            parts.append((part, dtype))
    return parts


def _disagreement(
    a: list[tuple[Any, str]], b: list[tuple[Any, str]], tolerance: float | None
) -> str | None:
    """Floats may differ by `tolerance`, or else by twice that of the coarser dtype."""
    if len(a) != len(b):
        return f"A returned {len(a)} values, and B {len(b)}"
    for (first, dtype_a), (second, dtype_b) in zip(a, b, strict=True):
        arrays = [np.asarray(x) for x in (first, second) if isinstance(x, np.ndarray | int)]
        if len(arrays) < 2 or any(each.dtype.kind not in "fiubc" for each in arrays):
            if np.any(first != second):
                return f"A returned {first!r:.60}, and B {second!r:.60}"
            continue
        if any(each.dtype.kind == "c" for each in arrays):
            arrays = [np.stack([each.real, each.imag]) for each in arrays]
        expected, output = arrays
        dtype = max(dtype_a, dtype_b, key=lambda each: DTYPES[each].tolerance)
        whole = all(each.dtype.kind != "f" for each in arrays) and tolerance is None
        allowed = None if whole else 2 * DTYPES[dtype].tolerance if tolerance is None else tolerance
        both_nan = np.isnan(expected) & np.isnan(output) if expected.shape == output.shape else None
        unsure = both_nan if both_nan is not None and both_nan.any() else None
        answer = Answer(
            expected.shape, expected if whole else expected.astype(float), allowed, unsure=unsure
        )
        if fault := judge_one(output, answer, dtype).fault:
            return fault.replace("against float64", "against A")
    return None
