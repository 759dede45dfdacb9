"""scripts/gpu-check works, and what it recorded on real GPUs still reads the same."""

import json
import subprocess
import sys
import tarfile
from collections import Counter

import pytest

import jido
from jido.analysis.health.verdict import health_of
from jido.analysis.scoring.score import score
from jido.report.html import run_page
from tests.support.rigs import DATA, ROOT

SCRIPT = [sys.executable, ROOT / "scripts/gpu-check"]


def replay(archive, folder):
    """Returns the names of what it replayed."""
    with tarfile.open(archive) as packed:
        packed.extractall(folder, filter="data")
    replayed = []
    if (folder / "recording").exists():
        then = json.loads((folder / "scan.txt").read_text())["machine"]
        now = jido.scan(replay=folder / "recording").machine
        for field in ("name", "sm_count", "memory_bytes"):
            assert [getattr(d, field) for d in now.devices] == [d[field] for d in then["devices"]]
        assert now.cpu.model == then["cpu"]["model"]
        replayed.append("recording")
    for file in folder.glob("*.json"):
        result = jido.load(file)
        assert "<table" in run_page(result)
        if stored := result.qualification:
            assert score(result, stored.scores.profile).grade == stored.scores.grade
            assert health_of(result).verdict == stored.health.verdict
        replayed.append(file.stem)
    return replayed


def test_each_part_fits_eight_minutes():
    limits = Counter()
    for line in subprocess.check_output([*SCRIPT, "--list"], text=True).splitlines():
        part, _, seconds, _ = line.split()
        limits[part] += int(seconds)
    assert list(limits) == [
        "timer",
        "pipeline",
        "models",
        "training",
        "runbook",
        "kernels",
        "commands",
    ]
    assert max(limits.values()) <= 480


@pytest.mark.slow
def test_a_rehearsal_passes_and_leaves_archives_that_replay(folder):
    done = subprocess.run([*SCRIPT, "--rehearse"], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    archives = list((folder / "gpu-check").iterdir())
    replayed = {name for each in archives for name in replay(each, folder / each.stem)}
    assert replayed >= {
        "recording",
        "qualify",
        "saved-a",
        "repeat-0",
        "run",
        "model",
        "profile",
        "tune",
        "tune-llama",
    }


@pytest.mark.parametrize("archive", sorted(DATA.glob("gpu-checks/**/*.tar.gz")), ids=str)
def test_a_real_gpus_archive_replays(archive, folder):
    assert replay(archive, folder)
