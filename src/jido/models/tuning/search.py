"""Find the best setups without measuring them all. It times nothing itself.

Each probe includes the best setup so far, and is scored against that, so the machine's drift
between probes cancels.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from statistics import median
from typing import Protocol

from jido.analysis.grouping import grouped
from jido.models.tuning.batches import LEAST_GAIN, BatchSearch, Score
from jido.models.tuning.space import Family, Setup, Space
from jido.schema.tuning import CONFIRMING_CALLS, CONFIRMING_PASSES

_PROBE_ROUNDS, _FINAL_ROUNDS = 3, 8
_FINALISTS, _FINAL_SHARE = 5, 0.8
_USUAL_TAIL = 1.1
"""The least that a p99 lies above a median."""
_PLANNED_TAIL = 1.15
# What a setup must reach, of the best of all, before more is spent on it.
_SHARE_FOR_VARIANTS, _SHARE_FOR_COMPILING = 0.6, 0.7
_COMPILING_S = 30.0
_MOST_GAIN_OF_COMPILING = 10.0


@dataclass(frozen=True)
class Limits:
    call_s: float | None = None
    """On the p99 of a call, or of a text generator's later tokens."""
    first_token_s: float | None = None

    def used(self, call_s: float, first_token_s: float) -> float:
        """The share of the limit that is nearest."""
        pairs = ((call_s, self.call_s), (first_token_s, self.first_token_s))
        return max((time_s / limit_s for time_s, limit_s in pairs if limit_s), default=0.0)


@dataclass(frozen=True)
class Probed:
    rounds_s: Sequence[float]
    """The time of a call in each round. The setups of one probe share their rounds."""
    first_token_s: float = 0.0
    tail: float = 1.0
    """Its longest texts' call over the mean one."""
    unchecked: bool = False


class Prober(Protocol):
    def probe(self, setups: Sequence[Setup], rounds: int) -> Mapping[Setup, Probed]:
        """In turns, after a brief check. One that fails is left out."""

    def check(self, setup: Setup) -> bool:
        """Whether a setup that has been probed is exact enough, on all the samples."""

    def keep_only(self, setups: Iterable[Setup]) -> None:
        """The others will hardly be probed again."""


class SetupSearch:
    def __init__(
        self,
        space: Space,
        prober: Prober,
        limits: Limits,
        confirming_s: float,
        left_s: Callable[[], float],
    ) -> None:
        """No batch grows past what can be confirmed in `confirming_s`."""
        self.scores: dict[Setup, Score] = {}
        self.exact: dict[Family, bool] = {}
        """Of those that have been checked on all the samples."""
        self.unchecked: set[Setup] = set()
        """The setups whose answers nothing could check. They count only where no other does."""
        self.cut_short, self.limits = False, limits
        self._space, self._prober = space, prober
        self._confirming_s, self._left_s = confirming_s, left_s
        self._batches, self._tried = list(space.points), set[Setup]()
        self._paces: list[float] = []
        """How slow the machine was in each probe, beside the first."""

    def run(self, every_family: bool = False) -> None:
        """What is cheap to try comes first, so that a short budget is well spent."""
        (layout, *layouts), plainest = self._space.layouts, self._space.families[0]
        kinds = grouped(self._space.likeliest_first(), lambda family: family.kind)
        self._try_briefly(list(kinds.values()))
        for setup in sorted(self.scores, key=lambda each: -self.scores[each].rate):
            self._climb(setup)
            if "graph" in setup.family.techniques and self._has_failed(setup.family):
                plain = (x for x in kinds[setup.family.kind] if "graph" not in x.techniques)
                self._try([self._start_of(each) for each in islice(plain, 1) if not each.compiles])
        if self._is_new(plainest) and not plainest.compiles:  # The gain is stated against it.
            self._probe([Setup(plainest, *layout, self._batches[0])])
        for leader in self._leaders(_SHARE_FOR_VARIANTS):
            for family in kinds[leader.family.kind]:
                if not family.compiles and self._may_gain(family):
                    self._try([replace(leader, family=family)])
        for leader in self._leaders(_SHARE_FOR_VARIANTS):
            self._try([Setup(leader.family, *each, self._batches[0]) for each in layouts])
        self._try_compiling(kinds)
        for family in self._space.likeliest_first():
            if self._is_new(family) and (every_family or self._is_last_hope(family)):
                self._try([self._start_of(family)])
        best = self.ranked()[:_FINALISTS]
        close = [x for x in best if self.scores[x].rate >= _FINAL_SHARE * self._best_rate()]
        if len(close) > 1:
            self._probe(close, _FINAL_ROUNDS)

    def used(self, setup: Setup) -> float:
        """The share of the nearest limit that its usual times take."""
        return self._used_by(self.scores[setup])

    def _used_by(self, score: Score) -> float:
        return self.limits.used(score.call_s * score.tail, score.first_token_s)

    def ranked(self, tail: float = _USUAL_TAIL) -> list[Setup]:
        """Those that should meet the limits with a p99 of `tail` medians, the best first.

        Of two that are about as fast, the one that answers sooner is the better.
        """
        left, order = sorted(self._able(tail), key=lambda pair: -pair[1].rate), []
        while left:
            close = [x.call_s for _, x in left if x.rate * LEAST_GAIN >= left[0][1].rate]
            order.append(left.pop(close.index(min(close)))[0])
        return order

    def _able(self, tail: float) -> Iterator[tuple[Setup, Score]]:
        exact = {x: score for x, score in self.scores.items() if self.exact.get(x.family, True)}
        checked = {x: score for x, score in exact.items() if x not in self.unchecked}
        has_checked = any(self._used_by(score) <= 1 for score in checked.values())
        for setup, score in (checked if has_checked else exact).items():
            if self._used_by(score) * tail <= 1:
                yield setup, score

    def _best_rate(self) -> float:
        return max((score.rate for _, score in self._able(_USUAL_TAIL)), default=0.0)

    def _leaders(self, share: float) -> list[Setup]:
        """The best setup of each engine and dtype that may reach this share of the best of all."""

        def may_reach(setup: Setup) -> bool:
            scores = [self.scores[setup], *self._batch_search(setup).guesses.values()]
            return max(each.rate for each in scores) >= share * self._best_rate()

        kinds = grouped(self.ranked(), lambda setup: setup.family.kind)
        return [setups[0] for setups in kinds.values() if may_reach(setups[0])]

    def _is_new(self, family: Family) -> bool:
        return all(each.family != family for each in self._tried)

    def _has_failed(self, family: Family) -> bool:
        lost = (each.family == family for each in self._tried - self.scores.keys())
        return any(lost) or not self.exact.get(family, True)

    def _relatives(self, family: Family) -> list[Setup]:
        """The exact setups of its engine and dtype. The best is first, or else the quickest."""
        ranked = self.ranked()
        others = sorted((setup for setup, _ in self._able(0.0)), key=self.used)
        return [x for x in dict.fromkeys([*ranked, *others]) if x.family.kind == family.kind]

    def _start_of(self, family: Family) -> Setup:
        """Where another mode of its engine and dtype did best."""
        usual = Setup(family, *self._space.layouts[0], self._batches[0])
        return replace(next(iter(self._relatives(family)), usual), family=family)

    def _may_gain(self, family: Family) -> bool:
        """A graph runs the same kernels as its plain form, without the cost of launching them."""
        alike = (x.family for x in self._relatives(family) if x.family.padding == family.padding)
        graphs = (each.techniques for each in alike)
        return self._is_new(family) and family.techniques | {"graph"} not in graphs

    def _is_last_hope(self, family: Family) -> bool:
        near = (self.used(each) < _MOST_GAIN_OF_COMPILING for each in self._relatives(family))
        return not self.ranked() and any(near) and self._has_time_for(family)

    def _has_time_for(self, family: Family) -> bool:
        enough = self._left_s() > (_COMPILING_S if family.compiles else 0)
        self.cut_short |= not enough
        return enough

    def _try_briefly(self, kinds: Sequence[Sequence[Family]]) -> None:
        """Each engine and dtype at the smallest batch, in its likeliest mode that works."""
        while kinds:
            setups = [Setup(each[0], *self._space.layouts[0], self._batches[0]) for each in kinds]
            self._probe(setups)
            failed = (x for x, setup in zip(kinds, setups, strict=True) if setup not in self.scores)
            kinds = [
                modes[1:]
                for modes in failed
                if modes[1:] and modes[1].compiles <= modes[0].compiles
            ]

    def _try_compiling(self, kinds: Mapping[object, Sequence[Family]]) -> None:
        """It takes a minute, so only the best dtype gets it, with the techniques that did best."""
        for leader in self._leaders(0.0 if self._space.on_device else _SHARE_FOR_COMPILING):
            own = leader.family.techniques
            modes = [x for x in kinds[leader.family.kind] if x.compiles and self._is_new(x)]
            for family in sorted(modes, key=lambda each: len(each.techniques ^ own)):
                if not self._has_time_for(family):
                    return
                self._try([setup := replace(leader, family=family)])
                if setup in self.scores and any(
                    x.who == family.who and self._is_new(x) for x in modes
                ):
                    continue  # The same mode with its other padding.
                if setup in self.scores or "graph" not in family.techniques:
                    return

    def _try(self, setups: Sequence[Setup]) -> None:
        self._probe(new := [each for each in setups if each not in self._tried])
        for setup in new:
            self._climb(setup)

    def _climb(self, setup: Setup) -> None:
        """Change its batch for as long as that may lead to the best."""
        while True:
            batch = self._batch_search(setup).next(self._best_rate(), self._largest_step)
            if not (batch or setup in self.ranked()[:1]) or not self._is_exact(setup):
                break
            if not (batch and self._has_time_for(setup.family)):
                break
            self._probe([setup := replace(setup, batch=batch)])
        self._prober.keep_only(self.ranked()[:_FINALISTS])

    def _is_exact(self, setup: Setup) -> bool:
        if setup.family not in self.exact and self._left_s() > 0:
            self.exact[setup.family] = self._prober.check(setup)
        return self.exact.get(setup.family, True)

    def _largest_step(self, batch: int) -> int:
        """An accelerator's time hardly grows at first."""
        leaders = [each.batch for each in self.ranked()[:1]]
        return max([4 * batch, *leaders]) if self._space.on_device else 2 * batch

    def _batch_search(self, setup: Setup) -> BatchSearch:
        def fits(score: Score, tail: float = _USUAL_TAIL) -> bool:
            return self._used_by(score) * tail <= 1

        def is_worth_trying(score: Score) -> bool:
            confirming_s = score.call_s * CONFIRMING_CALLS / setup.streams
            confirming_s += score.first_token_s * CONFIRMING_PASSES
            return fits(score, _PLANNED_TAIL) and confirming_s <= self._confirming_s

        own = (replace(setup, batch=each) for each in self._batches)
        tried = {each.batch: self.scores.get(each) for each in own if each in self._tried}
        quickest_s = min((self.scores[x].call_s for x in self._relatives(setup.family)), default=0)
        return BatchSearch(self._batches, tried, fits, is_worth_trying, quickest_s)

    def _probe(self, setups: Sequence[Setup], rounds: int = _PROBE_ROUNDS) -> None:
        if not setups:
            return
        self._tried.update(setups)
        if self.scores and self._left_s() <= 0:
            self.cut_short = True
            return
        anchor = next(iter(self.ranked() or self.scores), None)
        readings = self._prober.probe(
            list(dict.fromkeys([*filter(None, [anchor]), *setups])), rounds
        )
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
            self.scores[setup] = Score(rate, 0.0, reading.first_token_s, reading.tail)
            (self.unchecked.add if reading.unchecked else self.unchecked.discard)(setup)
        self._paces.append(median(pace_s) / anchor_s)
        pace = median(self._paces)
        for setup, score in self.scores.items():
            call_s = pace * setup.batch * setup.streams / score.rate
            self.scores[setup] = replace(score, call_s=call_s)
