"""The written loaders for a forward pass on PyTorch: of transformers, timm or a Python file."""

import os
import runpy
import sys
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from jido.backends.loaders.shapes import AnyShape, Arrays, Run
from jido.backends.torch_device import allow_tf32
from jido.backends.torch_forward import ModeCaller, readied
from jido.backends.torch_modules import OfTensors, built, example_arguments, seed
from jido.dtypes import Array


def prepare_torch(setup: Mapping[str, Any]) -> tuple[Any, Any]:
    """The device and the dtype, after giving the process the settings that were measured."""
    kind = setup["device"]
    torch.set_num_threads(setup["threads"])
    allow_tf32(False)
    if kind == "rocm":
        os.environ.setdefault("PYTORCH_MIOPEN_SUGGEST_NHWC", "1")
    if kind in ("cuda", "rocm", "xpu"):
        torch.backends.cudnn.benchmark = kind != "rocm"
    seed(0)  # A checkpoint may lack some weights.
    device = torch.device({"rocm": "cuda", "metal": "mps"}.get(kind, kind))
    return device, getattr(torch, setup["torch_dtype"])


def _streams(
    setup: Mapping[str, Any], network: Any, function: Any, device: Any, dtype: Any
) -> list[Run]:
    readied(network.eval().requires_grad_(False), device, setup["mode"], setup["dtype"] == "int8")
    varying = [at for at, name in enumerate(setup["inputs"]) if name in setup["varying"]]
    caller = ModeCaller(function, setup["mode"], varying)

    def on_host(tensor: Any) -> Array:
        kind = torch.float32 if tensor.is_floating_point() else None
        values: Array = tensor.to("cpu", kind, copy="graph" in setup["mode"]).numpy()
        return values

    def call(inputs: Arrays) -> Arrays:
        # The count belongs to the thread, and setting it empties oneDNN's cache of kernels.
        if torch.get_num_threads() != setup["threads"]:
            torch.set_num_threads(setup["threads"])
        floats = ((x, dtype if x.dtype.kind == "f" else None) for x in inputs.values())
        tensors = caller.arranged([torch.tensor(x, dtype=own, device=device) for x, own in floats])
        with torch.inference_mode():
            return dict(zip(setup["outputs"], map(on_host, caller(tensors)), strict=True))

    return AnyShape(setup, lambda _: [call] * setup["streams"]).streams()


def from_transformers(folder: Path, setup: Mapping[str, Any], dtype: Any) -> Any:
    import transformers

    where = {"trust_remote_code": setup["trust_remote_code"], "local_files_only": True}
    kind = getattr(transformers, setup["loader"])
    return kind.from_pretrained(folder / "model", dtype=dtype, **where)


def of_transformers(folder: Path, setup: Mapping[str, Any]) -> list[Run]:
    device, dtype = prepare_torch(setup)
    network = from_transformers(folder, setup, dtype)
    inputs, outputs, options = list(setup["inputs"]), setup["outputs"], setup["options"]

    def forward(*tensors: Any) -> list[Any]:
        found = network(**dict(zip(inputs, tensors, strict=True)), **options)
        return [found[name] for name in outputs]

    return _streams(setup, network, forward, device, dtype)


def of_timm(folder: Path, setup: Mapping[str, Any]) -> list[Run]:
    import timm

    device, dtype = prepare_torch(setup)
    network = timm.create_model(f"local-dir:{folder / 'model'}", pretrained=True).to(dtype)
    return _streams(setup, network, OfTensors(network, [torch.empty(0)]), device, dtype)


@cache
def load_module(path: str) -> Any:
    sys.path.append(str(Path(path).parent))
    return SimpleNamespace(**runpy.run_path(path, run_name="tuned_model"))


def of_module(folder: Path, setup: Mapping[str, Any]) -> list[Run]:
    device, dtype = prepare_torch(setup)
    path, before = str(folder / setup["file"]), os.getcwd()
    os.chdir(folder / setup["directory"] if setup["directory"] else before)  # For relative paths.
    try:
        network = built(path, lambda *given, **named: _member(path, setup, given, named))
        count = len(setup["inputs"])
        arguments = example_arguments(path) if setup["examples"] else [torch.empty(0)] * count
    finally:
        os.chdir(before)
    torch.set_default_dtype(dtype)  # For the tensors that its forward pass makes.
    module = OfTensors(network.to(dtype), arguments)
    return _streams(setup, module, module, device, dtype)


def _member(path: str, setup: Mapping[str, Any], given: Any, named: Any) -> Any:
    found = getattr(load_module(path), setup["member"])
    return found(*given, **named) if setup["is_called"] else found
