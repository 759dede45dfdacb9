"""From the times of several passes to a profile's rows."""

from collections import Counter
from collections.abc import Mapping, Sequence
from statistics import fmean, median

from jido.analysis.grouping import grouped
from jido.profiling.attribution import PassTimes
from jido.profiling.work import OperatorWork
from jido.schema.profile import MOST_PASSES_KEPT, OTHERS, OUTSIDE, Operator, Phase

MAX_ROWS = 2000
_MOST_LAYERS, _LEAST_LAYER_SHARE = 3, 0.15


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
