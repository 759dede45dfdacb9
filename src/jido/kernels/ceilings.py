"""Measure the CPU's ceilings, with loops that do nothing but multiply and add, or read."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from time import perf_counter

from jido import tables
from jido.analysis.cpu_limits import native_dtypes
from jido.dtypes import WHOLE_TYPES
from jido.hardware.resources import free_bytes
from jido.harness import warm
from jido.harness.disturbance import Evidence, Watch
from jido.harness.group import WorkerGroup, WorkerSpec
from jido.harness.placement import CPU
from jido.harness.process import Failure
from jido.harness.session import Session
from jido.schema.machine import Cpu, CpuCeilings, ReadRate
from jido.wire import Message

_OWNER = "ceilings"
_PASSES = 3
_PATIENCE_S = 2.0
_RECHECK_EVERY_S = 10.0
_WINDOW_S = 0.002
# For a moment a cache can take in writes without passing them on, which reads 20% too fast.
_MEMORY_WINDOW_S = 0.015
_STREAM_WINDOWS, _COMPUTE_WINDOWS = 2, 8
_LIMIT_S = 10.0
_TURN_BYTES = 1 << 10
_SMALLEST_BYTES = 16 << 10
_MOST_BYTES_PER_THREAD = 512 << 20
_LEAST_MEMORY_BYTES = 256 << 20
_CACHES_IN_MEMORY = 4  # STREAM's rule.
_ARCHITECTURES = {"arm64": "aarch64", "amd64": "x86_64"}
# With one of these flags, the dtype's fastest instructions are not those of any loop.
_FASTER_UNITS = {"fp32": ("sve", "sme"), "fp16": ("amx_fp16", "sve", "sme"), "bf16": ("amx_bf16",)}


@dataclass(frozen=True)
class Loop:
    """A row of data/cpu_loops.toml."""

    name: str
    architecture: str
    flags: Sequence[str]
    measures: str
    work: int
    assembly: str
    code: str
    streams: int = 0


@dataclass
class _Probe:
    """One loop on one working set."""

    loop: Loop
    thread_bytes: int = 0
    per_s: float = 0.0
    bursts: list[Evidence] = field(default_factory=list)
    reason: str | None = None
    """Why its rate is not the limit."""


def ensure_ceilings(session: Session, threads: int) -> None:
    """A resumed run keeps those that its earlier cases were held against."""
    result = session.result
    if result.ceilings_for(threads) is None:
        measure = partial(measure_ceilings, result.machine.cpu, threads)
        result.ceilings.append(warm.remembered(("ceilings", threads), measure))
        session.save()


class Rechecks:
    """On a shared host the first reading may have met a slow spell, so a long run takes more."""

    def __init__(self, session: Session, threads: int) -> None:
        result = session.result
        self._session, self._last_s = session, perf_counter()
        # Finished cases keep the ceilings that they were held against.
        fixed = any(case.threads == threads and case.device == "cpu" for case in result.results)
        self._ceilings = None if fixed else result.ceilings_for(threads)
        self._readings: list[CpuCeilings] = []

    def take(self, in_doubt: bool = False) -> bool:
        """Whether one was due. The ceilings are `in_doubt` once a case has exceeded them."""
        if not (self._ceilings and (in_doubt or perf_counter() - self._last_s >= _RECHECK_EVERY_S)):
            return False
        cpu, threads = self._session.result.machine.cpu, self._ceilings.threads
        self._readings.append(measure_ceilings(cpu, threads, compute_only=True))
        self._last_s = perf_counter()
        return True

    def keep_highest(self) -> None:
        if not (self._ceilings and self._readings):
            return
        best = self._ceilings
        for reading in self._readings:
            for dtype, tflops in reading.tflops.items():
                if tflops and tflops > (best.tflops.get(dtype) or 0):
                    best.tflops[dtype], best.loops[dtype] = tflops, reading.loops[dtype]
                    best.reasons.pop(dtype, None)
        warm.revise(("ceilings", best.threads), best)
        self._session.save()


def all_loops() -> list[Loop]:
    return [Loop(**row) for row in tables.load("cpu_loops")["loops"]]


def measure_ceilings(cpu: Cpu, threads: int, compute_only: bool = False) -> CpuCeilings:
    started_s = perf_counter()
    running = min(threads, cpu.affinity_cores or cpu.usable_cores)
    floats = (dtype for dtype in native_dtypes(cpu) or ["fp32"] if dtype not in WHOLE_TYPES)
    found = CpuCeilings(threads=threads, tflops=dict.fromkeys(floats))
    loops = _loops_for(cpu)
    for dtype in found.tflops:
        if unit := _faster_unit(cpu, dtype):
            found.reasons[dtype] = f"jido has no loop for {unit}"
    sizes, leaves_cache = _working_sets(cpu, running)
    if compute_only:
        sizes, loops = sizes[:1], [loop for loop in loops if not loop.streams]
    if not leaves_cache:
        found.reasons["triad"] = "too little memory is free to get well beyond the caches"
    probes = [_Probe(loop) for loop in loops if loop.measures in found.tflops]
    for measures, own in (("read", sizes), ("triad", sizes[-1:])):
        widest = next((loop for loop in loops if loop.measures == measures), None)
        probes += [_Probe(widest, size) for size in own] if widest else []
    probes = [probe for probe in probes if probe.loop.measures not in found.reasons]
    _run(probes, cpu, running, sizes[-1])
    _record(found, probes, running)
    found.duration_s = round(perf_counter() - started_s, 3)
    return found


def _loops_for(cpu: Cpu) -> list[Loop]:
    if sys.platform == "win32":
        return []  # It passes arguments in other registers.
    architecture = (cpu.architecture or "").lower()
    return [
        loop
        for loop in all_loops()
        if loop.architecture == _ARCHITECTURES.get(architecture, architecture)
        and set(loop.flags) <= set(cpu.flags)
    ]


def _faster_unit(cpu: Cpu, dtype: str) -> str | None:
    if (cpu.model or "").startswith("Apple"):
        return "Apple's matrix unit"
    return next((flag for flag in _FASTER_UNITS.get(dtype, ()) if flag in cpu.flags), None)


def _working_sets(cpu: Cpu, threads: int) -> tuple[list[int], bool]:
    """Each thread's bytes, doubling, and whether the last is main memory's.

    The sizes do not follow the caches', since a virtual machine seldom gets all that it is shown.
    """
    cached = sum(each.size_bytes * min(each.count or 1, threads) for each in cpu.caches)
    wanted = max(_CACHES_IN_MEMORY * cached, _LEAST_MEMORY_BYTES) // threads
    most = min(free_bytes() // 4 // threads, _MOST_BYTES_PER_THREAD)
    sizes = [_SMALLEST_BYTES]
    while sizes[-1] < wanted and 2 * sizes[-1] <= most:
        sizes.append(2 * sizes[-1])
    return sizes, sizes[-1] * threads >= min(_CACHES_IN_MEMORY * cached, wanted * threads)


def _run(probes: Sequence[_Probe], cpu: Cpu, threads: int, buffer_bytes: int) -> None:
    """In several passes, so that a neighbour's burst does not cover all of any probe's."""
    opening = Message("open", {"threads": threads, "buffer_bytes": buffer_bytes})
    launch = WorkerSpec(sys.executable, "ceilings", CPU, 1, opening=opening)
    with WorkerGroup[str](cpu, lambda owner, number: launch) as group:
        group.start([(_OWNER, 0)])
        watch, deadline_s = Watch(group.cpu_s), perf_counter() + _PATIENCE_S
        for _ in range(_PASSES):
            for probe in (each for each in probes if not each.reason):
                try:
                    worker = group.worker(_OWNER)
                    before = watch.read()
                    reply = worker.ask(_request(probe, buffer_bytes), _LIMIT_S)
                except Failure as failure:
                    probe.reason = f"the {probe.loop.name} loop failed: {failure.reason}"
                    continue
                probe.bursts.append(Evidence(before, watch.read(), None))
                probe.per_s = max(probe.per_s, reply.fields["turns_per_s"] * probe.loop.work)
            if perf_counter() > deadline_s:
                break  # The cores are so busy that more passes would be disturbed too.
    for probe in (each for each in probes if not each.reason):
        causes = [watch.judge(burst, threads) for burst in probe.bursts]
        if all(causes) or not probe.per_s:
            probe.reason = f"every burst was disturbed ({causes[0] or 'run_queue_wait'})"


def _request(probe: _Probe, buffer_bytes: int) -> Message:
    loop = probe.loop
    turns = probe.thread_bytes // loop.work
    fields = {
        "code": loop.code,
        "stream_bytes": turns * _TURN_BYTES,
        # One walk brings the working set into the caches, and pushes the previous one out.
        "warm_turns": max(turns, 1),
        "windows": _STREAM_WINDOWS if loop.streams else _COMPUTE_WINDOWS,
        "window_s": _MEMORY_WINDOW_S if probe.thread_bytes == buffer_bytes else _WINDOW_S,
    }
    return Message("burst", fields)


def _record(found: CpuCeilings, probes: Sequence[_Probe], threads: int) -> None:
    for name in (*found.tflops, "triad", "read"):
        own = [probe for probe in probes if probe.loop.measures == name]
        # The loop that failed may have been the fastest.
        reason = next((probe.reason for probe in own if probe.reason), None)
        if reason or not own:
            found.reasons.setdefault(name, reason or "jido has no loop for this CPU")
        elif name == "triad":
            found.triad_gbs = round(own[0].per_s / 1e9, 3)
        elif name != "read":
            # Some CPUs multiply a 16-bit type fastest by widening it.
            widened = [probe for probe in probes if probe.loop.measures == "fp32"]
            best = max(own + widened, key=lambda probe: probe.per_s)
            found.tflops[name], found.loops[name] = round(best.per_s / 1e12, 6), best.loop.name
    found.reads = [
        ReadRate(
            working_set_bytes=probe.thread_bytes * threads,
            gbs=None if probe.reason else round(probe.per_s / 1e9, 3),
        )
        for probe in probes
        if probe.loop.measures == "read"
    ]
