"""One answer for a comparison, and each run of a history against the machine's normal."""

import runpy

import pytest

from jido.analysis.comparison.compare import compare_results
from jido.analysis.comparison.history import departures
from jido.report import markdown, terminal
from jido.report.chart import DateAxis
from jido.report.documents import comparison, history, machines
from tests.support.made_up import CONTENDED, case, result
from tests.support.report_cases import on_day
from tests.support.rigs import ROOT

SIMULATION = runpy.run_path(str(ROOT / "benchmarks" / "history.py"))


def weekly(*speeds, **fields):
    return [
        on_day(7 * week, case(time_s=1e-3 / speed, **fields)) for week, speed in enumerate(speeds)
    ]


def verdicts(results):
    return [own[0].verdict if own else None for own in departures(results)]


def opening(document):
    return [(note.badge, note.text) for note in document.sections[0].blocks[:2]]


def test_a_drop_is_found_and_stays_one():
    results = weekly(1, 1.01, 0.99, 1, 1, 0.88, 0.88, 0.88, 0.88)
    assert verdicts(results)[:3] == [None] * 3
    assert verdicts(results)[5:] == ["slower"] * 4
    (badge, text), _ = opening(history.document(results))
    assert (badge, "12% under its normal" in text) == ("slower", True)
    assert "slower for 4 runs, since 2026-02-05" in text


def test_only_a_lasting_gain_moves_the_normal():
    assert verdicts(weekly(1, 1, 1, 1, 1, 1.3, 1))[-2:] == ["faster", "same"]
    assert verdicts(weekly(*[1] * 5, *[1.3] * 6, 1))[-1] == "slower"


def test_a_contended_run_is_neither_judged_nor_remembered():
    results = weekly(1, 1, 0.5, 1, 0.88)
    results[2].results[0].warnings = CONTENDED
    assert verdicts(results) == [None] * 4 + ["slower"]
    assert "not held against a normal" in markdown.render(history.document(results[:3]))


def test_one_slow_operation_comes_before_a_normal_mean():
    results = [
        on_day(day, *(case(f"b{n}", 1.2e-3 if (day, n) == (7, 0) else 1e-3) for n in range(20)))
        for day in range(8)
    ]
    first, second = opening(history.document(results))
    assert first == ("slower", "In the newest run, b0 is 17% under its normal.")
    assert second[0] == "same"


@pytest.mark.slow
@pytest.mark.parametrize("planted", ["12% drop after 5 runs", "17% decline over 12 runs"])
def test_planted_changes_are_caught(planted):
    assert SIMULATION["caught"](planted, 0.01, 20) == 1


@pytest.mark.slow
@pytest.mark.parametrize("noise", [0.01, 0.05])
def test_a_steady_machine_seldom_raises_an_alarm(noise):
    assert SIMULATION["false_alarms"](noise, 30) <= 0.03


def test_a_chart_spaces_runs_by_their_dates():
    axis = DateAxis()
    first, *later = (axis.place(on_day(day).created_at) for day in (0, 1, 30))
    assert [each - first for each in later] == [1, 30]
    ticks = axis.ticks(*axis.limits([first, *later]), 4)
    assert ticks == {first: "2026-01-01", first + 14: "2026-01-15", first + 31: "2026-02-01"}
    hours = axis.ticks(first, first + 0.1, 4)
    assert list(hours.values()) == ["01-01 00:00", "01-01 01:00", "01-01 02:00"]


@pytest.mark.parametrize("days", [1e-5, 0.01, 3, 400, 70_000, 2_900_000, -700_000])
def test_a_history_of_any_length_is_drawn(days):
    results = [on_day(day, case()) for day in (0, days / 2, days)]
    assert "3 results" in "".join(map(str, terminal.render(history.document(results), 80)))


def test_a_comparison_opens_with_one_answer_and_its_widest_gap():
    a = result(case(), case("jax"), case("gone"))
    b = result(case(time_s=2e-3), case("jax"))
    found = comparison.document(compare_results(a, b, 0.05)).sections[0].blocks
    assert [note.text for note in found] == [
        "B is slower: it takes 1.41x the time of A.",
        "That is the geometric mean of 2 cases. "
        "In 1, B is slower, most of all in matmul 8x8x8 fp32 numpy (2.00x).",
        "B has no time for 1 case that A ran.",
    ]


@pytest.mark.parametrize(
    ("times", "badge", "words"),
    [
        ((2, 1), "slower", "a is slower: it takes 2.00x the time of b."),
        ((1, 1.07), "inconclusive", "Neither is shown to be faster overall: b takes 1.07x"),
        ((3, 1, 2), "fastest", "b is the fastest. The others take 2.00x to 3.00x its time"),
        ((1, 1.07, 2), "inconclusive", "is not shown to be faster than b."),
    ],
)
def test_machines_get_one_answer(times, badge, words):
    results = [result(case(time_s=ms / 1e3), host=str(n)) for n, ms in enumerate(times)]
    note = machines.document(results, names="abc"[: len(times)]).sections[0].blocks[0]
    assert (note.badge, words in note.text) == (badge, True), note.text


def two_jobs(days, slow_from):
    """Every other day runs numpy, which becomes 12% slower. The days between run jax."""
    return [
        on_day(
            day, case("jax") if day % 2 else case(time_s=1e-3 / (0.88 if day >= slow_from else 1))
        )
        for day in range(days)
    ]


def test_a_slower_job_comes_before_a_newer_run_of_another():
    notes = history.document(two_jobs(40, slow_from=20)).sections[0].blocks
    slower, same = (note for note in notes[:4] if note.badge)
    assert (slower.badge, same.badge) == ("slower", "same")
    assert "(matmul 8x8x8 in fp32 on numpy), the speed is 12% under its normal" in slower.text
    assert "slower for 10 runs, since 2026-01-21" in slower.text
    assert "on jax" in same.text


def test_a_case_that_was_contended_once_does_not_bring_back_an_old_verdict():
    def run(day, time_s):
        return on_day(day, *(case(f"b{n}", time_s) for n in range(4)))

    results = [run(day, 2e-3 if day == 6 else 1e-3) for day in range(8)]
    results[-1].results[0].warnings = CONTENDED
    assert [badge for badge, _ in opening(history.document(results))] == ["same", ""]


def test_a_slower_part_that_was_not_measured_again_is_still_named():
    def run(day, backends):
        return on_day(day, *(case(f"b{n}", 2e-3 if n == 3 and day > 5 else 1e-3) for n in backends))

    results = [*(run(day, range(4)) for day in range(8)), run(8, range(3))]
    text = markdown.render(history.document(results))
    assert "b3 is 50% under its normal. It has been slower for 2 runs, since 2026-01-07" in text


def test_a_long_history_lists_its_latest_runs_and_judges_by_all():
    text = markdown.render(history.document(weekly(*[1] * 5, *[0.88] * 120)))
    assert "slower for 120 runs, since 2026-02-05" in text
    assert "the latest 100 of 125 runs" in text


def test_a_job_that_failed_is_named_after_a_newer_run_of_another():
    results = [*weekly(1, 1, 1, 1, 1), on_day(40, case(status="crashed")), on_day(41, case("jax"))]
    text = markdown.render(history.document(results))
    assert "In the run of 2026-02-10 00:00 (matmul 8x8x8 in fp32 on numpy), against" in text
    assert "crashed" in text.partition("| run")[0]
    mended = markdown.render(history.document([*results, on_day(42, case())]))
    assert "crashed" not in mended.partition("| run")[0]


def test_an_answer_says_when_it_rests_on_a_part_of_the_run():
    results = [*weekly(1, 1, 1, 1, 1), on_day(40, case(), case("jax"), case("openvino"))]
    assert "at its normal. That is by 1 of its 3 cases." in markdown.render(
        history.document(results)
    )


@pytest.mark.parametrize("times", [1, 2, 3])
def test_a_case_that_keeps_failing_stays_in_the_answer(times):
    def run(day):
        return on_day(day, case(), case("jax", status="crashed" if day > 5 else "ok"))

    answer = markdown.render(history.document([*map(run, range(6 + times))])).partition("| run")[0]
    assert "by 1 of its 2 cases, and 1 failed" in answer
    assert answer.count("crashed") == 1
