"""Which times compare: on real results of an H100, by events and as CUPTI would time them."""

import random

import pytest

from jido.analysis import expected_times, methods, undisturbed
from jido.analysis.comparison.compare import compare_results, timed_differently
from jido.analysis.comparison.gate import stored_gate
from jido.analysis.comparison.history import departures
from jido.analysis.comparison.machines import gap_between, rank_machines
from jido.analysis.comparison.ranking import rank_run
from jido.analysis.derive import derive
from jido.analysis.figures import figures_of
from jido.harness.placement import Placement
from jido.recommend import evidence
from jido.schema.machine import Scan
from jido.server.audit import audit
from tests.support.h100_runs import by_cupti, on_cpu, recorded
from tests.support.made_up import case, result, rounds, timing


def timed(backend, device="cuda:0", **times_s):
    """Each keyword is a method, with a double underscore for its plus."""
    first, *rest = (
        timing(rounds(s, noise=0.001), method=name.replace("__", "+"))
        for name, s in times_s.items()
    )
    return case(backend, timing=first, clock_timing=next(iter(rest), None), device=device)


@pytest.mark.parametrize(
    ("method", "words"),
    [
        ("cupti+clean+rested", "kernel time, with a cold cache"),
        ("cupti+cold+rested", "kernel time, with a cache emptied by writing"),
        ("cupti+rested", "kernel time"),
        ("wall_clock+clean+rested", "call time, with a cold cache, on a rested GPU"),
        ("device_events+graph", "time between the device's events, as a graph replay"),
    ],
)
def test_a_method_is_said_in_words(method, words):
    assert methods.in_words(method) == words


def test_two_cupti_runs_that_repeat_within_a_percent_are_the_same():
    """Whatever the host's calibration kernel did in between, which a device's clock cannot feel."""
    rng = random.Random(0)
    a, b = by_cupti(), by_cupti(day=2, change=lambda _: rng.uniform(0.99, 1.01))
    for run, gflops in ((a, 100.0), (b, 70.0)):
        for each in run.results:
            each.timing.yardstick_gflops = gflops
    for host in (a.machine.host_id, "another"):
        b.machine.host_id = host
        found = compare_results(a, b, 0.05)
        # The samples' own scatter takes a few medians further apart than that.
        close = [each.verdict for each in found.cases if abs(each.ratio - 1) <= 0.01]
        assert (set(close), len(close) > 40) == ({"same"}, True)
        assert sum(each.verdict == "same" for each in found.cases) >= 50
        assert stored_gate(found, strict=False).faults == []


def test_a_kernel_that_slowed_by_an_eighth_fails_the_gate():
    slowed = by_cupti(day=2, change=lambda case: 1.12 if case.backend == "triton" else 1.0)
    found = compare_results(by_cupti(), slowed, 0.05)
    verdicts = {(each.backend, each.verdict) for each in found.cases}
    assert verdicts == {("pytorch", "same"), ("jax", "same"), ("triton", "slower")}


@pytest.mark.parametrize("strict", [False, True])
def test_an_old_baseline_fails_the_gate_even_where_the_cpus_cases_compare(strict):
    old, new = recorded(), by_cupti()
    for run in (old, new):
        run.results += on_cpu().results
    found = compare_results(old, new, 0.05)
    assert {each.device for each in found.cases} == {"cpu"}
    assert [(timed_differently(x), x.regression) for x in found.changed] == [(True, False)] * 51
    (fault,) = stored_gate(found, strict).faults
    assert fault.endswith("Measure the baseline again")


def test_events_of_one_name_do_not_compare_across_the_change_of_method():
    old = timed("pytorch", device_events=1e-3, wall_clock=2e-3)
    new = timed("pytorch", device_events=1e-3, wall_clock__rested=2e-3)
    assert compare_results(result(old), result(new), 0.05).cases == []
    assert methods.case_in_words(old) != methods.case_in_words(new)


def test_a_run_without_cupti_compares_with_one_that_has_it_by_call_time():
    events = timed("pytorch", device_events__clean=6e-6, wall_clock__clean__rested=25e-6)
    cupti = timed("pytorch", cupti__clean__rested=3e-6, wall_clock__clean__rested=25e-6)
    (found,) = compare_results(result(events), result(cupti), 0.05).cases
    assert found.ratio == pytest.approx(1)
    assert found.note.startswith("Both are call times")


def test_two_vendors_gpus_compare_by_call_time():
    amd = timed("pytorch", "rocm:0", device_events__cold=6e-6, wall_clock=50e-6)
    nvidia = timed("pytorch", cupti__clean__rested=3e-6, wall_clock__clean__rested=40e-6)
    (found,) = compare_results(result(amd), result(nvidia), 0.05).cases
    assert found.ratio == pytest.approx(0.8)


@pytest.mark.parametrize("gpu_run", [recorded, by_cupti])
def test_a_cpu_run_compares_with_a_gpu_run_by_call_time(gpu_run):
    cpu, gpu = on_cpu(1e-3), gpu_run()
    calls = {each.case_id: methods.call_timing(each) for each in gpu.results}
    found = compare_results(cpu, gpu, 0.05).cases
    assert len(found) == 9
    for each in found:
        assert each.time_b_s == pytest.approx(undisturbed.time_s(calls[each.case_id]), rel=1e-9)
    tasks = rank_machines([cpu, gpu])
    assert gap_between(tasks, 1, 0).ratio == pytest.approx(40.5, abs=0.1)
    for task in tasks:
        assert task[1].row.case.tflops / task[0].row.case.tflops == pytest.approx(
            task[0].behind.ratio
        )


def test_a_cpu_does_not_bring_an_old_run_into_one_ranking_with_a_new_one():
    tasks = rank_machines([on_cpu(), recorded(), by_cupti()])
    assert {at for task in tasks for at, each in task.items() if each.place} == {0, 2}


def test_totals_of_unlike_methods_have_no_ratio():
    runs = recorded(), by_cupti(), by_cupti(day=2)
    for run in runs:
        for each in run.results:
            each.count = 1
        derive(run)
    assert compare_results(runs[0], runs[1], 0.05).totals == []
    assert len(compare_results(runs[1], runs[2], 0.05).totals) == 3


def test_a_new_method_is_not_held_against_the_old_ones_normal():
    found = departures([*(recorded() for _ in range(4)), by_cupti()])
    assert (bool(found[3]), found[4]) == (True, [])


def test_no_row_is_faster_than_the_fastest():
    assert min(x.behind.ratio for task in rank_run(recorded()) for x in task) == 1
    # Each of these beats one other, by the best method that the two have.
    ring = result(
        timed("triton", device_events=5e-6, wall_clock=60e-6),
        timed("pytorch", device_events=6e-6, wall_clock=20e-6),
        timed("jax", wall_clock=40e-6),
    )
    (task,) = rank_run(ring)
    assert [each.row.case.label for each in task] == ["pytorch", "jax", "triton"]
    assert [each.behind.ratio for each in task] == pytest.approx([1, 2, 3])
    assert task[2].call_times_s == pytest.approx((20e-6, 60e-6), rel=0.01)


def test_a_leaderboard_has_a_figure_for_each_method():
    (old,), (new,) = (figures_of(run).values() for run in (recorded(), by_cupti()))
    assert "matmul 8192x8192x8192 bf16 on pytorch, TFLOPS" in old
    assert "matmul 8192x8192x8192 bf16 on pytorch (kernel time, with a cold cache), TFLOPS" in new
    assert not old.keys() & new.keys()


def test_the_server_agrees_with_a_cupti_run():
    assert audit(by_cupti()).status == "matches"


def test_advice_leaves_out_old_times_once_there_are_new_ones():
    old, new = recorded(), by_cupti()
    new.results = [each for each in new.results if each.backend == "pytorch"]
    place = Placement("cuda:0", "cuda", old.machine.devices[0])
    scan = Scan(machine=old.machine, environment=old.environment)
    assert len(evidence.rows_on(place, [old], scan)) == 51
    assert list(evidence.left_out(place, [old], scan)) == []
    assert {row.case.backend for row in evidence.rows_on(place, [old, new], scan)} == {"pytorch"}
    (notice,) = evidence.left_out(place, [old, new], scan)
    assert "34 of the measurements" in notice.message


@pytest.mark.parametrize(
    ("shape", "kernel_us"),
    [
        ((256, 256, 256), 2.78),
        ((512, 512, 512), 3.62),
        ((1024, 1024, 1024), 5.92),
        ((1, 4096, 4096), 13.3),
        ((16, 4096, 14336), 41.4),
        ((4096, 4096, 4096), 172.5),
    ],
)
def test_expected_times_are_near_an_h100s_kernel_times(shape, kernel_us):
    """CUPTI measured these in bf16, with a cache that was emptied by reading."""
    expected = expected_times.matmul(recorded("rmsnorm").machine.devices[0], "bf16", shape)
    assert 0.98 < expected.seconds * 1e6 / kernel_us < 1.18
