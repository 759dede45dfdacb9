"""One case as it lives in a worker: its operands on the device, and the call to time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from time import perf_counter
from typing import Any

import numpy as np

from jido.backends.adapter import Adapter, BadOutput, Launch, Program
from jido.backends.cuda_driver import DeviceArray
from jido.dtypes import Array
from jido.ops import Operand, Problem
from jido.ops.gaps import same
from jido.ops.programs import Layout, arranged, flattened, inverse, restored
from jido.timing.blocks import Inspect, Timer, waited_s
from jido.timing.device import DeviceCache, EventTimer, RestedTimer, method_name
from jido.worker.buffers import Shared


@dataclass(frozen=True)
class _Restoring:
    """Times each call alone, after the operands that a call changes have been put back."""

    restored_timer: Callable[[], Timer]

    def clock(self) -> float:
        return perf_counter()

    def waited_s(self) -> float | None:
        return waited_s()

    def per_call_s(self, calls: int, inspect: Inspect | None = None) -> float:
        times_s = (self.restored_timer().per_call_s(1, inspect) for _ in range(calls))
        return sum(times_s) / calls


def _replaced_method(output: Any) -> str | None:
    own = getattr(output, "__dict__", {})
    return next((name for name in own if callable(getattr(type(output), name, None))), None)


class LoadedCase:
    def __init__(
        self,
        adapter: Adapter,
        problem: Problem,
        program: Program,
        operands: Sequence[Shared],
        user_file: str | None = None,
    ) -> None:
        self.user_file = user_file
        self.converted = False
        """A user's function has returned something other than a plain array."""
        self._adapter, self.problem, self._program = adapter, problem, program
        self._operands = {operand.name: operand for operand in problem.operands}
        given = dict(zip(self._operands, operands, strict=True))
        self._arrays = {
            name: adapter.place(*self._as_wanted(operand, given[name]))
            for name, operand in self._operands.items()
            if not (operand.constant and program.holds_constants)
        }
        on_device = any(isinstance(each, DeviceArray) for each in operands)
        self._sharing = adapter.accelerator.sharing if adapter.accelerator and on_device else None
        self._extras = [adapter.place(*extra) for extra in program.extras]
        self._in_place = {name: given[name] for name, x in self._operands.items() if x.in_place}
        self.events: EventTimer | None = None
        self.is_recorded = False
        start = perf_counter()
        self.plain_timer = Timer(self._bound(), adapter.wait)
        self.bind_s = perf_counter() - start

    @property
    def timer(self) -> Timer | _Restoring:
        return _Restoring(self.restored_timer) if self._in_place else self.plain_timer

    @property
    def implementation(self) -> str | None:
        named = self._program.implementation
        return named([*self._arrays.values(), *self._extras]) if callable(named) else named

    def arm(
        self, cache: DeviceCache | None, cold: bool, recorded: bool, graph: bool, calls: int
    ) -> dict[str, Any]:
        """Set up an accelerator's timers, and name their methods."""
        launch, accelerator = self.plain_timer.launch, self._adapter.accelerator
        method, conditions = None, method_name(cache.state, "rested") if cache else None
        if cache:
            self.plain_timer = RestedTimer(launch, self._adapter.wait, cache=cache)
        if recorded:
            method, self.is_recorded = method_name("cupti", conditions), True
        # Events time one fixed launch over and over, and these cases need a new one for new values.
        elif accelerator and accelerator.queue and not (self._in_place or self.problem.backward):
            emptied_by = (cache or accelerator.overwrite_cache) if cold else None
            self.events = EventTimer(accelerator.queue, launch, emptied_by, graph, calls)
            method = self.events.method
        return {"method": method, "call_method": method_name("wall_clock", conditions)}

    def feed(self, activations: Sequence[Shared]) -> None:
        """Replace the activations in place, so that a cache keyed on the array is caught."""
        names = [name for name, operand in self._operands.items() if not operand.constant]
        given = dict(zip(names, activations, strict=True))
        self._in_place.update((name, given[name]) for name in self._in_place.keys() & given.keys())
        self._write(given)

    def call(self) -> Any:
        """Through the graph if that is what was timed, since it may have missed some work."""
        timer = self.restored_timer() if self._in_place else self.plain_timer
        result = ((self.events and self.events.replay) or timer.launch)()
        self._adapter.wait(result)
        return result

    def read(self, result: Any) -> list[Any]:
        """In the operation's own layout, as `judge` takes them. The next call may change them."""
        problem, program = self.problem, self._program
        outputs = flattened(result)
        if self.user_file and (name := next(filter(None, map(_replaced_method, outputs)), None)):
            raise BadOutput(f"its output has a {name}() of its own, which could work off the clock")
        layouts = [program.output_layout] * len(outputs)
        if problem.backward:
            own = [program.layouts.get(problem.inputs[at].name) for at in problem.differentiable]
            layouts = [*own, *[None] * len(outputs)]
        else:
            outputs += [self._arrays[name] for name in self._in_place]
            layouts += map(program.layouts.get, self._in_place)
        return list(map(self._plain, outputs, layouts))

    def changed(self, operands: Sequence[Shared], activations: Sequence[Shared]) -> list[str]:
        """The operands that a call must leave alone, and that no longer hold these values."""
        given = dict(zip(self._operands, operands, strict=True))
        names = (name for name, operand in self._operands.items() if not operand.constant)
        given.update(zip(names, activations, strict=True))

        def holds(name: str) -> bool:
            held = self._plain(self._arrays[name], self._layout(self._operands[name]))
            return self.equal(held, given[name])

        suspects = [name for name in self._arrays if not (name in self._in_place or holds(name))]
        if suspects:  # A device's own format may be unable to hold the values at all.
            self._write({name: given[name] for name in suspects})
        return list(filter(holds, suspects))

    def equal(self, a: Shared, b: Shared) -> bool:
        if self._sharing and isinstance(a, DeviceArray) and isinstance(b, DeviceArray):
            return (a.shape, a.dtype) == (b.shape, b.dtype) and self._sharing.equal(a, b)
        return same(*(x.on_host() if isinstance(x, DeviceArray) else x for x in (a, b)))

    def _plain(self, output: Any, layout: Layout | None) -> Any:
        """Where the operands came from, if it is there."""
        exact = self.problem.dtype == "int8"
        there: DeviceArray | None = None
        if self._sharing:
            there = self._sharing.as_device_array(output, inverse(layout))
        if there and not (exact and there.dtype.kind == "f"):
            return there
        values = self._fetch(output)
        if values.dtype.kind not in "iub" and not exact:
            with np.errstate(over="ignore"):
                values = values.astype(np.float32, copy=False)
        return restored(values, layout)

    def _fetch(self, output: Any) -> Array:
        try:
            values = np.asarray(self._adapter.fetch(output))
            if values.dtype.kind in "OUSc":
                raise TypeError(values.dtype)
        except (TypeError, ValueError, RuntimeError) as error:
            kind = type(output).__name__
            raise BadOutput(f"it returned a {kind}, not an array of real numbers") from error
        return values

    def _write(self, values: dict[str, Shared]) -> None:
        for name, own in values.items():
            wanted = self._as_wanted(self._operands[name], own)
            self._arrays[name] = self._adapter.overwrite(self._arrays[name], *wanted)
        self.plain_timer = replace(self.plain_timer, launch=self._bound())
        self._adapter.wait(None)

    def restored_timer(self) -> Timer:
        self._write(self._in_place)
        return self.plain_timer

    def _as_wanted(self, operand: Operand, values: Shared) -> tuple[Any, str]:
        dtype = self._program.dtypes.get(operand.name, self.problem.dtype_of(operand))
        return arranged(values, self._layout(operand)), dtype

    def _layout(self, operand: Operand) -> Layout | None:
        program, upstream = self._program, operand in self.problem.upstream
        return program.output_layout if upstream else program.layouts.get(operand.name)

    def _bound(self) -> Launch:
        arrays = [*self._arrays.values(), *self._extras]
        launch = self._program.bind(arrays)
        if not self.user_file:
            return launch
        plain = {np.ndarray, *np.sctypeDict.values(), *map(type, arrays)}

        def to_the_end(output: Any) -> Any:
            if type(output) in plain:
                return output
            self.converted = True
            return np.array(self._fetch(output))

        def launch_to_the_end() -> Any:
            """Any other object may do its work only when it is read, so reading it is timed."""
            result = launch()
            if type(result) in plain:
                return result
            # A list of numbers is one array, and a list of arrays is several outputs.
            if isinstance(result, list) and isinstance(next(iter(flattened(result[:1])), 0), float):
                return to_the_end(result)
            return list(map(to_the_end, flattened(result)))

        return launch_to_the_end
