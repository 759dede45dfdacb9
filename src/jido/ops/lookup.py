"""A problem as the plain fields of a request, and the same problem found again in a worker."""

from collections.abc import Mapping
from typing import Any

from jido.ops import OPERATIONS, Problem
from jido.ops.modules import module_operation
from jido.ops.user_code import declared_operations


def fields_of(problem: Problem, op_file: str | None = None) -> dict[str, Any]:
    rest = problem.dtype, dict(problem.params), problem.backward, problem.upstream_shapes
    op = {"op": problem.op.name, "op_file": op_file, "module": problem.op.module}
    return {**op, "shape": problem.shape, "problem": rest}


def problem_in(fields: Mapping[str, Any]) -> Problem:
    if fields["module"]:
        op = module_operation(fields["op"], fields["module"])
    else:
        known = declared_operations(fields["op_file"]) if fields["op_file"] else OPERATIONS
        op = known[fields["op"]]
    return Problem(op, tuple(fields["shape"]), *fields["problem"])
