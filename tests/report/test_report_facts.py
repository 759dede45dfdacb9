"""What a report says of GPUs, of cases that did not run, and to a site's visitor."""

import re

import pytest

from jido.analysis.filters import Filter
from jido.kernels.budget import BUDGET_SPENT
from jido.ops import OPERATIONS
from jido.report import charts, html, markdown
from jido.report.document import Document, Note, Section
from jido.report.documents import parts, qualification, run
from jido.report.documents.cases import shape_key, shape_key_of_built_in
from jido.schema.qualification import Conditions, Finding, Scores
from jido.schema.record import Notice
from jido.schema.result import Result
from jido.schema.settings import ModelSettings
from jido.wording import SMALLEST_SHAPE_ONLY
from tests.support.made_up import case, result
from tests.support.report_cases import forward, profiled, swept, timed, tuned
from tests.support.serving import stand_in_node


@pytest.fixture
def node():
    return Result.model_validate(stand_in_node())


def answer(node, question):
    return dict(qualification.facts(node))[question]


def during_the_soak(node, device, reasons):
    soak = next(step for step in node.qualified.steps if step.benchmark == "soak")
    soak.conditions[device] = Conditions(reasons=reasons)


def test_the_weakest_gpu_is_named_for_each_index_unless_a_score_is_missing(node):
    first, second = node.qualified.scores.per_gpu
    first.ornn_i, first.ornn_t, second.ornn_i, second.ornn_t = 100, 72, 88, 96
    assert answer(node, "Weakest GPU").text == (
        "cuda:1, with Ornn-I 88.0 (12% under the other GPUs' median). "
        "cuda:0, with Ornn-T 72.0 (25% under the other GPUs' median)."
    )
    first.ornn_i = None
    assert answer(node, "Weakest GPU").text.endswith("Unknown by Ornn-I, which cuda:0 lacks.")


def test_throttling_is_denied_only_where_every_gpu_was_watched(node):
    assert answer(node, "Throttled").text.startswith("No.")
    during_the_soak(node, "cuda:1", {"heat": 0.4})
    throttled = Finding(code="throttled", outcome="warn", device="cuda:1", message="")
    node.qualified.health.findings.append(throttled)
    said = answer(node, "Throttled")
    assert (said.text, said.tone) == ("cuda:1, for 40% of soak, by heat.", "warn")
    node.qualified.health.findings.clear()
    for step in node.qualified.steps:
        step.conditions.pop("cuda:1", None)
    for question in ("Throttled", "Power-capped"):
        said = answer(node, question)
        assert (said.text.startswith("Unknown for cuda:1"), said.tone) == (True, "warn")


def test_a_lowered_power_limit_is_told_from_the_usual_one(node):
    assert answer(node, "Power-capped").text.startswith("No.")
    during_the_soak(node, "cuda:0", {"power_cap": 0.9})
    said = answer(node, "Power-capped")
    assert (said.text, said.tone) == (
        "cuda:0 ran at the power limit, as a busy GPU normally does.",
        "",
    )
    gpu = next(each for each in node.machine.devices if each.id == "cuda:0")
    gpu.power_limit_w, gpu.default_power_limit_w = 350, 700
    said = answer(node, "Power-capped")
    assert ("cuda:0 is lowered to 350 W from 700 W" in said.text, said.tone) == (True, "warn")


def test_reasons_count_together_only_where_figures_alone_differ():
    reasons = [
        "it would take 4.5 s",
        "it would take 12 s",
        "no fp16 kernel",
        "no fp32 kernel",
        None,
    ]
    made = result(case(), *(case(status="skipped", reason=reason) for reason in reasons))
    assert [note.text.partition(": ")[2] for note in parts.not_run(made)] == [
        "it would take 4.5 s",
        "no fp16 kernel",
        "no fp32 kernel",
        "no reason was recorded",
    ]
    assert "5 of 6 did not run" in markdown.render(run.document(made))


def test_a_backend_that_failed_in_two_ways_has_both_reasons():
    made = result(*(case(status="crashed", reason=why) for why in ("no memory", "bad stride")))
    assert [note.text.partition(": ")[2] for note in parts.failures(made)] == [
        "no memory",
        "bad stride",
    ]


@pytest.mark.parametrize(
    ("cases", "complete", "green"),
    [([case()], True, True), ([case()], False, False), ([], True, False)],
)
def test_only_a_finished_run_of_sound_cases_is_ok(cases, complete, green):
    made = result(*cases).model_copy(update={"complete": complete})
    assert ("- **ok** " in markdown.render(run.document(made))) == green


def test_a_profile_says_why_rows_were_not_replayed():
    text = markdown.render(run.document(profiled()))
    assert "**no replay** 12 rows (matmul): the budget was spent" in text


def test_a_distribution_has_no_p95_of_a_few_samples():
    made = result(case(timing=timed(1e-3, 15)), case("more", timing=timed(1e-3, 20)))
    assert ["p95" in each.caption for each in charts.distributions(made)] == [False, True]


@pytest.mark.parametrize("name", OPERATIONS)
def test_the_key_explains_every_number_of_a_shape(name):
    (note,) = shape_key_of_built_in([name])
    meanings = note.text.partition(" (")[0].partition(" is ")[2].split(" x ")
    assert len(meanings) == len(OPERATIONS[name].dims)
    assert name == "matmul" or min(map(len, meanings)) > 2


def test_the_key_has_the_dims_of_a_users_operation():
    (note,) = shape_key([case(op="mine", shape="2x3", dims=["tokens", "experts"])])
    assert note.text == "Shapes: mine is tokens x experts."


@pytest.mark.parametrize(
    ("stored", "shown"),
    [
        (BUDGET_SPENT, "the budget was spent"),
        ("It took 1.5 s; raise --timeout. It is large.", "It took 1.5 s. It is large."),
        ("The time moved. Use a larger --budget. It is hot.", "The time moved. It is hot."),
        ("gcc: unknown option --fast", "gcc: unknown option --fast"),
    ],
)
def test_a_visitor_gets_a_messages_cause_without_its_flags(stored, shown):
    document = Document("", "", [Section("", [Note(stored, hint="Try --more.")])])
    assert document.without_hints().sections[0].blocks == [Note(shown)]


def advised_run():
    made = swept()
    made.complete = False
    made.results[0].warnings = [Notice(code="drift", message="It moved. Use a larger --budget.")]
    made.results += [
        case("few", timing=timed(1e-3, 15)),
        *(case(status="skipped", reason=why) for why in (BUDGET_SPENT, SMALLEST_SHAPE_ONLY)),
    ]
    return made


def advised_profile():
    made = profiled()
    made.settings.model = ModelSettings(models=["net"], inputs=["a.npz"])
    return made


def advised_tuning():
    made = tuned()
    made.tuning.notices = [Notice(code="inputs", message="int8 was not tried. Give --inputs.")]
    return made


def ungraded():
    made = Result.model_validate(stand_in_node())
    made.qualified.scores = Scores(notes=["A CPU is graded only against a --reference."])
    return made


@pytest.mark.slow
@pytest.mark.parametrize("make", [advised_run, forward, advised_tuning, advised_profile, ungraded])
def test_a_page_for_a_visitor_names_no_flag(make):
    def flags(**options):
        main = html.run_page(make(), only=only, **options).partition("<main>")[2]
        return re.findall(r" --[a-z]+", re.sub(r"(?s)<(style|script)>.*?</\1>", "", main))

    only = Filter({"dtype": ["fp32"]} if make is forward else {})
    assert (bool(flags()), flags(hints=False)) == (True, [])


@pytest.mark.parametrize("check_only", [False, True])
def test_a_run_that_only_checks_does_not_miss_a_ranking(check_only):
    made = result(case(status="skipped", reason=BUDGET_SPENT))
    made.settings.check_only = check_only
    assert ("none is ranked" in html.run_page(made)) != check_only
