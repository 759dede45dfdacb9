"""Follow an NVIDIA GPU's clocks, power and tenants, from a process that may crash or hang."""

import json
import subprocess
import threading
from bisect import bisect_left, bisect_right
from collections.abc import Collection, Iterable, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from itertools import pairwise
from statistics import median

from jido.hardware.host import probe_command

# NVML's reasons for a low clock that mean trouble. Its power cap is how a busy GPU normally runs.
THERMAL_SLOWDOWN = 0x20 | 0x40
HARDWARE_SLOWDOWN = 0x8 | 0x80
POWER_CAP = 0x4

# NVML averages power and utilisation over as much as the last second.
_AVERAGED_S = 1.0
_RAMP_S = 0.25
_LEAST_ENERGY_SPAN_S = 0.75


@dataclass(frozen=True)
class GpuSample:
    at_s: float
    """On `perf_counter`'s scale."""
    pids: list[int] | None = None
    clock_mhz: float | None = None
    memory_clock_mhz: float | None = None
    power_w: float | None = None
    energy_j: float | None = None
    utilization_pct: float | None = None
    temperature_c: float | None = None
    reasons: int | None = None
    pcie_width: int | None = None
    pcie_generation: int | None = None
    xids: list[int] | None = None
    """Since the last sample. None where NVML gives no events."""


class Monitor(AbstractContextManager["Monitor"]):
    """Without a UUID, or where NVML does not answer, it has no samples."""

    def __init__(self, uuid: str | None, every_s: float = 0.02) -> None:
        self._samples: list[GpuSample] = []
        self._taken = 0
        self._process: subprocess.Popen[bytes] | None = None
        if uuid:
            self._process = subprocess.Popen(
                probe_command("nvml_probe.py", "--watch", uuid, str(every_s)),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
            )
            threading.Thread(target=self._read, daemon=True).start()

    def __exit__(self, *exception: object) -> None:
        if self._process:
            self._process.kill()
            with suppress(subprocess.TimeoutExpired):  # A hung driver does not let it die.
                self._process.wait(2.0)

    def between(self, start_s: float, end_s: float) -> list[GpuSample]:
        first = bisect_left(self._samples, start_s, key=lambda sample: sample.at_s)
        last = bisect_right(self._samples, end_s, key=lambda sample: sample.at_s)
        return self._samples[first:last]

    def take_new(self) -> list[GpuSample]:
        """Each sample is given once."""
        new = self._samples[self._taken :]
        self._taken += len(new)
        return new

    def _read(self) -> None:
        assert self._process
        assert self._process.stdout
        with self._process.stdout as lines:
            for line in lines:
                with suppress(ValueError, TypeError):
                    self._samples.append(GpuSample(**json.loads(line)))


def has_tenant(samples: Sequence[GpuSample], own_pids: Collection[int], own_running: int) -> bool:
    for pids in (sample.pids for sample in samples if sample.pids):
        others = [pid for pid in pids if pid not in own_pids]
        # In a container NVML gives the host's numbers, and then only the count can tell.
        if len(others) > (own_running if others == pids else 0):
            return True
    return False


@dataclass(frozen=True)
class Draw:
    """A GPU under a steady load."""

    utilization_pct: float | None
    power_w: float | None
    clock_mhz: float | None
    memory_clock_mhz: float | None
    temperature_c: float | None


def steady_draw(samples: Sequence[GpuSample], began_s: float) -> Draw:
    """From the samples taken during a load, less those that still show the time before it."""
    ramped = [sample for sample in samples if sample.at_s >= began_s + _RAMP_S]
    settled = [sample for sample in samples if sample.at_s >= began_s + _AVERAGED_S]
    return Draw(
        utilization_pct=_typical(sample.utilization_pct for sample in settled),
        power_w=_power_from_energy(ramped) or _typical(sample.power_w for sample in settled),
        clock_mhz=_typical(sample.clock_mhz for sample in ramped),
        memory_clock_mhz=_typical(sample.memory_clock_mhz for sample in ramped),
        temperature_c=_typical(sample.temperature_c for sample in settled),
    )


def _typical(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return median(known) if len(known) >= 3 else None


def _power_from_energy(samples: Sequence[GpuSample]) -> float | None:
    """The counter moves in steps of up to 0.1 s, so only the moments when it moved are used."""
    steps = [
        (now.at_s, now.energy_j)
        for then, now in pairwise(samples)
        if now.energy_j and then.energy_j and now.energy_j > then.energy_j
    ]
    if not steps or steps[-1][0] - steps[0][0] < _LEAST_ENERGY_SPAN_S:
        return None
    return (steps[-1][1] - steps[0][1]) / (steps[-1][0] - steps[0][0])
