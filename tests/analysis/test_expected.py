"""What is expected of copies, matmuls and collectives, and that real results raise no alarm."""

import gzip
import importlib.util
import sys
from statistics import median

import pytest

from jido import tables
from jido.analysis import expected, expected_times, rates
from jido.analysis.health.node_checks import Node
from jido.analysis.health.normal import judge
from jido.analysis.health.performance_checks import slow_figures
from jido.gpu_faults import narrow_link
from jido.hardware.formats.nvidia_query import note_sharing
from jido.hardware.inspect import inspect_text
from jido.hardware.peaks import add_peaks
from jido.report import terminal
from jido.report.documents import cases
from jido.schema.device import Device
from jido.schema.result import Result
from tests.support.rigs import DATA, MEASUREMENTS, ROOT, needs_shared

QUALIFICATION = DATA / "qualify-v1-standin.json.gz"
H100 = "NVIDIA H100 80GB HBM3"


@pytest.fixture(scope="module")
def fitting():
    spec = importlib.util.spec_from_file_location("fit", ROOT / "benchmarks" / "fit_expected.py")
    sys.modules["fit"] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    yield module
    del sys.modules["fit"]


def gpu(name, **facts):
    device = Device(id="cuda:0", vendor="nvidia", name=name, **facts)
    note_sharing(device)
    add_peaks([device])
    return device


def verdict(text):
    (finding,) = judge(inspect_text(text))
    return finding.code, finding.message


def copy_log(name, gbs, test="host_to_device_memcpy_ce"):
    head = f"Device 0: {name}\nDevice 1: {name}\n" if name else ""
    rows = f"0 1\n0 N/A {gbs:.2f}\n1 {gbs:.2f} N/A" if "read" in test else f"0\n0 {gbs:.2f}"
    return f"{head}Running {test}.\nGPU(column) bandwidth (GB/s)\n{rows}"


def nccl_log(name, op, ranks, size, seconds):
    algbw = size / seconds / 1e9
    half = f"{seconds * 1e6:.2f} {algbw:.2f} {algbw * rates.bus_factor(op, ranks):.2f} 0"
    lines = [f"# Collective test starting: {op.replace('all_to_all', 'alltoall')}_perf"]
    lines += ["# nThread 1 nGpus 1"]
    lines += [f"# Rank {r} Pid 1 on a device {r} [0x00] {name}" for r in range(ranks)]
    return "\n".join([*lines, f"{size} 1 half sum -1 {half} {half}"])


@pytest.mark.parametrize(
    ("name", "gbs", "code", "words"),
    [
        ("NVIDIA A10G", 13.2, "normal", "rate of PCIe 3.0 x16 or PCIe 4.0 x8."),
        ("NVIDIA A10G", 6.3, "below_normal", "rate of PCIe 3.0 x8 or PCIe 4.0 x4."),
        ("NVIDIA A10G", 50, "implausible", "32 GB/s"),
        ("Tesla T4", 6.3, "normal", "rate of PCIe 3.0 x8."),
        ("GRID T4-4Q", 3.1, "below_normal", "ask the provider"),
        ("NVIDIA A16-2Q", 6.4, "normal", "on PCIe 4.0 x4"),
        ("NVIDIA Z1", 26, "normal", "does not know this card's own link"),
        ("NVIDIA Z1", 1.5, "below_normal", "slowest links"),
        (None, 1.5, "below_normal", "slowest links"),
        ("NVIDIA GH200 480GB", 400, "not_judged", "no figure"),
        ("NVIDIA GB10", 59, "not_judged", "no figure"),
    ],
)
def test_host_copies_are_judged_by_the_link(name, gbs, code, words):
    found, message = verdict(copy_log(name, gbs))
    assert found == code
    assert words in message
    assert "reseat" not in message


def test_only_bare_metal_must_fill_the_link_that_its_driver_reports():
    link = {"pcie_max_generation": 4, "pcie_max_width": 16, "pcie_width": 16}
    for virtualization, outcome in (("none", "warn"), ("passthrough", "pass"), (None, "pass")):
        normal = expected.host_range(gpu("NVIDIA Z1", virtualization=virtualization, **link))
        assert [normal.outcome(gbs) for gbs in (6.3, 12.3, 24)] == ["warn", outcome, "pass"]


@pytest.mark.parametrize(
    ("name", "test", "gbs", "code"),
    [
        ("NVIDIA L4-6Q", "device_local_copy", 26, "normal"),
        ("NVIDIA L4-24Q", "device_local_copy", 26, "below_normal"),
        ("NVIDIA Z1-6Q", "device_local_copy", 26, "not_judged"),
        ("NVIDIA L4", "device_to_device_memcpy_read_ce", 10, "normal"),
        ("NVIDIA L4", "device_to_device_memcpy_read_ce", 2, "not_judged"),
        ("Tesla V100-SXM2-16GB", "device_to_device_memcpy_read_ce", 10, "not_judged"),
        ("NVIDIA B300 SXM6 AC", "device_to_device_memcpy_read_ce", 50, "not_judged"),
    ],
)
def test_slices_and_pairs_without_a_switch(name, test, gbs, code):
    assert verdict(copy_log(name, gbs, test))[0] == code


def test_an_excerpt_is_named_by_its_sum():
    text = copy_log(None, 26.3, "device_to_device_memcpy_read_ce").partition("\n")[2]
    found = inspect_text(f"...\n{text}\nSUM device_to_device_memcpy_read_ce 52.60")
    assert {(m.name, m.value) for m in found.measurements} == {
        ("device_to_device_memcpy_read_ce", 26.3)
    }
    assert not found.findings


@pytest.mark.parametrize(
    ("name", "dtype", "shape"),
    [
        (H100, "fp32", (4096, 4096, 4096)),
        (H100, "bf16", (4096, 4097, 4096)),
        (H100, "bf16", (4096, 4096, 64)),
        ("NVIDIA L4", "bf16", (4096, 4096, 4096)),
        ("Tesla T4", "fp16", (4096, 4096, 4096)),
        ("NVIDIA A40-8Q", "bf16", (4096, 4096, 4096)),
        ("NVIDIA Z1", "bf16", (4096, 4096, 4096)),
    ],
)
def test_what_is_unlike_the_measurements_has_no_expected_time(name, dtype, shape):
    assert expected_times.matmul(gpu(name), dtype, shape) is None


@pytest.mark.parametrize(
    ("name", "op", "ranks", "size", "seconds", "code"),
    [
        (H100, "all_gather", 8, 1 << 28, 0.75e-3, "normal"),
        (H100, "all_gather", 8, 1 << 28, 1.5e-3, "below_normal"),
        (H100, "all_gather", 8, 1 << 28, 0.3e-3, "implausible"),
        (H100, "all_gather", 6, 1 << 28, 0.75e-3, "normal"),
        (H100, "all_reduce", 2, 1 << 28, 2.5e-3, "normal"),
        (H100, "all_reduce", 2, 1 << 28, 12e-3, "below_normal"),
        (H100, "all_reduce", 8, 1 << 20, 1e-3, "not_judged"),
        ("NVIDIA L40S", "all_reduce", 8, 1 << 28, 0.3, "not_judged"),
    ],
)
def test_collectives_are_judged_by_size_and_count(name, op, ranks, size, seconds, code):
    assert verdict(nccl_log(name, op, ranks, size, seconds))[0] == code


def node_with(benchmark, seconds, **changes):
    """The stored qualification, as if H100s had run one benchmark of it in that time."""
    result = Result.model_validate_json(gzip.decompress(QUALIFICATION.read_bytes()))
    result.machine.devices = [
        gpu(H100).model_copy(update={"id": each.id}) for each in result.machine.devices
    ]
    case = next(each for each in result.results if each.params.get("benchmark") == benchmark)
    case = case.model_copy(update={**changes, "emulated": False})
    case.timing.median_s = seconds
    case.tflops, case.metrics = rates.tflops_of(case, seconds), rates.metrics_of(case, seconds)
    result.results = [case]
    return result


MATMUL = {"shape": "8192x8192x8192", "dtype": "bf16"}
GATHER = {"params": {"benchmark": "all_gather", "bytes": 1 << 28, "ranks": 8}}


@pytest.mark.parametrize(
    ("benchmark", "changes", "seconds", "low"),
    [
        ("matmul_medium", MATMUL, 1.6e-3, False),
        ("matmul_medium", MATMUL, 6e-3, True),
        ("all_gather", GATHER, 0.8e-3, False),
        ("all_gather", GATHER, 1.6e-3, True),
    ],
)
def test_health_and_the_table_of_cases_use_the_expected_time(benchmark, changes, seconds, low):
    result = node_with(benchmark, seconds, **changes)
    findings = [each.message for each in slow_figures(result, Node.of(result))]
    assert ["at that size" in message for message in findings] == ([True] if low else [])
    lines = terminal.render_sections(
        list(cases.sections(result, [], tails=False, brief=False)), 160
    )
    shown = "\n".join(line.plain for line in lines)
    assert "expected" in shown
    assert ("s !" in shown) == low


@needs_shared
def test_nine_in_ten_rented_gpus_have_a_peak(fitting):
    rows = fitting.read(MEASUREMENTS, "cloud-machines")
    whole = [each for row in rows if row["gpu"] and (each := gpu(row["gpu"])).is_whole]
    known = [each for each in whole if each.peak_tflops and each.peak_bandwidth_gbs]
    assert len(known) >= 0.9 * len(whole) > 0


@needs_shared
def test_real_copies_are_judged_and_raise_no_alarm(fitting):
    logs = [text for _, text in fitting.nvbandwidth_logs(MEASUREMENTS)]
    codes = [{each.code for each in judge(inspect_text(text))} for text in logs]
    assert not {"below_normal", "implausible"} & set().union(*codes)
    assert codes.count({"normal"}) >= 0.8 * len(logs) > 0


@needs_shared
def test_real_matmuls_raise_no_alarm(fitting):
    errors = []
    for row in (row for row in fitting.matmuls(MEASUREMENTS) if row.work):
        time = expected_times.matmul(row.device, row.dtype, row.shape)
        assert row.work[0] / 1.15 < row.seconds <= time.slowest_s, row
        if row.dtype == "bf16":
            errors.append(abs(time.seconds / row.seconds - 1))
    assert median(errors) < 0.15


@needs_shared
def test_real_collectives_raise_no_alarm(fitting):
    for row in fitting.collectives(MEASUREMENTS):
        log = nccl_log(row.device.name, row.op, row.ranks, row.size, row.seconds)
        judged = row.curve[0] and row.size >= expected_times.LINK_FILLING_BYTES
        assert verdict(log)[0] == ("normal" if judged else "not_judged"), row


@needs_shared
def test_the_constants_are_those_that_the_script_fits(fitting):
    assert tables.parse_toml(fitting.as_toml(MEASUREMENTS)) == tables.load("expected")


@pytest.mark.parametrize(("mode", "told"), [("none", True), ("passthrough", False), (None, False)])
def test_a_tenant_is_not_told_to_reseat_a_card(mode, told):
    gpu = Device(vendor="nvidia", pcie_max_width=16, virtualization=mode)
    assert ("reseat" in narrow_link(gpu, 8)) == told
