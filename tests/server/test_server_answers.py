"""What the server says of real H100 results and of long histories, beside the terminal."""

import copy
import gzip
import json
import re
import uuid

import pytest
import requests

from jido.analysis.figures import figures_of
from jido.report.measured import measured
from jido.schema.result import Result
from jido.server import intake, pages
from jido.server.audit import derive_today
from tests.support.browsing import sign_in
from tests.support.h100_runs import recorded
from tests.support.made_up import CONTENDED
from tests.support.rigs import DATA
from tests.support.serving import a_node, a_run, on_week

PHONE = {"width": 360, "height": 700}


@pytest.fixture
def team(one_server):
    return one_server.client()


@pytest.fixture
def page(browser, team):
    page = browser.new_page(base_url=team.url)
    sign_in(page, team.key)
    yield page
    page.close()


def second_release(name):
    return json.loads(gzip.decompress((DATA / "released-b654485" / f"{name}.json.gz").read_bytes()))


def as_upload(result, host=None, **changes):
    result.machine.host_id = host or result.machine.host_id
    derive_today(result)
    return {**result.model_dump(mode="json"), "run_id": uuid.uuid4().hex, **changes}


def sent(team, document):
    receipt = team.post(document).json()
    assert receipt["verdict"]["status"] == "matches", receipt
    return receipt


def said(page):
    return " ".join(page.inner_text("main").split())


def on_backends(*names):
    result = recorded()
    result.results = [case for case in result.results if case.backend in names]
    return result


@pytest.mark.parametrize(
    ("name", "error"),
    [("h100/default-run", 0.9), ("h100/default-run", 0.05), ("h100/rmsnorm", 0.9), ("model", 0.3)],
)
def test_a_case_that_is_ok_despite_its_error_is_a_mismatch(name, error):
    document = second_release(name)
    case = next(c for c in document["results"] if c["status"] == "ok" and c["error"])
    case["error"]["relative"] = error
    audit = intake.take_in(json.dumps(document).encode()).audit
    assert audit.status == "mismatch"
    assert (f"{case['case_id']}: status", "ok", "incorrect") in [
        (each.figure, each.submitted, each.recomputed) for each in audit.mismatches
    ]


def test_a_contended_qualification_neither_ranks_nor_replaces_a_clean_one(team):
    shared = recorded("qualify-shared-gpu")
    clean = shared.model_copy(deep=True)
    for case in clean.results:
        case.warnings = []
        for entry in case.timing.rounds if case.timing else ():
            entry.samples_s = [0.9 * sample for sample in entry.samples_s]
    first = sent(team, as_upload(clean, created_at=on_week(0)))["run_id"]
    later = sent(team, as_upload(shared, created_at=on_week(1)))["run_id"]
    other = sent(team, as_upload(clean, "other", created_at=on_week(2)))["run_id"]
    assert team.get(f"runs/{later}/percentiles")["figures"] == []
    (own,), (beside,) = (team.get(f"runs/{x}/percentiles")["figures"] for x in (first, other))
    assert (beside["machines"], beside["median"]) == (2, own["value"])


def test_one_contended_gpu_takes_the_figure_and_the_scores_from_its_node():
    node = Result.model_validate(a_node())
    (before,) = figures_of(node).values()
    next(c for c in node.results if c.params.get("benchmark") == "copy").warnings = CONTENDED
    (after,) = figures_of(node).values()
    assert set(before) - set(after) == {"local copy, GB/s", "composite score", "Ornn-I", "Ornn-T"}


def test_a_backend_is_ranked_only_against_itself(team):
    sent(team, as_upload(on_backends("pytorch"), "a"))
    sent(team, as_upload(on_backends("pytorch", "jax"), "b"))
    run = sent(team, as_upload(on_backends("jax"), "c"))["run_id"]
    figures = team.get(f"runs/{run}/percentiles")["figures"]
    assert all(" on jax" in each["figure"] for each in figures)
    assert {(each["place"], each["machines"]) for each in figures} == {(1, 2)}


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("h100/qualify-shared-gpu", "qualification of memory, thermal"),
        ("h100/default-run", "matmul, attention in 3 dtypes on 3 backends"),
        ("h100/rmsnorm", "rmsnorm in bf16 on pytorch"),
        ("h100/tune-resnet", "tuning of resnet"),
        ("h100/llama-profile", "profile of llama1b, prompt, decode"),
        ("model", "2_conv_block in fp32 and int8 on 3 backends"),
    ],
)
def test_a_run_is_named_by_what_it_measured(name, words):
    assert measured(Result.model_validate(second_release(name))) == words


@pytest.mark.slow
def test_every_page_says_what_was_measured(cli, team, page):
    runs = [as_upload(on_backends(name), created_at=on_week(0)) for name in ("pytorch", "jax")]
    (machine,) = {sent(team, each)["machine"] for each in runs}
    first, second = (each["run_id"] for each in runs)
    for link in ("/?mine=true", f"/machines/{machine}", f"/compare?run={first}&run={second}"):
        page.goto(link)
        assert all(words in said(page) for words in ("on pytorch", "on jax")), link
    for link in (f"/runs/{second}", f"/runs/{second}/delete"):
        page.goto(link)
        assert "on jax" in page.inner_text("header")
    page.goto(f"/runs/{second}")
    assert "on jax" in page.title()
    listed = cli("runs", "list", "--url", team.url, "--api-key", team.key).stdout
    assert "on jax" in " ".join(listed.split())


@pytest.mark.slow
def test_the_id_that_the_terminal_prints_finds_the_machine(cli, folder, team):
    run = a_run()
    other_cpu = copy.deepcopy({**run, "run_id": uuid.uuid4().hex})
    other_cpu["machine"]["cpu"]["flags"] = []
    (folder / "run.json").write_text(json.dumps(run))
    machines = [sent(team, each)["machine"] for each in (run, other_cpu)]
    shown = [cli("report", each).stdout for each in ("run.json", ".")]
    (printed,) = {found for text in shown for found in re.findall(r"machine (\w{8,})", text)}
    uploaded = cli("upload", "run.json", "--url", team.url, "--api-key", team.key).stdout
    assert f"Machine: {printed}\n" in uploaded
    assert {each["machine"] for each in team.get("runs", machine=printed)["runs"]} == set(machines)
    assert len(set(machines)) == 2


def a_day(day):
    """Three jobs take turns, and one of them becomes 12% slower on day 30."""
    backend = ("pytorch", "jax", "triton")[day % 3]
    result = on_backends(backend)
    result.results = [case for case in result.results if case.timing][:2]
    for case in result.results if backend == "pytorch" and day >= 30 else ():
        for entry in case.timing.rounds:
            entry.samples_s = [sample / 0.88 for sample in entry.samples_s]
    return as_upload(result, created_at=on_week(day / 7), complete=True)


@pytest.mark.slow
def test_a_machines_page_answers_as_the_report_of_its_files_does(cli, folder, team, page):
    for day in range(75):
        machine = sent(team, run := a_day(day))["machine"]
        (folder / f"{day}.json").write_text(json.dumps(run))
    cli("report", ".", "--html=history.html")
    answers = []
    for link in (f"/machines/{machine}", (folder / "history.html").as_uri()):
        page.goto(link)
        answers.append(page.locator("section p").all_inner_texts())
    assert answers[0] == answers[1]
    assert "12% under its normal. It has been slower for 15 runs, since 2025-02-05" in answers[0][0]
    assert sum(each.startswith("same") for each in answers[0]) == 2
    page.goto(f"/machines/{machine}")
    page.get_by_label("From").fill("2025-03-01")
    page.get_by_role("button", name="Show").click()
    assert "21 results." in said(page)


def test_past_its_limit_a_history_gives_no_answer(one_server, team, monkeypatch):
    from fastapi.testclient import TestClient

    from jido.server import app, database
    from jido.server.gate import Service

    for week in range(3):
        machine = team.post(a_run(created_at=on_week(week)), publish=True).json()["machine"]
    monkeypatch.setattr(pages, "MOST_HISTORY_RUNS", 2)
    with database.opened(one_server.location) as engine:
        client = TestClient(app.create_app(Service(engine, 0, 1 << 20, False)))
        text = client.get(f"/machines/{machine}").text
    assert "too many runs" in text
    assert "against a normal" not in text


@pytest.mark.slow
def test_the_list_turns_both_ways_and_enter_compares(team, page):
    ids = [sent(team, a_run(created_at=on_week(week / 7)))["run_id"] for week in range(103)][::-1]

    def turn(name):
        with page.expect_navigation():
            page.get_by_role("button", name=name).click()
        return page.locator("[name=run]").first.input_value()

    page.goto("/?mine=true")
    firsts = [turn(name) for name in ("Older runs", "Older runs", "Newer runs", "Newer runs")]
    assert firsts == [ids[50], ids[100], ids[50], ids[0]]
    assert page.get_by_role("button", name="Newer runs").count() == 0
    for each in ids[:2]:
        page.get_by_label(f"Compare {each}").check()
    with page.expect_navigation():
        page.keyboard.press("Enter")
    assert page.inner_text("h1") == "Comparison of machines"


@pytest.mark.slow
def test_an_error_asks_for_a_key_only_where_one_could_help(team, page):
    for link in ("/runs/none", "/compare", "/nowhere", "/?cursor=x"):
        assert page.goto(link).status in (404, 422)
        assert page.get_by_label("API key").count() == 0, link
        assert page.get_by_role("button", name="Sign out").count() == 1
    asks = [
        "API key" in requests.get(team.url + link, timeout=30).text
        for link in ("/runs/none", "/?mine=true", "/compare", "/nowhere")
    ]
    assert asks == [True, True, False, False]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "labels"), [("model", {"median", "p99"}), ("tune", {"p99"})])
def test_a_phone_shows_a_models_times(team, page, name, labels):
    run = sent(team, {**second_release(name), "run_id": uuid.uuid4().hex})["run_id"]
    page.set_viewport_size(PHONE)
    page.goto(f"/runs/{run}")
    cells = page.locator("td[data-label]").locator("visible=true")
    assert labels <= set(cells.evaluate_all("all => all.map(each => each.dataset.label)"))
    assert page.locator("html").evaluate("root => root.scrollWidth") <= PHONE["width"]
