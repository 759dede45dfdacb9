"""Which batch to try next. A call's time is about a constant, plus a time for each sample."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

LEAST_GAIN = 1.03
_SLACK = 1.15
"""How far a prediction may fall short."""
_MOST_GUESSED_CONSTANT = 0.5


@dataclass(frozen=True)
class Score:
    rate: float
    """Samples a second, on the scale of the first probe."""
    call_s: float
    first_token_s: float = 0.0
    """For a text generator, whose call is one later step."""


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

    def next(self, best_rate: float, most: Callable[[int], float]) -> int | None:
        """`most` gives the largest batch to go to, from one that fits."""
        known = {batch: score for batch, score in self.tried.items() if score}
        if not known:
            return None
        low = max((batch for batch in known if self.fits(known[batch])), default=0)
        high = min((batch for batch in self.tried if batch > low), default=self.batches[-1] + 1)
        at = low or min(known)
        other = high if low and high in known else max((x for x in known if x < at), default=None)
        guesses = {x: self._guess(known, at, other, x) for x in self.batches if low < x < high}
        able = [batch for batch, guess in guesses.items() if self.is_worth_trying(guess)]
        if not able or guesses[able[-1]].rate * _SLACK < best_rate:
            return None
        if not low:
            return able[-1]
        # One probe may be unlucky, so a batch is given up only once four times it gains nothing.
        earlier = [known[x].rate for x in known if 4 * x <= low]
        later = max(known[x].rate for x in known if low < 4 * x <= 4 * low)
        if earlier and later < LEAST_GAIN * max(earlier):
            return None
        batch = max((x for x in able if x <= most(low)), default=able[0])
        gains = guesses[batch].rate >= LEAST_GAIN * known[low].rate
        return batch if gains or (batch >= 2 * low and len(known) > 1) else None

    def _guess(self, known: Mapping[int, Score], at: int, other: int | None, batch: int) -> Score:
        own = known[at]
        if other:  # The rates, unlike the times, are free of the machine's drift.
            call = _constant_share(at, at / own.rate, other, other / known[other].rate)
            first = _constant_share(at, own.first_token_s, other, known[other].first_token_s)
        elif at == self.batches[0]:
            call = first = 1.0
        else:
            call, first = min(self.quickest_s / own.call_s, 1.0), 0.0
            call = call if own.first_token_s else min(call, _MOST_GUESSED_CONSTANT)
        longer, later = (share + (1 - share) * batch / at for share in (call, first))
        rate = own.rate * batch / at / longer
        return Score(rate, own.call_s * longer, own.first_token_s * later)
