"""`jido report --prometheus`, read back by Prometheus's own parsers."""

import gzip
import shutil
import subprocess

import pytest
from prometheus_client.parser import text_string_to_metric_families

from jido.analysis.disqualification import unproven_cases
from jido.report.documents.cases import tally_of
from jido.report.prometheus import of_results
from jido.schema import store
from jido.schema.record import Notice
from jido.schema.result import Result
from tests.support import made_up
from tests.support.recorded_node import recording
from tests.support.rigs import DATA

STORED = sorted((DATA / "released-b654485").rglob("*.json.gz"))


def parsed(text):
    if shutil.which("promtool"):
        subprocess.run(["promtool", "check", "metrics"], input=text.encode(), check=True)
    samples = [s for family in text_string_to_metric_families(text) for s in family.samples]
    assert len({(s.name, *sorted(s.labels.items())) for s in samples}) == len(samples)
    assert all(s.name.startswith("jido_") and s.timestamp is None for s in samples)

    def values(name, **labels):
        own = (s for s in samples if s.name == f"jido_{name}")
        return [s.value for s in own if labels.items() <= s.labels.items()]

    return values


def test_a_real_h100s_figures_are_in_base_units():
    values = parsed(of_results([recording()]))
    assert values("healthy", kind="qualify") == values("grade", grade="Premium") == [1]
    assert values("case_flops_per_second", op="soak") == [pytest.approx(680.4e12, rel=1e-3)]
    assert values("case_bytes_per_second", op="copy") == [pytest.approx(3039e9, rel=1e-3)]
    assert values("gpu_peak_temperature_celsius") == [69]
    assert values("gpu_power_limit_watts", device="cuda:0") == [700]


@pytest.mark.parametrize("unknown", ["unfinished", "no health"])
def test_unknown_health_is_not_healthy(unknown):
    result = recording()
    if unknown == "unfinished":
        result.complete = False
    else:
        result.qualification.health = None
    values = parsed(of_results([result]))
    assert (values("healthy"), values("health", verdict="unknown")) == ([0], [1])


def test_a_name_stays_text_and_only_the_newest_result_counts():
    old, new = recording(), recording()
    old.node = new.node = 'a"b\\c} 1'
    old.created_at, new.qualification.health.verdict = old.created_at.replace(year=2020), "fail"
    assert parsed(of_results([new, old]))("healthy", machine=new.node) == [0]
    new.node = "a\njido_healthy 1"
    assert parsed(of_results([new]))("healthy") == [0]


def test_a_node_that_lost_a_gpu_does_not_keep_its_earlier_pass():
    old, new = recording(), recording()
    old.node = new.node = None
    old.machine.host_id = new.machine.host_id = "one"
    new.machine.fingerprint, new.machine.former_fingerprint = "0" * 64, None
    old.created_at, new.qualification.health.verdict = old.created_at.replace(year=2020), "fail"
    values = parsed(of_results([new, old]))
    assert old.machine.id != new.machine.id
    assert values("healthy") == values("healthy", machine=new.machine.id) == [0]


@pytest.mark.parametrize(
    ("mode", "code", "status"),
    [
        ("eager", "unchecked", "unchecked"),
        *(
            ("custom", code, "disqualified")
            for code in ("unchecked", "weak_check", "above_ceiling")
        ),
    ],
)
def test_a_case_that_was_not_shown_to_be_right_is_not_ok(mode, code, status):
    result = made_up.result(made_up.case(mode=mode, warnings=[Notice(code=code, message="")]))
    values = parsed(of_results([result]))
    assert (values("case_ok"), values("cases", status=status)) == ([0], [1])
    assert bool(values("case_seconds")) == (status == "unchecked")
    assert (tally_of(result), unproven_cases(result)) == (f"1 {status}", result.results)


def test_every_stored_kind_of_result_gives_its_cases():
    results = [Result.model_validate_json(gzip.decompress(each.read_bytes())) for each in STORED]
    assert {each.kind for each in results} == {"run", "model", "qualify", "profile"}
    for result in results:
        values = parsed(of_results([result]))
        assert sum(values("cases")) == len(values("case_ok")) == len(result.results)
        assert bool(values("healthy")) == bool(result.qualification)


def test_the_textfile_is_replaced_whole_and_never_keeps_an_old_verdict(cli, folder):
    store.save(recording(), folder / "a.json")
    textfile = folder / "jido.prom"
    cli("report", "a.json", "--prometheus", "-o", "jido.prom")
    with textfile.open() as being_read:
        (folder / "a.json").write_text("{")
        cli("report", "a.json", "--prometheus", "-o", "jido.prom", code=1)
        assert parsed(being_read.read())("healthy") == [1]
    values = parsed(textfile.read_text())
    assert values("healthy") == values("result_readable") == [0]
    assert (
        "something else" in cli("report", "b.json", "--prometheus", "-o", "a.json", code=2).stderr
    )
    assert sorted(path.name for path in folder.iterdir()) == ["a.json", "jido.prom"]


def test_a_damaged_result_in_a_folder_has_unknown_health(cli, folder):
    (folder / "nodes").mkdir()
    text = (DATA / "result-v1.json").read_text()
    (folder / "nodes" / "a.json").write_text(text)
    (folder / "nodes" / "b.json").write_text(text[:500])
    lines = cli("report", "nodes", "--prometheus").stdout.splitlines()
    assert 'jido_health{file="b.json",verdict="unknown"} 1' in lines
