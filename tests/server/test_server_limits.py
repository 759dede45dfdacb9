"""A real server under large, odd and unfinished requests, and where it is deployed."""

import json
import random
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
import requests
from pydantic import ValidationError

from jido.cli.serve import serve
from jido.schema.result import Result
from tests.support.rigs import ROOT, needs
from tests.support.serving import (
    Client,
    Served,
    a_run,
    free_port,
    listens,
    serving_cleanly,
    wait_for,
)
from tests.support.uploads import at, uploaded

NGINX = """
daemon off; master_process off; pid {folder}/nginx.pid; events {{}}
http {{
  access_log off;
  client_body_temp_path {folder}; proxy_temp_path {folder}; fastcgi_temp_path {folder};
  uwsgi_temp_path {folder}; scgi_temp_path {folder};
  server {{
    listen 127.0.0.1:{port} ssl;
    ssl_certificate {folder}/cert.pem; ssl_certificate_key {folder}/key.pem;
    {location}
  }}
}}
"""


@pytest.fixture(scope="module")
def server(new_database, tmp_path_factory):
    options = "--rate-limit=0", "--request-timeout=2"
    with serving_cleanly(new_database(), tmp_path_factory.mktemp("log"), *options) as served:
        yield served


@pytest.fixture
def team(server):
    return server.client()


def peak_mib(pid):
    return int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0]) / 1024


def test_only_the_first_fault_of_a_list_or_a_dict_is_built():
    run = a_run(results=[{}] * 1000)
    run["environment"]["tools"] = {str(number): {} for number in range(1000)}
    with pytest.raises(ValidationError) as caught:
        Result.model_validate(run)
    assert caught.value.error_count() < 20


def test_a_file_of_empty_cases_is_named_as_damaged(cli, folder):
    (folder / "r.json").write_text(json.dumps(a_run(results=[{}] * 250_000)))
    assert "damaged at results.0.case_id" in cli("report", "r.json", code=1).stderr


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_empty_objects_take_little_memory(server, team):
    team.post(a_run())
    before = peak_mib(server.process.pid)
    for document, cause in [
        (a_run(results=[{}] * 250_000), "objects"),
        (a_run(later=[[]] * 250_000), "lists"),
        (a_run(results=[0] * 250_000), "100,000 cases"),
        (a_run(models=[0] * 250_000), "models.0"),
        (a_run(results=[{}] * 90_000, padding=" " * 4_000_000), "results.0.case_id"),
    ]:
        reply = team.post(document)
        assert (reply.status_code, cause in reply.json()["detail"]) == (422, True), reply.text
    assert peak_mib(server.process.pid) - before < 100


def test_a_memory_size_beyond_all_arithmetic_is_refused_by_name(team):
    run = a_run()
    run["machine"]["memory_bytes"] = 10**400
    reply = team.post(run)
    assert (reply.status_code, "machine.memory_bytes" in reply.json()["detail"]) == (422, True)


def numbers_in(part, path=()):
    if isinstance(part, dict | list):
        for key, inner in part.items() if isinstance(part, dict) else enumerate(part[:2]):
            yield from numbers_in(inner, (*path, key))
    elif isinstance(part, int | float) and not isinstance(part, bool):
        yield path


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["tune", "profile", "qualify"])
def test_a_huge_number_is_refused_in_any_field(one_server, kind):
    team, document = one_server.client(), uploaded(f"second-{kind}")
    del document["results"][2:]
    fields = {tuple(k for k in path if isinstance(k, str)): path for path in numbers_in(document)}
    rng = random.Random(0)
    for path in (each for each in fields.values() if not {"error", "quality"} & {*each}):
        kept = at(document, path)
        at(document, path[:-1])[path[-1]] = rng.choice([10**400, -(10**400), 1e308])
        reply = team.post(document)
        assert reply.status_code == 422, path
        at(document, path[:-1])[path[-1]] = kept
    assert len(fields) > 40


def closed_by_the_server(port, first, dripped=b""):
    with socket.create_connection(("127.0.0.1", port), timeout=0.3) as connection:
        connection.sendall(first.encode())

        def has_closed():
            with suppress(TimeoutError):
                try:
                    connection.sendall(dripped)
                    return not connection.recv(1 << 16)
                except ConnectionError:
                    return True

        return wait_for(has_closed, "the server to close the connection")


@pytest.mark.slow
def test_a_request_that_never_ends_is_closed_and_a_slow_one_is_not(server, team):
    post = "POST /api/v1/runs HTTP/1.1\r\nHost: x\r\nContent-Length: 100000\r\n"
    unfinished = [
        ("", b""),
        ("GET /health HTTP/1.1\r\n\r\nGET / HTTP/1.1\r\n", b"A: b\r\n"),
        (f"{post}X-API-Key: {team.key}\r\n\r\n", b" "),
        (f"{post}\r\n", b" "),
        (post, b"A: " + b"b" * 50_000 + b"\r\n"),
    ]
    with ThreadPoolExecutor(len(unfinished)) as pool:
        assert all(pool.map(lambda each: closed_by_the_server(server.port, *each), unfinished))

    def slowly():
        for _ in range(12):
            time.sleep(0.25)
            yield b" " * 20_000
        yield json.dumps(a_run()).encode()

    assert team.ask("POST", "runs", data=slowly()).status_code == 201


def test_uploading_a_fleet_leaves_the_key_its_pages_and_its_api(server):
    team, browser = server.client(rate_limit=3), requests.Session()
    assert browser.post(f"{server.url}/sign-in", {"key": team.key}).ok
    assert [team.post(a_run()).status_code for _ in range(4)] == [201, 201, 201, 429]
    assert len(team.get("runs", limit=3)["runs"]) == 3
    assert [browser.get(server.url).status_code for _ in range(3)] == [200, 200, 429]


@pytest.mark.parametrize(("usual", "port"), [(None, 8000), ("9000", 9000)])
def test_the_port_that_kubernetes_sets_for_a_service_is_passed_over(monkeypatch, usual, port):
    monkeypatch.setenv("JIDO_PORT", "tcp://10.96.0.7:8000")
    monkeypatch.setenv("PORT", usual or "")
    assert serve.make_context("serve", []).params["port"] == port
    monkeypatch.setenv("JIDO_PORT", "7000")
    assert serve.make_context("serve", []).params["port"] == 7000


@pytest.mark.slow
def test_it_serves_from_sqlite_3_34(cli, folder, monkeypatch):
    needs(str(ROOT / ".tools/sqlite/bin/sqlite3"))
    # A Python that was built against a later SQLite looks for these two, and jido calls neither.
    (folder / "later.c").write_text("void sqlite3_serialize(){} void sqlite3_deserialize(){}")
    subprocess.run(["gcc", "-shared", "-fPIC", "later.c", "-o", "later.so"], check=True)
    monkeypatch.setenv("LD_PRELOAD", f"{ROOT}/.tools/sqlite/lib/libsqlite3.so.0 {folder}/later.so")
    ask = [sys.executable, "-c", "import sqlite3; print(sqlite3.sqlite_version)"]
    assert subprocess.check_output(ask, text=True).startswith("3.34.")
    key = cli("keys", "create", "lab", "--database=server.db").stdout.strip()
    with Served(folder / "server.db", folder) as served:
        team, run = Client(served.url, key), uploaded("second-qualify")
        assert [team.post(run, publish=True).status_code for _ in range(2)] == [201, 200]
        assert team.get(f"runs/{run['run_id']}/percentiles")["figures"]
        for page in ("", "leaderboard", f"runs/{run['run_id']}"):
            assert requests.get(f"{served.url}/{page}", timeout=120).ok


@contextmanager
def tls_proxy(folder, served):
    """nginx, with the `location` block of the manual."""
    manual = (ROOT / "docs/server.md").read_text()
    location = manual.split("```nginx")[1].split("```")[0].replace(":8000", f":{served.port}")
    port = free_port()
    (folder / "nginx.conf").write_text(NGINX.format(folder=folder, port=port, location=location))
    request = "req -x509 -newkey rsa:2048 -nodes -subj /CN=jido -addext subjectAltName=IP:127.0.0.1"
    files = ["-keyout", folder / "key.pem", "-out", folder / "cert.pem"]
    subprocess.run([needs("openssl"), *request.split(), *files], check=True, capture_output=True)
    with subprocess.Popen([needs("nginx"), "-e", "stderr", "-c", folder / "nginx.conf"]) as process:
        try:
            wait_for(lambda: listens(port), "nginx")
            yield f"https://127.0.0.1:{port}"
        finally:
            process.terminate()


def visitor_from(address):
    session, adapter = requests.Session(), requests.adapters.HTTPAdapter()
    adapter.init_poolmanager(1, 1, source_address=(address, 0))
    session.mount("https://", adapter)
    return session


@pytest.mark.slow
@pytest.mark.parametrize("trusted", ["127.0.0.1", "*"])
def test_behind_a_tls_proxy(cli, folder, monkeypatch, new_database, trusted):
    monkeypatch.setenv("FORWARDED_ALLOW_IPS", trusted)
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(folder / "cert.pem"))
    with (
        Served(new_database(), folder, "--rate-limit=3") as served,
        tls_proxy(folder, served) as url,
    ):
        key = served.client().key
        (folder / "r.json").write_text(json.dumps(a_run()))
        assert "Verdict: matches" in cli("upload", "r.json", "--url", url, "--api-key", key).stdout
        large = json.dumps(a_run()) + " " * 2_000_000
        assert requests.post(f"{url}/api/v1/runs", large, headers={"X-API-Key": key}, timeout=60).ok
        liar, other = visitor_from("127.0.0.2"), visitor_from("127.0.0.3")
        forged = ({"X-Forwarded-For": f"192.0.2.{number}"} for number in range(4))
        assert [liar.get(url, headers=each).status_code for each in forged] == [200, 200, 200, 429]
        signed_in = other.post(f"{url}/sign-in", {"key": key})
        assert (signed_in.ok, signed_in.url) == (True, f"{url}/")
        assert [cookie.secure for cookie in other.cookies] == [True]
