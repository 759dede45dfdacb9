"""Machines and models to ask `jido recommend` about."""

import json

import jido
from jido.recommend.advice import advise
from jido.recommend.question import read_question
from jido.recommend.target import choose_target
from tests.support.machines import TOOLS, mirror

GIB = 1 << 30
AMD_SMI = "amd-smi static --asic --bus --vram --driver --json"

# The dimensions of published models.
LLAMA_8B = {
    "model_type": "llama",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 131072,
    "torch_dtype": "bfloat16",
}
LLAMA_70B = LLAMA_8B | {
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
}
LLAMA_2_7B = LLAMA_8B | {"intermediate_size": 11008, "num_key_value_heads": 32, "vocab_size": 32000}
QWEN_30B_A3B = LLAMA_8B | {
    "model_type": "qwen3_moe",
    "hidden_size": 2048,
    "num_hidden_layers": 48,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "vocab_size": 151936,
}
DEEPSEEK_V3 = LLAMA_8B | {
    "model_type": "deepseek_v3",
    "hidden_size": 7168,
    "intermediate_size": 18432,
    "num_hidden_layers": 61,
    "num_attention_heads": 128,
    "num_key_value_heads": 128,
    "kv_lora_rank": 512,
    "q_lora_rank": 1536,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 2048,
    "first_k_dense_replace": 3,
    "vocab_size": 129280,
    "quantization_config": {"quant_method": "fp8"},
}


def config(folder, values):
    (folder / "config.json").write_text(json.dumps(values))
    return folder / "config.json"


def _linux(model, flags, threads_by_core, gib, sockets=1):
    cores = [
        (s, c) for s in range(sockets) for c, n in enumerate(threads_by_core) for _ in range(n)
    ]
    cpuinfo = "".join(
        f"processor\t: {n}\nmodel name\t: {model}\nphysical id\t: {socket}\ncore id\t: {core}\n"
        f"cpu cores\t: {len(threads_by_core)}\nsiblings\t: {sum(threads_by_core)}\n"
        f"flags\t: lm avx2 fma {flags}\n\n"
        for n, (socket, core) in enumerate(cores)
    )
    nodes = {f"sys/devices/system/node/node{n}/cpulist": "0" for n in range(sockets)}
    return {"proc/cpuinfo": cpuinfo, "proc/meminfo": f"MemTotal: {gib << 20} kB\n", **nodes}


def h100(folder):
    files = _linux("Intel(R) Xeon(R) Platinum 8480C", "avx512f amx_bf16", [2] * 56, 1024, 2)
    return mirror(folder / "h100", files, commands={"nvidia-smi -q -x": TOOLS / "nvidia-smi.xml"})


def mi300x(folder):
    files = _linux("AMD EPYC 9654", "avx512f avx512_bf16", [2] * 96, 1536)
    commands = {AMD_SMI: TOOLS / "amd-smi.json", "rocminfo": TOOLS / "rocminfo.txt"}
    return mirror(folder / "mi300x", files, commands=commands)


def laptop(folder):
    files = _linux("12th Gen Intel(R) Core(TM) i7-12850HX", "avx_vnni", [2] * 8 + [1] * 8, 32)
    return mirror(folder / "laptop", files, bus=[("0000:00:02.0", "8086:4688", "0300", "i915")])


def mac(folder):
    commands = {
        "sysctl hw machdep.cpu": TOOLS / "sysctl.txt",
        "system_profiler SPDisplaysDataType": TOOLS / "system_profiler.txt",
    }
    return mirror(
        folder / "mac",
        {"proc/cpuinfo": ""},
        commands=commands,
        facts={"system": "Darwin", "memory_bytes": 16 * GIB},
    )


def refitted(recording, count=1, cards=None, **changes):
    """The recorded machine with `count` of its GPU, or of that in `cards`."""
    scan = jido.scan(replay=recording)
    first = jido.scan(replay=cards or recording).machine.devices[0]
    kind = first.id.partition(":")[0]
    scan.machine.devices = [
        first.model_copy(update={**changes, "id": f"{kind}:{n}"}) for n in range(count)
    ]
    return scan


def ask(machine, *results, **options):
    """`machine` is a recording or a scan."""
    scan = machine if hasattr(machine, "environment") else jido.scan(replay=machine)
    question = read_question(options)
    return advise(question, choose_target(scan, False, question.devices), results)


def option(answer, engine, quantization):
    found = {(each.engine, each.quantization): each for each in answer.model.options}
    return found[engine, quantization]
