"""The report of `jido load`: one sentence, the points, and latency against throughput."""

import math
from collections.abc import Iterator, Sequence

from jido.analysis.derive.load import knee, throughput, unsettled_around_knee
from jido.analysis.derive.load_notices import one_user_tokens_per_s
from jido.report import units
from jido.report.chart import Axis, Plot, Point, Series
from jido.report.document import Block, Cell, Document, Fact, Facts, Note, Section, Table, Tone
from jido.report.documents import parts
from jido.schema.load import LoadPoint, LoadSettings, LoadTest
from jido.schema.result import Result

_NAMES = {"ttft": "time to the first token", "tpot": "time per token"}
_LEAST_FOR_P99 = 100
_BAD = ("wrong_answers", "failed_requests")


def _limit(seconds: float) -> str:
    return f"{seconds:.4g} s" if seconds >= 1 else f"{seconds * 1e3:.4g} ms"


def _limits(asked: LoadSettings) -> str:
    said = [
        asked.max_ttft_s and f"{_limit(asked.max_ttft_s)} to the first token",
        asked.max_tpot_s and f"{_limit(asked.max_tpot_s)} a token",
    ]
    return " and ".join(str(each) for each in said if each)


def _percent(share: float) -> str:
    """Rounded up, so that a miss never reads as the 5% that is allowed."""
    return f"{math.ceil(round(100 * share, 6))}%"


def _what_fails(point: LoadPoint, load: LoadTest, asked: LoadSettings) -> str:
    if point.wrong and load.answers == "wrong":
        return "answers go wrong"
    missed = 1 - (point.met_share or 0)
    if not point.keeps_up and missed <= 0.05:
        return "it falls behind"
    if point.failed and point.failed >= round(missed * point.requests):
        return f"{_percent(missed)} of the requests fail"
    them = "them" if asked.max_ttft_s and asked.max_tpot_s else "it"
    return f"{_percent(missed)} of the requests {'fail or ' * bool(point.failed)}miss {them}"


def _throughput(point: LoadPoint) -> str:
    unit = "tokens/s" if point.tokens_per_s else "requests/s"
    return f"{units.three_digits(throughput(point))} {unit}"


def sentence(result: Result) -> str:
    load, said = result.load, _capacity_sentence(result)
    if load and load.capacity and load.answers in ("suspect", "unchecked"):
        return f"{said} Its answers under load are {load.answers}."
    return said


def _capacity_sentence(result: Result) -> str:
    load, asked = result.load, result.settings.load or LoadSettings()
    judged = [point for point in load.points if point.within_limits is not None] if load else []
    if not (load and judged):
        return "Too few requests finished to say what the server can take."
    within = f" within {_limits(asked)}" if asked.has_limits else ""
    if (best := load.capacity) is None:
        low = next((point for point in judged if not point.within_limits), judged[0])
        lead = "Serves no " if low.decided else "May serve no "
        lead += "user" if low.concurrency == 1 else "load that was tried"
        return f"{lead}{within}; at {low.name}, {_what_fails(low, load, asked)}."
    above = next((point for point in judged if point.level > best.level), None)
    fails = above and not above.within_limits and _what_fails(above, load, asked)
    then = f"; at {above.level:,g}, {fails}" if above and fails else ""
    if not asked.has_limits:
        if (full := load.saturation) and full.level <= best.level:
            stops = "may stop" if unsettled_around_knee(load.points) else "stops"
            return f"Throughput {stops} rising at {full.name}, with {_throughput(full)}{then}."
        if judged[1:] and not then and (top := knee(judged)) and top.level == best.level:
            return f"Throughput still rises at {best.name}, with {_throughput(best)}."
        return f"Gives {_throughput(best)} at {best.name}{then}."
    if load.footing == "provisional":
        few = units.count(best.requests, "request")
        return f"May serve {best.name}{within}, but {few} cannot settle that{then}."
    if load.footing == "established":
        return f"Serves {best.name}{within}{then}."
    return f"Serves at least {best.name}{within}{then or '; no higher load was judged'}."


def _capacity_tone(load: LoadTest) -> Tone:
    if load.answers in ("suspect", "unchecked"):
        return "warn"
    return "good" if load.footing == "established" else ""


def opening(result: Result) -> Note:
    load = result.load
    if not (load and load.capacity) or load.answers == "wrong":
        return Note(sentence(result), "bad")
    return Note(sentence(result), _capacity_tone(load))


def document(result: Result, load: LoadTest, brief: bool) -> Document:
    """The sentence is its title, so that it comes first in every format."""
    asked = result.settings.load or LoadSettings()
    notes = [
        Note(each.message, "bad" if each.code in _BAD else "warn", each.code.replace("_", " "))
        for each in load.notices
    ]
    if not result.complete:
        hint = "jido load --resume FILE measures the rest."
        notes.insert(0, Note("Levels may be missing.", "warn", "unfinished", hint))
    plots = list(latency_charts(result))
    sections = [
        Section("", notes),
        Section("", _points(load, asked)),
        parts.plot_section("", plots[:1] if brief else plots, len(_NAMES)),
        Section("", [Facts(list(_facts(load, asked)))]),
    ]
    if not brief and load.server.is_local:
        sections.append(parts.machine_section(result))
    server = load.server
    where = f"on {parts.identity(result)}" if server.is_local else "another host"
    about = units.joined(server.model, server.engine, f"at {server.host}", where)
    subtitle = f"{about} · {units.moment(result.created_at)} UTC"
    return Document(sentence(result), subtitle, parts.present(sections))


def _figure(point: LoadPoint, name: str) -> str:
    if (value := getattr(point, name)) is None:
        return units.MISSING
    is_time = name.startswith(tuple(_NAMES))
    return units.duration(value) if is_time else units.three_digits(value)


def _margin(point: LoadPoint, name: str) -> str:
    value, span = getattr(point, name), point.ci95.get(name)
    return units.margin(value, span) if value and span else ""


def _points(load: LoadTest, asked: LoadSettings) -> list[Block]:
    def row(point: LoadPoint) -> list[Cell | str]:
        chosen = load.capacity is not None and point.level == load.capacity.level
        tone: Tone = (
            "bad" if point.within_limits is False else _capacity_tone(load) if chosen else ""
        )
        met = point.met_share
        few = "*" * (point.requests < _LEAST_FOR_P99)
        tails = {
            time: _figure(point, f"{time}_p99_s")
            + few * (getattr(point, f"{time}_p99_s") is not None)
            for time in _NAMES
        }
        return [
            Cell(f"{point.level:,g}", tone),
            f"{point.requests:,}",
            Cell(f"{point.failed:,}", "bad") if point.failed else "",
            _figure(point, "requests_per_s"),
            *(_figure(point, "tokens_per_s"), _margin(point, "tokens_per_s")),
            *(_figure(point, "ttft_p50_s"), _margin(point, "ttft_p50_s"), tails["ttft"]),
            *(_figure(point, "tpot_p50_s"), _margin(point, "tpot_p50_s"), tails["tpot"]),
            Cell(f"{math.floor(round(100 * met, 6))}%{'?' * (not point.decided)}", tone)
            if met is not None and (asked.has_limits or point.failed)
            else "",
        ]

    header = ["rate" if asked.rate else "users", "requests", "failed", "req/s", "tokens/s", "±"]
    header += ["TTFT", "±", "p99", "TPOT", "±", "p99", "met"]
    rows = list(map(row, load.points))
    table = Table(header, rows, ">" * len(header), [10, 3, 7, 11, 5, 1]).without_empty_columns()
    key = units.words(
        "TTFT is the median time to the first token, and TPOT that per later token.",
        any(point.ci95 for point in load.points) and "± is a 95% interval.",
        any(point.requests < _LEAST_FOR_P99 for point in load.points)
        and f"* is nearly the slowest of under {_LEAST_FOR_P99} requests.",
        asked.has_limits
        and not all(point.decided for point in load.points)
        and "? marks a level that was not held until it was sure.",
    )
    return [table, Note(key, "dim")] if rows else []


def _mean(points: Sequence[LoadPoint], name: str) -> float | None:
    known = [(getattr(p, name), p.requests) for p in points if getattr(p, name) is not None]
    total = sum(requests for _, requests in known)
    return sum(value * requests for value, requests in known) / total if total else None


def _facts(load: LoadTest, asked: LoadSettings) -> Iterator[Fact]:
    prompt, cached, new = (_mean(load.points, f"{x}_tokens") for x in ("prompt", "cached", "new"))
    if prompt is not None and new is not None:
        reused = "it reports no cache" if cached is None else f"{cached:,.0f} from its cache"
        counts = f"{prompt:,.0f} in a prompt ({reused}), and {new:,.0f} in a reply"
        yield "Tokens", f"The server counted {counts}."
    probes = sum(point.probes - point.excused for point in load.points)
    if load.answers == "right":
        yield "Answers", f"Right in {probes:,} of {units.count(probes, 'probe')} under load."
    else:
        yield "Answers", Cell(load.answers, "bad" if load.answers == "wrong" else "warn")
    if (expected := load.expected) and (rate := one_user_tokens_per_s(load)):
        form = f"{expected.quantization} on {', '.join(expected.devices)}"
        text = f"{units.three_digits(rate)} tokens/s. jido recommend expects "
        text += f"{units.extent(expected.range)} of {form}. "
        if limit := expected.limit_tokens_per_s:
            text += f"That is {units.share(rate / limit)} of the memory's limit, "
            text += f"{units.three_digits(limit)}."
        else:
            text += "The memory's limit is unknown: jido run has not measured its bandwidth here, "
            text += "or the model fits in the CPU's cache."
        yield "One user", text


def latency_charts(result: Result) -> Iterator[Plot]:
    """That of the time per token comes first where only it has a limit."""
    load, asked = result.load, result.settings.load or LoadSettings()
    points = [point for point in load.points if throughput(point)] if load else []
    limits = {"ttft": asked.max_ttft_s, "tpot": asked.max_tpot_s}
    for time in sorted(_NAMES, key=lambda time: not limits[time]):
        shown = [point for point in points if getattr(point, f"{time}_p50_s")]
        if len(shown) < 2:
            continue
        series = [
            Series(label, [_point(each, f"{time}_{name}_s") for each in shown], hue)
            for hue, (label, name) in enumerate({"median": "p50", "p99": "p99"}.items())
        ]
        if limit := limits[time]:
            ends = (pick(map(throughput, shown)) for pick in (min, max))
            series.append(Series("the limit", [Point(x, limit * 1e3) for x in ends], 2, "line"))
        x = Axis("tokens/s" if shown[0].tokens_per_s else "requests/s", from_zero=True)
        title = f"{_NAMES[time].capitalize()} against throughput"
        yield Plot(title, x, Axis("ms", log=True), series, "Down and to the right is better.")


def _point(point: LoadPoint, name: str) -> Point:
    seconds, span = getattr(point, name), point.ci95.get(name)
    interval = (span[0] * 1e3, span[1] * 1e3) if span else None
    return Point(throughput(point), seconds and seconds * 1e3, interval, point.name)
