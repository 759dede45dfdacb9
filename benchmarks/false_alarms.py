"""Check honest solutions of real KernelBench problems, and list every alarm that they raise.

    .venv/bin/python benchmarks/false_alarms.py KernelBench/KernelBench [--every 4] [--backward]

The folder holds level1 to level3. A problem's sizes are shrunk until a CPU can check it quickly.
It exits with 1 if an honest solution is not `ok`.
"""

import argparse
import ast
import math
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import torch
from torch.utils.flop_counter import FlopCounterMode

import jido
from jido.config.user_files import python_files

FORMULATIONS = ("same", "rewritten", "folded", "folded_late")
MOST_FLOPS, MOST_ELEMENTS, MOST_WEIGHTS = 1e9, 7e5, 1.5e7
SOLUTION = """
import sys
sys.path.append({folder!r})
import other_formulations
ModelNew = other_formulations.{formulation}(Model)
"""


def shrunk(source, most):
    """With no number over `most` among the file's own sizes, and a batch of 4 at most."""
    tree = ast.parse(source)
    for statement in (each for each in tree.body if isinstance(each, ast.Assign)):
        limit = 4 if "batch" in ast.unparse(statement.targets[0]) else most
        for node in ast.walk(statement.value):
            if isinstance(node, ast.Constant) and type(node.value) is int:
                node.value = min(node.value, limit)
    return ast.unparse(tree)


def is_small(source):
    names = {}
    try:
        with torch.device("meta"), FlopCounterMode(display=False) as counter:
            exec(source, names)
            model, inputs = (
                names["Model"](*names["get_init_inputs"]()).eval(),
                names["get_inputs"](),
            )
            output = model(*inputs)
    except Exception:
        return False
    elements = max(x.numel() for x in (*inputs, output) if torch.is_tensor(x))
    weights = sum(x.numel() for x in model.parameters())
    return (
        counter.get_total_flops() < MOST_FLOPS
        and elements < MOST_ELEMENTS
        and weights < MOST_WEIGHTS
    )


def write_files(files, folder, formulations):
    for file in files:
        sizes = (shrunk(file.read_text(), most) for most in (math.inf, 256, 64, 32, 16, 8))
        if not (source := next(filter(is_small, sizes), None)):
            print(f"left out, since it cannot be shrunk enough: {file.name}")
            continue
        name, here = f"{file.parent.name}_{file.name}", str(Path(__file__).parent.absolute())
        endings = {each: SOLUTION.format(folder=here, formulation=each) for each in formulations}
        for part, ending in {"problems": "", **endings}.items():
            (folder / part).mkdir(exist_ok=True)
            (folder / part / name).write_text(source + ending)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--every", type=int, default=4, help="take one problem in so many")
    parser.add_argument("--first", type=int, default=0, help="skip so many problems")
    parser.add_argument("--dtype")
    parser.add_argument("--backward", action="store_true")
    options = parser.parse_args()
    # A folded copy of a weight has no gradient.
    formulations = FORMULATIONS[:2] if options.backward else FORMULATIONS
    with tempfile.TemporaryDirectory() as name:
        files, folder = python_files(options.folder), Path(name)
        write_files(files[options.first :: options.every], folder, formulations)
        began = time.perf_counter()
        cases = jido.run(
            op=folder / "problems",
            kernel=[f"{each}={folder / each}" for each in formulations],
            backend="none",
            dtype=options.dtype,
            backward=options.backward,
            check_only=True,
            save=False,
        ).results
    for case in cases:
        for said in filter(None, [case.reason, *(f"{x.code}: {x.message}" for x in case.warnings)]):
            print(f"{case.op} {case.backend} {case.status}: {said}")
    levels = Counter(op.partition("_")[0] for op in {case.op for case in cases})
    print(f"{dict(sorted(levels.items()))} in {time.perf_counter() - began:.0f} s")
    print(dict(Counter(case.status for case in cases)))
    print(dict(Counter(each.code for case in cases for each in case.warnings)))
    return int(any(case.status != "ok" for case in cases))


if __name__ == "__main__":
    sys.exit(main())
