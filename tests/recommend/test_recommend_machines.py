"""Advice from the hardware alone, for machines whose right answers are well known."""

import json

import pytest

import jido
from jido.recommend.target import choose_target, find_room
from jido.schema.machine import Software
from tests.support.advised import (
    DEEPSEEK_V3,
    GIB,
    LLAMA_2_7B,
    LLAMA_8B,
    LLAMA_70B,
    QWEN_30B_A3B,
    ask,
    config,
    h100,
    laptop,
    mac,
    mi300x,
    option,
    refitted,
)
from tests.support.machines import install_tool


def codes(answer):
    return [notice.code for notice in answer.notices]


def chosen(answer):
    choice = answer.model.choice
    return choice.engine, choice.quantization, choice.where, len(choice.devices)


def value_of(launch, flag):
    return launch.arguments[launch.arguments.index(flag) + 1]


def geforce(folder, gib=24, count=1, **changes):
    card = {"name": "GeForce", "compute_capability": "8.9", "peak_bandwidth_gbs": 1008}
    return refitted(laptop(folder), count, h100(folder), memory_bytes=gib * GIB, **card | changes)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("machine", "device", "picks", "engines"),
    [
        (h100, "cuda:0", ["pytorch", "bf16", "8", "cudnn attention"], {"vllm"}),
        (mi300x, "rocm:0", ["pytorch", "bf16", "8", "flash attention"], {"vllm"}),
        (laptop, "cpu", ["openvino", "fp32", "8", "flash attention"], {"openvino"}),
        (mac, "metal:0", ["pytorch", "fp16", "4", "sdpa"], set()),
    ],
)
def test_recorded_machines(cli, folder, machine, device, picks, engines):
    answer = json.loads(cli("recommend", "--replay", machine(folder), "--json").stdout)
    found = [answer[topic] for topic in ("backend", "dtype", "threads", "attention")]
    assert (answer["device"], [pick["value"] for pick in found]) == (device, picks)
    assert all(pick["basis"] == "estimate" and pick["reason"] for pick in found)
    assert answer["install"].startswith(f"jido setup {picks[0]}")
    assert {name for name in ("vllm", "openvino") if answer["settings"][name]} == engines


@pytest.mark.parametrize(
    ("capability", "dtype", "attention"),
    [("6.1", "fp32", "efficient"), ("7.5", "fp16", "efficient"), ("12.0", "bf16", "flash")],
)
def test_nvidias_generations(folder, capability, dtype, attention):
    answer = ask(geforce(folder, compute_capability=capability))
    assert (answer.dtype.value, answer.attention.value) == (dtype, f"{attention} attention")


def test_threads_on_a_server_keep_to_a_socket_and_to_a_quota(folder):
    scan = jido.scan(replay=h100(folder))
    assert (ask(scan, device="cpu").threads.value, ask(scan, device="cpu").dtype.value) == (
        "56",
        "bf16",
    )
    scan.machine.cpu.usable_cores = 3
    assert ask(scan, device="cpu").threads.value == ask(scan).threads.value == "3"


def test_a_cpu_build_beside_a_gpu_is_replaced(folder):
    scan = jido.scan(replay=h100(folder))
    for build, install in (("cpu", "jido setup pytorch --cuda12"), ("cuda 12.8", None)):
        scan.environment.backends["pytorch"] = Software(available=True, build=build)
        assert ask(scan).install == install


@pytest.mark.parametrize(
    ("machine", "count", "model", "expected"),
    [
        (h100, 1, LLAMA_8B, ("vllm", "bf16", "gpu", 1)),
        (h100, 1, LLAMA_70B, ("vllm", "fp8", "gpu", 1)),
        (h100, 8, LLAMA_70B, ("vllm", "bf16", "gpu", 2)),
        (h100, 8, DEEPSEEK_V3, ("llama.cpp", "Q6_K", "gpu", 7)),
        (mi300x, 1, LLAMA_70B, ("vllm", "bf16", "gpu", 1)),
        (mi300x, 8, DEEPSEEK_V3, ("vllm", "fp8", "gpu", 4)),
        (laptop, 0, LLAMA_8B, ("llama.cpp", "Q4_K_M", "cpu", 1)),
        (mac, 1, LLAMA_8B, ("llama.cpp", "Q4_K_M", "gpu", 1)),
    ],
)
def test_what_to_run(folder, machine, count, model, expected):
    assert chosen(ask(refitted(machine(folder), count), model=config(folder, model))) == expected


@pytest.mark.parametrize(
    ("machine", "changes", "published"),
    [
        (h100, {}, 280.7),
        (h100, {"peak_bandwidth_gbs": 936, "compute_capability": "8.6"}, 158.2),
        (mac, {}, 14.19),
        (mac, {"name": "Apple M4 Max", "sm_count": 40}, 83.06),
    ],
)
def test_estimates_cover_published_speeds(folder, machine, changes, published):
    """llama.cpp's scoreboards, of Llama 2 7B in Q4_0. Q4_K_M is 7% larger."""
    answer = ask(
        refitted(machine(folder), **changes), model=config(folder, LLAMA_2_7B), context=128
    )
    low, high = option(answer, "llama.cpp", "Q4_K_M").speed.range
    assert low < published / 1.07 < high < 2 * low


def test_the_kv_cache_grows_with_context_and_batch_until_it_does_not_fit(folder):
    machine, model = geforce(folder, compute_capability="6.1"), config(folder, LLAMA_8B)

    def q8(**sizes):
        return option(ask(machine, model=model, **sizes), "llama.cpp", "Q8_0")

    assert q8(context="8k").kv_cache_bytes == GIB
    assert q8(context="8k", batch=4).kv_cache_bytes == 4 * GIB
    assert q8(context="8k", kv_bits=8).kv_cache_bytes == GIB * 17 // 32
    longest = q8(batch=2).max_context
    assert q8(batch=2, context=longest).where == "gpu"
    assert q8(batch=2, context=longest + 1).where == "layers_on_cpu"


def test_tensor_parallelism_takes_more_gpus_for_a_larger_cache(folder):
    node = refitted(h100(folder), 8)
    node.environment.variables["CUDA_VISIBLE_DEVICES"] = "7,6,5,4,3,2,1,0"
    answer = ask(node, model=config(folder, LLAMA_70B), context="32k", batch=8)
    assert value_of(answer.settings.vllm, "--tensor-parallel-size") == "4"
    assert answer.settings.vllm.variables == {"CUDA_VISIBLE_DEVICES": "7,6,5,4"}
    assert "vllm bench latency" in answer.model.check


def test_heads_must_divide_between_gpus(folder):
    odd = LLAMA_70B | {"num_attention_heads": 63, "num_key_value_heads": 7}
    assert not option(
        ask(refitted(h100(folder), 8), model=config(folder, odd)), "vllm", "bf16"
    ).fits


def test_two_cards_share_the_layers_by_their_memory(folder):
    machine = geforce(folder, 32, 2)
    machine.machine.devices[0].memory_bytes = 16 * GIB
    answer = ask(machine, model=config(folder, LLAMA_70B))
    assert chosen(answer) == ("llama.cpp", "Q4_K_M", "gpu", 2)
    large, small = map(int, value_of(answer.settings.llama_cpp, "--tensor-split").split(","))
    assert (large + small, round(large / small)) == (81, 2)
    assert answer.settings.llama_cpp.variables == {"CUDA_VISIBLE_DEVICES": "1,0"}


def test_one_card_leaves_layers_to_the_cpu(folder):
    answer = ask(geforce(folder), model=config(folder, LLAMA_70B))
    choice = answer.model.choice
    assert chosen(answer) == ("llama.cpp", "Q4_K_M", "layers_on_cpu", 1)
    assert 22 * GIB < choice.memory_bytes - choice.host_bytes < 24 * GIB
    assert 40 <= int(value_of(answer.settings.llama_cpp, "--n-gpu-layers")) <= 48
    assert choice.speed.tokens_per_s < 4


def test_a_mixture_is_as_large_as_all_its_experts_and_as_fast_as_a_few(folder):
    machine = geforce(folder, 8)
    mixture, dense = (ask(machine, model=m) for m in (config(folder, QWEN_30B_A3B), "30B"))
    assert chosen(mixture) == ("llama.cpp", "Q4_K_M", "experts_on_cpu", 1)
    assert 28 <= int(value_of(mixture.settings.llama_cpp, "--n-cpu-moe")) <= 36
    a, b = mixture.model.choice, dense.model.choice
    assert a.weights_bytes == pytest.approx(b.weights_bytes, rel=0.05)
    assert a.speed.tokens_per_s > 5 * b.speed.tokens_per_s
    assert ("typical_model" in codes(mixture), "typical_model" in codes(dense)) == (False, True)


def test_a_macs_memory_is_counted_once_and_not_all_of_it_is_the_gpus(folder):
    machine = mac(folder)
    answer = ask(machine, model="14B")
    assert answer.model.free_bytes["metal:0"] == 16 * GIB * 2 // 3
    places = [option(answer, "llama.cpp", name).where for name in ("Q8_0", "Q6_K", "Q4_K_M")]
    assert (places, "wired_limit" in codes(answer)) == ([None, "cpu", "gpu"], True)
    nothing = ask(machine, model="70B")
    assert (nothing.model.choice, nothing.settings.llama_cpp) == (None, None)


def test_no_speed_is_made_up_for_an_unknown_gpu(folder):
    answer = ask(refitted(mac(folder), name="Apple M99"), model="3B")
    assert (answer.model.choice.where, answer.model.choice.speed) == ("gpu", None)


def test_memory_that_another_process_holds_is_not_free(folder, monkeypatch):
    node = refitted(h100(folder), 2)
    for gpu, uuid in zip(node.machine.devices, ("GPU-a", "GPU-b"), strict=True):
        gpu.uuid = uuid
    install_tool(folder, "nvidia-smi", "echo 'GPU-a, 1024'; echo 'GPU-b, 71680'")
    monkeypatch.setenv("PATH", str(folder))
    room = find_room(choose_target(node, True, []), None)
    assert [(pool.place.id, pool.free // GIB) for pool in room.gpus] == [
        ("cuda:1", 70),
        ("cuda:0", 1),
    ]
    assert room.unread == ()
