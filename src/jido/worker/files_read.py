"""Which of the user's files a worker has read, so that the parent can tell when they change."""

import os
import sys
from typing import Any

from jido.ops.user_code import is_users, users_modules

_opened: set[str] = set()
_told: set[str] = set()
_modules_seen = 0


def note_opened_files() -> None:
    """Data files too. It slows some of Python's own functions, so no timed worker does this."""

    def note(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and isinstance(arguments[0], str | os.PathLike):
            path, writes = os.path.abspath(arguments[0]), arguments[2] & (os.O_WRONLY | os.O_RDWR)
            if not writes and is_users(path) and not path.endswith(".pyc"):
                _opened.add(path)

    sys.addaudithook(note)


def all_read() -> list[str]:
    return sorted({*_opened, *users_modules().values()})


def newly_read() -> list[str]:
    global _modules_seen  # noqa: PLW0603
    if _modules_seen != len(sys.modules):
        _modules_seen = len(sys.modules)
        _opened.update(users_modules().values())
    new = sorted(_opened - _told)
    _told.update(new)
    return new
