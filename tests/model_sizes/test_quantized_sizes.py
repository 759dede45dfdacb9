"""The bytes of quantised checkpoints, from their settings, their index or their files."""

import json
import math

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from jido import tables
from jido.analysis import footprint
from jido.errors import UsageError
from jido.model_sizes import formula, towers
from jido.model_sizes.geometry import read_config
from jido.model_sizes.keys import Keys
from jido.model_sizes.matrices import Names
from tests.model_sizes.test_model_sizes import SMALL, TENSORS, write_safetensors
from tests.support.advised import (
    DEEPSEEK_V3,
    LLAMA_2_7B,
    LLAMA_8B,
    LLAMA_70B,
    QWEN_30B_A3B,
    ask,
    config,
    h100,
    option,
)
from tests.support.h100_runs import h100_files
from tests.support.hub import serving_hub
from tests.support.rigs import DATA

CONFIGS = DATA / "quantized-configs"
# The parameters of LLAMA_8B's parts.
ATTENTION, MLP, TABLE = 32 * 2 * 4096 * (4096 + 1024), 32 * 3 * 4096 * 14336, 128256 * 4096
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128}
FP8 = {"quant_method": "fp8"}
BNB = {"quant_method": "bitsandbytes", "load_in_4bit": True}
NVFP4 = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
INT4 = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 128}
FLOAT4, FLOAT8 = {"num_bits": 4, "type": "float"}, {"num_bits": 8, "type": "float"}
G128 = 4 + 20 / 128
"""Bits for a weight, with a 16-bit scale and a 4-bit zero for each 128."""
SIGLIP = {
    "model_type": "siglip_vision_model", "hidden_size": 1152, "intermediate_size": 4304,
    "num_hidden_layers": 27,
}  # fmt: skip


def compressed(weights=INT4, ignore=("lm_head",), groups=None, **more):
    groups = groups or {"Linear": weights}
    listed = {name: {"targets": [name], "weights": each} for name, each in groups.items()}
    return {"quant_method": "compressed-tensors", "config_groups": listed, "ignore": ignore, **more}


def sized(folder, section, model=LLAMA_8B):
    found = read_config(config(folder, model | {"quantization_config": section}))
    return footprint.as_published(found)


def multimodal(vision):
    return {"model_type": "llava", "text_config": LLAMA_8B, "vision_config": vision}


@pytest.mark.parametrize(
    ("name", "right"),
    [
        ("attention-left-in-16-bits", 5.42e9),
        ("quantisation-inside-text-config", 16.94e9),
        ("gptq-groups-of-32", 5.11e9),
    ],
)
def test_vllms_row_has_the_size_of_the_checkpoint(folder, name, right):
    options = ask(h100(folder), model=CONFIGS / f"{name}.json").model.options
    (row,) = (each for each in options if each.engine == "vllm")
    assert row.fits
    assert row.weights_bytes == pytest.approx(right, rel=0.002)


@pytest.mark.parametrize(
    ("section", "attention", "mlp", "output"),
    [
        (GPTQ, G128, G128, 16),
        (GPTQ | {"bits": 8, "group_size": -1, "lm_head": True}, 8.01, 8.01, 8.01),
        (GPTQ | {"dynamic": {"-:.*attn.*": {}, "+:.*": {"bits": 8}}}, 16, 8 + 24 / 128, 16),
        (GPTQ | {"modules_in_block_to_quantize": [["self_attn"]]}, G128, 16, 16),
        (AWQ | {"group_size": 32, "modules_to_not_convert": ["attn"]}, 16, 4 + 20 / 32, 16),
        (compressed(ignore=[]), 4.125, 4.125, 4.125),
        (compressed(INT4 | {"symmetric": False, "group_size": 32}), 4.625, 4.625, 16),
        (compressed(format="int-quantized"), 8.125, 8.125, 16),
        (compressed(FLOAT4 | {"strategy": "tensor_group", "group_size": 16}), 4.5, 4.5, 16),
        (compressed(FLOAT4 | {"group_size": 32}), 4.25, 4.25, 16),
        (compressed(FLOAT8 | {"strategy": "channel"}), 8, 8, 16),
        (compressed(FLOAT8 | {"strategy": "block", "block_structure": [128, 128]}), 8, 8, 16),
        (compressed(groups={"Linear": INT4, "re:.*self_attn": FLOAT8}), 8, 4.125, 16),
        (compressed(groups={"re:.*mlp": INT4}), 16, 4.125, 16),
        (compressed(ignore=["lm_head", r"re:.*layers\.\d*[02468]\.mlp"]), 4.125, 10.0625, 16),
        (FP8 | {"weight_block_size": [1, 32], "scale_fmt": "ue8m0"}, 8.25, 8.25, 16),
        (FP8 | {"ignored_layers": [f"model.layers.{n}.mlp" for n in range(8)]}, 8, 10, 16),
        (FP8 | {"modules_to_not_convert": ["model.layers.*.self_attn", "gate"]}, 16, 8, 16),
        (BNB, 4.5, 4.5, 16),
        (BNB | {"bnb_4bit_use_double_quant": True}, 4.127, 4.127, 16),
        (BNB | {"llm_int8_skip_modules": ["lm_head", "mlp"]}, 4.5, 16, 16),
        (BNB | {"llm_int8_skip_modules": ["mlp"]}, 4.5, 16, 4.5),
        ({"load_in_8bit": True}, 8.01, 8.01, 16),
        (NVFP4 | {"exclude_modules": ["*self_attn*", "model.layers.32*"]}, 16, 4.5, 16),
        (
            {"quant_algo": "MIXED_PRECISION", "quantized_layers": {"lm_head": NVFP4}},
            *(16, 16, 4.5),
        ),
    ],
)
def test_each_part_has_the_bits_that_the_settings_give_it(folder, section, attention, mlp, output):
    right = (ATTENTION * attention + MLP * mlp + TABLE * (16 + output)) / 8
    assert sized(folder, section).total == pytest.approx(right, rel=0.002)


def test_gptq_stores_a_group_index_that_awq_does_not(folder):
    gptq, awq = (sized(folder, each, LLAMA_2_7B).total for each in (GPTQ, AWQ))
    assert gptq - awq == 4 * 32 * (6 * 4096 + 11008)


@pytest.mark.parametrize(
    ("ignored", "plain_share"),
    [
        (r"re:.*mlp\.(gate|up|gate_up|down)_proj.*", 0),
        ("re:.*mlp.gate$", 0),
        ("re:.*shared_experts.*", 0),
        ("model.layers.3.mlp.experts", 1 / 58),
        ("model.layers.3.mlp.experts.gate_up_proj", 2 / 3 / 58),
        (r"re:.*experts\.\d\..*", 10 / 256),
    ],
)
def test_routed_experts_are_told_from_other_feed_forward_blocks(folder, ignored, plain_share):
    routed = 58 * 256 * 3 * 7168 * 2048
    bits = 16 * plain_share + 4.125 * (1 - plain_share)
    found = sized(folder, compressed(ignore=[ignored]), DEEPSEEK_V3)
    assert found.experts == pytest.approx(routed * bits / 8)


def test_transformers_5_finds_a_skipped_name_only_at_the_ends_of_a_path(folder):
    model = LLAMA_8B | {"transformers_version": "5.27.1"}
    section = BNB | {"llm_int8_skip_modules": ["lm_head", "model.layers.1.mlp", "down_proj"]}
    assert sized(folder, section, model) == sized(folder, section)
    with pytest.raises(UsageError, match="'mlp' matches no matrix"):
        sized(folder, BNB | {"llm_int8_skip_modules": ["mlp"]}, model)


def test_mixtrals_gate_is_only_its_router(folder):
    mixtral = LLAMA_8B | {"model_type": "mixtral", "num_local_experts": 8, "num_experts_per_tok": 2}
    found = sized(folder, AWQ | {"modules_to_not_convert": ["gate"]}, mixtral)
    assert found.experts == 8 * MLP * G128 / 8


def test_mxfp4_is_for_the_experts(folder):
    model = QWEN_30B_A3B | {"model_type": "gpt_oss"}
    skipped = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens"]
    found = sized(folder, {"quant_method": "mxfp4", "modules_to_not_convert": skipped}, model)
    routed = 48 * 128 * 3 * 2048 * 768
    assert found.experts == routed * 4.25 / 8
    assert found.total - found.experts == pytest.approx(2 * (30.532e9 - routed), rel=0.001)


def test_mlx_quantises_the_tables_too_and_is_not_given_to_vllm(folder):
    path = config(folder, LLAMA_70B | {"quantization": {"bits": 4, "group_size": 64}})
    answer = ask(h100(folder), model=path)
    # The size of mlx-community/Llama-3.1-Nemotron-70B-Instruct-HF-4bit.
    assert option(answer, "vllm", "mlx").weights_bytes == 39_688_355_840
    assert (answer.model.choice.engine, answer.settings.vllm) == ("llama.cpp", None)


def test_a_tied_table_is_not_quantised_as_an_output_layer(folder):
    found = sized(folder, compressed(ignore=[]), LLAMA_8B | {"tie_word_embeddings": True})
    assert found.total == pytest.approx((ATTENTION + MLP) * 4.125 / 8 + 2 * TABLE, rel=0.001)


@pytest.mark.parametrize(
    ("section", "bits"),
    [(AWQ, 16), (compressed(ignore=["re:vision_tower.*"]), 16), (compressed(), 4.125)],
)
def test_an_image_encoder_is_counted_in_its_own_form(folder, section, bits):
    alone = sized(folder, section, multimodal(None))
    whole = sized(folder, section, multimodal(SIGLIP))
    assert whole.total - alone.total == pytest.approx(416e6 * bits / 8, rel=0.01)
    assert whole.total - whole.lookup == pytest.approx(alone.total - alone.lookup)


@pytest.mark.parametrize("root", ["model.language_model", "language_model.model", "model"])
def test_a_nested_language_model_has_several_names(folder, root):
    found = sized(folder, FP8 | {"ignored_layers": [f"{root}.layers.*.mlp"]}, multimodal(None))
    assert found.total == pytest.approx(ATTENTION + 2 * MLP + 4 * TABLE, rel=0.001)


@pytest.mark.parametrize(
    ("section", "model", "cause"),
    [
        ({"quant_method": "aqlm", "bits": 2}, LLAMA_8B, "aqlm, and jido knows only"),
        ({"bits": 4}, LLAMA_8B, "no quant_method"),
        (compressed(ignore=["re:.*mixer.*"]), LLAMA_8B, "mixer.*matches no matrix"),
        (compressed(ignore=["model.lm_head"]), LLAMA_8B, "lm_head' matches no matrix"),
        (compressed(ignore=["re:("]), LLAMA_8B, "is no pattern"),
        (compressed(groups={"LlamaMLP": INT4}), LLAMA_8B, "LlamaMLP"),
        (compressed(format="marlin-24"), LLAMA_8B, "marlin-24"),
        (compressed(sparsity_config={"format": "sparse-bitmask"}), LLAMA_8B, "sparsity_config"),
        (NVFP4 | {"quant_algo": "NEW"}, LLAMA_8B, "quant_algo 'NEW'"),
        (AWQ | {"modules_to_not_convert": ["gate"]}, QWEN_30B_A3B, "libraries differ"),
        (BNB, QWEN_30B_A3B, "its experts"),
        ({"quant_method": "mxfp4"}, LLAMA_8B, "only for routed experts"),
        (AWQ, multimodal(SIGLIP | {"model_type": "new"}), "no formula for its encoder"),
        (AWQ, multimodal({"model_type": "new"}), "sizes of its encoder"),
        (NVFP4, multimodal(SIGLIP), "how much of its encoders"),
        (compressed(ignore=["re:.*self_attn"]), multimodal(SIGLIP), "how much of its encoders"),
    ],
)
def test_a_size_that_the_settings_leave_open_is_refused(folder, section, model, cause):
    with pytest.raises(UsageError, match=f"(?s){cause}.*Give its folder"):
        sized(folder, section, model)
    assert read_config(folder / "config.json", with_bytes=False).parameters


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], deadline=None)
@given(
    section=st.sampled_from([GPTQ, AWQ, FP8, BNB, NVFP4, compressed()]),
    key=st.sampled_from(
        [*GPTQ, *compressed(), "dynamic", "weight_block_size", "quant_algo", "format"]
    ),
    value=st.recursive(
        st.none() | st.integers() | st.floats() | st.text(max_size=3),
        lambda inner: st.lists(inner) | st.dictionaries(st.text(max_size=3), inner),
        max_leaves=3,
    ),
)
def test_any_setting_gives_a_size_or_a_refusal(folder, section, key, value):
    try:
        outcome = sized(folder, section | {key: value}, SMALL).total > 0
    except UsageError as error:
        outcome = "config.json" in str(error)
    assert outcome


def test_modelopts_own_file_is_read(folder):
    beside = {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": "FP8"}}
    (folder / "hf_quant_config.json").write_text(json.dumps(beside))
    found = read_config(config(folder, LLAMA_8B)).checkpoint_bytes
    assert found == pytest.approx(ATTENTION + MLP + 4 * TABLE, rel=0.001)


def test_modelopts_own_file_is_fetched_for_a_name(cli, folder):
    beside = {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": "FP8"}}
    files = {"config.json": config(folder, LLAMA_8B).read_bytes(), "model.safetensors": b""}
    files["hf_quant_config.json"] = json.dumps(beside).encode()
    asked = "recommend", "--model=a/b", "--json", "--replay", h100_files(folder) / "recording"
    with serving_hub(folder, files) as (env, paths):
        options = json.loads(cli(*asked, env=env).stdout)["model"]["options"]
    found = next(each["weights_bytes"] for each in options if each["engine"] == "vllm")
    assert found == pytest.approx(ATTENTION + MLP + 4 * TABLE, rel=0.001)
    assert not any("safetensors" in path for path in paths)


def write_index(folder, total, tensor="lm_head.weight"):
    index = {"metadata": {"total_size": int(total)}, "weight_map": {tensor: "1.safetensors"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


@pytest.mark.parametrize(
    ("total", "tensor", "wins"),
    [(5.8e9, "lm_head.weight", True), (16.06e9, "lm_head.weight", False), (7e9, "mtp.fc", False)],
)
def test_an_index_wins_unless_it_is_of_other_weights(folder, total, tensor, wins):
    estimate = sized(folder, AWQ).total
    write_index(folder, total, tensor)
    assert sized(folder, AWQ).total == (total if wins else estimate)


def test_an_index_that_contradicts_the_settings_is_refused(folder):
    write_index(folder, 9.08e9)  # That of an original in fp8.
    with pytest.raises(UsageError, match=r"states 9\.08 GB where its settings give 5\.73 GB"):
        sized(folder, AWQ)
    assert sized(folder, {"quant_method": "unheard-of"}).total == 9.08e9


def test_the_file_of_an_early_autoawq_is_read(folder):
    settings = {"zero_point": True, "q_group_size": 128, "w_bit": 4, "version": "GEMM"}
    (folder / "quant_config.json").write_text(json.dumps(settings))
    assert read_config(config(folder, LLAMA_8B)).checkpoint_bytes == sized(folder, AWQ).total


@pytest.mark.parametrize("section", [AWQ, None])
def test_packed_files_win(folder, section):
    size = write_safetensors(folder / "model.safetensors", TENSORS, "I32", 4)
    assert sized(folder, section, SMALL).total == size


def test_vllm_is_told_its_current_name_for_fp8(folder):
    words = ask(h100(folder), model=config(folder, LLAMA_70B)).settings.vllm.arguments
    assert words[words.index("--quantization") + 1] == "fp8_per_tensor"


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["llama", "phi", "phi3", "glm4", "gptj", "gpt_neox", "opt", "bloom", "starcoder2"]
)
def test_matrices_have_the_names_and_sizes_of_transformers_modules(name):
    transformers = pytest.importorskip("transformers", "5.27")
    import torch

    described = transformers.AutoConfig.for_model(name, num_hidden_layers=2)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(described)
    family = tables.load("families")["config"][name]
    outline = {"layers": 2, "width": described.hidden_size, "vocabulary": 8, "max_context": 8}
    names = Names(formula.sizes(Keys(described.to_dict()), family, outline)["matrices"], family, [])
    for own, module in model.named_modules():
        if isinstance(module, torch.nn.Linear) and module is not model.get_output_embeddings():
            found = sum(names.matrices[n].parameters for n in names.find(own, "exact"))
            assert found == module.weight.numel(), own


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("SiglipVisionModel", SIGLIP | {"num_attention_heads": 16, "vision_use_head": False}),
        ("PixtralVisionModel", {}),
        ("Qwen2VisionTransformerPretrainedModel", {}),
        ("Qwen2_5_VisionTransformerPretrainedModel", {"hidden_size": 1280}),
        ("Qwen3VLVisionModel", {}),
    ],
)
def test_an_encoder_has_about_the_parameters_that_transformers_builds(kind, changes):
    transformers = pytest.importorskip("transformers", "5.27")
    import torch

    folder = {"Qwen2V": "qwen2_vl", "Qwen2_": "qwen2_5_vl"}.get(kind[:6])
    home = getattr(getattr(transformers.models, folder), f"modeling_{folder}") if folder else None
    built = getattr(home or transformers, kind)
    described = built.config_class(**changes)
    with torch.device("meta"):
        count = sum(math.prod(each.shape) for each in built(described).parameters())
    found = towers.count({"vision_config": json.loads(described.to_json_string(False))}, 3584)
    assert found == (pytest.approx(count, rel=0.02), True)
