"""The arguments of llama.cpp and vLLM, and the command that checks a choice."""

import shlex
from collections.abc import Sequence

from jido.analysis import footprint
from jido.recommend import fitting
from jido.recommend.estimates import FEEDING_THREADS
from jido.recommend.options import Setting
from jido.recommend.subject import Subject
from jido.recommend.target import Hardware
from jido.schema.recommendation import Launch, Option

_NEW_TOKENS = 32
_SERVED_TOKENS = 128
_PORTS = {"llama.cpp": 8080, "vllm": 8000}
_LEAST_SEQUENCES = 32
_VISIBLE = {"cuda": "CUDA_VISIBLE_DEVICES", "rocm": "HIP_VISIBLE_DEVICES"}
# Unless told, vLLM listens on every interface, without a key.
_LOOPBACK = ["--host", "127.0.0.1"]
_USUAL_PROMPT_CACHE_MIB = 8192
_USUAL_CHECKPOINTS = 32
_VLLM_DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}


def visible(target: Hardware, ids: Sequence[str]) -> dict[str, str]:
    """Hides the other GPUs. Ordinals count within what the user's own variable leaves."""
    peers = [each for each in target.scan.machine.devices if each.id.startswith(f"{target.kind}:")]
    if target.kind not in _VISIBLE or len(peers) < 2 or "cpu" in ids:
        return {}
    name, ordinals = _VISIBLE[target.kind], [each.partition(":")[2] for each in ids]
    given = target.scan.environment.variables.get(name, "").split(",")
    names = {str(n): word.strip() for n, word in enumerate(given)}
    return {name: ",".join(names.get(ordinal) or ordinal for ordinal in ordinals)}


def bare_llama_cpp(target: Hardware, threads: int) -> Launch:
    """Without a model, llama.cpp's own fitting knows more than jido."""
    alone = ["--n-gpu-layers", "0", "--device", "none"] if target.kind == "cpu" else []
    variables = visible(target, [place.id for place in target.gpus])
    return Launch(arguments=["--threads", str(threads), *alone], variables=variables)


def _host_limits(subject: Subject, option: Option, setting: Setting) -> list[str]:
    """The server keeps old prompts and checkpoints in RAM, without regard to what is free."""
    in_ram = option.where == "cpu" or setting.room.unified
    spare = max(setting.room.host - (option.memory_bytes if in_ram else option.host_bytes), 0)
    words = ["--cache-ram", str(min(spare // 2 >> 20, _USUAL_PROMPT_CACHE_MIB))]
    weights = footprint.Weights(option.quantization, option.weights_bytes, 0, 0)
    sizes = setting.context, setting.batch, setting.kv_bits
    load = footprint.Usage("llama.cpp", subject.geometry, weights, *sizes)
    if each := footprint.context_checkpoint_bytes(load) * setting.batch:
        words += ["--ctx-checkpoints", str(min(int(spare / 4 / each), _USUAL_CHECKPOINTS))]
    return words


def llama_cpp(subject: Subject, option: Option, setting: Setting, threads: int) -> Launch:
    # The context is shared out between the sequences.
    context = footprint.paged(setting.context) * setting.batch
    if option.where == "gpu":
        threads = min(threads, FEEDING_THREADS)
    words = ["--ctx-size", context, "--parallel", setting.batch, "--threads", threads]
    words += ["--n-gpu-layers", sum(option.layers_by_gpu)]
    if option.where == "cpu":
        words += ["--device", "none"]
    if len(option.layers_by_gpu) > 1:
        words += ["--tensor-split", ",".join(map(str, option.layers_by_gpu))]
    if option.cpu_expert_layers:
        words += ["--n-cpu-moe", option.cpu_expert_layers]
    if setting.kv_bits == 8:  # Quantised values work only with flash attention.
        words += ["--flash-attn", "on", "--cache-type-k", "q8_0", "--cache-type-v", "q8_0"]
    model = []
    if option.quantization == subject.quantization:
        model = ["--hf-repo", subject.hosted] if subject.hosted else ["--model", str(subject.gguf)]
    return Launch(
        arguments=list(map(str, words)),
        model=model,
        serving=_host_limits(subject, option, setting),
        variables=visible(setting.target, option.devices),
    )


def bare_vllm(target: Hardware) -> Launch:
    dtype = "bfloat16" if "bf16" in target.native_dtypes else "float16"
    variables = visible(target, [place.id for place in target.gpus])
    return Launch(arguments=["--dtype", dtype], serving=_LOOPBACK, variables=variables)


def vllm(subject: Subject, option: Option, setting: Setting) -> Launch:
    pools = [pool for pool in setting.room.gpus if pool.place.id in option.devices]
    # `auto` is the config's dtype, which quantisers often set to float16.
    usual = "bfloat16" if subject.needs_bf16_in_vllm else "auto"
    words: list[object] = ["--dtype", _VLLM_DTYPES.get(option.quantization, usual)]
    if option.quantization == "fp8" != subject.geometry.quantization:
        words += ["--quantization", "fp8_per_tensor"]
    if setting.kv_bits == 8:
        words += ["--kv-cache-dtype", "fp8"]
    words += ["--max-model-len", setting.context, "--tensor-parallel-size", len(pools)]
    words += ["--gpu-memory-utilization", min(map(fitting.vllm_share, pools))]
    # These two bound the activations, for which the estimate left room.
    words += ["--max-num-seqs", max(setting.batch, _LEAST_SEQUENCES)]
    words += ["--max-num-batched-tokens", max(footprint.STEP_TOKENS["vllm"], setting.batch)]
    return Launch(
        arguments=list(map(str, words)),
        model=[subject.weights] if subject.weights else [],
        serving=_LOOPBACK,
        variables=visible(setting.target, option.devices),
    )


def load_check(subject: Subject, option: Option, setting: Setting) -> str:
    """For the server that these arguments start, on its usual port, with a nearly full context."""
    new = min(_SERVED_TOKENS, setting.context // 4)
    words: list[object] = ["jido", "load", f"http://127.0.0.1:{_PORTS[option.engine]}"]
    own_file = option.quantization == subject.quantization and (subject.gguf or subject.hosted)
    gguf = own_file or f"MODEL-{option.quantization}.gguf"
    words += ["--model", subject.weights or "MODEL" if option.engine == "vllm" else gguf]
    words += ["--concurrency", ",".join(map(str, sorted({1, setting.batch})))]
    words += ["--prompt-tokens", max(int(0.95 * setting.context) - new, 1), "--new-tokens", new]
    return shlex.join(map(str, words))


def check(subject: Subject, option: Option, setting: Setting, launch: Launch, threads: int) -> str:
    """`jido model` measures one whole device. Anything else takes the engine's own benchmark."""
    steps = min(_NEW_TOKENS, setting.context // 2)
    prompt, batch = setting.context - steps - 1, setting.batch
    unnamed = "MODEL" if option.engine == "vllm" else f"MODEL-{option.quantization}.gguf"
    model = launch.model[-1] if launch.model else unnamed
    plain = len(option.devices) == 1 and not option.host_bytes and setting.kv_bits == 16
    words: list[object]
    if plain and "--quantization" not in launch.arguments:
        words = ["jido", "model", model, "--device", option.devices[0]]
        if option.engine == "vllm":
            words += ["--backend", "vllm"]
            if option.quantization in _VLLM_DTYPES:
                words += ["--dtype", option.quantization]
        words += ["--prompt-tokens", prompt, "--new-tokens", steps, "--batch", batch]
        if option.where == "cpu":
            words += ["--threads", threads]
        return shlex.join(map(str, words))
    if option.engine == "vllm":
        words = ["vllm", "bench", "latency", "--model", model, *launch.arguments]
        words += ["--input-len", prompt, "--output-len", steps, "--batch-size", batch]
    else:
        words = ["llama-batched-bench", *(launch.model or ["--model", model]), *launch.arguments]
        words += ["-npp", prompt, "-ntg", steps, "-npl", batch]
    variables = [f"{name}={shlex.quote(value)}" for name, value in launch.variables.items()]
    return " ".join([*variables, shlex.join(map(str, words))])
