"""Load, check and time the setups of a search. Each keeps the case of its latest timing."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from statistics import median
from typing import Any

from jido.harness.cases import Observed, build_case
from jido.harness.group import WorkerGroup
from jido.harness.sampler import Rhythm
from jido.harness.scheduler import Scheduler
from jido.harness.session import Session
from jido.models.engine import Absent, ModelEngine
from jido.models.forward import Forward
from jido.models.measurer import load
from jido.models.options import DEFAULT_MAX_ERROR
from jido.models.original import Original
from jido.models.plan import ModelSet
from jido.models.tuning.search import Probed
from jido.models.tuning.space import Family, Setup, Space
from jido.schema.result import Case
from jido.schema.tuning import CONFIRMING_CALLS

# Each sample is one call, since their tail is what the limit is about.
_RHYTHM = Rhythm(0.06, (0.005, 0.025), 100, batches_calls=False)
_BASELINE_S, _LEAST_BASELINE_CALLS = 4.0, 12
_LEAST_CONFIRMING_S = 3.0
_MOST_CONFIRMING_CALLS = 5000


class EngineProber:
    def __init__(
        self,
        session: Session,
        workers: WorkerGroup[ModelEngine],
        scheduler: Scheduler,
        original: Original,
        space: Space,
        template: Callable[[Family], ModelEngine],
        left_s: Callable[[], float] = lambda: math.inf,
    ) -> None:
        self.cases: dict[Setup, Case] = {}
        self.forwards: dict[Setup, Forward] = {}
        self.cut_short, self._scheduler = False, scheduler
        self._session, self._workers, self._original = session, workers, original
        self._space, self._template, self._left_s = space, template, left_s
        self._hosts = {x.who: replace(template(x), shared=True) for x in space.families}
        self._checked: dict[Family, Observed] = {}
        self._in_turns = bool(ModelSet(list(self._hosts.values()), []).copies_that_fit())

    def is_exact_enough(self, case: Case) -> bool:
        """Where no error can be measured, only the model's own dtype passes, and no set limit."""
        model = self._session.result.settings.model
        assert model
        assert model.tune
        limit = model.tune.max_error
        if case.error is None or case.error.relative is None:
            return limit is None and case.dtype == self._original.described["dtype"]
        return case.error.relative <= (DEFAULT_MAX_ERROR if limit is None else limit)

    def probe(self, setups: Sequence[Setup], rounds: int) -> Mapping[Setup, Probed]:
        plan = {"iterations": None, "allowance_s": 0.0, "least_rounds": rounds}
        self._time(dict.fromkeys(setups, plan))
        return {
            setup: Probed([median(x.samples_s) for x in timing.rounds], self.is_exact_enough(case))
            for setup in setups
            if (case := self.cases.get(setup)) and (timing := case.timing)
        }

    def keep_only(self, setups: Iterable[Setup]) -> None:
        kept = set(setups)
        for setup in self.forwards.keys() - kept:
            self.forwards[setup].release()

    def confirm(self, setup: Setup, baseline: Setup | None) -> Case:
        """In a new process, on all the samples, in turns with the baseline."""
        plans: dict[Setup, dict[str, Any]] = {}
        if baseline and baseline != setup:
            calls = min(_BASELINE_S / self.forwards[baseline].per_call_s, CONFIRMING_CALLS)
            plans[baseline] = {"iterations": max(round(calls), _LEAST_BASELINE_CALLS)}
        self.keep_only(plans)
        call_s = self.forwards[setup].per_call_s
        calls = min(_LEAST_CONFIRMING_S / call_s * setup.streams, _MOST_CONFIRMING_CALLS)
        asked = self._template(setup.family).options.repeats or 0
        plans[setup] = {
            "iterations": math.ceil(max(calls, CONFIRMING_CALLS, asked) / setup.streams)
        }
        self._time(plans, setup)
        self.forwards[setup].workers = ()
        self._workers.stop(self.forwards[setup].engine)
        return self.cases[setup]

    def _time(self, plans: Mapping[Setup, Mapping[str, Any]], afresh: Setup | None = None) -> None:
        for group in [list(plans)] if self._in_turns else [[each] for each in plans]:
            ready = {x: forward for x in group if (forward := self._ready(x, x == afresh, afresh))}
            self._session.announce("confirming" if afresh else f"timing {len(ready)} setups")
            for setup, forward in ready.items():
                if not forward.found.failure:
                    forward.found.sampler = forward.sampler(rhythm=_RHYTHM, **plans[setup])
            cores = max((each.threads * each.streams for each in ready), default=1)
            self._scheduler.time([each.found for each in ready.values()], cores, 0.0)
            for setup, forward in ready.items():
                self._record(setup, forward)
            if not self._in_turns:
                self._workers.stop()
        self._session.add(list(self.cases.values()), replacing=0)
        self._session.save()

    def _ready(self, setup: Setup, afresh: bool, confirmed: Setup | None) -> Forward | None:
        known, family = self.forwards.get(setup), setup.family
        if known and not afresh and known.workers and known.workers[0].alive:
            return known
        if not (known or confirmed) and self.forwards and self._left_s() <= 0:
            self.cut_short = True
            return None
        engine = replace(self._template(family), asked_threads=setup.threads)
        found, point = Observed(), self._space.points[setup.batch]
        forward = self.forwards[setup] = Forward(
            self._original, engine, point, found, setup.streams
        )
        self._session.announce(f"{family.who.label} {family.dtype}, batch {setup.batch}")
        with found.failing_alone():
            forward.make_file()
            host, first = engine if afresh else self._hosts[family.who], self._checked.get(family)
            workers = load(self._session, self._workers, host, found, 1)
            forward.bind(workers, whole=afresh or first is None)
            if first and not afresh:  # One batch has been checked. All the samples say more.
                found.judgement, found.quality = first.judgement, first.quality
                found.notices = list(first.notices)
            self._checked.setdefault(family, replace(found, notices=list(found.notices)))
            if not afresh:
                found.peak_bytes = found.compile_s = None  # Its process holds others too.
        self._original.forget_answers([point, next(iter(self._space.points.values()))])
        return forward

    def _record(self, setup: Setup, forward: Forward) -> None:
        found = replace(forward.found, notices=list(forward.found.notices))
        forward.found.sampler = None
        if isinstance(found.failure, Absent) and setup.family.who.env:
            return
        sampler = found.end_rounds()
        # Other probes had other rounds, so a ratio to them cannot be taken round by round.
        timing = sampler.timing(method="wall_clock", interleaved=False) if sampler else None
        case = build_case(forward.named_case(), found, self._session.result.machine, timing)
        self.cases[setup] = case
