"""`jido model` on the real llama.cpp, transformers, ONNX Runtime and OpenVINO."""

import json
import os
import shutil

import onnx
import pytest

import jido
from jido.config import hub
from jido.errors import UsageError
from jido.models.inputs import dimension_sets
from jido.schema.model import ModelSettings
from jido.worker import feeds
from tests.support.hub import serving_hub
from tests.support.model_files import write_onnx
from tests.support.rigs import DATA, needs
from tests.support.tiny_models import write_gguf

pytestmark = pytest.mark.slow

BRIEF = ("--new-tokens=4", "--repeats=2", "-o", "m.json")


def metrics(case):
    return {each.name: each.value for each in case.metrics}


def test_gguf_files_give_one_table_of_speed_against_size(cli, folder):
    needs("llama-bench")
    write_gguf(folder / "deep, q4.gguf", layers=8, quantization="Q4_0")
    write_gguf(folder / "small.gguf")
    done = cli(
        "model", "deep, q4.gguf", "small.gguf", "--prompt-tokens=16,5000", "--batch=1,3", *BRIEF
    )
    result = jido.load("m.json")
    assert [(m.name, m.quantization) for m in result.models] == [
        ("deep, q4", "Q4_0"),
        ("small", "Q8_0"),
    ]
    assert done.stdout.index("\n small") < done.stdout.index("\n deep, q4")
    assert {c.status for c in result.results if c.params["prompt_tokens"] == 5000} == {"skipped"}
    prompt, generate = (
        c for c in result.results if c.timing and "small" in c.case_id and c.params["batch"] == 3
    )
    assert metrics(prompt)["prompt_tokens_per_s"] == pytest.approx(
        48 / metrics(prompt)["time_to_first_token"]
    )
    assert metrics(generate)["generation_tokens_per_s"] == pytest.approx(
        3 / generate.timing.median_s
    )
    assert generate.peak_memory_bytes > result.models[1].size_bytes
    features = result.environment.backends["llama.cpp"].cpu_features
    held_back = "avx2" in result.machine.cpu.flags and "avx2" not in features
    assert ("slow_build" in done.stdout) == held_back
    assert len(jido.compare("m.json", "m.json").cases) == 8
    assert "prompt/s" in cli("report", "m.json").stdout


@pytest.fixture
def mock_hub(folder):
    content = write_gguf(folder / "served.gguf").read_bytes()
    names = ["tiny-Q8_0.gguf", "tiny-IQ8_0.gguf", "mmproj-Q8_0.gguf", "README.md"]
    with serving_hub(folder, dict.fromkeys(names, content)) as served:
        yield served


def test_a_quantisation_is_fetched_by_name_and_a_mistyped_path_is_not(cli, mock_hub, folder):
    needs("llama-bench")
    env, asked = mock_hub
    (folder / "models").mkdir()
    (folder / "here.py").touch()
    for typo in ("models/lama", "lama.gguf", "./lama", "mynet.py:Net", "mynet.py", "here:Net"):
        assert "cannot read" in cli("model", typo, env=env, code=2).stderr
    assert not asked
    assert "It has: tiny-IQ8_0, tiny-Q8_0" in cli("model", "a/b:Q4_K_M", env=env, code=2).stderr
    cli("model", "a/b:q8_0", "--prompt-tokens=8", *BRIEF, env=env)
    assert [model.name for model in jido.load("m.json").models] == ["tiny-Q8_0"]
    assert hub.is_name("org/Model-3.1-8B:Q4_K_M")
    before, offline = len(asked), {**env, "HF_HUB_OFFLINE": "1"}
    assert "unchecked" in cli("model", "a/b:q8_0", "--prompt-tokens=8", *BRIEF, env=offline).stdout
    assert "cannot fetch c/d" in cli("model", "c/d:q8_0", env=offline, code=1).stderr
    assert len(asked) == before


def test_a_cached_onnx_file_runs_offline(cli, folder):
    cached = folder / "hf/models--a--b"
    for each in ("refs", "blobs", f"snapshots/{'c' * 40}/onnx"):
        (cached / each).mkdir(parents=True)
    (cached / "refs/main").write_text("c" * 40)
    write_onnx(cached / f"snapshots/{'c' * 40}/onnx/model.onnx")
    env = {"HF_HUB_CACHE": str(folder / "hf"), "HF_HUB_OFFLINE": "1"}
    cli("model", "a/b", "--dim=frames=5", "--backend=ort", *BRIEF[1:], env=env)
    assert [model.name for model in jido.load("m.json").models] == ["a/b:model"]


def test_a_large_batch_of_a_model_without_text_is_not_counted_in_tokens(cli):
    write_onnx("net.onnx")
    cli("model", "net.onnx", "--dim=frames=1", "--batch=9000", "--backend=ort", *BRIEF[1:])
    (case,) = jido.load("m.json").results
    assert (case.status, case.samples_per_call) == ("ok", 9000)


def test_a_folder_runs_on_pytorch_for_all_its_tokens(cli, llama):
    cli(
        "model",
        llama,
        "--prompt-tokens=8",
        "--batch=2",
        "--dtype=float32",
        "--backend=torch,vllm",
        *BRIEF,
    )
    result = jido.load("m.json")
    prompt, generate, *absent = result.results
    assert (prompt.status, prompt.compute_dtype, len(generate.timing.rounds)) == ("ok", "fp32", 2)
    assert generate.params == {"prompt_tokens": 8, "batch": 2, "new_tokens": 4, "model": llama.name}
    assert result.models[0].parameters == 90_432
    assert generate.error.relative < 1e-5
    assert {case.reason for case in absent} == {"it needs a package: pip install vllm"}


def test_a_models_own_code_is_not_run_unasked(cli, llama, folder):
    (own := folder / "own").mkdir()
    (own / "model.safetensors").write_bytes((llama / "model.safetensors").read_bytes())
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    config = {
        **json.loads((llama / "config.json").read_text()),
        "model_type": "own",
        "auto_map": classes,
    }
    (own / "config.json").write_text(json.dumps(config))
    (own / "own.py").write_text(f"open({str(folder / 'ran')!r}, 'w')")
    env = {"HF_MODULES_CACHE": str(folder / "modules")}
    assert "--trust-remote-code" in cli("model", "own", "--prompt-tokens=8", env=env, code=1).stderr
    assert not (folder / "ran").exists()
    cli("model", "own", "--prompt-tokens=8", "--trust-remote-code", env=env, code=2)
    assert (folder / "ran").exists()


def test_an_onnx_file_runs_on_both_engines_at_the_users_sizes(cli):
    write_onnx("net.onnx")
    assert "needs sizes for: frames" in cli("model", "net.onnx", code=2).stderr
    assert (
        "Did you mean frames"
        in cli("model", "net.onnx", "--dim=frames=1", "--dim=frams=2", code=2).stderr
    )
    cli("model", "net.onnx", "--dim", "Frames=5", "--batch=1,4", "--repeats=8", "-o", "m.json")
    cases = jido.load("m.json").results
    assert [(c.backend, c.params["batch"], c.params["frames"]) for c in cases] == [
        (engine, batch, 5) for batch in (1, 4) for engine in ("onnxruntime", "openvino")
    ]
    assert all(case.error.relative < 1e-5 and case.compute_dtype == "fp32" for case in cases)
    assert cases[1].speedup.baseline == "onnxruntime"


def test_a_model_that_draws_random_numbers_is_timed_and_unchecked(cli):
    write_onnx("net.onnx", noisy=True)
    cli("model", "net.onnx", "--dim=frames=5", "--repeats=4", "-o", "m.json")
    for case in jido.load("m.json").results:
        assert (case.status, case.error, bool(case.timing)) == ("ok", None, True)
        assert [each.code for each in case.warnings if each.code != "contended"] == [
            "unchecked",
            "few_samples",
        ]


def test_an_engine_that_disagrees_gets_no_time(cli):
    """OpenVINO holds 64-bit integers in 32."""
    text = """<ir_version: 9, opset_import: ["" : 17]>
    g (float[batch, 8] x) => (float[batch, 8] y) <float big = {1e12}> {
        scaled = Mul(x, big)
        whole = Cast<to = 7>(scaled)
        twice = Add(whole, whole)
        y = Cast<to = 1>(twice)
    }"""
    onnx.save(onnx.parser.parse_model(text), "net.onnx")
    cli("model", "net.onnx", "-o", "m.json", code=2)
    right, openvino = jido.load("m.json").results
    assert (right.status, openvino.status, openvino.timing) == ("ok", "incorrect", None)


def test_gguf_files_are_held_against_the_most_precise_on_the_users_text(cli, folder):
    needs("llama-perplexity")
    for kind in ("Q4_0", "F16", "Q8_0"):
        write_gguf(folder / f"{kind}.gguf", quantization=kind, reads_text=True)
    (folder / "t.txt").write_text("A wrong number is worse than a missing one.\r\n" * 12)
    files = ("Q4_0.gguf", "F16.gguf", "Q8_0.gguf")
    # Its first run on each file loses the end of its log, as any may on a busy core.
    real = shutil.which("llama-perplexity")
    (folder / "llama-perplexity").write_text(
        f'#!/bin/sh\nmkdir "$2.ran" && exec echo cut short\nexec "{real}" "$@"\n'
    )
    (folder / "llama-perplexity").chmod(0o755)
    path = {"PATH": f"{folder}{os.pathsep}{os.environ['PATH']}"}
    done = cli("model", *files, "--quality=t.txt", "--prompt-tokens=8", *BRIEF, env=path)
    assert len(list(folder.glob("*.ran"))) == 3
    q4, base, q8 = (c.quality for c in jido.load("m.json").results if c.op == "generate")
    assert {each.against for each in (q4, base, q8)} == {"F16"}
    assert base.kl_divergence is None
    assert "unchecked" not in done.stdout
    assert 0 <= q8.kl_divergence < q4.kl_divergence
    assert q8.perplexity == pytest.approx(base.perplexity, rel=0.02)
    assert "KL and top-1 are against F16" in " ".join(done.stdout.split())
    advice = json.loads(cli("recommend", "m.json", "--model=Q4_0.gguf", "--json").stdout)
    assert "on your text" in advice["model"]["choice"]["quality"]
    assert advice["model"]["choice"]["kl_divergence"] == q4.kl_divergence


def test_tensorrt_takes_an_onnx_file(cli, on_gpu):
    write_onnx("net.onnx")
    cli("model", "net.onnx", "--dim=frames=5", "--repeats=4", "-o", "m.json", env=on_gpu())
    cases = {case.backend: case for case in jido.load("m.json").results}
    assert (list(cases), cases["tensorrt"].device) == (["tensorrt"], "cuda:0")
    assert cases["tensorrt"].error.relative < 1e-5


def test_tensorrt_leaves_external_weights_in_their_file_and_sees_them_change(cli, on_gpu, folder):
    write_onnx("net.onnx")
    onnx.save(onnx.load("net.onnx"), "net.onnx", save_as_external_data=True, location="weights")
    weights = (folder / "weights").read_bytes()
    for content in (weights, weights[4:] + weights[:4]):
        (folder / "weights").write_bytes(content)
        env = on_gpu(message_bytes=len(weights))
        cli("model", "net.onnx", "--dim=frames=5", *BRIEF[1:], env=env)
        (case,) = jido.load("m.json").results
        assert (case.backend, case.error.relative < 1e-5) == ("tensorrt", True)


@pytest.mark.slow
@pytest.mark.parametrize("command", [("model", "--repeats=40"), ("tune", "--batch=1")])
def test_a_gpu_that_slows_down_for_heat_is_noticed(cli, on_gpu, command):
    write_onnx("net.onnx")
    done = cli(*command, "net.onnx", "--dim=frames=5", "-o", "m.json", env=on_gpu(reasons=0x20))
    (case,) = jido.load("m.json").results
    assert "slowed down for heat" in next(x.message for x in case.warnings if x.code == "contended")
    assert "contended" in done.stdout


@pytest.mark.slow
def test_nothing_is_exported_for_an_engine_that_cannot_use_the_gpu(cli, on_gpu, folder):
    model = DATA / "stale/bench/net.py"
    done = cli("model", model, "--backend=onnxruntime", env=on_gpu(), code=1)
    assert "this build has no provider for cuda" in " ".join(done.stderr.split())
    assert not list(folder.rglob("*.onnx"))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
        (b"", "is not a GGUF file"),
        (b"<html>", "cannot read bad.onnx"),
    ],
)
def test_a_bad_file_names_the_cause(cli, folder, content, cause):
    (folder / "bad.onnx").write_bytes(content)
    assert cause in cli("model", "bad.onnx", code=1 if b"html" in content else 2).stderr


def test_unnamed_batches_move_together_and_token_inputs_are_legal():
    inputs = [
        {"name": name, "dtype": "int64", "shape": [f"{name}.0", "sequence_length"]}
        for name in ("input_ids", "attention_mask", "token_type_ids")
    ]
    sets = dimension_sets("m", inputs, ModelSettings(models=[], batch=[1, 8]))
    assert [set(each.values()) for each in sets] == [{1, 128}, {8, 128}]
    ids, mask, types = feeds.draw(inputs, sets[1]).values()
    assert (ids.shape, ids.max() < 100, mask.all(), types.any()) == ((8, 128), True, True, False)
    with pytest.raises(UsageError, match="elements"):
        dimension_sets("m", inputs, ModelSettings(models=[], dims={"sequence_length": [1 << 30]}))
