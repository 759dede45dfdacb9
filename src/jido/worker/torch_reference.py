"""Right answers from PyTorch in float64, on the device that is measured."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from jido.backends import torch_device
from jido.backends.adapter import Target, Unsupported
from jido.backends.cuda_driver import DeviceArray
from jido.backends.pytorch import TYPES
from jido.dtypes import WHOLE_TYPES
from jido.ops import OPERATIONS, Operand, Problem, formulated
from jido.ops.check import Answer, Trial
from jido.ops.draw import FEW_OUTPUTS, answer_of, drawn, hard_trials, odd_problems, trial_of
from jido.ops.gaps import gap, on_host
from jido.ops.reference import BadReference
from jido.worker import buffers
from jido.worker.buffers import CUDA, HOST

_MOST_DISAGREEMENT = 1e-9
_MOST_CACHED_BYTES = 1 << 30


class TorchReference:
    """One device. Opening it is a self-test, of its float64 and of its shared buffers."""

    def __init__(self, target: Target) -> None:
        self.target, self.device = target, torch_device.find_device(target)
        self.memory = HOST if target.device == "cpu" else None
        self.agreed: set[object] = set()
        """The problems on which it has been held against NumPy."""
        torch.set_grad_enabled(False)
        torch.set_num_threads(target.threads)
        if target.device != "cpu":
            DeviceOperation(self, Problem(OPERATIONS["matmul"], (64, 64, 64), "fp32")).draw(None)
        if target.device == "cuda":
            with suppress(RuntimeError, OSError, AttributeError):
                self.memory = CUDA if self._shares_right() else None

    def _shares_right(self) -> bool:
        values = torch.arange(4096.0, device=self.device)
        shared = self.shared(values, CUDA)
        buffer, _ = buffers.allocate(CUDA, [buffers.form_of(shared)])
        (view,) = buffers.arrays_at(buffer, buffers.fill(buffer, [shared]))
        return bool(torch.equal(self.own(view), values))

    def shared(self, tensor: Any, memory: str) -> Any:
        return torch_device.as_device_array(tensor) if memory == CUDA else on_host(tensor)

    def own(self, values: Any) -> Any:
        if not isinstance(values, DeviceArray) and not values.flags.writeable:
            return torch.full((), math.nan, device=self.device).expand(values.shape)
        return torch_device.as_tensor(values).to(self.device)

    def wait(self) -> None:
        getattr(torch, self.device.type).synchronize()

    def rest(self) -> None:
        """Leave the device idle, and its spare memory to the workers that are measured."""
        if self.device.type != "cpu":
            self.wait()
            module = getattr(torch, self.device.type)
            if module.memory_reserved() - module.memory_allocated() > _MOST_CACHED_BYTES:
                module.empty_cache()

    def is_spoiled(self) -> bool:
        """After a fault such as an illegal address, every later call in this process fails."""
        try:
            self.rest()
        except RuntimeError:
            return True
        return False


class DeviceOperation:
    """A built-in operation, by its formulation for PyTorch."""

    call_s = 0.0

    def __init__(self, reference: TorchReference, problem: Problem) -> None:
        if math.prod(problem.output_shape) < FEW_OUTPUTS:
            raise Unsupported("so few outputs must be drawn with care")
        self._reference, self._problem = reference, problem
        self.memory, self.shared, self.own = reference.memory, reference.shared, reference.own

    def draw(self, first: Trial | None) -> Trial:
        problem = self._problem
        operands = [
            first.operands[at] if first and each.constant else self._drawn(problem, at, bool(first))
            for at, each in enumerate(problem.operands)
        ]
        trial = self._solved(problem, operands)
        kind = problem.op.name, problem.shape, tuple(problem.params.items()), problem.backward
        if kind not in self._reference.agreed:
            self._hold_against_numpy(trial)
            self._reference.agreed.add(kind)
        return trial

    def hard(self, first: Trial) -> Iterator[tuple[str, Trial]]:
        return hard_trials(first, self._solved)

    def uneven(self, first: Trial) -> Iterator[tuple[str, Trial]]:
        """None, since its operands are drawn with both signs."""
        return iter(())

    def _drawn(self, problem: Problem, position: int, seed: int) -> Any:
        operand: Operand = problem.operands[position]
        dtype = problem.dtype_of(operand)
        if operand.generate or operand.high or dtype in WHOLE_TYPES:
            return self.own(drawn(operand, dtype, np.random.default_rng([seed, position])))
        torch.manual_seed(seed << 16 | position)
        values = torch.randn(operand.shape, device=self._reference.device)
        return values.mul_(operand.scale).to(TYPES[dtype]).float()

    def _solved(self, problem: Problem, operands: Sequence[Any]) -> Trial:
        plain, target = replace(problem, dtype="fp32"), self._reference.target
        program = formulated(plain, "pytorch_in_pieces", target, otherwise="pytorch")
        wide = [
            x.to(torch.int64 if each.dtype in WHOLE_TYPES else torch.float64, copy=True)
            for each, x in zip(problem.operands, operands, strict=True)
        ]
        inputs, upstream = wide[: len(problem.inputs)], wide[len(problem.inputs) :]
        leaves = [inputs[at].requires_grad_() for at in problem.differentiable if problem.backward]
        with torch.set_grad_enabled(problem.backward):
            placed = [
                x.permute(program.layouts.get(each.name) or tuple(range(x.ndim)))
                for each, x in zip(problem.inputs, inputs, strict=True)
            ]
            output = program.bind(placed)()
        if not problem.backward:
            return Trial(problem, list(operands), [answer_of(problem, output.contiguous())])
        gradients = torch.autograd.grad(output, leaves, upstream)
        answers = [
            answer_of(problem, values.contiguous(), f"the gradient of {problem.inputs[at].name}")
            for at, values in zip(problem.differentiable, gradients, strict=True)
        ]
        return Trial(problem, list(operands), answers)

    def _hold_against_numpy(self, trial: Trial) -> None:
        """On a sample of this answer or, where NumPy would need it whole, on a small problem."""
        problem = trial.problem
        if problem.backward or not problem.op.sample:
            small = next(iter(odd_problems(problem)), problem)
            operands = [self._drawn(small, at, 0) for at in range(len(small.operands))]
            trial = self._solved(small, operands)
        authority = trial_of(trial.problem, list(map(on_host, trial.operands)), whole=False)
        for own, right in zip(trial.answers, authority.answers, strict=True):
            _require_agreement(own, right)


def _require_agreement(own: Answer, right: Answer) -> None:
    found = gap(on_host(own.values[right.index]), right.values)
    if not found.error <= _MOST_DISAGREEMENT * found.size:
        raise BadReference(f"{own.name} in float64 differs between the device and NumPy")
