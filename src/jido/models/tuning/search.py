"""Find the best setups without measuring them all. It times nothing itself.

Each probe includes the best setup so far, and is scored against that, so the machine's drift
between probes cancels.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import median
from typing import Protocol

from jido.models.tuning.space import Family, Setup, Space
from jido.schema.tuning import CONFIRMING_CALLS

_PROBE_ROUNDS, _FINAL_ROUNDS = 3, 8
_FINALISTS, _FINAL_SHARE = 5, 0.8
_USUAL_TAIL = 1.1
"""The least that a p99 lies above a median."""
_LEAST_GAIN = 1.03
_SLACK = 1.15
# What a family's best must reach, of the best of all, before more is spent on it.
_SHARE_FOR_LAYOUTS, _SHARE_FOR_COMPILING = 0.6, 0.7
_COMPILING_S = 60.0


@dataclass(frozen=True)
class Probed:
    rounds_s: Sequence[float]
    """The time of a call in each round. The setups of one probe share their rounds."""
    is_exact_enough: bool


class Prober(Protocol):
    def probe(self, setups: Sequence[Setup], rounds: int) -> Mapping[Setup, Probed]:
        """In turns. One that fails is left out."""

    def keep_only(self, setups: Iterable[Setup]) -> None:
        """The others will hardly be probed again."""


@dataclass(frozen=True)
class Score:
    rate: float
    """Samples a second, on the scale of the first probe."""
    call_s: float
    is_exact_enough: bool


class SetupSearch:
    def __init__(
        self,
        space: Space,
        prober: Prober,
        max_p99_s: float | None,
        confirming_s: float,
        left_s: Callable[[], float],
        on_device: bool = False,
    ) -> None:
        """No batch grows past what can be confirmed in `confirming_s`."""
        self.scores: dict[Setup, Score] = {}
        self.cut_short = False
        self._space, self._prober, self._on_device = space, prober, on_device
        self._max_p99_s, self._confirming_s, self._left_s = max_p99_s, confirming_s, left_s
        self._batches, self._tried = list(space.points), set[Setup]()

    def run(self, compiling_is_optional: bool = True) -> None:
        first, *layouts = self._space.layouts
        compiled = [x for x in self._space.families if x.who.variant and compiling_is_optional]
        families = [each for each in self._space.families if each not in compiled]
        self._climb([Setup(each, *first, self._batches[0]) for each in families])
        able = [each for each in families if self._share(each) >= _SHARE_FOR_LAYOUTS]
        starts = [Setup(each, *layout, self._batches[0]) for each in able for layout in layouts]
        self._climb(starts)
        self._probe([setup for each in compiled if (setup := self._compiled_setup(each))])
        best = self.ranked()[:_FINALISTS]
        close = [x for x in best if self.scores[x].rate >= _FINAL_SHARE * self._best_rate()]
        if len(close) > 1:
            self._probe(close, _FINAL_ROUNDS)

    def ranked(self, tail: float = _USUAL_TAIL) -> list[Setup]:
        """Those that should meet the limits with a p99 of `tail` medians, the best first.

        Of two that are about as fast, the one that answers sooner is the better.
        """
        limit_s = self._max_p99_s
        left = {
            setup: score
            for setup, score in self.scores.items()
            if score.is_exact_enough and not (limit_s and score.call_s * tail > limit_s)
        }
        order = []
        while left:
            least = max(score.rate for score in left.values()) / _LEAST_GAIN
            order.append(
                min((x for x in left if left[x].rate >= least), key=lambda x: left[x].call_s)
            )
            del left[order[-1]]
        return order

    def _best_rate(self) -> float:
        return max((self.scores[each].rate for each in self.ranked()), default=0.0)

    def _share(self, family: Family) -> float:
        """Zero for one that misses the limit with all the threads, and so would with fewer."""
        own = [self.scores[each].rate for each in self.ranked() if each.family == family]
        return max(own) / self._best_rate() if own else 0.0

    def _compiled_setup(self, family: Family) -> Setup | None:
        """Compiling takes a minute, so it is tried once, where its eager form did best."""

        def is_eager_form(other: Family) -> bool:
            own, theirs = ((x.who.backend, x.who.env, x.dtype) for x in (family, other))
            return own == theirs and not other.who.variant

        eager = [
            x for x in self.scores if is_eager_form(x.family) and self.scores[x].is_exact_enough
        ]
        in_time = [each for each in self.ranked() if each in eager]
        if not eager:
            return None
        best = in_time[0] if in_time else min(eager, key=lambda each: self.scores[each].call_s)
        score, limit_s = self.scores[best], self._max_p99_s
        promising = score.rate >= _SHARE_FOR_COMPILING * self._best_rate() and not (
            limit_s and score.call_s * _SHARE_FOR_COMPILING > limit_s
        )
        if not (promising or self._on_device):
            return None
        if self._left_s() < _COMPILING_S:
            self.cut_short = True
            return None
        return replace(best, family=family)

    def _climb(self, setups: Sequence[Setup]) -> None:
        """Raise each one's batch for as long as that may lead to the best."""
        while setups := [each for each in setups if each not in self._tried]:
            self._probe(setups)
            setups = [larger for each in setups if (larger := self._next(each))]
            self._prober.keep_only(self.ranked()[:_FINALISTS])

    def _next(self, setup: Setup) -> Setup | None:
        at, score = self._batches.index(setup.batch), self.scores.get(setup)
        if score is None or not score.is_exact_enough or at + 1 == len(self._batches):
            return None
        larger = replace(setup, batch=self._batches[at + 1])
        below = [self.scores.get(replace(setup, batch=each)) for each in self._batches[:at]]
        # A call's time is about a constant plus a time for each sample.
        per_sample_s = 0.0
        if below and below[-1]:
            grown = setup.batch / score.rate - self._batches[at - 1] / below[-1].rate
            share = grown / (setup.batch - self._batches[at - 1]) * score.rate
            per_sample_s = score.call_s / setup.batch * min(max(share, 0.0), 1.0)
        call_s = score.call_s + per_sample_s * (larger.batch - setup.batch)
        if self._max_p99_s and max(score.call_s * _USUAL_TAIL, call_s) > self._max_p99_s:
            return None
        if call_s * CONFIRMING_CALLS / setup.streams > self._confirming_s:
            return None
        if not (below and below[-1]):
            return (
                larger if score.rate * self._batches[-1] / setup.batch > self._best_rate() else None
            )
        most = score.rate * score.call_s / setup.batch / per_sample_s if per_sample_s else None
        if most and most * _SLACK < self._best_rate():
            return None
        # One probe may be unlucky, so a batch is given up after two steps without a gain.
        earlier = [each.rate for each in below[:-1] if each]
        stalled = earlier and max(score.rate, below[-1].rate) < _LEAST_GAIN * max(earlier)
        return None if stalled else larger

    def _probe(self, setups: Sequence[Setup], rounds: int = _PROBE_ROUNDS) -> None:
        if not setups:
            return
        if self.scores and self._left_s() <= 0:
            self.cut_short = True
            self._tried.update(setups)
            return
        anchor = next(iter(self.ranked() or self.scores), None)
        readings = self._prober.probe(
            list(dict.fromkeys([*filter(None, [anchor]), *setups])), rounds
        )
        self._tried.update(setups)
        for lost in {anchor, *setups} - {*readings, None}:
            self.scores.pop(lost, None)  # type: ignore[arg-type]
        if anchor not in readings:
            anchor = next(iter(readings), None)
        if anchor is None:
            return
        pace_s = readings[anchor].rounds_s
        known = self.scores.get(anchor)
        anchor_s = anchor.batch * anchor.streams / known.rate if known else median(pace_s)
        for setup, reading in readings.items():
            ratio = median(a / b for a, b in zip(reading.rounds_s, pace_s, strict=False))
            rate = setup.batch * setup.streams / (ratio * anchor_s)
            self.scores[setup] = Score(rate, median(reading.rounds_s), reading.is_exact_enough)
