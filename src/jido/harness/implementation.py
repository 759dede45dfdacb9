"""One side of a comparison, and the interpreter and the build that it runs on."""

import logging
import math
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cache

from jido.backends import BACKENDS, NO_TELEMETRY, PROVIDERS, USUAL_PROVIDERS, provider_name
from jido.config.problems import Task
from jido.dtypes import DTYPES, WHOLE_TYPES, width_bytes
from jido.hardware.environments import measured_python, python_of
from jido.hardware.host import run_tool
from jido.harness.placement import CPU, Placement
from jido.ops import Problem
from jido.schema.machine import Environment, Software
from jido.schema.result import label
from jido.schema.settings import UserKernel

_MPS_BACKENDS = ("pytorch", "jax")
_MPS_ARRAY_BYTES = 4 << 30

log = logging.getLogger("jido")
# -c would import from the user's folder first.
_ASK_PROVIDERS = """import sys; sys.path = list(filter(None, sys.path))
import onnxruntime; print(*onnxruntime.get_available_providers())"""
_ASK_LIMIT_S = 60.0
_REMOTE_PROVIDERS = ("azure",)


@dataclass(frozen=True, eq=False)
class Implementation:
    """A backend, or a user's kernel on one, in one interpreter on one device."""

    name: str
    backend: str
    python: str = sys.executable
    env: str | None = None
    kernel: UserKernel | None = None
    operations: tuple[str, ...] = ()
    """Those that a kernel implements."""
    placement: Placement = CPU
    variant: str | None = None
    """A mode other than the backend's usual one."""
    command: tuple[str, ...] = ()
    """An external program, which a NumPy worker speaks to."""
    provider: str | None = None
    """ONNX Runtime's execution provider."""
    solutions: Mapping[str, UserKernel] = field(default_factory=dict)
    """By problem, where `kernel` is the first of a folder of them."""
    is_named: bool = True
    """The user asked for it, so it gets a row even for what it cannot do."""
    mode_is_named: bool = False
    modules_only: bool = False

    @property
    def label(self) -> str:
        return label(self.name, self.env, self.variant, self.provider)

    @property
    def is_users(self) -> bool:
        return bool(self.kernel or self.command)

    @property
    def is_extra_provider(self) -> bool:
        return self.provider not in (None, *USUAL_PROVIDERS)

    @property
    def place(self) -> str:
        through = f" through {self.provider}" if self.is_extra_provider else ""
        return self.placement.id + through

    @property
    def backend_mode(self) -> str:
        return self.variant or BACKENDS[self.backend].modes[0]

    def compiles(self, task: Task) -> bool:
        """Whether jido compiles an operation file's function, which is else called as it is."""
        asked = bool(self.variant or self.mode_is_named) and len(BACKENDS[self.backend].modes) > 1
        return asked and bool(task.op_file) and not self.is_users and self.backend_mode != "eager"

    def mode(self, task: Task) -> str:
        if self.command:
            return "external"
        as_written = task.op_file and not (self.variant or self.compiles(task))
        return "custom" if self.kernel or as_written else self.backend_mode

    def case_id(self, task: Task) -> str:
        name = label(self.name, self.env, provider=self.provider)
        return task.case_id(name, self.mode(task), self.placement.id)

    def takes(self, task: Task) -> bool:
        if self.kernel:
            return task.problem.op.name in self.operations
        if not self.is_named and self._lacks_form(task.problem):
            return False
        return bool(task.problem.op.module) or not self.modules_only

    def lacks(self, task: Task) -> str | None:
        """Why it cannot run the task on any machine."""
        problem, op = task.problem, task.problem.op
        if problem.dtype in WHOLE_TYPES and not op.integer:
            return f"{op.name} has no {problem.dtype} form"
        if problem.backward and DTYPES[problem.dtype].exact_products:
            return f"{problem.dtype} has no backward pass"
        if task.op_file and not self.is_users and self.backend not in op.implementations:
            return f"{op.name} has no {self.backend} implementation"
        if self._may_abort_mps(problem) and not task.shape_is_named:
            return "Apple's MPS can abort on an array of 4 GiB; name the shape to try it anyway"
        return self._lacks_form(problem)

    def _may_abort_mps(self, problem: Problem) -> bool:
        """It may widen any array to fp32, and its attention may hold all the scores."""
        if self.placement.kind != "metal" or self.backend not in _MPS_BACKENDS or problem.op.module:
            return False
        shapes = [*problem.output_shapes, *(operand.shape for operand in problem.operands)]
        return 4 * max(problem.scratch_elements, *map(math.prod, shapes)) >= _MPS_ARRAY_BYTES

    def _lacks_form(self, problem: Problem) -> str | None:
        backend = BACKENDS[self.backend]
        who = "a program" if self.command else backend.name
        advice = "; add @pytorch to the kernel" if self.kernel else ""
        if problem.backward and not backend.differentiates:
            return f"{who} has no backward pass{advice}"
        exported = backend.reads_onnx and not self.is_users
        if problem.op.module and not (backend.name == "pytorch" or exported):
            return f"{who} cannot run a PyTorch module{advice}"
        return None

    def needs_bytes(self, problem: Problem) -> int:
        """On the host: for the operands as they arrive and as placed, and for temporaries."""
        device = self.placement.device
        apart = device and device.memory_bytes and not device.unified_memory
        return problem.elements * 4 + (
            problem.elements * 4 if apart else self.device_bytes(problem)
        )

    def device_bytes(self, problem: Problem) -> int:
        fused = (self.is_users or BACKENDS[self.backend].fused) and not problem.op.module
        scratch = 0 if fused else problem.scratch_elements
        return problem.elements * width_bytes(problem.dtype) + 4 * scratch


def interpreter_for(backend: str, environment: Environment) -> str:
    return str(python_of(backend)) if environment.backends[backend].managed else measured_python()


def by_provider(implementation: Implementation) -> list[Implementation]:
    if implementation.backend != "onnxruntime":
        return [implementation]
    known = PROVIDERS[implementation.placement.kind]
    # With none installed, the usual one's worker will say so.
    found = [
        name for name in known if name in _installed_providers(implementation.python)
    ] or known[:1]
    return [
        replace(implementation, provider=name)
        for name in found[: 1 if implementation.kernel else None]
    ]


def reaching(
    implementations: list[Implementation], environment: Environment
) -> list[Implementation]:
    """Without those whose build is known not to reach their device. The result says why."""
    kept = []
    for each in implementations:
        software = environment.backends[each.backend]
        if each.is_named or each.env or not (reason := _wrong_build(each, software)):
            kept.append(each)
        elif each.place not in (software.devices or {}):
            software.devices = {**(software.devices or {}), each.place: reason}
            remedy = f"jido setup {each.backend} installs a build that can"
            log.warning("%s cannot use %s: %s; %s.", each.backend, each.place, reason, remedy)
    return kept


def _wrong_build(implementation: Implementation, software: Software) -> str | None:
    kind = implementation.placement.kind
    if kind != "cpu" and software.build and not software.build.startswith(kind):
        return f"it is built for {software.build}"
    return missing_provider(implementation)


def missing_provider(implementation: Implementation) -> str | None:
    provider, placement = implementation.provider, implementation.placement
    if (
        provider
        and placement.device
        and provider not in _installed_providers(implementation.python)
    ):
        return f"this build has no provider for {placement.kind}"
    return None


@cache
def _installed_providers(python: str) -> list[str]:
    asked = run_tool([python, "-c", _ASK_PROVIDERS], _ASK_LIMIT_S, NO_TELEMETRY)
    names = [provider_name(w) for w in asked.stdout.split() if w.endswith("ExecutionProvider")]
    for name in set(names).difference(_REMOTE_PROVIDERS, *PROVIDERS.values()):
        log.warning("ONNX Runtime's %s provider is not measured: its device cannot be named.", name)
    return names
