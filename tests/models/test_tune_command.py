"""`jido tune` on the real engines."""

import json
import time

import pytest

import jido
from jido.harness.process import Failure
from jido.models.original import Original
from jido.server.audit import audit
from jido.timing.streams import Streams
from tests.support.model_files import write_onnx
from tests.support.tiny_models import NET

pytestmark = pytest.mark.slow

FIELDS = {"backend", "mode", "dtype", "threads", "streams", "batch", "samples_per_s", "p99_s"}


def test_it_chooses_within_the_limits_and_its_result_is_an_ordinary_one(cli, folder):
    (folder / "n.py").write_text(NET)
    options = ("--mode=eager", "--batch=1,16", "--max-p99=200ms", "--max-error=0.0001", "--json")
    answer = json.loads(cli("tune", "n.py:Net", *options, "-o", "t.json").stdout)
    choice, candidates = answer["choice"], answer["candidates"]
    assert all({*FIELDS, "samples", "error"} <= each.keys() for each in candidates)
    assert (choice in candidates, choice["confirmed"], choice["dtype"]) == (True, True, "fp32")
    assert (choice["batch"], choice["samples"] >= 300, choice["p99_s"] <= 0.2) == (16, True, True)
    assert {each["standing"] for each in candidates if each["dtype"] == "int8"} == {"over_error"}
    baseline = answer["baseline"]
    assert [baseline[key] for key in ("backend", "mode", "batch")] == ["pytorch", "eager", 1]
    assert answer["gain"] == pytest.approx(choice["samples_per_s"] / baseline["samples_per_s"])

    shown = " ".join(cli("report", "t.json").stdout.split())
    for words in ("Throughput against latency", "leaves out tokenising", "8 random inputs"):
        assert words in shown
    assert "<svg" in cli("report", "t.json", "--html=-").stdout
    assert len(jido.compare("t.json", "t.json").cases) == len(candidates)
    assert "jido tune chose" in " ".join(cli("recommend", "t.json").stdout.split())
    result = jido.load("t.json")
    assert audit(result).status == "matches"
    result.tuning.choice.samples_per_s *= 2
    assert audit(result).status == "mismatch"


def test_a_limit_that_nothing_meets_exits_with_3(cli, folder):
    write_onnx("net.onnx")
    options = ("net.onnx", "--dim=frames=5", "--dtype=fp32", "--max-p99=0.1us", "--write=out")
    answer = json.loads(cli("tune", *options, "--json", "-o", "t.json", code=3).stdout)
    assert (answer["choice"], len(answer["candidates"])) == (None, 2)
    assert "The nearest is" in " ".join(cli("report", "t.json").stdout.split())
    assert not list((folder / "out").iterdir())


def test_an_unknown_error_meets_no_limit_that_was_set(folder):
    write_onnx("net.onnx", noisy=True)
    options = {"dim": {"frames": 5}, "backend": "onnxruntime", "batch": 1, "save": False}
    tuning = jido.tune("net.onnx", max_error="5%", dtype="fp32", **options).tuning
    assert (tuning.choice, tuning.candidates[0].standing) == (None, "unchecked")


def test_a_choice_that_nothing_could_check_says_so(cli):
    write_onnx("net.onnx", noisy=True)
    options = ("--dim=frames=5", "--backend=onnxruntime", "--batch=1", "--threads=1", "--streams=1")
    shown = " ".join(cli("tune", "net.onnx", *options, "-o", "t.json").stdout.split())
    assert "The choice is unchecked, since no setup that was checked" in shown
    assert audit(jido.load("t.json")).status == "matches"


def test_an_engine_that_agrees_only_with_itself_stays_unchecked(folder, monkeypatch):
    def without_reference(self, point, action, ask_at=Original.ask_at, **fields):
        if action == "answer":
            raise Failure("crashed", "ONNX Runtime lacks an operator")
        return ask_at(self, point, action, **fields)

    monkeypatch.setattr(Original, "ask_at", without_reference)
    write_onnx("net.onnx")
    options = {"dim": {"frames": 5}, "batch": 1, "threads": 1, "streams": 1, "save": False}
    tuning = jido.tune("net.onnx", backend="openvino", dtype="fp32", **options).tuning
    assert (tuning.choice.confirmed, tuning.choice.error) == (True, None)
    assert "unchecked" in [each.code for each in tuning.notices]


def test_what_cannot_be_tuned_is_refused_before_the_search(cli, folder, llama):
    write_onnx("net.onnx")
    assert "generates text" in cli("tune", llama, "--max-p99=1s", code=2).stderr
    assert "is not empty" in cli("tune", "net.onnx", "--write=.", code=2).stderr
    assert "one size" in cli("tune", "net.onnx", "--dim=frames=1,2", code=2).stderr


def test_streams_are_timed_only_while_all_are_busy():
    calls = [0, 0]

    def launch(number, seconds):
        def call():
            calls[number] += 1
            time.sleep(seconds)

        return call

    streams = Streams([lambda: None] * 2)
    block = streams.time_block([launch(0, 0.001), launch(1, 0.02)], 5, 0.0)
    assert (len(block.samples_s), calls[0] > calls[1] > 5) == (10, True)
    with pytest.raises(ZeroDivisionError):
        streams.time_block([lambda: 1 / 0, launch(1, 0.001)], 5, 0.0)
    streams.close()
