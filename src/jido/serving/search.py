"""Which number of users to try next, and when a level has been held for long enough.

It sends nothing, so it is tested on simulated servers. A search glances at each level only until
it has a first impression. The levels that the answer rests on are held until it is sure.
"""

import math
from collections.abc import Sequence

from jido.analysis import load_requests as figures
from jido.analysis.derive.load import (
    BUSY_CLIENT,
    LEAST_SURE_S,
    adjacent,
    derive_point,
    is_settled,
    knee,
    unsettled_around_knee,
)
from jido.schema.load import MAX_USERS, LoadPoint, LoadSettings

_LEAST_GLANCE_S = 0.2
_MOST_GROWTH = 4
_KNEE_RESOLUTION = 1 / 8


def bracket(points: Sequence[LoadPoint]) -> tuple[LoadPoint | None, LoadPoint | None]:
    """The lowest point that misses the limits, and before it the highest that meets them."""
    ordered = sorted(points, key=lambda point: point.level)
    high = next((point for point in ordered if point.within_limits is False), None)
    below = [p for p in ordered if p.within_limits and (high is None or p.level < high.level)]
    return below[-1] if below else None, high


def _can_rise(top: LoadPoint) -> bool:
    return top.level < MAX_USERS and top.client_cpu_share <= BUSY_CLIENT


def _is_closed(low: LoadPoint | None, high: LoadPoint | None) -> bool:
    if high is None:
        return low is not None and not _can_rise(low)
    return adjacent(low.level if low else 0, high.level)


def next_users(points: Sequence[LoadPoint], asked: LoadSettings) -> int | None:
    """None once the answer is known. A level that is named again is measured afresh."""
    if not points:
        return 1
    if not asked.has_limits:
        return _towards_the_knee(points)
    low, high = bracket(points)
    if high is None and low and _can_rise(low):
        growth = min(max(1 / max(_strain(low, asked), 1e-9), 2), _MOST_GROWTH)
        return min(int(low.level * growth), MAX_USERS)
    if low and high and not adjacent(low.level, high.level):
        return _between(low, high, asked)
    return next((end.concurrency for end in (low, high) if end and not end.decided), None)


def _strain(point: LoadPoint, asked: LoadSettings) -> float:
    return figures.usual_strain(figures.counted(point, asked), asked)


def _between(low: LoadPoint, high: LoadPoint, asked: LoadSettings) -> int:
    """Where a straight line meets the limit, since a queue's wait grows with each user."""
    under, over = _strain(low, asked), _strain(high, asked)
    share = (1 - under) / (over - under) if under < over < math.inf else 0.5
    users = round(low.level + min(max(share, 0.25), 0.75) * (high.level - low.level))
    return int(min(max(users, low.level + 1), high.level - 1))


def _towards_the_knee(points: Sequence[LoadPoint]) -> int | None:
    """It doubles until twice has gained nothing, looks just under the knee, and makes sure."""
    ordered = sorted(points, key=lambda point: point.level)
    found, top = knee(ordered), ordered[-1]
    if found is None:
        return None
    if top.within_limits and _can_rise(top) and top.level < 4 * found.level:
        return min(2 * int(top.level), MAX_USERS)
    below = max((point.level for point in ordered if point.level < found.level), default=0)
    if found.level - below > max(1, _KNEE_RESOLUTION * found.level):
        return int(below + found.level) // 2
    return next((point.concurrency for point in unsettled_around_knee(ordered)), None)


def is_enough(
    point: LoadPoint, others: Sequence[LoadPoint], asked: LoadSettings, must_be_sure: bool
) -> bool:
    """Whether the level that is being held can end. `others` are the levels before it."""
    derive_point(point, asked)
    held_s = point.to_s - point.from_s
    own = figures.counted(point, asked)
    users = figures.in_flight(point, own)
    if not asked.searches or (must_be_sure and not asked.has_limits):
        return is_settled(point)
    if figures.meets(own, asked, users, sure=False) is None or held_s < _LEAST_GLANCE_S:
        return False
    if not asked.has_limits:
        turns = point.requests >= max(3 * users, 8)
        return point.within_limits is False or (turns and held_s >= LEAST_SURE_S)
    # Staying on at a level that ends the search saves warming it up again.
    ends = bracket([*others, point])
    if must_be_sure or (_is_closed(*ends) and any(end is point for end in ends)):
        return point.decided
    return True
