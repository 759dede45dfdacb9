"""A user's operation is never taken for the built-in one whose name it has."""

import numpy as np
import pytest

import jido
from jido.analysis.comparison.machines import rank_machines
from jido.analysis.rates import problem_of
from tests.support.made_up import case, result


@pytest.mark.parametrize(("op", "shape"), [("matmul", "8x8x8"), ("softmax", "8x8")])
def test_it_is_neither_rated_nor_ranked_nor_compared_as_that(op, shape):
    ours, theirs = (case(op=op, shape=shape, built_in=each) for each in (True, False))
    assert (problem_of(ours).op.name, problem_of(theirs)) == (op, None)
    a, b = result(ours), result(theirs, host="two")
    assert jido.compare(a, b).cases == []
    assert [task for task in rank_machines([a, b]) if len(task) > 1] == []


@pytest.mark.slow
def test_a_function_named_matmul_gets_none_of_its_flops():
    def matmul(x):
        return x + 1

    options = {"backend": "numpy", "iterations": 2, "processes": 1, "save": False}
    (found,) = jido.run(op=matmul, inputs=[np.ones((8, 8, 8), np.float32)], **options).results
    assert (found.op, found.built_in, found.status) == ("matmul", False, "ok")
    assert (problem_of(found), found.tflops or 0) == (None, 0)
