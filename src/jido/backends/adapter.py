"""What jido needs from a framework. Each adapter module has one class, `Adapter`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol, TypeVar, runtime_checkable

from jido.dtypes import Array
from jido.ops import Problem
from jido.ops.programs import Bind as Bind
from jido.ops.programs import Launch as Launch
from jido.ops.programs import Layout
from jido.ops.programs import Program as Program
from jido.ops.programs import Target as Target
from jido.ops.programs import Unsupported as Unsupported
from jido.ops.programs import calling as calling

if TYPE_CHECKING:
    from jido.timing.device import Queue

T = TypeVar("T")


class ByOperation(dict[str, T]):
    """For a backend in another package: its way to compute each operation that it knows."""

    def __missing__(self, name: str) -> T:
        raise Unsupported(f"this backend has no {name} kernel; it has {', '.join(self)}")


class NoGraph(Unsupported):
    """A capture failed. That leaves PyTorch's allocator and generator unusable in its process."""


class NoDevice(Exception):
    """This build of the framework cannot reach the device. The message says why."""


class Declined(NoDevice):
    """No other build would do better."""


class BadOutput(Exception):
    """A call returned something that is not an array of numbers."""


class ProgramError(Exception):
    """A program has reported a failure. The worker that started it can go on."""


def _nothing(*arguments: object) -> None:
    pass


@dataclass(frozen=True)
class Allocator:
    used_bytes: Callable[[], int]
    """The peak since `reset_peak` or, where none is kept, what is held now."""
    reset_peak: Callable[[], object] = _nothing
    give_back: Callable[[], object] = _nothing
    """Return cached memory to the device, for other workers."""


@dataclass(frozen=True)
class Sharing:
    """How a framework's arrays meet CUDA memory that other processes can open.

    With it, `place` and `overwrite` also take a `DeviceArray`, and no value crosses to the host.
    """

    as_device_array: Callable[[Any, Layout | None], Any]
    """An array with its axes in that order, contiguous, and in float32 unless it holds integers.

    It gives None for anything that is not on the device.
    """
    equal: Callable[[Any, Any], bool]
    """Of two `DeviceArray`s of one shape and type."""


@dataclass(frozen=True)
class Accelerator:
    """What a framework offers for measuring work on a device."""

    allocator: Allocator | None = None
    queue: "Queue | None" = None
    """The stream that its calls go to. Without one, only the synchronised clock is read."""
    allow_tf32: Callable[[bool], object] = _nothing
    """Called before every case, a user's kernel included."""
    sharing: Sharing | None = None
    overwrite_cache: Callable[[], object] | None = None
    """Queues the writing of a buffer that is larger than the device's caches."""


class Adapter(Protocol):
    version: str

    def __init__(self, target: Target) -> None:
        """Open the device, or raise `NoDevice`."""

    @property
    def dtypes(self) -> Sequence[str]:
        """The dtypes that its arrays can hold on this device."""

    @property
    def accelerator(self) -> Accelerator | None:
        """None on a CPU."""

    def place(self, values: Array, dtype: str) -> Any:
        """Copy float32 or integer values to a contiguous array of `dtype` on the device."""

    def overwrite(self, array: Any, values: Array, dtype: str) -> Any:
        """Like `place`, but into the same array where the framework allows it."""

    def fetch(self, result: Any) -> Array:
        """Copy one output to the host."""

    def wait(self, result: Any) -> object:
        """Return once `result` is computed. Runs inside the timed region after every call."""

    def build(self, problem: Problem, operands: Sequence[Array]) -> Program:
        """Compile an operation, or raise `Unsupported`."""


@runtime_checkable
class Tracing(Protocol):
    """An adapter whose framework can compile and differentiate a user's function."""

    def wrap(self, function: Callable[..., Any], problem: Problem, compiled: bool) -> Program: ...


def split_backward(problem: Problem, arrays: Sequence[T]) -> tuple[list[T], list[T]]:
    """A backward pass's arrays: what the forward pass takes, and the outputs' gradients."""
    inputs, operands = len(problem.inputs), len(problem.operands)
    return [*arrays[:inputs], *arrays[operands:]], list(arrays[inputs:operands])


def exported_file(problem: Problem) -> str | None:
    """The ONNX file of an operation that a PyTorch module defines."""
    return problem.op.module["onnx"] if problem.op.module else None


def with_first_call(bind: Bind) -> Bind:
    """Make that call when the operands are first bound, and not when they are replaced."""
    called = False

    def bind_and_call(arrays: Sequence[Any]) -> Launch:
        nonlocal called
        launch = bind(arrays)
        if not called:
            launch()
            called = True
        return launch

    return bind_and_call
