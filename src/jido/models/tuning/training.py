"""`jido tune --train`: the largest batch that fits with headroom, and the fastest."""

import math
from collections.abc import Iterator, Mapping, Sequence

from jido.analysis.derive.training import MOST_ERROR, USABLE_SHARE
from jido.errors import UsageError
from jido.harness.placement import Placement
from jido.harness.session import Session
from jido.models.engine import Params
from jido.models.inputs import OwnInputs
from jido.models.measurer import require_a_measurement
from jido.models.original import Original
from jido.models.training import Trainer, TrainingEngine, engines_for, room_bytes, trainer_for
from jido.schema.machine import Scan
from jido.schema.record import Notice
from jido.schema.result import Case, Result
from jido.schema.tuning import Tuning
from jido.worker import feeds

MOST_TRIALS = 4
_MOST_BATCH = 1 << 16
_AIM = 0.98
"""A trial that misses the limit by a little is lost, so each aims just under it."""
_STEPS_IN_A_TRIAL = 8
_USUAL_TRIAL_S = 60.0


def _rounded(batch: float) -> int:
    """Down to a multiple of 8 or of 2, which kernels favour, where little is lost by it."""
    unit = 8 if batch >= 128 else 2 if batch >= 16 else 1
    return int(batch // unit * unit)


def next_batch(
    peaks: Mapping[int, float], limit: float, most: int, sample_bytes: float, gradient_bytes: float
) -> int | None:
    """The batch to try next, if one is worth it. A trial that ran out has an infinite peak.

    Memory is flat while the gradients set the peak. Then activations do, which are held before
    the gradients are, and it grows in a line. So the second trial goes half of the way by a guess
    at `sample_bytes`, to get on that line, and the others follow the line to the limit.
    """
    low = max((batch for batch, peak in peaks.items() if peak <= limit), default=0)
    high = min((batch for batch in peaks if batch > low), default=most + 1)
    if not low:
        return 1 if high > 1 else None
    first, *later = sorted(batch for batch, peak in peaks.items() if peak < math.inf)
    start = peaks[first] - gradient_bytes  # The line begins no lower.
    on_line = [x for x in later if peaks[x] > peaks[first] + gradient_bytes / 4]
    if not later:
        aim = low + (limit - start) / (2 * sample_bytes)
    elif not on_line and high not in later:
        aim = 3 * low  # Even a trial that is too large shows the line.
    else:
        b = high if high in later else low
        a = max((each for each in on_line if each < b), default=first)
        slope = max(peaks[b] - (start if a == first else peaks[a]), 1e-3 * limit) / (b - a)
        aim = b + (_AIM * limit - peaks[b]) / slope
    if not on_line:
        aim = max(aim, low + 1)
    if high in peaks and aim >= high:
        aim = math.sqrt(low * high)
    batch = _rounded(min(aim, most))
    return batch if low < batch < high else None


class TrainingSearch:
    def __init__(
        self,
        result: Result,
        original: Original,
        placement: Placement,
        found: Scan,
        own: OwnInputs | None,
    ) -> None:
        model = result.settings.model
        assert model
        assert model.tune
        self.result, self._original, self._placement = result, original, placement
        self._points, self._cap = original.points(), model.tune.max_memory_bytes
        if len({str({**each, "batch": 0}) for each in self._points}) > 1:
            raise UsageError("jido tune takes one size for each dimension but the batch.")
        named = model.batch or "batch" in map(str.lower, model.dims)
        self._searches = "batch" in self._points[0] and not named
        alike = engines_for(original, placement, result.settings, found, own)
        self._engines = [engine for each in alike for engine in each]
        self._notices: dict[str, str] = {}
        self._guesses = room_bytes(placement) / 64, 0.0
        """The bytes of one sample's activations, and of the gradients, in the reference."""

    def require_a_measurement(self) -> None:
        require_a_measurement(self.result.results)

    def measure(self, session: Session) -> None:
        """A resumed search begins again, since the memory that is free has changed."""
        room = min(room_bytes(self._placement), self._cap or 1 << 62)
        name, budget_s = self._original.source.facts.name, self.result.settings.budget_s
        self.result.tuning = tuning = Tuning(
            model=name, max_p99_s=None, max_error=MOST_ERROR, memory_bytes=room
        )
        if self.result.results:
            session.add([], replacing=0)
        usual_s = budget_s or _USUAL_TRIAL_S * MOST_TRIALS * len(self._engines)
        session.announce("loading", lambda: max(usual_s - session.elapsed_s, 10))
        with trainer_for(session, self._original, self._placement) as trainer:
            for done, engine in enumerate(self._engines):
                # Each mode has an equal share of what is left.
                left_s = (budget_s or math.inf) - session.elapsed_s
                if done and left_s <= 0:
                    self._notices["budget"] = "The budget ran out before every mode was tried."
                    break
                ends_s = session.elapsed_s + left_s / (len(self._engines) - done)
                self._search(trainer, engine, room, ends_s)
        tuning.notices = [Notice(code=code, message=text) for code, text in self._notices.items()]

    def _search(self, trainer: Trainer, engine: TrainingEngine, room: int, ends_s: float) -> None:
        peaks: dict[int, float] = {}
        waiting = sorted(self._points, key=lambda point: point.get("batch", 1))
        while waiting:
            step = trainer.ready(engine, point := waiting.pop(0), room)
            batch, cases = point.get("batch", 1), trainer.time([step])
            trainer.session.save()
            if not cases or cases[0].status not in ("ok", "out_of_memory"):
                if peaks and self._searches:
                    self._stopped("A larger batch failed for another cause than memory")
                continue
            case = cases[0]
            if case.timing and not case.peak_memory_bytes:
                self._stopped("The peak of memory cannot be read here")
                continue
            peaks[batch] = case.peak_memory_bytes or math.inf
            if not case.timing:
                waiting = []  # Larger ones would run out too.
            if self._searches and len(peaks) < MOST_TRIALS:
                if saved := step.reference.get("saved_bytes"):
                    self._guesses = saved / batch, step.reference["trained_bytes"]
                left_s = ends_s - trainer.session.elapsed_s
                waiting = list(self._next(engine, peaks, room, left_s))

    def _next(
        self, engine: TrainingEngine, peaks: Mapping[int, float], room: int, left_s: float
    ) -> Iterator[Params]:
        first, limit = self._points[0], USABLE_SHARE * room
        elements = feeds.elements(self._original.inputs, {**first, "batch": 1})
        wanted = next_batch(peaks, limit, 1 << 40, *self._guesses)
        bounds = {
            "A larger batch has more inputs than jido takes": min(
                _MOST_BATCH, feeds.MAX_ELEMENTS // elements
            ),
            **self._time_bounds(self.result.results[-len(peaks) :], engine, left_s),
        }
        why, most = min(bounds.items(), key=lambda item: item[1])
        if wanted and wanted > most:
            self._stopped(why)
        if batch := next_batch(peaks, limit, most, *self._guesses):
            yield {**first, "batch": batch}

    def _time_bounds(
        self, trials: Sequence[Case], engine: TrainingEngine, left_s: float
    ) -> dict[str, int]:
        """The largest batches that there is time for, at the best rate so far."""
        timed = [(case, case.timing) for case in trials if case.timing]
        if not timed:
            return {}
        rate = max((case.samples_per_call or 1) / timing.median_s for case, timing in timed)
        step_s = max(left_s - (timed[0][0].compile_s or 0), 0) / _STEPS_IN_A_TRIAL
        asked = engine.options.tune
        most_s = asked.max_p99_s if asked and asked.max_p99_s else None
        return {
            **({"A larger batch would pass --max-p99": int(rate * most_s)} if most_s else {}),
            "The budget has no time for a larger batch": int(min(rate * step_s, _MOST_BATCH + 1)),
            "A larger batch would pass --timeout": int(rate * engine.settings.timeout_s / 4),
        }

    def _stopped(self, why: str) -> None:
        self._notices["not_largest"] = f"{why}, so a larger one than was tried may fit."
