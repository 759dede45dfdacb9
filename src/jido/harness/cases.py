"""The one place where a measurement becomes a case of the result."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from jido.analysis import rates
from jido.analysis.derive.cases import derive_figures
from jido.harness.process import Failure, Worker
from jido.harness.sampler import Sampler
from jido.ops import Problem
from jido.ops.check import Judgement
from jido.schema.machine import CpuCeilings, Machine
from jido.schema.model import Quality
from jido.schema.record import Notice
from jido.schema.result import Case, Error, Timing
from jido.wire import Message

_LESS_WORK = Notice(
    code="less_work",
    message="This device could not do the problem's FLOPs in this time, so no TFLOPS are given. "
    "The solution simplifies the problem, or computes elsewhere.",
)


@dataclass(eq=False)
class Observed:
    """What has been found out about one case so far."""

    failure: Failure | None = None
    judgement: Judgement | None = None
    quality: Quality | None = None
    compute_dtype: str | None = None
    implementation: str | None = None
    compile_s: float | None = None
    peak_bytes: int | None = None
    notices: list[Notice] = field(default_factory=list)
    sampler: Sampler | None = None

    @contextmanager
    def failing_alone(self) -> Iterator[None]:
        """Whatever goes wrong in the block costs this case only."""
        try:
            yield
        except Failure as failure:
            self.failure = self.failure or failure

    def end_rounds(self) -> Sampler | None:
        """Settle which rounds count, and return their sampler unless the case has failed."""
        if self.failure or not self.sampler:
            return None
        if contended := self.sampler.close():
            self.notices.append(contended)
        return self.sampler


def ask_within_timeout(worker: Worker, request: Message, limit_s: float) -> Message:
    """For a request whose limit follows from --timeout."""
    try:
        return worker.ask(request, limit_s)
    except Failure as failure:
        if failure.status != "timeout":
            raise
        reason = f"{failure.reason}; if it is only slow, raise --timeout"
        raise Failure("timeout", reason) from failure


def build_case(
    named: Case,
    found: Observed,
    machine: Machine,
    timing: Timing | None = None,
    problem: Problem | None = None,
    ceilings: CpuCeilings | None = None,
) -> Case:
    """`named` says what was measured. `problem` gives the work of a kernel of `jido run`.

    `ceilings` are the CPU's, for this case's thread count. The case has its figures at once, for
    the journal and for a step that depends on them. Each save derives them again.
    """
    case = named.model_copy()
    case.compute_dtype, case.implementation = found.compute_dtype, found.implementation
    if found.judgement:
        case.error = Error(relative=found.judgement.relative, max_abs=found.judgement.max_abs)
    if found.failure:
        case.status, case.reason = found.failure.status, found.failure.reason
    else:
        case.compile_s, case.peak_memory_bytes = found.compile_s, found.peak_bytes
        case.timing, case.warnings, case.quality = timing, list(found.notices), found.quality
    if problem and case.timing and not rates.operation_of(case):
        case.work = rates.work_in(problem)
    derive_figures(case, machine, ceilings)
    solves_a_module = problem and problem.op.module and case.mode == "custom"
    above_ceiling = any(each.code == "above_ceiling" for each in case.warnings)
    too_fast = above_ceiling or rates.beyond_hardware(case, machine, problem)
    if solves_a_module and case.work and too_fast:
        case.work = case.work.model_copy(update={"flops": 0})  # The memory's limit still holds.
        case.warnings.append(_LESS_WORK)
        derive_figures(case, machine, ceilings)
    # A user's kernel may hand its work to a GPU, but then it is not this device's figure.
    if fault := rates.beyond_hardware(case, machine, problem):
        case.status, case.timing, case.work, case.warnings = "incorrect", None, None, []
        case.reason = (
            f"{fault}: the timed calls skip the work, do not wait for it, or run elsewhere"
        )
        derive_figures(case, machine, ceilings)
    return case
