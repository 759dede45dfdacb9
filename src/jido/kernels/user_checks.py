"""What users' code is checked for beyond a backend: rare faults, reuse, other inputs and shapes."""

from time import perf_counter

from jido.harness.process import Failure
from jido.kernels.case_run import CaseRun
from jido.ops.draw import HARD_PEAK, odd_problems
from jido.schema.record import Notice
from jido.wording import REFERENCE_FAILED

# A fault in one call of twenty escapes that many once in 28,000 runs, and once in 22.
_MANY_CALLS, _FEW_CALLS = 200, 60
_MANY_CALLS_S = 1.0
_CALLS_ON_ONE_SET = 25


class ReusedWork(Failure):
    pass


def check_every_call(run: CaseRun) -> None:
    """Of a long row of them, on changing activations."""
    began_s, calls = perf_counter(), 0
    while calls < _MANY_CALLS:
        calls += run.call_and_check(_CALLS_ON_ONE_SET)
        limit_s = run.timeout_s / 2 if calls < _FEW_CALLS else _MANY_CALLS_S
        if perf_counter() - began_s > limit_s:
            return


def check_for_reuse(run: CaseRun) -> None:
    """A kept answer is right for as long as the operands stay, so only its speed shows it."""
    limit_s = run.timeout_s
    reply = run.ask(run.with_new_activations("repeat_share", limit_s=limit_s), 2 * limit_s)
    if share := reply.fields["share"]:
        raise ReusedWork(
            "incorrect",
            f"it reuses earlier work: on operands that it has seen, a call takes {share:.0%} of "
            "the time",
        )


def check_hard_inputs(run: CaseRun) -> None:
    for trial in run.workload.hard():
        try:
            run.call_on(trial.number)
        except Failure as failure:
            reason = f"with {trial.name} as large as {HARD_PEAK:.0f}: {failure.reason}"
            if "NaN or infinite" in reason:
                reason += "; subtract the maximum before an exponential"
            raise Failure(failure.status, reason) from failure
        # Large values alone change even a mean, and cannot show that all of them were read.
        run.met_telling_inputs |= trial.is_telling and bool(run.workload.uneven())


def check_uneven_inputs(run: CaseRun) -> None:
    for trial in run.workload.uneven():
        try:
            run.call_on(trial.number)
        except Failure as failure:
            reason = f"with signed, uneven inputs: {failure.reason}"
            if run.task.problem.op.module and not failure.reason.startswith(REFERENCE_FAILED):
                reason += "; if the problem has no such inputs, set INPUT_DOMAIN in its file"
            raise Failure(failure.status, reason) from failure
        run.met_telling_inputs |= trial.is_telling


def check_odd_shapes(run: CaseRun) -> list[Notice]:
    """A wrong answer there fails the case. Refusing such shapes is a kernel's right."""
    for problem in odd_problems(run.task.problem):
        where = f"at the odd shape {problem.shape_text}"
        worker = run.worker
        try:
            with run.beside(problem) as odd:
                odd.check_call()
        except Failure as failure:
            if not (worker and worker.alive and failure.status in ("crashed", "unsupported")):
                raise Failure(failure.status, f"{where}: {failure.reason}") from failure
            message = f"It raised {where}, so its edges are unchecked: {failure.reason}"
            if failure.reason.startswith(REFERENCE_FAILED):
                message = f"Its edges are unchecked, since {where} {failure.reason}"
            return [Notice(code="odd_shape_refused", message=message)]
    return []
