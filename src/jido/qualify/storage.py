"""The storage steps: which folder, and how much of it they may take."""

import os
from pathlib import Path
from shutil import disk_usage

import psutil

from jido.analysis.rates import headline
from jido.analysis.runbook import by_benchmark
from jido.errors import UsageError
from jido.hardware.resources import free_bytes
from jido.harness.placement import Placement
from jido.harness.process import Failure
from jido.qualify.bench import Bench, blank_case
from jido.qualify.workers import Fields
from jido.schema.qualification import Storage
from jido.schema.result import Case
from jido.wire import Message
from jido.worker.runbook.storage import BLOCK_BYTES, PAGE_BYTES, PASSES, STREAMS

PASSES_OF = {"write": PASSES + 2, "read": PASSES + 1, "random_read": 1, "checkpoint": 3}
"""How many times `Scale.storage_s` each takes, with laying out and verifying."""

_LEAST_BYTES = STREAMS * BLOCK_BYTES
_LEFT_FREE_BYTES = 1 << 30
_SHARE_OF_ROOM = 0.25
_IN_MEMORY = ("tmpfs", "ramfs", "devtmpfs")
# They accept O_DIRECT, and may still answer from memory.
_ALWAYS_CACHED = (*_IN_MEMORY, "zfs", "9p", "virtiofs", "fuse")
_CHECKPOINT_PASSES = 8


def check_folder(folder: str) -> None:
    if not os.path.isdir(folder):
        raise UsageError(f"--storage takes a folder that exists, and {folder} is not one.")
    if not os.access(folder, os.W_OK | os.X_OK):
        raise UsageError(f"--storage needs a folder that you may write in, unlike {folder}.")


def file_system_of(folder: str) -> str | None:
    """Without a FUSE program's name, which its user chooses."""
    path = Path(os.path.realpath(folder))
    # Of two mounts in one place, the later one covers the other.
    mounts = {Path(each.mountpoint): each.fstype for each in psutil.disk_partitions(all=True)}
    kinds = (mounts[each] for each in (path, *path.parents) if each in mounts)
    return next(kinds, "").partition(".")[0] or None


def _allowed_bytes(folder: str, file_system: str | None) -> int:
    try:
        room = disk_usage(folder).free - _LEFT_FREE_BYTES
    except OSError as error:
        raise Failure("crashed", f"the storage gave an error: {error.strerror}") from error
    allowed = int(_SHARE_OF_ROOM * (min(room, free_bytes()) if file_system in _IN_MEMORY else room))
    if allowed < _LEAST_BYTES:
        raise Failure("skipped", "the folder has too little room")
    return allowed


def _checkpoint_bytes(bench: Bench) -> int:
    """The page cache takes any amount at once, so slow storage must be given less beforehand."""
    scale, written = bench.scale, map(headline, by_benchmark(bench.result)["storage_write"])
    rates = [figure[0] * 1e9 for figure in written if figure]
    affordable = int(_CHECKPOINT_PASSES * scale.storage_s * max(rates, default=0))
    return max(min(scale.checkpoint_bytes, affordable), _LEAST_BYTES)


def measure(bench: Bench, name: str, placements: list[Placement], how: str) -> list[Case]:
    qualification, scale = bench.result.qualified, bench.scale
    folder = str(qualification.options.storage)
    found = qualification.storage or Storage(file_system=file_system_of(folder))
    qualification.storage = found
    case = blank_case(name, name, None).model_copy(update={"backend": "jido"})

    def ask() -> Fields:
        most = scale.storage_bytes
        if how == "checkpoint":
            bench.workers.stop("storage")  # Its file's room is needed.
            most = _checkpoint_bytes(bench)
        size = most
        if "storage" not in bench.workers.running:
            size = 1 << min(most, _allowed_bytes(folder, found.file_system)).bit_length() - 1
        case.params["bytes"] = {"checkpoint": size, "random_read": PAGE_BYTES}.get(how, BLOCK_BYTES)
        fields = {"name": how, "folder": folder, "size_bytes": size, "seconds": scale.storage_s}
        reply = bench.workers.on_storage(Message("measure", fields), 10 * scale.storage_s)
        found.direct = reply["direct"] and found.file_system not in _ALWAYS_CACHED
        return reply

    measured = bench.measure(case, ask, watched=False)
    if how == "checkpoint":
        bench.workers.stop("storage")
    return [measured]
