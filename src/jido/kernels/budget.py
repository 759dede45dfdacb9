"""Share a run's time among its cases, and foresee those that cannot be afforded."""

import math
from collections.abc import Callable, Hashable, Sequence
from time import perf_counter
from typing import Any

from jido.harness.sampler import MIN_ROUNDS
from jido.harness.scheduler import TimeLeft
from jido.schema.settings import Settings

BUDGET_SPENT = "the budget was spent; raise --budget, or go on with --resume"
SOLO_S = 0.5

_DEFAULT_S = 56.0
_DEFAULT_CASES = 180
_DEFAULT_PER_CASE_S = 0.2
_LEAST_ALLOWANCE_S = 0.1
_MODULE_CASE_S = 0.6
_BRIEF_S = 0.3
_DEVICE_PER_CASE_S = 0.5
_LEAST_DEVICE_ALLOWANCE_S = 0.3
_MOST_ALLOWANCE_S = 2.0
_PATIENCE_S = 4.0
_START_S = 5.0
_CHECK_S = 0.2
_SHARES_FOR_A_SLOW_CASE = 5
_LEAST_AFFORDABLE_S = 1.0
_SPARE = 1.5


def options_for(**needed_s: float | None) -> str | None:
    """Such as "--timeout 60 --budget 300": round, and with room for a slower forecast next time."""
    return (
        " ".join(f"--{name} {_round_up(_SPARE * s)}" for name, s in needed_s.items() if s) or None
    )


def seconds_text(seconds: float) -> str:
    return f"{seconds:,.0f} s" if seconds >= 10 else f"{seconds:.2g} s"


def too_many_calls(calls: int, call_s: float) -> str:
    options = options_for(timeout=calls * call_s)
    return f"{calls} calls would take {seconds_text(calls * call_s)}; use {options} to run them"


def _round_up(seconds: float) -> int:
    step = int(10 ** max(math.floor(math.log10(seconds)), 0))
    return math.ceil(seconds / step) * step


class Budget:
    """`--budget` is a limit. The default is only a target: it never leaves a task out."""

    def __init__(
        self,
        settings: Settings,
        cases: int,
        clock: Callable[[], float] = perf_counter,
        accelerator: bool = False,
        powered: int = 0,
        brief: bool = False,
    ) -> None:
        """`powered` of the cases also run alone on an accelerator, for their power draw.

        If `brief`, an answer is awaited, and a case gets little more than its verdict needs.
        """
        self._brief = brief and not settings.budget_s
        self._settings, self._clock = settings, clock
        self._started = clock()
        per_case_s = _DEVICE_PER_CASE_S if accelerator else _DEFAULT_PER_CASE_S
        wanted = accelerator and not (settings.no_power or settings.check_only)
        needed_s = per_case_s * cases + (SOLO_S * powered if wanted else 0)
        self.total_s = settings.budget_s or max(
            _DEFAULT_S + _DEFAULT_PER_CASE_S * max(cases - _DEFAULT_CASES, 0), needed_s
        )
        self._least_s = _LEAST_DEVICE_ALLOWANCE_S if accelerator else _LEAST_ALLOWANCE_S
        self.solo_s = SOLO_S if wanted and self.total_s >= needed_s else 0.0
        """How long such a case runs alone."""
        self._mean_solo_s = self.solo_s * powered / max(cases, 1)
        self.time_left = TimeLeft(cases, clock)
        self._patience_s = _PATIENCE_S
        self._seconds_per_flop: dict[Hashable, tuple[float, float]] = {}
        self.workers_start_s = 0.0
        """How long the workers of the first pass took to start."""
        self.can_tell: Callable[[Sequence[Any]], bool] | None = None
        """Whether a gate knows enough of one task's cases. It gets no more time than that."""

    @property
    def _cases(self) -> int:
        return self.time_left.cases

    @property
    def elapsed_s(self) -> float:
        return self._clock() - self._started

    @property
    def deadline_s(self) -> float:
        return self._started + (self._settings.budget_s or math.inf)

    @property
    def spent(self) -> bool:
        return self._clock() > self.deadline_s

    @property
    def share_s(self) -> float:
        """What each remaining case may take, preparation included and its power draw not."""
        each_s = (self.total_s - self.elapsed_s) / max(self.time_left.unfinished, 1)
        return min(max(each_s - self._mean_solo_s, 0), _BRIEF_S if self._brief else math.inf)

    @property
    def patience_s(self) -> float:
        return min(self._patience_s, max(self.deadline_s - self._clock(), 0) / 4)

    def allowance_s(self, available_s: float) -> float:
        if self._settings.budget_s:
            return min(max(available_s, 0), self._settings.timeout_s / 2)
        return min(max(available_s, self._least_s), _MOST_ALLOWANCE_S)

    @property
    def module_case_s(self) -> float:
        """The least timing that a module gets: compiling it says nothing of the time it needs."""
        return 0.0 if self._settings.budget_s or self._brief else _MODULE_CASE_S

    def begin_work(self, cases: int) -> None:
        """Once the workers have started, and it is known which backends take part."""
        self.time_left = TimeLeft(cases, self._clock)

    def finish(self, cases: int, contended: bool) -> None:
        self.time_left.finish(cases)
        # Waiting out a neighbour that never leaves would cost every task the full patience.
        self._patience_s = self._patience_s / 2 if contended else _PATIENCE_S

    def expected_s(self) -> float:
        """The time left."""
        planned_s = self.at_most_s() / self._cases
        if self._settings.iterations:
            planned_s = min(planned_s, self.total_s / self._cases, _MOST_ALLOWANCE_S)
        return min(self.time_left.seconds(planned_s), max(self.deadline_s - self._clock(), 0))

    def at_most_s(self) -> float:
        """For the whole run, before anything is known of its speed."""
        settings = self._settings
        if settings.iterations:
            return min(settings.budget_s or math.inf, self._cases * settings.timeout_s)
        per_case_s = _CHECK_S + (0 if settings.check_only else self.allowance_s(math.inf))
        return min(self.total_s, _START_S + self._cases * (per_case_s + self._mean_solo_s))

    def learn(self, kind: Hashable, flops: float, per_call_s: float) -> None:
        """Keep the rate at the largest size so far: small ones are mostly overhead."""
        if flops and flops >= self._seconds_per_flop.get(kind, (0.0, 0.0))[0]:
            self._seconds_per_flop[kind] = flops, per_call_s / flops

    def knows(self, kind: Hashable) -> bool:
        return kind in self._seconds_per_flop

    def forecast_s(self, kind: Hashable, flops: float) -> float | None:
        """The time of one call, judging by a smaller case of the same kind."""
        known_flops, rate = self._seconds_per_flop.get(kind, (0.0, 0.0))
        # Below a millisecond the time says little about the rate. Nor does that of a tiny case,
        # which is all overhead, and on a busy machine takes milliseconds.
        telling = known_flops * rate >= 1e-3 and known_flops >= 1e6
        return rate * flops if flops >= known_flops and telling else None

    def obstacle(self, call_s: float, named: bool) -> str | None:
        """The options that calls this long need, unless those given will do.

        A shape that the user `named` is tried whenever one call fits in the limits.
        """
        settings = self._settings
        if named:
            return options_for(
                timeout=call_s if call_s > settings.timeout_s else None,
                budget=self.total_s + 2 * call_s
                if call_s > (settings.budget_s or math.inf)
                else None,
            )
        rounds = 0 if settings.check_only else min(settings.iterations or MIN_ROUNDS, MIN_ROUNDS)
        needed_s = call_s * (rounds + 2)  # It is checked before and after.
        # By the plan, not by the time left, so that two runs skip the same cases.
        affordable_s = max(
            _SHARES_FOR_A_SLOW_CASE * self.total_s / self._cases, _LEAST_AFFORDABLE_S
        )
        too_dear = needed_s > affordable_s and rounds and not settings.iterations
        return options_for(
            timeout=needed_s if needed_s > settings.timeout_s else None,
            budget=needed_s * self._cases / _SHARES_FOR_A_SLOW_CASE if too_dear else None,
        )
