"""What follows from a profile's rows: their sums, their shares, their limits and their replays."""

from collections.abc import Sequence

from jido.analysis import gpu_limits, shares
from jido.analysis.comparison.ranking import Row, fastest_first, never_wrong, rows_of
from jido.analysis.grouping import grouped
from jido.analysis.rates import problem_of
from jido.ops import OPERATIONS
from jido.schema.device import Device
from jido.schema.machine import CpuCeilings
from jido.schema.profile import ModelProfile, Operator, ReplayTime
from jido.schema.result import Result


def derive_profile(result: Result, profile: ModelProfile) -> None:
    by_phase = grouped(profile.operators, lambda row: row.phase)
    timings = {case.op: case.timing for case in result.results}
    for phase in profile.phases:
        phase.total_s = sum(row.time_s for row in by_phase.get(phase.name, []))
        plain = timings.get(f"{phase.name.replace(' ', '_')}_pass")
        phase.unprofiled_s = plain.median_s if plain else None
    profile.total_s = total_s = sum(row.time_s for row in profile.operators)
    for row in profile.operators:
        row.share = row.time_s / total_s if total_s else 1 / len(profile.operators)
        row.peak_share_pct = row.bound = row.limit_s = None
    if limits := limits_of(result, profile):
        for rows in by_phase.values():
            _hold_against(rows, limits)
    add_replay_times(result)


def limits_of(result: Result, profile: ModelProfile) -> CpuCeilings | Device | None:
    if profile.device == "cpu":
        threads = result.settings.threads or result.machine.cpu.usable_cores
        return result.ceilings_for(threads) if profile.is_local else None
    if profile.from_trace:
        return gpu_limits.known_by_name(profile.device)
    return next((each for each in result.machine.devices if each.id == profile.device), None)


def link_of(limits: CpuCeilings | Device | None) -> gpu_limits.PcieLink | None:
    if not isinstance(limits, Device):
        return None
    return gpu_limits.reported(limits) or gpu_limits.built_for(limits)


def _has_weights(row: Operator) -> bool:
    return row.op == "matmul" or "conv" in row.op


def _hold_against(phase: Sequence[Operator], limits: CpuCeilings | Device) -> None:
    """Set each row's limit, where its work and the machine's rate for its dtype are known."""
    # Every other layer's weights pass through the caches before one is read again.
    weights = sum(row.bytes or 0 for row in phase if _has_weights(row))
    for row in phase:
        if row.flops is None or not (row.bytes and row.running_s):
            continue
        if row.crosses_link:
            link = link_of(limits)
            least = shares.LeastTime(0.0, row.bytes / link.gbs / 1e9) if link else None
        elif isinstance(limits, CpuCeilings):
            held = round(weights if _has_weights(row) else row.bytes / row.calls)
            least = shares.least_on_cpu(limits, row.dtype or "", row.flops, row.bytes, held)
        else:
            least = shares.least_on_accelerator(limits, row.dtype or "", row.flops, row.bytes)
        saving = OPERATIONS[row.op].max_saving if row.op in OPERATIONS else 1.0
        if least and (share := least.share(row.running_s, saving)).pct is not None:
            row.peak_share_pct, row.limit_s = share.pct, least.seconds
            row.bound = "link" if row.crosses_link else share.bound


def add_replay_times(result: Result) -> list[tuple[Operator, list[Row]]]:
    """Returns each row of the profile with all the cases that replayed it, sound or not."""
    assert result.profile

    def work(row: Row) -> object:
        """Its params less those at their defaults, as a row has them."""
        if (problem := problem_of(row.case)) is None:
            return None
        asked = {pair for pair in problem.asked.items() if pair not in problem.op.params.items()}
        return problem.op.name, problem.shape_text, frozenset(asked)

    by_work, found = grouped(never_wrong(rows_of(result)), work), []
    for operator in result.profile.operators:
        own = by_work.get((operator.op, operator.shape, frozenset(operator.params.items())), [])
        operator.replays = [
            ReplayTime(
                backend=row.case.label,
                dtype=row.case.dtype or "",
                time_s=row.seconds * operator.calls,
                case_id=row.case.case_id,
            )
            for row in fastest_first([each for each in own if not each.case.emulated])
        ]
        best = operator.faster_replay
        operator.best_backend, operator.best_dtype = (
            (best.backend, best.dtype) if best else (None, None)
        )
        operator.best_time_s = best.time_s if best else None
        found.append((operator, own))
    return found
