"""The user's own data for a model: arrays, texts or images, and the sizes asked for."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path

import numpy as np

from jido.backends.engine import Input
from jido.dtypes import Array
from jido.errors import UsageError, failing_to
from jido.models import texts
from jido.schema.model import InputKind, ModelSettings
from jido.worker import feeds
from jido.worker.feeds import read_arrays, spread

_IMAGES = (".jpg", ".jpeg", ".png", ".bmp", ".webp", ".gif", ".tif", ".tiff", ".ppm")
_ARRAYS = (".npy", ".npz")
_TEXT = texts.SUFFIXES
_FORMS = (
    "Give a .npy or .npz file, texts in a .txt, .jsonl, .tsv or .csv file, or images or their "
    "folder."
)


@dataclass(frozen=True)
class OwnInputs:
    kind: InputKind
    sha256: str
    items: Sequence[str] = ()
    """Texts, or the paths of images or of arrays' files."""
    arrays: dict[str, Array] = field(default_factory=dict)
    """Those of each name's first file."""
    pairs: Sequence[str] = ()
    """The second text of each item, where the samples are pairs."""


def read_inputs(typed: Sequence[str]) -> OwnInputs | None:
    files = [file for text in typed for file in _files(Path(text))]
    if not files:
        return None
    groups = [
        next((group for group in (_IMAGES, _ARRAYS, _TEXT) if file.suffix.lower() in group), None)
        for file in files
    ]
    if None in groups:
        raise UsageError(f"--inputs cannot read {files[groups.index(None)].name}. {_FORMS}")
    if len(set(groups)) > 1:
        raise UsageError("--inputs takes one kind of data: arrays, text or images.")
    if groups[0] is _ARRAYS:
        found = [pair for file in files for pair in read_arrays(file).items()]
        arrays = {name: next(x for key, x in found if key == name) for name, _ in found}
        marks = (np.asarray(x).reshape(-1)[:: max(x.size // 4096, 1)] for _, x in found)
        return OwnInputs(
            "arrays", _digest([each.tobytes() for each in marks]), list(map(str, files)), arrays
        )
    if groups[0] is _IMAGES:
        chosen = [files[at] for at in spread(len(files))]
        sizes = [f"{file.name} {file.stat().st_size}".encode(errors="replace") for file in chosen]
        return OwnInputs("images", _digest(sizes), [str(file) for file in chosen])
    samples = texts.read_samples(files)
    first, *second = map(list, zip(*(samples[at] for at in spread(len(samples))), strict=True))
    pairs = second[0] if second else []
    return OwnInputs("text", _digest([x.encode() for x in first + pairs]), first, pairs=pairs)


def _digest(parts: Sequence[bytes]) -> str:
    return hashlib.sha256(b"\0".join(parts)).hexdigest()


def _files(path: Path) -> list[Path]:
    with failing_to(f"read --inputs {path}", UsageError):
        if not path.is_dir():
            path.stat()
            return [path]
        inside = (each for each in path.rglob("*") if each.suffix.lower() in _IMAGES)
        visible = (x for x in inside if not any(p[0] == "." for p in x.relative_to(path).parts))
        if found := sorted(each for each in visible if each.is_file()):
            return found
    raise UsageError(f"the folder {path} holds no images. {_FORMS}")


def dimension_sets(
    name: str,
    inputs: Sequence[Input],
    settings: ModelSettings,
    usual: Mapping[str, int] | None = None,
) -> list[dict[str, int]]:
    """Every combination. A dimension whose meaning is not plain from its name must be given."""
    given, sizes = {dim.lower(): values for dim, values in settings.dims.items()}, {}
    batches, dims, usual = feeds.batch_dims(inputs), feeds.dynamic_dims(inputs), usual or {}
    if settings.prompt_tokens:
        given = {
            **{d.lower(): settings.prompt_tokens for d in feeds.length_dims(inputs)[:1]},
            **given,
        }
    if settings.batch and not batches:
        raise UsageError(f"{name} has no dynamic batch dimension. Leave out --batch.")
    for dim in (each for each in dims if each.lower() in given or not feeds.terms_of(each, dims)):
        by_name = list(filter(None, [feeds.usual_size(dim)]))
        otherwise = [0] if dim in batches else [usual[dim]] if dim in usual else by_name
        sizes[dim] = given.get(dim.lower()) or otherwise
    if unknown := [dim for dim, values in sizes.items() if not values]:
        raise UsageError(
            f"{name} needs sizes for: {', '.join(unknown)}. Give each as --dim NAME=SIZE."
        )
    sets = [
        {
            dim: batch if dim in batches and dim.lower() not in given else size
            for dim, size in zip(sizes, combination, strict=True)
        }
        for batch, *combination in product(
            settings.batch or [usual.get("batch") or 1], *sizes.values()
        )
    ]
    if any(feeds.elements(inputs, each) > feeds.MAX_ELEMENTS for each in sets):
        raise UsageError(f"the inputs of {name} would have over {feeds.MAX_ELEMENTS:,} elements.")
    return list({tuple(each.items()): each for each in sets}.values())
