"""Folders of cached files: found by a key, checked against their content, and kept within a size.

An entry is named KEY-CONTENT, for the digests of what it was made from and of what it holds. It is
made in a draft, which its maker keeps locked, so a draft without a lock is a killed run's.
"""

import atexit
import hashlib
import logging
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

if sys.platform != "win32":
    import fcntl

_MOST_BYTES = 4 << 30
_DRAFT = "jido-draft-"
_LOCKED_WITHIN_S = 600

_uncached = ExitStack()
"""The drafts that stand in for entries. They last as long as this process."""
atexit.register(_uncached.close)


def digest(parts: Iterable[object]) -> str:
    """A path stands for its file's content, bytes for themselves, and all else for its repr."""
    whole = hashlib.sha256()
    for part in parts:
        own = hashlib.sha256()
        if isinstance(part, Path):
            with part.open("rb") as file:
                while chunk := file.read(1 << 20):
                    own.update(chunk)
        else:
            own.update(part if isinstance(part, bytes | memoryview) else repr(part).encode())
        whole.update(own.digest())
    return whole.hexdigest()


def cached(folder: Path, key: Iterable[object], make: Callable[[Path], object]) -> Path | None:
    """The folder that `make` fills, once for each key, or None if the cache cannot take it.

    `make` raises OSError if it cannot write.
    """
    name = digest(key)[:32]
    _clear_abandoned(folder)
    try:
        found = _intact(folder, name) or _add(folder, name, make)
    except OSError:
        return None
    with suppress(OSError):  # A cache that can only be read still serves.
        os.utime(found)
    trim(folder)
    return found


def entry(folder: Path, key: Iterable[object], make: Callable[[Path], object]) -> Path:
    """As `cached`, but failing that a temporary folder, which other processes must `hold`."""
    if found := cached(folder, key, make):
        return found
    with _naming_both_places(folder), ExitStack() as stack:
        make(files := stack.enter_context(_draft(Path(tempfile.gettempdir()))))
        _uncached.push(stack.pop_all())
    return files


def hold(file: Path) -> None:
    """If a worker could not cache this file, keep it until this process ends, and no longer."""
    if (draft := file.parent.parent).name.startswith(_DRAFT):
        logging.getLogger("jido").warning(
            "jido's cache is full or read-only, so %s is kept for this run only.", file.name
        )
        _uncached.enter_context(_holding(draft))


@contextmanager
def scratch(folder: Path) -> Iterator[Path]:
    """An empty folder for the length of the block, among the temporary files if need be."""
    with ExitStack() as stack:
        try:
            files = stack.enter_context(_draft(folder))
        except OSError:
            with _naming_both_places(folder):
                files = stack.enter_context(_draft(Path(tempfile.gettempdir())))
        yield files


def trim(folder: Path) -> None:
    """Engines and exports hold their weights, so the oldest go once the folder is large."""
    total = 0
    with suppress(OSError):  # Another run may be trimming too.
        entries = (each for each in folder.iterdir() if not each.name.startswith(_DRAFT))
        for position, entry in enumerate(sorted(entries, key=os.path.getmtime, reverse=True)):
            total += sum(map(os.path.getsize, entry.rglob("*") if entry.is_dir() else [entry]))
            if position and total > _MOST_BYTES:
                _remove(entry)


@contextmanager
def _naming_both_places(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OSError(
            f"cannot write to {folder} or to a temporary folder: {error.strerror or error}. "
            "Free some space, or set JIDO_HOME to a folder of yours."
        ) from error


def _content(folder: Path) -> str:
    return digest(part for file in sorted(folder.iterdir()) for part in (file.name, file))[:32]


def _intact(folder: Path, name: str) -> Path | None:
    """The entry of that key. A damaged one is removed."""
    for found in folder.glob(f"{name}-*"):
        with suppress(OSError):
            if found.name == f"{name}-{_content(found)}":
                return found
        _remove(found)
    return None


def _add(folder: Path, name: str, make: Callable[[Path], object]) -> Path:
    with _draft(folder) as files:
        make(files)
        try:
            return files.rename(folder / f"{name}-{_content(files)}")
        except OSError:
            if found := _intact(folder, name):  # Another run has just made it.
                return found
            raise


def _remove(path: Path) -> None:
    shutil.rmtree(path, ignore_errors=True)
    with suppress(OSError):
        path.unlink()


@contextmanager
def _draft(folder: Path) -> Iterator[Path]:
    folder.mkdir(parents=True, exist_ok=True)
    _clear_abandoned(folder)
    with _holding(draft := Path(tempfile.mkdtemp(prefix=_DRAFT, dir=folder))):
        (draft / "files").mkdir()
        yield draft / "files"


@contextmanager
def _holding(draft: Path) -> Iterator[None]:
    """Lock a draft, and remove it afterwards. On Windows an open file is lock enough."""
    try:
        with open(draft / "lock", "a+b", buffering=0) as lock:
            if sys.platform != "win32":
                with suppress(OSError):  # Some network file systems have no locks.
                    fcntl.flock(lock, fcntl.LOCK_SH)
            lock.write(b"locked")
            yield
    finally:
        _remove(draft)


def _clear_abandoned(folder: Path) -> None:
    with suppress(OSError):
        for draft in filter(_is_abandoned, folder.glob(f"{_DRAFT}*")):
            _remove(draft)


def _is_abandoned(draft: Path) -> bool:
    lock = draft / "lock"
    with suppress(OSError):
        if not (lock.exists() and lock.stat().st_size):  # Its maker may be about to lock it.
            return time.time() - draft.stat().st_mtime > _LOCKED_WITHIN_S
        if sys.platform == "win32":
            lock.unlink()
        else:
            with lock.open("r+b") as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return True
    return False
