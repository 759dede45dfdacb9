"""Small models for the real engines, most of them with random weights."""

import json
from pathlib import Path

import gguf
import numpy as np

_REAL_FILES = ["config.json", "tokenizer.json", "model.safetensors"]


def write_gguf(
    path,
    layers=2,
    width=256,
    heads=4,
    kv_heads=2,
    vocabulary=512,
    quantization="Q8_0",
    reads_text=False,
    inner=None,
):
    """A Llama whose feed-forward width is three times its own, unless `inner` gives it."""
    inner = inner or 3 * width
    kind, rng = gguf.GGMLQuantizationType[quantization], np.random.default_rng(0)
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(4096)
    writer.add_embedding_length(width)
    writer.add_block_count(layers)
    writer.add_feed_forward_length(inner)
    writer.add_head_count(heads)
    writer.add_head_count_kv(kv_heads)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_rope_dimension_count(width // heads)
    writer.add_vocab_size(vocabulary)
    writer.add_tokenizer_model("llama" if reads_text else "no_vocab")
    if reads_text:  # Byte by byte.
        tokens = ["<unk>", "<s>", "</s>", *(f"<0x{n:02X}>" for n in range(256))]
        writer.add_token_types([2, 3, 3, *[6] * 256, *[1] * (vocabulary - len(tokens))])
        writer.add_token_list([*tokens, *(f"<{n}>" for n in range(vocabulary - len(tokens)))])
        writer.add_token_scores([0.0] * vocabulary)
    writer.add_file_type(
        gguf.LlamaFileType[("ALL_" if quantization == "F32" else "MOSTLY_") + quantization]
    )

    def matrix(name, rows, columns):
        values = 0.02 * rng.standard_normal((rows, columns), np.float32)
        writer.add_tensor(f"{name}.weight", gguf.quantize(values, kind), raw_dtype=kind)

    def norm(name):
        writer.add_tensor(f"{name}.weight", np.ones(width, np.float32))

    matrix("token_embd", vocabulary, width)
    for layer in range(layers):
        narrow = width // heads * kv_heads
        rows = {"attn_q": width, "attn_k": narrow, "attn_v": narrow, "attn_output": width}
        for name, count in {**rows, "ffn_gate": inner, "ffn_up": inner}.items():
            matrix(f"blk.{layer}.{name}", count, width)
        matrix(f"blk.{layer}.ffn_down", width, inner)
        norm(f"blk.{layer}.attn_norm")
        norm(f"blk.{layer}.ffn_norm")
    norm("output_norm")
    matrix("output", vocabulary, width)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def write_layout(path, architecture, settings, blocks, width=256):
    """Any architecture, in zeros. `blocks` has each layer's tensors, in NumPy's order of axes."""
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_tokenizer_model("no_vocab")
    common = {
        "context_length": 32768,
        "embedding_length": width,
        "block_count": len(blocks),
        "vocab_size": 512,
        "attention.layer_norm_rms_epsilon": 1e-5,
    }
    adders = {int: writer.add_uint32, float: writer.add_float32, list: writer.add_array}
    for key, value in (common | settings).items():
        adders[type(value)](f"{architecture}.{key}", value)
    tensors = {"token_embd": (512, width), "output_norm": (width,)}
    for number, block in enumerate(blocks):
        tensors |= {
            name if "rope" in name else f"blk.{number}.{name}": shape
            for name, shape in block.items()
        }
    if architecture == "lfm2":
        tensors["token_embd_norm"] = tensors.pop("output_norm")
    for name, shape in tensors.items():
        whole = name.endswith((".bias", ".ssm_a", ".ssm_d"))
        writer.add_tensor(name if whole else f"{name}.weight", np.zeros(shape, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


NET = """
import torch
from torch import nn

class Block(nn.Module):
    def forward(self, x):
        return x.relu()

class Net(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(width, 256), Block(), nn.Linear(256, 10))

    def forward(self, x):
        return self.layers(x)

def get_init_inputs():
    return [64]

def get_inputs():
    return [torch.randn(2, 64)]
"""
SENTENCES = [
    "The train to the coast leaves at seven.",
    "Add the flour slowly, and stir until the sauce thickens.",
    "Prices rose less than the bank had expected.",
    "She scored twice in the second half.",
    "Restart the server after you change its settings.",
    "Rain is likely tomorrow.",
    "The museum has returned the statue to the town where it was found.",
    "My order never came, and nobody answers the phone.",
]


def write_classifier(path):
    """A BERT with two classes, and a tokenizer for `SENTENCES`."""
    import transformers

    words = sorted({word for line in SENTENCES for word in line.lower().strip(".").split()})
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words]
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2}
    config = transformers.BertConfig(
        vocab_size=len(tokens), num_hidden_layers=1, max_position_embeddings=32, **sizes
    )
    transformers.set_seed(0)
    transformers.BertForSequenceClassification(config).save_pretrained(path)
    (path / "vocab.txt").write_text("\n".join(tokens))
    return path


def write_real_gguf(path, name="HuggingFaceTB/SmolLM2-135M-Instruct"):
    """A published Llama in 16 bits, with its tokenizer."""
    import huggingface_hub
    from safetensors.torch import load_file

    folder = Path(huggingface_hub.snapshot_download(name, allow_patterns=_REAL_FILES))
    config = json.loads((folder / "config.json").read_text())
    tokenizer = json.loads((folder / "tokenizer.json").read_text(encoding="utf-8"))["model"]
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads["q_proj"])
    writer.add_head_count_kv(heads["k_proj"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(tokenizer["vocab"], key=tokenizer["vocab"].get))
    writer.add_token_merges([m if isinstance(m, str) else " ".join(m) for m in tokenizer["merges"]])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for key, tensor in load_file(folder / "model.safetensors").items():
        values = (tensor.half() if tensor.ndim == 2 else tensor.float()).numpy()
        if count := heads.get(key.split(".")[-2]):  # llama.cpp rotates neighbours, not halves.
            pairs = values.reshape(count, 2, -1, values.shape[-1]).swapaxes(1, 2)
            values = pairs.reshape(values.shape)
        writer.add_tensor(names.get_name(key, try_suffixes=[".weight"]), values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
