"""Real servers and real databases, all on loopback."""

import gzip
import json
import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
import uuid
from contextlib import contextmanager, suppress
from datetime import datetime, timedelta, timezone
from pathlib import Path

import requests
import sqlalchemy as sa

from jido.schema.result import Result
from jido.server import access, database
from jido.server.audit import derive_today
from jido.server.tables import runs
from tests.support.rigs import DATA, JIDO, needs


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        return taken.getsockname()[1]


def wait_for(condition, what, limit_s=90):
    deadline = time.monotonic() + limit_s
    while not (found := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.05)
    return found


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def postgresql():
    """Yields a function that makes an empty database, and returns its URL."""
    debian = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))
    programs = Path(debian[-1] if debian else needs("initdb")).parent
    folder, port = tempfile.mkdtemp(prefix="jido-postgres-"), free_port()
    who = {"user": "nobody", "cwd": folder} if os.geteuid() == 0 else {}  # It refuses to be root.
    if who:
        shutil.chown(folder, "nobody")
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL, **who}
    create = [
        programs / "initdb",
        "-D",
        folder,
        "-U",
        "jido",
        "-A",
        "trust",
        "-E",
        "UTF8",
        "--no-sync",
    ]
    subprocess.run(create, check=True, **quiet)
    options = ["-D", folder, "-p", str(port), "-h", "127.0.0.1", "-k", ""]
    process = subprocess.Popen([programs / "postgres", *options], **quiet)
    where = ["-h", "127.0.0.1", "-p", str(port), "-U", "jido"]

    def new_database():
        name = f"t{uuid.uuid4().hex}"
        subprocess.run([programs / "createdb", *where, name], check=True)
        return f"postgresql://jido@127.0.0.1:{port}/{name}"

    try:
        wait_for(lambda: not subprocess.call([programs / "pg_isready", "-q", *where]), "PostgreSQL")
        yield new_database
    finally:
        process.send_signal(signal.SIGQUIT)
        process.wait()
        shutil.rmtree(folder)


class Served:
    def __init__(self, location, folder, *options):
        self.location, self.options, self.port = str(location), options, free_port()
        self.url, self.log = f"http://127.0.0.1:{self.port}", Path(folder, f"{self.port}.log")

    def __enter__(self):
        command = [
            *JIDO,
            "serve",
            "--database",
            self.location,
            f"--port={self.port}",
            *self.options,
        ]
        with self.log.open("a") as log:
            self.process = subprocess.Popen(command, stdout=log, stderr=log, start_new_session=True)
        wait_for(self._answers, "the server")
        return self

    def _answers(self):
        assert self.process.poll() is None, self.log.read_text()
        try:
            return requests.get(f"{self.url}/health", timeout=30).ok
        except requests.ConnectionError:
            return False

    def __exit__(self, *exception):
        with suppress(ProcessLookupError):  # A test may have stopped it.
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        wait_for(lambda: not listens(self.port), "the port")

    def client(self, team=None, rate_limit=0):
        with database.opened(self.location) as engine:
            number, key = access.create_key(engine, team or uuid.uuid4().hex, None, rate_limit)
        return Client(self.url, key, number)

    def store_date(self, run_id, created_at):
        """As a server that took any date stored it."""
        change = sa.update(runs).where(runs.c.run_id == run_id).values(created_at=created_at)
        with database.opened(self.location) as engine, engine.begin() as connection:
            connection.execute(change)


@contextmanager
def serving_cleanly(location, folder, *options):
    """A server that must not log a traceback."""
    with Served(location, folder, *options) as served:
        yield served
    assert "Traceback" not in served.log.read_text()


class Client:
    def __init__(self, url, key, number=None):
        self.url, self.key, self.number = url, key, number

    def ask(self, method, route, **options):
        headers = {"X-API-Key": self.key, **options.pop("headers", {})}
        return requests.request(
            method, f"{self.url}/api/v1/{route}", headers=headers, timeout=120, **options
        )

    def post(self, document, **params):
        body = document if isinstance(document, bytes) else json.dumps(document).encode()
        return self.ask("POST", "runs", data=body, params=params)

    def get(self, route, **params):
        reply = self.ask("GET", route, params=params)
        assert reply.status_code == 200, reply.text
        return reply.json()


def a_run(**changes):
    return {
        **json.loads((DATA / "result-v1.json").read_text()),
        "run_id": uuid.uuid4().hex,
        **changes,
    }


def on_week(week):
    return (datetime(2025, 1, 6, tzinfo=timezone.utc) + timedelta(weeks=week)).isoformat()


def stand_in_node():
    """Two stand-in H100s, as the first format stored them."""
    return json.loads(gzip.decompress((DATA / "qualify-v1-standin.json.gz").read_bytes()))


def a_node(host="one", speed=1.0, model=None, **changes):
    """That qualification, with every time changed and all that follows from it."""
    result = Result.model_validate({**stand_in_node(), "run_id": uuid.uuid4().hex, **changes})
    result.machine.host_id = host
    for device in result.machine.devices:
        device.name = model or device.name
    for case in (each for each in result.results if each.timing):
        for entry in case.timing.rounds:
            entry.samples_s = [sample / speed for sample in entry.samples_s]
    derive_today(result)
    return result.model_dump(mode="json")
