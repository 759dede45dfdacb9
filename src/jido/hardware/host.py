"""The one door to the machine: its files, its tools and what its libraries report."""

import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any, Literal, Protocol

import webencodings

from jido.errors import UsageError

TIMEOUT_VARIABLE = "JIDO_TOOL_TIMEOUT"
MAX_OUTPUT_BYTES = 16 << 20

_TOOL_TIMEOUT_S = 4.0
_PROBES = Path(__file__).parent / "probes"
# Where WSL and ROCm put their tools, which is often not on the PATH.
_OTHER_FOLDERS = ("/usr/lib/wsl/lib", "/opt/rocm/bin")


@dataclass(frozen=True)
class ToolRun:
    state: Literal["ran", "missing", "failed", "hung"]
    stdout: str = ""
    stderr: str = ""

    @property
    def complaint(self) -> str:
        if self.state == "hung":
            return f"no answer in time; set {TIMEOUT_VARIABLE} (seconds) to wait longer"
        lines = (self.stderr.strip() or self.stdout.strip() or "it printed nothing").splitlines()
        # A Python tool's traceback ends with its cause.
        return lines[-1 if lines[0].startswith("Traceback") else 0].strip()[:200]


class Host(Protocol):
    def read(self, path: str) -> str | None:
        """A file's text, stripped, or None where it is absent or unreadable."""

    def entries(self, path: str) -> list[str]:
        """The sorted names in a folder."""

    def link(self, path: str) -> str | None:
        """The last part of a symbolic link's target."""

    def run(self, command: Sequence[str]) -> ToolRun:
        """Run a tool, or one of jido's own probes if the name ends in .py."""

    def fact(self, name: str, ask: Callable[[], Any]) -> Any:
        """A JSON value from a library or a system call, or None where it cannot be had."""


class FolderHost:
    """A machine as a folder that mirrors its root. What the folder lacks counts as absent."""

    def __init__(self, root: Path) -> None:
        self.root = root

    def _locate(self, path: str) -> Path:
        return self.root / path.lstrip("/")

    def read(self, path: str) -> str | None:
        try:
            with open(self._locate(path), "rb") as file:
                return _text(file).replace("\r\n", "\n").strip()
        except (OSError, ValueError):
            return None

    def entries(self, path: str) -> list[str]:
        try:
            return sorted(os.listdir(self._locate(path)))
        except OSError:
            return []

    def link(self, path: str) -> str | None:
        try:
            return self._locate(path).readlink().name
        except OSError:
            return None

    def run(self, command: Sequence[str]) -> ToolRun:
        return ToolRun("missing")

    def fact(self, name: str, ask: Callable[[], Any]) -> Any:
        return None


class LiveHost(FolderHost):
    def __init__(self, least_timeout_s: float = 0.0) -> None:
        super().__init__(Path("/"))
        self._least_timeout_s = least_timeout_s

    def run(self, command: Sequence[str]) -> ToolRun:
        name, *arguments = command
        timeout_s = max(_timeout_s(), self._least_timeout_s)
        if name.endswith(".py"):
            return run_tool(probe_command(name, *arguments), timeout_s)
        program = find_program(name)
        return run_tool([program, *arguments], timeout_s) if program else ToolRun("missing")

    def fact(self, name: str, ask: Callable[[], Any]) -> Any:
        try:
            return ask()
        except (OSError, AttributeError, NotImplementedError):
            return None


def probe_command(name: str, *arguments: str) -> list[str]:
    """In jido's own Python, whichever is measured: NVML's binding is a dependency of jido's."""
    return [sys.executable, str(_PROBES / name), *arguments]


def find_program(name: str) -> str | None:
    return shutil.which(name) or shutil.which(name, path=os.pathsep.join(_OTHER_FOLDERS))


def _timeout_s() -> float:
    text = os.environ.get(TIMEOUT_VARIABLE) or str(_TOOL_TIMEOUT_S)
    if not text.replace(".", "", 1).isdecimal():
        raise UsageError(f"{TIMEOUT_VARIABLE} must be a number of seconds, not {text[:40]!r}.")
    return float(text)


def run_tool(
    command: Sequence[str], timeout_s: float, variables: Mapping[str, str] | None = None
) -> ToolRun:
    """Output goes to files: a tool stuck in its driver would hold a pipe open for ever."""
    try:
        with TemporaryFile() as stdout, TemporaryFile() as stderr:
            process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
                start_new_session=True,
                env={**os.environ, **(variables or {})},
            )
            try:
                code = process.wait(timeout_s)
            except subprocess.TimeoutExpired:
                _kill(process)
                return ToolRun("hung", _text(stdout), _text(stderr))
            except KeyboardInterrupt:
                _kill(process)  # In a session of its own, it did not get the signal.
                raise
            crash = f"it crashed: {signal.strsignal(-code)}\n" if code < 0 else ""
            return ToolRun("failed" if code else "ran", _text(stdout), crash + _text(stderr))
    except OSError as error:
        return ToolRun("failed", stderr=str(error.strerror))


def _kill(process: "subprocess.Popen[bytes]") -> None:
    with suppress(OSError, subprocess.TimeoutExpired):
        if sys.platform != "win32":
            os.killpg(process.pid, signal.SIGKILL)
        process.kill()
        process.wait(0.2)


def _text(file: IO[bytes]) -> str:
    if file.seekable():
        file.seek(0)
    return webencodings.decode(file.read(MAX_OUTPUT_BYTES), "utf-8")[0]


def read_int(host: Host, path: str) -> int | None:
    try:
        return int(host.read(path) or "")
    except ValueError:
        return None
