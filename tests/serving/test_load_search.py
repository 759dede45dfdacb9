"""The search and its sentence, on servers in simulated time."""

from datetime import datetime, timezone

import pytest

import jido
from jido.analysis.comparison.compare import compare_results
from jido.analysis.derive import derive
from jido.analysis.derive.load import derive_point
from jido.report import prometheus
from jido.report.documents.load import opening, sentence
from jido.schema.load import LoadSettings, LoadTest, ServerFacts
from jido.schema.result import Result
from jido.schema.settings import Settings
from tests.support.simulated_chat import Batching

LIMIT = LoadSettings(max_ttft_s=2, new_tokens=16)


@pytest.fixture(scope="module")
def result_of():
    here = jido.scan()

    def make(points, asked=LIMIT):
        load = LoadTest(points=points, server=ServerFacts(host="127.0.0.1:1", is_local=True))
        named = {"run_id": "a", "created_at": datetime.now(timezone.utc), "complete": True}
        derive(made := Result(**named, **vars(here), settings=Settings(load=asked), load=load))
        return made

    return make


def test_a_search_finds_the_long_runs_capacity(result_of):
    truth = Batching().long_run_capacity(LIMIT, 13, 400)
    for seed in range(5):
        load = result_of(Batching().search(LIMIT, seed)[0]).load
        assert load.footing == "established"
        assert abs(load.capacity.concurrency - truth) <= 1


def test_a_capacity_that_was_not_shown_is_not_claimed(result_of):
    server = Batching()
    assert sentence(result_of([server.hold(LIMIT, 30, 0, 4)])).startswith("Serves at least 4 ")
    assert sentence(result_of([server.hold(LIMIT, 4, 0, 4)])).startswith("May serve 4 ")
    apart = result_of([server.hold(LIMIT, 30, 0, users) for users in (4, 16)])
    assert sentence(apart).startswith(
        "Serves at least 4 users within 2 s to the first token; at 16"
    )


def long_replies(now, missed, refused=False):
    """Of 200 users, whose replies take 10 s. Those that miss start after 3 s, or fail at once."""
    rows = []
    for number in range(20 * now):
        due, misses = number / 20, missed(number)
        at = {"first": due + (3 if misses else 0.2), "end": due + 10}
        at = {"end": due + 0.01} if misses and refused else at
        row = {name: time for name, time in at.items() if time <= now}
        rows.append({"due": due, **row} | ({"fails": misses and refused} if "end" in row else {}))
    derive_point(point := Batching().point(now, 0, rows, concurrency=200), LIMIT)
    return point


@pytest.mark.parametrize("refused", [False, True])
def test_misses_do_not_count_sooner_than_the_requests_beside_them(refused):
    points = {now: long_replies(now, lambda n: n % 40 == 30, refused) for now in range(1, 60)}
    assert [now for now, point in points.items() if point.within_limits is False] == []
    assert points[59].within_limits
    assert long_replies(15, lambda n: n % 5 == 0, refused).met_share == pytest.approx(0.8, abs=0.01)


def test_failures_count_although_no_reply_ever_succeeds():
    rows = [{"due": n, "first": n + 0.25} for n in range(50)]
    for row in rows[:47]:
        row.update(end=row["due"] + 3, fails=True)
    derive_point(point := Batching().point(49.5, 0, rows, concurrency=3), LIMIT)
    assert (point.failed, point.within_limits, point.decided) == (47, False, True)


def test_a_stall_counts_before_any_reply_has_ended():
    assert long_replies(5, lambda n: n >= 20).met_share == 0


def test_without_limits_it_finds_where_throughput_stops_rising(result_of):
    asked = LoadSettings(new_tokens=16)
    points, _ = Batching(slots=6, prefill_s=0, each_s=0, noise=0.01).search(asked, 0)
    result = result_of(points, asked)
    assert sentence(result).startswith("Throughput stops rising at 6 users")
    assert result.load.footing == "established"


def test_glances_do_not_establish_where_throughput_stops_rising(result_of):
    asked, server = LoadSettings(new_tokens=16), Batching(2, prefill_s=0, each_s=0, noise=0)
    result = result_of([server.hold(asked, 1.5, 0, users) for users in (1, 2, 4, 8)], asked)
    assert sentence(result).startswith("Throughput may stop rising at 2 users")
    assert result.load.footing == "provisional"


def test_right_answers_under_less_load_say_nothing_of_the_capacity(result_of):
    result = result_of(Batching().search(LIMIT, 0)[0])
    result.load.server.passes_probes = True
    for point in result.load.points:
        point.probes = 9 * (point.level < result.load.capacity.level)
    derive(result)
    assert (result.load.points[0].probes, result.load.answers) == (9, "unchecked")


@pytest.mark.parametrize(
    ("probes", "wrong", "answers", "tone"),
    [(9, 0, "right", "good"), (9, 1, "suspect", "warn"), (0, 0, "unchecked", "warn")],
)
def test_a_capacity_is_good_only_with_right_answers(result_of, probes, wrong, answers, tone):
    result = result_of(Batching().search(LIMIT, 0)[0])
    result.load.server.passes_probes, result.load.points[0].wrong = True, wrong
    for point in result.load.points:
        point.probes = probes
    derive(result)
    note, right = opening(result), answers == "right"
    assert (result.load.answers, result.load.footing, note.tone) == (answers, "established", tone)
    assert note.text.endswith(f"Its answers under load are {answers}.") != right
    lines = prometheus.of_results([result]).splitlines()
    assert {x[-1] for x in lines if x.startswith("jido_case_ok")} == {str(int(right))}


def test_a_lost_capacity_is_a_regression(result_of):
    a, b = (result_of(Batching(prefill_s=each).search(LIMIT, 0)[0]) for each in (0.1, 0.5))
    assert compare_results(a, b, 0.05).capacity.verdict == "slower"
    assert compare_results(a, a, 0.05).capacity.verdict == "same"
