"""The application: its routes, and the one place where errors become replies."""

import gc
import logging
import os
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import Any

import sqlalchemy as sa
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse, JSONResponse
from pydantic.json_schema import models_json_schema
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

import jido
from jido.report.html import CONTENT_SECURITY_POLICY
from jido.schema.api import ServiceHealth
from jido.schema.ornn import OrnnClaim, OrnnReport
from jido.schema.result import Result
from jido.server import api, database, forms, limits, pages, visitor
from jido.server.archive import CURSOR, Conflict, NoSuchRun, NotOwn
from jido.server.gate import TEXT, Service
from jido.server.limits import Unacceptable

HEADERS = [
    (
        "Content-Security-Policy",
        f"{CONTENT_SECURITY_POLICY}; form-action 'self'; frame-ancestors 'none'",
    ),
    ("X-Content-Type-Options", "nosniff"),
    ("Cache-Control", "no-store"),
]
"""For every reply."""

_OBJECTS_BETWEEN_COLLECTIONS = 200_000
_log = logging.getLogger("uvicorn.error")

_DATABASE_DOWN = sa.exc.OperationalError, sa.exc.TimeoutError
_STATUSES: dict[type[Exception], int] = {
    NotOwn: 403,
    NoSuchRun: 404,
    Conflict: 409,
    Unacceptable: 422,
    ClientDisconnect: 422,
}
_PATTERNS = {
    limits.RUN_ID: "has up to 128 letters, digits, dots, hyphens and underscores",
    CURSOR: "must be one that this server gave",
    TEXT: "takes up to 200 characters, on one line",
}


def _invalid(error: RequestValidationError) -> str:
    """pydantic's message for a pattern would quote the pattern."""
    first = error.errors()[0]
    if rule := _PATTERNS.get(first.get("ctx", {}).get("pattern")):
        return f"{first['loc'][1]} {rule}."
    return f"{first['loc'][-1]}: {first['msg']}."


def _refusal(request: Request, error: Exception) -> Response:
    status, detail = 500, "The server failed. Its log has the cause."
    headers: Mapping[str, str] | None = None
    if isinstance(error, HTTPException):
        status, detail, headers = error.status_code, error.detail, error.headers
    elif isinstance(error, RequestValidationError):
        status, detail = 422, _invalid(error)
    elif known := [code for kind, code in _STATUSES.items() if isinstance(error, kind)]:
        status, detail = known[0], str(error)
    elif isinstance(error, _DATABASE_DOWN):
        _log.error("The database failed: %s", getattr(error, "orig", error))
        status, detail, headers = 503, "The database does not answer.", {"Retry-After": "5"}
    if request.url.path.startswith(("/api/", "/health")):
        return JSONResponse({"detail": detail}, status, headers)
    if isinstance(error, RequestValidationError):
        detail = f"The link is damaged or cut short: {detail}"
    return HTMLResponse(visitor.error_page(request, status, detail), status, headers)


def health() -> ServiceHealth:
    """The server is up. It needs no key."""
    return ServiceHealth(version=jido.__version__)


class _App(FastAPI):
    def openapi(self) -> dict[str, Any]:
        description = super().openapi()
        bodies = [(model, "validation") for model in (Result, OrnnReport, OrnnClaim)]
        _, schemas = models_json_schema(bodies, ref_template="#/components/schemas/{model}")  # type: ignore[arg-type]
        description["components"]["schemas"].update(schemas["$defs"])
        return description


@asynccontextmanager
async def _closing_the_database(app: FastAPI) -> AsyncIterator[None]:
    yield
    database.close(app.state.service.engine)


def create_app(service: Service) -> FastAPI:
    # Its two documentation pages load their scripts from other hosts.
    app = _App(
        title="jido",
        version=jido.__version__,
        docs_url=None,
        redoc_url=None,
        lifespan=_closing_the_database,
    )
    app.state.service = service
    app.get("/health")(health)
    app.include_router(api.router)
    app.include_router(pages.router)
    app.include_router(forms.router)
    # After the handler of `Exception`, Starlette raises it again for the log.
    for kind in (HTTPException, RequestValidationError, *_STATUSES, *_DATABASE_DOWN, Exception):
        app.add_exception_handler(kind, _refusal)
    return app


def from_environment() -> FastAPI:
    """For each of uvicorn's processes, from what `jido serve` has checked and passed on."""
    engine = database.connect(database.locate(os.environ["JIDO_DATABASE"]))
    limits = int(os.environ["JIDO_RATE_LIMIT"]), int(os.environ["JIDO_MAX_BODY_MIB"]) << 20
    app = create_app(Service(engine, *limits, os.getenv("FORWARDED_ALLOW_IPS") == "*"))
    # An upload makes some 50,000 objects, none in a cycle. At Python's usual threshold, looking
    # among them and the libraries' own for garbage takes much of the time.
    gc.freeze()
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    return app
