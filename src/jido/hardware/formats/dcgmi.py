"""`dcgmi diag`, as the table of DCGM 2 to 4 or as JSON."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from textwrap import shorten
from typing import Any

from jido.hardware.formats import values
from jido.hardware.formats.values import Malformed
from jido.schema.inspection import Inspection
from jido.schema.record import Notice
from jido.wording import some

_MAX_LINE = 1000
_JSON = re.compile(r'"DCGM (?:GPU )?Diagnostic" *: *')
_TABLE = re.compile(
    r"\| Diagnostic +\| Result|Successfully ran diagnostic|\| (Pass|Fail|Warn|Skip) - (All|GPU)"
    r"|\| GPU\d+: (Pass|Fail|Warn|Skip)|\|-+ +Deployment +-|\| Page Retirement/Row Remap"
)
_ROW = re.compile(r"\|([^|]*)\|([^|]*)")
_RESULT = re.compile(r"(?:GPU ?(\d+): )?(Pass|Fail|Warn|Skip|Not Run)\b(?: - (?:GPUs?:? )?(.*))?")
_REMARK = re.compile(r"(Warning|Error|Info)\b")
_NOT_RUN = re.compile(
    r"(Unable to (?:connect to host engine|complete diagnostic|run diagnostic)"
    r"|GPU \d+'s MIG configuration is incompatible with the diagnostic"
    r"|Error: Diagnostic c(?:an only|ould not) be)[^\n]{0,160}"
)
_ABORTED = re.compile(r'Aborting the iterative runs[^\n]{0,160}|"Overall Result" *: *"Fail"')
_ITERATION = re.compile(r"Running iteration \d+ of (\d{1,9})")
_RUNTIME_ERROR = re.compile(r'"runtime_error" *: *"([^\n]*)"')
_VERSIONS = {"DCGM Version": "dcgm", "Driver Version Detected": "driver"}
# The table breaks a remark after this many characters, also within a word.
_WRAP = 45


@dataclass
class _Diagnosis:
    name: str
    results: dict[str, list[str]] = field(default_factory=dict)
    """The GPUs by outcome. Empty where the outcome is for all."""
    remarks: list[str] = field(default_factory=list)

    def add(self, outcome: str, gpus: object) -> None:
        self.results.setdefault(outcome, []).extend(re.findall(r"\d+", str(gpus)))


def _read_table(text: str, versions: dict[str, str]) -> list[_Diagnosis]:
    tests: list[_Diagnosis] = []
    remark = None
    for row in filter(None, (_ROW.search(line[:_MAX_LINE]) for line in text.splitlines())):
        label, cell = row[1].strip(" -"), row[2].strip()
        piece = row[2][1 : _WRAP + 1] if len(row[2]) == _WRAP + 3 else f"{cell} "
        if kind := _REMARK.match(label):
            remark = kind[1]
            if remark != "Info":
                if not tests or (remark == "Error" and "Fail" not in tests[-1].results):
                    tests.append(
                        _Diagnosis("a test", {"Fail" if remark == "Error" else "Warn": []})
                    )
                tests[-1].remarks.append(piece)
        elif result := _RESULT.match(cell):
            if label or not tests:
                tests.append(_Diagnosis(label or "a test"))
            tests[-1].add(result[2], result[1] or result[3])
            remark = None
        elif label in _VERSIONS and (version := values.version(cell)):
            versions[_VERSIONS[label]] = version
        elif label:
            remark = None
        elif remark in ("Warning", "Error"):
            tests[-1].remarks[-1] += piece
    return tests


def _json_tests(document: Any) -> Iterator[_Diagnosis]:
    for category in document.get("test_categories", []):
        for entry in category["tests"]:
            test = _Diagnosis(str(entry["name"]))
            summary = [entry["test_summary"]] if "test_summary" in entry else []
            for result in [*entry.get("results", []), *summary]:
                outcome = str(result["status"]).title().removesuffix("ped")
                test.add(outcome, values.first(result, "gpu_ids", "gpu_id", "entity_id"))
                warnings = result.get("warnings", [])
                for each in warnings if isinstance(warnings, list) else [warnings]:
                    test.remarks.append(str(each["warning"] if isinstance(each, dict) else each))
            yield test


def _finding(test: _Diagnosis, when: str) -> Notice | None:
    outcome = next((each for each in ("Fail", "Warn") if each in test.results), None)
    if not (outcome or test.remarks):
        return None
    gpus = some(test.results.get(outcome or "", []), 8)
    where = f" on GPU {gpus}{when}" if gpus else when
    said = shorten(" ".join(dict.fromkeys(test.remarks)), 300, placeholder=" ...").rstrip(".")
    why = f": {said}" if said else ""
    if outcome == "Fail":
        return Notice(code="diagnostic_failed", message=f"DCGM failed {test.name}{where}{why}.")
    return Notice(code="diagnostic_warning", message=f"DCGM warns in {test.name}{where}{why}.")


def read(text: str) -> Inspection | None:
    found = Inspection(tool="dcgmi")
    error = stopped[0] if (stopped := _NOT_RUN.search(text)) else None
    if starts := list(_JSON.finditer(text)):
        documents = [values.json_at(text, start.end())[0] for start in starts]
        try:
            runs = [list(_json_tests(document)) for document in documents]
        except (LookupError, TypeError, AttributeError) as cause:
            raise Malformed("its JSON is not laid out as dcgmi's is. Save its table") from cause
        error = stopped[1] if (stopped := _RUNTIME_ERROR.search(text)) else error
    elif error or _TABLE.search(text):
        pieces = _ITERATION.split(text)[::2]
        runs = [_read_table(piece, found.versions) for piece in pieces]
        runs = runs[1:] if len(runs) > 1 and not runs[0] else runs
    else:
        return None
    tests = [test for run in runs for test in run]
    for number, run in enumerate(runs, 1):
        when = f" in iteration {number}" if len(runs) > 1 else ""
        found.findings += filter(None, (_finding(test, when) for test in run))
    if (aborted := _ABORTED.search(text)) and not any("Fail" in test.results for test in tests):
        error = error or aborted[0].replace('"', "")
    for test in tests:
        if test.results.keys() & {"Pass", "Fail", "Warn"}:
            found.checked.append(test.name)
        for outcome in sorted(test.results.keys() - {"Pass", "Fail", "Warn"}):
            gpus = some(test.results[outcome], 8)
            found.not_checked.append(f"{test.name} on GPU {gpus}" if gpus else test.name)
    found.checked = list(dict.fromkeys(found.checked))
    found.not_checked = list(dict.fromkeys(found.not_checked))
    planned = max(map(int, _ITERATION.findall(text)), default=0)
    last_row = text[text.rfind("|") :]
    if error:
        what = "did not finish" if tests else "could not run"
        message = f"dcgmi {what}: {shorten(str(error), 200).rstrip('.')}."
        found.findings.append(Notice(code="tool_failed", message=message))
    elif (
        not runs[-1]
        or len(runs) < planned
        or not (starts or re.search(r"\+-{5,}\+-{5,}\+", last_row))
    ):
        message = "The table is cut short, so the results of later tests are missing."
        found.findings.append(Notice(code="cut_short", message=message))
    elif found.checked and not found.findings:
        skipped = ", and skipped others" if found.not_checked else ""
        message = f"DCGM passed the tests that it ran{skipped}."
        found.findings.append(Notice(code="passed", message=message))
    found.facts = {
        "results": {
            test.name: test.results for test in sorted(tests, key=lambda t: "Fail" in t.results)
        },
        "failed": bool(error) or any("Fail" in test.results for test in tests),
    }
    return found
