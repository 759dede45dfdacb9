"""What the name of a timing method says, and which times compare.

A name is a clock and its conditions, joined by `+`, as in `cupti+clean+rested`.
"""

from jido.schema.record import Notice
from jido.schema.result import Case, Timing

_CLOCKS = {
    "cupti": "kernel time",
    "device_events": "time between the device's events",
    "wall_clock": "call time",
}
_CONDITIONS = {
    "graph": "as a graph replay",
    "clean": "with a cold cache",
    "cold": "with a cache emptied by writing",
    "rested": "on a rested GPU",
    "sustained": "back to back",
}


def clock_of(method: str) -> str:
    return method.partition("+")[0]


def on_device(method: str) -> bool:
    """The device's own clock sees neither launching nor the host's restlessness."""
    return clock_of(method) in ("cupti", "device_events")


def is_kernel_time(method: str) -> bool:
    """By the driver's records of each kernel, which repeat from one process to the next."""
    return clock_of(method) == "cupti"


def in_words(method: str) -> str:
    clock, *conditions = method.split("+")
    if clock == "cupti":  # Resting is part of what kernel time means.
        conditions = [each for each in conditions if each != "rested"]
    return ", ".join([_CLOCKS.get(clock, clock), *(_CONDITIONS.get(x, x) for x in conditions)])


def call_timing(case: Case) -> Timing | None:
    return next((each for each in case.timings.values() if not on_device(each.method)), None)


def is_rested(case: Case) -> bool:
    """The name of a time by events does not say so, but that of the call time beside it does."""
    return any("rested" in method.split("+") for method in case.timings)


def case_in_words(case: Case) -> str:
    """How its own time was taken. Two cases of one device read alike only if they are alike."""
    method = case.timing.method if case.timing else ""
    return in_words(f"{method}+rested" if is_rested(case) and "rested" not in method else method)


def suffix(case: Case) -> str:
    """For a figure's name. Earlier runs' figures have the plain name, and do not compare."""
    return f" ({case_in_words(case)})" if is_rested(case) else ""


def device_kind(case: Case) -> str | None:
    return case.device and case.device.partition(":")[0]


def is_outdated(case: Case, beside: Case) -> bool:
    """It is from before jido rested that kind of GPU, and `beside` is from after."""
    alike = case.is_kernel and beside.is_kernel and device_kind(case) == device_kind(beside)
    return bool(alike and case.timing and is_rested(beside) and not is_rested(case))


def shared_timings(a: Case, b: Case) -> tuple[Timing, Timing] | None:
    """By the best method that both have. Unlike devices have none, and compare by call time."""
    if is_outdated(a, b) or is_outdated(b, a):
        return None
    others = b.timings
    for method, timing in a.timings.items():
        if method in others:
            return timing, others[method]
    first, second = call_timing(a), call_timing(b)
    unlike = a.device and b.device and device_kind(a) != device_kind(b)
    return (first, second) if unlike and first and second else None


def by_call_time(case: Case) -> Case:
    """The case as if it had no other time. Its rates follow, and its share of a limit goes."""
    own, call = case.timing, call_timing(case)
    if own is None or call is None or call is own:
        return case
    warnings = [
        Notice(code="contended", message=x.message) if x.code == "call_time_contended" else x
        for x in case.warnings
    ]
    return retimed(case, call).model_copy(update={"clock_timing": None, "warnings": warnings})


def retimed(case: Case, timing: Timing) -> Case:
    """The case with another time in place of its own. Its rates follow."""
    assert case.timing
    scale = case.timing.median_s / timing.median_s
    metrics = [
        x.model_copy(update={"value": x.value * scale if x.higher_is_better else x.value / scale})
        for x in case.metrics
    ]
    return case.model_copy(
        update={
            "timing": timing,
            "tflops": case.tflops and case.tflops * scale,
            "metrics": metrics,
            "peak_share_pct": None,
        }
    )
