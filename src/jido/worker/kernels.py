"""The requests of `jido run`."""

import gc
import platform
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import asdict
from functools import cached_property
from importlib import import_module
from time import perf_counter
from typing import Any

import numpy as np

from jido.backends import plugins
from jido.backends.adapter import (
    Adapter,
    Declined,
    NoDevice,
    Program,
    Target,
    Tracing,
    Unsupported,
    calling,
)
from jido.backends.cuda_cache import CudaCache
from jido.backends.cuda_driver import DeviceArray, synchronize
from jido.backends.cupti import Cupti, NoCupti, working_cupti
from jido.dtypes import WHOLE_TYPES
from jido.ops import Problem
from jido.ops.lookup import problem_in
from jido.ops.user_code import load_module
from jido.timing import blocks, device
from jido.timing.blocks import repeat_share
from jido.wire import Message
from jido.worker import buffers, memory
from jido.worker.external import ExternalCase, ExternalProgram
from jido.worker.loaded import LoadedCase


class _Slot:
    """A case, and the shared buffers through which its operands come and its outputs go."""

    case: Any
    """A `LoadedCase` or an `ExternalCase`."""
    meter: memory.DeviceMeter | None = None
    device_bytes: int | None = None

    def __init__(self) -> None:
        self.borrowed = buffers.Borrowed()
        self.handles: dict[str, buffers.Handle] = {}
        self.places: list[Any] | None = None
        """Of the output that it has put in the outbox, for the reply to name."""
        self.differing: list[Any] | None = None
        """A later output that is not the same. No call has been made since."""

    def arrays(self, name: str) -> list[Any]:
        return self.borrowed.arrays(self.handles[name])

    def post(self, outputs: list[Any]) -> None:
        self.places = buffers.fill(self.borrowed.buffer(self.handles["outbox"]), outputs)

    def inspect(self, result: Any) -> None:
        self.post(self.case.read(result))

    def reply(self, fields: dict[str, Any]) -> Message:
        places, self.places = self.places, None
        return Message("ok", {**fields, "outputs": places})


def _roller(values: buffers.Shared) -> Callable[[int], buffers.Shared]:
    """Gives the values as `numpy.roll` does, but always in the same memory."""
    if isinstance(values, DeviceArray):
        return values.rolled
    flat, rolled = values.reshape(-1), np.empty_like(values)

    def roll(shift: int) -> buffers.Shared:
        cut = len(flat) - shift % max(len(flat), 1)
        np.concatenate([flat[cut:], flat[:cut]], out=rolled.reshape(-1))
        return rolled

    return roll


def _copy_of(solution: Any) -> Any:
    if "torch" not in sys.modules:
        return solution
    return import_module("jido.backends.torch_solutions").copy_of(solution)


class KernelServer:
    adapter: Adapter
    backend: str
    meter: memory.Meter

    def __init__(self) -> None:
        self.kernel: Callable[..., Any] | None = None
        self._unused: Any = None
        """A copy of a solution that came ready built, from before its first call."""
        self.kernel_file: str | None = None
        self.user_file: str | None = None
        self.program: ExternalProgram | None = None
        self._cupti: Cupti | None = None
        self._recording: device.Recording | None = None
        self.slots: dict[int, _Slot] = {}
        """By the `slot` that requests name."""
        self._beside = ExitStack()
        """What holds while a variant is prepared beside its case."""
        self._cases_are_frozen = False
        self._latest_slot: int | None = None

    @cached_property
    def cache(self) -> CudaCache | None:
        """Only CUDA has a way to empty it that serves every framework."""
        on_cuda = self.target.device == "cuda" and self.adapter.accelerator
        return CudaCache(self.target.flush_bytes) if on_cuda else None

    def open(self, request: Message) -> Message:
        """Import the framework."""
        memory.keep_freed_memory()
        self.backend = request.fields["backend"]
        module = memory.imported(str(plugins.find(self.backend).adapter), "jido.backends")
        self.target = Target(**request.fields["target"])
        try:
            self.adapter = module.Adapter(self.target)
        except NoDevice as error:
            reason = " ".join(str(error).split())[:400]
            refusal = {"no_device": reason, "declined": isinstance(error, Declined)}
            return Message("ok", {"version": module.Adapter.version, **refusal})
        fields = {"version": str(self.adapter.version), "dtypes": list(self.adapter.dtypes)}
        accelerator = self.adapter.accelerator
        traits = {
            "python": platform.python_version(),
            "empty_call_s": blocks.empty_call_s(),
            "shares_cuda": bool(accelerator and accelerator.sharing),
        }
        return Message("ok", {**fields, **traits})

    def load_kernel(self, request: Message) -> Message:
        names = self._load_kernel(**request.fields)
        functions = [name for name, value in names.items() if callable(value) and name[0] != "_"]
        return Message("ok", {"found": callable(self.kernel), "functions": functions})

    def _load_kernel(self, path: str, function: str) -> dict[str, Any]:
        self.kernel_file = self.user_file = path
        names = vars(load_module(path))
        if self.kernel is not names.get(function):
            self.kernel, self._unused = names.get(function), None
            with suppress(Exception):  # An object's own __deepcopy__ may raise anything.
                self._unused = _copy_of(self.kernel)
        return names

    def start_program(self, request: Message) -> Message:
        self.program = ExternalProgram(**request.fields)
        return Message("ok", {"pid": self.program.pid})

    def release(self, request: Message) -> Message:
        """Drop a case, and start counting memory for the next."""
        if slot := self.slots.pop(request.fields.get("slot", 0), None):
            slot.borrowed.close()
        del slot
        self._beside.close()
        if request.fields.get("beside") and not self.adapter.accelerator:
            return Message("ok")
        if self._cases_are_frozen and not self.slots:
            gc.unfreeze()
        self._cases_are_frozen = bool(self.slots)
        self.meter = memory.Meter()
        if (accelerator := self.adapter.accelerator) and accelerator.allocator:
            accelerator.allocator.give_back()
        # Collecting a framework's own objects again would cost 0.1 s for each case.
        gc.freeze()
        return Message("ok")

    def prepare(self, request: Message) -> Message:
        fields, number = request.fields, request.fields.get("slot", 0)
        self._latest_slot = number
        # At a second size, torch.compile would replace the kernel that is timed by a general one.
        if fields.get("beside") and (dynamo := sys.modules.get("torch._dynamo")):
            self._beside.enter_context(dynamo.config.patch(automatic_dynamic_shapes=False))
        if solution := fields.get("solution"):
            self._load_kernel(**solution)
            if not callable(self.kernel):
                raise NameError(f"its file has no {solution['function']}")
        self.user_file = self.kernel_file or fields["op_file"]
        problem, slot = problem_in(fields), _Slot()
        self.slots[number], slot.handles = slot, fields["buffers"]
        operands = slot.arrays("operands")
        if self.program:
            slot.case = ExternalCase(self.program, problem, operands)
            described = self.program.description or None
            return Message(
                "ok", {"compute_dtype": slot.case.compute_dtype, "implementation": described}
            )
        if accelerator := self.adapter.accelerator:
            accelerator.allow_tf32(problem.dtype == "tf32")
            slot.meter = memory.DeviceMeter(accelerator.allocator)
        start = perf_counter()
        program = self._program(problem, operands, fields.get("compiled", False))
        build_s = perf_counter() - start
        slot.case = case = LoadedCase(self.adapter, problem, program, operands, self.user_file)
        slot.device_bytes = program.device_bytes
        facts = {
            "compute_dtype": program.compute_dtype,
            "implementation": case.implementation,
            "copies_to_host": program.copies_to_host,
            "weights": program.weights and asdict(program.weights),
        }
        self.adapter.wait(None)
        if slot.meter:
            slot.meter.count_what_stays()
        return Message("ok", {**facts, "build_s": build_s + case.bind_s})

    def precompile(self, request: Message) -> Message:
        """Only the compiler's cache keeps anything of it."""
        try:
            with self.adapter.untuned():  # type: ignore[attr-defined]
                return self.prepare(request)
        finally:
            self.release(request)

    def _program(self, problem: Problem, operands: Sequence[Any], compiled: bool) -> Program:
        function = self.kernel or problem.op.implementations.get(self.backend)
        if function is None:
            return self.adapter.build(problem, operands)
        if problem.op.module and problem.op.module.get("perturbed"):
            if self._unused is None:
                raise Unsupported("it cannot be copied")
            function = _copy_of(self._unused)
        if isinstance(self.adapter, Tracing):
            return self.adapter.wrap(function, problem, compiled)
        return Program(calling(function, **problem.keywords))

    def _slot(self, request: Message) -> _Slot:
        """The one that the request names, with any new activations that it brings."""
        number = request.fields.pop("slot", 0)
        slot = self.slots[number]
        case, self.user_file = slot.case, slot.case.user_file
        if number != self._latest_slot and isinstance(case, LoadedCase):
            if self.adapter.accelerator:
                self.adapter.accelerator.allow_tf32(case.problem.dtype == "tf32")
            if case.events:  # A user's kernel may keep a workspace for its latest shape only.
                case.events.capture_again()
        self._latest_slot = number
        if handles := request.fields.pop("buffers", None):
            slot.handles = handles
            case.feed(slot.arrays("activations"))
        return slot

    def test_cupti(self, request: Message) -> Message:
        """Before each case, since an earlier one may have started a profiler."""
        assert self.cache
        try:
            self._cupti = working_cupti(self.cache)
        except NoCupti as error:
            return Message("ok", {"fault": str(error)})
        return Message("ok", {"fault": None})

    def arm(self, request: Message) -> Message:
        case, cold = self._slot(request).case, bool(self.target.flush_bytes)
        return Message("ok", case.arm(self.cache, cold, **request.fields))

    def call(self, request: Message) -> Message:
        """Call once, and post the output to be checked."""
        slot = self._slot(request)
        if metered := request.fields.get("metered", True):
            (slot.meter or self.meter).start_call()
        start = perf_counter()
        result: Any = slot.case.call()
        fields = {"call_s": perf_counter() - start, "converted": slot.case.converted}
        fields["peak_bytes"] = self._peak_bytes(slot) if metered else None
        slot.inspect(result)
        del result
        if metered and slot.meter:
            slot.meter.count_what_stays()
        given = (slot.arrays(name) for name in ("operands", "activations"))
        return slot.reply(
            {**fields, "changed": slot.case.changed(*given) if self.user_file else []}
        )

    def checked_calls(self, request: Message) -> Message:
        """Call as if timing, until an output differs from the first, or calls or time are used up.

        Most kernels repeat their answer to the bit, so the first one's check settles the rest.
        """
        slot, calls = self._slot(request), 1
        case, deadline = slot.case, perf_counter() + request.fields["limit_s"]
        case.timer.per_call_s(1, slot.inspect)
        first = slot.borrowed.arrays({**slot.handles["outbox"], "places": slot.places})

        def compare(result: Any) -> None:
            outputs = case.read(result)
            if len(outputs) != len(first) or not all(map(case.equal, outputs, first)):
                slot.differing = outputs

        while calls < request.fields["calls"] and perf_counter() < deadline:
            case.timer.per_call_s(1, compare)
            calls += 1
            if slot.differing is not None:
                break
        return slot.reply({"calls": calls, "differs": slot.differing is not None})

    def post_differing(self, request: Message) -> Message:
        slot = self._slot(request)
        assert slot.differing is not None
        slot.post(slot.differing)
        slot.differing = None
        return slot.reply({})

    def repeat_share(self, request: Message) -> Message:
        slot = self._slot(request)
        case, activations = slot.case, slot.arrays("activations")
        # Integers and generated values may mean something only in their order.
        operands = (each for each in case.problem.operands if not each.constant)
        free = [x.dtype not in WHOLE_TYPES and not x.generate for x in operands]
        parts = list(zip(activations, map(_roller, activations), free, strict=True))

        start = blocks.CHANCE.randrange(1 << 30)  # An earlier run may have left answers in a file.

        def call_s(shift: int) -> float:
            case.feed([rolled(start + shift) if rolls else x for x, rolled, rolls in parts])
            return float(case.timer.per_call_s(1))

        share = repeat_share(call_s, request.fields["limit_s"])
        case.feed(activations)
        return Message("ok", {"share": share})

    def restore(self, request: Message) -> Message:
        """Only what is done between timed calls, for the parent's clock to see."""
        case = self._slot(request).case
        for _ in range(request.fields["times"]):
            case.restored_timer()
        return Message("ok")

    def peak(self, request: Message) -> Message:
        slot = self._slot(request)
        (slot.meter or self.meter).start_call()
        _held = slot.case.call()  # Some allocators count only what is still in use.
        return Message("ok", {"peak_bytes": self._peak_bytes(slot)})

    def _peak_bytes(self, slot: _Slot) -> int | None:
        if self.program:
            return None
        return slot.device_bytes or (slot.meter or self.meter).peak_bytes()

    def warm_until_steady(self, request: Message) -> Message:
        return self._warm(blocks.warm_until_steady, request)

    def warm_fixed(self, request: Message) -> Message:
        return self._warm(blocks.warm_fixed, request)

    def _warm(self, warm: Callable[..., Any], request: Message) -> Message:
        slot = self._slot(request)
        meter = slot.meter or memory.DeviceMeter(None)
        meter.start_call()
        warmed = warm(slot.case.timer, **request.fields)
        meter.count_what_stays()
        return Message("ok", asdict(warmed))

    def time_block(self, request: Message) -> Message:
        """If it is `checked`, the output of one timed call is posted."""
        slot, fields = self._slot(request), request.fields
        case, inspect = slot.case, slot.inspect if fields.pop("checked", False) else None
        sizes = fields["samples"], fields["settle_s"]
        if isinstance(case, LoadedCase) and case.is_recorded:
            block, recorded = device.time_by_records(self._record(), case.timer, *sizes, inspect)
            return slot.reply({**vars(block), "recorded": recorded})
        if isinstance(case, LoadedCase) and case.events:
            block = device.time_by_events(case.events, case.timer, *sizes, inspect)
        else:
            block = blocks.time_block(case.timer, **fields, inspect=inspect)
        return slot.reply(vars(block))

    def start_recording(self, request: Message) -> Message:
        """Apart from the burst, so that the parent's clock sees only that."""
        self._recording = self._record()
        return Message("ok")

    def burst(self, request: Message) -> Message:
        case, accelerator = self._slot(request).case, self.adapter.accelerator
        queue = accelerator.queue if accelerator else None
        marks = self.cache if self._recording else None
        if marks:
            marks.open()
        burst = device.burst(case.plain_timer, case.events, queue, **request.fields)
        if marks:
            marks.close()
        return Message("ok", asdict(burst))

    def finish_recording(self, request: Message) -> Message:
        recording, self._recording = self._recording, None
        assert recording
        return Message("ok", recording.finish())

    def _record(self) -> device.Recording:
        assert self._cupti
        assert self.cache
        return device.Recording(self._cupti, self.cache)

    def is_spoiled_by(self, request: Message) -> bool:
        """After a fault such as an illegal address, every later call in this process fails."""
        if request.kind == "arm" or self._recording:
            return True  # A capture or a recording that fails is left in its middle.
        accelerator = self.adapter.accelerator if hasattr(self, "adapter") else None
        try:
            if accelerator and accelerator.queue:
                accelerator.queue.drain()
            elif accelerator and self.target.device == "cuda":
                synchronize()
        except RuntimeError:
            return True
        return False
