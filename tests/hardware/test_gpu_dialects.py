"""What only a GPU would be given, checked on the CPU's kernels."""

import os
import runpy
import subprocess
import sys
import weakref
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime
import pynvml
import pytest
import torch

from jido.backends import pytorch, torch_device
from jido.backends.adapter import Accelerator, Declined, NoDevice, Target
from jido.backends.onnx_graphs import make_model
from jido.backends.onnxruntime import _require_tensorrt
from jido.dtypes import native_on_gpu
from jido.ops import OPERATIONS, Problem, formulated
from jido.ops.check import judge
from jido.ops.draw import draw_trial
from jido.ops.lookup import fields_of
from jido.ops.programs import arranged
from jido.wire import Message
from jido.worker.kernels import KernelServer
from jido.worker.loaded import LoadedCase
from jido.worker.reference import ReferenceServer
from tests.support.rigs import H100, ROOT

FLOAT = onnx.TensorProto.FLOAT


def activations_of(trial):
    pairs = zip(trial.problem.operands, trial.operands, strict=True)
    return [values for operand, values in pairs if not operand.constant]


@pytest.mark.parametrize("dialect", ["tensorrt", "cuda"])
@pytest.mark.parametrize(
    ("op", "shape", "params"),
    [
        ("matmul", (5, 7, 3), {"batch": 2}),
        ("attention", (2, 4, 9, 8), {}),
        ("attention", (2, 4, 9, 8), {"causal": True}),
        ("attention", (1, 4, 9, 8), {"causal": True, "queries": 3, "kv_heads": 2}),
        ("conv2d", (1, 3, 9, 8, 4, 2), {"stride": 2}),
        ("conv2d", (1, 4, 9, 8, 6, 3), {"groups": 2, "dilation": 2, "padding": 1}),
        ("mlp", (5, 24, 40, 17), {}),
        ("rmsnorm", (5, 24), {}),
        ("rope", (2, 3, 5, 8), {}),
    ],
)
def test_onnx_graphs_for_accelerators_are_right(dialect, op, shape, params):
    trial = draw_trial(Problem(OPERATIONS[op], shape, "fp32", params))
    target = Target("cuda", 1, None, "compiled", provider=dialect)
    model, graph = make_model(trial.problem, trial.operands, target)
    session = onnxruntime.InferenceSession(model.SerializeToString())
    given = dict(zip((each.name for each in trial.problem.operands), trial.operands, strict=True))
    feeds = {
        node.name: arranged(given[node.name], graph.layouts.get(node.name))
        .reshape(node.shape)
        .copy()
        for node in session.get_inputs()
    }
    (output,) = session.run(None, feeds)
    layout = graph.output_layout or range(len(trial.problem.output_shape))
    output = output.reshape([trial.problem.output_shape[axis] for axis in layout]).transpose(
        np.argsort(layout)
    )
    assert judge([output], trial).fault is None


@pytest.mark.parametrize("dtype", ["fp8_e4m3", "fp8_e5m2"])
def test_pytorchs_fp8_product_is_right(dtype):
    trial = draw_trial(Problem(OPERATIONS["matmul"], (48, 64, 32), dtype))
    adapter = pytorch.Adapter(Target("cpu", 1, [dtype], "eager"))
    program = adapter.build(trial.problem, trial.operands)
    case = LoadedCase(adapter, trial.problem, program, trial.operands)
    assert judge(case.read(case.call()), trial).fault is None


@pytest.mark.parametrize(
    ("op", "shape", "products"), [("matmul", (9, 70, 8), 1), ("mlp", (5, 24, 40, 17), 4)]
)
def test_tensorrt_is_asked_for_fp32_sums_of_fp16_products(op, shape, products):
    trial = draw_trial(Problem(OPERATIONS[op], shape, "fp16"))
    target = Target("cuda", 1, None, "compiled")
    model, _ = make_model(trial.problem, trial.operands, target, for_tensorrt=True)
    graph = onnx.shape_inference.infer_shapes(model, check_type=True, strict_mode=True).graph
    wide = {x.name for x in graph.value_info if x.type.tensor_type.elem_type == FLOAT}
    found = [node for node in graph.node if node.op_type in ("MatMul", "Gemm")]
    assert [set(node.input) <= wide for node in found] == [True] * products
    assert len(wide) == 3 * products
    feeds = zip(graph.input, activations_of(trial), strict=True)
    session = onnxruntime.InferenceSession(model.SerializeToString())
    outputs = session.run(None, {node.name: np.float16(values) for node, values in feeds})
    assert judge(outputs, trial).fault is None


def test_a_ggml_product_does_not_ask_for_its_operands_to_be_widened():
    import ggml

    from jido.backends.ggml import Adapter

    trial = draw_trial(Problem(OPERATIONS["mlp"], (5, 32, 64, 16), "fp16"))
    adapter = Adapter(Target("cpu", 1, None, "eager"))
    program = adapter.build(trial.problem, trial.operands)
    case = LoadedCase(adapter, trial.problem, program, trial.operands)
    output = case.call()
    residual = output.pointer.contents.src[1].contents
    assert (residual.op, residual.op_params[0]) == (ggml.GGML_OP_MUL_MAT, ggml.GGML_PREC_DEFAULT)
    assert "GGML_CUDA_FORCE_CUBLAS_COMPUTE_32F" in os.environ


@pytest.mark.parametrize(
    ("op", "shape", "device", "converted"),
    [
        ("attention", (1, 2, 64, 64), "cuda", {"bf16": "fp16"}),
        ("attention", (1, 2, 64, 64), "metal", {}),
        ("conv2d", (1, 4, 9, 8, 6, 3), "rocm", {"fp16": "fp32"}),
        ("conv2d", (1, 4, 9, 8, 6, 3), "cpu", {}),
    ],
)
def test_ggml_kernels_that_convert_their_operands_say_so(op, shape, device, converted):
    problem, target = Problem(OPERATIONS[op], shape, "fp16"), Target(device, 1, None, "eager")
    assert formulated(problem, "ggml", target).computes_in == converted


class Graphs:
    """A queue whose graphs, like a GPU's, keep nothing alive that the captured call used."""

    def __init__(self):
        self.captures = 0

    def capture(self, launch):
        self.captures += 1
        result = launch()
        return lambda: result


@pytest.mark.parametrize("calls", [1, 32])
def test_what_a_graph_reads_outlives_new_activations(calls):
    trial = draw_trial(Problem(OPERATIONS["matmul"], (16, 16, 16), "fp8_e4m3"))
    adapter = pytorch.Adapter(Target("cpu", 1, ["fp8_e4m3"], "eager"))
    program = adapter.build(trial.problem, trial.operands)
    adapter.accelerator = Accelerator(queue=Graphs())
    case = LoadedCase(adapter, trial.problem, program, trial.operands)
    read = [weakref.ref(each) for each in case.plain_timer.launch.args]
    case.arm(None, cold=False, recorded=False, graph=True, calls=calls)
    case.feed(activations_of(trial))
    assert [each() is not None for each in read] == [True] * 4


def test_a_graph_is_captured_again_after_another_shape_has_run():
    server, reference, queue = KernelServer(), ReferenceServer(), Graphs()
    target = {"device": "cpu", "threads": 1, "native_dtypes": None, "mode": "eager"}
    server.open(Message("open", {"backend": "numpy", "target": target}))
    server.adapter.accelerator = Accelerator(queue=queue)
    captures = []
    for slot, size in ((1, 8), (2, 5)):
        order = {**fields_of(Problem(OPERATIONS["matmul"], (size,) * 3, "fp32")), "slot": slot}
        wishes = dict.fromkeys(("users_code", "is_users", "on_pytorch", "called_once"), False)
        reference.load(Message("load", {**order, **wishes}))
        shared = reference.share(Message("share", {"slot": slot, "number": 0, "memory": "host"}))
        server.prepare(Message("prepare", {**order, "buffers": shared.fields}))
        if slot == 1:
            server.arm(Message("arm", {"slot": 1, "recorded": False, "graph": True, "calls": 1}))
        for _ in range(2):
            server.call(Message("call", {"slot": 1}))
            captures.append(queue.captures)
    assert captures == [1, 1, 2, 2]


@pytest.mark.parametrize(("kind", "searches", "nhwc"), [("cuda", True, None), ("rocm", False, "1")])
def test_rocm_gets_channels_last_and_no_exhaustive_search(kind, searches, nhwc, monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(torch, "version", SimpleNamespace(cuda="13.0", hip="7.2"))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", not searches)
    monkeypatch.setattr(torch_device, "TorchQueue", lambda device: None)
    target = Target(kind, 1, None, "eager")
    torch_device.accelerator(torch_device.find_device(target), target)
    assert torch.backends.cudnn.benchmark == searches
    assert os.environ.get("PYTORCH_MIOPEN_SUGGEST_NHWC") == nhwc


@pytest.mark.skipif(sys.platform != "linux", reason="Triton is published for Linux")
@pytest.mark.parametrize(
    ("kind", "architecture", "why"),
    [
        ("cuda", "7.5", "no matrix units"),
        ("rocm", "gfx1030", "no matrix units"),
        ("cuda", "8.0", "PyTorch"),
        ("rocm", "gfx942", "PyTorch"),
    ],
)
def test_triton_leaves_out_gpus_whose_matrix_units_it_cannot_use(
    kind, architecture, why, monkeypatch
):
    from jido.backends.triton import Adapter

    monkeypatch.setattr(torch, "version", SimpleNamespace(cuda=None, hip=None))
    native = native_on_gpu(kind, architecture)
    with pytest.raises(NoDevice, match=why):
        Adapter(Target(kind, 1, native, "compiled", architecture=architecture))


@pytest.mark.parametrize(("given", "wanted"), [("GPU-2c000000", "1 PCI_BUS_ID"), ("0", "0 None")])
def test_vllm_gets_the_number_of_its_gpu_before_it_is_imported(given, wanted, libraries, folder):
    (folder / "vllm.py").write_text(
        "from os import environ\n"
        "print(environ['CUDA_VISIBLE_DEVICES'], environ.get('CUDA_DEVICE_ORDER'))\n"
        "raise SystemExit\n"
    )
    script = (
        "from types import SimpleNamespace as Order\n"
        "from jido.backends.vllm import Engine\n"
        "Engine(Order(target=Order(device='cuda')))\n"
    )
    variables = {
        **{name: value for name, value in os.environ.items() if name != "CUDA_DEVICE_ORDER"},
        "LD_LIBRARY_PATH": str(libraries),
        "STANDIN_GPUS": f"{H100};{H100.replace('|1b|', '|2c|')}",
        "STANDIN_CUDA": "1",
        "STANDIN_STATE": str(folder / "gpu"),
        "CUDA_VISIBLE_DEVICES": given,
    }
    said = subprocess.check_output([sys.executable, "-c", script], env=variables, text=True)
    assert said.strip() == wanted


def test_a_listed_tensorrt_provider_declines_without_its_library(tmp_path, monkeypatch):
    (tmp_path / "capi").mkdir()
    provider = tmp_path / "capi" / "libonnxruntime_providers_tensorrt.so"
    provider.write_bytes(b"\0libcudart.so.13\0libnvinfer.so.999\0")
    monkeypatch.setattr(onnxruntime, "__file__", str(tmp_path / "__init__.py"))
    with pytest.raises(Declined, match=r"needs libnvinfer\.so\.999, which is not installed"):
        _require_tensorrt()


@pytest.mark.parametrize("kept", ["Event", "Throttle"])
def test_the_clocks_reasons_are_read_under_either_of_their_names(kept, monkeypatch):
    for kind in ("Event", "Throttle"):
        monkeypatch.delattr(pynvml, f"nvmlDeviceGetCurrentClocks{kind}Reasons")
    name = f"nvmlDeviceGetCurrentClocks{kept}Reasons"
    monkeypatch.setattr(pynvml, name, lambda gpu: 0x20, raising=False)
    probe = runpy.run_path(str(ROOT / "src/jido/hardware/probes/nvml_probe.py"))
    assert probe["_QUERIES"]["reasons"](0) == 0x20
