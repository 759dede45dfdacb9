"""Turn the user's text and images into a model's inputs, with that model's own preprocessing."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jido.backends.engine import ModelFile
from jido.dtypes import Array
from jido.ops.reference import BadReference

_LONGEST_TEXT = 512
_USUAL_PIXELS = 224
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "vocab.txt", "spiece.model")
_IMAGE_FILE = "preprocessor_config.json"


def _folder_with(file: ModelFile, names: Sequence[str]) -> Path | None:
    """A repository keeps its ONNX files one folder below the rest."""
    path = Path(file.path)
    folders = [path] if path.is_dir() else list(path.parents)[:2]
    return next((each for each in folders if any((each / name).is_file() for name in names)), None)


def _loaded(kind: str, file: ModelFile, names: Sequence[str]) -> Any:
    if (folder := _folder_with(file, names)) is None:
        raise BadReference(f"there is no {names[0]} beside the model. Give its inputs as arrays")
    import transformers

    where = {"trust_remote_code": file.trust_remote_code, "local_files_only": True}
    return getattr(transformers, kind).from_pretrained(folder, **where)


def text(
    file: ModelFile, lines: list[str], pairs: list[str], length: int | None, longest: int | None
) -> tuple[dict[str, Array], int]:
    """The tokens, padded and cut to `length` or else to the longest text, and the one that pads.

    `longest` is the most that the model takes.
    """
    tokenizer = _loaded("AutoTokenizer", file, _TOKENIZER_FILES)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    most = length or min(tokenizer.model_max_length, longest or _LONGEST_TEXT, _LONGEST_TEXT)
    how = {"padding": "max_length" if length else "longest", "truncation": True, "max_length": most}
    return dict(tokenizer(lines, pairs or None, **how, return_tensors="np")), tokenizer.pad_token_id


def image_size(file: ModelFile, config: Any) -> tuple[int, int]:
    """What the model's image processor makes, read without importing that."""
    folder = _folder_with(file, [_IMAGE_FILE])
    said = json.loads((folder / _IMAGE_FILE).read_bytes()) if folder else {}
    size: Any = (said.get("do_center_crop") and said.get("crop_size")) or said.get("size")
    size = size or getattr(config, "image_size", None) or _USUAL_PIXELS
    if isinstance(size, dict):
        side = size.get("shortest_edge") or _USUAL_PIXELS
        return size.get("height") or side, size.get("width") or side
    return (size, size) if isinstance(size, int) else (size[0], size[-1])


def _opened(path: str) -> Any:
    from PIL import Image, ImageOps

    try:
        with Image.open(path) as image:
            return ImageOps.exif_transpose(image).convert("RGB")  # type: ignore[union-attr,unused-ignore]
    except (OSError, Image.DecompressionBombError) as error:
        raise BadReference(f"{Path(path).name} is not an image that can be read") from error


def images(file: ModelFile, paths: list[str], network: Any) -> Array:
    if file.format == "timm":
        import timm

        transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
        return np.stack([transform(_opened(path)).numpy() for path in paths])
    processor = _loaded("AutoImageProcessor", file, [_IMAGE_FILE])

    def pixels(image: Any) -> Array:
        values: Array = np.asarray(processor(images=image)["pixel_values"][0])
        return values

    found = [pixels(_opened(path)) for path in paths]
    if len({each.shape for each in found}) > 1:  # As a detector's are. A batch needs one size.
        from PIL import ImageOps

        size = image_size(file, None)[::-1]
        found = [pixels(ImageOps.fit(_opened(path), size)) for path in paths]
    return np.stack(found)
