"""Real interpreters of other versions."""

import subprocess
import sys

from tests.support.rigs import ROOT


def python_of(version):
    return subprocess.check_output([ROOT / "scripts" / "find-python", version], text=True).strip()


def environment_with(folder, version, *packages):
    """The interpreter of a new environment that has only these."""
    uv = [sys.executable, "-m", "uv", "--quiet"]
    subprocess.run([*uv, "venv", "--python", python_of(version), folder], check=True)
    if packages:
        subprocess.run([*uv, "pip", "install", "--python", folder, *packages], check=True)
    return folder / "bin" / "python"


def needing_numpy(version):
    """A kernel that cannot be imported beside any other."""
    return f"import numpy\nassert numpy.__version__ == {version!r}\ndef f(a, b): return a @ b\n"
