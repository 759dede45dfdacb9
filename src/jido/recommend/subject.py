"""What `--model` names: a GGUF, a config.json or its folder, a repository, or only a size."""

import math
import os
import re
from dataclasses import dataclass
from pathlib import Path

from jido import tables
from jido.config import hub
from jido.errors import JidoError, UsageError
from jido.model_sizes.geometry import read_config, read_gguf
from jido.schema.geometry import Geometry

_NUMBER = r"(\d{1,5}(?:\.\d{1,3})?) ?([MBT])"
_SIZE = re.compile(rf"{_NUMBER}(?:-A{_NUMBER})?", re.IGNORECASE | re.ASCII)
_SCALES = {"M": 1e6, "B": 1e9, "T": 1e12}
_VOCABULARY = 128_256
_ACTIVE_EXPERTS, _ROUTED_SHARE = 8, 0.6
_FORMS = "Give a GGUF file, a config.json, a Hugging Face name, or a size such as 8B or 30B-A3B."


@dataclass(frozen=True)
class Subject:
    name: str
    geometry: Geometry
    gguf: Path | None = None
    weights: str | None = None
    """The folder or repository that transformers and vLLM would load."""
    hosted: str | None = None
    """A GGUF on Hugging Face, as REPO:QUANT."""

    @property
    def quantization(self) -> str | None:
        """Of the one GGUF that was asked about."""
        if self.hosted:
            return self.hosted.partition(":")[2].upper()
        return self.geometry.quantization if self.gguf else None

    @property
    def needs_bf16_in_vllm(self) -> bool:
        """Its activations overflow float16, so vLLM refuses that."""
        return self.geometry.architecture in tables.load("families")["vllm"]["refuses_float16"]


def typical(parameters: float, active: float) -> Geometry:
    table = tables.load("inference")["typical"]
    # A mixture is about as deep as a dense model halfway between its two sizes.
    billions = math.sqrt(parameters * active) / 1e9
    nearest = min(table["rows"], key=lambda row: abs(math.log(row[0] / billions)))
    shape = dict(zip(table["columns"][1:], nearest[1:], strict=True))
    routed = parameters - (1 - _ROUTED_SHARE) * active if active < parameters else 0
    experts = round(_ACTIVE_EXPERTS * routed / (_ROUTED_SHARE * active)) or None
    embeddings = min(_VOCABULARY * shape["width"], int(active / 8))
    return Geometry(
        counted="roughly",
        parameters=int(parameters),
        active_parameters=int(active),
        lookup_parameters=embeddings,
        expert_parameters=int(routed),
        experts=experts,
        active_experts=_ACTIVE_EXPERTS if experts else None,
        feed_forward=int(3.5 * shape["width"]),
        vocabulary=embeddings // shape["width"],
        value_size=shape["head_size"],
        cached_layers=shape["layers"],
        **shape,
    )


def _sized(text: str, match: re.Match[str]) -> Subject:
    total = float(match[1]) * _SCALES[match[2].upper()]
    active = float(match[3]) * _SCALES[match[4].upper()] if match[3] else total
    if not 1e6 <= active <= total <= 1e14:
        raise UsageError(f"no model is {text}: give 1M to 100T, with no more active than in all.")
    return Subject(text.upper(), typical(total, active))


def _local(path: Path) -> Subject:
    # Not resolved: in Hugging Face's cache each file is a link to a blob without its name.
    path = Path(os.path.abspath(path))
    if path.is_dir():
        return Subject(path.name, read_config(path / "config.json"), weights=str(path))
    if path.suffix.lower() == ".json":
        folder = path.parent
        whole = path.name == "config.json" and any(folder.glob("*.safetensors"))
        return Subject(str(path), read_config(path), weights=str(folder) if whole else None)
    if path.suffix.lower() in (".onnx", ".py"):
        raise UsageError(f"--model is for language models. For {path.name}, use jido tune.")
    return Subject(path.name, read_gguf(path), gguf=path)


def read_subject(text: str) -> Subject:
    path = Path(os.path.expanduser(text))
    if text and os.path.exists(path):
        return _local(path)
    if match := _SIZE.fullmatch(text.strip()):
        return _sized(text.strip(), match)
    if re.fullmatch(r"(\d+x)?[\d.,]+ ?\w{0,2}", text, re.IGNORECASE) or not hub.is_name(text):
        raise UsageError(f"{text[:200]!r} is no file, name or size.\n{_FORMS}")
    repository, colon, _ = text.partition(":")
    if not colon:
        return Subject(text, read_config(hub.fetch_config(text)), weights=text)
    try:
        original = read_config(hub.fetch_config(repository), with_bytes=False)
        return Subject(text, original, hosted=text)
    except JidoError as error:
        raise JidoError(
            f"{error}\nA repository of GGUFs often has no config.json. Name the original model."
        ) from error
