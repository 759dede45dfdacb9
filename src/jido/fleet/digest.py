"""What a fleet's report keeps of each result, so that a thousand fit in memory."""

import re
import sys
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from statistics import median
from typing import NamedTuple

from jido.analysis import methods, undisturbed
from jido.analysis.comparison.differences import facts_of
from jido.analysis.disqualification import why_disqualified
from jido.analysis.health.verdict import is_fault
from jido.analysis.rates import headline
from jido.analysis.runbook import benchmark_named
from jido.network_faults import active
from jido.ops import OPERATIONS
from jido.report import scorecard, units, view
from jido.report.documents.load import sentence
from jido.schema.machine import Machine
from jido.schema.result import Case, Result
from jido.wording import some

_DEFAULT_NAME = re.compile(r"\d{8}-\d{6}-[0-9a-f]{6}")


class MetricKey(NamedTuple):
    section: str
    name: str
    unit: str
    benchmark: str | None


@dataclass
class Digest:
    name: str
    path: Path
    host_id: str | None
    machine: Machine
    """Its outline."""
    kind: str
    hardware: str
    created_at: datetime
    grade: str | None
    facts: dict[str, str]
    models: dict[str | None, str]
    """Of its devices."""
    values: dict[str | None, dict[MetricKey, float]] = field(default_factory=dict)
    """By device. Higher is better."""
    failures: dict[str, str] = field(default_factory=dict)
    """By what failed."""
    disturbed: bool = False
    is_qualification: bool = False

    @property
    def outline_key(self) -> tuple[str, str]:
        """All that `is_like` reads. A thousand nodes have only a few."""
        return self.kind, self.machine.model_dump_json()

    def is_like(self, other: "Digest") -> bool:
        return self.kind == other.kind and self.machine.same_hardware(other.machine)


def given_name(result: Result, path: Path, folder: Path) -> str | None:
    """The fleet's name for its node, else its file's, unless jido chose that."""
    if result.node:
        return result.node
    if _DEFAULT_NAME.fullmatch(path.stem) and result.machine.host_id:
        return None
    return path.relative_to(folder).with_suffix("").as_posix()


def kind_of_result(result: Result) -> str:
    """Only results of one kind compare."""
    qualification = result.qualification
    if qualification and qualification.options.quick:
        return "quick check"
    return (qualification and qualification.imported_from) or result.kind


def _swept_bytes(case: Case) -> int | None:
    """The message's size, if the case is one of a sweep of all-reduces."""
    swept = benchmark_named(case.params.get("benchmark")).procedure == "all_reduce_sweep"
    return size if swept and isinstance(size := case.params.get("bytes"), int) else None


def _name_of(case: Case) -> str:
    benchmark = case.params.get("benchmark")
    if (size := _swept_bytes(case)) is not None:
        return f"{benchmark} at {units.size(size)}"
    threads = f" threads={case.threads}" if "threads=" in case.case_id else ""
    whose = "your " if case.built_in is False and case.op in OPERATIONS else ""
    name = f"{whose}{view.title(case)} {case.dtype} {case.label}{threads}"
    return str(benchmark or name + methods.suffix(case))


def _figure(case: Case) -> tuple[float, str] | None:
    # A small message's time is the host's, and jumps severalfold on healthy ones.
    if (size := _swept_bytes(case)) is not None and size < 64 << 20:
        return None
    rates = (
        (each.value, each.unit) for each in case.metrics if each.higher_is_better and each.value > 0
    )
    return headline(case) or (next(rates, None) if case.status == "ok" else None)


def _add_load_test(found: Digest, result: Result, known: dict[MetricKey, MetricKey]) -> None:
    """A server on another host gives its client no figure, so that node reads as not compared."""
    load, asked = result.load, result.settings.load
    if not (load and asked and load.server.is_local):
        return
    if load.answers == "wrong" or load.capacity is None:
        found.failures["load"] = sentence(result)
    work = units.words(load.server.model, "with", asked.workload)
    for point in load.points:
        sound = point.within_limits is not None and not point.client_limited
        if sound and point.concurrency and point.tokens_per_s:
            metric = MetricKey("serving", f"{work}, at {point.name}", "tokens/s", None)
            found.values.setdefault(None, {})[known.setdefault(metric, metric)] = point.tokens_per_s


def digest(result: Result, path: Path, name: str, known: dict[MetricKey, MetricKey]) -> Digest:
    """`known` lets all nodes share one copy of each metric."""
    qualification, machine = result.qualification, result.machine
    facts = {
        fact: sys.intern(str(value))
        for section, fact, value in facts_of(result)
        if value not in (None, "") and (section != "hardware" or fact == "usable cores")
    }
    for fact, attribute in (("power limit, W", "power_limit_w"), ("ECC", "ecc_enabled")):
        by_device = [getattr(device, attribute) for device in machine.devices]
        if stated := [value for value in by_device if value is not None]:
            facts[fact] = str(min(stated))
    if machine.network and machine.network.ports:
        rates = Counter(port.rate_gbits for port in active(machine.network.ports))
        counted = sorted(f"{count} at {rate or 0:g} Gb/s" for rate, count in rates.items())
        facts["active network ports"] = ", ".join(counted) or "none"
    if qualification and (storage := qualification.storage):
        cached = ", through the page cache" if storage.direct is False else ""
        facts["file system"] = f"{storage.file_system or 'unknown'}{cached}"
    found = Digest(
        name=name,
        path=path,
        host_id=machine.host_id,
        machine=machine.outline(),
        kind=kind_of_result(result),
        hardware=scorecard.subject(result),
        created_at=result.created_at,
        grade=qualification.scores.grade if qualification else None,
        facts=facts,
        is_qualification=bool(qualification),
        models={"cpu": "the CPU", **{d.id: sys.intern(d.name or d.kind) for d in machine.devices}},
    )
    if result.load:
        _add_load_test(found, result, known)
        return found
    sections = {s.benchmark: s.section for s in qualification.steps} if qualification else {}
    usual = "model" if result.kind == "model" else "compute"
    figures: dict[tuple[str | None, MetricKey], list[float]] = defaultdict(list)
    for case in result.results:
        benchmark = str(case.params["benchmark"]) if "benchmark" in case.params else None
        if case.failed and not qualification:
            what = _name_of(case) + view.on(case.device)
            found.failures[what] = f"{what}: {case.status} ({case.reason})"
        if why := why_disqualified(case, result):
            what = _name_of(case) + view.on(case.device)
            found.failures[what] = f"{what}: disqualified ({why})"
        elif figure := _figure(undisturbed.case_of(case)):
            section = sections.get(benchmark or "", usual)
            metric = MetricKey(section, _name_of(case), figure[1], benchmark)
            figures[case.device, known.setdefault(metric, metric)].append(figure[0])
        found.disturbed |= any(each.code == "contended" for each in case.warnings)
    for (device, metric), values in figures.items():
        found.values.setdefault(device, {})[metric] = median(values)
    if not (qualification or any(case.status == "ok" or case.failed for case in result.results)):
        why = some((case.reason or case.status for case in result.results), 2) or "it has none"
        found.failures["every case"] = f"None of its cases ran: {why}"
    if qualification and qualification.health:
        failing = [x for x in qualification.health.findings if x.outcome == "fail" or is_fault(x)]
        found.failures.update({text: text for _, text in scorecard.merged(failing)})
    return found
