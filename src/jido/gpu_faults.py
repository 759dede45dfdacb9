"""The faults that one reading of a GPU shows, for `info`, `inspect` and `qualify` alike.

Each rule gives the rest of a sentence about that GPU, or None where it sees no fault.
"""

from jido.schema.device import Device, GpuReading
from jido.wording import some

MANY_REPLAYS = 100
_HOT_C = 90
_LEAST_SHARED_MEMORY_BYTES = 1 << 30


def narrow_link(gpu: Device, width: int | None) -> str | None:
    """The generation is no evidence: a healthy link drops to the first when idle."""
    if not (width and gpu.pcie_max_width and width < gpu.pcie_max_width):
        return None
    remedy = "Many rented machines are wired so. If you were promised more, ask the provider."
    if gpu.virtualization == "none":
        remedy = "If that holds under load and the machine is yours, reseat it or use a wider slot."
    return (
        f"has a PCIe link of x{width}, and could have x{gpu.pcie_max_width}, so copies to it are "
        f"slower. {remedy}"
    )


def slow_link(gpu: Device, generation_under_load: int) -> str | None:
    if generation_under_load >= (gpu.pcie_max_generation or 0):
        return None
    return (
        f"kept its PCIe link at generation {generation_under_load} under load, though the card "
        f"and its slot have generation {gpu.pcie_max_generation}, so copies to it are slower. Have "
        "its seating, its riser and the BIOS's link speed checked."
    )


def power_capped(gpu: Device) -> str | None:
    if not gpu.power_is_lowered:
        return None
    command = "amd-smi set --gpu all --power-cap" if gpu.vendor == "amd" else "nvidia-smi -pl"
    return (
        f"is limited to {gpu.power_limit_w:g} W of its usual {gpu.default_power_limit_w:g} W. "
        f"Raise it with {command} {gpu.default_power_limit_w:g}, or ask the machine's owner."
    )


def ecc_errors(uncorrected: int | None) -> str | None:
    """Counts over a card's life are no fault. Those since the driver loaded call for a reset."""
    if not uncorrected:
        return None
    return (
        f"has had {uncorrected} uncorrected memory errors since its driver loaded. Reset it, and "
        "have it replaced if they return."
    )


def ecc_off(enabled: bool | None) -> str | None:
    return "has ECC off, so memory errors go unseen." if enabled is False else None


def remap_failed(reading: GpuReading) -> str | None:
    return "could not replace a bad memory row. Return it." if reading.remap_failed else None


def remap_pending(reading: GpuReading) -> str | None:
    if not reading.remap_pending or reading.remap_failed:
        return None
    return "has a memory repair that waits for a reset of this GPU."


def beyond_repair(reading: GpuReading) -> str | None:
    if not reading.beyond_repair:
        return None
    return "has more memory errors than its driver can repair. Return it."


def needs_reset(reading: GpuReading) -> str | None:
    if not reading.needs_reset:
        return None
    return (
        "needs a reset, says its driver. Look for Xid errors in the kernel log, then run "
        "nvidia-smi -r or reboot."
    )


def failed_readings(reading: GpuReading) -> str | None:
    if not reading.failed:
        return None
    return (
        f"answers with an error for its {some(reading.failed, 6)}. Look for Xid errors in the "
        "kernel log, and power the machine off and on."
    )


def throttled(gpu: Device, reading: GpuReading) -> str | None:
    """The power cap is how a busy GPU normally runs, and is no fault."""
    reasons = set(reading.clock_reasons or ())
    # Laptops report a software thermal slowdown while they idle.
    if "gpu_idle" in reasons:
        reasons.discard("sw_thermal_slowdown")
    if "hw_power_brake_slowdown" in reasons:
        cause, remedy = "a hardware slowdown, the power brake", "the power supply and its cables"
    elif reasons & {"hw_thermal_slowdown", "sw_thermal_slowdown"}:
        cause, remedy = "heat", "the fans and the airflow"
    elif "hw_slowdown" in reasons:
        cause, remedy = "a hardware slowdown", "the power supply and the cooling"
    else:
        return None
    most = f" of {gpu.max_clock_mhz:g}" if gpu.max_clock_mhz else ""
    clock = f", at {reading.clock_mhz:g}{most} MHz" if reading.clock_mhz else ""
    return f"has its clock held down by {cause}{clock}. If that lasts, check {remedy}."


def hot(temperature_c: float | None) -> str | None:
    """For output that does not say whether heat slows the GPU."""
    if temperature_c is None or temperature_c < _HOT_C:
        return None
    return f"is at {temperature_c:g} C, where many GPUs slow down. Check the fans and the airflow."


def sliced(gpu: Device) -> str | None:
    return None if gpu.is_whole else "is a slice of a GPU, not a whole one."


def dead_link(active: int, most_beside: int) -> str | None:
    if active >= most_beside:
        return None
    return f"has {active} of its NVLinks up, and the GPUs beside it have {most_beside}."


def few_links(active: int, built: int | None) -> str | None:
    if not built or active >= built:
        return None
    return f"has {active} of its {built} NVLinks up. That is normal only on part of a board."


def small_shared_memory(free_bytes: int, gpus: int) -> str | None:
    """A whole sentence, since it is about the node."""
    if free_bytes >= _LEAST_SHARED_MEMORY_BYTES or gpus < 2:
        return None
    return (
        f"/dev/shm has {free_bytes >> 20} MiB free, and collectives may need more. "
        "Start the container with --shm-size=1g or --ipc=host."
    )
