"""Tiny model files for the commands that take one."""

import numpy as np
import pytest


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    import transformers

    sizes = {
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
    }
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=64, **sizes))
    model.generation_config.eos_token_id = list(range(64))
    model.save_pretrained(path := tmp_path_factory.mktemp("llama"))
    return path


def write_onnx(path, noisy=False):
    import onnx
    from onnx import TensorProto, helper, numpy_helper

    weight = numpy_helper.from_array(
        np.random.default_rng(0).standard_normal((32, 16), np.float32), "w"
    )
    nodes = [
        helper.make_node("MatMul", ["x", "w"], ["h"]),
        helper.make_node("RandomUniformLike" if noisy else "Relu", ["h"], ["y"]),
    ]
    x = helper.make_tensor_value_info("x", TensorProto.FLOAT, ["batch", "frames", 32])
    y = helper.make_tensor_value_info("y", TensorProto.FLOAT, ["batch", "frames", 16])
    graph = helper.make_graph(nodes, "g", [x], [y], [weight])
    onnx.save(
        helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 17)]), path
    )


USE = """
import json, sys, numpy as np
sys.path.insert(0, "out")
import load
inputs = {name: np.ones(shape, dtype) for name, (shape, dtype) in load.INPUTS.items()}
print(json.dumps([run(inputs)[0].tolist() for run in load.load()]))
assert "jido" not in sys.modules
"""
