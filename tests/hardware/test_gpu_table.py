"""The table of GPUs, its matcher, the ceilings, and the runbook's table."""

import re

import pytest

from jido import tables
from jido.analysis import expected, gpu_limits, rates
from jido.analysis.health.normal import judge
from jido.analysis.runbook import BENCHMARKS, BY_NAME, CROSS_CHECKS, benchmark_named
from jido.analysis.scoring.score import SCORED
from jido.dtypes import DTYPES
from jido.hardware.peaks import add_peaks
from jido.schema.device import Device
from jido.schema.inspection import Inspection, Measurement
from jido.schema.machine import Cpu, Machine
from jido.schema.result import Case, Metric

ROWS = tables.load("gpus")["gpus"]
DATA_SHEET = {"architecture", "units", "bandwidth_gbs", "source"}
# A wrong count of units would make every such GPU a slice, so none is guessed.
UNPUBLISHED = {
    "B300": {"units"},
    "GB200": {"units"},
    "GB300": {"units"},
    "Intel(R) Arc(TM) Pro B60 Graphics": {"units", "architecture"},
}
OTHER_KEYS = {"tflops", "boost", "doubled", "also_called", "healthy", "all_reduce", "nvlinks"}
OTHER_KEYS |= {"pcie_generation", "pcie_lanes", "vgpu_memory_gb", "burst", "nearest"}


def gpu(name, **facts):
    device = Device(id="cuda:0", vendor="nvidia", name=name, **facts)
    add_peaks([device])
    return device


def a_name_for(key):
    required = re.sub(r"\([\w ]+\)\?|\(\?![\w ]+\)|\.\*", "", key)
    return re.sub(r"\(([\w -]+)\|[\w-]+\)", r"\1", required).replace("\\", "")


@pytest.mark.parametrize("key", ROWS)
def test_a_row_is_whole_and_no_other_claims_its_name(key):
    row, name = ROWS[key], a_name_for(key)
    assert [each for each in ROWS if re.fullmatch(each, name, re.IGNORECASE)] == [key]
    assert set(row) <= DATA_SHEET | OTHER_KEYS | {"shapes", "fp8_shapes"}
    assert DATA_SHEET - set(row) == UNPUBLISHED.get(name, set())
    peaks, healthy = row.get("tflops", {}), row.get("healthy", {})
    assert set(row.get("doubled", ())) <= set(peaks) <= {each.family for each in DTYPES.values()}
    assert set(healthy) <= {"bf16", "fp8", "load", "train", "copy", "peer", "one_link"}
    assert all(healthy[dtype] < peaks[dtype] for dtype in healthy.keys() & peaks.keys())
    assert healthy.get("load", 0) <= healthy.get("bf16", 0)
    assert healthy.get("copy", 0) < gpu_limits.ceiling_gbs(gpu(name))
    if peaks:
        assert ("boost" in row) == bool(tables.gpu(name).get("high_max_clock"))


def test_names_match_whole_in_any_case_and_without_the_vendor():
    assert tables.gpu("NVIDIA L40S") == tables.gpu("l40s") == ROWS["L40S"]
    assert tables.gpu("NVIDIA L40") == {**ROWS["L40"], "matrix_scale": 0.5}
    assert tables.gpu("AMD Instinct MI300X VF")["units"] == 304
    for name in ("NVIDIA L4-6Q", "NVIDIA H200 X", "Tesla V100-SXM2-32GB-LS", "", None):
        assert not tables.gpu(name)


@pytest.mark.parametrize(
    "facts", [{"mig_enabled": True}, {"virtualization": "vgpu"}, {"sm_count": 60}]
)
def test_a_slice_has_no_peak_or_range_but_its_whole_gpus_ceiling(facts):
    whole, part = gpu("NVIDIA H200"), gpu("NVIDIA H200", **facts)
    assert (whole.is_whole, part.is_whole) == (True, False)
    assert (part.peak_tflops, expected.copy_range(part)) == (None, None)
    assert gpu_limits.ceiling_tflops(part, "bf16") == gpu_limits.ceiling_tflops(whole, "bf16")


def refused(device, **figure):
    fields = {"op": "matmul", "backend": "pytorch", "shape": None, "dtype": None, "params": {}}
    case = Case(case_id="a", device=device.id, status="ok", **{**fields, **figure})
    machine = Machine(fingerprint="", cpu=Cpu(usable_cores=1), devices=[device])
    return rates.beyond_hardware(case, machine) is not None


def implausible(device, tool, name, value, **facts):
    figure = Measurement(name=name, value=value, unit="", device=device.id, shape="8192x8192x8192")
    found = Inspection(tool=tool, devices=[device], measurements=[figure], facts=facts)
    return [each.code for each in judge(found)] == ["implausible"]


@pytest.mark.parametrize(
    ("name", "dtype", "ceiling"),
    [
        ("NVIDIA L40S", "bf16", 416.4),
        ("NVIDIA L40S", "fp16", 416.4),
        ("NVIDIA H100 80GB HBM3", "fp8_e5m2", 2275.7),
        ("AMD Instinct MI300X", "bf16", 1503.5),
        ("AMD Instinct MI210", "fp32", 69.4),
        ("NVIDIA GeForce RTX 4090", "bf16", 214.8),
        ("NVIDIA GeForce RTX 4090", "fp16", 429.5),
        ("NVIDIA GeForce RTX 5090", "fp8_e4m3", 1089.4),
        ("NVIDIA RTX PRO 6000 Blackwell Workstation Edition", "fp16", 654.9),
    ],
)
def test_a_case_and_a_log_meet_the_same_ceiling(name, dtype, ceiling):
    device = gpu(name)
    for tflops, beyond in ((ceiling - 0.1, False), (ceiling + 0.1, True)):
        assert refused(device, dtype=dtype, tflops=tflops) == beyond
        assert implausible(device, "mamf-finder", "median", tflops, dtype=dtype) == beyond


@pytest.mark.parametrize(
    ("name", "ceiling"), [("NVIDIA L40S", 881.3), ("NVIDIA GeForce RTX 4090", 1260)]
)
def test_so_do_copies(name, ceiling):
    device = gpu(name)
    for gbs, beyond in ((ceiling - 0.1, False), (ceiling + 0.1, True)):
        metric = Metric(name="bandwidth", value=gbs, unit="GB/s", higher_is_better=True)
        assert refused(device, op="copy", metrics=[metric]) == beyond
        assert implausible(device, "nvbandwidth", "device_local_copy", gbs / 2) == beyond


def test_a_claimed_peak_counts_only_for_a_gpu_that_the_table_lacks():
    claims = {"vendor": "nvidia", "peak_tflops": {"bf16": 4000}, "peak_bandwidth_gbs": 4000}
    known, unknown = Device(name="NVIDIA L40S", **claims), Device(name="NVIDIA Z1", **claims)
    assert gpu_limits.ceiling_tflops(known, "bf16") < 420
    assert gpu_limits.ceiling_gbs(known) < 890
    assert gpu_limits.ceiling_tflops(unknown, "bf16") == 10_000
    assert gpu_limits.ceiling_gbs(unknown) == 5000


def test_benchmarks_carry_their_ranges_and_terms():
    assert len(BY_NAME) == len(BENCHMARKS) + len(CROSS_CHECKS)
    assert SCORED == {
        "bw": ["copy"],
        "fp8": ["matmul_max_fp8_e4m3", "matmul_max_fp8_e5m2"],
        "bf16": ["matmul_max_bf16"],
        "ar": ["all_reduce_large"],
    }
    h100 = gpu("NVIDIA H100 80GB HBM3")
    assert BY_NAME["copy"].expected_range(h100, 8).fail_below == 0.75 * 2981
    assert BY_NAME["all_reduce_large"].expected_range(h100, 4).warn_below == 0.88 * 363.3
    assert benchmark_named("of_a_later_version").expected_range(h100, 8) is None
