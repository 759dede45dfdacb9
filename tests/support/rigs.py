"""Paths, programs and stand-in libraries that tests of every package use."""

import os
import re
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
INTERRUPTIBLE_JIDO = ["env", "--default-signal=INT", *JIDO]
"""A shell starts background jobs with SIGINT ignored."""


H100 = "NVIDIA H100 80GB HBM3|1b|2330|81559|9|0|132|128|1980|1980|2619|5120|16|0|0"


def packaged(package, name):
    return next(each for each in files(package) if each.name == name).locate()


def build_libraries(folder):
    """The driver's two, and CUPTI where its wheel would put it."""
    activity = packaged("nvidia-cuda-cupti", "cupti_activity.h")
    headers = [packaged("nvidia-nvml-dev", "nvml.h"), packaged("nvidia-cuda-runtime", "cuda.h")]
    build = [
        "gcc",
        "-O1",
        "-shared",
        "-fPIC",
        "-w",
        *(f"-I{x.parent}" for x in (*headers, activity)),
    ]
    driver = [DATA / "nvidia_standin.c", "-lm", "-o", folder / "libnvidia-ml.so.1"]
    subprocess.run([*build, *driver], check=True)
    shutil.copy(folder / "libnvidia-ml.so.1", folder / "libcuda.so.1")
    for macro, kind in (("KERNEL", "Kernel"), ("COPY", "Memcpy"), ("FILL", "Memset")):
        versions = re.findall(rf"}} CUpti_Activity{kind}(\d+);", activity.read_text())
        build.append(f"-D{macro}_RECORD=CUpti_Activity{kind}{max(map(int, versions))}")
    (wheel := folder / "nvidia/cu13/lib").mkdir(parents=True)
    subprocess.run([*build, DATA / "cupti_standin.c", "-o", wheel / "libcupti.so.13"], check=True)
    return folder


def needs(program):
    """Its path. `scripts/test-tools` installs them all, and in CI none may be missing."""
    path = shutil.which(program)
    if path is None:
        (pytest.fail if os.environ.get("JIDO_ALL_TESTS") else pytest.skip)(
            f"{program} is not installed"
        )
    return path
