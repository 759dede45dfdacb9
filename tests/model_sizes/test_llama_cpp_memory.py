"""The cache that jido counts for each kind of layer, against the one that llama.cpp allocates."""

import re
import subprocess

import pytest

from jido.analysis.footprint import Usage, as_stored, cache_bytes
from jido.model_sizes.geometry import read_gguf
from tests.support.tiny_models import write_layout

W, INNER, CONTEXT = 256, 512, 16384
NORM = {"attn_norm": (W,)}
FFN = {"ffn_norm": (W,), "ffn_gate": (INNER, W), "ffn_up": (INNER, W), "ffn_down": (W, INNER)}
POST = {"post_attention_norm": (W,), "post_ffw_norm": (W,)}
PLAIN = {"feed_forward_length": INNER, "attention.head_count": 4, "attention.head_count_kv": 2}
WINDOW = PLAIN | {"attention.sliding_window": 1024}
SSM = {
    "ssm.conv_kernel": 4,
    "ssm.inner_size": 512,
    "ssm.state_size": 64,
    "ssm.time_step_rank": 8,
    "ssm.group_count": 2,
}
MAMBA2 = NORM | {
    "ssm_in": (1288, W), "ssm_conv1d": (768, 4), "ssm_conv1d.bias": (768,), "ssm_dt.bias": (8,),
    "ssm_a": (8, 1), "ssm_d": (8, 1), "ssm_norm": (2, 256), "ssm_out": (W, 512),
}  # fmt: skip
DELTA = NORM | {
    "attn_qkv": (768, W), "attn_gate": (512, W), "ssm_conv1d": (768, 4), "ssm_dt.bias": (8,),
    "ssm_a": (8,), "ssm_beta": (8, W), "ssm_alpha": (8, W), "ssm_norm": (64,), "ssm_out": (W, 512),
}  # fmt: skip
LATENT = NORM | {
    "attn_q": (384, W), "attn_kv_a_mqa": (160, W), "attn_kv_a_norm": (128,),
    "attn_k_b": (4, 128, 64), "attn_v_b": (4, 64, 128), "attn_output": (W, 256),
}  # fmt: skip
CONV = NORM | {
    "shortconv.conv": (W, 3),
    "shortconv.in_proj": (3 * W, W),
    "shortconv.out_proj": (W, W),
}
QWEN_FFN = {name.replace("ffn_norm", "post_attention_norm"): shape for name, shape in FFN.items()}


def attention(kv_heads=2, size=64, normed=False):
    narrow = (kv_heads * size, W)
    block = {
        "attn_q": (4 * size, W),
        "attn_k": narrow,
        "attn_v": narrow,
        "attn_output": (W, 4 * size),
    }
    return NORM | block | ({"attn_q_norm": (size,), "attn_k_norm": (size,)} if normed else {})


GEMMA4 = WINDOW | {
    "attention.head_count_kv": [2, 1, 2, 1],
    "attention.sliding_window_pattern": [True, False, True, False],
    "attention.key_length": 128,
    "attention.value_length": 128,
    "attention.key_length_swa": 64,
    "attention.value_length_swa": 64,
    "rope.dimension_count": 128,
    "rope.dimension_count_swa": 64,
    "embedding_length_per_layer_input": 0,
}
GEMMA4_BLOCKS = [
    attention(normed=True) | FFN | POST,
    attention(1, 128, normed=True) | FFN | POST | {"rope_freqs": (64,)},
] * 2
LAYOUTS = {
    "an ignored window": ("llama", WINDOW, [attention() | FFN] * 2),
    "Phi-3's window": (
        "phi3",
        WINDOW,
        [attention() | {"ffn_norm": (W,), "ffn_up": (2 * INNER, W), "ffn_down": (W, INNER)}] * 2,
    ),
    "windows by period": ("gemma3", WINDOW, [attention(normed=True) | FFN | POST] * 7),
    "heads and windows by layer": ("gemma4", GEMMA4, GEMMA4_BLOCKS),
    "shared caches": ("gemma4", GEMMA4 | {"attention.shared_kv_layers": 2}, GEMMA4_BLOCKS),
    "a latent": (
        "deepseek2",
        PLAIN
        | {
            "attention.head_count_kv": 1,
            "attention.key_length": 160,
            "attention.value_length": 128,
            "attention.key_length_mla": 96,
            "attention.value_length_mla": 64,
            "attention.kv_lora_rank": 128,
            "attention.q_lora_rank": 0,
            "rope.dimension_count": 32,
            "leading_dense_block_count": 2,
            "expert_feed_forward_length": 64,
            "expert_shared_count": 0,
        },
        [LATENT | FFN] * 2,
    ),
    "Mamba 2 alone": (
        "mamba2",
        SSM | {"attention.head_count": 8, "attention.head_count_kv": 0, "feed_forward_length": 0},
        [MAMBA2] * 2,
    ),
    "one block in each layer": (
        "nemotron_h",
        PLAIN
        | SSM
        | {"attention.head_count_kv": [0, 2, 0, 0], "feed_forward_length": [0, 0, INNER, 0]},
        [MAMBA2, attention(), NORM | {"ffn_up": (INNER, W), "ffn_down": (W, INNER)}, MAMBA2],
    ),
    "a delta net": (
        "qwen35",
        PLAIN | SSM | {"full_attention_interval": 4, "rope.dimension_sections": [11, 11, 10, 0]},
        [DELTA | QWEN_FFN] * 3 + [attention(normed=True) | {"attn_q": (512, W)} | QWEN_FFN],
    ),
    "short convolutions": (
        "lfm2",
        PLAIN | {"attention.head_count_kv": [0, 2, 0], "shortconv.l_cache": 3},
        [CONV | FFN, attention(normed=True) | FFN, CONV | FFN],
    ),
}


@pytest.mark.slow
@pytest.mark.usefixtures("llama_cpp")
@pytest.mark.parametrize("batch", [1, 3])
@pytest.mark.parametrize("kind", LAYOUTS)
def test_the_cache_is_the_one_that_llama_cpp_allocates(folder, kind, batch):
    path = write_layout(folder / "m.gguf", *LAYOUTS[kind])
    command = f"llama-batched-bench -m m.gguf -c {CONTEXT * batch} -t 1 -v -fit off"
    ran = subprocess.run(
        [*command.split(), "-npp", "1", "-ntg", "1", "-npl", str(batch)],
        capture_output=True,
        text=True,
        errors="replace",
        check=False,
    )
    assert ran.returncode == 0, re.findall(".*(?:error|ASSERT).*", ran.stderr)
    buffers = re.findall(r"(?:KV|RS) buffer size = +([\d.]+) MiB", ran.stderr)
    model = read_gguf(path)
    counted = cache_bytes(Usage("llama.cpp", model, as_stored(model), CONTEXT, batch))
    assert counted / 2**20 == pytest.approx(sum(map(float, buffers)), abs=0.011)
