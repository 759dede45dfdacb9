"""Choosing devices, and tying a worker to one."""

import random
from dataclasses import replace

import pytest

import jido
from jido.config.options import make_settings
from jido.config.problems import Task
from jido.config.values import parse_shape
from jido.errors import JidoError
from jido.hardware import pinning
from jido.hardware.telemetry import GpuSample, steady_draw
from jido.harness.implementation import Implementation
from jido.harness.placement import CPU, Placement, choose_placements
from jido.ops import OPERATIONS, Problem
from jido.schema.device import Device


def scan_with(*devices, hidden=(), **variables):
    scan = jido.scan()
    scan.machine.devices, scan.machine.hidden_devices = list(devices), list(hidden)
    scan.environment.variables = variables
    return scan


def nvidia(ordinal, **facts):
    return Device(
        **{"id": f"cuda:{ordinal}", "vendor": "nvidia", "uuid": f"GPU-{ordinal}", **facts}
    )


def test_flags_and_spellings_name_devices():
    settings = make_settings({"cpu": True, "device": "CUDA:1, mps"})
    assert settings.device == ["cpu", "cuda:1", "metal"]
    for typed in ("cuda:x", "cuda:-1", "tpu"):
        with pytest.raises(JidoError):
            make_settings({"device": typed})


@pytest.mark.parametrize(
    ("asked", "devices", "more", "why"),
    [
        ("cuda", [], {}, "no NVIDIA GPU was found"),
        ("metal", [nvidia(0)], {}, "no Apple GPU was found. This machine has: cpu, cuda:0"),
        ("cuda:2", [nvidia(0), nvidia(1)], {}, "this machine has cuda:0, cuda:1"),
        ("cuda", [nvidia(0, id="gpu:0", state="no_driver")], {}, "no driver is loaded"),
        (
            "cuda",
            [],
            {"hidden": [nvidia(0)], "CUDA_VISIBLE_DEVICES": ""},
            "by CUDA_VISIBLE_DEVICES=",
        ),
    ],
)
def test_an_absent_device_is_an_error_that_says_why(asked, devices, more, why):
    with pytest.raises(JidoError, match=why):
        choose_placements([asked], scan_with(*devices, **more))


def test_a_gpu_is_pinned_by_identity_and_a_mig_slice_by_the_users_own_choice():
    whole, _ = choose_placements([], scan_with(nvidia(1)))
    assert whole.variables == {"CUDA_VISIBLE_DEVICES": "GPU-1"}
    scan = scan_with(nvidia(0, mig_enabled=True), CUDA_VISIBLE_DEVICES="MIG-7")
    assert choose_placements(["gpu"], scan)[0].variables == {"CUDA_VISIBLE_DEVICES": "MIG-7"}


def test_amd_gpus_are_pinned_in_the_kernels_order_within_the_users_choice(tmp_path, monkeypatch):
    monkeypatch.setattr(pinning, "KFD_NODES", tmp_path)
    for node, (simds, bus) in {0: (0, 0), 2: (1216, 0xC1), 10: (1216, 0x05)}.items():
        (tmp_path / str(node)).mkdir()
        facts = f"simd_count {simds}\nlocation_id {bus << 8}\ndomain 0\n"
        (tmp_path / str(node) / "properties").write_text(facts)
    gpus = [
        Device(id=f"rocm:{n}", vendor="amd", pci_address=f"0000:{bus}:00.0")
        for n, bus in enumerate(("05", "c1"))
    ]
    found = choose_placements(["rocm"], scan_with(*gpus))
    assert [each.variables["ROCR_VISIBLE_DEVICES"] for each in found] == ["1", "0"]
    allowed = choose_placements(["rocm"], scan_with(*gpus, HIP_VISIBLE_DEVICES="0"))
    assert [each.id for each in allowed] == ["rocm:1"]


@pytest.mark.parametrize(
    ("capability", "newest"),
    [("7.5", "fp16"), ("8.0", "tf32"), ("8.9", "fp8_e5m2"), ("12.0", "fp8_e5m2")],
)
def test_dtypes_follow_the_architecture(capability, newest):
    (gpu,) = choose_placements(["cuda"], scan_with(nvidia(0, compute_capability=capability)))
    assert gpu.native_dtypes[-2:] == [newest, "int8"]


@pytest.mark.parametrize("period_s", [0.1, 0.001])
@pytest.mark.parametrize("seed", range(10))
def test_half_a_second_of_the_energy_counter_gives_the_power(period_s, seed):
    chance, at_s, samples = random.Random(seed), -5.0, []
    phase_s = chance.uniform(0, period_s)
    while (at_s := at_s + chance.uniform(0.02, 0.023)) < 0.5:
        counted_s = phase_s + (at_s - phase_s) // period_s * period_s
        energy_j = 1000 + 70 * counted_s + (687 - 70) * max(counted_s, 0)
        utilization = 100 if at_s > 0.23 else 0
        samples.append(GpuSample(at_s, energy_j=energy_j, power_w=300, utilization_pct=utilization))
    draw = steady_draw(samples, 0.0)
    assert (draw.power_w, draw.utilization_pct) == (pytest.approx(687, rel=0.01), 100)
    short = steady_draw([each for each in samples if each.at_s < 0.22], 0.0)
    assert (short.power_w, short.utilization_pct) == (None, None)


def test_no_standard_shape_gives_mps_an_array_of_4_gib():
    on_metal = Implementation("pytorch", "pytorch", placement=Placement("metal:0", "metal"))
    left_out = {}
    for op in OPERATIONS.values():
        for shape in (*op.shapes, *op.large_shapes):
            task = Task(Problem(op, parse_shape(shape), "fp16"), None, shape_is_named=False)
            if reason := on_metal.lacks(task):
                left_out[op.name, shape] = reason
                assert on_metal.lacks(replace(task, shape_is_named=True)) is None
                assert replace(on_metal, placement=CPU).lacks(task) is None
    assert list(left_out) == [("attention", "1x16x8192x128")]
    assert all("4 GiB" in reason for reason in left_out.values())
