"""Problem files in KernelBench's form, and the solutions that go with them. None is run here."""

import logging
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from jido.errors import UsageError
from jido.schema.settings import OpFile
from jido.wording import some

log = logging.getLogger("jido")

SOLUTION_CLASS = "ModelNew"
MOST_FILES = 5000

_MODEL = re.compile(rb"^(class\s+Model\b|Model\s*=|from\s.*\bimport\s.*\bModel\b)", re.MULTILINE)
_OPERATION = re.compile(rb"^\s*(from|import)\s+jido\b", re.MULTILINE)
_LEVEL = re.compile(r"level_?(\d+)", re.IGNORECASE)


def defines_module(source: bytes) -> bool:
    source = source.removeprefix(b"\xef\xbb\xbf").replace(b"\r", b"\n")
    declares = _OPERATION.search(source) and b"Operation" in source
    return bool(_MODEL.search(source)) and not declares


def problem_name(path: Path) -> str:
    return re.sub(r"[^\w.+-]", "_", path.stem)[:120]


def python_files(folder: Path) -> list[Path]:
    """In the order of their numbers. Hidden folders and environments are left out."""

    def within(parent: Path) -> Iterator[Path]:
        for entry in (each for each in parent.iterdir() if not each.name.startswith(".")):
            if entry.suffix.lower() == ".py" and entry.is_file():
                yield entry
            elif entry.is_dir() and not (entry.is_symlink() or (entry / "pyvenv.cfg").exists()):
                yield from within(entry)

    found = []
    for file in within(folder):
        found.append(file)
        if len(found) > MOST_FILES:
            raise UsageError(f"{folder} has over {MOST_FILES:,} Python files. Name a smaller one.")
    return sorted(found, key=lambda file: re.sub(r"\d+", lambda n: n[0].zfill(12), str(file)))


def paired(problems: Sequence[OpFile], solutions: Sequence[Path]) -> Iterator[tuple[str, Path]]:
    """Each problem's name with its solution. A solution goes to the longest name that fits."""
    fitting: dict[str, list[Path]] = {}
    stray = []
    for solution in solutions:
        owners = [each for each in problems if _solves(solution, Path(each.path))]
        if owners:
            fitting.setdefault(max((each.name or "" for each in owners), key=len), []).append(
                solution
            )
        else:
            stray.append(solution.name)
    if stray:
        log.warning("No problem is named like %s.", some(stray, 3))
    for name, files in fitting.items():
        exact = [file for file in files if problem_name(file).lower() == name.lower()]
        if len(files := exact or files) > 1:
            both = f"{files[0].name} and {files[1].name}"
            raise UsageError(
                f"{both} both solve {name}. Give each set of solutions its own folder."
            )
        yield name, files[0]


def _solves(solution: Path, problem: Path) -> bool:
    """19_ReLU.py is solved by 19_ReLU.py, 19_ReLU_mine.py and level_1_problem_19_kernel.py."""
    own, theirs = solution.stem.lower(), problem.stem.lower()
    if re.match(rf"{re.escape(theirs)}($|[\W_])", own):
        return True
    asked, number = re.search(r"problem_?(\d+)", own), re.match(r"\d+", theirs)
    levels = [_LEVEL.search(each) for each in (own, problem.parent.name)]
    same_level = len({each[1] for each in levels if each}) < 2
    return bool(asked and number and int(asked[1]) == int(number[0]) and same_level)
