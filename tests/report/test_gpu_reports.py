"""What reports say of real results of an H100, and of the same runs as CUPTI would time them."""

import csv
import io
import re

import pytest

from jido.analysis.comparison.compare import compare_results
from jido.analysis.figures import figures_of
from jido.analysis.shares import of_binding_limit
from jido.report import charts, markdown, rooflines, spreadsheet, terminal
from jido.report.document import Plots, Table, as_cell
from jido.report.documents import comparison, history, machines, run, summary
from jido.report.html import run_page
from jido.schema.record import Notice
from jido.server import leaderboard
from jido.server.ranking import Place
from tests.support.h100_runs import KERNEL, by_cupti, on_cpu, recorded
from tests.support.report_cases import NASTY

H100 = "NVIDIA H100 80GB HBM3"
SECONDS = {"s": 1, "ms": 1e-3, "µs": 1e-6}


def said(document, width=200):
    return " ".join(" ".join(line.plain for line in terminal.render(document, width)).split())


def rows_of(document, title):
    """Each whole row of that section's table, as cells by column."""
    section = next(each for each in document.sections if each.title.startswith(title))
    table = next(block for block in section.blocks if isinstance(block, Table))
    whole = (row for row in table.rows if len(row) == len(table.header))
    return [dict(zip(table.header, map(as_cell, row), strict=True)) for row in whole]


def seconds(text):
    number, unit = text.split()
    return float(number) * SECONDS[unit]


def csv_rows(result):
    return list(csv.DictReader(io.StringIO(spreadsheet.of_results([result]))))


def test_a_memory_bound_row_has_its_share_of_the_memory():
    result = recorded("rmsnorm")
    assert "2130 GB/s 64%" in said(run.document(result, brief=True))
    assert "2130 GB/s 64%" in said(summary.document(result, "", 80, 24))
    assert [row["limit"].text for row in rows_of(run.document(result), "Cases")] == [
        *("3%", "54%", "64%")
    ]
    last = csv_rows(result)[-1]
    assert float(last["limit_share_pct"]) == pytest.approx(100 * 2130 / 3350, abs=0.2)
    assert float(last["peak_share_pct"]) < 1


def test_a_qualifications_copy_has_a_share_and_a_transfer_has_none():
    result = recorded("qualify-shared-gpu")
    shares = {case.op: of_binding_limit(case, result.machine) for case in result.results}
    assert (round(shares["copy"]), round(shares["matmul"])) == (79, 54)
    assert shares["host_to_device"] is None


@pytest.mark.parametrize("unknown", [{"peak_bandwidth_gbs": None}, {"peak_bandwidth_gbs": 1000}])
def test_a_share_is_blank_where_the_memorys_rate_is_unknown_or_far_exceeded(unknown):
    result = recorded("rmsnorm")
    result.machine.devices[0] = result.machine.devices[0].model_copy(update=unknown)
    assert of_binding_limit(result.results[-1], result.machine) is None


def test_a_gpus_roofline_has_the_gpus_ceilings_or_none():
    result = recorded("rmsnorm")
    (plot,) = rooflines.of_result(result, result.results)
    assert "bf16 989 TFLOPS (the device's peak); memory 3350 GB/s" in plot.caption
    result.machine.devices[0].peak_tflops = result.machine.devices[0].peak_bandwidth_gbs = None
    (plot,) = rooflines.of_result(result, result.results)
    assert [series.name for series in plot.series] == ["rmsnorm"]
    (plot,) = rooflines.of_result(result, recorded("qualify-shared-gpu").results)
    assert "memory 2660 GB/s (the qualification's copy" in plot.caption


@pytest.mark.parametrize("made", [recorded, by_cupti])
def test_each_speedup_follows_from_two_times_that_are_shown(made):
    rows, followed = rows_of(run.document(made()), "Cases"), 0
    own = "device" if "device" in rows[0] else "kernel"
    for row in rows:
        remarks = row[""].note if "" in row else ""
        if row["speed-up"].text == "baseline":
            baseline = row
        elif "round by round" not in remarks:
            time = "call" if "speed-up by call time" in remarks else own
            ratio = seconds(baseline[time].text) / seconds(row[time].text)
            assert float(row["speed-up"].text[:-1]) == pytest.approx(ratio, rel=0.03, abs=0.01)
            followed += 1
    assert followed >= 20


def test_no_backend_is_above_the_fastest_and_each_share_has_its_grounds():
    rows = {row[""].text: row for row in rows_of(run.document(recorded()), "Backend by")}
    cells = [rows["attention fp16"][name] for name in ("triton", "pytorch", "jax")]
    assert [(cell.text, cell.note) for cell in cells] == [
        ("100%", "121 GB/s"),
        ("88%", "107 GB/s"),
        ("50%", "113 µs against 56.1 µs, by call time"),
    ]


def test_a_ratio_of_machines_stands_beside_rates_that_give_it():
    document = machines.document([recorded(), recorded("triton-shared-gpu")], names=["a", "b"])
    (row,) = rows_of(document, "Machine by operation")
    times, rates = (
        [float(re.search(r"[\d.]+", getattr(row[name], part))[0]) for name in "ab"]
        for part in ("text", "note")
    )
    assert times[1] / times[0] == pytest.approx(rates[0] / rates[1], rel=0.02)


def test_no_column_mixes_flops_with_bytes_at_one_shape():
    document = run.document(recorded())
    fp32, _, _, fp16, *_ = rows_of(document, "Cases")
    assert [(row["TFLOPS"].text, row["GB/s"].text) for row in (fp32, fp16)] == [
        ("2.99", "70.0"),
        ("5.27", "61.7"),
    ]
    assert {row["its best"].text.split()[1] for row in rows_of(document, "Fastest")} == {"TFLOPS"}
    assert "GB/s" not in said(summary.document(recorded(), "", 80, 24))
    fp32_and_fp16 = rows_of(machines.document([on_cpu(), by_cupti()]), "Tasks")
    assert {row["rate"].text.split()[1] for row in fp32_and_fp16} == {"GFLOPS"}


def test_an_interrupted_run_does_not_say_that_nothing_is_missing():
    result = recorded()
    assert "not run: **unknown**" in markdown.render(run.document(result))
    result.results[0].status = "skipped"
    assert "not run: **1 or more**" in markdown.render(run.document(result))
    result.complete = True
    assert "not run: **1**" in markdown.render(run.document(result))


def test_one_method_is_said_once_and_a_mix_is_said_to_be_one():
    new, old = (markdown.render(run.document(each)) for each in (by_cupti(), recorded()))
    assert new.count("Kernel time, with a cold cache.") == 1
    assert "timed alike" not in new
    assert "events for pytorch, triton; call time for jax" in old
    assert not re.search(r"device.?_events|wall.?_clock|cupti\+", new + old)
    assert "call time for jax" in next(charts.bars(recorded())).caption


def test_a_call_time_is_not_held_against_a_kernels_expected_time():
    marked = [row["expected"].text for row in rows_of(run.document(recorded()), "Cases")]
    assert "3.24 µs" in marked
    assert not any("!" in text for text in marked)


def test_launching_the_clock_and_the_sustained_rate_are_each_said_once():
    result = by_cupti()
    assert "clock was well below" not in said(run.document(result, brief=True))
    large = next(c for c in result.results if (c.shape, c.dtype) == ("8192x8192x8192", "bf16"))
    large.sustained_s, large.held_clock_mhz = 2 * 8192**3 / 680e12, 1545
    text = said(run.document(result, brief=True), 80)
    assert text.count("Launching is most of the call in 31 of 51 cases.") == 1
    assert "1980 MHz in 1 case: matmul 8192x8192x8192 bf16 pytorch on cuda:0 at 1545 MHz" in text
    assert "1.62 ms 680 TFLOPS" in text
    assert KERNEL not in text


def test_waiting_for_another_process_is_not_called_launching():
    text = said(run.document(recorded("triton-shared-gpu"), brief=True))
    assert "Launching is most" not in text
    assert "call time for some cases of triton" in text


def test_kernels_names_stay_text_in_every_format():
    result = by_cupti()
    result.results[0].kernels = [NASTY, "void k<float, 2>(int*)"]
    assert "<script>alert" not in run_page(result)
    assert "void k&lt;float, 2&gt;(int*)" in run_page(result)
    assert r"void k\<float, 2\>(int\*)" in markdown.render(run.document(result))
    first, second, *_ = csv_rows(result)
    assert first["kernels"].startswith("'=1+1")
    assert (list(second)[-1], second["kernels"]) == ("kernels", KERNEL)
    assert float(second["call_median_s"]) == result.results[1].clock_timing.median_s
    assert list(second).index("limit_share_pct") > list(second).index("n")


def test_old_and_new_runs_are_said_not_to_compare():
    old, new = recorded(), by_cupti()
    text = said(comparison.document(compare_results(old, new, 0.05)))
    assert "51 cases cannot be compared" in text
    assert "B has kernel time, with a cold cache. Measure the baseline again" in text
    assert "lost" not in text
    text = said(machines.document([old, new], names=["old", "new"]))
    assert "old is not ranked at 17 tasks, since it was timed differently" in text


def test_a_history_draws_only_the_newest_method():
    document = history.document([recorded(), by_cupti(), by_cupti(day=2)])
    assert "51 timed differently" in said(document)
    blocks = (block for section in document.sections for block in section.blocks)
    (plot, *_) = next(block.plots for block in blocks if isinstance(block, Plots))
    assert [len(series.points) for series in plot.series] == [2, 2, 2]
    assert "Left out, as timed differently: 3 earlier points." in plot.caption


def test_a_cpu_against_a_gpu_says_that_it_is_by_call_time():
    cpu, gpu = on_cpu(), by_cupti()
    text = said(machines.document([cpu, gpu], names=["cpu", "gpu"]))
    assert "cpu is slower: it takes 40.5x the time of gpu." in text
    assert "In 3 tasks the times and rates are those of whole calls" in text
    text = said(comparison.document(compare_results(cpu, gpu, 0.05)))
    assert "Both are call times, since A ran on cpu and B on cuda:0." in text


def test_a_leaderboard_says_why_it_has_one_figure_twice():
    names = [name for made in (recorded(), by_cupti()) for name in figures_of(made)[H100]]
    run_row = {"machine": "a" * 64, "team": "t", "health": None, "gpu_count": 1, "run_id": "r"}
    place = Place(1, {**run_row, "dated": recorded().created_at}, 700.0)

    def page(figures):
        boards = {name: [place] for name in figures}
        return said(leaderboard.document(boards, leaderboard.View(H100, figures[0]), None)[0])

    assert "each method has a figure of its own" in page(names)
    assert "each method" not in page(names[:2])


def test_a_busy_host_is_not_called_launching():
    result = by_cupti()
    for case in result.results:
        case.warnings.append(Notice(code="call_time_contended", message="The host was busy."))
    assert "Launching is most" not in said(run.document(result, brief=True))


@pytest.mark.parametrize(("most", "charts_of_matmul"), [(24, 1), (6, 3)])
def test_the_speed_up_charts_have_every_task(monkeypatch, most, charts_of_matmul):
    monkeypatch.setattr(charts, "_MAX_ROWS", most)
    plots = list(charts.speedups(recorded()))
    own = [plot for plot in plots if plot.title.startswith("matmul")]
    assert (len(own), len({row for plot in own for row in plot.rows})) == (charts_of_matmul, 15)
    assert plots[1].title.startswith("attention")
