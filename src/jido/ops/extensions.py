"""Where and how the C++ and CUDA extensions that users' files define are built."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

FOLDER_VARIABLE = "JIDO_EXTENSIONS"
"""Set for workers only."""
_TORCH_VARIABLE = "TORCH_EXTENSIONS_DIR"


@contextmanager
def building_apart(name: str) -> Iterator[None]:
    """Give the file that is loaded in this block a build folder of its own.

    Solutions often give their extensions one name. In one folder, each would undo the other's
    build, or load it in place of its own. Later builds go to the first file's, which in a
    kernel's worker is the kernel's.
    """
    if not (folder := os.environ.get(FOLDER_VARIABLE)):
        yield
        return
    own, before = os.path.join(folder, name), os.environ.get(_TORCH_VARIABLE, "")
    os.environ[_TORCH_VARIABLE] = own
    # An environment's ninja is on the PATH only while that is activated.
    if (programs := os.path.dirname(sys.executable)) not in os.get_exec_path():
        os.environ["PATH"] = os.pathsep.join([*os.get_exec_path(), programs])
    try:
        yield
    finally:
        os.environ[_TORCH_VARIABLE] = before if before.startswith(folder) else own


class FileBaton:
    """Stands in for PyTorch's, whose lock is a file that a killed build leaves behind.

    The system frees this one. A worker that has waited for it finds the build done.
    """

    def __init__(self, lock_file_path: str, *arguments: object, **keywords: object) -> None:
        self._path = f"{lock_file_path}.jido"

    def try_acquire(self) -> bool:
        import fcntl

        self._file = open(self._path, "wb")  # noqa: SIM115
        fcntl.flock(self._file, fcntl.LOCK_EX)
        return True

    def release(self) -> None:
        self._file.close()
