"""The formats and options of `jido report` and `jido compare`."""

import csv
import io
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from jinja2 import DictLoader
from markdown_it import MarkdownIt
from markupsafe import Markup

from jido.analysis.opening import open_result
from jido.report import chart_kinds, html, markdown, spreadsheet, terminal, units
from jido.report.document import Note, Section
from jido.report.documents import history, machines, run
from jido.schema import store
from jido.schema.qualification import Qualification, Step, Trace
from jido.schema.result import Result, Round
from tests.support.made_up import case, result, rounds, timing
from tests.support.ornn_reports import ornn_report
from tests.support.report_cases import NASTY, hostile, mixed, models, on_day, over, swept

GFM = MarkdownIt("commonmark").enable(["table", "strikethrough"])


def saved(folder, **results):
    for name, each in results.items():
        store.save(each, folder / f"{name}.json")


def rows(text):
    return list(csv.DictReader(io.StringIO(text)))


def drawn(made, width=80, kinds=chart_kinds.KINDS):
    charts = [c for kind in kinds for c in chart_kinds.KINDS[kind].make(made, made.results)]
    return [line.plain for line in terminal.render_charts(charts, width)]


def test_bars_are_to_scale_and_only_a_sound_native_row_is_fastest():
    made = mixed()
    made.results[2].tflops = 2.0
    lines = {line.split()[0]: line for line in drawn(made, kinds=["bars"])[1:]}
    assert list(lines) == ["quick", "steady", "widened*", "wrong"]
    assert [name for name, line in lines.items() if "fastest" in line] == ["quick"]
    quick, steady, widened, wrong = (line.count("▇") for line in lines.values())
    assert (quick, steady, wrong) == pytest.approx((widened / 2, widened / 4, 0), abs=1)
    assert "FLOPS" not in lines["wrong"]


def test_a_distribution_leaves_out_disturbed_rounds_and_says_so():
    entries = [*rounds(1e-3), Round(round=99, process=0, samples_s=[5.0], dropped_reason="busy")]
    shown = " ".join(drawn(result(case(timing=timing(entries))), kinds=["distribution"]))
    assert "120 samples in 24 rounds" in shown
    assert "1 disturbed round" in shown
    assert "5.00 s" not in shown


@pytest.mark.parametrize("width", [40, 80, 160])
def test_the_terminal_fits_and_names_stay_text(width):
    pair = [hostile(), hostile()]
    pair[1].run_id = "later"
    documents = machines.document(pair), history.document(pair)
    lines = [line.plain for each in documents for line in terminal.render(each, width)]
    for line in [*lines, *drawn(hostile(), width), *drawn(swept(), width)]:
        assert len(line) <= width
        assert line.isprintable()


def test_charts_and_filters_from_the_command(cli, folder):
    saved(folder, a=swept())
    shown = cli("report", "a.json", "--chart", "sweep,Roofline", "--backend", "torch").stdout
    assert "matmul Mx256x256 fp32, by m" in shown
    assert "Memory bandwidth was not measured" in " ".join(shown.split())
    assert "numpy" not in shown
    assert "\x1b" not in shown


def test_a_filter_does_not_lower_the_ceiling(cli, folder):
    saved(folder, a=mixed())
    shown = cli("report", "a.json", "--chart", "roofline", "--backend", "steady").stdout
    assert "(matmul 8x8x8, quick)" in " ".join(shown.split())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "code", "words"),
    [
        ("a.json --csv --markdown", 2, "Choose one of --csv and --markdown"),
        ("a.json --chart pie", 2, "unknown chart"),
        ("a.json --chart thermal", 1, "needs a qualification"),
        ("a.json b.json --chart bars", 2, "one result file"),
        ("a.json --backend quik", 2, "Did you mean quick?"),
        ("a.json --ceilings b.json", 2, "another machine"),
        ("--html a.json b.json", 2, "is not a page"),
        ("a.json --html a.json", 2, "is not a page"),
        ("a.json --html nowhere/a.html", 2, "does not exist"),
        ("a.json --html empty", 2, "not an ordinary file"),
        ("empty", 1, "holds no result"),
    ],
)
def test_bad_requests_get_a_short_error_and_harm_no_file(cli, folder, arguments, code, words):
    saved(folder, a=mixed(), b=result(case(), host="two"))
    (folder / "empty").mkdir()
    before = (folder / "a.json").read_bytes()
    said = cli("report", *arguments.split(), code=code).stderr
    assert words in said
    assert len(said.splitlines()) <= 2
    assert (folder / "a.json").read_bytes() == before


@pytest.mark.slow
def test_files_are_machines_and_a_folder_is_a_history(cli, folder):
    saved(folder, a=on_day(1, case()), b=on_day(2, case(time_s=2e-3)))
    (folder / "notes.txt").write_text("mine")
    assert "Comparison of machines" in cli("report", "a.json", "b.json").stdout
    done = cli("report", ".")
    assert "1 slower" in done.stdout
    assert "notes.txt" in done.stderr
    listed = json.loads(cli("report", ".", "--json").stdout)
    assert [each["run_id"] for each in listed] == ["day-1", "day-2"]
    for paths in (["a.json"], ["."]):
        cli("report", *paths, "--html", "page.html")
    assert "<h1>History</h1>" in (folder / "page.html").read_text()


def test_csv_has_exact_numbers_for_sound_cases_only():
    made = mixed()
    steady, quick, widened, wrong = rows(spreadsheet.of_results([made]))
    assert float(quick["median_s"]) == made.results[1].timing.median_s
    assert [row["place"] for row in (steady, quick, widened, wrong)] == [
        "slower",
        "fastest",
        "",
        "",
    ]
    assert (wrong["status"], wrong["tflops"], wrong["median_s"]) == ("incorrect", "", "")


@pytest.mark.parametrize("name", [NASTY, "+1", "-1", "@SUM(A1)", "\t=1", "\r=1", " =1", "a;=1"])
@pytest.mark.parametrize("separator", ",;")
def test_no_csv_cell_is_a_formula(name, separator):
    text = spreadsheet.of_results([hostile(name)])
    cells = [cell for row in csv.reader(io.StringIO(text), delimiter=separator) for cell in row]
    assert not [cell for cell in cells if cell.lstrip().startswith(tuple("=+-@"))]
    assert text.replace("\n", "").isprintable()


@given(st.text("`\\|*_[]()<>&#@$~!:.-+=1 aw/\n", max_size=24))
@example(NASTY)
@example("1. a")
@example("---")
def test_markdown_reads_back_as_the_same_text(text):
    escaped, expected = markdown.escape(text), units.plain(text).strip()
    for source, kinds in (
        (escaped, {"paragraph"}),
        (f"|{escaped} |\n|-|", {"table", "thead", "tr", "th"}),
    ):
        tokens = GFM.parse(source)
        assert {token.type.rpartition("_")[0] for token in tokens} <= {"", *kinds}
        parts = [child for token in tokens for child in token.children or ()]
        assert {part.type for part in parts} <= {"text", "code_inline"}
        assert "".join(part.content for part in parts) == expected
        assert not any("@" in part.content for part in parts if part.type == "text")


@pytest.mark.slow
def test_markdown_of_any_size_fits_a_comment():
    made = result(*(case(f"b{n % 4}", shape=f"{n // 4 + 1}x8x8", timing=None) for n in range(2000)))
    text = markdown.render(run.document(made))
    assert len(text) < 65_536
    assert text.count("<details>") == text.count("</details>") == 1
    assert "Cut short" in text


def test_compare_gives_markdown_and_csv_and_keeps_its_gate(cli, folder):
    saved(folder, a=result(case(NASTY), case("gone")), b=result(case(NASTY, 2e-3)))
    page = GFM.render(cli("compare", "a.json", "b.json", "--markdown").stdout)
    assert "<h3>Slower (1)</h3>" in page
    assert "<script" not in page
    slower, gone = rows(
        cli("compare", "a.json", "b.json", "--csv", "--fail-on-slower", code=3).stdout
    )
    assert (slower["verdict"], float(slower["ratio"])) == ("slower", pytest.approx(2))
    assert (gone["status_a"], gone["status_b"], gone["regression"]) == ("ok", "", "true")


def test_an_ornn_report_is_shown_beside_others_but_never_judged(cli, folder):
    for name in "ab":
        (folder / f"{name}.json").write_text(json.dumps(ornn_report()))
    assert "no samples" in cli("compare", "a.json", "b.json", code=1).stderr
    shown = cli("report", "a.json", "b.json").stdout
    assert "nothing is ranked" in shown
    assert "891 TFLOPS" in shown
    assert "memory 2040 GB/s" in html.run_page(open_result("a.json"))


@pytest.mark.slow
def test_models_work_in_every_format(cli, folder):
    saved(folder, a=models())
    (row,) = rows(cli("report", "a.json", "--csv", "--case", "generate/large.gguf/128").stdout)
    assert float(row["generation_tokens_per_s (tokens/s)"]) == 32
    assert int(row["model_size_bytes"]) == 2 << 30
    text = cli("report", "a.json", "--markdown").stdout
    assert "| generate large.gguf | Q4_K_M |" in text
    assert "Whiskers" not in text
    assert "Speed against size" in cli("report", "a.json", "--html", "-").stdout
    shown = cli("report", "a.json", "--model", "small.gguf", "--dtype", "q4_k_m").stdout
    assert "small.gguf" in shown
    assert "large.gguf" not in shown
    shown = cli("report", "a.json", "--bench", "generate").stdout
    assert ("new/s" in shown, "64.0" in shown, "prompt/s" in shown) == (True, True, False)


def test_pages_take_navigation_a_section_and_a_template():
    own = Section("Outliers", [Note("<node-7>")])
    page = html.machines_page(
        [mixed(), mixed()], names=["x", "y"], link=lambda _: "/r/1", nav=[("All", "/")], above=[own]
    )
    assert '<a href="/">All</a>' in page
    assert '<a href="/r/1">y</a>' in page
    assert page.index("&lt;node-7&gt;") < page.index("<h2>Machines")
    assert "<hr>" in html.history_page([], above=Markup("<hr>"))
    assert "&lt;hr&gt;" in html.history_page([], above="<hr>")
    source = (
        '{% extends "jido/base.html" %}{% from "jido/macros.html" import table, badge %}'
        '{% block content %}{{ table(["a", "b"], [[name, badge("ok", "good")]]) }}{% endblock %}'
    )
    made = html.environment(DictLoader({"own": source})).get_template("own").render(name="<b>")
    assert '<td>&lt;b&gt;</td><td><span class="badge good">ok</span></td>' in made


def test_threads_make_the_same_pages_as_one_does():
    results = [mixed(), swept()] * 3
    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(html.run_page, results)) == [*map(html.run_page, results[:2])] * 3


def test_the_command_line_starts_without_a_plotting_library():
    code = "import sys, jido.cli.main, jido.report.html, jido.report.terminal; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"matplotlib", "plotext"} & set(loaded)


EXTREME = st.sampled_from([0.0, -1.0, 5e-324, 1e-30, 1.0, 1e30, 1.7e308, -1.7e308])
POSITIVE = st.sampled_from([1e-30, 1e-3, 1e30])
HUGE = st.sampled_from([0, -1, 2, 10**400])


@st.composite
def odd_results(draw):
    made = draw(st.sampled_from([result, swept, models, mixed]))()
    made.complete, made.run_id = draw(st.booleans()), draw(st.sampled_from("ab"))
    made.machine.memory_bytes, made.settings.threshold = draw(HUGE), draw(EXTREME)
    for model in made.models:
        model.size_bytes = draw(HUGE)
    for each in made.results[: draw(st.integers(0, 4))]:
        each.tflops, each.peak_memory_bytes = draw(EXTREME), draw(HUGE)
        each.timing = timing(rounds(draw(POSITIVE), noise=0, count=1))
        each.timing.rounds *= 4
        each.timing.rounds[0].dropped_reason = draw(st.sampled_from([None, None, None, ""]))
        each.timing.ci95_s = draw(POSITIVE), draw(POSITIVE)
        each.speedup = over("", 1.0)
        each.speedup.ratio, each.speedup.ci95 = draw(POSITIVE), (draw(POSITIVE), draw(POSITIVE))
        for metric in each.metrics:
            metric.value = draw(EXTREME)
    if draw(st.booleans()):
        values = st.lists(EXTREME, max_size=3)
        soak = Step(
            benchmark="soak", section="thermal", began_s=draw(EXTREME), ended_s=draw(EXTREME)
        )
        trace = Trace(
            device="", at_s=draw(values), power_w=draw(values), temperature_c=draw(values)
        )
        made.qualification = Qualification(devices=["", "a"], steps=[soak], traces=[trace])
        for each in made.results:
            each.params["benchmark"] = "soak"
    return Result.model_validate(made.model_dump())


@pytest.mark.slow
@settings(max_examples=15)
@given(odd_results(), odd_results())
def test_any_valid_result_makes_every_report(a, b):
    for each in (run.document(a), machines.document([a, b]), history.document([a, b])):
        assert html.page(each).endswith("</html>")
        assert markdown.render(each).startswith("## ")
        assert next(iter(list(terminal.render(each, 80)))).plain == each.title
    assert len(rows(spreadsheet.of_results([a, b]))) == len(a.results) + len(b.results)
    assert all(len(line) <= 80 for line in drawn(a))
