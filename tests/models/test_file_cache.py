"""The cache of exports, quantised files and engines: never stale, damaged or in the way."""

import errno
import os
import resource
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import jido
from jido.backends import file_cache
from jido.worker import onnx_export
from tests.support.model_files import write_onnx
from tests.support.rigs import DATA, JIDO

FILES = {"graph": b"nodes", "weights": b"\1" * 64}
MAKER = """
import pathlib, sys
from jido.backends import file_cache

def make(to):
    (to / "half").write_text("written")
    print(flush=True)
    sys.stdin.read()

file_cache.entry(pathlib.Path(sys.argv[1]), ["slow"], make)
"""


def fill(folder):
    for name, content in FILES.items():
        (folder / name).write_bytes(content)


def content(folder):
    return {each.name: each.read_bytes() for each in folder.iterdir()}


@pytest.mark.parametrize(
    "damage",
    [
        lambda file: file.write_bytes(b"\1" * 10),
        lambda file: file.write_bytes(bytes(64)),
        Path.unlink,
        lambda file: file.rename(file.with_name("other")),
        lambda file: (shutil.rmtree(file.parent), file.parent.touch()),
    ],
    ids=["truncated", "zeroed", "missing", "renamed", "no folder"],
)
def test_a_damaged_entry_is_made_again(folder, damage):
    damage(file_cache.entry(folder, ["key"], fill) / "weights")
    healed = file_cache.entry(folder, ["key"], fill)
    assert (content(healed), list(folder.iterdir())) == (FILES, [healed])
    assert file_cache.entry(folder, ["key"], pytest.fail) == healed


def test_a_draft_is_cleared_away_once_its_maker_is_killed(folder):
    command, pipe = [sys.executable, "-c", MAKER, folder], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe) as maker:
        maker.stdout.readline()
        other = file_cache.entry(folder, ["key"], fill)
        assert len(list(folder.rglob("half"))) == 1
        maker.kill()
    assert [file_cache.entry(folder, ["key"], fill)] == list(folder.iterdir()) == [other]


def test_a_cache_that_fills_up_is_done_without(folder):
    def make(to):
        fill(to)
        if to.is_relative_to(folder):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    assert file_cache.cached(folder, ["key"], make) is None
    assert content(file_cache.entry(folder, ["key"], make)) == FILES
    assert not list(folder.iterdir())


@pytest.mark.slow
def test_an_export_follows_whatever_was_traced(folder):
    said = {"scale": 2.0, "table": 1.0, "weight": 1.0, "exporting": 1.0, "inner": 1.0, "rows": 2}
    library = torch.library.Library("jido_test", "DEF")
    library.define("own(Tensor x) -> Tensor")
    library.impl("own", lambda x: x + said["inner"], "CompositeImplicitAutograd")

    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.full((4,), said["weight"]))

        def forward(self, x):
            x = x * said["exporting"] if torch.onnx.is_in_onnx_export() else x
            x = torch.ops.jido_test.own(x) * said["scale"]
            return x * self.weight + torch.tensor([said["table"]] * 4)

    def export():
        return onnx_export.exported(Net(), [torch.randn(said["rows"], 4)], folder)

    paths = [export()]
    assert export() == paths[0]
    for name in said:
        said[name] += 1
        paths.append(export())
        assert paths[-1] not in paths[:-1], name


@pytest.mark.slow
@pytest.mark.parametrize("command", ["model", "run"])
def test_a_helper_in_another_folder_is_exported_anew(folder, monkeypatch, command):
    monkeypatch.setenv("JIDO_HOME", str(folder))
    helper = shutil.copytree(f"{DATA}/stale", folder / "stale") / "lib/blocks.py"
    for pieces in (16, 1):
        helper.write_text(helper.read_text().replace("= 16", f"= {pieces}"))
        file, options = "stale/bench/net.py", {"backend": "onnxruntime", "save": False}
        if command == "model":
            found = jido.model(file, repeats=1, **options)
        else:
            found = jido.run(op=file, check_only=True, **options)
        assert [case.status for case in found.results] == ["ok"]
    assert len(list(folder.glob("cache/onnx/*/model.onnx"))) == 2


@pytest.mark.slow
def test_a_run_goes_on_without_its_cache_and_leaves_nothing(cli, folder):
    write_onnx(folder / "m.onnx")
    (folder / "cache").write_text("Not even root can make a folder here.")
    (folder / "tmp").mkdir()
    places = {"JIDO_HOME": str(folder), "TMPDIR": str(folder / "tmp")}
    options = ("--dtype=int8", "--backend=ort", "--dim=frames=4", "--repeats=1", "-o", "m.json")
    assert "for this run only" in " ".join(
        cli("model", "m.onnx", *options, env=places).stderr.split()
    )
    assert [case.status for case in jido.load("m.json").results] == ["ok"]
    assert not list(folder.glob("tmp/jido*"))


@pytest.mark.slow
def test_an_export_that_fits_nowhere_is_an_error(folder):
    done = subprocess.run(
        [*JIDO, "model", f"{DATA}/stale/bench/net.py", "--backend=onnxruntime"],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000)),
        env={**os.environ, "JIDO_HOME": str(folder), "PYTHONDONTWRITEBYTECODE": "1"},
        capture_output=True,
        text=True,
        check=False,
    )
    assert (done.returncode, "cannot write to" in done.stderr) == (1, True), done.stderr
    assert not list(folder.glob("cache/onnx/*"))
