"""`--train`, for `jido model` and `jido tune`."""

import json
import math
import random
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

import jido
from jido.analysis.derive.training import derive_training_search
from jido.backends.adapter import BadOutput, Target
from jido.backends.engine import EngineOrder, ModelFile, ModelVariant
from jido.backends.torch_training import Engine, TrainingStep
from jido.client.payload import payload
from jido.models.tuning.training import MOST_TRIALS, next_batch
from jido.report.documents.training import search_sections
from jido.schema.result import Case, Metric, Result
from jido.schema.tuning import Tuning
from jido.server.audit import audit
from jido.worker.buffers import Offers, taken
from jido.worker.training_reference import TrainingWorkload
from tests.support import made_up
from tests.support.model_files import write_onnx
from tests.support.tiny_models import NET, SENTENCES, write_classifier, write_gguf

MIB = 1 << 20
EAGER = {"train": True, "mode": "eager", "threads": 1, "repeats": 3}
FILE = """
import sys, torch
from torch import nn

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential({layers})

    def forward(self, x):
        y = self.layers(x)
        return {returned}

def get_inputs():
    return [torch.randn({shape})]
"""
LLAMA = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "vocab_size": 96}


def write_file(layers="nn.Linear(8, 4)", returned="y", shape="2, 8", name="m.py"):
    Path(name).write_text(FILE.format(layers=layers, returned=returned, shape=shape))
    return str(Path(name).absolute())


def write_llama(path):
    config = transformers.LlamaConfig(**LLAMA, num_attention_heads=4, num_key_value_heads=2)
    transformers.LlamaForCausalLM(config).save_pretrained(path)
    return path


def checked(file, point, dtype="fp32", mode="eager"):
    """What the reference says of a step, and how far the engine's gradients are from it."""
    reference, offers = TrainingWorkload(file), Offers()
    said = reference.describe()
    reference.use_samples("m", said["inputs"], said.get("examples"), (), None)
    known = reference.train(point)
    engine = Engine(EngineOrder(file, dtype, Target("cpu", 1, None, mode)))
    variant = ModelVariant(file.path, dtype, 1, mode=mode)
    found = engine.gradients(variant, taken(known["offer"]), known["copies"], known["has_dropout"])
    return known, reference.judge_gradients(point, known["key"], offers.make(found), dtype), found


@pytest.fixture(autouse=True)
def _torch_as_it_was():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    with torch.no_grad():
        yield
    torch.set_num_threads(threads)


def test_a_step_learns_at_a_real_rate_and_leaves_the_weights_alone_by_default():
    torch.manual_seed(0)
    layer, x = torch.nn.Linear(8, 1), torch.randn(16, 8)
    before = layer.weight.clone()
    timed = TrainingStep(lambda: layer(x).square().mean(), layer.parameters(), "bf16")
    assert len({float(timed()) for _ in range(50)}) == 1
    state = timed.optimizer.state[layer.weight]
    assert (state["step"], state["exp_avg"].any(), layer.weight.dtype) == (50, True, torch.float32)
    assert torch.equal(layer.weight, before)
    real = TrainingStep(lambda: layer(x).square().mean(), layer.parameters(), "fp32", "sgd", 0.1)
    losses = [float(real()) for _ in range(50)]
    assert losses[-1] < losses[0] / 10


def test_fp16_settles_its_scale_before_the_first_step_and_tells_of_a_skipped_one():
    layer, x, factor = torch.nn.Linear(8, 1), torch.ones(1, 8), [100.0]
    step = TrainingStep(lambda: factor[0] * layer(x).float().sum(), layer.parameters(), "fp16")
    step(), step()
    assert (step.optimizer.state[layer.weight]["step"], step.has_skipped()) == (2, False)
    factor[0] = 1e4
    step()
    assert (step.optimizer.state[layer.weight]["step"], step.has_skipped()) == (2, True)
    assert not step.has_skipped()
    step.gradients()
    assert layer.bias.grad.item() == pytest.approx(1e4, rel=1e-3)
    factor[0] = math.inf
    with pytest.raises(BadOutput, match="NaN or infinite in fp16"):
        step.gradients()


def test_a_language_model_has_its_own_loss_and_the_published_count_of_flops(folder):
    file = ModelFile(str(write_llama(folder / "llama")), "transformers", loss="next_token")
    known, off, found = checked(file, {"batch": 6, "sequence_length": 16})
    assert (known["copies"], known["has_dropout"], off["relative"] < 1e-4) == (3, False, True)
    network = transformers.LlamaForCausalLM.from_pretrained(file.path)
    ids = torch.from_numpy(taken_ids(file, 16))
    assert found["loss"] == pytest.approx(float(network(ids, labels=ids).loss), rel=1e-5)
    matrices = sum(x.numel() for x in network.parameters() if x.ndim == 2) - 96 * 32
    assert known["flops"] == pytest.approx(6 * 16 * (6 * matrices + 12 * 2 * 32 * 16), rel=1e-3)


def taken_ids(file, length):
    reference = TrainingWorkload(file)
    reference.use_samples("m", reference.describe()["inputs"], False, (), None)
    return taken(reference.batch({"batch": 2, "sequence_length": length}, 0)["offer"])["input_ids"]


TEXT, IMAGE = {"sequence_length": 8}, {"height": 32, "width": 32}
SMALL = {"vocab_size": 50, "dim": 16, "n_layers": 1, "n_heads": 2, "hidden_dim": 32}
T5 = {"vocab_size": 50, "d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2}
RESNET = {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]}


@pytest.mark.parametrize(
    ("kind", "config", "sizes", "has_dropout"),
    [
        ("DistilBertModel", SMALL, TEXT, True),
        ("DistilBertForMaskedLM", SMALL, TEXT, True),
        ("DistilBertForQuestionAnswering", SMALL, TEXT, True),
        ("T5ForConditionalGeneration", T5, TEXT, True),
        ("ResNetForImageClassification", RESNET, IMAGE, False),
    ],
)
def test_copies_of_a_few_samples_check_a_whole_batch(folder, kind, config, sizes, has_dropout):
    kind = getattr(transformers, kind)
    transformers.set_seed(0)
    kind(kind.config_class(**config)).save_pretrained(folder / "m")
    file = ModelFile(str(folder / "m"), "transformers", loss="targets")
    known, off, found = checked(file, {"batch": 16, **sizes})
    assert (known["copies"] > 1, known["has_dropout"]) == (True, has_dropout)
    assert (known["is_random"], known["flops"] > 0, len(found) > 5) == (False, True, True)
    assert off["relative"] < 1e-3


def test_a_files_own_loss_frozen_weights_and_uncounted_layers_are_respected(folder):
    layers = "nn.Linear(8, 8).requires_grad_(False), nn.ReLU(), nn.Linear(8, 4)"
    file = ModelFile(write_file(layers, "y.square().sum()"), "module", loss="targets")
    known, off, found = checked(file, {"batch": 6})
    assert (known["copies"], off["relative"]) == (1, 0)  # A sum changes with the batch.
    assert [name[-8:] for name in found] == ["loss", "2.weight", "s.2.bias"]
    assert known["flops"] == 2 * 6 * (8 * 8 + 2 * 8 * 4)

    lstm = write_file("nn.LSTM(8, 8, 2, batch_first=True, dropout=0.5)", "y[0]", "2, 3, 8", "r.py")
    known, off, _ = checked(ModelFile(lstm, "module", loss="targets"), {"batch": 4})
    assert (known["has_dropout"], known["is_random"], off["relative"] < 1e-4) == (True, False, True)
    assert known["flops"] == 0 or known["flops"] > 2 * 12 * 2 * 2 * 8 * 32

    grouped = write_file("nn.Conv2d(4, 4, 3, groups=4)", "y", "2, 4, 5, 5", "g.py")
    known, off, _ = checked(ModelFile(grouped, "module", loss="targets"), {"batch": 2})
    assert known["flops"] == 2 * (2 * 2 * 4 * 9 * 9)


def test_a_model_that_magnifies_rounding_is_allowed_more(folder):
    layers = "*[x for _ in range(12) for x in (nn.Linear(8, 8), nn.BatchNorm1d(8), nn.ReLU())]"
    _, off, _ = checked(
        ModelFile(write_file(layers), "module", loss="targets"), {"batch": 8}, "bf16"
    )
    assert 0.1 < off["relative"] < off["most"]


def test_one_wrong_element_of_a_large_gradient_shows(folder):
    file = ModelFile(write_file("nn.Linear(300, 300)", shape="2, 300"), "module", loss="targets")
    reference, offers = TrainingWorkload(file), Offers()
    reference.use_samples("m", reference.describe()["inputs"], True, (), None)
    known = reference.train({"batch": 2})
    engine = Engine(EngineOrder(file, "fp32", Target("cpu", 1, None, "eager")))
    wrong = torch.zeros(300, 300)
    wrong[299, 7] = 1
    engine.model.network.layers[0].weight.register_hook(lambda gradient: gradient + wrong)
    found = engine.gradients(ModelVariant("", "fp32", 1), taken(known["offer"]), 1, False)

    def judged():
        return reference.judge_gradients({}, known["key"], offers.make(found), "fp32")

    assert judged()["max_abs"] == pytest.approx(1, rel=1e-4)
    found["gradient of layers.0.bias"][0] = np.nan
    assert "NaN" in judged()["fault"]
    del found["gradient of layers.0.bias"]
    assert judged()["fault"] == "it gives no gradient of layers.0.bias"


def test_four_trials_come_close_to_the_largest_batch():
    chance, reached = random.Random(0), []
    for _ in range(500):
        weights, limit = chance.uniform(0.01, 0.22), 1.0
        per_sample = 10 ** chance.uniform(-4, -1)
        guess = per_sample * chance.uniform(0.6, 2.2)

        def peak(batch, weights=weights, per_sample=per_sample):
            held = max(4 * weights + 0.1 * per_sample * batch, 3 * weights + per_sample * batch)
            return held if held < 1 / 0.85 else math.inf

        peaks, batch = {}, 1
        while batch and len(peaks) < MOST_TRIALS:
            peaks[batch] = peak(batch)
            batch = next_batch(peaks, limit, 1 << 16, guess, weights)
        largest = int((limit - 3 * weights) / per_sample)
        reached.append((max(each for each in peaks if peaks[each] <= limit) + 1) / (largest + 1))
    assert min(reached) > 0.6
    assert sorted(reached)[25] > 0.88


@pytest.mark.parametrize(
    ("peaks", "wanted"),
    [({1: math.inf}, None), ({8: math.inf}, 1), ({1: 0.5, 2: 1.1}, None), ({1: 0.1}, 46)],
)
def test_the_next_trial(peaks, wanted):
    assert next_batch(peaks, 1.0, 1000, 0.01, 0.0) == wanted


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("model net.onnx --train", "has no backward pass"),
        ("tune net.gguf --train", "is in GGUF"),
        ("model n.py --train --dtype int8", "--dtype int8 does not go with --train"),
        ("model n.py --train --backend openvino", "--backend openvino does not go"),
        ("model n.py --train --mode graph", "--mode graph does not go"),
        ("tune n.py --train --write out", "--write does not go with --train"),
        ("tune n.py --train --streams 2", "--streams does not go with --train"),
        ("tune n.py --max-memory 2GB", "--max-memory is for --train"),
        ("tune n.py --train --max-memory 2", "takes a size such as"),
    ],
)
def test_what_cannot_be_trained_is_refused_before_any_work(cli, folder, words, said):
    write_onnx("net.onnx"), write_gguf("net.gguf", layers=1)
    assert said in " ".join(cli(*words.split(), code=2).stderr.split())
    assert not {"out", "jido-results"} & {each.name for each in folder.iterdir()}


@pytest.mark.parametrize(
    ("memory", "batch", "said"),
    [
        (1000, 4, "the fastest that was checked is 4 ("),
        (400, 2, "No batch that could be checked ran within the limits."),
    ],
)
def test_an_unchecked_trial_is_chosen_only_if_no_checked_one_fits(memory, batch, said):
    def trial(batch, time_s, **checked):
        return Case(
            **{"case_id": f"train/{batch}", "op": "train", "backend": "pytorch", "status": "ok"},
            **{"shape": None, "dtype": "fp32", "params": {"model": "m", "batch": batch}},
            timing=made_up.timing(made_up.rounds(time_s)),
            samples_per_call=batch,
            metrics=[
                Metric(name="samples_per_s", value=batch / time_s, unit="", higher_is_better=True)
            ],
            peak_memory_bytes=100 * batch,
            **checked,
        )

    result = made_up.result(trial(2, 0.1), trial(4, 1, error={"relative": 1e-6, "max_abs": 1e-6}))
    tuning = Tuning(model="m", max_p99_s=None, max_error=0.5, memory_bytes=memory)
    derive_training_search(result, tuning)
    assert tuning.choice.batch == batch
    assert said in search_sections(result, tuning, [], brief=True)[-1].blocks[0].text


def as_uploaded(path):
    return Result.model_validate_json(payload(Path(path), as_ornn=False))


@pytest.mark.slow
def test_a_step_is_an_ordinary_case(cli, folder):
    write_classifier(folder / "bert")
    (folder / "lines.txt").write_text("\n".join(SENTENCES))
    options = ("--train", "--mode=eager", "--threads=1", "--batch=4", "--prompt-tokens=16")
    options += ("--inputs=lines.txt", "--repeats=3", "--optimizer=SGD", "--dtype=fp16")
    shown = " ".join(cli("model", "bert", *options, "-o", "t.json").stdout.split())
    (case,) = jido.load("t.json").results
    assert (case.op, case.status, case.params["optimizer"]) == ("train", "ok", "sgd")
    rates, step_s = {each.name: each.value for each in case.metrics}, case.timing.median_s
    assert rates["samples_per_s"] * step_s == pytest.approx(4)
    assert rates["tokens_per_s"] * step_s == pytest.approx(64)
    assert (1e-5 < case.error.relative < 0.03, case.peak_share_pct) == (True, None)
    for words in ("tokens/s", "6 x weights + 12 x layers", "without dropout, on 2 lines of yours"):
        assert words in shown
    assert "training" in cli("report", "t.json", "--html=-").stdout
    assert len(jido.compare("t.json", "t.json").cases) == 1
    assert audit(as_uploaded("t.json")).status == "matches"


@pytest.mark.slow
def test_wrong_gradients_are_incorrect_and_random_ones_unchecked(folder):
    # Its value is right everywhere, and its gradient only in the reference worker.
    wrong = 'y if "reference" in sys.argv else 1.1 * y - 0.1 * y.detach()'
    files = [
        write_file(returned=wrong),
        write_file(returned="y + torch.randn_like(y)", name="r.py"),
    ]
    wrong, noisy = jido.model(files, dtype="fp32", save=False, **EAGER).results
    assert (wrong.status, wrong.timing) == ("incorrect", None)
    assert wrong.error.relative == pytest.approx(0.1, rel=1e-3)
    assert (noisy.status, noisy.error) == ("ok", None)
    assert "unchecked" in [each.code for each in noisy.warnings]


@pytest.mark.slow
def test_a_gpu_trains_in_bf16_and_has_a_share_of_its_peak(cli, folder, on_gpu):
    write_llama(folder / "llama")
    options = ("--train", "--mode=eager", "--threads=1", "--repeats=3", "--prompt-tokens=16")
    done = cli("model", "llama", *options, "-o", "t.json", env=on_gpu(frameworks=True))
    result = jido.load("t.json")
    (case,), peak = result.results, result.machine.devices[0].peak_tflops["bf16"]
    assert (case.device, case.dtype, case.status) == ("cuda:0", "bf16", "ok")
    assert 1e-4 < case.error.relative < 0.1
    assert case.peak_share_pct == round(100 * case.tflops / peak, 2)
    assert "dense peak" in " ".join(done.stdout.split())


@pytest.mark.slow
def test_a_compiled_step_is_checked_too(folder):
    (folder / "n.py").write_text(NET)
    options = {**EAGER, "mode": "compiled", "dtype": "fp32"}
    (case,) = jido.model("n.py:Net", save=False, **options).results
    assert (case.status, case.implementation, case.error.relative < 1e-4) == (
        "ok",
        "inductor",
        True,
    )


@pytest.mark.slow
def test_tune_finds_the_largest_batch_under_a_cap(cli, folder):
    # 128 MiB of weights, and each sample keeps eight activations of 1 MiB.
    layers = "nn.Conv1d(1, 1, 1), *[nn.Tanh()] * 8, nn.AvgPool1d(64), nn.Linear(4096, 8192)"
    write_file(layers, shape="1, 1, 1 << 18")
    options = ("--train", "--mode=eager", "--dtype=fp32", "--threads=1", "--repeats=1", "--json")
    answer = json.loads(cli("tune", "m.py", *options, "--max-memory=1.5G", "-o", "t.json").stdout)
    cases, limit = jido.load("t.json").results, 0.85 * 1536 * MIB
    assert len(cases) <= 4
    assert cases[0].peak_memory_bytes > 4 * 128 * MIB  # With gradients, and AdamW's two moments.
    assert 0.8 * limit < answer["largest"]["peak_memory_bytes"] <= limit
    fitting = [each for each in answer["candidates"] if each["peak_memory_bytes"] <= limit]
    assert answer["choice"] == max(fitting, key=lambda each: each["samples_per_s"])
    shown = " ".join(cli("report", "t.json").stdout.split())
    assert f"The largest batch found to fit is {answer['largest']['batch']} (" in shown
    assert f"and the fastest is {answer['choice']['batch']} (" in shown
    uploaded = as_uploaded("t.json")
    assert audit(uploaded).status == "matches"
    uploaded.tuning.largest = uploaded.tuning.baseline
    assert audit(uploaded).status == "mismatch"
    assert "jido tune chose" not in cli("recommend", "t.json").stdout
