"""Made-up machines: folders that mirror a root, and tools that print a given file."""

import json
import shlex
from pathlib import Path

from tests.support.rigs import DATA

TOOLS = DATA / "tools"
CPUINFO = "".join(
    f"processor\t: {n}\nmodel name\t: Some CPU\nflags\t: avx2 lm\n\n" for n in range(12)
)


def mirror(folder, files=(), bus=(), commands=(), facts=()):
    """`bus` holds (address, "vendor:device", class, driver); `commands` has each one's output."""
    files = {"proc/cpuinfo": CPUINFO, **dict(files)}
    index = {"commands": {}, "facts": dict(facts)}
    for command, output in dict(commands).items():
        index["commands"][command] = {"state": "ran"}
        name = "-".join(word.strip("-") for word in command.split())
        files[f"commands/{name}.txt"] = output.read_text() if isinstance(output, Path) else output
    for address, pci_id, class_code, driver in bus:
        device = folder / "sys/bus/pci/devices" / address
        device.mkdir(parents=True)
        for name, value in zip(
            ("vendor", "device", "class"), (*pci_id.split(":"), f"{class_code}00"), strict=True
        ):
            (device / name).write_text(f"0x{value}\n")
        if driver:
            (device / "driver").symlink_to(f"../../drivers/{driver}")
    for name, text in {**files, "recording.json": json.dumps(index)}.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(str(text))
    return folder


def install_tool(folder, name, script):
    """`script` is shell text, or a file for the tool to print."""
    if isinstance(script, Path):
        script = f"/bin/cat {shlex.quote(str(script))}"
    (folder / name).write_text(f"#!/bin/sh\n{script}\n")
    (folder / name).chmod(0o755)


def codes(scan):
    return [finding.code for finding in scan.environment.findings]
