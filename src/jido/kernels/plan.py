"""What is measured on each device: the implementations and their tasks."""

from dataclasses import dataclass, replace

from jido.config.problems import Task, kernel_operations, make_tasks
from jido.errors import JidoError, UsageError
from jido.hardware.resources import free_bytes
from jido.harness import warm
from jido.harness.implementation import Implementation, reaching
from jido.harness.placement import Placement, choose_placements
from jido.harness.process import Failure
from jido.harness.reference import ReferenceWorkers
from jido.kernels.selection import choose_arrays, implementations_by_device
from jido.ops import Operation, Problem
from jido.ops.lookup import module_operation
from jido.schema.machine import Scan
from jido.schema.result import label
from jido.schema.settings import LOCAL_ENV, USUAL_MODE, Settings

_WITH_ALL_PROCESSES = 5
_IDLE_WORKER_BYTES = 300 << 20
_IDLE_DEVICE_WORKER_BYTES = 1500 << 20
CONTEXT_BYTES = 600 << 20
"""What a worker holds on a GPU before any work: a context and the libraries' kernels."""
_USABLE_SHARE = 0.8
# Two sets of float32 operands with their float64 answers, and the outbox.
_REFERENCE_BYTES_PER_ELEMENT = 16
_BYTES_PER_INPUT_ELEMENT = 32
_DESCRIBE_LIMIT_S = 300.0
_WITH_FLOAT64 = ("cuda", "rocm", "xpu")


@dataclass
class Plan:
    placement: Placement
    settings: Settings
    implementations: list[Implementation]
    tasks: list[Task]
    processes: int = 1
    solitary: bool = False
    """The device holds one worker at a time."""
    refers_on_device: bool = False
    """PyTorch may compute the right answers there."""

    @property
    def is_brief(self) -> bool:
        """Its author waits for it, or it has a folder of solutions to get through."""
        awaited = bool(warm.current() and self.settings.own_names)
        many = any(each.solutions for each in self.implementations)
        return (awaited or many) and not self.settings.budget_s

    def implementations_of(self, task: Task) -> list[Implementation]:
        return [
            implementation for implementation in self.implementations if implementation.takes(task)
        ]

    def processes_of(self, implementation: Implementation) -> int:
        """With every backend installed, the last ones get one each, to keep a default run short."""
        settings = self.settings
        chosen = settings.processes or settings.backend or settings.env or settings.baseline
        extra = (
            self.implementations.index(implementation) >= _WITH_ALL_PROCESSES
            and not implementation.is_users
        )
        return 1 if extra and not (chosen or self.placement.device) else self.processes

    @property
    def cases(self) -> int:
        return sum(len(self.implementations_of(task)) for task in self.tasks)

    @property
    def device_room(self) -> float:
        """The bytes that cases may take on an accelerator, beside all the workers' own."""
        workers = len(self.implementations) * self.processes
        held = workers * (CONTEXT_BYTES + self.placement.flush_bytes)
        held += CONTEXT_BYTES if self.refers_on_device else 0
        return _USABLE_SHARE * (self.placement.memory_bytes or 0) - held

    def reads_power(self, task: Task) -> bool:
        """That takes longer than the timing, so of the standard shapes only the largest get it."""
        op, shape = task.problem.op, task.problem.shape_text
        return task.shape_is_named or shape not in [*op.shapes, *op.large_shapes][:-1]

    def reference_bytes(self, task: Task) -> tuple[int, int]:
        """On the host: what the reference worker holds of a task, and what it needs briefly."""
        problem = task.problem
        if self.refers_on_device and (problem.op.module or not task.op_file):
            return 0, 8 * problem.held_elements
        in_float64 = 8 * (problem.elements + problem.scratch_elements) if problem.op.module else 0
        return reference_held_bytes(problem), in_float64

    def baseline_of(self, implementation: Implementation) -> str:
        """The label of the row that this implementation's rows are compared with."""
        asked = self.settings.baseline or (LOCAL_ENV if self.settings.env else None)
        if self.settings.env and asked in (LOCAL_ENV, *self.settings.env):
            env = None if asked == LOCAL_ENV or implementation.command else asked
            return label(implementation.name, env, implementation.variant, implementation.provider)
        # A plain name also means the one mode of that backend that takes part.
        named = (
            c.label for c in self.implementations if (asked or "pytorch") == label(c.name, c.env)
        )
        return next(named, asked or self.implementations[0].label)


def reference_held_bytes(problem: Problem) -> int:
    return problem.elements * _REFERENCE_BYTES_PER_ELEMENT


def _describe_modules(
    settings: Settings, scan: Scan, references: ReferenceWorkers
) -> dict[str, Operation]:
    """A file that fails is refused, unless it is one of a folder: then its rows will say why."""
    files = [file for file in settings.op if file.name]
    if files and not scan.environment.backends["pytorch"].available:
        raise JidoError(f"{files[0].path} is a PyTorch module. Install PyTorch: jido setup pytorch")
    wanted = {name for each in settings.selections for name in each.bench}
    everything = not all(each.bench for each in settings.selections)
    found, site, room = {}, references.for_modules, free_bytes() // _BYTES_PER_INPUT_ELEMENT
    for file in (each for each in files if everything or each.name in wanted):
        try:
            order = {"path": file.path, "room_elements": room}
            facts = references.ask(site, "describe", _DESCRIBE_LIMIT_S, **order)
        except Failure as failure:
            if not file.in_folder:
                raise UsageError(f"--op {file.path} failed: {failure.reason}") from failure
            facts = {"fault": [failure.status, failure.reason]}
        name = file.name or ""
        found[name] = module_operation(name, {**facts, "in_folder": file.in_folder})
    return found


def make_plans(settings: Settings, scan: Scan, references: ReferenceWorkers) -> list[Plan]:
    placements = choose_placements(settings.device, scan)
    modules = _describe_modules(settings, scan, references)
    plans = _make_plans(settings, scan, placements, modules)
    if choose_arrays(settings, plans[-1].tasks, scan.machine.cpu):
        plans = _make_plans(settings, scan, placements, modules)
    if settings.baseline:
        _refuse_idle_baseline(plans)
    return plans


def _make_plans(
    settings: Settings, scan: Scan, placements: list[Placement], modules: dict[str, Operation]
) -> list[Plan]:
    chosen = implementations_by_device(settings, scan.environment, placements)
    for placement, implementations in chosen.items():
        able = reaching(implementations, scan.environment)
        # Where the device was asked for, its workers' errors say what to install.
        chosen[placement] = able or (implementations if settings.device else [])
    plans, everyone = [], sum(map(len, chosen.values()))
    for placement, implementations in chosen.items():
        tasks = make_tasks(settings, everyone, placement.device is not None, modules)
        plan = _make_plan(settings, scan, placement, implementations, tasks)
        if plan.tasks:
            plans.append(plan)
        elif settings.device and not implementations:
            raise UsageError(f"no backend of this run can use {placement.title}. See jido setup.")
    if plans:
        return plans
    if any(each.backward for each in settings.selections) and USUAL_MODE in settings.modes:
        raise UsageError("--backward needs PyTorch, JAX or TensorFlow. See jido setup.")
    raise UsageError("no backend here runs those operations in that --mode.")


def _make_plan(
    settings: Settings,
    scan: Scan,
    placement: Placement,
    implementations: list[Implementation],
    tasks: list[Task],
) -> Plan:
    implementations = [
        replace(each, operations=tuple(kernel_operations(each.kernel, settings, tasks)))
        if each.kernel
        else each
        for each in implementations
    ]
    working = [each for each in implementations if any(map(each.takes, tasks))]
    plan, free = Plan(placement, settings, working, tasks), free_bytes()
    plan.tasks = [task for task in tasks if plan.implementations_of(task)]
    _size_pool(plan, free)
    pytorch = scan.environment.backends["pytorch"]
    reaches = pytorch.available and (pytorch.build or "").startswith(placement.kind)
    answers = any(task.problem.op.module or not task.op_file for task in plan.tasks)
    has_room = placement.kind in _WITH_FLOAT64 and not plan.solitary
    plan.refers_on_device = reaches and answers and has_room
    for task in plan.tasks:
        op = task.problem.op
        # What was not asked for by name may become a skipped row.
        standard = placement.device and task.problem.shape_text in op.large_shapes
        if not (standard or (op.module and op.module["in_folder"])):
            _refuse_if_too_large(plan, task, free)
    return plan


def _refuse_idle_baseline(plans: list[Plan]) -> None:
    """Else the run would take its time, and compare nothing."""
    reasons = []
    for plan in plans:
        labels = set(map(plan.baseline_of, plan.implementations))
        for each in (each for each in plan.implementations if each.label in labels):
            reasons += [each.lacks(task) for task in plan.tasks if each.takes(task)]
    if all(reasons):
        why = reasons[0] if reasons else "it takes no part in this run"
        baseline = plans[0].settings.baseline
        raise UsageError(f"{baseline} cannot be the baseline: {why}. Choose another --baseline.")


def _size_pool(plan: Plan, free: int) -> None:
    """Several processes each, since one can be lucky, and more for a close comparison."""
    settings, device, count = (
        plan.settings,
        plan.placement.device,
        max(len(plan.implementations), 1),
    )
    idle_bytes = _IDLE_DEVICE_WORKER_BYTES if device else _IDLE_WORKER_BYTES
    wanted = min(4 if count <= 3 and not device else 2, free // 2 // (idle_bytes * count))
    if memory := plan.placement.memory_bytes:
        contexts = memory // 2 // (CONTEXT_BYTES + plan.placement.flush_bytes)
        wanted, plan.solitary = min(wanted, contexts // count), contexts < count
    plan.solitary |= bool(device and device.exclusive)
    alone = settings.check_only or plan.solitary
    plan.processes = 1 if alone else settings.processes or max(wanted, 1)


def _refuse_if_too_large(plan: Plan, task: Task, free: int) -> None:
    problem, (held, briefly) = task.problem, plan.reference_bytes(task)
    needed = held + max(briefly, min(x.needs_bytes(problem) for x in plan.implementations_of(task)))
    if needed > free:
        advice = "Make its sizes smaller" if problem.op.module else "Choose a smaller shape"
        raise UsageError(
            f"{problem.op.name} {problem.shape_text} in {problem.dtype} needs about "
            f"{needed / 2**30:,.1f} GiB of memory, and {free / 2**30:,.1f} GiB is free. {advice}."
        )
