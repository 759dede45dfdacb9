"""A program in any language as a backend. docs/kernels.md describes the protocol."""

import math
import re
import signal
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from time import perf_counter

import numpy as np

from jido.backends.adapter import BadOutput, ProgramError, Unsupported
from jido.dtypes import DTYPES, WHOLE_TYPES, Array
from jido.ops import Problem
from jido.ops.gaps import same
from jido.timing.blocks import Inspect, waited_s
from jido.worker.failures import ProgramLost
from jido.worker.lifetime import dying_with_parent

PROTOCOL_VERSION = 1

_MAX_LINE_BYTES = 1 << 16
_REPLY = re.compile(r"(ok|unsupported|error)(?: +(.*))?")


class ExternalProgram:
    """It stays in the worker's process group, so it is suspended and ended with it."""

    def __init__(self, command: Sequence[str], threads: int) -> None:
        self._process = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            preexec_fn=dying_with_parent(),  # noqa: PLW1509
        )
        assert self._process.stdin
        assert self._process.stdout
        self._requests, self._replies = self._process.stdin, self._process.stdout
        self.pid = self._process.pid
        self.description = self.ask(f"hello {PROTOCOL_VERSION} {threads}")

    def ask(self, request: str, payload: bytes = b"") -> str:
        try:
            self._requests.write(request.encode() + b"\n" + payload)
            self._requests.flush()
        except OSError as error:
            raise self._lost() from error
        while line := self._replies.readline(_MAX_LINE_BYTES):
            # Anything else is a library's chatter.
            if reply := _REPLY.fullmatch(line.decode("utf-8", "replace").strip()):
                rest = (reply[2] or "")[:400]
                if reply[1] == "ok":
                    return rest
                kind = Unsupported if reply[1] == "unsupported" else ProgramError
                raise kind(rest or f"it answered {reply[1]} to {request.split(maxsplit=1)[0]}")
        raise self._lost()

    def ask_number(self, request: str) -> int:
        text = self.ask(request)
        if not re.fullmatch(r"[0-9]{1,18}", text):
            raise ProgramLost(f"it answered {request!r} with {text[:40]!r}, not a whole number")
        return int(text)

    def read_floats(self, count: int) -> Array:
        raw = self._replies.read(4 * count)
        if len(raw) < 4 * count:
            raise self._lost()
        return np.frombuffer(raw, "<f4")

    def _lost(self) -> ProgramLost:
        with suppress(subprocess.TimeoutExpired):
            code = self._process.wait(1.0)
            if code < 0:
                return ProgramLost(f"it was killed by a signal: {signal.strsignal(-code)}")
            return ProgramLost(f"it exited with status {code}")
        return ProgramLost("it closed its standard input or output")


class ExternalTimer:
    """The program times its own loop: a trip through the pipe would be 50 µs of every call."""

    def __init__(self, program: ExternalProgram) -> None:
        self._program = program

    def clock(self) -> float:
        return perf_counter()

    def waited_s(self) -> float | None:
        return waited_s(str(self._program.pid))

    def per_call_s(self, calls: int, inspect: Inspect | None = None) -> float:
        start = perf_counter()
        reported_s = self._program.ask_number(f"run {calls}") / 1e9
        # Clocks differ a little in rate and grain, but not by this much.
        if reported_s > 1.1 * (perf_counter() - start) + 1e-3:
            raise BadOutput("it reported more time than had passed; the unit is nanoseconds")
        if inspect:
            inspect(None)
        return max(reported_s, 1e-9) / calls


class ExternalCase:
    def __init__(
        self, program: ExternalProgram, problem: Problem, operands: Sequence[Array]
    ) -> None:
        if any(operand.in_place for operand in problem.operands):
            raise Unsupported("the protocol has no operands that change in place")
        self._program, self.problem = program, problem
        self.timer, self.equal = ExternalTimer(program), same
        self.user_file, self.converted = None, False
        params = [f"{name}={int(value or 0)}" for name, value in problem.params.items()]
        words = ["prepare", problem.op.name, problem.dtype, problem.shape_text, *params]
        computed = program.ask(" ".join(words))
        self.compute_dtype = computed if computed in (*DTYPES, *WHOLE_TYPES) else None
        for operand, values in zip(problem.operands, operands, strict=True):
            self._load(operand.name, values)

    def feed(self, activations: Sequence[Array]) -> None:
        names = [operand.name for operand in self.problem.operands if not operand.constant]
        for name, values in zip(names, activations, strict=True):
            self._load(name, values)

    def call(self) -> float:
        return self.timer.per_call_s(1)

    def read(self, result: object) -> list[Array]:
        """Several outputs come one after another."""
        shapes, count = self.problem.output_shapes, self._program.ask_number("output")
        ends = np.cumsum([math.prod(shape) for shape in shapes])
        if count != ends[-1]:
            raise ProgramLost(f"it offered {count} output values, not {ends[-1]}")
        parts = np.split(self._program.read_floats(count), ends[:-1])
        return [part.reshape(shape) for part, shape in zip(parts, shapes, strict=True)]

    def changed(self, operands: Sequence[Array], activations: Sequence[Array]) -> list[str]:
        """Its operands are out of sight."""
        return []

    def _load(self, name: str, values: Array) -> None:
        self._program.ask(f"load {name} {values.size}", values.astype("<f4").tobytes())
