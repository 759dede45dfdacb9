"""The server's pages, in headless Chromium."""

import sqlite3
from contextlib import closing

import pytest
import requests

from tests.support.browsing import (
    sign_in,
)
from tests.support.serving import Served, a_node, a_run, wait_for

HOSTILE = "<img src=x onerror=alert(1)> H100 & co"


@pytest.fixture(scope="module")
def lab(one_server):
    lab = one_server.client("lab")
    lab.public = a_node("a", model=HOSTILE, created_at="2026-01-01T00:00:00Z")
    lab.later = a_node("a", 0.8, HOSTILE, created_at="2026-02-01T00:00:00Z")
    lab.private = a_node("b", 1.05, HOSTILE)
    lab.private["machine"]["cpu"]["model"] = "Secret CPU"
    lab.post(lab.public, publish=True)
    for run in (lab.later, lab.private, a_run()):
        assert lab.post(run).status_code == 201
    return lab


@pytest.fixture
def page(browser, lab):
    page, trouble = browser.new_page(base_url=lab.url), []
    page.on("request", lambda each: each.url.startswith(lab.url) or trouble.append(each.url))
    page.on("console", lambda each: "status of 4" in each.text or trouble.append(each.text))
    yield page
    page.close()
    assert not trouble


def ranks(page):
    page.goto("/leaderboard")
    page.get_by_role("link", name=HOSTILE).click()
    return (
        page.locator("table")
        .first.locator("tbody tr td:nth-child(3)")
        .evaluate_all("cells => cells.map(cell => cell.firstChild.textContent)")
    )


@pytest.mark.slow
def test_a_visitor_sees_only_what_is_published(page, lab):
    page.goto("/")
    assert page.locator("tbody tr").count() == 1
    assert HOSTILE in page.inner_text("tbody")
    assert page.locator("img").count() == 0
    assert len(ranks(page)) == 1
    public, private = lab.public["run_id"], lab.private["run_id"]
    machine = next(r["machine"] for r in lab.get("runs")["runs"] if r["run_id"] == private)
    for route in (
        f"/runs/{private}",
        f"/machines/{machine}",
        f"/compare?run={public}&run={private}",
    ):
        assert page.goto(route).status == 404


@pytest.mark.slow
def test_a_team_signs_in_and_follows_every_link(page, lab):
    sign_in(page, lab.key)
    assert page.locator("tbody tr").count() == 4
    assert lab.key not in str(page.context.cookies())
    assert list(map(float, ranks(page))) == pytest.approx([1.05 * 98.5, 0.8 * 98.5], abs=0.1)
    page.goto("/")
    page.get_by_label("Before").fill("2026-02-02")
    page.get_by_label("GPU model").fill("h100 &")
    page.get_by_role("button", name="Filter").click()
    for box in page.get_by_role("checkbox", name="Compare").all():
        box.check()
    page.get_by_role("button", name="Compare").click()
    assert "Slower (" in page.inner_text("main")
    page.goto(f"/runs/{lab.later['run_id']}")
    assert all(word in page.inner_text("main") for word in ("matches", "2nd of 2", "Standard"))
    page.get_by_role("link", name="This machine's history").click()
    assert page.locator('a[href^="/runs/"]').count() >= 2
    page.get_by_role("button", name="Sign out").click()
    assert page.locator("tbody tr").count() == 1


def test_pages_fit_a_phone(page, lab):
    page.set_viewport_size({"width": 360, "height": 700})
    for route in ("/", "/sign-in", "/leaderboard", f"/runs/{lab.public['run_id']}"):
        page.goto(route)
        assert page.locator("html").evaluate("root => root.scrollWidth") <= 360, route


@pytest.mark.slow
def test_revoking_a_key_ends_its_sessions(page, one_server, lab, cli):
    other = one_server.client("lab")
    sign_in(page, "wrong")
    assert "unknown or revoked" in page.inner_text("main")
    sign_in(page, other.key)
    cli("keys", "revoke", other.number, "--database", one_server.location)
    assert page.goto(f"/runs/{lab.private['run_id']}").status == 404
    foreign = {"Sec-Fetch-Site": "cross-site"}
    assert (
        requests.post(
            f"{lab.url}/sign-in", {"key": lab.key}, headers=foreign, timeout=30
        ).status_code
        == 403
    )


def test_a_forged_grade_is_shown_as_recomputed(page, one_server):
    team, node = one_server.client(), a_node(speed=0.5)
    node["qualification"]["scores"]["grade"] = "Premium"
    team.post(node)
    sign_in(page, team.key)
    page.goto(f"/runs/{node['run_id']}")
    assert page.locator(".tiles b").first.inner_text() == "Below"
    assert "scores.grade is Premium" in page.inner_text("main")


def test_a_day_in_the_filter_begins_at_midnight(lab):
    def listed(**days):
        return lab.public["run_id"] in requests.get(lab.url, days, timeout=30).text

    assert listed(since="2026-01-01", before="2026-01-02")
    assert not listed(before="2026-01-01")
    assert not listed(since="2026-01-02")


@pytest.mark.slow
def test_a_failure_and_the_rate_limit_have_pages_that_lead_on(tmp_path):
    run = a_run()
    with Served(tmp_path / "server.db", tmp_path, "--rate-limit=1") as served:
        served.client().post(run, publish=True)
        with closing(sqlite3.connect(served.location)) as connection, connection:
            connection.execute("UPDATE documents SET body_zlib = x'00'")
        link = f"/runs/{run['run_id']}"
        replies = [requests.get(served.url + link, timeout=30) for _ in "ab"]
        wait_for(lambda: "zlib" in served.log.read_text(), "the cause in the log")
    assert [each.status_code for each in replies] == [500, 429]
    assert all(f'<a href="{link}">Open that page again' in each.text for each in replies)
    assert not any("API key" in each.text for each in replies)
