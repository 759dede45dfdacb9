"""Follow an NVIDIA GPU's clocks, power and tenants, from a process that may crash or hang."""

import json
import subprocess
import threading
from bisect import bisect_left, bisect_right
from collections.abc import Collection, Iterable, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean, median

from jido.hardware.host import probe_command

# NVML's reasons for a low clock that mean trouble. Its power cap is how a busy GPU normally runs.
THERMAL_SLOWDOWN = 0x20 | 0x40
HARDWARE_SLOWDOWN = 0x8 | 0x80
POWER_CAP = 0x4

RAMP_S = 0.25
"""After a load has begun, until an H100's clock and utilisation show it."""
_ENERGY_RAMP_S = 0.1
_LEAST_ENERGY_SPAN_S = 0.15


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
    """Of a load that went on until the last sample. Earlier ones show how the counter moves."""
    settled = [sample for sample in samples if sample.at_s >= began_s + RAMP_S]
    return Draw(
        utilization_pct=typical(sample.utilization_pct for sample in settled),
        power_w=_power_from_energy(samples, began_s + _ENERGY_RAMP_S),
        clock_mhz=typical(sample.clock_mhz for sample in settled),
        memory_clock_mhz=typical(sample.memory_clock_mhz for sample in settled),
        temperature_c=typical(sample.temperature_c for sample in settled),
    )


def typical(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return median(known) if len(known) >= 3 else None


def _power_from_energy(samples: Sequence[GpuSample], since_s: float) -> float | None:
    """NVML's own reading of power takes a second to rise.

    The counter may move only every 0.1 s, and each move is seen up to a sample late. So the time
    between two moves is taken as a whole number of the counter's periods.
    """
    moves = [
        (now.at_s, now.energy_j)
        for then, now in pairwise(samples)
        if now.energy_j and then.energy_j and now.energy_j > then.energy_j
    ]
    loaded = [move for move in moves if move[0] >= since_s]
    if not loaded or (span_s := loaded[-1][0] - loaded[0][0]) < _LEAST_ENERGY_SPAN_S:
        return None
    if len(moves) < len(samples) / 2:
        gaps_s = [later[0] - move[0] for move, later in pairwise(moves)]
        usual_s = median(gaps_s)
        period_s = fmean(gap for gap in gaps_s if gap < 1.5 * usual_s)
        span_s = max(round(span_s / period_s), 1) * period_s
    return (loaded[-1][1] - loaded[0][1]) / span_s
