"""What `jido info` found."""

from collections import Counter
from collections.abc import Mapping

from jido.report import devices, units
from jido.report.document import Cell, Document, Facts, Note, Section
from jido.schema.machine import Scan, Software


def _describe(software: Software) -> Cell:
    if not software.available:
        return Cell(f"unavailable: {software.reason}", "warn")
    checked = (
        f"{name} {'ok' if said == 'ok' else 'FAILS'}"
        for name, said in (software.devices or {}).items()
    )
    build = software.build and f"built for {software.build}"
    what = units.joined(
        software.version or "installed", build, software.managed and "from jido setup"
    )
    notes = [software.reason, "checked: " + ", ".join(checked) if software.devices else None]
    return Cell("; ".join(filter(None, [what, *notes])))


def _software(title: str, found: Mapping[str, Software]) -> Section:
    absent = [
        n for n, each in found.items() if not each.available and each.reason == "not installed"
    ]
    pairs = [(name, _describe(each)) for name, each in found.items() if name not in absent]
    if absent:
        pairs.append(("not installed", Cell(", ".join(absent), "dim")))
    return Section(title, [Facts(pairs)] if pairs else [])


def document(scan: Scan) -> Document:
    machine, environment = scan.machine, scan.environment
    found = list(devices.device_pairs(machine.devices))
    if hidden := Counter(each.name or f"{each.vendor} GPU" for each in machine.hidden_devices):
        names = ", ".join(f"{count} x {name}" for name, count in hidden.items())
        found.append(("hidden", Cell(f"{names}, by a container or a variable", "dim")))
    findings = [Note(each.message, "warn", "-") for each in environment.findings]
    covered = devices.coverage_pairs(environment.checked, environment.not_checked)
    ports = list(devices.network_pairs(machine.network))
    sections = [
        Section("Machine", [Facts(devices.host_pairs(machine, environment))]),
        Section("Devices", [Facts(found or [("none", "No GPU, NPU or FPGA was found.")])]),
        Section("Network", [Facts(ports)] if ports else []),
        Section("GPU health" if machine.devices else "Health", [Facts(covered)] if covered else []),
        _software(f"Backends (Python {environment.python})", environment.backends),
        _software("Compilers", environment.compilers),
        _software("Vendor tools", environment.tools),
        Section("Findings", findings or [Note("None.")]),
    ]
    return Document("", "", [section for section in sections if section.blocks])
