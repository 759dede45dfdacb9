"""Save all that a scan reads, and scan such a folder as if it were the machine.

Files mirror the root. Tools' output is in `commands/`, and the rest in `recording.json`.
"""

import json
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from jido.errors import JidoError, UsageError, failing_to
from jido.hardware.host import FolderHost, Host, ToolRun
from jido.hardware.scrub import Scrubber, public_variables

_INDEX = "recording.json"


class _Index(BaseModel):
    folders: dict[str, list[str]] = {}
    links: dict[str, str] = {}
    commands: dict[str, ToolRun] = {}
    facts: dict[str, Any] = {}


def _output_file(command: Sequence[str]) -> str:
    return "commands/" + re.sub(r"[^\w.]+", "-", " ".join(command))[:100] + ".txt"


class RecordingHost:
    """Passes a host's answers on, and keeps them."""

    def __init__(self, host: Host, folder: Path) -> None:
        if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
            raise UsageError(f"{folder} exists and is not an empty folder. Record into a new one.")
        self._host, self._folder = host, folder
        self._index = _Index()
        self._files: dict[str, str] = {}

    def read(self, path: str) -> str | None:
        text = self._host.read(path)
        if text is not None:
            self._files[path] = text
        return text

    def entries(self, path: str) -> list[str]:
        self._index.folders[path] = self._host.entries(path)
        return self._index.folders[path]

    def link(self, path: str) -> str | None:
        if target := self._host.link(path):
            self._index.links[path] = target
        return target

    def run(self, command: Sequence[str]) -> ToolRun:
        run = self._host.run(command)
        if run.state != "missing":
            self._files[_output_file(command)] = run.stdout
            self._index.commands[" ".join(command)] = ToolRun(run.state, stderr=run.stderr)
        return run

    def fact(self, name: str, ask: Callable[[], Any]) -> Any:
        self._index.facts[name] = self._host.fact(name, ask)
        return self._index.facts[name]

    def save(self) -> None:
        scrubber = Scrubber(self._files.get("/proc/self/cgroup", ""))
        for name, run in self._index.commands.items():
            output = _output_file(name.split())
            self._files[output] = scrubber.without_host(self._files[output], run.state != "ran")
            self._index.commands[name] = ToolRun(
                run.state, stderr=scrubber.text("", scrubber.without_host(run.stderr, True))
            )
        if variables := self._index.facts.get("variables"):
            self._index.facts["variables"] = public_variables(variables)
        files = {
            scrubber.path(path): scrubber.text(path, text) for path, text in self._files.items()
        }
        files[_INDEX] = scrubber.without_guids(
            scrubber.without_home(self._index.model_dump_json(indent=1))
        )
        with failing_to(f"write to {self._folder}"):
            for path, text in files.items():
                target = self._folder / path.lstrip("/")
                target.parent.mkdir(parents=True, exist_ok=True)
                target.write_text(text + "\n", encoding="utf-8", newline="")


class Replay(FolderHost):
    """Never runs a tool, and never asks this machine anything."""

    def __init__(self, folder: Path) -> None:
        if not folder.is_dir():
            raise JidoError(f"{folder} is not a folder. Give one made by jido info --record.")
        super().__init__(folder)
        try:
            self._index = _Index.model_validate(json.loads(self.read(_INDEX) or "{}"))
        except (ValueError, RecursionError) as error:
            raise JidoError(f"{folder / _INDEX} is damaged. Record it again.") from error

    def entries(self, path: str) -> list[str]:
        return self._index.folders.get(path) or super().entries(path)

    def link(self, path: str) -> str | None:
        return self._index.links.get(path) or super().link(path)

    def run(self, command: Sequence[str]) -> ToolRun:
        run = self._index.commands.get(" ".join(command))
        if run is None:
            return ToolRun("missing")
        return ToolRun(run.state, self.read(_output_file(command)) or "", run.stderr)

    def fact(self, name: str, ask: Callable[[], Any]) -> Any:
        return self._index.facts.get(name)
