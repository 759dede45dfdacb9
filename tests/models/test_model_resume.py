"""A resumed run never mixes two models."""

import json
import os

import pytest

import jido
from jido.errors import JidoError
from jido.models import sources
from jido.models.job import make_job
from tests.support.model_files import write_onnx

NET = """
import json, sys, torch
sys.path.insert(0, "lib")
from helper import pause

class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(8, 8)

    def forward(self, x):
        pause()
        for _ in range(json.load(open("config.json"))["passes"]):
            x = x.relu()
        return self.layer(x)

def get_inputs():
    return [torch.randn(2, 8)]
"""


def leave_unfinished(path, **changes):
    document = json.loads(path.read_text())
    document["models"][0].update(changes)
    path.write_text(json.dumps({**document, "complete": False, "results": []}))


def flip_a_bit(path, at):
    before, data = path.stat(), bytearray(path.read_bytes())
    data[at] ^= 1
    path.write_bytes(data)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.slow
def test_other_weights_of_the_same_size_are_refused_and_so_are_unknown_ones(folder):
    write_onnx(model := folder / "m.onnx")
    jido.model("m.onnx", backend="ort", dim="frames=4", repeats=1, output="m.json")
    leave_unfinished(folder / "m.json")
    flip_a_bit(model, 1000)
    with pytest.raises(JidoError, match="m has changed since"):
        make_job({}, "m.json")
    flip_a_bit(model, 1000)
    assert [case.status for case in jido.model(resume="m.json").results] == ["ok"]
    leave_unfinished(folder / "m.json", digest=None)
    with pytest.raises(JidoError, match="cannot tell whether it has changed"):
        make_job({}, "m.json")


@pytest.mark.slow
def test_a_python_model_is_its_helpers_and_its_configuration_too(folder):
    (folder / "lib").mkdir()
    (folder / "net.py").write_text(NET)
    (helper := folder / "lib/helper.py").write_text("def pause(): pass")
    (config := folder / "config.json").write_text('{"passes": 1}')
    jido.model("net.py", backend="pytorch", mode="eager", repeats=1, output="m.json")
    leave_unfinished(folder / "m.json")
    for file, text in [(helper, "def pause(): sum(range(999))"), (config, '{"passes": 2}')]:
        before = file.read_text()
        file.write_text(text)
        with pytest.raises(JidoError, match="net has changed since"):
            make_job({}, "m.json")
        file.write_text(before)
    assert not make_job({}, "m.json").result.complete


def test_a_folders_digest_follows_its_weights_and_settings_but_not_results(llama):
    (source,) = sources.find_sources([str(llama)], False)
    digests = [source.digest()]
    (llama / "result.json").write_text("{}")
    assert source.digest() == digests[0]
    for name in ("model.safetensors", "config.json", "generation_config.json"):
        flip_a_bit(llama / name, -5)
        digests.append(source.digest())
    assert len(set(digests)) == 4


def test_a_large_file_is_sampled_and_a_write_anywhere_still_shows(folder):
    with (path := folder / "large.onnx").open("wb") as file:
        file.truncate(40 << 30)
    (source,) = sources.find_sources([str(path)], False)
    before = source.digest()
    assert source.digest() == before
    with path.open("r+b") as file:
        file.seek((20 << 30) + (1 << 20))
        file.write(b"\1")
    assert source.digest() != before
