"""Workers in an interpreter other than jido's own: a chosen one, an old one, and a launcher."""

import json
import sys

import psutil
import pytest

import jido
from jido.harness import process
from jido.harness.implementation import Implementation
from jido.harness.pool import Pool
from tests.support.pythons import environment_with, needing_numpy, python_of
from tests.support.serving import wait_for

pytestmark = pytest.mark.slow

TINY = ("--shape=8x8x8", "--dtype=fp32", "--iterations=4", "--processes=1")


def test_the_chosen_interpreter_is_measured_in_place_of_jidos_own(cli, folder):
    chosen = {"JIDO_PYTHON": str(environment_with(folder / "my env", "3.10", "numpy==1.21.5"))}
    (folder / "k.py").write_text(needing_numpy("1.21.5"))
    cli("run", *TINY, "--kernel=k.py:f", "-o", "a.json", env=chosen)
    result = jido.load("a.json")
    assert [(case.backend, case.status) for case in result.results] == [
        ("numpy", "ok"),
        ("f", "ok"),
    ]
    assert result.environment.backends["numpy"].version == "1.21.5"
    assert result.environment.python.startswith("3.10.")
    assert not result.environment.backends["pytorch"].available


def test_a_chosen_interpreter_shows_the_same_backends_as_it_does_to_itself(cli, folder):
    (folder / "python").write_text(f'#!/bin/sh\nexec {sys.executable} "$@"\n')
    (folder / "python").chmod(0o755)
    own, chosen = (
        json.loads(cli("info", "--json", env={"JIDO_PYTHON": python}).stdout)["environment"]
        for python in ("", "./python")
    )
    assert chosen["backends"] == own["backends"]
    assert chosen["backends"]["pytorch"]["available"]


def test_a_chosen_interpreter_that_cannot_serve_is_refused(cli, folder):
    for python, why in (
        (folder, "is not a program"),
        ("true", "does not answer as Python does"),
        (python_of("2.7"), "it is Python 2.7, and jido needs 3.10"),
        (environment_with(folder / "bare", "3.10"), "has no NumPy"),
    ):
        refused = cli("info", env={"JIDO_PYTHON": str(python)}, code=jido.UsageError.exit_code)
        assert why in " ".join(refused.stderr.split())


@pytest.fixture(scope="module")
def cpu():
    return jido.scan().machine.cpu


@pytest.mark.parametrize("version", ["2.7", "3.6", "3.9"])
def test_a_worker_in_an_old_python_says_so(cpu, version):
    told = f"it is Python {version}, and jido needs 3.10"
    with Pool(cpu, 10.0) as pool, pytest.raises(process.Failure, match=told):
        pool.worker(Implementation("numpy", "numpy", python_of(version)))


def test_the_process_behind_a_launcher_is_the_one_watched(cpu, folder, monkeypatch):
    """As on Windows, this python starts the real one and waits for it."""
    (launcher := folder / "python").write_text(f'#!/bin/sh\n{sys.executable} "$1" $$ "$3"\nexit\n')
    launcher.chmod(0o755)
    monkeypatch.setattr(process, "_HAS_LAUNCHERS", True)
    with Pool(cpu, 10.0) as pool:
        worker = pool.worker(Implementation("numpy", "numpy", str(launcher)))
        (real,) = psutil.Process(worker.pid).children()
        assert real.pid in pool.pids
        used_s = real.cpu_times().user
        assert worker.cpu_s() >= used_s > 0
    wait_for(lambda: not real.is_running() or real.status() == "zombie", "its end")
