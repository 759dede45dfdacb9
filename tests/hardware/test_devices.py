"""Tools and the bus together: each device once, and the right findings."""

import json
import platform

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jido
from jido.hardware.scan import fingerprint
from jido.hardware.scrub import Scrubber
from jido.schema.device import Device
from jido.schema.machine import Cpu, Machine
from tests.support.machines import TOOLS, codes, install_tool, mirror

AMD_SMI = "amd-smi static --asic --bus --vram --driver --json"
ROCM_SMI = (
    "rocm-smi --showid --showproductname --showbus --showmeminfo vram --showdriverversion --json"
)
MI300X = ("0000:26:00.0", "1002:74a1", "1200", "amdgpu")
H100 = ("0000:1b:00.0", "10de:2330", "0302", "nvidia")
NVIDIA_SMI = {"nvidia-smi -q -x": TOOLS / "nvidia-smi.xml"}


def replay(folder, **parts):
    return jido.scan(replay=mirror(folder, **parts))


@pytest.mark.parametrize(
    "commands",
    [
        {AMD_SMI: TOOLS / "amd-smi.json"},
        {ROCM_SMI: TOOLS / "rocm-smi.json"},
        {"rocminfo": TOOLS / "rocminfo.txt"},
        {AMD_SMI: "[", ROCM_SMI: TOOLS / "rocm-smi.json", "rocminfo": TOOLS / "rocminfo.txt"},
    ],
)
def test_any_one_amd_tool_is_enough(folder, commands):
    (gpu,) = replay(folder, bus=[MI300X], commands=commands).machine.devices
    assert (gpu.id, gpu.name, gpu.pci_address) == ("rocm:0", "AMD Instinct MI300X", MI300X[0])
    assert (gpu.sm_count, gpu.memory_bytes, gpu.kernel_driver) == (304, 196592 << 20, "amdgpu")
    assert (gpu.peak_tflops["fp8_e4m3"], gpu.peak_bandwidth_gbs) == (2614.9, 5300)


def test_a_partition_is_not_credited_with_the_whole_card(folder):
    partition = (TOOLS / "rocminfo.txt").read_text().replace("304", "38")
    commands = {AMD_SMI: TOOLS / "amd-smi.json", "rocminfo": partition}
    (gpu,) = replay(folder, commands=commands).machine.devices
    assert (gpu.sm_count, gpu.peak_tflops) == (38, None)


def test_intel_gpus_are_placed_on_the_bus_without_indices(folder):
    bus = [
        ("0000:00:02.0", "8086:4682", "0300", "i915"),
        ("0000:03:00.0", "8086:e20b", "0300", "xe"),
    ]
    backwards = "\n".join(reversed((TOOLS / "sycl-ls.txt").read_text().splitlines()))
    devices = replay(folder, bus=bus, commands={"sycl-ls": backwards}).machine.devices
    assert {gpu.pci_address: gpu.name for gpu in devices} == {
        "0000:00:02.0": "Intel(R) UHD Graphics 730",
        "0000:03:00.0": "Intel(R) Arc(TM) B580 Graphics",
    }


@pytest.mark.parametrize(
    ("addresses", "names"),
    [
        (["03:00.0"], ["Graphics"]),
        (["00:02.0"], ["Arc(TM) B390 GPU"]),
        (["00:02.0", "03:00.0"], ["Graphics", "Graphics"]),
    ],
)
def test_intel_names_that_say_nothing_of_the_place(folder, addresses, names):
    bus = [(f"0000:{slot}", f"8086:e2{n}0", "0300", "xe") for n, slot in enumerate(addresses)]
    lines = "".join(
        f"[level_zero:gpu][level_zero:0] L0, Intel(R) {name} 1.3 [1]\n" for name in names
    )
    devices = replay(folder, bus=bus, commands={"sycl-ls": lines}).machine.devices
    assert [device.state for device in devices] == ["ready"] * len(names)


def test_partitions_are_known_by_their_shared_slot(folder):
    card = json.loads((TOOLS / "rocm-smi.json").read_text())["card0"]
    cards = {f"card{n}": {**card, "PCI Bus": f"0000:26:00.{n}"} for n in range(3)}
    other = ("0000:46:00.0", *MI300X[1:])
    found = replay(folder, bus=[MI300X, other], commands={ROCM_SMI: json.dumps(cards)})
    assert [(gpu.partition, gpu.peak_tflops) for gpu in found.machine.devices] == [(True, None)] * 3
    assert (len(found.machine.hidden_devices), codes(found)) == (1, ["slice", "not_listed"])


def test_memory_blocks_tell_close_sizes_apart():
    def installed(gib):
        machine = Machine(fingerprint="", cpu=Cpu(usable_cores=1), installed_memory_bytes=gib << 30)
        return fingerprint(machine, [])

    assert installed(64) == installed(66), "an address hole adds a block"
    assert len(set(map(installed, (64, 72, 80, 576, 640)))) == 5


def test_a_tool_that_prints_the_host_name_does_not_leave_it_in_a_recording(cli, folder):
    install_tool(folder, "sycl-ls", f"echo cannot reach {platform.node()}; exit 1")
    cli("info", "--record=saved", env={"PATH": str(folder)})
    assert (folder / "saved/commands/sycl-ls.txt").read_text().strip() == "cannot reach removed"


def test_two_tiles_are_one_card(folder):
    line = "[level_zero:gpu][level_zero:0] Level-Zero, Intel(R) Data Center GPU Max 1550 1.3 [1]\n"
    bus = [("0000:29:00.0", "8086:0bd5", "0380", "i915")]
    assert len(replay(folder, bus=bus, commands={"sycl-ls": line * 2}).machine.devices) == 1


def test_the_bus_alone(folder):
    bus = [
        (*H100[:3], "nouveau"),
        ("0000:1b:00.1", "10de:22ba", "0403", None),  # Its audio function.
        ("0000:02:00.0", "1a03:2000", "0300", "ast"),  # A server's management display.
        ("0000:03:00.0", "1d0f:ec20", "0200", "ena"),
        ("0000:04:00.0", "1d0f:7264", "0880", "neuron-driver"),
        ("0000:05:00.0", "10ee:5074", "0200", None),  # An Alveo network card.
        ("0000:06:00.0", "10ee:500c", "1200", "xclmgmt"),
        ("0000:06:00.1", "10ee:500d", "1200", "xocl"),
        ("0000:00:08.0", "8086:7e4c", "0880", None),  # Intel's GNA is no NPU.
        MI300X,
    ]
    found = replay(folder, bus=bus)
    assert [(d.id, d.vendor, d.name, d.state) for d in found.machine.devices] == [
        ("npu:0", "aws", "AWS Neuron Inferentia2", "ready"),
        ("fpga:0", "xilinx", "Alveo U280", "ready"),
        ("gpu:0", "nvidia", None, "no_driver"),
        ("gpu:1", "amd", None, "driver_only"),
    ]
    assert codes(found) == ["no_driver", "no_runtime"]


def test_a_container_with_one_of_two_gpus_is_the_same_machine(folder):
    bus = [H100, ("0001:1b:00.0", *H100[1:])]
    inside = replay(folder / "a", bus=bus, commands=NVIDIA_SMI).machine
    assert [gpu.pci_address for gpu in inside.devices] == ["0000:1b:00.0"]
    assert [gpu.pci_address for gpu in inside.hidden_devices] == ["0001:1b:00.0"]
    without_driver = replay(folder / "b", bus=[(*gpu[:3], None) for gpu in bus]).machine
    assert inside.fingerprint == without_driver.fingerprint


def test_a_mac(folder):
    commands = {
        "sysctl hw machdep.cpu": TOOLS / "sysctl.txt",
        "system_profiler SPDisplaysDataType": TOOLS / "system_profiler.txt",
    }
    parts = {"files": {"proc/cpuinfo": ""}, "commands": commands, "facts": {"system": "Darwin"}}
    machine = replay(folder, **parts).machine
    assert (machine.cpu.model, machine.cpu.flags) == ("Apple M1", ["neon", "asimd"])
    (gpu,) = machine.devices
    assert (gpu.id, gpu.sm_count, gpu.unified_memory, gpu.memory_bytes) == (
        "metal:0",
        7,
        True,
        None,
    )


def test_windows_needs_only_psutil_and_the_tools(folder):
    facts = {"logical_cores": 16, "physical_cores": 8, "cpu": "AMD64", "memory_bytes": 1 << 34}
    machine = replay(folder, files={"proc/cpuinfo": ""}, facts=facts, commands=NVIDIA_SMI).machine
    assert (machine.cpu.usable_cores, machine.memory_bytes, len(machine.devices)) == (
        16,
        1 << 34,
        1,
    )


@pytest.mark.parametrize(
    ("build", "expected"),
    [
        ("cpu", ["cpu_only_pytorch"]),
        ("cuda 12.8", []),
        ("cuda 13.0", ["driver_too_old"]),
        ("rocm 6.4", ["wrong_pytorch_build"]),
    ],
)
def test_pytorchs_build_against_the_gpu(folder, build, expected):
    facts = {"backends": {"pytorch": {"available": True, "build": build}}}
    assert codes(replay(folder, commands=NVIDIA_SMI, facts=facts)) == expected


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"scaling_governor": "powersave"}, ["power_saving_governor"]),
        ({"scaling_governor": "powersave", "energy_performance_preference": "performance"}, []),
        ({"scaling_governor": "schedutil"}, []),
    ],
)
def test_governors(folder, files, expected):
    files = {f"sys/devices/system/cpu/cpu0/cpufreq/{name}": text for name, text in files.items()}
    assert codes(replay(folder, files=files)) == expected


def test_tools_that_hang_fail_or_find_nothing(cli, folder):
    install_tool(folder, "nvidia-smi", f"/bin/sleep 600 & echo $! > {folder}/pid; wait")
    install_tool(folder, "amd-smi", "kill -SEGV $$")
    install_tool(folder, "rocm-smi", "echo 'ERROR: amdgpu not found in modules' >&2")
    install_tool(folder, "sycl-ls", "true")
    done = cli("info", "--json", env={"PATH": str(folder), "JIDO_TOOL_TIMEOUT": "1.5"})
    tools = json.loads(done.stdout)["environment"]["tools"]
    states = [tools[name]["state"] for name in ("nvidia-smi", "amd-smi", "rocm-smi", "sycl-ls")]
    assert states == ["failed", "failed", "failed", "no_device"]
    assert "JIDO_TOOL_TIMEOUT" in tools["nvidia-smi"]["reason"]
    assert "Segmentation fault" in tools["amd-smi"]["reason"]
    sleeper = int((folder / "pid").read_text())
    assert not psutil.pid_exists(sleeper) or psutil.Process(sleeper).status() == "zombie"


@pytest.mark.slow
def test_record_and_replay_of_this_machine(cli, folder):
    assert (
        cli("info", "--json", "--record=saved").stdout
        == cli("info", "--json", "--replay=saved").stdout
    )
    assert "not an empty folder" in cli("info", "--record=saved", code=2).stderr
    assert "not a folder" in cli("info", "--replay=absent", code=1).stderr
    for text in ("{", '{"facts": {"backends": 3}}'):
        (folder / "saved/recording.json").write_text(text)
        assert "Record it again" in cli("info", "--replay=saved", code=1).stderr
    (folder / "empty").mkdir()
    assert "unknown" in cli("info", "--replay=empty").stdout


def test_cgroup_names_leave_a_recording_consistently():
    cgroups = "3:cpu,cpuacct:/slurm/uid_7/cpu\n0::/user-7.slice/a1b2"
    scrubber = Scrubber(cgroups)
    assert (
        scrubber.text("/proc/self/cgroup", cgroups)
        == "3:cpu,cpuacct:/group1/group2/group3\n0::/group4/group5"
    )
    assert scrubber.path("/sys/fs/cgroup/cpu/slurm/cpu.max") == "/sys/fs/cgroup/cpu/group1/cpu.max"
    assert scrubber.path("/sys/fs/cgroup/user-7.slice/cpu.max") == "/sys/fs/cgroup/group4/cpu.max"
    assert "42" not in scrubber.text("", (TOOLS / "system_profiler.txt").read_text())


@pytest.mark.slow
def test_check_runs_every_backend_and_reports_a_broken_one(cli, folder):
    (folder / "site").mkdir()
    (folder / "site/jax.py").write_text("raise ImportError('no jaxlib')")
    done = cli("info", "--check", "--json", env={"PYTHONPATH": str(folder / "site")}, code=2)
    backends = json.loads(done.stdout)["environment"]["backends"]
    for name in ("numpy", "pytorch", "onnxruntime", "openvino"):
        assert backends[name]["devices"]["cpu"] == "ok"
    assert (backends["jax"]["available"], backends["jax"]["reason"]) == (
        False,
        "ImportError: no jaxlib",
    )


GIB = 1 << 30
FITTED = st.sampled_from([2, 4, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 1024, 2048])
GPUS = st.lists(st.sampled_from(["10de:2330", "10de:2684", "1002:74a1"]), max_size=4)


def print_of(gib, ids, hidden=0, model="CPU", cores=8, **changing):
    devices = [Device(vendor=pci_id[:4], pci_id=pci_id, **changing) for pci_id in ids]
    cpu = Cpu(model=model, physical_cores=cores, usable_cores=1 + hidden, flags=list(changing))
    machine = Machine(fingerprint="", cpu=cpu, memory_bytes=int(gib * GIB))
    machine.devices, machine.hidden_devices = devices[hidden:], devices[:hidden]
    return fingerprint(machine, [])


@given(FITTED, st.floats(0.92, 1.01), GPUS, st.integers(0, 4), st.text(max_size=5), st.randoms())
def test_the_fingerprint_survives(gib, reported, ids, hidden, text, random):
    changing = {"name": text, "driver_version": text, "uuid": text, "memory_bytes": hidden}
    shuffled = random.sample(ids, len(ids))
    assert print_of(gib * reported, shuffled, hidden, **changing) == print_of(gib, ids)


@given(FITTED, FITTED, GPUS, GPUS)
def test_the_fingerprint_changes_with_the_hardware(gib, other_gib, ids, other_ids):
    same = gib == other_gib and sorted(ids) == sorted(other_ids)
    assert (print_of(gib * 0.97, ids) == print_of(other_gib * 0.97, other_ids)) == same
    assert (
        len({print_of(gib, ids), print_of(gib, ids, model="B"), print_of(gib, ids, cores=9)}) == 3
    )
