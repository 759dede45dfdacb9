import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jido.analysis import search
from jido.analysis.health.node_checks import Node, ecc, inventory, is_model, links
from jido.analysis.opening import open_result
from jido.analysis.rates import bus_factor
from jido.analysis.scoring.profiles import named_profile, profile_from
from jido.analysis.scoring.score import NO_HARDWARE, grade_of, score
from jido.errors import JidoError, UsageError
from jido.hardware.findings import device_findings
from jido.qualify.bench import blank_case
from jido.qualify.job import parse_expectation
from jido.report.scorecard import floored
from jido.schema.device import Device, GpuState
from jido.schema.qualification import Checkup, Qualification
from jido.schema.result import Metric
from tests.support.made_up import result
from tests.support.ornn_reports import ornn_report

HEALTHY = {
    "copy": 2981,
    "matmul_max_bf16": 794.5,
    "matmul_max_fp8_e4m3": 1402.6,
    "matmul_max_fp8_e5m2": 1300,
}


def measured(benchmark, device, figure):
    case = blank_case(benchmark, benchmark, device)
    if isinstance(figure, str):
        case.status, case.reason = ("unsupported" if " " in figure else figure), figure
    else:
        case.metrics = [Metric(name="bandwidth", value=figure, unit="GB/s", higher_is_better=True)]
    return case


def node(*gpus, ar=473.1):
    devices = [f"cuda:{n}" for n in range(len(gpus))]
    cases = [
        measured(name, device, figure)
        for device, own in zip(devices, gpus, strict=True)
        for name, figure in {**HEALTHY, **own}.items()
        if figure is not None
    ]
    made = result(*cases, *[measured("all_reduce_large", None, ar)] * (len(gpus) > 1))
    made.qualification = Qualification(devices=devices)
    return made


def scored(made, profile="h100-sxm"):
    return score(made, named_profile(profile, len(made.qualification.devices)))


@pytest.mark.parametrize(
    ("i", "t", "grade"),
    [
        (90, 90, "Premium"),
        (100, 80, "Premium"),
        (90, 89.999, "Standard"),
        (200, 79.999, "Standard"),
        (70, 70, "Standard"),
        (80, 60, "Standard"),
        (70, 69.999, "Below"),
        (200, 59.999, "Below"),
        (0, 0, "Below"),
        (100, None, "incomplete"),
    ],
)
def test_every_grade_boundary(i, t, grade):
    assert grade_of(i, t) == grade_of(t, i) == grade


def test_a_score_is_never_rounded_up_to_a_boundary():
    assert [floored(value) for value in (89.99, 90.0, 0.1 * 3 * 300)] == ["89.9", "90.0", "90.0"]


def test_the_formulas_take_each_gpu_then_the_minimum():
    slow_memory = {"copy": 2039.5 * 0.8, "matmul_max_fp8_e4m3": 1782.6, "matmul_max_bf16": 891.3}
    slow_fp8 = {"copy": 2039.5, "matmul_max_fp8_e4m3": 1, "matmul_max_fp8_e5m2": 1782.6 * 0.9}
    scores = scored(
        node(slow_memory, {**slow_fp8, "matmul_max_bf16": 891.3 / 2}, ar=148.32), "ornn-0.2"
    )
    assert [gpu.ornn_i for gpu in scores.per_gpu] == pytest.approx([89, 95.5])
    assert (scores.ornn_i, scores.ornn_t, scores.composite) == pytest.approx((89, 72.5, 80.75))


@pytest.mark.parametrize(
    ("gpus", "gbs", "approximate"),
    [(2, 363.3, True), (3, 363.3, True), (4, 363.3, False), (6, 435.6, False), (16, 473.1, True)],
)
def test_the_all_reduce_reference_follows_the_gpu_count(gpus, gbs, approximate):
    scores = scored(node(*[{}] * gpus, ar=gbs))
    assert scores.ornn_t == pytest.approx(100)
    assert any("approximate" in note for note in scores.notes) == approximate


@given(
    st.integers(0, 7),
    st.sampled_from(list(HEALTHY)),
    st.sampled_from([None, "crashed", "timeout", "out_of_memory", "incorrect"]),
)
def test_no_gpu_drops_out_of_the_minimum(gpu, benchmark, fault):
    fast = {name: 3 * figure for name, figure in HEALTHY.items()}
    gpus = [{**fast, benchmark: fault} if n == gpu else fast for n in range(8)]
    assert scored(node(*gpus)).grade == ("Below" if fault == "incorrect" else "incomplete")


def test_a_pytorch_without_fp8_is_missing_evidence_not_missing_hardware():
    for reason, grade in ((NO_HARDWARE, "Below"), ("no such kernel", "incomplete")):
        gpu = dict.fromkeys(["matmul_max_fp8_e4m3", "matmul_max_fp8_e5m2"], reason)
        assert scored(node(gpu)).grade == grade


def test_a_reference_scores_100_against_itself_even_without_fp8():
    a100 = {
        "copy": 1700,
        **dict.fromkeys(["matmul_max_fp8_e4m3", "matmul_max_fp8_e5m2"], NO_HARDWARE),
    }
    good = node(a100, {**a100, "copy": 1650})
    scores = score(good, profile_from(good, good.qualification.devices))
    assert (scores.ornn_i, scores.ornn_t) == pytest.approx((100, 100))
    with pytest.raises(UsageError, match="lacks bw"):
        profile_from(node({"copy": None}), ["cuda:0"])
    with pytest.raises(UsageError, match="CPU"):
        profile_from(good, ["cpu"])


def test_bus_factors():
    names = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "broadcast", "send_recv")
    assert [bus_factor(name, 8) for name in names] == [1.75, 0.875, 0.875, 0.875, 1, 1]


@pytest.mark.parametrize(
    ("typed", "name", "count", "matches"),
    [
        ("8xH100", "NVIDIA H100 80GB HBM3", 8, True),
        (" 8 X h100 sxm ", "NVIDIA H100 80GB HBM3", 8, True),
        ("8xH100-SXM", "NVIDIA H100 PCIe", 8, False),
        ("4*A100 80GB", "NVIDIA A100-SXM4-40GB", 4, False),
        ("4xA100-SXM", "NVIDIA A100-SXM4-40GB", 4, True),
        ("A10", "NVIDIA A100-SXM4-40GB", None, False),
        ("1xH200", "NVIDIA GH200 480GB", 1, False),
        ("2xRTX4090", "NVIDIA GeForce RTX 4090", 2, True),
        ("4090", "NVIDIA GeForce RTX 4090", None, True),
        ("8 MI300X", "AMD Instinct MI300X", 8, True),
        ("L40", "NVIDIA L40S", None, False),
    ],
)
def test_expectations(typed, name, count, matches):
    expect = parse_expectation(typed)
    assert (expect.count, is_model(Device(vendor="nvidia", name=name), expect.model)) == (
        count,
        matches,
    )


@pytest.mark.parametrize("typed", ["", "0xH100", "x", "8x;rm", "-1"])
def test_bad_expectations_are_refused(typed):
    with pytest.raises(UsageError, match="as in 8xH100"):
        parse_expectation(typed)


@given(st.tuples(*[st.sampled_from(range(256, 2049, 256))] * 3))
def test_the_search_climbs_to_a_summit_with_a_tenth_of_the_shapes(summit):
    def rate(shape):
        return 1 - sum(abs(a - b) for a, b in zip(shape, summit, strict=True)) / 20_000

    tried = search.explore(range(256, 2049, 256), [], 51, rate)
    assert len(tried) == 51
    assert rate(search.leaders(tried, 1)[0]) >= 0.97


def test_a_small_shape_close_to_the_fastest_is_among_the_leaders():
    large, larger, small, tiny = ((side,) * 3 for side in (8192, 9216, 2048, 1024))
    tried = {large: 830, larger: 829, small: 819, tiny: 700}
    assert search.leaders(tried, 3) == [large, small, larger]
    assert search.leaders({}, 3) == []


def test_seeds_fill_every_sm():
    m, _, n = search.full_waves(range(1024, 20481, 256), 132)[0]
    assert (m // 128) * (n // 256) % 132 == 0


def test_an_ornn_report_opens(cli, folder):
    (folder / "o.json").write_text(json.dumps(ornn_report()))
    shown = " ".join(cli("report", "o.json").stdout.split())
    assert "2 x NVIDIA H100 80GB HBM3, from ornn-bench" in shown
    assert "[ PREMIUM ] health: warn" in shown
    assert "4096x1024x2048" in shown
    again = json.loads(cli("report", "o.json", "--json", "--profile", "H100-SXM").stdout)
    assert again["qualification"]["scores"]["components"]["bw"] == pytest.approx(2039.5 / 2981)


@pytest.mark.parametrize("item", [{"error": "CUDA error"}, {"best": {"tflops": 0.0}}, "junk", None])
def test_an_ornn_items_error_or_zero_outranks_its_sections_status(folder, item):
    (folder / "o.json").write_text(json.dumps(ornn_report(gpu_1={"bf16": item})))
    scores = open_result("o.json").qualification.scores
    assert (scores.grade, scores.ornn_t) == ("incomplete", None)
    assert "itself says: Ornn-I 100.0, Ornn-T 100.0, Premium" in scores.notes[-1]


def test_a_damaged_ornn_report_names_the_place(folder):
    (folder / "o.json").write_text(json.dumps({**ornn_report(), "created_at": "soon"}))
    with pytest.raises(JidoError, match="damaged at its date"):
        open_result("o.json")


@pytest.mark.parametrize(("width", "watts", "errors", "faults"), [(8, 400, 2, 3), (16, 700, 0, 0)])
def test_a_scan_and_a_qualification_see_the_same_faults(width, watts, errors, faults):
    gpu = Device(id="cuda:0", vendor="nvidia", pcie_width=width, pcie_max_width=16)
    gpu.power_limit_w, gpu.default_power_limit_w, gpu.ecc_uncorrected_errors = watts, 700, errors
    state = GpuState(answers=True, pcie_width=width, ecc={"uncorrected_volatile": errors})
    checked = Node([gpu], Qualification(devices=[gpu.id], before=Checkup(gpus={gpu.id: state})))
    qualified = [each for check in (links, inventory, ecc) for each in check(checked)]
    scanned = list(device_findings([gpu]))
    codes = [each.code for each in scanned]
    assert codes == ["narrow_pcie_link", "power_capped", "ecc_errors"][:faults]
    assert [(each.code, each.outcome) for each in qualified] == [
        (code, "warn") for code in ("narrow_link", "power_capped", "old_ecc_errors")[:faults]
    ]
    assert [each.message.replace("cuda:0", "It") for each in scanned] == [
        each.message for each in qualified
    ]
