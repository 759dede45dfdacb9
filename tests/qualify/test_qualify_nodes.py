"""The whole runbook on stand-in nodes, healthy and not."""

import json
import re
from itertools import product

import pytest

import jido
from jido.analysis.health.verdict import health_of
from jido.errors import UsageError
from jido.harness.process import Failure
from jido.schema.device import GpuReading
from jido.server.audit import audit
from tests.support.planted_faults import is_soak
from tests.support.qualifications import dtype_of, found
from tests.support.rigs import H100
from tests.support.standin_node import sampled

pytestmark = pytest.mark.slow

A100 = "NVIDIA A100-SXM4-80GB|1b|20b2|81920|8|0|108|64|1410|1410|1593|5120|16|0|0"


def during_soak(change):
    def speed(gpu, request):
        if is_soak(request) and gpu == 0:
            change()
            sampled()
        return 1.0

    return speed


def test_eight_healthy_h100s_are_premium_from_one_search(node):
    node.speed = during_soak(lambda: None)
    result = node.build(8).qualify("--expect", "8xH100", "--require", "premium")
    q = result.qualification
    assert (q.scores.grade, q.health.verdict, q.health.findings) == ("Premium", "pass", [])
    assert (q.scores.ornn_i, q.scores.ornn_t) == pytest.approx((99, 97), abs=1.5)
    assert len({case.params["benchmark"] for case in result.results}) >= 30
    assert {gpu for gpu, request in node.requests if request.kind == "try_shape"} == {0}
    assert {s.benchmark for s in q.steps if s.status != "produced"} == {
        f"cross_check_{tool}" for tool in ("nvbandwidth", "nccl_tests", "mamf_finder")
    }
    assert sum(case.op == "peer_copy" for case in result.results) == 56
    assert q.xid_sources == ["kernel log", "NVML events"]
    (soak,) = (step.conditions["cuda:0"] for step in q.steps if step.benchmark == "soak")
    assert (soak.temperature_c, soak.power_w, soak.clock_mhz) == (68, 695, 1440)
    assert re.search(
        r"Peaks 6[89] °C on cuda:\d, and 69\d W on cuda:\d \(limit 700 W\)", node.output
    )
    assert re.search(
        r"train_alone 54,[34]\d0( to 54,[45]\d0)? tokens/s 42% of the bf16 peak", node.output
    )
    assert audit(result).status == "matches"
    assert "[ PREMIUM ]" in node.printed
    assert max(map(len, node.printed.splitlines())) <= 80


def test_the_plan_for_eight_gpus_fits_ten_minutes(node):
    node.build(8).qualify("--dry-run", "--storage=.")
    assert int(re.search(r"planned to take (\d+) min", node.output)[1]) < 10


def test_one_gpu_has_no_all_reduce_and_says_so(node):
    scores = node.build(1).qualify("--require", "premium").qualification.scores
    assert scores.ornn_t == 100 * scores.components["bf16"]
    assert "all-reduce is not applicable: Ornn-T is 100 x BF16/BF16_ref" in node.output


def test_a_gpu_without_fp8_scores_0_there_and_is_no_fault(node):
    def speed(gpu, request):
        if request.kind == "load":
            sampled()
        return 0.58 if request.kind == "stream" else 0.34

    node.speed = speed
    q = node.build(1, A100).qualify("--compute-only", "--memory-only").qualification
    assert (q.scores.components["fp8"], q.scores.grade, q.health.verdict) == (0, "Below", "pass")
    assert "no FP8 in this hardware" in node.output


@pytest.mark.parametrize(
    ("notes", "cause"),
    [
        ({"reasons": 0x28}, "heat"),
        ({"reasons": 0x4, "limit_w": 400}, "power_cap"),
        ({"tenant": 4242}, "other_tenant"),
        ({"reasons": 0x4}, None),
    ],
)
def test_a_slow_gpu_sets_the_minimum_and_its_cause_is_named(node, notes, cause):
    def speed(gpu, request):
        if (gpu, request.kind, dtype_of(request)) != (1, "compute", "fp8_e4m3"):
            return 1.0
        sampled()
        return 0.6

    node.build(2).speed = speed
    for what, value in notes.items():
        node.note(what, 1, value)
    result = node.qualify("--compute-only", "--require", "standard", code=3)
    slow = found(result, "fail")
    assert list(slow) == [("slow", "cuda:1")]
    assert slow["slow", "cuda:1"].cause == cause
    assert result.qualification.scores.grade == "incomplete"


@pytest.mark.parametrize(("searched", "flagged"), [(0.85, False), (0.6, True)])
def test_a_maximum_is_never_below_another_matmul(node, searched, flagged):
    def speed(gpu, request):
        best = request.kind == "compute" and request.fields["problem"][1][1] == 13312
        return searched if best else 1.11 if is_soak(request) else 1.0

    node.build(1).speed = speed
    result = node.qualify("--compute-only", "--soak=6")
    cases = {case.params["benchmark"]: case for case in result.results}
    maximum, soak = cases["matmul_max_bf16"], cases["soak"]
    assert soak.tflops > max(cases[f"matmul_{size}"].tflops for size in ("medium", "prefill"))
    assert (maximum.shape, maximum.timing) == (soak.shape, soak.timing)
    assert result.qualification.scores.components["bf16"] == soak.tflops / 794.5
    assert (("understated", "cuda:0") in found(result)) == flagged
    assert audit(result).status == "matches"


def test_a_narrow_link_explains_slow_copies_to_the_host(node):
    node.speed = lambda gpu, request: 0.25 if request.kind == "transfer" else 1.0
    result = node.build(1, H100.replace("|16|", "|4|")).qualify("--memory-only")
    assert found(result)["slow", "cuda:0"].cause == "narrow_link"


def test_a_gpu_lost_midway_stays_in_the_minimum(node):
    def speed(gpu, request):
        if gpu == 2:
            node.note("lost", 2)
            node.log("[ 99.1] NVRM: Xid (PCI:0000:12:00): 79, GPU has fallen off the bus.")
            raise Failure("crashed", "CUDA error: unspecified launch failure")
        return 1.0

    node.build(4).speed = speed
    result = node.qualify(code=2)
    scores = result.qualification.scores
    assert (scores.grade, scores.ornn_i, scores.ornn_t) == ("incomplete", None, None)
    assert scores.per_gpu[0].ornn_i == pytest.approx(99, abs=1.5)
    assert {(code, "cuda:2") for code in ("gpu_lost", "xid", "test_failed")} <= set(
        found(result, "fail")
    )


def test_a_gpu_lost_before_the_start_leaves_no_grade(node):
    node.build(3).note("lost", 2)
    node.monkeypatch.setenv("STANDIN_CUDA", "01")
    result = node.qualify(code=2)
    assert result.qualification.scores.grade == "incomplete"
    assert ("gpu_lost", None) in found(result, "fail")


@pytest.mark.parametrize("wanted", ["4xH100", "2xH200", "2xH100 PCIe"])
def test_a_node_that_is_not_what_was_rented_fails(node, wanted):
    node.build(2).qualify("--memory-only", "--expect", wanted, code=3)
    assert "found 2 x NVIDIA H100 80GB HBM3" in node.output


def test_wrong_answers_fail_however_fast_the_rest_is(node):
    def speed(gpu, request):
        if (gpu, request.kind, dtype_of(request)) == (1, "compute", "fp8_e5m2"):
            raise Failure("incorrect", "the same call gave two answers, 3 apart")
        return 1.0

    node.build(2).speed = speed
    result = node.qualify(code=2)
    assert result.qualification.scores.grade == "Below"
    assert result.qualification.scores.components["fp8"] == 0
    assert ("wrong_answers", "cuda:1") in found(result, "fail")


def test_a_dead_link_is_named_as_the_cause_of_a_slow_all_reduce(node):
    node.build(4).note("dead_link", 3)
    node.speed = lambda gpu, request: 0.5 if request.kind == "collective" else 1.0
    result = node.qualify("--interconnect-only", code=2)
    assert "17 of its NVLinks up" in found(result, "fail")["dead_link", "cuda:3"].message
    assert found(result)["slow", None].cause == "dead_link"


def test_a_board_of_four_without_a_switch_is_healthy(node):
    def speed(gpu, request):
        return (
            1 / 3
            if request.kind == "transfer" and "cpu" not in request.fields["routes"][0]
            else 1.0
        )

    node.build(4).speed = speed
    assert not found(node.qualify("--memory-only"))


def test_one_slow_pair_is_named(node):
    slow = [("cuda:1", "cuda:3")]
    node.speed = lambda gpu, request: 0.3 if request.fields.get("routes") == slow else 1.0
    result = node.build(4).qualify("--memory-only")
    assert list(found(result)) == [("slow", "cuda:1")]
    assert "peer_copy to cuda:3" in node.output


@pytest.mark.parametrize(
    ("what", "value", "code", "outcome"),
    [
        ("ecc", 1, "new_ecc_errors", "fail"),
        ("dead_link", 1, "dead_link", "fail"),
        ("remap_failed", 1, "remap_failed", "fail"),
        ("xid", 48, "xid", "fail"),
        ("xid", 31, "xid", "warn"),
    ],
)
def test_what_changes_during_the_run_is_found_with_the_kernel_log_closed(
    node, what, value, code, outcome
):
    node.build(2).program("dmesg", "echo Operation not permitted >&2; exit 1")
    node.speed = during_soak(lambda: node.note(what, 1, value))
    result = node.qualify("--memory-only", "--soak=1m", code=2 * (outcome == "fail"))
    assert {key: each.outcome for key, each in found(result).items()} == {(code, "cuda:1"): outcome}
    assert result.qualification.xid_sources == ["NVML events"]


def test_old_errors_and_other_gpus_xids_are_not_this_runs(node):
    node.build(1).note("old_ecc", 0, 7)
    node.log("[ 5.0] NVRM: Xid (PCI:0000:10:00): 48, an old one")
    node.speed = during_soak(lambda: node.log("[ 9.0] NVRM: Xid (PCI:0000:aa:00): 79, not ours"))
    assert node.qualify().qualification.health.verdict == "pass"


def test_what_cannot_be_read_warns_and_blocks_nothing(node):
    node.build(1).note("closed", 0)
    node.program("dmesg", "exit 1")
    node.speed = during_soak(lambda: None)
    q = node.qualify("--require", "premium").qualification
    assert (q.scores.grade, q.health.verdict) == ("Premium", "warn")
    unread = {s.benchmark for s in q.steps if (s.reason or "").startswith("not checked")}
    assert unread == {"ecc", "remapped_rows", "new_ecc_errors", "same_links", "xids"}


@pytest.mark.parametrize(("speeds", "code"), [([1, 0.85, 0.8], "decay"), ([0.85], "shared_limit")])
def test_the_soak_tells_decay_from_a_shared_limit(node, speeds, code):
    node.speed = lambda gpu, r: speeds if r.kind == "load" and r.fields["seconds"] == 600 else 1.0
    result = node.build(2).qualify("--compute-only", "--soak", "10m")
    # Either leaves the soak under what a healthy H100 holds.
    assert set(found(result)) == set(product((code, "slow"), ("cuda:0", "cuda:1")))


def test_an_interrupted_runbook_resumes_where_it_stopped(node):
    def speed(gpu, request):
        if (gpu, dtype_of(request)) == (1, "tf32"):
            raise KeyboardInterrupt
        return 1.0

    node.build(2).speed = speed
    with pytest.raises(Exception, match=r"^$"):
        node.qualify()
    half = jido.load("node.json")
    assert (half.complete, half.qualification.scores.grade) == (False, "incomplete")
    node.note("ecc", 0)
    node.speed, node.requests = (lambda gpu, request: 1.0), []
    whole = node.qualify("--resume", "node.json", code=2)
    assert whole.results[: len(half.results)] == half.results
    assert len({case.case_id for case in whole.results}) == len(whole.results)
    assert [r.kind for _, r in node.requests[:2]] == ["load", "compute"]
    assert list(found(whole)) == [("new_ecc_errors", "cuda:0")]
    with pytest.raises(UsageError, match="own settings"):
        node.qualify("--resume", "node.json", "--soak=5")


def test_other_tools_are_run_and_a_disagreement_is_reported(node):
    def case(name, rows):
        about = f"{name} (GB/s)"
        return {
            "name": name,
            "status": "Passed",
            "bandwidth_description": about,
            "bandwidth_matrix": rows,
        }

    cases = [
        case("device_local_copy", [["1490", "1000"]]),
        case("host_to_device_memcpy_ce", [["55", "54"]]),
    ]
    listed = [f"{n}: NVIDIA H100 80GB HBM3 (00000000:1{n}:00)" for n in range(2)]
    answer = json.dumps(
        {"nvbandwidth": {"version": "v0.8", "GPU Device list": listed, "testcases": cases}}
    )
    node.build(2).program(
        "nvbandwidth",
        f"""case "$*" in
        --list) echo 0, host_to_device_memcpy_ce: 32, device_local_copy: ;;
        '--json --testcase device_local_copy host_to_device_memcpy_ce') echo '{answer}' ;;
        esac""",
    )
    node.program("all_reduce_perf", "echo 'error while loading shared libraries' >&2; exit 127")
    node.program(
        "mamf-finder.py",
        "import sys\n"
        "assert sys.argv[1:9] == '--m 2048 --n 2048 --k 13312 --dtype bfloat16'.split()\n"
        "print('Tried  1 shapes => the best outcomes were:')\n"
        "print('median: 790.0 TFLOPS @ 2048x2048x13312 (MxNxK)')\n",
    )
    result = node.qualify("--require", "premium")
    theirs = {(c.benchmark, c.device): c.theirs for c in result.qualification.cross_checks}
    assert (theirs["copy", "cuda:0"], theirs["matmul_max_bf16", "cuda:0"]) == (2980, 790)
    assert set(found(result)) == {("disagreement", "cuda:1"), ("tool_failed", None)}
    assert "shared libraries" in node.output


@pytest.mark.parametrize("fault", ["needs_reset", "beyond_repair"])
def test_a_drivers_own_verdict_fails_the_gpu(node, fault):
    result = node.build(1).qualify("--memory-only")
    assert (fault, "cuda:0") not in found(result)
    result.machine.devices[0].reading = GpuReading(**{fault: True})
    result.qualification.health = health_of(result)
    assert (fault, "cuda:0") in found(result, "fail")
