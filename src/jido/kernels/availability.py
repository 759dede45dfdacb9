"""Which backends can compute here: record who answered, and deal with those who did not."""

import logging

from jido.backends import BACKENDS
from jido.errors import JidoError
from jido.harness.group import START_LIMIT_S
from jido.harness.implementation import Implementation
from jido.harness.placement import choose_placements
from jido.harness.pool import Pool, Unreachable, WrongBuild
from jido.harness.process import Unavailable
from jido.harness.session import Session
from jido.kernels.plan import Plan
from jido.kernels.selection import implementations_by_device
from jido.schema.machine import Scan
from jido.schema.record import Notice
from jido.schema.settings import Settings

log = logging.getLogger("jido")


def record_backends(plan: Plan, pool: Pool, session: Session) -> None:
    result, device = session.result, plan.placement.device
    for each in plan.implementations:
        found, failure = (
            session.software(each.backend, each.env).model_copy(),
            pool.broken.get(each),
        )
        if failure is None:
            facts = pool.facts[each]
            found.available, found.version, found.reason = True, facts["version"], None
            if each.env:
                result.environment.envs[each.env].python = facts["python"]
        elif not isinstance(failure, Unavailable):
            continue
        elif not (device or isinstance(failure, Unreachable) or each.is_extra_provider):
            found.available, found.reason = False, failure.reason
        if device:
            outcome = failure.reason if failure else "ok"
            found.devices = {**(found.devices or {}), each.place: outcome}
        in_use = any(
            case.device == plan.placement.id or (case.label == each.label and case.timing)
            for case in result.results
        )
        session.record(each.backend, each.env, found, in_use)


def drop_unavailable(plan: Plan, pool: Pool, required: bool) -> None:
    """A backend that was merely found leaves the run. One that was named keeps skipped rows.

    On a device that is not `required`, nothing is an error, and nobody may be left.
    """
    missing = {
        implementation: failure
        for implementation in plan.implementations
        if isinstance(failure := pool.broken.get(implementation), Unavailable)
    }
    for implementation, failure in missing.items() if required else ():
        whole_env = all(
            each in missing for each in plan.implementations if each.env == implementation.env
        )
        baseline = plan.settings.baseline in (implementation.label, implementation.name)
        if whole_env or implementation.is_users or baseline:
            needs = f"{implementation.backend}, which {implementation.label} needs,"
            who = needs if implementation.is_users else implementation.label
            raise JidoError(
                f"{who} {_trouble(implementation, failure)}\n{_remedy(implementation, failure)}"
            )
    nobody = len(missing) == len(plan.implementations)
    for implementation, failure in missing.items():
        module = BACKENDS[implementation.backend].module
        absent = implementation.env and f"No module named '{module}'" in failure.reason
        if plan.settings.backend or not absent:
            log.warning("%s %s", implementation.label, _trouble(implementation, failure))
        if nobody or not (plan.settings.backend or implementation.is_users):
            plan.implementations.remove(implementation)
    if plan.placement.device and any(isinstance(each, WrongBuild) for each in missing.values()):
        log.warning("jido setup installs the builds that can use %s.", plan.placement.title)


def _trouble(implementation: Implementation, failure: Unavailable) -> str:
    if implementation.placement.device or isinstance(failure, Unreachable):
        return f"cannot use {implementation.placement.id}: {failure.reason}"
    return f"is unavailable: {failure.reason}"


def _remedy(implementation: Implementation, failure: Unavailable) -> str:
    backend = BACKENDS[implementation.backend]
    if isinstance(failure, Unreachable) and not isinstance(failure, WrongBuild):
        return "Choose another --backend or --device."
    # On Linux, pip's own choice of PyTorch is a CUDA build of several GB.
    special = implementation.placement.device or (
        backend.name == "pytorch" and not implementation.env
    )
    absent = special and "No module named" in failure.reason
    if (isinstance(failure, WrongBuild) or backend.programs or absent) and not backend.package:
        return f"Install a build for this machine: jido setup {backend.name}"
    if implementation.placement.device:
        return "See what else fails there: jido info --check"
    packages = " ".join(filter(None, [backend.distributions[0], *backend.helpers, backend.package]))
    return f"Install or repair it: {implementation.python} -m pip install {packages}"


def check_backends(scan: Scan) -> bool:
    """Update the scan with what really ran, and say whether everything did."""
    chosen = implementations_by_device(Settings(), scan.environment, choose_placements([], scan))
    faults = []
    for placement, implementations in reversed(chosen.items()):
        working = [
            each for each in implementations if scan.environment.backends[each.name].available
        ]
        # One at a time on an accelerator, which may admit no more.
        with Pool(scan.machine.cpu, START_LIMIT_S, solitary=bool(placement.device)) as pool:
            pool.start([(implementation, 0) for implementation in working])
        for implementation in working:
            software, failure = (
                scan.environment.backends[implementation.name],
                pool.broken.get(implementation),
            )
            software.version = pool.facts.get(implementation, {}).get("version", software.version)
            if failure and implementation.place == "cpu":
                software.available, software.reason = False, failure.reason
                faults.append(f"{implementation.name} is installed but fails: {failure.reason}")
            elif not isinstance(failure, Unreachable):
                outcome = failure.reason if failure else "ok"
                software.devices = {**(software.devices or {}), implementation.place: outcome}
                if failure:
                    faults.append(
                        f"{implementation.name} fails on {implementation.place}: {outcome}"
                    )
    scan.environment.findings += (Notice(code="check_failed", message=fault) for fault in faults)
    return not faults
