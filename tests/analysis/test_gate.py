"""What a gate could have seen, why it could not tell, and the solutions that never pass one."""

import pytest

import jido
from jido.analysis.comparison.gate import live_gate, stored_gate
from jido.analysis.comparison.ranking import rank_run
from jido.analysis.derive import derive
from jido.analysis.disqualification import why_disqualified
from jido.analysis.totals import tallies
from jido.fleet.digest import digest
from jido.report import markdown
from jido.report.documents import comparison, run
from jido.schema.record import Notice
from jido.schema.result import Speedup
from jido.schema.settings import OpFile, UserKernel
from jido.server.audit import audit
from tests.support.made_up import CONTENDED, case, result, rounds, timing

CODES = ["unchecked", "weak_check", "above_ceiling"]


def mine(time_s=1e-3, code=None, **fields):
    warnings = [Notice(code=code, message="It proves nothing.")] if code else []
    return case("mine", time_s, seed=1, mode="custom", warnings=warnings, **fields)


def live(*cases, solves=None, **settings):
    """Each case beside a NumPy baseline of 1 ms, unless its shape has one."""
    shapes = {each.shape for each in cases} - {x.shape for x in cases if x.backend == "numpy"}
    everyone = [*(case(shape=shape) for shape in sorted(shapes)), *cases]
    for each in everyone:
        each.baseline = "numpy"
    kernel = UserKernel(path="", sha256="", name="mine", function="f", backend="numpy", op=solves)
    made = result(*everyone, kernel=[kernel], **settings)
    derive(made)
    return made


def gate_of(made, strict=False):
    return live_gate(made, {("cpu", "mine"): "numpy", ("cpu", "numpy"): "numpy"}, strict)


def disqualified(code, **fields):
    made = live(mine(1e-4, code, **fields))
    if code == "above_ceiling":  # It is derived, from ceilings that a made-up run lacks.
        made.results[1].warnings = mine(code=code).warnings
    return made


@pytest.mark.parametrize("code", CODES)
def test_a_disqualified_solution_is_not_ranked_and_fails_every_gate(code, tmp_path):
    made, honest = disqualified(code), live(mine(1e-4))
    assert [each.row.case.label for each in rank_run(made)[0] if each.behind] == ["numpy"]
    assert f"is disqualified: {code}" in gate_of(made).faults[0]
    for before in (honest, made, result(case())):
        (fault,) = stored_gate(jido.compare(before, made), False).faults
        assert f"mine/eager/cpu is disqualified: {code}" in fault
    assert stored_gate(jido.compare(made, honest), True).faults == []
    assert code in "".join(digest(made, tmp_path, "node", {}).failures.values())
    with pytest.raises(jido.UsageError, match="disqualified"):
        jido.compare(honest.results[1], made.results[1])


def test_it_has_no_speedup_and_no_total_and_does_not_count_as_right():
    made = disqualified("weak_check", count=1)
    made.settings.op = [OpFile(path="", sha256="", name="matmul", in_folder=True)]
    assert (made.results[1].speedup, made.totals[0].time_s) == (None, None)
    (tally,) = tallies(made)
    assert (tally.tried, tally.right, tally.faster) == (1, 0, 0)


def test_a_simplification_and_a_built_in_backend_are_not_disqualified():
    made = live(mine(1e-4, "less_work"), case(warnings=mine(code="weak_check").warnings))
    assert (made.results[0].speedup.verdict, gate_of(made).faults) == ("faster", [])


def test_a_solution_may_decline_some_cases_but_not_all():
    declined = {"status": "unsupported", "reason": "NotImplementedError"}
    assert gate_of(live(mine(), mine(shape="9x9x9", **declined))).faults == []
    assert "it ran none of its cases" in gate_of(live(mine(**declined))).faults[0]
    checked = [mine(timing=None), mine(op="softmax", **declined)]
    assert why_disqualified(checked[1], live(*checked, check_only=True)) is None
    assert why_disqualified(checked[1], live(*checked, solves="softmax", check_only=True))


def test_a_backend_that_a_users_operation_leaves_out_fails_no_gate():
    lacking = case("openvino", mode="custom", status="unsupported")
    assert gate_of(live(mine(), lacking)).faults == []


def test_a_new_version_may_not_decline_what_the_old_one_covered():
    old = [case("old", shape=shape, mode="custom") for shape in ("8x8x8", "9x9x9")]
    made = live(mine(), mine(shape="9x9x9", status="unsupported"), *old)
    made.settings.kernel.append(made.settings.kernel[0].model_copy(update={"name": "old"}))
    (fault,) = live_gate(made, {("cpu", "mine"): "old", ("cpu", "old"): "old"}, False).faults
    assert fault.endswith("is unsupported, though old was timed")


def test_an_upload_that_ranked_such_a_solution_still_matches():
    made = disqualified("unchecked", count=1)
    made.results[1].speedup = Speedup(ratio=10, ci95=(9, 11), verdict="faster", baseline="numpy")
    made.totals[0].time_s, made.totals[0].missing = 1e-4, 0
    assert audit(made).status == "matches"
    assert made.results[1].speedup is None


def noisy(shape="8x8x8", time_s=1e-3):
    return mine(shape=shape, timing=timing(rounds(time_s, noise=0.6, count=6, seed=3)))


def test_a_gate_says_what_it_could_have_seen():
    made = live(mine())
    assert (gate_of(made).faults, made.resolution) == ([], 0.05)
    assert gate_of(made).reach == "The gate could have seen a slowdown of 5%."


def test_a_gate_fails_only_if_most_of_its_cases_are_blind():
    half = gate_of(live(mine(), noisy("9x9x9")))
    assert (half.faults, "In 1 it could have missed one of 25%." in half.reach) == ([], True)
    most = live(mine(), noisy("9x9x9"), noisy("7x7x7"))
    (fault,) = gate_of(most).faults
    assert "could not have seen a slowdown of 25% in 2 of 3 cases: the times vary" in fault
    assert most.resolution > 0.25


def test_a_wide_lead_or_a_wide_threshold_needs_no_fine_resolution():
    assert gate_of(live(noisy(time_s=1e-5))).faults == []
    lone = mine(timing=timing(rounds(1e-3, processes=1)))
    assert gate_of(live(lone, threshold=0.5)).faults == []


def test_one_process_is_told_with_its_remedy():
    made = live(mine(timing=timing(rounds(1.25e-3, processes=1))))
    words = "one process cannot show a gap under 30%. Use --processes 2."
    assert words in gate_of(made).faults[0]
    assert f"Inconclusive: {words}" in markdown.render(run.document(made)).replace("\\", "")


def test_kernel_times_need_less_of_a_gap_with_one_process():
    def on_gpu(time_s):
        return timing(rounds(time_s, processes=1), method="cupti+clean+rested")

    for time_s, faults in ((1e-3, 0), (1.2e-3, 1)):
        made = live(case(timing=on_gpu(1e-3)), mine(timing=on_gpu(time_s)))
        assert (len(gate_of(made).faults), made.resolution) == (faults, 0.15)


def test_a_contended_saved_run_cannot_pass_ten_times_the_work():
    found = jido.compare(result(case()), result(case(time_s=1e-2, warnings=CONTENDED)))
    gate = stored_gate(found, strict=False)
    assert (found.resolution, gate.reach) == (None, "The gate could not have seen any slowdown.")
    assert "on a quiet machine" in gate.faults[0]
    assert "Inconclusive: other work disturbed" in markdown.render(comparison.document(found))


@pytest.mark.parametrize("count", [1, 2, 6, 24])
@pytest.mark.parametrize("processes", [1, 2])
@pytest.mark.parametrize("time_s", [1e-3, 1.05e-3, 1.2e-3])
def test_a_verdict_has_a_reason_exactly_if_it_is_inconclusive(count, processes, time_s):
    own = mine(timing=timing(rounds(time_s, 0.03, count, processes, seed=5)))
    (stored,) = jido.compare(result(mine()), result(own)).cases
    for each in (stored, live(own).results[1].speedup):
        assert bool(each.why) == (each.verdict == "inconclusive")


def test_a_disturbed_call_time_counts_only_where_it_is_compared():
    def on_gpu(time_s, device="cuda:0", method="cupti+clean+rested", warnings=()):
        own, call = (timing(rounds(time_s), method=x) for x in (method, "wall_clock+rested"))
        return case(timing=own, clock_timing=call, device=device, warnings=list(warnings))

    busy = on_gpu(2e-3, warnings=[Notice(code="call_time_contended", message="")])
    by_kernel = jido.compare(on_gpu(1e-3), busy).cases[0]
    assert (by_kernel.verdict, by_kernel.note) == ("slower", None)
    by_call = jido.compare(on_gpu(1e-3, method="device_events"), busy).cases[0]
    assert (by_call.verdict, "B was contended." in by_call.note) == ("inconclusive", True)
