"""A node's InfiniBand and RoCE ports, in a scan, in a run's health and in pasted output."""

import struct

import pytest

import jido
from jido.analysis.health import node_checks
from jido.analysis.health.other_logs import judge_any
from jido.hardware.checkup import take_checkup
from jido.hardware.inspect import inspect_text
from jido.hardware.network import acs_bridges
from jido.hardware.recording import RecordingHost, Replay
from jido.hardware.scan import scan_host
from jido.network_faults import ERROR_COUNTERS
from jido.report import markdown
from jido.report.documents import run
from jido.schema.qualification import Checkup, Qualification
from jido.schema.result import Result
from tests.support.machines import codes, mirror
from tests.support.serving import stand_in_node
from tests.support.standin_node import StandinNode

UP = {
    "state": "4: ACTIVE",
    "phys_state": "5: LinkUp",
    "rate": "400 Gb/sec (4X NDR)",
    "link_layer": "InfiniBand",
    **{f"counters/{name}": 0 for name in ERROR_COUNTERS},
}
DOWN = {"state": "1: DOWN", "phys_state": "2: Polling", "rate": "10 Gb/sec (4X SDR)"}
SLOW = {"rate": "100 Gb/sec (1X NDR)"}
GPU = "sys/bus/pci/devices/0000:1b:00.0"


def tree(folder, ports, files=(), name="mlx5_{}", facts=()):
    own = {
        f"sys/class/infiniband/{name.format(n)}/ports/1/{file}": text
        for n, port in enumerate(ports)
        for file, text in (UP | port).items()
    }
    bus = [("0000:1b:00.0", "10de:2330", "0302", "nvidia")]
    return mirror(folder, own | dict(files), bus, facts=facts)


def scanned(*given, **named):
    return jido.scan(replay=tree(*given, **named))


def faults(scan):
    return [code for code in codes(scan) if code != "no_runtime"]


@pytest.mark.parametrize(
    ("ports", "expected"),
    [
        ([], []),
        ([DOWN], []),
        ([{}, DOWN], []),
        ([{}, DOWN] * 4, []),
        ([{}] * 8 + [SLOW, DOWN], []),
        ([{}] * 10 + [DOWN] * 2, []),
        ([{"counters/symbol_error": 15}] * 8, []),
        ([{}] * 7 + [DOWN], ["port_down"]),
        ([{}] * 7 + [SLOW], ["slow_port"]),
        ([{}, DOWN | {"counters/link_downed": 1}], ["port_down"]),
        ([DOWN | {"counters/link_downed": 1}] * 8, ["port_down"] * 8),
        ([{}] * 2 + [SLOW] * 6, ["slow_port"] * 6),
        ([{}, SLOW] * 4, ["slow_port"] * 4),
        ([{"state": "2: INIT"}], ["port_down"]),
    ],
)
def test_ports(folder, ports, expected):
    assert faults(scanned(folder, ports)) == expected


def test_a_whole_fabric_without_links_is_not_passed(folder):
    assert "network ports" in scanned(folder, [DOWN] * 8).environment.not_checked


def test_the_set_up(folder):
    unknown = scanned(folder / "a", [{}])
    assert {"GPUDirect RDMA", "ACS"} <= set(unknown.environment.not_checked)
    files, facts = {f"{GPU}/iommu_group/type": "DMA-FQ"}, {"acs_bridges": 2}
    closed = files | {"sys/module/nvidia/taint": "POE"}
    bare = scanned(folder / "b", [{}], closed, facts=facts)
    assert faults(bare) == ["no_gpudirect", "iommu_translates", "acs_on"]
    guest = closed | {"proc/cpuinfo": "processor: 0\nflags: hypervisor"}
    guest["sys/module/nvidia_peermem/initstate"] = "live"
    assert faults(scanned(folder / "c", [{}], guest, facts=facts)) == []


def test_a_qualification_names_the_set_up_that_it_could_not_read(folder):
    node = Result.model_validate(stand_in_node())
    node.environment.not_checked = scanned(folder, [{}]).environment.not_checked
    said = "could not be read: GPUDirect RDMA, ACS."
    assert said in markdown.render(run.document(node))


@pytest.mark.parametrize(
    ("control", "size", "count"), [(0x1D, 4096, 1), (0, 4096, 0), (1, 64, None)]
)
def test_acs(folder, control, size, count):
    switch = folder / "pci0000:00/0000:00:01.0/0000:01:00.0"
    (switch / "0000:02:00.0").mkdir(parents=True)
    (folder / "0000:02:00.0").symlink_to(switch / "0000:02:00.0")
    config = bytes(256) + struct.pack("<8H", 1, 0x1081, 0, 0, 0xD, 1, 0x1F, control)
    (switch / "config").write_bytes(config.ljust(4096, b"\0")[:size])
    assert acs_bridges(folder, ["0000:02:00.0"]) == count


def test_a_recording_replays_without_guids(folder):
    source = Replay(tree(folder / "a", [{}] * 7 + [DOWN], name="ibx0c42a10300a1b2c{}"))
    recorder = RecordingHost(source, folder / "b")
    found = scan_host(recorder)
    recorder.save()
    assert jido.scan(replay=folder / "b").machine.network == found.machine.network
    saved = [f"{x} {x.is_file() and x.read_text()}" for x in (folder / "b").rglob("*")]
    assert "0c42a1" not in "".join(saved) + found.model_dump_json()


@pytest.mark.parametrize(
    ("later", "expected"),
    [
        ({}, []),
        ({"counters/symbol_error": 3}, [("port_errors", "warn")]),
        ({"counters/link_downed": 1}, [("port_dropped", "fail")]),
        (SLOW, [("slow_port", "warn")]),
        ({f"counters/{name}": "N/A" for name in ERROR_COUNTERS}, [("not_checked", "not_checked")]),
    ],
)
def test_what_changes_during_a_run(folder, later, expected):
    before, after = (
        Checkup(network=scanned(folder / name, [port, DOWN]).machine.network)
        for name, port in (("a", {}), ("b", later))
    )
    node = node_checks.Node([], Qualification(devices=[], before=before, after=after))
    found = [*node_checks.network(node), *node_checks.same_ports(node)]
    assert [(each.code, each.outcome) for each in found] == expected


def test_ibstat():
    block = "CA 'mlx5_{}'\n\tCA type: MT4129\n\tPort 1:\n\t\tState: {}\n\t\tRate: 400\n"
    states = ["Active"] * 7 + ["Down"]
    (fault,) = inspect_text("".join(map(block.format, range(8), states))).findings
    assert fault.message.startswith("Port mlx5_7:1 is down, while 7 ports")


@pytest.mark.parametrize(
    ("unit", "size", "rate", "code"),
    [
        ("Gb", 8388608, 391.2, "normal"),
        ("MB", 65536, 46500.1, "normal"),
        ("Gb", 8388608, 250.0, "below_normal"),
        ("Gb", 8388608, 196.8, "not_judged"),
        ("Gb", 64, 3.38, "not_judged"),
    ],
)
def test_ib_write_bw(unit, size, rate, code):
    text = (
        "   RDMA_Write BW Test\n Dual-port : OFF\t\tDevice         : mlx5_0\n"
        f" #bytes  #iterations  BW peak[{unit}/sec]  BW average[{unit}/sec]  MsgRate[Mpps]\n"
        f" {size}    5000     0.00     {rate} \t\t   0.002933\n"
    )
    assert [each.code for each in judge_any(inspect_text(text))] == [code]


@pytest.mark.parametrize(("count", "code"), [(3, "link_errors"), (-1, "not_checked")])
def test_nvlink_recoveries_come_from_the_field(folder, libraries, monkeypatch, count, code):
    standin = StandinNode(folder, libraries, monkeypatch).build(1)
    gpus = jido.scan().machine.devices
    before = take_checkup(gpus)
    standin.note("recoveries", 0, count)
    run = Qualification(devices=[], before=before, after=take_checkup(gpus))
    found = node_checks.same_links(node_checks.Node(gpus, run))
    assert [each.code for each in found if "NVLinks" in each.message] == [code]


@pytest.mark.parametrize(("model", "name"), [(207, "emeraldrapids"), (106, "icelake"), (1, None)])
def test_the_model_number_names_the_architecture(folder, model, name):
    files = {"proc/cpuinfo": f"processor: 0\ncpu family: 6\nmodel: {model}\nflags: avx2"}
    found = jido.scan(replay=mirror(folder, files, facts={"microarchitecture": "icelake"}))
    assert found.machine.cpu.microarchitecture == name
