"""The worker's side of the conversation: a server has one method for each kind of request."""

import gc
import os
from typing import BinaryIO, Protocol

from jido import wire
from jido.worker.failures import failure_reply
from jido.worker.files_read import newly_read


class RequestServer(Protocol):
    user_file: str | None
    """The user's code that is running, so that an error can name its line there."""

    def is_spoiled_by(self, request: wire.Message) -> bool:
        """Whether the process must be replaced, now that this request has failed."""


def serve(server: RequestServer, requests: BinaryIO, replies: BinaryIO) -> None:
    while True:
        try:
            request = wire.receive(requests)
        except EOFError:
            os._exit(0)
        try:
            reply, raised = getattr(server, request.kind)(request), False
        except BaseException as error:  # A kernel may raise anything, SystemExit included.
            reply, raised = failure_reply(error, server.user_file), True
        if raised:
            gc.collect()  # The traceback held the request's arrays.
            reply.fields["fatal"] |= server.is_spoiled_by(request)
        if read := newly_read():
            reply.fields["files_read"] = read
        wire.send(replies, reply)
