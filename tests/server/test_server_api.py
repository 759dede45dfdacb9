"""The API of a real server with two processes, on SQLite and on PostgreSQL."""

import json
import socket
import subprocess
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import requests

from tests.support.ornn_reports import ornn_report
from tests.support.serving import Client, Served, a_node, a_run, serving_cleanly, wait_for


@pytest.fixture(scope="module")
def server(new_database, tmp_path_factory):
    with serving_cleanly(
        new_database(), tmp_path_factory.mktemp("log"), "--workers=2", "--max-body-mib=4"
    ) as served:
        yield served


@pytest.fixture
def team(server):
    return server.client()


@pytest.mark.slow
def test_a_document_comes_back_whole_and_only_once(team):
    run = a_run(later_field={"big": 10**30, "text": "\x00 지도", "tiny": 1e-320})
    first = team.post(run)
    assert (first.status_code, first.json()["verdict"]["status"]) == (201, "matches")
    back = team.get(f"runs/{run['run_id']}")
    assert back == {**run, **{key: first.json()[key] for key in ("received_at", "stored_at")}}
    reordered = b"\xef\xbb\xbf" + json.dumps(run, sort_keys=True, indent=2).encode() + b"\r\n"
    for same in (run, reordered, back):
        again = team.post(same)
        assert (again.status_code, again.json()) == (200, first.json())
    assert team.post({**run, "duration_s": 1.0}).status_code == 409
    assert team.get(f"runs/{run['run_id']}") == back


def test_twenty_uploads_race(team):
    run = a_run()
    with ThreadPoolExecutor(20) as pool:
        replies = list(pool.map(team.post, [run] * 20))
        others = list(
            pool.map(team.post, [{**run, "run_id": "other", "duration_s": n} for n in range(20)])
        )
    assert sorted(each.status_code for each in replies) == [200] * 19 + [201]
    assert {each.json()["run_id"] for each in replies} == {run["run_id"]}
    assert sorted(each.status_code for each in others) == [201] + [409] * 19
    assert team.get("runs/other")["duration_s"] == [each.status_code for each in others].index(201)


@pytest.mark.slow
def test_keys_are_needed_and_revoking_is_immediate(server, team, cli):
    assert requests.get(f"{server.url}/health", timeout=30).json()["status"] == "ok"
    for key in ("", "wrong", team.key[:-1]):
        assert Client(server.url, key).post(a_run()).status_code == 401
    made = cli("keys", "create", "Lab", "--name=ci", "--database", server.location).stdout.strip()
    assert Client(server.url, made).post(a_run()).status_code == 201
    listed = cli("keys", "list", "--json", "--database", server.location).stdout
    assert made not in listed
    cli("keys", "revoke", json.loads(listed)[-1]["id"], "--database", server.location)
    assert Client(server.url, made).ask("GET", "runs").json() == {
        "detail": "The API key is unknown or revoked."
    }
    assert made not in server.log.read_text()


def test_a_run_is_its_teams_until_published(server):
    name, model = uuid.uuid4().hex, f"GPU {uuid.uuid4().hex}"
    owner, colleague, stranger = server.client(name), server.client(name), server.client()
    run, own = a_node("a", model=model), a_node("b", 0.9, model)
    route = f"runs/{run['run_id']}"
    owner.post(run), stranger.post(own)

    def seen():
        codes = {
            stranger.ask("GET", route + end).status_code for end in ("", "/verdict", "/percentiles")
        }
        machines = stranger.get(f"runs/{own['run_id']}/percentiles")["figures"][0]["machines"]
        return codes, len(stranger.get("runs", gpu_model=model)["runs"]), machines

    assert seen() == ({404}, 1, 1)
    assert stranger.ask("PUT", f"{route}/published").status_code == 404
    assert colleague.ask("PUT", f"{route}/published").status_code == 204
    assert seen() == ({200}, 2, 2)
    assert stranger.ask("DELETE", f"{route}/published").status_code == 403
    forged = {**own, "run_id": run["run_id"]}
    assert stranger.post(forged, publish=True).status_code == 409
    assert stranger.get(route)["machine"]["host_id"] == "a"
    owner.ask("DELETE", f"{route}/published")
    assert seen() == ({404}, 1, 1)
    assert stranger.post(run).status_code == 201


def test_a_percentile_counts_each_machine_once_by_its_latest_sound_run(team):
    model = f"GPU {uuid.uuid4().hex}"
    for day, (host, speed) in enumerate(
        [("a", 1.1), ("a", 1.1), ("a", 0.7), ("b", 0.8), ("c", 1.0), ("me", 0.5)], start=1
    ):
        team.post(a_node(host, speed, model, created_at=f"2026-01-{day:02}T00:00:00Z"))
    liar, mine = a_node("d", 1.0, model), a_node("me", 0.9, model)
    liar["qualification"]["scores"]["ornn_i"] = 150
    team.post(liar), team.post(mine)
    figures = {
        each["figure"]: each for each in team.get(f"runs/{mine['run_id']}/percentiles")["figures"]
    }
    copy = figures["local copy, GB/s"]
    assert (copy["machines"], copy["percentile"]) == (4, 66.7)
    assert copy["median"] == pytest.approx(0.85 * 2981, rel=0.01)


def test_lists_filter_and_page(team):
    print_ = uuid.uuid4().hex
    runs = [a_run(created_at=f"2026-03-0{1 + n // 2}T12:00:00+09:00") for n in range(5)]
    for run in runs:
        run["machine"]["fingerprint"] = print_
        team.post(run)
    seen, cursor = [], None
    for _ in range(3):
        page = team.get("runs", fingerprint=print_[:12].upper(), limit=2, cursor=cursor)
        seen, cursor = seen + [each["run_id"] for each in page["runs"]], page["next_cursor"]
    assert (seen, cursor) == ([run["run_id"] for run in reversed(runs)], None)
    assert (
        len(team.get("runs", fingerprint=print_, since="2026-03-02", before="2026-03-03")["runs"])
        == 2
    )
    assert (
        team.get("runs", gpu_model="%")["runs"]
        == team.get("runs", fingerprint="' OR 1=1 --")["runs"]
        == []
    )


def test_the_rate_limit_is_per_key_across_processes(server, team):
    limited = server.client(rate_limit=7)
    with ThreadPoolExecutor(8) as pool:
        replies = list(pool.map(lambda _: limited.ask("GET", "runs"), range(24)))
    assert sorted(each.status_code for each in replies) == [200] * 7 + [429] * 17
    assert all(1 <= int(r.headers["Retry-After"]) <= 61 for r in replies if not r.ok)
    assert team.ask("GET", "runs").ok


def test_a_large_body_is_refused_before_it_is_sent(server, team):
    head = f"POST /api/v1/runs HTTP/1.1\r\nHost: x\r\nX-API-Key: {team.key}\r\n"
    head += f"Content-Length: {10**10}\r\n\r\n"
    with socket.create_connection(("127.0.0.1", server.port), timeout=30) as connection:
        connection.sendall(head.encode())
        assert b" 413 " in connection.recv(1000)
    assert team.ask("POST", "runs", data=(b" " * 2**20 for _ in range(5))).status_code == 413


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"[" * 10_000, "nested over 200"),
        (b"[" * 100_000, "as many lists"),
        (b'{"format": "jido", "x": NaN}', "not valid JSON"),
        (b"\xff\xfe", "not valid JSON"),
        (b"[]", "neither"),
        ({"schema_version": 2}, "Upgrade"),
        ({"run_id": "../x"}, "An id has"),
        ({"created_at": "0001-01-01T00:00:00+23:00"}, "too extreme"),
        ({"results": [{}]}, "results.0.case_id"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_body_names_its_fault(team, body, cause):
    reply = team.post(body if isinstance(body, bytes) else a_run(**body))
    assert (reply.status_code, cause in reply.json()["detail"]) == (422, True), reply.text


@pytest.mark.slow
def test_the_real_ornn_bench_uploads_and_verifies(server, team, tmp_path):
    report = {**ornn_report(), "report_id": str(uuid.uuid4())}
    report["scores"].update(
        components=dict.fromkeys(["bw", "fp8", "bf16", "ar"], 1.0), score_status="valid"
    )
    (file := tmp_path / "report.json").write_text(json.dumps(report))
    command = [Path(sys.executable).with_name("ornn-bench"), "upload", file, "--verify"]
    env = {"ORNN_API_URL": server.url, "ORNN_API_KEY": team.key, "COLUMNS": "200"}
    first, second = (
        subprocess.run(command, env=env, capture_output=True, text=True, check=True).stdout
        for _ in range(2)
    )
    assert report["report_id"] in first
    assert "verified" in first.lower()
    assert "already" in second.lower()
    assert team.get(f"runs/{report['report_id']}")["run_id"] == report["report_id"]
    assert team.get(f"runs/{report['report_id']}/verdict")["status"] == "matches"


@pytest.mark.slow
def test_kill_9_during_200_uploads_loses_and_doubles_nothing(new_database, tmp_path):
    runs, acknowledged = [a_run() for _ in range(200)], []
    served = Served(new_database(), tmp_path, "--workers=2")

    def send(run):
        try:
            if team.post(run).status_code == 201:
                acknowledged.append(run["run_id"])
        except requests.RequestException:
            return

    with ThreadPoolExecutor(8) as pool, served:
        team = served.client()
        pool.map(send, runs)
        wait_for(lambda: len(acknowledged) >= 60, "uploads")
    assert len(acknowledged) < 200
    with served, ThreadPoolExecutor(8) as pool:
        kept = {each["run_id"] for each in team.get("runs", limit=500)["runs"]}
        assert kept >= set(acknowledged)
        codes = [reply.status_code for reply in pool.map(team.post, runs)]
        assert codes == [200 if run["run_id"] in kept else 201 for run in runs]
        assert sorted(e["run_id"] for e in team.get("runs", limit=500)["runs"]) == sorted(
            r["run_id"] for r in runs
        )


@pytest.mark.slow
def test_schemathesis_finds_no_500(server, team, tmp_path):
    command = [Path(sys.executable).with_name("schemathesis"), "run", f"{server.url}/openapi.json"]
    checks = "not_a_server_error,status_code_conformance,response_schema_conformance"
    options = ["-H", f"X-API-Key: {team.key}", "--checks", checks, "--seed=1", "--max-examples=15"]
    options += ["--phases=fuzzing", "--suppress-health-check=all", "--generation-database=none"]
    done = subprocess.run(
        [*command, *options], capture_output=True, text=True, cwd=tmp_path, check=False
    )
    assert done.returncode == 0, done.stdout[-4000:]
