"""A problem's `Model`, or a solution of it, with the right weights and ready to be called."""

import inspect
from collections.abc import Callable, Mapping
from copy import deepcopy
from dataclasses import dataclass
from types import CellType, FunctionType
from typing import Any

import torch

from jido.backends.torch_modules import OfTensors, argument_forms, built, default_dtype
from jido.backends.torch_weights import (
    Handover,
    Registered,
    is_learned,
    is_uniform,
    matched,
    noting_weights,
    perturbed,
    weights_of,
)
from jido.ops.programs import Unsupported, WeightsTaken, flattened


@dataclass(frozen=True)
class Runnable:
    function: Callable[..., Any]
    parameters: list[Any]
    """Those that get a gradient."""
    taken: WeightsTaken | None


def model_of(facts: Mapping[str, Any]) -> Any:
    """With perturbed weights, if the facts ask for them."""
    if not facts.get("perturbed"):
        return built(facts["path"])
    model, made = _fresh_model(facts["path"])
    return _built_with(facts["path"], None, Handover(model, made, _other_weights(model, facts)))


def _fresh_model(path: str) -> tuple[Any, Registered]:
    made: Registered = {}
    return built(path, during=lambda: noting_weights(made)), made


def _other_weights(model: Any, facts: Mapping[str, Any]) -> dict[str, Any]:
    return perturbed(model, facts["fixed_weights"]) if facts.get("perturbed") else {}


def _built_with(path: str, kind: Any, handover: Handover) -> Any:
    module = built(path, kind, handover.watching)
    handover.finish(module)
    return module


def runnable(
    facts: Mapping[str, Any], dtype: Any, device: Any, solution: Any = None, backward: bool = False
) -> Runnable:
    """`solution` is a class to build as `Model` is, or any other callable to use as it is."""
    if isinstance(solution, type) and issubclass(solution, torch.autograd.Function):
        solution = solution.apply  # type: ignore[attr-defined]
    if solution is None:
        own = model = model_of(facts)
        taken = None
    else:
        model, made = _fresh_model(facts["path"])
        own, taken = _with_weights(solution, model, made, facts)
    is_module = isinstance(own, torch.nn.Module)
    wanted = []
    if backward:
        places = matched(own, model, "named_parameters") if is_module else {}
        if len(places) < len(right := dict(model.named_parameters())):
            raise Unsupported("its parameters match Model's neither by name nor in order")
        wanted = [places[name] for name, x in right.items() if x.requires_grad]
    state = facts["state"] if is_module else ()
    module = OfTensors(own, argument_forms(facts), state).to(device, dtype)
    function = own if module.is_plain else module.forward

    def in_its_dtype(*tensors: Any) -> Any:
        with default_dtype(dtype):
            return function(*tensors)

    parameters = [each.requires_grad_() for each in wanted]
    return Runnable(function if dtype == torch.float32 else in_its_dtype, parameters, taken)


def _with_weights(
    solution: Any, model: Any, made: Registered, facts: Mapping[str, Any]
) -> tuple[Any, WeightsTaken | None]:
    path, given = facts["path"], _other_weights(model, facts)
    changed, is_class = list(given), isinstance(solution, type)
    if given:  # With all that Model's own constructor makes of them.
        given = weights_of(_built_with(path, None, Handover(model, made, given)))
    handover = Handover(model, made, given)
    if is_class:
        solution = _built_with(path, solution, handover)
    elif isinstance(solution, torch.nn.Module):
        handover.finish(solution)
    elif changed:
        handover.finish(next(iter(_modules_named_by(solution).values()), torch.nn.Module()))
    if not facts.get("perturbed"):
        return solution, None
    fresh = weights_of(model)
    hiding = [name for name in changed if is_learned(name, fresh[name]) and is_uniform(fresh[name])]
    lacking = [name for name in handover.lacking if name in changed]
    if is_class:  # It may hold them in a form of its own, such as three biases as one.
        doubtful = bool(set(hiding) & set(lacking)) and any(map(is_uniform, handover.spare))
    else:
        doubtful = bool(lacking or handover.spare) or _may_hold_copies(solution)
    return solution, WeightsTaken([x for x in lacking if x not in hiding], hiding, doubtful)


def _may_hold_copies(solution: Any) -> bool:
    """Of its weights, where they cannot be replaced. It was built before it came here."""
    if not isinstance(solution, torch.nn.Module):
        return True
    usual = vars(torch.nn.Module())
    own = [x for part in solution.modules() for n, x in vars(part).items() if n not in usual]
    weights = set(map(id, weights_of(solution).values()))
    return any(
        getattr(x, "__closure__", None) or (hasattr(x, "dtype") and id(x) not in weights)
        for x in flattened(own)
    )


def _modules_named_by(function: Any) -> dict[str, Any]:
    if not isinstance(function, FunctionType):
        return {}
    found = inspect.getclosurevars(function)
    named = {**found.globals, **found.nonlocals}
    return {name: x for name, x in named.items() if isinstance(x, torch.nn.Module)}


def copy_of(solution: Any) -> Any:
    """One whose weights can be replaced without a change to the solution that is timed."""
    if isinstance(solution, torch.nn.Module):
        return deepcopy(solution)
    if not (copies := deepcopy(_modules_named_by(solution))):
        return solution
    code = solution.__code__
    cells = zip(code.co_freevars, solution.__closure__ or (), strict=True)
    closure = tuple(CellType(copies[name]) if name in copies else cell for name, cell in cells)
    copy = FunctionType(
        code, {**solution.__globals__, **copies}, None, solution.__defaults__, closure
    )
    copy.__kwdefaults__ = solution.__kwdefaults__
    return copy
