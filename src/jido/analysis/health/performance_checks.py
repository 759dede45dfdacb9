"""Hold a qualification's figures against their model's range and their neighbours'."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from statistics import median

from jido.analysis import expected, expected_times
from jido.analysis.expected import Range
from jido.analysis.grouping import grouped
from jido.analysis.health.node_checks import Node, links, not_checked, same_links, unread
from jido.analysis.rates import headline, parse_dims
from jido.analysis.runbook import Benchmark, benchmark_named, by_benchmark, outrun_maxima
from jido.schema.qualification import Conditions, Finding, Outcome
from jido.schema.record import Notice
from jido.schema.result import Case, Result
from jido.wording import some

CAUSES = {
    "other_tenant": "another tenant",
    "heat": "heat",
    "hardware_slowdown": "a hardware slowdown, as from a failing power supply",
    "power_cap": "its power cap",
    "clock_setting": "a low clock setting",
    "narrow_link": "a narrow PCIe link",
    "slow_link": "a PCIe link of a lower generation",
    "set_up": "the set-up problem that jido worked around",
    "dead_link": "an NVLink that is down",
}
UNDERSTATED = "understated"
_SOME_OF_THE_TIME = 0.1

# Healthy GPUs of one node differ by 5% or more.
_WARN_BESIDE, _FAIL_BESIDE = 0.9, 0.8
_WARN_UNEVEN_BESIDE = 0.75
_DECAY = 0.1
# At the published all-reduce rates, an exchange that overlapped nothing would leave 88% or so.
_LEAST_TOGETHER = 0.7
_SIZED_PROCEDURES = ("fixed", "collective", "all_reduce_sweep", "all_reduce_large")
_TOLD_WITH = {"thermal": "compute", "training": "compute"}
_SLOWED_SHARE = 0.05
# NVML also reports a slowdown for a moment whenever the clock changes.
_SLOWED_S = 0.5


def likely_causes(node: Node, device: str | None, benchmarks: Iterable[str]) -> list[str]:
    """All that the telemetry of those benchmarks shows, since one fault may hide another."""
    faults = {f.code for f in (*links(node), *same_links(node)) if device in (f.device, None)}
    found = (cause for name in benchmarks for cause in _causes(node, device, name, faults))
    return list(dict.fromkeys(found))


def _causes(node: Node, device: str | None, benchmark: str, faults: set[str]) -> Iterator[str]:
    steps = [step for step in node.qualification.steps if step.benchmark == benchmark]
    seen = {name: each for step in steps for name, each in step.conditions.items()}
    own = [each for name, each in seen.items() if device in (name, None)]
    if any(each.other_tenant for each in own):
        yield "other_tenant"
    link = benchmark_named(benchmark).link
    if link or (device is None and benchmark_named(benchmark).section != "storage"):
        if link != "host" and faults & {"dead_link", "few_links"}:
            yield "dead_link"
        if device is None and node.qualification.set_up.get("switch_reduction"):
            yield "set_up"
        yield from (cause for cause in ("narrow_link", "slow_link") if cause in faults)
    slowed = [c for c in ("heat", "hardware_slowdown") if any(_held_by(each, c) for each in own)]
    yield from slowed
    if device and device in seen:
        yield from _capped(node, device, seen, bool(slowed))


def why(causes: Sequence[str]) -> str:
    plural = "s" if len(causes) > 1 else ""
    return f"Likely cause{plural}: {'; '.join(CAUSES[each] for each in causes)}." if causes else ""


def _held_by(conditions: Conditions, reason: str) -> bool:
    return (conditions.reasons or {}).get(reason, 0.0) >= _SOME_OF_THE_TIME


def _capped(node: Node, device: str, seen: dict[str, Conditions], slowed: bool) -> Iterator[str]:
    """Every busy GPU runs into its power cap. That is a cause only where the cap is a low one.

    One that is `slowed` by something else draws less for that reason.
    """
    own, gpu = seen[device], next((each for each in node.gpus if each.id == device), None)
    if gpu is None:
        return
    others = [each.power_w for name, each in seen.items() if name != device and each.power_w]
    draws_less = not slowed and own.power_w and others and own.power_w < 0.9 * median(others)
    if _held_by(own, "power_cap") and (gpu.power_is_lowered or draws_less):
        yield "power_cap"
    slow_clock = own.clock_mhz and own.clock_mhz < 0.9 * (gpu.max_clock_mhz or 0)
    if slow_clock and _held_by(own, "clock_setting"):
        yield "clock_setting"


@dataclass(frozen=True)
class Shortfall:
    device: str | None
    benchmark: str
    outcome: Outcome
    share: float
    text: str


def _warning(code: str, device: str | None, message: str, cause: str | None = None) -> Finding:
    return Finding(code=code, outcome="warn", device=device, message=message, cause=cause)


def figures(cases: Sequence[Case]) -> dict[str | None, tuple[float, str]]:
    """One for each device: the median over its peers, where it has a case for each."""
    found = defaultdict(list)
    for case in cases:
        if (figure := headline(case)) and not case.emulated:
            found[case.device].append(figure)
    return {device: (median(v for v, _ in own), own[0][1]) for device, own in found.items()}


def _shortfalls(name: str, cases: Sequence[Case], node: Node) -> Iterator[Shortfall]:
    gpus, values = {gpu.id: gpu for gpu in node.gpus}, figures(cases)
    benchmark, ranks = benchmark_named(name), cases[0].params.get("ranks")
    count = ranks if isinstance(ranks, int) else len(gpus)
    for device, (value, unit) in values.items():
        gpu = gpus.get(device) if device else next(iter(node.gpus), None)
        if gpu is None:
            continue
        # ornn-bench's copies and collectives are not those that the ranges were taken with.
        comparable = unit == "TFLOPS" or not node.qualification.imported_from
        comparable &= benchmark.ranged_shape in (None, parse_dims(cases[0].shape))
        ranges = [benchmark.expected_range(gpu, count) if comparable else None]
        others = (other.id for other in node.gpus if other.name == gpu.name and other.id != device)
        if twins := [values[other][0] for other in others if other in values]:
            ranges.append(_beside(benchmark, median(twins)))
        for each in filter(None, ranges):
            if (outcome := each.outcome(value)) != "pass":
                text = f"{name} is {value:.4g} {unit}, against {each.basis}"
                yield Shortfall(device, name, outcome, value / each.warn_below, text)


def _slow_for_their_size(name: str, cases: Sequence[Case], node: Node) -> Iterator[Shortfall]:
    """Fixed shapes and messages, for which no published figure holds."""
    benchmark = benchmark_named(name)
    if node.qualification.imported_from or benchmark.procedure not in _SIZED_PROCEDURES:
        return
    if any(benchmark.expected_range(gpu, len(node.gpus)) for gpu in node.gpus):
        return
    for case in cases:
        time, figure = expected_times.of_case(case, node.gpus), headline(case)
        if not (time and time.slowest_s and figure and case.timing):
            continue
        (value, unit), seconds = figure, case.timing.median_s
        if seconds > time.slowest_s:
            usual = value * seconds / time.seconds
            text = f"{name} is {value:.4g} {unit}, against about {usual:.4g} at that size"
            yield Shortfall(case.device, name, "warn", time.slowest_s / seconds, text)


def _beside(benchmark: Benchmark, typical: float) -> Range:
    basis = f"{typical:.4g} on the GPUs beside it"
    if benchmark.uneven:
        return Range(_WARN_UNEVEN_BESIDE * typical, basis)
    return Range(_WARN_BESIDE * typical, basis, _FAIL_BESIDE * typical)


def _slow_pairs(cases: Sequence[Case], node: Node) -> Iterator[Shortfall]:
    """One slow pair hides in a GPU's median. Only pairs that are joined alike compare."""
    alike = defaultdict(list)
    for case in cases:
        state, peer = node.before.gpus.get(case.device or ""), str(case.params.get("peer"))
        path = (state.paths or {}).get(peer) if state else None
        switched = any(expected.peer_range(gpu) for gpu in node.gpus)
        if (figure := headline(case)) and (switched or (path and not path.startswith("NV"))):
            alike["NV" if switched else path].append((figure[0], case.device, peer))
    for pairs in alike.values():
        typical = median(value for value, _, _ in pairs)
        slow = [pair for pair in pairs if pair[0] < _WARN_UNEVEN_BESIDE * typical]
        for value, device, peer in slow:
            # A GPU that is slow to all its peers is named itself, and they are not.
            if sum(other[2] == peer for other in slow) <= 1:
                text = f"peer_copy to {peer} is {value:.4g} GB/s, against {typical:.4g} elsewhere"
                yield Shortfall(device, "peer_copy", "warn", value / typical, text)


def slow_figures(result: Result, node: Node) -> Iterator[Finding]:
    """One finding for each device and section, which quotes its worst figure."""
    cases = by_benchmark(result)
    found = [each for name, own in cases.items() for each in _shortfalls(name, own, node)]
    for name, own in cases.items():
        found += _slow_for_their_size(name, own, node)
    found += _slow_pairs(cases.get("peer_copy", []), node)
    steps = node.qualification.steps
    sections = {s.benchmark: _TOLD_WITH.get(s.section, s.section) for s in steps}
    groups = grouped(found, lambda each: (each.device, sections.get(each.benchmark)))
    for (device, _), group in groups.items():
        group.sort(key=lambda each: (each.outcome != "fail", each.share))
        worst = group[0]
        others = len({each.benchmark for each in group}) - 1
        more = f"; {others} more {'is' if others == 1 else 'are'} low too" if others else ""
        causes = likely_causes(node, device, (each.benchmark for each in group))
        message = f"{worst.text}{more}. {why(causes) or 'The telemetry shows no cause.'}"
        cause = next(iter(causes), None)
        yield Finding(
            code="slow", outcome=worst.outcome, device=device, message=message, cause=cause
        )


def understatement(maximum: Case, faster: Case) -> Notice | None:
    """A best shape that a fixed one beats by far was measured while something held it back."""
    if (maximum.tflops or 0) >= _WARN_BESIDE * (faster.tflops or 0):
        return None
    message = (
        f"{maximum.params['benchmark']} gave {maximum.tflops:.4g} TFLOPS at its searched shape, "
        f"yet another shape reached {faster.tflops:.4g}. It was disturbed, and understates the "
        "device. Run it again."
    )
    return Notice(code=UNDERSTATED, message=message)


def understated(result: Result, node: Node) -> Iterator[Finding]:
    """A maximum that was raised says so in a warning. In a file of jido 0.1 it is still low."""
    notices = [(case, understatement(case, faster)) for case, faster in outrun_maxima(result)]
    notices += ((case, each) for case in result.results for each in case.warnings)
    for case, notice in notices:
        if notice and notice.code == UNDERSTATED:
            yield _warning(UNDERSTATED, case.device, notice.message)


def unjudged(result: Result, node: Node) -> Iterator[Finding]:
    for gpu in node.gpus:
        by_peaks = expected.copy_range(gpu) and gpu.peak_tflops
        if not (by_peaks or "healthy" in expected.model_facts(gpu)):
            yield not_checked(f"jido has no expected range for {gpu.name or 'this model'}.", gpu.id)


def _late_s(case: Case) -> float | None:
    rounds = case.timing.rounds if case.timing else []
    late = [sample for each in rounds[len(rounds) * 2 // 3 :] for sample in each.samples_s]
    return median(late) if late else None


def decay(case: Case) -> float | None:
    """The share of its speed that a load lost, from its first tenth to its last third."""
    late_s = _late_s(case)
    if not (case.timing and late_s):
        return None
    early = case.timing.rounds[: max(len(case.timing.rounds) // 10, 1)]
    return 1 - median(sample for each in early for sample in each.samples_s) / late_s


def under_load(result: Result, node: Node) -> Iterator[Finding]:
    cases = by_benchmark(result)
    alone = {case.device: _late_s(case) for case in cases.get("sustained", [])}
    for case in (*cases["soak"], *cases["quick_load"]):
        lost, late_s, alone_s = decay(case), _late_s(case), alone.get(case.device)
        causes = likely_causes(node, case.device, [str(case.params["benchmark"])])
        cause, said = next(iter(causes), None), f" {why(causes)}".rstrip()
        if lost and lost > _DECAY:
            message = f"It lost {lost:.0%} of its speed during the load.{said}"
            yield _warning("decay", case.device, message, cause)
        elif late_s and alone_s and len(node.gpus) > 1 and 1 - alone_s / late_s > _DECAY:
            message = (
                f"It is {1 - alone_s / late_s:.0%} slower with every GPU loaded than alone, so "
                f"they share a limit of power or cooling.{said}"
            )
            yield _warning("shared_limit", case.device, message, cause)


def kept_together(result: Result) -> float | None:
    """The share of the slowest device's own speed that a step keeps, with gradients exchanged."""
    cases = by_benchmark(result)
    alone, together = (figures(cases[name]).values() for name in ("train_alone", "train_together"))
    return min(together)[0] / min(alone)[0] if alone and together else None


def training(result: Result, node: Node) -> Iterator[Finding]:
    for case in by_benchmark(result)["train_gradients"]:
        if case.status == "unsupported":
            yield not_checked(f"Its gradients were not compared: {case.reason}.", case.device)
    # Over PCIe the exchange may rightly take longer than the step.
    kept, by_nvlink = kept_together(result), all(map(expected.peer_range, node.gpus))
    if kept and kept < _LEAST_TOGETHER and node.gpus and by_nvlink:
        causes = likely_causes(node, None, ["train_together"])
        message = f"With gradients exchanged, training has {kept:.0%} of its speed alone."
        yield _warning("slow_exchange", None, f"{message} {why(causes)}".strip(), *causes[:1])


def conditions(result: Result, node: Node) -> Iterator[Finding]:
    """Trouble in the telemetry, even where no figure shows it. The power cap is not trouble."""
    for device in node.qualification.devices:
        seen = node.conditions(device)
        if seen and device != "cpu" and all(each.reasons is None for _, each in seen):
            yield unread(device, "Temperature, power and throttle reasons")
        for cause in ("heat", "hardware_slowdown"):
            shares = [
                (share, step.benchmark)
                for step, each in seen
                if (share := (each.reasons or {}).get(cause, 0.0))
                and share * ((step.ended_s or 0) - (step.began_s or 0)) >= _SLOWED_S
            ]
            share, name = max(shares, default=(0.0, ""))
            if share >= _SLOWED_SHARE:
                message = f"For {share:.0%} of {name}, its clock was held down by {CAUSES[cause]}."
                yield _warning("throttled", device, message, cause)
        if shared := some((step.benchmark for step, each in seen if each.other_tenant), most=1):
            message = f"Another process used it during {shared}, so figures may be low."
            yield _warning("other_tenant", device, message, "other_tenant")
