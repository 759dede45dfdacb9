"""A suite: a TOML file with the options of `jido run`, and any number of [[cases]]."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from jido.config.shape_list import is_shape_list
from jido.config.values import as_list, choose, read_text
from jido.errors import UsageError
from jido.schema.settings import Selection
from jido.tables import parse_toml

SELECTION_KEYS = tuple(Selection.model_fields)
_SPELLINGS = {
    **{f"{key}s": key for key in ("shape", "dtype", "sweep", "backend", "kernel", "device")},
    "case": "cases",
}


def read_suite(path: Path, keys: Sequence[str]) -> dict[str, Any]:
    """The suite's options, with its paths made relative to the suite itself."""
    text = read_text(path, "suite")
    try:
        document = parse_toml(text)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not valid TOML: {error}.") from error
    if not document:
        raise UsageError(f"{path} sets nothing. See docs/running.md for a suite's keys.")
    try:
        options = _table(document, [*keys, "cases"], path.parent)
        tables = as_list(options.get("cases"))
        options["cases"] = [_table(table, SELECTION_KEYS, path.parent) for table in tables]
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from error
    return options


def _table(table: Any, keys: Sequence[str], folder: Path) -> dict[str, Any]:
    if not isinstance(table, dict):
        raise UsageError("write each group of cases as a [[cases]] table.")
    spellings = {**_SPELLINGS, **{key.replace("_", "-"): key for key in keys}}
    options = {choose("key", key, keys, spellings): value for key, value in table.items()}
    if len(options) < len(table):
        raise UsageError("a key is given twice, in two spellings.")
    if "shape" in options:
        shapes = as_list(options["shape"])
        options["shape"] = [folder / s if is_shape_list(str(s)) else s for s in shapes]
    if "op" in options:
        options["op"] = [folder / str(name) for name in as_list(options["op"])]
    if "kernel" in options:
        parts = [str(spec).rpartition("=") for spec in as_list(options["kernel"])]
        options["kernel"] = [f"{name}{sign}{folder / rest}" for name, sign, rest in parts]
    return options


def suite_text(head: Mapping[str, object], cases: Sequence[Mapping[str, object]]) -> str:
    return _lines(head) + "".join(f"\n[[cases]]\n{_lines(each)}" for each in cases)


def _lines(table: Mapping[str, object], prefix: str = "") -> str:
    """JSON's strings, numbers and lists are TOML's too."""
    return "".join(
        _lines(value, f"{key}.")
        if isinstance(value, dict)
        else f"{prefix}{key} = {json.dumps(value)}\n"
        for key, value in table.items()
    )
