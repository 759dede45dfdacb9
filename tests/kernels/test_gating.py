"""A live gate measures until it can tell, and no longer."""

from dataclasses import replace

import pytest

import jido
from jido.analysis.disqualification import why_disqualified
from jido.harness.cases import Observed, build_case
from jido.kernels.case_run import CaseRun
from jido.kernels.gating import is_settled
from jido.ops import OPERATIONS, Problem
from jido.timing.blocks import Block
from tests.support.made_up import CEILINGS, CONTENDED, case, result, rounds, timing
from tests.support.rigs import DATA


def settled(entries, strict=False, **fields):
    other = case("jax", timing=timing(entries), **fields)
    return is_settled(case(), other, result(), 1, strict)


def test_a_verdict_settles_a_case_and_noise_does_not():
    assert settled(rounds(1e-3, seed=1))
    assert settled(rounds(1e-2, noise=0.3, seed=1))
    assert not settled(rounds(1e-3, noise=0.3, seed=1))


def test_only_a_strict_gate_goes_on_near_the_threshold():
    near = rounds(1.045e-3, noise=0.02, seed=1)
    assert (settled(near), settled(near, strict=True)) == (True, False)


def test_it_goes_on_while_contention_could_explain_the_gap():
    assert not settled(rounds(1e-2), warnings=CONTENDED)
    assert settled(rounds(1e-2), warnings=CONTENDED, mode="custom")


def test_it_goes_on_for_a_second_process_only_if_there_is_one():
    entries = rounds(1e-3, seed=1)
    for entry in entries[1::2]:
        entry.dropped_reason = "steal_time"
    assert not settled(entries)
    assert settled(rounds(1e-3, processes=1, seed=1))


@pytest.mark.parametrize(("time_s", "barred"), [(1e-3, False), (1e-5, True)])
def test_a_module_may_save_flops_but_not_beat_the_memory(time_s, barred):
    op = replace(OPERATIONS["matmul"], name="mine", module={"weights": 0})
    problem = Problem(op, (1000, 1000, 1000), "fp32")
    named = case("solution", op="mine", built_in=False, mode="custom", device="cpu")
    machine = result().machine
    machine.cpu.usable_cores = 256  # No ceiling of the CPU's model is in reach.
    found = build_case(named, Observed(), machine, timing(rounds(time_s)), problem, CEILINGS)
    assert "less_work" in [each.code for each in found.warnings]
    assert bool(why_disqualified(found)) == barred


def gated(monkeypatch, time_of):
    """Real workers, whose blocks take scripted times. `time_of` gets the number of the block."""
    blocks = []

    def time_block(run, process, samples, calls, settle_s):
        blocks.extend([process] * run.who.is_users)
        return Block([time_of(len(blocks)) if run.who.is_users else 1e-3] * samples, 0.0)

    monkeypatch.setattr(CaseRun, "time_block", time_block)
    monkeypatch.setattr("jido.harness.disturbance.Watch.judge", lambda *_: "other_processes")
    options = {"shape": "32x32x32", "dtype": "fp32", "backend": "numpy", "processes": 2}
    try:
        made = jido.run(
            kernel=f"{DATA}/kernels.py:once", save=False, fail_on_slower=True, **options
        )
    except jido.GateError as error:
        return blocks, error.result, error.faults
    return blocks, made, []


@pytest.mark.slow
def test_a_gate_that_can_tell_stops_after_one_turn_of_each_process(monkeypatch):
    blocks, made, faults = gated(monkeypatch, lambda number: 1e-3)
    assert (blocks, made.resolution, faults) == ([0] * 6 + [1] * 6, 0.05, [])


@pytest.mark.slow
def test_a_gate_goes_on_through_a_wild_start_until_it_sees_the_slowdown(monkeypatch):
    def time_of(number):
        return 1.3e-3 * (3 ** (number % 3 - 1) if number <= 12 else 1)

    blocks, _, faults = gated(monkeypatch, time_of)
    assert blocks.count(0) == blocks.count(1) > 6
    assert [fault.endswith("is slower") for fault in faults] == [True]
