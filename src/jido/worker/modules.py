"""A PyTorch module's trials with their right answers, and its ONNX export."""

import math
from collections.abc import Iterator, Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from jido.backends import torch_device
from jido.backends.adapter import Unsupported
from jido.backends.torch_modules import (
    OfTensors,
    WithoutCuda,
    argument_forms,
    built,
    default_dtype,
    drawn_inputs,
    tensors_in,
)
from jido.backends.torch_solutions import model_of
from jido.dtypes import DTYPES
from jido.ops import Problem
from jido.ops.check import Answer, Trial, is_checkable
from jido.ops.draw import ERROR_MULTIPLE, HARD_PEAK, loosened
from jido.ops.gaps import Discrepancy, Recomputed, count, gap
from jido.ops.reference import BadReference
from jido.ops.uneven import FIXED, uneven_trial
from jido.worker import module_sizes, onnx_export
from jido.worker.failures import is_out_of_memory
from jido.worker.module_facts import in_dtype, torch_dtype
from jido.worker.torch_reference import TorchReference

_NUDGES = 8
_MARKED = 4096
_MOSTLY_ROUNDING = 0.05
_SAME = 1e-11
_HOST_PIECE, _DEVICE_PIECE = 1 << 20, 1 << 28
_CONVOLUTION_ELEMENTS = 1 << 21
_CONVOLUTIONS = {getattr(torch, f"conv{kind}{n}d") for kind in ("", "_transpose") for n in "123"}


class _InFloat64(TorchFunctionMode):  # type: ignore[misc]
    """A module may ask for float32 by name, meaning "at least that"."""

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        def wide(value: Any) -> Any:
            return torch.float64 if value is torch.float32 else value

        if function is torch.Tensor.float:
            return args[0].double()
        args, kwargs = list(map(wide, args)), {k: wide(v) for k, v in (kwargs or {}).items()}
        if function in _CONVOLUTIONS and len(args) > 1 and args[0].ndim == args[1].ndim:
            # In float64 it unfolds the patches of the whole batch at once.
            images = max(_CONVOLUTION_ELEMENTS // max(args[0][0].numel(), 1), 1)
            return torch.cat([function(x, *args[1:], **kwargs) for x in args[0].split(images)])
        return function(*args, **kwargs)


def _is_same(a: Any, b: Any) -> bool:
    return bool(a.shape == b.shape and (found := gap(a, b)).error <= _SAME * found.size)


def _further_from(right: Any, a: Any, b: Any) -> Any:
    return b if gap(a, right).error < gap(b, right).error < math.inf else a


def _lacks_values(answer: Answer) -> bool:
    return answer.tolerance is not None and answer.unsure is not None


class ModuleWorkload:
    """A module in one dtype, and the same weights in float64."""

    def __init__(self, reference: TorchReference, problem: Problem, most_answer_bytes: int) -> None:
        assert problem.op.module
        self._reference, self._problem, self._facts = reference, problem, problem.op.module
        self.memory, self.shared, self.own = reference.memory, reference.shared, reference.own
        self._device, self._most_answer_bytes = reference.device, most_answer_bytes
        self._type = torch_dtype(problem.dtype)
        arguments, state = argument_forms(self._facts), self._facts["state"]
        # Not a copy: a lambda in the module would go on calling the original's layers.
        self._narrow, self._wide = (
            OfTensors(model_of(self._facts), arguments, state).to(self._device, self._type)
            for _ in range(2)
        )
        self._wide.double()
        self._chance = torch.Generator(self._device).manual_seed(0)
        self.call_s = 0.0

    def draw(self, first: Trial | None) -> Trial:
        inputs = self._inputs(1 if first else 0)
        marks = (
            torch.equal(x.reshape(-1)[:_MARKED], y.reshape(-1)[:_MARKED])
            for x, y in zip(inputs, first.operands if first else (), strict=False)
        )
        if first and all(marks):  # Fixed inputs would hide a kept answer.
            floats = [at for at, each in enumerate(inputs) if each.is_floating_point()]
            for at in floats or range(len(inputs)):
                turned = inputs[at].flatten().roll(1).reshape(inputs[at].shape)
                inputs[at] = self._rounded(turned * 0.75) if floats else turned
        return self._solved(inputs)

    def hard(self, first: Trial) -> Iterator[tuple[str, Trial]]:
        inputs, domains = self._inputs_of(first), self._domains
        if (at := next(iter(domains), None)) is None or domains[at] == FIXED:
            return
        peak = max(float(inputs[at].max()), -float(inputs[at].min()))
        inputs[at] = self._rounded(inputs[at] * (HARD_PEAK / (peak or 1.0)))
        if is_checkable(hard := self._solved(inputs)):
            answers = [loosened(answer, self._problem.dtype) for answer in hard.answers]
            yield "its first input", replace(hard, answers=answers)

    def uneven(self, first: Trial) -> Iterator[tuple[str, Trial]]:
        def attempt(inputs: list[Any]) -> Trial | None:
            try:
                trial = self._solved(list(map(self._rounded, inputs)))
            except Exception as error:  # A module may refuse values in any way.
                if is_out_of_memory(error) or self._reference.is_spoiled():
                    raise
                return None
            # A NaN that is new shows that these inputs are outside the problem's domain.
            pairs = zip(trial.answers, first.answers, strict=True)
            inside = not any(_lacks_values(new) and not _lacks_values(old) for new, old in pairs)
            return trial if inside and is_checkable(trial) else None

        if trial := uneven_trial(self._inputs_of(first), self._domains, attempt):
            yield "inputs", trial

    def other_size(self, first: Trial) -> dict[str, Any] | None:
        def call(inputs: list[Any]) -> list[Any]:
            with default_dtype(self._type), self._as_default(), WithoutCuda():
                return list(self._narrow(*in_dtype(inputs, self._type)))

        return module_sizes.other_size(self._inputs_of(first), call)

    @property
    def _domains(self) -> dict[int, str]:
        """Of the floating-point inputs, by their positions."""
        pairs = enumerate(zip(self._facts["inputs"], self._facts["domains"], strict=True))
        return {at: domain for at, (each, domain) in pairs if not each["dtype"]}

    def _inputs_of(self, trial: Trial) -> list[Any]:
        return list(trial.operands[: len(self._facts["inputs"])])

    def _inputs(self, number: int) -> list[Any]:
        """They are drawn on the device, unless the file's own code cannot be."""
        path = self._facts["path"]
        try:
            with self._as_default():
                arguments = drawn_inputs(path, number)
        except (RuntimeError, TypeError):
            arguments = drawn_inputs(path, number)
        drawn = [each.detach().to(self._device) for each in tensors_in(arguments)]
        shapes = [x["shape"] for x in self._facts["inputs"]]
        own = [x.get("drawn", x["shape"]) for x in self._facts["inputs"]]
        if [list(x.shape) for x in drawn] != own:
            raise BadReference("get_inputs() gives other shapes each time")
        if shapes != own:
            drawn = module_sizes.cut(drawn, shapes)
        return list(map(self._rounded, drawn))

    def _as_default(self) -> Any:
        return nullcontext() if self._device.type == "cpu" else self._device

    def _rounded(self, tensor: Any) -> Any:
        return tensor.to(self._type).float() if tensor.is_floating_point() else tensor

    def _solved(self, operands: list[Any]) -> Trial:
        """A backward pass adds the outputs' gradients to `operands`."""
        problem, count = self._problem, len(operands)
        torch_device.allow_tf32(problem.dtype == "tf32")
        torch.manual_seed(0)
        before, began_s = self._random_state(), perf_counter()
        # A gradient jumps where rounding moves a value across a kink, such as ReLU's.
        inputs, upstream = self._nudged(operands) if problem.backward else operands, list[Any]()
        own = self._run(self._narrow, inputs, self._type, upstream)
        self._reference.wait()
        self.call_s = min(perf_counter() - began_s, self.call_s or math.inf)
        random = before != self._random_state()
        if problem.backward:
            problem = replace(problem, upstream_shapes=[tuple(each.shape) for each in upstream])
            operands += map(self._rounded, upstream)
        names = self._names(len(own))
        if not (random or problem.backward) and (right := self._in_pieces(operands, own)):
            found = list(map(gap, own, right))
            if all(each.error <= problem.tolerance * each.size < math.inf for each in found):
                return Trial(problem, operands, list(map(self._float_answer, names, right, found)))
        right = self._run(self._wide, operands[:count], torch.float64, upstream)
        if problem.backward:  # A value that lies at a kink crosses it one way or the other.
            pairs = zip(operands, inputs, strict=False)
            opposite = [2 * x - y if x.is_floating_point() else x for x, y in pairs]
            others = self._run(self._narrow, opposite, self._type, upstream)
            own = list(map(_further_from, right, own, others))
        parts = zip(names, right, own, self._sure(operands[:count], right), strict=True)
        return Trial(problem, operands, [self._answer(*each, random) for each in parts])

    def _random_state(self) -> list[bytes]:
        modules = (
            [torch] if self._device.type == "cpu" else [torch, getattr(torch, self._device.type)]
        )
        return [each.get_rng_state().numpy().tobytes() for each in modules]

    def _run(
        self, module: Any, inputs: Sequence[Any], dtype: Any, upstream: list[Any] | None = None
    ) -> list[Any]:
        """The outputs or, for a backward pass, the gradients. An empty `upstream` is drawn."""
        given, backward = in_dtype(inputs, dtype), self._problem.backward
        leaves = [x.requires_grad_() for x in given if x.is_floating_point() and backward]
        widening = _InFloat64() if dtype == torch.float64 else nullcontext()
        grad_mode = torch.set_grad_enabled(backward)
        with grad_mode, default_dtype(dtype), self._as_default(), WithoutCuda(), widening:
            outputs = module(*(x.clone() if x.requires_grad else x for x in given))
        if not backward:
            return [each.detach().to(self._device).contiguous() for each in outputs]
        assert upstream is not None
        floats = [each for each in outputs if each.is_floating_point()]
        upstream[:] = upstream or [self._noise(each).to(self._type) for each in floats]
        pairs = zip(floats, upstream, strict=True)
        tracked = [(y, dy.to(y.dtype)) for y, dy in pairs if y.requires_grad]
        if not tracked:
            raise Unsupported("no output of it has a gradient")
        wanted = [*leaves, *(each for each in module.parameters() if each.requires_grad)]
        ys, dys = zip(*tracked, strict=True)
        gradients = torch.autograd.grad(ys, wanted, dys, materialize_grads=True)
        return [each.contiguous() for each in gradients]

    def _in_pieces(self, operands: list[Any], own: Sequence[Any]) -> list[Any]:
        """The float64 outputs of a large batch, a few samples at a time. Empty if it has none."""
        problem, rows = self._problem, len(operands[0]) if operands[0].ndim else 0
        most = _HOST_PIECE if self._device.type == "cpu" else _DEVICE_PIECE
        held = problem.elements + problem.scratch_elements - 2 * problem.held_elements
        by_sample = all(y.is_floating_point() and y.shape[:1] == (rows,) for y in own)
        if not by_sample or rows < 4 or held < 4 * most or not (split := self._split(operands)):
            return []
        # Each piece reads all the weights again.
        whole = sum(x.numel() for at, x in enumerate(operands) if at not in split)
        step = math.ceil(rows * max(most, problem.held_elements + whole) / held)

        def outputs() -> Iterator[list[Any]]:
            for start in range(0, rows, step):
                yield self._of_rows(operands, split, slice(start, start + step))

        def of_output(at: int) -> Iterator[Any]:
            return (each[at] for each in outputs())

        if 8 * sum(y.numel() for y in own) > self._most_answer_bytes:
            return [Recomputed(tuple(y.shape), partial(of_output, n)) for n, y in enumerate(own)]
        right = [y.new_empty(y.shape, dtype=torch.float64) for y in own]
        for parts, *places in zip(outputs(), *(y.split(step) for y in right), strict=True):
            for part, place in zip(parts, places, strict=True):
                place.copy_(part)
        return right

    def _of_rows(self, operands: Sequence[Any], split: Sequence[int], rows: slice) -> list[Any]:
        given = [x[rows] if at in split else x for at, x in enumerate(operands)]
        return self._run(self._wide, given, torch.float64)

    def _split(self, operands: Sequence[Any]) -> list[int]:
        """Which inputs hold the samples, if the module gives each the same answer in any batch."""
        alike = [at for at, x in enumerate(operands) if x.shape[:1] == operands[0].shape[:1]]
        for split in (alike, alike[:1]):
            with suppress(RuntimeError, ValueError, AssertionError, IndexError):
                three, one, two = (
                    self._of_rows(operands, split, slice(*ends))
                    for ends in ((0, 3), (0, 1), (1, 3))
                )
                apart = list(map(torch.cat, zip(one, two, strict=True)))
                if all(map(_is_same, apart, three)):
                    return split
        return []

    def _answer(self, name: str, right: Any, own: Any, sure: Any, random: bool) -> Answer:
        """`own` is PyTorch eager's output in the case's dtype, which is right by definition."""
        shape, everything = tuple(own.shape), own.new_ones((), dtype=torch.bool).expand(own.shape)
        if right.shape != own.shape:
            return Answer(shape, own, None, name, unsure=everything)
        if not right.is_floating_point():
            unsure = ~sure | (right != own)
            noisy = random and count(unsure) > _MOSTLY_ROUNDING * unsure.numel()
            return Answer(shape, right, None, name, unsure=everything if noisy else unsure)
        unsure, found = None, gap(own, right)
        if found.elements < own.numel() or not math.isfinite(found.error):
            unsure = ~(right.isfinite() & own.isfinite())
            found = gap(own, right, unsure)
        if random and found.error > _MOSTLY_ROUNDING * found.size:
            unsure = everything
        return replace(self._float_answer(name, right, found), unsure=unsure)

    def _float_answer(self, name: str, right: Any, found: Discrepancy) -> Answer:
        problem, size, floor = self._problem, found.size, 0.0
        if (
            found.error >= _MOSTLY_ROUNDING * size
            or size < 2.0 ** DTYPES[problem.dtype].min_exponent
        ):
            # The true output is next to nothing, so an error is held against values of about 1.
            size, floor = max(size, found.elements**0.5, 1.0), 1.0
        tolerance = max(problem.tolerance, ERROR_MULTIPLE * found.error / size)
        max_abs = 2 * ERROR_MULTIPLE * found.max_abs
        return Answer(tuple(right.shape), right, tolerance, name, max_abs=max_abs, floor=floor)

    def _names(self, count: int) -> list[str]:
        if not self._problem.backward:
            return ["the output"] if count == 1 else [f"output {n + 1}" for n in range(count)]
        inputs = [f"input {n}" for n, x in enumerate(self._facts["inputs"], 1) if not x["dtype"]]
        weights = [name for name, x in self._wide.model.named_parameters() if x.requires_grad]
        return [f"the gradient of {name}" for name in (*inputs, *weights)]

    def _noise(self, like: Any) -> Any:
        """From a generator of its own, so that the module's random numbers can be told apart."""
        return torch.randn(like.shape, generator=self._chance, device=self._device)

    def _nudged(self, inputs: Sequence[Any]) -> list[Any]:
        """By a few of fp32's roundings, or by one of a narrower dtype's."""
        step = max(2.0 ** -DTYPES[self._problem.dtype].mantissa_bits, 1e-6)
        return [x * (1 + step * self._noise(x)) if x.is_floating_point() else x for x in inputs]

    def _sure(self, inputs: Sequence[Any], right: Sequence[Any]) -> list[Any]:
        """An integer output is unsure where rounding decides it, as between tied maxima."""
        sure = [torch.tensor(True, device=self._device) for _ in right]
        if all(each.is_floating_point() for each in right):
            return sure
        for _ in range(_NUDGES):
            for at, other in enumerate(self._run(self._narrow, self._nudged(inputs), self._type)):
                if not other.is_floating_point() and other.shape == right[at].shape:
                    sure[at] = sure[at] & (other == right[at])
        return sure

    def export(self, first: Trial, folder: Path) -> Path:
        """From the CPU, so that the file is the same wherever the answers were computed."""
        facts, path = self._facts, self._facts["path"]
        module = OfTensors(built(path), argument_forms(facts), facts["state"]).to(self._type)

        class Unchanging(torch.nn.Module):  # type: ignore[misc]
            """An ONNX model cannot change its inputs."""

            def __init__(self) -> None:
                super().__init__()
                self.inner = module

            def forward(self, *tensors: Any) -> Any:
                pairs = zip(tensors, facts["inputs"], strict=True)
                return self.inner(*(x.clone() if each["in_place"] else x for x, each in pairs))

        inputs = in_dtype([each.cpu() for each in first.operands], self._type)
        names = [f"input_{n + 1}" for n in range(len(inputs))]
        with default_dtype(self._type):
            return onnx_export.exported(Unchanging(), inputs, folder, input_names=names)
