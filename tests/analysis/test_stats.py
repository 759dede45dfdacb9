import math

import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats as scipy_stats

from jido.analysis import stats
from jido.analysis.stats import Estimate, t95, timing_notices
from jido.schema.result import Round
from tests.support.made_up import rounds, timing

TIMES = st.lists(st.floats(1e-7, 10), min_size=1, max_size=40)


@pytest.mark.parametrize("degrees", [1, 2, 3, 4, 5, 9, 30, 500])
def test_t_quantiles(degrees):
    assert t95(degrees) == pytest.approx(scipy_stats.t.ppf(0.975, degrees), rel=1e-3)


@given(TIMES)
def test_the_trimmed_mean_is_scipys(samples):
    assert stats.trimmed_mean(samples) == pytest.approx(scipy_stats.trim_mean(samples, 0.1))


@given(st.lists(TIMES, min_size=2, max_size=12))
def test_the_interval_holds_the_median(blocks):
    found = timing([Round(round=n, process=n % 2, samples_s=b) for n, b in enumerate(blocks)])
    assert found.ci95_s[0] <= found.median_s <= found.ci95_s[1]


def test_one_round_has_no_interval_and_dropped_rounds_do_not_count():
    slow = Round(round=1, process=0, samples_s=[9.0], dropped_reason="steal_time")
    found = timing([Round(round=0, process=0, samples_s=[1.0, 2.0, 3.0]), slow])
    assert (found.mean_s, found.ci95_s, len(found.rounds)) == (2.0, None, 2)


@pytest.mark.parametrize("luck", [0.0, 0.02])
def test_intervals_cover_even_when_processes_differ(luck):
    def paired(seed):
        a, b = (timing(rounds(1e-3, 0.03, 48, 4, luck, seed + side)) for side in (0, 1000))
        return stats.speedup(a, b, "median", 0.05, 1)

    comparisons = [paired(seed) for seed in range(200)]
    assert sum(each.ci95[0] <= 1 <= each.ci95[1] for each in comparisons) >= 182
    assert sum(each.verdict in ("faster", "slower") for each in comparisons) <= 2


def test_pairing_cancels_what_slowed_both():
    def series(time_s):
        return [Round(round=n, process=n % 2, samples_s=[time_s * (1 + n % 7)]) for n in range(28)]

    found = stats.speedup(timing(series(1.0)), timing(series(1.1)), "median", 0.05, 100)
    assert found.ci95 == pytest.approx((1 / 1.1, 1 / 1.1), abs=2e-5)
    assert found.verdict == "slower"


def test_one_process_gives_no_close_verdict():
    a, b, c = (timing(rounds(time_s, processes=1)) for time_s in (1.0, 1.2, 3.0))
    assert stats.speedup(a, b, "median", 0.05, 1).verdict == "inconclusive"
    assert stats.speedup(a, c, "median", 0.05, 1).verdict == "slower"


@pytest.mark.parametrize(
    ("ratio", "half_width", "comparisons", "verdict"),
    [
        (1.10, 0.06, 1, "slower"),
        (1.10, 0.06, 100, "inconclusive"),
        (0.90, 0.02, 1, "faster"),
        (1.03, 0.01, 1, "same"),
        (1.04, 0.02, 1, "inconclusive"),
        (1.00, None, 1, "inconclusive"),
    ],
)
def test_verdicts(ratio, half_width, comparisons, verdict):
    assert stats.verdict(Estimate(math.log(ratio), half_width, 2), 0.05, comparisons) == verdict


def codes(times, samples=10):
    entries = [Round(round=n, process=0, samples_s=[t] * samples) for n, t in enumerate(times)]
    return [notice.code for notice in timing_notices(timing(entries), empty_call_s=5e-8)]


def test_warnings():
    assert codes([1.0] * 30) == []
    assert codes([1 + n / 50 for n in range(30)]) == ["drift"]
    assert codes([1.0] * 10 + [2.0] * 10 + [1.0] * 10) == []
    assert codes([1.0] * 21 + [2.0] * 9) == []
    assert codes([1.0] * 30, samples=3) == ["few_samples"]
    assert codes([2e-7] * 30) == ["near_empty_call"]
