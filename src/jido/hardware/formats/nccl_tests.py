"""nccl-tests, as text or JSON. Host names and the environment are not kept."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from jido.hardware.formats import values
from jido.hardware.formats.values import Malformed
from jido.schema.device import Device
from jido.schema.inspection import Inspection, Measurement
from jido.schema.record import Notice
from jido.wording import some

_MAX_LINE = 1000
_PROGRAM = re.compile(
    r"\b(all_reduce|all_gather|reduce_scatter|alltoallv?|broadcast|reduce|sendrecv|scatter|gather"
    r"|hypercube)_perf"
)
_SIGN = re.compile(
    r"nThread +\d+ +nGpus|nccl-tests version|algbw +busbw|Avg bus bandwidth"
    r"|Test (NCCL|CUDA) failure"
)
_START = re.compile(r"# *nThread +\d+ +nGpus")
_RANK = re.compile(
    r"# *Rank +(\d{1,6}) +(?:Group +\d+ +)?Pid +\d+ +on +(\S+) +device +(\d{1,4}) +\[(\S*)\] *(.*)"
)
_ROW_START = re.compile(
    r"(\d{1,15}) +\d{1,15} +(u?int\d\d?|half|float|double|bfloat16|f8e\dm\d|fp8_e\dm\d|char)"
    r"(?: +(sum|prod|max|min|avg|mulsum|none))?"
)
_NUMBER = r"\d{1,15}(?:\.\d{1,9})?(?:e[+-]\d\d)?"
_HALF = rf" +({_NUMBER}) +({_NUMBER}) +({_NUMBER}) +({_NUMBER}|N/A)"
# -I puts four more columns after each half, and -S a date and time at the end.
_ROW_ENDS = [
    re.compile(rf"(?: +(-?\d{{1,6}}))?{_HALF}{more}{_HALF}{more}(?: +\d{{4}}-[\d: -]+)?")
    for more in ("", rf"(?: +{_NUMBER}){{4}}")
]
_CHATTER = re.compile(r"NCCL (INFO|WARN|version)")
_VERSIONS = {
    "nccl-tests": re.compile(r"nccl-tests version (\d\S{0,30})"),
    "nccl": re.compile(r"NCCL version (\d\S{0,30})"),
}
_FAILURE = re.compile(
    r"Test (?:NCCL|CUDA) failure[^'\n]{0,80}(?:'[^'/\n]{0,100})?|Test timeout"
    r"|Invalid number of GPUs[^.\n]{0,80}|Segmentation fault|Bus error"
)
_LAUNCHER_FAILURE = re.compile(
    r"There are not enough slots available|error while loading shared libraries: [\w.+-]{1,60}"
    r"|(?:mpirun|mpiexec|prterun) (?:was unable to|detected that|noticed that)[^.,\n]{0,80}"
    r"|P?O?RTE (?:was unable to|has lost communication)[^.,\n]{0,80}|srun: error: [^\n]{0,100}"
    r"|CANCELLED AT [^*\n]{0,60}\w|_perf: (?:command not found|No such file or directory)"
)


@dataclass(frozen=True)
class _Half:
    time_us: float
    algbw_gbs: float
    busbw_gbs: float
    wrong: float | None


@dataclass(frozen=True)
class _Row:
    size: int
    dtype: str
    reduces: bool
    root: int | None
    out_of_place: _Half
    in_place: _Half


@dataclass(frozen=True)
class _Rank:
    host: str
    ordinal: int
    address: str
    name: str


@dataclass
class _Run:
    collective: str | None = None
    ranks: dict[int, _Rank] = field(default_factory=dict)
    rows: list[_Row] = field(default_factory=list)
    has_root: bool | None = None
    counts_wrong: bool = True
    """Before 2022 the column held the largest rounding error, which is rarely 0."""
    damaged_rows: int = 0
    nodes_seen: int = 0
    out_of_bounds: int | None = None
    average: float | None = None

    def wrong_rows(self) -> list[_Row]:
        if not self.counts_wrong:
            return []
        return [
            row
            for row in self.rows
            if max(row.out_of_place.wrong or 0, row.in_place.wrong or 0) >= 1
        ]


def _half(cells: Sequence[Any]) -> _Half:
    time, algbw, busbw = map(float, cells[:3])
    if not math.isfinite(time + algbw + busbw):
        raise ValueError("a figure is not finite")
    return _Half(time, algbw, busbw, None if cells[3] in ("N/A", None) else float(cells[3]))


def _add_row(run: _Run, start: re.Match[str], rest: str) -> None:
    end = next(filter(None, (pattern.fullmatch(rest) for pattern in _ROW_ENDS)), None)
    if end and run.has_root is None:
        run.has_root = end[1] is not None
    # A row that lost its last cell would otherwise pass for one of the layout without a root.
    if not end or (run.has_root and end[1] is None):
        run.damaged_rows += 1
        return
    root, *cells = end.groups()
    reduces = start[3] not in (None, "none")
    halves = _half(cells[:4]), _half(cells[4:])
    run.rows.append(_Row(int(start[1]), start[2], reduces, int(root) if root else None, *halves))


def _add_comment(run: _Run, line: str) -> None:
    if rank := _RANK.match(line):
        run.ranks[int(rank[1])] = _Rank(rank[2], int(rank[3]), rank[4], rank[5])
    elif "algbw" in line:
        run.has_root, run.counts_wrong = " root " in line, " error" not in line
    elif bounds := re.search(r"Out of bounds values *: *(\d{1,15}) (OK|FAILED)", line):
        run.out_of_bounds = int(bounds[1])
    elif average := re.search(rf"Avg bus bandwidth *: *({_NUMBER})", line):
        run.average = float(average[1])


def _read_text(text: str) -> list[_Run]:
    runs = [_Run()]
    announced = None
    interrupted = None
    for whole in text.splitlines():
        line, run = " ".join(whole[:_MAX_LINE].split()), runs[-1]
        if start := _ROW_START.match(line):
            rest = line[start.end() :]
            # NCCL's own logging lands in the middle of a row, which goes on in a later line.
            if _CHATTER.search(rest):
                root = re.match(r" (-1|\d)", rest) if run.has_root else None
                interrupted = start, root[0] if root else ""
            else:
                _add_row(run, start, rest)
        elif interrupted and re.fullmatch(r"[\d.e+NA/: -]{15,}", line):
            _add_row(run, interrupted[0], f"{interrupted[1]} {line}")
            interrupted = None
        elif nodes := re.search(r" nNodes (\d{1,6}) ", line):
            run.nodes_seen = max(run.nodes_seen, int(nodes[1]))
        elif "Collective test starting" in line:
            announced = program[1] if (program := _PROGRAM.search(line)) else None
        elif _START.match(line):
            runs.append(_Run(collective=announced))
            announced = None
        elif line.startswith("#"):
            _add_comment(run, line)
    return runs if runs[0].rows or len(runs) == 1 else runs[1:]


def _read_json(text: str) -> _Run:
    document = values.find_json(text)
    try:
        program = _PROGRAM.search(document["args"][0])
        run = _Run(collective=program[1] if program else None)
        for each in document["config"].get("devices") or document["devices"]:
            run.ranks[int(each["rank"])] = _Rank(
                *(str(each["hostname"]), int(each["device"])),
                *(str(each["device_hex"]), str(each["device_info"])),
            )
        for row in document["results"]:
            halves = [
                _half([h.get("time", h.get("cpu_time")), h["alg_bw"], h["bus_bw"], h["nwrong"]])
                for h in (row["out_of_place"], row["in_place"])
            ]
            reduces, root = row["redop"] != "none", int(row["root"])
            run.rows.append(_Row(int(row["size"]), str(row["type"]), reduces, root, *halves))
        if bounds := document.get("out_of_bounds"):
            run.out_of_bounds = int(bounds["count"])
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError) as error:
        raise Malformed(
            "its JSON is not laid out as jido expects of nccl-tests. Save the text that it prints"
        ) from error
    return run


def _has_factor(row: _Row, factor: float) -> bool:
    """Whether busbw is algbw times `factor`, within the rounding of both."""
    half = row.out_of_place
    return abs(half.busbw_gbs - factor * half.algbw_gbs) <= 0.016 + 1e-3 * half.algbw_gbs


def _infer_collective(row: _Row, ranks: int) -> str | None:
    if ranks < 2 or row.out_of_place.algbw_gbs < 0.1:
        return None
    if row.root is not None and row.root >= 0:
        return ("reduce" if row.reduces else "broadcast") if _has_factor(row, 1) else None
    if _has_factor(row, (ranks - 1) / ranks):
        return "reduce_scatter" if row.reduces else "all_gather or alltoall"
    if not (row.reduces and _has_factor(row, 2 * (ranks - 1) / ranks)):
        return None
    # Between two ranks sendrecv prints the same, except that it never validates in place.
    alike = ranks == 2 and row.root is not None and row.in_place.wrong is None
    return "all_reduce or sendrecv" if alike else "all_reduce"


def _facts(run: _Run) -> dict[str, Any]:
    # People shorten the list of ranks, and keep its last line.
    ranks = max(run.ranks) + 1 if run.ranks else None
    collective = run.collective
    if run.rows:
        fastest = max(run.rows, key=lambda row: row.out_of_place.algbw_gbs)
        if ranks is None and fastest.out_of_place.algbw_gbs >= 1 and _has_factor(fastest, 0):
            ranks = 1
        elif ranks and collective is None:
            collective = _infer_collective(fastest, ranks)
        elif ranks and collective == "all_reduce" and not _has_factor(fastest, 2 - 2 / ranks):
            # The list lost its end, or the ranks were split into groups.
            ranks = None
    largest = max(run.rows, key=lambda row: row.size, default=None)
    return {
        "collective": collective,
        "ranks": ranks,
        "nodes": max(len({rank.host for rank in run.ranks.values()}), run.nodes_seen) or None,
        "dtype": largest and largest.dtype,
        "validated": largest and any(row.out_of_place.wrong is not None for row in run.rows),
        "rows": len(run.rows),
        "average_busbw_gbs": run.average,
        "largest": largest
        and {
            "size": largest.size,
            "out_of_place": asdict(largest.out_of_place),
            "in_place": asdict(largest.in_place),
        },
    }


def _devices(run: _Run) -> list[Device]:
    ranks = run.ranks.values()
    # Across hosts, ordinals and addresses repeat. So do ordinals where each rank sees one GPU.
    one_host = len({rank.host for rank in ranks}) == 1
    by_ordinal = one_host and len({rank.ordinal for rank in ranks}) == len(ranks)
    devices = []
    for number, rank in sorted(run.ranks.items()):
        amd = re.search("AMD|Instinct|Radeon", rank.name)
        devices.append(
            Device(
                id=f"cuda:{rank.ordinal}" if by_ordinal and not amd else f"rank:{number}",
                vendor="amd" if amd else "nvidia",
                name=rank.name or None,
                pci_address=values.pci_address(rank.address) if one_host else None,
            )
        )
    return devices


def _hosts(run: _Run) -> list[str]:
    return sorted({rank.host for rank in run.ranks.values()})


def _on_other_hosts(runs: Sequence[_Run]) -> bool:
    """Whether they are one test of several hosts, and not a host's second try."""
    tests = {(run.collective, len(run.ranks), *(x.size for x in run.rows[-1:])) for run in runs}
    return (
        len(tests) == 1 and len({tuple(_hosts(run)) for run in runs}) > 1 and len(runs[0].ranks) > 1
    )


def _findings(runs: Sequence[_Run], text: str) -> Iterator[Notice]:
    run = runs[-1]
    wrong = [row for each in runs for row in each.wrong_rows()]
    if wrong or any(each.out_of_bounds for each in runs):
        where = f", first in a message of {wrong[0].size:,} bytes" if wrong else ""
        yield Notice(
            code="wrong_values",
            message=f"The collective gave wrong values{where}. Look for Xid errors in the kernel "
            "log and, between GPUs on PCIe, check ACS and the IOMMU.",
        )
    if failure := _FAILURE.search(text) or _LAUNCHER_FAILURE.search(text):
        what = "failed" if run.rows or run.ranks else "did not start"
        said = failure[0].replace("'", "").strip(" .").removeprefix("_perf: ")
        rest = "The figures may be incomplete" if run.rows else "Nothing was measured"
        yield Notice(code="tool_failed", message=f"nccl-tests {what}: {said}. {rest}.")
    elif run.damaged_rows:
        message = f"Rows that are cut short or damaged, and left out: {run.damaged_rows:,}."
        yield Notice(code="cut_short", message=message)
    elif not run.rows or run.out_of_bounds is None:
        before = "its summary" if run.rows else "the first result"
        message = f"The log ends before {before}: it was cut short, or the run hung or was stopped."
        yield Notice(code="cut_short", message=message)
    if len(runs) > 1:
        which = f"slowest, on {some(_hosts(run))}" if _on_other_hosts(runs) else "last"
        message = f"The log holds {len(runs):,} runs. The figures are those of the {which}."
        if all(len(each.ranks) <= 1 for each in runs) and run.ranks:
            message += " If one launcher started them, rebuild nccl-tests with MPI=1."
        yield Notice(code="several_runs", message=message)
    if run.rows and all(row.out_of_place.wrong is None for row in run.rows):
        message = "The results were not checked for wrong values. For that, run with -c 1."
        yield Notice(code="not_validated", message=message)


def read(text: str) -> Inspection | None:
    if '"nccl_version"' in text and '"minimum_bytes"' in text:
        # Its environment may hold any words at all.
        runs, text = [_read_json(text)], ""
    elif _SIGN.search(text) or (_PROGRAM.search(text) and _LAUNCHER_FAILURE.search(text)):
        runs = _read_text(text)
        if _on_other_hosts(runs):
            runs.sort(key=lambda run: -max((x.out_of_place.busbw_gbs for x in run.rows), default=0))
    else:
        return None
    run = runs[-1]
    found = Inspection(tool="nccl-tests", devices=_devices(run), facts=_facts(run))
    found.findings += _findings(runs, text)
    found.facts["failed"] = any(f.code in ("tool_failed", "wrong_values") for f in found.findings)
    found.versions = {name: v[1] for name, key in _VERSIONS.items() if (v := key.search(text))}
    # One rank crosses no link, and a size that rounds down to 0 sends nothing.
    if found.facts["ranks"] != 1:
        # With several types or operators, each size comes again. The first stands for them.
        by_size = {row.size: row.out_of_place.busbw_gbs for row in reversed(run.rows) if row.size}
        found.measurements = [
            Measurement(name="busbw", value=by_size[size], unit="GB/s", size=size)
            for size in sorted(by_size)
        ]
    return found
