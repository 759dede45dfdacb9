"""From what the user typed to a model on disk."""

import glob
import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from jido.backends import file_cache
from jido.config import hub
from jido.config.values import read_text
from jido.errors import UsageError
from jido.model_sizes import geometry
from jido.models.inputs import OwnInputs
from jido.schema.model import ModelFacts, ModelFormat

_FIRST_PART = re.compile(r"-00001(-of-\d{5})$")
_CLASS = re.compile(r"(.+\.py):(\w+)", re.IGNORECASE | re.DOTALL)
_CAUSAL = ("ForCausalLM", "LMHeadModel")
_POOLING = {"cls": "pooling_mode_cls_token", "lasttoken": "pooling_mode_lasttoken"}
_BESIDE_WEIGHTS = ("*config.json", "*/config.json", "*.py", "tokenizer*", "vocab*", "*.model")
_READ_WHOLE_BYTES, _SAMPLES, _SAMPLE_BYTES = 1 << 30, 256, 1 << 16


@dataclass(eq=False)
class Source:
    path: Path
    facts: ModelFacts
    vocabulary: int | None = None
    """Token ids below this exist."""
    is_causal: bool = False
    """It is timed as it generates text, and not by one forward pass."""
    member: str | None = None
    """The class in a Python file."""
    pooling: str | None = None
    """How a sentence encoder makes one vector of a text."""
    original: Path | None = None
    """The full-precision ONNX file that this one was made from."""
    files: list[Path] = field(default_factory=list)
    """Those with its graph and its weights."""
    loss: str | None = None
    """As a `ModelFile` has it."""

    def digest(self) -> str:
        """Of its files. Those of a large model would take minutes to read, and are sampled."""
        beside = [file for pattern in _BESIDE_WEIGHTS for file in self.path.glob(pattern)]
        named = {*(self.files or [self.path]), *beside, self.original or self.path}
        files = sorted(each for each in named if each.is_file())
        whole = sum(each.stat().st_size for each in files) <= _READ_WHOLE_BYTES
        parts = (part for file in files for part in ([file] if whole else _sampled(file)))
        return file_cache.digest([self.pooling, *parts])

    @property
    def is_onnx(self) -> bool:
        return self.facts.format == "onnx"

    def file(self, trust_remote_code: bool, own: OwnInputs | None = None) -> dict[str, Any]:
        """The fields of a worker's `ModelFile`."""
        arrays = [
            {
                "name": name,
                "shape": x.shape,
                "dtype": "float32" if x.dtype.kind == "f" else x.dtype.name,
            }
            for name, x in (own.arrays if own else {}).items()
        ]
        return {
            "path": str(self.path),
            "format": self.facts.format,
            "trust_remote_code": trust_remote_code,
            "member": self.member,
            "pooled": bool(self.pooling),
            "arrays": arrays,
            "loss": self.loss,
        }


def _sampled(path: Path) -> Iterator[object]:
    """A write between the samples shows in the file's times."""
    status = path.stat()
    if status.st_size <= _SAMPLES * _SAMPLE_BYTES:
        yield path
        return
    yield status.st_size, status.st_mtime_ns, status.st_ctime_ns
    with path.open("rb") as file:
        for number in range(_SAMPLES):
            file.seek(number * status.st_size // _SAMPLES)
            yield file.read(_SAMPLE_BYTES)


def find_sources(typed: Sequence[str], with_code: bool) -> list[Source]:
    """Paths are all checked before anything is downloaded."""
    local = {text: _local(text) for text in typed if not hub.is_name(text)}
    found = [local.get(text) or _remote(text, with_code) for text in typed]
    sources = list({(each.path, each.member): each for each in found}.values())
    names = Counter(each.facts.name for each in sources)
    for position, each in enumerate(sources, start=1):
        if names[each.facts.name] > 1:
            folders = [s.path.parent.name for s in sources if s.path.name == each.path.name]
            distinct = len(set(folders)) == len(folders) > 1
            each.facts.name = f"{each.path.parent.name if distinct else position}/{each.facts.name}"
    return sources


def _remote(text: str, with_code: bool) -> Source:
    repository, _, variant = text.partition(":")
    path = hub.fetch_model(repository, variant, with_code)
    if path.suffix.lower() == ".gguf":
        return _gguf(path)
    return _folder(path, repository) if path.is_dir() else _onnx(path, f"{repository}:{path.stem}")


def _local(text: str) -> Source:
    named = _CLASS.fullmatch(text)
    # Not resolved: in Hugging Face's cache a link's target has lost its name and its siblings.
    path = Path(named[1] if named else text).expanduser().absolute()
    try:
        if path.name.lower() == "config.json" and path.is_file():
            path = path.parent
        if not (is_folder := path.is_dir()):
            with path.open("rb") as file:
                start = file.read(64)
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot read {text}: {getattr(error, 'strerror', error)}.") from error
    if is_folder:
        return _folder(path, path.resolve().name)
    if start.startswith(b"version https://git-lfs"):
        raise UsageError(f"{text} is only a Git LFS pointer. Fetch the model with git lfs pull.")
    if start.startswith(b"GGUF"):
        return _gguf(path)
    if path.suffix.lower() == ".onnx" and start:
        return _onnx(path, path.stem)
    if path.suffix.lower() == ".py":
        name = f"{path.stem}:{named[2]}" if named else path.stem
        return Source(path, _facts(name, "module", [path]), member=named[2] if named else None)
    raise UsageError(
        f"{text} is not a GGUF file, an ONNX file, a Python file or a folder with a config.json."
    )


def _facts(name: str, kind: ModelFormat, files: Sequence[Path]) -> ModelFacts:
    return ModelFacts(name=name, format=kind, size_bytes=sum(file.stat().st_size for file in files))


def _gguf(path: Path) -> Source:
    shape, name, parts = geometry.read_gguf(path), path.stem, [path]
    if split := _FIRST_PART.search(name):
        name = name[: split.start()]
        parts = list(path.parent.glob(f"{glob.escape(name)}-*{split[1]}.*"))
    facts = _facts(name, "gguf", parts)
    facts.geometry, facts.quantization = shape, shape.quantization
    facts.parameters = shape.parameters
    return Source(path, facts, is_causal=True, files=parts)


def _onnx(path: Path, name: str) -> Source:
    source = Source(path, _facts(name, "onnx", [path]))
    beside = path.with_name(hub.original_of(path.name))
    source.original = beside if beside != path and beside.is_file() else None
    for folder in list(path.parents)[: 2 if path.parent.name == "onnx" else 1]:
        source.pooling = source.pooling or _pooling(folder)
    return source


def _json(path: Path) -> dict[str, Any]:
    try:
        return {**json.loads(read_text(path, "configuration"))}
    except (ValueError, TypeError, RecursionError) as error:
        raise UsageError(f"{path} is not a model's configuration: {error}") from error


def _pooling(folder: Path) -> str | None:
    file = folder / "1_Pooling" / "config.json"
    if not file.is_file():
        return None
    said = _json(file)
    named = (
        mode for mode, key in _POOLING.items() if said.get(key) or said.get("pooling_mode") == mode
    )
    return next(named, "mean")


def _is_causal(settings: Mapping[str, Any]) -> bool:
    names = [str(each) for each in settings.get("architectures") or ()]
    if settings.get("is_encoder_decoder"):
        return False
    if not names:
        return "num_key_value_heads" in settings or "gpt" in str(settings.get("model_type"))
    own = str(dict(settings.get("auto_map") or {}).get("AutoModelForCausalLM"))
    # A model that also sees images generates from text alone too.
    sees = names[0].endswith("ForConditionalGeneration") and "text_config" in settings
    return sees or names[0].endswith(_CAUSAL) or own.endswith(f".{names[0]}")


def _folder(folder: Path, name: str) -> Source:
    config = folder / "config.json"
    weights = list(folder.glob("*.safetensors")) or list(folder.glob("pytorch_model*.bin"))
    if not (weights and config.is_file()):
        graphs = [*folder.glob("*.onnx"), *folder.glob("onnx/*.onnx")]
        if usual := hub.choose([each.relative_to(folder).as_posix() for each in graphs]):
            return _onnx(folder / usual, f"{name}:{Path(usual).stem}")
        inside = [*sorted(folder.glob("*.gguf")), *sorted(graphs)]
        hint = f" Name a file, such as {inside[0].relative_to(folder)}." if inside else ""
        lacking = "weights (*.safetensors)" if config.is_file() else "config.json"
        raise UsageError(f"the folder {name} has no {lacking}.{hint}")
    settings = _json(config)
    if "pretrained_cfg" in settings and "model_type" not in settings:
        return Source(folder, _facts(name, "timm", weights), files=weights)
    facts = _facts(name, "transformers", weights)
    source = Source(folder, facts, pooling=_pooling(folder), files=weights)
    try:
        vocabulary = int({**settings, **(settings.get("text_config") or {})}.get("vocab_size") or 0)
        source.is_causal = not source.pooling and _is_causal(settings)
    except (ValueError, TypeError) as error:
        raise UsageError(f"{config} is not a model's configuration: {error}") from error
    source.vocabulary = vocabulary if vocabulary > 0 else None
    if source.is_causal:
        with suppress(UsageError):  # Only estimates need it.
            source.facts.geometry = geometry.read_config(config)
            source.facts.quantization = source.facts.geometry.quantization
    return source
