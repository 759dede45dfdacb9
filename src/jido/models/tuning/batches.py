"""Which batch to try next. A call's time is about a constant, plus a time for each sample."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

LEAST_GAIN = 1.03
_SLACK = 1.15
"""How far a prediction may fall short."""
_MOST_GUESSED_CONSTANT = 0.25


@dataclass(frozen=True)
class Score:
    rate: float
    """Samples a second, on the scale of the first probe."""
    call_s: float
    """At the machine's usual pace over all the probes."""
    first_token_s: float = 0.0
    """For a text generator, whose call is one later step."""
    tail: float = 1.0
    """The call with the longest texts over the mean one, where their lengths vary."""


def _constant_share(at: int, time: float, other: int, other_time: float) -> float:
    """Of the time at batch `at`, by the line through both."""
    slope = (other_time - time) / (other - at)
    return 1 - min(max(slope * at / time, 0.0), 1.0) if time else 1.0


@dataclass(frozen=True)
class BatchSearch:
    """For one engine, mode, dtype and layout."""

    batches: Sequence[int]
    tried: Mapping[int, Score | None]
    """None where it failed, as for want of memory."""
    fits: Callable[[Score], bool]
    is_worth_trying: Callable[[Score], bool]
    """Of a prediction, which needs more room below the limits than a measurement."""
    quickest_s: float
    """The shortest call of its relatives, which stands for the constant until that is known."""

    @cached_property
    def _known(self) -> dict[int, Score]:
        return {batch: score for batch, score in self.tried.items() if score}

    @cached_property
    def _largest_that_fits(self) -> int:
        return max((batch for batch, score in self._known.items() if self.fits(score)), default=0)

    @cached_property
    def guesses(self) -> dict[int, Score]:
        """Of the batches worth trying, between the largest that fits and the next that does not."""
        known, low = self._known, self._largest_that_fits
        if not known:
            return {}
        high = min((batch for batch in self.tried if batch > low), default=self.batches[-1] + 1)
        at = low or min(known)
        other = high if low and high in known else max((x for x in known if x < at), default=None)
        between = ((x, self._guess(at, other, x)) for x in self.batches if low < x < high)
        return {batch: guess for batch, guess in between if self.is_worth_trying(guess)}

    def next(self, best_rate: float, most: Callable[[int], float]) -> int | None:
        """`most` gives the largest batch to go to, from one that fits."""
        known, low, guesses = self._known, self._largest_that_fits, self.guesses
        if not guesses or guesses[max(guesses)].rate * _SLACK < best_rate:
            return None
        if not low:
            return max(guesses)
        # One probe may be unlucky, so a batch is given up only once four times it gains nothing.
        earlier = [known[x].rate for x in known if 4 * x <= low]
        later = max(known[x].rate for x in known if low < 4 * x <= 4 * low)
        if earlier and later < LEAST_GAIN * max(earlier):
            return None
        batch = max((x for x in guesses if x <= most(low)), default=min(guesses))
        gains = guesses[batch].rate >= LEAST_GAIN * known[low].rate
        return batch if gains or (batch >= 2 * low and len(known) > 1) else None

    def _guess(self, at: int, other: int | None, batch: int) -> Score:
        known, own = self._known, self._known[at]
        if other:
            call = _constant_share(at, own.call_s, other, known[other].call_s)
            first = _constant_share(at, own.first_token_s, other, known[other].first_token_s)
        elif at == self.batches[0]:
            call = first = 1.0
        else:
            call, first = min(self.quickest_s / own.call_s, 1.0), 0.0
            call = call if own.first_token_s else min(call, _MOST_GUESSED_CONSTANT)
        longer, later = (share + (1 - share) * batch / at for share in (call, first))
        rate = own.rate * batch / at / longer
        return Score(rate, own.call_s * longer, own.first_token_s * later, own.tail)
