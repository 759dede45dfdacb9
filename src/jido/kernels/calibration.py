"""Timing on a CPU, where a fixed calibration kernel is timed between the rounds of every task.

Its time shows how the machine itself was doing, which lets two runs taken at different times
be compared without mistaking a slow afternoon for a slow build.
"""

from collections.abc import Sequence
from contextlib import suppress
from statistics import median
from time import perf_counter

from jido.analysis.statistics.stats import trimmed_mean
from jido.harness.group import START_LIMIT_S
from jido.harness.implementation import Implementation
from jido.harness.pool import PROBE, Pool
from jido.harness.process import Failure, Worker
from jido.harness.sampler import CPU_RHYTHM
from jido.kernels.case_run import CaseRun
from jido.wire import Message

CALIBRATION_KERNEL = Implementation("calibration", "numpy")

_EVERY_S = 0.25
_LONGEST_EXTRA_CALL_S = 0.05
_BLOCK = {"samples": 7, "calls": 1, "settle_s": 0.003}


class CpuTiming:
    rhythm = CPU_RHYTHM

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._prepared: Worker | None = None
        self._times_s: list[float] = []
        self._last_s = 0.0

    def fit_together(self, runs: Sequence[CaseRun]) -> bool:
        return True

    def before_timing(self, run: CaseRun) -> None:
        """Read its memory again, without what a first call sets up once."""
        if run.process == 0 and not run.users_code and run.first_call_s < _LONGEST_EXTRA_CALL_S:
            run.note_peak(run.ask(Message("peak")).fields["peak_bytes"])

    def after_timing(self, run: CaseRun) -> None:
        """A CPU's power is not read."""

    def after_round(self) -> None:
        if self._times_s and perf_counter() - self._last_s < _EVERY_S:
            return
        with suppress(Failure):
            worker = self._pool.worker(CALIBRATION_KERNEL, 0)
            if worker is not self._prepared:
                worker.ask(self._pool.probe().preparing(), START_LIMIT_S)
                self._prepared = worker
            block = worker.ask(Message("time_block", dict(_BLOCK)), START_LIMIT_S)
            self._times_s.append(median(block.fields["samples_s"]))
        self._last_s = perf_counter()

    def calibration_gflops(self, reset: bool) -> float | None:
        """Its typical rate since the last reset."""
        times_s = self._times_s
        if reset:
            self._times_s = []
        if not times_s:
            return None
        # It often has two speeds, between which a median would jump.
        return round(PROBE.flops / trimmed_mean(times_s) / 1e9, 3)
