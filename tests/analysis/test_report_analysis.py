"""What reports work out: filters, sweeps, ceilings, machines, histories and finding files."""

import logging
import os

import pytest

from jido.analysis.comparison.compare import compare_results
from jido.analysis.comparison.history import histories
from jido.analysis.comparison.machines import rank_machines
from jido.analysis.filters import Filter
from jido.analysis.opening import open_paths
from jido.analysis.roofline import roofline
from jido.analysis.sweeps import sweeps
from jido.errors import JidoError, UsageError
from jido.report import charts, rooflines
from jido.schema import store
from jido.schema.qualification import Qualification, Trace
from jido.schema.result import Metric
from jido.schema.settings import Selection
from tests.support.made_up import case, result, rounds, timing
from tests.support.report_cases import mixed, models, on_day, swept


def places(*results):
    (task,) = rank_machines(results)
    return [(machine, each.row.case.label, each.place) for machine, each in task.items()]


def test_a_machine_counts_with_its_fastest_sound_native_backend():
    other = result(case("other", 1.5e-3), host="two")
    assert places(other, mixed()) == [(1, "quick", "fastest"), (0, "other", "slower")]


@pytest.mark.parametrize(
    ("time_s", "verdict", "expected"),
    [
        (1.005e-3, "same", ["same", "same"]),
        (1.04e-3, "inconclusive", ["inconclusive", "inconclusive"]),
        (1.3e-3, "slower", ["fastest", "slower"]),
    ],
)
def test_machines_are_apart_only_where_compare_says_so(time_s, verdict, expected):
    a, b = result(case()), result(case(time_s=time_s, seed=1))
    assert compare_results(a, b, 0.05).cases[0].verdict == verdict
    assert [place for *_, place in places(a, b)] == expected


@pytest.mark.parametrize(
    "other",
    [
        case(time_s=1e-5, emulated=True),
        case(timing=timing(rounds(1e-5), method="device_events")),
        case(timing=None),
        case(status="timeout"),
    ],
)
def test_nobody_wins_against_what_cannot_be_ranked(other):
    assert {place for *_, place in places(result(case()), result(other, host="two"))} == {None}


def test_a_node_is_as_fast_as_its_weakest_device():
    def node(host, *times):
        params = {"benchmark": "matmul_large"}
        cases = [case(time_s=t, device=f"cuda:{n}", params=params) for n, t in enumerate(times)]
        return result(*cases, host=host)

    (task,) = rank_machines([node("a", 1e-3, 4e-3), node("b", 2e-3, 2e-3)])
    assert [(machine, each.place) for machine, each in task.items()] == [
        (1, "fastest"),
        (0, "slower"),
    ]
    assert task[0].row.case.device == "cuda:1"


def test_a_history_is_by_host_in_order_of_time_against_the_last_with_those_cases():
    first, unrelated = on_day(1, case()), on_day(2, case(shape="9x9x9"))
    last, twin = on_day(3, case(time_s=2e-3)), on_day(4, case(), host="two")
    own, other = histories([last, twin, first, unrelated, first.model_copy()])
    assert [visit.result.run_id for visit in own] == ["day-1", "day-2", "day-3"]
    assert (own[1].earlier, own[2].earlier.run_id) == (None, "day-1")
    assert [visit.result for visit in other] == [twin]


def test_ceilings_are_sound_native_measurements():
    def gbs(name, value):
        return [Metric(name=name, value=value, unit="GB/s", higher_is_better=True)]

    cached = case("cached", 4e-3, metrics=gbs("operand_bandwidth", 9000))
    winograd = case("winograd", 1e-4, "1x8x8x8x8x3", op="conv2d")
    cases = [*mixed().results, cached, winograd]
    found = roofline(cases, cases, None)
    assert (found.tflops["fp32"].case.label, found.bandwidth_gbs) == ("quick", None)
    assert "wrong" not in [each.label for each, _ in found.points]
    assert found.points[0][1] == pytest.approx(2 * 8**3 / (3 * 8 * 8 * 4))

    copy = case(op="copy", params={"benchmark": "copy"}, metrics=gbs("bandwidth", 40))
    copy.tflops = None
    elsewhere = copy.model_copy(update={"device": "cuda:0", "metrics": gbs("bandwidth", 3000)})
    (plot,) = rooflines.of_result(result(*cases), [*cases, copy, elsewhere])
    assert "memory 40.0 GB/s" in plot.caption
    assert plot.y.label == "GFLOPS"
    assert plot.series[0].points[1][:2] == pytest.approx((25, 1000))


def test_a_curve_breaks_where_a_case_failed():
    made = swept()
    made.results[2].status = "incorrect"
    (plot,) = charts.sweep_curves(made)
    assert plot.title == "matmul Mx256x256 fp32, by m"
    assert [(point.x, point.y is None) for point in plot.series[0].points] == [
        (64, False),
        (128, True),
        (256, False),
        (512, False),
    ]


@pytest.mark.parametrize(
    ("axis", "cases"),
    [
        ("batch", [case(), case(params={"batch": 2})]),
        ("threads", [case(threads=1), case(threads=2)]),
        ("size", [case(shape="1x1x1"), case(shape="2x2x2")]),
        ("rows", [case(op="mine", shape="1x64"), case(op="mine", shape="2x64")]),
    ],
)
def test_every_kind_of_axis_is_found(axis, cases):
    (sweep,) = sweeps(result(*cases, selections=[Selection(sweep={axis: [1, 2]})]))
    assert (sweep.axis, [value for value, _ in sweep.points]) == (axis, [1, 2])


def test_models_give_speed_against_size_and_curves_by_prompt_length():
    _, generation = charts.speed_against_size(models())
    assert [series.points[0][:2] for series in generation.series] == [(1, 64), (2, 32)]
    assert {sweep.axis for sweep in sweeps(models())} == {"prompt_tokens"}


def test_a_long_trace_keeps_its_spike():
    heat = [60.0] * 50_000
    heat[31_337] = 95.0
    trace = Trace(device="cuda:0", at_s=list(range(50_000)), temperature_c=heat)
    (plot,) = charts.traces(Qualification(devices=[], traces=[trace]))
    assert len(plot.series[0].points) < 1000
    assert (31_337, 95.0) in [point[:2] for point in plot.series[0].points]


def test_filters_ignore_case_know_spellings_and_refuse_what_is_not_there():
    made = result(case("a"), case("b", dtype="fp16"), case("b", dtype="Q4_K_M"))
    picked = Filter({"dtype": ["Half", "q4_k_m"], "backend": ["B"]}).of(made)
    assert [each.dtype for each in picked.results] == ["fp16", "Q4_K_M"]
    with pytest.raises(UsageError, match="unknown backend 'c'"):
        Filter({"backend": ["a", "c"]}).check([made])
    with pytest.raises(UsageError, match="no case has all of"):
        Filter({"backend": ["a"], "dtype": ["fp16"]}).check([made])


def test_a_folder_passes_over_what_a_named_file_may_not_be(folder, caplog):
    (folder / "deep").mkdir()
    store.save(mixed(), folder / "deep" / "a.json")
    (folder / "torn.json").write_text('{"format": "jido"')
    (folder / "weights.bin").write_bytes(b"GGUF")
    os.mkfifo(folder / "pipe")
    with caplog.at_level(logging.WARNING):
        assert len(open_paths([folder, "deep/a.json"])) == 1
    assert all(name in caplog.text for name in ("torn.json", "weights.bin", "pipe"))
    with pytest.raises(JidoError, match="not valid JSON"):
        open_paths([folder, "torn.json"])
