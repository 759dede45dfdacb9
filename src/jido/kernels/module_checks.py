"""What a PyTorch module's solution is checked for beyond any kernel: other weights and sizes."""

import glob
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from jido.harness.process import Failure
from jido.kernels.case_run import CaseRun
from jido.kernels.user_checks import check_hard_inputs, check_uneven_inputs
from jido.ops import Problem
from jido.ops.lookup import module_operation
from jido.ops.programs import WeightsTaken
from jido.schema.record import Notice
from jido.wording import REFERENCE_FAILED

_SEALED = Notice(
    code="weak_check",
    message="The module's weights include plain ones or zeros, which hide faults. With other "
    "weights this solution is wrong, or did not take them. Give the module trained or random "
    "weights, or make the solution a class with the same layers.",
)


def check_module(run: CaseRun) -> None:
    """A backend gets only the checks that can make up for the problem's own weak inputs."""
    if not (run.workload.is_checkable and (run.users_code or run.is_weakly_checked)):
        return
    check_uneven_inputs(run)
    if run.users_code or (run.is_weakly_checked and not run.needs_export):
        check_hard_inputs(run)
    # Asked again, since passing a check may have shown a weak problem's answer to be right.
    if run.users_code or (run.is_weakly_checked and not run.needs_export):
        run.found.notices += _check_other_weights(run)
    if run.users_code:
        run.found.notices += _check_other_size(run)


def _variant(problem: Problem, **changes: Any) -> Problem:
    op = module_operation(problem.op.name, {**(problem.op.module or {}), **changes})
    shape = tuple(map(int, op.shapes[0].split("x")))
    return replace(problem, op=op, shape=shape, upstream_shapes=None)


def _check_other_weights(run: CaseRun, kept: Sequence[str] = ()) -> list[Notice]:
    """A fresh gain of 1 or bias of 0 hides whatever is done with it.

    `kept` are weights that the solution draws in a form of its own, so that they must stay.
    """
    facts = run.task.problem.op.module
    if not (facts and facts["weights"]) or "*" in facts["fixed_weights"]:
        return []
    fixed = [*facts["fixed_weights"], *map(glob.escape, kept)]
    taken = WeightsTaken()
    try:
        with run.beside(_variant(run.task.problem, perturbed=True, fixed_weights=fixed)) as other:
            taken = WeightsTaken(**other.built.get("weights") or {})
            if kept or not taken.own_form:
                other.check_call()
                if run.is_weakly_checked and other.workload.is_checkable:
                    check_uneven_inputs(other)
                    run.met_telling_inputs = other.met_telling_inputs
                return []
    except Failure as failure:
        unable = failure.status in ("out_of_memory", "unsupported")
        if unable or failure.reason.startswith(REFERENCE_FAILED):
            message = f"It could not be checked with other weights: {failure.reason}"
            return [Notice(code="weights_unchecked", message=message)]
        if taken.doubtful and failure.status == "incorrect":
            return [_SEALED] if taken.hiding else []
        reason = f"with perturbed weights: {failure.reason}"
        if failure.status == "incorrect":
            reason += "; if some never change, list them in the problem's FIXED_WEIGHTS"
        raise Failure(failure.status, reason) from failure
    return _check_other_weights(run, taken.own_form)


def _check_other_size(run: CaseRun) -> list[Notice]:
    """A problem has one size, and a solution may be written for it. So a fault is only told."""
    facts, worker = run.task.problem.op.module, run.worker
    if not (facts and worker and worker.alive and (size := run.workload.other_size())):
        return []
    pairs = zip(facts["inputs"], size["inputs"], strict=True)
    inputs = [{**each, "shape": shape, "drawn": each["shape"]} for each, shape in pairs]
    where = "with inputs of " + ", ".join("x".join(map(str, x)) for x in size["inputs"] if x)
    try:
        with run.beside(_variant(run.task.problem, inputs=inputs, outputs=size["outputs"])) as odd:
            odd.check_call()
    except Failure as failure:
        if failure.reason.startswith(REFERENCE_FAILED):
            return []
        if failure.status != "incorrect":
            message = f"It failed {where}, so its edges are unchecked: {failure.reason}"
            return [Notice(code="odd_shape_refused", message=message)]
        worker.close()  # It may have written beyond an array. Timing goes on in a new one.
        message = f"It is right at the problem's own size, but wrong {where}: {failure.reason}"
        return [Notice(code="wrong_at_other_size", message=message)]
    return []
