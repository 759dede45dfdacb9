"""Paths, programs and stand-in libraries that tests of every package use."""

import os
import shutil
import subprocess
import sys
from importlib.metadata import files
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SHARED = ROOT.parent / "shared"
"""Public captures and measurements, which are not ours to ship."""
CAPTURES, MEASUREMENTS = SHARED / "captures", SHARED / "measurements"
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason=f"{SHARED} is absent")


DATA = ROOT / "tests" / "data"


JIDO = [sys.executable, "-m", "jido"]


H100 = "NVIDIA H100 80GB HBM3|1b|2330|81559|9|0|132|128|1980|1980|2619|5120|16|0|0"


def build_libraries(folder):
    headers = {"nvidia-nvml-dev": "nvml.h", "nvidia-cuda-runtime": "cuda.h"}
    found = (x for package, name in headers.items() for x in files(package) if x.name == name)
    includes = [f"-I{header.locate().parent}" for header in found]
    build = ["gcc", "-O1", "-shared", "-fPIC", "-w", *includes, DATA / "nvidia_standin.c"]
    subprocess.run([*build, "-o", folder / "libnvidia-ml.so.1"], check=True)
    shutil.copy(folder / "libnvidia-ml.so.1", folder / "libcuda.so.1")
    return folder


def needs(program):
    """Its path. `scripts/test-tools` installs them all, and in CI none may be missing."""
    path = shutil.which(program)
    if path is None:
        (pytest.fail if os.environ.get("JIDO_ALL_TESTS") else pytest.skip)(
            f"{program} is not installed"
        )
    return path
