"""What the cases of a whole run show together of the machine that timed them."""

import math
from functools import cached_property
from statistics import median

from jido.analysis import undisturbed
from jido.analysis.stats import kept
from jido.schema.result import Result

# If noise is normal, the best of eight rounds has an interval this many times its lead.
_INTERVAL_PER_LEAD = 3.0


class Noise:
    def __init__(self, result: Result) -> None:
        timed = ((case, case.timing) for case in result.results if case.timing)
        self._timings = {
            case.case_id: timing
            for case, timing in timed
            if not case.emulated and undisturbed.applies(case, timing) and kept(timing.rounds)[1:]
        }
        self._shifts: dict[Noise, float] = {}

    @cached_property
    def doubt(self) -> float:
        """The least half width of any case's undisturbed time.

        Where best rounds usually stand alone, the machine has no undisturbed speed to find. And
        where many cases have a lucky process, the others may have had two.
        """
        if not (timings := self._timings.values()):
            return 0.0
        lucks = sorted(map(undisturbed.luck, timings))
        typical_lead = median(map(undisturbed.lead, timings))
        return max(_INTERVAL_PER_LEAD * typical_lead, lucks[3 * (len(lucks) - 1) // 4])

    def shift_to(self, later: "Noise") -> float:
        """The logarithm of the median case's change in time."""
        if later not in self._shifts:
            changes = [
                math.log(undisturbed.time_s(later._timings[name]) / undisturbed.time_s(timing))
                for name, timing in self._timings.items()
                if name in later._timings
            ]
            self._shifts[later] = median(changes or [0.0])
        return self._shifts[later]
