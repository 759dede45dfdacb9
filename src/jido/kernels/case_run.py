"""One case on its way through its workers: prepared, checked, warmed and timed in each."""

import random
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from time import perf_counter
from typing import Any

from jido.backends import BACKENDS
from jido.config.problems import Task
from jido.harness.cases import Observed, ask_within_timeout
from jido.harness.implementation import Implementation
from jido.harness.pool import COMPILE_LIMIT_S, Pool
from jido.harness.process import Failure, Worker
from jido.harness.reference import WEAK_CHECK, Workload
from jido.kernels.budget import too_many_calls
from jido.kernels.device_clock import DeviceClock
from jido.ops import Problem, is_built_in
from jido.schema.result import Case
from jido.schema.settings import DEFAULT_TIMEOUT_S, Settings
from jido.timing.blocks import Block
from jido.wire import Message

_TRANSFER_S_PER_ELEMENT = 5e-8
# The time that checks of timed calls may take, for each second of those calls.
_CHECKING_SHARE = 0.03
_USERS_CHECKING_SHARE = 1.0
_EAGER_CALLS_IN_A_TIMEOUT = 20
_SLOTS = count(1)


class StartOver(Exception):
    """The case must be prepared anew, and will then go another way."""


def _named_case(task: Task, who: Implementation, threads: int) -> Case:
    problem, op = task.problem, task.problem.op
    shown = {
        name: problem.size[name] for name in op.keywords if name not in op.rare
    } | problem.asked
    return Case(
        case_id=who.case_id(task),
        op=op.name,
        op_version=op.version,
        built_in=is_built_in(op),
        dims=None if is_built_in(op) or op.module else list(op.dims),
        shape=problem.shape_text,
        params={**shown, "provider": who.provider} if who.provider else shown,
        dtype=problem.dtype,
        count=task.count,
        backend=who.name,
        mode=who.mode(task),
        device=who.placement.id,
        threads=task.threads if who.placement.device else threads,
        env=who.env,
        status="ok",
    )


class CaseRun:
    """It lives in one worker at a time, which may hold other cases too."""

    def __init__(
        self, task: Task, who: Implementation, workload: Workload, settings: Settings, pool: Pool
    ) -> None:
        self.task, self.who, self.workload = task, who, workload
        self.settings, self._pool = settings, pool
        self.named = _named_case(task, who, task.threads or pool.cpu.usable_cores)
        self.found = Observed()
        self.worker: Worker | None = None
        self.process, self.processes = 0, 1
        self.memory_limit_bytes: int | None = None
        self.built: dict[str, Any] = {}
        self.first_call_s = 0.0
        self.warmup_calls = 0
        self.printed = False
        self.interleaved = True
        self.met_telling_inputs = False
        """It was right on inputs that change the answer, even if the problem's own hardly do."""
        self.clock = DeviceClock()
        self._slot, self._trial = next(_SLOTS), 0
        self._checking_credit_s = 0.0
        self._preparing = Message("prepare")
        self._memory = ""
        """The kind of buffer that its operands and outputs go through."""
        self._precompiling_s = 0.0

    @property
    def kind(self) -> Hashable:
        """What cases share when they differ in size alone."""
        problem = self.task.problem
        keywords = tuple(sorted(problem.keywords.items()))
        return (
            self.who,
            problem.op.name,
            problem.dtype,
            keywords,
            self.task.threads,
            problem.backward,
        )

    @property
    def users_code(self) -> bool:
        return self.who.is_users or bool(self.task.op_file)

    @property
    def is_asked_for(self) -> bool:
        """By name or by count, and not only as a part of the standard set."""
        named = self.task.dtype_is_named or self.task.shape_is_named
        return bool(named or self.settings.iterations or self.users_code or self.task.is_users)

    @property
    def is_weakly_checked(self) -> bool:
        return WEAK_CHECK in self.workload.notices and not self.met_telling_inputs

    @property
    def emulated(self) -> bool:
        return self.built.get("compute_dtype") not in (None, self.task.problem.dtype)

    @property
    def prepares_alone(self) -> bool:
        """On a device, libraries time their candidates in it. A compiler's own time is a figure."""
        return bool(self.who.placement.device or (self.is_compiled and self.process == 0))

    @property
    def is_compiled(self) -> bool:
        return self.named.mode in ("compiled", "xla")

    @property
    def needs_export(self) -> bool:
        return bool(self.task.problem.op.module and BACKENDS[self.who.backend].reads_onnx)

    @property
    def timeout_s(self) -> float:
        """The default grows for a module that is known to be slow."""
        asked = self.settings.timeout_s
        slow_s = _EAGER_CALLS_IN_A_TIMEOUT * self.workload.call_s
        return max(asked, round(slow_s)) if asked == DEFAULT_TIMEOUT_S else asked

    @property
    def facts(self) -> dict[str, Any]:
        return self._pool.facts_of(self.who)

    def check_support(self) -> None:
        problem, backend = self.task.problem, self.who.backend
        dtypes = self.facts["dtypes"]
        if reason := self.who.lacks(self.task):
            raise Failure("unsupported", reason)
        if self.who.command:
            return  # The program says what it supports.
        if problem.dtype not in dtypes:
            device = self.who.placement.id
            where = "the cpu" if device == "cpu" else device
            raise Failure("unsupported", f"{backend} has no {problem.dtype} on {where}")

    def move_to(self, process: int) -> None:
        """Take that worker, which is started if need be. `prepare` may follow on another thread."""
        self.release()
        self.process, self._trial = process, 0
        self.worker = self._pool.worker(self.who, process)
        self._preparing = self._request_to_prepare()

    def prepare(self) -> None:
        assert self.worker
        self.worker.forget_output()
        self.worker.memory_limit_bytes = self.memory_limit_bytes or self.worker.memory_limit_bytes
        if self._is_metered:  # Its memory is counted from here.
            self._send(Message("release"), COMPILE_LIMIT_S)
        built = self._send(self._preparing, self._compiling_limit_s).fields
        if self._precompiling_s:
            built["build_s"] += self._precompiling_s
        self.built = self.built or built

    def precompiling(self, process: int) -> tuple[Worker, Callable[[], None]]:
        """A worker, and a function for another thread that has it fill its compiler's cache."""
        worker = self._pool.worker(self.who, process)
        request = Message("precompile", self._request_to_prepare().fields)

        def precompile() -> None:
            with suppress(Failure):  # The case will meet it again in its turn.
                reply = worker.ask(request, self._compiling_limit_s)
                self._precompiling_s = reply.fields["build_s"]

        return worker, precompile

    def call_first(self) -> None:
        compiles = self._compiles_in_first_call and not self.who.command
        call = Message("call", {"metered": self._is_metered})
        try:
            reply = self._send(call, self._compiling_limit_s) if compiles else self.ask(call)
        except Failure as failure:
            if self.who.kernel and self.who.backend == "numpy" and "ndarray" in failure.reason:
                advice = "It got NumPy arrays; for PyTorch's, add @pytorch to the kernel"
                raise Failure(failure.status, f"{failure.reason}. {advice}") from failure
            raise
        self._judge_call(reply)
        self.first_call_s = reply.fields["call_s"]
        self.built["converted"] = reply.fields["converted"]
        if self.process == 0 and (self.settings.check_only or not self.who.placement.device):
            self.note_peak(reply.fields["peak_bytes"])

    def call_on_new_activations(self) -> None:
        """A folded or remembered answer was right the first time too."""
        with self._blaming("on new operands"):
            reply = self.ask(self.with_new_activations("call"))
            self._judge_call(reply)
        if not self.who.placement.device:
            self.note_peak(reply.fields["peak_bytes"])

    def call_and_check(self, calls: int) -> int:
        """Up to that many, on the other activations. Returns how many were made."""
        with self._blaming("in a later call"):
            limit_s = self.timeout_s / 8
            reply = self.ask(
                self.with_new_activations("checked_calls", calls=calls, limit_s=limit_s)
            )
            self._judge_outputs(reply)
            if reply.fields["differs"]:
                self._judge_outputs(self.ask(Message("post_differing")))
        return int(reply.fields["calls"])

    def call_on(self, trial: int) -> None:
        """On a further trial. The usual activations are then put back."""
        usual = self._trial
        self._judge_call(self.ask(self._with_activations(trial, "call", metered=False)))
        self._judge_call(self.ask(self._with_activations(usual, "call", metered=False)))

    @contextmanager
    def beside(self, problem: Problem) -> Iterator["CaseRun"]:
        """This case at another size or with other weights, prepared for the block."""
        with self.workload.variant(problem) as workload:
            other = CaseRun(self.task, self.who, workload, self.settings, self._pool)
            try:
                other.move_to(self.process)
                other._preparing.fields["beside"] = True
                other.built = other._send(other._preparing, self._compiling_limit_s).fields
                yield other
            finally:
                other.release(beside=True)

    def check_call(self) -> float:
        """The time of one call of what `beside` prepared."""
        reply = self._send(Message("call", {"metered": False}), self._compiling_limit_s)
        self._judge_call(reply)
        return float(reply.fields["call_s"])

    def warm(self, limit_s: float) -> float:
        """Returns the time of a call."""
        timeout_s, fixed = self.timeout_s, self.settings.warmup
        if fixed is not None:
            request = Message("warm_fixed", {"calls": fixed, "limit_s": timeout_s})
        elif self.first_call_s > limit_s and not self._compiles_in_first_call:
            return self.first_call_s
        else:
            request = Message("warm_until_steady", {"limit_s": limit_s})
        warmed = self.ask(request, timeout_s if fixed else 0.0).fields
        if fixed and warmed["calls"] < fixed:
            calls = fixed + (self.settings.iterations or 0)
            raise Failure("skipped", too_many_calls(calls, warmed["per_call_s"]))
        self.warmup_calls = max(self.warmup_calls, warmed["calls"])
        return float(warmed["per_call_s"] or self.first_call_s)

    def time_block(self, process: int, samples: int, calls: int, settle_s: float) -> Block | None:
        """Now and then on the other activations, and with one of its outputs checked."""
        if self.settings.warmup == 0:
            settle_s = 0.0
        elif self.users_code:
            settle_s = max(settle_s, 1e-6)  # It may keep things for its latest shape only.
        sizes = {"samples": samples, "calls": calls, "settle_s": settle_s}
        checked = self._checking_credit_s >= 0
        request = Message("time_block", sizes)
        if checked:
            request = self.with_new_activations("time_block", **sizes, checked=True)
        with self.found.failing_alone():
            assert self.worker
            printed_bytes, began_s = self.worker.printed_bytes, perf_counter()
            reply = self.ask(request)
            with self._blaming("in a timed call on new operands"):
                if checked:
                    self._judge_outputs(reply)
            self.printed |= self.worker.printed_bytes > printed_bytes
            block = self.clock.read(reply.fields)
            timed_s = sum(block.clock_samples_s or block.samples_s) * calls
            self._pay_for_checks(timed_s, perf_counter() - began_s, checked)
            return block
        return None

    def note_peak(self, peak_bytes: int | None) -> None:
        """The least reading counts, since a first call also pays for things that are set up once.

        The system counts whole pages, so a small case can hide in pages already in use. It cannot
        need less than its operands and output.
        """
        if peak_bytes is not None:
            peak_bytes = max(peak_bytes, self.task.problem.bytes_moved)
            self.found.peak_bytes = min(peak_bytes, self.found.peak_bytes or peak_bytes)

    def release(self, beside: bool = False) -> None:
        """Its worker drops it, and starts counting memory unless it was only `beside` a case."""
        if self.worker and self.worker.alive:
            with suppress(Failure):
                self._send(Message("release", {"beside": beside}), COMPILE_LIMIT_S)
        self.worker = None

    def start_over(self) -> None:
        self.release()
        self.found, self.clock = Observed(), DeviceClock()

    def with_new_activations(self, kind: str, **fields: Any) -> Message:
        return self._with_activations(0 if self._trial else 1, kind, **fields)

    def _with_activations(self, trial: int, kind: str, **fields: Any) -> Message:
        self._trial = trial
        return Message(kind, {**fields, "buffers": self.workload.handles(trial, self._memory)})

    def ask(self, request: Message, extra_s: float = 0.0) -> Message:
        assert self.worker
        request.fields["slot"] = self._slot
        transfer_s = round(self.task.problem.elements * _TRANSFER_S_PER_ELEMENT)
        limit_s = self.timeout_s + transfer_s + extra_s
        return ask_within_timeout(self.worker, request, limit_s)

    def _request_to_prepare(self) -> Message:
        op, workload = self.task.problem.op, self.workload
        more: dict[str, Any] = {"slot": self._slot, "compiled": self.who.compiles(self.task)}
        if op.module and self.needs_export:
            more["module"] = {**op.module, "onnx": workload.onnx_file()}
        if solution := self.who.solutions.get(op.name):
            more["solution"] = {"path": solution.path, "function": solution.function}
        self._memory = self._pool.memory_for(self.who, workload)
        return workload.preparing(self._memory, **more)

    def _send(self, request: Message, limit_s: float) -> Message:
        assert self.worker
        request.fields["slot"] = self._slot
        return self.worker.ask(request, limit_s)

    @property
    def _compiles_in_first_call(self) -> bool:
        """A user's function may, and so may a device's libraries, such as MIOpen."""
        return self.users_code or self.who.placement.device is not None

    @property
    def _is_metered(self) -> bool:
        """Metering gives freed pages back, and touching them again is slow. Once is enough."""
        return self.process == 0 or self.who.placement.device is not None

    @property
    def _may_sum_in_fp16(self) -> bool:
        """A user's kernel has the choice, and its operation can declare a tolerance."""
        on_device = self.who.placement.device is not None
        return on_device and BACKENDS[self.who.backend].fp16_sums and not self.users_code

    @property
    def _compiling_limit_s(self) -> float:
        return max(COMPILE_LIMIT_S, self.timeout_s)

    def _pay_for_checks(self, timed_s: float, taken_s: float, checked: bool) -> None:
        share = _USERS_CHECKING_SHARE if self.users_code else _CHECKING_SHARE
        self._checking_credit_s += share * timed_s
        if checked:  # By chance more or less, so that the next check cannot be foreseen.
            self._checking_credit_s -= max(taken_s - timed_s, 0) * random.uniform(0.5, 1.5)

    @contextmanager
    def _blaming(self, when: str) -> Iterator[None]:
        try:
            yield
        except Failure as failure:
            reason = f"right at first, but then {when}: {failure.reason}"
            if failure.status == "incorrect" and "+graph" in (self.clock.method or ""):
                reason += "; a graph replay leaves out the host's work, so try --graph off"
            raise Failure(failure.status, reason) from failure

    def _judge_call(self, reply: Message) -> None:
        self._judge_outputs(reply)
        if changed := reply.fields["changed"]:
            reason = f"it overwrote its operand {changed[0]}, so later calls get other work"
            raise Failure("incorrect", reason)

    def _judge_outputs(self, reply: Message) -> None:
        if (places := reply.fields.pop("outputs")) is None:
            raise Failure("incorrect", "its worker held back an output that was to be checked")
        judgement = self.workload.judge(self._trial, self._memory, places, self._may_sum_in_fp16)
        if judgement.fault or judgement.fp16_terms or self.found.judgement is None:
            self.found.judgement = judgement
        if judgement.fault:
            raise Failure("incorrect", judgement.fault)
