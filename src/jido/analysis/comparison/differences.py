"""What differs between two runs, other than their times."""

from collections import Counter
from collections.abc import Iterator

from jido.schema.comparison import Difference
from jido.schema.machine import Cpu
from jido.schema.result import Result

_SETTINGS = (
    *("threads", "processes", "budget_s", "timeout_s"),
    *("warmup", "iterations", "stat", "check_only"),
)


def generation(cpu: Cpu) -> str:
    return f"family {cpu.family}, model {cpu.model_number}" if cpu.family else ""


def facts_of(result: Result) -> Iterator[tuple[str, str, object]]:
    machine, environment, settings = result.machine, result.environment, result.settings
    cpu = machine.cpu
    yield "hardware", "fingerprint", machine.fingerprint[:12]
    yield "hardware", "machine", machine.id
    yield "hardware", "cpu", cpu.model
    yield "hardware", "physical cores", cpu.physical_cores
    yield "hardware", "usable cores", cpu.usable_cores
    yield "hardware", "cpu flags", " ".join(cpu.flags)
    memory = machine.installed_memory_bytes or machine.memory_bytes
    yield "hardware", "memory", memory and f"{memory / 2**30:.0f} GiB"
    for name, count in Counter(device.name or device.kind for device in machine.devices).items():
        yield "hardware", name, count
    for device in machine.devices:
        yield "software", f"{device.vendor} driver", device.driver_version
    for name in ("jido", "python", "os"):
        yield "software", name, getattr(environment, name)
    for env, backends in [
        ("", environment.backends),
        *((f"@{name}", other.backends) for name, other in environment.envs.items()),
    ]:
        for name, software in backends.items():
            if software.available:
                yield "software", name + env, software.version or "yes"
    for name, value in environment.variables.items():
        yield "settings", name, value
    for name in _SETTINGS:
        yield "settings", name, getattr(settings, name)
    for kernel in settings.kernel:
        yield "software", f"kernel {kernel.name}", f"sha256 {kernel.sha256[:8]}"
    for program in settings.external:
        yield "software", f"program {program.name}", " ".join(program.command)
    yield "software", "operation files", " ".join(file.sha256[:8] for file in settings.op)
    if result.load and (asked := settings.load):
        server = result.load.server
        yield "hardware", "server", None if server.is_local else server.host
        yield "software", "server", server.engine
        yield "software", "served model", server.model
        yield "settings", "requests", asked.workload
        yield "settings", "max_ttft_s", asked.max_ttft_s
        yield "settings", "max_tpot_s", asked.max_tpot_s
    yield "settings", "complete", result.complete


def differences(a: Result, b: Result) -> list[Difference]:
    left, right = (
        {
            (section, name): str(value)
            for section, name, value in facts_of(side)
            if value not in (None, "")
        }
        for side in (a, b)
    )
    if a.machine.cpu.family and b.machine.cpu.family:  # The first release stored none.
        left["hardware", "cpu generation"] = generation(a.machine.cpu)
        right["hardware", "cpu generation"] = generation(b.machine.cpu)
    if a.machine.same_hardware(b.machine):  # An older release's fingerprint of it differs.
        for side in (left, right):
            side.pop(("hardware", "fingerprint"), None)
    return [
        Difference(section=key[0], name=key[1], a=left.get(key), b=right.get(key))
        for key in sorted(left | right, key=lambda key: key[0])
        if left.get(key) != right.get(key)
    ]
