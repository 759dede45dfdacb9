"""The server on loopback: uploads a second, and queries over 10,000 stored runs.

python benchmarks/server.py DEFAULT_RUN.json    the result of a plain `jido run`
"""

import json
import random
import sys
import time
import zlib
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime, timedelta
from pathlib import Path
from statistics import quantiles
from tempfile import TemporaryDirectory

import sqlalchemy as sa

sys.path.insert(0, str(Path(__file__).parent.parent))
from jido.client.payload import payload
from jido.server import database, intake, tables
from tests.support.serving import Served, postgresql

UPLOADS = 300
STORED = 10_000
QUERIES = 100


def uploads_per_s(team, body, run_id):
    def send(number):
        reply = team.post(body.replace(run_id.encode(), f"run-{number}".encode(), 1))
        assert (reply.status_code, reply.json()["verdict"]["status"]) == (201, "matches"), (
            reply.text
        )

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(send, range(-20, 0)))
        began = time.perf_counter()
        list(pool.map(send, range(UPLOADS)))
    return UPLOADS / (time.perf_counter() - began)


def fill(location, body):
    """The worst case: all visible, of one model, each from another machine. Bodies are empty."""
    run, rng = intake.take_in(body), random.Random(0)
    rows, figures, documents = [], [], []
    for number in range(100_000, 100_000 + STORED - UPLOADS):
        moment = datetime(2025, 1, 1) + timedelta(minutes=rng.randrange(500_000))
        own = {"id": number, "run_id": f"old-{number}", "machine": f"{number:024x}"}
        own |= {"fingerprint": rng.randbytes(32).hex(), "gpu_model": f"NVIDIA Model {number % 40}"}
        own |= dict.fromkeys(["created_at", "received_at", "stored_at"], moment)
        rows.append({**run.columns, **own, "team": f"team{number % 9}", "published": True})
        documents.append(
            {"run": number, "audit": run.audit.model_dump_json(), "body_zlib": zlib.compress(b"{}")}
        )
        for model, values in run.figures.items():
            scattered = {name: value * rng.gauss(1, 0.05) for name, value in values.items()}
            figures.append({"run": number, "model": model, **intake.figure_columns(scattered)})
    with database.opened(location) as engine, engine.begin() as connection:
        for table, values in (
            (tables.runs, rows),
            (tables.documents, documents),
            (tables.figures, figures),
        ):
            connection.execute(sa.insert(table), values)
    return rows[0]["fingerprint"], sum(map(len, run.figures.values()))


def p95_ms(team, route, **params):
    times = []
    for _ in range(QUERIES):
        began = time.perf_counter()
        team.get(route, **params)
        times.append(time.perf_counter() - began)
    return 1e3 * quantiles(times, n=20)[-1]


def measure(name, location, folder, body):
    with Served(location, folder, "--workers=2") as served:
        team = served.client(rate_limit=10**6)
        rate = uploads_per_s(team, body, json.loads(body)["run_id"])
        print(f"{name}: {rate:.1f} uploads a second, of {len(body) / 1e6:.2f} MB each (target 20)")
        fingerprint, figures = fill(served.location, body)
        queries = {
            "list": ("runs", {}),
            "list by fingerprint": ("runs", {"fingerprint": fingerprint[:12]}),
            "list by GPU model": ("runs", {"gpu_model": "model 37"}),
            "list by date": ("runs", {"since": "2025-03-01", "before": "2025-04-01"}),
            f"percentiles of {figures} figures": ("runs/run-0/percentiles", {}),
        }
        for what, (route, params) in queries.items():
            print(f"  {what}: {p95_ms(team, route, **params):.0f} ms at p95 (target 100)")


def main():
    body = payload(Path(sys.argv[1]), as_ornn=False)
    with TemporaryDirectory() as folder, postgresql() as new_database:
        measure("SQLite", Path(folder, "server.db"), folder, body)
        measure("PostgreSQL", new_database(), folder, body)


if __name__ == "__main__":
    main()
