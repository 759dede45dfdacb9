"""Whole runs on a stand-in GPU that finishes its work later, with real workers and bindings."""

import json
import sys
from dataclasses import dataclass

import pytest

import jido
from jido.kernels.job import make_job
from tests.support.rigs import DATA, H100

pytestmark = pytest.mark.slow

SMALL, LARGE = "--shape=64x64x64", "--shape=1024x1024x1024"
QUICK = ("--iterations=8", "--no-power", "--processes=1")
TWO = f"--env=other={sys.executable}"


@dataclass
class Ran:
    cases: list
    stdout: str
    stderr: str

    @property
    def case(self):
        (case,) = self.cases
        return case


@pytest.fixture
def run(cli, on_gpu, folder):
    def go(*arguments, code=0, backend="tensorrt", dtype="fp32", to="a.json", **standin):
        chosen = f"--backend={backend}", f"--dtype={dtype}", "-o", to
        done = cli("run", *chosen, *arguments, env=on_gpu(**standin), code=code)
        cases = jido.load(to).results if (folder / to).exists() else []
        return Ran(cases, " ".join(done.stdout.split()), " ".join(done.stderr.split()))

    return go


def codes(case):
    """Less those that say only how long the test ran, and how busy its machine was."""
    return {warning.code for warning in case.warnings} - {
        "few_samples",
        "contended",
        "call_time_contended",
    }


def test_a_row_has_the_devices_time_its_memory_and_its_draw(run):
    ran = run(LARGE, dtype="fp16")
    case = ran.case
    assert (case.status, case.device, case.threads) == ("ok", "cuda:0", None)
    assert list(case.timings) == ["cupti+clean+rested", "wall_clock+clean+rested"]
    assert case.timing.median_s == pytest.approx(0.001, rel=0.01)
    assert case.clock_timing.median_s > case.timing.median_s
    assert case.peak_share_pct == pytest.approx(100 * case.tflops / 989.4, abs=0.01)
    assert case.peak_memory_bytes == 3 * 2 * 1024**2
    assert case.gpu_utilization_pct > 90
    assert min(case.power_w, case.energy_j, case.gpu_clock_mhz, case.sustained_s) > 0
    assert "cuda:0 NVIDIA H100 80GB HBM3" in ran.stdout
    assert "Kernel time, with a cold cache" in ran.stdout


@pytest.mark.parametrize(
    ("options", "method", "kernel_s"),
    [
        ((), "device_events+graph+clean+rested", 1.33e-5),
        (("--warm-cache",), "device_events+graph", 1e-5),
        (("--graph=off",), "device_events+clean+rested", 1.33e-5),
    ],
)
def test_events_leave_launching_out_of_a_tiny_kernels_time(run, options, method, kernel_s):
    case = run(SMALL, *QUICK, *options, kernel_s=1e-5, launch_s=2e-4, cupti="refused").case
    assert case.timing.method == method
    assert case.timing.median_s == pytest.approx(kernel_s, rel=0.1)
    assert case.clock_timing.median_s > 2e-4
    assert (case.power_w, case.energy_j, case.gpu_utilization_pct) == (None, None, None)


def test_a_failed_capture_costs_only_the_graph(run):
    case = run(SMALL, *QUICK, "--graph=on", no_graphs=1).case
    assert (case.status, case.timing.method) == ("ok", "device_events+clean+rested")
    assert codes(case) == {"no_graph"}


def test_a_rate_beyond_the_hardware_is_refused(run):
    case = run(LARGE, *QUICK, kernel_s=1e-7, code=2).case
    assert (case.status, case.timing) == ("incorrect", None)
    assert "beyond this device" in case.reason


def test_fp32_is_never_tf32_and_tf32_is_told_by_its_error(run):
    fp32, tf32 = run(SMALL, *QUICK, dtype="fp32,tf32").cases
    assert fp32.error.relative < 1e-6 < 1e-4 < tf32.error.relative
    assert (tf32.compute_dtype, tf32.emulated, tf32.implementation) == ("tf32", False, "new engine")
    ignored = run(SMALL, *QUICK, dtype="tf32", ignores_tf32=1).case
    assert (ignored.compute_dtype, ignored.emulated) == ("fp32", True)
    assert ignored.implementation == "cached engine"


@pytest.mark.parametrize(
    ("standin", "cause"),
    [
        ({"reasons": 0x20}, "slowed down for heat"),
        ({"reasons": 0x80}, "hardware cut its clock"),
        ({"tenant": 1}, "another process was on the GPU"),
        ({"tenant": 1, "pid_shift": 10**7}, "another process was on the GPU"),
    ],
)
def test_slowdowns_and_tenants_disturb(run, standin, cause):
    case = run(SMALL, "--iterations=12", "--processes=1", **standin).case
    assert cause in next(w.message for w in case.warnings if w.code == "contended")
    assert (case.power_w is None) == ("tenant" in standin)


def test_the_power_cap_and_our_own_workers_disturb_nothing(run):
    case = run(SMALL, "--iterations=12", "--no-power", reasons=0x4, pid_shift=10**7).case
    assert not any("GPU" in warning.message for warning in case.warnings)


def test_without_nvmls_readings_the_time_stands_and_the_draw_is_null(run):
    case = run(SMALL, "--iterations=8", "--processes=1", fault="monitor:crash").case
    assert (case.status, case.power_w, case.energy_j) == ("ok", None, None)


def test_implementations_share_the_gpu_in_rounds(run):
    first, second = run(SMALL, *QUICK, TWO).cases
    assert (first.timing.interleaved, second.speedup.method) == (True, first.timing.method)
    assert second.speedup.ratio == pytest.approx(1, rel=0.01)


@pytest.mark.parametrize("standin", [{"exclusive": 1}, {"engine_mib": 2000}])
def test_they_take_turns_where_the_gpu_holds_one(run, standin):
    gpus = H100.replace("81559", "4000")
    cases = run(SMALL, *QUICK, TWO, gpus=gpus, **standin).cases
    assert [case.status for case in cases] == ["ok", "ok"]
    assert not cases[1].timing.interleaved


def test_out_of_memory_is_a_row(run):
    shapes = "--shape=2048x1x4096,8x8x8"
    cases = run(shapes, *QUICK, gpus=H100.replace("81559", "30"), code=2).cases
    assert [case.status for case in cases] == ["out_of_memory", "ok"]


def test_by_default_every_device_is_measured_and_the_cpu_comes_last(run):
    ran = run(SMALL, *QUICK, backend="numpy,tensorrt", gpus=f"{H100};{H100.replace('1b', '2c')}")
    rows = [(case.device, case.backend, case.status) for case in ran.cases]
    assert rows == [
        ("cuda:0", "tensorrt", "ok"),
        ("cuda:1", "tensorrt", "ok"),
        ("cpu", "numpy", "ok"),
    ]


def test_only_accelerators_get_the_large_shapes(cli, on_gpu):
    listed = cli("run", "--bench=matmul", "--dry-run", env={**on_gpu(), "COLUMNS": "200"}).stdout
    large = [line for line in listed.splitlines() if "8192x8192x8192" in line]
    assert large
    assert all("cuda:0" in line for line in large)


def test_a_cpu_build_beside_a_gpu_is_a_warning_unless_the_gpu_was_asked_for(run):
    asked = run(SMALL, *QUICK, "--cuda", backend="onnxruntime", code=1)
    assert "onnxruntime cannot use cuda:0: this build of ONNX Runtime has no" in asked.stderr
    assert "jido setup onnxruntime" in asked.stderr
    ran = run(SMALL, *QUICK, backend="onnxruntime")
    assert (ran.case.device, ran.case.params) == ("cpu", {"provider": "cpu"})
    assert "jido setup installs the builds that can use cuda:0" in ran.stderr
    assert jido.load("a.json").environment.backends["onnxruntime"].available


def test_two_runs_compare_their_one_gpu_and_by_one_method(run, cli):
    two = f"{H100};{H100.replace('1b', '2c')}"
    run(SMALL, *QUICK)
    run(SMALL, *QUICK, "--device=CUDA:1", to="b.json", gpus=two, kernel_s=0.002)
    (case,) = jido.compare("a.json", "b.json").cases
    assert case.ratio == pytest.approx(2, rel=0.01)
    assert "on cuda:1" in cli("compare", "a.json", "b.json").stdout
    run(SMALL, *QUICK, "--graph=on", to="c.json")
    assert "Both are call times" in jido.compare("a.json", "c.json").cases[0].note
    run(SMALL, *QUICK, "--warm-cache", to="d.json")
    assert jido.compare("a.json", "d.json").cases == []


def test_info_checks_the_gpu_too(cli, on_gpu):
    scan = json.loads(cli("info", "--check", "--json", env=on_gpu()).stdout)
    backends = scan["environment"]["backends"]
    assert backends["tensorrt"]["devices"] == {"cuda:0": "ok"}
    assert backends["numpy"]["devices"] == {"cpu": "ok"}


def test_fp16_sums_that_a_backend_will_not_give_up_pass_with_a_warning(run):
    ran = run("--shape=32x8192x32", *QUICK, dtype="fp16", fp16_sums=1)
    assert (ran.case.status, ran.case.compute_dtype) == ("ok", "fp16")
    assert 3e-3 < ran.case.error.relative < 4e-3
    assert codes(ran.case) == {"fp16_sums"}
    assert "sums of 8,192 terms" in ran.stdout + ran.stderr


def test_no_cases_are_planned_for_builds_that_cannot_use_the_gpu(cli, on_gpu):
    done = cli("run", "--cuda", "--bench=matmul", "--dry-run", env={**on_gpu(), "COLUMNS": "200"})
    assert "tensorrt" in done.stdout
    for backend in ("pytorch", "triton", "onnxruntime"):
        assert backend not in done.stdout
        assert f"{backend} cannot use cuda:0" in done.stderr


def test_of_the_standard_shapes_only_the_largest_gets_the_pass_for_power(on_gpu, monkeypatch):
    for name, value in on_gpu().items():
        monkeypatch.setenv(name, value)
    monkeypatch.syspath_prepend(DATA / "standin_modules")
    for shape, expected in ((None, {"8192x8192x8192"}), ("256x256x256", {"256x256x256"})):
        options = {"bench": "matmul", "shape": shape, "backend": "tensorrt", "device": "cuda"}
        (plan,) = make_job(options).plans
        assert {x.problem.shape_text for x in plan.tasks if plan.reads_power(x)} == expected
