"""From the options of `jido qualify` to a job: the devices, the steps and the profile."""

import logging
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from jido.analysis.scoring.profiles import choose_profile
from jido.analysis.scoring.score import score
from jido.config.options import device_names
from jido.config.values import seconds
from jido.errors import JidoError, UsageError
from jido.hardware.scan import scan
from jido.harness.placement import CPU, Placement, choose_placements, kind_of
from jido.harness.session import PathLike, open_result
from jido.qualify.runner import INSTALL_PYTORCH, QualifyJob
from jido.qualify.scale import quickened, scale_for
from jido.qualify.steps import plan_steps
from jido.qualify.storage import check_folder
from jido.schema.machine import Scan
from jido.schema.qualification import Expectation, Qualification, RunbookOptions, Section
from jido.schema.settings import Settings

MAX_SOAK_S = 7 * 24 * 3600

_KINDS = ("cuda", "rocm", "xpu", "metal")
_SCOPES: tuple[Section, ...] = ("compute", "memory", "interconnect", "training", "storage")


def parse_expectation(text: str) -> Expectation:
    """8xH100, "8 x A100 80GB", H100 or 8."""
    parts = re.fullmatch(
        r"(?:([1-9]\d{0,2})\s*(?:[x*\N{MULTIPLICATION SIGN}]\s*|\s+|$))?(.*)",
        text.strip(),
        re.IGNORECASE,
    )
    if (
        not parts
        or not (parts[1] or parts[2])
        or not re.fullmatch(r"(\w[\w -]{0,80})?", parts[2], re.ASCII)
        or re.match(r"\d+x|x$", parts[2], re.IGNORECASE)
    ):
        raise UsageError(
            f"--expect takes a count, a model or both, as in 8xH100, not {text[:40]!r}."
        )
    return Expectation(count=int(parts[1]) if parts[1] else None, model=parts[2] or None)


def read_options(given: Mapping[str, Any]) -> RunbookOptions:
    cpu = ["cpu"] if given.get("cpu") else []
    options = RunbookOptions(
        device=list(dict.fromkeys([*cpu, *device_names(given.get("device"))])),
        sections=[section for section in _SCOPES if given.get(f"{section}_only")],
        expect=None if given.get("expect") is None else parse_expectation(str(given["expect"])),
        soak_s=seconds(given.get("soak"), "--soak", MAX_SOAK_S),
        timeout_s=seconds(given.get("timeout"), "--timeout", 3600),
        cross_check=not given.get("no_cross_check"),
        quick=bool(given.get("quick")),
    )
    if (folder := given.get("storage")) is not None:
        if not str(folder):
            raise UsageError("--storage takes a folder, and was given an empty name.")
        options.storage = os.path.abspath(os.path.expanduser(folder))
    elif "storage" in options.sections:
        raise UsageError("--storage-only needs a folder. Name it with --storage.")
    if options.quick and options.sections:
        raise UsageError(f"choose one of --quick and --{options.sections[0]}-only.")
    for name in ("require", "profile", "reference") if options.quick else ():
        if given.get(name):
            raise UsageError(f"--quick gives no grade, so it takes no --{name}.")
    if options.sections and options.soak_s:
        options.sections.append("thermal")
    if options.sections and options.storage and "storage" not in options.sections:
        options.sections.append("storage")
    if "cpu" in options.device and (options.expect or len(options.device) > 1):
        raise UsageError("--cpu qualifies the CPU alone. Leave out --expect and --device.")
    return options


def choose_devices(asked: Sequence[str], found: Scan) -> tuple[list[str], list[Placement]]:
    """All that count, and those of them that a worker can use. They are of one kind."""
    if "cpu" in asked:
        return ["cpu"], [CPU]
    present = [kind for kind in _KINDS if any(kind_of(d) == kind for d in found.machine.devices)]
    try:
        placements = choose_placements(
            asked if asked and "gpu" not in asked else present[:1] or ["gpu"], found
        )
    except JidoError as error:
        hint = "\njido qualify --cpu runs the same runbook on the CPU."
        raise JidoError(str(error) if present else f"{error}{hint}") from error
    kinds = {each.kind for each in placements}
    if len(kinds) > 1 or not kinds <= set(_KINDS):
        raise UsageError("jido qualify takes the GPUs of one vendor. Choose them with --device.")
    if any(":" in word for word in asked):
        return [each.id for each in placements], placements
    return [d.id for d in found.machine.devices if kind_of(d) in kinds], placements


def _storage_alone(options: RunbookOptions, found: Scan) -> RunbookOptions:
    """Without a GPU, --storage measures only that, unless another option asks for GPUs."""
    plain = RunbookOptions(storage=options.storage, timeout_s=options.timeout_s)
    if options.storage and options == plain and not any(map(kind_of, found.machine.devices)):
        logging.getLogger("jido").warning("There is no GPU, so only the storage is measured.")
    elif options.sections != ["storage"] or options.device or options.expect:
        return options
    return plain.model_copy(update={"device": ["cpu"], "sections": ["storage"]})


def make_job(given: Mapping[str, Any], resume: PathLike | None = None) -> QualifyJob:
    options, found = read_options(given), scan()
    options = _storage_alone(options, found)
    settings = Settings(backend=["pytorch"], device=options.device)
    result = open_result("qualify", settings, found, resume)
    if resume is None:
        devices, placements = choose_devices(options.device, found)
        steps = plan_steps(devices, options)
        result.qualification = Qualification(options=options, devices=devices, steps=steps)
    else:
        if not result.qualification:
            raise JidoError(f"{resume} is damaged: it has no qualification.")
        if options not in (RunbookOptions(), result.qualification.options):
            raise UsageError("--resume uses the run's own settings. Leave the others out.")
        devices, placements = choose_devices(result.qualification.options.device, found)
    if resume is None or given.get("profile") or given.get("reference"):
        profile = choose_profile(given.get("profile"), given.get("reference"), devices)
        result.qualification.scores = score(result, profile)
    options, pytorch = result.qualification.options, found.environment.backends["pytorch"]
    if options.storage and not result.complete:
        check_folder(options.storage)
    if options.needs_pytorch and not pytorch.available and not result.complete:
        raise JidoError(
            f"jido qualify needs PyTorch, which is {pytorch.reason}.\n{INSTALL_PYTORCH}"
        )
    asked = options.model_dump(include={"soak_s", "timeout_s"})
    scale = quickened(scale_for(placements)) if options.quick else scale_for(placements)
    scale = replace(scale, **{name: s for name, s in asked.items() if s})
    return QualifyJob(result, placements, scale)
