"""Parse a Chrome trace's list of events piece by piece.

A parser that is given hundreds of whole events at once is three times as fast as a streaming one.
"""

import json
import re
from collections.abc import Iterator
from typing import Any

from pydantic_core import from_json

MAX_EVENT_BYTES = 16 << 20

_LIST = re.compile(rb'"traceEvents"\s*:\s*\[')
_FIRST_KEY = re.compile(rb'\{\s*"\w+"')
_BETWEEN = re.compile(r"[\s,]*")
_SURROGATE = re.compile(r"(?<=\\u)[dD][89a-fA-F]")


def events_in(chunks: Iterator[bytes]) -> Iterator[Any]:
    """`chunks` are in ASCII, and are read to their end. A broken list raises `ValueError`."""
    if (pending := _to_the_list(chunks)) is None:
        return
    ended = False
    while not ended:
        chunk = next(chunks, b"")
        pending = (pending + chunk).lstrip(b" ,")
        if chunk and (whole := _at_once(pending)):
            events, used = whole
        else:
            events, used, ended = _one_by_one(pending, may_go_on=bool(chunk))
        pending = pending[used:]
        yield from events
    for _ in chunks:  # What follows the list names the machine, and a gzip ends with its check.
        pass


def _to_the_list(chunks: Iterator[bytes]) -> bytes | None:
    """What has been read past its opening bracket. None for an object without one."""
    text = next(filter(None, map(bytes.lstrip, chunks)), b"")
    if text.startswith(b"["):
        return text[1:]
    if not text.startswith(b"{"):
        raise ValueError("it starts with neither { nor [")
    while not (found := _LIST.search(text)):
        if not (chunk := next(chunks, b"")):
            return None
        text = text[-256:] + chunk
    return text[found.end() :]


def _at_once(text: bytes) -> tuple[list[Any], int] | None:
    """Up to the last event that starts like the first. A cut within an event does not parse."""
    first = _FIRST_KEY.match(text)
    if not (first and (cut := text.rfind(first[0]))):
        return None
    try:
        return from_json(b"[" + text[:cut].rstrip(b" ,") + b"]"), cut
    except ValueError:
        return None


def _one_by_one(data: bytes, may_go_on: bool) -> tuple[list[Any], int, bool]:
    """The whole events, their length, and whether the list ended."""
    # Half of a surrogate pair could not be saved.
    text, decode = _SURROGATE.sub("ff", data.decode()), json.JSONDecoder().raw_decode
    events: list[Any] = []
    at = 0
    while True:
        at = between.end() if (between := _BETWEEN.match(text, at)) else at
        if text.startswith("]", at):
            return events, at, True
        try:
            event, at = decode(text, at)
        except json.JSONDecodeError as error:
            if may_go_on and len(text) - at < MAX_EVENT_BYTES:
                return events, at, False
            raise ValueError(f"{error.msg}, near {text[error.pos :][:30]!r}") from error
        events.append(event)
