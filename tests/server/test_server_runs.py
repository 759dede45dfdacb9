"""A team's runs on a real server, on SQLite and on PostgreSQL: whose they are, where they stand."""

import json
import re
import uuid
from datetime import datetime

import pytest
import requests

from jido.server.leaderboard import ordinal
from tests.support.browsing import (
    sign_in,
)
from tests.support.ornn_reports import ornn_report
from tests.support.serving import a_node, a_run, on_week

pytestmark = pytest.mark.slow

PHONE = {"width": 360, "height": 700}


@pytest.fixture
def team(server):
    return named(server, "lab")


@pytest.fixture
def model():
    """Each test has a leaderboard of its own."""
    return f"NVIDIA H100 80GB HBM3 {uuid.uuid4().hex[:8]}"


@pytest.fixture
def page(browser, server):
    page = browser.new_page(base_url=server.url)
    yield page
    page.close()


def named(server, start):
    name = f"{start}-{uuid.uuid4().hex[:6]}"
    client = server.client(name)
    client.name = name
    return client


def sent(client, document, **params):
    """The run's id, and its machine's as the pages show it."""
    reply = client.post(document, **params)
    assert reply.status_code == 201, reply.text
    return reply.json()["run_id"], reply.json()["machine"][:8]


def small_report(host, speed, model, week=0):
    """Hundreds of these are stored in seconds. It claims no scores."""
    report = {**ornn_report(), "report_id": uuid.uuid4().hex, "created_at": on_week(week)}
    report["scores"] = {}
    report["system_inventory"]["gpus"] = [
        {"name": model, "uuid": f"{model}{host}{n}"} for n in "ab"
    ]

    def scaled(found):
        return f'"{found[1]}": {float(found[2]) * speed * 0.8}'

    return json.loads(re.sub(r'"(tflops|max|avg_busbw)": ([\d.]+)', scaled, json.dumps(report)))


def said(page):
    return " ".join(page.inner_text("main").split())


def rows(page):
    found = page.locator("table").first.locator("tbody tr").all_inner_texts()
    return [" ".join(row.split()) for row in found]


def click(page, name, role="button"):
    with page.expect_navigation() as opened:
        page.get_by_role(role, name=name).first.click()
    return opened.value.status


def places(client, run_id):
    figures = client.get(f"runs/{run_id}/percentiles")["figures"]
    return {(each["place"], each["machines"]) for each in figures}


def test_a_copy_by_another_team_takes_neither_the_place_nor_the_history(server, team, model, page):
    other = named(server, "other")
    own, machine = sent(team, a_node("a", 1.0, model, created_at=on_week(0)), publish=True)
    copy, same = sent(other, a_node("a", 0.5, model, created_at=on_week(1)), publish=True)
    assert (same, places(team, own), places(team, copy)) == (machine, {(1, 2)}, {(2, 2)})
    assert [run["team"] for run in team.get("runs", machine=machine, gpu_model=model)["runs"]] == [
        other.name,
        team.name,
    ]
    page.goto("/leaderboard")
    assert f"{model} 2" in rows(page)
    click(page, model, "link")
    assert [row.split()[:3] for row in rows(page)] == [
        ["1", machine, team.name],
        ["2", machine, other.name],
    ]
    click(page, machine, "link")
    assert page.inner_text("h1") == f"Machine {machine} of {team.name}"
    assert [page.locator(f'a[href="/runs/{each}"]').count() for each in (own, copy)] == [1, 0]
    click(page, other.name, "link")
    assert page.locator(f'a[href="/runs/{copy}"]').count() == 1


def test_a_stored_future_date_counts_as_that_of_the_upload(server, team, model, page):
    early, _ = sent(team, small_report("a", 1.0, model))
    other, _ = sent(team, small_report("b", 0.8, model))
    server.store_date(early, datetime(9999, 1, 1))
    assert places(team, other) == {(2, 2)}
    later, _ = sent(team, small_report("a", 0.6, model))
    server.store_date(later, datetime(9998, 1, 1))
    assert places(team, other) == {(1, 2)}
    seen, cursor = [], None
    for _ in range(3):
        listed = team.get("runs", mine=True, limit=1, cursor=cursor)
        seen, cursor = seen + [run["run_id"] for run in listed["runs"]], listed["next_cursor"]
    assert (seen, cursor) == ([later, early, other], None)
    sign_in(page, team.key)
    page.goto("/?mine=true")
    assert "its file says 9998-01-01" in rows(page)[0]


@pytest.mark.parametrize("verdict", ["implausible", "mismatch"])
def test_an_unverified_run_passes_nothing_and_is_held_against_nothing(team, page, verdict):
    host = uuid.uuid4().hex[:16]
    doubted = a_node(host, 4.0 if verdict == "implausible" else 1.05, created_at=on_week(0))
    doubted["qualification"]["scores"]["ornn_i"] += 1
    bad, machine = sent(team, doubted)
    honest, _ = sent(team, a_node(host, created_at=on_week(1)))
    listed = [(r["verdict"], r["grade"]) for r in team.get("runs", mine=True)["runs"]]
    assert listed == [("matches", "Premium"), (verdict, None)]
    assert (places(team, bad), bool(places(team, honest))) == (set(), True)
    sign_in(page, team.key)
    page.goto("/?mine=true")
    assert page.locator("tbody tr").nth(1).locator(".good").count() == 0
    page.goto(f"/runs/{bad}")
    assert page.locator(".tiles b").first.inner_text() == "not graded"
    assert "Is it normal?" not in said(page)
    click(page, "This machine's history", "link")
    assert "could not verify 1 run" in said(page)
    assert "slower" not in said(page)
    page.goto(f"/compare?run={bad}&run={honest}")
    assert "Fewer than two of these runs can be trusted" in said(page)
    assert (machine in said(page), "slower" in said(page)) == (True, False)


def test_grades_against_two_references_are_said_to_differ(team, model, page):
    sent(team, a_node("a", 0.85, model))
    sign_in(page, team.key)
    page.goto("/?mine=true")
    assert "do not compare" not in said(page)
    sent(team, {**ornn_report(), "report_id": uuid.uuid4().hex})
    page.reload()
    for words in ("These grades do not compare", "against ornn-0.2", "against h100-sxm"):
        assert words in said(page)
    profiles = {run["format"]: run["profile"] for run in team.get("runs", mine=True)["runs"]}
    assert profiles == {"jido": "h100-sxm", "ornn": "ornn-0.2"}


def test_the_api_deletes_only_a_teams_own_run_and_all_of_it(server, team, model):
    stranger, report = server.client(), small_report("a", 1.0, model)
    (run, _), (kept, _) = sent(team, report), sent(team, small_report("b", 0.9, model))
    assert stranger.ask("DELETE", f"runs/{run}").status_code == 404
    sent(stranger, report)
    assert stranger.ask("DELETE", f"runs/{run}").status_code == 204
    team.ask("PUT", f"runs/{run}/published")
    assert stranger.ask("DELETE", f"runs/{run}").status_code == 403
    assert (places(team, kept), stranger.get("runs", mine=True)["runs"]) == ({(2, 2)}, [])
    assert [team.ask("DELETE", f"runs/{run}").status_code for _ in "ab"] == [204, 404]
    for end in ("", "/verdict", "/percentiles"):
        assert team.ask("GET", f"runs/{run}{end}").status_code == 404
    assert places(team, kept) == {(1, 1)}
    sent(team, {**small_report("a", 0.5, model), "report_id": run})


def test_jido_runs_lists_publishes_withdraws_and_deletes(team, cli, folder):
    def runs(*arguments, code=0):
        return cli("runs", *arguments, env=env, code=code)

    def published():
        return {run["run_id"]: run["published"] for run in team.get("runs", mine=True)["runs"]}

    env = {"JIDO_API_URL": team.url, "JIDO_API_KEY": team.key}
    (a, machine), (b, _) = sent(team, a_run()), sent(team, a_run())
    assert re.search(rf"{b} .*{machine} +matches +the team", runs("list").stdout)
    cut = runs("list", "--json", "--limit=1", "--machine", machine)
    assert [run["run_id"] for run in json.loads(cut.stdout)] == [b]
    assert "Raise --limit" in cut.stderr
    done = runs("publish", "missing", f"{team.url}/runs/{a}", b, code=1)
    assert "missing was not published" in done.stderr
    runs("withdraw", b)
    assert "Add --yes" in runs("delete", a, code=2).stderr
    assert "neither a run's id" in runs("delete", f"{a}/published", "--yes", code=2).stderr
    assert published() == {a: True, b: False}
    assert runs("delete", a, "--yes").stdout == f"Deleted {a}\n"
    assert published() == {b: False}
    (folder / "a.json").write_text(json.dumps(a_run()))
    assert f"Machine: {machine}" in cli("upload", "a.json", env=env).stdout


def test_a_run_is_published_withdrawn_and_deleted_on_its_page(server, team, model, page):
    run, _ = sent(team, small_report("a", 1.0, model))
    link = f"{server.url}/runs/{run}"
    assert page.goto(link).status == 404
    for key, status in (("wrong", 401), (team.key, 200)):
        page.get_by_label("API key").fill(key)
        assert click(page, "Sign in") == status
    assert page.url == link
    click(page, "Publish")
    public = requests.get(link, timeout=30)
    assert (public.ok, f"Published by {team.name}" in public.text) == (True, True)
    assert "Withdraw" not in public.text
    click(page, "Withdraw")
    assert requests.get(link, timeout=30).status_code == 404
    click(page, "Delete", "link")
    assert team.ask("GET", f"runs/{run}").ok
    click(page, "Delete for good")
    assert "The run is deleted" in said(page)
    assert team.ask("GET", f"runs/{run}").status_code == 404


def test_only_a_form_of_the_owners_session_changes_a_run(server, team, model):
    def session(client):
        own = requests.Session()
        own.post(f"{server.url}/sign-in", {"key": client.key})
        kept, _ = sent(client, small_report("b", 1.0, model))
        text = own.get(f"{server.url}/runs/{kept}").text
        return own, {"token": re.search(r'name="token" value="(\w+)"', text)[1]}

    run, _ = sent(team, small_report("a", 1.0, model), publish=True)
    (owner, token), (stranger, theirs) = session(team), session(server.client())
    for action in ("publish", "withdraw", "delete"):
        link = f"{server.url}/runs/{run}/{action}"
        replies = [
            requests.post(link, token, timeout=30),
            owner.post(link),
            owner.post(link, {"token": "é"}),
            owner.post(link, theirs),
            owner.post(link, token, headers={"Sec-Fetch-Site": "same-site"}),
            stranger.post(link, theirs),
        ]
        assert [each.status_code for each in replies] == [401, *[403] * 5]
    assert requests.get(f"{server.url}/runs/{run}", timeout=30).ok


def test_signing_in_leads_only_to_this_server(server, team):
    def after(wanted):
        form = {"key": team.key, "next": wanted}
        reply = requests.post(f"{server.url}/sign-in", form, allow_redirects=False, timeout=30)
        return reply.headers["Location"]

    assert after("/compare?run=a&run=b%20c") == "/compare?run=a&run=b%20c"
    others = (
        "//127.0.0.1:1",
        "/\\127.0.0.1:1",
        "/\t/127.0.0.1:1",
        "http://127.0.0.1:1",
        "/\r\nA: b",
    )
    assert set(map(after, others)) == {"/"}


@pytest.mark.parametrize(
    ("link", "key_helps"),
    [
        ("/runs/no%20such", False),
        ("/runs/gone", True),
        ("/machines/%00", True),
        ("/?cursor=x", False),
        ("/?gpu_model=%00", False),
        ("/?since=soon", False),
        ("/?mine=true", True),
        ("/compare?run=a", False),
        ("/leaderboard?model=none&page=0", False),
        ("/nowhere", False),
    ],
)
def test_an_error_page_is_in_words_and_leads_on(page, link, key_helps):
    assert 400 <= page.goto(link).status < 500
    assert not re.search(r"[\^$\[{\\]|--\w|pattern", said(page))
    assert page.get_by_label("API key").is_visible() == key_helps
    assert page.get_by_role("link", name="Open that page again").get_attribute("href") == link
    assert [each.input_value() for each in page.locator("[name=next]").all()] == [link] * key_helps


def test_a_machine_is_found_among_more_than_a_page_of_places(server, team, model, page):
    other = named(server, "other")
    for host in range(203):
        sent(other, small_report(host, 1.0 + (host - 100) / 2000, model), publish=True)
    run, machine = sent(team, small_report("mine", 0.85, model))
    sent(team, small_report("worse", 0.5, model))
    sign_in(page, team.key)
    page.goto(f"/runs/{run}")
    assert page.inner_text("h1").endswith(f"machine {machine}")
    assert "it is 204th of 205, 15% under the median." in said(page)
    click(page, "composite score", "link")
    assert f"Machine {machine} of {team.name} is 204th of 205, 15% under the median." in said(page)
    assert "Rows 201 to 205 of 205." in said(page)
    (marked,) = page.locator("tr:has(mark)").all_inner_texts()
    assert marked.split()[:4] == ["204", machine, team.name, "(yours)"]
    click(page, "Higher places", "link")
    assert len(rows(page)) == 200
    page.get_by_label("Only mine").check()
    click(page, "Find")
    assert [row.split()[0] for row in rows(page)] == ["204", "205"]

    page.goto("/")
    page.get_by_label("GPU model").fill(model)
    click(page, "Filter")
    page.get_by_label(f"Compare {run}").check()
    click(page, "Older runs")
    page.get_by_role("checkbox", name="Compare").first.check()
    click(page, "Older runs")
    page.get_by_label("Only mine").check()
    click(page, "Filter")
    assert (len(rows(page)), page.locator("[name=run]:checked").count()) == (2, 2)
    assert click(page, "Compare the ticked runs") == 200
    assert (page.url.count("run="), f"run={run}" in page.url) == (2, True)


def test_places_are_written_as_they_are_spoken():
    said = " ".join(map(ordinal, (1, 2, 3, 4, 11, 12, 13, 21, 112, 1003)))
    assert said == "1st 2nd 3rd 4th 11th 12th 13th 21st 112th 1,003rd"


def test_a_decline_is_found_among_many_runs(team, model, page):
    for week in range(60):
        run, _ = sent(team, small_report("a", 0.83 ** max((week - 4) / 55, 0), model, week))
    sign_in(page, team.key)
    page.goto(f"/runs/{run}")
    click(page, "This machine's history", "link")
    assert "slower The newest run's speed is 17% under its normal." in said(page)
    assert "60 results." in said(page)
    assert re.search(r"2025-\d\d-\d\d", page.locator("figure svg").first.text_content())


def test_on_a_phone_each_page_shows_its_verdict_and_names_no_flag(team, model, page):
    def on_screen(text):
        box = page.get_by_text(text).locator("visible=true").first.bounding_box()
        return box["x"] + box["width"] <= PHONE["width"] and box["y"] < PHONE["height"]

    fast, a = sent(team, a_node("a", 1.0, model))
    slow, b = sent(team, a_node("b", 0.8, model))
    report, _ = sent(team, small_report("c", 1.0, model))
    sign_in(page, team.key)
    page.set_viewport_size(PHONE)
    answer = f"Machine {b} is slower: it takes 1.25x the time of Machine {a}."
    for link, text in (
        ("/?mine=true", "matches"),
        (f"/runs/{slow}", "2nd of 2, 11% under the median"),
        (f"/leaderboard?model={model}", "11% under the median"),
        (f"/compare?run={slow}&run={fast}&run={report}", "1.25x"),
        (f"/compare?run={slow}&run={fast}", answer),
    ):
        page.goto(link)
        assert on_screen(text), link
        assert page.locator("html").evaluate("root => root.scrollWidth") <= PHONE["width"]
        hidden = "all => all.map(each => each.scrollWidth - each.clientWidth)"
        assert max(page.locator(".scroll").evaluate_all(hidden)) <= 1, link
        assert not re.search(r" --\w", said(page))
    assert page.locator("section p").first.inner_text() == f"slower {answer}"
    assert "80%" not in said(page)
