"""The runbook's real workers, on the CPU with two gloo ranks."""

import os
import signal
import sys
import time
from dataclasses import replace
from types import SimpleNamespace

import psutil
import pytest

import jido
from jido.harness.placement import CPU
from jido.harness.process import Failure
from jido.harness.session import execute
from jido.qualify.job import make_job
from jido.qualify.workers import NodeWorkers
from jido.wire import Message
from tests.support.qualifications import BRIEF

pytestmark = pytest.mark.slow


def test_without_a_gpu_it_points_to_the_cpu(cli):
    assert "jido qualify --cpu" in cli("qualify", code=1).stderr
    assert "--reference" in cli("qualify", "--cpu", "--require=premium", code=2).stderr
    assert "45 benchmarks" in cli("qualify", "--list").stdout


def test_the_whole_runbook_and_a_grade_against_it(cli, folder):
    result = execute(
        replace(make_job({"cpu": True}), scale=BRIEF), folder / "a.json", lambda p: None
    )
    q = result.qualification
    assert (result.complete, q.scores.grade) == (True, None)
    assert not [step for step in q.steps if step.status == "missing"]
    assert len({case.params["benchmark"] for case in result.results if case.timing}) >= 22
    assert all(
        case.error.relative < 1e-2 for case in result.results if case.tflops and case.op != "train"
    )
    checked = {step.benchmark: step.integrity["cpu"] for step in q.steps if step.integrity}
    assert {name: (each.mismatched, each.exact) for name, each in checked.items()} == dict.fromkeys(
        ("sustained", "soak", "memory_test", "train_gradients"), (0, True)
    )
    trained = [c for c in result.results if any(m.name == "tokens_per_s" for m in c.metrics)]
    assert [case.params.get("ranks") for case in trained] == [None, 2]
    gather = next(case for case in result.results if case.op == "all_gather")
    algbw, busbw = (metric.value for metric in gather.metrics)
    assert (gather.implementation, busbw) == ("gloo", pytest.approx(algbw / 2))
    assert "[ PREMIUM ]" in cli("report", "a.json", "--reference", "a.json").stdout
    assert {case.verdict for case in jido.compare("a.json", "a.json").cases} == {"same"}
    assert "jido qualify, not of jido run" in cli("run", "--resume", "a.json", code=2).stderr


def test_a_hung_rank_is_named_and_the_runbook_goes_on():
    stopped = []

    def stop_a_rank(progress):
        if progress.doing == "all_gather" and not stopped:
            ranks = [p for p in psutil.Process().children() if "runbook" in p.cmdline()]
            stopped.append(max(ranks, key=lambda p: (p.create_time(), p.pid)).pid)
            os.kill(stopped[0], signal.SIGSTOP)

    job = make_job({"cpu": True, "interconnect_only": True, "timeout": 5})
    q = execute(
        replace(job, scale=replace(BRIEF, timeout_s=job.scale.timeout_s)),
        None,
        stop_a_rank,
        save=False,
    ).qualification
    steps = {step.benchmark: step for step in q.steps}
    assert steps["all_gather"].reason.startswith("rank 1 (cpu): no answer within")
    assert (steps["all_gather"].failed, steps["send_recv"].status) == (True, "produced")
    assert q.health.verdict == "fail"
    assert not psutil.pid_exists(stopped[0])


@pytest.fixture
def workers():
    with NodeWorkers(sys.executable, [CPU], jido.scan().machine.cpu, 30) as workers:
        yield workers


def test_transfers_and_the_fp8_product_run(workers):
    both = {"routes": [("cpu", "cpu")] * 2, "size_bytes": 1 << 20, "seconds": 0.01}
    assert len(workers.across(Message("transfer", both), 1)["rounds"]) == 8
    fields = {"problem": ["matmul", [128, 64, 96], "fp8_e4m3", {}], "heat_s": 0, "seconds": 0.01}
    assert workers.on(CPU, Message("compute", fields), 1)["relative"] < 5e-3


def test_a_shape_is_read_rested_by_events_and_hot_back_to_back(monkeypatch):
    from jido.worker.runbook.kernels import Kernel

    blocks, rests = [], []

    def samples_s(count):
        blocks.append(count)
        return [1e-3] * count

    kernel = object.__new__(Kernel)  # Only a GPU has events.
    kernel._events, kernel._call_s = SimpleNamespace(samples_s=samples_s), 1e-3
    monkeypatch.setattr("jido.worker.runbook.sampling.sleep", rests.append)
    assert kernel.quick_s(0, rest=2) == 1e-3
    assert (blocks, rests) == ([1] * 3, [2e-3] * 3)
    began_s = time.perf_counter()
    assert kernel.quick_s(0.02, heat_s=0.1) == 1e-3
    assert time.perf_counter() - began_s >= 0.12
    assert (set(blocks[3:]), len(rests)) == ({3}, 3)


FAULTY = """
import torch
mm, add, reduce = torch.mm, torch.add, torch.distributed.all_reduce
def bad_mm(a, b, out):
    mm(a, b, out=out)
    out[5, 7] += 1
    return out
def bad_add(*arrays, alpha, out):
    add(*arrays, alpha=alpha, out=out)[-1] = 0
def bad_reduce(buffer, *op):
    reduce(buffer, *op)
    if len(buffer) == 512:
        raise RuntimeError("NCCL error in: " + "x" * 500 + "\\nLast error:\\nError while creating "
                           "shared memory segment /dev/shm/nccl-a (size 4)")
    buffer[9:11] *= 1 + torch.distributed.get_rank()
torch.mm, torch.add, torch.distributed.all_reduce = bad_mm, bad_add, bad_reduce
"""


def test_wrong_values_are_caught(workers, folder, monkeypatch):
    (folder / "sitecustomize.py").write_text(FAULTY)
    monkeypatch.setenv("PYTHONPATH", str(folder))
    brief, always = {"seconds": 0.01, "size_bytes": 1 << 16}, ["matmul", [64, 64, 64], "fp32", {}]
    requests = {
        "against float64": Message("compute", {"problem": always, "heat_s": 0, "seconds": 0.01}),
        "1 of 16,384 values": Message("stream", {"name": "triad", **brief}),
    }
    for message, request in requests.items():
        with pytest.raises(Failure, match=message) as caught:
            workers.on(CPU, request, 1)
        assert caught.value.status == "incorrect"
    with pytest.raises(Failure, match=r"rank 1 \(cpu\): 2 of 16,384 values are wrong"):
        workers.together(Message("collective", {"name": "all_reduce", **brief}), 1)
    with pytest.raises(Failure, match="too little room in /dev/shm") as caught:
        workers.together(
            Message("collective", {**brief, "name": "all_reduce", "size_bytes": 2048}), 1
        )
    assert caught.value.status == "skipped"
