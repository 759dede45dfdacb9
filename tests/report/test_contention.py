"""Reports say when the machine was busy, and no headline claims more than its rows show."""

import gzip

import pytest

import jido
from jido.analysis.filters import EVERYTHING, Filter
from jido.analysis.stats import summarize
from jido.report import html, markdown, terminal
from jido.report.documents import comparison, machines, run
from jido.schema.result import Result
from tests.support.made_up import CONTENDED, case, result
from tests.support.rigs import DATA

PROFILES = ["profile", "h100/llama-profile", "h100/resnet-profile"]
TUNINGS = ["tune", "h100/tune-resnet"]


def released(name):
    packed = DATA / "released-b654485" / f"{name}.json.gz"
    return Result.model_validate_json(gzip.decompress(packed.read_bytes()))


def slowed(name, factor, warnings=()):
    """The same code, on a machine that gave it less time."""
    made = released(name)
    for each in (each for each in made.results if each.timing):
        rounds = each.timing.rounds
        for entry in rounds:
            entry.samples_s = [factor * sample for sample in entry.samples_s]
        facts = each.timing.model_dump(include={"method", "interleaved", "calls_per_sample"})
        each.timing = summarize(rounds, **facts)
        each.warnings += warnings
    for row in made.profile.operators if made.profile else ():
        slow_down(row, factor)
    return made


def slow_down(row, factor):
    row.time_s, row.passes_s = factor * row.time_s, [factor * each for each in row.passes_s]


def on_a_terminal(document):
    return " ".join(" ".join(line.plain for line in terminal.render(document, 80)).split())


def every_format(made, only=EVERYTHING):
    whole = run.document(made, only)
    brief = on_a_terminal(run.document(made, only, brief=True))
    return [brief, markdown.render(whole), html.page(whole)]


def answer(found):
    return comparison.document(found).sections[0].blocks[0].badge


@pytest.mark.parametrize(
    ("name", "at", "words"),
    [
        ("profile", 0, "times and shares may be wrong"),
        ("profile", 2, "best backends may be wrong"),
        ("h100/llama-profile", 1, "times and shares may be wrong"),
        ("tune", 0, "the choice and its figures may be wrong"),
    ],
)
def test_one_contended_case_is_told_once_in_every_format(name, at, words):
    made = released(name)
    assert "contended" not in markdown.render(run.document(made))
    made.results[at].warnings += CONTENDED
    for text in every_format(made):
        assert text.count(words) == 1
        assert CONTENDED[0].message in text


@pytest.mark.parametrize("name", ["profile", "tune"])
def test_the_warning_comes_before_the_answer_and_no_filter_hides_it(name):
    made = released(name)
    made.results[0].warnings += CONTENDED
    for brief in (True, False):
        sections = run.document(made, Filter({"backend": ["onnxruntime"]}), brief=brief).sections
        (told,) = (each for each in sections if each.title.startswith(("Summary", "Choice")))
        assert told.blocks[0].badge == "contended"


def test_replays_that_were_contended_on_an_h100_are_told_in_the_terminal():
    text = on_a_terminal(run.document(released("h100/resnet-profile"), brief=True))
    assert "the best backends may be wrong. 5 cases" in text


@pytest.mark.parametrize("name", PROFILES + TUNINGS)
@pytest.mark.parametrize("side", "AB")
def test_identical_code_is_not_faster_for_a_quieter_machine(name, side):
    pair = [slowed(name, 3, CONTENDED), released(name)][:: 1 if side == "A" else -1]
    found = jido.compare(*pair)
    assert {row.verdict for row in [*found.cases, *found.operators]} == {"inconclusive"}
    text = on_a_terminal(comparison.document(found))
    assert (answer(found), "Clearly" in text) == ("inconclusive", False)
    assert f"{side} was contended in {len(found.cases)} case" in text
    assert machines.document(pair).sections[0].blocks[0].badge == "inconclusive"


@pytest.mark.parametrize("name", PROFILES + TUNINGS)
def test_a_wide_gap_stands_if_contention_cannot_explain_it(name):
    found = jido.compare(slowed(name, 9), slowed(name, 1, CONTENDED))
    assert answer(found) == "faster"
    assert ("Clearly faster" in on_a_terminal(comparison.document(found))) == (name in PROFILES)


def test_operators_that_moved_with_the_machine_are_no_clearer_than_their_pass():
    """The last release did not watch a profile, so its files carry no warning."""
    busy = slowed("profile", 1.9)
    slow_down(busy.profile.operators[0], 1.15)
    found = jido.compare(busy, released("profile"))
    assert {row.verdict for row in [found.cases[0], *found.operators]} == {"inconclusive"}
    assert answer(found) == "inconclusive"


def test_operators_are_counted_and_named_whichever_way_they_went():
    changed = released("profile")
    convolution, norm, *_ = changed.profile.operators
    slow_down(convolution, 1.2)
    slow_down(norm, 0.2)
    text = on_a_terminal(comparison.document(jido.compare(released("profile"), changed)))
    assert "Operators: 1 faster, 0 slower" in text
    assert "Clearly faster, by 28.5 µs in all: batch_norm" in text


def test_profiles_with_no_pass_in_common_still_heed_contention():
    def verdict(warnings):
        other = slowed("profile", 3, warnings)
        other.results[0].case_id += "/another"
        return answer(jido.compare(other, released("profile")))

    assert (verdict([]), verdict(CONTENDED)) == ("faster", "inconclusive")


def test_a_mean_owes_its_verdict_to_no_contended_case():
    def verdicts(warnings):
        a = result(case("a", 1.3e-3), case("b"), case("c", 9e-3, warnings=warnings))
        b = result(case("a", seed=1), case("b", 2e-3, seed=1), case("c", seed=1))
        found = jido.compare(a, b)
        return answer(found), [each.verdict for each in found.cases]

    assert verdicts([]) == ("faster", ["faster", "slower", "faster"])
    assert verdicts(CONTENDED) == ("inconclusive", ["faster", "slower", "inconclusive"])
