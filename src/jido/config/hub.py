"""Models on Hugging Face. Nothing is asked of it unless the user names a repository."""

import glob
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import Any

from jido.errors import JidoError, UsageError

_VARIANT = re.compile(
    r"[_.-](quant(ized|ised)?|q?u?int[48]|q[48](f16)?|bnb4|[bf]p?f?16|O[1-4])([_.-]\w+)?(?=\.onnx$)",
    re.IGNORECASE,
)

_NAME = re.compile(r"(\w[\w.-]{0,95}/)?\w[\w.-]{0,95}(:[\w.-]{1,40})?", re.ASCII)
_FILE_ENDINGS = (".gguf", ".onnx", ".json", ".safetensors", ".bin", ".pt", ".pth", ".py", ".xml")
_SMALL_FILES = ("*.json", "vocab.txt", "merges.txt", "*.model", "*.spm")
QUANTIZER_FILES = ("hf_quant_config.json", "quantize_config.json", "quant_config.json")
_BESIDE_A_CONFIG = (*QUANTIZER_FILES, "model.safetensors.index.json")
_PART = re.compile(r"-\d{5}-of-\d{5}(?=\.gguf$)", re.IGNORECASE)


def original_of(name: str) -> str:
    """The name that a variant's full-precision file would have."""
    return _VARIANT.sub("", name)


def choose(names: Sequence[str], variant: str = "") -> str | None:
    """The one file that is meant, if there is one. Without `variant`, that is the plain model."""
    stems = {name: PurePosixPath(name).stem.lower() for name in sorted(names, key=len)}
    wanted = variant.lower().removesuffix(".onnx")
    for whole in (wanted, f"model_{wanted}") if wanted else ("model",):
        if exact := [name for name, stem in stems.items() if stem == whole]:
            return exact[0]
    if wanted:
        near = [
            name for name, stem in stems.items() if re.search(rf"[_.-]{re.escape(wanted)}$", stem)
        ]
    else:
        near = [name for name in names if original_of(name) == name] or list(names)
    return near[0] if len(near) == 1 else None


def is_name(text: str) -> bool:
    """A mistyped path must not be sent to another host."""
    name = text.partition(":")[0]
    here = (name.partition("/")[0], f"{name}.py")
    local = name.lower().endswith(_FILE_ENDINGS) or any(map(os.path.lexists, here))
    return bool(_NAME.fullmatch(text)) and not local


@contextmanager
def _hub(repository: str) -> Iterator[Any]:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    import huggingface_hub
    from huggingface_hub import errors

    try:
        yield huggingface_hub
    except errors.GatedRepoError as error:
        raise JidoError(f"{repository} is gated. Accept its terms, and set HF_TOKEN.") from error
    except errors.RepositoryNotFoundError as error:
        raise JidoError(
            f"{repository} is neither a path nor a model on Hugging Face. If it is private, set "
            "HF_TOKEN."
        ) from error
    except JidoError:
        raise
    except Exception as error:  # Its HTTP library, and so its errors, differ between releases.
        cause = (str(error).strip() or type(error).__name__).splitlines()[0][:200]
        raise JidoError(f"cannot fetch {repository} from Hugging Face: {cause}") from error


def fetch_config(repository: str) -> Path:
    """With the small files beside it that say how it is quantised, and how large it is."""
    with _hub(repository) as hub:
        config = Path(hub.hf_hub_download(repository, "config.json"))
        for name in set(_BESIDE_A_CONFIG).intersection(_file_names(hub, repository)):
            hub.hf_hub_download(repository, name)
    return config


def fetch_model(repository: str, variant: str, with_code: bool) -> Path:
    """A folder of PyTorch weights or else one file: a GGUF, its first part, or an ONNX file."""
    with _hub(repository) as hub:
        if not variant and (folder := _weights(hub, repository, with_code)):
            return folder
        names = sorted(_file_names(hub, repository))
        graphs = [name for name in names if name.lower().endswith(".onnx")]
        if chosen := choose(graphs, variant):
            return _onnx(hub, repository, chosen)
        if graphs and not any(name.lower().endswith(".gguf") for name in names):
            have = ", ".join(Path(name).stem for name in graphs[:30])
            raise UsageError(f"choose an ONNX file, as {repository}:NAME. It has: {have}.")
        if variant:
            return _gguf(hub, repository, variant, names)
    raise UsageError(f"{repository} has no PyTorch weights. For a GGUF, write {repository}:QUANT.")


def _file_names(hub: Any, repository: str) -> list[str]:
    """A repository's, or where the hub cannot be reached, those that were fetched from it."""
    try:
        return list(hub.list_repo_files(repository))
    except (hub.errors.GatedRepoError, hub.errors.RepositoryNotFoundError):
        raise
    except Exception:
        has_cache = Path(hub.constants.HF_HUB_CACHE).is_dir()
        repositories = hub.scan_cache_dir().repos if has_cache else ()
        own = (x for x in repositories if (x.repo_type, x.repo_id) == ("model", repository))
        if (main := next((x.refs.get("main") for x in own), None)) is None:
            raise
        return [x.file_path.relative_to(main.snapshot_path).as_posix() for x in main.files]


def _weights(hub: Any, repository: str, with_code: bool) -> Path | None:
    """With the configuration and one set of weights: repositories hold several."""
    # Of its folders, only sentence-transformers' 1_Pooling is needed.
    options = {"ignore_patterns": ["[!1]*/*", "consolidated*"]}
    for weights in ("*.safetensors", "pytorch_model*.bin"):
        wanted = [*_SMALL_FILES, weights, *(["*.py"] if with_code else [])]
        folder = Path(hub.snapshot_download(repository, allow_patterns=wanted, **options))
        if any(folder.glob(weights)):
            return folder
    return None


def _onnx(hub: Any, repository: str, name: str) -> Path:
    """With its weights, its full-precision original, and what prepares its inputs."""
    files = (f"{glob.escape(each)}*" for each in (name, original_of(name)))
    return Path(hub.snapshot_download(repository, allow_patterns=[*files, *_SMALL_FILES])) / name


def _gguf(hub: Any, repository: str, quantization: str, names: list[str]) -> Path:
    models: dict[str, list[str]] = {}
    for name in names:
        if name.lower().endswith(".gguf") and "mmproj" not in name.lower():
            models.setdefault(_PART.sub("", name), []).append(name)
    ending = re.compile(rf"(^|[./-]){re.escape(quantization)}\.gguf$", re.IGNORECASE)
    matches = [name for name in models if ending.search(name)]
    if len(matches) != 1:
        have = ", ".join(Path(name).stem for name in (matches or list(models))[:30])
        trouble = "several files" if matches else "no file"
        raise UsageError(
            f"{repository} has {trouble} for {quantization}. It has: {have or 'no GGUF'}."
        )
    parts = [hub.hf_hub_download(repository, part) for part in models[matches[0]]]
    return Path(parts[0])
