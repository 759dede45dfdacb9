"""Run the probes side by side, and put their answers together."""

import json
import os
import platform
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from hashlib import sha256
from pathlib import Path

import psutil
from pydantic import ValidationError

from jido.errors import JidoError, UsageError
from jido.hardware import devices, resources
from jido.hardware.amd import survey_amd
from jido.hardware.cpu import read_cpu
from jido.hardware.findings import findings
from jido.hardware.formats import macos, sycl
from jido.hardware.host import Host, LiveHost
from jido.hardware.network import read_network
from jido.hardware.node_health import add_health
from jido.hardware.nvidia import survey_nvidia
from jido.hardware.recording import RecordingHost, Replay
from jido.hardware.software import read_environment
from jido.hardware.survey import Survey
from jido.schema.device import Device
from jido.schema.machine import Machine, Scan

_GIB = 1 << 30

PathLike = str | os.PathLike[str]


def _memory_gib(machine: Machine) -> float | None:
    """The fitted size that a reported one stands for: the next of 8, 10, 12, 14, 16, 20, ...

    Firmware and kernel hold back a varying few percent, and address holes can add a little.
    Linux's count of memory blocks does not vary, so it can tell other sizes apart too.
    """
    reported = (machine.installed_memory_bytes or machine.memory_bytes or 0) / _GIB
    sizes = (step * 2.0**power for power in range(-4, 24) for step in (1, 1.25, 1.5, 1.75))
    fitted = next((size for size in sizes if reported <= size * 1.04), None)
    if machine.installed_memory_bytes and fitted and reported < fitted * 0.96:
        return round(reported, 0)
    return fitted if reported else None


def fingerprint(machine: Machine, bus: Sequence[Device], with_family: bool = True) -> str:
    """Leaves out all that changes while the hardware does not: limits, clocks, flags, drivers.

    Devices count by PCI id, since drivers rename them, and from the bus where it shows them,
    since it shows them all whatever the container, the variables or the driver's state.
    """
    cpu = machine.cpu
    on_bus = {(device.vendor, device.kind) for device in bus}
    listed = [*machine.devices, *machine.hidden_devices]
    devices = [*bus, *(each for each in listed if (each.vendor, each.kind) not in on_bus)]
    # Arm's part numbers, not their names, which a later table may add.
    parts = sorted(core.part for core in cpu.core_types if core.part)
    profile: dict[str, object] = {
        "cpu": [parts or cpu.model, cpu.physical_cores, cpu.logical_cores],
        "memory_gib": _memory_gib(machine),
        "devices": sorted(map(_device_model, devices)),
    }
    if with_family and cpu.family:
        profile["cpu_generation"] = [cpu.family, cpu.model_number]
    return sha256(json.dumps(profile, sort_keys=True).encode()).hexdigest()


def _device_model(device: Device) -> str:
    # Apple sells one name with several core counts.
    return device.pci_id or f"{device.name} {device.sm_count if device.vendor == 'apple' else ''}"


def host_id() -> str:
    """Cloned images share a machine id, so the name is mixed in. The id keeps it unguessable."""
    secret = LiveHost().read("/etc/machine-id")
    if not secret:
        interfaces = psutil.net_if_addrs().values()
        links = [
            entry.address for each in interfaces for entry in each if entry.family == psutil.AF_LINK
        ]
        # Addresses with bit 1 of the first byte set are made up, and change.
        secret = min((a for a in links if a[1:2] in "048cC" and a.strip("0:-")), default="")
    return sha256(f"jido host\0{secret}\0{platform.node()}".encode()).hexdigest()[:32]


def scan(*, record: PathLike | None = None, replay: PathLike | None = None) -> Scan:
    """Describe this machine and its ML software, without importing any framework.

    `record` saves all that was read into a new folder, and `replay` describes such a folder.
    """
    if record is not None and replay is not None:
        raise UsageError("choose one of --record and --replay.")
    if replay is not None:
        try:
            return scan_host(Replay(Path(replay)))
        except (ValidationError, TypeError, AttributeError, KeyError) as error:
            raise JidoError(
                f"{replay} holds a value of the wrong type. Record it again."
            ) from error
    if record is None:
        return scan_host(LiveHost())
    recorder = RecordingHost(LiveHost(), Path(record))
    try:
        return scan_host(recorder)
    finally:
        recorder.save()  # A scan that fails is the one most worth reporting.


def _survey_intel(host: Host) -> Survey:
    survey = Survey()
    survey.devices = survey.ask(host, ["sycl-ls"], sycl.read)
    return survey


def _survey_apple(host: Host) -> Survey:
    survey = Survey()
    if host.fact("system", platform.system) == "Darwin":
        command = ["system_profiler", "SPDisplaysDataType"]
        survey.devices = survey.ask(host, command, macos.read_system_profiler)
    return survey


def scan_host(host: Host) -> Scan:
    vendors = (survey_nvidia, survey_amd, _survey_intel, _survey_apple)
    with ThreadPoolExecutor(len(vendors) + 1) as pool:
        surveying = [pool.submit(survey, host) for survey in vendors]
        reading = pool.submit(read_environment, host)
        bus = devices.read_bus(host)
        machine = Machine(
            fingerprint="",
            host_id=host.fact("host_id", host_id),
            cpu=read_cpu(host),
            memory_bytes=resources.total_bytes(host),
            installed_memory_bytes=resources.installed_bytes(host),
            memory_limit_bytes=resources.memory_limit_bytes(host),
        )
        surveys = [future.result() for future in surveying]
        environment = reading.result()
    machine.devices, machine.hidden_devices = devices.join(bus, surveys)
    machine.network = read_network(host, machine)
    machine.fingerprint = fingerprint(machine, bus)
    if machine.cpu.family:
        machine.former_fingerprint = fingerprint(machine, bus, with_family=False)
    for survey in surveys:
        environment.tools.update(sorted(survey.tools.items()))
    found = [
        *(each for survey in surveys for each in survey.findings),
        *findings(machine, environment),
    ]
    environment.findings = list({each.message: each for each in found}.values())
    add_health(host, machine, environment)
    return Scan(machine=machine, environment=environment)
