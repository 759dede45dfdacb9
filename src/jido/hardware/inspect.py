"""Recognise a saved output of a vendor tool or a benchmark by its content, and read it."""

import csv
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import webencodings

from jido.errors import JidoError
from jido.hardware import node_health
from jido.hardware.devices import number
from jido.hardware.findings import device_findings
from jido.hardware.formats import errors, kernel_log, launchers
from jido.hardware.formats.readers import BENCHMARKS, INVENTORIES, OutputReader
from jido.hardware.formats.values import Malformed
from jido.hardware.host import MAX_OUTPUT_BYTES
from jido.hardware.peaks import add_peaks
from jido.schema.inspection import Inspection
from jido.schema.record import Notice

_MAX_LINE = 100_000
_MANY_UNREAD_LINES, _LARGE_UNREAD_SHARE = 5, 1 / 3
_TROUBLE = re.compile(r"error|fail|fault\b|fatal", re.IGNORECASE)
_NO_FAULT = ("no_xid", "passed", "no_runtime")
_SMI_TOOLS = ("nvidia-smi", "amd-smi", "rocm-smi")
_HINTS = (
    (r"\AGGUF", "it is a model. Use jido model, or jido recommend --model"),
    (r'"format": "jido"', "it is a result. Use jido report"),
    (r"\0", "it is not UTF-8 text, or UTF-16 with a byte order mark. Save it as UTF-8"),
    (
        r"(?m)^[^,\n]*(,[^,\n]*){0,3}(NVIDIA|GeForce|Tesla|Quadro|nvgpu)[^,\n]*,",
        "it looks like nvidia-smi's CSV without a header, so its columns are unknown. "
        "Leave out noheader",
    ),
    (r"\A\s*\Z", "it is empty"),
)
_KNOWN = (
    "nvidia-smi, amd-smi, rocm-smi, rocminfo, sycl-ls, lspci, lscpu, cpuinfo, sysctl, "
    "system_profiler, nvbandwidth, nccl-tests, mamf-finder, gpu-burn, dcgmi diag, "
    "p2pBandwidthLatencyTest, llama-bench, ibstat, ib_write_bw, dmesg"
)
_ESCAPE = re.compile(r"\x1b\[[0-9;]*[mK]")

_Part = tuple[OutputReader, Inspection]


def _plain(text: str) -> str:
    # Colour and cursor codes, and the no-break spaces of text copied from a web page.
    text = _ESCAPE.sub("", text).replace("\N{NO-BREAK SPACE}", " ")
    return re.sub(r"[ \t]{200,}", " ", text)


def _parts(text: str, bare: str) -> list[_Part]:
    """What each reader finds. The first is the file's subject, and only its damage is an error."""
    parts: list[_Part] = []
    for reader in (*BENCHMARKS, *INVENTORIES):
        if parts and not reader.beside_others:
            continue
        try:
            # A kernel log's own prefixes are its timestamps.
            found = reader.read(text if reader.read is kernel_log.read else bare)
        except (Malformed, csv.Error) as error:
            if parts:
                continue
            damaged = isinstance(error, csv.Error)
            raise Malformed(f"its CSV is damaged ({error})" if damaged else str(error)) from error
        if found:
            parts.append((reader, found))
    return parts


def _add_device_checks(found: Inspection) -> None:
    number([device for device in found.devices if not device.id], prefixes={})
    # A name that nvidia-smi's table cut short may stand for several models.
    add_peaks([device for device in found.devices if "..." not in (device.name or "")])
    if found.tool in (*_SMI_TOOLS, "lspci", "rocminfo"):
        found.findings += (f for f in device_findings(found.devices) if f.code != "no_runtime")
    if found.tool in _SMI_TOOLS:
        found.checked, found.not_checked = node_health.coverage(found.devices)


def _add_other(found: Inspection, reader: OutputReader, other: Inspection) -> None:
    """A fault counts wherever in the file it shows."""
    said = {each.message for each in found.findings}
    found.findings += (
        each for each in other.findings if each.code not in _NO_FAULT and each.message not in said
    )
    if reader in BENCHMARKS:
        message = f"The file also holds a log of {other.tool}. To read it, save it on its own."
        found.findings.append(Notice(code="several_runs", message=message))
        return
    found.network = found.network or other.network
    found.cpu, found.xids = found.cpu or other.cpu, found.xids or other.xids
    if other.tool == found.tool and not found.devices:
        found.devices, found.not_checked = other.devices, other.not_checked
    found.checked = list(dict.fromkeys(found.checked + other.checked))
    found.not_checked = [topic for topic in found.not_checked if topic not in found.checked]


def _unread(text: str, readers: Sequence[OutputReader]) -> Iterator[Notice]:
    known = re.compile("|".join(reader.lines for reader in readers))
    lines = [line.strip()[:300] for line in text.splitlines() if re.search(r"[^\W_]", line)]
    unread = [line for line in lines if not known.search(line) and re.search("[a-zA-Z]", line)]
    if len(unread) >= max(_MANY_UNREAD_LINES, _LARGE_UNREAD_SHARE * len(lines)):
        example = next(filter(_TROUBLE.search, unread), unread[0])[:80]
        yield Notice(
            code="partly_read",
            message=f"{len(unread):,} of {len(lines):,} lines were not understood, and may show a "
            f'fault. One is "{example}".',
        )


def _inspect(text: str) -> Inspection:
    text = "\n".join(line.rstrip() for line in text.splitlines() if line.strip())
    bare = launchers.without_tags(text)
    parts = _parts(text, bare)
    complaints = errors.read(text)
    if not parts:
        if complaints:
            return complaints
        hints = (hint for pattern, hint in _HINTS if re.search(pattern, text[:_MAX_LINE]))
        raise Malformed(next(hints, f"it is not output that jido knows ({_KNOWN})"))
    (_, found), *others = parts
    # Any driver may write "not initialized" to a kernel log.
    if complaints and found.tool != "dmesg":
        found.findings += complaints.findings
    _add_device_checks(found)
    for reader, other in others:
        _add_device_checks(other)
        _add_other(found, reader, other)
    # What follows a failure is its explanation.
    if not any(each.code == "tool_failed" for each in found.findings):
        found.findings += _unread(bare, [reader for reader, _ in parts])
    return found


def _each_host(text: str) -> list[Inspection]:
    """Empty unless the text has labels, and they are a launcher's."""
    found = []
    for host, own in launchers.by_host(text).items():
        try:
            found.append(_inspect(own))
        except Malformed as error:
            if not host:
                continue  # A prompt, or the launcher's own words.
            said = own.strip().partition("\n")[0][:80]
            message = f'Not checked, because {error}. Its output begins "{said}".'
            found.append(
                Inspection(tool=None, findings=[Notice(code="unreadable", message=message)])
            )
        found[-1].host = host or None
    read = [each for each in found if each.host and each.tool]
    # The ranks of one collective are one run, which the first of them reports.
    reports = [each.tool for each in read if each.devices or each.measurements]
    tasks = any((each.host or "").startswith("task ") for each in read)
    return [] if not read or (tasks and reports == ["nccl-tests"]) else found


def inspect_hosts(text: str) -> list[Inspection]:
    """One for each host or task whose output the text holds. Raises `Malformed` with the cause."""
    text = _plain(text)
    found = _each_host(text) or [_inspect(text)]
    named = {each.host: each for each in found}
    for launcher, host, said in launchers.failures(text) if any(named) else ():
        if host not in named:
            found.append(named.setdefault(host, Inspection(tool=launcher, host=host)))
        message = f'{launcher} reports "{said[:160]}", so its output may be missing or incomplete.'
        named[host].findings.append(Notice(code="tool_failed", message=message))
    return found


def inspect_text(text: str) -> Inspection:
    """The output of one host. Raises `Malformed` with the cause."""
    found, *others = inspect_hosts(text)
    if others:
        raise Malformed("it holds the output of several hosts")
    found.host = None
    return found


def inspect_file(path: str) -> list[Inspection]:
    try:
        with Path(path).open("rb") as file:
            content = file.read(MAX_OUTPUT_BYTES + 1)
        if len(content) > MAX_OUTPUT_BYTES:
            raise Malformed(f"it is over the limit of {MAX_OUTPUT_BYTES >> 20} MiB")
        found = inspect_hosts(webencodings.decode(content, "utf-8")[0])
    except (OSError, Malformed) as error:
        raise JidoError(f"cannot read {path}: {getattr(error, 'strerror', error)}.") from error
    for each in found:
        each.file = path
    return found
