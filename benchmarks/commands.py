"""Time each command that measures nothing, on a small and on a large input.

Run it with nothing else running:  .venv/bin/python benchmarks/commands.py
"""

import json
import os
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import requests
from reports import SIZES, invented, seconds

sys.path.insert(0, str(Path(__file__).parents[1]))

import jido
from jido.schema import store
from tests.support.h100_runs import h100_files
from tests.support.rigs import DATA
from tests.support.serving import Served, on_week
from tests.support.simulated_fleet import simulate

RUNS, NODES, LOGS = 365, 200, 10_000


def daily_runs(folder, result):
    folder.mkdir()
    for day in range(RUNS):
        dated = {**result, "run_id": f"day-{day}", "created_at": on_week(day / 7)}
        (folder / f"{day}.json").write_text(json.dumps(dated))


def make_inputs(h100):
    for day in (0, 1):
        store.save(invented(jido.scan(), day, SIZES), Path(f"large-{day}.json"))
    daily_runs(Path("year"), json.loads((h100 / "qualify.json").read_text()))
    log = (DATA / "pasted" / "gpu-burn-faulty.txt").read_text()
    Path("one.log").write_text(log)
    Path("many.log").write_text(log * LOGS)
    for count in (4, NODES):
        (nodes := Path(f"nodes-{count}")).mkdir()
        simulate(nodes, count)


def show(command, small, large=()):
    """Each input is its description, and then its arguments."""
    for what, *arguments in filter(None, (small, large)):
        print(
            f"jido {command:14}{what:34}{seconds(*command.split(), *arguments):6.2f} s", flush=True
        )


def time_commands(h100):
    run, node = h100 / "rmsnorm.json", h100 / "qualify.json"
    show("--help", [""])
    show("info", ["this machine"], ["an H100's recording", "--replay", h100 / "recording"])
    show("setup", ["a dry run", "--dry-run"])
    show("recommend", ["the hardware alone"], ["2,000 cases", "large-0.json", "--model=70B"])
    show("report", ["3 cases", run], ["2,000 cases", "large-0.json"])
    show("report", ["a qualification", node], [f"{RUNS} of them", "year"])
    show("compare", ["3 cases", run, run], ["2,000 cases", "large-0.json", "large-1.json"])
    show("inspect", ["one log", "one.log"], [f"{LOGS:,} logs in one file", "many.log"])
    show("fleet report", ["4 nodes", "nodes-4"], [f"{NODES} nodes", f"nodes-{NODES}"])
    with Served(Path("server.db").resolve(), ".") as served:
        team = served.client()
        os.environ.update(JIDO_API_URL=team.url, JIDO_API_KEY=team.key)
        show("upload", ["3 cases", run], [f"{RUNS} qualifications", "year", "--publish"])
        show("runs list", ["50 runs"], [f"{RUNS} runs", f"--limit={RUNS}"])
        show("keys list", ["one key", "--database=server.db"])
        machine, began = team.get("runs")["runs"][-1]["machine"], time.perf_counter()
        requests.get(f"{team.url}/machines/{machine}", timeout=600).raise_for_status()
        print(
            f"The page of a machine with {RUNS} qualifications: {time.perf_counter() - began:.1f} s"
        )


if __name__ == "__main__":
    with TemporaryDirectory() as scratch:
        os.chdir(scratch)
        make_inputs(recorded := h100_files(Path(scratch)))
        time_commands(recorded)
