"""One streamed chat request, timed chunk by chunk, and what became of it."""

import asyncio
import re
from contextlib import suppress
from dataclasses import dataclass, field
from time import perf_counter
from types import SimpleNamespace
from typing import Any

import aiohttp
from pydantic_core import from_json, to_json

import jido
from jido.schema.load import Outcome
from jido.serving.address import Address
from jido.serving.prompts import Ask

MAX_LINE_BYTES = 1 << 20
MAX_REPLY_BYTES = 32 << 20

DIALECTS: tuple[tuple[str, dict[str, Any]], ...] = (
    ("max_tokens", {"temperature": 0, "ignore_eos": True}),
    ("max_tokens", {"temperature": 0}),
    ("max_completion_tokens", {}),
)
"""The name of the reply's length, and the other fields. A server gets the first that it takes."""

_CONNECT_S = 10
_CLOSING_S = 0.005
_QUOTED = 6
"""So many words in a row are in no other request's story."""
_MOST_ERROR_BYTES, _MOST_TEXT = 1 << 16, 1 << 16
_OUTPUTS = ("content", "reasoning_content", "reasoning", "refusal")
_BY_STATUS: dict[int, Outcome] = {
    401: "unauthorized",
    403: "unauthorized",
    404: "not_found",
    413: "context",
    429: "rate_limited",
}
_CONTEXT = re.compile(r"context.(size|length|window)|max(imum)?.model.len|too long", re.IGNORECASE)


@dataclass(slots=True, eq=False)
class ChatReply:
    """Its times are by `perf_counter`."""

    ask: Ask
    due: float
    outcome: Outcome = "open"
    first: float | None = None
    last: float | None = None
    end: float | None = None
    chunks: int = 0
    characters: int = 0
    first_characters: int = 0
    counted_first: int | None = None
    """The tokens of the first chunk, from a server that reports usage in each."""
    reasoned: bool = False
    finish_reason: str | None = None
    usage: dict[str, Any] = field(default_factory=dict)
    timings: dict[str, Any] = field(default_factory=dict)
    """llama-server's own."""
    text: str = ""
    """Of a probe."""
    detail: str = ""
    """The server's words for a failure. They may quote a prompt, so they are never stored."""

    def fail(self, outcome: Outcome, detail: object = "") -> None:
        about_context = outcome in ("rejected", "server_error", "stream_error")
        self.detail = str(detail)
        self.outcome = "context" if about_context and _CONTEXT.search(self.detail) else outcome

    @property
    def tokens(self) -> int | None:
        """Some servers fill in zeros, which cannot be true of a reply with output."""
        return _tally(self.usage, "completion_tokens") or None

    @property
    def prompt_tokens(self) -> int | None:
        return _tally(self.usage, "prompt_tokens") or None

    @property
    def cached_tokens(self) -> int | None:
        stated = _tally(self.usage.get("prompt_tokens_details"), "cached_tokens")
        return _tally(self.timings, "cache_n") if stated is None else stated

    @property
    def first_tokens(self) -> int:
        """They were made before the clock of the later tokens began."""
        thought = _tally(self.usage.get("completion_tokens_details"), "reasoning_tokens") or 0
        unseen = 0 if self.reasoned else thought
        shown = (self.tokens or 0) - unseen
        by_text = round(shown * self.first_characters / max(self.characters, 1))
        return self.counted_first or unseen + max(min(by_text, shown - self.chunks + 1), 1)

    @property
    def tpot_s(self) -> float | None:
        later = (self.tokens or 0) - self.first_tokens
        if self.first is None or self.last is None or self.chunks < 2 or later < 1:
            return None
        return (self.last - self.first) / later

    @property
    def is_right(self) -> bool:
        """It has the probe's code. A small model may instead quote the story, which is as good."""
        plain = re.sub(r"[\s,*-]", "", self.text)
        if self.ask.code and self.ask.code in plain:
            return True
        words, prompt = self.text.split(), self.ask.messages[-1]["content"]
        story = prompt.partition(". ")[2]
        quotes = (" ".join(words[at : at + _QUOTED]) for at in range(len(words) - _QUOTED + 1))
        return not re.search(r"\d{3}", plain) and any(each in story for each in quotes)


def _tally(record: Any, name: str) -> int | None:
    value = record.get(name) if isinstance(record, dict) else None
    return value if type(value) is int and 0 <= value < 1 << 30 else None


def _words_of(error: Any) -> str:
    for name in ("error", "message", "detail"):
        if isinstance(error, dict) and error.get(name):
            error = error[name]
    return str(error)


def _take(reply: ChatReply, line: bytes, now: float) -> bool:
    """One line of the stream. Returns whether it was the last."""
    if line.startswith(b"data:"):
        data = line[5:]
    elif line.startswith((b"error:", b"{")):  # Errors that are no event.
        data = line.removeprefix(b"error:")
    else:
        return False
    try:
        event = from_json(data)
        choices = event.get("choices")
        if event.get("error") or event.get("object") == "error" or line.startswith(b"error:"):
            reply.fail("stream_error", _words_of(event))
            return True
        if usage := event.get("usage"):
            reply.usage, reply.timings = dict(usage), event.get("timings") or {}
        if choices:
            _take_choice(reply, choices[0], now)
    except (ValueError, AttributeError, TypeError, LookupError):
        if not data.strip():
            return False
        if data.strip() != b"[DONE]":
            reply.fail("malformed", line[:200].decode(errors="replace"))
        return True
    return False


def _take_choice(reply: ChatReply, choice: dict[str, Any], now: float) -> None:
    if reason := choice.get("finish_reason"):
        reply.finish_reason = reason
    if not (delta := choice.get("delta")):
        return
    for name in _OUTPUTS:
        if text := delta.get(name):
            reply.reasoned |= name != "content"
            break
    else:
        if not (text := delta.get("tool_calls")):
            return  # Only the role, which is sent before any work is done.
    if reply.first is None:
        reply.first, reply.first_characters = now, len(text)
        reply.counted_first = None if reason else reply.tokens
    reply.last = now
    reply.chunks += 1
    reply.characters += len(text)
    if reply.ask.code and reply.characters < _MOST_TEXT:
        reply.text += str(text)


def _conclude(reply: ChatReply) -> None:
    if reply.outcome != "open":
        return
    if reply.finish_reason in ("error", "abort"):
        reply.fail("stream_error", f"its finish reason was {reply.finish_reason}")
    elif reply.finish_reason is None:
        reply.fail("cut_short")
    else:
        reply.outcome = "ok" if reply.chunks else "empty"


async def _read(reply: ChatReply, response: aiohttp.ClientResponse) -> None:
    content, rest, size, ended = response.content, b"", 0, False
    while not ended:
        data = await content.readany()
        now, size = perf_counter(), size + len(data)
        *lines, rest = (rest + (data or b"\n")).split(b"\n")
        if size > MAX_REPLY_BYTES or len(rest) > MAX_LINE_BYTES:
            return reply.fail("too_large")
        for line in lines:
            if ended := bool(line) and _take(reply, line, now):
                break
        ended |= not data
    reply.end = now
    if not reply.chunks and reply.outcome in ("open", "malformed"):
        kind = response.content_type
        if kind != "text/event-stream" and size:
            return reply.fail("malformed", f"it sent {kind}")
    _conclude(reply)
    if reply.outcome == "ok" and not content.is_eof():
        # The connection can serve again once its last bytes are in. Few servers keep them back.
        with suppress(asyncio.TimeoutError, aiohttp.ClientError):
            await asyncio.wait_for(content.wait_eof(), _CLOSING_S)
    return None


async def _body(response: aiohttp.ClientResponse, most: int) -> Any:
    """As JSON if it is that, and else as text."""
    data = b""
    while len(data) < most and (piece := await response.content.readany()):
        data += piece
    try:
        return from_json(data)
    except ValueError:
        return data[:most].decode(errors="replace")


async def _refusal(reply: ChatReply, response: aiohttp.ClientResponse) -> None:
    status = response.status
    if status < 400:
        reply.fail("redirected", f"HTTP {status} to {response.headers.get('Location', 'nowhere')}")
    else:
        words = _words_of(await _body(response, _MOST_ERROR_BYTES)).strip()
        usual: Outcome = "rejected" if status < 500 else "server_error"
        reply.fail(_BY_STATUS.get(status, usual), f"HTTP {status}: {words}".removesuffix(": "))


async def _note_reuse(session: object, context: SimpleNamespace, details: object) -> None:
    if context.trace_request_ctx is not None:
        context.trace_request_ctx["reused"] = True


class Chat:
    """Connections to one server. It follows no redirect, so the key goes nowhere else."""

    def __init__(self, address: Address, model: str | None = None, dialect: int = 0) -> None:
        self.address, self.model, self.dialect = address, model, dialect
        self._options: dict[str, Any] = {"allow_redirects": False, "proxy": address.proxy}

    async def __aenter__(self) -> "Chat":
        headers = {
            "Content-Type": "application/json",
            "Accept-Encoding": "identity",  # A compressor would hold chunks back.
            "User-Agent": f"jido/{jido.__version__}",
            **({"Authorization": f"Bearer {self.address.key}"} if self.address.key else {}),
        }
        tracing = aiohttp.TraceConfig()
        tracing.on_connection_reuseconn.append(_note_reuse)
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=_CONNECT_S),
            headers=headers,
            cookie_jar=aiohttp.DummyCookieJar(),  # A cookie could pin all users to one replica.
            auto_decompress=False,
            trace_configs=[tracing],
        )
        return self

    async def __aexit__(self, *error: object) -> None:
        await self._session.close()

    async def models(self) -> list[dict[str, Any]]:
        """Empty if it does not say. The first request then finds out what is the matter."""
        url, limit = f"{self.address.base}/models", aiohttp.ClientTimeout(total=_CONNECT_S)
        try:
            async with self._session.get(url, timeout=limit, **self._options) as response:
                listed = (await _body(response, MAX_LINE_BYTES))["data"]
                return [each for each in listed if isinstance(each["id"], str)]
        except (aiohttp.ClientError, asyncio.TimeoutError, OSError, LookupError, TypeError):
            return []

    async def send(self, reply: ChatReply, **more: Any) -> None:
        """Fills `reply` in as it arrives, so that one that is cancelled shows how far it got."""
        length, fields = DIALECTS[self.dialect]
        body = {
            "model": self.model or "default",
            "messages": reply.ask.messages,
            "stream": True,
            "stream_options": {"include_usage": True},
            length: reply.ask.tokens,
            **fields,
            **more,
        }
        if reply.ask.code and not reply.ask.typical:
            body.pop("ignore_eos", None)
        try:
            async with await self._post(to_json(body)) as response:
                await (_read if response.status == 200 else _refusal)(reply, response)
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
            reply.fail("unreachable", _why_unreachable(error))
        except aiohttp.ClientResponseError as error:
            reply.fail("malformed", error.message)
        except (aiohttp.ClientError, OSError):
            reply.fail("cut_short", "the connection was closed")
        reply.end = reply.end or perf_counter()

    async def _post(self, body: bytes) -> aiohttp.ClientResponse:
        """A server may close an idle connection just as it is used again. That is no failure."""
        url = f"{self.address.base}/chat/completions"
        while True:
            seen: dict[str, bool] = {}
            try:
                return await self._session.post(
                    url, data=body, trace_request_ctx=seen, **self._options
                )
            except aiohttp.ClientConnectionError:
                if not seen:
                    raise


def _why_unreachable(error: Exception) -> str:
    if isinstance(error, aiohttp.ConnectionTimeoutError):
        return f"no answer within {_CONNECT_S} s"
    cause = getattr(error, "certificate_error", None) or getattr(error, "os_error", error)
    if isinstance(cause, ConnectionRefusedError):
        return "the connection was refused"
    return str(getattr(cause, "strerror", None) or cause)
