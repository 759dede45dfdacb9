"""Measure the tasks of one device, as many at a time as its workers can hold."""

from collections import deque
from collections.abc import Callable, Collection, Hashable, Sequence
from contextlib import suppress
from time import perf_counter

from jido.backends import BACKENDS
from jido.config.problems import Task
from jido.dtypes import DTYPES
from jido.hardware.resources import free_bytes
from jido.harness import warm
from jido.harness.pool import PROBE, Pool
from jido.harness.process import Failure, Worker
from jido.harness.scheduler import Scheduler
from jido.harness.session import Session
from jido.kernels import module_checks, user_checks
from jido.kernels.admission import Admission
from jido.kernels.budget import Budget
from jido.kernels.case_run import CaseRun
from jido.kernels.ceilings import Rechecks, ensure_ceilings
from jido.kernels.device_timing import CALIBRATION_KERNEL, AcceleratorTiming, CpuTiming
from jido.kernels.outcome import kernel_case
from jido.kernels.passes import DeviceTiming, Passes, side_by_side
from jido.kernels.plan import Plan, reference_held_bytes
from jido.schema.record import Notice
from jido.schema.result import Case

_MOST_TASKS = 48
_MOST_HELD_BYTES = 3 << 30
_AHEAD_SHARE = 0.5
_PARTLY_MEASURED = Notice(
    code="partly_measured",
    message="The run was interrupted before this case had all its rounds. Run it again for a "
    "tighter figure.",
)


def start_workers(plan: Plan, pool: Pool, task: Task, session: Session, budget: Budget) -> None:
    """Those of the first pass. On a CPU, its ceilings are measured first."""
    pool.use_threads(task.threads or pool.cpu.usable_cores)
    # Imports take very unequal times, so starting all at once keeps every core busy.
    at_once = not (plan.settings.budget_s or plan.solitary)
    wanted = [
        (each, number)
        for each in plan.implementations
        for number in range(plan.processes_of(each) if at_once else 1)
    ]
    if not (plan.settings.check_only or plan.placement.device or budget.spent):
        ensure_ceilings(session, pool.threads)
        wanted.append((CALIBRATION_KERNEL, 0))
    began_s = perf_counter()
    pool.references.launch([(pool.references.sites(PROBE, None)[0], 0)])
    pool.start(wanted)
    budget.workers_start_s = perf_counter() - began_s


def _held_bytes(runs: Sequence[CaseRun]) -> int:
    """Operands and output, and as much again for what a backend repacks."""
    problems = [run.task.problem for run in runs]
    # An engine keeps a module's temporaries between calls.
    kept = sum(4 * each.scratch_elements for each in problems if each.op.module)
    return kept + sum(2 * each.elements * DTYPES[each.dtype].width_bytes for each in problems)


class Measurer:
    def __init__(
        self, plan: Plan, pool: Pool, budget: Budget, session: Session, scheduler: Scheduler
    ) -> None:
        self._plan, self._pool, self._budget = plan, pool, budget
        self._session, self._scheduler, self._watch = session, scheduler, scheduler.watch
        self._device: DeviceTiming = AcceleratorTiming(plan, budget, scheduler)
        if not plan.placement.device:
            self._device = on_cpu = CpuTiming(pool)
            scheduler.after_round = on_cpu.after_round
        self._warm = warm.keeping(pool.references)
        self._admission = Admission(plan, budget, pool.cpu)
        self._ahead: dict[int, list[CaseRun]] = {}
        """By the task's id, the cases that have been compiled before their turn."""
        self._edges_checked: dict[Hashable, list[Notice]] = {}
        self._comparisons = sum(
            plan.baseline_of(each) != each.label
            for task in plan.tasks
            for each in plan.implementations_of(task)
        )
        # The workers of a program, or of a folder's solutions, hold one case at a time. Fixed
        # counts and devices have no time to share out.
        settings = plan.settings
        single = any(each.command or each.solutions for each in plan.implementations)
        alone = settings.iterations or settings.check_only or plan.placement.device or single
        self._most_tasks = 1 if alone else _MOST_TASKS

    def measure(self, tasks: Sequence[Task], wanted: Collection[str]) -> None:
        """Add the cases with the `wanted` ids to the session."""
        waiting = deque(tasks)
        while waiting:
            threads = waiting[0].threads or self._pool.cpu.usable_cores
            if threads != self._pool.threads and not self._budget.spent:
                start_workers(self._plan, self._pool, waiting[0], self._session, self._budget)
                self._watch.restart()
            self._measure_batch(waiting, wanted)

    def _measure_batch(self, waiting: deque[Task], wanted: Collection[str]) -> None:
        """Until it is over, the journal has its cases as they stood after their first rounds."""
        session, budget = self._session, self._budget
        if id(waiting[0]) not in self._ahead:
            self._compile_ahead(waiting)
        began_s, share_s, kept = perf_counter(), budget.share_s, len(session.result.results)
        passes, room = self._passes(self._plan.processes), min(free_bytes() // 4, _MOST_HELD_BYTES)
        batch: list[list[CaseRun]] = []
        rechecks = Rechecks(session, self._pool.threads)

        def recheck_ceilings(in_doubt: bool = False) -> None:
            if not (self._plan.placement.device or budget.spent) and rechecks.take(in_doubt):
                self._watch.restart()

        def journal(tasks: Sequence[list[CaseRun]], final: bool, since: int | None) -> list[Case]:
            gflops = self._device.calibration_gflops(final)
            cases = [case for runs in tasks for case in self._cases(runs, gflops, final)]
            own = [case for case in cases if case.case_id in wanted]
            session.add(own, replacing=since, comparisons=self._comparisons)
            return cases

        def after_pass(number: int) -> None:
            self._announce(f"pass {number + 1}")
            recheck_ceilings()
            if len(batch) > 1:
                journal(batch, final=False, since=kept)

        self._watch.forget_old()
        while waiting and (not batch or self._joins(waiting[0], batch, passes, room)):
            batch.append(self._begin(waiting.popleft(), passes))
            if self._most_tasks > 1 and (waiting or len(batch) > 1):
                journal(batch[-1:], final=False, since=None)
        count = sum(map(len, batch))
        if len(batch) > 1:
            self._announce("pass 1")
        passes.finish(began_s + share_s * count, after_pass)
        for runs in batch:
            self._conclude(runs, last=not waiting)
        recheck_ceilings(any(self._is_above_ceiling(run) for runs in batch for run in runs))
        rechecks.keep_highest()
        cases = journal(batch, final=True, since=kept)
        budget.finish(count, any(each.code == "contended" for c in cases for each in c.warnings))

    def _is_above_ceiling(self, run: CaseRun) -> bool:
        """That would disqualify a user's kernel, and a slow spell may have lowered the ceiling."""
        warnings = kernel_case(run, self._session.result, None).warnings if run.who.is_users else []
        return any(each.code == "above_ceiling" for each in warnings)

    def _passes(self, count: int) -> Passes:
        return Passes(self._pool, self._budget, self._scheduler, self._device, count)

    def _announce(self, doing: str) -> None:
        device = self._plan.placement.device
        self._session.announce(f"{device.id} {doing}" if device else doing)

    def _joins(self, task: Task, batch: list[list[CaseRun]], passes: Passes, room: int) -> bool:
        held, problem = passes.held, task.problem
        drawn = sum(map(reference_held_bytes, {id(r.task): r.task.problem for r in held}.values()))
        needed = sum(each.needs_bytes(problem) for each in self._plan.implementations_of(task))
        kept, briefly = self._plan.reference_bytes(task)
        fits = _held_bytes(held) + drawn + kept + max(needed, briefly) < room
        return fits and len(batch) < self._most_tasks and task.threads == batch[0][0].task.threads

    def _begin(self, task: Task, passes: Passes) -> list[CaseRun]:
        """Interleaved if memory holds its cases all at once, and else each alone, to its end."""
        plan, problem = self._plan, task.problem
        self._announce(f"{problem.op.name} {problem.shape_text} {problem.dtype}")
        runs = self._ahead.pop(id(task), None) or self._runs_of(task)
        self._watch.read()
        room = free_bytes() - plan.reference_bytes(task)[0]
        for run in runs:
            run.processes = plan.processes_of(run.who)
            with run.found.failing_alone():
                held = _held_bytes([each for each in passes.held if each.who is run.who])
                self._admission.admit(run, room, 2 * held)
        admitted = [run for run in runs if not run.found.failure]
        needed = sum(run.who.needs_bytes(problem) for run in admitted)
        if admitted and needed <= room and self._device.fit_together(admitted):
            passes.add(admitted)
            for run in admitted:
                if not run.who.command:  # A program would lose the case that it holds.
                    self._check_edges(run)
        else:
            for run in admitted:
                self._alone(run)
        for run in admitted:
            self._admission.learn(run)
        if not any(run.worker for run in runs):
            self._release(runs)
        return runs

    def _runs_of(self, task: Task) -> list[CaseRun]:
        plan, everyone = self._plan, self._plan.implementations_of(task)
        users_code = bool(task.op_file) or any(each.is_users for each in everyone)
        references = self._pool.references
        workload = warm.workload(references, task.problem, task.op_file, users_code, task.is_users)
        self._budget.time_left.begin(len(everyone))
        return [CaseRun(task, each, workload, plan.settings, self._pool) for each in everyone]

    def _compile_ahead(self, waiting: Sequence[Task]) -> None:
        """Workers share out the next tasks' compiling. Tuning must wait for an idle device."""
        plan, room = self._plan, _AHEAD_SHARE * self._plan.device_room
        jobs: list[tuple[Worker, Callable[[], None]]] = []
        able = [
            x for x in plan.implementations if BACKENDS[x.backend].precompiles and not x.is_users
        ]
        if plan.settings.budget_s or plan.solitary or not (able and plan.refers_on_device):
            return
        for task in waiting:
            problem = task.problem
            room -= reference_held_bytes(problem)
            fits = room > plan.processes * sum(each.device_bytes(problem) for each in able)
            if not fits or task.op_file or problem.op.module or task.threads != waiting[0].threads:
                break
            self._announce(f"drawing {problem.op.name} {problem.shape_text} {problem.dtype}")
            self._ahead[id(task)] = runs = self._runs_of(task)
            for run in (each for each in runs if each.who in able):
                with suppress(Failure):  # The case will meet it again in its turn.
                    run.check_support()
                    jobs.append(run.precompiling(len(jobs) % plan.processes))
        self._announce("compiling")
        side_by_side(jobs)
        self._watch.restart()

    def _alone(self, run: CaseRun) -> None:
        run.interleaved, run.processes = False, 1
        passes, ends_s = self._passes(1), perf_counter() + self._budget.share_s
        passes.add([run])
        passes.finish(ends_s, lambda number: None)
        self._check_edges(run)
        run.release()

    def _conclude(self, runs: Sequence[CaseRun], last: bool) -> None:
        plan = self._plan
        for run in runs:
            if run.who.command and run.worker:
                self._check_edges(run)
        if last:  # Ending a worker is quicker than having it clear up.
            self._pool.stop()
        self._release_cases(runs)
        # On an accelerator, out of memory stands only if it happens with the device to itself.
        shared = not plan.solitary and len(plan.implementations) * plan.processes > 1
        shared |= plan.refers_on_device
        for run in runs if shared and plan.placement.device else ():
            if run.found.failure and run.found.failure.status == "out_of_memory":
                self._pool.stop()  # JAX and TensorFlow give nothing back while they live.
                self._pool.references.stop()
                run.workload.leave_device()
                run.start_over()
                self._alone(run)
                self._pool.stop()
        self._release(runs)

    def _release_cases(self, runs: Sequence[CaseRun]) -> None:
        for run in runs:
            if run.who.solutions:  # What one solution has patched must not reach the next.
                self._pool.stop(run.who)
            run.release()

    def _release(self, runs: Sequence[CaseRun]) -> None:
        self._release_cases(runs)
        if self._warm:
            self._warm.release(runs[0].workload)
        else:
            runs[0].workload.release()

    def _check_edges(self, run: CaseRun) -> None:
        """Once for each kind of case, unless it fails: then every such case says so."""
        if run.found.failure or not run.worker:
            return
        with run.found.failing_alone():
            if run.task.problem.op.module:
                module_checks.check_module(run)
            elif run.users_code or run.settings.check_only:
                user_checks.check_uneven_inputs(run)
                if run.kind not in self._edges_checked:
                    user_checks.check_hard_inputs(run)
                    odd = user_checks.check_odd_shapes(run) if run.users_code else []
                    self._edges_checked[run.kind] = odd
                run.found.notices += self._edges_checked[run.kind]

    def _cases(self, runs: Sequence[CaseRun], gflops: float | None, final: bool) -> list[Case]:
        cases = [kernel_case(run, self._session.result, gflops) for run in runs]
        for case, run in zip(cases, runs, strict=True):
            case.baseline = self._plan.baseline_of(run.who)
            if case.timing and run.worker and not final:
                case.warnings.append(_PARTLY_MEASURED)
        return cases
