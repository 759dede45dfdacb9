"""Whether the figures in another tool's log are normal for the GPUs that it names."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from statistics import median_high

from jido.analysis import expected, expected_times, gpu_limits
from jido.analysis.expected import Range
from jido.analysis.grouping import grouped
from jido.analysis.rates import bus_factor
from jido.schema.device import Device
from jido.schema.inspection import Inspection, Measurement
from jido.schema.record import Notice
from jido.wording import some

# The published all-reduce figures hold from here on.
_LARGE_MESSAGE = 1 << 30
_MOST_GPUS_OF_A_NODE = 8
_ENOUGH_SHAPES = 100
# The smallest of the published best shapes has 5e10.
_ENOUGH_MULTIPLY_ADDS = 3e10
# No large, aligned shape is this far under the best on a healthy GPU.
_HOPELESS_SHARE = 0.75
_MATMUL_REMEDY = "Check the power limit, temperature and clocks, and for other users of the GPU"


def _number(value: float) -> str:
    return f"{value:.0f}" if value >= 999.5 else f"{value:.3g}"


def _not_judged(what: str, why: str) -> Notice:
    return Notice(code="not_judged", message=f"Not judged: {what}. {why}.")


def _no_figure(device: Device) -> str:
    if not device.name:
        return "The log does not name the GPU"
    if not device.is_whole:
        return f"This is a slice of a GPU ({device.name}), whose share is not published"
    return f"jido has no figure for {device.name}"


def _implausible(what: str, ceiling: float, unit: str, cause: str) -> Notice:
    return Notice(
        code="implausible",
        message=f"Implausible: {what}, above the hardware's {_number(ceiling)} {unit}. {cause}.",
    )


def _verdict(what: str, value: float, normal: Range, remedy: str) -> Notice:
    if normal.outcome(value) == "pass":
        return Notice(code="normal", message=f"Normal: {what}, against {normal.basis}.")
    return Notice(
        code="below_normal", message=f"Below normal: {what}, against {normal.basis}. {remedy}."
    )


def _host_ceiling(device: Device) -> float | None:
    return gpu_limits.link_gbs(device, "pcie") if expected.copies_by_pcie(device) else None


def _link_filled(gbs: float, device: Device) -> str:
    """The log does not state the link, but the rate shows it."""
    card = gpu_limits.built_for(device)
    links = [
        link
        for link in gpu_limits.slowest_carrying(gbs)
        if not card or (link.generation <= card.generation and link.lanes <= card.lanes)
    ]
    said = f" That is the rate of {' or '.join(map(str, links[:2]))}." if links else ""
    unknown = " jido does not know this card's own link: compare it with nvidia-smi -q."
    return said if card else said + unknown


@dataclass(frozen=True)
class _Copies:
    """nvbandwidth's tests of one path. Those that load all GPUs at once depend on the board."""

    label: str
    tests: tuple[str, ...]
    also_compared: tuple[str, ...]
    """Tests that have no published figure, and still show one GPU lagging."""
    normal: Callable[[Device], Range | None]
    ceiling: Callable[[Device], float | None]
    least_of_siblings: float
    remedy: str
    scale: int = 1
    remark: Callable[[float, Device], str] = lambda gbs, device: ""
    by_wiring: Callable[[Device], Range | None] = lambda device: None
    """Stands in for `normal`. It can show a figure to be normal, but not to be low."""


_COPIES = (
    _Copies(
        "copies within a GPU",
        ("device_local_copy",),
        (),
        expected.copy_range,
        gpu_limits.ceiling_gbs,
        0.88,
        "Check the memory's clock and temperature, and for other users of the GPU",
        scale=2,
    ),
    _Copies(
        "copies to and from the host",
        ("host_to_device_memcpy_ce", "device_to_host_memcpy_ce"),
        ("host_to_device_memcpy_sm", "device_to_host_memcpy_sm"),
        expected.host_range,
        _host_ceiling,
        0.7,
        "Check the PCIe link's width and generation under load, and the NUMA node. On a rented "
        "machine, ask the provider",
        remark=_link_filled,
    ),
    _Copies(
        "copies between GPUs",
        ("device_to_device_memcpy_read_ce", "device_to_device_memcpy_write_ce"),
        tuple(
            f"device_to_device_{kind}_{way}_{engine}"
            for kind in ("memcpy", "bidirectional_memcpy")
            for engine in ("ce", "sm")
            for way in ("read", "write")
        ),
        expected.peer_range,
        lambda device: gpu_limits.link_gbs(device, "nvlink"),
        0.8,
        "Look for dead links with nvidia-smi nvlink -s, and at nvidia-smi topo -m",
        by_wiring=expected.unswitched_peer_range,
    ),
)


def _span(cells: Sequence[Measurement], scale: int) -> str:
    ends = min(cell.value for cell in cells), max(cell.value for cell in cells)
    span = " to ".join(dict.fromkeys(_number(end * scale) for end in ends))
    doubled = " (twice the printed figure, as each byte is read and written)"
    return f"{span} GB/s{doubled if scale == 2 else ''}"


def _common_gpu(cells: Sequence[Measurement]) -> str | None:
    """The one GPU that is in all of several pairs."""
    counts = Counter(gpu for cell in cells for gpu in (cell.device, cell.peer) if cell.peer)
    common = [gpu for gpu, count in counts.items() if count == len(cells)]
    return common[0] if len(common) == 1 else None


def _places(cells: Sequence[Measurement]) -> str:
    places = [" with ".join(sorted(filter(None, (c.device, c.peer)))) for c in cells]
    gpu = _common_gpu(cells)
    return f"{gpu} with {len(set(places))} of its peers" if gpu else some(places)


def _laggards(copies: _Copies, cells: Sequence[Measurement]) -> Notice | None:
    for name in dict.fromkeys(copies.tests + copies.also_compared):
        siblings = [cell for cell in cells if cell.name == name and cell.part in (None, "total")]
        usual = median_high(cell.value for cell in siblings) if siblings else 0
        slow = [cell for cell in siblings if cell.value < copies.least_of_siblings * usual]
        # Where many pairs all over the board are slower, that is how it is wired.
        if not slow or (slow[0].peer and 4 * len(slow) > len(siblings) and not _common_gpu(slow)):
            continue
        return Notice(
            code="below_normal",
            message=f"Below normal: {name} on {_places(slow)}, {_span(slow, copies.scale)}, "
            f"against {_number(usual * copies.scale)} GB/s on the others in this log. "
            f"{copies.remedy}.",
        )
    return None


def _lacks_switch(cells: Sequence[Measurement], ceiling: float | None) -> bool:
    """A board of four wires each pair directly, with a third of the links."""
    gpus = {gpu for cell in cells for gpu in (cell.device, cell.peer)}
    if not (ceiling and cells[0].peer and len(gpus) <= 4):
        return False
    return all(0.26 * ceiling < cell.value < 0.35 * ceiling for cell in cells)


def _against_model(copies: _Copies, cells: Sequence[Measurement], device: Device) -> Notice:
    what = f"{copies.label}, {_span(cells, copies.scale)}"
    normal, ceiling = copies.normal(device), copies.ceiling(device)
    if ceiling and (fast := [c for c in cells if c.value * copies.scale > ceiling]):
        what = f"{copies.label} on {_places(fast)}, {_span(fast, copies.scale)}"
        cause = "The buffer may fit in a cache, or the GPU may not be what its name says"
        return _implausible(what, ceiling, "GB/s", cause)
    least = min(cell.value for cell in cells) * copies.scale
    if normal is None:
        if (normal := copies.by_wiring(device)) is None:
            return _not_judged(what, _no_figure(device))
        if normal.outcome(least) != "pass":
            why = "How the host joins them sets the pace: see nvidia-smi topo -m"
            return _not_judged(f"{what}, short of {normal.basis}", why)
    if _lacks_switch(cells, ceiling):
        return _not_judged(what, "That fits a board without NVSwitch, for which jido has no figure")
    slow = [cell for cell in cells if normal.outcome(cell.value * copies.scale) != "pass"]
    if slow:
        what = f"{copies.label} on {_places(slow)}, {_span(slow, copies.scale)}"
    verdict = _verdict(what, least, normal, copies.remedy)
    return Notice(code=verdict.code, message=verdict.message + copies.remark(least, device))


def _judge_copies(found: Inspection) -> Iterator[Notice]:
    devices: dict[str | None, Device] = {device.id: device for device in found.devices}
    names = {gpu: device.name for gpu, device in devices.items()}
    own = (c for c in found.measurements if not c.peer or names.get(c.peer) == names.get(c.device))
    for cells in grouped(own, lambda cell: names.get(cell.device)).values():
        device = devices.get(cells[0].device) or Device(vendor="nvidia")
        for copies in _COPIES:
            judged = [cell for cell in cells if cell.name in copies.tests]
            verdict = _against_model(copies, judged, device) if judged else None
            lagging = _laggards(copies, cells)
            if verdict and (not lagging or verdict.code in ("below_normal", "implausible")):
                yield verdict
            elif lagging:
                yield lagging


def _fitted_range(device: Device, collective: str, ranks: int, size: int) -> Range | None:
    """In bus bandwidth. A `warn_below` of 0 gives a figure that cannot be judged by."""
    ranges = []
    # Where the log leaves two candidates, the slower one counts.
    for op in collective.replace("alltoall", "all_to_all").split(" or "):
        if not (time := expected_times.collective(device, op, ranks, size)):
            return None
        gb = size * bus_factor(op, ranks) / 1e9
        basis = f"about {_number(gb / time.seconds)} GB/s on healthy nodes at that size"
        ranges.append(Range(gb / time.slowest_s if time.slowest_s else 0, basis))
    return min(ranges, key=lambda each: each.warn_below)


def _collective_range(device: Device, collective: str, ranks: int, size: int) -> Range | None:
    if collective == "all_reduce" and size >= _LARGE_MESSAGE:
        if published := expected.all_reduce_range(device, ranks):
            return published
        # A ring moves its data at nearly the rate of one pair, once it has enough GPUs to fill.
        if ranks >= 4 and (peer := expected.peer_range(device)):
            return Range(peer.warn_below, f"a pair's {peer.basis}")
    return _fitted_range(device, collective, ranks, size)


def _no_collective_figure(device: Device, collective: str) -> str:
    if expected_times.nvlink_family(device):
        return f"jido has no figure for {collective}"
    if device.is_whole and expected.unswitched_peer_range(device):
        return "Without NVSwitch, how the host joins its GPUs sets the pace: see nvidia-smi topo -m"
    return _no_figure(device)


def _collective_obstacle(found: Inspection) -> str | None:
    collective, ranks, nodes = (found.facts[key] for key in ("collective", "ranks", "nodes"))
    if any(finding.code == "wrong_values" for finding in found.findings):
        return "Its results were wrong"
    if not ranks:
        return "The log does not list the ranks that took part"
    if nodes > 1:
        return f"Across {nodes} nodes the network sets the pace, and jido's figures are for one"
    if collective is None:
        return "The log does not show which collective it is"
    if ranks > _MOST_GPUS_OF_A_NODE:
        return f"jido's figures are for up to {_MOST_GPUS_OF_A_NODE} GPUs"
    if len({device.name for device in found.devices}) > 1:
        return "The GPUs are of different models"
    return None


def _judge_collective(found: Inspection) -> Iterator[Notice]:
    ranks = found.facts["ranks"]
    if ranks == 1 and found.facts["rows"]:
        yield _not_judged(
            "bus bandwidth, which is not applicable to one rank",
            "No link was crossed, so the log's 0 does not mean slow. Run on several GPUs",
        )
    if not found.measurements:
        return
    largest = max(found.measurements, key=lambda each: each.size or 0)
    what = f"bus bandwidth of {_number(largest.value)} GB/s at the largest size"
    if obstacle := _collective_obstacle(found):
        yield _not_judged(what, obstacle)
        return
    device, collective = found.devices[0], found.facts["collective"]
    # Reducing in the switch beats the ring that busbw assumes, so busbw can exceed the link.
    gain = bus_factor("all_reduce", ranks) if collective == "all_reduce" else 1
    ceiling = (gpu_limits.link_gbs(device, "nvlink") or 0) * gain
    what = f"{collective} on {ranks} GPUs, {what}"
    normal = _collective_range(device, collective, ranks, largest.size or 0)
    if ceiling and largest.value > ceiling:
        cause = "The ranks may not have exchanged their data. Run with -c 1"
        yield _implausible(what, ceiling, "GB/s", cause)
    elif normal is None:
        yield _not_judged(what, _no_collective_figure(device, collective))
    elif not normal.warn_below:
        why = "Messages under 16 MiB do not fill the links. Run with -e 8G"
        yield _not_judged(f"{what}, against {normal.basis}", why)
    else:
        remedy = "Look for dead links with nvidia-smi nvlink -s, and for NCCL_P2P_DISABLE"
        if normal.fail_below and normal.outcome(largest.value) == "warn":
            remedy = "Without reduction in the switch (NVLS), a healthy node reads so too"
        yield _verdict(what, largest.value, normal, remedy)


def _sides(shape: str | None) -> list[int]:
    return [int(side) for side in (shape or "0").split("x")]


def _weak_search(found: Inspection, best: Measurement, normal: Range) -> str | None:
    """Why a low figure may be the search's fault."""
    shapes = (best.shape, found.facts["largest_shape"])
    if max(math.prod(_sides(shape)) for shape in shapes) < _ENOUGH_MULTIPLY_ADDS:
        return "The shapes are too small to fill the GPU"
    tried = found.facts["shapes_tried"]
    aligned = all(side % 128 == 0 and side >= 1024 for side in _sides(best.shape))
    hopeless = aligned and best.value < _HOPELESS_SHARE * normal.warn_below
    if (tried or 0) < _ENOUGH_SHAPES and not hopeless:
        count = f"only {tried}" if tried else "an unknown number of"
        return f"A search of {count} shape{'' if tried == 1 else 's'} may have missed the best"
    return None


def _matmul_ceiling(device: Device, dtype: str) -> float:
    """The log does not say whether fp32 ran as tf32."""
    as_tf32 = dtype == "fp32" and "tf32" in (device.peak_tflops or {})
    return gpu_limits.ceiling_tflops(device, "tf32" if as_tf32 else dtype)


def _by_shape(
    what: str, best: Measurement, device: Device, dtype: str, short: str, why: str
) -> Notice:
    """A weak search can still be far too slow for the shape that it found."""
    sides = _sides(best.shape)
    time = expected_times.matmul(device, dtype, sides)
    if not (time and time.slowest_s):
        return _not_judged(f"{what}, {short}", why)
    tflop = 2 * math.prod(sides) / 1e12
    basis = f"about {_number(tflop / time.seconds)} TFLOPS for {best.shape}"
    normal = Range(tflop / time.slowest_s, basis)
    if normal.outcome(best.value) == "pass":
        return _not_judged(f"{what}, {short}", f"{why}. A healthy one gives {basis}")
    return _verdict(what, best.value, normal, _MATMUL_REMEDY)


def _judge_matmul(found: Inspection) -> Iterator[Notice]:
    # All but msmf are bursts. And max is one lucky call, unlike the others.
    by_name = {each.name: each for each in found.measurements}
    best = next((by_name[n] for n in ("mamf", "median", "mean", "max") if n in by_name), None)
    for each in filter(None, (best, by_name.get("msmf"))):
        yield from _judge_rate(found, each)


def _judge_rate(found: Inspection, best: Measurement) -> Iterator[Notice]:
    device, dtype = next(iter(found.devices), None), found.facts["dtype"]
    what = f"{dtype or 'the'} matmul at {best.value:g} TFLOPS ({best.name})"
    if device is None or dtype is None:
        yield _not_judged(what, "The log does not name the " + ("dtype" if device else "GPU"))
    elif best.value > (ceiling := _matmul_ceiling(device, dtype)):
        cause = "The timer may have missed the work, or the GPU may not be what its name says"
        yield _implausible(what, ceiling, "TFLOPS at full boost", cause)
    elif (normal := expected.matmul_range(device, dtype, best.name != "msmf")) is None:
        yield _not_judged(what, _no_figure(device))
    elif normal.outcome(best.value) != "pass" and (why := _weak_search(found, best, normal)):
        yield _by_shape(what, best, device, dtype, f"short of {normal.basis}", why)
    else:
        yield _verdict(what, best.value, normal, _MATMUL_REMEDY)


_JUDGES = {
    "nvbandwidth": _judge_copies,
    "nccl-tests": _judge_collective,
    "mamf-finder": _judge_matmul,
}


def judge(found: Inspection) -> list[Notice]:
    """Findings to add to a benchmark's log. Other tools' output gets none."""
    if found.tool not in _JUDGES:
        return []
    findings = list(_JUDGES[found.tool](found))
    if found.measurements and not findings:
        listed = some(each.name for each in found.measurements)
        return [_not_judged(listed, "jido has no figure for these tests on these GPUs")]
    return findings
