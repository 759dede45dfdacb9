"""Start workers, replace those that die, hold them to their limits, and end them all."""

import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from time import process_time
from typing import Any, Generic, TypeVar

from jido.analysis.cpu_limits import native_dtypes
from jido.backends import NO_TELEMETRY, THREAD_VARIABLES
from jido.backends.adapter import Target
from jido.hardware.environments import cache_folder
from jido.hardware.resources import free_bytes
from jido.harness.forks import Forks
from jido.harness.placement import Placement
from jido.harness.process import POLL_S, Failure, Stamp, Worker
from jido.ops.extensions import FOLDER_VARIABLE
from jido.schema.machine import Cpu
from jido.timing.blocks import waited_s
from jido.wire import Message

START_LIMIT_S = 180.0

_FRAMEWORK_BYTES = 1 << 30
_DEVICE_FRAMEWORK_BYTES = 12 << 30  # CUDA's libraries, and TensorRT's builder.

Owner = TypeVar("Owner", bound=Hashable)
Group = TypeVar("Group", bound="WorkerGroup[Any]")
Outcome = Message | Failure


def or_raise(outcome: Outcome) -> Message:
    if isinstance(outcome, Failure):
        raise outcome
    return outcome


@dataclass(frozen=True)
class WorkerSpec:
    """How to start one worker."""

    python: str
    server: str
    """The module of `jido.worker` that answers."""
    placement: Placement
    threads: int
    variables: Mapping[str, str] = field(default_factory=dict)
    opening: Message | None = None
    """Its first request, which imports the framework."""
    accept: Callable[[Worker, Outcome], object] = lambda worker, opened: or_raise(opened)
    """Takes the outcome of `opening`, and raises `Failure` if the worker is of no use."""
    limit_s: float = START_LIMIT_S
    sharing: int = 1
    """How many workers divide the machine's memory."""
    rank: bool = False
    cores: frozenset[int] = frozenset()
    preload: tuple[str, ...] = ()
    """Modules whose import survives a fork, its framework first. With none it is never forked."""

    @property
    def all_variables(self) -> dict[str, str]:
        return {
            **NO_TELEMETRY,
            **dict.fromkeys(THREAD_VARIABLES, str(self.threads)),
            "TORCHINDUCTOR_COMPILE_THREADS": "1",  # Else each worker keeps a pool of processes.
            "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
            FOLDER_VARIABLE: str(extensions_folder()),
            **self.variables,
        }


def extensions_folder() -> Path:
    return cache_folder() / "extensions"


def target_on(placement: Placement, cpu: Cpu, threads: int, mode: str) -> Target:
    if placement.device is None:
        return Target("cpu", threads, native_dtypes(cpu), mode)
    return Target(
        placement.kind,
        threads,
        placement.native_dtypes,
        mode,
        model=placement.device.name,
        architecture=placement.device.compute_capability,
        flush_bytes=placement.flush_bytes,
        cache_folder=str(cache_folder()),
    )


def memory_limit_bytes(placement: Placement, room: int, needed: int | None = None) -> int:
    """A runaway is stopped well before the system must choose something to kill."""
    most = room * 4 // 5
    for_work = most if needed is None else min(max(room // 3, 2 * needed), most)
    return for_work + (_DEVICE_FRAMEWORK_BYTES if placement.device else _FRAMEWORK_BYTES)


class WorkerGroup(Generic[Owner]):
    """Each owner, such as a backend or a GPU, has workers that are numbered from 0."""

    def __init__(
        self,
        cpu: Cpu,
        spec_of: Callable[[Owner, int], WorkerSpec],
        tick: Callable[[], object] = lambda: None,
        solitary: bool = False,
    ) -> None:
        """`tick` is called while a reply is awaited. If `solitary`, one worker lives at a time."""
        self.cpu = cpu
        self.facts: dict[Owner, dict[str, Any]] = {}
        """What each framework said of itself when it was opened."""
        self.broken: dict[Owner, Failure] = {}
        """Those that could not start. They are not tried again."""
        self.pids: set[int] = set()
        """Of every process started so far."""
        self.ended_cpu_s = 0.0
        self.forks: Forks | None = None
        self.files: dict[str, Stamp] = {}
        """Those of the user's that its workers have read."""
        self._spec_of, self.tick, self._solitary = spec_of, tick, solitary
        self._workers: dict[tuple[Owner, int], Worker] = {}
        self._placements: dict[tuple[Owner, int], Placement] = {}
        self._opening: dict[tuple[Owner, int], WorkerSpec] = {}

    def __enter__(self: Group) -> Group:
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    @property
    def running(self) -> list[Owner]:
        """One item for each live worker."""
        return [owner for (owner, _), worker in self._workers.items() if worker.alive]

    @property
    def is_idle(self) -> bool:
        return all(worker.is_idle for worker in self._workers.values())

    def count_on(self, placement: Placement) -> int:
        workers = self._workers.items()
        return sum(each.alive and self._placements[key].id == placement.id for key, each in workers)

    def has_started(self, number: int) -> bool:
        """Whether any owner has a worker of that number."""
        return any(own == number for _, own in self._workers)

    def cpu_s(self) -> float:
        """All the CPU time that this run has used, to tell it from other programs'."""
        return process_time() + self.workers_cpu_s()

    def count_s(self, cpu_s: float) -> None:
        """Count the CPU time of a worker's programs that have ended, lest it pass for another's."""
        self.ended_cpu_s += cpu_s

    def workers_cpu_s(self) -> float:
        return self.ended_cpu_s + sum(worker.cpu_s() for worker in self._workers.values())

    def waited_s(self) -> float:
        """How long the live workers have waited for a core."""
        live = (worker for worker in self._workers.values() if worker.alive)
        return sum(waited_s(str(worker.pid)) or 0.0 for worker in live)

    def worker(self, owner: Owner, number: int = 0) -> Worker:
        self.start([(owner, number)])
        if owner in self.broken:
            raise self.broken[owner]
        self._workers[owner, number].tick = self.tick
        return self._workers[owner, number]

    def start(self, wanted: Iterable[tuple[Owner, int]]) -> None:
        """Start whichever of these are not running. Their imports run side by side."""
        keys = list(wanted)
        for batch in [[key] for key in keys] if self._solitary else [keys]:
            self.launch(batch)
            self._finish_opening()

    def launch(self, wanted: Iterable[tuple[Owner, int]]) -> None:
        """Let them import in the background. `start` waits for them."""
        specs = {}
        for key in wanted:
            if not (key[0] in self.broken or (key in self._workers and self._workers[key].alive)):
                with self._giving_up(key[0]):
                    specs[key] = spec = self._spec_of(*key)
                    if self.forks and spec.preload:
                        self.forks.import_ahead(spec.python, spec.all_variables, spec.preload)
        # A fork waits for its framework's import, so the others start first.
        for key, spec in sorted(specs.items(), key=lambda item: bool(item[1].preload)):
            if self._solitary:
                self.stop()
            with self._giving_up(key[0]):
                self._spawn(key, spec)
                if spec.opening:
                    self._workers[key].submit(spec.opening)
                    self._opening[key] = spec

    def stop(self, *owners: Owner) -> None:
        """The workers of these owners, or else all."""
        keys = [key for key in self._workers if key[0] in owners or not owners]
        for key in keys:  # They take a while to end, and can do so side by side.
            self._workers[key].kill()
        for key in keys:
            self._end(key)

    def ask_all(
        self, requests: Mapping[tuple[Owner, int], Message], limit_s: float
    ) -> dict[tuple[Owner, int], Outcome]:
        """Have running workers answer at the same time, within one limit."""
        for key, request in requests.items():
            self._workers[key].submit(request)
        return self._collect(requests, limit_s)

    def _collect(
        self, keys: Iterable[tuple[Owner, int]], limit_s: float
    ) -> dict[tuple[Owner, int], Outcome]:
        workers, polls = {key: self._workers[key] for key in keys}, 0

        def poll() -> None:
            nonlocal polls
            polls += 1
            for worker in workers.values():
                worker.enforce_memory_limit()
            self.tick()

        outcomes: dict[tuple[Owner, int], Outcome] = {}
        for key, worker in workers.items():
            try:
                outcomes[key] = worker.collect(max(limit_s - polls * POLL_S, 1.0), poll)
            except Failure as failure:
                hung = Failure("timeout", f"no answer within {limit_s:.0f} s")
                outcomes[key] = hung if failure.status == "timeout" else failure
        return outcomes

    def _finish_opening(self) -> None:
        specs, self._opening = self._opening, {}
        turns = math.ceil(len(specs) / max(self.cpu.usable_cores, 1))
        limit_s = turns * max((each.limit_s for each in specs.values()), default=0)
        for key, opened in self._collect(specs, limit_s).items():
            if key[0] not in self.broken:
                if isinstance(opened, Message):
                    self.facts[key[0]] = opened.fields
                with self._giving_up(key[0]):
                    specs[key].accept(self._workers[key], opened)
                    self.pids.update(self._workers[key].pids)

    @contextmanager
    def _giving_up(self, owner: Owner) -> Iterator[None]:
        try:
            yield
        except Failure as failure:
            self.broken[owner] = failure
            self.stop(owner)

    def _spawn(self, key: tuple[Owner, int], spec: WorkerSpec) -> None:
        self._end(key)
        variables, forked = spec.all_variables, None
        if self.forks and spec.preload:
            forked = self.forks.start(spec.python, variables, spec.preload, spec.server)
        worker = Worker(spec.python, variables, spec.server, spec.rank, spec.cores, forked)
        worker.files = self.files
        room = free_bytes() // spec.sharing
        worker.memory_limit_bytes = memory_limit_bytes(spec.placement, room)
        self._workers[key], self._placements[key] = worker, spec.placement
        self.pids.add(worker.pid)

    def _end(self, key: tuple[Owner, int]) -> None:
        self._opening.pop(key, None)
        if worker := self._workers.pop(key, None):
            worker.close()
            self.ended_cpu_s += worker.cpu_s()
