"""Without a GPU: the kernels' answers in Triton's interpreter, and their builds for two GPUs."""

import json
import os
import subprocess
import sys

import pytest

from tests.support.rigs import ROOT

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="Triton is published for Linux"),
]


def rig(argument, folder, **variables):
    done = subprocess.run(
        [sys.executable, ROOT / "tests/support/triton_rig.py", argument],
        capture_output=True,
        text=True,
        env={**os.environ, "TRITON_CACHE_DIR": str(folder), **variables},
        check=False,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(done.stdout)


def test_every_tile_size_is_right_on_awkward_shapes(folder):
    outcomes = rig("interpret", folder, TRITON_INTERPRET="1")
    assert len(outcomes) > 100
    assert [outcome for outcome in outcomes if outcome["fault"]] == []


def test_compiling_beside_other_workers_chooses_no_kernel(folder):
    during, after = rig("untuned", folder, TRITON_INTERPRET="1")
    assert during["launches"] == during["candidates"] > 1
    assert after == {"kept": 0, "own": False}
    assert list(folder.rglob("*.autotune.json")) == []


@pytest.mark.parametrize("target", ["sm_90", "gfx942"])
def test_they_compile_to_the_matrix_units(target, folder):
    builds = rig(target, folder)
    assert {build["op"] for build in builds} == {"matmul", "attention", "conv2d", "mlp"}
    for build in builds:
        assert build["bytes"] > 1000
        # NVIDIA's units have no true fp32, so their use there would be TF32 in disguise.
        assert build["matrix_units"] == ((build["dtype"], target) != ("fp32", "sm_90")), build
