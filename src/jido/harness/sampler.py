"""One case's series of timed blocks: how large each is, which are kept, when it has had enough."""

import math
from collections import Counter
from collections.abc import Callable
from copy import copy
from dataclasses import dataclass, field
from statistics import fmean, median
from typing import Any

from jido.analysis.stats import summarize
from jido.harness.disturbance import DEVICE_CAUSES, Evidence, contended
from jido.schema.record import Notice
from jido.schema.result import Round, Timing
from jido.timing.blocks import Block, calls_per_sample

MIN_ROUNDS = 4
MAX_ROUNDS = 128
_FIXED_ROUNDS = 12
_MOST_SHARES = 2
_SETTLE_CALLS = 100
_UNSETTLED_CALL_S = 0.02


@dataclass(frozen=True)
class Rhythm:
    block_s: float
    settle_range_s: tuple[float, float]
    most_samples: int
    batches_calls: bool


# After a pause, threads and caches take about 6 ms to come within 1% of full speed.
CPU_RHYTHM = Rhythm(0.022, (0.002, 0.005), 60, batches_calls=True)
# A GPU's clock takes longer to follow its load. 25 ms is also `triton.testing.do_bench`'s warm-up.
DEVICE_RHYTHM = Rhythm(0.025, (0.025, 0.025), 30, batches_calls=False)
# Rested calls keep a GPU's clock where it is, and each takes six times its length with the rests
# and the second series.
RESTED_RHYTHM = Rhythm(0.005, (0.002, 0.002), 30, batches_calls=False)

TimeBlock = Callable[[int, int, int, float], Block | None]
"""From process, samples, calls per sample and settling time; None once the case has failed."""


@dataclass
class Sampler:
    time_block: TimeBlock
    per_call_s: float
    processes: int
    limit_s: float
    """The most that its blocks may take, disturbed or not."""
    iterations: int | None = None
    allowance_s: float = 0.0
    """Its share of the task's time, counted in clean blocks."""
    rhythm: Rhythm = CPU_RHYTHM
    least_rounds: int = MIN_ROUNDS
    ignores_host: bool = False
    """Its samples are kernel times, which a busy host does not change."""
    cycle: int = 1
    """Its calls differ, and repeat after this many. Each block is whole cycles, so they compare."""
    failed: bool = False
    rounds: list[Round] = field(default_factory=list)
    clock_samples_s: list[list[float]] = field(default_factory=list)
    """For each round, where `rounds` holds the times by a device's own clock."""
    token_samples_s: list[list[float]] = field(default_factory=list)
    """For each round, where `rounds` holds the times of a language model's prompt."""
    evidence: list[Evidence] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._fixed_rounds = min(self.iterations or 0, _FIXED_ROUNDS)
        if self.iterations and self.cycle > 1:  # Only a long cycle has room for the rare calls.
            self.cycle = max(self.cycle, math.ceil(self.iterations / MIN_ROUNDS))
            self._fixed_rounds = max(math.ceil(self.iterations / self.cycle), 2)  # For an interval.
        batched = self.rhythm.batches_calls and not self.iterations and self.cycle == 1
        self.calls = calls_per_sample(self.per_call_s) if batched else 1
        self._process: int | None = None
        self._share, self._pass_began = 1.0, 0
        self._disturbances: dict[int, str | None] = {}

    def begin_pass(self, process: int, share: float) -> None:
        """From now on its rounds are that process's, up to this share of every limit."""
        self._process, self._share = process, share
        self._pass_began = len(self.rounds)

    @property
    def this_pass(self) -> list[Round]:
        return [entry for entry in self.rounds[self._pass_began :] if not entry.dropped_reason]

    @property
    def clean(self) -> list[Round]:
        return [entry for entry in self.rounds if entry.dropped_reason is None]

    def spent_s(self, clean_only: bool = False) -> float:
        return sum(
            seen.after.at_s - seen.before.at_s
            for entry, seen in zip(self.rounds, self.evidence, strict=True)
            if not (clean_only and entry.dropped_reason)
        )

    def overdraft_s(self, patient: bool) -> float:
        """What it has taken from the other samplers. Their share is safe from a very slow one."""
        allowance_s = self._share * self.allowance_s
        return min(self.spent_s(patient), _MOST_SHARES * allowance_s) - allowance_s

    def needs_more(self, patient: bool) -> bool:
        """While `patient`, disturbed blocks do not count, and so are measured again."""
        if self.failed:
            return False
        if self.iterations:
            return len(self.rounds) < math.ceil(self._share * self._fixed_rounds)
        return self.has_time and self._count(patient) < math.ceil(self._share * self.least_rounds)

    def can_use_more(self, patient: bool) -> bool:
        if self.failed or self.iterations or not self.has_time:
            return False
        # A slow one may take from the others' shares: a ratio needs rounds that both were in.
        within = self.spent_s(patient) < _MOST_SHARES * self._share * self.allowance_s
        return within and self._count(patient) < self._share * MAX_ROUNDS

    @property
    def has_time(self) -> bool:
        return not self.rounds or self.spent_s() + self.per_call_s * self.cycle <= self.limit_s

    def _count(self, patient: bool) -> int:
        return len(self.clean if patient else self.rounds)

    def take(self, number: int) -> Block | None:
        process = number % self.processes if self._process is None else self._process
        block = self.time_block(process, self._samples(), self.calls, self._settle_s())
        if block is None:
            self.failed = True
            return None
        samples = _rounded(block.samples_s)
        if block.clock_samples_s:
            self.clock_samples_s.append(_rounded(block.clock_samples_s))
        if block.token_samples_s:
            self.token_samples_s.append(_rounded(block.token_samples_s))
        self.rounds.append(Round(round=number, process=process, samples_s=samples))
        usual = fmean if self.cycle > 1 else median
        self.per_call_s = min(self.per_call_s, usual(block.clock_samples_s or samples))
        return block

    def _samples(self) -> int:
        if self.cycle > 1:
            fitting = min(self.rhythm.block_s / self.per_call_s, self.rhythm.most_samples)
            return self.cycle * (1 if self.iterations else max(round(fitting / self.cycle), 1))
        if self.iterations:
            rounds = self._fixed_rounds
            return self.iterations // rounds + (len(self.rounds) < self.iterations % rounds)
        fitting = math.ceil(self.rhythm.block_s / (self.per_call_s * self.calls))
        # Settling takes a whole call at the least, which one sample would not repay.
        return min(max(fitting, 2 if self._settle_s() else 1), self.rhythm.most_samples)

    def _settle_s(self) -> float:
        if self.per_call_s > _UNSETTLED_CALL_S:
            return 0.0  # A cold start is lost in so long a call.
        least, most = self.rhythm.settle_range_s
        return min(max(_SETTLE_CALLS * self.per_call_s, least), most)

    def note(self, entry: Round, disturbance: str | None) -> None:
        self._disturbances[entry.round] = disturbance
        matters = disturbance in DEVICE_CAUSES or not self.ignores_host
        entry.dropped_reason = disturbance if matters else None

    def close(self) -> Notice | None:
        """Settle which rounds count. With too few clean ones all count, under a warning."""
        reasons = Counter(entry.dropped_reason for entry in self.rounds if entry.dropped_reason)
        total, clean = len(self.rounds), len(self.clean)
        too_few = clean < min(MIN_ROUNDS, total) or clean < total / 10
        if self.iterations:
            too_few = clean < total * 0.75
        if too_few or self.iterations:
            for entry in self.rounds:
                entry.dropped_reason = None
        if not too_few:
            return None
        what = f"{total - clean} of {total} rounds were"
        return contended(what, reasons.most_common(1)[0][0])

    def snapshot(self) -> "Sampler":
        """A copy to close, while this one goes on."""
        other = copy(self)
        other.rounds = [entry.model_copy() for entry in self.rounds]
        return other

    def of_call_times(self) -> "Sampler":
        """A copy to close, whose samples are those of the host's clock."""
        other = self.snapshot()
        for entry, samples_s in zip(other.rounds, self.clock_samples_s, strict=True):
            entry.samples_s, entry.dropped_reason = samples_s, self._disturbances.get(entry.round)
        return other

    def timing(self, series: list[list[float]] | None = None, **facts: Any) -> Timing:
        """Of its own samples, or of another series that was taken in the same rounds."""
        rounds = self.rounds
        if series is not None:
            pairs = zip(rounds, series, strict=True)
            rounds = [each.model_copy(update={"samples_s": samples}) for each, samples in pairs]
        if self.evidence:
            span_s = self.evidence[-1].after.at_s - self.evidence[0].before.at_s
            facts["span_s"] = round(span_s, 3) or None
        return summarize(rounds, calls_per_sample=self.calls, **facts)


def _rounded(samples_s: list[float]) -> list[float]:
    """Five digits are beyond any clock's meaning here, and halve the file."""
    return [float(f"{sample:.5g}") for sample in samples_s]
