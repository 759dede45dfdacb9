"""The job of `jido tune`: search, confirm the best afresh, and say what was found."""

import math
from collections.abc import Iterator, Sequence

from jido.analysis.derive.tuning import candidate_of
from jido.errors import UsageError
from jido.harness.group import WorkerGroup
from jido.harness.placement import Placement
from jido.harness.session import Session
from jido.models.engine import ModelEngine
from jido.models.forward import Forward
from jido.models.inputs import OwnInputs
from jido.models.measurer import require_a_measurement, scheduler_for
from jido.models.options import DEFAULT_MAX_ERROR
from jido.models.original import Original
from jido.models.sources import Source
from jido.models.tuning.prober import EngineProber
from jido.models.tuning.search import SetupSearch
from jido.models.tuning.space import Family, Setup, space_of
from jido.schema.machine import Scan
from jido.schema.record import Notice
from jido.schema.result import Case, Result
from jido.schema.tuning import Candidate, Tuning
from jido.wording import some

_CONFIRMING_S = 30.0
_MOST_CONFIRMATIONS = 4
_MARGIN = 1.15
"""A p99 moves by about this much from one process to the next."""
_PRICE_OF_MARGIN = 0.9
_USUAL_S = 150.0


def check_tunable(sources: Sequence[Source], placements: Sequence[Placement]) -> None:
    if len(sources) > 1 or len(placements) > 1:
        raise UsageError("jido tune takes one model and one device at a time.")
    if sources[0].is_causal:
        raise UsageError(
            f"{sources[0].facts.name} generates text, and jido tune searches for one forward pass. "
            "Measure it with jido model, then ask jido recommend --model."
        )


class TuneJob:
    def __init__(
        self,
        result: Result,
        original: Original,
        placement: Placement,
        found: Scan,
        own: OwnInputs | None,
    ) -> None:
        assert result.settings.model
        assert result.settings.model.tune
        self.result, self.original, self._own = result, original, own
        self.space = space_of(original, placement, result.settings, found)
        self.chosen: Forward | None = None
        self._limits, self._placement = result.settings.model.tune, placement
        self._confirmed: dict[Setup, Case] = {}

    def engine(self, family: Family) -> ModelEngine:
        settings, cpu = self.result.settings, self.result.machine.cpu
        source = self.original.source
        return ModelEngine(source, family.who, family.dtype, settings, cpu, own_inputs=self._own)

    def require_a_measurement(self) -> None:
        require_a_measurement(self.result.results)

    def measure(self, session: Session) -> None:
        """A resumed search begins again. Its exports are kept, and they are the slow part."""
        settings, cpu = self.result.settings, self.result.machine.cpu
        assert settings.model
        budget_s = settings.budget_s or math.inf
        confirming_s = min(_CONFIRMING_S, budget_s / 3)

        def left_s() -> float:
            return budget_s - confirming_s - session.elapsed_s

        session.announce("loading", lambda: max(min(budget_s, _USUAL_S) - session.elapsed_s, 10))
        workers = WorkerGroup[ModelEngine](cpu, ModelEngine.launch, session.tick)
        with workers, scheduler_for(self._placement, workers, self.original, session) as scheduler:
            try:
                prober = EngineProber(
                    session, workers, scheduler, self.original, self.space, self.engine, left_s
                )
                search = SetupSearch(
                    self.space,
                    prober,
                    self._limits.max_p99_s,
                    math.inf if settings.model.batch else confirming_s,
                    left_s,
                    bool(self._placement.device),
                )
                search.run(compiling_is_optional=not settings.mode)
                self._conclude(session, search, prober)
            finally:
                self.original.close()

    def _conclude(self, session: Session, search: SetupSearch, prober: EngineProber) -> None:
        choice = self._confirm(search, prober)
        session.add(list(prober.cases.values()), replacing=0)
        self.chosen = prober.forwards[choice] if choice else None
        candidates = {
            setup: self._candidate(setup, case, prober)
            for setup, case in prober.cases.items()
            if case.timing
        }
        limit = self._limits.max_error
        self.result.tuning = Tuning(
            model=self.original.source.facts.name,
            max_p99_s=self._limits.max_p99_s,
            max_error=DEFAULT_MAX_ERROR if limit is None else limit,
            choice=candidates[choice] if choice else None,
            candidates=list(candidates.values()),
            notices=list(self._notices(search.cut_short or prober.cut_short, prober, choice)),
        )

    def _confirm(self, search: SetupSearch, prober: EngineProber) -> Setup | None:
        """Each failure shows how long the tail is, which the next one is then chosen for."""
        baseline = next((setup for setup, case in prober.cases.items() if case.timing), None)
        limit_s, in_turns = self._limits.max_p99_s, dict[Setup, Case]()
        order, barely = search.ranked(), None
        while len(self._confirmed) < _MOST_CONFIRMATIONS:
            order = [each for each in order if each not in self._confirmed]
            if barely:
                least = _PRICE_OF_MARGIN * search.scores[barely].rate
                order = [each for each in order if search.scores[each].rate >= least]
            elif not order:  # The quickest to answer is the last hope.
                hopes = (each for each in search.ranked(1.0) if each not in self._confirmed)
                order = sorted(hopes, key=lambda each: search.scores[each].call_s)
            if not order:
                break
            setup = order[0]
            self._confirmed[setup] = case = prober.confirm(setup, baseline)
            if not (case.timing and prober.is_exact_enough(case)):
                continue
            p99_s = case.timing.p99_s
            if not limit_s or p99_s * _MARGIN <= limit_s:
                return setup
            if not barely and p99_s <= limit_s:
                barely, in_turns = setup, {x: prober.cases[x] for x in (setup, baseline) if x}
            tail = p99_s / search.scores[setup].call_s
            order = search.ranked(tail * _MARGIN) or ([] if barely else search.ranked(tail))
        # Later tries timed the baseline again. The gain needs its timing from beside the choice.
        prober.cases.update(in_turns)
        return barely

    def _candidate(self, setup: Setup, case: Case, prober: EngineProber) -> Candidate:
        """With what only the search knows of it. Its standing is settled when it is saved."""
        candidate = candidate_of(case)
        candidate.mode, candidate.threads = setup.family.who.backend_mode, setup.threads
        candidate.confirmed = self._confirmed.get(setup) is case
        if prober.is_exact_enough(case):
            candidate.standing = "not_chosen"
        return candidate

    def _notices(
        self, cut_short: bool, prober: EngineProber, choice: Setup | None
    ) -> Iterator[Notice]:
        if cut_short:
            message = "The budget ran out before the search did, so a better setup may exist."
            yield Notice(code="budget", message=message)
        if left_out := [each.who.label for each in self.space.uncalibrated]:
            message = (
                f"int8 was not tried on {some(left_out)}, where its ranges come from real samples. "
                "Give some with --inputs."
            )
            yield Notice(code="needs_inputs", message=message)
        case, limit_s = prober.cases[choice] if choice else None, self._limits.max_p99_s
        if case and case.timing and limit_s and case.timing.p99_s * _MARGIN > limit_s:
            message = "Its p99 is close to the limit, and may pass it on another day."
            yield Notice(code="thin_margin", message=message)
        if not any(case.samples_per_call for case in prober.cases.values()):
            message = "Its inputs have no known batch axis, so a whole call counts as one sample."
            yield Notice(code="no_batch", message=message)
        if self.original.described.get("generates"):
            message = (
                "A call is the encoder and the decoder's first step. Later steps are left out."
            )
            yield Notice(code="first_step", message=message)
        yield from case.warnings if case else ()
