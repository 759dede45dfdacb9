"""What the pages can change: who is signed in, and whether a run is published or kept."""

import secrets
from typing import Annotated
from urllib.parse import parse_qsl

from fastapi import APIRouter, Depends, HTTPException, Request
from fastapi.responses import HTMLResponse, RedirectResponse

from jido.report.document import Document, Section
from jido.server import access, archive, views
from jido.server.api import RunId
from jido.server.archive import Archive
from jido.server.gate import SMALL_BODY_BYTES, read_body, service_of
from jido.server.visitor import COOKIE, Visitor, own_path

router = APIRouter(include_in_schema=False, default_response_class=HTMLResponse)


async def _form(request: Request) -> dict[str, str]:
    if request.headers.get("sec-fetch-site", "none") not in ("same-origin", "none"):
        raise HTTPException(403, "That form came from another site.")
    form = dict(parse_qsl((await read_body(request, SMALL_BODY_BYTES)).decode("ascii", "replace")))
    request.state.back = form.get("next", "/")
    return form


Form = Annotated[dict[str, str], Depends(_form)]


def _member(form: Form, visitor: Visitor) -> Archive:
    """Over plain HTTP a browser does not say which site a form came from, so the token does."""
    if visitor.runs.team is None:
        raise HTTPException(401, "Your session has ended, and nothing was changed.")
    expected = access.form_token(visitor.request.cookies[COOKIE])
    if not secrets.compare_digest(form.get("token", "").encode(), expected.encode()):
        raise HTTPException(403, "That form is not of this session, and nothing was changed.")
    return visitor.runs


Member = Annotated[Archive, Depends(_member)]


@router.get("/sign-in")
def sign_in_page(visitor: Visitor, next: str = "/") -> str:
    document = Document("Sign in", "An API key shows its team's private runs.", [])
    return visitor.page(document, "sign_in", link=own_path(next))


@router.post("/sign-in")
def sign_in(form: Form, visitor: Visitor) -> RedirectResponse:
    engine = visitor.runs.engine
    caller = access.by_key(engine, form.get("key", "").strip())
    if caller is None:
        raise HTTPException(401, "The API key is unknown or revoked.")
    response = RedirectResponse(own_path(form.get("next", "/")), 303)
    response.set_cookie(
        COOKIE,
        access.open_session(engine, caller),
        int(access.SESSION_LIFE.total_seconds()),
        httponly=True,
        secure=visitor.request.url.scheme == "https",
    )
    return response


@router.post("/sign-out", dependencies=[Depends(_form)])
def sign_out(request: Request) -> RedirectResponse:
    access.close_session(service_of(request).engine, request.cookies.get(COOKIE, ""))
    response = RedirectResponse("/", 303)
    response.delete_cookie(COOKIE)
    return response


@router.post("/runs/{run_id}/publish")
def publish(runs: Member, run_id: RunId) -> RedirectResponse:
    runs.set_published(run_id, True)
    return RedirectResponse(views.run_link(run_id), 303)


@router.post("/runs/{run_id}/withdraw")
def withdraw(runs: Member, run_id: RunId) -> RedirectResponse:
    runs.set_published(run_id, False)
    return RedirectResponse(views.run_link(run_id), 303)


@router.get("/runs/{run_id}/delete")
def delete_page(visitor: Visitor, run_id: RunId) -> str:
    run = archive.summary(visitor.runs.own(run_id))
    sections = [Section("The run", views.runs_table([run], visitor.runs.team))]
    document = Document("Delete this run?", f"{run.measured or run.kind} · {run_id}", sections)
    return visitor.page(document, "delete", run=run)


@router.post("/runs/{run_id}/delete")
def delete(runs: Member, run_id: RunId) -> RedirectResponse:
    runs.delete(run_id)
    return RedirectResponse("/?mine=true&deleted=true", 303)
