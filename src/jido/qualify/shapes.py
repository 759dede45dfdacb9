"""Find a device's fastest matmul shape: rank many while it is rested, and choose among a few hot.

A GPU at its power cap has a clock that follows what ran before, so a brief reading there can be
16% off. Rested, its readings repeat to 0.2%, but the best rested shape is not the best hot one.
"""

import math
from collections.abc import Mapping, Sequence
from itertools import product
from time import perf_counter

from jido.analysis import search
from jido.analysis.expected import model_facts
from jido.analysis.search import Shape
from jido.dtypes import DTYPES
from jido.harness.placement import Placement
from jido.harness.process import Failure
from jido.qualify.bench import Bench
from jido.qualify.scale import Scale
from jido.schema.qualification import Search
from jido.wire import Message

_LATER_SHARE = 1 / 3
"""Of a full search's time, shapes and leaders, for one that starts from what another found."""

_REST = 2.0
"""How many times as long as a call the GPU idles after it. On an H100, once was enough."""

_KNOWN_SEEDS = 12
# Drawing a shape's operands and preparing its timer.
_SET_UP_S = 0.05


def _shape(text: str) -> Shape:
    m, k, n = map(int, text.split("x"))
    return m, k, n


def _text(shape: Shape) -> str:
    return "x".join(map(str, shape))


def _stored(rates: Mapping[Shape, float]) -> dict[str, float]:
    return {_text(shape): float(f"{rate:.4g}") for shape, rate in rates.items() if rate}


def model_of(placement: Placement) -> str:
    """GPUs for which this is the same share their searches."""
    gpu = placement.device
    return f"{gpu.name}, {gpu.sm_count or 'unknown'} SMs" if gpu else "cpu"


def searches_alike(dtype: str, other: str) -> bool:
    """The first of such dtypes searches in full. The others start from what it found."""
    return DTYPES[dtype].scaled == DTYPES[other].scaled


def _published(placement: Placement, dtype: str) -> list[str]:
    facts = model_facts(placement.device) if placement.device else {}
    return list(facts.get(f"{DTYPES[dtype].family}_shapes") or facts.get("shapes", []))


def planned_s(scale: Scale, placement: Placement, dtype: str, in_full: bool) -> float:
    share, known = (1.0, len(_published(placement, dtype))) if in_full else (_LATER_SHARE, 1)
    finalists = known + math.ceil(share * scale.leaders)
    return share * scale.search_s + finalists * (_SET_UP_S + scale.heat_s + scale.hot_reading_s)


def shared_search(bench: Bench, placement: Placement, dtype: str) -> Search:
    done = [each for each in bench.result.qualified.searches if each.model == model_of(placement)]
    if found := next((each for each in done if each.dtype == dtype), None):
        return found
    # The published shapes are for bf16 and e4m3. A later dtype inherits whichever shape won there.
    inherited = [each.winner for each in done if searches_alike(each.dtype, dtype)][:1]
    share, known = (_LATER_SHARE, inherited) if inherited else (1.0, _published(placement, dtype))
    scale, reader = bench.scale, Reader(bench, placement, dtype)
    ends_s = perf_counter() + share * scale.search_s
    rested = search.explore(
        scale.axis,
        _seeds(placement, scale.axis, dtype, done),
        math.ceil(share * scale.shapes),
        reader.rested_if_brief,
        lambda: perf_counter() > ends_s,
    )
    finalists = [*map(_shape, known), *search.leaders(rested, math.ceil(share * scale.leaders))]
    hot = {shape: reader.hot(shape) for shape in dict.fromkeys(finalists)}
    if not any(hot.values()):
        raise Failure("out_of_memory", "no shape fits in the device's free memory")
    found = Search(
        model=model_of(placement),
        dtype=dtype,
        device=placement.id,
        tflops=_stored(rested),
        hot_tflops=_stored(hot),
        winner=_text(max(hot, key=hot.__getitem__)),
    )
    bench.result.qualified.searches.append(found)
    return found


def _seeds(placement: Placement, axis: range, dtype: str, done: Sequence[Search]) -> list[Shape]:
    gpu = placement.device
    leaders = [
        shape
        for each in reversed(done)
        for shape in [each.winner, *sorted(each.tflops, key=each.tflops.__getitem__)[::-1][:3]]
    ]
    known = list(map(_shape, dict.fromkeys(_published(placement, dtype) + leaders)))[:_KNOWN_SEEDS]
    if gpu is None:  # A CPU's best tend to be those that fit in its caches.
        return known + list(product(axis[:2], axis[:2], axis[:2]))
    return known + (search.full_waves(axis, gpu.sm_count) if gpu.sm_count else [])


class Reader:
    """Gives a shape's TFLOPS, or 0 if it does not fit."""

    def __init__(self, bench: Bench, placement: Placement, dtype: str) -> None:
        self._bench, self._placement, self._dtype = bench, placement, dtype
        self._best = 0.0

    def rested_if_brief(self, shape: Shape) -> float:
        least_s = 2 * math.prod(shape) / 1e12 / self._best if self._best else 0.0
        return self.rested(shape) if least_s <= self._bench.scale.longest_call_s else 0.0

    def rested(self, shape: Shape) -> float:
        return self._read(shape, seconds=self._bench.scale.reading_s, rest=_REST)

    def hot(self, shape: Shape) -> float:
        scale = self._bench.scale
        return self._read(shape, seconds=scale.hot_reading_s, heat_s=scale.heat_s)

    def _read(self, shape: Shape, **pace: float) -> float:
        request = Message("try_shape", {"problem": ["matmul", shape, self._dtype, {}], **pace})
        try:
            call_s: float = self._bench.ask(self._placement, request)["call_s"]
        except Failure as failure:
            if failure.status == "out_of_memory":
                return 0.0
            raise
        rate = 2 * math.prod(shape) / 1e12 / call_s
        self._best = max(self._best, rate)
        return rate
