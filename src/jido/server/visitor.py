"""Who is looking at a page, and the frame that every page and error gets."""

import re
from contextlib import suppress
from dataclasses import dataclass
from http import HTTPStatus
from typing import Annotated, Any

from fastapi import Depends, Request
from jinja2 import PackageLoader
from sqlalchemy.exc import SQLAlchemyError

from jido.report import html
from jido.report.document import Document
from jido.server import access
from jido.server.access import Caller
from jido.server.archive import Archive
from jido.server.gate import admit, service_of

COOKIE = "jido_session"

# A browser reads //host and /\host as another site, and drops tabs and line ends first.
_OWN_PATH = re.compile(r"/(?![/\\])[!-~]{0,8000}")
_TITLES = {
    401: "Not signed in",
    403: "Not allowed",
    404: "Not found",
    422: "That cannot be shown",
    429: "Too many requests",
}

_templates = html.environment(PackageLoader("jido.server"))


def own_path(text: str) -> str:
    """Where a form may send a browser next: a page of this server, else the first page."""
    return text if _OWN_PATH.fullmatch(text) else "/"


def _caller(request: Request) -> Caller | None:
    session = request.cookies.get(COOKIE)
    return access.by_session(service_of(request).engine, session) if session else None


def _link(request: Request) -> str:
    """The page that was opened, or the one whose form was sent."""
    if request.method != "GET":
        return own_path(getattr(request.state, "back", "/"))
    path, query = request.scope["raw_path"], request.scope["query_string"]
    return own_path((path + b"?" + query if query else path).decode("latin-1"))


def _render(
    request: Request, team: str | None, document: Document, template: str, **variables: Any
) -> str:
    session = request.cookies.get(COOKIE, "")
    frame = {"team": team, "link": _link(request), "token": access.form_token(session)}
    chosen = _templates.get_template(f"server/{template}.html")
    return html.page(document, template=chosen, **{**frame, **variables})


@dataclass(frozen=True)
class _Visitor:
    request: Request
    runs: Archive

    def page(self, document: Document, template: str = "page", **variables: Any) -> str:
        return _render(self.request, self.runs.team, document, template, **variables)


def _admitted(request: Request) -> _Visitor:
    return _Visitor(request, admit(request, _caller(request)))


Visitor = Annotated[_Visitor, Depends(_admitted)]


def error_page(request: Request, status: int, detail: str) -> str:
    """It asks for a key only where one could help."""
    team = None
    if status != HTTPStatus.SERVICE_UNAVAILABLE:
        with suppress(SQLAlchemyError):
            team = caller.team if (caller := _caller(request)) else None
    phrase = HTTPStatus(status).phrase
    needs_key = status == 401 or (status in (403, 404) and not team and detail != phrase)
    if detail == phrase:  # The router's own.
        detail = "There is no page at this address."
    document = Document(_TITLES.get(status, phrase), f"Error {status}", [])
    return _render(request, team, document, "error", detail=detail, needs_key=needs_key)
