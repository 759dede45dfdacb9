import os
import subprocess
import sys
from tempfile import TemporaryDirectory

import pytest
from hypothesis import settings

from jido.backends import NO_TELEMETRY
from jido.hardware.software import PERFORMANCE_VARIABLES
from tests.support.rigs import (
    CAPTURES,
    JIDO,
    MEASUREMENTS,
    ROOT,
    build_libraries,
    needs,
)

# Their fixtures serve every package. They import what only some machines have when it is used.
pytest_plugins = [
    f"tests.support.{name}" for name in ("browsing", "model_files", "releases", "standin_gpu")
]

os.environ.update(NO_TELEMETRY)
# On some CPUs it would add a finding to every scan.
os.environ.pop("OPENBLAS_CORETYPE", None)
# Tests must not find the environments that a developer has made with jido setup.
_HOME = TemporaryDirectory(prefix="jido-home-")
os.environ["JIDO_HOME"] = _HOME.name
os.environ.pop("JIDO_PYTHON", None)
settings.register_profile("seeded", derandomize=True, max_examples=60, deadline=None, database=None)
settings.load_profile("seeded")

os.environ["PATH"] += os.pathsep + os.pathsep.join(
    [str(ROOT / ".tools/llama.cpp/bin"), "/usr/sbin"]
)


def _take_own_cores():
    """Tests that run side by side would else spin on each other's cores, and read as contended."""
    worker, count = (os.environ.get(f"PYTEST_XDIST_{x}") for x in ("WORKER", "WORKER_COUNT"))
    if worker and hasattr(os, "sched_setaffinity"):
        cores = sorted(os.sched_getaffinity(0))
        number = int(worker.removeprefix("gw")) % min(int(count), len(cores))
        os.sched_setaffinity(0, cores[number :: int(count)])


def pytest_configure():
    _take_own_cores()
    if os.environ.get("JIDO_ALL_TESTS"):
        for needed in (CAPTURES, MEASUREMENTS):
            if not any(needed.glob("*")):
                raise pytest.UsageError(f"{needed} is missing, so its tests would be skipped")


@pytest.fixture(autouse=True)
def _gradients_on():
    """PyTorch's adapter switches them off, since it usually has a process to itself."""
    if torch := sys.modules.get("torch"):
        torch.set_grad_enabled(True)


@pytest.fixture(autouse=True)
def _one_environment():
    """A framework that a test imports may set a variable from C, where `os.environ` misses it.

    A child would then have it or not, by how it was started, and could not resume the other's run.
    """
    for name in set(PERFORMANCE_VARIABLES) - set(os.environ):
        os.unsetenv(name)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def cli(folder):
    """Run the real command in an empty folder, and insist that no traceback reaches the user."""

    def run(*arguments, env=None, code=0):
        done = subprocess.run(
            [*JIDO, *map(str, arguments)],
            capture_output=True,
            encoding="utf-8",
            env={**os.environ, "COLUMNS": "80", **(env or {})},
            timeout=240,
            check=False,
        )
        assert "Traceback" not in done.stderr, done.stderr
        assert done.returncode == code, done.stdout + done.stderr
        return done

    return run


@pytest.fixture(scope="session")
def libraries(tmp_path_factory):
    """A folder with stand-ins for NVIDIA's two driver libraries."""
    return build_libraries(tmp_path_factory.mktemp("driver"))


@pytest.fixture
def node(folder, libraries, monkeypatch):
    from tests.support.standin_node import StandinNode

    return StandinNode(folder, libraries, monkeypatch)


@pytest.fixture(scope="session")
def postgres():
    from tests.support.serving import postgresql

    with postgresql() as new_database:
        yield new_database


@pytest.fixture(scope="module", params=["sqlite", "postgresql"])
def new_database(request, tmp_path_factory):
    if request.param == "sqlite":
        return lambda: tmp_path_factory.mktemp("database") / "server.db"
    return request.getfixturevalue("postgres")


@pytest.fixture(scope="module")
def one_server(tmp_path_factory):
    from tests.support.serving import Served

    folder = tmp_path_factory.mktemp("server")
    with Served(folder / "server.db", folder, "--rate-limit=0") as served:
        yield served


@pytest.fixture
def llama_cpp():
    needs("llama-bench")


@pytest.fixture(scope="session")
def hub():
    import huggingface_hub

    try:
        huggingface_hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", "config.json")
    except Exception as error:
        pytest.skip(f"Hugging Face cannot be reached: {error}")
