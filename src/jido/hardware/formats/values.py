"""Single values, as vendor tools spell them. Every spelling of "unknown" becomes None."""

import json
import math
import re
from collections.abc import Mapping
from typing import Any

from jido.schema.device import Device
from jido.schema.inspection import Inspection, Measurement

_UNKNOWN = re.compile(
    r"\[.*\]|n/?a( \(.*\))?|-+|unknown( error)?|not (supported|available|found)"
    r"|.*has been deprecated|deprecated.*|insufficient permissions|gpu is lost|gpu requires reset",
    re.IGNORECASE,
)
_NUMBER = re.compile(r"\(?(-?\d{1,15}(?:\.\d+)?)(?![\d.]|x[0-9a-f])\s*([a-z%]*)", re.IGNORECASE)
# Vendors write MB and KB for binary units.
_POWERS = {"b": 0, "k": 10, "m": 20, "g": 30, "t": 40}
_MAX_CPUS = 1 << 16
READING_UNITS = {"power_draw": "W", "utilization": "%", "temperature": "C", "memory_used": "MiB"}
_ADDRESS = re.compile(
    r"(?:([0-9a-f]{4,8}):)?([0-9a-f]{2}):([0-9a-f]{2})(?:\.([0-7]))?", re.IGNORECASE
)


class Malformed(Exception):
    """The text is recognisably this format, but cannot be read."""


def text(value: Any) -> str | None:
    if isinstance(value, Mapping) and "value" in value:
        return text(value["value"]) and f"{value['value']} {value.get('unit', '')}".strip()
    if not isinstance(value, str | int | float):
        return None
    cleaned = " ".join(str(value).split())
    return None if not cleaned or _UNKNOWN.fullmatch(cleaned) else cleaned


def number(value: Any) -> float | None:
    match = _NUMBER.match(text(value) or "")
    return float(match[1]) if match else None


def positive(value: Any) -> float | None:
    """For limits, clocks and sizes, where tools print 0 for unknown."""
    found = number(value)
    return found if found and found > 0 else None


def count(value: Any) -> int | None:
    found = positive(value)
    return math.floor(found) if found else None


def size_bytes(value: Any, default_unit: str) -> int | None:
    match = _NUMBER.match(text(value) or "")
    power = _POWERS.get((match[2] or default_unit)[0].lower()) if match else None
    if match is None or power is None or float(match[1]) <= 0:
        return None
    return round(float(match[1]) * (1 << power))


def switch(value: Any) -> bool | None:
    return {"enabled": True, "disabled": False}.get((text(value) or "").lower())


def version(value: Any) -> str | None:
    """The number alone: without a remark after it, or a kernel's banner around it."""
    match = re.match(r"(?:Linux ?version ?)?(\d+\.\d[\w.+-]*)", text(value) or "")
    return match[1] if match else None


def pci_address(value: Any) -> str | None:
    """In the form of sysfs. The domain matters: on some clouds GPUs differ in nothing else."""
    match = _ADDRESS.fullmatch(text(value) or "")
    if not match:
        return None
    return f"{int(match[1] or '0', 16):04x}:{match[2]}:{match[3]}.{match[4] or 0}".lower()


def hex_id(value: Any) -> str | None:
    match = re.fullmatch(r"(?:0x)?([0-9a-f]{1,4})", (text(value) or "").lower())
    return match[1].zfill(4) if match else None


def cpu_list(text: str | None) -> set[int]:
    ranges = re.findall(r"(\d{1,6})(?:-(\d{1,6}))?", text or "")
    return {
        n for low, high in ranges for n in range(int(low), min(int(high or low), _MAX_CPUS) + 1)
    }


def key(name: str) -> str:
    """Case, spacing and punctuation of keys change between releases."""
    return re.sub(r"[^a-z0-9]+", "_", name.lower()).strip("_")


def first(fields: Mapping[str, Any], *names: str) -> Any:
    return next((fields[name] for name in names if text(fields.get(name)) is not None), None)


def flatten(value: Any, prefix: str = "", depth: int = 6) -> dict[str, Any]:
    """Nested JSON objects as dotted keys. A {value, unit} object is one value."""
    if not isinstance(value, Mapping) or "value" in value or not depth:
        return {prefix: value}
    flat = {}
    for name, inner in value.items():
        flat.update(flatten(inner, f"{prefix}.{key(name)}".lstrip("."), depth - 1))
    return flat


def labelled(output: str) -> dict[str, str]:
    """Lines of "Name: value", by key. Where a key comes again, its first value counts."""
    pairs = re.findall(r"^([^:\n]+):[ \t]*(\S.*)$", output, re.MULTILINE)
    return {key(name): value.strip() for name, value in reversed(pairs)}


def json_at(output: str, start: int) -> tuple[Any, int]:
    """The JSON document that begins there, and where it ends."""
    try:
        return json.JSONDecoder().raw_decode(output, start)
    except (ValueError, RecursionError) as error:
        raise Malformed(f"its JSON is cut short or damaged ({error})") from error


def find_json(output: str) -> Any:
    """The first JSON document in output that may have warnings before it and repeats after."""
    start = re.search(r"^[ \t]*(?=\{\s*\"|\[\s*[{\]])", output, re.MULTILINE)
    return json_at(output, start.end())[0] if start else None


def add_device(found: Inspection, device: Device, **readings: Any) -> None:
    """With the figures that change from moment to moment."""
    found.devices.append(device)
    found.measurements += (
        Measurement(name=name, value=amount, unit=READING_UNITS[name], device=device.id)
        for name, value in readings.items()
        if (amount := number(value)) is not None
    )
