"""Silent corruption in real workers, and healthy and sick nodes with real GPUs' times."""

import json
import time
from pathlib import Path

import pytest

import jido
from jido.analysis import expected
from jido.analysis.health.verdict import problem_in
from jido.errors import JidoError
from jido.hardware import telemetry
from jido.hardware.amd import AmdMonitor, sample_of
from jido.hardware.formats import amd
from jido.harness.process import Failure
from jido.qualify.recorder import summarize
from jido.report import scorecard
from jido.schema.device import Device
from tests.support import measured_node
from tests.support.planted_faults import (
    CORRUPTIONS,
    FAULTS,
    HEALTHY,
    SHM_ERROR,
    corrupted_case,
    is_collective,
    is_soak,
    planted,
    shared_memory_of_64_mb,
)
from tests.support.rigs import CAPTURES, needs_shared
from tests.support.standin_node import sampled

slow = pytest.mark.slow
L40S = "NVIDIA L40S|1b|26b9|46068|8|9|142|128|2520|2520|9001|384|16|0|0"


def findings(result):
    return {(f.code, f.device): f for f in result.qualification.health.findings}


@slow
@pytest.mark.parametrize(
    ("name", "words"),
    list(
        zip(
            CORRUPTIONS,
            (
                "1 of ",
                "1 of the product's 64 blocks",
                "1 of ",
                "1 of 262,144 words",
                "2 of 262,144",
            ),
            strict=True,
        )
    ),
)
@pytest.mark.parametrize("device", ["cpu", "cuda:0"])
def test_silent_corruption_is_counted(name, words, device, folder, monkeypatch):
    if device != "cpu" and device not in {each.id for each in jido.scan().machine.devices}:
        pytest.skip("no NVIDIA GPU")
    case = corrupted_case(name, folder, monkeypatch, device)
    assert (case.status, case.timing) == ("incorrect", None)
    assert case.reason.startswith(words)


@slow
def test_a_kernel_that_never_repeats_is_held_to_its_rounding():
    import torch

    from jido.worker.runbook.repeats import Repeats

    def launch():
        return torch.ones(64) + 1e-4 * torch.rand(64)

    torch.manual_seed(0)
    repeats = Repeats(launch(), 2e-3, exact=False)
    repeats.learn_if_exact(launch)
    for output in (launch(), launch() * 1.1, launch() * torch.nan):
        repeats.compare(output)
    assert (repeats.exact, repeats.compared, repeats.mismatched) == (False, 3, 2)


@slow
@needs_shared
@pytest.mark.parametrize("model", ["A100", "H200", "B200"])
def test_a_hot_healthy_node_passes_even_a_short_soak(node, model):
    HEALTHY(measured_node.build(node, model, 2))
    result = node.qualify("--soak=6")
    assert result.qualification.health.findings == []
    steps = {step.benchmark: step.integrity for step in result.qualification.steps}
    assert steps["soak"]["cuda:1"].compared > 1000
    assert (
        steps["memory_test"]["cuda:1"].covered_bytes > 0.95 * result.machine.devices[1].memory_bytes
    )
    (line,) = (each for each in scorecard.lines(result) if each.name == "memory_test")
    assert (line.unit, line.detail) == ("GiB", "every word read back right")


@slow
@needs_shared
@pytest.mark.parametrize(
    "fault",
    [f for f in FAULTS if f.cause == "clock_setting" or f.code == "slow_link"],
    ids=lambda f: f.name,
)
def test_planted_faults_are_found(node, fault):
    fault.plant(measured_node.build(node, "H100", 2))
    assert fault.is_found(node.qualify(code=None))


@slow
def test_a_lone_gpus_slow_link_warns_and_a_lone_xid_45_does_not(node):
    node.build(1).note("generation", 0, 4)

    def speed(gpu, request):
        if is_soak(request):
            node.note("xid", 0, 45)
            sampled()
        return 1.0

    node.speed = speed
    result = node.qualify("--memory-only", "--soak=6")
    assert [xid.code for xid in result.qualification.xids] == [45]
    assert {key: f.outcome for key, f in findings(result).items()} == {
        ("slow_link", "cuda:0"): "warn"
    }


@slow
@pytest.mark.parametrize(
    ("where", "facts", "words"),
    [
        (is_soak, {"exact": False}, "same bits twice"),
        (lambda request: request.kind == "test_memory", {"covered_bytes": 8 << 30}, "only 8.0 GiB"),
    ],
)
def test_a_weak_check_for_corruption_is_not_a_pass(node, where, facts, words):
    planted(where=where, facts=facts)(node.build(2))
    ((key, finding),) = findings(node.qualify("--memory-only", "--soak=6")).items()
    assert key == ("not_checked", "cuda:1")
    assert words in finding.message


@slow
def test_a_small_dev_shm_is_worked_around_and_what_the_ranks_left_is_removed(node, folder):
    (shm := folder / "shm").mkdir()
    (shm / "nccl-theirs").touch()
    node.monkeypatch.setattr("jido.qualify.workers.SHARED_MEMORY_FOLDER", shm)
    shared_memory_of_64_mb(node.build(2))
    failing = node.speed

    def speed(gpu, request):
        if is_collective(request) and "NCCL_SHM_DISABLE" not in node.variables:
            (shm / "nccl-ours").touch()
        return failing(gpu, request)

    node.speed = speed
    result = node.qualify("--require=premium")
    assert set(findings(result)) == {("set_up", None), ("small_shared_memory", None)}
    assert "jido went on with NCCL_SHM_DISABLE=1" in node.output
    assert [path.name for path in shm.iterdir()] == ["nccl-theirs"]


@slow
def test_a_workaround_that_would_slow_the_links_gives_no_figure(node):
    shared_memory_of_64_mb(node.build(2, L40S))
    result = node.qualify("--interconnect-only")
    assert {(case.status, case.timing) for case in result.results} == {("skipped", None)}
    assert "the values were checked and not timed" in result.results[-1].reason
    assert result.qualification.health.verdict == "warn"


@slow
def test_a_set_up_problem_that_stays_is_tried_twice_and_is_no_failure(node):
    planted(Failure("crashed", SHM_ERROR), is_collective)(node.build(2))
    result = node.qualify("--interconnect-only")
    assert sum(gpu == 1 and is_collective(request) for gpu, request in node.requests) == 2
    assert result.qualification.set_up == {"shared_memory": False}
    assert "collectives did not run" in findings(result)["set_up", None].message
    assert result.qualification.health.verdict == "warn"


@slow
def test_a_missing_fabric_manager_is_not_blamed_on_pytorch(node):
    def refuse(worker, limit_s, tick):
        raise Failure("crashed", "RuntimeError: Error 802: system not yet initialized")

    node.build(2).monkeypatch.setattr("tests.support.standin_node.Worker.collect", refuse)
    with pytest.raises(JidoError, match="systemctl start nvidia-fabricmanager"):
        node.qualify()


@pytest.mark.parametrize(
    ("error", "little", "code"),
    [
        ("NCCL: Error: failed to extend /dev/shm/nccl-x1 to 9637892 bytes", False, "shared_memory"),
        ("the worker was killed by SIGBUS (Bus error)", True, "shared_memory"),
        ("the worker was killed by SIGBUS (Bus error)", False, None),
        (
            "Call to ibv_reg_mr_iova2 failed with error Cannot allocate memory",
            False,
            "locked_memory",
        ),
        ("Failed to bind NVLink SHARP (NVLS) Multicast memory", False, "switch_reduction"),
        ("NCCL: Cuda failure 'uncorrectable ECC error encountered'", True, None),
    ],
)
def test_set_up_problems_are_told_from_hardware_faults(error, little, code):
    problem = problem_in(error, little)
    assert (problem and problem.code) == code


@pytest.mark.parametrize(
    ("name", "hot", "sick"),
    [
        ("NVIDIA B200", 1421, 1000),
        ("NVIDIA B300 SXM6 AC", 1519, 1100),
        ("NVIDIA H200", 690, 550),
        ("NVIDIA A100-PCIE-40GB", 200, 120),
        ("AMD Instinct MI300X", 480, 300),
    ],
)
def test_a_gpu_is_held_to_what_its_model_does_hot_and_untuned(name, hot, sick):
    normal = expected.matmul_range(Device(vendor="nvidia", name=name), "bf16")
    assert (normal.outcome(hot), normal.outcome(sick)) == ("pass", "fail")


def amd_reading(ticks, hot):
    return {
        "gpu": 0,
        "power": {"socket_power": {"value": 702, "unit": "W"}},
        "clock": {f"gfx_{n}": {"clk": {"value": 1300 + n, "unit": "MHz"}} for n in range(3)},
        "temperature": {"edge": "N/A", "hotspot": {"value": 101, "unit": "C"}},
        "pcie": {"width": 16, "speed": {"value": 32, "unit": "GT/s"}},
        "throttle": {
            "accumulation_counter": ticks,
            "ppt_accumulated": 7,
            "socket_thermal_accumulated": hot,
            "hbm_thermal_accumulated": "N/A",
        },
    }


@slow
def test_a_throttling_instinct_names_heat(folder, monkeypatch):
    for number, counts in enumerate([(1000, 500), (2000, 1400)]):
        Path(f"{number}.json").write_text(json.dumps({"gpu_data": [amd_reading(*counts)]}))
    tool = folder / "amd-smi"
    tool.write_text(
        '#!/bin/sh\n[ "$*" = "metric --gpu 0000:05:00.0 --json" ] || exit 1\n'
        f"cd {folder}; cat 0.json; cp 1.json 0.json\n"
    )
    tool.chmod(0o755)
    monkeypatch.setenv("PATH", f"{folder}:/usr/bin:/bin")
    device = Device(vendor="amd", name="AMD Instinct MI300X", pci_address="0000:05:00.0")
    samples, gives_up = [], time.monotonic() + 60
    with AmdMonitor(device, 0.1) as monitor:
        while len(samples) < 2 and time.monotonic() < gives_up:
            samples += monitor.take_new()
            time.sleep(0.05)
    assert [each.reasons for each in samples[:2]] == [None, telemetry.THERMAL_SLOWDOWN]
    seen = summarize(samples[:2])
    assert (seen.reasons, seen.temperature_c, seen.power_w) == ({"heat": 1.0}, 101, 702)
    assert (seen.clock_mhz, seen.pcie_width, seen.pcie_generation) == (1301, 16, 5)


def test_a_real_amd_reading_without_counters_names_no_reason():
    capture = CAPTURES / "amd-smi/metric_4gpu_gpu_data.json"
    if not capture.exists():
        pytest.skip("the captures are absent")
    reading = amd.entries(capture.read_text())[0]
    sample = sample_of(reading, reading, 0.0, with_link=False)
    assert sample.reasons is None
    assert (sample.utilization_pct, sample.power_w) == (100, None)
