"""The points of `jido load`, its capacity, and a case for each point."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from jido.analysis import load_requests as figures
from jido.analysis.derive.load_notices import notices
from jido.analysis.load_requests import Requests
from jido.schema.load import Answers, Footing, LoadPoint, LoadSettings, LoadTest, RequestLog
from jido.schema.result import Case, Metric, Result

SATURATED = 0.9
"""Of the best throughput."""
BUSY_CLIENT = 0.9
"""Of a core."""
LEAST_SURE_S = 1.0
"""However many requests a fast server answers in less, they show only one moment."""

_RESOLUTION = 0.05
_PRECISION, _LEAST_SETTLED_S = 0.05, 5.0
_SAFE_STRAIN, _LONGEST_WATCH_S = 0.7, 20.0
_LEAST_LAG_S, _LAG_SHARE = 0.02, 1 / 3
_UNITS = {
    "tokens_per_s": "tokens/s",
    "requests_per_s": "requests/s",
    **dict.fromkeys(("ttft_p50_s", "ttft_p99_s", "tpot_p50_s", "tpot_p99_s"), "s"),
    "met_share": "share",
}
_AMOUNTS = {"tokens_per_s": figures.output_tokens, "requests_per_s": figures.successes}
_TIME_BINS = (4, 8)

Figure = Callable[[Requests], float | None]


def derive_load(result: Result, load: LoadTest) -> None:
    asked = result.settings.load or LoadSettings()
    load.points.sort(key=lambda point: point.level)
    load.answers = _answers(load)
    for point in load.points:
        derive_point(point, asked)
        if point.wrong and load.answers == "wrong":
            point.within_limits, point.decided = False, True
    saturation = _saturation(load.points)
    wrong = min((p.level for p in load.points if _is_wrong(p, load)), default=math.inf)
    # A few probes can all be right at a level above one that corrupts answers.
    good = [point for point in load.points if point.within_limits and point.level < wrong]
    capacity = good[-1] if good else None
    load.footing = _footing(capacity, load.points) if capacity else None
    if asked.searches and not asked.has_limits and saturation and saturation in good:
        capacity = saturation
        load.footing = "provisional" if unsettled_around_knee(load.points) else "established"
    probed = max((point.level for point in load.points if point.probes > point.excused), default=0)
    if load.answers == "right" and capacity and probed < capacity.level:
        load.answers = "unchecked"
    load.capacity, load.saturation = (
        point and point.model_copy(update={"log": None}) for point in (capacity, saturation)
    )
    load.notices = list(notices(load, asked))
    result.results = [_case(point, load, asked) for point in load.points]


def derive_point(point: LoadPoint, asked: LoadSettings) -> None:
    own = figures.counted(point, asked)
    users, done = figures.in_flight(point, own), own[own.ok]
    point.requests, point.failed = len(own), int(own.failed.sum())
    point.failures = dict(Counter(own.outcome[own.failed].tolist()).most_common())
    point.prompt_tokens, point.cached_tokens, point.new_tokens = map(
        figures.mean, (done.prompt_tokens, done.cached_tokens, done.tokens)
    )
    point.ci95 = {}

    def state(name: str, figure: Figure, least: int = 5) -> None:
        setattr(point, name, value := figure(own))
        ways = [list(map(figure, parts)) for parts in figures.batches(own, users, least)]
        if name == "met_share" and value is not None:
            span = figures.share_interval(value, len(own), ways)
        else:
            span = figures.interval(value, ways)
        point.ci95.update({name: span} if span else {})

    for time in ("ttft", "tpot"):
        state(f"{time}_p50_s", partial(_percentile, f"{time}_s", 50))
        state(f"{time}_p99_s", partial(_percentile, f"{time}_s", 99), least=100)
    state("met_share", lambda part: figures.mean((figures.strain(part, asked) <= 1) * 1.0))
    point.keeps_up = True
    if point.concurrency:
        for name, amount in _AMOUNTS.items():
            state(name, partial(figures.closed_rate, users=users, amount=amount))
    else:
        _derive_open_loop(point, len(own) >= 4 * max(users, 5))
    held_s = point.to_s - point.from_s
    # In a brief level the 99th percentile is one hiccup, so there it must be a larger one.
    least_lag_s = _LEAST_LAG_S * (5 if held_s < 5 else 1)
    most_lag_s = max(least_lag_s, _LAG_SHARE * (point.ttft_p99_s or 0))
    point.client_limited = bool(point.requests) and (
        point.client_cpu_share > BUSY_CLIENT or point.client_lag_p99_s > most_lag_s
    )
    sure = figures.meets(own, asked, users, sure=True)
    point.decided = sure is not None and held_s >= (_watch_s(own, asked) if sure else LEAST_SURE_S)
    point.within_limits = figures.meets(own, asked, users, sure=False)
    if point.met_share is not None and point.met_share < 1 - figures.MAY_MISS - 1e-9:
        point.within_limits = False
    if not point.keeps_up:
        point.within_limits, point.decided = False, True


def _watch_s(requests: Requests, asked: LoadSettings) -> float:
    """A machine's speed wanders over seconds, so a level near its limit must be seen to last."""
    nearness = (figures.usual_strain(requests, asked) - _SAFE_STRAIN) / (0.95 - _SAFE_STRAIN)
    return max(_LONGEST_WATCH_S * min(nearness, 1), LEAST_SURE_S)


def _percentile(column: str, percent: float, requests: Requests) -> float | None:
    return figures.percentile(getattr(requests, column)[~requests.failed], percent)


def _derive_open_loop(point: LoadPoint, has_interval: bool) -> None:
    """Throughput is what ended in the time that counts, whenever it began."""
    every = figures.read_log(point.log or RequestLog())
    ends = np.where(every.is_open, math.inf, every.due_s + every.end_s)

    def rates(amount: Figure, parts: int) -> list[float | None]:
        edges = np.linspace(point.from_s, point.to_s, parts + 1).tolist()
        totals = (amount(every[(ends > edges[n]) & (ends <= edges[n + 1])]) for n in range(parts))
        seconds = edges[1] - edges[0]
        return [total / seconds if total is not None and seconds > 0 else None for total in totals]

    for name, amount in _AMOUNTS.items():
        setattr(point, name, value := rates(amount, 1)[0])
        span = figures.interval(value, [rates(amount, parts) for parts in _TIME_BINS])
        point.ci95.update({name: span} if span and has_interval else {})
    # A queue that only swings, or is still settling, does not grow through both halves.
    moments = np.linspace(point.from_s, point.to_s, 3)
    growth = np.diff([((every.due_s <= at) & (ends > at)).sum() for at in moments])
    arrived = int((every.due_s >= point.from_s).sum())
    large = growth.sum() > max(0.05 * arrived, 2 * math.sqrt(arrived), 4)
    point.keeps_up = not (large and growth.min() > 0.15 * growth.sum())


def _answers(load: LoadTest) -> Answers:
    """Batching can tip a weak model over on one probe, so one is only a suspicion."""
    probes, wrong, excused = (
        sum(getattr(point, name) for point in load.points)
        for name in ("probes", "wrong", "excused")
    )
    if wrong:
        return "wrong" if wrong > max(1, 2 * excused) else "suspect"
    return "right" if load.server.passes_probes and probes > 2 * excused else "unchecked"


def _is_wrong(point: LoadPoint, load: LoadTest) -> bool:
    return load.answers == "wrong" and point.wrong > 0


def adjacent(low: float, high: float) -> bool:
    """No level between them would change the answer enough to be worth measuring."""
    return high - low <= max(1, _RESOLUTION * low)


def _footing(capacity: LoadPoint, points: Sequence[LoadPoint]) -> Footing:
    if not capacity.decided:
        return "provisional"
    above = next((point for point in points if point.level > capacity.level), None)
    if not (above and above.decided and not above.client_limited):
        return "at_least"
    near = above.level <= 1.1 * capacity.level
    near |= bool(capacity.concurrency) and adjacent(capacity.level, above.level)
    return "established" if near else "at_least"


def throughput(point: LoadPoint) -> float:
    """Requests stand in where the server counts no tokens."""
    return point.tokens_per_s or point.requests_per_s or 0.0


def knee(points: Sequence[LoadPoint]) -> LoadPoint | None:
    """The lowest point that has nearly the best throughput."""
    known = [point for point in points if point.within_limits is not None and throughput(point)]
    best = max(map(throughput, known), default=0)
    return next((point for point in known if throughput(point) >= SATURATED * best), None)


def _beyond(found: LoadPoint, points: Sequence[LoadPoint]) -> LoadPoint | None:
    """The first point with half as much load again, which shows that the server gives no more."""
    sound = (p for p in points if p.within_limits is not None and not p.client_limited)
    return next((point for point in sound if point.level >= 1.5 * found.level), None)


def _saturation(points: Sequence[LoadPoint]) -> LoadPoint | None:
    found = knee(points)
    return found if found and _beyond(found, points) else None


def is_settled(point: LoadPoint) -> bool:
    """Whether a level was held until it was decided and, unless it fails, its throughput known."""
    span = point.ci95.get("tokens_per_s") or point.ci95.get("requests_per_s")
    precise = not throughput(point) or (span is not None and span[1] / span[0] < 1 + 2 * _PRECISION)
    least_s = _LEAST_SETTLED_S if point.keeps_up else max(_LEAST_SETTLED_S, 2 * point.from_s)
    lasted = point.to_s - point.from_s >= least_s
    return lasted and point.decided and (precise or point.within_limits is False)


def unsettled_around_knee(points: Sequence[LoadPoint]) -> list[LoadPoint]:
    """The points that the saturation rests on and that had only a glance. `points` are in order."""
    if (found := _saturation(points)) is None:
        return []
    best = max((point for point in points if point.within_limits is not None), key=throughput)
    below = [point for point in points if point.level < found.level][-1:]
    return [x for x in (found, best, _beyond(found, points), *below) if x and not is_settled(x)]


def _case(point: LoadPoint, load: LoadTest, asked: LoadSettings) -> Case:
    """So that tables, filters and histories know of it. It names no device, and credits none."""
    level = ("users", point.concurrency) if point.concurrency else ("rate", point.rate)
    backend = "server" if load.server.is_local else "remote"
    values = {name: getattr(point, name) for name in _UNITS}
    wrong = _is_wrong(point, load)
    return Case(
        case_id=f"load/{level[0]}={point.level:g}/{backend}",
        op="load",
        shape=None,
        params={
            "model": load.server.model or "",
            level[0]: level[1],
            "new_tokens": asked.new_tokens,
            "requests": point.requests,
            "failed": point.failed,
            "within_limits": point.within_limits,
        },
        dtype=None,
        backend=backend,
        status="incorrect" if wrong else "ok" if point.requests else "skipped",
        reason=f"{point.wrong} of {point.probes} probes went wrong under load" if wrong else None,
        metrics=[
            Metric(name=name, value=value, unit=_UNITS[name], higher_is_better=_UNITS[name] != "s")
            for name, value in values.items()
            if value is not None
        ],
    )
