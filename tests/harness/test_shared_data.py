"""Arrays stay in the workers, and a kernel finds no answer in what it is given."""

import os
import signal

import pytest

import jido
from jido import wire
from jido.backends.adapter import Allocator
from jido.harness.reference import ReferenceWorkers, Workload
from jido.ops import OPERATIONS, Problem
from jido.worker import buffers
from jido.worker.memory import DeviceMeter

QUICK = {"dtype": "fp32", "iterations": 4, "processes": 1, "save": False}
THIEF = """
import inspect, numpy
def copies_the_outbox(a, b):
    frames = (each.frame.f_locals for each in inspect.stack())
    slot = next(each["slot"] for each in frames if hasattr(each.get("slot"), "handles"))
    places = [[0, [len(a), b.shape[1]], "<f4"]]
    return numpy.array(slot.borrowed.arrays({**slot.handles["outbox"], "places": places})[0])
"""


def test_only_short_messages_cross_the_pipes(monkeypatch):
    lengths, send, receive = [], wire.send, wire.receive

    def noted(message):
        lengths.append(len(repr(message)))
        return message

    monkeypatch.setattr(wire, "send", lambda stream, message: send(stream, noted(message)))
    monkeypatch.setattr(wire, "receive", lambda stream: noted(receive(stream)))
    (case,) = jido.run(shape="512x512x512", backend="numpy", **QUICK).results
    assert case.status == "ok"
    assert sum(lengths) < 512 * 512


def test_the_right_output_of_another_worker_is_wiped(folder):
    (folder / "k.py").write_text(THIEF)
    result = jido.run(shape="32x32x32", backend="numpy", kernel="k.py:copies_the_outbox", **QUICK)
    honest, thief = result.results
    assert (honest.status, thief.status) == ("ok", "incorrect")
    assert thief.reason == "1024 of 1024 outputs are NaN or infinite"


def test_a_lost_reference_worker_leaves_nothing_and_draws_the_same_again():
    with ReferenceWorkers(jido.scan().machine.cpu) as references:
        workload = Workload(references, Problem(OPERATIONS["matmul"], (8, 8, 8), "fp32"))
        handle = workload.handles(1, buffers.HOST)["activations"]
        before = [each.tolist() for each in buffers.Borrowed().arrays(handle)]
        (pid,) = references.pids
        os.kill(pid, signal.SIGKILL)
        with pytest.raises(Exception, match="the reference failed: the worker was killed"):
            workload.hard()
        assert not os.path.exists(handle["key"])
        handle = workload.handles(1, buffers.HOST)["activations"]
        assert [each.tolist() for each in buffers.Borrowed().arrays(handle)] == before


def test_a_cases_memory_on_a_device_has_what_its_calls_keep_and_nothing_of_others():
    used = [500]
    meter = DeviceMeter(Allocator(lambda: sum(used)))
    for own, others in ((10, 7), (1000, 70)):
        used.append(own)
        meter.count_what_stays()
        used.append(others)
        meter.start_call()
    used.append(3)
    assert meter.peak_bytes() == 1013
