"""The one scheduler: it gives cases their rounds in turns, and watches the device that they use."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from time import perf_counter, process_time
from typing import Any

from jido.hardware import telemetry
from jido.hardware.telemetry import GpuSample, Monitor
from jido.harness.cases import Observed
from jido.harness.disturbance import Evidence, Watch, contended
from jido.harness.group import WorkerGroup
from jido.harness.placement import Placement
from jido.harness.rounds import Pace, Rounds
from jido.harness.sampler import Sampler

_SAMPLING_S = 0.03


TakingPart = Callable[[], Sequence[Sampler | None] | None]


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
