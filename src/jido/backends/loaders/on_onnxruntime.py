"""The written loader for ONNX Runtime."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jido.backends.loaders.shapes import AnyShape, Call, Run
from jido.backends.onnxruntime import prepare_runtime, session_on, session_options


def of_file(folder: Path, setup: Mapping[str, Any]) -> list[Run]:
    providers, names = list(map(tuple, setup["config"]["providers"])), setup["outputs"]
    prepare_runtime(setup["device"] == "cuda", providers[0][0])

    def stream() -> Call:
        options = session_options(setup["threads"], takes_turns=False)
        session = session_on(providers, str(folder / setup["file"]), options)
        return lambda inputs: dict(zip(names, session.run(names, inputs), strict=True))

    # Streams of one thread can share a session. Others would share its threads too.
    count = setup["streams"]
    calls = [stream()] * count if setup["threads"] == 1 else [stream() for _ in range(count)]
    return AnyShape(setup, lambda _: calls).streams()
