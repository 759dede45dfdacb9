"""Verdicts on the logs of gpu-burn, p2pBandwidthLatencyTest, perftest and llama-bench."""

from collections.abc import Iterator, Sequence
from statistics import median_high

from jido.analysis.grouping import grouped
from jido.analysis.health import normal
from jido.schema.inspection import Inspection, Measurement
from jido.schema.record import Notice
from jido.wording import some

# The share at which `qualify` fails a GPU beside its like.
_LEAST_OF_SIBLINGS = 0.8
# Between sockets, a healthy direct copy can be somewhat slower than one through the host.
_LEAST_OF_STAGED = 0.5
# Healthy pairs take 1 to 50 us.
_STALLED_US = 1000
_PORT_GBITS = (10, 25, 40, 56, 100, 200, 400, 800)
# Azure's health checks ask for 180 of 200 Gb/s, and for 360 or 380 of 400.
_LEAST_OF_PORT = 0.9
_FILLING_BYTES = 1 << 16
_DIRECT, _SAME_IN_NVBANDWIDTH = "unidirectional_p2p_enabled", "device_to_device_memcpy_write_ce"


def _judge_burn(found: Inspection) -> Iterator[Notice]:
    speeds = [each for each in found.measurements if each.name == "speed"]
    if len({device.name for device in found.devices}) != 1 or len(speeds) < 2:
        return
    usual = median_high(each.value for each in speeds)
    for each in speeds:
        if each.value < _LEAST_OF_SIBLINGS * usual:
            yield Notice(
                code="below_normal",
                message=f"Below normal: {each.device} ended at {each.value:g} GFLOPS, against "
                f"{usual:g} on the others. Check its power limit, temperature and clocks.",
            )


def _pairs(found: Inspection, name: str) -> list[Measurement]:
    return [each for each in found.measurements if each.name == name and each.peer]


def _broken_access(what: str, cells: Sequence[Measurement]) -> Notice:
    pairs = some(f"{each.device} to {each.peer}" for each in cells)
    return Notice(
        code="below_normal",
        message=f"Below normal: with peer access, {what}, from {pairs}. The usual cause is PCIe "
        "ACS or the IOMMU.",
    )


def _judge_peers(found: Inspection) -> Iterator[Notice]:
    direct = _pairs(found, _DIRECT)
    staged = {(c.device, c.peer): c.value for c in _pairs(found, "unidirectional_p2p_disabled")}
    slow = [c for c in direct if c.value < _LEAST_OF_STAGED * staged.get((c.device, c.peer), 0)]
    if stalled := [c for c in _pairs(found, "latency_p2p_enabled") if c.value > _STALLED_US]:
        yield _broken_access(f"a copy takes up to {max(c.value for c in stalled):g} us", stalled)
    if slow:
        worst = min(slow, key=lambda each: each.value)
        without = staged[worst.device, worst.peer]
        yield _broken_access(f"copies reach {worst.value:g} GB/s, and {without:g} without", slow)
    elif direct and not stalled:
        cells = [each.model_copy(update={"name": _SAME_IN_NVBANDWIDTH}) for each in direct]
        as_copies = Inspection(tool="nvbandwidth", devices=found.devices, measurements=cells)
        for verdict in normal.judge(as_copies):
            message = verdict.message.replace(_SAME_IN_NVBANDWIDTH, _DIRECT)
            yield Notice(code=verdict.code, message=message)
    elif found.measurements and not stalled:
        message = "Not judged: the log has no one-way copy between two GPUs with P2P enabled."
        yield Notice(code="not_judged", message=message)
    if closed := found.facts["no_peer_access"]:
        pairs = some(" with ".join(sorted(pair)) for pair in closed)
        message = f"No peer access for {pairs}, so their copies pass through the host."
        yield Notice(code="no_peer_access", message=message)


def _judge_tokens(found: Inspection) -> Iterator[Notice]:
    if found.measurements:
        yield Notice(
            code="not_judged",
            message="Not judged: the table does not give the model's layers. For the speed to "
            "expect, run jido recommend --model with its file.",
        )


def _judge_writes(found: Inspection) -> Iterator[Notice]:
    """The log does not state the port's rate, so the figure is held to the slowest that fits."""
    for (adapter, way), own in grouped(found.measurements, lambda x: (x.device, x.name)).items():
        size = max(each.size or 0 for each in own)
        gbits = min(each.value for each in own if each.size == size)
        gbits /= 2 if way == "both ways" else 1
        port = next((rate for rate in _PORT_GBITS if gbits <= rate), None)
        what = f"{adapter or 'the adapter'} moved {gbits:.4g} Gb/s in one direction"
        if size < _FILLING_BYTES:
            code, said = "not_judged", "Not judged: {}, with messages too small to fill a port."
        elif port is None:
            code, said = "implausible", "Implausible: {}, which is more than any port carries."
        elif gbits < _LEAST_OF_PORT * port:
            code = "below_normal"
            said = (
                f"Below normal: {{}}, which is {gbits / port:.0%} of a {port} Gb/s port. Check the "
                "adapter's PCIe link, the MTU, ACS, and that the test ran on its NUMA node."
            )
        else:
            # A 400 Gb/s port at half its speed reads the same as a sound 200 Gb/s port.
            code = "not_judged"
            said = (
                f"Not judged: {{}}. That is normal for a {port} Gb/s port, and too slow for any "
                "faster one. The log does not state the port's rate: compare it with ibstat."
            )
            if port >= 400:
                code, said = "normal", f"Normal: {{}}, if its port's rate is {port} Gb/s."
        yield Notice(code=code, message=said.format(what))


_JUDGES = {
    "perftest": _judge_writes,
    "gpu-burn": _judge_burn,
    "p2pBandwidthLatencyTest": _judge_peers,
    "llama-bench": _judge_tokens,
}


def judge_any(found: Inspection) -> list[Notice]:
    """Findings to add to any tool's output."""
    return list(_JUDGES.get(found.tool or "", normal.judge)(found))
