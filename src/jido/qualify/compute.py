"""The compute and thermal steps."""

from collections.abc import Sequence
from typing import Any

from jido.analysis.health.performance_checks import UNDERSTATED, understatement
from jido.analysis.runbook import outrun_maxima
from jido.analysis.scoring.score import NO_HARDWARE
from jido.dtypes import DTYPES
from jido.harness.cases import Observed, build_case
from jido.harness.placement import Placement
from jido.harness.process import Failure
from jido.qualify.bench import Bench, blank_case
from jido.qualify.shapes import shared_search
from jido.qualify.workers import Fields
from jido.schema.result import Case, Result
from jido.wire import Message

SOAK_HEATS = 2.5
"""How many times as long as a kernel the soak heats before its first window."""

_MOST_WINDOWS = 240


def _dims(shape: str | None) -> list[int]:
    return [int(part) for part in (shape or "").split("x")]


def _problem(case: Case) -> list[Any]:
    params = {name: value for name, value in case.params.items() if name != "benchmark"}
    return [case.op, _dims(case.shape), case.dtype, params]


def _load(
    bench: Bench, name: str, placement: Placement, heat_s: float, seconds: float
) -> tuple[Case, Message]:
    dtype, shape = bench.working_dtype(placement), bench.scale.fixed["load"]
    case, windows = blank_case(name, "matmul", placement.id, dtype, shape), max(round(seconds), 6)
    times = {"heat_s": heat_s, "seconds": seconds, "windows": min(windows, _MOST_WINDOWS)}
    return case, Message("load", {"problem": _problem(case), **times})


def sustained(bench: Bench, name: str, placement: Placement) -> list[Case]:
    """The preheat, measured: what the soak is held against."""
    bench.hot, scale = placement, bench.scale
    return bench.on(placement, *_load(bench, name, placement, scale.heat_s, scale.preheat_s))


def soak(bench: Bench, name: str, placements: Sequence[Placement]) -> list[Case]:
    # A healthy B200 loses a sixth of its speed at once, as its power cap takes hold.
    heat_s, seconds = SOAK_HEATS * bench.scale.heat_s, bench.scale.soak_s
    loads = {each: _load(bench, name, each, heat_s, seconds) for each in placements}
    return bench.on_each(loads, heat_s + seconds)


def _preheat(bench: Bench, placement: Placement) -> None:
    """A resumed run comes to a cold device."""
    if bench.hot is not placement:
        (case,) = sustained(bench, "sustained", placement)
        if case.failed:  # Its speed is known already, but a fault counts whenever it comes.
            case.case_id = blank_case(
                "sustained", case.op, case.device, case.dtype, after=len(bench.result.results)
            ).case_id
            bench.result.results.append(case)
            for step in bench.result.qualified.steps:
                if (step.benchmark, step.devices) == ("sustained", [placement.id]):
                    step.failed, step.reason = True, case.reason


def _measure(bench: Bench, case: Case, placement: Placement) -> list[Case]:
    _preheat(bench, placement)
    bench.mark()
    times = {"heat_s": bench.scale.heat_s, "seconds": bench.scale.measure_s}
    return bench.on(placement, case, Message("compute", {"problem": _problem(case), **times}))


def fixed(bench: Bench, name: str, placement: Placement, op: str, params: Fields) -> list[Case]:
    shape = bench.scale.fixed.get(name) or bench.scale.fixed[op]
    case = blank_case(name, op, placement.id, bench.working_dtype(placement), shape, **params)
    return _measure(bench, case, placement)


def maximum(bench: Bench, name: str, placement: Placement, dtype: str) -> list[Case]:
    case, native = blank_case(name, "matmul", placement.id, dtype), bench.native_dtypes(placement)
    try:
        if native is not None and dtype not in native:
            raise Failure("unsupported", NO_HARDWARE)
        if native is None and DTYPES[dtype].needs_hardware:
            raise Failure("unsupported", f"jido cannot tell if it has {dtype}")
        _preheat(bench, placement)
        case.shape = shared_search(bench, placement, dtype).winner
    except Failure as failure:
        return [build_case(case, Observed(failure), bench.result.machine)]
    return _measure(bench, case, placement)


def raise_maxima(result: Result) -> None:
    """A maximum that another step's matmul beats takes that one's shape and samples.

    This is done in measuring and not in deriving, so a stored result keeps its figures and scores.
    """
    for case, faster in list(outrun_maxima(result)):
        raised = faster.model_copy(deep=True)
        raised.case_id, raised.params = case.case_id, case.params
        earlier = [each for each in case.warnings if each.code == UNDERSTATED]
        raised.warnings += earlier or filter(None, [understatement(case, faster)])
        result.results[result.results.index(case)] = raised
