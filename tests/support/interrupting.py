"""Start a command, and interrupt it part of the way."""

import os
import shutil
import subprocess
import time
from contextlib import suppress

import psutil

from tests.support.rigs import DATA, INTERRUPTIBLE_JIDO

OPTIONS = [
    *("--shape=32x32x32,64x64x64,96x96x96,48x48x48", "--dtype=fp32", "--backend=numpy"),
    *("--kernel=kernels.py:stalls_at_96", "--iterations=4", "--timeout=100", "--processes=2"),
]


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def is_gone(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def interrupt(folder, number):
    shutil.copy(DATA / "kernels.py", folder)
    (folder / "hold").touch()
    with subprocess.Popen(
        [*INTERRUPTIBLE_JIDO, "run", *OPTIONS, "-o", "out.json"],
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as run:
        eventually((folder / "stalled").exists)
        workers = psutil.Process(run.pid).children(recursive=True)
        statuses = [worker.status() for worker in workers]
        os.killpg(run.pid, number)
        stderr = run.communicate(timeout=60)[1]
    # Two for each implementation, the calibration's, the reference, and the one that forks them.
    assert len(workers) == 7
    assert statuses.count(psutil.STATUS_STOPPED) == 5
    eventually(lambda: all(map(is_gone, workers)))
    (folder / "hold").unlink()
    return run.returncode, stderr
