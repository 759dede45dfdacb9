"""Saved results: finding a machine's own, and the rows of them that may be relied on."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from jido.analysis import methods
from jido.analysis.comparison.compare import contended
from jido.analysis.comparison.machines import on_one_hardware
from jido.analysis.comparison.ranking import Row, rows_of, says_nothing
from jido.analysis.grouping import grouped
from jido.analysis.rates import operation_of
from jido.errors import JidoError, UsageError
from jido.harness.placement import Placement
from jido.harness.session import RESULTS_FOLDER
from jido.ops import OPERATIONS
from jido.schema import store
from jido.schema.machine import Machine, Scan
from jido.schema.recommendation import Citation
from jido.schema.record import Notice
from jido.schema.result import Result

_MOST_FILES = 30
_DOUBTS = {"contended": "other processes used the cores", "drift": "their speed drifted"}


def cite(rows: Iterable[Row]) -> list[Citation]:
    by_run = grouped(dict.fromkeys(rows), lambda row: row.result.run_id)
    return [
        Citation(
            file=str(own[0].result.path) if own[0].result.path else None,
            run_id=run_id,
            case_ids=[row.case.case_id for row in own],
        )
        for run_id, own in by_run.items()
    ]


def _read_folders(folders: Sequence[Path], notices: list[Notice]) -> Iterator[Result]:
    """Default names begin with the time, so the last are the newest."""
    found = {path for each in folders for path in (*each.glob("*.json"), *each.glob("*/*.json"))}
    files = sorted(found, key=lambda path: (path.name, path))
    if len(files) > _MOST_FILES:
        where = " and ".join(str(each) for each in folders if each.is_dir())
        message = f"Only the last {_MOST_FILES} of the {len(files)} files in {where} were read."
        notices.append(Notice(code="many_results", message=message))
    for path in files[-_MOST_FILES:]:
        try:
            yield store.load(path)
        except JidoError as error:
            notices.append(Notice(code="unreadable_result", message=f"Left out: {error}"))


def read_results(paths: Sequence[Path], machine: Machine, notices: list[Notice]) -> list[Result]:
    if not paths:
        folders = [Path(RESULTS_FOLDER, each[:12]) for each in machine.fingerprints]
        return list(_read_folders(folders, notices))
    results = []
    for path in paths:
        found = list(_read_folders([path], notices)) if path.is_dir() else [store.load(path)]
        if not found:
            raise UsageError(f"{path} holds no result that can be read. Make one with jido run.")
        results += found
    return results


def settle_machine(
    results: list[Result], scan: Scan, may_move: bool, notices: list[Notice]
) -> tuple[Scan, list[Result]]:
    """Results never speak for other hardware. If all are of one other machine, so is the advice."""
    own = [each for each in results if each.machine.same_hardware(scan.machine)]
    if results and not own and may_move:
        if not on_one_hardware(results):
            raise UsageError("those results are of several other machines. Give those of one.")
        newest = max(results, key=lambda each: each.created_at)
        message = "These results are from another machine. The advice is for that one, not this."
        notices.append(Notice(code="other_machine", message=message))
        return Scan(machine=newest.machine, environment=newest.environment), results
    if len(own) < len(results):
        message = f"Left out, as from other hardware: {len(results) - len(own)} of the results."
        notices.append(Notice(code="other_machine", message=message))
    return scan, own


def _device_id(result: Result, place: Placement) -> str | None:
    """Ordinals change with what a job is given, so a device is known by its model."""
    if place.device is None:
        return "cpu"
    measured = {case.device for case in result.results}
    traits = ("name", "sm_count", "mig_enabled")
    alike = [
        each.id
        for each in result.machine.devices
        if each.id in measured
        and all(getattr(each, name) == getattr(place.device, name) for name in traits)
    ]
    return place.id if place.id in alike else next(iter(alike), None)


def rows_on(place: Placement, results: Sequence[Result], scan: Scan) -> list[Row]:
    """Those that may be held against each other."""
    rows = _newest(place, results, scan)
    outdated = _outdated(rows)
    return [row for row in rows if row not in outdated]


def left_out(place: Placement, results: Sequence[Result], scan: Scan) -> Iterator[Notice]:
    if outdated := _outdated(_newest(place, results, scan)):
        message = (
            f"Left out, as timed by an earlier method that does not compare with the newer runs': "
            f"{len(outdated):,} of the measurements. Repeat them with jido run."
        )
        yield Notice(code="other_method", message=message)


def _outdated(rows: Sequence[Row]) -> set[Row]:
    rested = next(
        (row.case for row in rows if row.case.is_kernel and methods.is_rested(row.case)), None
    )
    return {row for row in rows if rested and methods.is_outdated(row.case, rested)}


def _newest(place: Placement, results: Sequence[Result], scan: Scan) -> list[Row]:
    """Each case as it last came out. Being skipped or disturbed says nothing new."""
    newest: dict[tuple[object, ...], Row] = {}
    for result in sorted((x for x in results if not x.load), key=lambda each: each.created_at):
        device = _device_id(result, place)
        for row in rows_of(result):
            case = row.case
            too_wide = place.device is None and (case.threads or 0) > scan.machine.cpu.usable_cores
            op = OPERATIONS.get(case.op)
            # Another version of it, or a user's operation of the same name.
            other = op and (case.op_version != op.version or operation_of(case) is None)
            if device is None or (case.device or "cpu") != device or too_wide or other:
                continue
            asked = case.op, case.shape, str(sorted(case.params.items())), case.dtype
            key = (*asked, case.label, case.threads)
            clean = key in newest and newest[key].ok and not contended(newest[key].case)
            if not says_nothing(case) and not (clean and row.ok and contended(case)):
                newest[key] = row
    return list(newest.values())


def caveats(rows: Sequence[Row], scan: Scan) -> Iterator[Notice]:
    incorrect = (row.case for row in rows if row.case.status == "incorrect")
    if wrong := sorted({f"{case.label} at {case.op} in {case.dtype}" for case in incorrect}):
        message = f"Wrong answers, so not recommended: {'; '.join(wrong)}."
        yield Notice(code="incorrect", message=message)
    timed = [row for row in rows if row.ok]
    for code, cause in _DOUBTS.items():
        if count := sum(any(each.code == code for each in row.case.warnings) for row in timed):
            message = f"In {count} of {len(timed)} measurements {cause}. Repeat them when quiet."
            yield Notice(code=code, message=message)
    if any(row.result.machine.host_id != scan.machine.host_id for row in timed):
        message = "Some measurements are from another host with the same hardware."
        yield Notice(code="other_host", message=message)
    changes = set()
    for row in timed:
        name = row.case.backend
        then, now = (each.environment.backends.get(name) for each in (row.result, scan))
        # A model's engine may be a program, whose version is not that of the package.
        comparable = row.result.kind == "run" and not row.case.env
        if comparable and then and now and now.version and then.version != now.version:
            changes.add(f"{name} {then.version} (now {now.version})")
    if changes:
        message = f"Measured with {', '.join(sorted(changes))}. Repeat with jido run."
        yield Notice(code="other_version", message=message)
