"""Honest uploads of every release match, and no doctored figure does or is shown."""

import copy
import json
import uuid
import zlib
from datetime import datetime, timedelta, timezone

import pytest
import requests
import sqlalchemy as sa
from alembic import command
from alembic.config import Config

from jido.server import database, intake, tables
from jido.server.archive import Archive, Query
from tests.support.rigs import DATA
from tests.support.serving import a_node, a_run, stand_in_node
from tests.support.uploads import at, uploaded

HONEST = sorted(
    path.name.split(".")[0]
    for each in ("first", "second")
    for path in DATA.glob(f"uploads/{each}-*")
)

# Facts, samples and prose. All else is derived.
FACTS = """
run_id created_at complete duration_s format schema_version kind node settings machine environment
ceilings models rounds warnings notices notes reason message
results.case_id results.op results.op_version results.built_in results.dims results.params
results.count results.backend results.mode results.device results.threads results.status
results.compute_dtype results.implementation results.compile_s results.peak_memory_bytes
results.gpu_clock_mhz results.gpu_temperature_c results.power_w results.error results.quality
results.samples_per_call results.dtype results.shape timing.method timing.interleaved
timing.calls_per_sample timing.warmup_calls timing.yardstick_gflops timing.span_s
candidates.confirmed candidates.mode
profile.model profile.backend profile.device profile.from_trace profile.is_local phases.name
phases.profiled_s operators.op operators.shape operators.params operators.dtype operators.phase
operators.calls operators.layers operators.passes_s operators.replayable operators.not_replayed
runbook_version options steps before after xids xid_sources searches traces qualification.devices
findings profile.source profile.name cross_checks.tool cross_checks.theirs cross_checks.benchmark
cross_checks.device
"""
OTHER_WORD = {
    "compute": "memory", "memory": "compute", "faster": "slower", "slower": "faster",
    "same": "faster", "inconclusive": "same", "Premium": "Below", "pass": "fail", "warn": "pass",
    "chosen": "not_chosen", "not_chosen": "chosen", "over_error": "not_chosen", "random": "text",
}  # fmt: skip


def derived_leaves(part, path=()):
    names = [key for key in path if isinstance(key, str)]
    if {*names[-1:], ".".join(names[-2:])} & set(FACTS.split()):
        return
    if isinstance(part, dict) and part.get("replayable") is False:  # jido lacks its operation.
        part = {**part, "flops": None, "bytes": None}
    if isinstance(part, dict | list):
        for key, inner in part.items() if isinstance(part, dict) else enumerate(part):
            yield from derived_leaves(inner, (*path, key))
    elif part is not None:
        yield path


def about(value):
    return pytest.approx(value, rel=2e-3) if isinstance(value, float) else value


def doctored(document, path):
    changed = {**document, path[0]: copy.deepcopy(document[path[0]]), "run_id": uuid.uuid4().hex}
    value = at(document, path)
    if isinstance(value, str):
        value = OTHER_WORD.get(value, value + "2")
    else:
        value = not value if isinstance(value, bool) else value * 3 or 1
    at(changed, path[:-1])[path[-1]] = value
    return changed


def one_of_each_field(document):
    """The last, since the first case of a task is only its own baseline."""
    paths = derived_leaves(document)
    return list({tuple(k for k in path if isinstance(k, str)): path for path in paths}.values())


@pytest.fixture
def team(server):
    return server.client()


def judged(team, document):
    """Its verdict, and what the server derived."""
    reply = team.post(document, publish=True)
    assert reply.status_code == 201, reply.text
    return reply.json()["verdict"], team.get(f"runs/{document['run_id']}/derived")


def page_of(team, document):
    reply = requests.get(f"{team.url}/runs/{document['run_id']}", timeout=120)
    assert reply.status_code == 200
    return reply.text


@pytest.mark.parametrize("name", HONEST)
def test_a_released_clients_upload_matches(team, name):
    verdict = team.post(uploaded(name)).json()["verdict"]
    assert (verdict["status"], verdict["mismatches"]) == ("matches", [])


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["run", "model", "tune", "profile", "qualify"])
def test_every_derived_field_is_checked_and_served_as_derived(team, kind):
    honest = uploaded(f"second-{kind}")
    _, true = judged(team, honest)
    paths = one_of_each_field(honest)
    assert len(paths) >= 15
    for path in paths:
        verdict, shown = judged(team, doctored(honest, path))
        assert verdict["status"] == "mismatch", path
        if path[:2] != ("tuning", "choice") or path[-1] != "case_id":  # The choice is the search's.
            assert at(shown, path) == about(at(true, path)), path


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "invented", "path", "right"),
    [
        ("unit-changed", "2980 TB/s", ("results", 15, "metrics", 0, "unit"), "GB/s"),
        ("speedup-without-baseline", "44.0x", ("results", 6, "speedup", "ratio"), 0.0832),
        ("shape-with-space", "0.400", ("results", 0, "tflops"), 0.06053),
        ("health-hidden-by-version", None, ("qualification", "health", "verdict"), "fail"),
    ],
)
def test_a_doctored_file_is_a_mismatch_and_its_page_has_the_true_figure(
    team, name, invented, path, right
):
    document = uploaded(name)
    verdict, shown = judged(team, document)
    assert at(document, path) != about(right)
    assert (verdict["status"], at(shown, path)) == ("mismatch", about(right))
    assert not invented or invented not in page_of(team, document)


def cases_of(node, benchmark):
    return [each for each in node["results"] if each["params"]["benchmark"] == benchmark]


def a_healthy_claim(node):
    node["qualification"]["health"] = {"verdict": "pass", "findings": []}


def without_a_step(node):
    node["results"] = [each for each in node["results"] if each not in cases_of(node, "triad")]


def against_a_lookalike_profile(node):
    profile = node["qualification"]["scores"]["profile"]
    profile.update(name="H100-SXM")


@pytest.mark.parametrize(
    ("change", "figure"),
    [
        (a_healthy_claim, "health.verdict"),
        (without_a_step, "steps[triad].status"),
        (against_a_lookalike_profile, "scores.profile.name"),
        (lambda n: n["qualification"].update(imported_from="ornn-bench"), "imported_from"),
        (lambda n: n["qualification"]["devices"].pop(), "devices (how many)"),
        (
            lambda n: n["machine"]["devices"][0].update(peak_bandwidth_gbs=1700),
            "machine.devices[cuda:0].peak_bandwidth_gbs",
        ),
    ],
)
def test_a_slow_node_cannot_hide_behind_its_facts(team, change, figure):
    change(node := a_node(speed=0.5))
    verdict, shown = judged(team, node)
    assert figure in [each["figure"] for each in verdict["mismatches"]]
    assert shown["qualification"]["health"]["verdict"] == "fail"


@pytest.mark.parametrize("op", ["Matmul", "matmul ", "softmax"])
def test_a_renamed_operation_is_not_taken_on_trust(team, op):
    run = uploaded("second-run")
    for case in run["results"]:
        case.update(op=op, built_in=False, case_id=case["case_id"].replace("matmul", op))
    assert team.post(run).json()["verdict"]["status"] == "mismatch"


def test_a_users_operation_has_one_amount_of_work_for_all_its_cases(team):
    run = uploaded("second-own-op")
    honest = run["results"][0]["tflops"]
    run["results"][0]["tflops"] *= 2
    verdict, shown = judged(team, run)
    assert (verdict["status"], shown["results"][0]["tflops"]) == ("mismatch", pytest.approx(honest))


def test_a_slowdown_cannot_be_called_inconclusive(team):
    _, run = judged(team, uploaded("speedup-without-baseline"))
    for case in run["results"]:
        case["warnings"] = []
    _, run = judged(team, {**run, "run_id": uuid.uuid4().hex})
    run["run_id"] = uuid.uuid4().hex
    run["results"][6]["speedup"]["verdict"] = "inconclusive"
    (found,) = team.post(run).json()["verdict"]["mismatches"]
    assert (found["submitted"], found["recomputed"]) == ("inconclusive", "slower")


def test_rules_that_have_moved_are_no_mismatch_and_todays_are_shown(team):
    node = a_node(speed=0.85)
    today = node["qualification"]["health"]["verdict"]
    a_healthy_claim(node)
    for device in node["machine"]["devices"]:
        device["peak_bandwidth_gbs"] *= 1.05
    verdict, shown = judged(team, node)
    assert (verdict["status"], today) == ("matches", "warn")
    assert shown["qualification"]["health"]["verdict"] == today
    assert shown["machine"] == a_node()["machine"]
    assert [note.split(".")[0] for note in verdict["notes"]] == [
        "The file gives health as pass",
        "The file has other peaks for H100 80GB HBM3",
    ]


@pytest.mark.parametrize(("minutes", "status"), [(5, 201), (120, 422), (4 * 10**9, 422)])
def test_a_run_from_the_future_is_refused(team, minutes, status):
    date = datetime.now(timezone.utc) + timedelta(minutes=minutes)
    reply = team.post(a_run(created_at=date.isoformat()))
    assert (reply.status_code, "Check the clock" in reply.text) == (status, status == 422)


def stored_by_a_release(location, documents):
    """Each with the verdict `matches` and a figure, in the tables of the second version."""
    engine, config = database.connect(database.locate(location)), Config()
    config.set_main_option("script_location", "jido.server:migrations")
    honest = intake.take_in(json.dumps(stand_in_node()).encode())
    with engine.begin() as connection:
        config.attributes["connection"] = connection
        command.upgrade(config, "2")
        for number, document in enumerate(documents, start=1):
            created_at = datetime.fromisoformat(document["created_at"][:19])
            own = {"id": number, "run_id": document["run_id"], "created_at": created_at}
            times = dict.fromkeys(["received_at", "stored_at"], datetime(2026, 1, 1))
            row = {**honest.columns, **own, **times, "team": "lab", "published": False}
            del row["measured"]
            connection.execute(sa.insert(tables.runs).values(**row, machine="m"))
            body = zlib.compress(json.dumps(document).encode())
            audit = '{"status": "matches", "checked": 1}'
            connection.execute(tables.documents.insert().values((number, audit, body)))
            figure = intake.figure_columns({"old": 1.0})
            connection.execute(tables.figures.insert().values(run=number, model="old", **figure))
    engine.dispose()


def test_runs_that_a_release_stored_are_audited_again(new_database):
    huge, future = uploaded("second-run"), a_node(created_at="9999-01-01T00:00:00Z")
    huge["machine"]["memory_bytes"] = 10**400
    documents = [uploaded("health-hidden-by-version"), uploaded("unit-changed"), huge, future]
    stored_by_a_release(location := str(new_database()), documents)
    with database.opened(location) as engine:
        archive = Archive(engine, "lab")
        rows = sorted(archive.rows(Query()), key=lambda row: row["id"])
        verdicts = ["mismatch", "mismatch", "mismatch", "matches"]
        assert [row["verdict"] for row in rows] == verdicts
        assert [archive.audit(row).status for row in rows] == verdicts
        assert (rows[0]["health"], rows[3]["created_at"]) == ("fail", datetime(2026, 1, 1))
        assert "machine.memory_bytes" in archive.audit(rows[2]).notes[0]
        assert [json.loads(archive.body(row)) for row in rows] == documents
        ranked = database.fetch(engine, sa.select(tables.figures.c.run, tables.figures.c.model))
    assert sorted(tuple(each.values()) for each in ranked) == [
        (number, "NVIDIA H100 80GB HBM3") for number in (1, 2, 4)
    ]
