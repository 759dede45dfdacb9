"""What an operation declares, and one sized instance of it."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from jido.dtypes import DTYPES, WHOLE_TYPES, Array, width_bytes

Param = bool | int | None
Shape = tuple[int, ...]


@dataclass(frozen=True)
class Operand:
    """An input. By default it is drawn from a normal distribution with deviation `scale`."""

    name: str
    shape: tuple[int, ...]
    scale: float = 1.0
    constant: bool = False
    """A weight, which a backend may fold or repack. Other operands change at run time."""
    dtype: str | None = None
    """One of its own, such as int64, bool or fp32. By default it has the case's."""
    high: int | None = None
    """Integers are drawn from 0 up to, but without, this. By default from -127 to 127."""
    generate: Callable[[np.random.Generator], Any] | None = None
    """Gives its values, in place of the usual draw."""
    in_place: bool = False
    """A call may change it. It is put back before each call, off the clock."""
    hard: bool | None = None
    """Whether kernels are also checked with it scaled up to 200. By default, unless generated."""
    differentiable: bool = True
    """Whether a backward pass gives its gradient. Integers never have one."""
    example: bool = False
    """Its generated values are only examples, so kernels also get signed, uneven ones."""


@dataclass(frozen=True)
class Sample:
    """A part of an output in float64, and its positions: `output[index]` matches `values`."""

    index: Any
    values: Array


@dataclass(frozen=True, eq=False)
class Operation:
    """An operation's definition. Functions of its size take dims and params by keyword."""

    name: str
    dims: Sequence[str]
    """What each number of a shape means, in order."""
    shapes: Sequence[str]
    """The standard shapes, smallest first."""
    operands: Callable[..., Sequence[Operand]]
    flops: Callable[..., float]
    reference: Callable[..., Any]
    """Takes the operands in float64 or int64, and any of `keywords` that differ from the default.

    It returns an array, or a tuple of them.
    """
    output: Callable[..., Shape | Sequence[Shape]] | None = None
    """The output's shape or shapes, to count its bytes. By default that of the first operand."""
    params: Mapping[str, Param] = field(default_factory=dict)
    """Settings beyond the shape, with their defaults."""
    keywords: Sequence[str] = ()
    """The params that a function cannot read off its operands' shapes."""
    implementations: Mapping[str, Callable[..., Any]] = field(default_factory=dict)
    """Functions by backend name, for an operation that the adapters do not know."""
    sample: Callable[..., Sample] | None = None
    """Like `reference`, for part of the output, where the whole would take too long."""
    scratch: Callable[..., int] | None = None
    """How many temporary elements a plain implementation needs."""
    invalid: Callable[..., str | None] | None = None
    """Why a size makes no sense, or None."""
    axes: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """Extra names for sweeps, each standing for one or more dims."""
    max_saving: float = 1.0
    """By what factor a known algorithm can undercut `flops`."""
    version: int = 1
    large_shapes: Sequence[str] = ()
    """More standard shapes, for accelerators only."""
    multiples: Mapping[str, int] = field(default_factory=dict)
    """By dim, a number that must divide it."""
    tolerance: float | Mapping[str, float] | None = None
    """The relative L2 error to accept, for every dtype or by dtype, in place of the dtype's."""
    gradients: Callable[..., Sequence[Array]] | None = None
    """Takes each output's gradient and then what `reference` takes, and returns the operands'.

    Without it, a backward pass is checked against finite differences of `reference`.
    """
    dtypes: Sequence[str] = ()
    """Those that are measured when none is asked for, if not the usual three."""
    integer: bool = False
    """It has an int8 form."""
    products: bool = True
    """Its work is matrix products, so that there is one dtype that it is computed in."""
    traffic: Callable[["Problem"], int | None] | None = None
    """The bytes that a call must move, where it need not read all of its operands."""
    rare: Sequence[str] = ()
    """The params that a size, and a case's `params`, leave out unless they are set."""
    module: Mapping[str, Any] | None = None
    """Set by jido, for an operation that a PyTorch module defines."""
    sum_length: Callable[..., int] | None = None
    """How many products are added on the way to one output."""

    @property
    def form(self) -> str:
        return "x".join(dim.upper() for dim in self.dims)


@dataclass(frozen=True)
class Problem:
    """An operation at one size and dtype: the same work for every backend."""

    op: Operation
    shape: tuple[int, ...]
    dtype: str
    params: Mapping[str, Param] = field(default_factory=dict)
    """Only those that differ from the operation's defaults."""
    backward: bool = False
    """The work is the backward pass alone: from the outputs' gradients to the inputs'."""
    upstream_shapes: Sequence[Shape] | None = None
    """Those of the outputs that have a gradient, once the reference has shown them."""

    @property
    def size(self) -> dict[str, Any]:
        """What the operation's functions take. One that predates a rare param never meets it."""
        unset = set(self.op.rare) - set(self.params)
        return {name: value for name, value in self.whole_size.items() if name not in unset}

    @property
    def whole_size(self) -> dict[str, Any]:
        return {**dict(zip(self.op.dims, self.shape, strict=True)), **self.op.params, **self.params}

    @property
    def shape_text(self) -> str:
        return "x".join(map(str, self.shape))

    @property
    def asked(self) -> dict[str, Param]:
        """All that sets it apart from the operation's plain form."""
        return {**self.params, "backward": True} if self.backward else dict(self.params)

    @property
    def fault(self) -> str | None:
        """Why this size makes no sense."""
        for dim, step in self.op.multiples.items():
            if self.size[dim] % step:
                return f"{dim} must be a multiple of {step}"
        return self.op.invalid(**self.size) if self.op.invalid else None

    @property
    def keywords(self) -> dict[str, Any]:
        return {name: value for name, value in self.params.items() if name in self.op.keywords}

    @property
    def inputs(self) -> Sequence[Operand]:
        """The operands of the forward pass."""
        return self.op.operands(**self.size)

    @property
    def upstream(self) -> list[Operand]:
        """The outputs' gradients, which are further operands of a backward pass."""
        if not self.backward:
            return []
        shapes = self.output_shapes if self.upstream_shapes is None else self.upstream_shapes
        return [Operand(f"gradient {n}", tuple(shape)) for n, shape in enumerate(shapes, 1)]

    @property
    def operands(self) -> Sequence[Operand]:
        return [*self.inputs, *self.upstream]

    @property
    def differentiable(self) -> list[int]:
        """The positions of the inputs that have a gradient."""
        inputs = enumerate(self.inputs)
        return [at for at, each in inputs if each.differentiable and each.dtype not in WHOLE_TYPES]

    def dtype_of(self, operand: Operand) -> str:
        return operand.dtype or self.dtype

    @property
    def flops(self) -> float:
        """Each product of the forward pass makes two in the backward pass."""
        return float(self.op.flops(**self.size)) * (2 if self.backward else 1)

    @property
    def output_shapes(self) -> list[Shape]:
        declared: Any = self.op.output(**self.size) if self.op.output else self.inputs[0].shape
        several = len(declared) and isinstance(declared[0], Sequence)
        return list(map(tuple, declared if several else [declared]))

    @property
    def output_shape(self) -> Shape:
        return self.output_shapes[0]

    @property
    def held_elements(self) -> int:
        """A module's weights, which are no operands."""
        return int(self.op.module["weights"]) if self.op.module else 0

    @property
    def written_elements(self) -> int:
        if not self.backward:
            return sum(map(math.prod, self.output_shapes))
        inputs = self.inputs
        return sum(math.prod(inputs[at].shape) for at in self.differentiable) + self.held_elements

    @property
    def elements(self) -> int:
        """Of all that is read and written."""
        read = sum(math.prod(operand.shape) for operand in self.operands)
        return read + self.held_elements + self.written_elements

    @property
    def bytes_moved(self) -> int:
        """The least traffic possible: each operand read once, each output written once."""
        if self.op.traffic and (fewer := self.op.traffic(self)):
            return fewer
        read = sum(math.prod(x.shape) * width_bytes(self.dtype_of(x)) for x in self.operands)
        held = self.held_elements * width_bytes(self.dtype)
        return read + held + self.written_elements * width_bytes(DTYPES[self.dtype].output)

    @property
    def scratch_elements(self) -> int:
        forward = self.op.scratch(**self.size) if self.op.scratch else 0
        return 2 * forward if self.backward else forward

    @property
    def tolerance(self) -> float:
        """A gradient carries the rounding of both passes."""
        own = self.op.tolerance
        if isinstance(own, Mapping):
            own = own.get(self.dtype)
        usual = DTYPES[self.dtype].tolerance * (2 if self.backward else 1)
        return usual if own is None else own


def spread(length: int, count: int) -> Array:
    """Up to `count` sorted positions along an axis: both ends, and seeded ones between."""
    if length <= count:
        return np.arange(length)
    inner = np.random.default_rng(length).choice(length - 2, count - 2, replace=False) + 1
    return np.sort(np.concatenate([[0, length - 1], inner]))
