"""`jido qualify --storage`, on real folders."""

import errno
import os
import subprocess
import sys
import time
from dataclasses import replace
from types import SimpleNamespace

import psutil
import pytest

from jido.backends.adapter import BadOutput
from jido.client.payload import payload
from jido.harness.session import execute
from jido.qualify.job import make_job
from jido.schema.result import Result
from jido.server.audit import audit
from jido.worker.runbook import storage
from tests.support.qualifications import BRIEF

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")]
LEAST = storage.STREAMS * storage.BLOCK_BYTES


@pytest.fixture
def disk(folder):
    (disk := folder / "alices data").mkdir()
    (disk / "mine.txt").write_text("kept")
    yield disk
    assert {path.name: path.read_text() for path in disk.iterdir()} == {"mine.txt": "kept"}


def measured(disk, to=None):
    job = make_job({"storage": str(disk), "storage_only": True})
    return execute(replace(job, scale=BRIEF), to, save=bool(to))


def messages(result):
    return " ".join(each.message for each in result.qualification.health.findings)


def test_it_is_measured_without_a_grade_and_uploaded_without_its_path(disk, folder, cli):
    result = measured(disk, folder / "a.json")
    assert [(case.op, case.status) for case in result.results] == [
        (f"storage_{name}", "ok") for name in ("write", "read", "random_read", "checkpoint")
    ]
    assert result.qualification.scores.grade is None
    assert "64.0 MiB in" in cli("report", "a.json").stdout
    # The kernel's own paths are otherwise sent.
    (folder / "a.json").write_text((folder / "a.json").read_text().replace(str(folder), "/dev/shm"))
    sent = payload(folder / "a.json", as_ornn=False)
    assert b"alice" not in sent
    assert audit(Result.model_validate_json(sent)).status == "matches"


def test_a_file_system_in_memory_is_not_taken_for_storage(disk, monkeypatch):
    mounts = [SimpleNamespace(mountpoint=m, fstype=t) for m, t in (("/", "xfs"), (disk, "tmpfs"))]
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: mounts)
    result = measured(disk)
    assert "page cache could not be bypassed on tmpfs" in messages(result)
    assert result.qualification.health.verdict == "warn"


def test_a_nearly_full_disk_is_left_alone_and_is_not_a_pass(disk, monkeypatch):
    usage = SimpleNamespace(free=(1 << 30) + LEAST)
    monkeypatch.setattr("jido.qualify.storage.disk_usage", lambda path: usage)
    result = measured(disk)
    assert {case.status for case in result.results} == {"skipped"}
    assert "too little room" in messages(result)


@pytest.mark.parametrize(
    ("fault", "verdict", "words"),
    [
        ("raise OSError(28, 'full')", "warn", "too little room"),
        ("raise OSError(5, 'Input/output error')", "fail", "Input/output error"),
        ("return len(data)", "fail", "did not hold what was written"),
    ],
)
def test_what_goes_wrong_in_a_write_reaches_health(
    disk, folder, monkeypatch, fault, verdict, words
):
    code = f"""
import os
pwrite = os.pwrite
def bad(file, data, at):
    if at == {storage.BLOCK_BYTES}: {fault}
    return pwrite(file, data, at)
os.pwrite = bad
"""
    (folder / "sitecustomize.py").write_text(code)
    monkeypatch.setenv("PYTHONPATH", str(folder))
    result = measured(disk)
    assert (result.qualification.health.verdict, words in messages(result)) == (verdict, True)


def test_one_flipped_bit_and_a_lost_rewrite_are_found(disk, monkeypatch):
    scratch = storage.Scratch(disk)
    scratch.lay_out(LEAST, 0)
    scratch.verify()
    at = LEAST - 5
    os.pwrite(scratch.file, bytes([os.pread(scratch.file, 1, at)[0] ^ 1]), at)
    with pytest.raises(BadOutput, match=r"^1 of 2,048 pages"):
        scratch.verify()
    monkeypatch.setattr(os, "pwrite", lambda file, data, at: len(data))
    scratch.write_s()
    with pytest.raises(BadOutput):
        scratch.random_read_s(0)
    scratch.close()


def test_without_unnamed_files_the_name_is_removed_at_once(disk, monkeypatch):
    def refusing(path, flags, *others, opening=os.open):
        if flags & os.O_TMPFILE == os.O_TMPFILE:
            raise OSError(errno.EOPNOTSUPP, "not supported")
        return opening(path, flags, *others)

    monkeypatch.setattr(os, "open", refusing)
    scratch = storage.Scratch(disk)
    assert os.fstat(scratch.file).st_nlink == 0
    scratch.close()


def holders(parent, disk):
    for child in psutil.Process(parent).children():
        for name in os.scandir(f"/proc/{child.pid}/fd"):
            if os.readlink(name).startswith(str(disk)):
                yield child


def test_a_kill_leaves_neither_a_file_nor_a_process_that_holds_one(disk):
    command = [sys.executable, "-m", "jido", "qualify", "-q", f"--storage={disk}", "--storage-only"]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as running:
        found = []
        while not found and running.poll() is None:
            time.sleep(0.02)
            try:
                found = list(holders(running.pid, disk))
            except (OSError, psutil.Error):
                continue
        running.kill()
    (worker,) = found
    gives_up = time.monotonic() + 60
    while os.path.exists(f"/proc/{worker.pid}/exe") and time.monotonic() < gives_up:
        time.sleep(0.05)
    assert not os.path.exists(f"/proc/{worker.pid}/exe")


def test_bad_options_are_refused_and_no_gpu_is_needed(disk, cli):
    for arguments, cause in [
        (["--storage=nowhere"], "a folder that exists"),
        ([f"--storage={disk}/mine.txt"], "a folder that exists"),
        (["--storage="], "an empty name"),
        (["--storage-only"], "needs a folder"),
    ]:
        assert cause in cli("qualify", *arguments, code=2).stderr
    assert "4 steps" in cli("qualify", f"--storage={disk}", "--dry-run").stdout
    assert "--cpu" in cli("qualify", f"--storage={disk}", "--quick", code=1).stderr
