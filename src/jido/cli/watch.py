"""`jido run --watch`: run again whenever one of the user's files is saved."""

import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

from jido.cli.output import tell
from jido.config.options import make_settings
from jido.config.user_files import parse_externals
from jido.errors import JidoError, UsageError
from jido.harness import warm
from jido.harness.process import Stamp, stamp
from jido.worker.files_read import newly_read, note_opened_files

_CODE = (".py", ".c", ".cc", ".cpp", ".cu", ".cuh", ".h", ".hpp", ".hip")
_LISTS = (".toml", ".csv", ".tsv", ".txt")
_POLL_S = 0.03


class _Watched:
    """Polled, since a mounted or networked folder sends no events."""

    def __init__(self, programs: list[str]) -> None:
        self._files, self._folders = set(map(Path, programs)), set[Path]()

    def add_read(self, by_workers: Mapping[str, Stamp]) -> None:
        """Of what the workers read, only helpers count: compilers' caches hold Python files too."""
        for file in map(Path, newly_read()):
            if file.suffix.lower() in _LISTS:
                self._files.add(file)
            elif file.suffix.lower() == ".py" and file.parent.is_dir():
                self._folders.add(file.parent)
        helpers = (Path(each) for each in by_workers if each.endswith(".py"))
        self._folders |= {x.parent for x in helpers if self._folders.intersection(x.parents)}

    def stamps(self) -> dict[Path, Stamp]:
        beside = (file for folder in self._folders for file in folder.glob("[!.]*"))
        code = (file for file in beside if file.suffix.lower() in _CODE)
        return {file: stamp(str(file)) for file in (*self._files, *code)}


def run_on_saves(run: Callable[[], object], options: Mapping[str, Any]) -> NoReturn:
    """Until Ctrl-C. An error in the user's files ends only its own turn."""
    if not any(options[name] for name in ("kernel", "op", "suite", "external")):
        raise UsageError("--watch needs a file of yours to watch, such as a --kernel or an --op.")
    note_opened_files()
    newly_read()
    watched = _Watched([each.command[0] for each in parse_externals(options["external"], [])])
    with suppress(JidoError):  # The first turn reports it.
        make_settings(options)
    watched.add_read({})
    with warm.workers():
        kept = warm.current()
        assert kept
        while True:
            before = watched.stamps()
            try:
                run()
            except JidoError as error:
                if not before:
                    raise
                tell(f"Error: {error}", "red")
            watched.add_read(kept.files)
            before = watched.stamps() | before  # A save during the turn counts too.
            tell("Watching your files. Ctrl-C stops.", "dim")
            _wait_for_a_save(watched, before)


def _wait_for_a_save(watched: _Watched, before: dict[Path, Stamp]) -> None:
    """An editor saves in several steps, so the files must also have come to rest."""
    last = before
    while (now := watched.stamps()) == before or now != last:
        last = now
        time.sleep(_POLL_S)
