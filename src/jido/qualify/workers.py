"""The runbook's workers: one on each device, or a group of ranks, or one that sees every GPU."""

import os
import sys
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal

from jido import gpu_faults
from jido.analysis.health.verdict import SHARED_MEMORY, SetUpProblem, problem_in
from jido.hardware.formats.values import cpu_list
from jido.hardware.host import LiveHost
from jido.hardware.node_health import shared_memory_bytes
from jido.hardware.pinning import ON_LOOPBACK, joint_variables
from jido.harness.group import Outcome, WorkerGroup, WorkerSpec, or_raise, target_on
from jido.harness.placement import CPU, Placement
from jido.harness.process import Failure, Worker
from jido.schema.machine import Cpu
from jido.wire import Message

CPU_RANKS = 2

Fields = dict[str, Any]
Role = Placement | Literal["ranks", "all devices", "storage"]

# A rank that waits in vain gives up by itself first, which leaves only the hung one silent.
_GRACE = 0.5
SHARED_MEMORY_FOLDER = Path("/dev/shm")


class SetUpFailure(Failure):
    """It is a skip, since the hardware has not been tried."""

    def __init__(self, problem: SetUpProblem) -> None:
        super().__init__("skipped", f"{problem.cause}. {problem.remedy}")
        self.problem = problem


@dataclass(frozen=True)
class World:
    """Where this node's ranks stand among all. By default they are all, and stay on loopback."""

    address: tuple[str, int] | None = None
    first_rank: int = 0
    ranks: int | None = None
    variables: Mapping[str, str] = field(default_factory=ON_LOOPBACK.copy)


class NodeWorkers(WorkerGroup[Role]):
    def __init__(
        self,
        python: str,
        placements: Sequence[Placement],
        cpu: Cpu,
        timeout_s: float,
        tick: Callable[[], object] = lambda: None,
        world: World | None = None,
    ) -> None:
        super().__init__(cpu, self._launch, tick)
        self.placements, self.python, self.world = list(placements), python, world or World()
        self.seeing_all = joint_variables([each.variables for each in placements])
        self.rank_variables = {**self.seeing_all, **self.world.variables}
        self.worked_around: list[SetUpProblem] = []
        self._timeout_s = timeout_s
        self._own_are_ranks = self._have_met = False
        self._older_segments: set[Path] = set()
        self._hangs: Counter[Role] = Counter()
        self._folder = TemporaryDirectory(prefix="jido-ranks-")

    def __exit__(self, *exception: object) -> None:
        self.stop()
        self._folder.cleanup()

    @property
    def local_ranks(self) -> int:
        on_cpu = self.placements[0].device is None
        return (1 if self.world.address else CPU_RANKS) if on_cpu else len(self.placements)

    @property
    def ranks(self) -> int:
        return self.world.ranks or self.local_ranks

    def double_as_ranks(self, variables: Mapping[str, str]) -> None:
        """From now on each GPU's own worker is also its rank, which saves starting both."""
        if self.placements[0].device and not self._own_are_ranks:
            self.stop()
            self._own_are_ranks, self._have_met = True, False
            self.rank_variables.update(variables)

    def index_of(self, placement: Placement) -> int:
        """Among the devices that its own worker sees."""
        return self.placements.index(placement) if self._own_are_ranks else 0

    @property
    def _rank_keys(self) -> list[tuple[Role, int]]:
        if self._own_are_ranks:
            return [(each, 0) for each in self.placements]
        return [("ranks", number) for number in range(self.local_ranks)]

    def start_on(self, placements: Sequence[Placement]) -> dict[Placement, Failure]:
        """Start a worker on each, side by side. Returns why some cannot work."""
        self.stop("ranks", "all devices")  # An exclusive GPU takes one, and idle ones hold memory.
        self.start((each, 0) for each in placements)
        return {each: self.broken[each] for each in placements if each in self.broken}

    def on_each(
        self, requests: Mapping[Placement, Message], planned_s: float
    ) -> dict[Placement, Outcome]:
        """All at the same time."""
        failures = self.start_on(list(requests))
        asked = self._ask({(p, 0): r for p, r in requests.items() if p not in failures}, planned_s)
        return {each: failures.get(each) or asked[each, 0] for each in requests}

    def on(self, placement: Placement, request: Message, planned_s: float) -> Fields:
        return or_raise(self.on_each({placement: request}, planned_s)[placement]).fields

    def across(self, request: Message, planned_s: float) -> Fields:
        """In one process that sees all the devices."""
        self.stop("ranks", *self.placements)
        self.worker("all devices")
        (outcome,) = self._ask({("all devices", 0): request}, planned_s).values()
        return or_raise(outcome).fields

    def together(self, request: Message, planned_s: float) -> list[Fields]:
        """On every rank. If one fails they all go, and the next request gets new ones."""
        self.stop("all devices", *([] if self._own_are_ranks else self.placements))
        roles = {role for role, _ in self._rank_keys}
        running = sum(role in roles for role in self.running)
        if not (self._have_met and running == self.local_ranks) and "ranks" not in self.broken:
            self._join()
        return self._on_ranks(lambda number: request, planned_s)

    def on_storage(self, request: Message, planned_s: float) -> Fields:
        """In a process of its own, since a mount that hangs takes its caller with it."""
        self.stop("ranks", "all devices", *self.placements)
        self.worker("storage")
        (outcome,) = self._ask({("storage", 0): request}, planned_s).values()
        return or_raise(outcome).fields

    def work_around(self, failure: SetUpFailure) -> bool:
        """Whether new ranks are worth a try. Between nodes all would have to change at once."""
        problem = failure.problem
        if self.world.address or not problem.workaround or problem in self.worked_around:
            self.broken["ranks"] = failure
            return False
        self.worked_around.append(problem)
        self.rank_variables.update(problem.workaround)
        return True

    def _join(self) -> None:
        self.stop("ranks")
        self._older_segments = _nccl_segments()
        self.start(self._rank_keys)
        self._have_met = True
        address = self.world.address or str(Path(self._folder.name, f"store-{len(self.pids)}"))
        meeting = {"address": address, "ranks": self.ranks, "timeout_s": self._timeout_s}
        first = self.world.first_rank
        try:
            self._on_ranks(lambda number: Message("join", {**meeting, "rank": first + number}), 0)
        except Failure as failure:
            self.broken["ranks"] = Failure(failure.status, f"the ranks could not meet: {failure}")

    def _on_ranks(self, request_of: Callable[[int], Message], planned_s: float) -> list[Fields]:
        for role in ("ranks", *(role for role, _ in self._rank_keys)):
            if broken := self.broken.get(role):
                raise broken
        requests = {key: request_of(number) for number, key in enumerate(self._rank_keys)}
        outcomes = self.ask_all(requests, planned_s + (1 + _GRACE) * self._timeout_s)
        failures = {
            n: each for n, each in enumerate(outcomes.values()) if isinstance(each, Failure)
        }
        if not failures:
            return [or_raise(each).fields for each in outcomes.values()]
        self.stop()
        self._raise_set_up_problem(list(failures.values()))
        # The others only say that their peer is gone.
        telling = ("incorrect", "timeout", "out_of_memory", "unsupported", "crashed", "skipped")
        number, failure = min(
            failures.items(),
            key=lambda f: (telling.index(f[1].status), "killed" not in f[1].reason),
        )
        who = self._rank_name(number)
        if len(failures) > 1 and all(each.status == "timeout" for each in failures.values()):
            who = "every rank" if len(failures) == self.local_ranks else f"{who} and others"
        named = Failure(failure.status, f"{who}: {failure.reason}")
        self._count_hang("ranks", named)
        raise named

    def _raise_set_up_problem(self, failures: Sequence[Failure]) -> None:
        """One rank meets it, and the others then hang or crash for want of that one."""
        if any(each.status == "incorrect" for each in failures):
            return
        free = shared_memory_bytes(LiveHost())
        little = free is not None and bool(gpu_faults.small_shared_memory(free, self.ranks))
        for problem in filter(None, (problem_in(each.reason, little) for each in failures)):
            if problem is SHARED_MEMORY and little:  # What the ranks left would keep it full.
                for segment in _nccl_segments() - self._older_segments:
                    with suppress(OSError):
                        segment.unlink()
            raise SetUpFailure(problem)

    def _rank_name(self, number: int) -> str:
        where = self.placements[number % len(self.placements)].id
        return f"rank {self.world.first_rank + number} ({where})"

    def _ask(
        self, requests: Mapping[tuple[Role, int], Message], planned_s: float
    ) -> dict[tuple[Role, int], Outcome]:
        outcomes = self.ask_all(requests, planned_s + self._timeout_s)
        for (role, _), outcome in outcomes.items():
            self._count_hang(role, outcome)
        return outcomes

    def _count_hang(self, role: Role, outcome: Outcome) -> None:
        """What hangs twice is not waited for again, at minutes for each step."""
        if isinstance(outcome, Failure) and outcome.status == "timeout":
            self._hangs[role] += 1
            if self._hangs[role] == 2:
                self.broken[role] = Failure("timeout", f"not tried after two hangs ({outcome})")

    def _launch(self, role: Role, number: int) -> WorkerSpec:
        if role == "storage":
            return WorkerSpec(sys.executable, "storage", CPU, 1)
        if isinstance(role, Placement) and self._own_are_ranks:
            number, role = self.index_of(role), "ranks"
        rank = role == "ranks"
        if isinstance(role, Placement):
            placement, variables = role, role.variables
        else:
            placement = self.placements[number % len(self.placements)]
            variables = self.rank_variables if rank else self.seeing_all
        sharing = self.local_ranks if rank or placement.device else 1
        threads = max(self.cpu.usable_cores // sharing, 1)
        target = asdict(target_on(placement, self.cpu, threads, "eager"))
        index = number if placement.device else 0
        return WorkerSpec(
            self.python,
            "runbook",
            placement,
            threads,
            variables,
            Message("open", {"backend": "pytorch", "target": target, "index": index}),
            partial(_accept, f"{self._rank_name(number)}: " if rank else ""),
            sharing=sharing,
            rank=rank,
            cores=_cores_near(placement) if role != "all devices" else frozenset(),
        )


def _nccl_segments() -> set[Path]:
    return set(SHARED_MEMORY_FOLDER.glob("nccl-*"))


def _accept(who: str, worker: Worker, opened: Outcome) -> None:
    if isinstance(opened, Failure):
        raise Failure(opened.status, who + opened.reason)
    if "no_device" in opened.fields:
        raise Failure("crashed", who + opened.fields["no_device"])


def _cores_near(placement: Placement) -> frozenset[int]:
    """Host buffers on the far socket would make half of a node's GPUs look slow."""
    node = placement.device.numa_node if placement.device else None
    if node is not None and sys.platform == "linux":
        with suppress(OSError):
            listed = Path(f"/sys/devices/system/node/node{node}/cpulist").read_text().strip()
            return frozenset(cpu_list(listed) & os.sched_getaffinity(0))
    return frozenset()
