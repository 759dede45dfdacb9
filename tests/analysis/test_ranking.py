"""Every report, `recommend` and `compare` give one answer about what is faster."""

import csv
import gzip
import io
import json
from datetime import timedelta

import pytest

import jido
from jido.analysis import stats
from jido.analysis.comparison.history import histories
from jido.analysis.comparison.machines import on_one_hardware, rank_machines
from jido.recommend import evidence
from jido.report import markdown, spreadsheet, terminal
from jido.report.documents import machines, run
from jido.schema import store
from jido.schema.machine import Machine, Scan
from jido.schema.result import Result, Speedup
from jido.server.audit import audit
from tests.support.made_up import CONTENDED, case, result, rounds, timing
from tests.support.rigs import DATA

QUALIFICATION = DATA / "qualify-v1-standin.json.gz"
RELEASED = DATA / "released-0.1.0"


def shown(document):
    return " ".join(" ".join(line.plain for line in terminal.render(document, 80)).split())


def fastest(made):
    """The rows of that table, which is the same in every format."""
    (section,) = (each for each in run.document(made).sections if each.title == "Fastest")
    return [[getattr(cell, "text", cell) for cell in row] for row in section.blocks[0].rows]


def places(made):
    rows = csv.DictReader(io.StringIO(spreadsheet.of_results([made])))
    return [row["place"] for row in rows]


def with_one_process(time_s, **facts):
    alone = timing(rounds(time_s, 0.05, processes=1, seed=3), **facts)
    return result(case("onnxruntime", 841e-6), case("llama.cpp", time_s, timing=alone))


def test_a_wide_gap_is_slower_though_one_side_had_one_process():
    made = with_one_process(1.39e-3)
    assert places(made) == ["fastest", "slower"]
    assert fastest(made) == [["matmul", "fp32", "onnxruntime", "1.19 TFLOPS"]]
    timings = [each.timing for each in made.results]
    assert stats.speedup(*timings, "median", 0.05, 2000).verdict == "slower"


@pytest.mark.parametrize(
    "made",
    [
        with_one_process(1e-3),
        with_one_process(1.39e-3, interleaved=False),
        result(case("onnxruntime"), case("llama.cpp", 3e-3, warnings=CONTENDED)),
    ],
)
def test_what_luck_drift_or_contention_could_explain_is_inconclusive_and_no_tie(made):
    assert places(made) == ["inconclusive", "inconclusive"]
    for text in (shown(run.document(made, brief=True)), markdown.render(run.document(made))):
        assert "inconclusive: llama.cpp" in text
        assert not any(word in text for word in ("~", "tied", "same:"))


def test_an_upload_judged_by_the_first_releases_rule_still_matches():
    made = with_one_process(1.39e-3)
    first, second = made.results
    found = stats.speedup(first.timing, second.timing, "median", 0.05, 1)
    older = {"verdict": "inconclusive", "baseline": first.label, "method": "wall_clock"}
    second.speedup = Speedup(ratio=found.ratio, ci95=found.ci95, **older)
    for each in made.results:
        each.tflops = 2 * 8**3 / each.timing.median_s / 1e12
    assert (found.verdict, audit(made).status) == ("slower", "matches")


@pytest.mark.parametrize("elsewhere", ["unsupported", "crashed", "incorrect", None])
def test_a_figure_stands_beside_the_name_that_earned_it(elsewhere):
    shapes = ["8x8x8", "9x9x9", "10x10x10"]
    cases = [case("numpy", 1e-3, shape) for shape in shapes] + [case("mine", 5e-4)]
    cases += [case("mine", shape=shape, status=elsewhere) for shape in shapes[1:] if elsewhere]
    cases += [case("jax", 4e-3, shape) for shape in shapes]
    ((_, _, name, rate, *others),) = fastest(result(*cases))
    assert (name, rate) == ("numpy", "1.00 TFLOPS")
    assert others == (
        [] if elsewhere == "incorrect" else ["faster at some shapes: mine (2.00 TFLOPS)"]
    )


def of_generation(family, day):
    """None is as the first release stored it, which agrees with any."""
    made = result(case())
    made.run_id, made.created_at = f"day-{day}", made.created_at + timedelta(days=day)
    if family:
        made.machine.former_fingerprint = made.machine.fingerprint
        made.machine.fingerprint = str(family) * 32
        made.machine.cpu.family, made.machine.cpu.model_number = family, 17
    return made


def test_an_old_result_does_not_join_two_generations_of_cpu():
    old, zen4, zen5 = (of_generation(family, day) for day, family in enumerate([None, 25, 26]))
    assert [len(visits) for visits in histories([old, zen4, zen5])] == [2, 1]
    assert (on_one_hardware([old, zen5]), on_one_hardware([old, zen4, zen5])) == (True, False)
    assert jido.compare(old, zen4).differences == []
    differences = {each.name: (each.a, each.b) for each in jido.compare(zen4, zen5).differences}
    assert differences["cpu generation"] == ("family 25, model 17", "family 26, model 17")
    assert "family 25, model 17" in markdown.render(run.document(zen4))


def test_the_first_releases_files_read_plainly():
    kernels, model = (jido.load(RELEASED / name) for name in ("run.json", "model.json"))
    text = markdown.render(run.document(model))
    assert "73000 runs/s" in text
    assert not any(words in text for words in ("0e+00", "Backend by operation"))
    assert "2 usable cores, 23.5 GiB" in shown(machines.document([kernels, model]))


def test_report_and_recommend_agree_on_a_contended_file(cli, folder):
    """One is first at two shapes by a little, and the other at one by much."""
    times = {"jax": (1.0, 1.0, 1.9), "pytorch": (1.1, 1.1, 1.0)}
    cases = [
        case(name, ms / 1e3, f"{n}x64x64", timing=noisy, warnings=CONTENDED, device="cpu")
        for name, own in times.items()
        for n, ms in enumerate(own, start=1)
        for noisy in [timing(rounds(ms / 1e3, 0.8, count=6, seed=n))]
    ]
    made = result(*cases)
    made.machine = jido.scan().machine
    store.save(made, folder / "a.json")
    answer = json.loads(cli("recommend", "a.json", "--device=cpu", "--json").stdout)
    ((_, _, name, _, others),) = fastest(made)
    assert (name, others) == ("pytorch", "inconclusive: jax")
    for pick in (answer["backend"], *answer["kernels"]):
        assert (pick["value"], pick["tied"], pick["inconclusive"]) == ("pytorch", [], ["jax"])


def test_two_qualifications_are_ranked_as_compare_judges_them():
    a, b = (Result.model_validate_json(gzip.decompress(QUALIFICATION.read_bytes())) for _ in "ab")
    b.machine.host_id = "another"
    for each in b.results:
        for field in ("timing", "clock_timing"):
            if old := getattr(each, field):
                for entry in old.rounds:
                    entry.samples_s = [sample * 1.35 for sample in entry.samples_s]
                setattr(each, field, timing(old.rounds, None, method=old.method))
    verdicts = {each.case_id: each.verdict for each in jido.compare(a, b).cases}
    ranked = [task[1] for task in rank_machines([a, b]) if task[1].place]
    assert [each.place for each in ranked] == [verdicts[each.row.case.case_id] for each in ranked]
    assert sum(each.place == "slower" for each in ranked) > 20
    slower = list(verdicts.values()).count("slower")
    assert f"0 faster, {slower} slower" in shown(machines.document([a, b]))


def test_one_more_backend_does_not_make_a_machine_faster_than_itself():
    a, b = result(case("numpy")), result(case("numpy", seed=1), case("jax", 3e-4))
    (task,) = rank_machines([a, b])
    assert [(each.row.case.label, each.place) for each in task.values()] == [("numpy", "same")] * 2
    top = machines.document([a, b], names=["a", "b"]).sections[0].blocks[-1]
    assert "These ran different backends: b has jax." in top.text


@pytest.mark.parametrize("fingerprint", ["f", "e"])
def test_a_gap_between_backends_is_said_to_be_one_at_the_top(fingerprint):
    a, b = result(case("numpy")), result(case("jax", 3e-4))
    b.machine.fingerprint = fingerprint * 64
    top = machines.document([a, b], names=["a", "b"]).sections[0].blocks[-1]
    assert top.tone == "warn"
    assert "In 1 task the gap is between backends as well as machines." in top.text


def test_one_machine_under_two_fingerprints_is_one_machine(folder, monkeypatch):
    monkeypatch.setattr(Machine, "fingerprints", ["f" * 64, "e" * 64])
    monkeypatch.setattr(Machine, "same_hardware", lambda self, other: self.cpu == other.cpu)
    old, new = result(case()), result(case(seed=1))
    old.machine.fingerprint, old.run_id = "e" * 64, "old"
    for each in (old, new):
        filed = folder / "jido-results" / each.machine.fingerprint[:12]
        filed.mkdir(parents=True)
        store.save(each, filed / "a.json")
    compared = jido.compare(old, new)
    assert (compared.same_host, compared.differences) == (True, [])
    assert [len(visits) for visits in histories([old, new])] == [2]
    found, notices = evidence.read_results([], new.machine, []), []
    scan = Scan(machine=new.machine, environment=new.environment)
    assert (len(evidence.settle_machine(found, scan, True, notices)[1]), notices) == (2, [])
