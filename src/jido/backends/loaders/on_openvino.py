"""The written loader for OpenVINO."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import openvino as ov

from jido.backends.loaders.shapes import AnyShape, Arrays, Call, Run
from jido.backends.openvino import ModelRequest, find_device, reshaped


def of_file(folder: Path, setup: Mapping[str, Any]) -> list[Run]:
    core = ov.Core()
    device = find_device(core, setup["device"])

    def stream(request: ModelRequest) -> Call:
        def call(inputs: Arrays) -> Arrays:
            request.feed(inputs)()
            return request.outputs()

        return call

    def build(example: Arrays) -> list[Call]:
        model = reshaped(core.read_model(folder / setup["file"]), example, setup["varying"])
        compiled = core.compile_model(model, device, setup["config"])
        return [stream(ModelRequest(compiled)) for _ in range(setup["streams"])]

    return AnyShape(setup, build).streams()
