"""Ctrl-C and kill -9 leave the finished cases, no workers, and a run that can be resumed."""

import json
import signal

import pytest

import jido
from tests.support.interrupting import OPTIONS, interrupt

pytestmark = pytest.mark.slow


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
