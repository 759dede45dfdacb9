"""Whether a live gate knows enough of a task, or should go on measuring it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from jido.analysis import stats
from jido.analysis.comparison.compare import within_run
from jido.analysis.disqualification import why_disqualified
from jido.analysis.methods import shared_timings
from jido.kernels.case_run import CaseRun
from jido.kernels.outcome import kernel_case
from jido.kernels.plan import Plan
from jido.schema.result import Case, Result

_LOOKS = 10
"""The gate looks again and again, so it stops only for a verdict that would hold for that many."""
_PRECISE, _PRECISE_IF_STRICT = 0.02, 0.005


@dataclass(frozen=True)
class LiveGate:
    plan: Plan
    result: Result
    strict: bool

    def can_tell(self, runs: Sequence[CaseRun]) -> bool:
        """Whether more rounds of this task would add nothing to the gate's answer."""
        cases = {run.who.label: kernel_case(run, self.result, None) for run in runs}
        pairs = ((cases.get(self.plan.baseline_of(run.who)), cases[run.who.label]) for run in runs)
        return all(
            is_settled(baseline, case, self.result, self.plan.cases, self.strict)
            for baseline, case in pairs
            if baseline and baseline is not case
        )


def is_settled(baseline: Case, case: Case, result: Result, comparisons: int, strict: bool) -> bool:
    settings, sides = result.settings, shared_timings(baseline, case)
    barred = why_disqualified(case) or why_disqualified(baseline)
    if barred or not (sides and settings.puts_on_trial(case.backend)):
        return True
    found = stats.speedup(*sides, settings.stat, settings.threshold, _LOOKS * comparisons)
    if within_run(found, baseline, case) != found:
        return False  # The neighbour may leave.
    if found.verdict != "inconclusive":
        return True
    paired = stats.paired_ratio(sides[0].rounds, sides[1].rounds, settings.stat)
    if not paired or paired.processes == 1 < min(len({x.process for x in s.rounds}) for s in sides):
        return False  # The rounds that count are too few, or all from one of its processes.
    # What is left of the interval may be the luck of the processes, which rounds do not lessen.
    top, bottom = ([x.model_copy(update={"process": 0}) for x in side.rounds] for side in sides)
    rounds = stats.paired_ratio(top, bottom, settings.stat)
    half_width = rounds.half_width if rounds and rounds.half_width is not None else math.inf
    if strict:
        return half_width < _PRECISE_IF_STRICT
    sharp = found.resolution is not None and found.resolution <= settings.threshold
    return sharp or half_width < _PRECISE
