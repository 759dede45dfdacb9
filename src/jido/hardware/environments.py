"""The interpreters that jido measures, and where it keeps what it installs and caches."""

import json
import os
import platform
import shutil
import sys
from dataclasses import dataclass
from functools import cache
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

import platformdirs

from jido.backends import BACKENDS
from jido.errors import UsageError
from jido.hardware.host import run_tool
from jido.schema.record import Record

HOME_VARIABLE = "JIDO_HOME"
MANIFEST = "jido.json"

PYTHON_VARIABLE = "JIDO_PYTHON"
_ASK_LIMIT_S = 60.0
# Any Python can parse this. It imports no framework, and nothing from the user's folder.
_DESCRIBE = """import sys
sys.path = list(filter(None, sys.path))
if sys.version_info < (3, 10):
    sys.exit("it is Python %d.%d, and jido needs 3.10 or later" % sys.version_info[:2])
import json, platform
from importlib.util import find_spec
origins = {name: getattr(find_spec(name), "origin", None) for name in sys.argv[1:]}
print("\\n" + json.dumps([platform.python_version(), sys.path, origins]))"""


class Manifest(Record):
    build: str
    version: str | None = None


def _home() -> Path | None:
    chosen = os.environ.get(HOME_VARIABLE)
    return Path(os.path.abspath(os.path.expanduser(chosen))) if chosen else None


def cache_folder() -> Path:
    home = _home()
    return home / "cache" if home else platformdirs.user_cache_path("jido", appauthor=False)


def data_folder() -> Path:
    return _home() or platformdirs.user_data_path("jido", appauthor=False)


def environments_folder() -> Path:
    return data_folder() / "envs"


def python_in(environment: Path) -> Path:
    return environment / ("Scripts/python.exe" if os.name == "nt" else "bin/python")


def python_of(backend: str) -> Path:
    """The interpreter of the environment that `jido setup` made for a backend."""
    return python_in(environments_folder() / backend)


def manifest_of(backend: str) -> Manifest | None:
    """None also if the Python that the environment was made from is gone."""
    try:
        text = (environments_folder() / backend / MANIFEST).read_bytes()
        return Manifest.model_validate_json(text) if python_of(backend).exists() else None
    except (OSError, ValueError):
        return None


@dataclass(frozen=True)
class _Other:
    version: str
    path: list[str]
    origins: dict[str, str | None]


def measured_python() -> str:
    chosen = os.environ.get(PYTHON_VARIABLE)
    if not chosen:
        return sys.executable
    program = shutil.which(os.path.expanduser(chosen))
    if program is None:
        raise UsageError(
            f"{PYTHON_VARIABLE}: {chosen} is not a program. Give an environment's bin/python."
        )
    return os.path.abspath(program)  # Following its links would leave the environment.


def _other() -> _Other | None:
    python = measured_python()
    return None if python == sys.executable else _describe(python)


@cache
def _describe(python: str) -> _Other:
    modules = {name for each in BACKENDS.values() for name in (each.module, *each.helpers)}
    packages = {name.partition(".")[0] for name in modules}
    asked = run_tool([python, "-c", _DESCRIBE, *packages], _ASK_LIMIT_S)
    try:
        other = _Other(*json.loads(asked.stdout.splitlines()[-1]))
    except (IndexError, TypeError, ValueError) as error:
        said = asked.stderr.strip().rpartition("\n")[2][:200] or "it does not answer as Python does"
        raise UsageError(f"{PYTHON_VARIABLE} names {python}, but {said}.") from error
    if not other.origins["numpy"]:
        raise UsageError(
            f"{PYTHON_VARIABLE} names {python}, which has no NumPy. Install that there."
        )
    return other


def python_version() -> str:
    other = _other()
    return other.version if other else platform.python_version()


def origin_of(module: str) -> str | None:
    """Its file. A mere folder of that name counts as a namespace package, which has none."""
    if other := _other():
        return other.origins[module.partition(".")[0]]
    spec = find_spec(module)
    return spec.origin if spec else None


def version_of(*distributions: str) -> str | None:
    """Of the first that is installed."""
    other = _other()
    for name in distributions:
        for found in metadata.distributions(name=name, path=other.path if other else sys.path):
            return found.version
    return None
