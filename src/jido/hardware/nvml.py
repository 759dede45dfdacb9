"""NVIDIA GPUs as NVML describes them, through the probe."""

import json
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Literal

from jido.hardware.formats import errors, values
from jido.hardware.formats.nvidia_health import reasons_of
from jido.hardware.formats.nvidia_query import note_sharing, pci_id
from jido.hardware.host import Host
from jido.hardware.peaks import architecture_of
from jido.hardware.survey import Survey
from jido.schema.device import Device, GpuReading, GpuState, MigSlice

Answers = dict[int | None, dict[str, Any]]

_RETRIES = 3
_EXCLUSIVE_MODES = (1, 3)
_VIRTUALIZATION: dict[Any, Literal["none", "passthrough", "vgpu", "host"]] = {
    0: "none",
    1: "passthrough",
    2: "vgpu",
    3: "host",
    4: "host",
}


def _answers(output: str) -> tuple[Answers, str | None]:
    """The values by GPU and query, and the query that was never answered."""
    answers: Answers = defaultdict(dict)
    pending = None
    for line in output.splitlines():
        with suppress(ValueError, TypeError):
            gpu, query, *value = json.loads(line)
            pending = None if value else str(query)
            answers[gpu].update(dict.fromkeys([query], *value) if value else {})
    return answers, pending


def read_nvml(host: Host, survey: Survey) -> tuple[list[Device], bool]:
    """The GPUs, and whether the list is whole. A query that kills the probe is left out."""
    skipped: list[str] = []
    hangs = 0
    while True:
        run = host.run(["nvml_probe.py", *skipped])
        answers, pending = _answers(run.stdout)
        hangs += run.state == "hung"
        if pending is None or len(skipped) == _RETRIES or hangs > 1:
            break
        skipped.append(pending)
    system = answers.pop(None, {})
    error = system.get("error")
    if run.state == "missing" or error == "NVML Shared Library Not Found":
        survey.missing("nvml")
        return [], False
    faults = [f"NVML: {each['error']}" for each in (system, *answers.values()) if "error" in each]
    if complaints := errors.read("\n".join(faults)):
        survey.findings += complaints.findings
    devices = [_device(system, gpu) for gpu in answers.values() if gpu and "error" not in gpu]
    if system.get("done"):
        survey.answered("nvml", len(devices), system.get("driver"))
    else:
        survey.failed("nvml", error or run.complaint)
    named = all(device.name and device.pci_address for device in devices)
    return devices, bool(system.get("done")) and named


def _reading(gpu: dict[str, Any]) -> GpuReading:
    # Before Ampere, pages are retired instead of rows being remapped.
    *_, pending, failed = gpu.get("remapped_rows") or (gpu.get("retirement_pending"), None)
    return GpuReading(
        clock_mhz=gpu.get("current_clock") or None,
        clock_reasons=None if gpu.get("reasons") is None else reasons_of(gpu["reasons"]),
        remap_pending=None if pending is None else bool(pending),
        remap_failed=None if failed is None else bool(failed),
        needs_reset=gpu.get("needs_reset"),
        pcie_replays=gpu.get("replays"),
        nvlink_recoveries=gpu.get("recoveries"),
        tenants=gpu.get("tenants"),
    )


def read_state(host: Host, uuid: str, names: Mapping[str, str]) -> GpuState:
    """`names` has the id of each GPU in the checkup, by UUID."""
    peers = [peer for peer in names if peer != uuid]
    try:
        gpu = json.loads(host.run(["nvml_probe.py", "--checkup", uuid, *peers]).stdout)
    except ValueError:
        return GpuState()
    rows = gpu.get("remapped_rows")
    return GpuState(
        **dict(_reading(gpu)),
        answers=gpu["answers"],
        ecc={name: n for name, n in gpu.get("ecc_counts", {}).items() if n is not None},
        remapped_rows=sum(rows[:2]) if rows else gpu.get("retired_pages"),
        nvlink_active_links=gpu.get("nvlinks"),
        nvlink_errors=gpu.get("recoveries"),
        nvlink_errors_read=gpu.get("recoveries") is not None,
        pcie_width=gpu.get("width") or None,
        paths={names[peer]: path for peer, path in gpu.get("paths", {}).items()},
    )


def _device(system: dict[str, Any], gpu: dict[str, Any]) -> Device:
    address, ids = gpu.get("pci") or (None, 0)
    cuda, capability = system.get("cuda"), gpu.get("capability")
    limit_mw = gpu.get("enforced_limit_mw") or gpu.get("limit_mw")
    mode = gpu.get("compute_mode")
    device = Device(
        vendor="nvidia",
        name=values.text(gpu.get("name")),
        uuid=values.text(gpu.get("uuid")),
        pci_address=values.pci_address(address),
        pci_id=pci_id(f"{ids:08x}") if ids else None,
        driver_version=values.version(system.get("driver")),
        cuda_version=f"{cuda // 1000}.{cuda % 1000 // 10}" if cuda else None,
        compute_capability="{}.{}".format(*capability) if capability else None,
        max_clock_mhz=gpu.get("clock") or None,
        memory_bytes=gpu.get("memory") or None,
        memory_clock_mhz=gpu.get("memory_clock") or None,
        memory_bus_bits=gpu.get("bus_bits") or None,
        ecc_enabled=gpu.get("ecc"),
        ecc_uncorrected_errors=gpu.get("uncorrected"),
        power_limit_w=limit_mw / 1000 if limit_mw else None,
        default_power_limit_w=(gpu.get("default_limit_mw") or 0) / 1000 or None,
        pcie_max_generation=gpu.get("generation") or None,
        pcie_width=gpu.get("width") or None,
        pcie_max_width=gpu.get("max_width") or None,
        nvlink_active_links=gpu.get("nvlinks"),
        virtualization=_VIRTUALIZATION.get(gpu.get("virtualization")),
        exclusive=None if mode is None else mode in _EXCLUSIVE_MODES,
        reading=_reading(gpu),
        mig_enabled=gpu.get("mig"),
        mig_slices=[
            MigSlice(
                profile=(part["name"] or "").partition("MIG ")[2] or None,
                uuid=part["uuid"],
                memory_bytes=part["memory"],
                sm_count=part["sm_count"],
            )
            for part in gpu.get("slices") or []
        ],
    )
    note_sharing(device)
    # NVML has no SM count, but its core count gives one where the architecture is known.
    cores, lanes = gpu.get("cores"), architecture_of(device).get("lanes")
    if cores and lanes and cores % lanes == 0 and device.virtualization != "vgpu":
        device.sm_count = cores // lanes
    return device
