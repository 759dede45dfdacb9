"""Which cases are measured, and which are skipped for want of time or memory."""

from collections.abc import Hashable
from contextlib import suppress

from jido.analysis.cpu_limits import native_dtypes
from jido.config.values import parse_shape
from jido.harness.group import memory_limit_bytes
from jido.harness.process import Failure
from jido.kernels.budget import BUDGET_SPENT, Budget, seconds_text
from jido.kernels.case_run import CaseRun
from jido.kernels.plan import Plan
from jido.ops import Problem
from jido.schema.machine import Cpu
from jido.wording import REFERENCE_FAILED, SMALLEST_SHAPE_ONLY

_SCOUT_FACTOR = 4


class Admission:
    def __init__(self, plan: Plan, budget: Budget, cpu: Cpu) -> None:
        self._plan, self._budget, self._cpu = plan, budget, cpu
        self._hung: dict[Hashable, str] = {}
        self._not_native: dict[Hashable, tuple[Failure, float | None]] = {}
        """By kind of case: why its larger shapes are left out, and the seconds for a FLOP."""

    def admit(self, run: CaseRun, room: int, held: int) -> None:
        """`held` is what its worker may hold of other cases."""
        problem, budget = run.task.problem, self._budget
        if budget.spent:
            raise Failure("skipped", BUDGET_SPENT)
        if problem.op.module and (fault := problem.op.module.get("fault")):
            reason = f"{REFERENCE_FAILED}: {fault[1]}"
            raise Failure("skipped" if fault[0] == "out_of_memory" else "crashed", reason)
        run.check_support()
        if run.kind in self._hung:
            raise Failure("timeout", f"not tried, since it hung at {self._hung[run.kind]}")
        needed, (kept, briefly) = run.who.needs_bytes(problem), self._plan.reference_bytes(run.task)
        if (most := max(needed, briefly)) > room:
            total = (most + kept) / 2**30
            reason = f"it would need about {total:,.1f} GiB of memory, which is more than is free"
            raise Failure("skipped", f"{reason}; use a smaller --shape, or fewer backends")
        run.memory_limit_bytes = memory_limit_bytes(run.who.placement, room, needed) + held
        if run.kind in self._not_native and not run.is_asked_for:
            failure, rate = self._not_native[run.kind]
            run.named.forecast_s = rate and rate * problem.flops
            raise failure
        # On an accelerator a small shape says nothing of a large one: its time is all launching.
        if not run.who.placement.device:
            self._scout(run)
        forecast_s = budget.forecast_s(run.kind, problem.flops)
        if forecast_s and (options := budget.obstacle(forecast_s, run.task.shape_is_named)):
            run.named.forecast_s = forecast_s
            reason = (
                f"one call would take about {seconds_text(forecast_s)}; use {options} to run it"
            )
            raise Failure("skipped", reason)

    def learn(self, run: CaseRun) -> None:
        """From its first rounds."""
        problem, sampler = run.task.problem, run.found.sampler
        hung = run.found.failure and run.found.failure.status == "timeout" and not run.first_call_s
        if hung and run.users_code and not run.who.command:
            self._hung[run.kind] = problem.shape_text  # Each first call is given minutes.
        failure = run.found.failure
        if failure and failure.status == "unsupported" and not self._is_native(run):
            reason = f"{failure.reason} (tried at {problem.shape_text})"
            self._not_native.setdefault(run.kind, (Failure("unsupported", reason), None))
        if failure or not sampler:
            return
        self._budget.learn(run.kind, problem.flops, sampler.per_call_s)
        if run.emulated:
            skipped = Failure("skipped", SMALLEST_SHAPE_ONLY)
            self._not_native[run.kind] = (
                skipped,
                sampler.per_call_s / problem.flops if problem.flops else None,
            )

    def _is_native(self, run: CaseRun) -> bool:
        placement = run.who.placement
        native = placement.native_dtypes if placement.device else native_dtypes(self._cpu)
        return native is None or run.task.problem.dtype in native

    def _scout(self, run: CaseRun) -> None:
        """An emulated dtype can be a thousand times slower, so a large case is not begun blind."""
        problem = run.task.problem
        if (
            run.users_code
            or problem.op.module
            or problem.dtype == "fp32"
            or self._budget.knows(run.kind)
        ):
            return
        small = Problem(
            problem.op, parse_shape(problem.op.shapes[0]) or (), problem.dtype, {}, problem.backward
        )
        if problem.flops > _SCOUT_FACTOR * small.flops:
            # The case itself will meet any fault, and report it.
            with suppress(Failure), run.beside(small) as scout:
                call_s = min(scout.check_call() for _ in range(2))
                self._budget.learn(run.kind, small.flops, call_s)
