"""One invocation's work on a result: begin or resume it, lock its file, journal it and save it."""

import os
import threading
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from datetime import datetime, timezone
from pathlib import Path
from time import perf_counter
from typing import Protocol

from jido.analysis.derive import derive
from jido.analysis.derive.cases import derive_speedups
from jido.config.user_files import digest
from jido.errors import JidoError, UsageError, failing_to
from jido.harness import warm
from jido.schema import store
from jido.schema.machine import Interpreter, Scan, Software
from jido.schema.result import Case, Kind, Result, label
from jido.schema.settings import Settings

PathLike = str | os.PathLike[str]

RESULTS_FOLDER = "jido-results"


def _is_folder(output: PathLike) -> bool:
    return os.fspath(output).endswith(("/", os.sep)) or os.path.isdir(os.path.expanduser(output))


def check_destination(result: Result, output: PathLike | None) -> None:
    """Refuse what `destination` would refuse, and create nothing."""
    if (output is None and result.path) or (output and not _is_folder(output)):
        destination(result, output)
        return
    folder = Path(os.path.abspath(os.path.expanduser(output or RESULTS_FOLDER)))
    nearest = next(each for each in (folder, *folder.parents) if os.path.lexists(each))
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise UsageError(
            f"cannot write {folder}: {nearest} is not a folder that you may write in. "
            "Choose another --output."
        )


def destination(result: Result, output: PathLike | None) -> Path:
    """Where the result goes, proven writable. Creates the default folder."""
    if output is None and result.path:
        return result.path
    name = f"{result.created_at:%Y%m%d-%H%M%S}-{result.run_id[:6]}.json"
    path = Path(output or Path(RESULTS_FOLDER, result.machine.fingerprint[:12])).expanduser()
    try:
        if not output or _is_folder(output):
            path.mkdir(parents=True, exist_ok=True)
            path /= name
        path = path.resolve()
    except (OSError, RuntimeError) as error:
        cause = getattr(error, "strerror", error)
        raise UsageError(f"cannot write {path}: {cause}. Choose another --output.") from error
    store.check_writable(path)
    return path


@dataclass(frozen=True)
class Progress:
    doing: str
    elapsed_s: float
    left_s: float


class Job(Protocol):
    """The planned work of `jido run`, `jido model` or `jido qualify`."""

    @property
    def result(self) -> Result: ...

    def measure(self, session: "Session") -> None:
        """Add the samples and facts that the result lacks. Each save derives the rest."""


def open_result(kind: Kind, settings: Settings, found: Scan, resume: PathLike | None) -> Result:
    if kind != "run" and (kept := warm.current()):
        kept.drop_references()  # On a GPU they would pass for another tenant.
    if resume is None:
        return Result(
            kind=kind,
            run_id=uuid.uuid4().hex,
            created_at=datetime.now(timezone.utc).replace(microsecond=0),
            complete=False,
            settings=settings,
            machine=found.machine,
            environment=found.environment,
        )
    result = store.load(resume)
    if result.kind != kind:
        raise UsageError(f"{resume} is a result of jido {result.kind}, not of jido {kind}.")
    _check_resumable(result, found)
    return result


def _check_resumable(result: Result, found: Scan) -> None:
    then, now = result.machine, found.machine
    if not then.same_host(now):
        raise JidoError(f"{result.path} was begun on another machine. Resume it there.")
    if then.cpu.usable_cores != now.cpu.usable_cores:
        raise JidoError(
            f"this run began with {then.cpu.usable_cores} usable cores, and now there are "
            f"{now.cpu.usable_cores}. Resume it under the same limits."
        )
    if result.environment.variables != found.environment.variables:
        changed = result.environment.variables.items() ^ found.environment.variables.items()
        raise JidoError(f"{min(changed)[0]} has changed since this run began. Set it as it was.")
    for file in (*result.settings.kernel, *result.settings.op):
        if digest(file.path, "file") != file.sha256:
            raise JidoError(f"{file.path} has changed since this run began. Start a new run.")


def execute(
    job: Job,
    output: PathLike | None = None,
    on_progress: Callable[[Progress], None] = lambda progress: None,
    save: bool = True,
) -> Result:
    """An interrupted job is saved as far as it got. A finished one is only copied to `output`."""
    result = job.result
    if result.complete and not (output and save):
        return result
    path = destination(result, output) if save else None
    with _replacing(path) if path else nullcontext():
        if path and result.complete:
            store.set_aside(path, result)
            store.save(result, path)
            return result
        session = Session(job, path, on_progress)
        try:
            job.measure(session)
            session.begin()
            result.complete = True
        finally:
            session.save()
    return result


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    import filelock  # It takes 60 ms, which `jido.measure` need not pay.

    beside = path.with_name(f".{path.name}.lock")
    with failing_to(f"lock {path}"):
        try:
            held = filelock.FileLock(beside).acquire(timeout=0)
        except filelock.Timeout as error:
            message = f"another run is writing {path}. Wait for it, or choose another --output."
            raise JidoError(message) from error
    with held:
        try:
            yield
        finally:
            with suppress(OSError):
                beside.unlink()


@contextmanager
def _replacing(path: Path) -> Iterator[None]:
    """The earlier finished result is dropped only once a complete one is saved in its place."""
    with _locked(path):
        try:
            yield
            with suppress(OSError):
                store.last_finished_path(path).unlink()
        finally:
            store.mention_last_finished(path)


class Session:
    def __init__(
        self, job: Job, path: Path | None, on_progress: Callable[[Progress], None]
    ) -> None:
        self.result = job.result
        self._path, self._on_progress = path, on_progress
        self._started_s, self._earlier_s = perf_counter(), job.result.duration_s or 0.0
        self._begun, self._thread = False, threading.get_ident()
        self._doing: str = "starting"
        self._left_s: Callable[[], float] = float

    @property
    def elapsed_s(self) -> float:
        return perf_counter() - self._started_s

    def announce(self, doing: str, left_s: Callable[[], float] | None = None) -> None:
        self._doing, self._left_s = doing, left_s or self._left_s
        self.tick()

    def tick(self) -> None:
        if threading.get_ident() == self._thread:
            self._on_progress(Progress(self._doing, self.elapsed_s, self._left_s()))

    def begin(self) -> None:
        """Call once workers have started, so that a run that cannot start leaves no file."""
        if not self._begun:
            if self._path:
                store.set_aside(self._path, self.result)
            self._begun = True
            self.save()

    def add(
        self, cases: Sequence[Case], replacing: int | None = None, comparisons: int | None = None
    ) -> None:
        """They go to the journal together, in place of those from position `replacing` on.

        Given how many `comparisons` the run plans, they have their speed-ups there too.
        """
        if comparisons is not None:
            derive_speedups(cases, self.result, comparisons)
        self.begin()
        if replacing is not None:
            del self.result.results[replacing:]
        store.append(self.result, cases)

    def save(self) -> None:
        if self._begun:
            self.result.duration_s = round(self._earlier_s + self.elapsed_s, 3)
            derive(self.result)
            if self._path:
                store.save(self.result, self._path)

    def software(self, backend: str, env: str | None = None) -> Software:
        """What the result says of a backend so far."""
        return self._backends(env).get(backend) or Software(available=False)

    def record(self, backend: str, env: str | None, found: Software, in_use: bool) -> None:
        """Replace what package metadata promised with what the import showed.

        Once cases depend on a backend, it is `in_use`, and may no longer change.
        """
        before = self._backends(env).get(backend)
        if in_use and before:
            refuse_if_changed(label(backend, env), _state(before), _state(found))
        self._backends(env)[backend] = found
        if found != before:
            self.save()  # The journal holds cases only.

    def _backends(self, env: str | None) -> dict[str, Software]:
        environment = self.result.environment
        return (environment.envs.setdefault(env, Interpreter()) if env else environment).backends


def refuse_if_changed(name: str, before: str | None, now: str | None) -> None:
    if before != now:
        raise JidoError(
            f"{name} has changed since this run began, from {before} to {now}, so the two halves "
            "would not compare. Start a new run."
        )


def _state(software: Software) -> str:
    return f"version {software.version}" if software.available else "unavailable"
