"""Share out the time of intervals that overlap, such as the kernels of several streams."""

from collections.abc import Sequence

import numpy as np


class Timeline:
    """A moment goes to the intervals of the lowest rank that cover it, in equal parts."""

    def __init__(
        self, starts: Sequence[float], lengths: Sequence[float], ranks: Sequence[int] | int = 0
    ) -> None:
        # Times since 1970 leave a float too few digits for a length to be added.
        self._origin = min(starts)
        begins = np.asarray(starts) - self._origin
        self._edges, places = np.unique([begins, begins + lengths], return_inverse=True)
        first, last = places.reshape(2, -1)
        widths, size = np.diff(self._edges), len(self._edges)
        free, self._given = np.ones(size - 1, bool), {}
        for rank in np.unique(ranks):
            own = np.broadcast_to(ranks, begins.shape) == rank
            change = np.bincount(first[own], minlength=size) - np.bincount(
                last[own], minlength=size
            )
            running = np.cumsum(change)[:-1]
            parts = widths * (free & (running > 0)) / np.maximum(running, 1)
            self._given[rank] = np.append(0.0, np.cumsum(parts))
            free &= running == 0
        self._busy = np.append(0.0, np.cumsum(widths * ~free))

    def shares_us(
        self, starts: Sequence[float], lengths: Sequence[float], ranks: Sequence[int] | int = 0
    ) -> list[float]:
        """The time that goes to each of its intervals, or to a part of one."""
        begins, shares = np.asarray(starts) - self._origin, np.zeros(len(starts))
        for rank, given in self._given.items():
            before, after = (np.interp(x, self._edges, given) for x in (begins, begins + lengths))
            shares += np.maximum(after - before, 0.0) * (np.asarray(ranks) == rank)
        return list(shares.tolist())

    def idle_us(self, start: float, end: float) -> float:
        if end <= start:
            return 0.0
        before, after = np.interp(
            [start - self._origin, end - self._origin], self._edges, self._busy
        )
        return max(end - start - float(after - before), 0.0)
