"""The files that loading a model needs. Its folder may hold anything else, such as a key."""

import json
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from jido.errors import JidoError
from jido.models.sources import Source

_WEIGHTS = ("model.safetensors", "pytorch_model.bin")
_OWN_IMPORT = re.compile(r"^\s*(?:from\s+\.(\w*)\s+import\s+(\([^)]*|.*)|import\s+\.(\w+))", re.M)


def copy(origin: Path, names: Iterable[str | Path], folder: Path) -> None:
    for name in names:
        if not (folder / name).resolve().is_relative_to(folder.resolve()):
            raise JidoError(f"the model keeps weights outside its own folder, in {name}.")
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(origin / name, folder / name)


def copy_published(source: Source, loader: str | None, folder: Path) -> None:
    """Of transformers or timm. `loader` is the class that may run the model's own code."""
    config = json.loads((source.path / "config.json").read_bytes())
    classes = config.get("auto_map") or {}
    wanted = [classes.get(each) for each in ("AutoConfig", loader) if loader]
    # The form REPOSITORY--module.Class names code that lies elsewhere.
    modules = [x.rpartition(".")[0] for x in wanted if isinstance(x, str) and "--" not in x]
    copy(source.path, {*_weights(source, config), *_code(source.path, modules)}, folder)
    for name in ["config.json"] + ["generation_config.json"] * source.is_causal:
        if (source.path / name).is_file():
            said = _without_paths(json.loads((source.path / name).read_bytes()))
            (folder / name).write_text(json.dumps(said, indent=2), "utf-8")


def _weights(source: Source, config: dict[str, Any]) -> list[str]:
    """In the order in which transformers looks for them."""
    usual = (name + end for name in _WEIGHTS for end in ("", ".index.json"))
    for name in filter(None, [config.get("transformers_weights"), *usual]):
        if (file := source.path / name).is_file():
            shards = json.loads(file.read_bytes())["weight_map"] if file.suffix == ".json" else {}
            return [name, *shards.values()]
    return [each.name for each in source.files]


def _code(folder: Path, modules: list[str]) -> Iterator[str]:
    """With what they import from beside them."""
    for module in modules:
        if (file := folder / f"{module}.py").is_file():
            yield file.name
            for named, members, plain in _OWN_IMPORT.findall(file.read_text("utf-8")):
                imported = re.findall(r"\w+", named or plain or members)
                modules += [each for each in imported if each not in modules]


def _without_paths(value: Any) -> Any:
    """A configuration notes where it was loaded from."""
    if not isinstance(value, dict):
        return value

    def is_path(key: str, said: Any) -> bool:
        absolute = isinstance(said, str) and re.match(r"/[^/\s]+/|[A-Za-z]:\\", said)
        return key == "_name_or_path" or bool(absolute and not key.isdecimal())

    return {k: _without_paths(v) for k, v in value.items() if not is_path(k, v)}


def copy_module(file: Path, read: Iterable[Path], folder: Path) -> tuple[Path, Path | None]:
    """A Python file, with those of the files that it `read` that lie in its project.

    Returns its new path, and where the current directory now is if it lay among them.
    """
    here = Path.cwd()
    project = here if file.is_relative_to(here) else file.parent
    inside = (x for x in read if x.is_relative_to(project) and x.is_file())
    files = {file, *(x for x in inside if not re.search(r"(^|/)\.", _within(x, project)))}
    # safetensors opens its files without Python, which therefore does not see them.
    code = b"".join(each.read_bytes() for each in files if each.suffix == ".py")
    for name in re.findall(rb"[\w./-]+\.safetensors", code):
        places = (Path(os.path.abspath(x / name.decode())) for x in (file.parent, project))
        files.update(x for x in places if x.is_file() and x.is_relative_to(project))
    root = Path(os.path.commonpath([each.parent for each in files]))
    copy(root, (each.relative_to(root) for each in files), folder)
    return folder / file.relative_to(root), folder if root == here else None


def _within(file: Path, folder: Path) -> str:
    return file.relative_to(folder).as_posix()
