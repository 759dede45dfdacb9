"""PyTorch, eager or through torch.compile."""

import os
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from tempfile import TemporaryFile
from typing import Any

import torch

from jido.backends import torch_device, torch_solutions
from jido.backends.adapter import (
    Bind,
    Launch,
    Program,
    Target,
    Unsupported,
    calling,
    split_backward,
    with_first_call,
)
from jido.dtypes import DTYPES, WHOLE_TYPES, Array
from jido.ops import Problem, formulated
from jido.ops.programs import as_function, flattened

TYPES = {
    "fp32": torch.float32,
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
    "tf32": torch.float32,
    "fp8_e4m3": torch.float8_e4m3fn,
    "fp8_e5m2": torch.float8_e5m2,
    **{name: getattr(torch, name) for name in WHOLE_TYPES},
}
# The MI300's fp8 has no negative zero, and another bias.
_GFX942_DTYPES = {"fp8_e4m3": torch.float8_e4m3fnuz, "fp8_e5m2": torch.float8_e5m2fnuz}


def _compiling(bind: Bind, whole: bool) -> Bind:
    """Unless `whole`, what cannot be traced runs eagerly, as it would for the user."""

    import torch._dynamo
    import torch._functorch.config

    function = as_function(bind)
    # The compiler keeps eight versions for each code object, so each case gets its own.
    function.__code__ = function.__code__.replace()
    torch._dynamo.config.cache_size_limit = 256
    torch._functorch.config.donated_buffer = False  # Else a backward pass can run only once.
    return calling(torch.compile(function, dynamic=False, fullgraph=whole))


def _differentiating(bind: Bind, problem: Problem, parameters: Sequence[Any]) -> Bind:
    """The forward pass runs when the operands are bound, and its graph is kept."""

    def bind_backward(arrays: Sequence[Any]) -> Launch:
        (inputs, upstream), leaves = split_backward(problem, arrays), []
        with torch.enable_grad():
            for at in problem.differentiable:
                leaves.append(inputs[at].detach().requires_grad_())
                inputs[at] = leaves[-1].clone() if problem.inputs[at].in_place else leaves[-1]
            outputs = [each for each in flattened(bind(inputs)()) if each.is_floating_point()]
        if [each.shape for each in outputs] != [each.shape for each in upstream]:
            raise ValueError("its outputs do not have the shapes of the reference's")
        # In the output's own memory format, as the next layer would hand it over.
        tracked = [
            (y, torch.empty_like(y).copy_(dy))
            for y, dy in zip(outputs, upstream, strict=True)
            if y.requires_grad
        ]
        if not tracked:
            raise ValueError("autograd does not track its output. Make it an autograd.Function")
        ys, dys = zip(*tracked, strict=True)
        wanted = [*leaves, *parameters]
        return partial(torch.autograd.grad, ys, wanted, dys, True, materialize_grads=True)

    return bind_backward


def _applying(function: Any, problem: Problem) -> Callable[..., Any]:
    """An autograd.Function takes no keywords, so they follow its operands, in their order."""
    size, names = problem.size, list(problem.op.keywords)
    given = max((names.index(name) + 1 for name in problem.keywords), default=0)
    return lambda *arrays, **_: function.apply(*arrays, *(size[name] for name in names[:given]))


def _onednn_kernel(launch: Launch) -> str | None:
    """The one that a call runs. oneDNN says so only on the standard output."""
    kept = os.dup(1)
    with TemporaryFile() as said:
        os.dup2(said.fileno(), 1)
        try:
            with torch.backends.mkldnn.verbose(torch.backends.mkldnn.VERBOSE_ON):
                launch()
        finally:
            os.dup2(kept, 1)
            os.close(kept)
        said.seek(0)
        found = re.search(rb"exec,cpu,(?!reorder)(\w+),([^,]*)", said.read())
    return (found[2] or b"oneDNN's " + found[1]).decode() if found else None


class Adapter:
    version = str(torch.__version__)

    def __init__(self, target: Target) -> None:
        self.target = target
        self.dtypes = target.offered(TYPES)
        self.device = torch_device.find_device(target)
        self.types = {**TYPES, **(_GFX942_DTYPES if target.architecture == "gfx942" else {})}
        torch.set_num_threads(target.threads)
        torch_device.allow_tf32(False)
        torch.set_grad_enabled(False)
        self.accelerator = torch_device.accelerator(self.device, target)
        self._synchronize = getattr(torch, self.device.type).synchronize

    def place(self, values: Array, dtype: str) -> Any:
        array = torch.empty(values.shape, dtype=self.types[dtype], device=self.device)
        return self.overwrite(array, values, dtype)

    def overwrite(self, array: Any, values: Array, dtype: str) -> Any:
        return array.copy_(torch_device.as_tensor(values))

    def fetch(self, result: Any) -> Array:
        tensor = torch.as_tensor(result).detach().cpu()
        narrow = tensor.is_floating_point() and tensor.dtype != torch.float64
        values: Array = (tensor.float() if narrow else tensor).numpy()
        return values

    def wait(self, result: Any) -> object:
        """Only PyTorch's CPU kernels finish before they return."""
        if self.accelerator:
            self._synchronize()
        return result

    def build(self, problem: Problem, operands: Sequence[Array]) -> Program:
        compiled = self.target.mode == "compiled"
        if problem.op.module:
            return self.wrap(None, problem, compiled)
        program: Program = formulated(problem, "pytorch", self.target)
        if problem.dtype == "int8" and not self.accelerator:
            program = self._with_int8_facts(program, problem)
        elif program.compute_dtype is None:
            program = replace(program, compute_dtype=self.compute_dtype(problem.dtype))
        return self._finished(program, problem, compiled, whole=True)

    def wrap(self, function: Any, problem: Problem, compiled: bool) -> Program:
        """For a module, `function` is a solution, or None for the module itself."""
        parameters, compute_dtype, taken = list[Any](), None, None
        if facts := problem.op.module:
            if DTYPES[problem.dtype].exact_products:
                raise Unsupported(f"a module cannot be converted to {problem.dtype}")
            compute_dtype = self.compute_dtype(problem.dtype) if function is None else None
            made = torch_solutions.runnable(
                facts, self.types[problem.dtype], self.device, function, problem.backward
            )
            function, parameters, taken = made.function, made.parameters, made.taken
        elif isinstance(function, type) and issubclass(function, torch.autograd.Function):
            return self.wrap(_applying(function, problem), problem, compiled)
        program = Program(calling(function, **problem.keywords), compute_dtype, weights=taken)
        return self._finished(program, problem, compiled, False, parameters)

    def _finished(
        self,
        program: Program,
        problem: Problem,
        compiled: bool,
        whole: bool,
        parameters: Sequence[Any] = (),
    ) -> Program:
        bind = _compiling(program.bind, whole) if compiled else program.bind
        if problem.backward:
            bind = _differentiating(bind, problem, parameters)
        if compiled:
            return replace(program, bind=with_first_call(bind), implementation="inductor")
        return replace(program, bind=bind)

    def _with_int8_facts(self, program: Program, problem: Problem) -> Program:
        """Where oneDNN does not get the product, a plain loop over int32 does."""
        shapes = (x.shape[::-1] if x.name in program.layouts else x.shape for x in problem.inputs)
        kernel = _onednn_kernel(program.bind([torch.ones(x, dtype=torch.int8) for x in shapes]))
        computed = self.target.computes_in("int8") if kernel else "int32"
        return replace(program, compute_dtype=computed, implementation=kernel or "its own loop")

    def compute_dtype(self, dtype: str) -> str | None:
        """A CPU's 16-bit instructions are reached through oneDNN, which also emulates them."""
        by_hardware = self.target.computes_in(dtype)
        if self.accelerator or by_hardware != dtype or dtype == "fp32":
            return by_hardware
        supported = getattr(torch.ops.mkldnn, f"_is_mkldnn_{dtype}_supported", None)
        return dtype if supported and supported() else None
