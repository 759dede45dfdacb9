"""The job of `jido run`: each device's plan in turn, within the budget."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from jido.analysis.comparison.gate import Gate, live_gate
from jido.analysis.comparison.ranking import task_in_run
from jido.backends import file_cache
from jido.config.declaration import with_keywords
from jido.config.options import RunOptions, make_settings
from jido.config.problems import Task
from jido.errors import GateError, UsageError
from jido.hardware.scan import scan
from jido.harness import warm
from jido.harness.forks import CAN_FORK, Forks
from jido.harness.group import extensions_folder
from jido.harness.implementation import interpreter_for
from jido.harness.pool import Pool
from jido.harness.reference import ReferenceWorkers, Site
from jido.harness.scheduler import Scheduler
from jido.harness.session import PathLike, Progress, Session, execute, open_result
from jido.kernels.availability import drop_unavailable, record_backends
from jido.kernels.budget import BUDGET_SPENT, Budget
from jido.kernels.gating import LiveGate
from jido.kernels.measurer import Measurer, start_workers
from jido.kernels.objects import as_files
from jido.kernels.plan import Plan, make_plans
from jido.schema.machine import Scan
from jido.schema.result import Result
from jido.schema.settings import Settings


@dataclass(frozen=True)
class KernelJob:
    plans: list[Plan]
    result: Result
    references: ReferenceWorkers
    gated: bool = False
    strict: bool = False
    """An inconclusive case fails its gate too."""

    @classmethod
    def planned(cls, result: Result, settings: Settings, found: Scan) -> "KernelJob":
        cpu, python = found.machine.cpu, interpreter_for("pytorch", found.environment)
        if (kept := warm.current()) and result.kind == "run":
            references = kept.references_for(settings, cpu, python)
        else:
            file_cache.trim(extensions_folder())
            references = ReferenceWorkers(cpu, python)
            # Forks share their layout in memory, which a run of backends alone can afford to vary.
            references.forks = Forks() if CAN_FORK and (settings.kernel or settings.op) else None
        return cls(make_plans(settings, found, references), result, references)

    def forecast(self) -> tuple[list[str], float]:
        """The ids of the cases still to be measured, and the most that they should take."""
        waiting = list(filter(self._cases_left, self.plans))
        left = [case_id for plan in waiting for case_id in self._cases_left(plan)]
        return left, sum(budget.at_most_s() for budget in self._budgets(waiting))

    def measure(self, session: Session) -> None:
        waiting = list(filter(self._cases_left, self.plans))
        try:
            while waiting:
                budget, *later = self._budgets(waiting, session.elapsed_s)
                plan = waiting.pop(0)
                required = bool(self.result.settings.device) or not (waiting or self.result.results)
                self._measure(session, plan, budget, sum(b.at_most_s() for b in later), required)
        finally:
            self._put_in_order()
            if self.references.forks and not warm.keeping(self.references):
                self.references.forks.close()

    def _put_in_order(self) -> None:
        """The plan's cases follow any others, such as a profile's plain passes."""
        order = {case_id: position for position, case_id in enumerate(self._planned(self.plans))}
        self.result.results.sort(key=lambda case: order.get(case.case_id, -1))

    def check_gate(self) -> None:
        """Refuse a gate that could compare nothing."""
        if self.result.settings.check_only:
            raise UsageError("A gate needs timings, and --check-only takes none.")
        if all(len(plan.implementations) < 2 for plan in self.plans):
            raise UsageError("A gate needs two things to time, such as two --kernel options.")

    def gate(self) -> Gate:
        baselines = {
            (plan.placement.id, implementation.label): plan.baseline_of(implementation)
            for plan in self.plans
            for implementation in plan.implementations
        }
        return live_gate(self.result, baselines, self.strict) if self.gated else Gate([])

    def _planned(self, plans: Sequence[Plan]) -> Iterator[str]:
        for plan in plans:
            yield from (each.case_id(t) for t in plan.tasks for each in plan.implementations_of(t))

    def _cases_left(self, plan: Plan) -> list[str]:
        done = {case.case_id for case in self.result.results}
        return [case_id for case_id in self._planned([plan]) if case_id not in done]

    def _budgets(self, plans: Sequence[Plan], spent_s: float = 0.0) -> list[Budget]:
        """Each device has its own time. `--budget` is divided as the default times would be."""

        def budget(plan: Plan, limit_s: float | None) -> Budget:
            settings = plan.settings.model_copy(update={"budget_s": limit_s})
            cases = len(self._cases_left(plan))
            powered = sum(
                len(plan.implementations_of(t)) for t in plan.tasks if plan.reads_power(t)
            )
            on_device = plan.placement.device is not None
            brief = plan.is_brief and not self.gated
            powered = min(powered, cases)
            return Budget(settings, cases, accelerator=on_device, powered=powered, brief=brief)

        usual = [budget(plan, None) for plan in plans]
        if not (budget_s := self.plans[0].settings.budget_s):
            return usual
        left_s = max(budget_s - spent_s, 1e-6)
        weights = [each.at_most_s() for each in usual]
        return [budget(p, left_s * w / sum(weights)) for p, w in zip(plans, weights, strict=True)]

    def _measure(
        self, session: Session, plan: Plan, budget: Budget, later_s: float, required: bool
    ) -> None:
        settings, device, cpu = plan.settings, plan.placement.device, self.result.machine.cpu
        where = f"{device.id} " if device else ""
        announce = partial(session.announce, left_s=lambda: budget.expected_s() + later_s)
        if self.gated or plan.is_brief:
            budget.can_tell = LiveGate(plan, self.result, self.strict).can_tell
        references = self.references
        references.tick, python = session.tick, references.for_modules.python
        site = Site(python, plan.placement, True)
        if kept := warm.keeping(references):
            site = kept.site(site)
        references.on_device = site if plan.refers_on_device else None
        with (
            Pool(cpu, settings.timeout_s, plan.solitary, settings.warm_cache, references) as pool,
            Scheduler(
                plan.placement, [pool, references], session.tick, not settings.check_only
            ) as scheduler,
        ):
            announce(f"{where}starting workers")
            start_workers(plan, pool, plan.tasks[0], session, budget)
            record_backends(plan, pool, session)
            drop_unavailable(plan, pool, required)
            if not plan.implementations:
                return
            measurer = Measurer(plan, pool, budget, session, scheduler)
            left = set(self._cases_left(plan))
            tasks = [
                task
                for task in plan.tasks
                if any(each.case_id(task) in left for each in plan.implementations_of(task))
            ]
            announce(f"{where}starting its cases")
            budget.begin_work(sum(len(plan.implementations_of(task)) for task in tasks))
            session.begin()
            measurer.measure(_breadth_first(tasks) if settings.budget_s else tasks, left)


def _breadth_first(tasks: Sequence[Task]) -> list[Task]:
    """Each operation's first task before any operation's second, and fp32 before the rest."""
    turns: Counter[object] = Counter()

    def turn(task: Task) -> tuple[int, int]:
        turns[key := (task.problem.op.name, task.threads)] += 1
        return task.threads or 0, turns[key]

    return sorted(sorted(tasks, key=lambda task: task.problem.dtype != "fp32"), key=turn)


def make_job(options: Mapping[str, Any], resume: PathLike | None = None) -> KernelJob:
    settings, found = make_settings(options), warm.remembered("scan", scan)
    result = open_result("run", settings, found, resume)
    if resume is not None:
        budget_s, settings.budget_s = settings.budget_s, None
        own = result.settings.model_copy(update={"budget_s": None})
        for kernel, before in zip(settings.kernel, own.kernel, strict=False):
            if kernel.backend_is_guessed:
                kernel.backend, kernel.backend_is_guessed = before.backend, False
        if settings.model_dump() not in (make_settings({}).model_dump(), own.model_dump()):
            message = "--resume uses the run's own settings. Leave out all others but --budget."
            raise UsageError(message)
        # Each such task is measured again whole, since its ratios need rounds in common.
        if cut := {task_in_run(case) for case in result.results if case.reason == BUDGET_SPENT}:
            result.results = [case for case in result.results if task_in_run(case) not in cut]
            result.complete = False
        result.settings.budget_s = budget_s or result.settings.budget_s
    strict = bool(options.get("fail_on_inconclusive"))
    gated = strict or bool(options.get("fail_on_slower"))
    return replace(KernelJob.planned(result, result.settings, found), gated=gated, strict=strict)


@with_keywords(RunOptions)
def run(
    *,
    inputs: Sequence[Any] | Callable[[], Sequence[Any]] | None = None,
    output: PathLike | None = None,
    resume: PathLike | None = None,
    save: bool = True,
    on_progress: Callable[[Progress], None] = lambda progress: None,
    **options: Any,
) -> Result:
    """Benchmark, as `jido run` does with the flags of the same names, and return the result.

    `kernel` also takes functions, and `op` an `Operation`, or a function or PyTorch module with
    example `inputs`. They run in workers like any other.

    The result is saved at `result.path` unless `save` is false. A case that fails is a row of the
    result; a request that cannot be run raises `JidoError`, and a gate that fails `GateError`.
    """
    job = make_job(as_files(options, inputs), resume)
    if job.gated:
        job.check_gate()
    result = execute(job, output, on_progress, save)
    if faults := job.gate().faults:
        raise GateError(faults, result)
    return result
