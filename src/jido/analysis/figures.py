"""The few figures by which machines of one model are compared. Higher is better in all."""

from collections import defaultdict
from collections.abc import Iterator

from jido.analysis import methods
from jido.analysis.comparison.compare import contended
from jido.analysis.grouping import grouped
from jido.analysis.rates import operation_of
from jido.analysis.scoring.score import SCORED, gather
from jido.schema.result import Case, Result, label

MOST_FIGURES = 256

_SCORED = {
    "bw": "local copy, GB/s",
    "fp8": "best fp8 matmul, TFLOPS",
    "bf16": "best bf16 matmul, TFLOPS",
}
_PLAIN_PARAMS = {"causal": False, "stride": 1}

Figures = dict[str, dict[str, float]]
"""By model, then by name."""


def model_of(result: Result, device_id: str | None) -> str | None:
    """A slice of a GPU, or some cores of a CPU, are not that model."""
    if device_id == "cpu":
        cpu = result.machine.cpu
        return cpu.model and f"{cpu.model} ({cpu.usable_cores} cores)"
    device = next((each for each in result.machine.devices if each.id == device_id), None)
    return device.name if device and device.is_whole else None


def figures_of(result: Result) -> Figures:
    """A device's best, then the least among the measured devices of a model, if all have one."""
    best: dict[tuple[str | None, str], float] = defaultdict(float)
    for device, name, value in _qualified(result) if result.qualification else _measured(result):
        best[device, name] = max(best[device, name], value)
    used = {case.device for case in result.results} | {device for device, _ in best}
    models = {device: model_of(result, device) for device in used}
    peers = grouped(used, models.get)
    found: Figures = defaultdict(dict)
    for model, name in dict.fromkeys((models[device], name) for device, name in best):
        values = [best[each, name] for each in peers[model] if (each, name) in best]
        if model and len(values) == len(peers[model]) and len(found[model]) < MOST_FIGURES:
            found[model][name] = min(values)
    return dict(found)


def _qualified(result: Result) -> Iterator[tuple[str | None, str, float]]:
    """What another tool measured is kept apart, under its name."""
    qualification = result.qualified
    source = f"{qualification.imported_from}: " if qualification.imported_from else ""
    scores, evidence = qualification.scores, gather(result)
    names = {**_SCORED, "ar": f"all-reduce on {len(evidence)}, GB/s"}
    disturbed = {case.params.get("benchmark") for case in result.results if contended(case)}
    quiet = [part for part, benchmarks in SCORED.items() if disturbed.isdisjoint(benchmarks)]
    for device, found in evidence.items():
        if scores.grade not in (None, "incomplete") and len(quiet) == len(SCORED):
            named = {
                "composite score": scores.composite,
                "Ornn-I": scores.ornn_i,
                "Ornn-T": scores.ornn_t,
            }
            yield from ((device, source + n, v) for n, v in named.items() if v is not None)
        for part, name in names.items():
            if part in quiet and all(each[part].value for each in evidence.values()):
                yield device, source + name, found[part].value or 0.0


def _measured(result: Result) -> Iterator[tuple[str | None, str, float]]:
    for case in result.results:
        disturbed = any(each.code in ("contended", "slow_build") for each in case.warnings)
        all_cores = case.threads in (None, result.machine.cpu.usable_cores)
        own_kernel = case.backend in result.settings.own_names
        usual = all_cores and not own_kernel and not result.settings.warm_cache
        if case.status != "ok" or case.emulated or disturbed or not usual:
            continue
        engine = label(case.backend, None, case.mode, case.params.get("provider"))
        if case.tflops and _is_standard(case):
            title = f"{case.op} {case.shape} {case.dtype} on {engine}{methods.suffix(case)}"
            yield case.device, f"{title}, TFLOPS", case.tflops
        elif "model" in case.params and "streams" not in case.params:  # Not a search's probe.
            sizes = " ".join(
                f"{k}={v}" for k, v in case.params.items() if k not in ("model", "provider")
            )
            title = f"{case.params['model']} {case.dtype} on {engine}, {case.op} {sizes}"
            yield from (
                (case.device, f"{title}, {m.unit}", m.value)
                for m in case.metrics
                if m.higher_is_better and m.unit != "%"
            )


def _is_standard(case: Case) -> bool:
    """The largest standard shape for that kind of device."""
    op = operation_of(case)
    plain = all(
        name == "provider" or value == _PLAIN_PARAMS.get(name)
        for name, value in case.params.items()
    )
    if op is None or not plain:
        return False
    return case.shape in (op.shapes if case.device == "cpu" else op.large_shapes)[-1:]
