"""JAX, compiled ahead of time by XLA, or one primitive at a time."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jido.backends.adapter import (
    Accelerator,
    Bind,
    Launch,
    NoDevice,
    Program,
    Sharing,
    Target,
    calling,
    split_backward,
    with_first_call,
)
from jido.backends.cuda_driver import DeviceArray
from jido.dtypes import DTYPES, SPELLINGS, WHOLE_TYPES, Array
from jido.ops import Problem, formulated
from jido.ops.programs import Layout, arranged, as_function, flattened

_DTYPES = {
    "fp32": jnp.float32,
    "fp16": jnp.float16,
    "bf16": jnp.bfloat16,
    "tf32": jnp.float32,
    **{name: jax.dtypes.canonicalize_dtype(name) for name in WHOLE_TYPES},
}


def _differentiating(bind: Bind, problem: Problem, compiled: bool) -> Bind:
    """The forward pass runs when the operands are bound, and what it saves is kept."""

    def forward(*inputs: Any) -> Any:
        def of_leaves(*leaves: Any) -> list[Any]:
            given = dict(zip(problem.differentiable, leaves, strict=True))
            outputs = flattened(bind([given.get(*each) for each in enumerate(inputs)])())
            return [each for each in outputs if jnp.issubdtype(each.dtype, jnp.floating)]

        return jax.vjp(of_leaves, *(inputs[at] for at in problem.differentiable))

    def backward(pullback: Any, upstream: list[Any]) -> Any:
        return pullback(upstream)

    first, second = map(jax.jit, (forward, backward)) if compiled else (forward, backward)

    def bind_backward(arrays: Sequence[Any]) -> Launch:
        inputs, upstream = split_backward(problem, arrays)
        outputs, pullback = jax.block_until_ready(first(*inputs))
        gradients = [dy.astype(y.dtype) for y, dy in zip(outputs, upstream, strict=True)]
        return partial(second, pullback, gradients)

    return with_first_call(bind_backward)


def product_dtypes(hlo: str) -> set[str]:
    """The operand types of every dot and convolution in a compiled module."""
    types: dict[str, str] = {}
    found = set()
    for line in hlo.splitlines():
        if defined := re.match(r"\s*(?:ROOT )?%?([\w.-]+) = (\w+)\[", line):
            types[defined[1]] = defined[2]
        if product := re.search(r" (?:dot|convolution)\((?:\S+ )?%?([\w.-]+),", line):
            found.add(types.get(product[1], "unknown"))
    return {SPELLINGS.get(name, name) for name in found}


def device_bytes(compiled: Any) -> int | None:
    if (sizes := compiled.memory_analysis()) is None:
        return None
    return int(sizes.argument_size_in_bytes + sizes.output_size_in_bytes + sizes.temp_size_in_bytes)


def _allow_tf32(allowed: bool) -> None:
    jax.config.update("jax_default_matmul_precision", "tensorfloat32" if allowed else "highest")


def _rearranged(array: Any, shape: tuple[int, ...], axes: Layout | None, dtype: Any) -> Any:
    """A copy. One compiled step costs less than a step for each change."""
    return jnp.array(arranged(array.reshape(shape), axes), dtype, copy=True)


_copy = jax.jit(_rearranged, static_argnums=(1, 2, 3))


def _as_device_array(device: Any, result: Any, axes: Layout | None) -> DeviceArray | None:
    if not (isinstance(result, jax.Array) and jnp.issubdtype(result.dtype, jnp.floating)):
        return None
    if result.devices() != {device}:
        return None
    copy = _copy(result, result.shape, axes, jnp.float32).block_until_ready()
    return DeviceArray(copy.unsafe_buffer_pointer(), copy.shape, np.dtype(np.float32), copy)


def _equal(a: DeviceArray, b: DeviceArray) -> bool:
    return bool(jnp.array_equal(jnp.asarray(a), jnp.asarray(b), equal_nan=True))


class Adapter:
    version = jax.__version__

    def __init__(self, target: Target) -> None:
        self.target = target
        self.dtypes = target.offered(_DTYPES)
        # Else a CPU call is handed to another thread and back, and waking each takes a
        # varying time that can exceed a small kernel's own.
        jax.config.update("jax_cpu_enable_async_dispatch", False)
        try:
            self._device = jax.devices("METAL" if target.device == "metal" else target.device)[0]
        except RuntimeError as error:
            raise NoDevice(f"JAX has no {target.device} device: {error}") from error
        _allow_tf32(False)
        # Its allocator's peak cannot be reset, so memory comes from the compiler.
        sharing = Sharing(partial(_as_device_array, self._device), _equal)
        accelerator = Accelerator(
            None, None, _allow_tf32, sharing if target.device == "cuda" else None
        )
        self.accelerator = None if target.device == "cpu" else accelerator

    def place(self, values: Array | DeviceArray, dtype: str) -> Any:
        if isinstance(values, DeviceArray) and values.dtype == np.float32:
            form = values.stored_shape, values.axes, _DTYPES[dtype]
            return _copy(jnp.asarray(values), *form).block_until_ready()
        if isinstance(values, DeviceArray):
            values = values.on_host()  # JAX has no 64-bit integers unless it is told to.
        # JAX may borrow a host buffer, so it gets one of its own.
        host = values.astype(_DTYPES[dtype], order="C")
        return jax.device_put(host, self._device).block_until_ready()

    def overwrite(self, array: Any, values: Array, dtype: str) -> Any:
        return self.place(values, dtype)

    def fetch(self, result: Any) -> Array:
        return np.asarray(result)

    def wait(self, result: Any) -> object:
        """JAX may return before the work is done, on a CPU too."""
        if hasattr(result, "block_until_ready"):
            return result.block_until_ready()
        return jax.block_until_ready(result)

    def build(self, problem: Problem, operands: Sequence[Array]) -> Program:
        program: Program = formulated(problem, "jax", self.target)
        # There is no module to read in eager mode, so on a CPU only a lack of instructions is sure.
        by_hardware = self.target.computes_in(problem.dtype)
        sure = self.accelerator or by_hardware == DTYPES[problem.dtype].widened_to
        program = replace(program, compute_dtype=by_hardware if sure else None)
        if problem.backward:
            compiles = self.target.mode == "compiled"
            return replace(program, bind=_differentiating(program.bind, problem, compiles))
        if self.target.mode == "eager":
            return program
        placement = jax.sharding.SingleDeviceSharding(self._device)
        abstract = [
            jax.ShapeDtypeStruct(
                arranged(values, program.layouts.get(operand.name)).shape,
                _DTYPES[problem.dtype_of(operand)],
                sharding=placement,
            )
            for operand, values in zip(problem.operands, operands, strict=True)
        ]
        compiled = jax.jit(as_function(program.bind)).lower(*abstract).compile()
        program = replace(program, bind=calling(compiled))
        if self.accelerator:
            return replace(program, device_bytes=device_bytes(compiled))
        hlo = compiled.as_text() or ""
        return replace(program, compute_dtype=self._compute_dtype(problem.dtype, hlo))

    def wrap(self, function: Callable[..., Any], problem: Problem, compiled: bool) -> Program:
        bind = calling(function, **problem.keywords)
        if problem.backward:
            return Program(_differentiating(bind, problem, compiled))
        return Program(with_first_call(calling(jax.jit(as_function(bind)))) if compiled else bind)

    def _compute_dtype(self, dtype: str, hlo: str) -> str | None:
        found, wide = product_dtypes(hlo), DTYPES[dtype].widened_to
        if found & {wide, "s32"} or self.target.computes_in(dtype) == wide:
            return wide
        return self.target.computes_in(dtype) if found == {dtype} else None
