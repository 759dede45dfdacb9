"""Warm-up, batching and stopping, on scripted clocks."""

import itertools

import pytest

from jido.harness.disturbance import Evidence, Reading, disturbance
from jido.harness.sampler import Sampler
from jido.harness.scheduler import Pace, TimeLeft, run_rounds
from jido.kernels.budget import Budget
from jido.schema.settings import Settings
from jido.timing import blocks


class Device:
    """Launching is instant; the time passes in the wait, as on a GPU."""

    def __init__(self, durations):
        self.now, self.calls, self._durations = 0.0, 0, iter(durations)
        self.timer = blocks.Timer(lambda: next(self._durations), self._wait, lambda: self.now)

    def _wait(self, duration):
        self.now += duration
        self.calls += 1


def test_a_block_includes_the_wait_and_leaves_out_the_settling():
    device = Device(itertools.chain([0.009], itertools.repeat(0.002)))
    block = blocks.time_block(device.timer, samples=3, calls=2, settle_s=0.003)
    assert block.samples_s == pytest.approx([0.002] * 3)
    assert device.calls == 8


def test_warm_up_goes_on_while_calls_get_faster():
    device = Device(itertools.chain([0.1, 0.05, 0.02, 0.01], itertools.repeat(0.005)))
    warmed = blocks.warm_until_steady(device.timer, limit_s=10)
    assert (warmed.calls, warmed.per_call_s) == (8, pytest.approx(0.005))


def test_warm_up_keeps_to_its_limit():
    assert blocks.warm_until_steady(Device(itertools.repeat(1.0)).timer, 0.1).calls == 1
    assert blocks.warm_fixed(Device(itertools.repeat(1.0)).timer, 100, 10).calls == 2
    assert blocks.warm_fixed(Device(itertools.repeat(0.01)).timer, 100, 10).calls == 100


def test_only_short_calls_are_batched():
    assert [blocks.calls_per_sample(s) for s in (1.01e-6, 6e-5, 1.0)] == [100, 1, 1]


def judged(waited=0.0, others=0.0, stolen=0.0, throttled=0.0, threads=2):
    """A 20 ms block in a 200 ms window on two cores."""
    first, before = Reading(0, 1, 0, 0, 0), Reading(0.09, 1, 0, 0, 0)
    after = Reading(0.11, 1, stolen, 0, throttled)
    last = Reading(0.2, 1, stolen, (2 - others) * 0.2 - stolen, throttled)
    return disturbance(Evidence(before, after, waited), first, last, 2, threads)


def test_only_outside_evidence_disturbs_a_block():
    assert judged() is None
    assert judged(waited=0.01) is None, "a process's own threads may queue"
    assert judged(waited=0.01, others=0.3) == "run_queue_wait"
    assert judged(others=1.0) == "other_processes"
    assert judged(others=1.0, threads=1) is None, "a core was free"
    assert judged(stolen=0.01) is None, "one tick may be rounding"
    assert judged(stolen=0.05) == "steal_time"
    assert judged(throttled=0.005) == "cgroup_throttling"


class ScriptedWatch:
    """Each block takes 10 ms, and `disturbed` says which moments are."""

    def __init__(self, disturbed):
        self._disturbed, self.now = disturbed, 0.0

    def read(self):
        return Reading(self.now, 1, 0, 0, 0)

    def remembers(self, block):
        return True

    def judge(self, block, threads):
        return "run_queue_wait" if self._disturbed(block.before.at_s) else None

    def sampler(self, time_of, log=None, **options):
        def time_block(process, samples, calls, settle_s):
            if log is not None:
                log.append(sampler)
            time_s = time_of(self.now)
            self.now += 0.01
            return blocks.Block([time_s] * samples, 0.0)

        sampler = Sampler(
            time_block, 1e-3, processes=2, limit_s=10, **{"allowance_s": 0.495, **options}
        )
        return sampler

    def run(self, *samplers, patience_s=2.0):
        run_rounds(samplers, self, Pace(2, patience_s), lambda: None)


def test_steady_samplers_stop_early_and_take_turns_in_changing_order():
    watch, log = ScriptedWatch(lambda now: False), []
    a, b = watch.sampler(lambda now: 1e-3, log), watch.sampler(lambda now: 2e-3, log)
    watch.run(a, b)
    assert len(a.rounds) == len(b.rounds) == 16
    assert [entry.process for entry in a.rounds[:4]] == [0, 1, 0, 1]
    assert {sampler is a for sampler in log[::2]} == {True, False}


def test_a_restless_sampler_uses_its_allowance_and_keeps_its_slow_rounds():
    watch = ScriptedWatch(lambda now: False)
    sampler = watch.sampler(lambda now: 1e-3 * (1 + round(now * 100) % 5))
    watch.run(sampler)
    assert sampler.close() is None
    assert len(sampler.clean) == 50


def test_a_burst_is_dropped_and_measured_again():
    watch = ScriptedWatch(lambda now: now < 0.995)
    sampler = watch.sampler(lambda now: 5e-3 if now < 0.995 else 1e-3)
    watch.run(sampler)
    assert sampler.close() is None
    assert len(sampler.rounds) - len(sampler.clean) == 100
    assert {sample for entry in sampler.clean for sample in entry.samples_s} == {1e-3}


def test_a_neighbour_that_never_stops_is_flagged_within_the_patience():
    watch = ScriptedWatch(lambda now: True)
    sampler = watch.sampler(lambda now: 5e-3)
    watch.run(sampler, patience_s=1.0)
    assert watch.now == pytest.approx(1.0, abs=0.02)
    assert sampler.close().code == "contended"
    assert sampler.clean == sampler.rounds


@pytest.mark.parametrize("iterations", [1, 7, 100])
def test_fixed_counts_are_exact(iterations):
    watch = ScriptedWatch(lambda now: now < 0.015)
    sampler = watch.sampler(lambda now: 1e-6, iterations=iterations)
    watch.run(sampler)
    sampler.close()
    assert sum(len(entry.samples_s) for entry in sampler.clean) == iterations


def test_the_budget_passes_saved_time_on():
    now = [0.0]
    budget = Budget(Settings(budget_s=100), 10, lambda: now[0])
    assert budget.share_s == 10
    now[0] = 4.0
    budget.finish(2, contended=False)
    assert (budget.share_s, budget.spent) == (12, False)
    now[0] = 101.0
    assert (budget.spent, budget.expected_s()) == (True, 0)


def test_the_time_left_follows_the_pace_so_far():
    """A real GPU took 269 s for the first 51 of 180 cases, against a plan of 2.5 s for each."""
    now = [0.0]
    budget = Budget(Settings(), 180, lambda: now[0], accelerator=True)
    now[0] = 269.0
    budget.finish(51, contended=False)
    assert budget.expected_s() == pytest.approx(129 * 269 / 51, rel=0.15)


def test_cases_that_finish_together_count_from_when_they_begin():
    now = [0.0]
    left = TimeLeft(100, lambda: now[0])
    left.begin(50)
    now[0] = 10.0
    assert left.seconds(0.5) == 40
    now[0] = 200.0
    assert left.seconds(0.5) == pytest.approx(200, rel=0.1)
