"""Give the same inputs to jido and to two tools that do a part of its work.

    python benchmarks/other_tools.py kernelbench CHECKOUT
    python benchmarks/other_tools.py ornn-bench PYTHON LOG...

CHECKOUT is a clone of KernelBench. PYTHON has ornn-bench, and each LOG is nvbandwidth's JSON.
"""

import json
import runpy
import subprocess
import sys
from pathlib import Path
from unittest.mock import MagicMock, patch

sys.path.insert(0, str(Path(__file__).parents[1]))

import jido
from tests.support.rigs import DATA, JIDO

_READ = """
import sys
from ornn_bench.runbook.parsers import parse_nvbandwidth_json
print(parse_nvbandwidth_json(open(sys.argv[1]).read())["max"])
"""


def output_of(*command):
    return subprocess.run(command, capture_output=True, text=True, check=False).stdout.strip()


def kernelbench(checkout):
    """Its own check runs on the CPU, once its waits for a GPU are taken out."""
    import torch

    sys.path.insert(0, str(Path(checkout, "src")))
    sys.modules.update(dict.fromkeys(("dotenv", "litellm", "openai"), MagicMock()))
    from kernelbench.eval import run_and_check_correctness

    for file in sorted((DATA / "wrong_modules").glob("*.py")):
        names = runpy.run_path(str(file))
        models = []
        for name in ("Model", "ModelNew"):
            torch.manual_seed(42)
            models.append(names[name](*names.get("get_init_inputs", list)()))
        with patch("torch.cuda.synchronize"):
            theirs = run_and_check_correctness(*models, names["get_inputs"], {}, 5, device="cpu")
        options = {"mode": "eager", "dtype": "fp32", "check_only": True, "save": False}
        cases = jido.run(op=file, kernel=f"{file}:ModelNew", backend="pytorch", **options).results
        ours = [(c.status, *(each.code for each in c.warnings)) for c in cases if c.is_users]
        print(f"{file.stem}: KernelBench finds it right: {theirs.correctness}. jido: {ours}")


def ornn_bench(python, *logs):
    for log in logs:
        (ours,) = json.loads(output_of(*JIDO, "inspect", "--json", log))
        theirs = output_of(python, "-c", _READ, log) or "nothing"
        count = len(ours["measurements"])
        print(f"{Path(log).name}: ornn-bench reads {theirs}, and jido {count} figures")


if __name__ == "__main__":
    {"kernelbench": kernelbench, "ornn-bench": ornn_bench}[sys.argv[1]](*sys.argv[2:])
