"""What in a scan will cost the user speed or a device, each with its remedy."""

from collections import Counter
from collections.abc import Iterator, Sequence

from jido.hardware import node_health
from jido.schema.device import Device
from jido.schema.machine import Cpu, Environment, Machine
from jido.schema.record import Notice

_BUILDS = {"nvidia": "cuda", "amd": "rocm", "intel": "xpu"}
# From NVIDIA's "CUDA Compatibility": any driver of a major release runs all its minor ones.
_FIRST_DRIVER = {11: 450, 12: 525, 13: 580}
_RUNTIMES = {
    "nvidia": "Install the driver's utilities or, in a container, pass the GPU in (--gpus all)",
    "amd": "To compute on it, install ROCm",
    "intel": "To compute on it, install Intel's compute runtime; sycl-ls comes with oneAPI",
}


def findings(machine: Machine, environment: Environment) -> Iterator[Notice]:
    yield from device_findings(machine.devices)
    if unlisted := [d.pci_address or d.id for d in machine.hidden_devices if d.state != "ready"]:
        yield Notice(
            code="not_listed",
            message=f"The driver leaves out the GPU at {', '.join(unlisted)}. That is normal in a "
            "container or a batch job. Otherwise it failed to start: read the kernel log.",
        )
    yield from _builds(machine.devices, environment)
    yield from _cpu(machine.cpu, environment)
    for name, tool in environment.tools.items():
        if tool.state == "failed":
            message = f"{name} {tool.reason}. Devices or facts may be missing from this map."
            yield Notice(code="tool_failed", message=message.replace("..", "."))


def device_findings(devices: Sequence[Device]) -> Iterator[Notice]:
    idle = Counter(
        (
            device.state,
            device.vendor,
            device.name or f"{device.vendor} GPU {device.pci_id}",
            device.kernel_driver,
        )
        for device in devices
        if device.state != "ready"
    )
    for (state, vendor, name, driver), count in idle.items():
        what = f"{count} x {name}" if count > 1 else name
        if state == "no_driver":
            held = f" ({driver} holds it)" if driver else ""
            message = f"{what} is on the bus with no working driver{held}. Install the vendor's."
            yield Notice(code="no_driver", message=message)
        else:
            message = f"{what} has a driver, but no vendor tool lists it. {_RUNTIMES[vendor]}."
            yield Notice(code="no_runtime", message=message)
    yield from node_health.faults(devices)


def _builds(devices: Sequence[Device], environment: Environment) -> Iterator[Notice]:
    gpus = [d for d in devices if d.kind == "gpu" and d.state == "ready" and d.vendor in _BUILDS]
    pytorch = environment.backends.get("pytorch")
    wanted = [_BUILDS[gpu.vendor] for gpu in gpus]
    if gpus and pytorch and pytorch.build and pytorch.build.split()[0] not in wanted:
        built = "a CPU-only build" if pytorch.build == "cpu" else f"built for {pytorch.build}"
        yield Notice(
            code="cpu_only_pytorch" if pytorch.build == "cpu" else "wrong_pytorch_build",
            message=f"PyTorch is {built}, so it cannot use {gpus[0].name or gpus[0].id}. "
            f"Install its {wanted[0].upper()} build.",
        )
    driver = next((gpu for gpu in gpus if gpu.cuda_version), None)
    for name, backend in environment.backends.items():
        kind, _, version = (backend.build or "").partition(" ")
        if driver and driver.cuda_version and kind == "cuda" and version[:1].isdecimal():
            needed, supported = (int(text.split(".")[0]) for text in (version, driver.cuda_version))
            if needed > supported:
                first = f" to {_FIRST_DRIVER[needed]} or later" if needed in _FIRST_DRIVER else ""
                yield Notice(
                    code="driver_too_old",
                    message=f"{name} is built for CUDA {version}, and the driver "
                    f"goes up to CUDA {driver.cuda_version}. Upgrade the driver{first}, or install "
                    f"a CUDA {supported} build.",
                )


def _cpu(cpu: Cpu, environment: Environment) -> Iterator[Notice]:
    cores = cpu.affinity_cores or cpu.logical_cores
    if cpu.quota_cores and cores and cpu.quota_cores < cores:
        yield Notice(
            code="cpu_quota",
            message=f"A CPU quota allows {cpu.quota_cores:g} of the {cores} cores that programs "
            "see, so they start too many threads and are throttled. Set "
            f"OMP_NUM_THREADS={cpu.usable_cores}, or raise the quota.",
        )
    saving = (cpu.governor or "").startswith(("powersave", "conservative"))
    if saving and cpu.governor != "powersave (performance)":
        yield Notice(
            code="power_saving_governor",
            message=f"The CPU governor is {cpu.governor}, so clocks rise late or not at all. "
            "For steady timings: sudo cpupower frequency-set -g performance",
        )
    pinned = environment.variables.get("OPENBLAS_CORETYPE", "")
    if "avx512f" in cpu.flags and pinned.lower() in ("haswell", "zen", "sandybridge", "nehalem"):
        yield Notice(
            code="blas_held_back",
            message=f"OPENBLAS_CORETYPE={pinned} keeps NumPy from this CPU's AVX-512. "
            "Unset it, unless an old OpenBLAS needs it.",
        )
