"""Read the PCI bus and join it with what the vendors' tools report, to list each device once."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

from jido import tables
from jido.hardware.formats import values
from jido.hardware.formats.pci import Function, accelerators
from jido.hardware.host import Host, read_int
from jido.hardware.peaks import add_peaks
from jido.hardware.survey import Survey
from jido.schema.device import Device

_BUS = "/sys/bus/pci/devices"
_ID_PREFIXES = {"amd": "rocm", "intel": "xpu", "apple": "metal"}
_INTEL_DISCRETE = re.compile(r"Arc\S* (Pro )?[AB]\d{2}(?!0T|0V)|Data Center|MAX Graphics")
INTEL_BUILT_IN_ADDRESS = "0000:00:02.0"


def _functions(host: Host) -> Iterator[Function]:
    table = tables.load("pci_ids")
    vendors = {*table["gpus"], *(family["vendor_id"] for family in table["families"])}
    for name in host.entries(_BUS):
        folder, address = f"{_BUS}/{name}", values.pci_address(name)
        vendor_id = values.hex_id(host.read(f"{folder}/vendor"))
        virtual = vendor_id in vendors and host.link(f"{folder}/physfn")
        # A virtual function's physical one is listed too.
        if not (address and vendor_id and vendor_id in vendors) or virtual:
            continue
        device_id = values.hex_id(host.read(f"{folder}/device")) or "0000"
        class_code = (host.read(f"{folder}/class") or "").lower().removeprefix("0x")[:4]
        yield Function(address, vendor_id, device_id, class_code, host.link(f"{folder}/driver"))


def read_bus(host: Host) -> list[Device]:
    devices = accelerators(_functions(host))
    for device in devices:
        folder = f"{_BUS}/{device.pci_address}"
        node = read_int(host, f"{folder}/numa_node")
        device.numa_node = node if node is not None and node >= 0 else None
        for field, name in (
            ("pcie_width", "current_link_width"),
            ("pcie_max_width", "max_link_width"),
        ):
            width = read_int(host, f"{folder}/{name}")
            # Built-in devices read 0, 63 or 255. Arc cards read 1, behind a bridge of their own.
            if width in (1, 2, 4, 8, 16, 32) and not (device.vendor == "intel" and width == 1):
                setattr(device, field, width)
    return devices


def join(bus: Sequence[Device], surveys: Sequence[Survey]) -> tuple[list[Device], list[Device]]:
    """The devices that this process can see, and those hidden from it."""
    visible = [device for survey in surveys for device in survey.devices]
    hidden = [device for survey in surveys for device in survey.hidden]
    unclaimed = {device.pci_address: device for device in bus}
    unplaced = []
    for device in (*visible, *hidden):
        if card := _card_of(device, bus):
            unclaimed.pop(card.pci_address, None)
            _merge(device, card)
        elif not _has_whole_address(device):
            unplaced.append(device)
    surplus = _place_by_model(unplaced, unclaimed)
    visible = [device for device in visible if id(device) not in surplus]
    listed = [*visible, *hidden]
    for card in unclaimed.values():
        # The tools list its like, yet left this one out: a container was given the others.
        kept_out = card.state == "driver_only" and any(
            each.pci_id == card.pci_id or each.vendor == card.vendor == "nvidia" for each in listed
        )
        (hidden if kept_out else visible).append(card)
    add_peaks([*visible, *hidden])
    number([device for device in visible if not device.id.startswith("cuda:")], _ID_PREFIXES)
    for position, device in enumerate(hidden):
        device.id = f"hidden:{position}"
    return visible, hidden


def _has_whole_address(device: Device) -> bool:
    return (device.pci_address or "").count(":") == 2


def _card_of(device: Device, bus: Sequence[Device]) -> Device | None:
    """By slot, which partitions share. rocminfo gives no domain, so only one card may fit."""
    slot = (device.pci_address or "nowhere.").rpartition(".")[0]
    fitting = [
        card
        for card in bus
        if (card.pci_address or "").rpartition(".")[0].endswith(slot)
        and (card.vendor, card.kind) == (device.vendor, device.kind)
    ]
    return fitting[0] if len(fitting) == 1 else None


def _merge(device: Device, on_bus: Device) -> None:
    if not _has_whole_address(device):
        device.pci_address = on_bus.pci_address
    if device.kind != "gpu":
        device.name = on_bus.name
    device.complete_from(on_bus)


def _built_in(device: Device) -> bool:
    if device.pci_address:
        return device.pci_address == INTEL_BUILT_IN_ADDRESS
    return not _INTEL_DISCRETE.search(device.name or "")


def _names_fit_the_bus(devices: Iterable[Device], cards: Iterable[Device]) -> bool:
    """Whether Intel's names can say which GPU is built in. Some say only "Intel(R) Graphics"."""
    named, found = (
        Counter(_built_in(each) for each in side if (each.vendor, each.kind) == ("intel", "gpu"))
        for side in (devices, cards)
    )
    return named[True] <= found[True] and bool(found[False] or not named[False])


def _group(device: Device, by_id: bool, by_place: bool) -> tuple[object, ...]:
    """What both a tool and the bus can tell about a device that has no address."""
    placed = by_place and (device.vendor, device.kind) == ("intel", "gpu") and _built_in(device)
    return device.vendor, device.kind, device.pci_id if by_id else placed


def _place_by_model(unplaced: list[Device], unclaimed: dict[str | None, Device]) -> set[int]:
    """Pair devices of one model with the bus's, where it cannot matter which is which.

    Returns the identities of entries beyond the bus's count: tiles or partitions of a card.
    """
    by_place = _names_fit_the_bus(unplaced, unclaimed.values())
    groups = defaultdict(list)
    for device in unplaced:
        by_id = device.pci_id is not None
        groups[by_id, _group(device, by_id, by_place)].append(device)
    surplus: set[int] = set()
    for (by_id, group), devices in groups.items():
        cards = [card for card in unclaimed.values() if _group(card, by_id, by_place) == group]
        cards.sort(key=lambda card: card.state == "no_driver")
        if len({device.name for device in devices}) == len({card.pci_id for card in cards}) == 1:
            for device, card in zip(devices, cards, strict=False):
                _merge(device, unclaimed.pop(card.pci_address))
            surplus.update(map(id, devices[len(cards) :]))
        else:
            # They are the same devices, but which is which is unknown: they keep no address.
            for card in cards[: len(devices)]:
                del unclaimed[card.pci_address]
    return surplus


def number(devices: Iterable[Device], prefixes: Mapping[str, str]) -> None:
    """Count each kind from 0. A usable GPU counts under its vendor's prefix, if there is one."""
    counts: Counter[str] = Counter()
    for device in devices:
        usable = device.kind == "gpu" and device.state == "ready"
        prefix = prefixes.get(device.vendor, device.kind) if usable else device.kind
        device.id = f"{prefix}:{counts[prefix]}"
        counts[prefix] += 1
