"""The operations that jido measures, and the types that declare one.

Each built-in operation is one file. It holds its `OPERATION`, and a function for each backend that
can compute it, named as in `on_pytorch`. Those import their framework only when they are called.
"""

from typing import Any

from jido.ops import (
    attention,
    conv2d,
    cross_entropy,
    embedding,
    layernorm,
    matmul,
    mlp,
    rmsnorm,
    rope,
    softmax,
    swiglu,
)
from jido.ops.operation import Operand, Operation, Problem
from jido.ops.programs import Target, Unsupported

_DEFAULT_FILES = (matmul, attention, conv2d, mlp)
_OTHER_FILES = (softmax, layernorm, rmsnorm, rope, swiglu, cross_entropy, embedding)
_FILES = {file.OPERATION: file for file in (*_DEFAULT_FILES, *_OTHER_FILES)}

OPERATIONS: dict[str, Operation] = {op.name: op for op in _FILES}
DEFAULT_OPERATIONS = {file.OPERATION.name: file.OPERATION for file in _DEFAULT_FILES}
"""Those of a run without --bench."""

__all__ = ["OPERATIONS", "Operand", "Operation", "Problem"]


def is_built_in(op: Operation) -> bool:
    return op in _FILES


def formulated(problem: Problem, form: str, target: Target, otherwise: str = "") -> Any:
    """What the operation's function `on_FORM` makes of the problem, or else `on_OTHERWISE`."""
    file = _FILES.get(problem.op)
    formulate = getattr(file, f"on_{form}", None) or getattr(file, f"on_{otherwise}", None)
    if formulate is None:
        raise Unsupported(f"this backend has no {problem.op.name} kernel")
    return formulate(problem, target)
