"""Results in Prometheus's text format, for node_exporter's textfile collector.

Labels hold nothing that changes from run to run, so that each figure stays one series. Samples
have no timestamps, which the collector refuses.
"""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, get_args

from jido.analysis.disqualification import counted_status
from jido.analysis.filters import EVERYTHING, Filter
from jido.analysis.health.node_checks import Node
from jido.analysis.shares import of_binding_limit
from jido.report import scorecard, units
from jido.schema.qualification import Grade
from jido.schema.result import Case, Result

OPENING = "# HELP jido_"

_HELP = {
    "result_readable": "1 if the results could be read.",
    "result_timestamp_seconds": "When the measurement began.",
    "result_duration_seconds": "How long the measurement took.",
    "result_complete": "1 if the measurement was finished.",
    "healthy": "1 only if every check was made and none found anything.",
    "health": "1 for the health verdict, and 0 for the others.",
    "findings": "How many findings health has of this kind.",
    "grade": "1 for the node's grade, and 0 for the others.",
    "score": "The node's score, where 100 equals the reference.",
    "gpu_peak_temperature_celsius": "The GPU's highest temperature in the run.",
    "gpu_peak_power_watts": "The GPU's highest power in the run.",
    "gpu_power_limit_watts": "The GPU's power limit.",
    "load_capacity": "The most users, or requests a second, that a server took within its limits.",
    "cases": "How many cases have this status.",
    "case_ok": "1 if the case ran and counts as right.",
    "case_seconds": "The median time of one call.",
    "case_flops_per_second": "The case's rate of arithmetic.",
    "case_peak_ratio": "The case's share of the hardware's limit.",
    "case_peak_memory_bytes": "The most memory that the case held.",
    "case_bytes_per_second": "One of the case's bandwidths.",
    "case_tokens_per_second": "One of the case's rates of tokens.",
    "case_metric": "Another of the case's figures, in the unit that its label names.",
}
_BY_UNIT = {"GB/s": ("case_bytes_per_second", 1e9), "tokens/s": ("case_tokens_per_second", 1.0)}
_VERDICTS = ("pass", "warn", "fail", "unknown")
_ESCAPES = str.maketrans({"\\": r"\\", '"': r"\""})


class Gauge(NamedTuple):
    name: str
    value: float | None
    """None is left out. It is never written as 0."""
    labels: Mapping[str, str | None] = {}


def _verdict_gauges(verdict: str) -> Iterator[Gauge]:
    yield Gauge("healthy", verdict == "pass")
    yield from (Gauge("health", each == verdict, {"verdict": each}) for each in _VERDICTS)


def _node_gauges(result: Result) -> Iterator[Gauge]:
    qualification = result.qualified
    health, scores = qualification.health, qualification.scores
    known = health and (result.complete or health.verdict == "fail")
    yield from _verdict_gauges(health.verdict if health and known else "unknown")
    fields = ("code", "outcome", "device", "cause")
    kinds = Counter(
        tuple(getattr(f, x) for x in fields) for f in (health.findings if health else [])
    )
    for kind, count in kinds.items():
        yield Gauge("findings", count, dict(zip(fields, kind, strict=True)))
    if scores.profile and scores.grade:
        profile = {"profile": scores.profile.name}
        for grade in get_args(Grade):
            yield Gauge("grade", grade == scores.grade, {"grade": grade, **profile})
        for name, value in scorecard.indices(scores).items():
            yield Gauge("score", value, {"index": name, **profile})
    for gpu in Node.of(result).gpus:
        heat, power = scorecard.peaks(qualification, gpu.id)
        yield Gauge("gpu_peak_temperature_celsius", heat, {"device": gpu.id})
        yield Gauge("gpu_peak_power_watts", power, {"device": gpu.id})
        yield Gauge("gpu_power_limit_watts", gpu.power_limit_w, {"device": gpu.id})


def _case_gauges(case: Case, result: Result) -> Iterator[Gauge]:
    op = str(case.params.get("benchmark") or case.op)
    labels = {"case": case.case_id, "op": op, "dtype": case.dtype, "backend": case.label}
    labels["device"], status = case.device, counted_status(case, result)
    yield Gauge("case_ok", status == "ok", labels)
    if status not in ("ok", "unchecked"):
        return
    share = of_binding_limit(case, result.machine)
    yield Gauge("case_seconds", case.timing.median_s if case.timing else None, labels)
    yield Gauge("case_flops_per_second", case.tflops and case.tflops * 1e12, labels)
    yield Gauge("case_peak_ratio", share and share / 100, labels)
    yield Gauge("case_peak_memory_bytes", case.peak_memory_bytes, labels)
    for metric in case.metrics:
        name, factor = _BY_UNIT.get(metric.unit, ("case_metric", 1.0))
        named = {"metric": metric.name, "unit": None if metric.unit in _BY_UNIT else metric.unit}
        yield Gauge(name, metric.value * factor, {**labels, **named})


def _result_gauges(result: Result, only: Filter) -> Iterator[Gauge]:
    yield Gauge("result_timestamp_seconds", result.created_at.timestamp())
    yield Gauge("result_duration_seconds", result.duration_s)
    yield Gauge("result_complete", result.complete)
    if result.qualification:
        yield from _node_gauges(result)
    if (load := result.load) and result.complete:
        level = load.capacity.level if load.capacity else 0
        yield Gauge("load_capacity", level, {"footing": load.footing, "answers": load.answers})
    for status, count in Counter(counted_status(x, result) for x in result.results).items():
        yield Gauge("cases", count, {"status": status})
    for case in only.of(result).results:
        yield from _case_gauges(case, result)


def _kind(result: Result) -> str:
    qualification = result.qualification
    if qualification and qualification.options.quick:
        return "quick"
    if qualification and qualification.options.sections:
        return "+".join(qualification.options.sections)
    if result.load:
        return f"load {result.load.server.model or ''}".strip()
    return "tune" if result.tuning else result.kind


def _host_name(result: Result) -> str | None:
    """The name of a remote server, or of a node in a fleet."""
    load = result.load
    return load.server.host if load and not load.server.is_local else result.node


def _text(gauges: Iterable[Gauge]) -> str:
    """The format wants each name's series together, and each series once."""
    series: dict[str, dict[str, float]] = {name: {} for name in _HELP}
    for name, value, labels in gauges:
        given = ((key, units.plain(text)) for key, text in labels.items() if text)
        pairs = ",".join(f'{key}="{text.translate(_ESCAPES)}"' for key, text in given)
        if value is not None and math.isfinite(value):
            series[name][f"{{{pairs}}}" if pairs else ""] = value
    lines = []
    for name, own in series.items():
        if own:
            lines += [f"{OPENING}{name} {_HELP[name]}", f"# TYPE jido_{name} gauge"]
            lines += (f"jido_{name}{labels} {value:.12g}" for labels, value in own.items())
    return "\n".join(lines) + "\n"


def of_results(
    results: Sequence[Result], only: Filter = EVERYTHING, file: str = "", unread: Sequence[str] = ()
) -> str:
    """Each host's newest result of each kind. `file` keeps two files' series apart."""
    # A machine's id changes when a GPU vanishes, and its earlier pass must not stand then.
    newest = {
        (_host_name(each) or each.machine.host_id or each.machine.id, _kind(each)): each
        for each in sorted(results, key=lambda r: r.created_at)
    }
    gauges = [Gauge("result_readable", 1, {"file": file})]
    gauges += (gauge for name in unread for gauge in _unknown(name))
    for (_, kind), result in newest.items():
        machine = _host_name(result) or result.machine.id
        gauges += (
            each._replace(labels={"machine": machine, "kind": kind, **each.labels})
            for each in _result_gauges(result, only)
        )
    return _text(gauges)


def _unknown(file: str) -> Iterator[Gauge]:
    for each in (Gauge("result_readable", 0), *_verdict_gauges("unknown")):
        yield each._replace(labels={"file": file, **each.labels})


def of_nothing(file: str) -> str:
    """In place of results that cannot be read, so that an earlier verdict does not stand."""
    return _text(_unknown(file))
