"""Find a machine's hardware and ML backends, and benchmark the same kernels on all of them.

Names resolve on first use: workers load this package where only NumPy is installed, and
``jido --help`` must not wait for pydantic.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.2.0"

if TYPE_CHECKING:
    from jido.errors import GateError as GateError
    from jido.errors import JidoError as JidoError
    from jido.errors import UsageError as UsageError
    from jido.hardware.scan import scan as scan
    from jido.harness.warm import workers as workers
    from jido.kernels.in_process import compare as compare
    from jido.kernels.in_process import measure as measure
    from jido.kernels.job import run as run
    from jido.models.job import model as model
    from jido.models.job import tune as tune
    from jido.profiling.job import profile as profile
    from jido.schema.store import load as load
    from jido.serving.job import load_test as load_test

_HOMES = {
    "GateError": "jido.errors",
    "JidoError": "jido.errors",
    "UsageError": "jido.errors",
    "load": "jido.schema.store",
    "load_test": "jido.serving.job",
    "compare": "jido.kernels.in_process",
    "measure": "jido.kernels.in_process",
    "model": "jido.models.job",
    "tune": "jido.models.job",
    "profile": "jido.profiling.job",
    "run": "jido.kernels.job",
    "scan": "jido.hardware.scan",
    "workers": "jido.harness.warm",
}

__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'jido' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def _notebook() -> Any:
    """What draws results in a notebook. It is chosen here, since the schema lies below reports."""
    return import_module("jido.report.notebook")


def __dir__() -> list[str]:
    return sorted([*globals(), *_HOMES])
