"""What the server makes of honest, altered and odd documents, and of old databases."""

import gzip
import json
import sqlite3
from contextlib import closing, suppress

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from hypothesis import given, settings
from hypothesis import strategies as st

from jido.analysis import rates
from jido.errors import JidoError
from jido.harness.cases import Observed, build_case
from jido.schema.ornn import OrnnClaim
from jido.server import access, database, tables
from jido.server.archive import Archive, Query
from jido.server.audit import verify
from jido.server.intake import take_in
from jido.server.limits import Unacceptable
from tests.support.made_up import CEILINGS, case, result
from tests.support.ornn_reports import ornn_report
from tests.support.rigs import DATA
from tests.support.serving import Served, a_node, a_run, stand_in_node


def taken(document):
    return take_in(json.dumps(document).encode())


def case_of(node, benchmark):
    return next(each for each in node["results"] if each["params"]["benchmark"] == benchmark)


def test_stored_files_of_the_first_format_match():
    for document in (a_run(), stand_in_node()):
        audit = taken(document).audit
        assert (audit.status, audit.checked > 20) == ("matches", True), audit


def test_a_raised_rate_is_named_with_its_size_and_does_not_reach_the_score():
    node = a_node(speed=0.8)
    case_of(node, "matmul_max_bf16")["tflops"] *= 1.25
    run = taken(node)
    (found,) = run.audit.mismatches
    assert (found.figure.endswith("cuda:0: tflops"), found.difference_pct) == (True, 25)
    assert (run.columns["verdict"], run.columns["grade"]) == ("mismatch", "Standard")


@pytest.mark.parametrize(
    ("change", "figure"),
    [
        (lambda n: n["qualification"]["scores"].update(grade="Premium"), "scores.grade"),
        (lambda n: n["qualification"]["health"].update(verdict="pass"), "health.verdict"),
        (lambda n: case_of(n, "copy")["timing"].update(median_s=1e-3), "timing.median_s"),
        (lambda n: case_of(n, "copy").update(timing=None), "status"),
        (lambda n: case_of(n, "copy")["timing"].update(ci95_s=[1, 1]), "ci95_s[0]"),
    ],
)
def test_any_figure_that_does_not_follow_from_the_samples_is_a_mismatch(change, figure):
    node = a_node(speed=0.8)
    change(node)
    assert taken(node).audit.mismatches[0].figure.endswith(figure)


def test_lowered_references_do_not_pass_under_a_profiles_name():
    node = a_node(speed=0.5)
    scores = node["qualification"]["scores"]
    scores["profile"]["references"].update(bw_gbs=2981 / 2, fp8_tflops=1402.6 / 2)
    scores["ornn_i"] *= 2
    assert "scores.ornn_i" in [each.figure for each in taken(node).audit.mismatches]


def test_consistent_samples_above_the_ceiling_are_implausible_whatever_peak_is_claimed():
    node = a_node(speed=1.5)
    for device in node["machine"]["devices"]:
        device.update(peak_tflops={"bf16": 9999}, peak_bandwidth_gbs=99999)
    audit = taken(node).audit
    assert audit.status == "implausible"
    assert any("matmul_max_bf16" in each for each in audit.implausible)


def run_with_ceilings():
    named = case(time_s=4e-2, shape="1024x1024x1024", device="cpu", threads=2)
    run = result()
    run.ceilings = [CEILINGS]
    problem = rates.problem_of(named)
    run.results = [build_case(named, Observed(), run.machine, named.timing, problem, CEILINGS)]
    return run.model_dump(mode="json")


@pytest.mark.parametrize(
    ("change", "figures"),
    [
        (lambda run: None, []),
        (lambda run: run["results"][0].update(peak_share_pct=99), ["peak_share_pct"]),
        (lambda run: run["results"][0].update(bound="memory"), ["bound"]),
        (lambda run: run["ceilings"][0]["tflops"].update(fp32=0.1), ["peak_share_pct"]),
        (lambda run: run.pop("ceilings"), ["peak_share_pct", "bound"]),
    ],
)
def test_a_share_and_its_bound_follow_from_the_stored_ceilings(change, figures):
    run = run_with_ceilings()
    change(run)
    audit = taken(run).audit
    assert [each.figure.rpartition(": ")[2] for each in audit.mismatches] == figures
    assert audit.status == ("mismatch" if figures else "matches")


def test_a_stored_ceiling_beyond_the_cpu_is_implausible():
    run = run_with_ceilings()
    run["ceilings"][0]["tflops"]["bf16"] = 5000
    audit = taken(run).audit
    assert (audit.status, audit.mismatched) == ("implausible", 0)
    assert audit.implausible[0].startswith("the bf16 ceiling of 5000 TFLOPS is beyond this CPU")


def test_an_ornn_report_that_dropped_a_failed_gpu_is_a_mismatch():
    audit = taken(ornn_report(gpu_1={"bf16": {"error": "failed"}})).audit
    assert ("scores.qualification", "incomplete") in [
        (m.figure, m.recomputed) for m in audit.mismatches
    ]


@pytest.mark.parametrize(
    ("changes", "wrong"),
    [
        ({}, []),
        ({"ornn_i": 100.009}, []),
        ({"ornn_i": 100.02}, ["ornn_i"]),
        ({"qualification": "Standard"}, ["qualification"]),
        ({"components": {"bw": 1, "fp8": 1}}, ["ornn_t", "qualification"]),
        ({"components": {"bw": 1, "fp8": 1}, "ornn_t": None, "qualification": None}, []),
    ],
)
def test_verify(changes, wrong):
    whole = {
        "components": dict.fromkeys(["bw", "fp8", "bf16", "ar"], 1),
        "qualification": "Premium",
    }
    found = verify(OrnnClaim(**{**whole, "ornn_i": 100, "ornn_t": 100, **changes}))
    assert [each.metric for each in found.metric_details if not each.match] == wrong
    assert found.status == ("mismatch" if wrong else "verified")


def leaves(value, path=()):
    inner = (
        value.items()
        if isinstance(value, dict)
        else enumerate(value[:2])
        if isinstance(value, list)
        else ()
    )
    return [path, *(found for key, each in inner for found in leaves(each, (*path, key)))]


def small_node():
    node = stand_in_node()
    node["results"] = [
        case_of(node, name) for name in ("matmul_max_bf16", "soak", "all_reduce_large", "copy")
    ]
    return node


ORIGINALS = [
    json.dumps(each) for each in (a_run(), small_node(), ornn_report(), run_with_ceilings())
]
ODD = [None, 0, -1, 1e-30, 1e308, 10**400, "", "\0", "0x0x0", "cpu", [], {}, True]


@settings(max_examples=500)
@given(st.sampled_from(ORIGINALS), st.randoms(use_true_random=False), st.sampled_from(ODD))
@pytest.mark.slow
def test_a_document_with_one_odd_value_is_judged_or_refused(original, rng, odd):
    """Generated documents hardly ever pass the schema. These reach the arithmetic."""
    inner = document = json.loads(original)
    *parents, last = rng.choice(leaves(document)[1:])
    for key in parents:
        inner = inner[key]
    inner[last] = odd
    with suppress(Unacceptable):
        assert json.loads(taken(document).audit.model_dump_json())["status"]


def test_the_migrations_make_todays_tables(new_database):
    with database.opened(str(new_database())) as engine, engine.connect() as connection:
        assert compare_metadata(MigrationContext.configure(connection), tables.metadata) == []


@pytest.mark.parametrize("dump", sorted(DATA.glob("server-v*.sql.gz")))
def test_a_database_of_each_version_opens_whole(dump, tmp_path):
    with closing(sqlite3.connect(tmp_path / "old.db")) as connection:
        connection.executescript(gzip.decompress(dump.read_bytes()).decode())
    with database.opened(str(tmp_path / "old.db")) as engine:
        archive = Archive(engine, "lab")
        bodies = [json.loads(archive.body(row)) for row in archive.rows(Query())]
        assert [key["team"] for key in access.list_keys(engine)] == ["lab"]
        assert all(row["measured"] for row in archive.rows(Query()))
    assert len(bodies) == 2
    assert stand_in_node() in bodies


def test_the_commands_for_keys_leave_an_old_database_as_it_is(cli, folder):
    with closing(sqlite3.connect("old.db")) as connection:
        connection.executescript(gzip.decompress((DATA / "server-v1.sql.gz").read_bytes()).decode())
    cli("keys", "create", "other", "--database=old.db")
    cli("keys", "revoke", "1", "--database=old.db")
    found = json.loads(cli("keys", "list", "--json", "--database=old.db").stdout)
    assert [(x["team"], bool(x["revoked_at"])) for x in found] == [("lab", True), ("other", False)]
    with closing(sqlite3.connect("old.db")) as connection:
        assert connection.execute("SELECT * FROM alembic_version").fetchall() == [("1",)]


@pytest.mark.slow
@pytest.mark.parametrize("workers", [1, 2])
def test_after_a_clean_stop_the_file_alone_is_the_whole_database(folder, workers):
    kept, deleted = a_run(), a_run()
    with Served(folder / "a.db", folder, f"--workers={workers}") as served:
        client = served.client("lab")
        assert [client.post(each).status_code for each in (deleted, kept)] == [201, 201]
        assert client.ask("DELETE", f"runs/{deleted['run_id']}").status_code == 204
        served.process.terminate()
        served.process.wait()
    (folder / "copy.db").write_bytes((folder / "a.db").read_bytes())
    with closing(sqlite3.connect("copy.db")) as connection:
        assert connection.execute("SELECT run_id FROM runs").fetchall() == [(kept["run_id"],)]


def test_a_later_or_foreign_database_is_refused(tmp_path):
    with database.opened(str(tmp_path / "a.db")) as engine, engine.begin() as connection:
        connection.exec_driver_sql("UPDATE alembic_version SET version_num = '999'")
    (tmp_path / "b.db").write_text("notes" * 100)
    for name, cause in (("a.db", "Upgrade jido"), ("b.db", "not a database")):
        with pytest.raises(JidoError, match=cause), database.opened(str(tmp_path / name)):
            pass
