"""Load the user's own Python files: kernels and operations."""

import os
import re
import site
import sys
import time
from contextlib import suppress
from functools import cache
from hashlib import sha256
from importlib import invalidate_caches
from importlib.machinery import SourceFileLoader
from importlib.util import cache_from_source, module_from_spec, spec_from_loader
from pathlib import Path
from types import ModuleType

from jido.ops import Operation, is_built_in
from jido.ops.extensions import building_apart

_LONGEST = 400
_MOST_DIAGNOSTICS = 3
_MOST_READ = 1 << 16
_DIAGNOSTIC = re.compile(
    r"([^\s/\\]{1,99}[:(]\d[\d:)]* (?:\w+ )?error\b.*)|\b(undefined (?:reference|symbol).*)"
)
_helpers: dict[str, str] = {}
"""The modules that users' files have imported, with their own files."""


@cache
def _not_users() -> tuple[str, ...]:
    jido, python = str(Path(__file__).parents[1]), os.path.dirname(os.__file__)
    folders = [*site.getsitepackages(), site.getusersitepackages(), jido, python]
    return tuple(os.path.join(each, "") for each in (*folders, "/proc", "/sys", "/dev"))


def is_users(path: str) -> bool:
    return os.path.isabs(path) and not path.startswith(_not_users())


def users_modules() -> dict[str, str]:
    """By name, the files of the loaded modules that are neither Python's, jido's nor installed."""
    # Some packages' modules import others when any attribute is looked up.
    files = {
        name: object.__getattribute__(module, "__dict__").get("__file__")
        for name, module in list(sys.modules.items())
        if isinstance(module, ModuleType)
    }
    return {name: file for name, file in files.items() if isinstance(file, str) and is_users(file)}


@cache
def load_module(path: str) -> ModuleType:
    """Run a file as a module that can import its neighbours."""
    digest = sha256(path.encode(errors="replace")).hexdigest()[:12]
    name, folder = f"jido_user_{digest}", str(Path(path).parent)
    spec = spec_from_loader(name, SourceFileLoader(name, path))
    assert spec is not None
    module = sys.modules[name] = module_from_spec(spec)
    sys.path += [] if folder in sys.path else [folder]
    before = set(sys.modules)
    try:
        # Compiled from source: cached bytecode can miss an edit made within the same second.
        code = compile(Path(path).read_bytes(), path, "exec", dont_inherit=True)
        with building_apart(digest):
            exec(code, vars(module))
    finally:
        if len(sys.modules) > len(before):
            _note_helpers({k: file for k, file in users_modules().items() if k not in before})
    return module


def _note_helpers(helpers: dict[str, str]) -> None:
    _helpers.update(helpers)
    for file in helpers.values():
        with suppress(OSError):
            if time.time() - os.stat(file).st_mtime < 2:
                os.remove(cache_from_source(file))


def forget_loaded() -> None:
    """The next `load_module` reads its file afresh, and the helpers beside it."""
    load_module.cache_clear()
    invalidate_caches()
    while _helpers:
        name, file = _helpers.popitem()
        if file.endswith(".py"):
            sys.modules.pop(name, None)


def declared_operations(path: str) -> dict[str, Operation]:
    values = vars(load_module(path)).values()
    return {
        value.name: value
        for value in values
        if isinstance(value, Operation) and not is_built_in(value)
    }


def describe(error: BaseException, path: str | None = None) -> str:
    """One line for an exception, with the last line that it passed in the user's file."""
    text = _gist(str(error))
    place = ""
    frame = error.__traceback__
    while frame:
        if path and frame.tb_frame.f_code.co_filename == path:
            place = f" ({Path(path).name}, line {frame.tb_lineno})"
        frame = frame.tb_next
    return f"{type(error).__name__}{': ' if text else ''}{text}{place}"


def _gist(message: str) -> str:
    """A build's log has its errors after the commands, and Triton's after the source."""
    text = " ".join(message.split())
    if len(text) <= _LONGEST:
        return text
    if found := ["".join(each)[:_LONGEST] for each in _DIAGNOSTIC.findall(message[:_MOST_READ])]:
        what = text.partition(":")[0][:100]
        return " ".join(f"{what}: {'; '.join(found[:_MOST_DIAGNOSTICS])}".split())
    return f"{text[: _LONGEST * 5 // 8]} ... {text[-_LONGEST * 3 // 8 :]}"
