"""Write and read result files.

A run first saves its file with no cases and `complete: false`. Finished cases go to a journal
beside it, one line for each group that was timed together, and are folded in at the end. So a
run costs time in proportion to its cases, and a kill at any moment loses only the group in hand.
"""

import json
import logging
import os
import re
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import chain, count, islice
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from jido.errors import JidoError, UsageError, failing_to
from jido.schema.result import SCHEMA_VERSION, Case, Result

log = logging.getLogger("jido")

MAX_FILE_BYTES = 2 << 30
LAST_FINISHED = ".last-finished"
"""It follows `.json`, so that what gathers a folder's results does not count the file."""

_PIECE_BYTES = 1 << 20


def journal_path(path: Path) -> Path:
    return path.with_name(path.name + ".journal")


def last_finished_path(path: Path) -> Path:
    """Where the finished result that was at `path` waits until a new run there is complete."""
    return path.with_name(path.name + LAST_FINISHED)


def mention_last_finished(path: Path) -> None:
    if os.path.exists(kept := last_finished_path(path)):
        log.warning("the last finished result of %s is kept as %s.", path.name, kept)


def load(path: str | os.PathLike[str]) -> Result:
    """Read a result file, with the finished cases of a run that is unfinished or was killed."""
    return from_document(read_json(Path(path)), Path(path))


def from_document(document: Any, path: Path) -> Result:
    _check_format(document, path)
    path = path.resolve()
    with naming_damage(path):
        result = Result.model_validate(document)
        if not result.complete:
            cases = [*result.results, *_journalled(path, result.run_id)]
            result.results = list({case.case_id: case for case in cases}.values())
    result._path = path
    return result


@contextmanager
def naming_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"])) or "its date"
        raise JidoError(f"{path.name} is damaged at {place}: {first['msg']}.") from error


def read_json(path: Path) -> Any:
    try:
        with failing_to(f"read {path}"), path.open("rb") as file:
            if path.stat().st_size > MAX_FILE_BYTES:
                raise JidoError(f"{path} is over the limit of {MAX_FILE_BYTES >> 30} GiB.")
            # In pieces, since one read sets aside all that it may need. A pipe has no size.
            pieces = iter(partial(file.read, _PIECE_BYTES), b"")
            return json.loads(b"".join(islice(pieces, MAX_FILE_BYTES // _PIECE_BYTES)))
    except RecursionError as error:
        raise JidoError(f"{path} is not a jido result: it is nested too deeply.") from error
    except UnicodeDecodeError as error:
        raise JidoError(f"{path} is not a jido result: it is not JSON text.") from error
    except ValueError as error:
        raise JidoError(f"{path} is not a jido result: it is not valid JSON ({error}).") from error


def _check_format(document: Any, path: Path) -> None:
    if not isinstance(document, dict) or document.get("format") != "jido":
        raise JidoError(f'{path} is not a jido result: it lacks "format": "jido".')
    version = document.get("schema_version")
    if isinstance(version, int) and version > SCHEMA_VERSION:
        raise JidoError(
            f"{path} has format version {version}; this jido reads up to {SCHEMA_VERSION}. "
            "Upgrade jido."
        )


def _journalled(path: Path, run_id: str) -> Iterator[Case]:
    journal = journal_path(path)
    if not journal.is_file():
        return
    with failing_to(f"read {journal}"), journal.open("rb") as file:
        for number, line in enumerate(file, start=1):
            if not line.endswith(b"\n"):
                return  # The kill came in the middle of this write.
            try:
                entry = json.loads(line)
                cases = list(entry["cases"]) if entry["run_id"] == run_id else []
            except (ValueError, KeyError, TypeError, RecursionError) as error:
                raise JidoError(
                    f"{journal} is damaged at line {number}. Delete that line to read the rest."
                ) from error
            yield from map(Case.model_validate, cases)


def holds_something(path: Path) -> bool:
    """Whether writing there would replace anything. Refuses a path that can take no file."""
    if not path.parent.is_dir():
        raise UsageError(f"cannot write {path}: the folder {path.parent} does not exist.")
    if path.exists() and not path.is_file():
        raise UsageError(f"cannot write {path}: it is not an ordinary file. Name one.")
    return path.exists() and path.stat().st_size > 0


def check_writable(path: Path) -> None:
    """Refuse a path that cannot take a result, or that holds some other file."""
    with failing_to(f"write {path}", UsageError, "Choose another --output."):
        if path.is_file() and not os.access(path, os.W_OK):
            raise UsageError(f"cannot write {path}: it is read-only. Choose another --output.")
        if holds_something(path):
            try:
                _check_format(read_json(path), path)
            except JidoError as error:
                message = f"{path} exists and is no result of this jido. Choose another --output."
                raise UsageError(message) from error
        _draft_path(path).touch()
        _draft_path(path).unlink()


def set_aside(path: Path, result: Result) -> None:
    """Keep the run that `result` is about to replace.

    An interrupted run is kept for good, since --resume is easily forgotten.
    """
    if not holds_something(path):
        return
    earlier = None
    with suppress(JidoError):  # A damaged one can be mended, so it is kept too.
        earlier = load(path)
    if earlier and earlier.complete:
        with failing_to(f"write {last_finished_path(path)}"):
            path.replace(last_finished_path(path))
        return
    same = earlier and (earlier.run_id, earlier.duration_s) == (result.run_id, result.duration_s)
    if earlier and (same or not earlier.results):
        return
    marks = chain(["unfinished"], (f"unfinished-{number}" for number in count(2)))
    names = (path.with_name(f"{path.stem}.{mark}{path.suffix}") for mark in marks)
    aside = next(name for name in names if not os.path.lexists(name))
    with failing_to(f"write {aside}"):
        if journal_path(path).exists():
            shutil.copy(journal_path(path), journal_path(aside))
        shutil.copy(path, aside)
    log.warning("%s held an unfinished run, which is now %s.", path.name, aside.name)


def set_aside_from(path: Path) -> Path:
    """The file that an unfinished run was begun in."""
    return path.with_name(re.sub(r"(?<=.)\.unfinished(-\d+)?(?=(\.[^.]+)?$)", "", path.name))


def _draft_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.{os.getpid()}.draft")


def to_json(result: Result) -> Iterator[str]:
    """The document in pieces, with a readable head and one line for each case."""
    head = result.model_dump_json(indent=1, exclude={"results", "qualification", "load"})
    yield head.removesuffix("\n}")
    for name, part in (("qualification", result.qualification), ("load", result.load)):
        if part:
            yield f',\n "{name}": {part.model_dump_json()}'
    yield ',\n "results": ['
    for position, case in enumerate(result.results):
        yield ("," if position else "") + "\n  " + case.model_dump_json()
    yield "\n ]\n}\n"


def save(result: Result, path: Path) -> None:
    """Replace the file in one step, then drop the journal that it now covers."""
    replace_file(path, to_json(result))
    with failing_to(f"write {path}"):
        journal_path(path).unlink(missing_ok=True)
    result._path = path


def replace_file(path: Path, pieces: Iterable[str]) -> None:
    draft = _draft_path(path)
    with failing_to(f"write {path}"):
        try:
            _write(draft, "w", pieces, sync=True)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)


def append(result: Result, cases: Sequence[Case]) -> None:
    """Add finished cases to a result, and to its journal if it has been saved."""
    result.results.extend(cases)
    if result.path:
        body = ",".join(case.model_dump_json() for case in cases)
        line = f'{{"run_id":{json.dumps(result.run_id)},"cases":[{body}]}}\n'
        with failing_to(f"write {journal_path(result.path)}"):
            _write(journal_path(result.path), "a", [line], sync=False)


def _write(path: Path, mode: str, pieces: Iterable[str], sync: bool) -> None:
    with path.open(mode, encoding="utf-8", newline="\n") as file:
        file.writelines(pieces)
        if sync:
            file.flush()
            os.fsync(file.fileno())
