"""What a release wrote, and all that it promised, still works. See the data's README."""

import csv
import gzip
import inspect
import json
import pkgutil

import pytest

import jido
from jido.analysis.opening import open_paths
from jido.cli.main import group
from jido.fleet.hosts import load_roster
from jido.report.document import Note, Section
from jido.report.html import (
    CONTENT_SECURITY_POLICY,
    environment,
    history_page,
    machines_page,
    run_page,
)
from tests.support.releases import FINISHED, restored, stored, text_of
from tests.support.rigs import DATA
from tests.support.serving import Client, Served

# What the manual of b654485 shows.
NAMES = {
    "jido": "run model tune profile scan load compare measure JidoError UsageError GateError",
    "jido.ops": "Operation Operand Problem OPERATIONS",
    "jido.backends": "Backend",
    "jido.backends.adapter": "Accelerator ByOperation NoDevice Program Target Unsupported",
    "jido.dtypes": "DTYPES",
    "jido.analysis.opening": "open_paths",
    "jido.report.html": "run_page machines_page history_page environment CONTENT_SECURITY_POLICY",
    "jido.report.document": "Note Section",
}
GATE = "threshold fail-on-slower fail-on-inconclusive"
RUN = f"""bench shape dtype backend device cpu cuda metal mode xla threads causal backward sweep
    suite kernel external op env baseline stat budget timeout warmup iterations processes warm-cache
    graph no-power check-only {GATE}"""
QUALIFY = """compute-only memory-only interconnect-only expect require profile reference soak device
    cpu timeout no-cross-check"""
ENGINE = """batch prompt-tokens dim inputs dtype backend mode device cpu threads env repeats timeout
    trust-remote-code"""
MODEL = f"{ENGINE} new-tokens quality"
TUNE = f"{ENGINE} max-p99 max-error budget write streams"
PROFILE = f"{ENGINE} backward replay budget write"
SERVER = "url api-key"
RESULT = f"o output resume upload publish q quiet {SERVER}"
FLEET = f"""slurm nodes nodelist partition account reservation time time-limit slurm-option hosts
    ssh-config parallel python install node-timeout fail-on-outliers {RESULT}"""
KEYWORDS = {
    "run": f"{RUN} inputs resume",
    "model": f"{MODEL} models resume",
    "tune": f"{TUNE} model",
    "profile": f"{PROFILE} model",
}
FLAGS = {
    "info": "json check record replay",
    "setup": "cuda12 cuda13 dry-run list remove",
    "run": f"{RUN} {RESULT} dry-run",
    "qualify": f"{QUALIFY} {RESULT} list dry-run",
    "model": f"{MODEL} {RESULT}",
    "tune": f"{TUNE} {RESULT} json",
    "profile": f"{PROFILE} {RESULT} no-replay json",
    "report": """chart html markdown csv json plain tails bench op dtype backend device shape model
        case ceilings profile reference""",
    "recommend": """model context batch kv-bits memory shape bench dtype causal device replay write
        json""",
    "compare": f"json markdown csv {GATE}",
    "inspect": "json",
    "upload": f"{SERVER} publish verify no-verify format dry-run",
    "runs list": f"{SERVER} all machine limit json",
    "runs publish": SERVER,
    "runs withdraw": SERVER,
    "runs delete": f"{SERVER} yes",
    "serve": "database host port workers rate-limit max-body-mib request-timeout",
    "keys create": "name rate-limit database",
    "keys list": "json database",
    "keys revoke": "database",
    "fleet run": f"{FLEET} {RUN}",
    "fleet qualify": f"{FLEET} {QUALIFY} no-between-nodes interface",
    "fleet report": "html markdown json exclude plain fail-on-outliers",
}


def lost(then, now, place=""):
    """The places where `now` lacks a value of `then`, or has another. It may have more fields."""
    if isinstance(then, dict) and isinstance(now, dict):
        return [
            found
            for key, value in then.items()
            for found in lost(value, now.get(key, ...), f"{place}.{key}")
        ]
    if isinstance(then, list) and isinstance(now, list) and len(then) == len(now):
        pairs = enumerate(zip(then, now, strict=True))
        return [found for n, (a, b) in pairs for found in lost(a, b, f"{place}.{n}")]
    return [] if then == now else [place]


@pytest.mark.parametrize("module", NAMES)
def test_the_documented_names_still_exist(module):
    found = pkgutil.resolve_name(module)
    assert [name for name in NAMES[module].split() if not hasattr(found, name)] == []


@pytest.mark.parametrize("path", FLAGS)
def test_the_documented_commands_and_flags_still_exist(path):
    command = group
    for word in path.split():
        command = command.commands[word]
    flags = {
        flag.lstrip("-") for each in command.params for flag in each.opts + each.secondary_opts
    }
    assert set(FLAGS[path].split()) - flags == set()


@pytest.mark.parametrize("name", KEYWORDS)
def test_the_documented_keywords_still_exist(name):
    keywords = f"{KEYWORDS[name]} output save on_progress".replace("-", "_").split()
    assert set(keywords) - set(inspect.signature(getattr(jido, name)).parameters) == set()


@pytest.mark.parametrize("name", [*FINISHED, "fleet/a.json"])
def test_every_stored_value_survives_loading(released, name):
    assert lost(stored(name), jido.load(name).model_dump(mode="json")) == []


def test_a_killed_run_opens_with_the_cases_in_its_journal(cli, released):
    lines = text_of("interrupted.json.journal").splitlines()
    cases = [case for line in lines for case in json.loads(line)["cases"]]
    whole = {**stored("interrupted.json"), "results": cases}
    assert (len(cases), whole["complete"]) == (2, False)
    assert lost(whole, jido.load("interrupted.json").model_dump(mode="json")) == []
    assert "48x48x48" in cli("report", "interrupted.json").stdout


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "shown"), list(zip(FINISHED, ("product", "llama.cpp", "all_gather"), strict=True))
)
def test_each_kind_of_result_is_reported_and_compared(cli, released, name, shown):
    assert shown in cli("report", name).stdout
    assert lost(stored(name), json.loads(cli("report", name, "--json").stdout)) == []
    timed = [case["case_id"] for case in stored(name)["results"] if case["timing"]]
    compared = jido.compare(name, name).cases
    assert sorted(case.case_id for case in compared) == sorted(timed)
    assert {case.ratio for case in compared} == {1}


def test_the_csv_columns_keep_their_names(cli, released):
    for command, files in (("report", FINISHED), ("compare", ("run.json", "run.json"))):
        columns = next(csv.reader(cli(command, *files, "--csv").stdout.splitlines()))
        promised = next(csv.reader(text_of(f"{command}-columns.csv").splitlines()))
        assert [name for name in promised if name not in columns] == []


def test_advice_rests_on_the_stored_measurements(cli, released):
    asked = ("recommend", *FINISHED, "--replay=recording", "--shape=64x64x64", "--dtype=fp32")
    advice = cli(*asked, "--bench=matmul", "--json").stdout
    assert stored("run.json")["run_id"] in advice


def test_the_documented_calls_make_pages(released):
    results = open_paths(["run.json", "fleet/a.json"])
    notes = Section("Notes", [Note("Measured after the driver update.")])
    extra = {"nav": [("Home", "/")], "above": [notes]}
    pages = machines_page(results, **extra), history_page(results, **extra)
    for page in (*pages, run_page(results[0], **extra)):
        assert "after the driver update" in page
        assert '<a href="/">Home</a>' in page
    assert {"nav", "content"} <= set(environment().get_template("jido/base.html").blocks)
    assert environment().get_template("jido/macros.html").name == "jido/macros.html"
    assert "style-src 'unsafe-inline'" in CONTENT_SECURITY_POLICY


def test_a_fleet_folder_opens_whole(cli, released):
    roster = load_roster(released / "fleet").model_dump(mode="json")
    assert lost(stored("fleet/_fleet.json"), roster) == []
    report = json.loads(cli("fleet", "report", "fleet", "--json").stdout)
    assert [group["nodes"] for group in report["groups"]] == [["a", "b", "c"]]
    assert list(report["missing"]) == ["down"]


def test_a_recording_replays_as_it_was_scanned(released):
    then, now = stored("scan.json"), jido.scan(replay="recording").model_dump(mode="json")
    assert now["machine"]["former_fingerprint"] == then["machine"].pop("fingerprint")
    assert (then["environment"].pop("jido"), now["environment"]["jido"]) == (
        "0.1.0",
        jido.__version__,
    )
    assert lost(then, now) == []


def test_todays_server_agrees_with_every_stored_figure(cli, released, one_server):
    client = one_server.client()
    names = (*FINISHED, "fleet/a.json")
    done = cli("upload", *names, "--url", client.url, "--api-key", client.key)
    assert done.stdout.count("Verdict: matches") == len(names)


@pytest.mark.slow
def test_a_servers_database_gives_the_same_replies_to_the_same_key(new_database, tmp_path):
    location = new_database()
    then = restored(location)
    with Served(location, tmp_path) as served:
        client = Client(served.url, then["key"])
        now = {route: client.get(route) for route in then["replies"]}
        assert lost(then["replies"], now) == []
        for document in map(stored, FINISHED):
            cases = client.get(f"runs/{document['run_id']}")["results"]
            assert [c["timing"] for c in cases] == [c["timing"] for c in document["results"]]


SECOND = sorted((DATA / "released-b654485").rglob("*.json.gz"))


@pytest.fixture(params=SECOND, ids=lambda path: path.name.removesuffix(".json.gz"))
def second(request, folder):
    (folder / "old.json").write_bytes(gzip.decompress(request.param.read_bytes()))
    return json.loads((folder / "old.json").read_text(encoding="utf-8"))


def test_the_second_release_left_every_kind_of_result():
    assert len(SECOND) == 11


def test_the_second_releases_results_open_whole(second):
    result = jido.load("old.json")
    assert lost(second, result.model_dump(mode="json")) == []
    assert "<table" in run_page(result)


@pytest.mark.slow
def test_the_second_releases_results_are_reported_and_match(cli, second, one_server):
    assert lost(second, json.loads(cli("report", "old.json", "--json").stdout)) == []
    assert {case.ratio for case in jido.compare("old.json", "old.json").cases} == {1}
    if second["complete"]:
        client = one_server.client()
        done = cli("upload", "old.json", "--url", client.url, "--api-key", client.key)
        assert "Verdict: matches" in done.stdout
