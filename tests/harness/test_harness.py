"""What run, model and qualify must all do alike."""

import json
import os
import shutil
import signal
import subprocess
import sys
from contextlib import ExitStack
from dataclasses import replace

import pytest

import jido
from jido.harness import group
from jido.harness.process import Failure
from jido.harness.session import execute
from jido.models.job import make_job as model_job
from jido.qualify.job import make_job as qualify_job
from tests.support.interrupting import OPTIONS, eventually, interrupt
from tests.support.model_files import write_onnx
from tests.support.qualifications import BRIEF, dtype_of, found
from tests.support.rigs import DATA, JIDO

pytestmark = pytest.mark.slow

QUICK = ("--shape=32x32x32", "--dtype=fp32", "--backend=numpy", "--iterations=4")
GRAPH = ("g.onnx", "--dim=batch=1,2", "--dim=frames=4", "--backend=onnxruntime", "--repeats=2")


def test_a_second_run_to_one_file_is_refused(cli, folder):
    shutil.copy(DATA / "kernels.py", folder)
    write_onnx(folder / "g.onnx")
    (folder / "hold").touch()
    with subprocess.Popen([*JIDO, "run", *OPTIONS, "-qo", "out.json"]) as first:
        try:
            eventually((folder / "stalled").exists)
            others = ("run", *QUICK), ("model", *GRAPH), ("qualify", "--cpu")
            for command in (*others, ("run", "--resume=out.json")):
                assert "another run is writing" in cli(*command, "-o", "out.json", code=1).stderr
        finally:
            (folder / "hold").unlink()
    assert first.returncode == 0
    assert [case.status for case in jido.load("out.json").results] == ["ok"] * 8
    assert [path.name for path in folder.glob("*out.json*")] == ["out.json"]


def test_no_interrupted_run_is_overwritten(cli, folder):
    ids = []
    for number in (signal.SIGKILL, signal.SIGINT, signal.SIGKILL):
        interrupt(folder, number)
        (folder / "stalled").unlink()
        ids.append(jido.load("out.json").run_id)
    with (folder / "out.json.journal").open("a") as journal:
        journal.write("damaged\n")
    cli("run", *QUICK, "-o", "out.json")
    kept = [jido.load(f"out.{name}.json") for name in ("unfinished", "unfinished-2")]
    assert [(each.run_id, len(each.results)) for each in kept] == [(ids[0], 4), (ids[1], 4)]
    assert (folder / "out.unfinished-3.json.journal").read_text().count(ids[2]) == 2


def unfinish(path, keep):
    document = json.loads(path.read_text())
    return json.dumps({**document, "complete": False, "results": document["results"][:keep]})


def test_a_model_is_not_resumed_on_another_version_of_its_engine(cli, folder):
    write_onnx(folder / "g.onnx")
    cli("model", *GRAPH, "-o", "m.json")
    half = unfinish(folder / "m.json", 1)
    version = jido.load("m.json").environment.backends["onnxruntime"].version
    (folder / "m.json").write_text(older := half.replace(f'"{version}"', '"0.9"'))
    refusal = cli("model", "--resume=m.json", code=1).stderr
    assert "onnxruntime has changed since this run began, from version 0.9" in refusal
    assert (folder / "m.json").read_text() == older
    (folder / "m.json").write_text(half)
    cli("model", "--resume=m.json")
    assert [case.status for case in jido.load("m.json").results] == ["ok", "ok"]


def test_nor_on_another_version_of_transformers(cli, folder, llama):
    brief = "--prompt-tokens=4,8", "--new-tokens=2", "--repeats=1", "--backend=pytorch"
    cli("model", llama, *brief, "-o", "m.json")
    ran = jido.load("m.json").results[0].implementation
    (folder / "m.json").write_text(unfinish(folder / "m.json", 2).replace(ran, "transformers 1"))
    assert "from transformers 1 to" in cli("model", "--resume=m.json", code=1).stderr


RUNAWAY = """
import sys, time
def leak(*arguments, **keywords):
    held = []
    while len(held) < 100:
        held.append(b"x" * (32 << 20))
        time.sleep(0.02)
if "models" in sys.argv:
    import onnxruntime
    onnxruntime.InferenceSession.run = leak
if "runbook" in sys.argv:
    import torch
    torch.add = leak
"""


@pytest.mark.parametrize("command", ["model", "qualify"])
def test_a_runaway_worker_is_stopped(command, folder, monkeypatch):
    (folder / "sitecustomize.py").write_text(RUNAWAY)
    monkeypatch.setenv("PYTHONPATH", str(folder))
    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", "1")
    monkeypatch.setattr(group, "free_bytes", lambda: 100 << 20)
    if command == "model":
        write_onnx(folder / "g.onnx")
        job = model_job({"models": ["g.onnx"], "dim": ["frames=4"], "backend": "onnxruntime"})
    else:
        job = replace(qualify_job({"cpu": True, "memory_only": True}), scale=BRIEF)
    stopped = [case for case in execute(job, save=False).results if case.failed]
    assert [(case.status, case.reason[:18]) for case in stopped] == [
        ("out_of_memory", "stopped at 1.1 GiB")
    ]


def test_a_kernels_own_child_processes_count_towards_its_limit(folder, monkeypatch):
    monkeypatch.setattr("jido.kernels.measurer.free_bytes", lambda: 200 << 20)
    program = "import time; held = b'x' * (3 << 29); time.sleep(30)"
    command = [sys.executable, "-c", program]
    (folder / "k.py").write_text(f"import subprocess\ndef f(a, b): subprocess.run({command})")
    options = {"shape": "8x8x8", "dtype": "fp32", "backend": "none", "timeout": 60}
    (case,) = jido.run(kernel="k.py:f", save=False, **options).results
    assert case.status == "out_of_memory"


def test_a_qualification_on_a_busy_cpu_is_contended_and_fails_no_gate(cli):
    job = replace(
        qualify_job({"cpu": True, "memory_only": True}), scale=replace(BRIEF, measure_s=0.3)
    )
    with ExitStack() as stack:
        for _ in os.sched_getaffinity(0):
            busy = stack.enter_context(subprocess.Popen([sys.executable, "-c", "while 1: pass"]))
            stack.callback(busy.kill)
        result = execute(job, "busy.json")
    *timed, memory_test = result.results
    assert (len(timed), memory_test.op, memory_test.status) == (4, "memory_test", "ok")
    assert all([each.code for each in case.warnings] == ["contended"] for case in timed)
    quiet = result.model_copy(deep=True)
    for case in quiet.results[:-1]:
        case.warnings, case.timing.median_s = [], case.timing.median_s / 5
        for each in case.timing.rounds:
            each.samples_s = [sample / 5 for sample in each.samples_s]
    assert {case.verdict for case in jido.compare(quiet, result).cases} == {"inconclusive"}


def test_a_wrong_preheat_of_a_resumed_qualification_is_kept(node):
    def interrupted(gpu, request):
        if dtype_of(request) == "tf32":
            raise KeyboardInterrupt
        return 1.0

    def wrong_once(gpu, request):
        if len(node.requests) == 1:
            raise Failure("incorrect", "two answers differ")
        return 1.0

    node.build(1).speed = interrupted
    with pytest.raises(Exception, match=r"^$"):
        node.qualify()
    node.speed, node.requests = wrong_once, []
    result = node.qualify("--resume", "node.json", code=2)
    preheats = [case.status for case in result.results if case.params["benchmark"] == "sustained"]
    assert preheats == ["ok", "incorrect"]
    assert list(found(result, "fail")) == [("wrong_answers", "cuda:0")]


def test_a_result_is_uploaded_though_nobody_reads_the_output(cli, folder, one_server):
    client = one_server.client()
    server = "--url", client.url, "--api-key", client.key

    def into_closed_pipe(*arguments):
        reading, writing = os.pipe()
        os.close(reading)
        done = subprocess.run(
            [*JIDO, *arguments, *server], stdout=writing, stderr=subprocess.PIPE, check=False
        )
        os.close(writing)
        assert b"Traceback" not in done.stderr

    into_closed_pipe("run", *QUICK, "-o", "a.json", "--upload")
    for name in ("b.json", "c.json"):
        cli("run", *QUICK, "-qo", name)
    into_closed_pipe("upload", "b.json", "c.json")
    again = cli("upload", "a.json", "b.json", "c.json", *server).stdout
    assert again.count("Already uploaded") == 3
