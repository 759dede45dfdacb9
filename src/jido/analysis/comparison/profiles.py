"""Which operators account for the change between two profiles."""

import math
from collections.abc import Sequence, Set
from statistics import median

from jido.analysis.grouping import grouped
from jido.analysis.stats import DRIFT_GAP, LUCK_GAP
from jido.schema.comparison import ComparedCase, Named, OperatorChange
from jido.schema.profile import ModelProfile, Operator
from jido.schema.result import Case, Verdict

_LEAST_PASSES = 3
_LEAST_SHARE = 0.01
_LEAST_ROWS = 3
"""Fewer rows cannot show the machine's drift, so the whole pass stands in for them."""


def is_pass(case: Case | Named) -> bool:
    """Whether a case timed a profile's whole pass, and not the replay of one operator."""
    return case.op.endswith("_pass") and "model" in case.params


def _verdict(
    a: Operator | None, b: Operator | None, total_s: float, drift: float, passes: Set[Verdict]
) -> Verdict:
    """Two profiles are two processes at two times, so only a wide and steady gap counts.

    `drift` is the logarithm of the change that most rows share, which may be the machine's. A row
    that only moved with the others is called faster or slower only if a whole pass was.
    """
    before, after = (each.time_s if each else 0.0 for each in (a, b))
    way: Verdict = "slower" if after > before else "faster"
    clear = abs(after - before) >= _LEAST_SHARE * total_s
    if a and b:
        quicker, slower = (a, b) if after > before else (b, a)
        least = LUCK_GAP + max(drift if after > before else -drift, 0)
        if way in passes or not passes:
            least = min(least, DRIFT_GAP)
        wide = not quicker.time_s or math.log(slower.time_s / quicker.time_s) > least
        enough = min(len(a.passes_s), len(b.passes_s)) >= _LEAST_PASSES
        clear = clear and wide and enough and _middle(quicker)[1] < _middle(slower)[0]
    return way if clear else "inconclusive"


def _middle(row: Operator) -> tuple[float, float]:
    """The range of its passes, less a fifth at each end."""
    ordered = sorted(row.passes_s)
    return ordered[len(ordered) // 5], ordered[-1 - len(ordered) // 5]


def operator_changes(
    a: ModelProfile, b: ModelProfile, cases: Sequence[ComparedCase]
) -> list[OperatorChange]:
    """The largest first. Rows match whatever their dtype, or a lone phase's name."""
    lone = len(a.phases) == len(b.phases) == 1
    keys = [grouped(x.operators, lambda row: row.key[lone:-1]) for x in (a, b)]
    pairs = [[_merged(side.get(key, [])) for side in keys] for key in {**keys[0], **keys[1]}]
    both = (
        (old, new)
        for old, new in pairs
        if old and new and min(old.share, new.share) >= _LEAST_SHARE
    )
    logs = [math.log(new.time_s / old.time_s) for old, new in both if old.time_s and new.time_s]
    passes = [case for case in cases if is_pass(case)]
    if len(logs) < _LEAST_ROWS:
        logs = [math.log(case.ratio) for case in passes] or [0.0]
    drift, verdicts, changes = median(logs), {case.verdict for case in passes}, []
    for old, new in pairs:
        named = new or old
        assert named
        before, after = (each.time_s if each else 0.0 for each in (old, new))
        total_s = sum(x.total_s for x in (b if new else a).phases if x.name == named.phase)
        changes.append(
            OperatorChange(
                **named.model_dump(include={"op", "shape", "params", "phase", "layers"}),
                calls_a=old.calls if old else 0,
                calls_b=new.calls if new else 0,
                time_a_s=before,
                time_b_s=after,
                change_s=after - before,
                verdict=_verdict(old, new, total_s, drift, verdicts),
            )
        )
    return sorted(changes, key=lambda each: -abs(each.change_s))


def _merged(rows: list[Operator]) -> Operator | None:
    if len(rows) < 2:
        return next(iter(rows), None)
    sums = {name: sum(getattr(row, name) for row in rows) for name in ("calls", "time_s")}
    passes_s = list(map(sum, zip(*(row.passes_s for row in rows), strict=False)))
    return rows[0].model_copy(update={**sums, "passes_s": passes_s})
