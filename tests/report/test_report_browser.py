"""Pages in headless Chromium."""

import re
import subprocess
import sys
from functools import cache

import pytest

from jido.fleet.assess import assess
from jido.report import html
from jido.report.document import Plots
from jido.report.documents import fleet, run
from jido.schema import store
from jido.schema.result import Result
from tests.support.made_up import case, result
from tests.support.planted_faults import is_soak
from tests.support.report_cases import (
    SEVEN,
    forward,
    hostile,
    large,
    mixed,
    models,
    on_day,
    profiled,
    swept,
    timed,
    tuned,
)
from tests.support.rigs import ROOT
from tests.support.serving import stand_in_node
from tests.support.simulated_fleet import simulate
from tests.support.standin_node import sampled

pytestmark = pytest.mark.slow

RESULTS = {
    "seven backends": lambda: large(SEVEN, ("matmul",)),
    "forward": forward,
    "generation": models,
    "tune": tuned,
    "profile": profiled,
    "qualification": lambda: Result.model_validate(stand_in_node()),
}
PAGES = {
    "run": lambda: html.run_page(swept()),
    "models": lambda: html.run_page(models()),
    "hostile": lambda: html.run_page(hostile()),
    "long names": lambda: html.run_page(hostile("x" * 500)),
    "machines": lambda: html.machines_page([hostile(), mixed(), hostile()]),
    "history": lambda: html.history_page([on_day(day, *hostile().results) for day in (1, 2)]),
}


@cache
def page_of(name):
    return html.run_page(RESULTS[name]())


@pytest.fixture
def visit(browser, tmp_path):
    """Open a page offline, and insist that it asks for nothing and breaks no policy."""
    events = []

    def open_page(text, width=1280, scripts=False):
        file = tmp_path / "page.html"
        file.write_text(text, encoding="utf-8")
        page = browser.new_page(
            viewport={"width": width, "height": 800}, offline=True, java_script_enabled=scripts
        )
        page.on("request", lambda each: each.url == file.as_uri() or events.append(each.url))
        page.on("console", lambda message: events.append(message.text))
        page.on("pageerror", events.append)
        page.goto(file.as_uri())
        return page

    yield open_page
    for context in browser.contexts:
        context.close()
    assert events == []


def section(page, title):
    return page.locator("section", has=page.get_by_role("heading", name=title, exact=True))


def unfolded(page):
    for summary in page.locator("summary").all():
        summary.click()
    return page


def column(table, name):
    """The texts of the rows that are shown, and that reach this column."""
    at = [text.strip() for text in table.locator("thead th").all_text_contents()].index(name)
    return table.locator(f"tbody td:nth-child({at + 1}):not([colspan]):visible").all_inner_texts()


def cut_off(page):
    """What is shown, but not within the width of the page and of the box that it scrolls in."""
    return page.evaluate(
        """() => [...document.querySelectorAll("td, th, figure, p, dd")].filter((each) => {
            const edge = each.closest(".scroll")?.getBoundingClientRect().right ?? innerWidth;
            return each.getBoundingClientRect().right > Math.min(edge, innerWidth) + 1;
        }).map((each) => each.textContent)"""
    )


def tip_at(page, mark):
    mark.scroll_into_view_if_needed()
    page.evaluate("new Promise(requestAnimationFrame)")
    box = mark.bounding_box()
    page.mouse.move(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)
    return page.get_by_role("tooltip").inner_text()


def test_the_first_screen_says_what_is_fastest_and_what_is_wrong_without_scripts(visit):
    page = visit(html.run_page(mixed()))
    fastest, wrong = section(page, "Fastest"), section(page, "What is wrong")
    assert fastest.locator("tbody td").all_inner_texts()[:3] == ["matmul", "fp32", "quick"]
    assert "all zeros" in wrong.inner_text()
    for box in (fastest.bounding_box(), wrong.bounding_box()):
        assert box["y"] + box["height"] < 800
    cells = section(page, "Backend by operation").locator("td").all_inner_texts()[1:]
    assert [cell.split()[0] for cell in cells] == ["50%", "100%", "emulated*", "incorrect"]
    cases = section(page, "Cases (4)")
    assert not cases.locator("table").is_visible()
    cases.locator("summary").click()
    assert "computed in bf16" in cases.inner_text()


@pytest.mark.parametrize("name", PAGES)
def test_a_page_fits_a_phone_and_its_names_stay_text(visit, name):
    page = unfolded(visit(PAGES[name](), width=360, scripts=True))
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    assert page.locator("main script, img, a, iframe, object").count() == 0
    text = page.locator("main").inner_text()
    assert not {"\x1b", "\u202e"} & set(text)
    if name in ("hostile", "machines", "history"):
        assert "<script>alert(1)</script>" in text
    assert all(svg.bounding_box()["width"] > 280 for svg in page.locator("[role=img] svg").all())


def test_no_script_but_the_pages_own_can_run(browser):
    planted = "<script>document.title = 'planted'</script></main>"
    page = browser.new_page(offline=True)
    page.set_content(html.run_page(mixed()).replace("</main>", planted))
    assert (page.title() == "planted", page.locator("th button").count() > 0) == (False, True)
    page.context.close()


def test_a_percentile_is_shown_only_with_samples_enough(visit):
    cases = [case(f"of{count}", timing=timed(1e-3, count)) for count in (100, 95, 20, 15)]
    cases = section(unfolded(visit(html.run_page(result(*cases)))), "Cases (4)")
    assert column(cases, "samples") == ["100", "95", "20", "15"]
    assert [text.endswith("ms") for text in column(cases, "p95")] == [True, True, True, False]
    assert [text.endswith("ms") for text in column(cases, "p99")] == [True, False, False, False]
    assert "matmul is M x K x N" in cases.inner_text()


def test_a_model_and_a_tuning_show_no_p99_of_a_few_calls(visit):
    table = visit(page_of("forward")).locator(".table", has_text="calls")
    assert (column(table, "calls"), column(table, "p99")[1]) == (["300", "50"], "-")
    table = section(visit(page_of("tune")), "Trade-off")
    assert [text.startswith("max ") for text in column(table, "p99")] == [False, True]
    assert all(text.endswith("ms") for text in column(table, "p95"))
    assert "(slowest of 50 calls)" in table.locator(".points").text_content()


def test_one_case_is_found_among_many_under_a_header_that_stays(visit):
    page = unfolded(visit(page_of("seven backends"), scripts=True))
    cases = section(page, "Cases (63)")
    box = cases.locator(".scroll")
    box.evaluate("each => each.scrollTo(0, 900)")
    assert box.evaluate("each => each.scrollTop") == 900
    assert cases.locator("thead").bounding_box()["y"] == pytest.approx(
        box.bounding_box()["y"], abs=2
    )
    cases.get_by_role("searchbox").fill("JAX 16x8x8, fp32")
    assert (column(cases, "backend"), cases.locator("output").inner_text()) == (
        ["jax"],
        "1 of 63 rows",
    )
    assert cases.locator(".heading:visible").all_inner_texts() == ["matmul 16x8x8"]
    cases.get_by_role("searchbox").fill("")
    assert len(column(cases, "backend")) == 63


def test_sorting_knows_units_and_a_third_click_restores_the_order(visit):
    times = {"b": 2e-3, "d": 1.5, "a": 9e-4, "c": 1e-2}
    made = result(case("none", status="skipped"), *(case(*each) for each in times.items()))
    cases = section(unfolded(visit(html.run_page(made), scripts=True)), "Cases (5)")
    for order in ("a b c d none", "d c b a none", "none b d a c"):
        cases.get_by_role("button", name="median").click()
        assert column(cases, "backend") == order.split()


@pytest.mark.parametrize("name", RESULTS)
def test_every_point_has_its_name_and_value_without_scripts(visit, name):
    blocks = (block for each in run.document(RESULTS[name]()).sections for block in each.blocks)
    plots = [plot for block in blocks if isinstance(block, Plots) for plot in block.plots]
    figures = visit(page_of(name)).locator("figure").all()
    assert plots
    for plot, figure in zip(plots, figures, strict=True):
        titles = figure.locator(".points title").all_text_contents()
        assert len(titles) == sum(p.y is not None for each in plot.series for p in each.points)
        assert all(re.fullmatch(r"\S.*: \d.*", title) for title in titles)


def test_the_pointer_names_the_dot_that_is_drawn_under_it(visit):
    page = visit(html.run_page(swept()), scripts=True)
    # These are the plotting library's own marks.
    first = section(page, "Sweeps").locator("svg use").first
    assert re.fullmatch(r"numpy: 7810 GFLOPS \(95% .*\) at m 64", tip_at(page, first))
    roofline = section(page, "Roofline")
    named = "matmul 64x256x256 fp32 pytorch: 15600 GFLOPS at 21.3 FLOPs per byte"
    assert roofline.locator(".key li").all_inner_texts() == [named]
    assert roofline.locator(".numbers text").all_text_contents() == ["1"]
    assert named in tip_at(page, roofline.locator("svg use").nth(4))
    page.mouse.move(0, 0)
    assert page.get_by_role("tooltip").count() == 0


def test_slow_series_of_a_sweep_stand_apart(visit):
    made = swept((64, 128))
    made.results += [
        case(backend, time_s, f"{m}x256x256", device="cpu")
        for backend, time_s in (("slow", 0.1), ("slower", 0.3))
        for m in (64, 128)
    ]
    sweeps = section(visit(html.run_page(made)), "Sweeps")
    slow, slower = (
        sweeps.locator(".points circle", has_text=f"{name}:").first.bounding_box()["y"]
        for name in ("slow", "slower")
    )
    assert slower - slow > 20
    assert "GFLOPS (log scale)" in sweeps.text_content()


@pytest.mark.parametrize("name", RESULTS)
def test_print_has_every_cell_within_the_paper(visit, name):
    page = visit(page_of(name), width=700)  # That of A4, less its margins.
    page.emulate_media(media="print")
    assert cut_off(page) == []
    cells = page.locator("td:not(:empty)")
    assert cells.count() > 20
    assert cells.evaluate_all("all => all.every((each) => each.checkVisibility())")
    boxes = page.locator(".scroll")
    assert boxes.evaluate_all("all => all.every((e) => e.scrollHeight <= e.clientHeight + 1)")


@pytest.mark.parametrize(("width", "media"), [(1280, "screen"), (360, "screen"), (700, "print")])
def test_long_names_push_no_column_out_of_sight(visit, width, media):
    kernels = [f"kernels/fused_attention_with_a_long_name.py:version_{n}" for n in range(6)]
    page = unfolded(visit(html.run_page(large(kernels, ("matmul",))), width))
    page.emulate_media(media=media)
    assert cut_off(page) == []


def test_print_ignores_a_filter(visit):
    page = unfolded(visit(page_of("seven backends"), scripts=True))
    cases = section(page, "Cases (63)")
    cases.get_by_role("searchbox").fill("jax")
    page.emulate_media(media="print")
    assert len(column(cases, "backend")) == 63


@pytest.mark.parametrize(
    ("name", "title", "columns"),
    [
        ("seven backends", "Cases (63)", ["backend", "median", "place"]),
        ("forward", "net on cpu", ["engine", "samples/s", "verdict"]),
        ("generation", "llama.cpp on cpu", ["model", "new/s"]),
        ("tune", "Trade-off", ["engine", "samples/s", "p99", "limits"]),
        ("profile", "The forward pass of net on pytorch", ["operator", "share"]),
        ("qualification", "Devices", ["Ornn-I", "Ornn-T"]),
    ],
)
def test_a_phone_shows_each_tables_main_figure_and_verdict(visit, name, title, columns):
    page = unfolded(visit(page_of(name), width=360))
    assert cut_off(page) == []
    table = section(page, title)
    assert all(any(column(table, each)) for each in columns)
    filled = table.locator("td:not(:empty)")
    assert filled.locator("visible=true").count() < filled.count()
    table.get_by_label("All columns").check()
    assert filled.locator("visible=true").count() == filled.count()


def test_a_run_in_which_nothing_ran_has_no_green_and_every_reason(visit):
    reasons = {"skipped": ["too large", "too slow"], "unsupported": ["no fp16", "no fp8"]}
    cases = [
        case(backend, status=status, reason=reason)
        for status, own in reasons.items()
        for reason in own
        for backend in "ab"
    ]
    page = visit(html.run_page(result(*cases)))
    assert page.locator("main .good").count() == 0
    assert "says nothing of speed" in section(page, "What is wrong").inner_text()
    assert section(page, "Not run").locator("p").all_inner_texts() == [
        f"{status} 2 cases (a, b; matmul): {reason}"
        for status, own in reasons.items()
        for reason in own
    ]


def test_a_bad_rack_is_a_stripe_in_a_fleets_picture(visit, tmp_path):
    rack = [f"node{number}" for number in range(4, 8)]
    folder = simulate(tmp_path / "f", 16, lambda name, *_: 0.7 if name in rack else 1, noise=0.005)
    text = html.page(fleet.document(assess(folder), "f", baselines=True))
    page = unfolded(visit(text, width=360, scripts=True))
    assert cut_off(page) == []
    assert "node4 to node7: 4 nodes in a row" in section(page, "Nodes to look at").inner_text()
    spots = page.get_by_role("img", name="copy, GB/s", exact=True).locator("rect")
    fills = spots.evaluate_all("all => all.map((each) => getComputedStyle(each).fill)")
    assert [fill != fills[0] for fill in fills] == [4 <= at < 8 for at in range(16)]
    tip = tip_at(page, spots.nth(5))
    assert re.fullmatch(r"node5, copy, GB/s: 2\d\d0, (69|70|71)% of the median", tip)


def test_a_qualification_shows_its_scorecard_its_fault_and_its_traces(visit, node):
    def speed(gpu, request):
        if is_soak(request) and gpu == 0:
            sampled()
        return 0.6 if gpu == 1 else 1.0

    node.speed = speed
    page = visit(html.run_page(node.build(2).qualify()))
    assert page.locator(".tiles b").all_inner_texts()[:2] == ["Below", "fail"]
    assert "cuda:1" in section(page, "Health").locator("p").first.inner_text()
    assert section(page, "GPUs").locator("dd").first.inner_text().startswith("cuda:1, with Ornn-I")
    assert "Ornn-I rates inference: 55% memory bandwidth" in page.locator("main").inner_text()
    traces = section(page, "Thermal traces")
    assert traces.locator("h3").all_inner_texts() == ["Temperature", "Power", "Clock"]
    assert traces.locator(".legend").first.inner_text().split() == ["cuda:0", "cuda:1"]
    assert "memory 3350 GB/s (the device's peak)" in section(page, "Roofline").inner_text()


def test_the_docs_page_has_every_picture_that_it_names(folder):
    store.save(swept(), folder / "run.json")
    script = ROOT / "scripts" / "results_page.py"
    subprocess.run([sys.executable, script, "run.json", "--docs", folder], check=True)
    named = re.findall(r"\((images/.*?)\)", (folder / "current-results.md").read_text())
    assert named == ["images/results-sweeps.png", "images/results-roofline.png"]
    for name in [*named, "images/report.png"]:
        assert (folder / name).read_bytes().startswith(b"\x89PNG")
