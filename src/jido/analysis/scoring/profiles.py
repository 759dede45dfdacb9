"""The references that a node is scored against: a published profile, or a node known to be good."""

import logging
import os

from jido import tables
from jido.analysis.expected import for_ranks
from jido.analysis.scoring.score import SCORED, gather
from jido.errors import UsageError, unknown_name
from jido.schema import store
from jido.schema.qualification import Profile, References
from jido.schema.result import Result

DEFAULT_PROFILE = "h100-sxm"
ORNN_PROFILE = "ornn-0.2"
REFERENCE = "reference"

_log = logging.getLogger(__name__)


def profile_names() -> list[str]:
    return list(tables.load("profiles"))


def named_profile(name: str, gpus: int) -> Profile:
    row = tables.load("profiles").get(name.lower())
    if row is None:
        raise unknown_name("profile", name, profile_names())
    ar, approximate = (
        for_ranks(row["ar"], gpus) if isinstance(row["ar"], dict) else (row["ar"], False)
    )
    references = References(bw_gbs=row["bw"], fp8_tflops=row["fp8"], bf16_tflops=row["bf16"])
    if gpus > 1:
        references.ar_gbs, references.ar_approximate = ar, approximate
    return Profile(
        name=name.lower(), version=row["version"], source=row["source"], references=references
    )


def profile_from(reference: Result, devices: list[str]) -> Profile:
    """Each reference is that node's least, so that the node itself scores 100."""
    name = reference.path.name if reference.path else "the reference"
    theirs = reference.qualification
    if not (theirs and theirs.devices):
        raise UsageError(f"{name} is not a qualification. Make one with jido qualify.")
    if ("cpu" in theirs.devices) != ("cpu" in devices):
        raise UsageError(f"{name} is no reference here: one is of a CPU, the other of GPUs.")
    if theirs.health and theirs.health.verdict == "fail":
        raise UsageError(f"{name} failed its health check, so it is no reference.")
    sections = {*theirs.options.sections}
    if theirs.options.quick or (sections and not sections >= {"compute", "memory", "interconnect"}):
        raise UsageError(f"{name} has only some sections. A reference needs a whole jido qualify.")
    for each in theirs.health.findings if theirs.health else []:
        if each.code in ("understated", "other_tenant", "slow"):
            _log.warning("%s may be too easy a reference: %s", name, each.message)
            break
    evidence, least = gather(reference).values(), {}
    for component in SCORED:
        found = [each[component] for each in evidence]
        if gap := next((each for each in found if each.state in ("wrong", "missing")), None):
            raise UsageError(f"{name} is no reference: it lacks {component} ({gap.reason}).")
        least[component] = min((each.value for each in found if each.value), default=None)
    return Profile(
        name=REFERENCE,
        source=f"run {reference.run_id[:12]} on machine {reference.machine.id}",
        references=References(
            bw_gbs=least["bw"],
            fp8_tflops=least["fp8"],
            bf16_tflops=least["bf16"],
            ar_gbs=least["ar"],
            ar_approximate=bool(least["ar"]) and len(theirs.devices) != len(devices),
        ),
    )


def choose_profile(
    name: str | None, reference: str | os.PathLike[str] | None, devices: list[str]
) -> Profile | None:
    """From --profile and --reference."""
    if name is not None and reference is not None:
        raise UsageError("choose one of --profile and --reference.")
    if reference is not None:
        return profile_from(store.load(reference), devices)
    if "cpu" not in devices:
        return named_profile(DEFAULT_PROFILE if name is None else name, len(devices))
    if name is not None:
        raise UsageError("profiles are for GPUs. A CPU is graded only against a --reference.")
    return None
