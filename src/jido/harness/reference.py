"""The parent's side of the reference workers. It passes handles on, and never sees an array."""

import logging
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from itertools import count
from pathlib import Path
from typing import Any

from jido.backends import file_cache
from jido.hardware.environments import cache_folder
from jido.hardware.resources import free_bytes
from jido.harness.group import WorkerGroup, WorkerSpec, target_on
from jido.harness.placement import CPU, Placement
from jido.harness.process import Failure, Worker
from jido.ops import Problem
from jido.ops.check import Judgement
from jido.ops.lookup import fields_of
from jido.schema.machine import Cpu
from jido.schema.record import Notice
from jido.wire import Message
from jido.wording import REFERENCE_FAILED
from jido.worker.buffers import HOST

log = logging.getLogger("jido")

LIMIT_S = 1800.0
# An answer that would take more of the device's memory, or of the host's, is not kept.
_DEVICE_ANSWER_SHARE, _HOST_ANSWER_SHARE = 0.05, 0.125
_VARIABLES = {"THP_MEM_ALLOC_ENABLE": "1"}  # PyTorch's large arrays then cost few page faults.
# Tracing a module imports these, and on the host PyTorch's compiler too, which takes seconds.
_OF_PYTORCH = ("torch", "torch.fx.experimental.symbolic_shapes", "jido.worker.modules")
_SLOTS = count(1)
_MOST_KEPT_ELEMENTS = 1 << 22
_MOST_KEPT_VARIANTS = 4

_UNCHECKED = Notice(
    code="unchecked",
    message="Its output is random, or mostly NaN or infinite, so no answer could be checked.",
)
WEAK_CHECK = Notice(
    code="weak_check",
    message="The right output hardly depends on the inputs, so a kernel that skipped the work "
    "could pass. Give the problem inputs or weights that matter.",
)
_LAX = Notice(
    code="weak_check",
    message="Rounding alone moves an output so far that a wrong one could pass. Check it in a "
    "wider dtype.",
)


@dataclass(frozen=True)
class Site:
    """Where answers are computed."""

    python: str = sys.executable
    placement: Placement = CPU
    on_pytorch: bool = False
    variables: tuple[tuple[str, str], ...] = ()


@dataclass(frozen=True)
class FurtherTrial:
    """A trial beyond a workload's usual two."""

    number: int
    name: str
    """Of the operand that sets it apart."""
    is_telling: bool
    """Its answer is so far from the first trial's that no kernel could pass both by luck."""


class ReferenceWorkers(WorkerGroup[Site]):
    """Each starts when it is first needed."""

    def __init__(
        self,
        cpu: Cpu,
        torch_python: str = sys.executable,
        tick: Callable[[], object] = lambda: None,
    ) -> None:
        super().__init__(cpu, _spec_for(cpu), tick)
        self.for_modules = Site(torch_python, on_pytorch=True)
        self.on_device: Site | None = None
        """Where PyTorch reaches the accelerator that is being measured."""
        weakref.finalize(self, _end_all, self._workers)

    def sites(self, problem: Problem, op_file: str | None) -> list[Site]:
        """Those that can answer it, the best first. A user's operation is written for NumPy."""
        on_host = self.for_modules if problem.op.module else Site()
        if (
            self.on_device
            and self.on_device not in self.broken
            and (on_host.on_pytorch or not op_file)
        ):
            return [self.on_device, on_host]
        return [on_host]

    def ask(
        self, site: Site, kind: str, limit_s: float = LIMIT_S, /, **fields: Any
    ) -> dict[str, Any]:
        return self.worker(site).ask(Message(kind, fields), limit_s).fields


def _spec_for(cpu: Cpu) -> Callable[[Site, int], WorkerSpec]:
    def spec(site: Site, number: int) -> WorkerSpec:
        placement, threads = site.placement, cpu.usable_cores
        target = asdict(target_on(placement, cpu, threads, "eager"))
        opening = Message("open", {"target": target}) if site.on_pytorch else None
        variables = {**_VARIABLES, **placement.variables, **dict(site.variables)}
        preload: tuple[str, ...] = ("numpy", "jido.worker.reference")
        if site.on_pytorch:
            preload = (*_OF_PYTORCH, *preload, *(() if placement.device else ("torch._dynamo",)))
        return WorkerSpec(
            site.python, "reference", placement, threads, variables, opening, preload=preload
        )

    return spec


def _end_all(workers: dict[Any, Worker]) -> None:
    for worker in workers.values():
        worker.close()


class Workload:
    """A problem's operands and right answers, which a reference worker holds.

    Its trials 0 and 1 have the same weights, and the activations change between them. If that
    worker is lost, another draws the same trials again.
    """

    def __init__(
        self,
        references: ReferenceWorkers,
        problem: Problem,
        op_file: str | None = None,
        users_code: bool = False,
        is_users: bool = False,
        called_once: bool = False,
    ) -> None:
        """`users_code`: every output is checked whole. `is_users`: the user chose its inputs.

        If it is `called_once`, it has no trial 1.
        """
        self.problem, self.op_file = problem, op_file
        self.notices: list[Notice] = []
        """What limits the worth of its answers."""
        self.call_s = 0.0
        """How long a call is known to take."""
        self._references, self._sites = references, references.sites(problem, op_file)
        self._wishes = {"users_code": users_code, "is_users": is_users, "called_once": called_once}
        self._slot = next(_SLOTS)
        self._worker: Worker | None = None
        self._failure: Failure | None = None
        self._handles: dict[tuple[int, str], dict[str, Any]] = {}
        self._export: str | Failure | None = None
        self._further: dict[str, Any] = {}
        self._variants: dict[str, Workload] = {}

    @property
    def is_loaded(self) -> bool:
        return bool(self._worker and self._worker.alive and not self._failure)

    @contextmanager
    def variant(self, problem: Problem) -> Iterator["Workload"]:
        """The problem at another size or with other weights. `release` ends a small one."""
        key = repr(fields_of(problem))
        other = self._variants.pop(key, None) or Workload(
            self._references, problem, self.op_file, users_code=True, called_once=True
        )
        try:
            yield other
        finally:
            # A module's variant is drawn at the full size, and may be a view of that.
            small = max(problem.elements, self.problem.elements) <= _MOST_KEPT_ELEMENTS
            if small and len(self._variants) < _MOST_KEPT_VARIANTS:
                self._variants[key] = other
            else:
                other.release()

    @property
    def is_checkable(self) -> bool:
        return _UNCHECKED not in self.notices

    def leave_device(self) -> None:
        self.release()
        del self._sites[:-1]

    def load(self) -> None:
        """Both trials at once, so that no answer is computed between timed blocks."""
        while not (self._failure or (self._worker and self._worker.alive)):
            try:
                self._load(self._sites[0])
            except Failure as failure:
                if len(self._sites) == 1:
                    self._failure = Failure(failure.status, f"{REFERENCE_FAILED}: {failure.reason}")
                    break
                if failure.status != "unsupported":
                    name, place = self.problem.op.name, self._sites[0].placement.id
                    log.warning(
                        "%s is checked on the host, not on %s: %s", name, place, failure.reason
                    )
                del self._sites[0]
        if self._failure:
            raise self._failure

    def _load(self, site: Site) -> None:
        self._handles, on_device = {}, site.placement.memory_bytes
        room = on_device * _DEVICE_ANSWER_SHARE if on_device else free_bytes() * _HOST_ANSWER_SHARE
        order = {"slot": self._slot, "on_pytorch": site.on_pytorch, "most_answer_bytes": room}
        problem = fields_of(self.problem, self.op_file)
        facts = self._references.ask(site, "load", **problem, **order, **self._wishes)
        self._worker, self.call_s = self._references.worker(site), facts["call_s"]
        self.problem = replace(self.problem, upstream_shapes=facts["upstream_shapes"])
        self.notices = [WEAK_CHECK] if facts["weak"] else [] if facts["checkable"] else [_UNCHECKED]
        if facts["lax"]:
            self.notices.append(_LAX)

    def memory_for(self, shares_cuda: bool) -> str:
        """The kind of buffer that serves a worker."""
        self.load()
        memory = self._references.facts.get(self._sites[0], {}).get("memory")
        return memory if memory and shares_cuda else HOST

    def handles(self, trial: int, memory: str) -> dict[str, Any]:
        """Of its operands, that trial's activations, and the outbox."""
        if memory not in (HOST, self.memory_for(shares_cuda=True)):
            raise Failure("crashed", f"{REFERENCE_FAILED}: its worker on the device has ended")
        if (trial, memory) not in self._handles:
            self._handles[trial, memory] = self._ask("share", number=trial, memory=memory)
        return self._handles[trial, memory]

    def judge(self, trial: int, memory: str, places: Any, fp16_sums: bool = False) -> Judgement:
        """The outputs that a worker has put in those places of the outbox."""
        order = {"trial": trial, "memory": memory, "places": places, "fp16_sums": fp16_sums}
        return Judgement(**self._ask("judge", **order))

    def hard(self) -> list[FurtherTrial]:
        """Those in which one operand is large."""
        return [FurtherTrial(*each) for each in self._tried("further", kind="hard") or ()]

    def uneven(self) -> list[FurtherTrial]:
        """Those with signed, uneven values in place of the user's examples."""
        return [FurtherTrial(*each) for each in self._tried("further", kind="uneven") or ()]

    def other_size(self) -> dict[str, Any] | None:
        """The shapes of a module's inputs and outputs at another size that it takes."""
        return self._tried("other_size")  # type: ignore[no-any-return]

    def _tried(self, request: str, **fields: Any) -> Any:
        """A module may refuse other inputs, as a probability would. On CUDA that ends a worker."""
        self.load()
        if (key := repr((request, fields))) not in self._further:
            try:
                self._further[key] = self._ask(request, **fields)["found"]
            except Failure as failure:
                if not self.problem.op.module or failure.status == "out_of_memory":
                    raise
                self._further[key] = None
        return self._further[key]

    def onnx_file(self) -> str:
        if self._export is None:
            self.load()
            assert self._worker
            order = {"slot": self._slot, "folder": str(cache_folder() / "onnx")}
            try:
                self._export = self._worker.ask(Message("export", order), LIMIT_S).fields["path"]
                file_cache.hold(Path(self._export))
            except Failure as failure:
                self._export = failure
        if isinstance(self._export, Failure):
            raise self._export
        return self._export

    def preparing(self, memory: str = HOST, **more: Any) -> Message:
        """The request that has a worker make a case of it."""
        handles = self.handles(0, memory)
        return Message(
            "prepare", {**fields_of(self.problem, self.op_file), "buffers": handles, **more}
        )

    def release(self) -> None:
        """After the workers have released their cases of it."""
        while self._variants:
            self._variants.popitem()[1].release()
        if self._worker and self._worker.alive:
            with suppress(Failure):
                self._ask("release")
        self._worker = None

    def _ask(self, kind: str, /, **fields: Any) -> dict[str, Any]:
        try:
            if not (self._worker and self._worker.alive):
                raise Failure("crashed", "its worker has ended")
            return self._worker.ask(Message(kind, {"slot": self._slot, **fields}), LIMIT_S).fields
        except Failure as failure:
            raise Failure(failure.status, f"{REFERENCE_FAILED}: {failure.reason}") from failure
