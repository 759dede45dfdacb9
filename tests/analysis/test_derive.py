"""`derive` gives a result its figures from its facts alone, for a command and for the server."""

import gzip
import json
from dataclasses import replace
from types import SimpleNamespace

import pytest

import jido
from jido.analysis.derive import derive
from jido.analysis.derive.older_files import recover_facts
from jido.analysis.figures import figures_of
from jido.analysis.gpu_limits import known_by_name
from jido.hardware.peaks import add_peaks
from jido.harness.cases import Observed, build_case
from jido.harness.session import execute
from jido.ops import OPERATIONS, Problem
from jido.schema.device import Device
from jido.schema.result import Result, Work
from jido.schema.settings import OpFile
from jido.server.differences import agree, pairs
from jido.server.intake import take_in
from tests.support.made_up import CEILINGS, case, result, rounds, timing
from tests.support.rigs import DATA
from tests.support.uploads import uploaded

RELEASED = sorted((DATA / "released-b654485").rglob("*.json.gz"))
WORK = Work(flops=2e9, bytes_moved=8_000_000)


def against_numpy(backend, time_s, **fields):
    return case(backend, time_s, baseline="numpy", **fields)


def with_own_operation():
    """It has taken the name of matmul."""
    own = {"built_in": False, "work": WORK, "device": "cpu", "threads": 2}
    cases = [
        against_numpy(backend, time_s, timing=timing(rounds(time_s, noise=0)), **own)
        for backend, time_s in (("numpy", 0.04), ("pytorch", 0.02))
    ]
    run = result(*cases, op=[OpFile(path="mine.py", sha256="0")])
    run.ceilings = [CEILINGS]
    derive(run)
    return run


def verdict(document):
    return take_in(json.dumps(document).encode()).audit.status


@pytest.mark.parametrize("path", RELEASED, ids=lambda path: path.name)
def test_a_released_results_figures_come_back_from_its_facts(path):
    text = gzip.decompress(path.read_bytes())
    released, bare = (Result.model_validate_json(text) for _ in range(2))
    recover_facts(bare)
    for each in bare.results:
        each.tflops, each.metrics, each.speedup, each.peak_share_pct = None, [], None, None
    if bare.tuning:
        bare.tuning.gain = bare.tuning.baseline = None
    for row in bare.profile.operators if bare.profile else ():
        row.share, row.limit_s, row.replays = 0, None, []
    if bare.qualification:
        bare.qualification.health = None
    derive(bare)
    once = bare.model_dump_json()
    derive(bare)
    assert bare.model_dump_json() == once
    if bare.qualification:  # That release had no reference for a soak, which a tenant slowed here.
        soak = bare.qualification.health.findings.pop(0)
        assert (soak.code, soak.cause, soak.message[:13]) == (
            "slow",
            "other_tenant",
            "soak is 536.9",
        )
    for row in released.profile.operators if released.profile else ():
        if row.best_time_s and row.best_time_s >= row.time_s:  # That release called it the best.
            row.best_backend = row.best_dtype = row.best_time_s = None
    assert [pair for pair in pairs(released, bare) if not agree(*pair)] == []


def test_a_users_operation_has_the_rates_of_the_work_that_it_declares():
    fast = with_own_operation().results[1]
    assert (fast.tflops, fast.metrics[0].value) == (pytest.approx(0.1), pytest.approx(0.4))
    assert (fast.peak_share_pct, fast.bound) == (50, "compute")
    assert (fast.speedup.ratio, fast.speedup.baseline) == (pytest.approx(2), "numpy")


def test_a_case_records_the_work_of_a_users_operation_only():
    matmul = OPERATIONS["matmul"]
    problem = Problem(replace(matmul, flops=lambda **size: 5000), (8, 8, 8), "fp32")
    for built_in, flops in ((False, 5000), (True, None)):
        named = case(built_in=built_in)
        built = build_case(named, Observed(), result().machine, named.timing, problem)
        assert (built.work and built.work.flops) == flops
        assert built.tflops * 1e12 * built.timing.median_s == pytest.approx(flops or 1024)


def test_a_users_operation_is_in_no_leaderboard_under_a_built_in_name():
    run = with_own_operation()
    for each in run.results:
        each.shape = OPERATIONS["matmul"].shapes[-1]
    run.machine.cpu.model = "A CPU"
    assert figures_of(run) == {}
    for each in run.results:
        each.built_in = True
    assert list(figures_of(run).values()) != []


def test_one_case_cannot_declare_more_work_than_the_others():
    run = with_own_operation()
    assert verdict(run.model_dump(mode="json")) == "matches"
    run.results[0].work = Work(flops=4e9, bytes_moved=WORK.bytes_moved)
    derive(run)
    assert verdict(run.model_dump(mode="json")) == "mismatch"


def test_a_built_in_operation_cannot_declare_its_work():
    run = result(against_numpy("numpy", 0.04, work=WORK))
    derive(run)
    assert verdict(run.model_dump(mode="json")) == "mismatch"


def test_an_older_file_that_was_saved_again_still_matches():
    again = Result.model_validate(uploaded("second-own-op")).model_dump(mode="json")
    assert (again["results"][0]["work"], verdict(again)) == (None, "matches")


def test_no_speed_up_is_given_without_the_baseline_or_for_a_kernel_that_is_wrong_elsewhere():
    run = result(
        against_numpy("numpy", 2e-3),
        against_numpy("jax", 1e-3),
        against_numpy("pytorch", 1e-3),
        against_numpy("numpy", 1, shape="9x9x9", status="crashed"),
        against_numpy("jax", 1, shape="9x9x9", status="incorrect"),
        against_numpy("pytorch", 1e-3, shape="9x9x9"),
    )
    derive(run)
    verdicts = [each.speedup and each.speedup.verdict for each in run.results]
    assert verdicts == ["same", None, "faster", None, None, None]
    assert [each.code for each in run.results[1].warnings] == ["wrong_elsewhere"]


def test_the_journal_and_the_file_have_speed_ups_that_no_job_worked_out(tmp_path):
    run, path = result(), tmp_path / "run.json"
    run.complete = False

    def measure(session):
        session.add([against_numpy("numpy", 2e-3), against_numpy("jax", 1e-3)], comparisons=1)
        assert jido.load(path).results[1].speedup.verdict == "faster"
        session.add([against_numpy(x, 1e-3, shape="9x9x9") for x in ("numpy", "jax")])

    execute(SimpleNamespace(result=run, measure=measure), path)
    assert [each.speedup.ratio for each in jido.load(path).results] == pytest.approx([1, 2, 1, 1])


@pytest.mark.parametrize(
    "name",
    ["NVIDIA H100 80GB HBM3", "AMD Instinct MI300X", "NVIDIA A100-SXM4-40GB MIG 1g.5gb", "?"],
)
def test_a_traces_gpu_has_the_peaks_that_a_scan_would_give_it(name):
    add_peaks([scanned := Device(vendor="unknown", name=name)])
    named = known_by_name(name)
    assert (named.peak_tflops or None) == scanned.peak_tflops
    assert named.peak_bandwidth_gbs == scanned.peak_bandwidth_gbs
