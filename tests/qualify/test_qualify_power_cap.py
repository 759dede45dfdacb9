"""The runbook against what a real H100 did at its power cap."""

from dataclasses import replace

import pytest

from jido.analysis.derive import derive
from jido.analysis.health.verdict import health_of
from jido.analysis.runbook import BY_NAME
from jido.qualify import shapes
from jido.qualify.job import make_job
from jido.server.audit import audit
from jido.worker.runbook import sampling
from tests.support import recorded_node
from tests.support.planted_faults import is_soak
from tests.support.qualifications import found
from tests.support.recorded_node import recording
from tests.support.standin_node import sampled

slow = pytest.mark.slow
# Its preheat took 12 s in all, and its soak 62.
RECORDED_SCALE = {"heat_s": 1, "measure_s": 1, "preheat_s": 11, "soak_s": 59.5}


@slow
@pytest.mark.parametrize("seed", range(3))
def test_a_healthy_h100_scores_95(node, seed):
    def speed(gpu, request):
        if is_soak(request):
            sampled()
        return 1.0

    recorded_node.build(node, seed).speed = speed
    q = node.qualify().qualification
    assert min(q.scores.ornn_i, q.scores.ornn_t) >= 95
    assert q.health.findings == []
    bf16 = q.searches[0]
    assert bf16.winner == "2048x13312x2048"
    assert max(bf16.tflops, key=bf16.tflops.get) in bf16.hot_tflops


@slow
def test_choosing_by_the_rested_figure_scores_88_as_the_recording_did(node):
    node.monkeypatch.setattr(shapes.Reader, "hot", shapes.Reader.rested)
    node.monkeypatch.setattr(shapes, "_published", lambda *given: ["6912x14336x3072"])
    node.monkeypatch.setattr("jido.qualify.runner.raise_maxima", lambda result: None)
    scores = recorded_node.build(node).qualify("--compute-only").qualification.scores
    assert scores.ornn_t == pytest.approx(recording().qualification.scores.ornn_t, abs=2)


@slow
def test_every_matmul_is_timed_rested_or_once_the_cap_has_settled(node):
    recorded_node.build(node).qualify()
    kernels = [request for _, request in node.requests if "problem" in request.fields]
    unsettled = [r for r in kernels if r.fields.get("heat_s", 0) < recorded_node.SETTLES_S]
    assert {(r.kind, r.fields["rest"] >= 1) for r in unsettled} == {("try_shape", True)}


@slow
def test_one_h100_is_planned_to_take_two_minutes(node):
    node.build(1)
    job, real = make_job({}), recording()
    steps = [step for step in real.qualification.steps if step.began_s is not None]
    # Starting the worker, the checks of the node and saving.
    outside_s = real.duration_s - sum(step.ended_s - step.began_s for step in steps)
    assert job.left_s() + outside_s <= 120

    # With the recording's settings, the plan leaves its steps at least the time that they took.
    then = replace(job, scale=replace(job.scale, **RECORDED_SCALE))
    steps = [step for step in steps if BY_NAME[step.benchmark].procedure != "maximum"]
    assert sum(map(then.planned_s, steps)) >= sum(step.ended_s - step.began_s for step in steps)


@slow
@pytest.mark.parametrize(("share", "outcome"), [(0.92, None), (0.85, "warn"), (0.7, "fail")])
def test_a_lone_gpus_soak_is_held_against_a_hot_h100s(node, share, outcome):
    recorded_node.build(node).speed = lambda gpu, request: share if is_soak(request) else 1.0
    finding = found(node.qualify()).get(("slow", "cuda:0"))
    assert (finding and finding.outcome) == outcome
    assert not finding or "against 683 TFLOPS at the power cap" in finding.message


def test_the_recording_keeps_its_figures_scores_and_health():
    real = recording()
    assert (audit(real).status, audit(recording()).notes) == ("matches", [])
    assert real.qualification.scores.ornn_t == pytest.approx(88.45, abs=0.01)
    assert real.qualification.health.findings == []


def slowed(benchmark, factor):
    """The recording with one figure lowered, and all that follows from it but health."""
    real = recording()
    (case,) = (each for each in real.results if each.params["benchmark"] == benchmark)
    for each in case.timing.rounds:
        each.samples_s = [sample / factor for sample in each.samples_s]
    derive(real)
    real.qualification.health = recording().qualification.health
    return real


def test_a_release_that_had_no_range_for_the_soak_still_matches():
    verdict = audit(slowed("soak", 0.6))
    assert verdict.status == "matches"
    assert "By today's rules it is fail" in verdict.notes[0]
    assert audit(slowed("matmul_max_bf16", 0.6)).status == "mismatch"


def test_a_stored_maximum_far_under_a_fixed_shape_is_flagged():
    findings = health_of(slowed("matmul_max_bf16", 0.9)).findings
    assert "understated" in {each.code for each in findings}


class ScriptedGpu:
    """Each call takes a 1024th of a second."""

    def __init__(self, monkeypatch):
        self.busy_s = self.idle_s = 0.0
        monkeypatch.setattr(sampling, "perf_counter", lambda: self.busy_s + self.idle_s)
        monkeypatch.setattr(sampling, "sleep", self.sleep)

    def sleep(self, seconds):
        self.idle_s += seconds

    def samples_s(self, count):
        self.busy_s += count / 1024
        return [1 / 1024] * count


@pytest.mark.parametrize(("seconds", "calls"), [(0.0, 3), (30 / 1024, 10)])
def test_a_rested_reading_idles_after_every_call(monkeypatch, seconds, calls):
    gpu = ScriptedGpu(monkeypatch)
    assert len(sampling.readings_s(gpu.samples_s, 1, seconds, rest=2)) == calls
    assert gpu.idle_s == 2 * gpu.busy_s


def test_a_hot_reading_settles_for_its_whole_time_and_never_idles(monkeypatch):
    gpu = ScriptedGpu(monkeypatch)
    sampling.settle(gpu.samples_s, 25, 0.8)
    assert 0.8 <= gpu.busy_s < 0.8 + 25 / 1024
    assert len(sampling.readings_s(gpu.samples_s, 32, 0.25)) == 256
    assert gpu.idle_s == 0
