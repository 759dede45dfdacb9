"""Models whose layers differ: their parameters, their caches in each engine, and refusals."""

import json
import math
import struct
import sysconfig
import venv
from pathlib import Path

import pytest

from jido.analysis import footprint
from jido.errors import UsageError
from jido.hardware.environments import MANIFEST, python_in
from jido.model_sizes.geometry import read_config, read_gguf
from tests.support.advised import (
    DEEPSEEK_V3,
    GIB,
    LLAMA_8B,
    LLAMA_70B,
    ask,
    config,
    h100,
    laptop,
    option,
    refitted,
)
from tests.support.rigs import SHARED, needs_shared

PUBLISHED = SHARED / "measurements" / "model-configs"
MIB = 1 << 20

SMALL = LLAMA_8B | {
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "vocab_size": 1024,
}
HYBRID = {
    "model_type": "nemotron_h", "hybrid_override_pattern": "MEM*EM", "hidden_size": 1024,
    "num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 128, "mamba_num_heads": 32,
    "mamba_head_dim": 64, "ssm_state_size": 128, "n_groups": 8, "conv_kernel": 4,
    "intermediate_size": 1024, "moe_intermediate_size": 1024, "n_routed_experts": 64,
    "moe_shared_expert_intermediate_size": 2048, "num_experts_per_tok": 4, "vocab_size": 1024,
}  # fmt: skip
GEMMA4 = SMALL | {
    "model_type": "gemma4_text", "layer_types": ["sliding_attention", "full_attention"] * 2,
    "sliding_window": 128, "global_head_dim": 128, "num_global_key_value_heads": 1,
    "hidden_size_per_layer_input": 16, "vocab_size_per_layer_input": 1024,
}  # fmt: skip
MIXTURE = {"num_experts": 8, "top_k_experts": 2, "moe_intermediate_size": 96}
VARIANTS = {
    "blocks": HYBRID,
    "latent experts": HYBRID | {"moe_latent_size": 256},
    "keys as values": GEMMA4 | MIXTURE | {"enable_moe_block": True, "attention_k_eq_v": True},
    "no inputs by layer": GEMMA4 | {"hidden_size_per_layer_input": 0},
    "shared caches": GEMMA4 | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True},
    "ERNIE's experts": SMALL
    | {
        "model_type": "ernie4_5_moe",
        "moe_num_experts": 8,
        "moe_k": 2,
        "moe_intermediate_size": 96,
        "moe_layer_end_index": 2,
    },
    "a latent": DEEPSEEK_V3 | {"num_hidden_layers": 4},
}


def cache(model, engine, context):
    weights = footprint.as_dtype(model, "bf16")
    return footprint.cache_bytes(footprint.Usage(engine, model, weights, context, 1))


@pytest.fixture
def without_transformers(tmp_path, monkeypatch):
    monkeypatch.setenv("JIDO_PYTHON", str(environment_sharing(tmp_path / "bare", "numpy*")))


def environment_sharing(folder, pattern):
    """The interpreter of a new environment, with those of this one's packages that match."""
    venv.create(folder, symlinks=True)
    (packages,) = folder.glob("lib/*/site-packages")
    for package in Path(sysconfig.get_path("purelib")).glob(pattern):
        (packages / package.name).symlink_to(package)
    return python_in(folder)


def write_safetensors(path, shapes, dtype="BF16", width_bytes=2):
    header, end = {}, 0
    for name, shape in shapes.items():
        start, end = end, end + width_bytes * math.prod(shape)
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    path.write_bytes(struct.pack("<Q", len(text)) + text + bytes(end))
    return end


TENSORS = {"model.embed_tokens.weight": [1024, 256], "lm_head.weight": [1024, 256]}
TENSORS |= {f"model.layers.{n}.mlp.down_proj.weight": [256, 96] for n in range(4)}
IN_TENSORS = 2 * 1024 * 256 + 4 * 256 * 96


@needs_shared
@pytest.mark.usefixtures("without_transformers")
def test_published_configs_are_right_or_refused():
    errors = {}
    for name, count in json.loads((PUBLISHED / "parameters.json").read_text()).items():
        try:
            errors[name] = abs(read_config(PUBLISHED / name).parameters / count - 1)
        except UsageError as error:
            assert "transformers is not installed" in str(error)  # noqa: PT017
    assert len(errors) >= 17
    assert max(errors.values()) < 0.02


@needs_shared
@pytest.mark.slow
def test_a_published_config_without_a_formula_is_built():
    pytest.importorskip("transformers", "5.27")
    found = read_config(PUBLISHED / "deepseek-ai--DeepSeek-V4-Flash_config.json")
    assert (found.parameters, found.active_experts) == (284_332_230_231, 6)
    # Its experts are in MXFP4, and not in its method's fp8.
    assert found.expert_bytes == found.expert_parameters * 4.25 / 8


@needs_shared
def test_the_shared_files_with_mixed_layers():
    header = read_gguf(SHARED / "faults/models/mixed-layers-header.gguf")
    assert 2.7 <= cache(header, "llama.cpp", 131072) / GIB <= 2.8
    mixed = read_config(SHARED / "faults/models/mixed-layers-config.json")
    assert [(each.values, each.window) for each in mixed.caches] == [(4096, 1024), (8192, None)]
    assert read_config(SHARED / "faults/models/hybrid-config.json").parameters == 307_012_896


def test_a_hybrid_has_one_cache_and_three_states(folder):
    found = read_config(config(folder, HYBRID))
    assert (found.parameters, found.counted) == (307_012_896, "formula")
    state = 3 * 4 * (3 * 4096 + 2048 * 128)
    assert cache(found, "llama.cpp", 32768) == 32 * MIB + state


@pytest.mark.slow
@pytest.mark.parametrize("name", VARIANTS)
def test_the_formula_gives_the_tensors_and_caches_that_transformers_makes(folder, name):
    pytest.importorskip("transformers", "5.27")
    from jido.worker import meta_model

    found, built = read_config(config(folder, VARIANTS[name])), meta_model.describe(VARIANTS[name])
    assert found.counted == "formula"
    assert found.parameters == pytest.approx(
        sum(map(math.prod, built["shapes"].values())), rel=0.002
    )
    made = [
        (x["kv_heads"] * (x["key_size"] + x["value_size"]), x["window"] or 0)
        for x in built["layers"]
        if "kv_heads" in x
    ]
    counted = [(x.values, x.window or 0) for x in found.caches for _ in range(x.layers)]
    assert sorted(counted) == sorted(made)
    # transformers keeps one more step of each convolution than it needs.
    assert found.state_values == pytest.approx(sum(x["state"] for x in built["layers"]), rel=0.02)


@pytest.mark.slow
def test_transformers_sizes_a_family_without_a_formula_and_runs_no_code_of_the_models(folder):
    pytest.importorskip("transformers", "5.27")
    (folder / "own.py").write_text("open('ran', 'w')")
    values = SMALL | {"model_type": "arcee", "auto_map": {"AutoConfig": "own.Config"}}
    found = read_config(config(folder, values))
    layer = 2 * 256 * (256 + 128) + 2 * 256 * 512 + 2 * 256  # Its feed-forward block has no gate.
    assert (found.parameters, found.counted) == (4 * layer + 2 * 1024 * 256 + 256, "tensors")
    assert cache(found, "vllm", 1024) == 4 * 1024 * 256 * 2
    assert not (folder / "ran").exists()


@pytest.mark.slow
@pytest.mark.usefixtures("without_transformers")
def test_transformers_is_that_of_the_measured_interpreter_or_of_jido_setup(folder, monkeypatch):
    pytest.importorskip("transformers", "5.27")
    monkeypatch.setenv("JIDO_HOME", str(folder / "home"))
    path = config(folder, SMALL | {"model_type": "arcee"})
    with pytest.raises(UsageError, match=r"not installed with PyTorch in \S+/bare/bin/python"):
        read_config(path)
    managed = folder / "home" / "envs" / "pytorch"
    environment_sharing(managed, "*")
    (managed / MANIFEST).write_text('{"build": "cpu"}')
    assert read_config(path).counted == "tensors"


@pytest.mark.slow
def test_structure_that_transformers_would_pass_over_is_refused(folder):
    pytest.importorskip("transformers")
    with pytest.raises(UsageError, match="transformers does not read n_fine_experts"):
        read_config(config(folder, SMALL | {"n_fine_experts": 64}))


@pytest.mark.usefixtures("without_transformers")
@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "new"}, "the family 'new'"),
        ({"n_fine_experts": 64}, "its n_fine_experts"),
        ({"block_configs": [{"attention": None}]}, "its block_configs"),
        ({"layer_types": ["linear_attention", "full_attention"] * 2}, "'recurrent' layers"),
        ({"model_type": "qwen2", "sliding_window": 64, "use_sliding_window": True}, "each layer"),
    ],
)
def test_what_is_not_understood_is_refused_with_a_remedy(folder, changes, cause):
    with pytest.raises(UsageError, match=f"(?s){cause}.*not installed.*A GGUF"):
        read_config(config(folder, SMALL | changes))


def test_safetensors_count_any_plain_family_with_its_towers_apart(folder):
    others = {"visual.blocks.0.weight": [100, 10], "model.layers.4.eh_proj.weight": [256, 512]}
    write_safetensors(folder / "model.safetensors", TENSORS | others)
    found = read_config(config(folder, SMALL | {"model_type": "new"}))
    assert (found.parameters, found.tower_parameters, found.counted) == (
        IN_TENSORS,
        1000,
        "tensors",
    )
    assert footprint.as_dtype(found, "bf16").total == 2 * (IN_TENSORS + 1000)


def test_packed_safetensors_give_bytes_and_no_count(folder):
    size = write_safetensors(folder / "model.safetensors", TENSORS, "I32", 4)
    found = read_config(config(folder, SMALL | {"quantization_config": {"quant_method": "new"}}))
    assert (found.counted, footprint.as_published(found).total) == ("formula", size)


@pytest.mark.parametrize("second", [None, b"", b"version https://git-lfs.github.com/spec/v1"])
def test_a_checkpoint_with_a_part_missing_is_not_counted(folder, second):
    write_safetensors(folder / "1.safetensors", TENSORS)
    if second is not None:
        (folder / "2.safetensors").write_bytes(second)
    parts = {"weight_map": {"a": "1.safetensors", "b": "2.safetensors"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(parts))
    assert read_config(config(folder, SMALL)).counted == "formula"


@pytest.mark.parametrize("family", ["mistral", "phi3"])
def test_each_engine_keeps_its_own_share_of_a_window(folder, family):
    model = read_config(config(folder, LLAMA_8B | {"model_type": family, "sliding_window": 4096}))
    found = [cache(model, engine, 32768) / MIB for engine in ("llama.cpp", "vllm", "pytorch")]
    assert found == [4096, 1536, 512]


def test_transformers_caches_a_latent(folder):
    assert cache(read_config(config(folder, DEEPSEEK_V3)), "pytorch", 32768) == 61 * 576 * 2 * 32768


def test_qwen_72b_falls_back_for_its_feed_forward_width(folder):
    qwen = LLAMA_70B | {"model_type": "qwen2", "intermediate_size": 29568, "vocab_size": 152064}
    weights = footprint.as_gguf(read_config(config(folder, qwen)), "Q4_K_M")
    assert weights.total == pytest.approx(47.4e9, rel=0.005)


def test_context_checkpoints_are_held_to_the_spare_memory(folder):
    machine = laptop(folder)

    def serving(values):
        answer = ask(machine, model=config(folder, values), context=8192, memory="12GiB")
        words = answer.settings.llama_cpp.serving
        return dict(zip(words[::2], map(int, words[1::2]), strict=True)), answer.model.choice

    assert "--ctx-checkpoints" not in serving(LLAMA_8B)[0]
    limits, choice = serving(LLAMA_8B | {"model_type": "gemma2", "sliding_window": 4096})
    each = 16 * 4608 * 8 * 512 * 2
    assert limits["--ctx-checkpoints"] == (12 * GIB - choice.memory_bytes) // 4 // each > 0


@pytest.mark.parametrize("family", ["gemma2", "gemma3_text", "glm4"])
def test_vllm_is_never_told_to_run_these_in_float16(folder, family):
    hopper = h100(folder)
    turing = refitted(hopper, compute_capability="7.5", dtypes=["fp32", "fp16"])
    answer = ask(turing, model=config(folder, LLAMA_8B | {"model_type": family}))
    assert answer.settings.vllm.arguments[:2] == ["--dtype", "float32"]
    assert option(answer, "vllm", "fp32").weights_bytes == 4 * answer.model.geometry.parameters
    awq = {"quantization_config": {"quant_method": "awq", "bits": 4}, "torch_dtype": "float16"}
    path = config(folder, LLAMA_8B | {"model_type": family} | awq)
    assert ask(hopper, model=path).settings.vllm.arguments[:2] == ["--dtype", "bfloat16"]
    assert all(each.engine != "vllm" for each in ask(turing, model=path).model.options)
