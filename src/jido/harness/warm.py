"""What `jido.workers()` keeps from one run to the next."""

import os
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import closing, contextmanager
from typing import TypeVar

from jido.backends import file_cache
from jido.harness.forks import CAN_FORK, Forks
from jido.harness.group import extensions_folder
from jido.harness.process import Stamp, stamp
from jido.harness.reference import ReferenceWorkers, Site, Workload
from jido.ops import Problem
from jido.ops.lookup import fields_of
from jido.schema.machine import Cpu
from jido.schema.record import Record
from jido.schema.settings import Settings

_MOST_KEPT_ELEMENTS = 64 << 20
_MOST_KEPT_WORKLOADS = 64

Fact = TypeVar("Fact", bound=Record)
_thread = threading.local()


class Warm:
    """No process that has run a kernel is kept, so no run sees what an earlier one patched."""

    def __init__(self, also: Sequence[str] = ()) -> None:
        file_cache.trim(extensions_folder())
        self.forks = Forks(also) if CAN_FORK else None
        self.files: dict[str, Stamp] = {}
        """Those of the user's that any worker has read."""
        self.facts: dict[Hashable, Record] = {}
        self.references: ReferenceWorkers | None = None
        self._conditions: object = None
        self._sites: dict[tuple[str, str], Site] = {}
        self._workloads: dict[Hashable, Workload] = {}

    @contextmanager
    def in_use(self) -> Iterator[None]:
        before, _thread.warm = current(), self
        try:
            yield
        finally:
            _thread.warm = before

    def references_for(self, settings: Settings, cpu: Cpu, python: str) -> ReferenceWorkers:
        """The last run's, if they have the same problems and no file that they read has changed."""
        kept, problems = self.references, [(each.path, each.sha256) for each in settings.op]
        conditions = problems, python, os.getcwd(), _surroundings()
        same = conditions == self._conditions
        if not (kept and same and kept.is_idle and _are_unchanged(kept.files)):
            self.drop_references()
            self.references = kept = ReferenceWorkers(cpu, python)
            kept.forks, self._conditions = self.forks, conditions
        kept.broken.clear()
        return kept

    def site(self, site: Site) -> Site:
        """Each run has placements of its own, but finds the reference worker of the last."""
        return self._sites.setdefault((site.python, site.placement.id), site)

    def keep(self, new: Workload, key: Hashable) -> Workload:
        """The one that is kept under that key, or else `new`."""
        earlier = self._workloads.get(key)
        self._workloads[key] = earlier if earlier and earlier.is_loaded else new
        return self._workloads[key]

    def release(self, workload: Workload) -> None:
        """Keep it if there is room. The earliest ones stay, since the next run begins with them."""
        kept = self._workloads.values()
        elements = sum(each.problem.elements for each in kept)
        if elements > _MOST_KEPT_ELEMENTS or len(kept) > _MOST_KEPT_WORKLOADS:
            self._workloads = {k: v for k, v in self._workloads.items() if v is not workload}
        if workload not in self._workloads.values():
            workload.release()

    def drop_references(self) -> None:
        if self.references:
            self.references.stop()
        self.references = None
        self._workloads.clear()

    def close(self) -> None:
        self.drop_references()
        if self.forks:
            self.forks.close()


def _surroundings() -> Hashable:
    variables = frozenset(x for x in os.environ.items() if x[0] != "PYTEST_CURRENT_TEST")
    return variables, frozenset(getattr(os, "sched_getaffinity", lambda pid: ())(0))


def _are_unchanged(files: dict[str, Stamp]) -> bool:
    return all(stamp(path) == then for path, then in files.items())


def current() -> Warm | None:
    return getattr(_thread, "warm", None)


def remembered(name: Hashable, find: Callable[[], Fact]) -> Fact:
    """A fact of the machine. Warm workers find it once, and each run gets a copy to add to."""
    if not (warm := current()):
        return find()
    if (key := (name, _surroundings())) not in warm.facts:
        warm.facts[key] = find()
    return warm.facts[key].model_copy(deep=True)  # type: ignore[return-value]


def revise(name: Hashable, fact: Record) -> None:
    if warm := current():
        warm.facts[name, _surroundings()] = fact.model_copy(deep=True)


def keeping(references: ReferenceWorkers) -> Warm | None:
    warm = current()
    return warm if warm and warm.references is references else None


def workload(
    references: ReferenceWorkers,
    problem: Problem,
    op_file: str | None = None,
    users_code: bool = False,
    is_users: bool = False,
) -> Workload:
    new = Workload(references, problem, op_file, users_code, is_users)
    if not (warm := keeping(references)):
        return new
    return warm.keep(new, (repr(fields_of(problem, op_file)), users_code, references.on_device))


@contextmanager
def workers() -> Iterator[None]:
    """Keep workers warm for the calls of `jido.run` in this block, on this thread.

    Frameworks are imported once, and an unchanged problem keeps its operands and answers. Every
    kernel still starts in a clean process, so an edited file is loaded afresh. Kernels are timed
    briefly, unless you give a `budget`.
    """
    if current():
        yield
        return
    with closing(Warm()) as warm, warm.in_use():
        yield
