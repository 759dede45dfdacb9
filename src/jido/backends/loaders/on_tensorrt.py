"""The written loader for TensorRT. Polygraphy, NVIDIA's front end to it, moves the arrays."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from polygraphy.backend import trt  # type: ignore[import-not-found,unused-ignore]

from jido.backends.loaders.shapes import AnyShape, Arrays, Call, Run


def of_file(folder: Path, setup: Mapping[str, Any]) -> list[Run]:
    def build(example: Arrays) -> list[Call]:
        profile = trt.Profile()
        for name, values in example.items():
            profile.add(name, values.shape, values.shape, values.shape)
        network = trt.network_from_onnx_path(str(folder / setup["file"]), strongly_typed=True)
        config = trt.CreateConfig(tf32=False, profiles=[profile])
        runner = trt.TrtRunner(trt.engine_from_network(network, config))
        runner.activate()
        # The runner writes every call's outputs into the same arrays.
        return [lambda inputs: {name: np.array(x) for name, x in runner.infer(inputs).items()}]

    return AnyShape(setup, build).streams()
