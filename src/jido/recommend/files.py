"""Settings as files that are ready to use."""

import shlex
from pathlib import Path

from jido.config.seal import is_unedited, sealed
from jido.errors import JidoError, failing_to
from jido.schema.recommendation import EngineSettings, Launch

_MARK = "# Written by jido recommend."

_PYTORCH = '''"""Call configure() once, then prepare(model); run it under torch.inference_mode()."""

import torch

DEVICE = torch.device({device!r})
DTYPE = torch.{dtype}
COMPILE = {compile!r}


def configure():
    torch.set_num_threads({threads})
    torch.set_float32_matmul_precision({matmul_precision!r})
    if DEVICE.type == "cuda" and not torch.version.hip:  # On ROCm the search takes minutes.
        torch.backends.cudnn.benchmark = True  # Turn it off if input sizes keep changing.


def prepare(model):
    model = model.eval().to(DEVICE, DTYPE)
    return torch.compile(model) if COMPILE else model
'''
_ONNXRUNTIME = '''"""session(path) opens a model, and fails if the provider does not load."""

import onnxruntime

PROVIDERS = {providers!r}


def session(model):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = {intra_op_num_threads}
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
    opened = onnxruntime.InferenceSession(model, options, PROVIDERS)
    if opened.get_providers()[0] != PROVIDERS[0][0]:
        raise RuntimeError(PROVIDERS[0][0] + " did not load, and the CPU would have run instead")
    return opened
'''
_OPENVINO = '''"""compile_model(model) takes a path or an openvino.Model."""

import openvino

DEVICE = {device!r}
CONFIG = {config!r}


def compile_model(model):
    return openvino.Core().compile_model(model, DEVICE, CONFIG)
'''


def _exports(variables: dict[str, str]) -> str:
    return "".join(f"export {name}={shlex.quote(value)}\n" for name, value in variables.items())


def _script(launch: Launch | None, program: str, model_flag: str) -> str | None:
    if launch is None:
        return None
    asking = "" if launch.model else 'model="${1:?name the model first}"\nshift\n'
    model = shlex.join(launch.model) or f'{model_flag}"$model"'
    command = f'exec {program} {model} {shlex.join(launch.arguments + launch.serving)} "$@"\n'
    return _exports(launch.variables) + asking + command


def contents(settings: EngineSettings) -> dict[str, str | None]:
    """By file name. None for an engine without settings."""
    openvino = settings.openvino
    bodies = {
        "env.sh": _exports(settings.variables),
        "pytorch_settings.py": _PYTORCH.format(**dict(settings.pytorch)),
        "onnxruntime_settings.py": _ONNXRUNTIME.format(**dict(settings.onnxruntime)),
        "openvino_settings.py": _OPENVINO.format(**dict(openvino)) if openvino else None,
        "llama-server.sh": _script(settings.llama_cpp, "llama-server", "--model "),
        "vllm.sh": _script(settings.vllm, "vllm serve", ""),
        "suite.toml": settings.suite,
    }
    return {
        name: body and ("#!/bin/sh\n" if _is_program(name) else "") + f"{_MARK}\n{body}"
        for name, body in bodies.items()
    }


def _is_program(name: str) -> bool:
    return name.endswith(".sh") and name != "env.sh"


def _is_ours(path: Path, text: str | None) -> bool:
    """A file without a seal, as earlier releases wrote, may go if `text` says all that it says."""
    return is_unedited(path, "recommend") or path.read_text("utf-8", "surrogateescape") == text


def write(settings: EngineSettings, folder: Path) -> list[str]:
    """Replaces or removes the unedited files of an earlier recommendation, and no others."""
    files = contents(settings)
    with failing_to(f"write in {folder}"):
        folder.mkdir(parents=True, exist_ok=True)
        foreign = [n for n in files if (folder / n).exists() and not _is_ours(folder / n, files[n])]
        if clash := next((name for name in foreign if files[name]), None):
            raise JidoError(
                f"{folder / clash} is not jido's, or may have been edited. "
                "Move it, or choose another --write."
            )
        for name, text in files.items():
            if text:
                whole = sealed(text, "recommend")
                (folder / name).write_bytes(whole.encode(errors="surrogateescape"))
                if _is_program(name):
                    (folder / name).chmod(0o755)
            elif name not in foreign:
                (folder / name).unlink(missing_ok=True)
    return [name for name, text in files.items() if text]
