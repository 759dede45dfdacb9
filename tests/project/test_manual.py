"""The manual cannot go stale: its guides run, its options are the commands', its links lead on."""

import re
import runpy
import shlex
from importlib import import_module

import click
import pytest

import jido
import jido.ops
from jido.cli.main import group
from tests.support import guides
from tests.support.rigs import ROOT

EXPORT = runpy.run_path(str(ROOT / "scripts/export_commands.py"))
COMMANDS = dict(EXPORT["commands"]())
PAGES = [ROOT / "README.md", ROOT / "benchmarks/figures.md", *sorted((ROOT / "docs").rglob("*.md"))]
NEED_THE_HUB = ("choose-a-language-model", "load-test-a-server", "speed-up-a-model")


def text_of(page):
    return page.read_text(encoding="utf-8")


@pytest.mark.slow
@pytest.mark.parametrize("name", guides.NAMES)
def test_a_guide_can_be_followed(name, folder, request):
    if name in NEED_THE_HUB:
        request.getfixturevalue("hub")
    written = text_of(guides.page_of(name))
    blocks = [block for block in guides.BLOCK.finditer(written) if block[1] == "run"]
    assert len(blocks) == written.count("```console") > 0
    for block in (each for each in blocks if "h100=" in each[2]):
        parse(block[4].splitlines()[0].removeprefix("$ "))
    today = guides.follow(name, folder)
    assert guides.form(today) == guides.form(written), f"Run python -m tests.support.guides {name}"


def test_a_guides_form_is_its_words_and_not_its_figures():
    def form(output):
        return guides.form(f"<!-- run -->\n```console\n$ jido info\n{output}\n```\n")

    assert form("machine 5abd3d26  median 1.5 ms") == form("machine bb32a6ef median 12 ms")
    assert form("median 1.5 ms") != form("mean 1.5 ms")


def test_the_options_are_those_of_the_commands():
    assert text_of(EXPORT["PAGE"]) == EXPORT["page"](), "Run scripts/export_commands.py"


def parse(line):
    """Raises if it names a command or an option that does not exist."""
    command, words = group, shlex.split(line, comments=True)[1:]
    while isinstance(command, click.Group):
        command = command.commands[words.pop(0)]
    command.make_parser(click.Context(command, **group.context_settings)).parse_args(words)


@pytest.mark.parametrize("path", COMMANDS)
def test_help_has_a_whole_summary_and_an_example_that_parses(path):
    command = COMMANDS[path]
    assert not command.get_short_help_str(60).endswith("...")
    examples = [line.strip() for line in (command.epilog or "").splitlines()[2:]]
    assert examples
    for example in examples:
        assert example.startswith(path)
        parse(example)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_parse_and_links_lead_somewhere(page):
    for block in re.findall(r"```sh\n(.*?)```", text_of(page), re.DOTALL):
        for line in block.replace("\\\n", "").splitlines():
            if line.startswith("jido "):
                parse(line)
    prose = re.sub(r"```.*?```", "", text_of(page), flags=re.DOTALL)
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)(?:#([^)]*))?\)", prose):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", text_of(target))
            anchors = {re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings}
            assert anchor in anchors, f"{file}#{anchor}"


def test_the_list_of_public_names_is_true_and_whole():
    rows = re.findall(r"(?m)^\| `(jido[\w.]*)` \| (.*?) \|", text_of(ROOT / "docs/python.md"))
    listed = {(module, name) for module, names in rows for name in re.findall(r"`(\w+)`", names)}
    assert [pair for pair in listed if not hasattr(import_module(pair[0]), pair[1])] == []
    exported = {(each.__name__, name) for each in (jido, jido.ops) for name in each.__all__}
    assert exported <= listed
