"""A process that imports a framework once, computes nothing, and forks a clean worker on demand."""

import json
import os
import socket
import threading
from collections.abc import Sequence
from contextlib import suppress
from glob import glob
from typing import BinaryIO

from jido.worker import memory
from jido.worker.lifetime import tie_to_parent

MOST_BYTES = 1 << 20
_DEVICES = ("/dev/nvidia", "/dev/kfd", "/dev/dri/", "/dev/dxg")


def _import(modules: Sequence[str]) -> None:
    for name in modules:
        with suppress(Exception):  # The worker meets the error again, and reports it.
            memory.imported(name)


def _can_fork() -> bool:
    """A fork might wait for ever on another thread's locks, and cannot use a GPU that is open."""
    held = (os.path.realpath(each) for each in glob("/proc/self/fd/*"))
    return threading.active_count() == 1 and not any(each.startswith(_DEVICES) for each in held)


def serve_forks(requests: BinaryIO, replies: BinaryIO, modules: Sequence[str]) -> str:
    """Returns only in a new worker, with the name of its server. The pipes are then its own."""
    _import(modules)
    own_pid = os.getpid()
    with socket.socket(fileno=os.dup(requests.fileno())) as parent:
        while True:
            message, pipes, _, _ = socket.recv_fds(parent, MOST_BYTES, 3)
            if not message:
                os._exit(0)
            order = json.loads(message)
            if "poll" in order:
                ended, status = os.waitpid(order["poll"], os.WNOHANG)
                answer = os.waitstatus_to_exitcode(status) if ended else None
            else:
                _import(order["modules"])
                if (answer := os.fork() if _can_fork() else None) == 0:
                    break
                for pipe in pipes:
                    os.close(pipe)
            parent.send(json.dumps(answer).encode())
    stdin, stdout, stderr = pipes
    os.dup2(stdin, requests.fileno(), inheritable=False)
    os.dup2(stdout, replies.fileno(), inheritable=False)
    for printed in (1, 2):
        os.dup2(stderr, printed)
    for pipe in pipes:
        os.close(pipe)
    tie_to_parent(own_pid)
    os.environ.update(order["variables"])
    os.chdir(order["folder"])
    return str(order["server"])
