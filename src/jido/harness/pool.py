"""The workers that run kernels. One counts as started once it has got a small product right."""

import logging
from collections.abc import Iterable
from dataclasses import asdict, replace
from functools import partial
from importlib.util import resolve_name
from typing import Any

from jido.backends import BACKENDS, Backend
from jido.errors import UsageError
from jido.harness import warm
from jido.harness.group import START_LIMIT_S, Outcome, WorkerGroup, WorkerSpec, or_raise, target_on
from jido.harness.implementation import Implementation
from jido.harness.placement import CPU
from jido.harness.process import Failure, Unavailable, Worker
from jido.harness.reference import ReferenceWorkers, Workload
from jido.ops import OPERATIONS, Problem
from jido.schema.machine import Cpu
from jido.wire import Message
from jido.worker.buffers import HOST

log = logging.getLogger("jido")

PROBE = Problem(OPERATIONS["matmul"], (256, 256, 256), "fp32")
"""Large enough to start a framework's thread pool, so no case is charged for that."""

_IPC_LIMIT_S = 60.0
_PROGRAM_START_S = 30.0
COMPILE_LIMIT_S = 300.0


class Unreachable(Unavailable):
    """The framework works, but not on this device."""


class WrongBuild(Unreachable):
    """Another build of the backend may reach it."""


class _NoIpc(Failure):
    """The worker failed its self-test through CUDA IPC, and may yet pass it through the host."""


def _preload(backend: Backend) -> tuple[str, ...]:
    if not (backend.forks_with and backend.adapter):
        return ()
    adapter = resolve_name(backend.adapter, "jido.backends")
    return backend.forks_with, "jido.worker.kernels", adapter


class Pool(WorkerGroup[Implementation]):
    def __init__(
        self,
        cpu: Cpu,
        timeout_s: float,
        solitary: bool = False,
        warm_cache: bool = False,
        references: ReferenceWorkers | None = None,
    ) -> None:
        super().__init__(cpu, self._launch, solitary=solitary)
        self._timeout_s, self._warm_cache = timeout_s, warm_cache
        self.threads, self.references = cpu.usable_cores, references or ReferenceWorkers(cpu)
        self.forks = self.references.forks
        self._probes: dict[str, Workload] = {}
        self._without_ipc: set[Implementation] = set()

    def __exit__(self, *exception: object) -> None:
        self.stop()
        if kept := warm.keeping(self.references):
            kept.files.update(self.references.files | self.files)
            for probe in self._probes.values():
                kept.release(probe)
        else:
            self.references.stop()

    def probe(self, dtype: str = "fp32") -> Workload:
        if dtype not in self._probes:
            self._probes[dtype] = warm.workload(self.references, replace(PROBE, dtype=dtype))
        return self._probes[dtype]

    def memory_for(self, implementation: Implementation, workload: Workload) -> str:
        shares = self.facts[implementation]["shares_cuda"] and not implementation.command
        return workload.memory_for(shares and implementation not in self._without_ipc)

    def start(self, wanted: Iterable[tuple[Implementation, int]]) -> None:
        super().start(keys := list(wanted))
        retried = [owner for owner, failure in self.broken.items() if isinstance(failure, _NoIpc)]
        for owner in retried:
            reason = self.broken.pop(owner).reason
            log.warning("%s gets its operands through the host: %s", owner.label, reason)
            self._without_ipc.add(owner)
        if retried:
            super().start(key for key in keys if key[0] in retried)

    def use_threads(self, threads: int) -> None:
        if threads != self.threads:
            self.stop()
            self.threads = threads

    def facts_of(self, implementation: Implementation) -> dict[str, Any]:
        if implementation in self.broken or implementation not in self.facts:
            self.worker(implementation)
        return self.facts[implementation]

    def _launch(self, implementation: Implementation, number: int) -> WorkerSpec:
        backend, placement = BACKENDS[implementation.backend], implementation.placement
        if placement.kind not in backend.devices and not implementation.command:
            raise Unreachable(
                "skipped", f"{backend.name} runs only on: {', '.join(backend.devices)}"
            )
        computes_on = CPU if implementation.command else placement
        target = target_on(computes_on, self.cpu, self.threads, implementation.backend_mode)
        flush_bytes = 0 if self._warm_cache else target.flush_bytes
        target = replace(target, provider=implementation.provider, flush_bytes=flush_bytes)
        return WorkerSpec(
            implementation.python,
            "kernels",
            placement,
            self.threads,
            placement.variables if placement.device else backend.cpu_variables,
            Message("open", {"backend": backend.name, "target": asdict(target)}),
            partial(self._accept, implementation),
            preload=_preload(backend),
        )

    def _accept(self, implementation: Implementation, worker: Worker, opened: Outcome) -> None:
        if isinstance(opened, Message) and "no_device" in opened.fields:
            kind = Unreachable if opened.fields["declined"] else WrongBuild
            raise kind("skipped", opened.fields["no_device"])
        # Accelerators may compute fp32 in TF32 or fp16, and some have nothing else.
        probe, memory = self.probe("fp16" if implementation.placement.device else "fp32"), HOST
        try:
            or_raise(opened)
            memory = self.memory_for(implementation, probe)
            limit_s = START_LIMIT_S if memory == HOST else _IPC_LIMIT_S
            for request in (Message("release"), probe.preparing(memory), Message("call")):
                reply = worker.ask(request, limit_s)
            if fault := probe.judge(0, memory, reply.fields["outputs"]).fault:
                raise Failure("incorrect", f"it got a small matmul wrong: {fault}")
            worker.ask(Message("release"), limit_s)
        except Failure as failure:
            raise (Unavailable if memory == HOST else _NoIpc)(
                "skipped", failure.reason
            ) from failure
        if implementation.is_users and not implementation.solutions:
            self._load_users_code(implementation, worker)
            worker.ask(Message("release"), START_LIMIT_S)

    def _load_users_code(self, implementation: Implementation, worker: Worker) -> None:
        kernel, command = implementation.kernel, implementation.command
        if kernel:
            request = Message("load_kernel", {"path": kernel.path, "function": kernel.function})
        else:
            request = Message("start_program", {"command": command, "threads": self.threads})
        limit_s = max(self._timeout_s, COMPILE_LIMIT_S if kernel else _PROGRAM_START_S)
        try:
            worker.submit(request)
            loaded = worker.collect(limit_s, self.references.tick).fields
        except Failure as failure:
            doing = "importing" if kernel else "starting"
            raise Failure(failure.status, f"while {doing}: {failure.reason}") from failure
        if kernel is None:
            worker.adopt(loaded["pid"])
        elif not loaded["found"]:
            others = ", ".join(loaded["functions"][:20]) or "none"
            raise UsageError(f"{kernel.path} has no function {kernel.function}. It has: {others}.")
