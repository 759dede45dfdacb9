"""`jido profile` on the real engines, and runs of the workloads that it writes."""

import json
import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import jido
from jido.server.audit import audit
from tests.support.model_files import write_onnx

pytestmark = pytest.mark.slow

FIELDS = {"op", "shape", "calls", "time_s", "share", "flops", "bytes", "peak_share_pct", "bound"}
NET = """
import time
import torch
from torch import nn

class Planted(nn.Module):
    def forward(self, x):
        PLANTED
        return x

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, 32, 3, stride=2, padding=1)
        first, second = (nn.Conv2d(32, 32, 3, padding=1) for _ in range(2))
        self.body = nn.Sequential(first, nn.ReLU(), second)
        self.odd = Planted()
        self.head = nn.Linear(32, 10)

    def forward(self, x):
        return self.head(self.odd(self.body(self.stem(x))).mean((2, 3)))

def get_inputs():
    return [torch.randn(2, 3, 96, 96)]
"""
BODY = "2x32x48x48x32x3"


def net(folder, planted="pass"):
    (folder / "n.py").write_text(NET.replace("PLANTED", planted))
    return "n.py"


def test_rows_are_counted_replayed_and_written_as_a_suite(cli, folder):
    options = ("--backend=pytorch,onnxruntime", "--budget=200", "--write=s.toml", "-o", "p.json")
    answer = json.loads(cli("profile", net(folder), "--json", *options).stdout)
    rows = answer["operators"]
    assert all({*FIELDS, "best_backend", "best_time_s"} <= row.keys() for row in rows)
    assert sum(row["share"] for row in rows) == pytest.approx(1)
    assert sum(row["time_s"] for row in rows) == pytest.approx(answer["total_s"])
    assert sum(row["calls"] for row in rows if row["op"] == "conv2d") == 3
    (body,) = (row for row in rows if row["shape"] == BODY)
    assert (body["calls"], body["flops"]) == (2, 2 * 2 * 2 * 32 * 48 * 48 * 32 * 9)
    assert sorted(body["layers"]) == ["body.0 (Conv2d)", "body.2 (Conv2d)"]
    result = jido.load("p.json")
    (case,) = (c for c in result.results if c.case_id == body["replays"][0]["case_id"])
    assert case.error.relative < 0.02
    replay_s = 2 * case.timing.median_s
    best = (case.label, pytest.approx(replay_s)) if replay_s < body["time_s"] else (None, None)
    assert (body["best_backend"], body["best_time_s"]) == best
    assert audit(result).status == "matches"
    assert "jido tune n.py" in cli("report", "p.json").stdout
    assert f"conv2d {BODY}" in cli("report", "p.json", "--html=-").stdout.partition("<svg")[2]

    done = cli("run", "--suite=s.toml", "--backend=pytorch", "--iterations=4", "-o", "r.json")
    ran = jido.load("r.json")
    assert {case.shape: case.count for case in ran.results} == {
        BODY: 2,
        "2x3x96x96x32x3": 1,
        "2x32x10": 1,
    }
    (total,) = ran.totals
    assert total.time_s == pytest.approx(sum(c.count * c.timing.median_s for c in ran.results))
    assert "Weighted total" in done.stdout
    assert "Weighted totals" in cli("compare", "r.json", "r.json").stdout


@pytest.mark.parametrize(
    ("planted", "op"),
    [("time.sleep(0.1)", "outside operators"), ("[x.flatten().sort() for _ in range(8)]", "sort")],
)
def test_a_planted_slow_layer_is_named_first(cli, folder, planted, op):
    done = cli("profile", net(folder, planted), "--no-replay", "-o", "p.json")
    first = jido.load("p.json").profile.operators[0]
    assert (first.op, first.layers[0]) == (op, "odd (Planted)")
    assert "odd (Planted)" in " ".join(done.stdout.split()).partition("The forward pass of")[0]


def test_a_training_step_has_its_backward_pass(folder):
    profile = jido.profile(net(folder), backward=True, replay=False, save=False).profile
    forward, backward = (
        next(x for x in profile.operators if (x.shape, x.params) == (BODY, params))
        for params in ({"nchw": True}, {"nchw": True, "backward": True})
    )
    assert (backward.calls, backward.flops) == (2, 2 * forward.flops)
    assert (forward.stage, backward.stage) == (None, "backward")
    assert any("adamw" in x.op and x.stage == "optimizer" for x in profile.operators)
    assert {x.stage for x in profile.operators if x.op == "matmul"} == {None, "backward"}
    assert any(x.stage == "optimizer" for x in profile.operators)


def test_products_under_autocast_have_the_dtype_that_ran(folder):
    import torch

    layer, x = torch.nn.Linear(32, 16), torch.randn(8, 32)
    with torch.profiler.profile(record_shapes=True) as profiler, torch.autocast("cpu"):
        layer(x)
    profiler.export_chrome_trace("t.json")
    rows = jido.profile("t.json", replay=False, save=False).profile.operators
    assert [(x.shape, x.dtype, x.calls) for x in rows if x.op == "matmul"] == [
        ("8x32x16", "bf16", 1)
    ]


def test_a_language_models_prompt_and_decoding_step_are_apart(llama):
    options = {"prompt_tokens": 24, "dtype": "fp32", "replay": False, "save": False}
    rows = jido.profile(llama, **options).profile.operators
    assert {
        (x.phase, x.shape, x.calls) for x in rows if x.shape and x.shape.endswith("x64x128")
    } == {
        ("prompt", "24x64x128", 4),
        ("decode", "1x64x128", 4),
    }
    (step,) = (x for x in rows if (x.phase, x.op) == ("decode", "attention"))
    assert (step.shape, step.params) == ("1x4x25x16", {"queries": 1})


@pytest.mark.parametrize("backend", ["onnxruntime", "openvino"])
def test_an_onnx_file_goes_through_its_engines_profiler(folder, backend):
    write_onnx("net.onnx")
    options = {"dim": {"frames": 4096}, "backend": backend, "replay": False, "save": False}
    profile = jido.profile("net.onnx", **options).profile
    (product,) = (row for row in profile.operators if row.op == "matmul")
    assert (profile.backend, product.shape, product.calls) == (backend, "4096x32x16", 1)


def test_a_trace_of_the_real_profiler_agrees_with_pytorchs_own_count(folder):
    import torch
    from torch.utils.flop_counter import FlopCounterMode

    layers = torch.nn.Sequential(
        torch.nn.Conv2d(4, 8, 3, padding="same", groups=2),
        torch.nn.Conv2d(8, 8, (1, 3), stride=2),
        torch.nn.ConvTranspose2d(8, 4, 2, stride=2),
        torch.nn.Flatten(2),
        torch.nn.Conv1d(4, 4, 5, dilation=2),
        torch.nn.LazyLinear(6),
    )

    def step():
        y = layers(torch.randn(2, 4, 16, 16))
        return torch.einsum("bij,bkj->bik", y, y)

    step()
    with FlopCounterMode(display=False) as counter:
        step()
    with torch.profiler.profile(record_shapes=True) as profiler:
        step()
    profiler.export_chrome_trace("t.json.gz")
    rows = jido.profile("t.json.gz", replay=False, save=False).profile.operators
    products = [row for row in rows if row.op == "matmul" or "conv" in row.op]
    assert sum(row.calls for row in products) == 6
    assert sum(row.flops for row in products) == counter.get_total_flops()


def test_a_shape_lists_counts_give_a_total_only_where_every_case_ran(cli, folder):
    (folder / "s.csv").write_text('M;K;N;Count\r\n8;8;8;2\r\n16;8;8;"1,024"\r\n8;8;8;3\r\n')
    options = {"bench": "matmul", "shape": "s.csv", "iterations": 4, "save": False}
    result = jido.run(backend="numpy", dtype=["fp32", "bf16"], **options)
    assert [case.count for case in result.results if case.dtype == "fp32"] == [5, 1024]
    assert [(x.dtype, x.time_s is None, x.missing) for x in result.totals] == [
        ("fp32", False, 0),
        ("bf16", True, 2),
    ]
    (folder / "s.csv").write_text("m,k,n,count\n8,8,8,2\n16,8,8,many\n")
    done = cli("run", "--shape=s.csv", "--backend=numpy", "--dtype=fp32", "--iterations=4")
    assert "line 3" in done.stderr
    assert "Weighted total" not in done.stdout


def test_padded_channels_are_not_counted_as_work(folder):
    x = helper.make_tensor_value_info("x", TensorProto.FLOAT, [1, 3, 64, 64])
    y = helper.make_tensor_value_info("y", TensorProto.FLOAT, [1, 10, 64, 64])
    weight = numpy_helper.from_array(np.ones((10, 3, 3, 3), np.float32), "w")
    node = helper.make_node("Conv", ["x", "w"], ["y"], pads=[1] * 4)
    graph = helper.make_graph([node], "g", [x], [y], [weight])
    opsets = [helper.make_opsetid("", 17)]
    onnx.save(helper.make_model(graph, ir_version=9, opset_imports=opsets), "c.onnx")
    rows = jido.profile("c.onnx", backend="onnxruntime", replay=False, save=False).profile.operators
    assert [row.shape for row in rows if row.op == "conv2d"] == ["1x3x64x64x10x3"]


def test_a_profile_beside_a_busy_neighbour_says_so(cli, folder):
    spin = [sys.executable, "-c", "while True: pass"]
    neighbours = [subprocess.Popen(spin) for _ in range(jido.scan().machine.cpu.usable_cores)]
    try:
        done = cli("profile", net(folder), "--mode=eager", "--no-replay", "-o", "p.json")
    finally:
        for each in neighbours:
            each.kill()
            each.wait()
    (passes,) = jido.load("p.json").results
    assert "contended" in [each.code for each in passes.warnings]
    assert "contended" in done.stdout
