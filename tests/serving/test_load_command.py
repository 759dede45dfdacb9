"""`jido load` against scripted servers, and the real llama-server."""

import json
from itertools import groupby

import pytest

import jido
from jido.analysis.comparison.compare import compare_results
from jido.analysis.comparison.gate import stored_gate
from jido.analysis.derive import derive
from jido.analysis.figures import figures_of
from jido.client.payload import payload
from jido.fleet.assess import assess
from jido.report import html, prometheus, spreadsheet
from jido.report.documents import history, machines, run
from jido.server.intake import take_in
from jido.serving.address import read_address
from jido.serving.prompts import read_prompts
from tests.support import load_traps
from tests.support.chat_servers import chats_seen, fetch, free_port, llama_server, scripted, smol_q8
from tests.support.load_traps import BRIEF

pytestmark = pytest.mark.slow

SHORT = ("--new-tokens", 8, "--prompt-tokens", 32)
POINT = {"concurrency", "rate", "requests", "failed", "requests_per_s", "tokens_per_s"}
POINT |= {"ttft_p50_s", "ttft_p99_s", "tpot_p50_s", "tpot_p99_s", "within_limits"}


@pytest.fixture(autouse=True)
def _no_key(monkeypatch):
    for name in ("JIDO_SERVER_KEY", "OPENAI_API_KEY", "OPENAI_BASE_URL"):
        monkeypatch.delenv(name, raising=False)


@pytest.mark.alone
@pytest.mark.parametrize("trap", load_traps.TRAPS, ids=lambda trap: trap.__name__)
def test_a_trap_is_corrected_or_flagged(trap, folder):
    load_traps.spring(trap, folder)


def test_a_search_opens_with_its_answer(cli):
    with scripted(fault="429", from_open=4) as url:
        done = cli("load", url, "--max-ttft", "20s", *SHORT)
    assert done.stdout.startswith("Serves 3 users within 20 s to the first token; at 4, ")
    assert "HTTP 429" in " ".join(done.stdout.split())


def test_limits_that_nothing_meets_give_no_capacity(cli):
    with scripted() as url:
        done = cli("load", url, "--max-ttft", "1ms", "--json", *SHORT, code=3)
    answer = json.loads(done.stdout)
    assert answer["capacity"] is None
    assert set(answer["points"][0]) >= POINT
    assert "Serves no user" in done.stderr


@pytest.mark.parametrize(
    ("script", "said"),
    [
        ({"key": "right"}, r"(?s)HTTP 401: Invalid API Key KEY.*JIDO_SERVER_KEY"),
        ({"fault": "404"}, r"(?s)HTTP 404.*Check --model"),
        ({"fault": "429"}, r"(?s)HTTP 429.*quota"),
        ({"context": 20}, r"(?s)context.*Lower --prompt-tokens"),
        ({"fault": "page"}, "no stream"),
        ({"fault": "flood"}, "32 MiB"),
        ({"models": ["a", "b"]}, "has a, b. Choose one"),
    ],
)
def test_a_server_that_cannot_be_measured_is_explained(script, said, folder):
    with scripted(**script) as url, pytest.raises(jido.JidoError, match=said):
        jido.load_test(url, server_key="sk-wrong", **BRIEF | {"save": True})
    assert not list(folder.rglob("*.json"))


def test_a_request_that_never_finishes_is_a_failure():
    load, _ = load_traps.run({"budget": "4s"}, fault="hang", every=20, from_open=2)
    assert set(load.points[0].failures) == {"unfinished"}


def test_a_level_that_has_begun_to_fail_is_a_regression_and_is_not_ok():
    results = []
    for script in ({}, {"fault": "error", "from_open": 2}):
        with scripted(**script) as url:
            results.append(jido.load_test(url, **BRIEF | {"concurrency": [1, 8], "budget": "5s"}))
    comparison = compare_results(*results, 0.05)
    assert any("at 8 users" in each.reason for each in comparison.changed if each.regression)
    assert stored_gate(comparison, strict=True).faults
    lines = prometheus.of_results(results[1:]).splitlines()
    assert [x[-1] for x in lines if x.startswith("jido_case_ok") and "users=8" in x] == ["0"]


def test_a_model_that_cannot_repeat_a_code_is_unchecked():
    load, _ = load_traps.run(repeats_codes=0, refuses=["ignore_eos"])
    assert (load.answers, load_traps.codes(load)) == ("unchecked", {"unchecked"})


def test_a_server_that_dies_leaves_its_points_to_resume(cli):
    port = free_port()
    with scripted(fault="die", from_open=6, port=port) as url:
        done = cli("load", url, "--concurrency=1,8", "--budget=6", *SHORT, "-o", "r.json", code=1)
    assert "lost at 8 users" in done.stderr
    assert [point.concurrency for point in jido.load("r.json").load.points] == [1]
    with pytest.raises(jido.JidoError, match="refused"):
        jido.load_test(resume="r.json")
    with scripted(port=port):
        assert len(jido.load_test(resume="r.json").load.points) == 2


def test_the_key_follows_no_redirect_and_no_proxy(monkeypatch):
    with scripted() as other, scripted(location=f"{other}/v1/chat/completions") as url:
        for name in ("http_proxy", "https_proxy", "HTTP_PROXY", "ALL_PROXY"):
            monkeypatch.setenv(name, other)
        monkeypatch.setenv("no_proxy", "")
        with pytest.raises(jido.JidoError, match="follows none"):
            jido.load_test(url, server_key="sk-secret", **BRIEF)
        assert fetch(f"{other}/seen") == []
        assert read_address("https://127.0.0.1:1").proxy is None


def test_openais_key_reaches_only_the_server_that_it_was_set_for(cli):
    brief, env = ("--concurrency=1", "--budget=4", *SHORT), {"OPENAI_API_KEY": "sk-secret"}
    with scripted(key="sk-secret") as url:
        refusal = cli("load", url, *brief, env=env, code=1).stderr
        assert "It needs a key. Give it in JIDO_SERVER_KEY" in refusal
        named = {"OPENAI_BASE_URL": f"{url}/v1"}
        assert "Give it in OPENAI_API_KEY" in cli("load", url, *brief, env=named, code=1).stderr
        cli("load", url, *brief, env=env | named)


@pytest.mark.parametrize(
    ("url", "base_url", "key"),
    [
        ("https://API.openai.com:443/v1", "", "openai"),
        ("api.openai.com", "", "own"),
        ("http://api.openai.com:443", "", "own"),
        ("https://api.openai.com.example", "", "own"),
        ("https://gateway.example/b", "https://gateway.example/a/v1", "openai"),
        ("http://gateway.example", "https://gateway.example", "own"),
        ("127.0.0.1:8001", "http://127.0.0.1:8000", "own"),
        ("127.0.0.1:8000", "http://[", "own"),
    ],
)
def test_a_key_is_chosen_by_scheme_host_and_port(monkeypatch, url, base_url, key):
    monkeypatch.setenv("JIDO_SERVER_KEY", "own")
    monkeypatch.setenv("OPENAI_API_KEY", "openai")
    monkeypatch.setenv("OPENAI_BASE_URL", base_url)
    assert (read_address(url).key, read_address(url, "given").key) == (key, "given")


def test_a_result_serves_every_command_and_leaks_nothing(folder, monkeypatch):
    (folder / "private.jsonl").write_text('{"text": "confidential merger plans"}\n')
    monkeypatch.setenv("JIDO_SERVER_KEY", "sk-secret")
    own = BRIEF | {"prompt_tokens": None, "inputs": "private.jsonl", "save": True, "budget": "4s"}
    (folder / "runs").mkdir()
    with scripted(key="sk-secret", fault="error", every=50) as url:
        fast = jido.load_test(url, output="runs/a.json", **own)
        assert "confidential" in str(chats_seen(url))
    with scripted(ttft_s=0.02, tpot_s=0.015) as other:
        slow = jido.load_test(other, output="runs/b.json", **own)
    sent = payload(fast.path, False)
    assert not any(word in fast.path.read_text() for word in ("sk-secret", "confidential"))
    assert not any(word in sent for word in (b"127.0.0.1", b"private", b"http"))
    assert take_in(sent).audit.status == "matches"
    forged = json.loads(sent)
    forged["load"]["points"][0]["tokens_per_s"] *= 2
    assert take_in(json.dumps(forged).encode()).audit.status == "mismatch"
    assert stored_gate(compare_results(fast, slow, 0.05), strict=True).faults
    assert "tokens_per_s" in spreadsheet.of_results([fast])
    for document in (run.document(fast), machines.document([fast, slow])):
        assert "tokens/s at 4 users" in html.page(document)
    assert html.page(history.document([fast, slow]))
    assert assess(folder / "runs").groups[0].nodes == ["a", "b"]

    fast.load.server.is_local = False
    derive(fast)
    assert "other_host" in load_traps.codes(fast.load)
    assert fast.machine.fingerprint[:12] not in run.document(fast).subtitle
    assert not figures_of(fast)


@pytest.mark.parametrize(
    "line",
    [
        '"Hello"',
        '{"Prompt": "Hello", "id": 1}',
        '{"body": {"messages": [{"role": "user", "content": "Hello"}]}}',
        '{"messages": [{"role": "user", "content": "Hello"}, {"role": "assistant"}]}',
    ],
)
def test_prompts_are_read_in_their_usual_forms(line, folder):
    (path := folder / "p.JSONL").write_bytes(f"\ufeff\r\n{line}\r\n\r\n".encode())
    assert read_prompts(path)[0] == [[{"role": "user", "content": "Hello"}]]


@pytest.mark.parametrize(
    ("url", "options", "said"),
    [
        ("ftp://127.0.0.1", {}, "no server's URL"),
        ("http://me:pw@127.0.0.1:1", {}, "no user, password"),
        ("127.0.0.1:1", {"concurrency": 5000}, "from 1 to 4096"),
        ("127.0.0.1:1", {"concurrency": 1, "rate": 1}, "choose one"),
        ("127.0.0.1:1", {"max_ttft": "200"}, "needs a unit"),
    ],
)
def test_bad_options_are_refused(url, options, said):
    with pytest.raises(jido.UsageError, match=said):
        jido.load_test(url, **options)


@pytest.mark.usefixtures("hub")
def test_the_real_llama_server_is_measured_and_recommend_uses_it(cli, folder):
    with llama_server(model := smol_q8(folder), slots=2) as url:
        cli("load", url, "--model", model, "--concurrency=2", *SHORT, "-o", "r.json")
        assert "context" in cli("load", url, "--prompt-tokens=800", code=1).stderr
    load = jido.load("r.json").load
    point = load.points[0]
    assert (point.failed, point.new_tokens, load.server.engine) == (0, 8, "llama.cpp")
    assert abs(point.prompt_tokens - 32) <= 4
    assert load.expected.quantization == "Q8_0"
    advice = json.loads(cli("recommend", "r.json", "--model", model, "--json").stdout)["model"]
    assert advice["choice"]["speed"]["basis"] == "predicted"
    assert advice["served"][0]["value"] == "Q8_0 on llama.cpp"
    assert advice["load"].startswith(f"jido load http://127.0.0.1:8080 --model {model}")


@pytest.mark.slow
@pytest.mark.parametrize("level", [{}, {"concurrency": None, "rate": 40}])
def test_probes_of_another_length_come_after_the_timed_requests(level):
    load, seen = load_traps.run({"new_tokens": 4} | level)
    (point,), asked = load.points, [each["body"]["max_tokens"] for each in seen]
    assert (load.answers, point.probes >= 2) == ("right", True)
    unbroken = max(len(list(own)) for tokens, own in groupby(asked) if tokens == 4)
    assert unbroken >= point.requests > 12


@pytest.mark.slow
def test_probes_after_the_timed_requests_meet_the_whole_load():
    asked = {"new_tokens": 4, "concurrency": [1, 8], "budget": "5s"}
    load, _ = load_traps.run(asked, fault="garble", from_open=6)
    assert (load.answers, load.capacity.concurrency) == ("wrong", 1)


@pytest.mark.slow
def test_a_search_probes_the_level_that_it_answers_with():
    asked = {"new_tokens": 4, "concurrency": None, "max_ttft": "1s", "budget": "40s"}
    load, _ = load_traps.run(asked, slots=2, ttft_s=0.3)
    (answer,) = (each for each in load.points if each.level == load.capacity.concurrency)
    assert (load.answers, answer.probes >= 2) == ("right", True)
