"""The options of `jido model`, `jido tune` and `jido profile`, and the settings that they make."""

import math
import os
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, model_validator

from jido.backends import BACKEND_SPELLINGS, TECHNIQUES
from jido.config import values
from jido.config.declaration import (
    Duration,
    Items,
    Options,
    Switch,
    Words,
    flag_of,
    many,
    option,
    read_by,
    switch,
)
from jido.config.options import MAX_THREADS, Devices, device_names
from jido.config.user_files import parse_envs
from jido.dtypes import MODEL_DTYPES, SPELLINGS
from jido.errors import UsageError
from jido.models.sources import Source
from jido.schema.model import ModelSettings, TuneSettings
from jido.schema.profile import ProfileSettings
from jido.schema.settings import Settings

MAX_POINTS = 1000
MAX_TOKENS = 1 << 22
MAX_STREAMS = 1024
DEFAULT_TIMEOUT_S = 600.0

_OF_GGUF = ("llama.cpp",)
_OF_CAUSAL = ("pytorch", "vllm", "deepspeed")
_OF_ONNX = ("onnxruntime", "openvino", "tensorrt")
_ENGINE_SPELLINGS = {**BACKEND_SPELLINGS, "transformers": "pytorch"}
_DTYPES = (*MODEL_DTYPES, "int8")
_NOT_FOR_TRAINING = ("write", "streams", "new_tokens", "max_ttft", "max_tpot", "quality")


def engines_of(source: Source) -> tuple[str, ...]:
    if source.is_causal:
        return _OF_GGUF if source.facts.format == "gguf" else _OF_CAUSAL
    return _OF_ONNX if source.is_onnx else ("pytorch", *_OF_ONNX)


def _counts(value: Any, option: str, low: int = 1, high: int = MAX_TOKENS) -> list[int]:
    words = values.words(value, option)
    return list(dict.fromkeys(values.whole(word, option, low, high) for word in words))


def _dims(given: Any) -> dict[str, list[int]]:
    pairs = list(given.items()) if isinstance(given, Mapping) else []
    for text in () if isinstance(given, Mapping) else map(str, values.as_list(given)):
        name, _, sizes = text.rpartition("=")
        if not name.strip():
            raise UsageError(f"--dim takes NAME=SIZES, as in batch_size=1,8, not {text[:40]!r}.")
        pairs.append((name.strip(), sizes))
    return {name: _counts(sizes, f"--dim {name[:40]}", 0) for name, sizes in pairs}


def _modes(value: Any, option: str) -> list[str]:
    """Their techniques may come in any order."""
    modes = []
    for word in values.words(value, option):
        parts = word.replace("-", "_").split("+")
        named = values.some_of(parts, option, "mode for a model", ("eager", *TECHNIQUES), {})
        modes.append("+".join(each for each in TECHNIQUES if each in named) or "eager")
    return list(dict.fromkeys(modes))


def _optimizer(value: Any, option: str) -> str:
    return values.choose("optimizer", str(value), ("adamw", "sgd"), {})


def _path(value: Any) -> str:
    return os.path.abspath(os.path.expanduser(str(value)))


Counts = Annotated[list[int], read_by(_counts)]
Passes = Annotated[int, read_by(values.whole, 1, 100_000)]


class EngineOptions(Options):
    """What every command takes that loads a model."""

    models: Items = Field(default_factory=list)
    batch: Counts = many("SIZES", "How many inputs or sequences go into one call. Default: 1.")
    prompt_tokens: Counts = many(
        "COUNTS",
        "The lengths of the text. Default: 128, and also 512 for a model that generates text.",
    )
    dim: Annotated[dict[str, list[int]], BeforeValidator(_dims)] = many(
        "NAME=SIZES", "The size of another dynamic dimension, such as height=224.", dict
    )
    inputs: Items = many(
        "PATH",
        "Your own data: a .npy or .npz file, texts or pairs in a .txt, .jsonl, .tsv or .csv "
        "file, or images. Several files add up. Default: random inputs.",
    )
    dtype: Annotated[
        list[str], read_by(values.some_of, "dtype for a model", _DTYPES, SPELLINGS)
    ] = many("DTYPES", "Any of fp32, fp16, bf16 and int8.")
    backend: Words = many(
        "ENGINES",
        "pytorch, onnxruntime, openvino, tensorrt, llama.cpp, vllm or deepspeed. Default: all "
        "found.",
    )
    mode: Annotated[list[str], read_by(_modes)] = many(
        "MODES",
        "PyTorch's modes: eager, or any of compiled, graph and channels_last joined by +. "
        "Default: all that suit the model and the device.",
    )
    device: Devices = many(
        "DEVICES", "cpu, gpu, or an id such as cuda:1. Default: the first GPU, or else the CPU."
    )
    cpu: Switch = switch("Measure on the CPU.")
    threads: Annotated[list[int], read_by(_counts, 1, MAX_THREADS)] = many(
        "COUNTS", "The numbers of threads to try. Default: all usable cores."
    )
    env: Any = many("NAME=PYTHON", "Also use the engines of another interpreter.")
    repeats: Passes | None = option(
        "N", "The number of timed passes. Default: 1.5 s of them, or 5 generations."
    )
    timeout: Duration = option("TIME", "A limit for one pass. Default: 10m.", DEFAULT_TIMEOUT_S)
    trust_remote_code: Switch = switch("Fetch and run the Python code that comes with a model.")


class WorkOptions(EngineOptions):
    """What `jido model` and `jido tune` can time besides a forward pass."""

    new_tokens: Passes | None = option(
        "N", "The steps to generate after the first token. Default: 32."
    )
    train: Switch = switch("Time a whole training step: forward, backward and optimizer.")
    optimizer: Annotated[str | None, read_by(_optimizer)] = option(
        "NAME", "adamw (the default) or sgd, for --train."
    )

    @model_validator(mode="after")
    def _suits_training(self) -> "WorkOptions":
        given = {name: value for name, value in vars(self).items() if value not in (None, [])}
        if not self.train:
            if "max_memory" in given:
                raise UsageError("--max-memory is for --train.")
            return self
        engines = (_ENGINE_SPELLINGS.get(x.lower(), x.lower()) for x in self.backend)
        unfit = [flag_of(name) for name in _NOT_FOR_TRAINING if name in given]
        unfit += ["--dtype int8"] * ("int8" in self.dtype)
        unfit += [f"--mode {mode}" for mode in self.mode if "graph" in mode]
        unfit += [f"--backend {name[:40]}" for name in engines if name != "pytorch"]
        if unfit:
            raise UsageError(f"{unfit[0]} does not go with --train. Leave it out.")
        return self


class ModelOptions(WorkOptions):
    quality: Annotated[str | None, BeforeValidator(_path)] = option(
        "TEXT", "A text file on which to measure the perplexity of GGUF files."
    )


class TuneOptions(WorkOptions):
    max_p99: Annotated[float | None, read_by(values.latency)] = option(
        "TIME", "The limit on the 99th percentile of a call's time, such as 50ms. Default: none."
    )
    max_ttft: Annotated[float | None, read_by(values.latency)] = option(
        "TIME", "For a text generator, the limit on the time to the first token. Default: none."
    )
    max_tpot: Annotated[float | None, read_by(values.latency)] = option(
        "TIME", "For a text generator, the limit on the time of each later token. Default: none."
    )
    max_error: Annotated[float | None, read_by(values.share)] = option(
        "SHARE",
        "The limit on the relative error of the outputs, as 5% or 0.05. Default: 2%, or 10% where "
        "the task's own measure is excellent.",
    )
    min_agreement: Annotated[float | None, read_by(values.share)] = option(
        "SHARE", "How many of a classifier's or a ranker's predictions must stay. Default: 99%."
    )
    max_memory: Annotated[int | None, read_by(values.size)] = option(
        "SIZE", "For --train, the most memory to use, such as 24GiB. Default: the device's."
    )
    budget: Duration | None = option(
        "TIME", "End the search early, so as to finish in about this time."
    )
    write: Any = option(
        "DIR", "Save the chosen model, and a load.py for it, in a new or empty folder."
    )
    streams: Annotated[list[int], read_by(_counts, 1, MAX_STREAMS)] = many(
        "COUNTS", "How many callers run at once. Default: each way to share out the cores."
    )


class ProfileOptions(EngineOptions):
    backward: Switch = switch("Profile a training step.")
    replay: Switch | None = switch(
        "Whether to run the heaviest operators on other backends. Default: yes, unless the trace "
        "is from another host.",
        default=None,
    )
    budget: Duration | None = option("TIME", "The time for the replay. Default: 40 s.")
    write: Any = option("FILE", "Save the workload as a suite for jido run.")


def read_settings(
    given: Mapping[str, Any], tuning: bool = False, also: Sequence[str] = ()
) -> Settings:
    """`also` are the further backends that `jido profile` can replay on."""
    asked = (TuneOptions if tuning else ProfileOptions if also else ModelOptions).read(given)
    engines = (*_OF_GGUF, *_OF_CAUSAL, *_OF_ONNX, *also)
    named = values.some_of(asked.backend, "--backend", "engine", engines, _ENGINE_SPELLINGS)
    cap = vars(asked).get("max_memory")
    model = asked.stored_as(
        ModelSettings,
        models=list(map(str, asked.models)),
        dims=asked.dim,
        threads=asked.threads if len(asked.threads) > 1 else [],
        inputs=list(map(_path, asked.inputs)),
        tune=asked.stored_as(TuneSettings, max_memory_bytes=cap) if tuning else None,
    )
    _check_sizes(model)
    return asked.stored_as(
        Settings,
        backend=named or None,
        device=device_names(["cpu", *asked.device]) if asked.cpu else asked.device,
        env=parse_envs(asked.env, []),
        threads=asked.threads[0] if len(asked.threads) == 1 else None,
        model=model,
        profile=asked.stored_as(ProfileSettings) if also else None,
    )


def _check_sizes(model: ModelSettings) -> None:
    axes = (model.prompt_tokens, model.batch, model.threads, *model.dims.values())
    if math.prod(len(sizes) or 1 for sizes in axes) > MAX_POINTS:
        raise UsageError(f"those sizes make over {MAX_POINTS:,} combinations, the limit.")
    check_tokens(max(model.prompt_tokens, default=1), model)
    if model.optimizer and not model.train:
        raise UsageError("--optimizer is for --train.")


def check_tokens(length: int, model: ModelSettings) -> None:
    if length * max(model.batch, default=1) > MAX_TOKENS:
        raise UsageError(f"a batch of prompts may have {MAX_TOKENS:,} tokens at most.")


def thread_counts(settings: Settings) -> list[int]:
    """Those that were asked for."""
    assert settings.model
    return settings.model.threads or ([settings.threads] if settings.threads else [])
