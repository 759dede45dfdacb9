"""`jido qualify --quick` on stand-in nodes."""

import pytest

import jido
from jido.analysis.figures import figures_of
from jido.errors import UsageError
from jido.qualify.job import make_job
from jido.server.audit import audit
from tests.support.planted_faults import FAULTS, HEALTHY, planted

pytestmark = pytest.mark.slow


def test_a_healthy_node_passes_on_one_set_of_workers_and_gets_no_grade(node, cli):
    started, start = [], node._worker
    HEALTHY(node.build(4))
    node.monkeypatch.setattr("jido.harness.group.Worker", lambda *a: started.append(a) or start(*a))
    result = node.qualify("--quick", "--expect=4xH100")
    q = result.qualification
    assert (q.health.verdict, q.scores.grade, q.scores.ornn_i) == ("pass", None, None)
    assert len(started) == 4
    assert "[ QUICK CHECK ]" in node.printed
    assert (audit(result).status, figures_of(result)) == ("matches", {})
    assert "PREMIUM" not in cli("report", "node.json", "--profile=ornn-0.2").stdout
    assert (
        "whole jido qualify" in cli("report", "node.json", "--reference=node.json", code=2).stderr
    )

    result = jido.load("node.json")
    q = result.qualification
    q.options.quick = False  # Its figures still cannot stand in for the runbook's.
    assert (audit(result).status, q.scores.grade, figures_of(result)) == (
        "mismatch",
        "incomplete",
        {},
    )


@pytest.mark.parametrize("gpus", [1, 8])
def test_it_is_planned_to_take_half_a_minute_at_most(node, gpus):
    node.build(gpus)
    assert make_job({"quick": True}).left_s() <= 22  # Starting the workers comes on top.


@pytest.mark.parametrize(
    ("words", "code"),
    [("computes 25%", 3), ("computes 15%", 2), ("of the load", 3), ("A rank hangs", 3), ("ECC", 3)],
)
def test_a_fault_gives_an_exit_code(node, words, code):
    (fault,) = (each for each in FAULTS if words in each.name)
    fault.plant(node.build(2))
    assert fault.is_found(node.qualify("--quick", code=code))


def test_uncorrected_errors_from_before_the_check_stop_a_job(node):
    planted(before={"ecc": 2})(node.build(2))
    findings = node.qualify("--quick", code=2).qualification.health.findings
    assert "old_ecc_errors" in {each.code for each in findings}


@pytest.mark.parametrize("other", ["--require=standard", "--profile=h100-sxm", "--memory-only"])
def test_it_takes_no_option_of_a_grade(node, other):
    with pytest.raises(UsageError, match="--quick"):
        node.qualify("--quick", other)
