"""The search of `jido tune`, on engines whose times are scripted."""

import math
import random
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest

from jido.backends import MODEL_MODES
from jido.harness.implementation import Implementation
from jido.models.tuning.job import TuneJob
from jido.models.tuning.search import Limits, Probed, Score, SetupSearch
from jido.models.tuning.space import Family, Setup, Space, layouts
from tests.support.made_up import case, rounds, timing

BATCHES = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)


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
                [self.call_s(each) * d * self.rng.lognormvariate(0, self.noise) for d in drift]
            )
            for each in setups
        }

    def check(self, setup):
        return self.is_exact(setup)

    def keep_only(self, setups):
        self.kept = list(setups)


def searched(engines, limit_s=None, left_s=lambda: math.inf):
    search = SetupSearch(engines.space, engines, Limits(limit_s), math.inf, left_s)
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
    prober = SimpleNamespace(cases=cases, confirm=confirm, first_token_s=lambda setup: (0, 0))
    search = SetupSearch(Scripted(0).space, prober, Limits(1.0), math.inf, lambda: math.inf)
    search.scores = {first: Score(100, 0.8, True), second: Score(95, 0.4, True)}
    job = SimpleNamespace(is_exact_enough=bool, _confirmed={})
    assert TuneJob._confirm(job, search, prober) == first
    assert [cases[each].timing.median_s for each in (first, second, plain)] == [0.95, 1.2, 0.6]


class FastestUnchecked(Scripted):
    """Nothing checks the last engine, which is ten times as fast as any other."""

    def __init__(self, tail):
        super().__init__(0)
        self.fast, self.tail, self.cases = self.space.families[2], tail, {}
        self.traits = dict.fromkeys(self.traits, (0.01, 0.01, 0.9))
        self.traits[self.fast] = 0.001, 0.001, 0.9

    def probe(self, setups, rounds):
        found = super().probe(setups, rounds)
        return {x: replace(each, unchecked=x.family == self.fast) for x, each in found.items()}

    def confirm(self, setup, baseline):
        time_s = self.call_s(setup) * (1 if setup.family == self.fast else self.tail)
        self.cases[setup] = case(timing=timing(rounds(time_s, noise=0)))
        return self.cases[setup]

    def first_token_s(self, setup):
        return 0, 0


@pytest.mark.parametrize(
    ("limit_s", "tail", "checked"), [(0.1, 1, True), (0.005, 1, False), (0.1, 20, False)]
)
def test_an_unchecked_setup_is_chosen_only_if_no_checked_one_meets_the_limit(
    limit_s, tail, checked
):
    engines, job = FastestUnchecked(tail), SimpleNamespace(is_exact_enough=bool, _confirmed={})
    job._confirm = partial(TuneJob._confirm, job)
    choice = TuneJob._choose(job, searched(engines, limit_s), engines)
    assert (choice.family != engines.fast) == checked
    assert choice.batch * choice.streams > 1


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


class OnH100:
    """ResNet-50, by the lines through the recorded search and the probes' gains of each technique.

    A call takes the longer of Python's launching and the GPU's work.
    """

    def __init__(self, graphs_work=True):
        gpu = SimpleNamespace(device="cuda:0")
        engines = [
            Implementation("pytorch", "pytorch", variant=None if x == "eager" else x, placement=gpu)
            for x in MODEL_MODES
        ]
        engines.append(Implementation("onnxruntime", "onnxruntime", placement=gpu))
        families = [Family(who, dtype) for dtype in ("fp32", "fp16", "bf16") for who in engines]
        batches = (*BATCHES, 96, 128, 192, 256, 384, 512)
        self.space = Space(families, [(16, 1)], {b: {"batch": b} for b in batches}, [])
        self.loaded, self.checked, self.graphs_work = [], [], graphs_work

    def call_s(self, setup):
        uses = setup.family.techniques
        sample_s = {"fp32": 400e-6, "fp16": 107e-6, "bf16": 112e-6}[setup.family.dtype]
        sample_s *= 0.42 if "compiled" in uses else 0.8 if "channels_last" in uses else 1
        launching_s = 0 if "graph" in uses else 2e-3 if "compiled" in uses else 6e-3
        return max(launching_s, 1e-3 + setup.batch * sample_s)

    def probe(self, setups, rounds):
        self.loaded += [each for each in setups if each not in self.loaded]
        able = (x for x in setups if self.graphs_work or "graph" not in x.family.techniques)
        return {each: Probed([self.call_s(each)] * rounds) for each in able}

    def check(self, setup):
        self.checked.append(len(self.loaded))
        return True

    def keep_only(self, setups):
        self.kept = list(setups)


@pytest.mark.parametrize("graphs_work", [True, False])
def test_on_a_gpu_the_winning_mode_gets_the_batch_that_uses_the_limit(graphs_work):
    engines = OnH100(graphs_work)
    choice = searched(engines, 0.01).ranked()[0]
    assert (choice.family.compiles, choice.family.dtype, choice.batch) == (True, "fp16", 128)
    assert ("graph" in choice.family.techniques) == graphs_work
    compiled = [x for x in engines.loaded if x.family.compiles]
    assert (len(compiled) <= 2, len(engines.loaded) <= 36) == (True, True)


def test_each_engine_gets_a_brief_try_in_16_bits_before_anything_long():
    engines = OnH100()
    searched(engines, 0.01)
    firsts = [(x.family.who.label, x.family.dtype, x.batch) for x in engines.loaded[:2]]
    assert firsts == [("pytorch:graph+channels_last", "fp16", 1), ("onnxruntime", "fp16", 1)]
    briefly = engines.loaded[: engines.checked[0]]
    assert ({x.batch for x in briefly}, len({x.family.kind for x in briefly})) == ({1}, 6)


def test_a_limit_that_only_compiling_meets_is_met():
    choice = searched(OnH100(graphs_work=False), 0.003).ranked()[0]
    assert choice.family.compiles


def test_the_first_token_has_its_own_limit():
    engines = OnH100()
    probe = engines.probe
    engines.probe = lambda setups, rounds: {
        x: Probed(each.rounds_s, 0.01 * x.batch) for x, each in probe(setups, rounds).items()
    }
    search = SetupSearch(engines.space, engines, Limits(1.0, 0.3), math.inf, lambda: math.inf)
    search.run()
    assert search.ranked()[0].batch == 24


@pytest.mark.parametrize("fails", ["its check", "larger batches"])
def test_a_graph_that_fails_late_gives_way_to_its_plain_form(fails):
    engines = OnH100()
    engines.space.families[:] = [
        x for x in engines.space.families if x.who.backend == "pytorch" and not x.compiles
    ]
    probe = engines.probe
    if fails == "its check":
        engines.check = lambda setup: "graph" not in setup.family.techniques
    else:
        engines.probe = lambda setups, rounds: probe(
            [x for x in setups if x.batch == 1 or "graph" not in x.family.techniques], rounds
        )
    choice = searched(engines, 0.01).ranked()[0]
    assert (choice.family.name, choice.batch) == ("pytorch:channels_last fp16", 64)
