"""Matmul, attention and convolution on operands that are drawn on the device.

The largest are a GB each, too much to draw on the host for every shape of a search.
"""

from dataclasses import replace
from functools import partial
from statistics import fmean, median
from time import perf_counter, sleep
from typing import Any

import numpy as np
import torch

from jido.backends.adapter import BadOutput, Launch, Program
from jido.backends.pytorch import Adapter
from jido.dtypes import DTYPES
from jido.ops import Problem
from jido.ops.check import judge
from jido.ops.draw import trial_of
from jido.ops.programs import restored
from jido.timing.device import EventTimer
from jido.worker.runbook.repeats import Repeats, check_every_block
from jido.worker.runbook.sampling import (
    ROUNDS,
    Measured,
    calls_in,
    per_call_s,
    readings_s,
    samples_in,
    settle,
)

_LOAD_SAMPLE_S = 0.2
# Preparing a kernel and its timer makes this many calls without a rest.
_SET_UP_CALLS = 5


def _bind_into_output(arrays: Any) -> Launch:
    a, b_transposed = arrays
    output = torch.empty(len(a), len(b_transposed), dtype=a.dtype, device=a.device)
    return partial(torch.mm, a, b_transposed.t(), out=output)


class Kernel:
    def __init__(self, adapter: Adapter, problem: Problem) -> None:
        self._adapter, self._problem = adapter, problem
        self._wait = partial(adapter.wait, None)
        accelerator = adapter.accelerator
        if accelerator:
            accelerator.allow_tf32(problem.dtype == "tf32")
        self._program = program = self._build()
        torch.manual_seed(0)
        self._arrays = []
        for operand in problem.operands:
            layout = program.layouts.get(operand.name, range(len(operand.shape)))
            values = torch.randn([operand.shape[axis] for axis in layout], device=adapter.device)
            dtype = adapter.types[program.dtypes.get(operand.name, problem.dtype)]
            self._arrays.append(values.mul_(operand.scale).to(dtype))
        self._launch = program.bind(self._arrays)
        # cuBLAS promises the same bits for the same call on one stream.
        cublas = problem.op.name == "matmul" and adapter.device.type == "cuda"
        exact = cublas and not torch.version.hip
        self._repeats = Repeats(self._launch().clone(), DTYPES[problem.dtype].tolerance, exact)
        self._wait()
        self._call_s = per_call_s(self._launch, self._wait, 1)
        self._queue = queue = accelerator.queue if accelerator else None
        overwrite = accelerator.overwrite_cache if accelerator else None
        self._events = EventTimer(queue, self._launch, overwrite) if queue else None

    def _build(self) -> Program:
        problem = self._problem
        outlines = [np.broadcast_to(np.float32(0), each.shape) for each in problem.operands]
        program = self._adapter.build(problem, outlines)
        if problem.op.name != "matmul" or DTYPES[problem.dtype].scaled:
            return program
        # As in nn.Linear, and as the published figures were taken: B transposed.
        return replace(program, bind=_bind_into_output, layouts={"b": (1, 0)})

    def _samples_s(self, count: int) -> list[float]:
        if self._events:
            return self._events.samples_s(count)
        return [per_call_s(self._launch, self._wait, 1) for _ in range(count)]

    def quick_s(self, seconds: float, heat_s: float = 0.0, rest: float = 0.0) -> float:
        """With `rest`, a GPU idles for that many times as long as each call took."""
        if self._events and rest:
            sleep(_SET_UP_CALLS * self._call_s)
            return median(readings_s(self._samples_s, 1, seconds, rest))
        block = samples_in(seconds, self._call_s)
        settle(self._samples_s, block, heat_s)
        samples = readings_s(self._samples_s, block, seconds)
        # A GPU's fastest call is only its boost. A CPU's slow ones are only its neighbours.
        return median(samples) if self._events else min(samples)

    def measure(self, heat_s: float, seconds: float) -> Measured:
        samples = samples_in(seconds, self._call_s)
        rounds: list[list[float]] = []
        settle(self._samples_s, samples, heat_s)
        for _ in range(ROUNDS):
            ends_s = perf_counter() + seconds / ROUNDS
            rounds.append(self._samples_s(samples))
            self._run_until(ends_s, samples)
        return self._checked(
            Measured(rounds, self._events.method if self._events else "wall_clock")
        )

    def _run_until(self, ends_s: float, samples: int) -> None:
        while perf_counter() + samples * self._call_s < ends_s:
            self._samples_s(samples)

    def load(self, seconds: float, windows: int, heat_s: float = 0.0) -> Measured:
        """Products back to back, each of them compared, with one round for each window of time."""
        a, b_transposed = self._arrays
        check_every_block(a, b_transposed.t(), self._repeats.first)
        self._repeats.learn_if_exact(self._launch)
        call_s = self._compared_s(3)
        calls = calls_in(min(_LOAD_SAMPLE_S, seconds / windows), call_s)
        began_s, rounds = perf_counter() + heat_s, []
        while perf_counter() < began_s:
            self._compared_s(calls)
        for window in range(1, windows + 1):
            samples = [self._compared_s(calls)]
            while perf_counter() - began_s < seconds * window / windows:
                samples.append(self._compared_s(calls))
            rounds.append([fmean(samples)])
        timer = "device_events" if self._queue else "wall_clock"
        return self._checked(Measured(rounds, f"{timer}+sustained", calls))

    def _compared_s(self, calls: int) -> float:
        """The mean time of a product, without that of its comparison."""
        queue, spans_s = self._queue, []
        for call in range(calls):
            if queue:
                queue.record(2 * call)
                output = self._launch()
                queue.record(2 * call + 1)
            else:
                self._wait()
                began_s, output = perf_counter(), self._launch()
                self._wait()
                spans_s.append(perf_counter() - began_s)
            self._repeats.compare(output)
            output.zero_()  # Else a tile that the next call never wrote would still be right.
        if queue:
            queue.drain()
            spans_s = [queue.between_s(2 * call, 2 * call + 1) for call in range(calls)]
        return max(fmean(spans_s), 1e-9)

    def _checked(self, measured: Measured) -> Measured:
        problem, program, output = self._problem, self._program, self._launch()
        repeats = self._repeats
        repeats.compare(output)
        measured.compared, measured.mismatched = repeats.compared, repeats.mismatched
        measured.exact = repeats.exact
        if measured.mismatched:
            return measured
        operands = [
            restored(self._adapter.fetch(array), program.layouts.get(operand.name))
            for operand, array in zip(problem.operands, self._arrays, strict=True)
        ]
        judgement = judge([self._adapter.fetch(output)], trial_of(problem, operands))
        if judgement.fault:
            raise BadOutput(judgement.fault)
        named = program.implementation
        measured.implementation = named(self._arrays) if callable(named) else named
        measured.compute_dtype = program.compute_dtype
        # Allowing TF32 does not make a library use it. Only the error shows whether it did.
        if problem.dtype == "tf32" and (judgement.relative or 1) < DTYPES["fp32"].tolerance / 3:
            measured.compute_dtype = "fp32"
        measured.relative, measured.max_abs = judgement.relative, judgement.max_abs
        return measured
