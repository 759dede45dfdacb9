"""Whether the parent's own clock bears out the times that a worker on the CPU reports."""

import math
import sys
from time import perf_counter

from jido.kernels.case_run import CaseRun
from jido.kernels.device_clock import REQUEST_S, false_clock
from jido.timing.blocks import calls_per_sample
from jido.wire import Message

# A busy host delays the parent too, so a doubt stands only if longer blocks confirm it.
_AUDITS_S = (0.04, 0.15, 0.6, 2.0)
_BETWEEN_SAMPLES_S = 5e-6
_AGREEMENT = 1.05
_MOST_GROWTH = 20
_RESTORING_SLACK = 2.0


def audit_clock(run: CaseRun) -> None:
    """A kernel can change anything in its worker, but not the parent's clock."""
    if sys.platform != "linux":
        return  # There a request also waits, for an unknown time, until the worker is quiet.
    # The blocks are sized by the parent's clock too, or a false time could make them endless.
    made, parent_s = 1, _timed(run, Message("time_block", _sizes(1, 1)))[1]
    for seconds in _AUDITS_S:
        while True:
            per_call_s = parent_s / made
            calls = calls_per_sample(per_call_s)
            wanted = min(1.2 * seconds / per_call_s, _MOST_GROWTH * made)
            samples = math.ceil(wanted / calls)
            reply, parent_s = _timed(run, Message("time_block", _sizes(samples, calls)))
            made = samples * calls
            if parent_s >= seconds:
                break
        reported_s = sum(reply.fields["samples_s"][:samples]) * calls
        untimed_s = REQUEST_S + samples * _BETWEEN_SAMPLES_S + _restoring_s(run, made)
        if _AGREEMENT * reported_s > parent_s - untimed_s:
            return
    raise false_clock(reported_s / parent_s)


def _sizes(samples: int, calls: int) -> dict[str, float]:
    return {"samples": samples, "calls": calls, "settle_s": 0.0}


def _timed(run: CaseRun, request: Message) -> tuple[Message, float]:
    began_s = perf_counter()
    reply = run.ask(request, 2 * _AUDITS_S[-1])
    return reply, perf_counter() - began_s


def _restoring_s(run: CaseRun, calls: int) -> float:
    """Operands that a call changes are put back off the clock."""
    if not any(each.in_place for each in run.task.problem.operands):
        return 0.0
    return _RESTORING_SLACK * _timed(run, Message("restore", {"times": calls}))[1]
