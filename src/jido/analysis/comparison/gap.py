"""One verdict and one ratio for two results, from those of their cases or tasks."""

import math
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from jido.analysis.comparison.profiles import is_pass
from jido.analysis.comparison.ranking import Slowdown, equal_operations, over_tasks
from jido.schema.comparison import Comparison, Named
from jido.schema.result import Case, Verdict

_OPPOSITE: dict[Verdict, Verdict] = {"faster": "slower", "slower": "faster"}

Part = tuple[Case | Named, Slowdown]


@dataclass(frozen=True)
class TimeGap:
    ratio: float
    """The second result's time over the first's. The verdict describes the second."""
    verdict: Verdict
    parts: Sequence[Part]

    @property
    def counts(self) -> Counter[Verdict]:
        return Counter(each.verdict for _, each in self.parts)

    def widest(self, verdict: Verdict) -> Part:
        having = (part for part in self.parts if part[1].verdict == verdict)
        return max(having, key=lambda part: abs(math.log(part[1].ratio)))


class _Change(NamedTuple):
    weight: float
    change: float
    verdict: Verdict


def _verdict(
    rows: Sequence[_Change], threshold: float, as_log: Callable[[float], float]
) -> Verdict:
    """Of rows whose changes add up to a gap, which `as_log` makes the logarithm of a ratio.

    Contention could explain the change of an inconclusive row. So that may count against the
    verdict, but never for it.
    """
    sign = 1 if sum(row.change for row in rows) >= 0 else -1
    shown = sum(
        row.change for row in rows if row.verdict != "inconclusive" or sign * row.change < 0
    )
    mirror = {} if sign > 0 else _OPPOSITE
    weighted = [(row.weight, mirror.get(row.verdict, row.verdict)) for row in rows]
    found = over_tasks(weighted, sign * as_log(shown), threshold)
    return mirror.get(found, found)


def gap_of(parts: Sequence[Part], threshold: float) -> TimeGap | None:
    """The geometric mean, in which each operation counts equally."""
    if not parts:
        return None
    weights = equal_operations([case for case, _ in parts])
    rows = [
        _Change(weight, weight * math.log(each.ratio), each.verdict)
        for weight, (_, each) in zip(weights, parts, strict=True)
    ]
    ratio = math.exp(sum(row.change for row in rows) / sum(weights))
    return TimeGap(ratio, _verdict(rows, threshold, lambda logs: logs / sum(weights)), parts)


def gap_of_comparison(comparison: Comparison) -> TimeGap | None:
    """Two profiles are judged by their whole passes, or without those by their operators."""
    cases = comparison.cases
    if comparison.operators and not (cases := list(filter(is_pass, cases))):
        return _gap_of_operators(comparison)
    parts = [(case, Slowdown(case.ratio, case.ci95, case.verdict)) for case in cases]
    return gap_of(parts, comparison.threshold)


def _gap_of_operators(comparison: Comparison) -> TimeGap | None:
    """The whole time, in which a row counts by its own."""
    changes = comparison.operators
    before, after = sum(row.time_a_s for row in changes), sum(row.time_b_s for row in changes)
    if not (before > 0 and after > 0):
        return None
    rows = [_Change(max(row.time_a_s, row.time_b_s), row.change_s, row.verdict) for row in changes]

    def as_log(change_s: float) -> float:
        return math.log(max(1 + change_s / before, sys.float_info.min))

    return TimeGap(after / before, _verdict(rows, comparison.threshold, as_log), [])
