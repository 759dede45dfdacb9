"""The variables that give a command a stand-in GPU."""

import pytest

from tests.support.rigs import DATA, H100


@pytest.fixture
def on_gpu(libraries, folder):
    def variables(gpus=H100, **standin):
        return {
            "LD_LIBRARY_PATH": str(libraries),
            "PYTHONPATH": str(DATA / "standin_modules"),
            "JIDO_HOME": str(folder / "home"),
            "STANDIN_GPUS": gpus,
            "STANDIN_CUDA": "01"[: gpus.count(";") + 1],
            "STANDIN_STATE": str(folder / "gpu"),
            **{f"STANDIN_{name.upper()}": str(value) for name, value in standin.items()},
        }

    return variables
