"""What `jido tune` chooses by default, on the real engines, and what it says when it cannot."""

import json
import runpy

import pytest
import transformers

import jido
from jido.server.audit import audit
from tests.support.model_files import write_onnx
from tests.support.rigs import DATA

pytestmark = pytest.mark.slow


def words(done):
    return " ".join(done.stdout.split())


def test_int8_that_changes_a_quarter_of_the_predictions_is_not_chosen(cli, folder):
    runpy.run_path(str(DATA / "make_classifier.py"))
    options = ("--inputs=inputs.npy", "--backend=onnxruntime", "--batch=16", "--threads=1")
    shown = words(cli("tune", "classifier.onnx", *options, "--streams=1", "-o", "t.json"))
    tuning = jido.load("t.json").tuning
    assert (tuning.choice.dtype, tuning.choice.quality.samples) == ("fp32", 256)
    (int8,) = (each for each in tuning.candidates if each.dtype == "int8")
    assert (int8.standing, int8.error < 0.02) == ("changes_predictions", True)
    assert 0.7 < int8.quality.top1_agreement < 0.85
    assert "changes predictions" in shown
    assert audit(jido.load("t.json")).status == "matches"


def test_a_search_that_finds_nothing_names_what_it_did_not_try(cli):
    write_onnx("net.onnx")
    options = ("net.onnx", "--dim=frames=5", "--dtype=fp32", "--max-p99=0.1us", "--budget=0.01s")
    shown = words(cli("tune", *options, "-o", "t.json", code=3))
    assert "The one setup that was timed misses the limits" in shown
    assert "Not tried: openvino fp32." in shown
    assert "no setup" not in shown.lower()


def test_a_text_generator_is_tuned_within_limits_on_its_first_and_later_tokens(cli, folder):
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=2, vocab_size=300)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained("llama")
    options = ("llama", "--mode=eager", "--backend=pytorch", "--prompt-tokens=16", "--threads=1")
    limits = ("--new-tokens=4", "--batch=1,16", "--max-ttft=20s", "--max-tpot=10s")
    choice = json.loads(cli("tune", *options, *limits, "--json", "-o", "t.json").stdout)["choice"]
    assert (choice["batch"], choice["confirmed"], choice["error"] < 0.05) == (16, True, True)
    assert choice["samples_per_s"] == pytest.approx(16 / choice["median_s"])
    shown = words(cli("report", "t.json"))
    assert ("tokens/s, with" in shown, "20.0 s to the first token" in shown) == (True, True)
    result = jido.load("t.json")
    assert audit(result).status == "matches"
    result.settings.model.tune.max_ttft_s = choice["ttft_p99_s"] / 2
    assert audit(result).status == "mismatch"
    assert "--max-ttft and --max-tpot" in cli("tune", "llama", "--max-p99=1s", code=2).stderr


def test_a_capture_that_fails_costs_no_other_setup(cli, folder, on_gpu):
    (folder / "waits.py").write_text(
        "import torch\n"
        "class Model(torch.nn.Linear):\n"
        "    def forward(self, x):\n"
        "        return super().forward(x) * x.abs().max().item()\n"
        "def get_init_inputs(): return [8, 8]\n"
        "def get_inputs(): return [torch.randn(1, 8)]\n"
    )
    options = ("--backend=pytorch", "--mode=eager,compiled+graph", "--dtype=fp32", "--batch=1")
    cli("tune", "waits.py", *options, "-o", "t.json", env=on_gpu(frameworks=True))
    result = jido.load("t.json")
    assert (result.tuning.choice.mode, result.tuning.choice.confirmed) == ("eager", True)
    assert "cannot be captured" in result.results[-1].reason
