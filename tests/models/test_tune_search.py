"""The search of `jido tune`, on engines whose times are scripted."""

import math
import random
from types import SimpleNamespace

import pytest

from jido.harness.implementation import Implementation
from jido.models.tuning.job import TuneJob
from jido.models.tuning.search import Probed, Score, SetupSearch
from jido.models.tuning.space import Family, Setup, Space, layouts
from jido.schema.model import TuneSettings
from tests.support.made_up import case, rounds, timing

BATCHES = (1, 2, 4, 8, 16, 32, 64)


class Scripted:
    """A call takes a constant, plus work that its threads share imperfectly. The machine drifts."""

    def __init__(self, seed, noise=0.01):
        self.rng, self.noise, self.spent_s = random.Random(seed), noise, 0.0
        names = ("pytorch", "onnxruntime", "openvino")
        families = [Family(Implementation(n, n), d) for d in ("fp32", "int8") for n in names]
        self.space = Space(families, layouts(8, [], []), {b: {"batch": b} for b in BATCHES}, [])
        uniform = self.rng.uniform
        self.traits = {
            each: (uniform(0.2e-3, 4e-3), uniform(5e-3, 20e-3), uniform(0.6, 0.95))
            for each in families
        }

    def call_s(self, setup):
        constant_s, sample_s, scaling = self.traits[setup.family]
        return constant_s + setup.batch * sample_s / setup.threads**scaling

    def rate(self, setup):
        return setup.batch * setup.streams / self.call_s(setup)

    def is_exact(self, setup):
        return (setup.family.who.backend, setup.family.dtype) != ("pytorch", "int8")

    def probe(self, setups, rounds):
        drift = [self.rng.lognormvariate(0, 0.15)] * rounds
        self.spent_s += sum(rounds * max(3 * self.call_s(each), 0.06) for each in setups)
        return {
            each: Probed(
                [self.call_s(each) * d * self.rng.lognormvariate(0, self.noise) for d in drift],
                self.is_exact(each),
            )
            for each in setups
        }

    def keep_only(self, setups):
        self.kept = list(setups)


def searched(engines, limit_s=None, left_s=lambda: math.inf):
    search = SetupSearch(engines.space, engines, limit_s, math.inf, left_s)
    search.run()
    return search


@pytest.mark.parametrize("limit_s", [0.02, 0.05, 0.2])
def test_it_comes_near_the_best_of_the_grid_in_a_fifth_of_its_time(limit_s):
    shares, costs = [], []
    for seed in range(30):
        engines = Scripted(seed)
        choice = searched(engines, limit_s).ranked()[0]
        able = [x for x in engines.space if engines.is_exact(x)]
        best = max(engines.rate(x) for x in able if engines.call_s(x) * 1.3 <= limit_s)
        assert engines.is_exact(choice)
        shares.append(engines.rate(choice) / best)
        spent_s, engines.spent_s = engines.spent_s, 0.0
        engines.probe(list(engines.space), 3)
        costs.append(spent_s / engines.spent_s)
    assert sum(share >= 0.95 for share in shares) >= 27
    assert max(costs) < 0.2


def test_a_limit_that_nothing_meets_leaves_no_setup():
    search = searched(Scripted(0), 1e-4)
    assert (search.ranked(), len(search.scores)) == ([], 6)


def test_the_choice_keeps_the_baselines_timing_from_its_own_confirmation():
    """The first setup barely meets the limit, so a second is tried, and misses it."""
    family = Family(Implementation("pytorch", "pytorch"), "fp32")
    plain, first, second = (Setup(family, 1, 1, batch) for batch in (1, 4, 2))

    def timed(time_s):
        return case(timing=timing(rounds(time_s, noise=0)))

    def confirm(setup, baseline):
        cases[setup], cases[baseline] = map(timed, confirmed_s[setup])
        return cases[setup]

    cases, confirmed_s = {plain: timed(0.5)}, {first: (0.95, 0.6), second: (1.2, 0.9)}
    prober = SimpleNamespace(cases=cases, confirm=confirm, is_exact_enough=bool)
    search = SetupSearch(Scripted(0).space, prober, 1.0, math.inf, lambda: math.inf)
    search.scores = {first: Score(100, 0.8, True), second: Score(95, 0.4, True)}
    job = SimpleNamespace(_limits=TuneSettings(max_p99_s=1.0), _confirmed={})
    assert TuneJob._confirm(job, search, prober) == first
    assert [cases[each].timing.median_s for each in (first, second, plain)] == [0.95, 1.2, 0.6]


def test_a_spent_budget_ends_the_search_and_says_so():
    search = searched(Scripted(0), left_s=lambda: 0.0)
    assert (search.cut_short, {each.batch for each in search.scores}) == (True, {1})


@pytest.mark.parametrize(
    ("cores", "threads", "streams", "expected"),
    [
        (1, [], [], [(1, 1)]),
        (2, [], [], [(2, 1), (1, 2), (1, 1)]),
        (12, [], [], [(12, 1), (6, 2), (3, 4), (1, 12), (1, 1)]),
        (8, [2], [], [(2, 1), (2, 4)]),
        (8, [], [2, 16], [(4, 2), (1, 16)]),
    ],
)
def test_the_cores_are_shared_out(cores, threads, streams, expected):
    assert layouts(cores, threads, streams) == expected
