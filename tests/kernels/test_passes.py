"""How a run spends its time."""

import pytest

import jido
from jido.config.options import make_settings
from jido.config.problems import make_tasks
from jido.harness.session import execute
from jido.kernels import budget, case_run, ceilings
from jido.kernels.job import _breadth_first, make_job
from tests.support.faulty_kernels import kernel

pytestmark = pytest.mark.slow

SHAPES = "32x32x32,48x48x48,64x64x64"


def test_each_cases_rounds_are_spread_over_the_whole_run(monkeypatch):
    blocks, time_block = [], case_run.CaseRun.time_block

    def noting(run, *sizes):
        blocks.append((run.process, run.task.problem.shape_text))
        return time_block(run, *sizes)

    monkeypatch.setattr(case_run.CaseRun, "time_block", noting)
    options = {"dtype": "fp32", "backend": "numpy", "processes": 2, "threads": 1}
    result = jido.run(shape=SHAPES, save=False, **options)
    assert [process for process, _ in blocks] == sorted(process for process, _ in blocks)
    second_pass = [shape for process, shape in blocks if process == 1]
    assert second_pass[:3] == SHAPES.split(",")
    for case in result.results:
        assert {each.process for each in case.timing.rounds} == {0, 1}
        assert "partly_measured" not in [each.code for each in case.warnings]


def test_rounds_go_on_after_the_ceilings_are_read_again(monkeypatch):
    monkeypatch.setattr(ceilings, "_RECHECK_EVERY_S", 0.0)
    options = {"dtype": "fp32", "backend": "numpy", "processes": 2, "threads": 1}
    result = jido.run(shape=SHAPES, save=False, **options)
    assert [{each.process for each in case.timing.rounds} for case in result.results] == [
        {0, 1}
    ] * 3


def test_an_interruption_between_passes_keeps_what_was_measured(folder):
    def interrupt(progress):
        if progress.doing == "pass 2":
            raise KeyboardInterrupt

    job = make_job({"shape": SHAPES, "dtype": "fp32", "backend": "numpy", "processes": 2})
    try:
        execute(job, "a.json", interrupt)
    except KeyboardInterrupt:
        half = jido.load("a.json")
    assert (half.complete, len(half.results)) == (False, 3)
    assert all("partly_measured" in [w.code for w in case.warnings] for case in half.results)


def test_a_crash_costs_one_of_the_cases_that_its_worker_holds():
    options = {"shape": SHAPES, "dtype": "fp32", "backend": "none", "processes": 1, "save": False}
    cases = jido.run(kernel=kernel("dies_late_at_48"), **options).results
    assert [case.status for case in cases] == ["ok", "crashed", "ok"]


def test_an_emulated_dtype_gets_its_smallest_shape_unless_it_is_named(monkeypatch):
    monkeypatch.setattr(budget, "_DEFAULT_S", 2.0)
    cases = jido.run(bench="matmul", backend="numpy", save=False).results
    halves = [case for case in cases if case.dtype == "fp16"]
    assert [case.status for case in halves] == ["ok", "skipped", "skipped"]
    assert "--dtype or --shape" in halves[1].reason
    assert halves[1].forecast_s > halves[0].timing.median_s
    named = jido.run(
        shape="256x256x256,448x448x448", dtype="fp32,fp16", backend="numpy", save=False
    )
    assert [case.status for case in named.results] == ["ok"] * 4


def test_a_small_budget_goes_round_the_operations_first():
    tasks = _breadth_first(make_tasks(make_settings({}), 1))
    problems = [task.problem for task in tasks]
    assert [each.op.name for each in problems] == ["matmul", "attention", "conv2d", "mlp"] * 9
    assert {each.dtype for each in problems[:12]} == {"fp32"}
    assert all(each.shape_text == each.op.shapes[0] for each in problems[:4])
