"""Give each moment of a trace to one row, so that nested and overlapping work counts once.

On a GPU, an operator's time is that of the kernels that it launched, and a step's kernels are
those that were launched within it, however much later they ran.
"""

import math
from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from statistics import fmean, median

from jido.analysis.grouping import grouped
from jido.profiling.calls import HostCall, HostCalls, KernelLaunch
from jido.profiling.device_tasks import COMPUTING
from jido.profiling.timeline import Timeline
from jido.profiling.trace_file import DeviceKernel, PassWindow, TraceEvents
from jido.profiling.work import OperatorWork
from jido.schema.profile import LOADING, MOST_PASSES_KEPT, OTHERS, OUTSIDE, Operator, Phase, Stage
from jido.timing.blocks import collector_paused

_S_PER_US = 1e-6

MAX_ROWS = 2000
_MOST_LAYERS, _LEAST_LAYER_SHARE = 3, 0.15
_LEAST_HIDDEN = 0.01
"""Neighbours overlap by less where their times were rounded."""

RowKey = tuple[OperatorWork, Stage | None]


@dataclass
class PassTimes:
    phase: str
    wall_s: float
    """Between its marks on the host."""
    idle_s: float = 0.0
    """While no operator or kernel ran, and no data was being loaded."""
    inherited_s: float = 0.0
    """At its start, while the device finished work from before the recording."""
    times_s: dict[RowKey, float] = field(default_factory=lambda: defaultdict(float))
    hidden_s: dict[RowKey, float] = field(default_factory=lambda: defaultdict(float))
    calls: Counter[RowKey] = field(default_factory=Counter)
    layers_s: dict[RowKey | None, dict[str, float]] = field(
        default_factory=lambda: defaultdict(lambda: defaultdict(float))
    )
    """None stands for the time outside operators."""

    def count(self, key: RowKey, given_us: float, running_us: float, layer: str | None) -> None:
        self.times_s[key] += given_us * _S_PER_US
        self.calls[key] += 1
        if running_us > given_us:
            self.hidden_s[key] += (running_us - given_us) * _S_PER_US
        if layer:
            self.layers_s[key][layer] += given_us * _S_PER_US

    def count_idle(self, timeline: Timeline, start: float, end: float, host: HostCalls) -> None:
        idle_us = timeline.idle_us(start, end)
        waits = ((max(began, start), min(ended, end)) for began, ended in host.loading)
        if self.calls and (waited_us := sum(timeline.idle_us(*each) for each in waits)):
            self.count((OperatorWork(LOADING), None), waited_us, waited_us, None)
            idle_us -= waited_us
        self.idle_s = max(idle_us, 0.0) * _S_PER_US


class _Steps:
    """A trace's marked steps. Without marks, everything belongs to one."""

    def __init__(self, marks: Sequence[PassWindow], start: float, end: float) -> None:
        self._is_marked = bool(marks)
        self.windows = sorted(marks) or [PassWindow(start, end - start, "trace")]
        self._starts = [each.start for each in self.windows]
        self.passes = [PassTimes(each.phase, each.length * _S_PER_US) for each in self.windows]

    def at(self, moment: float) -> PassTimes | None:
        if not self._is_marked:
            return self.passes[0]
        at = bisect_right(self._starts, moment) - 1
        inside = at >= 0 and moment <= self._starts[at] + self.windows[at].length
        return self.passes[at] if inside else None


def _on_host(host: HostCalls, marks: Sequence[PassWindow]) -> list[PassTimes]:
    calls = [each for each in host.calls if each.work]
    if not calls:
        return []
    outermost = [each.span for each in calls if not each.is_nested]
    timeline = Timeline([x.start for x in outermost], [x.length for x in outermost])
    spans = [each.span for each in host.calls]
    steps = _Steps(marks, min(x.start for x in spans), max(x.start + x.length for x in spans))
    shares = timeline.shares_us([x.start for x in spans], [x.length for x in spans])
    for call, span, share_us in zip(host.calls, spans, shares, strict=True):
        if (times := steps.at(span.start + span.length / 2)) is None:
            continue
        own_us = max(call.own_us, 0.0)
        if call.work:
            given_us = own_us * min(share_us / span.length, 1.0) if span.length else 0.0
            times.count((call.work, call.stage), given_us, own_us, call.layer)
        elif call.layer:
            times.layers_s[None][call.layer] += own_us * _S_PER_US
    for window, times in zip(steps.windows, steps.passes, strict=True):
        times.count_idle(timeline, window.start, window.start + window.length, host)
    return steps.passes


def _launches(
    kernels: Sequence[DeviceKernel], known: Mapping[int, KernelLaunch]
) -> Iterator[KernelLaunch]:
    """Each kernel's. Launches are numbered in their order, which places one that has no record."""
    numbers = sorted(known) if any(each.launch in known for each in kernels) else []
    for kernel in kernels:
        if kernel.launch is None or not numbers:
            yield KernelLaunch(kernel.start, None)
        elif found := known.get(kernel.launch):
            yield found
        elif (at := bisect_left(numbers, kernel.launch)) == 0:
            yield KernelLaunch(-math.inf, None)  # Before the recording began.
        else:
            following = known[numbers[at]].moment if at < len(numbers) else math.inf
            yield KernelLaunch(min(kernel.start, following), None)


def _on_device(
    kernels: Sequence[DeviceKernel], host: HostCalls, marks: Sequence[PassWindow]
) -> list[PassTimes]:
    intervals = [x.start for x in kernels], [x.length for x in kernels]
    ranks = [each.task.rank for each in kernels]
    timeline, launches = Timeline(*intervals, ranks), list(_launches(kernels, host.launches))
    ends = sorted((x.moment, k.start + k.length) for x, k in zip(launches, kernels, strict=True))
    inherited = max((end for moment, end in ends if moment == -math.inf), default=-math.inf)
    # Until the first kernel of a trace without steps, the profiler itself is starting.
    first = min(k.start for x, k in zip(launches, kernels, strict=True) if x.moment > -math.inf)
    steps = _Steps(marks, first, max(end for _, end in ends))
    by_call: dict[HostCall, list[tuple[DeviceKernel, float]]] = defaultdict(list)
    shares = timeline.shares_us(*intervals, ranks)
    for kernel, (moment, call), share_us in zip(kernels, launches, shares, strict=True):
        if moment == -math.inf or (times := steps.at(moment)) is None:
            continue
        if call and call.work and kernel.task.rank == COMPUTING:
            by_call[call].append((kernel, share_us))
        else:  # It has a row of its own, as each kernel of a CUDA graph has.
            key = kernel.task.within(call.work if call else None), call.stage if call else None
            times.count(key, share_us, kernel.length, call.layer if call else None)
    for call, own in by_call.items():
        first_launch = host.launches[own[0][0].launch or 0]
        if (work := call.work) and (times := steps.at(first_launch.moment)):
            if work.dtype == "fp32" and work.is_product and any(k.task.is_tf32 for k, _ in own):
                work = work._replace(dtype="tf32")
            running_us = _covered_us((k.start, k.length) for k, _ in own)
            times.count((work, call.stage), sum(us for _, us in own), running_us, call.layer)
    moments = [moment for moment, _ in ends]
    finished = list(accumulate((end for _, end in ends), max, initial=-math.inf))
    for window, times in zip(steps.windows, steps.passes, strict=True):
        # The device reaches a step, and leaves it, once it has done all that was launched before.
        marked = window.start, window.start + window.length
        start, end = (
            (max(x, finished[bisect_left(moments, x)]) for x in marked) if marks else marked
        )
        times.count_idle(timeline, start, end, host)
        times.inherited_s = max(inherited - window.start, 0.0) * _S_PER_US
    return steps.passes


def _covered_us(spans: Iterable[tuple[float, float]]) -> float:
    total, reached = 0.0, float("-inf")
    for start, length in sorted(spans):
        total += max(length - max(reached - start, 0.0), 0.0)
        reached = max(reached, start + length)
    return total


def attribute(trace: TraceEvents) -> list[PassTimes]:
    """One for each marked step that holds any work, or else one for the whole trace."""
    with collector_paused():
        host = HostCalls(trace.threads.values())
        for marks in (trace.passes, []):
            passes = (
                _on_device(trace.kernels, host, marks) if trace.kernels else _on_host(host, marks)
            )
            if found := [each for each in passes if each.calls]:
                return found
    return []


def make_rows(
    passes: Sequence[PassTimes],
    named: Sequence[PassTimes] = (),
    unprofiled_s: Mapping[str, float] | None = None,
) -> tuple[list[Phase], list[Operator]]:
    """`named` are other passes, slowed by marking their layers, which only say where time goes."""
    phases, operators = [], []
    for name, own in grouped(passes, lambda each: each.phase).items():
        marked = [each for each in named if each.phase == name] or own
        keys = dict.fromkeys(key for each in own for key in each.calls)
        rows = [_row(key, own, marked) for key in keys]
        rows.sort(key=lambda row: -row.time_s)
        if rest := rows[MAX_ROWS:]:
            calls, time_s = sum(x.calls for x in rest), sum(x.time_s for x in rest)
            other = Operator(op=OTHERS, shape=None, phase=name, calls=calls, time_s=time_s, share=0)
            rows[MAX_ROWS:] = [other]
        plain_s = (unprofiled_s or {}).get(name)
        rows.append(_outside(own, marked, sum(row.time_s for row in rows), plain_s))
        operators += sorted(rows, key=lambda row: -row.time_s)
        phases.append(
            Phase(
                name=name,
                total_s=sum(row.time_s for row in rows),
                profiled_s=median(each.wall_s for each in own),
                passes=len(own),
            )
        )
    return phases, operators


def _row(key: RowKey, passes: Sequence[PassTimes], marked: Sequence[PassTimes]) -> Operator:
    work, stage = key
    counts = [each.calls[key] for each in passes]
    times_s = [each.times_s.get(key, 0.0) for each in passes]
    # Where passes differ, as with gradient accumulation, a median would lose the rare work.
    steady = len(set(counts)) == 1
    calls = counts[0] if steady else fmean(counts)
    centre = median if steady else fmean
    time_s = centre(times_s)
    hidden_s = centre([x.times_s.get(key, 0.0) + x.hidden_s.get(key, 0.0) for x in passes]) - time_s
    return Operator(
        op=work.op,
        shape=work.shape,
        params=dict(work.params),
        dtype=work.dtype,
        phase=passes[0].phase,
        stage=stage,
        calls=calls,
        time_s=time_s,
        hidden_s=hidden_s if hidden_s > _LEAST_HIDDEN * time_s else 0.0,
        share=0,
        flops=_over(calls, work.flops),
        bytes=_over(calls, work.bytes),
        replayable=work.replayable,
        layers=_layers(key, marked),
        passes_s=[float(f"{each:.4g}") for each in times_s[:MOST_PASSES_KEPT]],
    )


def _over(calls: float, amount: float | None) -> float | None:
    return calls * amount if amount is not None and 0 <= amount < 1e20 else None


def _layers(key: RowKey | None, marked: Sequence[PassTimes]) -> list[str]:
    spent = Counter[str]()
    for each in marked:
        spent.update(each.layers_s.get(key, {}))
    least = _LEAST_LAYER_SHARE * sum(spent.values())
    return [name for name, time_s in spent.most_common(_MOST_LAYERS) if time_s >= least]


def _outside(
    passes: Sequence[PassTimes], marked: Sequence[PassTimes], inside_s: float, plain_s: float | None
) -> Operator:
    """Between operators the profiler spends time of its own, so a plain pass is used if known."""
    gaps_s = [each.idle_s for each in passes]
    time_s = median(gaps_s)
    if plain_s is not None:
        time_s = min(time_s, max(plain_s - inside_s, 0.0))
    shift_s = median(gaps_s) - time_s
    return Operator(
        op=OUTSIDE,
        shape=None,
        phase=passes[0].phase,
        calls=1,
        time_s=time_s,
        share=0,
        layers=_layers(None, marked),
        passes_s=[float(f"{max(each - shift_s, 0):.4g}") for each in gaps_s[:MOST_PASSES_KEPT]],
    )
