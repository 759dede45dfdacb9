"""Which Python has a backend, and which of ONNX Runtime's providers it has there."""

import logging
from dataclasses import replace
from functools import cache

from jido.backends import NO_TELEMETRY, PROVIDERS, provider_name
from jido.hardware.environments import python_of
from jido.hardware.host import run_tool
from jido.hardware.interpreter import measured_python
from jido.harness.implementation import Implementation
from jido.schema.machine import Environment, Software

log = logging.getLogger("jido")

# -c would import from the user's folder first.
_ASK_PROVIDERS = """import sys; sys.path = list(filter(None, sys.path))
import onnxruntime; print(*onnxruntime.get_available_providers())"""
_ASK_LIMIT_S = 60.0
_REMOTE_PROVIDERS = ("azure",)


def interpreter_for(backend: str, environment: Environment) -> str:
    return str(python_of(backend)) if environment.backends[backend].managed else measured_python()


def by_provider(implementation: Implementation) -> list[Implementation]:
    if implementation.backend != "onnxruntime":
        return [implementation]
    known = PROVIDERS[implementation.placement.kind]
    # With none installed, the usual one's worker will say so.
    found = [
        name for name in known if name in _installed_providers(implementation.python)
    ] or known[:1]
    return [
        replace(implementation, provider=name)
        for name in found[: 1 if implementation.kernel else None]
    ]


def reaching(
    implementations: list[Implementation], environment: Environment
) -> list[Implementation]:
    """Without those whose build is known not to reach their device. The result says why."""
    kept = []
    for each in implementations:
        software = environment.backends[each.backend]
        if each.is_named or each.env or not (reason := _wrong_build(each, software)):
            kept.append(each)
        elif each.place not in (software.devices or {}):
            software.devices = {**(software.devices or {}), each.place: reason}
            remedy = f"jido setup {each.backend} installs a build that can"
            log.warning("%s cannot use %s: %s; %s.", each.backend, each.place, reason, remedy)
    return kept


def _wrong_build(implementation: Implementation, software: Software) -> str | None:
    kind = implementation.placement.kind
    if kind != "cpu" and software.build and not software.build.startswith(kind):
        return f"it is built for {software.build}"
    return missing_provider(implementation)


def missing_provider(implementation: Implementation) -> str | None:
    provider, placement = implementation.provider, implementation.placement
    if (
        provider
        and placement.device
        and provider not in _installed_providers(implementation.python)
    ):
        return f"this build has no provider for {placement.kind}"
    return None


@cache
def _installed_providers(python: str) -> list[str]:
    asked = run_tool([python, "-c", _ASK_PROVIDERS], _ASK_LIMIT_S, NO_TELEMETRY)
    names = [provider_name(w) for w in asked.stdout.split() if w.endswith("ExecutionProvider")]
    for name in set(names).difference(_REMOTE_PROVIDERS, *PROVIDERS.values()):
        log.warning("ONNX Runtime's %s provider is not measured: its device cannot be named.", name)
    return names
