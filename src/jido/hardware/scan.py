"""Run the probes side by side, and put their answers together."""

import os
import platform
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from pydantic import ValidationError

from jido.errors import JidoError, UsageError
from jido.hardware import cgroup, devices, identity, memory
from jido.hardware.amd import survey_amd
from jido.hardware.cpu import read_cpu
from jido.hardware.findings import findings
from jido.hardware.formats import macos, sycl
from jido.hardware.host import Host, LiveHost
from jido.hardware.node_health import add_health
from jido.hardware.nvidia import survey_nvidia
from jido.hardware.recording import RecordingHost, Replay
from jido.hardware.software import read_environment
from jido.hardware.survey import Survey
from jido.schema.machine import Machine, Scan

PathLike = str | os.PathLike[str]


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
            host_id=host.fact("host_id", identity.host_id),
            cpu=read_cpu(host),
            memory_bytes=memory.total_bytes(host),
            installed_memory_bytes=memory.installed_bytes(host),
            memory_limit_bytes=cgroup.memory_limit_bytes(host),
        )
        surveys = [future.result() for future in surveying]
        environment = reading.result()
    machine.devices, machine.hidden_devices = devices.join(bus, surveys)
    machine.fingerprint = identity.fingerprint(machine, bus)
    if machine.cpu.family:
        machine.former_fingerprint = identity.fingerprint(machine, bus, with_family=False)
    for survey in surveys:
        environment.tools.update(sorted(survey.tools.items()))
    found = [
        *(each for survey in surveys for each in survey.findings),
        *findings(machine, environment),
    ]
    environment.findings = list({each.message: each for each in found}.values())
    add_health(host, machine, environment)
    return Scan(machine=machine, environment=environment)
