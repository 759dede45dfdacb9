"""Which of a trace's nested events on the host count as calls, and which call made each launch.

A call belongs to its outermost operator. One that jido does not know, such as einsum, gives up the
matrix products inside it.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from jido.profiling.trace_file import Span
from jido.profiling.work import AS_VIEW, OperatorWork
from jido.schema.profile import Stage


@dataclass(eq=False, slots=True)
class HostCall:
    span: Span
    work: OperatorWork | None
    """None for a layer or a stage."""
    layer: str | None
    stage: Stage | None
    own_us: float
    """Its length, less that of the spans inside it that count for themselves."""
    is_nested: bool
    """An operator around it covers the same moments."""


class KernelLaunch(NamedTuple):
    moment: float
    call: HostCall | None


class HostCalls:
    def __init__(self, threads: Iterable[list[Span]]) -> None:
        self.calls: list[HostCall] = []
        self.launches: dict[int, KernelLaunch] = {}
        self.loading: list[tuple[float, float]] = []
        """When a data loader was asked for a batch, and when it answered."""
        for spans in threads:
            # A thread that only fetches ahead makes nobody wait.
            works = any(each.role in ("operator", "launch") for each in spans)
            self._walk(spans if works else [x for x in spans if x.role != "loading"])

    def _walk(self, spans: list[Span]) -> None:
        stack: list[HostCall] = []
        loaded = float("-inf")
        for span in sorted(spans, key=lambda each: (each.start, -each.length)):
            # By its middle, since the ends of neighbours may overlap by a rounding.
            middle = span.start + span.length / 2
            while stack and middle > stack[-1].span.start + stack[-1].span.length:
                stack.pop()
            outer = stack[-1] if stack else None
            if span.role == "launch":
                if span.what is not None:
                    self.launches.setdefault(span.what, KernelLaunch(span.start, outer))
            elif span.role == "loading":
                if middle > loaded:  # Else it is a loader within a loader.
                    self.loading.append((span.start, loaded := span.start + span.length))
            elif call := _called(span, outer):
                if outer:
                    outer.own_us -= span.length
                stack.append(call)
                self.calls.append(call)


def _called(span: Span, outer: HostCall | None) -> HostCall | None:
    """None for a span that is part of the one around it."""
    if outer and outer.work and outer.span.role != "container" and not _splits(span, outer):
        return None
    layer, stage = (outer.layer, outer.stage) if outer else (None, None)
    is_nested = bool(outer and (outer.work or outer.is_nested))
    if span.role == "layer":
        return HostCall(span, None, span.what, stage, span.length, is_nested)
    if span.role == "stage":
        return HostCall(span, None, layer, span.what, span.length, is_nested)
    work = AS_VIEW if span.role == "maybe_view" else span.what
    return HostCall(span, work, layer, stage, span.length, is_nested)


def _splits(inner: Span, outer: HostCall) -> bool:
    """Whether an operator gives up the one inside it. That may also show what it really is."""
    work = outer.work
    if inner.role != "operator" or work is None:
        return False
    if outer.span.role == "maybe_view" and work is AS_VIEW:
        # A reshape that copies is a copy, and a dropout that draws is no view.
        work = outer.work = inner.what
    if not inner.what.is_product:
        return False
    if work.op == inner.what.op and work.is_product and work.dtype != inner.what.dtype:
        # Autocast converts the operands, and calls the operator again.
        outer.work = OperatorWork("autocast", work.shape, (), work.dtype)
        return True
    if work.flops is None and work.op.startswith("conv"):
        # What is left of a wrapper is not one more call of the operator inside it.
        outer.work = AS_VIEW
    return work.flops is None
