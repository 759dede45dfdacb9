"""Functions and objects from a running program, written as the files that workers load.

They are pickled with their code, so that one from a notebook cell works too.
"""

import re
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from hashlib import sha256
from pathlib import Path
from typing import Any

import numpy as np

from jido.backends import BACKENDS, file_cache
from jido.config.user_files import parse_op_files
from jido.config.values import as_list, backend_name, words
from jido.dtypes import SPELLINGS, WHOLE_TYPES
from jido.errors import UsageError, failing_to
from jido.hardware.environments import cache_folder
from jido.ops import Operand, Operation, is_built_in
from jido.ops.programs import flattened

_LOADING = """import os, pickle, sys

sys.path += [each for each in {paths!r} if each not in sys.path]
with open(os.path.join(os.path.dirname(__file__), "object.pickle"), "rb") as file:
    _object = pickle.load(file)
"""
_AS_OPERATION = "from jido.ops import Operation\n\nOPERATION: Operation = _object\n"
_AS_MODULE = """import copy, torch

class Model(torch.nn.Module):
    def __new__(cls):
        is_module = isinstance(_object[0], torch.nn.Module)
        return copy.deepcopy(_object[0]) if is_module else super().__new__(cls)

    def forward(self, *inputs):
        return _object[0](*inputs)

INPUT_DOMAIN = getattr(_object[0], "INPUT_DOMAIN", "any")
FIXED_WEIGHTS = getattr(_object[0], "FIXED_WEIGHTS", ())

def get_inputs():
    return _object[1]() if callable(_object[1]) else copy.deepcopy(_object[1])
"""


def as_files(options: Mapping[str, Any], inputs: Any) -> dict[str, Any]:
    """The options of `jido.run`, with every object among them replaced by a file's name."""
    ops, bench = [], as_list(options.get("bench"))
    backends = words(options.get("backend"), "--backend")
    backend = backends[0] if len(backends) == 1 and backends[0].lower() != "none" else None
    for op in _items(options.get("op")):
        if isinstance(op, Operation) and is_built_in(op):
            bench.append(op.name)
        elif isinstance(op, Operation):
            ops.append(_written(op.name, op, _AS_OPERATION))
        elif callable(op):
            ops.append(_workload(op, inputs))
            inputs = None
        else:
            ops.append(op)
    if inputs is not None:
        raise UsageError("inputs= goes with a function or a PyTorch module as op=.")
    if any(file.name for file in parse_op_files(ops)):
        backend = None  # A module's solution gets PyTorch's tensors, whichever engine is named.
    kernels = _kernels(options.get("kernel"), backend)
    return {**options, "op": ops, "bench": bench, "kernel": kernels}


def _items(value: Any) -> list[Any]:
    return [value] if callable(value) else as_list(value)  # An nn.Sequential is iterable too.


def _name(value: Any, otherwise: str) -> str:
    inner = value.func if isinstance(value, partial) else value
    name = str(getattr(inner, "__name__", type(inner).__name__))
    return name[:36] if re.fullmatch(r"\w+", name, re.ASCII) else otherwise


def _kernels(given: Any, backend: str | None) -> list[Any]:
    pairs = given.items() if isinstance(given, Mapping) else ((None, x) for x in _items(given))
    specs, taken = [], {*BACKENDS, "none", "local"}
    for label, kernel in pairs:
        if not callable(kernel):
            specs.append(f"{label}={kernel}" if label else kernel)
            continue
        name, _, own_backend = (label or "").partition("@")
        if not name:
            base = _name(kernel, "kernel")
            tries = (f"{base}{n if n > 1 else ''}" for n in range(1, len(taken) + 2))
            name = next(each for each in tries if each.lower() not in taken)
        taken.add(name.lower())
        on = own_backend or backend
        file = _written("kernel", kernel, "kernel = _object\n")
        specs.append(f"{name}={file}:kernel" + (f"@{backend_name(on)}" if on else ""))
    return specs


def _workload(function: Callable[..., Any], inputs: Any) -> Path:
    if inputs is None:
        raise UsageError("a function or module as op= needs examples, as in inputs=[x, weight].")
    examples = inputs() if callable(inputs) else inputs
    examples = list(examples) if isinstance(examples, list | tuple) else [examples]
    name = _name(function, "workload")
    if on_pytorch(examples):
        return _written(name, (function, inputs if callable(inputs) else examples), _AS_MODULE)
    return _written(name, _from_examples(name, function, examples), _AS_OPERATION)


def on_pytorch(examples: Sequence[Any]) -> bool:
    torch = sys.modules.get("torch")
    return bool(torch) and any(isinstance(x, torch.Tensor) for x in flattened(list(examples)))  # type: ignore[union-attr]


def _from_examples(name: str, function: Callable[..., Any], examples: Sequence[Any]) -> Operation:
    """A NumPy function is its own reference, in float64. Its inputs are the examples, rescaled."""
    if not (examples and all(isinstance(each, np.ndarray) for each in examples)):
        raise UsageError(
            "inputs= takes NumPy arrays or PyTorch tensors. Bind other arguments first."
        )
    operands, dtypes = [], []
    for number, values in enumerate(examples, 1):
        whole = values.dtype.name in WHOLE_TYPES
        dtypes += [] if whole else [SPELLINGS.get(values.dtype.name, "fp32")]

        def generate(chance: np.random.Generator, own: Any = values, fixed: bool = whole) -> Any:
            return own if fixed else own * chance.uniform(0.5, 1)

        operand = Operand(
            f"input_{number}", values.shape, generate=generate, hard=number == 1, example=True
        )
        operands.append(replace(operand, dtype=values.dtype.name) if whole else operand)
    shape = next((each.shape for each in examples if each.ndim and each.size), (1,))
    outputs = [np.shape(each) for each in flattened(function(*map(np.copy, examples)))]
    return Operation(
        name=name,
        dims=[f"axis{n}" for n in range(len(shape))],
        shapes=["x".join(map(str, shape))],
        operands=lambda **size: operands,
        output=lambda **size: outputs,
        flops=lambda **size: 0,
        reference=function,
        implementations={"numpy": function},
        invalid=lambda **size: (
            None if tuple(size.values()) == shape else "its examples fix its size"
        ),
        dtypes=dtypes[:1] or ["fp32"],
    )


def _written(name: str, value: Any, ending: str) -> Path:
    """In a folder named after its content, so that a run can be resumed."""
    import cloudpickle

    try:
        pickled = cloudpickle.dumps(value)
    except Exception as error:  # An object's own __reduce__ may raise anything.
        raise UsageError(
            f"the {name} cannot be sent to a worker: {error}. Make what it refers to inside it, or "
            "put it in a file."
        ) from error
    paths = [str(Path(each).absolute()) for each in sys.path]
    source = _LOADING.format(paths=paths) + ending
    objects = cache_folder() / "objects"
    folder = objects / sha256(source.encode() + pickled).hexdigest()[:32]
    file = folder / (re.sub(r"[^\w.+-]", "_", name) + ".py")
    with failing_to(f"write to {objects}", advice="Set JIDO_HOME to a folder of yours."):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not (file.exists() and file.read_text(encoding="utf-8") == source):
            (folder / "object.pickle").write_bytes(pickled)
            file.write_text(source, encoding="utf-8")
        folder.touch()
    file_cache.trim(objects)
    return file
