"""The forward pass of PyTorch models on every engine, and its quality."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import jido
from jido.client.payload import scrub_result
from jido.schema.store import to_json
from tests.support.model_files import USE
from tests.support.tiny_models import NET, SENTENCES, write_classifier

pytestmark = pytest.mark.slow

BRIEF = ("--mode=eager", "--repeats=4", "-o", "m.json")


def by_name(result):
    return {(case.label, case.dtype): case for case in result.results}


def codes(case):
    return {each.code for each in case.warnings} - {"contended", "few_samples"}


def exports():
    return set(Path(os.environ["JIDO_HOME"]).glob("cache/onnx/*/model.onnx"))


def test_a_module_runs_on_every_engine_and_is_exported_once(folder):
    (folder / "mynet.py").write_text(NET)
    before = exports()
    result = jido.model("mynet.py:Net", batch=[1, 8], repeats=4, save=False)
    labels = ["pytorch", "pytorch:compiled", "onnxruntime", "openvino"]
    assert [(c.label, c.params["batch"]) for c in result.results] == [
        (label, batch) for batch in (1, 8) for label in labels
    ]
    for case in result.results:
        rates = {each.name: each.value for each in case.metrics}
        assert rates["samples_per_s"] == pytest.approx(case.params["batch"] / case.timing.median_s)
        assert rates["inferences_per_s"] == pytest.approx(1 / case.timing.median_s)
        assert (case.error.relative < 1e-5, case.timing.interleaved) == (True, True)
        assert (case.quality.inputs, case.quality.top1_agreement) == ("random", 1)
        assert "few_samples" in [each.code for each in case.warnings]
    (made,) = exports() - before
    written_ns = made.stat().st_mtime_ns
    jido.model("mynet.py:Net", backend="openvino", repeats=1, save=False)
    assert (exports() - before, made.stat().st_mtime_ns) == ({made}, written_ns)
    (folder / "mynet.py").write_text(NET.replace("relu", "tanh"))
    (again,) = jido.model("mynet.py:Net", backend="openvino", repeats=1, save=False).results
    assert (again.status, len(exports() - before)) == ("ok", 2)


def test_what_cannot_be_exported_costs_only_those_rows(cli, folder):
    (folder / "n.py").write_text(NET.replace("x.relu()", "x.sigmoid().cumprod(-1)"))
    cli("model", "n.py:Net", *BRIEF)
    eager, *exported = jido.load("m.json").results
    assert [eager.status, *(case.status for case in exported)] == ["ok", *["unsupported"] * 2]
    assert all("cumprod" in case.reason for case in exported)


def test_a_module_without_examples_takes_the_users_arrays(cli, folder):
    (folder / "n.py").write_text(NET.partition("def get_inputs")[0])
    assert "with one of: Block, Net" in cli("model", "n.py", code=1).stderr
    assert "give arrays with --inputs" in cli("model", "n.py:Net", code=1).stderr
    np.save(folder / "private.npy", np.random.default_rng(0).standard_normal((10, 64)))
    options = ("--inputs=private.npy", "--batch=4", "--threads=1,2", "--backend=pytorch")
    cli("model", "n.py:Net", *options, *BRIEF)
    result = jido.load("m.json")
    assert [(c.threads, c.quality.inputs, c.quality.samples) for c in result.results] == [
        (1, "arrays", 10),
        (2, "arrays", 10),
    ]
    assert "private" not in json.dumps(scrub_result(json.loads("".join(to_json(result))), result))


def test_a_classifier_is_quantised_by_each_engine_and_checked_on_text(cli, folder):
    write_classifier(folder / "bert")
    (folder / "t.txt").write_text("\n".join(SENTENCES))
    done = cli("model", "bert", "--inputs=t.txt", "--dtype=int8", "--batch=3", *BRIEF)
    result = jido.load("m.json")
    assert result.models[0].task == "BertForSequenceClassification"
    assert [case.backend for case in result.results] == ["pytorch", "onnxruntime", "openvino"]
    for case in result.results:
        assert (case.op, case.status, case.quality.samples) == ("infer", "ok", 8)
        assert 1e-4 < case.error.relative < 0.25
        assert case.quality.top1_agreement >= 0.5
        assert (case.params["padding"], "sequence_length" in case.params) == ("dynamic", False)
        assert case.metrics[1].value == pytest.approx(3 / case.timing.mean_s)
    for words in ("on 8 lines of yours", "texts of 7 to 16 tokens"):
        assert words in " ".join(done.stdout.split())
    cli("model", "bert", "--prompt-tokens=8,64", "--backend=pytorch", *BRIEF)
    assert [case.status for case in jido.load("m.json").results] == ["ok", "skipped"]


def test_images_go_through_the_models_own_processor(cli, folder):
    import transformers
    from PIL import Image

    config = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[16], depths=[1], num_labels=4
    )
    transformers.set_seed(0)
    transformers.ResNetForImageClassification(config).save_pretrained(folder / "net")
    processor = {"image_processor_type": "ViTImageProcessor", "size": {"height": 32, "width": 48}}
    (folder / "net/preprocessor_config.json").write_text(json.dumps(processor))
    (folder / "photos/cats").mkdir(parents=True)
    for number, name in enumerate(["a.JPG", "b.png", "cats/c.jpeg"]):
        pixels = np.random.default_rng(number).integers(0, 255, (40 + number, 50, 3), np.uint8)
        Image.fromarray(pixels).convert("L" if number else "RGB").save(folder / "photos" / name)
    cli("model", "net", "--inputs=photos", "--dtype=int8", *BRIEF)
    cases = by_name(jido.load("m.json"))
    assert cases["pytorch", "int8"].status == "unsupported"
    case = cases["onnxruntime", "int8"]
    assert (case.params["height"], case.params["width"], case.quality.samples) == (32, 48, 3)
    assert "random_calibration" not in codes(case)
    (folder / "photos/d.png").write_text("not an image")
    assert "d.png is not an image" in cli("model", "net", "--inputs=photos", code=2).stderr


def test_an_encoder_and_decoder_also_generates(cli, folder):
    import transformers

    sizes = {"d_model": 32, "d_ff": 64, "d_kv": 8, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(vocab_size=50, decoder_start_token_id=0, **sizes)
    transformers.T5ForConditionalGeneration(config).save_pretrained(folder / "t5")
    cli("model", "t5", "--prompt-tokens=6", "--new-tokens=3", "--backend=pytorch,ort", *BRIEF)
    assert [(c.op, c.backend, c.status) for c in jido.load("m.json").results] == [
        ("infer", "pytorch", "ok"),
        ("infer", "onnxruntime", "ok"),
        ("prompt", "pytorch", "ok"),
        ("generate", "pytorch", "ok"),
    ]


def test_a_timm_model_names_the_package_that_it_needs(cli, folder):
    (folder / "r").mkdir()
    (folder / "r/config.json").write_text('{"architecture": "resnet18", "pretrained_cfg": {}}')
    (folder / "r/model.safetensors").touch()
    (folder / "timm.py").write_text("raise ModuleNotFoundError(name='timm')")
    assert "pip install timm" in cli("model", "r", env={"PYTHONPATH": str(folder)}, code=1).stderr


@pytest.mark.usefixtures("hub")
def test_a_published_int8_file_is_held_against_its_original(cli, folder):
    (folder / "t.txt").write_text("\n".join(SENTENCES))
    options = ("--inputs=t.txt", "--backend=onnxruntime", "--repeats=4", "-o", "m.json")
    cli("model", "Xenova/all-MiniLM-L6-v2:quantized", "Xenova/all-MiniLM-L6-v2", *options)
    int8, fp32 = jido.load("m.json").results
    assert (int8.dtype, int8.quality.against) == ("int8", "model.onnx")
    assert 0.08 < int8.error.relative < 0.3
    assert 0.97 < int8.quality.cosine < 0.999
    assert fp32.error.relative < 1e-5


@pytest.mark.usefixtures("hub")
def test_a_sentence_encoder_is_not_timed_as_a_generator(cli):
    cli("model", "sentence-transformers/all-MiniLM-L6-v2", "--backend=pytorch", *BRIEF)
    (case,) = jido.load("m.json").results
    assert (case.op, case.params["sequence_length"]) == ("infer", 128)
    assert (case.quality.cosine, case.quality.top1_agreement) == (pytest.approx(1), None)


def test_a_quantised_file_without_its_original_has_no_error(cli, folder):
    from onnxruntime.quantization import quantize_dynamic

    from tests.support.model_files import write_onnx

    write_onnx("full.onnx")
    quantize_dynamic("full.onnx", "small.onnx")
    options = ("--dim=frames=5", "--backend=onnxruntime", "--repeats=4", "-o", "m.json")
    cli("model", "small.onnx", *options)
    (alone,) = jido.load("m.json").results
    assert (alone.error, codes(alone)) == (None, {"no_original"})
    cli("model", "small.onnx", "full.onnx", *options)
    assert 1e-3 < jido.load("m.json").results[0].error.relative < 0.05


ODD = """
from dataclasses import dataclass
import torch
from parts.body import finish

@dataclass
class Found:
    scores: torch.Tensor

class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(16, 16)

    def forward(self, x, attention_mask, lengths, scale):
        x /= 255
        y = finish(self.layer(x * 255)) * (scale + lengths.sum())
        return Found(y + attention_mask[..., None])

def get_inputs():
    return [torch.randn(4, 6, 16), torch.zeros(4, 6), torch.zeros(4), 2.0]
"""


def test_a_module_with_odd_inputs_and_outputs_is_really_checked(folder):
    (folder / "parts").mkdir()
    (folder / "n.py").write_text(ODD)
    options = {"mode": "eager", "repeats": 2, "save": False}
    for function in ("relu", "tanh"):  # The second must not meet the first one's export.
        (folder / "parts/body.py").write_text(
            f"from torch import {function} as finish # {function * 2}"
        )
        (case,) = jido.model("n.py", backend="onnxruntime", **options).results
        assert (case.status, case.samples_per_call, case.error.relative < 1e-5) == ("ok", 4, True)
    (case,) = jido.model("n.py", backend="pytorch", dtype="int8", **options).results
    assert case.error.relative > 1e-4
    alone = {"backend": "pytorch", "dtype": "fp32", "streams": 2, "batch": 4}
    assert jido.tune("n.py", write="out", **alone, **options).tuning.choice.error == 0
    used = subprocess.run([sys.executable, "-c", USE], capture_output=True, check=True)
    assert np.shape(json.loads(used.stdout)) == (2, 4, 6, 16)
