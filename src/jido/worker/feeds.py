"""The inputs of a forward pass: sizes for its dynamic dimensions, and batches of values."""

import math
import re
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jido.backends.engine import Input
from jido.dtypes import Array
from jido.errors import UsageError, failing_to

MAX_ELEMENTS = 1 << 30
MOST_SAMPLES = 256
MAX_ARCHIVE_BYTES = 4 << 30

Feeds = dict[str, Array]

_LENGTH = r"(?!.*(past|total|\+)).*(seq|length|tokens).*"
_USUAL = {_LENGTH: 128, r"height|width|h|w": 224, r".*channels?": 3}
_BATCH = r".*batch.*|n|b|bs|.*\.0|unk__\d+"
_TOKEN_IDS = 100
_OF_TOKENS = ("input_ids", "attention_mask", "token_type_ids", "position_ids")
_IMPLIED = re.compile("mask|position|token_type|decoder_input_ids")


def dynamic_dims(inputs: Sequence[Input]) -> list[str]:
    """With the terms of any that is a sum."""
    named = [d for each in inputs for d in each["shape"] if isinstance(d, str)]
    terms = (term for d in named for term in terms_of(d, named) if not term.isdecimal())
    return list(dict.fromkeys([*named, *terms]))


def terms_of(dim: str, others: Sequence[str]) -> list[str]:
    """What a dimension is the sum of, by its name."""
    if "+" in dim:
        return [term.strip() for term in dim.split("+")]
    rest = dim.removeprefix("total_")
    return [f"past_{rest}", rest] if rest != dim and {f"past_{rest}", rest} <= {*others} else []


def batch_dims(inputs: Sequence[Input]) -> list[str]:
    """Each input has its own name for an unnamed batch."""
    firsts = {each["shape"][0] for each in inputs if each["shape"]}
    return [d for d in dynamic_dims(inputs) if d in firsts and re.fullmatch(_BATCH, d.lower())]


def length_dims(inputs: Sequence[Input]) -> list[str]:
    named = [d for d in dynamic_dims(inputs) if re.fullmatch(_LENGTH, d.lower())]
    tokens = (x["shape"][1] for x in inputs if x["name"] == "input_ids" and len(x["shape"]) == 2)
    return named or [d for d in tokens if isinstance(d, str)]


def token_inputs(inputs: Sequence[Input]) -> list[str]:
    """The inputs to pad a text in. None unless a mask tells the model what is padding."""
    found = {x["name"]: x["shape"] for x in inputs if x["name"] in _OF_TOKENS}
    if not {*_OF_TOKENS[:2]} <= found.keys() or {len(shape) for shape in found.values()} != {2}:
        return []
    others = dynamic_dims([each for each in inputs if each["name"] not in found])
    lengths = {shape[1] for shape in found.values()}
    is_sum = any(terms_of(str(dim), dynamic_dims(inputs)) for dim in lengths)
    return [] if is_sum or lengths & {*others} else list(found)


def usual_size(dim: str) -> int | None:
    """Where its meaning is plain from its name."""
    return next(
        (size for pattern, size in _USUAL.items() if re.fullmatch(pattern, dim.lower())), None
    )


def elements(inputs: Sequence[Input], dims: Mapping[str, int]) -> int:
    return sum(math.prod(_shape(each, dims)) for each in inputs)


def _shape(spec: Input, dims: Mapping[str, int]) -> list[int]:
    def size(dim: int | str) -> int:
        if isinstance(dim, int) or dim.isdecimal():
            return int(dim)
        return dims[dim] if dim in dims else sum(map(size, terms_of(dim, list(dims))))

    return list(map(size, spec["shape"]))


def batch_size(inputs: Sequence[Input], dims: Mapping[str, int]) -> int | None:
    """The samples in one call. None where no first axis is known to count them."""
    if batches := batch_dims(inputs):
        return dims[batches[0]]
    firsts = {each["shape"][0] if len(each["shape"]) > 1 else None for each in inputs}
    # A fixed first axis of a matrix may count anything; that of images or token ids does not.
    plain = any(len(x["shape"]) >= 4 or x["name"] == "input_ids" for x in inputs) or firsts == {1}
    first = firsts.pop() if len(firsts) == 1 and plain else None
    return first if isinstance(first, int) else None


def draw(inputs: Sequence[Input], dims: Mapping[str, int], number: int = 0) -> Feeds:
    """Whole numbers are indices and masks, so their names say which values are legal."""
    feeds = {}
    for position, spec in enumerate(inputs):
        rng = np.random.default_rng([position, number] if number else position)
        shape, name = _shape(spec, dims), spec["name"].lower()
        values: Any
        if spec.get("fill") is not None:
            values = np.full(shape, spec["fill"])
        elif "mask" in name:
            values = np.ones(shape)
        elif np.dtype(spec["dtype"]).kind == "f":
            values = rng.standard_normal(shape, np.float32)
        elif "position" in name and shape:
            values = np.broadcast_to(np.arange(shape[-1]), shape)
        elif re.search("(input|token)_?ids|tokens", name) or spec["dtype"] == "uint8":
            below = spec.get("below") or _TOKEN_IDS
            values = rng.integers(min(1, below - 1), below, shape)
            if (last := spec.get("last")) is not None and last < below:
                values[values == last] = max(last - 1, 0) or min(1 + last, below - 1)
                values[..., -1:] = last
        else:
            values = np.zeros(shape)
        feeds[spec["name"]] = np.array(values, spec["dtype"], order="C")
    return feeds


def spread(count: int) -> list[int]:
    """Evenly through the data, which may be sorted by class or by length."""
    return list(np.linspace(0, count - 1, min(count, MOST_SAMPLES)).round().astype(int))


def read_arrays(file: Path) -> dict[str, Array]:
    try:
        with failing_to(f"read --inputs {file}", UsageError):
            stored = np.load(file, mmap_mode="r")
            if isinstance(stored, np.ndarray):
                found = {file.stem: stored}
            else:
                with stored:
                    if sum(each.file_size for each in stored.zip.infolist()) > MAX_ARCHIVE_BYTES:
                        limit = f"{MAX_ARCHIVE_BYTES >> 30} GiB"
                        raise UsageError(f"{file} is over the limit of {limit}. Save a part of it.")
                    found = dict(stored)
    except UsageError:
        raise
    except (ValueError, EOFError, zipfile.BadZipFile) as error:
        raise UsageError(
            f"{file} does not hold plain arrays. Save them with numpy.save or numpy.savez."
        ) from error
    for name, values in found.items():
        if not isinstance(values, np.ndarray) or values.dtype.kind not in "fiub" or not values.size:
            raise UsageError(f"{name} in {file} is not an array with numbers in it.")
    if not found:
        raise UsageError(f"{file} holds no array.")
    return found


def fitted(name: str, inputs: Sequence[Input], *files: Feeds) -> Feeds:
    """The user's arrays under the names of the model's inputs, with samples along the first axis.

    The samples of several files add up. Masks and positions may be left out.
    """
    specs, batched = {each["name"]: each for each in inputs}, batched_inputs(inputs)
    parts = [_named(name, inputs, each) for each in _in_parts(inputs, files)]
    forms = [{k: x.shape[k in batched :] for k, x in part.items()} for part in parts]
    if any(form != forms[0] for form in forms):
        raise UsageError("the files of --inputs hold different arrays, or samples of other shapes.")
    joined = dict(parts[0])
    for key in joined:
        if key in batched:  # Row by row, since the files may be larger than memory.
            ends = np.cumsum([len(part[key]) for part in parts])
            places = ((np.searchsorted(ends, at, "right"), at) for at in spread(ends[-1]))
            joined[key] = np.stack([parts[n][key][at - ends[n]] for n, at in places])
        elif not all(np.array_equal(part[key], joined[key]) for part in parts):
            raise UsageError(f"the files of --inputs differ in {key}, which has no batch axis.")
    return {key: _typed(specs[key], values) for key, values in joined.items()}


def _needed(inputs: Sequence[Input]) -> Sequence[Input]:
    return [each for each in inputs if not _IMPLIED.search(each["name"].lower())] or inputs


def _in_parts(inputs: Sequence[Input], files: Sequence[Feeds]) -> list[Feeds]:
    """Sets of samples. The next begins where a name comes again."""
    names = {each["name"].lower() for each in inputs}
    arrays = [pair for file in files for pair in file.items()]
    unnamed = len(arrays) == len(files) and not any(key.lower() in names for key, _ in arrays)
    # Otherwise they are token ids and then their masks, in the order of the model's inputs.
    in_order = len(files) == len(inputs) and all(x.max() <= 1 for _, x in arrays[1:])
    if unnamed and len(_needed(inputs)) == 1 and not in_order:
        return list(files)
    parts: list[Feeds] = []
    for key, values in arrays:
        if (part := next((each for each in parts if key not in each), None)) is None:
            parts.append(part := {})
        part[key] = values
    return parts


def _named(name: str, inputs: Sequence[Input], arrays: Feeds) -> Feeds:
    by_lower = {key.lower(): values for key, values in arrays.items()}
    needed = _needed(inputs)
    found = {
        x["name"]: by_lower[x["name"].lower()] for x in inputs if x["name"].lower() in by_lower
    }
    if not found and len(arrays) in (len(inputs), len(needed)):
        in_order = inputs if len(arrays) == len(inputs) else needed
        found = {x["name"]: values for x, values in zip(in_order, arrays.values(), strict=True)}
    if lacking := [each["name"] for each in needed if each["name"] not in found]:
        raise UsageError(
            f"{name} also takes {', '.join(lacking)}, and --inputs gives {', '.join(arrays)}. "
            "Save arrays under the names of its inputs, with numpy.savez."
        )
    specs = {each["name"]: each for each in inputs}
    batched = batched_inputs(inputs)
    shaped = {key: _shaped(name, specs[key], x, key in batched) for key, x in found.items()}
    if len(counts := {len(shaped[key]) for key in batched & shaped.keys()}) > 1:
        raise UsageError(
            f"the arrays of --inputs hold from {min(counts)} to {max(counts)} samples."
        )
    return shaped


def batched_inputs(inputs: Sequence[Input]) -> set[str]:
    """The inputs whose first axis counts samples. Every call gets the whole of the others."""
    if batches := batch_dims(inputs):
        return {each["name"] for each in inputs if each["shape"] and each["shape"][0] in batches}
    fixed = batch_size(inputs, {})
    return {each["name"] for each in inputs if fixed}


def count_of(inputs: Sequence[Input], samples: Feeds) -> int:
    return max((len(samples[name]) for name in batched_inputs(inputs) & samples.keys()), default=1)


def _shaped(name: str, spec: Input, values: Array, batched: bool) -> Array:
    wanted, given = spec["shape"], values.shape
    if values.ndim == len(wanted) - 1:
        values = values[np.newaxis]
    pairs = zip(wanted[batched:], values.shape[batched:], strict=False)
    if values.ndim != len(wanted) or any(isinstance(a, int) and a != b for a, b in pairs):
        takes, has = (" x ".join(map(str, each)) for each in (wanted, given))
        raise UsageError(f"{name} takes {spec['name']} as {takes}, and --inputs gives {has}.")
    return values


def _typed(spec: Input, values: Array) -> Array:
    name, kind = spec["name"], np.dtype(spec["dtype"]).kind
    if values.dtype.kind == "f" and not np.isfinite(values).all():
        raise UsageError(f"{name} in --inputs has NaN or infinite values.")
    if kind == "f" and values.dtype == np.uint8 and "mask" not in name:
        raise UsageError(
            f"{name} in --inputs holds bytes, and the model takes floats. Scale them as it "
            "expects, or give the image files."
        )
    typed = np.array(values, spec["dtype"], order="C")
    if kind != "f" and not np.array_equal(typed, values):
        raise UsageError(f"{name} in --inputs has values that are not {spec['dtype']}.")
    if (below := spec.get("below")) and not 0 <= typed.min() <= typed.max() < below:
        raise UsageError(f"{name} in --inputs has ids outside the model's {below:,} tokens.")
    return typed


def dims_of(inputs: Sequence[Input], samples: Feeds) -> dict[str, int]:
    """The sizes that samples fix."""
    return {
        dim: size
        for spec in inputs
        if spec["name"] in samples
        for dim, size in zip(spec["shape"], samples[spec["name"]].shape, strict=True)
        if isinstance(dim, str) and dim not in batch_dims(inputs)
    }


def batch_of(
    inputs: Sequence[Input], dims: Mapping[str, int], samples: Feeds, number: int
) -> Feeds:
    """Past the last sample it begins again."""
    feeds = draw([each for each in inputs if each["name"] not in samples], dims, number)
    size, batched = batch_size(inputs, dims) or 1, batched_inputs(inputs)
    rows = range(number * size, (number + 1) * size)
    for name, values in samples.items():
        feeds[name] = np.take(values, rows, 0, mode="wrap") if name in batched else values
    return {each["name"]: feeds[each["name"]] for each in inputs}
