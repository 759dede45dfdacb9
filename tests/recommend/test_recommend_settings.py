"""What `jido recommend` writes, fed to the real engines."""

import json
import os
import re
import runpy
import shlex
import subprocess
import sys

import numpy as np
import pytest

import jido
from jido.config.options import make_settings
from jido.config.problems import make_tasks
from jido.model_sizes.geometry import read_gguf
from jido.recommend import files
from tests.support.advised import LLAMA_8B, ask, config, h100, laptop, mac, mi300x, option
from tests.support.machines import install_tool
from tests.support.tiny_models import write_gguf

needs_llama_cpp = pytest.mark.usefixtures("llama_cpp")


@pytest.fixture
def written(cli):
    return json.loads(cli("recommend", "--device=cpu", "--write=out", "--json").stdout)


@pytest.fixture
def product(folder):
    onnx = pytest.importorskip("onnx")
    weight = onnx.numpy_helper.from_array(np.full((8, 8), 0.5, np.float32), "w")
    x, y = (onnx.helper.make_tensor_value_info(n, onnx.TensorProto.FLOAT, [2, 8]) for n in "xy")
    node = onnx.helper.make_node("MatMul", ["x", "w"], ["y"])
    graph = onnx.helper.make_graph([node], "product", [x], [y], [weight])
    opsets = [onnx.helper.make_opsetid("", 17)]
    onnx.save(onnx.helper.make_model(graph, opset_imports=opsets, ir_version=8), "m.onnx")
    return "m.onnx"


def test_onnx_runtime_takes_its_settings(written, product):
    pytest.importorskip("onnxruntime")
    session = runpy.run_path("out/onnxruntime_settings.py")["session"](product)
    assert session.get_session_options().intra_op_num_threads == int(written["threads"]["value"])
    assert (session.run(None, {"x": np.ones((2, 8), np.float32)})[0] == 4).all()


@pytest.mark.filterwarnings("ignore:Specified provider")
def test_onnx_runtime_may_not_fall_back_in_silence(folder, product):
    if "CUDAExecutionProvider" in pytest.importorskip("onnxruntime").get_available_providers():
        pytest.skip("needs a build without CUDA")
    files.write(ask(h100(folder)).settings, folder / "out")
    with pytest.raises(RuntimeError, match="CUDAExecutionProvider did not load"):
        runpy.run_path("out/onnxruntime_settings.py")["session"](product)


def test_openvino_computes_in_the_recommended_dtype(written, product):
    pytest.importorskip("openvino")
    compiled = runpy.run_path("out/openvino_settings.py")["compile_model"](product)
    precision = compiled.get_property("INFERENCE_PRECISION_HINT").get_type_name()
    assert precision == written["dtype"]["value"].replace("fp", "f")
    assert (compiled(np.ones((2, 8), np.float32))[0] == 4).all()


@pytest.mark.slow
def test_pytorch_takes_its_settings_and_variables(written):
    pytest.importorskip("torch")
    code = (
        "import os, torch, pytorch_settings as s; s.configure();"
        "y = s.prepare(torch.nn.Linear(4, 4))(torch.ones(4, dtype=s.DTYPE));"
        "print(y.dtype, torch.get_num_threads(), os.environ['OMP_NUM_THREADS'])"
    )
    script = f"cd out && . ./env.sh && {shlex.join([sys.executable, '-c', code])}"
    printed = subprocess.run(["sh", "-c", script], capture_output=True, text=True, check=True)
    dtype, threads = written["settings"]["pytorch"]["dtype"], written["threads"]["value"]
    assert printed.stdout.split() == [f"torch.{dtype}", threads, threads]


@pytest.mark.slow
def test_the_suite_runs_and_feeds_the_next_recommendation(cli, written):
    flags = ["--backend=numpy", "--dtype=fp32", "--warmup=0", "--iterations=1", "--processes=1"]
    cli("run", "--suite=out/suite.toml", *flags, "--quiet")
    answer = json.loads(cli("recommend", "--device=cpu", "--json").stdout)
    assert {pick["op"] for pick in answer["kernels"]} == {"matmul", "attention", "conv2d", "mlp"}


def test_suites_grow_with_the_machine(folder):
    def largest(machine):
        files.write(ask(machine(folder), model="8B").settings, folder / "out")
        tasks = make_tasks(make_settings({"suite": folder / "out/suite.toml"}), 1)
        return max(task.problem.flops for task in tasks)

    assert largest(laptop) <= largest(mac) < largest(h100) == largest(mi300x)


def serve_until_ready(script, *more):
    """The server's log. It listens on a socket file, so on no port."""
    command = [script, *more, "--host", "s.sock", "--verbose"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, text=True, errors="replace", **pipes) as server:
        lines = []
        try:
            for line in server.stdout:
                lines.append(line)
                if "listening on" in line:
                    return "".join(lines)
        finally:
            server.kill()
    raise AssertionError("".join(lines[-20:]))


@needs_llama_cpp
@pytest.mark.parametrize("kv_bits", [16, 8])
@pytest.mark.slow
def test_llama_server_takes_its_arguments_and_makes_the_cache_that_was_counted(
    cli, folder, kv_bits
):
    model = write_gguf(folder / "it's $(touch x) -m.gguf", layers=4)
    sizes = ["--context=1000", "--batch=3", f"--kv-bits={kv_bits}", "--device=cpu"]
    answer = json.loads(cli("recommend", "--model", model, *sizes, "--write=out", "--json").stdout)
    log = serve_until_ready("out/llama-server.sh")
    cache_mib = float(re.findall(r"KV buffer size = +([\d.]+) MiB", log)[-1])
    assert answer["model"]["choice"]["kv_cache_bytes"] / 2**20 == pytest.approx(cache_mib, abs=0.01)
    assert re.search(r"n_ctx_seq += 1024", log)
    assert not (folder / "x").exists()


@needs_llama_cpp
def test_llama_cpp_parses_the_arguments_of_an_offloaded_mixture(folder):
    answer = ask(h100(folder), model="30B-A3B", memory="8GiB", context=256)
    assert "--n-cpu-moe" in answer.settings.llama_cpp.arguments
    files.write(answer.settings, folder / "out")
    model = write_gguf(folder / "MODEL-Q4_K_M.gguf")
    assert "model loaded" in serve_until_ready("out/llama-server.sh", model)
    checked = subprocess.run(
        ["sh", "-c", answer.model.check], capture_output=True, text=True, check=True
    )
    assert re.search(r"\| +223 \| +32 \| +1 \|", checked.stdout)


@pytest.mark.slow
@needs_llama_cpp
def test_the_check_turns_an_estimate_into_a_measurement(cli, folder):
    question = [
        "recommend",
        "--model",
        write_gguf(folder / "m.gguf"),
        "--context=64",
        "--device=cpu",
    ]
    before = json.loads(cli(*question, "--json").stdout)["model"]
    cli(*shlex.split(before["check"])[1:], "--repeats=2", "--quiet")
    after = json.loads(cli(*question, "--json").stdout)["model"]["choice"]
    assert (before["choice"]["speed"]["basis"], after["speed"]["basis"]) == ("estimate", "measured")
    assert "(measured [1])" in " ".join(cli(*question).stdout.split())


@pytest.mark.slow
@needs_llama_cpp
@pytest.mark.parametrize(("width", "inner"), [(256, 768), (320, 960), (256, 928), (320, 1024)])
def test_sizes_are_those_that_llama_quantize_makes(folder, width, inner):
    source = write_gguf(
        folder / "m.gguf", 16, width, width // 64, 1, quantization="F16", inner=inner
    )
    answer = ask(laptop(folder), model=source)
    for name in ("Q8_0", "Q6_K", "Q5_K_M", "Q4_K_M", "Q3_K_M", "Q2_K"):
        subprocess.run(
            ["llama-quantize", source, "q.gguf", name, "1"], check=True, capture_output=True
        )
        made = read_gguf(folder / "q.gguf")
        assert made.quantization == name
        assert option(answer, "llama.cpp", name).weights_bytes == pytest.approx(
            made.tensor_bytes, rel=0.06
        )


def test_vllm_gets_the_model_as_one_word_and_listens_on_loopback(folder):
    weights = folder / "a b;$HOME"
    weights.mkdir()
    files.write(ask(h100(folder), model=config(weights, LLAMA_8B).parent).settings, folder / "out")
    install_tool(folder, "vllm", 'printf "%s\\n" "$@"')
    printed = subprocess.check_output(
        "out/vllm.sh", env={**os.environ, "PATH": str(folder)}, text=True
    )
    words = printed.splitlines()
    assert words[:4] + words[-2:] == [
        "serve",
        str(weights),
        "--dtype",
        "bfloat16",
        "--host",
        "127.0.0.1",
    ]


@pytest.mark.slow
def test_only_jidos_own_files_are_replaced_or_removed(cli, folder):
    cli("recommend", "--replay", h100(folder), "--write=out")
    cli("recommend", "--replay", mac(folder), "--write=out")
    assert not (folder / "out/vllm.sh").exists()
    (folder / "out/env.sh").write_text("mine")
    assert "env.sh is not jido's" in cli("recommend", "--write=out", code=1).stderr
    assert (folder / "out/env.sh").read_text() == "mine"


@pytest.mark.slow
def test_an_edited_file_is_neither_replaced_nor_removed(cli, folder):
    on_gpu = ("recommend", "--replay", h100(folder), "--write=out")
    cli(*on_gpu)
    script = folder / "out/vllm.sh"
    script.write_text(edited := script.read_text().replace("vllm serve", "nice vllm serve"))
    assert "vllm.sh is not jido's" in cli(*on_gpu, code=1).stderr
    cli("recommend", "--replay", mac(folder), "--write=out")
    assert script.read_text() == edited


def test_a_file_without_a_seal_is_replaced_if_nothing_is_lost(folder):
    settings = ask(h100(folder)).settings
    (folder / "vllm.sh").write_text(files.contents(settings)["vllm.sh"])
    assert "vllm.sh" in files.write(settings, folder)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        ("--model missing.gguf", 2, "is no file, name or size"),
        ("--model 8x7B", 2, "30B-A3B"),
        ("--model 3B-A8B", 2, "no more active than in all"),
        ("--model .", 2, "config.json"),
        ("--model 8B --context 0", 2, "--context must be"),
        ("--model 8B --memory 24", 2, "such as 24GiB"),
        ("--model 8B --kv-bits 9", 2, "8 or 16"),
        ("--batch 4", 2, "--batch needs --model"),
        ("--shape 1x2", 2, "bad shape"),
        ("--device cuda:63", 1, "The usable devices are"),
        ("missing.json", 1, "missing.json"),
        (".", 2, "holds no result"),
    ],
)
def test_bad_questions(cli, arguments, code, message):
    error = cli("recommend", *arguments.split(), code=code).stderr
    assert message in error
    assert len(error.splitlines()) <= 2


def test_a_context_beyond_the_models_is_refused(folder):
    with pytest.raises(ValueError, match="holds only 4,096 tokens"):
        ask(jido.scan(), model=write_gguf(folder / "m.gguf"), context="8k")
