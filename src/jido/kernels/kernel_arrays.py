"""Which arrays a kernel gets when it names no backend, and the run names exactly one."""

import logging
from contextlib import suppress
from dataclasses import replace

from jido.config.problems import Task, kernel_operations
from jido.hardware.interpreter import measured_python
from jido.harness.implementation import Implementation
from jido.harness.pool import Pool
from jido.harness.process import Failure
from jido.harness.reference import Workload
from jido.ops.draw import odd_problems
from jido.schema.machine import Cpu
from jido.schema.settings import Settings, UserKernel
from jido.wire import Message

log = logging.getLogger("jido")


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
