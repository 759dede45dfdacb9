"""Ask NVML about GPUs, and print its answers as JSON. What cannot be read is null.

    nvml_probe.py [QUERY...]                  Every GPU, leaving out these queries
    nvml_probe.py --checkup UUID [PEER...]    One GPU's error counters, links and tenants
    nvml_probe.py --watch UUID SECONDS        Samples of one GPU, until nobody reads

Recordings hold the first form's output under this file's name, so both must stay as they are.
"""

import json
import os
import sys
import time
from collections.abc import Callable
from functools import partial
from itertools import count
from typing import Any

import pynvml as nvml

_ECC = {
    "corrected_volatile": (0, 0),
    "uncorrected_volatile": (1, 0),
    "corrected_aggregate": (0, 1),
    "uncorrected_aggregate": (1, 1),
}
_RETIREMENT_CAUSES = (0, 1)
_LINK_RECOVERIES = 1
# NVML_FI_DEV_NVLINK_COUNT_LINK_RECOVERY_EVENTS, the sum of 213 and 214. Old bindings lack it.
_RECOVERY_EVENTS = 215
_VALUE_MEMBERS = ("dVal", "uiVal", "ulVal", "ullVal", "sllVal", "siVal", "usVal")
_P2P_BY_NVLINK, _P2P_OK = 2, 0
_PATHS = {0: "X", 10: "PIX", 20: "PXB", 30: "PHB", 40: "NODE", 50: "SYS"}
_GONE = (nvml.NVML_ERROR_GPU_IS_LOST, nvml.NVML_ERROR_RESET_REQUIRED)
_PROCESSES_EVERY_S = 0.1
_MOST_EVENTS = 100


def _or_none(call: Callable[..., Any], *arguments: Any, raising: tuple[int, ...] = ()) -> Any:
    try:
        return call(*arguments)
    except UnicodeDecodeError:  # A WSL driver returns garbage for the name.
        return None
    except nvml.NVMLError as error:
        if error.value in raising:
            raise
        return None


_unless_gone = partial(_or_none, raising=_GONE)


def _pci(gpu: Any) -> list[Any]:
    info = nvml.nvmlDeviceGetPciInfo(gpu)
    return [info.busId or f"{info.domain:04x}:{info.bus:02x}:{info.device:02x}.0", info.pciDeviceId]


def _link_states(gpu: Any, ask: Callable[..., Any] = _or_none) -> list[int | None]:
    return [ask(nvml.nvmlDeviceGetNvLinkState, gpu, n) for n in range(nvml.NVML_NVLINK_MAX_LINKS)]


def _active(states: list[int | None]) -> int | None:
    return None if set(states) == {None} else states.count(1)


def _recoveries_of(gpu: Any, link: int) -> Any:
    """From Blackwell on, only the field is supported."""
    count = _unless_gone(nvml.nvmlDeviceGetNvLinkErrorCounter, gpu, link, _LINK_RECOVERIES)
    if count is not None:
        return count
    (field,) = nvml.nvmlDeviceGetFieldValues(gpu, [(_RECOVERY_EVENTS, link)])
    if field.nvmlReturn:
        raise nvml.NVMLError(field.nvmlReturn)
    return int(getattr(field.value, _VALUE_MEMBERS[field.valueType]))


def _recoveries(gpu: Any) -> int | None:
    counts = [_recoveries_of(gpu, link) for link, up in enumerate(_link_states(gpu)) if up]
    return sum(counts) if counts else None


def _clock_reasons(gpu: Any) -> Any:
    """Drivers before 535 have only the old name, which CUDA 14 is to drop."""
    for kind in ("Event", "Throttle"):
        ask = getattr(nvml, f"nvmlDeviceGetCurrentClocks{kind}Reasons", None)
        if ask and (reasons := _or_none(ask, gpu)) is not None:
            return reasons
    return None


def _slices(gpu: Any) -> list[dict[str, Any]]:
    found = []
    for index in range(nvml.nvmlDeviceGetMaxMigDeviceCount(gpu)):
        if part := _or_none(nvml.nvmlDeviceGetMigDeviceHandleByIndex, gpu, index):
            memory = _or_none(nvml.nvmlDeviceGetMemoryInfo, part)
            attributes = _or_none(nvml.nvmlDeviceGetAttributes, part)
            described = {
                "name": _or_none(nvml.nvmlDeviceGetName, part),
                "uuid": _or_none(nvml.nvmlDeviceGetUUID, part),
                "memory": memory.total if memory else None,
                "sm_count": attributes.multiprocessorCount if attributes else None,
            }
            found.append(described)
    return found


def _temperature(gpu: Any) -> Any:
    return nvml.nvmlDeviceGetTemperature(gpu, nvml.NVML_TEMPERATURE_GPU)


def _needs_reset(gpu: Any) -> bool | None:
    """Such a GPU still gives its name, and refuses what needs the hardware."""
    try:
        _temperature(gpu)
    except nvml.NVMLError as error:
        return True if error.value in _GONE else None
    return False


def _pids(gpu: Any) -> list[int]:
    return [process.pid for process in nvml.nvmlDeviceGetComputeRunningProcesses(gpu)]


_QUERIES: dict[str, Callable[[Any], Any]] = {
    "uuid": nvml.nvmlDeviceGetUUID,
    "pci": _pci,
    "name": nvml.nvmlDeviceGetName,
    "memory": lambda gpu: nvml.nvmlDeviceGetMemoryInfo(gpu).total,
    "capability": nvml.nvmlDeviceGetCudaComputeCapability,
    "cores": nvml.nvmlDeviceGetNumGpuCores,
    "clock": lambda gpu: nvml.nvmlDeviceGetMaxClockInfo(gpu, nvml.NVML_CLOCK_SM),
    "memory_clock": lambda gpu: nvml.nvmlDeviceGetMaxClockInfo(gpu, nvml.NVML_CLOCK_MEM),
    "bus_bits": nvml.nvmlDeviceGetMemoryBusWidth,
    "enforced_limit_mw": nvml.nvmlDeviceGetEnforcedPowerLimit,
    "limit_mw": nvml.nvmlDeviceGetPowerManagementLimit,
    "default_limit_mw": nvml.nvmlDeviceGetPowerManagementDefaultLimit,
    "generation": nvml.nvmlDeviceGetMaxPcieLinkGeneration,
    "width": nvml.nvmlDeviceGetCurrPcieLinkWidth,
    "max_width": nvml.nvmlDeviceGetMaxPcieLinkWidth,
    "ecc": lambda gpu: nvml.nvmlDeviceGetEccMode(gpu)[0],
    "uncorrected": lambda gpu: nvml.nvmlDeviceGetTotalEccErrors(gpu, *_ECC["uncorrected_volatile"]),
    "virtualization": nvml.nvmlDeviceGetVirtualizationMode,
    "compute_mode": nvml.nvmlDeviceGetComputeMode,
    "mig": lambda gpu: nvml.nvmlDeviceGetMigMode(gpu)[0],
    "slices": _slices,
    "nvlinks": lambda gpu: _active(_link_states(gpu)),
    "needs_reset": _needs_reset,
    "reasons": _clock_reasons,
    "current_clock": lambda gpu: nvml.nvmlDeviceGetClockInfo(gpu, nvml.NVML_CLOCK_SM),
    "remapped_rows": nvml.nvmlDeviceGetRemappedRows,
    "retirement_pending": nvml.nvmlDeviceGetRetiredPagesPendingStatus,
    "replays": nvml.nvmlDeviceGetPcieReplayCounter,
    "recoveries": _recoveries,
    "tenants": lambda gpu: sum(pid != os.getppid() for pid in _pids(gpu)),
}
_SAMPLED: dict[str, Callable[[Any], Any]] = {
    "clock_mhz": _QUERIES["current_clock"],
    "memory_clock_mhz": lambda gpu: nvml.nvmlDeviceGetClockInfo(gpu, nvml.NVML_CLOCK_MEM),
    "power_w": lambda gpu: nvml.nvmlDeviceGetPowerUsage(gpu) / 1000,
    "energy_j": lambda gpu: nvml.nvmlDeviceGetTotalEnergyConsumption(gpu) / 1000,
    "utilization_pct": lambda gpu: nvml.nvmlDeviceGetUtilizationRates(gpu).gpu,
    "temperature_c": _temperature,
    "reasons": _clock_reasons,
    "pcie_width": nvml.nvmlDeviceGetCurrPcieLinkWidth,
    "pcie_generation": nvml.nvmlDeviceGetCurrPcieLinkGeneration,
}


def _say(*line: Any) -> None:
    # Old bindings return bytes where new ones return text.
    print(json.dumps(line, default=lambda raw: raw.decode("utf-8", "replace")), flush=True)


def _ask(index: int | None, query: str, call: Callable[..., Any], *arguments: Any) -> None:
    if query not in sys.argv[1:]:
        _say(index, query)
        _say(index, query, _or_none(call, *arguments))


def _scan() -> None:
    """A line `[gpu, query]` goes before each `[gpu, query, value]`, to show which one crashed.

    `gpu` is null for facts of the system.
    """
    try:
        nvml.nvmlInit()
        gpus = nvml.nvmlDeviceGetCount()
    except nvml.NVMLError as error:
        _say(None, "error", str(error))
        return
    _say(None, "count", gpus)
    _ask(None, "driver", nvml.nvmlSystemGetDriverVersion)
    _ask(None, "cuda", nvml.nvmlSystemGetCudaDriverVersion)
    for index in range(gpus):
        try:
            gpu = nvml.nvmlDeviceGetHandleByIndex(index)
        except nvml.NVMLError as error:
            _say(index, "error", str(error))
            continue
        for query, call in _QUERIES.items():
            _ask(index, query, call, gpu)
    _say(None, "done", True)


def _path(gpu: Any, uuid: str) -> str | None:
    try:
        peer = nvml.nvmlDeviceGetHandleByUUID(uuid)
        if _unless_gone(nvml.nvmlDeviceGetP2PStatus, gpu, peer, _P2P_BY_NVLINK) == _P2P_OK:
            return "NV"
        return _PATHS.get(nvml.nvmlDeviceGetTopologyCommonAncestor(gpu, peer))
    except nvml.NVMLError:
        return None


def _state(gpu: Any, peers: list[str]) -> dict[str, Any]:
    """Under the names of the scan's queries, where it has them."""
    ecc = {k: _unless_gone(nvml.nvmlDeviceGetTotalEccErrors, gpu, *v) for k, v in _ECC.items()}
    pids = _unless_gone(_pids, gpu)
    found: dict[str, Any] = {"ecc_counts": ecc, "tenants": None if pids is None else len(pids)}
    found["remapped_rows"] = _unless_gone(nvml.nvmlDeviceGetRemappedRows, gpu)
    if not found["remapped_rows"]:
        pages = [_unless_gone(nvml.nvmlDeviceGetRetiredPages, gpu, c) for c in _RETIREMENT_CAUSES]
        found["retired_pages"] = None if None in pages else sum(map(len, pages))
        found["retirement_pending"] = _unless_gone(_QUERIES["retirement_pending"], gpu)
    return found | {
        "nvlinks": _active(_link_states(gpu, _unless_gone)),
        **{name: _unless_gone(_QUERIES[name], gpu) for name in ("width", "replays", "recoveries")},
        "paths": {peer: path for peer in peers if (path := _path(gpu, peer))},
    }


def _checkup(uuid: str, peers: list[str]) -> None:
    nvml.nvmlInit()
    try:
        print(json.dumps({"answers": True, **_state(nvml.nvmlDeviceGetHandleByUUID(uuid), peers)}))
    except nvml.NVMLError as error:
        gone = error.value in (*_GONE, nvml.NVML_ERROR_NOT_FOUND)
        print(json.dumps({"answers": False if gone else None}))


def _listen(gpu: Any) -> Any:
    """Xids reach any user this way, also where the kernel log is closed."""
    events = nvml.nvmlEventSetCreate()
    nvml.nvmlDeviceRegisterEvents(gpu, nvml.nvmlEventTypeXidCriticalError, events)
    return events


def _xids(events: Any) -> list[int] | None:
    codes: list[int] = []
    try:
        while len(codes) < _MOST_EVENTS:
            codes.append(nvml.nvmlEventSetWait_v2(events, 0).eventData)
    except nvml.NVMLError as error:
        if error.value != nvml.NVML_ERROR_TIMEOUT:
            return codes or None
    return codes


def _watch(uuid: str, every_s: float) -> None:
    nvml.nvmlInit()
    gpu = nvml.nvmlDeviceGetHandleByUUID(uuid)
    events = _or_none(_listen, gpu)
    for number in count():
        if number % max(round(_PROCESSES_EVERY_S / every_s), 1) == 0:
            pids = _or_none(_pids, gpu)
        values = {name: _or_none(query, gpu) for name, query in _SAMPLED.items()}
        values["xids"] = None if events is None else _xids(events)
        print(json.dumps({"at_s": time.perf_counter(), "pids": pids, **values}), flush=True)
        time.sleep(every_s)


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["--checkup", uuid, *peers]:
            _checkup(uuid, peers)
        case ["--watch", uuid, seconds]:
            _watch(uuid, float(seconds))
        case _:
            _scan()
