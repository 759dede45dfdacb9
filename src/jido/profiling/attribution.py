"""Give each moment of a trace to one operator, so that nested ones count once.

A call belongs to its outermost operator. One that jido does not know, such as einsum, gives up the
matrix products inside it. On a GPU, an operator's time is that of the kernels that it launched.
"""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean, median

from jido.analysis.grouping import grouped
from jido.profiling.trace_file import DeviceKernel, PassWindow, Span, TraceEvents
from jido.profiling.work import AS_VIEW, OperatorWork
from jido.schema.profile import MOST_PASSES_KEPT, OTHERS, OUTSIDE, Operator, Phase

_S_PER_US = 1e-6

MAX_ROWS = 2000
_MOST_LAYERS, _LEAST_LAYER_SHARE = 3, 0.15


@dataclass
class PassTimes:
    phase: str
    wall_s: float
    busy_s: float = 0.0
    """While any operator or kernel ran."""
    times_s: dict[OperatorWork, float] = field(default_factory=lambda: defaultdict(float))
    calls: Counter[OperatorWork] = field(default_factory=Counter)
    layers_s: dict[OperatorWork | None, dict[str, float]] = field(
        default_factory=lambda: defaultdict(lambda: defaultdict(float))
    )
    """None stands for the time outside operators."""


@dataclass
class _Open:
    """A span that the walk is inside."""

    span: Span
    work: OperatorWork | None
    """None for a layer."""
    layer: str | None
    splits: bool = False
    own_us: float = 0.0
    """Its length, less that of the spans inside it that count for themselves."""
    device_us: float = 0.0


class _Walk:
    def __init__(self, trace: TraceEvents) -> None:
        self._trace, self._on_device = trace, bool(trace.kernels)
        self._windows = sorted(trace.passes) or [self._whole()]
        self._starts = [each.start for each in self._windows]
        self.passes = [PassTimes(each.phase, each.length * _S_PER_US) for each in self._windows]
        self._busy: list[list[tuple[float, float]]] = [[] for _ in self._windows]
        self._unclaimed = dict(trace.kernels)

    def _whole(self) -> PassWindow:
        groups: tuple[list[Span] | list[DeviceKernel], ...] = (
            *self._trace.threads.values(),
            *self._trace.kernels.values(),
        )
        start = min(each.start for group in groups for each in group)
        end = max(each.start + each.length for group in groups for each in group)
        return PassWindow(start, end - start, "trace")

    def _pass_at(self, moment: float) -> int | None:
        at = bisect_right(self._starts, moment) - 1
        return at if at >= 0 and moment <= self._starts[at] + self._windows[at].length else None

    def run(self) -> None:
        for spans in self._trace.threads.values():
            self._thread(spans)
        for kernel in (each for group in self._unclaimed.values() for each in group):
            if (at := self._pass_at(kernel.start)) is not None:
                self._count(at, OperatorWork(kernel.name), kernel.length, None)
                self._busy[at].append((kernel.start, kernel.length))
        for times, busy in zip(self.passes, self._busy, strict=True):
            times.busy_s = _covered_us(busy) * _S_PER_US

    def _thread(self, spans: list[Span]) -> None:
        stack: list[_Open] = []
        for span in sorted(spans, key=lambda each: (each.start, -each.length)):
            # By its middle, since the ends of neighbours may overlap by a rounding.
            middle = span.start + span.length / 2
            while stack and middle > stack[-1].span.start + stack[-1].span.length:
                self._close(stack.pop())
            outer = stack[-1] if stack else None
            if span.role == "launch":
                self._launch(span, outer)
            elif opened := self._open(span, outer):
                if outer:
                    outer.own_us -= span.length
                stack.append(opened)
        while stack:
            self._close(stack.pop())

    def _open(self, span: Span, outer: _Open | None) -> _Open | None:
        """None for a span that is part of the one around it."""
        layer = outer.layer if outer else None
        if outer and outer.work and outer.span.role != "container":
            if (
                span.role != "layer"
                and outer.span.role == "maybe_view"
                and _tells_more(span, outer)
            ):
                outer.work = span.what
            if not (span.role == "operator" and span.what.is_product and outer.work.flops is None):
                return None
            outer.splits = True
        if span.role == "layer":
            return _Open(span, None, span.what, own_us=span.length)
        return _Open(
            span, AS_VIEW if span.role == "maybe_view" else span.what, layer, own_us=span.length
        )

    def _launch(self, span: Span, outer: _Open | None) -> None:
        at = self._pass_at(span.start)
        for kernel in self._unclaimed.pop(span.what, ()) if span.what is not None else ():
            if at is None:
                continue
            self._busy[at].append((kernel.start, kernel.length))
            if outer and outer.work:
                outer.device_us += kernel.length
            else:  # As in the replay of a CUDA graph.
                self._count(
                    at, OperatorWork(kernel.name), kernel.length, outer.layer if outer else None
                )

    def _close(self, done: _Open) -> None:
        at, own_us = self._pass_at(done.span.start + done.span.length / 2), max(done.own_us, 0.0)
        if at is None:
            return
        if done.work is None:
            if done.layer and not self._on_device:
                self.passes[at].layers_s[None][done.layer] += own_us * _S_PER_US
        elif not self._on_device:
            self._busy[at].append((done.span.start, done.span.length))
            # What is left of a wrapper is not one more call of the operator inside it.
            wraps = done.splits and done.work.op.startswith("conv")
            self._count(at, AS_VIEW if wraps else done.work, own_us, done.layer)
        elif done.device_us:
            self._count(at, done.work, done.device_us, done.layer)

    def _count(self, at: int, work: OperatorWork, length_us: float, layer: str | None) -> None:
        times = self.passes[at]
        times.times_s[work] += length_us * _S_PER_US
        times.calls[work] += 1
        if layer:
            times.layers_s[work][layer] += length_us * _S_PER_US


def _tells_more(inner: Span, outer: _Open) -> bool:
    """A reshape that copies is a copy, and a dropout that draws is no view."""
    return outer.work is AS_VIEW and inner.role == "operator" and inner.what is not AS_VIEW


def _covered_us(spans: Iterable[tuple[float, float]]) -> float:
    total, reached = 0.0, float("-inf")
    for start, length in sorted(spans):
        total += max(length - max(reached - start, 0.0), 0.0)
        reached = max(reached, start + length)
    return total


def attribute(trace: TraceEvents) -> list[PassTimes]:
    """One for each marked step that holds any work, or else one for the whole trace."""
    walk = _Walk(trace)
    walk.run()
    if (found := [each for each in walk.passes if each.calls]) or not trace.passes:
        return found
    trace.passes.clear()
    return attribute(trace)


def make_rows(
    passes: Sequence[PassTimes],
    named: Sequence[PassTimes] = (),
    unprofiled_s: Mapping[str, float] | None = None,
) -> tuple[list[Phase], list[Operator]]:
    """`named` are other passes, slowed by marking their layers, which only say where time goes."""
    phases, operators = [], []
    for name, own in grouped(passes, lambda each: each.phase).items():
        marked = [each for each in named if each.phase == name] or own
        works = dict.fromkeys(work for each in own for work in each.calls)
        rows = [_row(work, own, marked) for work in works]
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


def _row(work: OperatorWork, passes: Sequence[PassTimes], marked: Sequence[PassTimes]) -> Operator:
    counts = [each.calls[work] for each in passes]
    times_s = [each.times_s.get(work, 0.0) for each in passes]
    # Where passes differ, as with gradient accumulation, a median would lose the rare work.
    steady = len(set(counts)) == 1
    calls = counts[0] if steady else fmean(counts)
    return Operator(
        op=work.op,
        shape=work.shape,
        params=dict(work.params),
        dtype=work.dtype,
        phase=passes[0].phase,
        calls=calls,
        time_s=median(times_s) if steady else fmean(times_s),
        share=0,
        flops=_over(calls, work.flops),
        bytes=_over(calls, work.bytes),
        replayable=work.replayable,
        layers=_layers(work, marked),
        passes_s=[float(f"{each:.4g}") for each in times_s[:MOST_PASSES_KEPT]],
    )


def _over(calls: float, amount: float | None) -> float | None:
    return calls * amount if amount is not None and 0 <= amount < 1e20 else None


def _layers(work: OperatorWork | None, marked: Sequence[PassTimes]) -> list[str]:
    spent = Counter[str]()
    for each in marked:
        spent.update(each.layers_s.get(work, {}))
    least = _LEAST_LAYER_SHARE * sum(spent.values())
    return [name for name, time_s in spent.most_common(_MOST_LAYERS) if time_s >= least]


def _outside(
    passes: Sequence[PassTimes], marked: Sequence[PassTimes], inside_s: float, plain_s: float | None
) -> Operator:
    """Between operators the profiler spends time of its own, so a plain pass is used if known."""
    gaps_s = [max(each.wall_s - each.busy_s, 0.0) for each in passes]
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
