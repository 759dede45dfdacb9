"""What `jido inspect` read in each file."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from itertools import groupby

from rich.text import Text

from jido.analysis.grouping import grouped
from jido.report import devices, terminal, units
from jido.report.document import Block, Fact, Facts, Note, Section, Table, Tone
from jido.report.units import joined
from jido.schema.inspection import Inspection

_MOST_TESTS, _MOST_SIZES = 8, 6
_MAIN_TESTS = (
    "host_to_device_memcpy_ce",
    "device_to_host_memcpy_ce",
    "device_to_device_memcpy_read_ce",
    "device_to_device_memcpy_write_ce",
    "device_to_device_bidirectional_memcpy_read_ce",
    "device_local_copy",
    "host_device_latency_sm",
    "device_to_device_latency_sm",
)
_TONES: dict[str, Tone] = {
    "normal": "good",
    "no_xid": "good",
    "passed": "good",
    "not_judged": "",
    **dict.fromkeys(["fatal_xid", "wrong_values", "tool_failed", "fatal_amdgpu_error"], "bad"),
    **dict.fromkeys(["diagnostic_failed", "remap_failed", "beyond_repair", "needs_reset"], "bad"),
}

_Contents = tuple[list[Fact], Table | None]


def _copies(found: Inspection) -> _Contents:
    wholes = (cell for cell in found.measurements if cell.part in (None, "total"))
    tests = grouped(wholes, lambda cell: cell.name)
    shown = list(tests)
    if len(shown) > _MOST_TESTS:
        shown = [name for name in tests if name in _MAIN_TESTS] or shown[:_MOST_TESTS]
    counts = (f"{count} {status.lower()}" for status, count in found.facts["statuses"].items())
    counted = joined(*counts).replace("running", "unfinished")
    if counted and len(shown) < len(tests):
        counted += f"; {len(shown)} are shown, --json has all"
    rows = []
    for name in shown:
        figures, first = [cell.value for cell in tests[name]], tests[name][0]
        unit = f"{first.unit} in all" if first.part else first.unit
        rows.append([name, f"{min(figures):.2f}", f"{max(figures):.2f}", unit])
    return [("tests", counted)], Table(["test", "least", "most", ""], rows, "<>><")


def _collective(found: Inspection) -> _Contents:
    facts, sizes = found.facts, found.measurements
    run = joined(
        facts["collective"],
        facts["ranks"] and units.count(facts["ranks"], "rank"),
        facts["nodes"] and units.count(facts["nodes"], "node"),
        facts["dtype"],
        facts["validated"] and "validated",
    )
    step = max(-(-(len(sizes) - 1) // (_MOST_SIZES - 1)), 1)
    shown = sizes[::-step][::-1]
    some = f"{len(shown)} of {len(sizes)} are shown, --json has all" if step > 1 else ""
    rows = [
        [f"{size} B" if (size := each.size or 0) < 1024 else units.size(size), f"{each.value:.2f}"]
        for each in shown
    ]
    table = Table(["message", "busbw GB/s, out of place"], rows, ">>")
    return [("run", run), ("sizes", some)], table


def _matmuls(found: Inspection) -> _Contents:
    facts = found.facts
    search = joined(
        facts["dtype"],
        facts["shapes_tried"] and units.count(facts["shapes_tried"], "shape"),
        facts["elapsed_s"] and f"took {timedelta(seconds=facts['elapsed_s'])}",
    )
    rows = [[each.name, f"{each.value:.1f}", each.shape or ""] for each in found.measurements]
    return [("search", search)], Table(["best", "TFLOPS", "shape, as MxKxN"], rows, "<><")


def _kernel_log(found: Inspection) -> _Contents:
    switches = sum(event.switch for event in found.xids)
    counts = joined(
        units.count(found.facts["lines"], "line"),
        units.count(len(found.xids) - switches, "Xid"),
        switches and units.count(switches, "SXid") + " of NVSwitches",
    )
    return [("log", counts)], None


def _burn(found: Inspection) -> _Contents:
    figures = {(each.device, each.name): f"{each.value:.0f}" for each in found.measurements}
    rows = [
        [gpu, *(figures.get((gpu, name), "") for name in ("speed", "temperature")), verdict or ""]
        for gpu, verdict in found.facts["verdicts"].items()
    ]
    return [], Table(["gpu", "last GFLOPS", "hottest C", "gpu-burn says"], rows, "<>><")


def _peers(found: Inspection) -> _Contents:
    pairs = [cell for cell in found.measurements if cell.peer]
    rows = [
        [name, *(f"{end(cell.value for cell in cells):.2f}" for end in (min, max)), cells[0].unit]
        for name, cells in grouped(pairs or found.measurements, lambda cell: cell.name).items()
    ]
    return [], Table(["between GPUs" if pairs else "test", "least", "most", ""], rows, "<>><")


def _tokens(found: Inspection) -> _Contents:
    settings = [each.settings or {} for each in found.measurements]
    names = dict.fromkeys(name for own in settings for name in own)
    varied = [name for name in names if len({own.get(name) for own in settings}) > 1]
    shared = joined(*(f"{name} {settings[0][name]}" for name in names if name not in varied))
    rows = [
        [*(own.get(name, "") for name in varied), each.name, f"{each.value:.2f}"]
        for own, each in zip(settings, found.measurements, strict=True)
    ]
    return [("run", shared)], Table([*varied, "test", "tokens/s"], rows, "<" * len(varied) + "<>")


def _writes(found: Inspection) -> _Contents:
    rows = []
    for (adapter, way), own in grouped(found.measurements, lambda x: (x.device, x.name)).items():
        last = max(own, key=lambda each: each.size or 0)
        rows.append([adapter or "", way, f"{last.size:,} B", f"{last.value:.2f}"])
    return [], Table(["adapter", "", "largest message", "Gb/s"], rows, "<<>>")


_LOGS: dict[str, Callable[[Inspection], _Contents]] = {
    "gpu-burn": _burn,
    "perftest": _writes,
    "dcgmi": lambda found: ([], None),
    "p2pBandwidthLatencyTest": _peers,
    "llama-bench": _tokens,
    "nvbandwidth": _copies,
    "nccl-tests": _collective,
    "mamf-finder": _matmuls,
    "dmesg": _kernel_log,
}


def _inventory(found: Inspection) -> Iterator[Fact]:
    if found.cpu:
        yield from devices.cpu_facts(found.cpu, live=False).items()
    if found.memory_bytes:
        yield "memory", units.size(found.memory_bytes)
    yield from devices.device_pairs(found.devices)
    for device, readings in groupby(found.measurements, key=lambda each: each.device):
        texts = (f"{r.name.replace('_', ' ')} {r.value:g} {r.unit}" for r in readings)
        yield f"{device} then", ", ".join(texts)
    yield from devices.network_pairs(found.network)
    yield "nics", ", ".join(name or key for key, name in (found.nics or {}).items())


def _section(found: Inspection) -> Section:
    versions = "versions", ", ".join(map(" ".join, found.versions.items()))
    if found.tool in _LOGS:
        # A log's list of GPUs may be shortened, so its ids are no range.
        models = Counter(device.name or "unnamed" for device in found.devices)
        listed = joined(*(units.times(count, name) for name, count in models.items()))
        own, table = _LOGS[found.tool](found)
        pairs: list[Fact] = [("gpus listed", listed), versions, *own]
    else:
        pairs, table = [*_inventory(found), *([] if found.devices else [versions])], None
        if not (found.devices or found.cpu or found.network or found.findings or found.versions):
            pairs.append(("devices", "It lists no device that jido reads from this tool."))
    pairs += devices.coverage_pairs(found.checked, found.not_checked)
    blocks: list[Block] = [Facts([pair for pair in pairs if pair[1]])]
    if table and table.rows:
        blocks.append(table)
    blocks += (Note(each.message, _TONES.get(each.code, "warn"), "-") for each in found.findings)
    return Section(": ".join(filter(None, [found.file, found.host, found.tool])), blocks)


def render(inspections: Sequence[Inspection], width: int) -> Iterator[Text]:
    return terminal.render_sections(list(map(_section, inspections)), width)
