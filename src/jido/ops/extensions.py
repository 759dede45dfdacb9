"""Where and how the C++ and CUDA extensions that users' files define are built."""

import os
import sys

FOLDER_VARIABLE = "JIDO_EXTENSIONS"
"""Set for workers only."""


def build_apart(name: str) -> None:
    """Give the file that is about to be loaded a build folder of its own.

    Solutions often give their extensions one name. In one folder, each would undo the other's
    build, or load it in place of its own.
    """
    if not (folder := os.environ.get(FOLDER_VARIABLE)):
        return
    os.environ["TORCH_EXTENSIONS_DIR"] = os.path.join(folder, name)
    # An environment's ninja is on the PATH only while that is activated.
    if (programs := os.path.dirname(sys.executable)) not in os.get_exec_path():
        os.environ["PATH"] = os.pathsep.join([*os.get_exec_path(), programs])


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
