"""Saved runs whose rounds are spread over the whole run, on machines of known noise."""

import random
from collections import Counter

import pytest

import jido
from tests.support.made_up import case, result, rounds, timing

SHAPES = [f"{side}x8x8" for side in range(1, 21)]


def run(seed, noise=0.015, luck=0.007, calibration=100.0, span_s=40.0, **factors):
    """Eight rounds a case. `factors` make a backend slower."""
    seeds = random.Random(seed)

    def spread(backend, shape):
        time_s = 1e-3 * factors.get(backend, factors.get("everything", 1))
        entries = rounds(time_s, noise, 8, 2, luck, seeds.random())
        return case(backend, shape=shape, timing=timing(entries, calibration, span_s=span_s))

    return result(
        *(spread(name, shape) for name in ("numpy", "jax", "pytorch") for shape in SHAPES)
    )


def verdicts(a, b, backend=None):
    return Counter(c.verdict for c in jido.compare(a, b).cases if backend in (None, c.backend))


@pytest.mark.parametrize(("noise", "luck"), [(0.015, 0.007), (0.03, 0.05), (0.2, 0.02)])
@pytest.mark.slow
def test_intervals_are_honest_in_both_directions(noise, luck):
    pairs = [(run(seed, noise, luck), run(100 + seed, noise, luck)) for seed in range(1, 11)]
    cases = [each for pair in pairs for each in jido.compare(*pair).cases]
    assert 0.9 <= sum(c.ci95[0] <= 1 <= c.ci95[1] for c in cases) / len(cases) <= 0.99
    assert sum(c.verdict in ("faster", "slower") for c in cases) / len(cases) < 0.01


def test_a_quiet_machine_gives_verdicts_although_its_calibration_kernel_jumps():
    before = run(1, calibration=180)
    assert verdicts(before, run(2, calibration=145))["same"] >= 48
    planted = run(2, calibration=145, jax=1.15)
    assert verdicts(before, planted, "jax") == {"slower": 20}
    assert verdicts(before, planted, "numpy")["same"] >= 16


def test_everything_slower_is_the_machine_only_if_the_calibration_kernel_agrees():
    assert verdicts(run(1), run(2, everything=1.15)) == {"slower": 60}
    slow_day = run(2, everything=1.15, calibration=100 / 1.15)
    assert verdicts(run(1), slow_day) == {"inconclusive": 60}


def test_a_drifting_machine_stays_inconclusive():
    assert verdicts(run(1, noise=0.2), run(2, noise=0.2)) == {"inconclusive": 60}


def test_rounds_that_agree_by_chance_prove_nothing_on_a_drifting_machine():
    before, after = run(1, noise=0.3), run(2, noise=0.3)
    for span_s in (40.0, 0.2):
        for side, time_s in ((before, 1e-3), (after, 1.2e-3)):
            side.results[0].timing = timing(rounds(time_s, 0.001, 8), span_s=span_s)
        assert jido.compare(before, after).cases[0].verdict == "inconclusive"


@pytest.mark.parametrize("span_s", [None, 0.3])
def test_rounds_taken_in_one_moment_cannot_overrule_the_calibration_kernel(span_s):
    before, after = run(1, span_s=span_s), run(2, span_s=span_s, calibration=80, jax=1.25)
    assert verdicts(before, after, "jax") == {"inconclusive": 20}
