"""Time the cases of several tasks in turns, so that each case's rounds span all of that time.

A pass takes one worker of each implementation. It prepares the cases there, and then gives each
task one round after another until its time is up. The next pass takes the next worker.

For a gate the passes are brief. It then goes round the workers again, with the tasks of which it
cannot yet tell, and doubles their rounds each time.
"""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import partial
from threading import Event
from time import perf_counter
from typing import Protocol

from jido.analysis.grouping import grouped
from jido.harness.pool import Pool
from jido.harness.process import Failure, Worker
from jido.harness.sampler import MIN_ROUNDS, Rhythm, Sampler
from jido.harness.scheduler import Scheduler
from jido.kernels import user_checks
from jido.kernels.budget import Budget, too_many_calls
from jido.kernels.case_run import CaseRun, StartOver

_WARM_SHARE = 0.1
_LEAST_SLOW_CALL_S = 0.05
_ROUNDS_OF_A_SLOW_EMULATION = 2
_MOST_SHARES = 4
_GATE_ROUNDS = 12
_MOST_DOUBLINGS = 5
_GATE_BLOCK_S = 0.01
_GATE_WARM_S = 0.01


class DeviceTiming(Protocol):
    """What differs between timing on a CPU and on an accelerator."""

    rhythm: Rhythm

    def fit_together(self, runs: Sequence[CaseRun]) -> bool: ...

    def before_timing(self, run: CaseRun) -> None: ...

    def after_timing(self, run: CaseRun) -> None: ...

    def calibration_gflops(self, reset: bool) -> float | None: ...


def side_by_side(jobs: Iterable[tuple[Worker | None, Callable[[], None]]]) -> None:
    """Each worker does its own jobs in their order, while the others do theirs."""

    def work(own: Sequence[tuple[object, Callable[[], None]]]) -> None:
        for _, job in own:
            if not over.is_set():
                job()

    first, *others = list(grouped(jobs, lambda job: job[0]).values()) or [[]]
    over, threads = Event(), ThreadPoolExecutor(len(others) + 1)
    try:
        done = threads.map(work, others)
        work(first)  # Progress is reported from this thread only.
        list(done)
    finally:
        over.set()
        threads.shutdown(wait=False)  # Ctrl-C must not wait for them.


def _held(runs: Sequence[CaseRun]) -> list[CaseRun]:
    return [run for run in runs if run.worker and not run.found.failure]


class Passes:
    def __init__(
        self, pool: Pool, budget: Budget, scheduler: Scheduler, device: DeviceTiming, passes: int
    ) -> None:
        self._pool, self._budget, self._scheduler, self._device = pool, budget, scheduler, device
        self._passes, self._share_s = passes, budget.share_s
        self._tasks: list[Sequence[CaseRun]] = []
        self._gated = False
        self._moving_s = 0.0
        """How long it should take to prepare them all again, in other workers."""
        self._batch = scheduler.batch(budget.patience_s, budget.deadline_s)

    @property
    def held(self) -> list[CaseRun]:
        return [run for runs in self._tasks for run in _held(runs)]

    def add(self, runs: Sequence[CaseRun]) -> None:
        """Prepare and check the cases of a task, and give them their first rounds."""
        with suppress(Failure):  # Each case will report it.
            runs[0].workload.load()
        if runs[0].task.problem.op.module:
            self._scheduler.watch.restart()  # A compiler's processes are not counted as ours.
        # Fixed counts leave a gate nothing to choose, and a case that is alone takes no turns.
        if self._budget.can_tell and runs[1:] and not runs[0].settings.iterations:
            self._gated = True
            self._batch.stop_waiting()  # Disturbed rounds may tell too. If not, it goes on anyway.
        began_s = perf_counter()
        self._prepare(runs, 0)
        for run in _held(runs):
            with run.found.failing_alone():
                self._begin(run)
            self._scheduler.tick()
        preparing_s = perf_counter() - began_s
        samplers = [run.found.sampler for run in runs if run.found.sampler]
        self._batch.add(samplers, self._pool.threads, lambda: self._taking_part(runs))
        for run in runs:
            if run.users_code and not run.found.failure:
                with run.found.failing_alone():
                    user_checks.check_every_call(run)
                    user_checks.check_for_reuse(run)
            if run.found.failure or _is_brief(run):
                run.release()
        self._tasks.append(runs)
        self._moving_s += preparing_s * len(_held(runs)) / len(runs)

    def finish(self, ends_s: float, after_pass: Callable[[int], None]) -> None:
        """Share the time until `ends_s` among the passes."""
        for number in range(self._passes):
            if self._budget.spent or not any(run.found.sampler for run in self.held):
                break
            if number:
                after_pass(number)
                self._move(self.held, number, (number + 1) / self._passes)
            later, moving_s = self._passes - 1 - number, self._moving_s
            if later and not self._pool.has_started(number + 1):
                moving_s += self._budget.workers_start_s
            share_s = (ends_s - perf_counter() - later * moving_s) / (later + 1)
            least_s = sum(map(self._least_s, self.held)) / self._passes
            ends_s += self._batch.sweep(0.0 if self._gated else max(share_s, least_s))
        if self._gated:
            # Compiling may have used up a module's share.
            least_s = _MOST_SHARES * sum(map(self._least_s, self.held))
            self._go_on(max(ends_s, perf_counter() + least_s), after_pass)
        for run in self.held:
            with run.found.failing_alone():
                self._revive(run)
                self._device.after_timing(run)

    def _go_on(self, ends_s: float, after_pass: Callable[[int], None]) -> None:
        """Until the gate can tell. Every worker has its turn, so that none's luck prevails."""
        can_tell, tasks = self._budget.can_tell, self._tasks
        assert can_tell
        for lap in range(_MOST_DOUBLINGS):
            tasks = [runs for runs in tasks if _have_time(_held(runs)) and not can_tell(runs)]
            for number in range(self._passes):
                if not tasks or self._budget.spent or perf_counter() > ends_s:
                    return
                after_pass((lap + 1) * self._passes + number)
                share = 2**lap * (1 + (number + 1) / self._passes)
                self._move([run for runs in tasks for run in _held(runs)], number, share)
                self._batch.sweep(0.0)

    def _least_s(self, run: CaseRun) -> float:
        return self._budget.module_case_s if run.task.problem.op.module else 0.0

    def _taking_part(self, runs: Sequence[CaseRun]) -> list[Sampler | None]:
        for run in _held(runs):
            with run.found.failing_alone():
                self._revive(run)
        return [run.found.sampler for run in _held(runs)]

    def _move(self, runs: Sequence[CaseRun], number: int, share: float) -> None:
        moving = [run for run in runs if run.processes > number != run.process]
        for run in moving:
            run.release()
        self._pool.start(dict.fromkeys((run.who, number) for run in moving))
        self._prepare(moving, number)
        for run in _held(moving):
            with run.found.failing_alone():
                self._resume(run)
            self._scheduler.tick()
        for run in _held(runs):
            if run.found.sampler:
                run.found.sampler.begin_pass(run.process, share)
        self._batch.begin_pass()

    def _prepare(self, runs: Sequence[CaseRun], process: int) -> None:
        def prepare(run: CaseRun) -> None:
            with run.found.failing_alone():
                if run.worker and run.worker.alive:  # Else it is revived when its turn comes.
                    run.prepare()

        # An export may end the reference worker, and so spoil the handles given out before it.
        for run in sorted(runs, key=lambda run: not run.needs_export):
            with run.found.failing_alone():
                run.move_to(process)
        ready = _held(runs)
        side_by_side((run.worker, partial(prepare, run)) for run in ready if not run.prepares_alone)
        for run in (each for each in ready if each.prepares_alone):
            prepare(run)

    def _begin(self, run: CaseRun) -> None:
        settings = run.settings
        try:
            run.call_first()
            if settings.check_only or run.users_code:
                run.call_on_new_activations()
            if settings.check_only:
                return
            per_call_s = self._warm(run)
        except StartOver:
            run.start_over()
            run.move_to(0)
            run.prepare()
            self._begin(run)
            return
        planned = (settings.warmup or 0) + (settings.iterations or 0)
        if planned > 1 and planned * per_call_s > run.timeout_s:
            raise Failure("skipped", too_many_calls(planned, per_call_s))
        slow = per_call_s > max(
            self._budget.allowance_s(self._share_s), self._least_s(run), _LEAST_SLOW_CALL_S
        )
        # More processes would only multiply the untimed calls of a slow case. A gate needs two.
        fewest = 2 if self._gated else 1
        wanted = settings.iterations or (fewest if slow else run.processes)
        run.processes = min(run.processes, wanted)
        run.found.sampler = sampler = Sampler(
            run.time_block,
            per_call_s,
            1,
            run.timeout_s,
            settings.iterations,
            self._budget.allowance_s(max(_MOST_SHARES * self._share_s, self._least_s(run))),
            self._device.rhythm,
            ignores_host=run.clock.has_records,
        )
        sampler.begin_pass(0, 1 if _is_brief(run) else 1 / self._passes)
        if _is_brief(run):
            sampler.allowance_s = 0.0
            sampler.rhythm = replace(sampler.rhythm, block_s=sampler.rhythm.block_s / 4)
            if per_call_s > _LEAST_SLOW_CALL_S:
                sampler.least_rounds = _ROUNDS_OF_A_SLOW_EMULATION
        elif self._gated:
            self._fit_to_gate(sampler)

    def _fit_to_gate(self, sampler: Sampler) -> None:
        """A ratio gains more from many brief rounds than from a few long ones."""
        block_s = min(sampler.rhythm.block_s, _GATE_BLOCK_S)
        sampler.rhythm = replace(sampler.rhythm, block_s=block_s)
        round_s = 2 * max(block_s, sampler.per_call_s)  # With its settling.
        affordable = int(self._budget.allowance_s(self._share_s) / round_s)
        sampler.least_rounds = min(max(affordable, MIN_ROUNDS), _GATE_ROUNDS)

    def _warm(self, run: CaseRun) -> float:
        limit_s = self._budget.allowance_s(self._share_s) * _WARM_SHARE / self._passes
        per_call_s = run.warm(min(limit_s, _GATE_WARM_S) if self._gated else limit_s)
        self._device.before_timing(run)
        return per_call_s

    def _resume(self, run: CaseRun) -> None:
        if run.worker and not run.worker.alive:
            run.move_to(run.process)
            run.prepare()
        run.call_first()
        try:
            self._warm(run)
        except StartOver as error:
            raise Failure("crashed", f"in one of its workers: {error.__cause__}") from error

    def _revive(self, run: CaseRun) -> None:
        """Another case may have brought its worker down."""
        if run.worker and not run.worker.alive:
            self._resume(run)


def _have_time(runs: Sequence[CaseRun]) -> bool:
    """Two of them can take more rounds within --timeout."""
    return sum(bool(run.found.sampler and run.found.sampler.has_time) for run in runs) > 1


def _is_brief(run: CaseRun) -> bool:
    """An emulated dtype that nobody asked for gets its first rounds only."""
    return run.emulated and not run.is_asked_for
