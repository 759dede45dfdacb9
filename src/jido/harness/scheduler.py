"""The one scheduler: it gives cases their rounds in turns, and watches the device that they use."""

import math
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from time import perf_counter, process_time
from typing import Any

from jido.analysis.stats import Estimate, paired_ratio, time_estimate
from jido.hardware import telemetry
from jido.hardware.telemetry import GpuSample, Monitor
from jido.harness.cases import Observed
from jido.harness.disturbance import MARGIN_S, Evidence, Watch, contended
from jido.harness.group import WorkerGroup
from jido.harness.placement import Placement
from jido.harness.sampler import Sampler

_TIGHT = 0.01
_MIN_ROUNDS_TO_BE_SURE = 16
_CHECK_EVERY = 4
_TURNS_OF_A_TIGHT_SAMPLER = 3

_SAMPLING_S = 0.03
TakingPart = Callable[[], Sequence[Sampler | None] | None]


@dataclass
class Pace:
    threads: int
    patience_s: float
    """How long to go on through disturbed rounds, waiting for clean ones."""
    deadline_s: float = math.inf
    """On `perf_counter`'s scale. The first round runs regardless."""
    waited_s: float = 0.0
    """How much of the patience is used, by all the tasks that share this."""


class Rounds:
    def __init__(
        self, samplers: Sequence[Sampler], watch: Watch, pace: Pace, after_round: Callable[[], None]
    ) -> None:
        self._samplers, self._watch, self._pace = samplers, watch, pace
        self._after_round, self._order = after_round, random.Random(0)
        self._number = 0
        self.begin_pass()

    def begin_pass(self) -> None:
        self._known = False
        self._tight: set[int] = set()

    def take(self, hurried: bool = False, among: Sequence[Sampler | None] | None = None) -> bool:
        """One round, unless none is wanted. If `hurried`, only one that is needed is wanted."""
        watch, pace = self._watch, self._pace
        samplers = self._samplers if among is None else [each for each in among if each]
        patient, started_s = pace.waited_s < pace.patience_s, watch.read().at_s
        live = [each for each in samplers if each.needs_more(patient)]
        spent = sum(each.overdraft_s(patient) for each in samplers) >= 0
        if live or not (hurried or spent or self._known):
            live = [
                each for each in samplers if each.needs_more(patient) or self._joins(each, patient)
            ]
        if started_s > pace.deadline_s:
            live = [each for each in live if each.iterations or not each.rounds]
        self._order.shuffle(live)
        for sampler in live:
            before = watch.read()
            if block := sampler.take(self._number):
                sampler.evidence.append(Evidence(before, watch.read(), block.waited_s))
        for sampler in self._samplers:
            _judge_recent(sampler, watch, pace.threads, started_s)
        if not live:
            return False
        if patient and any(each.rounds and each.rounds[-1].dropped_reason for each in live):
            pace.waited_s += watch.read().at_s - started_s
        self._after_round()
        self._number += 1
        if self._number % _CHECK_EVERY == 0:
            self._take_stock([each for each in samplers if each.can_use_more(patient)])
        return True

    def _joins(self, sampler: Sampler, patient: bool) -> bool:
        """One whose time is known leaves most rounds to the others."""
        rests = id(sampler) in self._tight and self._number % _TURNS_OF_A_TIGHT_SAMPLER
        return sampler.can_use_more(patient) and not rests

    def _take_stock(self, samplers: Sequence[Sampler]) -> None:
        """Enough is known if every time is tight or, on a restless machine, every ratio."""
        series = [each.this_pass for each in samplers]
        if any(len(rounds) < _MIN_ROUNDS_TO_BE_SURE for rounds in series):
            return
        tight = [each for each in samplers if _is_tight(time_estimate(each.this_pass))]
        ratios = (paired_ratio(series[0], rounds, "median") for rounds in series[1:])
        self._known = len(tight) == len(samplers) or (
            len(series) > 1 and all(map(_is_tight, ratios))
        )
        self._tight = set() if self._known else set(map(id, tight))


def run_rounds(
    samplers: Sequence[Sampler], watch: Watch, pace: Pace, after_round: Callable[[], None]
) -> None:
    rounds = Rounds(samplers, watch, pace, after_round)
    while rounds.take():
        pass


def _judge_recent(sampler: Sampler, watch: Watch, threads: int, since_s: float) -> None:
    """A block is judged again until the readings after it are in."""
    for entry, seen in zip(reversed(sampler.rounds), reversed(sampler.evidence), strict=True):
        if not watch.remembers(seen):
            return
        sampler.note(entry, watch.judge(seen, threads))
        if seen.after.at_s + MARGIN_S < since_s:
            return


def _is_tight(estimate: Estimate | None) -> bool:
    return estimate is not None and estimate.half_width is not None and estimate.half_width < _TIGHT


class Batch:
    """Tasks that share their time, so that each case's rounds span all of it."""

    def __init__(self, scheduler: "Scheduler", pace: Pace) -> None:
        self._scheduler, self._pace = scheduler, pace
        self._tasks: list[tuple[Rounds, TakingPart]] = []

    def add(
        self, samplers: Sequence[Sampler], threads: int, taking_part: TakingPart = lambda: None
    ) -> None:
        """Give the cases of one task the rounds that they need at the least.

        `taking_part` is asked before each later round, where cases may leave.
        """
        scheduler = self._scheduler
        self._pace.threads = scheduler.busy_threads(threads)
        rounds = Rounds(samplers, scheduler.watch, self._pace, scheduler.end_round)
        while rounds.take(hurried=True):
            pass
        self._tasks.append((rounds, taking_part))

    def sweep(self, seconds: float = math.inf) -> float:
        """Give each task one round after another, until their times are known or time is up.

        Returns the time that went on waiting for clean rounds, which does not count.
        """
        pace, ends_s = self._pace, perf_counter() + seconds
        lost_before_s, waiting = pace.waited_s, list(self._tasks)
        while waiting:
            for rounds, taking_part in list(waiting):
                among = taking_part()
                hurried = perf_counter() > ends_s + pace.waited_s - lost_before_s
                if not rounds.take(hurried, among):
                    waiting.remove((rounds, taking_part))
        return pace.waited_s - lost_before_s

    def stop_waiting(self) -> None:
        """From now on a disturbed round is not made up for."""
        self._pace.patience_s = 0.0

    def begin_pass(self) -> None:
        """The cases have moved to other processes, of which nothing is known yet."""
        for rounds, _ in self._tasks:
            rounds.begin_pass()


class Scheduler(AbstractContextManager["Scheduler"]):
    """For one device. A command plans and prepares the cases, and this times them."""

    def __init__(
        self,
        placement: Placement,
        groups: Sequence[WorkerGroup[Any]],
        tick: Callable[[], object],
        watched: bool = True,
    ) -> None:
        """`groups` hold all the run's own workers, to tell their work from other programs'."""
        self._placement, self._groups, self.tick = placement, groups, tick
        self.after_round: Callable[[], object] = lambda: None
        on_cuda = placement.device if watched and placement.kind == "cuda" else None
        self.monitor = Monitor(on_cuda.uuid if on_cuda else None)
        self.watch = Watch(self._own_cpu_s, self._disturbance)

    def __exit__(self, *exception: object) -> None:
        self.monitor.__exit__(*exception)

    def batch(self, patience_s: float, deadline_s: float = math.inf) -> Batch:
        return Batch(self, Pace(0, patience_s, deadline_s))

    def time(self, cases: Sequence[Observed], threads: int, patience_s: float) -> None:
        """One task, to its end."""
        self.watch.restart()
        batch = self.batch(patience_s)
        batch.add([each.sampler for each in cases if each.sampler], threads)
        batch.sweep()

    @contextmanager
    def watching(self, found: Observed, threads: int) -> Iterator[None]:
        """For a worker that takes its own samples in the block. It cannot drop disturbed ones."""
        self.watch.restart()
        before, waited_s = self.watch.read(), sum(each.waited_s() for each in self._groups)
        yield
        waited_s = sum(each.waited_s() for each in self._groups) - waited_s
        block = Evidence(before, self.watch.read(), waited_s)
        if reason := self.watch.judge(block, self.busy_threads(threads)):
            found.notices.append(contended("Its passes were", reason))

    def has_tenant(self, samples: Sequence[GpuSample]) -> bool:
        pids = {pid for group in self._groups for pid in group.pids}
        on_device = sum(group.count_on(self._placement) for group in self._groups)
        return telemetry.has_tenant(samples, pids, on_device)

    def busy_threads(self, threads: int) -> int:
        return 1 if self._placement.device else threads

    def end_round(self) -> None:
        self.after_round()
        self.tick()

    def _own_cpu_s(self) -> float:
        return process_time() + sum(group.workers_cpu_s() for group in self._groups)

    def _disturbance(self, start_s: float, end_s: float) -> str | None:
        samples = self.monitor.between(start_s - _SAMPLING_S, end_s + _SAMPLING_S)
        if any((sample.reasons or 0) & telemetry.THERMAL_SLOWDOWN for sample in samples):
            return "thermal_slowdown"
        if any((sample.reasons or 0) & telemetry.HARDWARE_SLOWDOWN for sample in samples):
            return "hardware_slowdown"
        return "other_tenant" if self.has_tenant(samples) else None


class TimeLeft:
    """A guess at first, and then more and more the pace so far."""

    def __init__(self, cases: int, clock: Callable[[], float] = perf_counter) -> None:
        self.cases = self.unfinished = self._not_begun = max(cases, 1)
        self._clock = clock
        self._began_s = self._finished_s = clock()

    def begin(self, cases: int) -> None:
        self._not_begun -= cases

    def finish(self, cases: int) -> None:
        self.unfinished -= cases
        self._not_begun, self._finished_s = min(self._not_begun, self.unfinished), self._clock()

    def seconds(self, guess_s: float) -> float:
        """`guess_s` is for one case. It weighs as much as a twentieth of them."""
        now_s, weight = self._clock(), max(self.cases / 20, 1)
        done, begun = self.cases - self.unfinished, self.cases - self._not_begun
        each_s = (guess_s * weight + self._finished_s - self._began_s) / (weight + done)
        # Cases that are timed together also finish together, long after they have begun.
        beginning_s = (now_s - self._began_s) / (weight + begun) * self._not_begun if begun else 0
        return max(each_s * self.unfinished - (now_s - self._finished_s), beginning_s, 0.0)
