"""Compare two results of `jido load`: their capacities, and the levels that both have held."""

import math
from collections.abc import Iterator

from jido.analysis import stats
from jido.analysis.comparison.differences import differences
from jido.schema.comparison import CapacityChange, ComparedCase, Comparison, Unpaired
from jido.schema.load import LoadPoint, LoadSettings, LoadTest
from jido.schema.result import Result, Verdict, resolution_of

_FIGURES = {"ttft_p50_s": "TTFT", "tpot_p50_s": "TPOT", "requests_per_s": "time_per_request"}
_DRIFT = 0.03
_LEAST_CAPACITY_GAP = 0.1
_REMEDY = "Give both runs the same --concurrency, and a larger --budget."


def compare_load_tests(a: Result, b: Result, threshold: float) -> Comparison:
    assert a.load
    assert b.load
    asked = [side.settings.load or LoadSettings() for side in (a, b)]
    local = a.load.server.is_local and b.load.server.is_local
    found = Comparison(
        threshold=threshold,
        same_host=a.machine.same_host(b.machine) if local else _same_server(a.load, b.load),
        differences=differences(a, b),
    )
    if asked[0].workload != asked[1].workload:
        return found
    found.changed = list(_gone_wrong(a.load, b))
    pairs = list(_pairs(a.load, b.load))
    found.cases = [_compared(*pair, threshold, len(pairs)) for pair in pairs]
    found.resolution = resolution_of(found.cases)
    if len({(each.max_ttft_s, each.max_tpot_s, bool(each.rate)) for each in asked}) == 1:
        found.capacity = _capacities(a.load, b.load, threshold)
    return found


def _same_server(a: LoadTest, b: LoadTest) -> bool:
    hosts = {(each.server.is_local, each.server.host) for each in (a, b)}
    return len(hosts) == 1 and a.server.host != "removed"


def _gone_wrong(before: LoadTest, result: Result) -> Iterator[Unpaired]:
    """The levels with wrong answers, and those whose requests fail where they did not before."""
    assert result.load
    sound = {(x.concurrency, x.rate) for x in before.points if x.requests and not x.is_failing}
    for case, point in zip(result.results, result.load.points, strict=False):
        named = case.model_dump(include={"case_id", "op", "shape", "dtype", "backend", "reason"})
        if case.failed:
            yield Unpaired(
                **named, status_a=None, status_b=case.status, regression=True, disqualified="B"
            )
        elif point.is_failing and (point.concurrency, point.rate) in sound:
            named["reason"] = f"at {point.name}, {point.failed} of {point.requests} requests failed"
            yield Unpaired(**named, status_a="ok", status_b="crashed", regression=True)


def _pairs(a: LoadTest, b: LoadTest) -> Iterator[tuple[str, LoadPoint, LoadPoint]]:
    """A level at which a search only glanced has no interval, and so nothing to compare."""
    before = {(point.concurrency, point.rate): point for point in a.points}
    for new in b.points:
        old = before.get((new.concurrency, new.rate))
        for name in _FIGURES if old else ():
            assert old
            # At a fixed rate, the throughput is only that of the arrivals.
            offered = name == "requests_per_s" and new.rate
            if not offered and all(getattr(p, name) and name in p.ci95 for p in (old, new)):
                yield name, old, new


def _time(point: LoadPoint, name: str) -> stats.Estimate:
    value, (low, high) = getattr(point, name), point.ci95[name]
    seconds = 1 / value if name == "requests_per_s" else value
    return stats.Estimate(math.log(seconds), math.log(high / low) / 2, 1)


def _compared(
    name: str, old: LoadPoint, new: LoadPoint, threshold: float, comparisons: int
) -> ComparedCase:
    before, after = _time(old, name), _time(new, name)
    slowdown = stats.ratio_of(after, before, _DRIFT)
    ruling = stats.ruling(slowdown, threshold, comparisons, _REMEDY)
    why = None
    if old.client_limited or new.client_limited:
        why = "the client was a limit. Give jido a core of its own."
    elif name != "requests_per_s" and (old.is_failing or new.is_failing):
        why = "the times leave out the requests that failed."
    if why:
        ruling.verdict, ruling.resolution, ruling.why = "inconclusive", None, why
    level = {"users": new.concurrency} if new.concurrency else {"rate": new.rate}
    return ComparedCase(
        case_id=f"load/{next(iter(level))}={new.level:g}/{_FIGURES[name]}",
        op=_FIGURES[name],
        shape=None,
        params=dict(level),
        dtype=None,
        backend="server",
        **vars(ruling),
        time_a_s=before.value,
        time_b_s=after.value,
        ratio=slowdown.value,
        ci95=slowdown.interval,
    )


def _bounds(load: LoadTest) -> tuple[float, float]:
    """What the capacity was shown to be at least, and at most."""
    best = load.capacity
    if best and load.footing == "established":
        return best.level, best.level
    sure = [point for point in load.points if point.decided]
    low = max(
        (p.level for p in sure if best and p.within_limits and p.level <= best.level), default=0
    )
    failing = (p for p in sure if p.within_limits is False and not p.client_limited)
    highs = (p.level - bool(p.concurrency) for p in failing if p.level > low)
    return low, min(highs, default=math.inf)


def _capacities(a: LoadTest, b: LoadTest, threshold: float) -> CapacityChange | None:
    """A search is right to one user or a tenth, so a smaller gap is none."""
    (a_low, a_high), (b_low, b_high) = _bounds(a), _bounds(b)
    share = max(_LEAST_CAPACITY_GAP, threshold)
    by_users = any(point.concurrency for point in a.points)

    def beyond(high: float, low: float) -> bool:
        return high - low > max(by_users and low > 0, share * high) or high == math.inf

    verdict: Verdict
    if beyond(a_low, b_high):
        verdict = "slower"
    elif beyond(b_low, a_high):
        verdict = "faster"
    elif not (beyond(a_high, b_low) or beyond(b_high, a_low)):
        verdict = "same"
    else:
        return None
    names = [side.capacity.name if side.capacity else "no load" for side in (a, b)]
    resolution = max(share, by_users / max(a_low, 1))
    return CapacityChange(verdict=verdict, resolution=resolution, a=names[0], b=names[1])
