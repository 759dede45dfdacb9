"""Text generation in each of PyTorch's modes, on the real transformers and the stand-in GPU."""

import json
import os
import subprocess
import sys

import pytest

import jido

pytestmark = pytest.mark.slow

BRIEF = ("--prompt-tokens=12", "--new-tokens=8", "--repeats=4", "--backend=pytorch", "-o", "m.json")
SIZES = {
    "vocab_size": 96,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "initializer_range": 0.1,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
WINDOW = {"sliding_window": 14, "layer_types": ["sliding_attention", "full_attention"]}
ARCHITECTURES = {
    "llama": {},
    "gpt2": {"n_positions": 21},
    "gemma3_text": {**WINDOW, "head_dim": 16},
    "mistral": {"sliding_window": 6},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "mixtral": {"num_local_experts": 4},
    "mamba": {},
}
# One worker takes every model's variants, as in a search.
PROBE = """
import json, sys
from jido.wire import Message
from jido.worker.failures import failure_reply
from jido.worker.model_server import ModelServer

def probe(path, variants):
    server, target = ModelServer(), {"device": "cuda", "threads": 1, "native_dtypes": None}
    target["mode"] = "eager"
    order = {"file": {"path": path, "format": "transformers"}, "dtype": "", "shared": True}
    order["target"] = target
    server.open(Message("open", {"engine": ".torch_generation", "order": order}))
    found = {}
    for dtype, mode, batch in variants:
        key, variant = f"{dtype} {mode} {batch}", {"path": "", "threads": 1}
        variant.update(dtype=dtype, mode=mode)
        feeds = {"shape": (batch, 12), "below": 96}
        try:
            server.prompt(Message("", {"key": key, "variant": variant, "feeds": feeds, "steps": 8}))
        except Exception as error:
            found[key] = failure_reply(error, None).fields
    for key in server.decoders:
        request = Message("", {"key": key})
        found[key] = {**server.check_logits(request).fields, **server.likeliest(request).fields}
    return found

print(json.dumps({path: probe(path, json.loads(sys.argv[1])) for path in sys.argv[2:]}))
"""
# Each step writes its keys and values to a copy, so later ones never see them.
STALE = """
import transformers
update = transformers.StaticLayer.update

def stale(layer, keys, values, *rest, **more):
    if keys.shape[-2] > 1:
        return update(layer, keys, values, *rest, **more)
    before = layer.keys.clone(), layer.values.clone()
    found = [each.clone() for each in update(layer, keys, values, *rest, **more)]
    layer.keys.copy_(before[0]), layer.values.copy_(before[1])
    return found

transformers.StaticLayer.update = stale
"""
IN_PYTHON = """
import transformers
update = transformers.StaticLayer.update

def counting(layer, *given, **more):
    layer.position = getattr(layer, "position", 0) + 1
    return update(layer, *given, **more)

transformers.StaticLayer.update = counting
"""


def write_model(folder, kind, planted=None):
    """`planted` is code that runs in the worker as the model loads."""
    import transformers

    transformers.set_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES, **ARCHITECTURES[kind])
    model = transformers.AutoModelForCausalLM.from_config(config)
    if planted:
        config.auto_map = {"AutoModelForCausalLM": "own.Own"}
    model.save_pretrained(folder / kind)
    if planted:
        own = f"{planted}\nclass Own(transformers.{type(model).__name__}):\n    pass\n"
        (folder / kind / "own.py").write_text(own)
    return kind


def probed(env, variants, *models):
    command = [sys.executable, "-c", PROBE, json.dumps(variants), *models]
    done = subprocess.run(command, env={**os.environ, **env}, capture_output=True, check=False)
    assert done.returncode == 0, done.stderr.decode()
    return json.loads(done.stdout.splitlines()[-1])


def steps_of(path="m.json"):
    return {case.label: case for case in jido.load(path).results if case.op == "generate"}


def test_a_graph_of_any_architecture_is_right_or_unsupported(on_gpu, folder):
    variants = [("fp32", "eager", 3), ("fp32", "graph", 3), ("bf16", "graph", 1)]
    models = [write_model(folder, kind) for kind in ARCHITECTURES]
    found = probed(on_gpu(frameworks=True), variants, *models)
    refused = {}
    for kind, (eager, graph, narrow) in (
        (k, [x[" ".join(map(str, v))] for v in variants]) for k, x in found.items()
    ):
        assert eager["loss"]["relative"] < 1e-4, kind
        if graph.get("status") == "unsupported":
            refused[kind] = graph["reason"]
            continue
        assert graph["loss"]["relative"] < 1e-4, kind
        # Equal only if each chosen token was the next step's input.
        assert graph["likeliest"] == eager["likeliest"], kind
        assert 1e-4 < narrow["loss"]["relative"] < 3 * narrow["usual"], kind
    assert not refused


def test_each_mode_is_checked_and_ranked_against_eager(cli, on_gpu, folder):
    done = cli("model", write_model(folder, "llama"), *BRIEF, env=on_gpu(frameworks=True))
    cases = steps_of()
    assert list(cases) == ["pytorch", "pytorch:graph", "pytorch:compiled+graph"]
    eager, *others = cases.values()
    sizes = "prompt_tokens=12,batch=1,new_tokens=8"
    assert (eager.case_id, eager.mode) == (f"generate.v1/llama/{sizes}/bf16/pytorch/cuda:0", None)
    for case in cases.values():
        assert (case.status, case.dtype) == ("ok", "bf16"), case.reason
        assert 1e-4 < case.error.relative < 0.05
        assert "unchecked" not in [each.code for each in case.warnings]
    assert [case.speedup.baseline for case in others] == ["pytorch", "pytorch"]
    for word in ("pytorch:compiled+graph", "speed-up", "error", "of limit"):
        assert word in done.stdout
    compared = jido.compare("m.json", "m.json").cases
    assert len({each.case_id for each in compared}) == len(compared) == 6


@pytest.mark.parametrize(
    ("planted", "status", "cause"),
    [(STALE, "incorrect", "given eager's own"), (IN_PYTHON, "unsupported", "changes position")],
    ids=["stale", "position in Python"],
)
def test_a_faulty_cache_gets_no_time(cli, on_gpu, folder, planted, status, cause):
    env = {**on_gpu(frameworks=True), "HF_MODULES_CACHE": str(folder / "modules")}
    options = ("--mode=eager,graph", "--trust-remote-code", *BRIEF)
    code = 2 if status == "incorrect" else 0
    cli("model", write_model(folder, "llama", planted), *options, env=env, code=code)
    eager, graph = steps_of().values()
    assert (eager.status, graph.status, graph.timing) == ("ok", status, None)
    assert cause in graph.reason
