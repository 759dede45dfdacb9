"""The parent's handle on one worker process."""

import os
import re
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import IO

import psutil

from jido import wire
from jido.hardware import resources
from jido.hardware.host import LiveHost
from jido.harness.forks import BOOT, Forked, environment
from jido.schema.result import Status
from jido.wire import Message
from jido.worker import buffers

POLL_S = 0.1
_POLLS_BETWEEN_SEARCHES = 5
_TAIL_BYTES = 4096
_QUIET_WAIT_S = 0.5
_FILE_CLOCK_NS = 10_000_000
# Only Linux can promise to kill a suspended worker whose parent has died.
_CAN_SUSPEND = sys.platform == "linux"
# There a virtual environment's python.exe only starts the real one, and waits for it.
_HAS_LAUNCHERS = sys.platform == "win32"


Stamp = tuple[int, ...] | None
"""What changes with a file. None never equals a file's stamp."""


def stamp(path: str) -> Stamp:
    try:
        status = os.stat(path)
    except OSError:
        return ()
    return status.st_ctime_ns, status.st_mtime_ns, status.st_size, status.st_ino


class Failure(Exception):
    """A case cannot go on."""

    def __init__(self, status: Status, reason: str) -> None:
        super().__init__(reason)
        self.status, self.reason = status, reason


class Unavailable(Failure):
    """The interpreter cannot be started, or the framework cannot be imported or cannot compute."""


class Worker:
    """Runs only between a request and its reply, and is suspended at all other times.

    Create it on a thread that outlives it: Linux kills the worker when that thread ends.
    `server` names the module of `jido.worker` that answers. A rank must not be suspended, since
    its peers may still be waiting for its last bytes.
    """

    def __init__(
        self,
        python: str,
        variables: Mapping[str, str],
        server: str,
        rank: bool,
        cores: Collection[int],
        forked: Forked | None = None,
    ) -> None:
        self._rank = rank
        self.tick: Callable[[], object] = lambda: None
        self.memory_limit_bytes: int | None = None
        self.printed_bytes = 0
        self.files: dict[str, Stamp] = {}
        """Those of the user's that it has read, as they were then."""
        self._asked_ns: int | None = None
        self.alive = True
        self._tail = b""
        self._cpu_s: dict[int, float] = {}
        self._answered = False
        self._garbled = False
        self._stopped: Failure | None = None
        self._polls = 0
        self._children: list[psutil.Process] = []
        self._oom_kills = _oom_kills()
        self._requests: SimpleQueue[Message | None] = SimpleQueue()
        self._replies: SimpleQueue[Message | None] = SimpleQueue()
        try:
            self._process = forked or subprocess.Popen(
                [python, str(BOOT), str(os.getpid()), server],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                env=environment(variables),
            )
        except OSError as error:
            raise Unavailable("skipped", f"cannot start {python}: {error.strerror}") from error
        self.pid = self._process.pid
        if cores and sys.platform == "linux":
            with suppress(OSError):
                os.sched_setaffinity(self.pid, cores)
        self._members = [psutil.Process(self.pid)]
        pipes = (self._process.stdin, self._process.stdout)
        threading.Thread(target=self._converse, args=pipes, daemon=True).start()
        self._drain = threading.Thread(target=self._read_output, daemon=True)
        self._drain.start()

    @property
    def pids(self) -> list[int]:
        return [each.pid for each in self._members]

    @property
    def is_idle(self) -> bool:
        """It lives, and owes no reply to a request that was interrupted."""
        return self.alive and self._asked_ns is None and self._process.poll() is None

    def ask(self, request: Message, limit_s: float) -> Message:
        self.submit(request)
        return self.collect(limit_s, self.tick)

    def submit(self, request: Message) -> None:
        if _CAN_SUSPEND and not self._rank:
            self._signal(signal.SIGCONT)
        self._polls, self._asked_ns = 0, time.time_ns()
        self._requests.put(request)

    def collect(self, limit_s: float, tick: Callable[[], object]) -> Message:
        # Counted in polls, not by the clock, so that Ctrl-Z or a laptop's sleep is no timeout.
        for _ in range(int(limit_s / POLL_S) + 1):
            try:
                reply = self._replies.get(timeout=POLL_S)
            except Empty:
                self.enforce_memory_limit()
                if self._process.poll() is not None:
                    raise self._death() from None
                tick()
                continue
            if reply is None:
                raise self._death()
            if not self._answered:
                self._answered = True
                self._adopt_launched(self._members[0])
            self._rest()
            self._note_files(reply.fields.pop("files_read", ()))
            if reply.kind == "failed":
                if reply.fields.pop("fatal"):
                    self.close()
                raise Failure(**reply.fields)
            return reply
        self.close()
        raise Failure("timeout", f"no answer within {limit_s:g} s")

    def _note_files(self, paths: Collection[str]) -> None:
        asked_ns, self._asked_ns = self._asked_ns or 0, None
        for path in paths:
            now = stamp(path)
            # One that changed during the request may have been read before that.
            self.files.setdefault(path, None if now and now[0] > asked_ns - _FILE_CLOCK_NS else now)

    def adopt(self, pid: int) -> None:
        """Count an external program's time and memory as this worker's."""
        with suppress(psutil.Error):
            self._members.append(psutil.Process(pid))
            self._adopt_launched(self._members[-1])

    def _adopt_launched(self, process: psutil.Process) -> None:
        if _HAS_LAUNCHERS:
            with suppress(psutil.Error):
                self._members += process.children(recursive=True)

    def enforce_memory_limit(self) -> None:
        """End it if it holds too much, together with the processes that it has started."""
        if not (self.alive and self.memory_limit_bytes):
            return
        self._polls += 1
        if self._polls % _POLLS_BETWEEN_SEARCHES == 0:  # A search reads all of /proc.
            with suppress(psutil.Error):
                self._children = self._members[0].children(recursive=True)
        if sum(map(_held_bytes, {*self._members, *self._children})) > self.memory_limit_bytes:
            limit = f"{self.memory_limit_bytes / 2**30:.1f} GiB"
            self._stopped = Failure(
                "out_of_memory", f"stopped at {limit}, to keep the machine alive"
            )
            self.close()

    def cpu_s(self) -> float:
        if self.alive:
            for member in self._members:
                with suppress(OSError, psutil.Error):  # One that has ended keeps its last figure.
                    self._cpu_s[member.pid] = _cpu_s(member)
        return sum(self._cpu_s.values())

    def kill(self) -> None:
        """Without waiting. `close` must follow."""
        if not self.alive:
            return
        self.cpu_s()
        started = self._members[1:] if _HAS_LAUNCHERS else []
        if self._asked_ns:  # A build's compilers lead process groups of their own.
            with suppress(psutil.Error):
                started += self._members[0].children(recursive=True)
        for process in started:
            with suppress(psutil.Error):
                process.kill()
        if sys.platform != "win32":
            self._signal(signal.SIGKILL)
        self._process.kill()
        self._asked_ns = None

    def close(self) -> None:
        if not self.alive:
            return
        self.kill()
        with suppress(subprocess.TimeoutExpired):  # One that is stuck in a driver cannot die.
            self._process.wait(10.0)
        self.alive = False
        buffers.remove_files(self.pid)
        self._requests.put(None)

    def _signal(self, number: int) -> None:
        if self.alive:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, number)
            # Again for the worker alone, in case it has not formed its group, or has left it.
            self._process.send_signal(number)

    def _rest(self) -> None:
        """Keep this worker's spinning threads away from the next one's block."""
        if self._rank:
            return
        if _CAN_SUSPEND:
            self._signal(signal.SIGSTOP)
            return
        deadline = time.monotonic() + _QUIET_WAIT_S
        while time.monotonic() < deadline:
            before = self.cpu_s()
            time.sleep(0.02)
            if self.cpu_s() - before < 0.002:
                return

    def _death(self) -> Failure:
        if self._stopped:
            return self._stopped
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(1.0)
        code = self._process.returncode
        self.close()
        if code is None or self._garbled:
            return Failure("crashed", "it closed or wrote to the worker's own pipe")
        self._drain.join(0.5)
        if code == -9 and _oom_kills() > self._oom_kills:
            return Failure("out_of_memory", "killed by the system for lack of memory")
        cause = f"exited with status {code}"
        if code < 0:
            with suppress(ValueError):
                cause = f"was killed by {signal.Signals(-code).name} ({signal.strsignal(-code)})"
        return Failure("crashed", f"the worker {cause}{self._last_words()}")

    def _last_words(self) -> str:
        text = self._tail.decode("utf-8", "replace")
        before, fatal, traceback = text.partition("Fatal Python error")
        lines = [line.strip() for line in before.splitlines() if line.strip()]
        said = f": {lines[-1][-200:]}" if lines else ""
        frames = [line.strip() for line in traceback.splitlines() if line.startswith('  File "')]
        own = [frame for frame in frames if "ctypes" not in frame and "<frozen" not in frame]
        if fatal and own:
            path, _, place = own[0].removeprefix('File "').partition('", ')
            said += f" ({Path(path).name}, {place})"
        return said

    def _converse(self, requests: IO[bytes], replies: IO[bytes]) -> None:
        """On a thread of its own, so that a worker that stops reading cannot block the run."""
        with suppress(OSError, EOFError), requests, replies:
            try:
                while request := self._requests.get():
                    wire.send(requests, request)
                    self._replies.put(wire.receive(replies))
            except wire.ProtocolError:
                self._garbled = True
        self._replies.put(None)

    def _read_output(self) -> None:
        assert self._process.stderr
        with self._process.stderr as output:
            while chunk := os.read(output.fileno(), 1 << 16):
                self.printed_bytes += len(chunk)
                self._tail = (self._tail + chunk)[-_TAIL_BYTES:]

    def forget_output(self) -> None:
        """What was printed for an earlier case must not explain this one's crash."""
        self._tail = b""


def _cpu_s(process: psutil.Process) -> float:
    if sys.platform == "linux":
        # The id that clock_getcpuclockid gives; psutil counts in 10 ms ticks.
        return time.clock_gettime(~process.pid << 3 | 2)
    return sum(process.cpu_times()[:2])


def _held_bytes(process: psutil.Process) -> int:
    """Without mapped files, such as a model's weights, which the system can take back."""
    with suppress(OSError, psutil.Error):
        if sys.platform == "linux":
            status = Path(f"/proc/{process.pid}/status").read_bytes()
            if held := re.findall(rb"^Rss(?:Anon|Shmem):\s*(\d+) kB", status, re.MULTILINE):
                return 1024 * sum(map(int, held))
        return process.memory_info().rss
    return 0


def _oom_kills() -> int:
    return resources.counters(LiveHost(), "/proc/vmstat").get("oom_kill", 0)
