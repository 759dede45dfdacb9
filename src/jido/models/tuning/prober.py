"""Load, check and time the setups of a search. Each keeps the cases of its latest timing."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from statistics import fmean, median
from typing import Any

from jido.analysis.disqualification import is_unchecked
from jido.analysis.grouping import grouped
from jido.harness.cases import Observed
from jido.harness.group import WorkerGroup
from jido.harness.sampler import Rhythm, Sampler
from jido.harness.scheduler import Scheduler
from jido.harness.session import Session
from jido.models.engine import Absent, ModelEngine
from jido.models.forward import Forward
from jido.models.language import Generation, Likeliest
from jido.models.measurer import load
from jido.models.original import Original
from jido.models.plan import ModelSet
from jido.models.tuning.search import Probed
from jido.models.tuning.space import Family, Setup, Space
from jido.schema.result import Case
from jido.schema.tuning import CONFIRMING_CALLS, CONFIRMING_PASSES

# Each sample is one call, since their tail is what the limit is about.
_RHYTHM = Rhythm(0.06, (0.005, 0.025), 100, batches_calls=False)
_BASELINE_S, _LEAST_BASELINE_CALLS, _LEAST_BASELINE_PASSES = 4.0, 12, 3
_LEAST_CONFIRMING_S = 3.0
_MOST_CONFIRMING_CALLS = 5000

Variant = Forward | Generation


class EngineProber:
    def __init__(
        self,
        session: Session,
        workers: WorkerGroup[ModelEngine],
        scheduler: Scheduler,
        original: Original | None,
        space: Space,
        template: Callable[[Family], ModelEngine],
        is_exact_enough: Callable[[Case], bool],
        left_s: Callable[[], float] = lambda: math.inf,
    ) -> None:
        """A text generator has no `original`."""
        self.cases: dict[Setup, Case] = {}
        """Of a call, or of a text generator's later tokens."""
        self.prompts: dict[Setup, Case] = {}
        """Of a text generator's first token."""
        self.variants: dict[Setup, Variant] = {}
        self.cut_short, self._scheduler, self._is_exact_enough = False, scheduler, is_exact_enough
        self._session, self._workers, self._original = session, workers, original
        self._space, self._template, self._left_s = space, template, left_s
        self._checked: dict[Family, Observed] = {}
        self._samplers: dict[Setup, Sampler | None] = {}
        self._likeliest: Likeliest = {}
        self._hosts: dict[object, ModelEngine] = {}
        hosts = dict.fromkeys(map(self._host, space))
        self._in_turns = bool(ModelSet(list(hosts), []).copies_that_fit())

    def _engine(self, setup: Setup) -> ModelEngine:
        return replace(self._template(setup.family), asked_threads=setup.threads)

    def _host(self, setup: Setup) -> ModelEngine:
        """One worker holds all the modes of an engine, and all that it can change once loaded."""
        family = setup.family
        fixed = () if self._original else (family.dtype, setup.threads)
        if (key := (family.engine, *fixed)) not in self._hosts:
            engine = self._engine(setup) if fixed else self._template(family)
            self._hosts[key] = replace(engine, shared=True)
        return self._hosts[key]

    def probe(self, setups: Sequence[Setup], rounds: int) -> Mapping[Setup, Probed]:
        # Where engines cannot take turns, one is not loaded again only to set the pace.
        last = self._host(setups[-1])
        timed = (
            x for x in setups if self._in_turns or x not in self.cases or self._host(x) is last
        )
        plan = {"iterations": None, "allowance_s": 0.0, "least_rounds": rounds}
        self._time(dict.fromkeys(timed, plan))
        return {
            setup: self._probed(setup, [each.samples_s for each in timing.rounds])
            for setup in setups
            if (case := self.cases.get(setup)) and (timing := case.timing)
        }

    def _probed(self, setup: Setup, rounds_s: Sequence[Sequence[float]]) -> Probed:
        unchecked = is_unchecked(self.cases[setup])
        if not setup.family.padding:
            first_token_s = self.first_token_s(setup)[0]
            return Probed(list(map(median, rounds_s)), first_token_s, unchecked=unchecked)
        tail = median(max(each) / fmean(each) for each in rounds_s)
        return Probed(list(map(fmean, rounds_s)), tail=tail, unchecked=unchecked)

    def first_token_s(self, setup: Setup) -> tuple[float, float]:
        """Its median and its p99, or zeros for a forward pass."""
        timing = self.prompts[setup].timing if setup in self.prompts else None
        return (timing.median_s, timing.p99_s) if timing else (0.0, 0.0)

    def check(self, setup: Setup) -> bool:
        if self._original:  # A text generator has had its whole check.
            self._session.announce(f"checking {setup.family.name}")
            forward = self._ready(setup, afresh=False, needed=True)
            assert isinstance(forward, Forward)
            if not forward.found.failure:
                with forward.found.failing_alone():
                    forward.check()
            self._checked[setup.family] = forward.found
            self._record(setup)
        return self._is_exact_enough(self.cases[setup])

    def keep_only(self, setups: Iterable[Setup]) -> None:
        for setup in self.variants.keys() - set(setups):
            self.variants[setup].release()

    def confirm(self, setup: Setup, baseline: Setup | None) -> Case:
        """In a new process, on all the samples, in turns with the baseline."""
        plans: dict[Setup, dict[str, Any]] = {}
        least, for_baseline = CONFIRMING_CALLS, _LEAST_BASELINE_CALLS
        if not self._original:
            least, for_baseline = CONFIRMING_PASSES, _LEAST_BASELINE_PASSES
        if baseline and baseline != setup:
            calls = min(_BASELINE_S / self.variants[baseline].per_call_s, least)
            plans[baseline] = {"iterations": max(round(calls), for_baseline)}
        self.keep_only(plans)
        call_s = self.variants[setup].per_call_s
        calls = min(_LEAST_CONFIRMING_S / call_s * setup.streams, _MOST_CONFIRMING_CALLS)
        asked = self._template(setup.family).options.repeats or 0
        plans[setup] = {"iterations": math.ceil(max(calls, least, asked) / setup.streams)}
        self._time(plans, setup)
        self.variants[setup].workers = ()
        self._workers.stop(self.variants[setup].engine)
        return self.cases[setup]

    def _time(self, plans: Mapping[Setup, Mapping[str, Any]], afresh: Setup | None = None) -> None:
        rhythm = {"rhythm": _RHYTHM} if self._original else {}
        groups = grouped(plans, lambda x: self._in_turns or x == afresh or self._host(x))
        for group in groups.values():
            ready = {x: y for x in group if (y := self._ready(x, x == afresh, bool(afresh)))}
            # A setup that failed may have ended the worker that it shared with earlier ones.
            for setup in [x for x, each in ready.items() if not each.found.failure and x != afresh]:
                ready[setup] = self._ready(setup, afresh=False, needed=True) or ready[setup]
            self._session.announce("confirming" if afresh else f"timing {len(ready)} setups")
            for setup, variant in ready.items():
                if not variant.found.failure:
                    variant.found.sampler = variant.sampler(**rhythm, **plans[setup])
            cores = max((each.threads * each.streams for each in ready), default=1)
            self._scheduler.time([each.found for each in ready.values()], cores, 0.0)
            for setup, variant in ready.items():
                self._samplers[setup], variant.found.sampler = variant.found.sampler, None
                self._record(setup)
        self.save()

    def save(self) -> None:
        """The plainest setup comes first, since it is the baseline."""
        self.cases = {setup: self.cases[setup] for setup in self._space if setup in self.cases}
        both = (each.get(setup) for setup in self.cases for each in (self.prompts, self.cases))
        self._session.add(list(filter(None, both)), replacing=0)
        self._session.save()

    def _variant(self, setup: Setup) -> Variant:
        engine, point = self._engine(setup), self._space.points[setup.batch]
        if self._original:
            return Forward(
                self._original, engine, point, Observed(), setup.streams, setup.family.padding
            )
        return Generation(engine, point, Observed(), None, self._likeliest, self._workers.count_s)

    def _ready(self, setup: Setup, afresh: bool, needed: bool) -> Variant | None:
        known, family = self.variants.get(setup), setup.family
        if known and not afresh and known.workers and known.workers[0].alive:
            return known
        if not (known or needed) and self.variants and self._left_s() <= 0:
            self.cut_short = True
            return None
        variant = self.variants[setup] = self._variant(setup)
        host, found = variant.engine if afresh else self._host(setup), variant.found
        self._session.announce(f"{family.name}, batch {setup.batch}")
        with found.failing_alone():
            variant.make_file()
            if not (self._in_turns or host in self._workers.running):
                self._workers.stop()
            variant.bind(load(self._session, self._workers, host, found, 1), whole=afresh)
            if (checked := self._checked.get(family)) and not afresh:  # All the samples say more.
                found.judgement, found.quality = checked.judgement, checked.quality
                found.notices = list(checked.notices)
        if self._original:
            self._original.forget_answers([variant.point, next(iter(self._space.points.values()))])
        return variant

    def _record(self, setup: Setup) -> None:
        variant, sampler = self.variants[setup], self._samplers.get(setup)
        found = replace(variant.found, notices=list(variant.found.notices))
        if isinstance(found.failure, Absent) and setup.family.who.env:
            return
        if variant.engine not in self._workers.facts:  # Its process holds others too.
            found.peak_bytes = found.compile_s = None
        found.sampler = sampler and sampler.snapshot()
        # Other probes had other rounds, so a ratio to them cannot be taken round by round.
        facts = {"method": "wall_clock", "interleaved": False}
        machine = self._session.result.machine
        *prompt, case = replace(variant, found=found).cases(found.end_rounds(), machine, **facts)
        self.cases[setup] = case
        if prompt:
            self.prompts[setup] = prompt[0]
