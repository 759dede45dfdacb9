"""TensorFlow: through tf.function, eagerly, or compiled by XLA."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

from jido.backends.adapter import (
    Accelerator,
    Allocator,
    Bind,
    Launch,
    NoDevice,
    Program,
    Target,
    Unsupported,
    calling,
    split_backward,
    with_first_call,
)
from jido.dtypes import DTYPES, WHOLE_TYPES, Array
from jido.ops import Problem, formulated
from jido.ops.programs import flattened

_DTYPES = {
    "fp32": tf.float32,
    "fp16": tf.float16,
    "bf16": tf.bfloat16,
    "tf32": tf.float32,
    **{name: tf.as_dtype(name) for name in WHOLE_TYPES},
}
_GPU = "GPU:0"
_LACKING = re.compile(r"OpKernel|not in (the )?list of allowed values|No registered|not supported")


def _compiling(bind: Bind, xla: bool) -> Bind:
    """What is traced must take tensors alone.

    If it has a parameter with a default, every call first fails to match its signature, and
    prints the operands into an error that is then discarded. That takes milliseconds.
    """
    concrete: Any = None

    def of_tensors(*given: Any) -> Any:
        return bind(given)()

    def bind_traced(arrays: Sequence[Any]) -> Launch:
        nonlocal concrete
        if concrete is None:
            traced = tf.function(of_tensors, jit_compile=xla, autograph=False)
            concrete = traced.get_concrete_function(*arrays)
        return partial(concrete, *arrays)

    return bind_traced


def _differentiating(bind: Bind, problem: Problem) -> Bind:
    """The forward pass runs when the operands are bound, and its tape is kept."""

    def bind_backward(arrays: Sequence[Any]) -> Launch:
        inputs, upstream = split_backward(problem, arrays)
        leaves = [inputs[at] for at in problem.differentiable]
        with tf.GradientTape(persistent=True) as tape:
            tape.watch(leaves)
            outputs = [each for each in flattened(bind(inputs)()) if each.dtype.is_floating]
        gradients = [tf.cast(dy, y.dtype) for y, dy in zip(outputs, upstream, strict=True)]

        def launch() -> list[Any]:
            found = tape.gradient(outputs, leaves, gradients, unconnected_gradients="zero")
            return [tf.convert_to_tensor(each) for each in found]  # A gather's is sparse.

        return launch

    return bind_backward


def _or_unsupported(bind: Bind, dtype: str) -> Bind:
    def trying(arrays: Sequence[Any]) -> Launch:
        try:
            return bind(arrays)
        except (tf.errors.OpError, TypeError) as error:
            lacking = isinstance(error, tf.errors.NotFoundError | tf.errors.UnimplementedError)
            if lacking or _LACKING.search(str(error)):
                raise Unsupported(f"TensorFlow has no {dtype} kernel for this") from error
            raise

    return trying


def _open_gpu(target: Target) -> Accelerator:
    built = {"cuda": tf.test.is_built_with_cuda(), "rocm": tf.test.is_built_with_rocm()}
    gpus = tf.config.list_physical_devices("GPU")
    if not (gpus and built.get(target.device, True)):
        raise NoDevice(f"TensorFlow {tf.__version__} finds no {target.device} device")
    options = tf.config.experimental
    options.set_memory_growth(gpus[0], True)
    allocator = Allocator(
        lambda: options.get_memory_info(_GPU)["peak"], partial(options.reset_memory_stats, _GPU)
    )
    return Accelerator(allocator, allow_tf32=options.enable_tensor_float_32_execution)


class Adapter:
    version = tf.__version__

    def __init__(self, target: Target) -> None:
        self.target = target
        self.dtypes = target.offered(_DTYPES)
        tf.config.threading.set_intra_op_parallelism_threads(target.threads)
        tf.config.threading.set_inter_op_parallelism_threads(1)
        # Else an operation without a GPU kernel would silently run on the CPU.
        tf.config.set_soft_device_placement(False)
        self.accelerator = None if target.device == "cpu" else _open_gpu(target)
        if not self.accelerator:
            tf.config.set_visible_devices([], "GPU")
        self._scope = tf.device(_GPU if self.accelerator else "CPU:0")
        self._scope.__enter__()

    def place(self, values: Array, dtype: str) -> Any:
        return tf.identity(values.astype(_DTYPES[dtype].as_numpy_dtype, order="C"))

    def overwrite(self, array: Any, values: Array, dtype: str) -> Any:
        return self.place(values, dtype)

    def fetch(self, result: Any) -> Array:
        return np.asarray(result)

    def wait(self, result: Any) -> object:
        """On a CPU, an operation has finished when it returns."""
        if self.accelerator:
            tf.test.experimental.sync_devices()
        return result

    def build(self, problem: Problem, operands: Sequence[Array]) -> Program:
        program: Program = formulated(problem, "tensorflow", self.target)
        bind = self._finished(program.bind, problem, self.target.mode != "eager")
        compute_dtype = self.target.computes_in(problem.dtype)
        if not self.accelerator and compute_dtype != DTYPES[problem.dtype].widened_to:
            compute_dtype = None  # It does not say whether oneDNN, Eigen or XLA got the product.
        bind = _or_unsupported(with_first_call(bind), problem.dtype)
        return replace(program, bind=bind, compute_dtype=compute_dtype)

    def wrap(self, function: Callable[..., Any], problem: Problem, compiled: bool) -> Program:
        bind = self._finished(calling(function, **problem.keywords), problem, compiled)
        return Program(with_first_call(bind) if compiled else bind)

    def _finished(self, bind: Bind, problem: Problem, compiled: bool) -> Bind:
        if compiled:
            bind = _compiling(bind, self.target.mode == "xla")
        return _differentiating(bind, problem) if problem.backward else bind
