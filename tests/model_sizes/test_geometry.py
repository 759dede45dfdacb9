"""A model's dimensions, against those that transformers, gguf and llama.cpp find."""

import json
import subprocess

import gguf
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from jido import tables
from jido.errors import UsageError
from jido.model_sizes.geometry import read_config, read_gguf
from tests.support.advised import DEEPSEEK_V3, LLAMA_8B, QWEN_30B_A3B, config
from tests.support.tiny_models import write_gguf

in_one_folder = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])


@pytest.mark.slow
@pytest.mark.parametrize("family", tables.load("families")["config"])
def test_each_familys_formula_counts_what_transformers_builds(folder, family):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    sparse = {"num_experts_per_tok": 6} if family == "deepseek_v2" else {}
    built_as = tables.load("families")["config"][family].get("built_as", family)
    described = transformers.AutoConfig.for_model(built_as, **sparse)
    with torch.device("meta"):
        if family.startswith("qwen3_vl"):  # It has no class with an output layer of its own.
            built = transformers.AutoModel.from_config(described)
            described.tie_word_embeddings = True
        else:
            built = transformers.AutoModelForCausalLM.from_config(described)
    found = read_config(config(folder, described.to_dict() | {"model_type": family}))
    assert found.parameters == pytest.approx(built.num_parameters(), rel=0.004)
    assert found.counted == "formula"


@pytest.mark.parametrize(
    ("values", "total", "active"),
    [(LLAMA_8B, 8.03, 8.03), (QWEN_30B_A3B, 30.5, 3.35), (DEEPSEEK_V3, 671, 37.5)],
)
def test_published_sizes(folder, values, total, active):
    found = read_config(config(folder, values))
    billions = found.parameters / 1e9, found.active_parameters / 1e9
    assert billions == pytest.approx((total, active), rel=0.005)


def test_what_shrinks_a_cache(folder):
    def read(**changes):
        return read_config(config(folder, LLAMA_8B | changes))

    assert read_config(config(folder, DEEPSEEK_V3)).latent_size == 576
    assert read(model_type="gemma3_text", sliding_window=1024).sliding_layers == 27
    assert read(model_type="mistral", sliding_window=4096).sliding_layers == 32
    assert (
        read(model_type="qwen2", sliding_window=4096, use_sliding_window=False).sliding_layers == 0
    )


def test_a_multimodal_model_is_read_by_its_text_part(folder):
    outer = {"architectures": ["XForConditionalGeneration"], "text_config": LLAMA_8B}
    found = read_config(config(folder, outer))
    assert (found.layers, found.counted) == (32, "roughly")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows(folder, encoding):
    (folder / "c.json").write_text(json.dumps(LLAMA_8B, indent=1), encoding, newline="\r\n")
    assert read_config(folder / "c.json") == read_config(config(folder, LLAMA_8B))


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ([], "not a JSON object"),
        ({}, "gives no num_hidden_layers"),
        (LLAMA_8B | {"hidden_size": "wide"}, "hidden_size is 'wide'"),
        (LLAMA_8B | {"num_hidden_layers": 10**9}, "no model has"),
        (LLAMA_8B | {"model_type": "bert", "architectures": ["BertModel"]}, "not a decoder"),
    ],
)
def test_a_config_that_cannot_be_used(folder, values, cause):
    with pytest.raises(UsageError, match=cause):
        read_config(config(folder, values))


@in_one_folder
@given(
    key=st.sampled_from([*DEEPSEEK_V3, "text_config", "layer_types", "sliding_window"]),
    value=st.none() | st.integers() | st.floats() | st.text(max_size=3) | st.lists(st.booleans()),
)
def test_any_value_gives_a_geometry_or_names_the_file(folder, key, value):
    try:
        outcome = read_config(config(folder, DEEPSEEK_V3 | {key: value})).parameters > 0
    except UsageError as error:
        outcome = "config.json" in str(error)
    assert outcome


def test_a_gguf_as_its_own_reader_sees_it(folder):
    path = write_gguf(folder / "m.gguf", layers=3, quantization="Q4_0")
    found, tensors = read_gguf(path), gguf.GGUFReader(path).tensors
    assert found.parameters == sum(tensor.n_elements for tensor in tensors)
    assert found.tensor_bytes == sum(tensor.n_bytes for tensor in tensors)
    assert (found.quantization, found.layers, found.kv_heads, found.head_size) == ("Q4_0", 3, 2, 64)


@pytest.mark.parametrize("order", list(gguf.GGUFEndian))
def test_experts_and_windows_behind_a_real_vocabulary(folder, order):
    writer = gguf.GGUFWriter(folder / "m.gguf", "gpt-oss", endianess=order)
    writer.add_token_list([f"token{n}" for n in range(150_000)])
    writer.add_token_types([1] * 150_000)
    writer.add_block_count(4)
    writer.add_embedding_length(32)
    writer.add_head_count(2)
    writer.add_sliding_window(128)
    writer.add_expert_count(8)
    writer.add_expert_used_count(2)
    writer.add_tensor("token_embd.weight", np.ones((100, 32), np.float16))
    writer.add_tensor("blk.0.ffn_up_exps.weight", np.ones((8, 10, 32), np.float16))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    found = read_gguf(folder / "m.gguf")
    assert (found.parameters, found.active_parameters) == (3200 + 2560, 3200 + 640)
    assert (found.sliding_layers, found.lookup_bytes, found.quantization) == (2, 0, "F16")


@pytest.mark.usefixtures("llama_cpp")
def test_any_part_of_a_split_gguf_stands_for_the_whole(folder):
    whole = write_gguf(folder / "m.gguf")
    split = ["llama-gguf-split", "--split-max-tensors", "8", whole, folder / "part"]
    subprocess.run(split, check=True, capture_output=True)
    parts = sorted(folder.glob("part-*"))
    assert [read_gguf(part) for part in parts] == [read_gguf(whole)] * 3
    parts[2].unlink()
    with pytest.raises(UsageError, match="00003-of-00003"):
        read_gguf(parts[0])


@pytest.mark.parametrize("kept", [0, 4, 30, 700, 1_000_000])
def test_a_download_that_was_cut_short(folder, kept):
    path = write_gguf(folder / "m.gguf")
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(UsageError, match=r"cut short|does not begin"):
        read_gguf(path)


@in_one_folder
@given(at=st.integers(4, 1800), byte=st.integers(0, 255))
def test_a_damaged_header_gives_a_geometry_or_names_the_file(folder, at, byte):
    content = bytearray(write_gguf(folder / "m.gguf", width=64, vocabulary=32).read_bytes())
    content[at] = byte
    (folder / "m.gguf").write_bytes(content)
    try:
        outcome = read_gguf(folder / "m.gguf").parameters > 0
    except UsageError as error:
        outcome = "m.gguf" in str(error)
    assert outcome
