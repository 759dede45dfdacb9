"""From an uploaded body to a checked run."""

import hashlib
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime, timezone
from typing import Any

import numpy as np
from pydantic import ValidationError
from pydantic_core import from_json, to_json

from jido.analysis.figures import Figures, figures_of
from jido.analysis.scoring import ornn_reports
from jido.analysis.scoring.profiles import choose_profile
from jido.analysis.scoring.score import score
from jido.report.measured import measured
from jido.report.units import plain
from jido.schema import ornn
from jido.schema.api import Audit
from jido.schema.machine import Machine
from jido.schema.result import SCHEMA_VERSION, Result
from jido.server import limits
from jido.server.audit import audit, derive_today
from jido.server.limits import Unacceptable

MAX_DEPTH = 200
"""The JSON parser's own."""
ENVELOPE = ("run_id", "received_at", "stored_at")
PACKED = np.dtype([("name", "<u8"), ("value", "<f8")])

_LONGEST_NAME = 200
_SENTENCES = (
    *("reason", "reason_code", "message", "notes", "not_replayed", "implementation", "variables"),
)


@dataclass(frozen=True)
class Run:
    body: bytes
    columns: dict[str, Any]
    """Of the table of runs."""
    audit: Audit
    figures: Figures
    machine: Machine


def parse(body: bytes) -> Any:
    limits.check_body(body)
    try:
        return from_json(body, allow_inf_nan=False)
    except ValueError as error:
        if "recursion limit" in str(error):
            raise Unacceptable(f"The JSON is nested over {MAX_DEPTH} deep.") from error
        raise Unacceptable(f"The body is not valid JSON: {error}.") from error


def first_fault(error: ValidationError) -> str:
    first = error.errors()[0]
    return f"{'.'.join(map(str, first['loc']))[:200] or 'The document'}: {first['msg']}."


def read(document: Any) -> tuple[Result, ornn.OrnnReport | None]:
    try:
        if ornn.is_report(document):
            report = ornn.OrnnReport.model_validate(document)
            return ornn_reports.to_result(report), report
        if not isinstance(document, dict) or document.get("format") != "jido":
            raise Unacceptable("The body is neither a jido result nor an ornn-bench report.")
        if isinstance(version := document.get("schema_version"), int) and version > SCHEMA_VERSION:
            raise Unacceptable(
                f"This server reads format versions up to {SCHEMA_VERSION}. Upgrade it."
            )
        limits.check_document(document)
        return Result.model_validate(document), None
    except ValidationError as error:
        raise Unacceptable(first_fault(error)) from error


def short(text: str | None) -> str | None:
    """Fit for a column and an index. PostgreSQL refuses a NUL."""
    return plain(text[:_LONGEST_NAME]) if text else None


def name_code(name: str) -> int:
    return int.from_bytes(hashlib.sha256(name.encode()).digest()[:8], "little")


def figure_columns(figures: dict[str, float]) -> dict[str, Any]:
    packed = np.array([(name_code(name), value) for name, value in figures.items()], PACKED)
    return {"by_name": to_json(figures).decode(), "packed": packed.tobytes()}


def in_column(moment: datetime) -> datetime:
    """Times are stored in UTC, without a zone."""
    return moment.astimezone(timezone.utc).replace(tzinfo=None)


@contextmanager
def _computing() -> Iterator[None]:
    try:
        yield
    except (ArithmeticError, LookupError, TypeError, ValueError) as error:
        cause = first_fault(error) if isinstance(error, ValidationError) else f"{error}."
        raise Unacceptable(f"A value is too extreme or too odd to compute with: {cause}") from error


def derived(body: bytes) -> Result:
    """Of a stored run, with the server's own value of all that can be derived."""
    result, report = read(parse(body))
    limits.check_result(result)
    if not report:
        with _computing():
            derive_today(result)
    return result


def take_in(body: bytes) -> Run:
    body = body.removeprefix(b"\xef\xbb\xbf")
    result, report = read(parse(body))
    limits.check_result(result)
    qualification = result.qualification
    with _computing():
        verdict = audit(result, report.scores if report else None)
        if qualification and not report:  # Lists and leaderboards need one profile.
            qualification.scores = score(result, choose_profile(None, None, qualification.devices))
        figures, created_at = figures_of(result), in_column(result.created_at)
    gpus = Counter(d.name for d in result.machine.devices if d.kind == "gpu" and d.name)
    used = {case.device for case in result.results}
    in_use = [d.name for d in result.machine.devices if d.id in used and d.name in gpus]
    gpu_model = next(iter([*in_use, *gpus]), None)
    scores, health = (qualification.scores, qualification.health) if qualification else (None, None)
    columns = {
        "run_id": result.run_id,
        "format": "ornn" if report else "jido",
        "kind": result.kind,
        "measured": short(measured(result)),
        "created_at": created_at,
        "fingerprint": short(result.machine.fingerprint) or "",
        "cpu_model": short(result.machine.cpu.model),
        "gpu_model": short(gpu_model),
        "gpu_count": gpus.get(gpu_model or "", 0),
        **{name: getattr(scores, name, None) for name in ("grade", "ornn_i", "ornn_t")},
        "health": health.verdict if health else None,
        "verdict": verdict.status,
    }
    if result.load and not result.load.server.is_local:  # The hardware is only the client's.
        columns.update(cpu_model=None, gpu_model=None, gpu_count=0)
    tidy = {
        short(model) or "": {short(n) or "": v for n, v in own.items()}
        for model, own in figures.items()
    }
    return Run(body, columns, verdict, tidy, result.machine)


def same_content(first: bytes, second: bytes) -> bool:
    """Whatever the spacing, the order of keys, and what the server adds.

    Also whatever its sentences: releases differ in how much of them they withhold.
    """
    if first == second:
        return True
    a, b = ({k: v for k, v in parse(body).items() if k not in ENVELOPE} for body in (first, second))
    return bool(_without_sentences(a) == _without_sentences(b))


def _without_sentences(part: Any) -> Any:
    if isinstance(part, dict):
        return {k: _without_sentences(v) for k, v in part.items() if k not in _SENTENCES}
    return list(map(_without_sentences, part)) if isinstance(part, list) else part
