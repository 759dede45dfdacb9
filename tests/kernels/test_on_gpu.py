"""On a real NVIDIA GPU. Elsewhere these are skipped; scripts/gpu-check runs them."""

import shutil

import pytest

import jido
from jido.contract import SUITE
from jido.dtypes import DTYPES
from tests.support.rigs import DATA

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        not any(device.id == "cuda:0" for device in jido.scan().machine.devices),
        reason="no NVIDIA GPU",
    ),
]
QUICK = {"device": "cuda:0", "no_power": True, "iterations": 4, "processes": 1, "save": False}


def faults(result):
    return [(case.case_id, case.reason) for case in result.results if case.status != "ok"]


def test_pytorch_is_right_on_awkward_shapes(tmp_path):
    (tmp_path / "contract.toml").write_text(SUITE)
    result = jido.run(suite=tmp_path / "contract.toml", backend="pytorch", **QUICK)
    assert faults(result) == []


def test_our_triton_kernels_are_right():
    shapes = {"conv2d": "2x32x9x8x48x3", "mlp": "40x64x96x48"}
    result = jido.run(
        backend="triton", bench=list(shapes), shape=list(shapes.values()), dtype="bf16", **QUICK
    )
    assert (len(result.results), faults(result)) == (2, [])


def test_each_precision_is_the_one_named():
    dtypes = "fp32,tf32,fp8_e4m3,fp8_e5m2"
    result = jido.run(backend="pytorch", shape="2048x2048x2048", dtype=dtypes, **QUICK)
    assert not any(case.failed for case in result.results)
    assert result.results[0].error.relative < DTYPES["fp32"].tolerance
    for case in (case for case in result.results if case.status == "ok"):
        assert (case.compute_dtype, case.timing.method) == (case.dtype, "cupti+clean+rested")


def test_a_row_has_every_figure():
    shapes = "64x64x64,4096x4096x4096"
    tiny, large = jido.run(
        backend="pytorch", shape=shapes, dtype="fp16", device="cuda:0", save=False
    ).results
    assert tiny.timing.method == "cupti+clean+rested"
    assert tiny.kernels
    assert tiny.timing.median_s < tiny.clock_timing.median_s
    assert large.peak_memory_bytes >= 3 * 2 * 4096**2
    assert large.gpu_utilization_pct > 90
    assert min(large.power_w, large.energy_j, large.held_clock_mhz, large.sustained_s) > 0


def test_running_out_of_memory_and_a_lost_device_are_rows(tmp_path):
    (tmp_path / "k.py").write_text(
        "import torch\n"
        "def greedy(a, b): return torch.empty(1 << 42, device=a.device)\n"
        "def astray(a, b): return a[torch.tensor([1 << 20], device=a.device)].cpu()\n"
    )
    kernels = [f"{tmp_path / 'k.py'}:{name}@pytorch" for name in ("greedy", "astray")]
    result = jido.run(backend="pytorch", kernel=kernels, shape="64x64x64", dtype="fp32", **QUICK)
    assert [case.status for case in result.results] == ["ok", "out_of_memory", "crashed"]


@pytest.mark.skipif(not shutil.which("nvcc"), reason="no nvcc")
def test_a_cuda_extension_is_built_checked_and_timed_in_warm_workers():
    file = DATA / "cuda_extension.py"
    with jido.workers():
        for _ in range(2):
            result = jido.run(op=file, kernel=file, backend="pytorch", mode="eager", **QUICK)
            assert (faults(result), len(result.results)) == ([], 2)
            assert "sum_of_two" in result.results[1].kernels[0]
