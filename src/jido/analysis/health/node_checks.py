"""The pre-flight and post-flight checks: what the stored checkups say of a node."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from jido import gpu_faults, network_faults, tables
from jido.analysis.expected import copies_by_pcie, model_facts
from jido.analysis.grouping import grouped
from jido.schema.device import Device, GpuReading, GpuState
from jido.schema.qualification import Checkup, Conditions, Finding, Outcome, Qualification, Step
from jido.schema.result import Result
from jido.wording import some

_REPEATS = 3


@dataclass(frozen=True)
class Node:
    gpus: list[Device]
    qualification: Qualification

    @classmethod
    def of(cls, result: Result) -> "Node":
        chosen = result.qualified.devices
        return cls([d for d in result.machine.devices if d.id in chosen], result.qualified)

    @property
    def before(self) -> Checkup:
        return self.qualification.before or Checkup()

    def states(self) -> Iterator[tuple[Device, GpuState, GpuState]]:
        """Before and after. One that was never read has every field unknown."""
        after = self.qualification.after or Checkup()
        for gpu in self.gpus:
            yield gpu, self.before.gpus.get(gpu.id, GpuState()), after.gpus.get(gpu.id, GpuState())

    def conditions(self, device: str) -> list[tuple[Step, Conditions]]:
        steps = self.qualification.steps
        return [(step, step.conditions[device]) for step in steps if device in step.conditions]


def not_checked(message: str, device: str | None = None) -> Finding:
    return Finding(code="not_checked", outcome="not_checked", device=device, message=message)


def _found(code: str, outcome: Outcome, gpu: Device | None, message: str) -> Finding:
    return Finding(code=code, outcome=outcome, device=gpu.id if gpu else None, message=message)


def unread(device: str | None, what: str) -> Finding:
    return not_checked(f"{what} could not be read.", device)


def _words(name: str) -> list[str]:
    return re.findall(
        r"[a-z]+\d*[a-z]*|\d+[a-z]*", re.sub(r"(?i)(rtx|gtx)(?=\d)", r"\1 ", name).lower()
    )


def is_model(gpu: Device, model: str) -> bool:
    """By whole words, since an A10 is no A100, and an H200 no GH200."""
    aliases = tables.gpu(gpu.name).get("also_called", "")
    have = {*_words(f"{gpu.vendor} {gpu.name or ''} {aliases}")}
    have |= {"sxm" for word in have if word.startswith("sxm")}
    return have >= set(_words(model))


def inventory(node: Node) -> Iterator[Finding]:
    expect, models = node.qualification.options.expect, Counter(gpu.name for gpu in node.gpus)
    have = " and ".join(f"{count} x {name}" for name, count in models.items()) or "no GPU"
    if expect:
        named = not expect.model or all(is_model(gpu, expect.model) for gpu in node.gpus)
        if not (named and node.gpus and expect.count in (None, len(node.gpus))):
            wanted = " x ".join(str(part) for part in (expect.count, expect.model) if part)
            yield _found("not_as_expected", "fail", None, f"Expected {wanted}; found {have}.")
    if node.before.lost_gpus:
        message = "A GPU does not answer the driver. Power the machine off and on."
        yield _found("gpu_lost", "fail", None, message)
    if len(models) > 1:
        yield _found("mixed_models", "warn", None, f"The GPUs are not all alike: {have}.")
    for gpu, before, _ in node.states():
        if before.answers is False:
            yield _found("gpu_lost", "fail", gpu, "It does not answer, or has no driver.")
        if fault := gpu_faults.sliced(gpu):
            outcome: Outcome = "fail" if expect else "warn"
            yield _found("slice", outcome, gpu, f"It {fault}")
        if fault := gpu_faults.needs_reset(gpu.reading or GpuReading()):
            yield _found("needs_reset", "fail", gpu, f"It {fault}")
        if fault := gpu_faults.power_capped(gpu):
            yield _found("power_capped", "warn", gpu, f"It {fault}")


def topology(node: Node) -> Iterator[Finding]:
    for gpu, before, _ in node.states() if len(node.gpus) > 1 else ():
        if not before.paths:
            yield unread(gpu.id, "The paths between the GPUs")
            continue
        far = [peer for peer, path in before.paths.items() if not path.startswith(("NV", "X"))]
        if far and model_facts(gpu).get("nvlinks"):
            message = f"It reaches {', '.join(far)} by PCIe, though its model has NVLink."
            yield _found("no_nvlink_path", "warn", gpu, message)


def ecc(node: Node) -> Iterator[Finding]:
    for gpu, before, _ in node.states():
        if fault := gpu_faults.ecc_off(before.ecc_enabled):
            yield _found("ecc_off", "warn", gpu, f"It {fault}")
        elif not before.ecc:
            yield unread(gpu.id, "The ECC counters")
        elif fault := gpu_faults.ecc_errors(before.ecc.get("uncorrected_volatile")):
            yield _found("old_ecc_errors", "warn", gpu, f"It {fault}")


def _repairs(gpu: Device, state: GpuState) -> Iterator[Finding]:
    if fault := gpu_faults.remap_failed(state):
        yield _found("remap_failed", "fail", gpu, f"It {fault}")
    if fault := gpu_faults.remap_pending(state):
        yield _found("remap_pending", "warn", gpu, f"It {fault}")


def remapped_rows(node: Node) -> Iterator[Finding]:
    for gpu, before, _ in node.states():
        if before.remap_pending is None:
            yield unread(gpu.id, "The state of remapped rows and retired pages")
        yield from _repairs(gpu, before)
        if fault := gpu_faults.beyond_repair(gpu.reading or GpuReading()):
            yield _found("beyond_repair", "fail", gpu, f"It {fault}")


def links(node: Node) -> Iterator[Finding]:
    for gpu, before, _ in node.states():
        # Some links narrow when idle.
        loaded = (seen.pcie_width for _, seen in node.conditions(gpu.id) if seen.pcie_width)
        width = max(loaded, default=before.pcie_width)
        if not (width and gpu.pcie_max_width):
            yield unread(gpu.id, "The PCIe link's width")
        elif fault := gpu_faults.narrow_link(gpu, width):
            yield _found("narrow_link", "warn", gpu, f"It {fault}")
        if len(node.gpus) > 1:  # A lone GPU in a virtual machine has its NVLinks switched off.
            yield from _nvlinks(node, gpu, before.nvlink_active_links)


def _nvlinks(node: Node, gpu: Device, active: int | None) -> Iterator[Finding]:
    built = model_facts(gpu).get("nvlinks")
    most = max(s.nvlink_active_links or 0 for twin, s, _ in node.states() if twin.name == gpu.name)
    if active is None:
        yield from [unread(gpu.id, "The state of the NVLinks")] if built or most else []
    elif fault := gpu_faults.dead_link(active, most):
        # Cards with bridges may be joined unevenly on purpose. Those on one board never are.
        yield _found("dead_link", "fail" if built else "warn", gpu, f"It {fault}")
    elif fault := gpu_faults.few_links(active, built):
        yield _found("few_links", "warn", gpu, f"It {fault}")


def tenants(node: Node) -> Iterator[Finding]:
    for gpu, before, _ in node.states():
        if before.tenants is None:
            yield unread(gpu.id, "The list of processes")
        elif before.tenants:
            message = "Another process held it before the run, and may have taken its time."
            yield _found("other_tenant", "warn", gpu, message)


def shared_memory(node: Node) -> Iterator[Finding]:
    free = node.before.shared_memory_bytes
    if free is None:
        yield unread(None, "The size of /dev/shm")
    elif message := gpu_faults.small_shared_memory(free, len(node.gpus)):
        yield _found("small_shared_memory", "warn", None, message)


def network(node: Node) -> Iterator[Finding]:
    """ACS needs root, so only the scan's `not_checked` says where the set-up could not be read."""
    if found := node.before.network:
        yield from (_found(x.code, "warn", None, x.message) for x in network_faults.faults(found))
        if network_faults.coverage(found)[1]:
            yield unread(None, "The state of the network's ports")


def same_ports(node: Node) -> Iterator[Finding]:
    had, has = node.before.network, (node.qualification.after or Checkup()).network
    later = {port.name: port for port in has.ports} if has else {}
    uncounted = []
    for before in network_faults.active(had.ports) if had else ():
        after = later.get(before.name)
        if not (after and before.errors.keys() & after.errors.keys()):
            uncounted.append(before.name)
        if node.qualification.after:
            gone = before.model_copy(update={"state": "down"})
            for fault in network_faults.changes(before, after or gone):
                outcome: Outcome = "fail" if fault.code == "port_dropped" else "warn"
                yield _found(fault.code, outcome, None, fault.message)
    if uncounted:
        yield unread(None, f"The error counters of {some(uncounted)}")


def same_gpus(node: Node) -> Iterator[Finding]:
    for gpu, before, after in node.states():
        if after.answers is None:
            yield unread(gpu.id, "The GPU's state after the run")
        elif before.answers is not False and not after.answers:
            message = "It stopped answering during the run, and may have fallen off the bus."
            yield _found("gpu_lost", "fail", gpu, message)


def _rise(before: int | None, after: int | None) -> int:
    return max(after - before, 0) if before is not None and after is not None else 0


def _generation_under_load(node: Node, gpu: Device) -> int | None:
    """The best of any step, unless it had fallen by the soak. An idle link drops to the first."""
    seen = [
        (step.benchmark, each.pcie_generation)
        for step, each in node.conditions(gpu.id)
        if each.pcie_generation and not step.failed and step.section != "interconnect"
    ]
    in_soak = [generation for name, generation in seen if name == "soak"]
    return min([max(generation for _, generation in seen), *in_soak]) if seen else None


def _link_speeds(node: Node) -> Iterator[Finding]:
    gpus = [gpu for gpu in node.gpus if gpu.is_whole and copies_by_pcie(gpu)]
    reached = {gpu.id: _generation_under_load(node, gpu) for gpu in gpus}
    for gpu in gpus:
        if not (gpu.pcie_max_generation and (generation := reached[gpu.id])):
            yield unread(gpu.id, "The PCIe link's generation under load")
        elif fault := gpu_faults.slow_link(gpu, generation):
            # Where all are alike, a hypervisor or the BIOS may have meant it.
            twins = (reached[other.id] or 0 for other in gpus if other.name == gpu.name)
            outcome: Outcome = "fail" if max(twins) > generation else "warn"
            yield _found("slow_link", outcome, gpu, f"It {fault}")


def same_links(node: Node) -> Iterator[Finding]:
    yield from _link_speeds(node)
    for gpu, before, after in node.states():
        if after.answers is False:
            continue
        had, has = before.nvlink_active_links, after.nvlink_active_links
        if not (before.pcie_width and after.pcie_width) or (had and has is None):
            yield unread(gpu.id, "The state of the links after the run")
        if lost := _rise(has, had):
            yield _found("dead_link", "fail", gpu, f"{lost} of its NVLinks went down in the run.")
        if _rise(after.pcie_width, before.pcie_width):
            message = f"Its PCIe link went from x{before.pcie_width} to x{after.pcie_width}."
            yield _found("narrow_link", "warn", gpu, message)
        # Older results do not say whether the counters were read, and keep their verdicts.
        if had and False in (before.nvlink_errors_read, after.nvlink_errors_read):
            yield unread(gpu.id, "The NVLinks' error counters")
        if errors := _rise(before.nvlink_errors, after.nvlink_errors):
            yield _found("link_errors", "warn", gpu, f"Its NVLinks had to recover {errors} times.")
        if (replays := _rise(before.pcie_replays, after.pcie_replays)) > gpu_faults.MANY_REPLAYS:
            yield _found("link_errors", "warn", gpu, f"Its PCIe link resent {replays} packets.")


def new_ecc_errors(node: Node) -> Iterator[Finding]:
    for gpu, before, after in node.states():
        if after.answers is False:
            continue
        both = before.ecc.keys() & after.ecc.keys()
        if not any(name.startswith("uncorrected") for name in both):
            yield unread(gpu.id, "The count of new ECC errors")
        rises = {name: _rise(before.ecc[name], after.ecc[name]) for name in both}
        uncorrected, corrected = (
            max((rise for name, rise in rises.items() if name.startswith(kind)), default=0)
            for kind in ("uncorrected", "corrected")
        )
        if uncorrected:
            message = f"New uncorrected memory errors in the run: {uncorrected}. Have it replaced."
            yield _found("new_ecc_errors", "fail", gpu, message)
        elif corrected:
            message = f"New corrected memory errors in the run: {corrected}. No data was harmed."
            yield _found("corrected_ecc_errors", "warn", gpu, message)
        if (before.remap_failed, before.remap_pending) != (after.remap_failed, after.remap_pending):
            yield from _repairs(gpu, after)


def xids(node: Node) -> Iterator[Finding]:
    if not node.qualification.xid_sources:
        yield unread(None, "Xids, in the kernel log or as NVML's events,")
    gpus = {gpu.pci_address: gpu for gpu in node.gpus}
    events = grouped(node.qualification.xids, lambda xid: (xid.pci_address, xid.switch, xid.code))
    # A worker that jido ends in the middle of a kernel leaves an Xid 45, and no other.
    troubled = {address for address, switch, code in events if switch or code != 45}
    for same in (same for same in events.values() if same[0].pci_address in troubled):
        xid, times = same[-1], f", {len(same)} times" if len(same) > 1 else ""
        message = f"{'SXid' if xid.switch else 'Xid'} {xid.code}{times}. {xid.advice}"
        # jido's own kernels are PyTorch's, so an application's error that repeats is the GPU's.
        repeats = not xid.switch and xid.code in (13, 31) and len(same) >= _REPEATS
        outcome: Outcome = "fail" if xid.fatal or repeats else "warn"
        yield _found("xid", outcome, gpus.get(xid.pci_address), message)


Check = Callable[[Node], Iterator[Finding]]

PRE_FLIGHT: dict[str, tuple[Check, str]] = {
    "inventory": (inventory, "The GPUs, their power limits, and --expect"),
    "topology": (topology, "How each GPU reaches the others"),
    "ecc": (ecc, "ECC mode and counters"),
    "remapped_rows": (remapped_rows, "Remapped rows or retired pages"),
    "links": (links, "PCIe width and NVLinks"),
    "tenants": (tenants, "Other processes on the GPUs"),
    "shared_memory": (shared_memory, "Room in /dev/shm for collectives"),
    "network": (network, "InfiniBand and RoCE ports, GPUDirect, IOMMU and ACS"),
}
POST_FLIGHT: dict[str, tuple[Check, str]] = {
    "same_gpus": (same_gpus, "Every GPU still answers"),
    "same_links": (same_links, "No link went down, narrowed or stayed slow under load"),
    "same_ports": (same_ports, "No network port dropped, slowed or counted errors"),
    "new_ecc_errors": (new_ecc_errors, "Memory errors since the start"),
    "xids": (xids, "The driver's errors since the start, by class"),
}
