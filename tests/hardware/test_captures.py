"""Real output of vendor tools, and published peaks. They belong to others, and are kept outside."""

import json
import re

import pytest

import jido
from jido.hardware import peaks
from jido.hardware.formats import pci, values
from jido.hardware.inspect import inspect_file
from jido.schema.device import Device
from tests.support.machines import mirror
from tests.support.rigs import SHARED, needs_shared

pytestmark = needs_shared

HEADERLESS = ("csv_930m", "csv_gb10", "csv_jetson", "csv_laptop")


def captures(*patterns):
    found = [path for pattern in patterns for path in sorted(SHARED.glob(f"captures/{pattern}"))]
    paths = [path for path in found if not path.name.endswith(".expected.json")]
    return pytest.mark.parametrize("path", paths, ids=lambda path: path.stem)


def expected_of(path):
    return json.loads(path.with_suffix(".expected.json").read_text())["expected"]


def mib(size):
    return size and size / 2**20


def facts_of(found, device):
    now = {each.name: each.value for each in found.measurements if each.device == device.id}
    modes = {"none": "None", "passthrough": "Pass-Through", "vgpu": "VGPU"}
    return {
        "name": device.name,
        "pci_bus_id": device.pci_address,
        "pci_device_id": device.pci_id and f"0x{device.pci_id[5:]}",
        "memory_total_mib": mib(device.memory_bytes),
        "memory_total_bytes": device.memory_bytes,
        "memory_used_mib": now.get("memory_used"),
        "memory_bus_width_bits": device.memory_bus_bits,
        **dict.fromkeys(["compute_capability", "gfx"], device.compute_capability),
        "compute_units": device.sm_count,
        **dict.fromkeys(["max_sm_clock_mhz", "max_sys_clock_mhz"], device.max_clock_mhz),
        "max_mem_clock_mhz": device.memory_clock_mhz,
        "max_pcie_width": device.pcie_max_width,
        "max_bandwidth_gb_s": device.peak_bandwidth_gbs
        if device.peak_bandwidth_source == "tool"
        else None,
        "power_limit_w": device.power_limit_w,
        "power_draw_w": now.get("power_draw"),
        "utilization_gpu_pct": now.get("utilization"),
        "temperature_edge_c": now.get("temperature"),
        "virtualization_mode": modes.get(device.virtualization),
        "mig_mode": {True: "Enabled", False: "Disabled"}.get(device.mig_enabled),
        "mig_device_memory_mib": [mib(part.memory_bytes) for part in device.mig_slices],
    }


@captures("nvidia-smi/xml_*", "nvidia-smi/csv_*", "nvidia-smi/query_*", "amd-smi/*", "rocm-smi/*")
def test_inventories(path):
    if path.name.startswith(HEADERLESS):
        with pytest.raises(jido.JidoError, match="without a header"):
            inspect_file(str(path))[0]
        return
    found, expected = inspect_file(str(path))[0], expected_of(path)
    assert found.tool == path.parent.name
    assert len(found.devices) == expected["device_count"]
    for device, wanted in zip(found.devices, expected["devices"], strict=True):
        wanted = {k: v for k, v in wanted.items() if k not in ("index", "partition_id")}  # noqa: PLW2901
        if wanted.get("pci_bus_id"):
            wanted["pci_bus_id"] = wanted["pci_bus_id"][-12:].lower()
        facts = facts_of(found, device)
        assert {key: facts[key] for key in wanted} == wanted
        for key in ("driver_version", "cuda_version"):
            assert getattr(device, key) == expected.get(key, getattr(device, key))
        if device.virtualization == "vgpu" or device.mig_enabled:
            assert device.peak_tflops is None


@captures("nvidia-smi/error_*", "nvidia-smi/topo_*error*")
def test_errors(path):
    found, expected = inspect_file(str(path))[0], expected_of(path)
    (finding,) = found.findings
    assert (found.devices, finding.code) == ([], expected["error"])
    assert expected.get("pci_bus_id", "") in finding.message
    assert found.versions.get("nvml") == expected.get("nvml_library_version")
    assert "driver" not in found.versions


@captures("nvidia-smi/version_*")
def test_versions(path):
    expected = {name.removesuffix("_version"): value for name, value in expected_of(path).items()}
    assert inspect_file(str(path))[0].versions == expected


@captures("nvidia-smi/list_*")
def test_mig_list(path):
    (gpu,), expected = inspect_file(str(path))[0].devices, expected_of(path)
    assert [gpu.name] == expected["names"]
    assert [part.profile for part in gpu.mig_slices] == expected["mig_profiles"]


@captures("nvidia-smi/nvlink_*")
def test_nvlink(path):
    gpus, expected = inspect_file(str(path))[0].devices, expected_of(path)
    assert [gpu.nvlink_active_links for gpu in gpus] == expected["active_links"]
    assert {gpu.nvlink_link_gbs for gpu in gpus} == {expected.get("link_gb_s")}


@captures("nvidia-smi/topo_[4h]*", "nvidia-smi/topo_windows_610*")
def test_topology(path):
    found, expected = inspect_file(str(path))[0], expected_of(path)
    assert [gpu.cpu_affinity for gpu in found.devices] == expected["cpu_affinity"]
    assert [gpu.numa_node for gpu in found.devices] == expected["numa_affinity"]
    assert found.nics == expected.get("nics", {})
    kinds = {kind for gpu in found.devices for peer, kind in gpu.links.items() if "GPU" in peer}
    assert kinds == {*expected.get("links", {}).values(), expected.get("all_gpu_pairs")} - {None}


@captures("rocminfo/*")
def test_rocminfo(path):
    devices, expected = inspect_file(str(path))[0].devices, expected_of(path)
    assert sum(device.kind == "npu" for device in devices) == expected["npu_count"]
    got = [
        [d.compute_capability, d.name, d.sm_count, d.max_clock_mhz, mib(d.memory_bytes)]
        for d in devices
        if d.kind == "gpu"
    ]
    keys = ("name", "marketing_name", "compute_units", "max_clock_mhz", "first_pool_mib")
    assert got == [[a[key] for key in keys] for a in expected["agents"] if a["type"] == "GPU"]


@captures("sycl-ls/*")
def test_sycl(path):
    devices, expected = inspect_file(str(path))[0].devices, expected_of(path)
    assert [device.name for device in devices] == expected.get("intel_gpu_names", [])
    assert all(device.driver_version == expected["level_zero_driver"] for device in devices)


@captures("cpuinfo/*")
def test_cpuinfo(path, folder):
    expected = expected_of(path)
    cpu = jido.scan(replay=mirror(folder, {"proc/cpuinfo": path.read_text()})).machine.cpu
    assert cpu == inspect_file(str(path))[0].cpu
    assert cpu.usable_cores == expected["processor_entries"]
    assert set(expected.get("flags_present", [])) <= set(cpu.flags)
    assert not set(expected.get("flags_absent", [])) & set(cpu.flags)
    if "cpu_parts" in expected:
        assert {core.part[5:]: core.logical_cores for core in cpu.core_types} == expected[
            "cpu_parts"
        ]
        assert "Arm part" not in cpu.model
    else:
        assert (cpu.model, cpu.physical_cores) == (
            expected["model_name"],
            expected.get("cores_per_socket"),
        )
        assert cpu.logical_cores == expected.get("threads_per_socket", cpu.usable_cores)
        hybrid = [("performance", 8), ("efficiency", 8)] if "alder" in path.name else []
        assert [(core.name, core.physical_cores) for core in cpu.core_types] == hybrid


@captures("macos/*")
def test_macos(path):
    found, expected = inspect_file(str(path))[0], expected_of(path)
    assert found.cpu.model == expected.get("model_name", expected.get("chip"))
    assert found.cpu.logical_cores == expected.get("logical_cpus", expected.get("cpu_cores"))
    assert mib(found.memory_bytes) == expected["memory_total_mib"]
    cores = {f"{core.name}_cores": core.physical_cores for core in found.cpu.core_types}
    assert cores == {key: expected[key] for key in ("performance_cores", "efficiency_cores")}
    for feature, present in expected.get("features", {}).items():
        assert (feature[5:].lower() in found.cpu.flags) == present
    gpus = [(expected["gpu_cores"], None)] if "gpu_cores" in expected else []
    assert [(gpu.sm_count, gpu.memory_bytes) for gpu in found.devices] == gpus


ON_THE_BUS = {
    "nn_a100x8_nvswitch": [("gpu", "10de:20b2")] * 8,
    "nn_coral_dual": [("npu", "1ac1:089a")] * 2,
    "nn_gaudi2x8": [("npu", "1da3:1020")] * 8,
    "nnk_amd_xdna2": [("npu", "1022:17f0")],
    "plain_ascend910x8": [("npu", "19e5:d801")] * 8,
    "vmm_meteor_lake_npu": [("gpu", "8086:7dd5"), ("npu", "8086:7d1d"), ("gpu", "10de:28b9")],
    "vmm_rpi5_hailo8": [("npu", "1e60:2864")],
    "vvv_alveo_u50": [("fpga", "10ee:5020")],
}


@captures("lspci/*")
def test_lspci_ids_as_a_sysfs_tree(path, folder):
    text = path.read_text()
    bus = [
        (f.address, f"{f.vendor_id}:{f.device_id}", f.class_code, f.driver)
        for f in pci.lspci_functions(text)
    ]
    # Two captures name the vendor and print no number for it.
    for slot, vendor, device in re.findall(
        r"(?m)^(\S+) Processing accelerators: (\w+).* Device (\w+)", text
    ):
        vendor_id = {"Huawei": "19e5", "Xilinx": "10ee"}[vendor]
        bus.append((values.pci_address(slot), f"{vendor_id}:{device}", "1200", None))
    devices = jido.scan(replay=mirror(folder, bus=bus)).machine.devices
    assert [(device.kind, device.pci_id) for device in devices] == ON_THE_BUS[path.stem]


def datasheets():
    path = SHARED / "facts/gpu-datasheets.json"
    rows = json.loads(path.read_text())["gpus"] if path.exists() else []
    return pytest.mark.parametrize("row", rows, ids=lambda row: row["id"])


def device_of(row):
    return Device(
        vendor=row["vendor"],
        name=row["driver_name"],
        compute_capability=row["arch"],
        sm_count=row["sm_or_cu_count"] // row["devices_per_package"],
        rated_clock_mhz=row["runtime_clock_mhz"] or row["boost_mhz"],
        max_clock_mhz=row["nvml_max_sm_mhz"],
        memory_clock_mhz=row["nvml_max_mem_mhz"] or row["runtime_mem_mhz"],
        memory_bus_bits=row["bus_width_bits"] // row["devices_per_package"],
        unified_memory=row["id"] == "gb10",
    )


def published(row, name):
    return pytest.approx(row[name] / row["devices_per_package"], rel=0.03)


@datasheets()
def test_peaks_are_within_3_percent_of_every_published_figure(row):
    device = device_of(row)
    peaks.add_peaks([device])
    for dtype in ("fp32", "tf32", "fp16", "bf16", "fp8_e4m3"):
        short = dtype.partition("_")[0]
        if row[f"{short}_tflops"]:
            assert device.peak_tflops[dtype] == published(row, f"{short}_tflops")
        elif short in row["no_matrix_unit_for"]:
            assert dtype not in device.peak_tflops
    if row["bandwidth_gbs"]:
        assert device.peak_bandwidth_gbs == published(row, "bandwidth_gbs")


@datasheets()
def test_the_formula_is_right_wherever_it_answers(row):
    rates = peaks.formula_tflops(device_of(row))
    assert "fp32" in rates
    figures = {f"{dtype}_tflops": rate for dtype, rate in rates.items()}
    figures["bandwidth_gbs"] = peaks.formula_bandwidth_gbs(device_of(row))
    for name, figure in figures.items():
        if figure and row[name]:
            assert figure == published(row, name)
