"""Open any saved result: jido's own, or a report of ornn-bench."""

import logging
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from statistics import median
from typing import Any

from jido.analysis.scoring import ornn_reports
from jido.analysis.scoring.profiles import choose_profile
from jido.analysis.scoring.score import score
from jido.errors import JidoError, UsageError, failing_to
from jido.schema import ornn, store
from jido.schema.fleet import BETWEEN_FILE, ROSTER_FILE
from jido.schema.result import Result

_log = logging.getLogger(__name__)

_COMPANIONS = (".journal", ".draft", store.LAST_FINISHED, ROSTER_FILE, BETWEEN_FILE)
_MAX_NAMED = 20


def open_result(path: str | os.PathLike[str], samples: bool = True) -> Result:
    """Without `samples`, the bulk of a file, a round keeps its median and a benchmark its rate."""
    file = Path(path)
    return result_in(store.read_json(file), file, samples)


def result_in(document: Any, file: Path, samples: bool = True) -> Result:
    """For a caller that needs the file's JSON too."""
    if ornn.is_report(document):
        with store.naming_damage(file):
            return ornn_reports.to_result(ornn.OrnnReport.model_validate(document))
    if not samples:
        with suppress(
            TypeError, ValueError, KeyError, AttributeError
        ):  # Validation names the damage.
            for case in document["results"]:
                if "benchmark" in case["params"]:
                    case["timing"] = None
                for timing in filter(None, map(case.get, ("timing", "clock_timing"))):
                    for each in timing["rounds"]:
                        each["samples_s"] = [median(each["samples_s"])]
    result = store.from_document(document, file)
    if not result.complete:  # A run that was killed could not say it.
        store.mention_last_finished(file.resolve())
    return result


def open_paths(
    paths: Iterable[str | os.PathLike[str]], unread: list[Path] | None = None
) -> list[Result]:
    """The results in these files and under these folders, each file once, in the order given.

    A file that was named must open. One that was only found is passed over with a warning.
    """
    opened: dict[str, Result] = {}
    for path in map(Path, paths):
        is_folder = os.path.isdir(path)
        found = (
            list(results_under(path, unread=unread)) if is_folder else [(path, open_result(path))]
        )
        if not found:
            raise JidoError(f"{path} holds no result. jido run -o FILE saves one.")
        for file, result in found:
            opened.setdefault(os.path.realpath(file), result)
    return list(opened.values())


def results_under(
    folder: Path, samples: bool = True, unread: list[Path] | None = None
) -> Iterator[tuple[Path, Result]]:
    """`unread` is given the files that were passed over."""
    faults: list[str] = []
    for file in _files_under(folder, faults):
        try:
            _check_opening(file)
            yield file, open_result(file, samples)
        except JidoError as error:
            faults.append(str(error))
            if unread is not None:
                unread.append(file)
    for fault in faults[:_MAX_NAMED]:
        _log.warning("passed over: %s", fault)
    if len(faults) > _MAX_NAMED:
        _log.warning("passed over %d more files in %s.", len(faults) - _MAX_NAMED, folder)


def _files_under(folder: Path, faults: list[str]) -> Iterator[Path]:
    def note(error: OSError) -> None:
        faults.append(f"cannot read {error.filename}: {error.strerror}.")

    for parent, folders, names in os.walk(folder, onerror=note):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        for name in sorted(names):
            if not name.startswith(".") and not name.endswith(_COMPANIONS):
                yield Path(parent, name)


def _check_opening(file: Path) -> None:
    """A folder may also hold a pipe, which would block, or gigabytes of weights."""
    with failing_to(f"read {file}"):
        if not file.is_file():
            raise JidoError(f"{file} is not an ordinary file.")
        with file.open("rb") as stream:
            if b"{" not in stream.read(64):
                raise JidoError(f"{file} is not a jido result.")


def reassess(result: Result, profile: str | None, reference: str | None) -> None:
    """Score a qualification against other references."""
    if profile is None and reference is None:
        return
    if result.qualification is None:
        raise UsageError("--profile and --reference are for the results of jido qualify.")
    chosen = choose_profile(profile, reference, result.qualification.devices)
    result.qualification.scores = score(result, chosen)
