"""NVIDIA detection through the real nvidia-ml-py, on a stand-in for the driver's libraries."""

import pytest

import jido
from tests.support.machines import TOOLS, codes, install_tool
from tests.support.rigs import H100

RTX_4080 = "NVIDIA GeForce RTX 4080|0a|2704|16376|8|9|76|128|2505|3105|11201|256|4|0|0"
A100_MIG = "NVIDIA A100-SXM4-80GB|01|20b2|81920|8|0|108|64|1410|1410|1593|5120|16|0|2"
VGPU = "NVIDIA L4-3Q|31|27b8|3072|8|9|58|128|2040|0|0|192|16|2|0"
GB10 = "NVIDIA GB10|01|2e12|0|12|1|48|128|2418|3003|0|0|16|0|0"


@pytest.fixture
def scan(libraries, folder, monkeypatch):
    def run(*gpus, record=None, **variables):
        with monkeypatch.context() as patch:
            for name in ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER"):
                patch.delenv(name, raising=False)
            base = {
                "LD_LIBRARY_PATH": libraries,
                "PATH": folder,
                "STANDIN_GPUS": ";".join(gpus) or ";",
            }
            for name, value in {**base, **variables}.items():
                patch.setenv(name, str(value))
            return jido.scan(record=record)

    return run


def test_an_h100(scan):
    found = scan(H100)
    (gpu,) = found.machine.devices
    expected = {
        "id": "cuda:0",
        "name": "NVIDIA H100 80GB HBM3",
        "uuid": "GPU-1b000000-0000-0000-0000-000000000000",
        "pci_address": "0000:1b:00.0",
        "pci_id": "10de:2330",
        "memory_bytes": 81559 << 20,
        "driver_version": "550.54.15",
        "cuda_version": "12.4",
        "compute_capability": "9.0",
        "sm_count": 132,
        "power_limit_w": 700,
        "default_power_limit_w": None,
        "nvlink_active_links": 17,
        "ecc_enabled": True,
        "peak_tflops_source": "table",
        "peak_bandwidth_gbs": 3350,
    }
    assert gpu.model_dump(include=set(expected)) == expected
    assert gpu.peak_tflops["bf16"] == 989.4
    assert found.environment.tools["nvml"].state == "ok"


def test_cudas_order_and_clock_are_joined_by_identity(scan):
    found = scan(RTX_4080, H100, STANDIN_CUDA="10")
    h100, geforce = found.machine.devices
    assert (h100.id, h100.sm_count, geforce.id) == ("cuda:0", 132, "cuda:1")
    # NVIDIA's figures for this card, which is not in the table: 48.7, 97.5 and 716.8.
    assert (geforce.peak_tflops["fp32"], geforce.peak_tflops["bf16"]) == (48.7, 97.5)
    assert (geforce.peak_bandwidth_gbs, geforce.peak_tflops_source) == (716.9, "formula")
    assert "narrow_pcie_link" in codes(found)
    assert "order_assumed" not in codes(found)


def test_without_cuda_a_geforces_maximum_clock_gives_no_peak(scan):
    found = scan(RTX_4080, H100)
    assert (found.machine.devices[0].sm_count, found.machine.devices[0].peak_tflops) == (76, None)
    assert "order_assumed" in codes(found)


@pytest.mark.parametrize(
    ("variable", "buses"),
    [("", []), ("2,0", ["3b", "1b"]), ("1,-1,0", ["2b"]), ("GPU-3b,1", ["3b", "2b"]), ("GPU-", [])],
)
def test_cuda_visible_devices_hides_gpus_but_keeps_the_fingerprint(scan, variable, buses):
    gpus = [H100.replace("|1b|", f"|{bus}|") for bus in ("1b", "2b", "3b")]
    machine = scan(*gpus, CUDA_VISIBLE_DEVICES=variable).machine
    assert [gpu.pci_address[5:7] for gpu in machine.devices] == buses
    assert [gpu.id for gpu in machine.devices] == [f"cuda:{n}" for n in range(len(buses))]
    assert len(machine.hidden_devices) == 3 - len(buses)
    assert machine.fingerprint == scan(*reversed(gpus)).machine.fingerprint
    assert machine.fingerprint != scan(*gpus[:2]).machine.fingerprint


def test_slices_get_no_peak(scan):
    mig, vgpu = scan(A100_MIG, VGPU, STANDIN_CUDA="01").machine.devices
    assert [(s.profile, s.sm_count, s.memory_bytes) for s in mig.mig_slices] == [
        ("1g.10gb", 14, 9728 << 20)
    ] * 2
    assert (mig.memory_bytes, mig.sm_count) == (81920 << 20, None)
    assert vgpu.virtualization == "vgpu"
    assert {(gpu.peak_tflops, gpu.peak_bandwidth_gbs) for gpu in (mig, vgpu)} == {(None, None)}
    assert len(scan(A100_MIG, CUDA_VISIBLE_DEVICES="MIG-0103").machine.devices) == 1


def test_unified_memory_is_null_not_zero(scan):
    (gpu,) = scan(GB10, STANDIN_CUDA="0").machine.devices
    assert (gpu.memory_bytes, gpu.unified_memory, gpu.peak_bandwidth_gbs) == (None, True, 273)
    assert gpu.peak_tflops == {"fp32": 29.7}


@pytest.mark.parametrize("fault", ["memory:4", "memory:crash", "memory:hang", "cuda:crash"])
def test_a_fault_costs_only_its_own_fact(scan, fault):
    (gpu,) = scan(H100, STANDIN_FAULT=fault, JIDO_TOOL_TIMEOUT=2).machine.devices
    assert (gpu.memory_bytes is None) == fault.startswith("memory")
    assert (gpu.name, gpu.nvlink_active_links) == ("NVIDIA H100 80GB HBM3", 17)


@pytest.mark.parametrize(
    ("fault", "code"),
    [
        ("init:9", "driver_not_loaded"),
        ("init:18", "driver_library_mismatch"),
        ("init:crash", "tool_failed"),
    ],
)
def test_failed_missing_and_empty_stay_apart(scan, fault, code):
    failed = scan(H100, STANDIN_FAULT=fault)
    assert (failed.machine.devices, failed.environment.tools["nvml"].state) == ([], "failed")
    assert code in codes(failed)
    assert failed.environment.tools["nvidia-smi"].state == "missing"
    assert scan().environment.tools["nvml"].state == "no_device"


def test_a_lost_gpu_and_a_broken_cuda_are_findings(scan):
    lost = scan(H100, RTX_4080, STANDIN_FAULT="second:15")
    assert len(lost.machine.devices) == 1
    assert "gpu_lost" in codes(lost)
    assert "cuda_failed" in codes(scan(H100, STANDIN_FAULT="cuda:802"))


@pytest.mark.parametrize("fault", ["init:crash", "name:999"])
def test_nvidia_smi_is_the_fallback(scan, folder, fault):
    install_tool(folder, "nvidia-smi", TOOLS / "nvidia-smi.xml")
    found = scan(H100, STANDIN_FAULT=fault)
    (gpu,) = found.machine.devices
    assert (gpu.name, gpu.sm_count, gpu.power_limit_w) == ("NVIDIA H100 80GB HBM3", 132, 700)
    assert found.machine.fingerprint == scan(H100).machine.fingerprint


def test_a_recording_replays_to_the_same_map_without_serials(scan, folder):
    tools = {"nvidia-smi": "nvidia-smi.xml", "amd-smi": "amd-smi.json", "rocminfo": "rocminfo.txt"}
    for name, file in {**tools, "sycl-ls": "sycl-ls.txt"}.items():
        install_tool(folder, name, TOOLS / file)
    live = scan(H100, STANDIN_FAULT="name:crash", STANDIN_CUDA="0", record="saved")
    assert [gpu.id for gpu in live.machine.devices] == ["cuda:0", "rocm:0", "xpu:0", "xpu:1"]
    assert jido.scan(replay="saved") == live
    everything = "".join(
        f.read_text() for f in (folder / "saved").rglob("*") if f.is_file()
    ).lower()
    for secret in ("1650000000042", "77000000042", "feed0000", "someone"):
        assert secret not in everything
