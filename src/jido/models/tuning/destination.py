"""The folder of `--write`: one run's from before its search, and filled wholly or not at all."""

import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from jido.errors import JidoError, UsageError, failing_to
from jido.harness.session import PathLike

if sys.platform != "win32":
    import fcntl

LOADER = "load.py"
_DRAFT = ".jido-draft"


@contextmanager
def claimed(given: PathLike | None) -> Iterator[Path | None]:
    """Before the search, so that its minutes are not lost. Nothing of the user's is replaced."""
    if given is None:
        yield None
        return
    folder = Path(given).expanduser()
    with ExitStack() as stack:
        with failing_to(f"write to {folder}", UsageError):
            folder.mkdir(parents=True, exist_ok=True)
            if _locked(folder, stack):
                shutil.rmtree(folder / _DRAFT, ignore_errors=True)  # A killed run's.
            if any(folder.iterdir()):
                raise UsageError(f"{folder} is not empty. Give --write a new folder.")
            (folder / _DRAFT).mkdir()
            (folder / _DRAFT).rmdir()
        yield folder


def _locked(folder: Path, stack: ExitStack) -> bool:
    """Where there are no locks, the later of two runs is refused only when it comes to write."""
    if sys.platform != "win32":
        stack.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
        with suppress(OSError):
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError as error:
                message = f"another run will write to {folder}. Give --write a new folder."
                raise UsageError(message) from error
            return True
    return False


@contextmanager
def filling(folder: Path) -> Iterator[Path]:
    """Yields a draft, whose files move into the folder once they are all there."""
    draft, moved = folder / _DRAFT, []
    with failing_to(f"write to {folder}"):
        draft.mkdir()
        try:
            if list(folder.iterdir()) != [draft]:
                raise JidoError(f"{folder} is no longer empty, so nothing was written.")
            yield draft
            for each in sorted(draft.iterdir(), key=lambda path: path.name == LOADER):
                moved.append(each.rename(folder / each.name))
        except BaseException:
            for each in moved:
                each.rename(draft / each.name)
            raise
        finally:
            shutil.rmtree(draft, ignore_errors=True)
