"""What a run measured, in the few words that tell it from its machine's other runs."""

from collections.abc import Iterable, Sequence

from jido.report import units
from jido.schema.qualification import Qualification
from jido.schema.result import Case, Result
from jido.wording import some

_MOST_NAMED = 2


def measured(result: Result) -> str:
    """Such as "matmul 64x64x64 in bf16 on jax", or "tuning of resnet-50"."""
    if result.qualification:
        return _runbook(result.qualification)
    if result.load:
        workload = result.settings.load and result.settings.load.workload
        return units.joined(f"load test of {result.load.server.model or 'a server'}", workload)
    if result.profile:
        phases = some(phase.name for phase in result.profile.phases)
        return units.joined(f"profile of {result.profile.model}", phases)
    cases = result.results
    if result.kind == "run":
        return _kernels(cases, result.settings.own_names) if cases else "no case"
    models = some(model.name for model in result.models) or "a model"
    models = f"training of {models}" if result.is_training else models
    return f"tuning of {models}" if result.tuning else units.words(models, _how(cases))


def _runbook(qualification: Qualification) -> str:
    if qualification.imported_from:
        return f"report of {qualification.imported_from}"
    if qualification.options.quick:
        return "quick check"
    sections = ", ".join(qualification.options.sections)
    return f"qualification of {sections}" if sections else "qualification"


def _kernels(cases: Sequence[Case], own_names: Sequence[str]) -> str:
    shapes = {case.shape for case in cases}
    what = units.words(
        some(case.op for case in cases),
        shapes.pop() if len(shapes) == 1 else "",
        all(case.params.get("backward") for case in cases) and "backward",
    )
    return units.words(what, _how(cases, own_names))


def _how(cases: Sequence[Case], own_names: Sequence[str] = ()) -> str:
    """A user's kernels say more of a run than the backends beside them."""
    dtypes = _listed((case.dtype for case in cases if case.dtype), "dtype")
    backends = some(own_names) or _listed((case.label for case in cases), "backend")
    return units.words(dtypes and f"in {dtypes}", backends and f"on {backends}")


def _listed(names: Iterable[str], noun: str) -> str:
    distinct = list(dict.fromkeys(names))
    many = len(distinct) > _MOST_NAMED
    return units.count(len(distinct), noun) if many else " and ".join(distinct)
