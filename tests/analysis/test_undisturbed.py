"""Saved runs are compared by their undisturbed rounds."""

import gzip
import json
from statistics import fmean

import pytest

import jido
from jido.analysis.comparison.history import departures
from jido.analysis.comparison.machines import rank_machines
from jido.fleet.digest import digest
from jido.schema.result import Round
from tests.support.made_up import case, result, rounds, timing
from tests.support.report_cases import on_day
from tests.support.rigs import DATA


def spread(entries, **fields):
    return case(timing=timing(entries, span_s=40.0), **fields)


def of_ms(*processes, samples=(1.0,) * 10):
    """The times of each process's rounds. `samples` are each round's calls, as shares of that."""
    times = [(process, ms) for process, own in enumerate(processes) for ms in own]
    return spread(
        [
            Round(round=n, process=process, samples_s=[ms * share / 1e3 for share in samples])
            for n, (process, ms) in enumerate(times)
        ]
    )


def compared(a, b):
    (found,) = jido.compare(result(a), result(b)).cases
    assert found.ratio == pytest.approx(found.time_b_s / found.time_a_s)
    return found


CALM = ([1, 1.01, 1, 1], [1, 1, 1.01, 1])
BUSY = ([1, 1.5, 1.01, 1], [1.3, 1.9, 1.2, 1.6])


def recorded(which, factor=1.0):
    """Two runs of the same 60 cases on a shared host, whose median case differs by 5%."""
    runs = json.loads(gzip.decompress((DATA / "restless-rounds.json.gz").read_bytes()))
    cases = []
    for number, own in enumerate(runs[which].values()):
        entries = [
            Round(round=n, process=process, samples_s=[factor * x for x in samples])
            for n, (process, samples) in enumerate(own)
        ]
        cases.append(spread(entries, shape=f"{number}x8x8"))
    return result(*cases)


def test_recorded_runs_show_a_planted_slowdown_and_hardly_any_other():
    def share(factor, *verdicts):
        found = (jido.compare(recorded(a), recorded(1 - a, factor)).cases for a in (0, 1))
        return fmean(each.verdict in verdicts for cases in found for each in cases)

    assert share(1.0, "faster", "slower") <= 0.03
    assert share(1.15, "slower") >= 0.8


def test_disturbed_rounds_neither_make_a_slowdown_nor_hide_one():
    found = compared(of_ms(*CALM), of_ms(*BUSY))
    assert (found.ratio, found.verdict != "slower") == (pytest.approx(1), True)
    assert found.mean_ratio == pytest.approx(1.31, abs=0.01)
    slower = of_ms(*([1.15 * ms for ms in own] for own in CALM))
    assert compared(of_ms(*BUSY), slower).verdict == "slower"


def test_more_rounds_do_not_make_a_side_faster():
    def side(count, seed):
        return spread(rounds(1e-3, noise=0.1, count=count, seed=seed))

    ratios = [compared(side(4, seed), side(100, 100 + seed)).ratio for seed in range(60)]
    assert fmean(ratios) == pytest.approx(1, abs=0.025)


def test_a_process_that_was_lucky_throughout_makes_no_verdict():
    lucky = of_ms([0.8, 0.81, 0.8, 0.8], CALM[1])
    assert compared(lucky, of_ms(*CALM)).verdict == "inconclusive"
    assert compared(of_ms(*CALM), lucky).verdict == "inconclusive"


def test_a_slowdown_of_some_calls_is_judged_by_the_mean():
    found = compared(of_ms(*CALM), of_ms(*CALM, samples=(1.0,) * 9 + (6.0,)))
    assert (found.verdict, found.ratio) == ("slower", pytest.approx(1.5))
    assert "These times are means" in found.note


def test_a_history_a_fleet_and_a_ranking_of_machines_look_past_disturbed_rounds(tmp_path):
    def rated(made):
        made.tflops = 1e-3 / made.timing.median_s
        return made

    runs = [on_day(day, rated(of_ms(*own))) for day, own in enumerate([CALM] * 5 + [BUSY])]
    assert departures(runs)[-1][0].speed == pytest.approx(1)
    calm, busy = (digest(each, tmp_path, "node", {}).values[None] for each in runs[-2:])
    assert busy == pytest.approx(calm)
    (task,) = rank_machines(runs[-2:])
    assert [each.row.case.tflops for each in task.values()] == pytest.approx([1, 1])


def test_a_qualifications_slow_rounds_are_evidence_and_count():
    a, b = of_ms(*CALM), of_ms(*BUSY)
    a.params = b.params = {"benchmark": "soak"}
    assert compared(a, b).ratio == pytest.approx(1.25)
