import json
import platform
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from jido.client.connection import Server
from jido.client.payload import payload
from jido.client.reasons import WITHHELD, public_reason
from jido.errors import JidoError
from jido.hardware.scrub import Scrubber
from jido.schema.result import Result
from jido.server.audit import derive_today
from tests.support.ornn_reports import ornn_report
from tests.support.serving import a_node, a_run, free_port

UNSET = dict.fromkeys(["JIDO_API_URL", "JIDO_API_KEY", "ORNN_API_URL", "ORNN_API_KEY"], "")


@pytest.fixture
def team(one_server):
    client = one_server.client()
    client.env = {**UNSET, "JIDO_API_URL": client.url + "/", "JIDO_API_KEY": client.key}
    return client


@pytest.mark.parametrize(
    ("url", "urls", "keys", "sent"),
    [
        (None, {"JIDO": "a"}, ["ORNN"], None),
        (None, {"ORNN": "b"}, ["JIDO"], None),
        (None, {"JIDO": "a", "ORNN": "b"}, ["ORNN"], None),
        (None, {"JIDO": "a", "ORNN": "b"}, ["JIDO", "ORNN"], "JIDO"),
        (None, {"ORNN": "b"}, ["JIDO", "ORNN"], "ORNN"),
        (None, {"JIDO": "a", "ORNN": "a/"}, ["ORNN"], "ORNN"),
        ("b/api/v1", {"JIDO": "a", "ORNN": "b"}, ["JIDO", "ORNN"], "ORNN"),
        ("a", {"JIDO": "a"}, ["ORNN"], None),
        ("c", {}, ["ORNN"], None),
        ("c", {"ORNN": "b"}, ["JIDO", "ORNN"], "JIDO"),
        ("c", {"ORNN": "b"}, ["ORNN"], None),
        ("c", {"JIDO": "a"}, ["JIDO", "ORNN"], None),
    ],
)
def test_a_key_goes_only_to_its_own_service(monkeypatch, url, urls, keys, sent):
    env = UNSET | {f"{name}_API_URL": f"http://127.0.0.1/{path}" for name, path in urls.items()}
    for name, value in (env | {f"{name}_API_KEY": name for name in keys}).items():
        monkeypatch.setenv(name, value)
    url = url and f"http://127.0.0.1/{url}"
    assert Server.chosen(url, "given").key == "given"
    if sent:
        assert Server.chosen(url, None).key == sent
    else:
        with pytest.raises(JidoError, match="needs a key"):
            Server.chosen(url, None)


@pytest.mark.slow
def test_ornns_key_serves_only_ornns_url(cli, team, folder):
    saved(folder, a_run())
    env = {**UNSET, "ORNN_API_KEY": team.key}
    mixed = cli("upload", "r.json", env={**env, "JIDO_API_URL": team.url}, code=2)
    assert "set JIDO_API_KEY" in mixed.stderr
    assert "needs a key" in cli("upload", "r.json", "--url", team.url, env=env, code=2).stderr
    own = cli("upload", "r.json", env={**env, "ORNN_API_URL": team.url})
    assert own.stdout.startswith("Uploaded")


def saved(folder, document):
    (folder / "r.json").write_text(json.dumps(document))
    return document


@pytest.mark.slow
def test_a_run_is_sent_as_the_dry_run_shows_and_without_its_paths(cli, team, folder):
    (own := folder / "my kernels").mkdir()
    (own / "k.py").write_text(
        "def good(a, b):\n    return a @ b\ndef bad(a, b):\n    open(__file__ + ' hf_t0ken')\n"
    )
    kernels = [f"--kernel={own}/k.py:{name}" for name in ("good", "bad")]
    options = [
        "--bench=matmul",
        "--shape=32x32x32",
        "--dtype=fp32",
        "--backend=numpy",
        "--iterations=8",
    ]
    done = cli("run", *options, *kernels, "-qo", "r.json", "--upload", env=team.env, code=2)
    assert "Verdict: matches" in done.stdout
    shown = cli("upload", "r.json", "--dry-run", env=UNSET).stdout
    stored = team.get(f"runs/{json.loads(shown)['run_id']}")
    assert {k: v for k, v in stored.items() if k not in ("received_at", "stored_at")} == json.loads(
        shown
    )
    assert "my kernels" in (folder / "r.json").read_text()
    assert not [word for word in ("my k", "kernels/", "hf_t0ken", folder.name) if word in shown]
    assert team.key not in (folder / "r.json").read_text() + done.stdout + done.stderr
    assert cli("upload", "r.json", "--no-verify", env=team.env).stdout.startswith(
        "Already uploaded"
    )


SECRETS = ("secret", "plans", "hf_t0ken", "rack7", "10.1.2.3", "mina")
SAID = r"RuntimeError: mina@rack7 [10.1.2.3] lacks ../secret plans/a, C:\secret plans or hf_t0ken"


def sent(folder, document, as_ornn=False):
    saved(folder, document)
    body = payload(folder / "r.json", as_ornn)
    assert [word for word in SECRETS if word.encode() in body] == []
    return json.loads(body)


def a_talkative_node():
    """With foreign text in every place that can hold some."""
    node = a_node(node="mina@rack7", later={"hostname": "rack7", "api": "hf_t0ken"})
    broken = next(c for c in node["results"] if c["params"]["benchmark"] == "matmul_max_bf16")
    broken.update(status="crashed", reason=SAID, timing=None)
    broken["warnings"] = [{"code": code, "message": SAID} for code in ("no_graph", "a_later_one")]
    node["qualification"]["steps"][-6].update(status="missing", reason=SAID)
    node["ceilings"] = [{"threads": 1, "loops": {}, "reasons": {"fp32": SAID}}]
    node["environment"].update(
        findings=[{"code": "tool_failed", "message": SAID}],
        tools={"dcgmi": {"available": False, "reason": SAID, "devices": {"cuda:0": SAID}}},
        variables={
            "CUDA_VISIBLE_DEVICES": node["machine"]["devices"][0]["uuid"],
            "XLA_FLAGS": "--xla_dump_to=secret plans --xla_gpu_autotune_level=2",
        },
    )
    derive_today(result := Result.model_validate(node))
    assert "hf_t0ken" in result.qualification.health.findings[0].message
    return result.model_dump(mode="json")


def test_foreign_text_is_withheld_whole_and_the_run_still_matches(folder, team):
    node = a_talkative_node()
    clean = sent(folder, node)
    (broken,) = (case for case in clean["results"] if case["status"] == "crashed")
    reason = f"it raised RuntimeError; {WITHHELD}"
    assert (broken["reason_code"], broken["reason"]) == ("exception", reason)
    assert reason in clean["qualification"]["health"]["findings"][0]["message"]
    flags = clean["environment"]["variables"]["XLA_FLAGS"]
    assert flags == "--xla_dump_to=removed --xla_gpu_autotune_level=2"
    assert node["machine"]["devices"][0]["uuid"] not in json.dumps(clean)
    assert [c["timing"] for c in clean["results"]] == [c["timing"] for c in node["results"]]
    assert team.post(clean).json()["verdict"]["status"] == "matches"
    assert sent(folder, node, as_ornn=True)["scores"]["ornn_t"] is None


def test_an_ornn_report_loses_its_tools_output(folder, team):
    report = ornn_report(gpu_1={"bf16": {"error": SAID}})
    report["sections"][0]["metrics"].update(raw_output=SAID, hostname="rack7", peer="10.1.2.3")
    report["manifest"] = {"saved_in": "secret/plans"}
    clean = sent(folder, report)
    assert clean["scores"] == report["scores"]
    assert [gpu["name"] for gpu in clean["system_inventory"]["gpus"]] == [
        gpu["name"] for gpu in report["system_inventory"]["gpus"]
    ]
    assert team.post(clean).status_code == 201


@pytest.mark.parametrize("name", ["a", "h100", "H100", "cpu", "is"])
def test_a_nodes_name_garbles_nothing(folder, monkeypatch, name):
    monkeypatch.setattr(platform, "node", lambda: name)
    node = a_node(speed=0.5, node=name)
    clean = sent(folder, node)
    assert clean["node"] == "removed"
    assert (clean["results"], clean["qualification"]["health"]) == (
        node["results"],
        node["qualification"]["health"],
    )
    assert clean["machine"]["devices"][0]["name"] == "NVIDIA H100 80GB HBM3"
    said = "NVIDIA H100 80GB HBM3 is a GPU"
    assert Scrubber.without_host(said, free_text=True) == said


def test_a_run_that_a_release_sent_can_be_sent_again_to_publish_it(cli, folder, team):
    run = a_run()
    run["results"][0]["warnings"] = [{"code": "no_graph", "message": "It cannot: removed failed"}]
    assert team.post(saved(folder, run)).status_code == 201
    assert (
        "Already uploaded r.json, published"
        in cli("upload", "r.json", "--publish", env=team.env).stdout
    )


def test_a_recording_has_no_path_from_xla_flags(cli, folder):
    flags = "--xla_dump_to=/data/secret plans --xla_dump_hlo_as_text --xla_cpu_x=true"
    cli("info", "--record=saved", env={"XLA_FLAGS": flags})
    recorded = json.loads((folder / "saved/recording.json").read_text())["facts"]["variables"]
    assert recorded["XLA_FLAGS"] == "--xla_dump_to=removed --xla_dump_hlo_as_text --xla_cpu_x=true"


@pytest.mark.parametrize("command", [("run",), ("qualify", "--cpu"), ("model", "m.gguf")])
def test_a_missing_url_or_key_is_reported_before_anything_runs(cli, folder, command):
    assert "no default server" in cli(*command, "--upload", env=UNSET, code=2).stderr
    assert (
        "needs a key"
        in cli(*command, "--upload", "--url=http://127.0.0.1:1", env=UNSET, code=2).stderr
    )
    assert not list(folder.iterdir())


def test_a_failed_upload_leaves_the_file_and_says_how_to_send_it(cli, team, folder):
    run = saved(folder, a_run())
    done = cli("upload", "r.json", "--api-key=hunter2", env=team.env, code=1)
    assert "401: The API key is unknown" in done.stderr
    assert f"jido upload r.json --url {team.url}" in done.stderr
    assert "hunter2" not in done.stderr
    assert json.loads((folder / "r.json").read_text()) == run
    saved(folder, a_run(complete=False))
    assert "unfinished" in cli("upload", "r.json", env=team.env, code=1).stderr


def test_a_mismatch_is_printed(cli, team, folder):
    node = a_node(speed=0.5)
    node["qualification"]["scores"]["grade"] = "Premium"
    saved(folder, node)
    assert (
        "scores.grade is Premium, and recomputes to Below"
        in cli("upload", "r.json", env=team.env).stdout
    )


@pytest.mark.parametrize("gpus", [1, 2])
def test_a_qualification_as_an_ornn_report_is_what_that_tool_would_score(cli, team, folder, gpus):
    from ornn_bench.models import BenchmarkReport
    from ornn_bench.scoring import derive_scores_from_sections

    node = a_node()
    del node["qualification"]["devices"][gpus:]
    node["results"] = [case for case in node["results"] if case["device"] or gpus > 1]
    saved(folder, node)
    assert "Verdict: matches" in cli("upload", "r.json", "--format=ORNN", env=team.env).stdout
    report = BenchmarkReport.model_validate(team.get(f"runs/{node['run_id']}-ornn"))
    ours, theirs = report.scores, derive_scores_from_sections(report.sections)
    assert ours.ornn_i == pytest.approx(55 * 2981 / 2039.5 + 45 * 1402.6 / 1782.6, rel=0.01)
    assert (ours.ornn_i, ours.ornn_t, ours.qualification) == (
        theirs.ornn_i,
        theirs.ornn_t,
        theirs.qualification,
    )
    assert team.ask("POST", "verify", data=ours.model_dump_json()).json()["status"] == "verified"


@pytest.fixture
def scripted(monkeypatch):
    """A server that gives these replies in turn, and a note of the client's waits."""
    replies, routes, waits = [], [], []
    monkeypatch.setattr("urllib3.util.retry.time.sleep", waits.append)

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            routes.append(self.path)
            status, headers, body = replies.pop(0)
            self.send_response(status)
            for header in headers.items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield Server(f"http://127.0.0.1:{server.server_port}", "secret"), replies, routes, waits
        server.shutdown()


RECEIPT = (
    201,
    {},
    {"run_id": "r", "received_at": "2026-01-01T00:00:00Z", "stored_at": "2026-01-01T00:00:00Z"},
)


def test_it_backs_off_and_obeys_retry_after(scripted):
    server, replies, _, waits = scripted
    replies += [(429, {"Retry-After": "42"}, {}), (503, {}, {}), (502, {}, {}), RECEIPT]
    assert server.upload(b"{}", False)[0].run_id == "r"
    assert waits[0] == 42
    assert 1 <= waits[1] < waits[2] < 3


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        ((429, {"Retry-After": "9999"}, {}), "a wait of 9999 s"),
        ((307, {"Location": "/elsewhere"}, {}), "moved to /elsewhere"),
        ((200, {}, "a login page"), "not as a results server"),
        ((403, {}, {"detail": "secret is banned"}), "403: the key is banned"),
    ],
)
def test_what_cannot_pass_is_not_tried_again(scripted, reply, cause):
    server, replies, routes, _ = scripted
    replies.append(reply)
    with pytest.raises(JidoError, match=cause):
        server.upload(b"{}", False)
    assert len(routes) == 1


def test_an_absent_server_is_given_up_on(scripted):
    with pytest.raises(JidoError, match="Connection refused"):
        Server(f"http://127.0.0.1:{free_port()}", "k").upload(b"{}", False)
    assert len(scripted[3]) == 4


def test_a_server_that_gives_no_verdict_is_asked_to_verify(cli, scripted, folder):
    server, replies, routes, _ = scripted
    unknown = dict.fromkeys(["server_ornn_i", "server_ornn_t", "server_qualification"])
    replies += [
        RECEIPT,
        (200, {}, {"status": "verified", "metric_details": [], "tolerance": 0.01, **unknown}),
    ]
    saved(folder, ornn_report())
    assert "Verdict: verified" in cli("upload", "r.json", "--url", server.url, "--api-key=k").stdout
    assert routes == ["/api/v1/runs", "/api/v1/verify"]


@pytest.mark.parametrize(
    ("said", "code", "text"),
    [
        ("relative error 1.0e+00 against float64; fp32 allows 3.0e-05", "wrong_answer", None),
        ("it differs by 4.0e-01 from the reference; fp32 allows 1.0e-03", "wrong_answer", None),
        ("3 of the product's 4,096 blocks are further from the right answer", "corruption", None),
        ("numpy has no bf16", "no_kernel", None),
        ("node 1: no answer within 2.5 s from rack7", "timeout", "no answer within 2.5 s"),
        (
            "the worker was killed by SIGSEGV: key 1",
            "worker_ended",
            "the worker was killed by SIGSEGV",
        ),
        ("the reference failed: no secret.csv", "reference_failed", "the reference failed"),
        ("AcmeError: connect to (gpu-17.acme.internal, 29500).", "other", WITHHELD),
    ],
)
def test_a_reason_is_chosen_from_jidos_own(said, code, text):
    reason = public_reason(said)
    assert (reason.code, reason.text) == (code, text or said)


@pytest.mark.parametrize(
    ("status", "code"),
    [("incorrect", "wrong_answer"), ("timeout", "timeout"), ("out_of_memory", "out_of_memory")],
)
def test_a_failure_keeps_its_kind_whatever_its_words(folder, status, code):
    run = a_run()
    run["results"][-1].update(status=status, timing=None, reason="its output secret_head is amiss")
    case = sent(folder, run)["results"][-1]
    assert (case["reason_code"], "secret" in case["reason"]) == (code, False)


def test_only_the_names_of_a_backends_own_kernels_are_sent(folder):
    run = a_run()
    first, last = run["results"][0], run["results"][-1]
    first.update(built_in=True, kernels=["nvjet_sm90_tst_64x8"])
    last.update(built_in=True, mode="custom", kernels=["secret_fused_kernel"])
    cases = sent(folder, run)["results"]
    assert (cases[0]["kernels"], cases[-1]["kernels"]) == (first["kernels"], [])
