"""The implementations that take part on each device."""

import logging
from contextlib import suppress
from dataclasses import replace

from jido.analysis.grouping import grouped
from jido.backends import BACKENDS, RUNNABLE
from jido.config.problems import Task, kernel_operations
from jido.errors import JidoError, UsageError
from jido.hardware.environments import measured_python
from jido.harness.implementation import Implementation, by_provider, interpreter_for
from jido.harness.placement import CPU, Placement
from jido.harness.pool import Pool
from jido.harness.process import Failure
from jido.harness.reference import Workload
from jido.ops.draw import odd_problems
from jido.schema.machine import Cpu, Environment
from jido.schema.settings import USUAL_MODE, Settings, UserKernel
from jido.wire import Message

log = logging.getLogger("jido")


def implementations_by_device(
    settings: Settings, environment: Environment, placements: list[Placement]
) -> dict[Placement, list[Implementation]]:
    """The kernels' operations are still to be filled in."""
    chosen: dict[Placement, list[Implementation]] = {placement: [] for placement in placements}
    for implementation in _implementations(settings, environment):
        if implementation.command:
            # jido cannot see where a program computes, so only --device puts it on a GPU.
            fitting = [CPU] if CPU in placements else placements
        else:
            fitting = [p for p in placements if p.kind in BACKENDS[implementation.backend].devices]
        named = (
            settings.backend or implementation.is_users or settings.baseline == implementation.name
        )
        # One that was named and fits nowhere stays, for its rows or its error to say why.
        for placement in fitting or (placements[-1:] if named else []):
            chosen[placement] += by_provider(replace(implementation, placement=placement))
    return chosen


def _implementations(settings: Settings, environment: Environment) -> list[Implementation]:
    def interpreters(backend: str) -> list[tuple[str, str | None]]:
        own = interpreter_for(backend, environment)
        return [(own, None), *((python, env) for env, python in settings.env.items())]

    implementations = [
        Implementation(
            name,
            name,
            python,
            env,
            variant=variant,
            is_named=bool(settings.backend),
            mode_is_named=BACKENDS[name].modes[0] in _named_modes(name, settings),
            modules_only=variant not in _variants(name, settings),
        )
        for name in _backends(settings, environment)
        for variant in _variants(name, settings, any(file.name for file in settings.op))
        for python, env in interpreters(name)
        if env or settings.backend or environment.backends[name].available
    ]
    implementations += [
        Implementation(each.name, "numpy", command=tuple(each.command))
        for each in settings.external
    ]
    for name, own in grouped(settings.kernel, lambda kernel: kernel.name).items():
        solutions = {kernel.op: kernel for kernel in own if kernel.op}
        implementations += [
            Implementation(name, own[0].backend, python, env, own[0], solutions=solutions)
            for python, env in interpreters(own[0].backend)
        ]
    return implementations


def _backends(settings: Settings, environment: Environment) -> list[str]:
    if settings.backend is not None:
        return settings.backend
    # What another interpreter has is known only once its workers start.
    whole = {
        name for name, each in environment.backends.items() if each.available and not each.reason
    }
    names = [name for name in RUNNABLE if settings.env or name in whole]
    if settings.baseline in set(RUNNABLE) - set(names):
        reason = environment.backends[settings.baseline].reason
        raise JidoError(f"the baseline {settings.baseline} is unavailable: {reason}.")
    return names


def _named_modes(name: str, settings: Settings) -> list[str]:
    """In the backend's own words: the mode that XLA compiles is JAX's `compiled`."""
    own = {"xla": BACKENDS[name].xla or "xla"}
    return [own.get(mode, mode) for mode in settings.modes if mode != USUAL_MODE]


def _variants(name: str, settings: Settings, modules: bool = False) -> list[str | None]:
    """PyTorch runs `modules` in both its modes."""
    backend = BACKENDS[name]
    usual = backend.modes if modules and name == "pytorch" else backend.modes[:1]
    wanted = [*_named_modes(name, settings), *(usual if USUAL_MODE in settings.modes else ())]
    found = [None if mode == backend.modes[0] else mode for mode in backend.modes if mode in wanted]
    if not found and (settings.backend or settings.baseline == name):
        raise UsageError(f"{name} has no {wanted[0]} mode. It has: {', '.join(backend.modes)}.")
    return found


def choose_arrays(settings: Settings, tasks: list[Task], cpu: Cpu) -> bool:
    """A kernel that works on NumPy's keeps them, so that it can be held against any backend.

    Returns whether any kernel's backend has changed.
    """
    named, changed = settings.backend or [], False
    for kernel in (each for each in settings.kernel if each.backend_is_guessed):
        kernel.backend_is_guessed = False
        if len(named) != 1 or named == ["numpy"]:
            continue
        ops = kernel_operations(kernel, settings, tasks)
        task = min((t for t in tasks if t.problem.op.name in ops), key=lambda t: t.problem.elements)
        if _refuses_numpy(kernel, task, cpu, settings.timeout_s):
            log.warning("%s takes no NumPy arrays, so it gets those of %s.", kernel.name, named[0])
            kernel.backend, changed = named[0], True
    return changed


def _refuses_numpy(kernel: UserKernel, task: Task, cpu: Cpu, timeout_s: float) -> bool:
    """Whether it raises an error of the kind that another type of array would explain."""
    problem = replace(task.problem, dtype="fp32")
    if problem.elements > 1 << 24:
        problem = next(iter(odd_problems(problem)), problem)
    with Pool(cpu, timeout_s) as pool, suppress(Failure):
        worker = pool.worker(Implementation(kernel.name, "numpy", measured_python(), kernel=kernel))
        worker.ask(Workload(pool.references, problem, task.op_file).preparing(), timeout_s)
        try:
            worker.ask(Message("call"), timeout_s)
        except Failure as failure:
            return failure.status == "crashed" and worker.alive
    return False
