"""The few figures by which machines of one model are compared. Higher is better in all."""

from collections import defaultdict
from collections.abc import Iterator

from jido.analysis import methods
from jido.analysis.rates import operation_of
from jido.analysis.scoring.score import gather
from jido.schema.result import Case, Result, label

MOST_FIGURES = 64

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
    """A device's best, then the least among the devices of a model."""
    best: dict[tuple[str | None, str], float] = defaultdict(float)
    for device, name, value in _qualified(result) if result.qualification else _measured(result):
        best[device, name] = max(best[device, name], value)
    found: Figures = defaultdict(dict)
    for (device, name), value in best.items():
        model = model_of(result, device)
        if model and (name in found[model] or len(found[model]) < MOST_FIGURES):
            found[model][name] = min(found[model].get(name, value), value)
    return dict(found)


def _qualified(result: Result) -> Iterator[tuple[str | None, str, float]]:
    """What another tool measured is kept apart, under its name."""
    qualification = result.qualified
    source = f"{qualification.imported_from}: " if qualification.imported_from else ""
    scores, evidence = qualification.scores, gather(result)
    names = {**_SCORED, "ar": f"all-reduce on {len(evidence)}, GB/s"}
    for device, found in evidence.items():
        if scores.grade not in (None, "incomplete"):
            named = {
                "composite score": scores.composite,
                "Ornn-I": scores.ornn_i,
                "Ornn-T": scores.ornn_t,
            }
            yield from ((device, source + n, v) for n, v in named.items() if v is not None)
        for part, name in names.items():
            if all(each[part].value for each in evidence.values()):
                yield device, source + name, found[part].value or 0.0


def _measured(result: Result) -> Iterator[tuple[str | None, str, float]]:
    for case in result.results:
        disturbed = any(each.code in ("contended", "slow_build") for each in case.warnings)
        all_cores = case.threads in (None, result.machine.cpu.usable_cores)
        own_kernel = case.backend in result.settings.own_names
        usual = all_cores and not own_kernel and not result.settings.warm_cache
        if case.status != "ok" or case.emulated or disturbed or not usual:
            continue
        if case.tflops and _is_standard(case):
            how = methods.suffix(case)
            yield case.device, f"{case.op} {case.shape} {case.dtype}{how}, TFLOPS", case.tflops
        elif "model" in case.params and "streams" not in case.params:  # Not a search's probe.
            sizes = " ".join(
                f"{k}={v}" for k, v in case.params.items() if k not in ("model", "provider")
            )
            engine = label(case.backend, None, case.mode)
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
