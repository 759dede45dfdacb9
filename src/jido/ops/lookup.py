"""Find a problem again in a worker, from the plain fields of a request."""

from collections.abc import Mapping
from typing import Any, NoReturn

from jido.dtypes import Array
from jido.ops import OPERATIONS, Problem
from jido.ops.operation import Operand, Operation
from jido.ops.reference import BadReference
from jido.ops.user_code import declared_operations


def _elsewhere(*operands: Array) -> NoReturn:
    raise BadReference("a module's answers come from PyTorch")


def module_operation(name: str, facts: Mapping[str, Any]) -> Operation:
    """Its shape is that of its first input. Facts with a `fault` stand for a file that failed."""
    facts = {
        "inputs": [],
        "outputs": [],
        "weights": 0,
        "flops": 0,
        "peak": 0,
        "dtype": "fp32",
        **facts,
    }
    operands = [
        Operand(f"input_{n}", tuple(each["shape"]), dtype=each["dtype"], in_place=each["in_place"])
        for n, each in enumerate(facts["inputs"], 1)
    ]
    shape = next((each.shape for each in operands if each.shape and all(each.shape)), (1,))
    dims = [f"axis{n}" for n in range(len(shape))]

    def invalid(**size: int) -> str | None:
        return None if tuple(size.values()) == shape else "its size is fixed by get_inputs()"

    return Operation(
        name=name,
        dims=dims,
        shapes=["x".join(map(str, shape))],
        operands=lambda **size: operands,
        output=lambda **size: facts["outputs"],
        flops=lambda **size: facts["flops"],
        reference=_elsewhere,
        # An engine keeps a repacked copy of the weights.
        scratch=lambda **size: facts["peak"] + facts["weights"],
        invalid=invalid,
        dtypes=[facts["dtype"]],
        max_saving=6.0,  # Winograd's convolutions, and masked or folded products.
        module=facts,
    )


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
