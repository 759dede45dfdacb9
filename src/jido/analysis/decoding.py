"""How near a text generator came to the rate at which its memory can feed it."""

from jido.analysis import footprint
from jido.analysis.footprint import Usage
from jido.schema.result import Case, Metric, Result

SHARE = "memory_limit_share"
# No kernel reaches the published rate. A plain copy moved 3,040 of an H100's 3,350 GB/s.
_REACHABLE = 0.91
_NOISE = 1.1


def usage_of(case: Case, result: Result) -> Usage | None:
    """What a `generate` case ran, with its context full."""
    named = (each for each in result.models if each.name == case.params.get("model"))
    model = next((each.geometry for each in named), None)
    counts = [case.params.get(name) for name in ("prompt_tokens", "new_tokens", "batch")]
    sizes = [each for each in counts if isinstance(each, int) and 0 < each < 1 << 31]
    if model is None or len(sizes) < len(counts):
        return None
    if model.tensor_bytes:
        weights = footprint.as_stored(model)
    else:
        weights = footprint.as_published(model) or footprint.as_dtype(model, case.dtype or "")
    return Usage(case.backend, model, weights, sizes[0] + sizes[1] + 1, sizes[2])


def least_step_s(case: Case, result: Result) -> float | None:
    """The time that it takes to read the active weights and the cache, on a whole GPU."""
    device = next((each for each in result.machine.devices if each.id == case.device), None)
    usage = usage_of(case, result) if case.op == "generate" else None
    if not (usage and device and device.is_whole and device.peak_bandwidth_gbs):
        return None
    if usage.geometry.counted == "roughly":
        return None
    return sum(footprint.read_bytes(usage)) / (_REACHABLE * device.peak_bandwidth_gbs * 1e9)


def share_of_limit(case: Case, result: Result) -> list[Metric]:
    """Empty where the limit is unknown. A model far above it fits in a cache, so that is too."""
    least_s = least_step_s(case, result)
    if not (least_s and case.timing and case.status == "ok"):
        return []
    share = least_s / case.timing.median_s
    found = Metric(name=SHARE, value=100 * share, unit="%", higher_is_better=True)
    return [found] if share <= _NOISE else []
