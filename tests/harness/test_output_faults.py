"""A full disk, a closed pipe and a limit on memory, through the real command."""

import os
import resource
import subprocess

import pytest

import jido
from tests.support.rigs import DATA, JIDO
from tests.support.tiny_models import write_gguf

pytestmark = pytest.mark.usefixtures("released")

LIMIT_BYTES = 2_000_000 << 10
READERS = [
    ("info", "--replay=recording"),
    ("report", "run.json", "--html=-"),
    ("compare", "run.json", "run.json", "--csv"),
    ("recommend", "run.json", "--json"),
    ("inspect", DATA / "tools/nvidia-smi.xml"),
    ("upload", "run.json", "--dry-run"),
    ("fleet", "report", "fleet"),
]
TINY_RUN = ("run", "--shape=8x8x8", "--dtype=fp32", "--backend=numpy", "--iterations=4")


def call(*arguments, **options):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **options}
    return subprocess.run([*JIDO, *arguments], text=True, timeout=240, check=False, **options)


def confined(*arguments):
    # OpenBLAS reserves memory for each core, and this must pass on a machine of any size.
    return call(
        *arguments,
        env={**os.environ, "OPENBLAS_NUM_THREADS": "2"},
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (LIMIT_BYTES, LIMIT_BYTES)),
    )


@pytest.fixture
def closed_pipe():
    reading, writing = os.pipe()
    os.close(reading)
    yield writing
    os.close(writing)


@pytest.mark.slow
@pytest.mark.parametrize("arguments", [(), ("--version",), *READERS], ids=str)
def test_output_to_a_full_disk_is_one_line_of_error(arguments):
    with open("/dev/full", "w") as full:
        done = call(*arguments, stdout=full)
    message = "Error: cannot write the output: No space left on device.\n"
    assert (done.returncode, done.stderr) == (1, message)


@pytest.mark.parametrize("form", ["--plain", "--json"])
def test_a_closed_pipe_is_no_error(closed_pipe, form):
    done = call("report", "run.json", form, stdout=closed_pipe)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.slow
def test_a_closed_pipe_changes_neither_the_work_nor_the_exit_code(closed_pipe):
    closed = {"stdout": closed_pipe, "stderr": closed_pipe}
    assert call(*TINY_RUN, "-o", "new.json", **closed).returncode == 0
    assert [case.status for case in jido.load("new.json").results] == ["ok"]
    assert call("compare", "run.json", "new.json", "--fail-on-slower", **closed).returncode == 3
    assert call("report", "--no-such-flag", **closed).returncode == 2


@pytest.mark.slow
@pytest.mark.parametrize("arguments", [("info",), *READERS[1:]], ids=lambda each: each[0])
def test_reading_needs_little_address_space(arguments):
    done = confined(*arguments)
    assert (done.returncode, done.stderr, bool(done.stdout)) == (0, "", True)


def test_a_model_larger_than_the_address_space_is_sized(folder):
    os.truncate(write_gguf(folder / "large.gguf"), 2 * LIMIT_BYTES)
    done = confined("recommend", "--model=large.gguf", "--replay=recording")
    assert (done.returncode, "Q8_0" in done.stdout) == (0, True), done.stderr


@pytest.mark.slow
def test_a_file_that_cannot_fit_is_one_line_of_error(folder):
    os.truncate(folder / "run.json", LIMIT_BYTES)
    done = confined("report", "run.json")
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)
    assert "out of memory" in done.stderr
