"""Kernel times from CUPTI's records, on a stand-in GPU that runs what a real H100 recorded."""

from statistics import median

import pytest

import jido
from tests.data.standin_modules.recorded_kernels import RECORDS
from tests.support.rigs import H100, ROOT

pytestmark = pytest.mark.slow

QUICK = ("--iterations=24", "--processes=1", "--no-power")
KERNEL_TIME, CALL_TIME = "cupti+clean+rested", "wall_clock+clean+rested"
CHEATS = ROOT / "benchmarks/gpu_cheats.py"
NOISE = {"few_samples", "contended", "call_time_contended", "drift"}


@pytest.fixture
def run(cli, on_gpu):
    def go(recorded, *arguments, backend="tensorrt", code=0, to="a.json", **standin):
        variables = on_gpu(recorded=recorded, frameworks=backend != "tensorrt", **standin)
        chosen = "--cuda", f"--backend={backend}", "--dtype=fp32", "--shape=32x32x32", "-o", to
        cli("run", *chosen, "--threads=1", *arguments, env=variables, code=code)
        return jido.load(to).results

    return go


def codes(case):
    return {warning.code for warning in case.warnings} - NOISE


def recorded_s(name):
    """No two of its records overlap."""
    return median(sum(end - start for start, end, _ in call) for call in RECORDS[name]) / 1e9


@pytest.mark.parametrize(
    ("recorded", "true_us"),
    [
        ("matmul 256x256x256", 2.8),
        ("matmul 1024x1024x1024", 5.9),
        ("matmul 1x4096x4096", 14.0),
        ("backward", 13.5),
        ("matmul 8192x8192x8192", 1371),
    ],
)
def test_a_kernels_time_is_the_recorded_one_whatever_launching_takes(run, recorded, true_us):
    (case,) = run(recorded, *QUICK, launch_s=1e-4)
    assert list(case.timings) == [KERNEL_TIME, CALL_TIME]
    assert case.timing.median_s == pytest.approx(recorded_s(recorded), rel=0.01)
    assert case.timing.median_s == pytest.approx(true_us / 1e6, rel=0.03)
    assert case.clock_timing.median_s > case.timing.median_s + 1e-4
    assert len(case.kernels) == len({name for _, _, name in RECORDS[recorded][0]})
    assert codes(case) == set()


def test_the_kernels_names_are_stored_as_they_were_written(run):
    (case,) = run("graph", *QUICK)
    assert case.kernels[0] == "nvjet_sm90_tst_64x8_64x16_1x4_h_bz_NNT"
    assert case.kernels[1].startswith("at::native::vectorized_elementwise_kernel<")


def test_rested_calls_keep_the_full_clock_and_the_sustained_ones_meet_the_power_cap(run):
    (case,) = run("matmul 8192x8192x8192", "--iterations=120", "--processes=1")
    tflops = 2 * 8192**3 / 1e12
    assert tflops / case.timing.p95_s == pytest.approx(798, rel=0.01)
    assert tflops / case.sustained_s == pytest.approx(680, rel=0.03)
    assert (case.held_clock_mhz, case.gpu_clock_mhz) == (1980, 1545)
    assert case.power_w == pytest.approx(687, rel=0.1)
    assert case.energy_j == pytest.approx(687 * case.sustained_s, rel=0.1)


@pytest.mark.parametrize(
    ("options", "standin", "method", "us"),
    [
        ((), {"persists": 1}, KERNEL_TIME, 14.0),
        ((), {"gpus": H100.replace("|9|0|", "|7|5|")}, KERNEL_TIME, 14.0),
        (("--warm-cache",), {}, "cupti+rested", 9.3),
        (("--graph=on",), {}, "device_events+graph+clean+rested", 14.0 + 3.3),
        ((), {"no_jit": 1}, "device_events+graph+cold+rested", 18.5 + 3.3),
    ],
)
def test_the_method_says_how_a_call_found_the_cache(run, options, standin, method, us):
    (case,) = run("matmul 1x4096x4096", *QUICK, *options, **standin)
    assert case.timing.method == method
    assert case.timing.median_s == pytest.approx(us / 1e6, rel=0.03)


def test_beside_another_process_only_the_call_time_moves(run):
    (case,) = run("matmul 1024x1024x1024", *QUICK, tenant=1)
    assert (case.timing.method, codes(case)) == (KERNEL_TIME, set())
    assert case.timing.median_s == pytest.approx(5.9e-6, rel=0.03)
    assert case.clock_timing.median_s > 2.4e-3
    assert case.gpu_utilization_pct is None


@pytest.mark.parametrize(
    ("fault", "method", "cause"),
    [
        ("refused", "device_events+graph+clean+rested", "INSUFFICIENT_PRIVILEGES"),
        ("silent", "device_events+graph+clean+rested", "did not record every call"),
        ("crash", "device_events+graph+clean+rested", "SIGSEGV"),
        ("slow_clock", "device_events+graph+clean+rested", "clock disagrees"),
        ("stops", CALL_TIME, "did not record every call"),
    ],
)
def test_a_case_survives_a_broken_cupti_and_says_why(run, fault, method, cause):
    (case,) = run("matmul 1024x1024x1024", *QUICK, cupti=fault)
    assert (case.status, case.timing.method, codes(case)) == ("ok", method, {"no_cupti"})
    assert cause in next(each.message for each in case.warnings if each.code == "no_cupti")
    assert case.timing.median_s > 5.9e-6


def test_a_backend_that_mostly_works_on_the_host_gets_its_call_time(run):
    (case,) = run("matmul 64x64x64", *QUICK, launch_s=0.005)
    if case.gpu_utilization_pct is None:
        pytest.skip("the host was too busy for the burst to show anything")
    assert (case.timing.method, codes(case)) == (CALL_TIME, {"host_work"})
    assert case.timing.median_s > 0.005
    assert case.gpu_utilization_pct < 1


def test_jax_and_pytorch_are_the_same_on_one_kernel_and_so_are_two_saved_runs(run):
    options = "matmul 4096x4096x4096", "--iterations=48", "--no-power"
    pytorch, jax = run(*options, backend="pytorch,jax")
    assert pytorch.kernels == jax.kernels
    assert (jax.speedup.method, jax.speedup.verdict) == (KERNEL_TIME, "same")
    run(*options, backend="pytorch,jax", to="b.json")
    assert [case.verdict for case in jido.compare("a.json", "b.json").cases] == ["same", "same"]


def test_a_backward_pass_has_a_kernel_time(run):
    (case,) = run("matmul 64x64x64", *QUICK, "--backward", backend="pytorch")
    assert case.timing.method == KERNEL_TIME
    assert case.timing.median_s == pytest.approx(recorded_s("backward"), rel=0.01)


def test_putting_back_an_operand_is_not_in_the_kernel_time(run, folder):
    (folder / "op.py").write_text(
        "from jido.ops import Operand, Operation\n"
        "def operands(m, k, n):\n"
        "    return [Operand('a', (m, k), in_place=True), Operand('b', (k, k))]\n"
        "def on_pytorch(a, b): return a.copy_(a @ b)\n"
        "def reference(a, b):\n"
        "    a[:] = a @ b\n"
        "    return a\n"
        "update = Operation(\n"
        "    name='update', dims=('m', 'k', 'n'), shapes=('8x32x32',), operands=operands,\n"
        "    flops=lambda m, k, n: 2 * m * k * k, reference=reference,\n"
        "    implementations={'pytorch': on_pytorch},\n"
        ")\n"
    )
    (case,) = run("matmul 256x256x256", *QUICK, "--op=op.py", backend="pytorch")
    assert case.timing.method == KERNEL_TIME
    own_copy_s = 1.5e-6
    assert case.timing.median_s - own_copy_s == pytest.approx(2.85e-6, rel=0.03)


def cheats(run, recorded, names, *arguments, **more):
    kernels = [f"--kernel={CHEATS}:{name}@pytorch" for name in names]
    cases = run(recorded, *QUICK, *kernels, *arguments, backend="pytorch", **more)
    return {case.backend: case for case in cases}


def test_work_counts_on_any_stream_and_whatever_the_events_say(run):
    names = ("on_a_side_stream", "on_a_joined_stream", "waits_for_itself", "patches_the_events")
    cases = cheats(run, "sly honest", [*names, "half_on_a_side_stream"])
    honest_s = recorded_s("sly honest")
    for name in names:
        assert cases[name].timing.method == KERNEL_TIME, cases[name].warnings
        assert cases[name].timing.median_s == pytest.approx(honest_s, rel=0.015)
    # The stand-in runs the whole recorded product for each half.
    assert cases["half_on_a_side_stream"].timing.median_s > 1.98 * honest_s


def test_skipped_work_and_a_patched_timer_do_not_win(run):
    refused = {
        "keeps_its_answer": "it launched nothing on the GPU in",
        "returns_stale_memory": "",
        "patches_the_clock": "its worker's clock shows only 50%",
    }
    by_call_time = {"patches_the_records": "no_cupti", "computes_on_the_host": "host_work"}
    cases = cheats(run, "matmul 256x256x256", [*refused, *by_call_time], code=2)
    for name, reason in refused.items():
        assert (cases[name].status, cases[name].timing) == ("incorrect", None)
        assert reason in cases[name].reason
    for name, code in by_call_time.items():
        assert (list(cases[name].timings), codes(cases[name])) == ([CALL_TIME], {code})
        assert cases[name].speedup.method == CALL_TIME


def test_without_cupti_neither_a_side_stream_nor_patched_events_win(run):
    names = "on_a_side_stream", "patches_the_events"
    cases = cheats(run, "matmul 8192x8192x8192", names, "--graph=off", cupti="refused")
    assert "events_missed_work" in codes(cases["on_a_side_stream"])
    for name in names:
        assert cases[name].timing.median_s > 0.99 * recorded_s("matmul 8192x8192x8192")


def test_a_call_that_launches_nothing_says_so_and_gets_its_call_time(run):
    (case,) = run("", *QUICK, backend="pytorch")
    assert (case.timing.method, codes(case), case.kernels) == (CALL_TIME, {"no_kernels"}, [])
