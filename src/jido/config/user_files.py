"""The user's own kernels, operations and interpreters, checked before anything is timed."""

import logging
import os
import re
import shlex
import shutil
import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import redirect_stdout
from hashlib import sha256
from pathlib import Path
from typing import Any

from jido.backends import BACKENDS
from jido.config.values import as_list, backend_name, parse_shape, read_file
from jido.dtypes import DTYPES, WHOLE_TYPES
from jido.errors import UsageError, failing_to
from jido.ops import Operation, Problem
from jido.ops.draw import draw_trial
from jido.ops.reference import BadReference
from jido.ops.user_code import declared_operations, describe, forget_loaded
from jido.schema.settings import LOCAL_ENV, External, OpFile, UserKernel
from jido.wording import REFERENCE_FAILED, some

log = logging.getLogger("jido")

SOLUTION_CLASS = "ModelNew"
MOST_FILES = 5000

_MODEL = re.compile(rb"^(class\s+Model\b|Model\s*=|from\s.*\bimport\s.*\bModel\b)", re.MULTILINE)
_OPERATION = re.compile(rb"^\s*(from|import)\s+jido\b", re.MULTILINE)
_LEVEL = re.compile(r"level_?(\d+)", re.IGNORECASE)

_NAME = r"\w[\w.+-]{0,39}"
_KERNEL = re.compile(
    r"(?:(?P<name>[^=/\\]+)=)?(?P<path>.+):(?P<function>\w+)(?:@(?P<backend>[\w.]+))?"
)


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
            dangling = not os.path.exists(entry)
            if entry.suffix.lower() == ".py" and (dangling or entry.is_file()):
                yield entry
            elif os.path.isdir(entry) and not (
                entry.is_symlink() or (entry / "pyvenv.cfg").exists()
            ):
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


def digest(path: str, kind: str) -> str:
    """A file that is there and cannot be read counts as empty, as it did when it got its row."""
    read = _source_in_folder if os.path.lexists(path) else read_file
    return sha256(read(Path(path), kind) or b"").hexdigest()


def _source_in_folder(file: Path, kind: str) -> bytes | None:
    """None if it cannot be read. Its worker will meet the same fault, and its rows will name it."""
    try:
        return read_file(file, kind)
    except UsageError:
        return None


def _check_name(name: str, taken: Sequence[str], kind: str, form: str) -> None:
    if not re.fullmatch(_NAME, name):
        raise UsageError(
            f"{name[:60]!r} cannot name {kind}: use up to 40 letters, digits, dots and dashes."
        )
    if name.lower() in map(str.lower, [*taken, *BACKENDS, LOCAL_ENV, "none"]):
        raise UsageError(f"the name {name!r} is taken. Give {kind} its own: {form}.")


def parse_kernels(specs: Any, ops: Sequence[OpFile], usual_backend: str | None) -> list[UserKernel]:
    """A kernel that names no backend gets `usual_backend`, or else NumPy for the time being."""
    kernels: list[UserKernel] = []
    problems = [file for file in ops if file.name]
    for spec in (str(each).strip() for each in as_list(specs)):
        match = _KERNEL.fullmatch(spec) or (
            problems and _KERNEL.fullmatch(f"{spec}:{SOLUTION_CLASS}")
        )
        if not match:
            raise UsageError(f"--kernel takes [NAME=]FILE.py:FUNC[@BACKEND], not {spec!r}.")
        name, function = match["name"] or match["function"], match["function"]
        _check_name(name, [each.name for each in kernels], "a kernel", "--kernel NAME=FILE.py:FUNC")
        path = Path(os.path.abspath(os.path.expanduser(match["path"])))
        backend = match["backend"] or usual_backend
        for op, file in _solutions(path, function, problems) if path.is_dir() else [(None, path)]:
            source = (_source_in_folder if op else read_file)(file, "kernel file") or b""
            # One of a folder costs only its own row.
            if op is None and (error := _syntax_error(source, file)):
                raise UsageError(f"{match['path']} is not valid Python: {error}.")
            kernel = UserKernel(
                name=name,
                path=str(file),
                function=function,
                backend=backend_name(backend or "numpy"),
                sha256=sha256(source).hexdigest(),
                op=op,
                backend_is_guessed=backend is None,
            )
            kernels.append(kernel)
    return kernels


def _syntax_error(source: bytes, file: Path) -> Exception | None:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            compile(source, file, "exec", dont_inherit=True)
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        return error
    return None


def _solutions(
    folder: Path, function: str, problems: Sequence[OpFile]
) -> list[tuple[str | None, Path]]:
    if not problems:
        raise UsageError(f"--kernel {folder} is a folder. Name its problems with --op FOLDER.")
    own = {Path(each.path) for each in problems}
    with failing_to(f"read {folder}", UsageError):
        files = python_files(folder)
    files = [
        x
        for x in files
        if x not in own or function.encode() in (_source_in_folder(x, "kernel file") or b"")
    ]
    if not (found := list(paired(problems, files))):
        raise UsageError(f"no file in {folder} is named like one of the problems.")
    return [*found]


def parse_externals(specs: Any, taken: Sequence[str]) -> list[External]:
    found: list[External] = []
    for spec in map(str, as_list(specs)):
        named = re.match(r"([^\s=/\\]+)=", spec)
        try:
            words = shlex.split(spec[named.end() if named else 0 :], posix=os.name != "nt")
        except ValueError as error:
            raise UsageError(f"--external {spec[:60]!r}: {str(error).lower()}.") from error
        if not words:
            raise UsageError(f"--external takes [NAME=]COMMAND, not {spec!r}.")
        program = shutil.which(os.path.expanduser(words[0]))
        if program is None:
            raise UsageError(
                f"--external: {words[0]} is not a program. In this folder, write ./NAME."
            )
        name = named[1] if named else Path(program).stem
        others = [*taken, *(each.name for each in found)]
        _check_name(name, others, "a program", "--external NAME=COMMAND")
        found.append(External(name=name, command=[os.path.abspath(program), *words[1:]]))
    return found


def parse_envs(specs: Any, taken: Sequence[str]) -> dict[str, str]:
    if isinstance(specs, Mapping):
        specs = [f"{name}={python}" for name, python in specs.items()]
    envs: dict[str, str] = {}
    for spec in map(str, as_list(specs)):
        name, _, python = spec.partition("=")
        if not python:
            raise UsageError(f"--env takes NAME=PYTHON, as in new=.venv/bin/python, not {spec!r}.")
        _check_name(name, [*envs, *taken], "an environment", "--env NAME=PYTHON")
        found = shutil.which(os.path.expanduser(python))
        if found is None:
            raise UsageError(f"--env {name}: {python} is not a program. Give its bin/python.")
        # Not resolved: a virtual environment's python is a link that leads out of it.
        envs[name] = os.path.abspath(found)
    return envs


def parse_op_files(paths: Any) -> list[OpFile]:
    """A folder stands for all the problems in KernelBench's form that it holds."""
    found: dict[Path, OpFile] = {}
    unreadable: list[Path] = []
    for path in (Path(os.path.abspath(os.path.expanduser(each))) for each in as_list(paths)):
        with failing_to(f"read {path}", UsageError):
            in_folder = path.is_dir()
            files = python_files(path) if in_folder else [path]
        known = len(found)
        for file in files:
            read = (_source_in_folder if in_folder else read_file)(file, "operation file")
            source = read or b""
            module = defines_module(source) and (b"get_inputs" in source or not in_folder)
            # Nothing shows whether such a file is a problem, so it is taken for one.
            if in_folder and not module and (read is None or _syntax_error(source, file)):
                module = True
                unreadable.append(file)
            if module or not in_folder:
                name = problem_name(file) if module else None
                own = {"path": str(file), "sha256": sha256(source).hexdigest()}
                found.setdefault(file, OpFile(**own, name=name, in_folder=in_folder))
        if in_folder and len(found) == known:
            raise UsageError(f"no file in {path} has a class Model and a function get_inputs.")
    for number, file in enumerate(unreadable, 1):  # It must not cost another file its run.
        if sum(str(x.name).lower() == problem_name(file).lower() for x in found.values()) > 1:
            found[file].name = f"{problem_name(file)}.unreadable{number}"
    seen: dict[str, str] = {}
    for each in (file for file in found.values() if file.name):
        if (other := seen.setdefault(str(each.name).lower(), each.path)) != each.path:
            raise UsageError(f"{other} and {each.path} have the same name. Run them apart.")
    return list(found.values())


def load_operations(files: Sequence[OpFile]) -> dict[str, tuple[Operation, str]]:
    """The declared operations by name, each with its file, after a trial of its definition."""
    forget_loaded()
    found: dict[str, tuple[Operation, str]] = {}
    taken = [file.name for file in files if file.name]
    for file in (each for each in files if not each.name):
        try:
            with redirect_stdout(sys.stderr):
                declared = declared_operations(file.path)
                faults = [_fault(op, [*taken, *found], file.path) for op in declared.values()]
        except (Exception, SystemExit) as error:
            raise UsageError(f"--op {file.path} failed: {describe(error, file.path)}") from error
        if not declared:
            raise UsageError(
                f"{file.path} declares no jido.ops.Operation or Model. See docs/kernels.md."
            )
        if any(faults):
            raise UsageError(f"--op {file.path}: {next(filter(None, faults))}.")
        found.update({name: (op, file.path) for name, op in declared.items()})
    return found


def _fault(op: Operation, taken: Sequence[str], path: str) -> str | None:
    if not re.fullmatch(_NAME, op.name) or op.name.lower() in map(str.lower, taken):
        return f"the name {op.name!r} is taken, or is not a plain word"
    if unknown := set(op.implementations) - set(BACKENDS):
        return f"{op.name} has an implementation for an unknown backend, {unknown.pop()!r}"
    shapes = [
        shape for shape in map(parse_shape, op.shapes) if shape and len(shape) == len(op.dims)
    ]
    if not shapes or len(shapes) != len(op.shapes):
        return f"{op.name} needs standard shapes of the form {op.form}"
    if unknown := set(op.multiples) - set(op.dims):
        return f"{op.name} has multiples for {unknown.pop()!r}, which is none of its dims"
    problem = Problem(op, shapes[0], next(iter(op.dtypes), "fp32"))
    by_dtype = op.tolerance if isinstance(op.tolerance, Mapping) else {"fp32": op.tolerance or 0}
    of_operands = {each.dtype for each in problem.operands} - {None, *WHOLE_TYPES}
    if strange := {*op.dtypes, *by_dtype, *of_operands} - set(DTYPES):
        known = ", ".join(dict.fromkeys([*DTYPES, *WHOLE_TYPES]))
        return f"{op.name} names the dtype {strange.pop()!r}. Use {known}"
    if not all(0 <= each < 1 for each in by_dtype.values()):
        return f"{op.name} needs a tolerance from 0 to under 1: it is a relative error"
    if not problem.flops >= 0:
        return f"{op.name} must count 0 flops or more"
    if all(operand.constant for operand in problem.operands):
        return f"{op.name} needs an operand that is not constant"
    if len({operand.name for operand in problem.operands}) < len(problem.operands):
        return f"{op.name} has two operands of one name"
    try:
        draw_trial(problem)
    except Exception as error:
        cause = error if isinstance(error, BadReference) else describe(error, path)
        return f"{REFERENCE_FAILED} at {problem.shape_text}: {cause}"
    return None
