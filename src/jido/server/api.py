"""The routes under /api/v1. Those that ornn-bench has behave as its do."""

from datetime import datetime
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Path, Query, Request, Response
from fastapi.concurrency import run_in_threadpool
from pydantic import ValidationError

from jido.schema.api import Audit, ErrorReply, Percentiles, Receipt, RunList, Verification
from jido.schema.ornn import OrnnClaim
from jido.schema.result import Kind
from jido.server import archive, audit, intake, limits, ranking
from jido.server.archive import Row
from jido.server.database import now
from jido.server.gate import SMALL_BODY_BYTES, TEXT, Keyed, bound, read_body, service_of

_MEANINGS = {
    401: "The key is missing, unknown or revoked",
    403: "The run is another team's",
    404: "No such run is visible to this key",
    409: "The id is taken",
    413: "The body is too large",
    422: "The request is malformed",
    429: "Too many requests; see Retry-After",
    503: "The database does not answer; see Retry-After",
}


def _errors(*codes: int) -> dict[int | str, dict[str, Any]]:
    return {code: {"model": ErrorReply, "description": _MEANINGS[code]} for code in codes}


def _takes(*models: str) -> dict[str, Any]:
    """Bodies are read by hand, after the key is checked, so FastAPI cannot describe them."""
    schema = {"anyOf": [{"$ref": f"#/components/schemas/{name}"} for name in models]}
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}


router = APIRouter(prefix="/api/v1", responses=_errors(401, 422, 429, 503))

Text = Annotated[str | None, Query(pattern=TEXT)]


RunId = Annotated[str, Path(pattern=limits.RUN_ID)]


def _run(runs: Keyed, run_id: RunId) -> Row:
    return runs.find(run_id)


Found = Annotated[Row, Depends(_run)]


@router.post(
    "/runs",
    status_code=201,
    responses={
        200: {"model": Receipt, "description": "It was stored already"},
        **_errors(409, 413),
    },
    openapi_extra=_takes("Result", "OrnnReport"),
)
async def upload_run(
    runs: Keyed, request: Request, response: Response, publish: bool = False
) -> Receipt:
    """Store a jido result or an ornn-bench report, and recompute it."""
    received_at = now()
    body = await read_body(request, service_of(request).max_body_bytes)

    def store() -> Receipt:
        row, new = runs.add(intake.take_in(body), received_at, publish)
        response.status_code = 201 if new else 200
        return runs.receipt(row)

    return await run_in_threadpool(store)


@router.get("/runs")
def list_runs(
    runs: Keyed,
    fingerprint: Text = None,
    gpu_model: Text = None,
    machine: Text = None,
    kind: Kind | None = None,
    since: datetime | None = None,
    before: datetime | None = None,
    cursor: Annotated[str | None, Query(pattern=archive.CURSOR)] = None,
    limit: Annotated[int, Query(ge=1, le=500)] = 50,
    mine: Annotated[bool, Query(description="Only the runs of this key's team")] = False,
) -> RunList:
    """The newest first. Pass `next_cursor` as `cursor` for the next page."""
    dates = bound(since), bound(before)
    team = runs.team if mine else None
    query = archive.Query(fingerprint, gpu_model, machine, kind, *dates, cursor, limit, team)
    return runs.listed(query)


@router.get("/runs/{run_id}", responses=_errors(404), response_model=dict[str, Any])
def get_run(runs: Keyed, row: Found) -> Response:
    """The document as it was sent, plus `run_id`, `received_at` and `stored_at`."""
    # Spliced, not parsed and written again, so that no number changes by a digit.
    added = set(intake.ENVELOPE) - ({"run_id"} if row["format"] == "jido" else set())
    envelope = runs.receipt(row).model_dump_json(include=added).encode()
    return Response(
        runs.body(row).rstrip()[:-1] + b"," + envelope[1:], media_type="application/json"
    )


@router.get("/runs/{run_id}/derived", responses=_errors(404), response_model=dict[str, Any])
def get_derived(runs: Keyed, row: Found) -> Response:
    """The run as a jido result, with the server's own value of all that can be derived."""
    return Response(runs.result(row).model_dump_json(), media_type="application/json")


@router.get("/runs/{run_id}/verdict", responses=_errors(404))
def get_verdict(runs: Keyed, row: Found) -> Audit:
    """What the server found when it recomputed the run."""
    return runs.audit(row)


@router.get("/runs/{run_id}/percentiles", responses=_errors(404))
def get_percentiles(runs: Keyed, row: Found) -> Percentiles:
    """Its headline figures among the visible machines of the same model.

    There are none unless its verdict is `matches`.
    """
    return Percentiles(run_id=row["run_id"], figures=ranking.percentiles(runs, row))


@router.put("/runs/{run_id}/published", status_code=204, responses=_errors(403, 404, 409))
def publish_run(runs: Keyed, run_id: RunId) -> None:
    """Show a run and its team's name to every key, and to visitors of the pages."""
    runs.set_published(run_id, True)


@router.delete("/runs/{run_id}/published", status_code=204, responses=_errors(403, 404))
def withdraw_run(runs: Keyed, run_id: RunId) -> None:
    """Make a run private to its team again."""
    runs.set_published(run_id, False)


@router.delete("/runs/{run_id}", status_code=204, responses=_errors(403, 404))
def delete_run(runs: Keyed, run_id: RunId) -> None:
    """Remove a run for good. Its id is free again."""
    runs.delete(run_id)


@router.post("/verify", responses=_errors(413), openapi_extra=_takes("OrnnClaim"))
async def verify_scores(runs: Keyed, request: Request) -> Verification:
    """Recompute Ornn-I, Ornn-T and the grade from their components. Nothing is stored."""
    document = intake.parse(await read_body(request, SMALL_BODY_BYTES))
    try:
        claim = OrnnClaim.model_validate(document)
    except ValidationError as error:
        raise limits.Unacceptable(intake.first_fault(error)) from error
    return audit.verify(claim)
