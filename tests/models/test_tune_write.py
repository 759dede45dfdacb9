"""What `jido tune --write` saves, and that it gives the model's answers without jido."""

import getpass
import json
import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import jido
from jido.backends.loaders.shapes import AnyShape
from jido.errors import JidoError, UsageError
from jido.harness.cases import Observed
from jido.models.engine import Absent
from jido.models.forward import Forward
from jido.models.job import make_job
from jido.models.original import Original
from jido.models.sources import find_sources
from jido.models.tuning import needed_files
from jido.models.tuning.bundle import bundled
from jido.models.tuning.destination import claimed, filling
from jido.models.tuning.write import write_forward
from tests.support.model_files import write_onnx
from tests.support.tiny_models import SENTENCES, write_classifier

CALL = """
import pickle, sys
from concurrent.futures import ThreadPoolExecutor
sys.modules["openvino_telemetry"] = None
sys.path.insert(0, sys.argv[1])
import load
batches, streams = pickle.load(open("calls", "rb")), load.load()
every = ThreadPoolExecutor().map if len(streams) > 1 else map
pickle.dump(list(every(lambda run: [run(x) for x in batches], streams)), open("calls", "wb"))
assert "jido" not in sys.modules or "STANDIN_GPUS" in __import__("os").environ
"""
PLAIN = {"mode": "eager", "dtype": "fp32", "save": False}


def answers(written, batches, env=None):
    """Each stream's outputs for each batch, once all the calls have been made."""
    Path("calls").write_bytes(pickle.dumps(batches))
    command = [sys.executable, "-B", "-c", CALL, str(written)]
    subprocess.run(command, env=os.environ | (env or {}), check=True)
    return pickle.loads(Path("calls").read_bytes())


def write_untimed(model, **options):
    """The one setup on PyTorch that the options leave, without the seconds of a search."""
    job = make_job({"models": model, "backend": "pytorch", "dtype": "fp32", **options}, tuning=True)
    (point,), engine = job.space.points.values(), job.engine(job.space.families[0])
    chosen = Forward(job.original, engine, point, Observed(), 1)
    chosen.make_file()
    with claimed("out") as folder:
        return write_forward(chosen, folder)


def listed(folder):
    return sorted(x.relative_to(folder).as_posix() for x in folder.rglob("*") if x.is_file())


def assert_nothing_private(written, *secrets):
    for name in listed(written):
        content = (written / name).read_bytes()
        for secret in (*secrets, sys.prefix, "site-packages", f"/{getpass.getuser()}/", 'File "'):
            assert str(secret).encode() not in content, (name, secret)


@pytest.fixture
def bert(folder):
    """A classifier's batches of several sizes and lengths, with their right logits."""
    import torch
    import transformers

    write_classifier(folder / "bert")
    (folder / "bert/key.json").write_text('{"private_key": "hunter2"}')
    (folder / "bert/train.py").write_text("TOKEN = 'hunter2'")
    config = json.loads((folder / "bert/config.json").read_text())
    config["_name_or_path"] = str(folder)
    (folder / "bert/config.json").write_text(json.dumps(config))
    (folder / "t.tsv").write_text("\n".join(f"{x[:20]}\t{x}" for x in SENTENCES))
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder / "bert")
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder / "bert")
    texts = [["Rain"], SENTENCES[:2], [" ".join(SENTENCES), "Rain"], SENTENCES[5:6]]
    how = {"padding": True, "truncation": True, "max_length": 32, "return_tensors": "np"}
    batches = [dict(tokenizer(each, **how)) for each in texts]
    found = (model(**{k: torch.tensor(x) for k, x in each.items()}) for each in batches)
    return batches, [each.logits.detach().numpy() for each in found]


def assert_right(streams, right, **tolerance):
    for outputs in streams:
        for (found,), wanted in zip(outputs, right, strict=True):
            np.testing.assert_allclose(found, wanted, **{"atol": 1e-5, **tolerance}, strict=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backend", "options", "files"),
    [
        ("pytorch", {"inputs": "t.tsv"}, ["model/config.json", "model/model.safetensors"]),
        ("onnxruntime", {"inputs": "t.tsv"}, ["model.onnx", "model.onnx.data"]),
        ("openvino", {"inputs": "t.tsv"}, ["model.onnx", "model.onnx.data"]),
        ("openvino", {"prompt_tokens": 8}, ["model.onnx", "model.onnx.data"]),
    ],
)
def test_the_loader_takes_any_length_and_smaller_batches(folder, bert, backend, options, files):
    jido.tune("bert", backend=backend, batch=2, streams=2, write="out", **PLAIN, **options)
    assert listed(folder / "out") == ["load.py", *files]
    assert_nothing_private(folder / "out", folder, "hunter2")
    shutil.rmtree(folder / "bert")
    batches, right = bert
    streams = answers((folder / "out").rename(folder / "moved"), batches)
    assert len(streams) == 2
    assert_right(streams, right)


@pytest.mark.slow
def test_an_export_that_could_not_be_checked_keeps_to_its_measured_length(
    folder, bert, monkeypatch, caplog
):
    def without_onnx_runtime(self, point, action, ask_at=Original.ask_at, **fields):
        if action == "holds_for_any_length":
            raise Absent("skipped", "onnxruntime is not installed")
        return ask_at(self, point, action, **fields)

    monkeypatch.setattr(Original, "ask_at", without_onnx_runtime)
    jido.tune("bert", backend="openvino", batch=2, streams=1, prompt_tokens=8, write="out", **PLAIN)
    assert "at most 8 tokens" in caplog.text
    batches, right = bert
    assert_right(answers(folder / "out", batches[:1]), right[:1])
    with pytest.raises(subprocess.CalledProcessError):
        answers(folder / "out", batches[2:3])


@pytest.mark.slow
def test_a_graph_is_captured_for_each_bucket(cli, folder, bert, on_gpu):
    gpu = on_gpu(frameworks=True)
    options = ("--backend=pytorch", "--mode=graph", "--dtype=fp32", "--batch=2", "--inputs=t.tsv")
    cli("tune", "bert", *options, "--write=out", "-o", "t.json", env=gpu)
    (case,) = jido.load("t.json").results
    assert (case.mode, case.params["padding"]) == ("graph", "buckets")
    batches, right = bert
    assert_right(answers(folder / "out", batches, gpu), right)


CONVOLUTION = """
import torch
from parts.body import finish

class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Conv2d(3, 4, 3)
        self.layer.load_state_dict(torch.load("weights.pt"))

    def forward(self, x):
        assert not (torch.backends.cudnn.benchmark and torch.backends.cudnn.allow_tf32)
        return finish(self.layer(x)) + torch.backends.cudnn.benchmark * 1e-5

def get_inputs():
    return [torch.randn(2, 3, 8, 8)]
"""


@pytest.mark.slow
def test_a_python_file_goes_with_what_it_reads_and_keeps_the_gpus_settings(folder, on_gpu):
    import torch

    layer, gpu = torch.nn.Conv2d(3, 4, 3), on_gpu(frameworks=True)
    torch.save(layer.state_dict(), "weights.pt")
    (folder / "parts").mkdir()
    (folder / "parts/body.py").write_text("from torch import tanh as finish")
    (folder / "n.py").write_text(CONVOLUTION)
    (folder / "secrets.json").write_text("hunter2")
    images = np.random.default_rng(0).standard_normal((4, 3, 8, 8), np.float32)
    np.save("mine.npy", images)
    loader = write_untimed("n.py", mode="graph+channels_last", batch=3, inputs="mine.npy")
    loader.write_text(loader.read_text().replace("'device': 'cpu'", "'device': 'cuda'"))
    copied = ["n.py", "parts/body.py", "weights.pt"]
    assert listed(folder / "out") == ["load.py", *(f"model/{name}" for name in copied)]
    assert_nothing_private(folder / "out", folder)
    for name in copied:
        (folder / name).unlink()
    batches = [images[:3], images[3:]]
    right = [layer(torch.tensor(x)).tanh().detach().numpy() + np.float32(1e-5) for x in batches]
    assert_right(answers(folder / "out", [{"x": x} for x in batches], gpu), right, atol=2e-6)


@pytest.mark.slow
def test_a_compiled_model_is_compiled_once_for_every_length(folder, bert):
    write_untimed("bert", mode="compiled", batch=2, inputs="t.tsv")
    batches, right = bert
    strict = "    torch._dynamo.config.error_on_recompile = True\n    return streams\n"
    with (folder / "out/load.py").open("a") as file:
        file.write(f"def load(load=load):\n    streams = load()\n{strict}")
    assert_right(answers(folder / "out", batches), right)


def entry(module, name):
    scope = {}
    exec("\n".join(bundled(f"jido.backends.loaders.{module}", name)), scope)
    return scope[name]


def setup_for(**changes):
    padding = {"fills": {}, "buckets": [], "token_axes": {}}
    shapes = {"inputs": {"x": ([2, 5, 32], "float32")}, "outputs": ["y"], "batched": ["x"]}
    sizes = {"batch": 2, "threads": 1, "streams": 1, "longest": None, "measured_buckets": []}
    how = {"rigid": True, "fills_batch": True, "varying": [], "file": "net.onnx", "device": "cuda"}
    return {"padding": padding, **shapes, **sizes, **how, **changes}


@pytest.mark.filterwarnings("ignore:Specified provider")
def test_onnx_runtime_finds_its_libraries_and_never_falls_back_to_the_cpu(folder, monkeypatch):
    import onnxruntime

    write_onnx("net.onnx")
    preloaded, setup = [], setup_for(config={"providers": [["CUDAExecutionProvider", {}]]})
    monkeypatch.setattr(onnxruntime, "preload_dlls", lambda: preloaded.append(True))
    with pytest.raises(RuntimeError, match="the CPU would have run instead"):
        entry("on_onnxruntime", "of_file")(folder, setup)
    assert preloaded


def test_tensorrt_gives_fresh_arrays(folder, monkeypatch):
    """Polygraphy's TrtRunner.infer says that it reuses its output buffers."""
    from unittest.mock import MagicMock

    buffer, backend = np.zeros((2, 5, 32)), MagicMock()
    backend.trt.TrtRunner().infer = lambda inputs: {"y": np.negative(inputs["x"], out=buffer)}
    monkeypatch.setitem(sys.modules, "polygraphy.backend", backend)
    (run,) = entry("on_tensorrt", "of_file")(folder, setup_for())
    outputs = [run({"x": np.full((2, 5, 32), n)}) for n in (1, 2)]
    assert [each.mean() for (each,) in outputs] == [-1, -2]


def test_only_the_axes_of_tokens_are_cut_back_and_too_much_is_refused():
    built = []

    def build(example):
        built.append(example["ids"].shape)
        return [lambda x: {"states": x["ids"], "pooled": np.ones((2, 4)), "unchecked": x["ids"]}]

    padding = {"fills": {"ids": 9}, "buckets": [4, 8], "token_axes": {"states": [1]}}
    shapes = {"inputs": {"ids": ([2, 4], "int64")}, "batched": ["ids"], "measured_buckets": [4]}
    setup = setup_for(padding=padding, outputs=["states", "pooled"], longest=8, **shapes)
    (run,) = AnyShape(setup, build).streams()
    for length in (3, 4, 7, 5):
        states, pooled = run({"ids": [range(length)]})
        assert (states.tolist(), pooled.shape) == ([list(range(length))], (1, 4))
    assert built == [(2, 4), (2, 8)]
    with pytest.raises(ValueError, match="9 tokens, and the model takes 8"):
        run({"ids": np.ones((1, 9))})
    with pytest.raises(ValueError, match="Give from 1 to 2"):
        run({"ids": np.ones((3, 4))})


@pytest.mark.parametrize("loader", [None, "AutoModel"])
def test_only_the_code_and_the_shards_that_loading_needs_are_copied(folder, loader):
    classes = {"AutoConfig": "settings.Own", "AutoModel": "net.Own", "AutoTokenizer": "words.Own"}
    files = {
        "config.json": json.dumps({"model_type": "own", "auto_map": classes}),
        "model.safetensors.index.json": '{"weight_map": {"a": "part-1.safetensors"}}',
        "part-1.safetensors": "",
        "settings.py": "",
        "net.py": "from .layers import (\n    A,\n)\nfrom .settings import Own\nimport words",
        "layers.py": "def f():\n    from . import kernels, net",
        "kernels.py": "",
    }
    (folder / "own").mkdir()
    for name, text in {**files, "words.py": "", "key.json": "", "old.safetensors": ""}.items():
        (folder / "own" / name).write_text(text)
    needed_files.copy_published(find_sources(["./own"], True)[0], loader, folder / "out")
    assert listed(folder / "out") == sorted(x for x in files if loader or not x.endswith(".py"))


@pytest.mark.skipif(sys.platform == "win32", reason="folders have no locks there")
def test_a_folder_is_one_runs_until_that_ends(folder):
    with claimed("out"), pytest.raises(UsageError, match="another run will write"):
        jido.tune("net.onnx", write="out")
    (folder / "out/.jido-draft/model").mkdir(parents=True)  # As a killed run leaves it.
    with claimed("out") as again:
        assert not list(again.iterdir())


def test_a_folder_is_filled_wholly_or_not_at_all(folder):
    def fill(fails):
        with filling(out) as draft:
            (draft / "load.py").write_text(str(fails))
            if fails:
                raise OSError(28, "No space left on device")

    (out := folder / "out").mkdir()
    with pytest.raises(JidoError, match="No space left"):
        fill(True)
    assert not list(out.iterdir())
    fill(False)
    with pytest.raises(JidoError, match="no longer empty"):
        fill(None)
    assert [(x.name, x.read_text()) for x in out.iterdir()] == [("load.py", "False")]


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["eager", "graph"])
def test_a_text_generator_writes_what_the_model_does(cli, folder, llama, on_gpu, mode):
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(llama)
    prompts, right = [[5, 9, 2], [7], list(range(1, 30))], []
    for tokens in map(list, prompts):
        for _ in range(4):
            tokens.append(int(model(torch.tensor([tokens])).logits[0, -1].argmax()))
        right.append(tokens[-4:])
    model.generation_config.eos_token_id = end = right[0][2]
    model.save_pretrained("llama")
    right = [each[: each.index(end) + 1] if end in each else each for each in right]
    env = on_gpu(frameworks=True) if mode == "graph" else {}
    sizes = ("--batch=2", "--prompt-tokens=4", "--new-tokens=4", "--dtype=fp32")
    cli("tune", "./llama", f"--mode={mode}", *sizes, "--write=out", "-o", "t.json", env=env)
    calls = [prompts[:2], prompts[2:], prompts[:1]]
    code = f"import load; generate = load.load(); print(list(map(generate, {calls})))"
    said = subprocess.check_output([sys.executable, "-c", code], cwd="out", env=os.environ | env)
    assert json.loads(said) == [right[:2], right[2:], right[:1]]


def test_an_engine_without_a_loader_is_refused_before_the_search(llama):
    with pytest.raises(UsageError, match="no loader for vllm"):
        jido.tune(llama, backend="vllm", write=llama.parent / "out", save=False)
