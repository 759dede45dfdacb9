"""The variables that give a command a stand-in GPU."""

import os

import pytest

from tests.support.rigs import DATA, H100


@pytest.fixture
def on_gpu(libraries, folder):
    def variables(gpus=H100, frameworks=False, **standin):
        """With `frameworks`, the CPU builds of PyTorch and JAX take that GPU for real."""
        folders = [libraries, DATA / "standin_modules", *[DATA / "standin_cuda"] * frameworks]
        folders += filter(None, [os.environ.get("PYTHONPATH")])  # It may lead to this checkout.
        return {
            "LD_LIBRARY_PATH": str(libraries),
            "PYTHONPATH": os.pathsep.join(map(str, folders)),
            "JIDO_HOME": str(folder / "home"),
            "STANDIN_GPUS": gpus,
            "STANDIN_CUDA": "01"[: gpus.count(";") + 1],
            "STANDIN_STATE": str(folder / "gpu"),
            **{f"STANDIN_{name.upper()}": str(value) for name, value in standin.items()},
        }

    return variables
