"""The compute and thermal steps."""

import math
from collections.abc import Sequence
from itertools import product
from time import perf_counter
from typing import Any

from jido.analysis import search
from jido.analysis.expected import model_facts
from jido.analysis.scoring.score import NO_HARDWARE
from jido.analysis.search import Shape
from jido.dtypes import DTYPES
from jido.harness.cases import Observed, build_case
from jido.harness.placement import Placement
from jido.harness.process import Failure
from jido.qualify.bench import Bench, blank_case
from jido.qualify.workers import Fields
from jido.schema.qualification import Search
from jido.schema.result import Case
from jido.wire import Message

LATER_SHARE = 1 / 3
"""Of the time of a full search, for one that starts from what another found."""

SOAK_HEATS = 2
"""How many times as long as a kernel the soak heats before its first window."""

_MOST_WINDOWS = 240
_KNOWN_SEEDS = 12


def _dims(shape: str | None) -> list[int]:
    return [int(part) for part in (shape or "").split("x")]


def _text(shape: Shape) -> str:
    return "x".join(map(str, shape))


def _problem(case: Case) -> list[Any]:
    params = {name: value for name, value in case.params.items() if name != "benchmark"}
    return [case.op, _dims(case.shape), case.dtype, params]


def _load(bench: Bench, name: str, placement: Placement, seconds: float) -> tuple[Case, Message]:
    dtype, shape = bench.working_dtype(placement), bench.scale.fixed["load"]
    case, windows = blank_case(name, "matmul", placement.id, dtype, shape), max(round(seconds), 6)
    fields = {"problem": _problem(case), "seconds": seconds, "windows": min(windows, _MOST_WINDOWS)}
    return case, Message("load", fields)


def sustained(bench: Bench, name: str, placement: Placement) -> list[Case]:
    """The preheat, measured: what the soak is held against."""
    bench.hot = placement
    return bench.on(placement, *_load(bench, name, placement, bench.scale.preheat_s))


def soak(bench: Bench, name: str, placements: Sequence[Placement]) -> list[Case]:
    seconds = bench.scale.soak_s
    loads = {each: _load(bench, name, each, seconds) for each in placements}
    # A healthy B200 loses a sixth of its speed at once, as its power cap takes hold.
    heat_s = SOAK_HEATS * bench.scale.heat_s
    for _, request in loads.values():
        request.fields["heat_s"] = heat_s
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
        case.shape = shared_search(bench, placement, dtype).winner
    except Failure as failure:
        return [build_case(case, Observed(failure), bench.result.machine)]
    return _measure(bench, case, placement)


def model_of(placement: Placement) -> str:
    """GPUs for which this is the same share their searches."""
    gpu = placement.device
    return f"{gpu.name}, {gpu.sm_count or 'unknown'} SMs" if gpu else "cpu"


def searches_alike(dtype: str, other: str) -> bool:
    """The first of such dtypes searches in full. The others start from what it found."""
    return DTYPES[dtype].scaled == DTYPES[other].scaled


def shared_search(bench: Bench, placement: Placement, dtype: str) -> Search:
    done = [each for each in bench.result.qualified.searches if each.model == model_of(placement)]
    if found := next((each for each in done if each.dtype == dtype), None):
        return found
    _preheat(bench, placement)
    share = LATER_SHARE if any(searches_alike(each.dtype, dtype) for each in done) else 1.0
    scale, reader = bench.scale, Reader(bench, placement, dtype)
    ends_s = perf_counter() + share * scale.search_s
    tried = search.explore(
        scale.axis,
        _seeds(placement, scale.axis, dtype, done),
        math.ceil(share * scale.shapes),
        reader.tflops_if_brief,
        lambda: perf_counter() > ends_s,
    )
    if not tried:
        raise Failure("out_of_memory", "no shape fits in the device's free memory")
    winner = search.choose(tried, reader.tflops)
    readings = {_text(shape): float(f"{rate:.4g}") for shape, rate in tried.items()}
    found = Search(
        model=model_of(placement),
        dtype=dtype,
        device=placement.id,
        tflops=readings,
        winner=_text(winner),
    )
    bench.result.qualified.searches.append(found)
    return found


def _seeds(placement: Placement, axis: range, dtype: str, done: Sequence[Search]) -> list[Shape]:
    gpu = placement.device
    facts = model_facts(gpu) if gpu else {}
    published = [*facts.get(f"{DTYPES[dtype].family}_shapes", []), *facts.get("shapes", [])]
    leaders = [
        shape
        for each in reversed(done)
        for shape in [each.winner, *sorted(each.tflops, key=each.tflops.__getitem__)[::-1][:3]]
    ]
    known = [(m, k, n) for m, k, n in map(_dims, dict.fromkeys(published + leaders))][:_KNOWN_SEEDS]
    if gpu is None:  # A CPU's best tend to be those that fit in its caches.
        return known + list(product(axis[:2], axis[:2], axis[:2]))
    return known + (search.full_waves(axis, gpu.sm_count) if gpu.sm_count else [])


class Reader:
    def __init__(self, bench: Bench, placement: Placement, dtype: str) -> None:
        self._bench, self._placement, self._dtype = bench, placement, dtype
        self._best = 0.0

    def tflops_if_brief(self, shape: Shape) -> float:
        least_s = 2 * math.prod(shape) / 1e12 / self._best if self._best else 0.0
        return self.tflops(shape) if least_s <= self._bench.scale.longest_call_s else 0.0

    def tflops(self, shape: Shape) -> float:
        """0 for a shape that does not fit."""
        work, seconds = 2 * math.prod(shape) / 1e12, self._bench.scale.reading_s
        problem = ["matmul", shape, self._dtype, {}]
        request = Message("try_shape", {"problem": problem, "seconds": seconds})
        try:
            rate: float = work / self._bench.workers.on(self._placement, request, seconds)["call_s"]
        except Failure as failure:
            if failure.status == "out_of_memory":
                return 0.0
            raise
        self._best = max(self._best, rate)
        return rate
