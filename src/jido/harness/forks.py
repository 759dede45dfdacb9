"""Start workers as forks of processes that have already imported their frameworks.

That takes milliseconds, so each of a user's solutions can have processes of its own.
"""

import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from jido.worker.fork_server import MOST_BYTES

BOOT = Path(__file__).parent.parent / "worker" / "boot.py"
CAN_FORK = sys.platform == "linux"

_IMPORT_LIMIT_S = 180.0
_MOST_SERVERS = 6
_READ_AFTER_IMPORT = ("THP_MEM_ALLOC_ENABLE", "PYTEST_CURRENT_TEST")


def environment(variables: Mapping[str, str]) -> dict[str, str]:
    return {**os.environ, "PYTHONUNBUFFERED": "1", **variables}


class ForkServer:
    def __init__(self, python: str, variables: Mapping[str, str], modules: Sequence[str]) -> None:
        self._socket, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._socket.settimeout(_IMPORT_LIMIT_S)
        self._lock = threading.Lock()
        self.children: weakref.WeakSet[Forked] = weakref.WeakSet()
        with theirs:
            self.process = subprocess.Popen(
                [python, str(BOOT), str(os.getpid()), "fork", *modules],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env=variables,
            )

    def ask(self, order: Mapping[str, Any], pipes: Sequence[int] = ()) -> int | None:
        """Raises `OSError` once the server has ended. Its workers end with it."""
        with self._lock:
            try:
                socket.send_fds(self._socket, [json.dumps(order).encode()], pipes)
                if not (answer := self._socket.recv(MOST_BYTES)):
                    raise ConnectionResetError
            except BaseException:  # After Ctrl-C, a late answer would pass for the next one's.
                self.close()
                raise
        found: int | None = json.loads(answer)
        return found

    def close(self) -> None:
        self.process.kill()
        self.process.wait()
        self._socket.close()


class Forked:
    """As much of `subprocess.Popen` as a worker's handle uses."""

    def __init__(self, server: ForkServer, order: Mapping[str, Any]) -> None:
        (stdin, requests), (replies, stdout), (printed, stderr) = (os.pipe() for _ in range(3))
        self.stdin, self.stdout = os.fdopen(requests, "wb"), os.fdopen(replies, "rb")
        self.stderr = os.fdopen(printed, "rb")
        self.returncode: int | None = None
        self._server = server
        try:
            self.pid = server.ask(order, (stdin, stdout, stderr)) or 0
        finally:
            for pipe in (stdin, stdout, stderr):
                os.close(pipe)
        if not self.pid:
            raise ChildProcessError("the server can no longer fork")
        server.children.add(self)

    def poll(self) -> int | None:
        if self.returncode is None:
            try:
                self.returncode = self._server.ask({"poll": self.pid})
            except OSError:
                self.returncode = -signal.SIGKILL
        return self.returncode

    def wait(self, timeout: float) -> int:
        deadline = time.monotonic() + timeout
        while (code := self.poll()) is None:
            if time.monotonic() > deadline:
                raise subprocess.TimeoutExpired("worker", timeout)
            time.sleep(0.001)
        return code

    def send_signal(self, number: int) -> None:
        """Its id stays its own until `poll` has seen it end."""
        if self.returncode is None and self._server.process.poll() is None:
            os.kill(self.pid, number)

    def kill(self) -> None:
        self.send_signal(signal.SIGKILL)


class Forks:
    """One server for each interpreter, framework and set of conditions that an import may read."""

    def __init__(self, also: Sequence[str] = ()) -> None:
        """`also` are modules that the users' files are known to import."""
        self._also = also
        self._servers: dict[Hashable, ForkServer] = {}
        self._failed: set[tuple[str, str]] = set()
        weakref.finalize(self, _close_all, self._servers)

    def import_ahead(
        self, python: str, variables: Mapping[str, str], modules: Sequence[str]
    ) -> None:
        if (python, modules[0]) not in self._failed:
            with suppress(OSError):  # Starting the worker will report it.
                self._server(python, variables, modules)

    def _server(
        self, python: str, variables: Mapping[str, str], modules: Sequence[str]
    ) -> ForkServer:
        """It imports in the background. The first of the `modules` is its framework."""
        early = {k: v for k, v in environment(variables).items() if k not in _READ_AFTER_IMPORT}
        cores = frozenset(os.sched_getaffinity(0))
        key = python, modules[0], frozenset(early.items()), cores
        if not ((server := self._servers.pop(key, None)) and server.process.poll() is None):
            server = ForkServer(python, early, modules)
        for old in list(self._servers)[: 1 - _MOST_SERVERS]:
            if all(each.returncode is not None for each in self._servers[old].children):
                self._servers.pop(old).close()
        self._servers[key] = server
        return server

    def start(
        self, python: str, variables: Mapping[str, str], modules: Sequence[str], name: str
    ) -> Forked | None:
        """None if that fails. A worker that is started afresh will then show why."""
        late = {k: v for k, v in environment(variables).items() if k in _READ_AFTER_IMPORT}
        if (python, modules[0]) in self._failed:
            return None
        with suppress(OSError):
            order = {
                "server": name,
                "modules": [*modules, *self._also],
                "variables": late,
                "folder": os.getcwd(),
            }
            return Forked(self._server(python, variables, modules), order)
        self._failed.add((python, modules[0]))
        return None

    def close(self) -> None:
        _close_all(self._servers)


def _close_all(servers: dict[Hashable, ForkServer]) -> None:
    while servers:
        servers.popitem()[1].close()
