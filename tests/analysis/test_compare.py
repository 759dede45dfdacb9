import asyncio
import json
import time

import jax
import pytest

import jido
from jido.analysis.comparison.gate import stored_gate
from jido.schema import store
from jido.schema.machine import Software
from jido.schema.record import Notice
from tests.support.made_up import case, result, rounds, timing


def verdict(b, a=None, **options):
    return jido.compare(result(a or case()), result(b), **options).cases[0].verdict


def test_verdicts_describe_b():
    (slower,) = jido.compare(result(case()), result(case(time_s=1.5e-3, seed=1))).cases
    assert (slower.ratio, slower.verdict) == (pytest.approx(1.5, rel=0.02), "slower")
    assert slower.ci95[0] < 1.5 < slower.ci95[1]
    assert verdict(case(time_s=0.5e-3)) == "faster"
    assert verdict(case(seed=1)) == "same"
    assert verdict(case(time_s=1.2e-3), threshold="30%") == "same"


def test_a_slower_machine_is_not_a_slower_build():
    assert verdict(case(time_s=1.3e-3, calibration=100 / 1.3)) == "inconclusive"
    assert verdict(case(time_s=2.0e-3, calibration=100 / 1.3)) == "slower"


def test_another_machine_is_simply_slower():
    other = result(case(time_s=1.3e-3, calibration=100 / 1.3), host="two")
    found = jido.compare(result(case()), other)
    assert (found.same_host, found.cases[0].verdict) == (False, "slower")


def test_contention_explains_only_the_disturbed_side_being_slow():
    contended = [Notice(code="contended", message="")]
    assert verdict(case(time_s=2e-3, warnings=contended)) == "inconclusive"
    assert verdict(case(time_s=5e-4, warnings=contended)) == "faster"


def test_no_ratio_is_taken_between_two_methods():
    other = case(timing=timing(rounds(1e-3), method="events"))
    found = jido.compare(result(case()), result(other))
    assert found.cases == []
    assert "events" in found.changed[0].reason


@pytest.mark.parametrize(
    ("now", "words"),
    [
        ([case("jax", status="incorrect")], "now incorrect"),
        ([case("jax", status="unsupported")], "now unsupported"),
        ([case("jax", status="skipped")], "now skipped"),
        ([case("jax", status="skipped", forecast_s=1.0)], "now skipped"),
        ([], "now missing"),
    ],
)
def test_the_gate_fails_for_a_lost_case(now, words):
    (fault,) = stored_gate(
        jido.compare(result(case(), case("jax")), result(case(), *now)), False
    ).faults
    assert words in fault


def test_the_gate_passes_a_case_at_the_edge_of_the_budget_and_new_cases():
    now = result(case(), case("jax", status="skipped", forecast_s=1.1e-3), case("pytorch"))
    found = jido.compare(result(case(), case("jax")), now)
    assert stored_gate(found, strict=False).faults == []
    assert len(stored_gate(found, strict=True).faults) == 1


@pytest.mark.slow
def test_the_command(cli, folder):
    newer = result(case(time_s=2e-3), case("jax"), threads=1)
    newer.environment.backends["jax"] = Software(available=True, version="2.0")
    files = {
        "a": result(case()),
        "b": newer,
        "unclear": result(case(time_s=1.04e-3, seed=1)),
        "other": result(case(shape="9x9x9")),
    }
    for name, content in files.items():
        store.save(content, folder / name)
    text = cli("compare", "a", "b").stdout
    for words in ("1 slower", "jax: none -> 2.0", "threads: none -> 1", "Only in B (1)"):
        assert words in text
    (row,) = json.loads(cli("compare", "a", "b", "--json", "--fail-on-slower", code=3).stdout)[
        "cases"
    ]
    assert {"case_id", "op", "shape", "dtype", "backend", "ratio", "ci95", "verdict"} <= set(row)
    cli("compare", "a", "a", "--fail-on-inconclusive")
    cli("compare", "a", "unclear", "--fail-on-slower")
    cli("compare", "a", "unclear", "--fail-on-inconclusive", code=3)
    assert "nothing was compared" in cli("compare", "a", "other", "--fail-on-slower", code=3).stderr
    assert "cannot read" in cli("compare", "a", "absent", code=1).stderr


@pytest.mark.slow
def test_measure_and_compare_functions():
    short, long = (lambda: time.sleep(0.001)), (lambda: time.sleep(0.01))
    first, second = (jido.measure(function, budget=0.2) for function in (short, long))
    assert first.timing.median_s >= 0.001
    assert jido.compare(first, second).cases[0].ratio > 1
    assert jido.compare(long, short).cases[0].verdict == "faster"
    with pytest.raises(jido.UsageError, match="function itself"):
        jido.measure(3)
    with pytest.raises(jido.UsageError, match="async"):
        jido.measure(lambda: asyncio.sleep(1))
    with pytest.raises(jido.UsageError, match="two results"):
        jido.compare(first, short)


def test_measure_waits_for_jax():
    x, outputs = jax.numpy.ones((1024, 1024)), []
    jido.measure(lambda: outputs.append(x @ x) or {"y": outputs[-1]}, iterations=2, warmup=0)
    assert len(outputs) == 3
    assert all(output.is_ready() for output in outputs)
