"""Messages between the parent and a worker, each one line of JSON. Arrays go by handle."""

import json
from dataclasses import dataclass, field
from typing import IO, Any

_MARK = b"\x1ejido "
_MAX_LINE_BYTES = 64 << 20


class ProtocolError(Exception):
    """Something other than the peer wrote to the pipe."""


@dataclass
class Message:
    kind: str
    fields: dict[str, Any] = field(default_factory=dict)


def send(stream: IO[bytes], message: Message) -> None:
    stream.write(_MARK + json.dumps([message.kind, message.fields]).encode() + b"\n")
    stream.flush()


def receive(stream: IO[bytes]) -> Message:
    """Read the next message, passing over text before it, such as a site hook's banner."""
    line = b""
    while _MARK not in line:
        line = stream.readline(_MAX_LINE_BYTES)
        if not line:
            raise EOFError
    try:
        return Message(*json.loads(line.rpartition(_MARK)[2]))
    except (ValueError, TypeError) as error:
        raise ProtocolError(str(error)) from error
