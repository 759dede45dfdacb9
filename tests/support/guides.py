"""Follow a guide: write its files and run its commands. As a script, it renews the guides' output.

python -m tests.support.guides [NAME...]

A block that follows `<!-- file NAME -->` is written to that file. A `console` block is run, and
`<!-- run exit=3 show="A..B" -->` before it gives the exit code and the parts of the output to show.
A part runs from the line that holds A to just before the one that holds B. Either may be left out.

With `h100="COMMAND"`, that command runs in place of the block's, among the files that a real H100
left. A result that a block saves is kept, and the tests show it with today's code: a new
measurement would have other warnings and verdicts. `varies=yes` marks an output that depends on
the machine in more than its figures, and is not compared.
"""

import gzip
import itertools
import os
import pydoc_data.topics
import re
import shlex
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp

import pytest

from tests.support import tiny_models
from tests.support.h100_runs import h100_files
from tests.support.planted_faults import HEALTHY, planted
from tests.support.rigs import DATA, ROOT, build_libraries, needs
from tests.support.standin_node import StandinNode

GUIDES = ROOT / "docs" / "guides"
BLOCK = re.compile(r"<!-- (file|run)(.*?) -->\n```(\w+)\n(.*?)```\n", re.DOTALL)
KEPT = DATA / "guides"
SICK_HOST = "gpu04"

_SITE = """
import sys
if {"qualify", "rank"} & set(sys.orig_argv) and "--hosts" not in sys.orig_argv:
    from tests.support import guides
    guides.become_a_node()
"""
_SSH = """#!/bin/sh
while [ "$1" != -- ]; do shift; done
STANDIN_HOST=$2 SSH_CONNECTION='127.0.0.1 1 127.0.0.1 22' exec sh -c "$3"
"""


def become_a_node():
    """In jido's own process: stand-in H100s, of which one may be too hot."""
    libraries, host = Path(os.environ["STANDIN_LIBRARIES"]), os.environ.get("STANDIN_HOST", "")
    node = StandinNode(Path(mkdtemp(dir=libraries)), libraries, pytest.MonkeyPatch())
    node.build(2).monkeypatch.setenv("COLUMNS", "100")
    # PyTorch here is a CPU build, which is no finding about the stand-in.
    node.monkeypatch.setattr("jido.hardware.findings._builds", lambda *given: iter(()))
    (planted(0.75, before={"reasons": 0x28}) if host == SICK_HOST else HEALTHY)(node)


def with_stand_ins(folder):
    (tools := folder / ".stand-ins").mkdir()
    (build_libraries(tools) / "sitecustomize.py").write_text(_SITE)
    (tools / "ssh").write_text(_SSH)
    (tools / "ssh").chmod(0o755)
    paths = os.pathsep.join([str(tools), str(ROOT), os.environ.get("PYTHONPATH", "")])
    return {"STANDIN_LIBRARIES": str(tools), "PYTHONPATH": paths, "PATH": str(tools)}


def with_a_language_model(folder):
    needs("llama-quantize")
    tiny_models.write_real_gguf(folder / "smol-f16.gguf")
    (folder / "sample.txt").write_text(pydoc_data.topics.topics["execmodel"][:5500], "utf-8")
    return {}


PREPARATIONS = {
    "find-a-bad-node": with_stand_ins,
    "choose-a-language-model": with_a_language_model,
    "load-test-a-server": with_a_language_model,
}


def excerpt(output, parts):
    lines, shown, end = output.splitlines(), [], 0

    def find(words, start):
        found = [n for n in range(start, len(lines)) if words in lines[n]]
        assert found, f"{words!r} is not in this output:\n{output}"
        return found[0]

    for part in parts:
        first, last = part.split("..")
        start = find(first, end) if first else 0
        if start > end:
            shown.append("...")
        end = find(last, start + 1) if last else len(lines)
        shown += "\n".join(map(str.rstrip, lines[start:end])).strip("\n").splitlines()
    return [*shown, "..."] if end < len(lines) else shown


def form(page):
    """A guide without its figures, its layout and the outputs that vary."""
    steady = BLOCK.sub(lambda block: "" if "varies=" in block[2] else block[0], page)
    return re.sub(r"\b[0-9a-f]{8,12}\b|\d[\d.,]*", "0", steady).split()


def follow(name, folder, renew=False):
    """Returns the guide with today's output. To `renew` is to keep the results of this time."""
    extra = PREPARATIONS.get(name, lambda folder: {})(folder)
    path = [extra.get("PATH"), str(Path(sys.executable).parent), os.environ["PATH"]]
    env = {**os.environ, **extra, "PATH": os.pathsep.join(filter(None, path)), "COLUMNS": "100"}
    numbers = itertools.count(1)

    def output_of(script, cwd=folder, code=0):
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "encoding": "utf-8"}
        done = subprocess.run(["sh", "-ec", script], cwd=cwd, env=env, check=False, **streams)
        assert done.returncode == code, f"{script}\n{done.stdout}"
        return re.sub(r"(?m)^ *\d+%, \d+:\d\d left: .*\n", "", done.stdout).replace(
            f"{folder}/", ""
        )

    def as_kept(output, saved):
        kept = KEPT / f"{name}-{next(numbers)}.json.gz"
        if renew:
            text = (folder / saved[1]).read_text(encoding="utf-8").replace(f"{folder}/", "")
            kept.write_bytes(gzip.compress(text.encode(), mtime=0))
        (folder / ".kept.json").write_bytes(gzip.decompress(kept.read_bytes()))
        return output_of("jido report .kept.json") + output[saved.start() :]

    def perform(block):
        kind, settings, language, body = block.groups()
        if kind == "file":
            (folder / settings.strip()).write_text(body, encoding="utf-8")
            return block[0]
        pairs = [word.split("=", 1) for word in shlex.split(settings)]
        given, parts = dict(pairs), [value for key, value in pairs if key == "show"]
        commands = [line for line in body.splitlines() if line.startswith("$ ")]
        if "h100" in given:
            output = output_of(given["h100"], h100_files(folder))
        else:
            script = "\n".join(line[2:] for line in commands)
            output = output_of(script, code=int(given.get("exit", 0)))
        if saved := re.search(r"(?m)^Saved (.*\.json)$", output):
            output = as_kept(output, saved)
        shown = excerpt(output, parts) if parts else []
        return "\n".join([f"<!-- run{settings} -->", f"```{language}", *commands, *shown, "```\n"])

    return BLOCK.sub(perform, page_of(name).read_text(encoding="utf-8"))


def page_of(name):
    return ROOT / "README.md" if name == "README" else GUIDES / f"{name}.md"


NAMES = ["README", *sorted(page.stem for page in GUIDES.glob("*.md"))]

if __name__ == "__main__":
    for chosen in sys.argv[1:] or NAMES:
        with TemporaryDirectory() as scratch:
            page_of(chosen).write_text(follow(chosen, Path(scratch), True), encoding="utf-8")
