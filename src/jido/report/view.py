"""A result's cases named and grouped for reading."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import TypeVar

from jido.analysis import methods, shares
from jido.analysis.grouping import grouped
from jido.analysis.rates import headline
from jido.analysis.stats import kept_samples
from jido.report import units
from jido.schema.comparison import ComparedCase, Named, OperatorChange
from jido.schema.profile import Operator
from jido.schema.result import Case, Result, Timing, label
from jido.schema.tuning import Candidate
from jido.wording import SMALLEST_SHAPE_ONLY, some

AnyCase = TypeVar("AnyCase", Case, ComparedCase)

LEAST_FOR_P95, LEAST_FOR_P99 = 20, 100
"""With fewer samples, none is expected to lie beyond the percentile."""

_DEFAULT_PARAMS = {"causal": False, "stride": 1}
_UNITS = {"1/s": "runs/s"}


def title(case: Case | Named, with_threads: bool = False) -> str:
    """The task that a case belongs to, less its dtype."""
    words = [str(case.params.get("benchmark", case.op)), case.shape or ""]
    for name, value in case.params.items():
        if name in ("benchmark", "provider"):
            continue  # The provider is part of the label.
        if value is not None and value is not False and value != _DEFAULT_PARAMS.get(name):
            words.append(name if value is True else f"{name}={value}")
    if with_threads:
        words.append(f"threads={case.threads}")
    return " ".join(filter(None, words))


def operator_name(row: Operator | OperatorChange) -> str:
    """Without the params that only say how its tensors are stored."""
    own = (pair for pair in row.params.items() if pair[0] not in ("constant_b", "nchw"))
    params = (name if value is True else f"{name}={value}" for name, value in own)
    return units.words(row.op, row.shape, *params)


def phase_name(phase: str) -> str:
    return {"forward": "forward pass", "decode": "decoding step"}.get(phase, phase)


def by_device(cases: Sequence[AnyCase]) -> dict[str | None, list[AnyCase]]:
    return grouped(cases, lambda case: case.device)


def by_title(cases: Sequence[AnyCase]) -> dict[str, list[AnyCase]]:
    threads_vary = len({case.threads for case in cases}) > 1
    return grouped(cases, lambda case: title(case, threads_vary))


def work(case: Case | Named) -> str:
    """Its operation. Different models are different work, and are never summed up together."""
    return units.words(
        case.op, case.params.get("model"), case.params.get("backward") and "backward"
    )


def label_of(case: Case | Named) -> str:
    return label(case.backend, case.env, case.mode, case.params.get("provider"))


def starred(text: str | None, emulated: bool) -> str:
    return f"{text or ''}*" if emulated else text or ""


def on(device: str | None) -> str:
    return "" if device in ("cpu", None) else f" on {device}"


def full_name(case: Case | Named) -> str:
    return units.words(title(case), case.dtype, label_of(case)) + on(case.device)


def device_title(result: Result, device_id: str | None) -> str:
    names = {device.id: device.name for device in result.machine.devices}
    name = result.machine.cpu.model if device_id == "cpu" else names.get(device_id or "")
    return units.words(device_id, name)


def rate(case: Case) -> tuple[float, str] | None:
    """What a sound case is judged by, with its unit: TFLOPS, GB/s, tokens/s and the like."""
    if case.status != "ok":
        return None
    metrics = sorted(case.metrics, key=lambda each: each.name != "samples_per_s")
    rates = ((m.value, _UNITS.get(m.unit, m.unit)) for m in metrics if m.higher_is_better)
    found = headline(case) or next(rates, None)
    return found if found and found[0] > 0 else None


def operand_gbs(case: Case) -> float | None:
    return next((each.value for each in case.metrics if each.name == "operand_bandwidth"), None)


def shown_rate(case: Case, peers: Iterable[Case | None] = ()) -> tuple[float, str] | None:
    """A case that waits for memory is shown by its bandwidth, if the `peers` beside it all do."""
    found, gbs = rate(case), operand_gbs(case)
    if not (found and gbs and case.bound == "memory"):
        return found
    in_flops = any(each and each.tflops and each.bound != "memory" for each in peers)
    return found if in_flops else (gbs, "GB/s")


def flops_unit(cases: Iterable[Case | None]) -> str:
    rates = filter(None, map(shown_rate, filter(None, cases)))
    return units.flops_unit([value for value, unit in rates if unit == "TFLOPS"])


def rate_text(case: Case | None, flops: str = "TFLOPS", peers: Iterable[Case | None] = ()) -> str:
    found = shown_rate(case, peers) if case else None
    return units.rate(*found, flops) if found else units.MISSING


def limit_text(case: Case | None, result: Result) -> str:
    """Its share of the limit that binds it. It is blank where that is unknown."""
    pct = shares.of_binding_limit(case, result.machine) if case else None
    return "" if pct is None else units.share(pct / 100)


def sentence(words: str) -> str:
    return f"{words[:1].upper()}{words[1:]}."


def mixed_methods(cases: Iterable[Case | None]) -> str:
    """Who was timed how. It is empty unless the cases were timed by different clocks."""
    timed = [case for case in cases if case and case.timing and case.status == "ok"]
    clocks = grouped(
        timed, lambda case: methods.clock_of(case.timing.method if case.timing else "")
    )
    if len(clocks) < 2:
        return ""
    several = len({case.device for case in timed}) > 1
    names = {
        clock: dict.fromkeys(f"{c.label} on {c.device}" if several else c.label for c in own)
        for clock, own in clocks.items()
    }
    counts = Counter(name for own in names.values() for name in own)
    said = (
        f"{methods.in_words(clock)} for "
        + some(f"some cases of {name}" if counts[name] > 1 else name for name in own)
        for clock, own in names.items()
    )
    return (
        f"These were not all timed alike: {'; '.join(said)}. Only a call time includes launching."
    )


def speedup_by_call(case: Case) -> bool:
    """A GPU's kernel is held against its baseline by call time where they share no other."""
    method = case.speedup.method if case.speedup and case.speedup.baseline != case.label else None
    on_gpu = case.is_kernel and case.device not in ("cpu", None)
    return bool(on_gpu and method and not methods.on_device(method))


def tails(timing: Timing) -> tuple[float | None, float | None]:
    """Its p95 and p99, each only if it has samples enough."""
    samples = len(kept_samples(timing.rounds))
    return (
        timing.p95_s if samples >= LEAST_FOR_P95 else None,
        timing.p99_s if samples >= LEAST_FOR_P99 else None,
    )


def tail_texts(timing: Timing) -> list[str]:
    """Its p95, p99 and number of samples."""
    shown = [units.duration(each) if each else units.MISSING for each in tails(timing)]
    return [*shown, f"{len(kept_samples(timing.rounds)):,}"]


def latency(candidate: Candidate, case: Case | None) -> tuple[float, bool]:
    """A setup's p99 and True, or with too few calls for one its slowest call and False."""
    if candidate.samples >= LEAST_FOR_P99:
        return candidate.p99_s, True
    samples = kept_samples(case.timing.rounds) if case and case.timing else []
    return max(samples, default=candidate.p99_s), False


def rate_unit(candidate: Candidate) -> str:
    return "tokens/s" if candidate.ttft_p99_s else "samples/s"


def setup_text(candidate: Candidate) -> str:
    layout = (
        f"{units.count(candidate.streams, 'stream')} of {units.count(candidate.threads, 'thread')}"
    )
    where = layout if candidate.device == "cpu" else f"on {candidate.device}"
    return f"{candidate.label} in {candidate.dtype}, batch {candidate.batch}, {where}"


def is_slow_emulation(case: Case) -> bool:
    """Such a case is skipped in most runs, and that is no fault."""
    return case.status == "skipped" and case.reason == SMALLEST_SHAPE_ONLY


def cause_of(message: str) -> str:
    """Messages that differ only in their figures have one cause. A dtype's name is no figure."""
    return re.sub(r"(?<![\w.])\d[\d.,x]*(e[-+]?\d+)?", "", message)


def warnings_of(case: Case) -> list[tuple[str, str]]:
    """Too few samples for a p99 is left out: these reports rank by the centre."""
    return [(each.code, each.message) for each in case.warnings if each.code != "few_samples"]


def doubts(case: Case) -> list[str]:
    return [code for code, _ in warnings_of(case)]


def best(cases: Iterable[Case]) -> Case | None:
    """The one with the highest rate, or failing that one that is `ok`."""
    return max(cases, key=lambda case: (rate(case) or (0.0, ""), case.status == "ok"), default=None)
