"""Talk to a results server, trying again where that can help."""

import ipaddress
import logging
import os
import re
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, TypeVar
from urllib.parse import quote, urlencode, urlsplit

import requests
from pydantic import BaseModel, ValidationError
from requests.adapters import HTTPAdapter
from urllib3.util import Retry

import jido
from jido.errors import JidoError, UsageError
from jido.schema.api import Receipt, RunList, RunSummary, Verification

log = logging.getLogger("jido")

RETRIES = 5
LONGEST_WAIT_S = 300

_TIMEOUTS_S = (10, 300)
_MOST_LISTED_AT_ONCE = 500
_PASSING = (408, 429, 500, 502, 503, 504)

Reply = TypeVar("Reply", bound=BaseModel)


class _Patience(Retry):
    def get_retry_after(self, response: Any) -> float | None:
        """A longer wait ends the attempt, instead of being cut short or hanging a job."""
        wait_s = super().get_retry_after(response)
        if wait_s and wait_s > LONGEST_WAIT_S:
            raise JidoError(f"the server asks for a wait of {wait_s:.0f} s")
        if wait_s:
            log.warning("The server is busy. Trying again in %.0f s.", wait_s)
        return wait_s


def _base(url: str) -> str:
    return url.strip().rstrip("/").removesuffix("/api/v1")


def _key_variables(url: str) -> list[str]:
    """The variables whose key may go to this server. Neither service is sent the other's key."""
    urls = {name: _base(os.getenv(f"{name}_API_URL", "")).lower() for name in ("JIDO", "ORNN")}
    if own := [f"{name}_API_KEY" for name in urls if urls[name] == _base(url).lower()]:
        return own
    return [] if urls["JIDO"] else ["JIDO_API_KEY"]


@dataclass(frozen=True)
class Server:
    url: str
    key: str = field(repr=False)

    @classmethod
    def chosen(cls, url: str | None, key: str | None) -> "Server":
        """From the flags, else from the environment. There is no default."""
        url = (url or os.getenv("JIDO_API_URL") or os.getenv("ORNN_API_URL") or "").strip()
        if not url:
            raise UsageError("there is no default server. Give --url, or set JIDO_API_URL.")
        variables = _key_variables(url)
        key = (key or next(filter(None, map(os.getenv, variables)), "")).strip()
        if not key:
            how = f"set {variables[0]}" if variables else "name it in JIDO_API_URL"
            raise UsageError(f"the server needs a key. Give --api-key, or {how}.")
        if not re.fullmatch(r"[!-~]{1,500}", key):
            raise UsageError(
                "the API key has a space or a character that no key has. Copy it again."
            )
        if not re.fullmatch(r"(?i)https?://(\[[0-9a-f:]+\]|[\w.-]+)(:\d{1,5})?(/[\w./~%-]*)?", url):
            raise UsageError(
                "the server's URL must look like https://HOST[:PORT], with no password."
            )
        parts = urlsplit(url)
        local = parts.hostname == "localhost"
        with suppress(ValueError):
            local = ipaddress.ip_address(parts.hostname or "").is_loopback
        if parts.scheme == "http" and not local:
            log.warning("%s is plain HTTP, so the key travels unencrypted.", url)
        return cls(_base(url), key)

    def upload(self, body: bytes, publish: bool) -> tuple[Receipt, bool]:
        """The receipt, and whether the run is new there. Sending it twice is safe."""
        response = self._ask("POST", "runs?publish=true" if publish else "runs", body)
        return self._read(response, Receipt), response.status_code == 201

    def verify(self, claim: bytes) -> Verification:
        return self._read(self._ask("POST", "verify", claim), Verification)

    def runs(self, most: int, **filters: str) -> tuple[list[RunSummary], bool]:
        """The newest first, and whether there are older ones."""
        found: list[RunSummary] = []
        while True:
            limit = min(most - len(found), _MOST_LISTED_AT_ONCE)
            query = urlencode({**filters, "limit": limit}, errors="replace")
            page = self._read(self._ask("GET", f"runs?{query}"), RunList)
            found += page.runs
            if not (page.next_cursor and page.runs) or len(found) >= most:
                return found, bool(page.next_cursor)
            filters["cursor"] = page.next_cursor

    def set_published(self, run_id: str, published: bool) -> None:
        self._change("PUT" if published else "DELETE", run_id, "/published")

    def delete(self, run_id: str) -> None:
        self._change("DELETE", run_id)

    def _change(self, method: str, run_id: str, part: str = "") -> None:
        response = self._ask(method, f"runs/{quote(run_id, safe='', errors='replace')}{part}")
        if response.status_code != 204:
            raise self._refusal(response)

    def _ask(self, method: str, route: str, body: bytes | None = None) -> requests.Response:
        patience = _Patience(
            RETRIES,
            allowed_methods=None,
            status_forcelist=_PASSING,
            backoff_factor=0.5,
            backoff_jitter=0.3,
            raise_on_status=False,
            other=0,
        )
        headers = {
            "X-API-Key": self.key,
            "Content-Type": "application/json",
            "User-Agent": f"jido/{jido.__version__}",
        }
        with requests.Session() as session:
            session.mount(self.url, HTTPAdapter(max_retries=patience))
            try:
                # A redirect would carry the key to wherever it points.
                return session.request(
                    method,
                    f"{self.url}/api/v1/{route}",
                    data=body,
                    headers=headers,
                    timeout=_TIMEOUTS_S,
                    allow_redirects=False,
                )
            except requests.RequestException as error:
                cause: BaseException = error
                while inner := cause.__cause__ or cause.__context__:
                    cause = inner
                raise JidoError(
                    f"cannot reach {self.url}: {getattr(cause, 'strerror', None) or cause}"
                ) from None

    def _read(self, response: requests.Response, model: type[Reply]) -> Reply:
        if response.status_code in (200, 201):
            with suppress(ValidationError):
                return model.model_validate_json(response.content)
        raise self._refusal(response)

    def _refusal(self, response: requests.Response) -> JidoError:
        if response.status_code in (200, 201):
            return JidoError(f"{self.url} answered, but not as a results server does")
        moved = f"it moved to {response.headers.get('Location')}"
        detail = moved if response.is_redirect else response.reason
        with suppress(ValueError, LookupError, TypeError):
            detail = response.json()["detail"]
        said = " ".join(str(detail).replace(self.key, "the key").split())[:300].rstrip(".")
        return JidoError(f"the server answered {response.status_code}: {said}")
