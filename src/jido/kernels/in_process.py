"""`jido.measure` and `jido.compare`, which time callables in the caller's own process."""

import inspect
import os
import sys
from collections.abc import Callable, Mapping
from time import perf_counter, process_time
from typing import Any

import numpy as np

from jido.analysis.comparison.compare import compare_interleaved, compare_results, compare_stored
from jido.analysis.stats import timing_notices
from jido.config.options import GateOptions
from jido.config.values import MAX_SECONDS, duration, share, whole
from jido.dtypes import DTYPES, SPELLINGS
from jido.errors import JidoError, UsageError
from jido.hardware.cpu import read_cpu
from jido.hardware.host import LiveHost
from jido.harness.disturbance import Watch
from jido.harness.sampler import Sampler
from jido.harness.scheduler import Pace, run_rounds
from jido.ops.check import Answer, judge_one
from jido.ops.programs import flattened
from jido.schema.comparison import Comparison
from jido.schema.result import Case, Result
from jido.schema.store import load
from jido.timing import blocks

Wait = Callable[[Any], object]

_WARM_SHARE = 0.1
_PATIENCE_BUDGETS = 3

Side = Result | str | os.PathLike[str] | Case | Callable[[], Any]
_BUDGET_S = 4.0


def choose_wait(result: Any) -> Wait:
    """The wait that a call's result needs. JAX and GPUs return before the work is done."""
    jax, torch = sys.modules.get("jax"), sys.modules.get("torch")
    if jax and any(isinstance(leaf, jax.Array) for leaf in jax.tree_util.tree_leaves(result)):
        wait: Wait = jax.block_until_ready
        return wait
    if torch and torch.cuda.is_initialized():
        return lambda _: torch.cuda.synchronize()
    device = getattr(result, "device", None)
    if torch and isinstance(device, torch.device) and device.type not in ("cpu", "meta"):
        synchronize = getattr(torch, device.type).synchronize
        return lambda _: synchronize()
    return id


def _sampler(
    function: Callable[[], Any],
    wait: Wait | None,
    budget_s: float,
    warmup: int | None,
    iterations: int | None,
) -> tuple[Sampler, int]:
    start = perf_counter()
    first = function()
    if inspect.iscoroutine(first) and wait is None:
        first.close()
        raise UsageError("that is an async function. Pass wait=, such as loop.run_until_complete.")
    timer = blocks.Timer(function, wait or choose_wait(first))
    timer.wait(first)
    first_call_s = max(perf_counter() - start, 1e-9)
    if warmup is None:
        warmed = blocks.warm_until_steady(timer, budget_s * _WARM_SHARE)
    else:
        warmed = blocks.warm_fixed(timer, warmup, MAX_SECONDS)

    def time_block(process: int, samples: int, calls: int, settle_s: float) -> blocks.Block:
        return blocks.time_block(timer, samples, calls, 0.0 if warmup == 0 else settle_s)

    per_call_s = warmed.per_call_s or first_call_s
    return Sampler(time_block, per_call_s, 1, MAX_SECONDS, iterations, budget_s), warmed.calls


def measure_together(
    functions: Mapping[str, Callable[[], Any]],
    budget: float | str,
    warmup: int | None = None,
    iterations: int | None = None,
    wait: Wait | None = None,
) -> list[Case]:
    if not all(map(callable, functions.values())):
        raise UsageError("pass the function itself, as in measure(lambda: a @ b), not its result.")
    budget_s = duration(budget, "budget", 0.001) / len(functions)
    warmup = None if warmup is None else whole(warmup, "warmup", low=0)
    iterations = None if iterations is None else whole(iterations, "iterations")
    watch = Watch(process_time)
    started = [_sampler(each, wait, budget_s, warmup, iterations) for each in functions.values()]
    pace = Pace(read_cpu(LiveHost()).usable_cores, _PATIENCE_BUDGETS * budget_s * len(functions))
    run_rounds([sampler for sampler, _ in started], watch, pace, lambda: None)
    cases = []
    for name, (sampler, warmup_calls) in zip(functions, started, strict=True):
        contended = sampler.close()
        timing = sampler.timing(
            method="wall_clock", interleaved=len(functions) > 1, warmup_calls=warmup_calls
        )
        case = Case(
            case_id="function", op="function", shape=None, dtype=None, backend=name, status="ok"
        )
        case.timing = timing
        case.warnings = [*filter(None, [contended]), *timing_notices(timing, blocks.empty_call_s())]
        cases.append(case)
    return cases


def name_of(function: object) -> str:
    return str(getattr(function, "__name__", type(function).__name__))


def measure(
    fn: Callable[[], Any],
    *,
    budget: float | str = 1.0,
    warmup: int | None = None,
    iterations: int | None = None,
    wait: Wait | None = None,
) -> Case:
    """Time `fn()` for about `budget`, and return a case: see its `timing` and `warnings`.

    `budget` is in seconds, or text such as "50ms".

    JAX and PyTorch results are waited for. For other asynchronous work, pass `wait`, which gets
    each call's result. Nothing checks that the function's answer is right.
    """
    return measure_together({name_of(fn): fn}, budget, warmup, iterations, wait)[0]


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
