"""Time Python callables in the caller's own process, by the rounds that `jido run` uses."""

import inspect
import sys
from collections.abc import Callable, Mapping
from time import perf_counter, process_time
from typing import Any

from jido.analysis.statistics.notices import timing_notices
from jido.config.values import MAX_SECONDS, duration, whole
from jido.errors import UsageError
from jido.hardware.cpu import read_cpu
from jido.hardware.host import LiveHost
from jido.harness.disturbance import Watch
from jido.harness.rounds import Pace, run_rounds
from jido.harness.sampler import Sampler
from jido.schema.result import Case
from jido.timing import blocks

Wait = Callable[[Any], object]

_WARM_SHARE = 0.1
_PATIENCE_BUDGETS = 3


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
