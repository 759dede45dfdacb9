"""The forms in which an operation's file says how each backend computes it."""

import platform
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from types import FunctionType
from typing import Any

import numpy as np

from jido.dtypes import DTYPES, Array

Launch = Callable[[], Any]
Bind = Callable[[Sequence[Any]], Launch]
Layout = tuple[int, ...]

CHANNELS_LAST: Layout = (0, 2, 3, 1)
SEQUENCE_FIRST: Layout = (0, 2, 1, 3)


class Unsupported(Exception):
    """The backend has no kernel for this case. The message says what is missing."""


@dataclass(frozen=True)
class Target:
    """Where a worker computes. It sees one accelerator at most, so there is no index."""

    device: str
    """cpu, cuda, rocm, xpu, metal or npu."""
    threads: int
    native_dtypes: Sequence[str] | None
    """The dtypes that the device has arithmetic instructions for, or None if unknown."""
    mode: str
    provider: str | None = None
    """ONNX Runtime's execution provider."""
    model: str | None = None
    architecture: str | None = None
    """Such as 9.0 or gfx942."""
    flush_bytes: int = 0
    """How much to overwrite to empty the device's caches; 0 leaves them warm."""
    cache_folder: str = ""

    def offered(self, dtypes: Iterable[str]) -> list[str]:
        """Those of a framework's dtypes that this device has, or that can be emulated."""
        native = self.native_dtypes or ()
        known = (dtype for dtype in dtypes if dtype in DTYPES)
        return [dtype for dtype in known if dtype in native or not DTYPES[dtype].needs_hardware]

    def computes_in(self, dtype: str) -> str | None:
        """What becomes of a kernel written for `dtype`: without instructions, it is widened."""
        if DTYPES[dtype].universal:
            return dtype
        if self.native_dtypes is None:
            return None
        return dtype if dtype in self.native_dtypes else DTYPES[dtype].widened_to

    @property
    def onnx_dialect(self) -> str:
        """ONNX Runtime's own two providers have fused operators. Others fuse the standard ones."""
        return self.provider if self.provider in ("cpu", "cuda") else "standard"


@dataclass(frozen=True)
class WeightsTaken:
    """How a module's solution took the perturbed weights, by their names in the module."""

    own_form: Sequence[str] = ()
    """Those that it has no place for, and that need no change to show a fault."""
    hiding: Sequence[str] = ()
    """Those that start as one value throughout, which hides faults."""
    doubtful: bool = False
    """It may compute with copies that could not be replaced."""


@dataclass(frozen=True)
class Program:
    """A problem made ready to run."""

    bind: Bind
    """Takes the placed operands and returns the call to time."""
    compute_dtype: str | None = None
    """The dtype that the products are really computed in, or None if that is unknown."""
    layouts: Mapping[str, Layout] = field(default_factory=dict)
    """The axis order wanted for each operand, by name. Applied before the clock starts."""
    output_layout: Layout | None = None
    holds_constants: bool = False
    """The weights were compiled in, so `bind` gets the activations alone."""
    implementation: str | Callable[[Sequence[Any]], str] | None = None
    """The kernel that runs, or a function that reads it off the operands once they are bound."""
    dtypes: Mapping[str, str] = field(default_factory=dict)
    """For an operand that the kernel wants in another dtype than the problem's."""
    device_bytes: int | None = None
    """What a call needs on an accelerator, where the compiler knows and the allocator does not."""
    copies_to_host: bool = False
    """The output cannot be left on the device, so fetching it is part of each call."""
    extras: Sequence[tuple[Array, str]] = ()
    """Further arrays with their dtypes, such as a mask. `bind` gets them after the operands."""
    weights: WeightsTaken | None = None


@dataclass(frozen=True)
class OnnxNode:
    """Of an ONNX graph."""

    kind: str
    inputs: Sequence[str]
    output: str = "y"
    attributes: Mapping[str, Any] = field(default_factory=dict)
    domain: str = ""


@dataclass(frozen=True)
class Graph:
    """For ONNX Runtime and TensorRT. Its inputs are named as the operands are."""

    nodes: Sequence[OnnxNode]
    opset: int = 20
    tables: Mapping[str, tuple[Array, str]] = field(default_factory=dict)
    """Further constants, with their dtypes."""
    layouts: Mapping[str, Layout] = field(default_factory=dict)
    output_layout: Layout | None = None
    merge_heads: bool = False
    """Inputs and output are declared with their last two axes as one."""


def integer_product(node: OnnxNode, left: str, target: Target) -> Graph:
    """On x86, ONNX Runtime uses VNNI only if the product's `left` matrix is unsigned, and is else
    ten times slower. Without VNNI, that form's sums would saturate.
    """
    on_x86 = platform.machine().lower() in ("x86_64", "amd64")
    if not (on_x86 and target.provider == "cpu" and target.computes_in("int8") == "int8"):
        return Graph([node])
    inputs = ["unsigned" if name == left else name for name in node.inputs]
    zero_points = ["zero_point"] if node.inputs[0] == left else ["", "zero_point"]
    nodes = [
        OnnxNode("Cast", [left], "wrapped", {"to": 2}),  # To uint8.
        OnnxNode("Add", ["wrapped", "zero_point"], "unsigned"),
        replace(node, inputs=inputs + zero_points),
    ]
    return Graph(nodes, tables={"zero_point": (np.array(128), "uint8")})


@dataclass(frozen=True)
class Recipe:
    """For OpenVINO and ggml, which build a graph by calling a function on its inputs' nodes."""

    build: Callable[..., Any]
    """From the nodes of the operands and extras to the output's. ggml's context comes first."""
    kernel: str | None = None
    layouts: Mapping[str, Layout] = field(default_factory=dict)
    output_layout: Layout | None = None
    dtypes: Mapping[str, str] = field(default_factory=dict)
    extras: Sequence[tuple[Array, str]] = ()
    computes_in: Mapping[str, str | None] = field(default_factory=dict)
    """For a dtype that the kernel converts: what it becomes, or None if that is unknown."""


@dataclass(frozen=True)
class _Calling:
    function: Callable[..., Any]
    keywords: Mapping[str, Any]

    def __call__(self, arrays: Sequence[Any]) -> Launch:
        return partial(self.function, *arrays, **self.keywords)


def calling(function: Callable[..., Any], **keywords: Any) -> Bind:
    return _Calling(function, keywords)


def as_function(bind: Bind) -> Callable[..., Any]:
    """For a compiler to trace: a new function of the arrays alone.

    Each call of the compiled code checks all that was traced, so that is kept short.
    """
    if not isinstance(bind, _Calling):
        return lambda *arrays: bind(arrays)()
    function, keywords = bind.function, bind.keywords
    if keywords or not isinstance(function, FunctionType):
        return lambda *arrays: function(*arrays, **keywords)
    copy = FunctionType(
        function.__code__, function.__globals__, None, function.__defaults__, function.__closure__
    )
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def arranged(values: Any, layout: Layout | None) -> Any:
    return values.transpose(layout) if layout else values


def inverse(layout: Layout | None) -> Layout | None:
    return tuple(layout.index(axis) for axis in sorted(layout)) if layout else None


def restored(values: Any, layout: Layout | None) -> Any:
    """The inverse of `arranged`."""
    return arranged(values, inverse(layout))


def flattened(result: Any) -> list[Any]:
    """The outputs in what a function returned: one, none, or a tuple, list or dict of them."""
    if isinstance(result, dict):
        result = list(result.values())
    if isinstance(result, tuple | list):
        return [each for part in result for each in flattened(part)]
    return [] if result is None else [result]
