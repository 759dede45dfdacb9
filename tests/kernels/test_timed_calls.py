"""The calls that are timed must be right, and must do all their work on the clock."""

import pytest

import jido
from jido.analysis.comparison.ranking import rank_run
from jido.kernels import case_run
from jido.timing.blocks import repeat_share
from tests.support.faulty_kernels import kernel, run
from tests.support.rigs import DATA


def by_name(cases):
    return {case.backend: case for case in cases}


def codes(case):
    return {warning.code for warning in case.warnings}


@pytest.mark.slow
@pytest.mark.alone
def test_kernels_that_skip_or_defer_work():
    names = "sometimes_wrong", "finishes_when_read", "reuses_its_output"
    kernels = [f"{DATA}/sly.py:{name}" for name in names]
    wrong, deferring, reusing = run(backend="none", kernel=kernels, shape="256x256x256", threads=1)
    assert (wrong.status, reusing.status) == ("incorrect", "incorrect")
    assert "reuses earlier work" in reusing.reason
    assert "output_converted" in codes(deferring)


@pytest.mark.slow
def test_a_tensor_that_computes_when_it_is_read():
    kernels = [f"{DATA}/lazy_tensor.py:{name}@pytorch" for name in ("deferred", "honest")]
    deferred, honest = run(backend="none", kernel=kernels, shape="64x64x64")
    assert deferred.status == "incorrect" or "output_converted" in codes(deferred)
    assert (honest.status, "output_converted" in codes(honest)) == ("ok", False)


@pytest.mark.parametrize("check_only", [False, True])
@pytest.mark.slow
def test_rare_faults_and_caches_are_caught_and_honest_kernels_pass(check_only):
    expected = {
        "one_wrong_element_in_twenty_calls": "incorrect",
        "caches_by_content": "incorrect",
        "reuses_its_buffer": "ok",
        "sums_in_any_order": "ok",
    }
    options = {"check_only": True, "iterations": None} if check_only else {}
    cases = run(backend="none", kernel=list(map(kernel, expected)), **options)
    assert {case.backend: case.status for case in cases} == expected


@pytest.mark.slow
def test_work_that_is_done_on_reading_is_timed():
    (case,) = run(backend="none", kernel=kernel("sleeps_when_read"))
    assert case.timing.median_s >= 0.003


def test_a_timed_call_is_checked():
    (case,) = run(backend="none", kernel=kernel("wrong_after_500_calls"), iterations=2000)
    assert (case.status, case.timing) == ("incorrect", None)
    assert "in a timed call" in case.reason


WRONG_WHEN_WARM = """
import itertools, numpy
calls, matmul = itertools.count(), numpy.matmul
numpy.matmul = lambda a, b, **more: matmul(a, b, **more) * (len(a) != 32 or next(calls) < 2)
"""


def test_so_is_a_backends(folder, monkeypatch):
    (folder / "sitecustomize.py").write_text(WRONG_WHEN_WARM)
    monkeypatch.setenv("PYTHONPATH", str(folder))
    (case,) = run(backend="numpy")
    assert (case.status, "in a timed call" in case.reason) == ("incorrect", True)


@pytest.mark.slow
def test_one_that_is_wrong_at_one_shape_is_ranked_at_none():
    options = {"dtype": "fp32", "iterations": 8, "processes": 1, "save": False}
    kernels = [kernel("once"), kernel("wrong_at_48")]
    result = jido.run(backend="none", kernel=kernels, shape="32x32x32,48x48x48", **options)
    right_here = result.results[1]
    assert (right_here.status, right_here.speedup) == ("ok", None)
    assert "wrong_elsewhere" in codes(right_here)
    ranked = [each.row.case.backend for task in rank_run(result) for each in task if each.behind]
    assert ranked == ["once", "once"]


@pytest.mark.slow
def test_a_first_call_may_compile_for_longer_than_the_timeout():
    (case,) = run(backend="none", kernel=kernel("compiles"), timeout=1)
    assert case.status == "ok"


@pytest.mark.slow
def test_a_first_call_that_never_ends_is_waited_for_once(monkeypatch):
    monkeypatch.setattr(case_run, "COMPILE_LIMIT_S", 3)
    shapes = "32x32x32,48x48x48"
    first, second = run(backend="none", kernel=kernel("never_answers"), shape=shapes, timeout=1)
    assert (first.status, first.reason) == ("timeout", "no answer within 3 s")
    assert (second.status, second.reason) == ("timeout", "not tried, since it hung at 32x32x32")


@pytest.mark.parametrize(("saving", "noise", "found"), [(0, 0.02, 0), (0, 0.3, 0), (0.4, 0.1, 200)])
def test_only_a_real_saving_counts_as_reuse(saving, noise, found):
    import random

    chance, seen = random.Random(0), set()

    def call_s(operands):
        share = 1 - saving if operands in seen else 1
        seen.add(operands)
        return 1e-3 * share * chance.lognormvariate(0, noise)

    verdicts = [seen.clear() or repeat_share(call_s, 10) for _ in range(200)]
    assert sum(map(bool, verdicts)) == found
