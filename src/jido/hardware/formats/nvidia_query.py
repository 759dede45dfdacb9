"""nvidia-smi's three forms of one inventory: `-q -x`, `-q` and `--query-gpu` as CSV.

Each is flattened to dotted keys, so one list of spellings serves them all.
"""

import csv
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal
from xml.etree import ElementTree

from jido import tables
from jido.hardware.formats import nvidia_health, values
from jido.hardware.formats.values import Malformed, first
from jido.schema.device import Device, GpuReading, MigSlice
from jido.schema.inspection import Inspection

Fields = dict[str, str]

_MAX_DEPTH = 6
_VIRTUALIZATION: dict[str, Literal["none", "passthrough", "vgpu", "host"]] = {
    "none": "none",
    "pass_through": "passthrough",
    "vgpu": "vgpu",
    "host_vgpu": "host",
    "host_vsga": "host",
}
_CSV_COLUMNS = re.compile(
    r"(gpu_)?(name|uuid|bus_id)|index|driver_version|compute_cap|gpu_recovery_action"
    r"|(pci|pcie|memory|utilization|power|temperature|clocks|ecc|mig|remapped_rows|retired_pages"
    r"|reset_status|clocks_(event|throttle)_reasons)\.[\w.]+"
)
_IDENTITY = ("index", "host", "uuid", "gpu_uuid", "pci.bus_id", "gpu_bus_id")
_GPU_HEADING = re.compile(r"^[ \t]*GPU ([0-9A-Fa-f]+:[\w:.]+)[ \t]*$", re.MULTILINE)
# Labels by which an excerpt of -q is known.
_OWN_LABEL = re.compile(
    r"^[ \t]*(?:(?:[HS]W (?:Thermal |Power Brake )?Slowdown|Remapping Failure Occurred"
    r"|[SD]RAM Uncorrectable[\w -]{0,10}|SRAM Threshold Exceeded|Pending Page Blacklist"
    r"|GPU Recovery Action|Reset Required|Replays Since Reset|Default Power Limit"
    r"|GPU Current Temp) *:"
    r"|(?:Remapped Rows|GPU Link Info|FB Memory Usage|ECC Errors)$)",
    re.MULTILINE,
)
_SPELLINGS = {
    "name": "product_name name gpu_name",
    "uuid": "uuid gpu_uuid",
    "address": "pci.pci_bus_id pci.bus_id gpu_bus_id",
    "pci_id": "pci.pci_device_id pci.device_id",
    "memory": "fb_memory_usage.total memory.total",
    "clock": "max_clocks.sm_clock max_clocks.sm clocks.max.sm clocks.max.graphics",
    "memory_clock": "max_clocks.mem_clock max_clocks.memory clocks.max.memory clocks.max.mem",
    "limit": "power.current_power_limit power.gpu_ceiling_power_limit.current_power_limit "
    "enforced.power.limit power.enforced_power_limit power.power_limit power.limit "
    "current_power_limit power_limit",
    "default_limit": "power.default_power_limit power.gpu_ceiling_power_limit.default_power_limit "
    "power.default_limit default_power_limit",
    "generation": "pci.pci_gpu_link_info.pcie_gen.max_link_gen "
    "pci.gpu_link_info.pcie_generation.max pcie.link.gen.max",
    "width": "pci.pci_gpu_link_info.link_widths.current_link_width "
    "pci.gpu_link_info.link_width.current link_width.current "
    "gpu_link_info.link_width.current pcie.link.width.current",
    "max_width": "pci.pci_gpu_link_info.link_widths.max_link_width "
    "pci.gpu_link_info.link_width.max link_width.max "
    "gpu_link_info.link_width.max pcie.link.width.max",
    "ecc": "ecc_mode.current_ecc ecc_mode.current ecc.mode.current",
    "mig": "mig_mode.current_mig mig_mode.current mig.mode.current",
    "virtualization": "gpu_virtualization_mode.virtualization_mode",
    "power_draw": "power.power_draw power.instant_power_draw power.instantaneous_power_draw "
    "power.draw power.draw.instant power.average_power_draw power.draw.average",
    "utilization": "utilization.gpu_util utilization.gpu",
    "temperature": "temperature.gpu_temp temperature.gpu_current_temp temperature.gpu",
    "memory_used": "fb_memory_usage.used memory.used",
}


def pci_id(device_and_vendor: Any) -> str | None:
    match = re.fullmatch(r"(?:0x)?([0-9a-f]{4})([0-9a-f]{4})", str(device_and_vendor).lower())
    return f"{match[2]}:{match[1]}" if match else None


def note_sharing(device: Device) -> None:
    """What only the name tells: a vGPU profile such as L4-3Q, or a chip that shares memory."""
    name = device.name or ""
    if name.startswith("GRID ") or re.search(r"-\d+(-\d+)?[QCBA]$", name):
        device.virtualization = device.virtualization or "vgpu"
    if tables.gpu(name).get("unified_memory"):
        device.unified_memory, device.memory_bytes = True, None


def _uncorrected(fields: Fields) -> int | None:
    total = first(
        fields,
        "ecc.errors.uncorrected.volatile.total",
        "ecc_errors.volatile.double_bit.total",
        "volatile.double_bit.total",
    )
    part = (
        r"(ecc_errors\.)?volatile\.\w+_uncorrectable|ecc\.errors\.uncorrected\.volatile\.[ds]ram$"
    )
    parts = [total] if total else [v for k, v in fields.items() if re.match(part, k)]
    known = [n for n in map(values.number, parts) if n is not None]
    return round(sum(known)) if known else None


def read_versions(fields: Mapping[str, str]) -> dict[str, str]:
    """From driver 610 on, the old fields hold a remark and the numbers have new names."""
    spellings = {
        "driver": ("kmd_version", "driver_version"),
        "cuda": ("cuda_umd_version", "cuda_version"),
        "nvml": ("nvml_version", "nvml_library_version"),
    }
    found = {name: values.version(first(fields, *keys)) for name, keys in spellings.items()}
    return {name: version for name, version in found.items() if version}


def _device(found: Inspection, raw: Fields) -> tuple[Device, dict[str, Any]]:
    # The block was renamed in driver 535. module_power_readings repeats its keys, and stays apart.
    fields = {re.sub(r"^(gpu_)?power_readings\.", "power.", k): v for k, v in raw.items()}
    got = {name: first(fields, *spellings.split()) for name, spellings in _SPELLINGS.items()}
    name = None if got["name"] == "ERR!" else values.text(got["name"])
    index = raw.get("index", "")
    taken = not re.fullmatch(r"[0-9]{1,4}", index) or raw.get("host")
    device = Device(
        id=f"gpu:{len(found.devices) if taken else index}",
        vendor="nvidia",
        name=name,
        uuid=values.text(got["uuid"]),
        pci_address=values.pci_address(got["address"]),
        pci_id=pci_id(got["pci_id"]),
        driver_version=found.versions.get("driver"),
        cuda_version=found.versions.get("cuda"),
        compute_capability=values.version(fields.get("compute_cap")),
        max_clock_mhz=values.positive(got["clock"]),
        memory_bytes=values.size_bytes(got["memory"], "MiB"),
        memory_clock_mhz=values.positive(got["memory_clock"]),
        ecc_enabled=values.switch(got["ecc"]),
        ecc_uncorrected_errors=_uncorrected(fields),
        power_limit_w=values.positive(got["limit"]),
        default_power_limit_w=values.positive(got["default_limit"]),
        pcie_max_generation=values.count(got["generation"]),
        pcie_width=values.count(got["width"]),
        pcie_max_width=values.count(got["max_width"]),
        virtualization=_VIRTUALIZATION.get(values.key(got["virtualization"] or "")),
        mig_enabled=values.switch(got["mig"]),
        reading=nvidia_health.reading(fields),
    )
    note_sharing(device)
    return device, {name: got[name] for name in values.READING_UNITS}


class GpuList:
    """Fills an inspection with each GPU once, however often a loop or a paste shows it."""

    def __init__(self, found: Inspection) -> None:
        self.found = found
        self._known: dict[tuple[str | None, ...], Device] = {}

    def add(self, raw: Fields, slices: Sequence[MigSlice] = (), tenants: int | None = None) -> None:
        device, readings = _device(self.found, raw)
        device.mig_slices = list(slices)
        if tenants is not None:
            device.reading = device.reading or GpuReading()
            device.reading.tenants = tenants
        identity = tuple(values.text(raw.get(name)) for name in _IDENTITY)
        kept = self._known.setdefault((*identity, device.name), device) if any(identity) else device
        if kept is device:
            values.add_device(self.found, device, **readings)
        else:
            nvidia_health.keep_worst(kept, device)


def _leaves(element: ElementTree.Element, prefix: str = "") -> Iterator[tuple[str, str]]:
    for child in element:
        if len(child) == 0:
            yield prefix + values.key(child.tag), child.text or ""
        elif prefix.count(".") < _MAX_DEPTH and child.tag != "supported_clocks":
            yield from _leaves(child, f"{prefix}{values.key(child.tag)}.")


def _xml_root(body: str) -> ElementTree.Element:
    # Process names are not escaped, and can make the document invalid.
    body = re.sub(r"<(process_name|name)>[^\n]*</\1>", "", body)
    try:
        return ElementTree.fromstring(body)
    except ElementTree.ParseError as error:
        raise Malformed(f"its XML is cut short or damaged ({error})") from error


def read_xml(output: str) -> Inspection | None:
    parts = [part.partition("</nvidia_smi_log>") for part in output.split("<nvidia_smi_log")[1:]]
    if not parts:
        return None
    # A loop that was stopped leaves its last document open.
    whole = [part for part in parts if part[1]] or parts
    roots = [_xml_root(f"<nvidia_smi_log{body}{closing}") for body, closing, _ in whole]
    head = {child.tag: child.text or "" for child in roots[0]}
    gpus = GpuList(Inspection(tool="nvidia-smi", versions=read_versions(head)))
    for gpu in (gpu for root in roots for gpu in root.findall("gpu")):
        slices = [
            MigSlice(
                memory_bytes=values.size_bytes(part.findtext("fb_memory_usage/total"), "MiB"),
                sm_count=values.count(part.findtext(".//multiprocessor_count")),
            )
            for part in gpu.findall("mig_devices/mig_device")
        ]
        kinds = [each.text for each in gpu.findall("processes/process_info/type")]
        gpus.add({"gpu_bus_id": gpu.get("id", ""), **dict(_leaves(gpu))}, slices, _tenants(kinds))
    return gpus.found


def _tenants(kinds: Sequence[str | None]) -> int | None:
    """An empty list proves nothing: in a container, nvidia-smi sees no process."""
    return sum(kind in ("C", "M+C") for kind in kinds) if kinds else None


def _paths(text: str) -> Iterator[tuple[str, str]]:
    lines = [line for line in text.expandtabs(4).splitlines() if line.strip()]
    indents = [len(line) - len(line.lstrip()) for line in lines]
    # A web page drops the indentation. Then a value belongs to the last heading.
    flat = len(set(indents)) == 1
    parents: list[tuple[int, str]] = []
    for line, indent in zip(lines, indents, strict=True):
        name, colon, value = line.partition(":")
        depth = indent + bool(colon) if flat else indent
        parents = [parent for parent in parents if parent[0] < depth][:_MAX_DEPTH]
        if colon:
            yield ".".join([*(parent for _, parent in parents), values.key(name)]), value.strip()
        else:
            parents.append((depth, values.key(name)))


def _indented(text: str) -> Fields:
    return dict(reversed(list(_paths(text))))


def _excerpts(text: str) -> list[Fields]:
    """Without the GPUs' headings, as after grep, a label that comes again is the next GPU's."""
    blocks: list[Fields] = [{}]
    # A prompt or a sentence above an excerpt is no heading.
    lines = (line for line in text.splitlines() if re.match(r"[ \t]*[A-Z][\w .-]*(:|$)", line))
    for path, value in _paths("\n".join(lines)):
        if path in blocks[-1] and not path.startswith("processes"):
            blocks.append({})
        blocks[-1].setdefault(path, value)
    return blocks


def read_text(output: str) -> Inspection | None:
    """`-q` or a part of it, and `--version`, which is its head alone."""
    headed = re.search(r"NVSMI LOG|^\s*(Attached GPUs|NVIDIA-SMI version) *:", output, re.MULTILINE)
    head, *parts = _GPU_HEADING.split(output)
    if not (headed or _OWN_LABEL.search(output) or (parts and "Product Name" in output)):
        return None
    gpus = GpuList(Inspection(tool="nvidia-smi", versions=read_versions(values.labelled(head))))
    for fields in _excerpts(head) if _OWN_LABEL.search(head) else []:
        gpus.add(fields)
    for address, body in zip(parts[::2], parts[1::2], strict=True):
        slices = [
            MigSlice(sm_count=values.count(sm_count), memory_bytes=values.size_bytes(total, "MiB"))
            for sm_count, total in re.findall(
                r"Multiprocessor count *: *(\d+)(?:.*\n){1,30}? *Total *: *(.*)", body
            )
        ]
        kinds = re.findall(r"Process ID *: *\d+\s+Type *: *(\S+)", body)
        gpus.add({"gpu_bus_id": address, **_indented(body)}, slices, _tenants(kinds))
    return gpus.found


def _columns(cells: list[str]) -> list[str]:
    return [re.sub(r"\s*\[.*", "", cell).strip().lower().replace(" ", "_") for cell in cells]


def _without_commands(lines: Sequence[str]) -> Iterator[str]:
    """A pasted command lists the columns too, perhaps over several lines.

    With noheader they are the header, or its rows would be read under an earlier command's.
    """
    command = ""
    for line in lines:
        if not (command or re.search(r"nvidia-smi|--query-|--format[= ]", line)):
            yield line
        elif line.endswith(("\\", "`", "^")):
            command += line[:-1].strip(" ") + " " * line[:-1].endswith(" ") or " "
        else:
            asked = re.search(r"--query-gpu[= ][\"']?([\w.,]+)", command := command + line.strip())
            if asked and "noheader" in command:
                yield asked[1]
            command = ""


def _is_header(columns: Sequence[str]) -> bool:
    known = [name for name in columns if _CSV_COLUMNS.fullmatch(name)]
    # "name" and "index" could head any table.
    return bool(set(known) - {"name", "index"}) or (known == columns and "name" in known)


def read_csv(output: str) -> Inspection | None:
    lines = [line for line in output.splitlines() if line.strip(" \t,;")]
    lines = list(_without_commands(lines))
    for position, line in enumerate(lines[:50]):
        separator = max(",;\t", key=line.count)
        rows = csv.reader(lines[position:], delimiter=separator, skipinitialspace=True)
        try:
            header = _columns(next(rows))
            if _is_header(header):
                return _csv_devices(header, list(rows), separator)
        except csv.Error:
            return None
    return None


def _csv_devices(header: list[str], rows: list[list[str]], separator: str) -> Inspection:
    found = Inspection(tool="nvidia-smi")
    if "pid" in header:
        raise Malformed("it lists processes, not GPUs. Save nvidia-smi -q -x")
    gpus, seconds, seen = GpuList(found), set(), set[tuple[str | None, ...]]()
    watched = [name for name in header if nvidia_health.COLUMNS.search(name)]
    for row in rows:
        if _is_header(_columns(row)) and _columns(row) != header:
            header, seen = _columns(row), set()  # The next command's.
            watched = [name for name in header if nvidia_health.COLUMNS.search(name)]
        if _columns(row) == header or (len(row) == 1 and len(header) > 1):
            continue
        fields = dict(zip(header, map(str.strip, row), strict=False))
        # With --loop, each GPU comes again and again, and the last row may be cut short.
        identity = tuple(map(fields.get, _IDENTITY))
        state = (*identity, *map(fields.get, watched))
        if any(identity) and (state in seen or (identity in seen and len(row) != len(header))):
            continue
        seen |= {identity, state}
        seconds.add(fields.get("timestamp", "").partition(".")[0])
        if len(seconds) > 1 and not any(identity):
            raise Malformed("its rows may be one GPU or several. Add index to --query-gpu")
        if len(row) < len(header) or any(row[len(header) :]):
            raise Malformed(f"a row has {len(row)} cells under a header of {len(header)}")
        if separator != ",":
            fields = {name: re.sub(r"(?<=\d),(?=\d{1,2}\b)", ".", v) for name, v in fields.items()}
        found.versions = found.versions or read_versions(fields)
        gpus.add(fields)
    return found
