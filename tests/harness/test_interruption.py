"""Ctrl-C and kill -9 leave the finished cases, no workers, and a run that can be resumed."""

import json
import signal
from types import SimpleNamespace

import pytest

import jido
from jido.analysis.opening import open_paths
from jido.harness.session import execute
from jido.kernels.job import make_job
from tests.support.interrupting import OPTIONS, interrupt

pytestmark = pytest.mark.slow

QUICK = ("--shape=32x32x32", "--dtype=fp32", "--backend=numpy", "--iterations=4")


@pytest.mark.parametrize(("number", "code"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_finished_cases_survive_and_the_run_resumes(cli, folder, number, code):
    returncode, stderr = interrupt(folder, number)
    assert returncode == code
    assert "Traceback" not in stderr
    assert ("jido run --resume out.json" in stderr) == (number == signal.SIGINT)
    partial = json.loads(cli("report", "out.json", "--json").stdout)
    assert partial["complete"] is False
    assert [case["shape"] for case in partial["results"]] == ["32x32x32"] * 2 + ["64x64x64"] * 2
    assert "unfinished" in cli("report", "out.json").stdout

    cli("run", "--resume", "out.json", *(OPTIONS if code == 130 else []))
    whole = json.loads((folder / "out.json").read_text())
    assert (whole["complete"], whole["run_id"]) == (True, partial["run_id"])
    for case in (*whole["results"], *partial["results"]):
        # What a verdict could have seen depends on how many comparisons the run has made.
        case["speedup"].update(resolution=None, why=None)
    assert whole["results"][:4] == partial["results"]
    assert [case["status"] for case in whole["results"]] == ["ok"] * 8
    assert not list(folder.glob("out.json.*"))
    assert "finished already" in cli("run", "--resume", "out.json").stderr


def test_resume_refuses_what_would_not_compare(cli, folder):
    interrupt(folder, signal.SIGINT)
    saved = (folder / "out.json").read_text()
    assert "own settings" in cli("run", "--resume=out.json", "--dtype=fp16", code=2).stderr
    changed = cli("run", "--resume=out.json", env={"OMP_PROC_BIND": "spread"}, code=1)
    assert "OMP_PROC_BIND has changed" in changed.stderr
    result = jido.load("out.json")
    edits = {
        result.machine.host_id: "another machine",
        result.machine.fingerprint: "another machine",
        result.environment.backends["numpy"].version: "numpy has changed",
        result.settings.kernel[0].sha256: "kernels.py has changed",
    }
    for value, words in edits.items():
        (folder / "other.json").write_text(saved.replace(f'"{value}"', '"0"'))
        assert words in cli("run", "--resume=other.json", code=1).stderr
    assert (folder / "out.json").read_text() == saved


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_finished_result_is_kept_until_its_successor_is_complete(cli, folder, number):
    cli("run", *QUICK, "-o", "out.json")
    baseline, kept = (folder / "out.json").read_bytes(), folder / "out.json.last-finished"
    assert (str(kept) in interrupt(folder, number)[1]) == (number == signal.SIGINT)
    assert str(kept) in cli("report", "out.json").stderr
    cli("compare", kept, kept)
    assert [each.complete for each in open_paths([folder])] == [False]

    (folder / "stalled").unlink()
    interrupt(folder, number)
    assert kept.read_bytes() == baseline
    assert kept.name not in cli("run", "--resume=out.json").stderr
    assert not kept.exists()


def test_a_run_that_spent_its_budget_is_kept_while_it_is_resumed(cli, folder):
    cli("run", *QUICK, "--budget=0.01", "-o", "out.json")
    before = (folder / "out.json").read_bytes()

    def crash(session):
        session.begin()
        raise MemoryError

    with pytest.raises(MemoryError):
        execute(SimpleNamespace(result=make_job({}, "out.json").result, measure=crash))
    assert (folder / "out.json.last-finished").read_bytes() == before
