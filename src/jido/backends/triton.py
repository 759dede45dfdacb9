"""Triton: jido's own kernels, on PyTorch's tensors, streams and events."""

from collections.abc import Sequence
from dataclasses import replace

import triton

from jido.backends import pytorch
from jido.backends.adapter import Declined, Program, Target, with_first_call
from jido.backends.triton_kernels.programs import program
from jido.backends.triton_kernels.tuning import untuned
from jido.dtypes import Array
from jido.ops import Problem


class Adapter(pytorch.Adapter):
    version = triton.__version__
    untuned = staticmethod(untuned)

    def __init__(self, target: Target) -> None:
        if triton.knobs.runtime.interpret:
            raise Declined("TRITON_INTERPRET is set, and the interpreter's times mean nothing")
        # bf16 came with the oldest matrix units that Triton uses, on NVIDIA's GPUs and AMD's.
        if target.computes_in("bf16") not in (None, "bf16"):
            raise Declined(
                f"Triton uses no matrix units on this GPU ({target.architecture}), and compiles "
                "for minutes. To run a Triton kernel of your own here, add @pytorch to it"
            )
        super().__init__(target)

    def build(self, problem: Problem, operands: Sequence[Array]) -> Program:
        plain = program(problem, self.target.computes_in(problem.dtype))
        bind = with_first_call(plain.bind)
        return replace(plain, bind=bind, implementation="jido's autotuned kernel")
