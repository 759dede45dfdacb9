"""The job of `jido tune`: search, confirm the best afresh, and say what was found."""

import math
from collections.abc import Iterator, Sequence

from jido.analysis.derive.tuning import LEAST_PREDICTIONS, candidate_of, inexactness, set_limits
from jido.analysis.disqualification import is_unchecked
from jido.errors import UsageError
from jido.harness.group import WorkerGroup
from jido.harness.placement import Placement
from jido.harness.session import Session
from jido.models import language
from jido.models.engine import ModelEngine
from jido.models.inputs import OwnInputs
from jido.models.measurer import require_a_measurement, scheduler_for
from jido.models.original import Original
from jido.models.sources import Source
from jido.models.tuning.prober import EngineProber, Variant
from jido.models.tuning.search import Limits, SetupSearch
from jido.models.tuning.space import Family, Setup, space_of
from jido.schema.machine import Scan
from jido.schema.model import ModelSettings
from jido.schema.record import Notice
from jido.schema.result import Case, Result
from jido.schema.tuning import DEFAULT_MAX_ERROR, DEFAULT_MIN_AGREEMENT, Candidate, Tuning
from jido.wording import some

_CONFIRMING_S = 30.0
_MOST_CONFIRMATIONS = 4
_MARGIN = 1.15
"""A p99 moves by about this much from one process to the next."""
_PRICE_OF_MARGIN = 0.9
_USUAL_S = 150.0


def check_tunable(
    sources: Sequence[Source], placements: Sequence[Placement], model: ModelSettings
) -> None:
    if len(sources) > 1 or len(placements) > 1:
        raise UsageError("jido tune takes one model and one device at a time.")
    asked, name = model.tune, sources[0].facts.name
    assert asked
    if not sources[0].is_causal or model.train:
        if asked.max_ttft_s or asked.max_tpot_s or model.new_tokens:
            raise UsageError(
                "--max-ttft, --max-tpot and --new-tokens are for tuning how a causal model "
                "generates text. Limit a call's time with --max-p99."
            )
    elif asked.max_p99_s:
        raise UsageError(f"{name} generates text, so its limits are --max-ttft and --max-tpot.")
    elif set(asked.streams) - {1} or asked.min_agreement is not None:
        raise UsageError(f"{name} generates text. Leave out --streams and --min-agreement.")


class TuneJob:
    def __init__(
        self,
        result: Result,
        source: Source,
        original: Original | None,
        placement: Placement,
        found: Scan,
        own: OwnInputs | None,
    ) -> None:
        """A text generator has no `original`."""
        assert result.settings.model
        assert result.settings.model.tune
        self.result, self.source, self.original, self._own = result, source, original, own
        self.space = space_of(source, original, placement, result.settings, found)
        self.chosen: Variant | None = None
        self._asked = asked = result.settings.model.tune
        self._placement, self._confirmed = placement, dict[Setup, Case]()
        self._tuning = Tuning(
            model=source.facts.name,
            max_p99_s=None,
            max_error=DEFAULT_MAX_ERROR,
            min_agreement=DEFAULT_MIN_AGREEMENT,
        )
        set_limits(self._tuning, asked)

    def engine(self, family: Family) -> ModelEngine:
        settings, cpu, own = self.result.settings, self.result.machine.cpu, self._own
        generates = self.original is None
        engine = ModelEngine(
            self.source, family.who, family.dtype, settings, cpu, None, generates, own_inputs=own
        )
        return language.with_room(engine, list(self.space.points.values())) if generates else engine

    def is_exact_enough(self, case: Case) -> bool:
        """Where no error can be measured, only the model's own dtype passes, and no set limit."""
        if not case.timing:
            return False
        if case.error and case.error.relative is not None:
            return not inexactness(candidate_of(case), self._tuning, self._asked)
        is_own = not self.original or case.dtype == self.original.described["dtype"]
        return is_own and self._asked.max_error is None

    def require_a_measurement(self) -> None:
        require_a_measurement(self.result.results)

    def measure(self, session: Session) -> None:
        """A resumed search begins again. Its exports are kept, and they are the slow part."""
        settings, cpu, original = self.result.settings, self.result.machine.cpu, self.original
        assert settings.model
        budget_s = settings.budget_s or math.inf
        confirming_s = min(_CONFIRMING_S, budget_s / 3)

        def left_s() -> float:
            return budget_s - confirming_s - session.elapsed_s

        session.announce("loading", lambda: max(min(budget_s, _USUAL_S) - session.elapsed_s, 10))
        workers = WorkerGroup[ModelEngine](cpu, ModelEngine.launch, session.tick)
        with workers, scheduler_for(self._placement, workers, original, session) as scheduler:
            try:
                tools = session, workers, scheduler, original, self.space, self.engine
                prober = EngineProber(*tools, self.is_exact_enough, left_s)
                search = SetupSearch(
                    self.space,
                    prober,
                    Limits(self._tuning.max_p99_s, self._tuning.max_ttft_s),
                    math.inf if settings.model.batch else confirming_s,
                    left_s,
                )
                search.run(every_family=bool(settings.mode))
                self._conclude(search, prober)
            finally:
                if original:
                    original.close()

    def _conclude(self, search: SetupSearch, prober: EngineProber) -> None:
        choice, tuning = self._choose(search, prober), self._tuning
        prober.save()
        self.chosen = prober.variants[choice] if choice else None
        timed = {setup: case for setup, case in prober.cases.items() if case.timing}
        is_checked = bool(choice and not is_unchecked(timed[choice]))
        candidates = {x: self._candidate(x, case, is_checked) for x, case in timed.items()}
        tried = {setup.family.name for setup in prober.variants}
        names = dict.fromkeys(family.name for family in self.space.likeliest_first())
        tuning.untried = [name for name in names if name not in tried]
        tuning.choice = candidates[choice] if choice else None
        tuning.candidates = list(candidates.values())
        tuning.notices = list(self._notices(search, prober, choice))
        self.result.tuning = tuning

    def _choose(self, search: SetupSearch, prober: EngineProber) -> Setup | None:
        """Unchecked setups have their turn once the checked ones have missed the limits."""
        choice = self._confirm(search, prober)
        if choice or not search.unchecked or search.unchecked & self._confirmed.keys():
            return choice
        search.scores = {x: score for x, score in search.scores.items() if x in search.unchecked}
        return self._confirm(search, prober)

    def _confirm(self, search: SetupSearch, prober: EngineProber) -> Setup | None:
        """Each failure shows how long the tail is, which the next one is then chosen for."""
        baseline = next((setup for setup, case in prober.cases.items() if case.timing), None)
        order, barely, in_turns = search.ranked(), None, dict[Setup, Case]()
        for _ in range(_MOST_CONFIRMATIONS):
            order = [x for x in order if x not in self._confirmed and x in search.ranked(1.0)]
            if barely:
                least = _PRICE_OF_MARGIN * search.scores[barely].rate
                order = [each for each in order if search.scores[each].rate >= least]
            elif not order:  # The quickest to answer is the last hope.
                hopes = (each for each in search.ranked(1.0) if each not in self._confirmed)
                order = sorted(hopes, key=search.used)
            if not order:
                break
            setup = order[0]
            self._confirmed[setup] = case = prober.confirm(setup, baseline)
            if not self.is_exact_enough(case):
                search.exact[setup.family] = not (case.timing or case.status == "incorrect")
                continue
            used = _used_by_tails(search, prober, setup)
            if used * _MARGIN <= 1:
                return setup
            if not barely and used <= 1:
                barely, in_turns = setup, {x: prober.cases[x] for x in (setup, baseline) if x}
            tail = used / search.used(setup)
            order = search.ranked(tail * _MARGIN) or ([] if barely else search.ranked(tail))
        # Later tries timed the baseline again. The gain needs its timing from beside the choice.
        prober.cases.update(in_turns)
        return barely

    def _candidate(self, setup: Setup, case: Case, choice_is_checked: bool) -> Candidate:
        """With what only the search knows of it. Its standing is settled when it is saved."""
        candidate = candidate_of(case)
        candidate.mode, candidate.threads = setup.family.who.backend_mode, setup.threads
        candidate.confirmed = self._confirmed.get(setup) is case
        if self.is_exact_enough(case) and not (choice_is_checked and is_unchecked(case)):
            candidate.standing = "not_chosen"
        return candidate

    def _notices(
        self, search: SetupSearch, prober: EngineProber, choice: Setup | None
    ) -> Iterator[Notice]:
        if search.cut_short or prober.cut_short:
            message = "The budget ran out before the search did, so a better setup may exist."
            yield Notice(code="budget", message=message)
        if left_out := [each.who.label for each in self.space.uncalibrated]:
            message = (
                f"int8 was not tried on {some(left_out)}, where its ranges come from real samples. "
                "Give some with --inputs."
            )
            yield Notice(code="needs_inputs", message=message)
        timed = [candidate_of(case) for case in prober.cases.values() if case.timing]
        known = (each for each in timed if each.error is not None)
        doubted = (x for x in known if inexactness(x, self._tuning, self._asked) == "unchecked")
        # One that lost on speed was only compared on a batch.
        whole = {family.name for family in search.exact}
        if any(not self._own or f"{x.label} {x.dtype}" in whole for x in doubted):
            message = (
                f"int8 is chosen only once {LEAST_PREDICTIONS} real samples show that it keeps the "
                "answers. Give them with --inputs."
            )
            yield Notice(code="needs_inputs", message=message)
        if choice and _used_by_tails(search, prober, choice) * _MARGIN > 1:
            message = "Its p99 is close to the limit, and may pass it on another day."
            yield Notice(code="thin_margin", message=message)
        if self.original and not any(case.samples_per_call for case in prober.cases.values()):
            message = "Its inputs have no known batch axis, so a whole call counts as one sample."
            yield Notice(code="no_batch", message=message)
        if self.original and self.original.described.get("generates"):
            message = (
                "A call is the encoder and the decoder's first step. Later steps are left out."
            )
            yield Notice(code="first_step", message=message)
        if choice and is_unchecked(prober.cases[choice]):
            message = "The choice is unchecked, since no setup that was checked met the limits."
            yield Notice(code="unchecked", message=message)
        yield from prober.cases[choice].warnings if choice else ()


def _used_by_tails(search: SetupSearch, prober: EngineProber, setup: Setup) -> float:
    """The share of the nearest limit that its p99s take."""
    timing = prober.cases[setup].timing
    assert timing
    return search.limits.used(timing.p99_s, prober.first_token_s(setup)[1])
