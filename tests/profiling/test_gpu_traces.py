"""GPUs' traces: overlapping streams, work that lags its launch, and traces without operators."""

import json
import random

import pytest

import jido
from jido.analysis.operator_kinds import kind_named, kind_of
from jido.profiling import event_stream
from jido.profiling.pytorch_work import of_pytorch
from jido.report.documents import run
from tests.profiling.test_profile_traces import MM, event, saved, text_of
from tests.support.rigs import DATA

H100 = [{"id": 0, "name": "NVIDIA H100 80GB HBM3"}]


def read(path):
    """Its profile, each operator's microseconds, and its report."""
    result = jido.profile(path, save=False)
    times_us = {}
    for row in result.profile.operators:
        times_us[row.op] = times_us.get(row.op, 0) + round(row.time_s * 1e6)
    return result.profile, times_us, text_of(run.document(result, brief=True))


def launched(number, at, kernel, start, length, op=None, category="kernel", device=0, **args):
    return [
        *([event(op, at, 4, **args)] if op else []),
        event("cudaLaunchKernel", at + 1, 1, "cuda_runtime", correlation=number),
        event(kernel, start, length, category, 7, correlation=number, device=device),
    ]


def step(start, length):
    return event(f"ProfilerStep#{start}", start, length, "user_annotation")


@pytest.mark.parametrize(
    ("name", "busy_us", "idle_us", "said"),
    [
        ("streams-overlap", {"matmul": 9000, "all_reduce": 0}, 1000, "is wholly hidden"),
        ("work-from-before", {"matmul": 8000}, 0, "launched before the recording began"),
        ("rocm-device-number", {"matmul": 2000}, 500, "550 TFLOPS 42%"),
        ("copy-from-host", {"copy": 4100}, 900, "24.6 GB/s, which is near the limit of PCIe 4.0"),
        ("compiled-only", {"triton_poi_fused_mul_silu_0": 200}, 300, "took 500 µs"),
        ("no-shapes", {"mm": 2000, "relu": 300}, 700, "has no shapes"),
    ],
)  # fmt: skip
def test_a_trace_that_was_misread_has_its_right_times(name, busy_us, idle_us, said):
    _, times_us, text = read(DATA / "fault-traces" / f"{name}.json")
    assert times_us == {**busy_us, "outside operators": idle_us}
    assert said in text


@pytest.mark.parametrize("seed", range(5))
def test_each_microsecond_counts_once_and_compute_comes_first(folder, seed):
    draw, events, covered = random.Random(seed), [step(0, 2000)], {}
    names = ["gemm", "relu", "ncclDevKernel_AllGather", "Memcpy HtoD (Pinned -> Device)"]
    for number in range(40):
        name, start, length = names[number % 4], draw.randrange(300, 1800), draw.randrange(1, 90)
        events += launched(number, 5 * number, name, start, length)
        covered.setdefault(name, set()).update(range(start, start + length))
    draw.shuffle(events)
    profile, times_us, _ = read(saved(folder, events))
    gemm, relu, gather, copy = map(covered.get, names)
    assert profile.total_s == pytest.approx(2000e-6)
    assert times_us["gemm"] + times_us["relu"] == pytest.approx(len(gemm | relu), abs=1)
    assert times_us["all_gather"] == len(gather - gemm - relu)
    assert times_us["copy"] == len(copy - gemm - relu - gather)


def test_a_gpu_that_falls_behind_its_host_sets_the_steps_time(folder):
    events = []
    for n in range(4):
        events += [step(100 * n, 100), *launched(n, 100 * n, "gemm", 10 + 300 * n, 300)]
    profile, times_us, text = read(saved(folder, events))
    assert times_us == {"gemm": 300, "outside operators": 0}
    assert profile.phases[0].profiled_s == pytest.approx(100e-6)
    assert "spent 100 µs" in text


def test_a_kernel_whose_launch_has_no_record_still_counts(folder):
    events = [step(0, 100), *launched(1, 0, "a", 10, 20), *launched(3, 20, "c", 90, 30)]
    events.append(event("b", 40, 50, "kernel", 7, correlation=2, device=0))
    assert read(saved(folder, events))[1] == {"a": 20, "b": 50, "c": 30, "outside operators": 20}


def test_a_rate_follows_from_the_whole_run_of_overlapping_kernels(folder):
    events = [step(0, 500), *launched(1, 0, "gemm", 100, 400, "aten::mm", **MM)]
    events += launched(2, 10, "elementwise", 100, 400, "aten::relu")
    profile, times_us, _ = read(saved(folder, events, deviceProperties=H100))
    (product,) = (row for row in profile.operators if row.op == "matmul")
    assert times_us == {"matmul": 200, "relu": 200, "outside operators": 100}
    assert product.peak_share_pct == pytest.approx(100 * 2 * 4096**3 / 400e-6 / 989e12, rel=0.01)


def test_an_fp32_product_on_tensor_cores_is_held_against_their_peak(folder):
    args = {**MM, "Input type": ["float"] * 2}
    events = launched(1, 0, "sm90_xmma_gemm_f32f32_tf32f32_f32", 10, 500, "aten::mm", **args)
    profile, _, text = read(saved(folder, events, deviceProperties=H100))
    assert (profile.operators[0].dtype, round(profile.operators[0].peak_share_pct)) == ("tf32", 56)
    assert "In bf16, the GPU's peak is 2 times that in tf32" in text


def test_a_gpu_that_waits_for_data_is_not_told_to_use_a_graph(folder):
    loader = event("enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__", 0, 600)
    _, times_us, text = read(
        saved(folder, [step(0, 1000), loader, *launched(1, 600, "k", 610, 390)])
    )
    assert times_us == {"loading data": 600, "k": 390, "outside operators": 10}
    assert ("num_workers" in text, "CUDA graph" in text) == (True, False)


def test_several_gpus_do_not_add_up(folder):
    events = [step(0, 100), *launched(1, 0, "a", 10, 60), *launched(2, 5, "b", 10, 80, device=1)]
    _, times_us, text = read(saved(folder, events))
    assert times_us == {"b": 80, "outside operators": 20}
    assert "kernels on 2 GPUs" in text


def test_a_cpus_threads_do_not_add_up(folder):
    events = [event("aten::relu", 0, 100), event("aten::tanh", 50, 100, tid=2)]
    assert read(saved(folder, events))[1] == {"relu": 75, "tanh": 75, "outside operators": 0}


def test_an_h100s_training_step_has_its_stages_and_cudnns_attention():
    profile, _, text = read(DATA / "h100-traces" / "trace-training.json.gz")
    flops = {row.stage: row.flops for row in profile.operators if row.op == "attention"}
    assert flops[None] == 4 * 8 * 16 * 512 * 512 * 64
    assert flops["backward"] >= 2 * flops[None]
    assert "matmul 4096x4096x1024 backward" in text
    assert "_fused_adamw_" in [x.op for x in profile.operators if kind_of(x) == "optimizer"]


@pytest.mark.parametrize(("mode", "kernels_us"), [("compiled", 360), ("graph", 430)])
def test_an_h100s_compiled_model_and_graph_are_read(mode, kernels_us):
    profile, _, text = read(DATA / "h100-traces" / f"trace-{mode}.json.gz")
    kernels = [row for row in profile.operators if row.is_kernel]
    assert sum(row.time_s for row in kernels) * 1e6 == pytest.approx(kernels_us, abs=6)
    assert (profile.modes, kind_of(kernels[0])) == ([mode], "matmuls")
    assert "other" not in map(kind_of, kernels)
    assert ("A CUDA graph would" in text) == (mode == "compiled")


@pytest.mark.parametrize("name", ["cudnn", "efficient", "flash"])
@pytest.mark.parametrize("backward", ["", "_backward"])
@pytest.mark.parametrize("causal", [False, True])
def test_a_fused_attention_is_read_as_pytorch_declares_it(name, backward, causal):
    import torch

    op = f"_scaled_dot_product_{name}_attention{backward}"
    declared = getattr(torch.ops.aten, op).default._schema.arguments
    flags = [
        str(causal == (x.name == "is_causal")) if str(x.type) == "bool" else "" for x in declared
    ]
    args = {"Input Dims": [[2, 4, 64, 32]] * 4, "Input type": ["c10::Half"] * 4}
    found = of_pytorch(f"aten::{op}", {**args, "Concrete Inputs": flags})
    asked = {"causal": causal, "backward": bool(backward)}
    assert (found.op, found.shape) == ("attention", "2x4x64x32")
    assert dict(found.params) == {key: True for key, value in asked.items() if value}


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("Cijk_Alik_Bljk_BBS_BH_Bias", "matmuls"),
        ("sm80_xmma_fprop_implicit_gemm_indexed", "convolutions"),
        ("cudnn::bn_fw_tr_1C11_kernel_NCHW", "batch norms"),
        ("triton_per_fused_add_native_layer_norm_5", "fused kernels"),
        ("ncclDevKernel_ReduceScatter_Sum_bf16", "communication"),
        ("multimem_all_reduce_kernel", "communication"),
        ("at::native::reduce_kernel", "reductions"),
        ("broadcast_tensors", "other"),
        ("Convert", "copies"),
    ],
)
def test_a_name_has_its_kind(name, kind):
    assert kind_named(name) == kind


@pytest.mark.parametrize("size", [1, 7, 64, 300, 10_000])
def test_events_are_the_same_wherever_the_file_is_cut(size):
    events = [{"ph": '}, {"ph"', "args": [{"ph": n}, {"ph": "]"}]} for n in range(30)]
    text = json.dumps({"a": '"traceEvents": [', "traceEvents": events, "z": [{"ph": 0}]}).encode()
    chunks = (text[at : at + size] for at in range(0, len(text), size))
    assert list(event_stream.events_in(chunks)) == events
