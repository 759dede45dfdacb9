"""Accelerators on the PCI bus, known by their ids whether or not a driver works.

`lspci`'s names depend on the age of pci.ids, and are never used.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase

from jido import tables
from jido.hardware.formats import values
from jido.schema.device import Device
from jido.schema.inspection import Inspection

# These hold a device without letting this system compute on it.
_NO_COMPUTE_DRIVERS = ("nouveau", "nova", "nova_core", "radeon", "vfio-pci", "pci-stub", "pciback")
_SLOT = r"(?:[0-9a-f]{4,8}:)?[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]"
_ID = r"([0-9a-f]{4})"
_LINE = re.compile(rf"({_SLOT}) (?:[^\n]*?\[{_ID}\]: [^\n]*\[{_ID}:{_ID}\]|{_ID}: {_ID}:{_ID})")


@dataclass(frozen=True)
class Function:
    address: str
    vendor_id: str
    device_id: str
    class_code: str
    driver: str | None = None


def _identify(function: Function) -> Device | None:
    table = tables.load("pci_ids")
    for family in table["families"]:
        if family["vendor_id"] == function.vendor_id:
            for name, ids in family["products"].items():
                if any(fnmatchcase(function.device_id, pattern) for pattern in ids):
                    return Device(kind=family["kind"], vendor=family["vendor"], name=name)
    maker = table["gpus"].get(function.vendor_id)
    if maker and function.class_code in maker["classes"]:
        return Device(vendor=maker["vendor"])
    return None


def accelerators(functions: Iterable[Function]) -> list[Device]:
    """One for each card: an Alveo has two functions, and a shared GPU has virtual ones."""
    cards: dict[tuple[str, str, str], Device] = {}
    for function in sorted(functions, key=lambda function: function.address):
        device = _identify(function)
        if device is None:
            continue
        device.pci_address = function.address
        device.pci_id = f"{function.vendor_id}:{function.device_id}"
        device.kernel_driver = function.driver
        if function.driver is None or function.driver in _NO_COMPUTE_DRIVERS:
            device.state = "no_driver"
        elif device.kind == "gpu":
            device.state = "driver_only"
        slot = function.address.rpartition(".")[0]
        card = cards.setdefault((slot, device.kind, device.vendor), device)
        if card.state == "no_driver" and device.state != "no_driver":
            card.state, card.kernel_driver = device.state, device.kernel_driver
    return list(cards.values())


def lspci_functions(output: str) -> Iterator[Function]:
    for block in re.split(rf"^(?=Slot:|{_SLOT} )", output, flags=re.MULTILINE):
        driver = re.search(r"(?:Kernel driver in use|Driver):\s*(\S+)", block)
        if line := _LINE.match(block):
            found = list(filter(None, line.groups()))
        else:
            patterns = [rf"^Slot:\s*({_SLOT})"]
            patterns += [
                rf"^{name}:\s*(?:.*\[)?{_ID}\]?\s*$" for name in ("Class", "Vendor", "Device")
            ]
            found = [m[1] for pattern in patterns if (m := re.search(pattern, block, re.MULTILINE))]
        if len(found) == 4 and (address := values.pci_address(found[0])):
            yield Function(address, found[2], found[3], found[1], driver[1] if driver else None)


def read_lspci(output: str) -> Inspection | None:
    listed = list(lspci_functions(output))
    if not listed:
        if re.search(rf"^{_SLOT} [A-Z][^:\n]+: ", output, re.MULTILINE):
            raise values.Malformed("it is lspci's output without ids. Run lspci -nnk")
        return None
    devices = accelerators(listed)
    if not any(function.driver for function in listed):
        # Without -k, lspci does not say which drivers are bound.
        for device in devices:
            device.state = "ready"
    return Inspection(tool="lspci", devices=devices)
