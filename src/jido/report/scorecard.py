"""A qualification arranged for reading, in any format."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from jido.analysis.gpu_limits import peak_share_pct
from jido.analysis.grouping import grouped
from jido.analysis.health.node_checks import Node
from jido.analysis.health.performance_checks import decay, figures
from jido.analysis.rates import headline
from jido.analysis.runbook import benchmark_named, by_benchmark
from jido.analysis.scoring.score import INDICES, NAMES, reference_values
from jido.report import units, view
from jido.schema.device import Device
from jido.schema.qualification import Finding, Profile, Qualification, Scores, Step
from jido.schema.result import Case, Result

_SECTIONS = ("compute", "memory", "interconnect", "thermal", "training", "quick", "storage")
_PURPOSES = {"Ornn-I": "inference", "Ornn-T": "training"}
_PARTS = {
    "bw": "memory bandwidth (BW)",
    "fp8": "FP8 matmul",
    "bf16": "BF16 matmul",
    "ar": "all-reduce between GPUs (AR)",
}


@dataclass(frozen=True)
class Line:
    """One benchmark over all the devices."""

    section: str
    name: str
    span: str
    """The least to the most."""
    unit: str
    detail: str
    failed: bool


def floored(score: float | None) -> str:
    """Never rounded up, so that 89.96 does not read as a Premium's 90.0."""
    if score is None:
        return units.MISSING
    return f"{int(round(max(min(score, 1e9), 0) * 10, 6)) / 10:.1f}"


def subject(result: Result) -> str:
    """The accelerators that were measured, or else the CPU."""
    if result.load and not result.load.server.is_local:
        return f"The server at {result.load.server.host}"
    used = {case.device for case in result.results}
    used.update(result.load.expected.devices if result.load and result.load.expected else ())
    gpus = [device for device in result.machine.devices if device.id in used]
    if result.qualification:
        gpus = Node.of(result).gpus
    models = Counter(gpu.name or "unknown GPU" for gpu in gpus)
    named = " and ".join(f"{count} x {name}" for name, count in models.items())
    return named or result.machine.cpu.model or "Unknown CPU"


def indices(scores: Scores) -> dict[str, float | None]:
    return {"Ornn-I": scores.ornn_i, "Ornn-T": scores.ornn_t, "Composite": scores.composite}


def meaning() -> str:
    said = [
        f"{name} rates {_PURPOSES[name]}: "
        + " and ".join(f"{weight}% {_PARTS[part]}" for part, weight in weights.items())
        for name, weights in INDICES.items()
    ]
    said += ["The composite is their mean", "100 equals the reference"]
    return f"{'. '.join(said)}, and a node scores as its weakest device does."


def profile_name(profile: Profile) -> str:
    if profile.name == "reference":
        return profile.source or "a reference"
    return f"{profile.name} v{profile.version}"


def against(scores: Scores) -> str:
    assert scores.profile
    references, parts = reference_values(scores.profile), []
    flops = units.flops_unit([rate for part in ("fp8", "bf16") if (rate := references.get(part))])
    for part, ratio in scores.components.items():
        if ratio is not None and (reference := references.get(part)):
            unit = "GB/s" if part in ("bw", "ar") else "TFLOPS"
            reference, unit = units.converted(reference, unit, flops)
            parts.append(f"{NAMES[part]} {ratio:.0%} of {reference:.5g} {unit}")
    return f"Against {profile_name(scores.profile)}: {', '.join(parts) or 'no figure'}."


def lines(result: Result, flops: str | None = None) -> list[Line]:
    """`flops` is the unit of a table that has other results too."""
    flops = flops or view.flops_unit(result.results)
    steps = grouped(result.qualified.steps, lambda step: step.benchmark)
    found = [
        _line(steps[name], cases, flops, Node.of(result).gpus)
        for name, cases in by_benchmark(result).items()
        if name in steps and steps[name][-1].section in _SECTIONS
        if any(case.status == "ok" or case.failed for case in cases)
    ]
    return sorted(found, key=lambda line: _SECTIONS.index(line.section))


def _line(steps: Sequence[Step], cases: Sequence[Case], flops: str, gpus: list[Device]) -> Line:
    section, name = steps[-1].section, steps[-1].benchmark
    compared = [each for step in steps for each in step.integrity.values()]
    timed = [
        (case, units.converted(*figure, flops)) for case in cases if (figure := headline(case))
    ]
    failed = [case for case in cases if case.failed]
    span = units.extent([value for _, (value, _) in timed])
    unit = timed[-1][1][1] if timed else ""
    if covered := [each.covered_bytes / 2**30 for each in compared if each.covered_bytes]:
        span, unit = units.extent(covered), "GiB"
    if failed:
        detail = f"{failed[0].status} on {devices_text([case.device for case in failed])}"
    elif tokens := [m.value for c in cases for m in c.metrics if m.name == "tokens_per_s"]:
        span, unit = _whole_extent(tokens), "tokens/s"
        detail = _training_detail(cases, gpus)
    elif digests := [each.digest for each in compared if each.digest]:
        twins = len(set(digests)) < len(digests)
        detail = "the same on identical GPUs" if twins else "they repeat; no twin to compare"
    elif timed:
        detail = _detail(name, timed[0][0], timed[-1][0], cases)
    else:
        detail = "every word read back right" if covered else ""
    return Line(section, name, span, unit, detail, bool(failed))


def _whole_extent(values: Sequence[float]) -> str:
    return " to ".join(
        dict.fromkeys(f"{round(each, -1):,.0f}" for each in (min(values), max(values)))
    )


def _training_detail(cases: Sequence[Case], gpus: list[Device]) -> str:
    shares = (peak_share_pct(g, c) for c in cases for g in gpus if c.device in (g.id, None))
    least = min(filter(None, shares), default=None)
    each = "each" if "ranks" in cases[0].params else ""
    return units.joined(each, least and f"{least:.0f}% of the {cases[0].dtype} peak")


def _detail(name: str, first: Case, last: Case, cases: Sequence[Case]) -> str:
    size, procedure = last.params.get("bytes"), benchmark_named(name).procedure
    if procedure == "all_reduce_sweep" and first.timing:
        return f"{units.duration(first.timing.median_s)} for the smallest"
    if procedure == "storage" and last.timing and isinstance(size, int):
        took = units.duration(last.timing.median_s)
        return {
            "storage_random_read": f"{1 / last.timing.median_s:,.0f} a second, {took} each",
            "storage_checkpoint": f"{units.size(size)} in {took}",
        }.get(name, "every page read back right")
    if procedure == "soak":
        lost = max(decay(case) or 0.0 for case in cases)
        return f"lost {max(lost, 0):.0%} of its speed"
    if "ranks" in last.params and isinstance(size, int):
        algbw = next((each.value for each in last.metrics if each.name == "algbw"), 0.0)
        return f"{units.size(size)}, algbw {units.three_digits(algbw)}"
    dtype = "" if procedure == "maximum" else last.dtype
    return units.words(last.shape, dtype, "(emulated)" if last.emulated else "")


def peaks(qualification: Qualification, device: str) -> tuple[float | None, float | None]:
    """Its highest temperature, and its highest power over a second or so."""
    seen = [step.conditions[device] for step in qualification.steps if device in step.conditions]
    heat, power = [each.temperature_c for each in seen], [each.power_w for each in seen]
    for trace in (each for each in qualification.traces if each.device == device):
        heat, power = heat + trace.temperature_c, power + trace.power_w
    return max(filter(None, heat), default=None), max(filter(None, power), default=None)


def device_rows(result: Result) -> tuple[list[str], list[list[str]]]:
    """A header, and a row for each device."""
    qualification, cases = result.qualified, by_benchmark(result)
    scores = {each.device: each for each in qualification.scores.per_gpu}
    named = ("matmul_max_bf16", "matmul_max_fp8_e4m3", "copy", "host_to_device", "peer_copy")
    if qualification.options.quick:
        named = ("quick_load", "", "quick_copy", "quick_to_device", "")
    columns, rows = [figures(cases[name]) for name in named], []
    for device in qualification.devices:
        own = scores.get(device)
        row = [device, floored(own.ornn_i if own else None), floored(own.ornn_t if own else None)]
        row += (units.three_digits(c[device][0]) if device in c else units.MISSING for c in columns)
        row += (
            f"{value:.0f}" if value else units.MISSING for value in peaks(qualification, device)
        )
        rows.append(row)
    return ["", "Ornn-I", "Ornn-T", "bf16", "fp8", "copy", "host", "peer", "°C", "W"], rows


def devices_text(devices: Sequence[str | None]) -> str:
    """cuda:0,1,5"""
    names = list(dict.fromkeys(filter(None, devices)))
    rest = [name.partition(":")[2] or name for name in names[1:]]
    return ",".join([*names[:1], *rest]) or "the node"


def merged(findings: Sequence[Finding]) -> list[tuple[str, str]]:
    """Outcome and text, with what is said of several devices said once."""
    said: list[tuple[str, str]] = []
    for (outcome, message), own in grouped(findings, lambda f: (f.outcome, f.message)).items():
        devices = [each.device for each in own]
        said.append((outcome, f"{devices_text(devices)}: {message}" if any(devices) else message))
    return said
