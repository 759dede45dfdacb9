"""nvbandwidth, as text or JSON. Its sums add up all GPUs, and are left out."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from textwrap import shorten
from typing import Any

from jido.hardware.formats import values
from jido.hardware.formats.nvidia_query import note_sharing
from jido.hardware.formats.values import Malformed
from jido.schema.device import Device
from jido.schema.inspection import Inspection, Measurement, Part
from jido.schema.record import Notice
from jido.wording import some

_MAX_LINE, _MAX_ROWS = 5000, 600
_PARTS: tuple[Part, ...] = ("first", "second", "total")
_JSON = re.compile(r'\{\s{0,500}"nvbandwidth"\s{0,500}:')
_TEXT = re.compile(r"nvbandwidth Version: |GPU\(column\)|/nvbandwidth\.cpp:\d")
_NAMING_SUM = re.compile(r"SUM (\w+?)(?:_(?:read|write)[12]|_total)? +\S+")
_DEVICE = re.compile(
    r"(?:(?:Device )?(\d{1,4})|Process +(\d{1,4}) \(\S*\): device \d+): "
    r"(.{1,100}?)(?: \(([0-9a-fA-F:]{7,14})\)(?:: .*)?)?"
)
_VERSIONS = {
    "nvbandwidth": re.compile(r"nvbandwidth Version: +(\S+)"),
    "driver": re.compile(r"Driver Version: +(\d\S*)"),
}
_RUNNING = re.compile(r"Running (\w+)\.")
_SUM = re.compile(r"SUM (\w+_(?:ce|sm|copy)) ")
_WAIVED = re.compile(r"Waiv(?:ed|ing)\b ?(\w*)")
_TITLE = re.compile(r"\(column\).{0,60}\((GB/s|ns)\)$")
# Text always has two decimals: a cell with fewer was cut.
_CELL = re.compile(r"\d{1,9}\.\d\d|N/A")
_ERROR = re.compile(r" in expression |^(ERROR|Error|Not Found)\b.*:|^Segmentation fault|^Aborted")
_CORRUPTION = re.compile(r"Invalid value when checking the pattern|h_errorFlag == 0|memcmpPattern")


@dataclass
class _Matrix:
    title: str
    part: Part | None = None
    columns: list[int] = field(default_factory=list)
    rows: dict[int, list[Any]] = field(default_factory=dict)


@dataclass
class _Test:
    name: str
    status: str
    matrices: list[_Matrix] = field(default_factory=list)

    @property
    def between_gpus(self) -> bool:
        return "device_to_device" in self.name and "all_to_one" not in self.name


@dataclass
class _Log:
    versions: dict[str, str] = field(default_factory=dict)
    devices: dict[str, Device] = field(default_factory=dict)
    tests: list[_Test] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)
    unnamed_matrices: int = 0

    def add_device(self, line: str) -> None:
        if not (match := _DEVICE.fullmatch(line)):
            return
        device = Device(
            id=f"cuda:{int(match[1])}" if match[1] else f"rank:{int(match[2])}",
            vendor="nvidia",
            name=match[3],
            # Across hosts, addresses repeat.
            pci_address=values.pci_address(match[4]) if match[1] else None,
            driver_version=self.versions.get("driver"),
        )
        note_sharing(device)
        if self.devices.setdefault(device.id, device) != device:
            raise Malformed("it holds runs of nvbandwidth on different GPUs. Save each on its own")


def _documents(text: str) -> Iterator[Any]:
    position = 0
    while start := _JSON.search(text, position):
        document, position = values.json_at(text, start.start())
        yield document["nvbandwidth"]


def _list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def _json_test(case: Any) -> _Test:
    if not isinstance(case, Mapping) or not (name := values.text(case.get("name"))):
        raise Malformed("one of its tests has no name")
    test = _Test(name, "Error" if case.get("error") else values.text(case.get("status")) or "Error")
    rows = [_list(row) for row in _list(case.get("bandwidth_matrix"))]
    if not rows:
        return test
    count = len(rows[0])
    heights = (count, 3 * count) if test.between_gpus else (1, count)
    if any(len(row) != count for row in rows) or len(rows) not in heights:
        raise Malformed(f"the matrix of {name} has rows or cells missing")
    title = str(case.get("bandwidth_description"))
    parts = _PARTS if len(rows) == 3 * count else (None,)
    for position, part in enumerate(parts):
        block = rows[position * count : (position + 1) * count]
        test.matrices.append(_Matrix(title, part, list(range(count)), dict(enumerate(block))))
    return test


def _read_json(text: str) -> _Log:
    log = _Log()
    for run in _documents(text):
        if not isinstance(run, Mapping):
            raise Malformed("its JSON is not laid out as nvbandwidth's is")
        for name, key in (("nvbandwidth", "version"), ("driver", "Driver Version")):
            if version := values.text(run.get(key)):
                log.versions[name] = version
        for line in _list(run.get("GPU Device list")):
            log.add_device(str(line)[:_MAX_LINE])
        cases = _list(run.get("testcases"))
        log.tests += map(_json_test, cases)
        log.errors += (str(each["error"]) for each in (run, *cases) if each.get("error"))
    return log


def _add_to_test(test: _Test, line: str) -> None:
    cells = line.split()
    if _TITLE.search(line):
        named = re.search(r"(?:Read|Write)([12]) bandwidth|Total bandwidth", line)
        part = _PARTS[int(named[1] or 3) - 1] if named and test.between_gpus else None
        test.matrices.append(_Matrix(line, part))
    elif test.matrices and re.fullmatch(r"[0-9]{1,4}", cells[0]):
        matrix = test.matrices[-1]
        if not matrix.columns and all(re.fullmatch(r"[0-9]{1,4}", cell) for cell in cells):
            matrix.columns = [int(cell) for cell in cells]
        elif len(cells) == len(matrix.columns) + 1 and all(map(_CELL.fullmatch, cells[1:])):
            matrix.rows.setdefault(int(cells[0]), cells[1:])


def _is_whole(test: _Test) -> bool:
    return _has_ended(test) and all(
        matrix.rows and (len(matrix.rows) == len(matrix.columns) or not test.between_gpus)
        for matrix in test.matrices
    )


def _has_ended(test: _Test) -> bool:
    """A test prints one matrix, or one for each direction and then their total."""
    return bool(test.matrices) and test.matrices[-1].part not in ("first", "second")


def _summed_name(lines: Sequence[str], first_row: int) -> str | None:
    """From the sum after a matrix. Tests with several matrices sum each under another name."""
    after = (line for line in lines[first_row : first_row + _MAX_ROWS] if not line[0].isdigit())
    summed = _SUM.match(next(after, ""))
    return summed[1] if summed else None


def _read_text(text: str) -> _Log:
    log = _Log()
    current = None
    lines = list(filter(None, (line.strip()[:_MAX_LINE] for line in text.splitlines())))
    for number, line in enumerate(lines):
        if running := _RUNNING.fullmatch(line):
            log.tests.append(current := _Test(running[1], "Running"))
        elif waived := _WAIVED.match(line):
            if current and not current.matrices and waived[1] in ("", current.name):
                current.status = "Waived"
            else:
                log.tests.append(_Test(waived[1], "Waived"))
            current = None
        elif _ERROR.search(line):
            log.errors.append(line)
            if current and not _is_whole(current):
                current.status = "Error"
            current = None
        elif line.startswith(("Device ", "Process ")) and not _TITLE.search(line):
            log.add_device(line)
        elif versions := {name: v[1] for name, key in _VERSIONS.items() if (v := key.match(line))}:
            log.versions.update(versions)
        elif _TITLE.search(line) and (current is None or _has_ended(current)):
            # An excerpt may lack the line "Running ...". The sum under a matrix names it too.
            name = _summed_name(lines, number + 1)
            current = _Test(name, "Running") if name else None
            if current:
                log.tests.append(current)
                _add_to_test(current, line)
            else:
                log.unnamed_matrices += 1
        elif current:
            _add_to_test(current, line)
    if log.unnamed_matrices and not any(test.name for test in log.tests):
        raise Malformed('it lacks the line "Running ...", which names the test')
    for test in log.tests:
        if test.status == "Running" and _is_whole(test):
            test.status = "Passed"
    return log


def _measurements(test: _Test, prefix: str) -> Iterator[Measurement]:
    for matrix in test.matrices:
        unit = "ns" if "(ns)" in matrix.title or "latency" in test.name else "GB/s"
        pairs = test.between_gpus or (len(matrix.rows) > 1 and "CPU(row)" not in matrix.title)
        for row, cells in matrix.rows.items():
            for column, cell in zip(matrix.columns, cells, strict=True):
                # Releases before N/A printed 0.00 for what they did not measure.
                if (value := _positive(cell)) and not (pairs and row == column):
                    yield Measurement(
                        name=test.name,
                        value=value,
                        unit=unit,
                        device=f"{prefix}:{row if pairs else column}",
                        peer=f"{prefix}:{column}" if pairs else None,
                        part=matrix.part,
                    )


def _positive(cell: Any) -> float | None:
    if values.text(cell) is None:
        return None
    if not re.fullmatch(r"[0-9]{1,15}(\.[0-9]{1,20})?(e[+-][0-9]{1,2})?", str(cell).strip()):
        raise Malformed(f"one of its cells is not a number ({str(cell)[:20]})")
    return float(cell) or None


def _failures(log: _Log, corrupted: bool, as_json: bool) -> Iterator[Notice]:
    if corrupted:
        yield Notice(
            code="wrong_values",
            message="A copy arrived with other bytes than were sent. Between GPUs, the usual cause "
            "is PCIe ACS or the IOMMU; otherwise look for Xid errors in the kernel log.",
        )
    unfinished = [test for test in log.tests if test.status not in ("Passed", "Waived")]
    names = some(test.name for test in unfinished)
    if log.errors or (as_json and unfinished):
        where = f" in {names}" if unfinished else ""
        if log.errors:
            # What follows the expression is a C++ signature and the path of the build.
            error = re.sub(r"( in expression .*?) in .*", r"\1", log.errors[0][:400])
        else:
            error = f"its status is {unfinished[0].status}"
        why = shorten(error, 200, placeholder=" ...").rstrip(".")
        if "NOT_READY" in why:
            why += ". On a node with NVSwitch, start nvidia-fabricmanager"
        yield Notice(code="tool_failed", message=f"nvbandwidth failed{where}: {why}.")
    elif unfinished or not log.tests:
        what = f"figures of {names} are" if unfinished else "every test is"
        yield Notice(code="cut_short", message=f"The log is cut short or damaged: {what} missing.")
    if log.unnamed_matrices:
        message = f"Matrices that no line names, and are left out: {log.unnamed_matrices}."
        yield Notice(code="cut_short", message=message)


def _with_test_names(text: str) -> str:
    """An excerpt may lack "Running ...". The sum under a matrix names it too."""
    lines = text.splitlines()
    announced, title, current = False, None, None
    for position, line in enumerate(map(str.strip, lines)):
        if re.fullmatch(r"Running \w+\.", line):
            announced = True
        elif "(column)" in line:
            title = None if announced else position
            announced = False
        elif total := _NAMING_SUM.fullmatch(line[:200]):
            if title is not None and total[1] != current:
                lines[title] = f"Running {total[1]}.\n{lines[title]}"
            title, current = None, total[1]
    return "\n".join(lines)


def read(text: str) -> Inspection | None:
    text = _with_test_names(text)
    as_json = bool(_JSON.search(text))
    if not (as_json or _TEXT.search(text)):
        return None
    log = _read_json(text) if as_json else _read_text(text)
    found = Inspection(
        tool="nvbandwidth", devices=list(log.devices.values()), versions=log.versions
    )
    prefix = "rank" if any(name.startswith("rank") for name in log.devices) else "cuda"
    measured = [test for test in log.tests if test.matrices and test.status != "Error"]
    latest = {test.name: test for test in measured}
    for test in latest.values():
        found.measurements += _measurements(test, prefix)
    found.findings += _failures(log, bool(_CORRUPTION.search(text)), as_json)
    found.facts = {
        "failed": any(finding.code != "cut_short" for finding in found.findings),
        "statuses": dict(Counter(test.status for test in log.tests)),
    }
    if len(latest) < len(measured):
        message = "Some tests ran more than once. The figures are those of their last run."
        found.findings.append(Notice(code="several_runs", message=message))
    return found
