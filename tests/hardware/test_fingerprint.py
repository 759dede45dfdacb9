"""CPUs that share a name are told apart, and old results of the same CPU are still found."""

import json
import re
import sqlite3
import uuid
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
import sqlalchemy as sa

import jido
from jido.analysis.comparison.history import histories
from jido.fleet.assess import assess
from jido.hardware.cpu import read_cpu
from jido.hardware.formats import cpuinfo, macos
from jido.hardware.recording import Replay
from jido.schema.machine import Machine
from jido.schema.result import Result
from jido.server import variants
from tests.support.releases import restored, stored
from tests.support.serving import Client, Served

pytestmark = pytest.mark.usefixtures("released")

OLD = stored("run.json")["machine"]["fingerprint"]
BOARD = "AMD EPYC (2 cores)"


@pytest.fixture
def scan(folder):
    """The recorded Zen 4 machine, with changes to its /proc/cpuinfo."""

    def changed(family=25, model=17, without="(?!)"):
        text = (folder / "recording/proc/cpuinfo").read_text()
        edited = re.sub(r"(?m)^(cpu family\s*: ).*", rf"\g<1>{family}", text)
        edited = re.sub(r"(?m)^(model\s*: ).*", rf"\g<1>{model}", edited)
        (folder / "recording/proc/cpuinfo").write_text(re.sub(without, "", edited))
        machine = jido.scan(replay="recording").machine
        (folder / "recording/proc/cpuinfo").write_text(text)
        return machine

    return changed


def zen3(scan):
    return scan(model=1, without=r" avx512\w*")


def as_released(machine):
    """What jido 0.1.0 stored of it."""
    fields = machine.model_dump(exclude={"cpu": {"family", "model_number"}})
    return Machine.model_validate(
        {**fields, "fingerprint": machine.fingerprints[-1], "former_fingerprint": None}
    )


def result_of(machine, host=None, name="qualify.json"):
    document = {**stored(name), "run_id": uuid.uuid4().hex}
    document["machine"] = {**machine.model_dump(mode="json"), "host_id": host or machine.host_id}
    return document


def test_family_and_model_change_the_fingerprint_and_not_the_former_one(scan):
    machines = [scan(), zen3(scan), scan(model=0), scan(family=26)]
    assert [(m.cpu.family, m.cpu.model_number) for m in machines] == [
        (25, 17),
        (25, 1),
        (25, 0),
        (26, 17),
    ]
    assert len({OLD, *(machine.fingerprint for machine in machines)}) == 5
    assert {machine.fingerprints[-1] for machine in machines} == {OLD}
    assert [machines[0].same_hardware(each) for each in machines] == [True, False, False, False]


def test_a_cpu_without_a_family_keeps_its_fingerprint(scan):
    machine = scan(family="unknown")
    assert (machine.cpu.family, machine.cpu.model_number) == (None, None)
    assert machine.fingerprints == [OLD]


def test_other_systems_state_the_family_in_their_own_way(folder):
    mac = macos.read_sysctl("machdep.cpu.family: 6\nmachdep.cpu.model: 158\n").cpu
    power = cpuinfo.read("processor : 0\ncpu : POWER9\nmodel : 8335\n").cpu
    (folder / "windows").mkdir()
    facts = {"cpu": "AMD64 Family 25 Model 97 Stepping 2, AuthenticAMD"}
    (folder / "windows/recording.json").write_text(json.dumps({"facts": facts}))
    windows = read_cpu(Replay(folder / "windows"))
    found = [(cpu.family, cpu.model_number) for cpu in (mac, power, windows)]
    assert found == [(6, 158), (None, None), (25, 97)]


def test_an_old_result_matches_where_its_lasting_facts_agree(scan):
    old = jido.load("run.json").machine
    older_kernel, no_caches, more_cache = scan(without=" avx512_bf16"), scan(), scan()
    older_kernel.cpu.microarchitecture = "zen3"
    no_caches.cpu.caches = []
    more_cache.cpu.caches[-1].size_bytes *= 3
    for machine, same in [
        (scan(), True),
        (older_kernel, True),
        (no_caches, True),
        (more_cache, False),
        (zen3(scan), False),
        (as_released(zen3(scan)), False),
    ]:
        assert (old.same_host(machine), machine.same_host(old)) == (same, same)
        assert old.outline().same_hardware(machine.outline()) == same
    twin = scan().model_copy(update={"host_id": "twin"})
    assert (old.same_hardware(twin), old.same_host(twin)) == (True, False)


def test_advice_finds_the_old_folder_and_takes_only_its_own_cpus_results(scan, cli, folder):
    own, other = stored("run.json"), result_of(as_released(zen3(scan)), name="run.json")
    (results := folder / "jido-results" / OLD[:12]).mkdir(parents=True)
    for document in (own, other):
        (results / f"{document['run_id']}.json").write_text(json.dumps(document))
    asked = ("--replay=recording", "--bench=matmul", "--shape=64x64x64", "--dtype=fp32", "--json")
    advice = cli("recommend", *asked).stdout
    assert (own["run_id"] in advice, other["run_id"] in advice) == (True, False)


def test_a_hosts_history_outlasts_an_upgrade_of_jido_and_not_one_of_its_cpu(scan):
    machines = [as_released(scan()), scan(), zen3(scan)]
    results = [Result.model_validate(result_of(each, name="run.json")) for each in machines]
    assert [len(own) for own in histories(results)] == [2, 1]
    assert [jido.compare(results[0], each).same_host for each in results] == [True, True, False]


@pytest.mark.slow
def test_an_old_run_resumes_on_its_own_cpu_only(cli, folder):
    here, document = jido.scan(), stored("interrupted.json")
    document["environment"] = here.environment.model_dump(mode="json")
    document["machine"] = as_released(here.machine).model_dump(mode="json")
    flags = document["machine"]["cpu"]["flags"]
    document["machine"]["cpu"]["flags"] = sorted({*flags} ^ {"avx512f"})
    (folder / "interrupted.json").write_text(json.dumps(document))
    assert "another machine" in cli("run", "--resume=interrupted.json", code=1).stderr
    document["machine"]["cpu"]["flags"] = flags
    (folder / "interrupted.json").write_text(json.dumps(document))
    before = jido.load("interrupted.json")
    cli("run", "--resume=interrupted.json")
    after = jido.load("interrupted.json")
    assert (after.complete, len(after.results)) == (True, 4)
    assert [case.timing for case in after.results[:2]] == [case.timing for case in before.results]
    assert after.machine.fingerprint == before.machine.fingerprint


def test_a_fleet_is_grouped_by_cpu_whichever_release_measured_it(scan, folder):
    nodes = {"d": scan(), "e": zen3(scan), "f": as_released(zen3(scan)), "g": scan(family=26)}
    for name, machine in nodes.items():
        document = {**result_of(machine, name, "fleet/a.json"), "node": name}
        (folder / f"fleet/{name}.json").write_text(json.dumps(document))
    assert [(group.nodes, group.fingerprint) for group in assess(folder / "fleet").groups] == [
        (["a", "b", "c", "d"], nodes["d"].fingerprint),
        (["e", "f"], nodes["e"].fingerprint),
        (["g"], nodes["g"].fingerprint),
    ]


def with_three_caches(scan):
    """The first states none, and so agrees with both of the others, which differ."""
    unstated, usual, larger = scan(), scan(), scan()
    unstated.cpu.caches = []
    larger.cpu.caches[-1].size_bytes *= 3
    return unstated, usual, larger


def test_a_node_joins_a_group_only_if_it_is_like_every_member(scan, folder):
    (folder / "mixed").mkdir()
    for name, machine in zip("abc", with_three_caches(scan), strict=True):
        document = {**result_of(machine, name, "fleet/a.json"), "node": name}
        (folder / f"mixed/{name}.json").write_text(json.dumps(document))
    assert [group.nodes for group in assess(folder / "mixed").groups] == [["a", "b"], ["c"]]


def test_a_machine_joins_a_variant_only_if_it_is_like_every_member(scan):
    with sa.create_engine("sqlite://").begin() as connection:
        variants.variants.create(connection)
        unstated, usual, larger = (
            variants.file(connection, machine, [])[0] for machine in with_three_caches(scan)
        )
    assert unstated == usual != larger


def upload(client, machine, host=None):
    document = result_of(machine, host)
    assert client.post(document).json()["verdict"]["status"] == "matches"
    return document["run_id"]


def listed(client, **filters):
    return {run["run_id"] for run in client.get("runs", **filters)["runs"]}


def standing(client, run_id):
    figures = client.get(f"runs/{run_id}/percentiles")["figures"]
    (only,) = {(figure["model"], figure["machines"]) for figure in figures}
    return only


@pytest.mark.slow
def test_the_server_joins_a_cpus_old_and_new_runs_and_no_others(scan, new_database, folder):
    location = new_database()
    then = restored(location)
    earlier = then["replies"]["runs"]["runs"]
    old = {run["run_id"] for run in earlier}
    with Served(location, folder) as served:
        client = Client(served.url, then["key"])
        again, twin = upload(client, scan()), upload(client, scan(), "twin")
        moved, old_zen3 = upload(client, zen3(scan)), upload(client, as_released(zen3(scan)), "x")
        zen5 = upload(client, scan(family=26))
        assert listed(client, machine=earlier[0]["machine"]) == {*old, again}
        assert listed(client, fingerprint=scan().fingerprint[:12]) == {*old, again, twin}
        assert listed(client, fingerprint=zen3(scan).fingerprint) == {moved, old_zen3}
        assert [standing(client, each) for each in (again, moved, old_zen3, zen5)] == [
            (BOARD, 2),
            (f"{BOARD}, variant 2", 2),
            (f"{BOARD}, variant 2", 2),
            (f"{BOARD}, variant 3", 1),
        ]
        assert listed(served.client("another team"), fingerprint=scan().fingerprint) == set()


def test_old_uploads_of_two_cpus_are_parted_by_the_upgrade(scan, folder):
    then, other = restored(folder / "old.db"), result_of(as_released(zen3(scan)))
    with closing(sqlite3.connect(folder / "old.db")) as connection, connection:
        # The release filed it exactly as the qualification that it has already, the third run.
        row = list(connection.execute("SELECT * FROM runs WHERE id = 3").fetchone())
        row[0], row[2] = 4, other["run_id"]
        connection.execute(f"INSERT INTO runs VALUES ({','.join('?' * len(row))})", row)
        connection.execute(
            "INSERT INTO documents SELECT 4, audit, ? FROM documents WHERE run = 3",
            [zlib.compress(json.dumps(other).encode())],
        )
        connection.execute(
            "INSERT INTO figures SELECT 4, model, by_name, packed FROM figures WHERE run = 3"
        )
    with Served(folder / "old.db", folder) as served:
        client = Client(served.url, then["key"])
        machine = then["replies"]["runs"]["runs"][0]["machine"]
        assert len(listed(client, machine=machine)) == 3
        assert standing(client, stored("qualify.json")["run_id"]) == (BOARD, 1)
        assert standing(client, other["run_id"]) == (f"{BOARD}, variant 2", 1)
        assert {run["fingerprint"] for run in client.get("runs")["runs"]} == {OLD}


@pytest.mark.slow
def test_cpus_that_arrive_at_once_get_a_leaderboard_each(scan, new_database, folder):
    machines = [scan(model=number) for number in range(4)]
    with Served(new_database(), folder) as served, ThreadPoolExecutor(8) as pool:
        client = served.client()
        ids = list(pool.map(lambda n: upload(client, machines[n % 4], f"host{n}"), range(8)))
        boards = [standing(client, each) for each in ids]
        machines[0].cpu.flags *= 1000
        refused = client.post(result_of(machines[0]))
    assert (boards[:4], len(set(boards)), {count for _, count in boards}) == (boards[4:], 4, {2})
    assert (refused.status_code, "too long" in refused.text) == (422, True)
