"""What the runbook's steps work with, and how a worker's answer becomes a case."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from jido.analysis import cpu_limits, stats
from jido.harness.cases import Observed, build_case
from jido.harness.disturbance import contended
from jido.harness.group import or_raise
from jido.harness.placement import Placement
from jido.harness.process import Failure
from jido.ops.check import Judgement
from jido.qualify.recorder import Recorder
from jido.qualify.scale import Scale
from jido.qualify.workers import Fields, NodeWorkers
from jido.schema.qualification import RUNBOOK_VERSION, Integrity
from jido.schema.result import Case, Result, Round
from jido.wire import Message

_WORKING_DTYPES = ("bf16", "fp16", "fp32")


class NotApplicable(Exception):
    """There is nothing here for this step to measure. The message says why."""


@dataclass
class Bench:
    workers: NodeWorkers
    scale: Scale
    result: Result
    recorder: Recorder | None = None
    hot: Placement | None = field(default=None, init=False)
    integrity: dict[tuple[str, str], Integrity] = field(default_factory=dict, init=False)
    """By benchmark and device."""

    def native_dtypes(self, placement: Placement) -> list[str] | None:
        if placement.device:
            return placement.native_dtypes
        return cpu_limits.native_dtypes(self.result.machine.cpu)

    def working_dtype(self, placement: Placement) -> str:
        """What a model would be trained in there."""
        native = self.native_dtypes(placement) or ["fp16" if placement.device else "fp32"]
        return next(dtype for dtype in _WORKING_DTYPES if dtype in native)

    def mark(self) -> None:
        """Call when the load that counts begins, so that the telemetry leaves out the rest."""
        if self.recorder:
            self.recorder.mark()

    def measure(self, case: Case, ask: Callable[[], Fields], watched: bool = True) -> Case:
        """`watched`: other work on the devices would have disturbed it."""
        found, timing = Observed(), None
        with found.failing_alone():
            reply = ask()
            self._count_mismatches(case, reply)
            rounds = [Round(round=n, process=0, samples_s=s) for n, s in enumerate(reply["rounds"])]
            facts = {name: reply[name] for name in ("method", "calls_per_sample")}
            timing = stats.summarize(rounds, interleaved=False, **facts) if rounds else None
            found.implementation = reply["implementation"]
            found.compute_dtype = reply["compute_dtype"]
            if reply["relative"] is not None:
                found.judgement = Judgement(reply["relative"], reply["max_abs"])
            if reason := watched and self.recorder and self.recorder.disturbance(case.device):
                found.notices.append(contended("The step was", reason))
        return build_case(case, found, self.result.machine, timing)

    def _count_mismatches(self, case: Case, reply: Fields) -> None:
        if not (case.device and reply["compared"]):
            return
        found = Integrity(**{name: reply[name] for name in Integrity.model_fields.keys() & reply})
        # One comparison, as every timed kernel gets, says too little to be kept.
        if found.compared > 1:
            self.integrity[str(case.params["benchmark"]), case.device] = found
        if found.mismatched:
            raise Failure("incorrect", _corruption(found))

    def ask(self, placement: Placement, request: Message) -> Fields:
        planned_s = request.fields["seconds"] + request.fields.get("heat_s", 0.0)
        return self.workers.on(placement, request, planned_s)

    def on(self, placement: Placement, case: Case, request: Message) -> list[Case]:
        """A step that is one request to one device."""
        return [self.measure(case, partial(self.ask, placement, request))]

    def on_each(self, work: Mapping[Placement, tuple[Case, Message]], seconds: float) -> list[Case]:
        """A step that is one request to each device, all at once."""
        self.workers.start_on(list(work))
        self.mark()
        outcomes = self.workers.on_each({each: own[1] for each, own in work.items()}, seconds)

        def reply(placement: Placement) -> Fields:
            return or_raise(outcomes[placement]).fields

        return [self.measure(case, partial(reply, each)) for each, (case, _) in work.items()]


def _corruption(found: Integrity) -> str:
    counts = f"{found.mismatched:,} of {found.compared:,}"
    if found.covered_bytes:
        return f"{counts} words of memory did not hold what was written"
    if found.compared > 1:
        return f"{counts} products differed from the first, on the same operands"
    return "the same call gave two answers"


def blank_case(
    benchmark: str,
    op: str,
    device: str | None,
    dtype: str | None = None,
    shape: str | None = None,
    **params: Any,
) -> Case:
    """Its id leaves the shape out, since the best one follows from the machine."""
    variant = [f"{name}={value}" for name, value in params.items()]
    parts = [f"qualify.v{RUNBOOK_VERSION}", benchmark, dtype, *variant, device or "all"]
    return Case(
        case_id="/".join(filter(None, parts)),
        op=op,
        shape=shape,
        params={"benchmark": benchmark, **params},
        dtype=dtype,
        backend="pytorch",
        device=device,
        status="ok",
    )
