"""What can go wrong in a worker, and the status that each error gives its case."""

import re

from jido.backends.adapter import BadOutput, NoGraph, ProgramError, Unsupported
from jido.errors import JidoError
from jido.ops.reference import BadReference
from jido.ops.user_code import describe
from jido.wire import Message

_OUT_OF_MEMORY = re.compile(
    r"out of memory|(can't|cannot|failed to|unable to) allocate|not enough memory|bad_alloc"
    r"|OOM when|ResourceExhausted|RESOURCE_EXHAUSTED|OutOfMemory|ALLOC_FAILED",
    re.IGNORECASE,
)
_NO_KERNEL = re.compile(r"not implemented for '")


class ProgramLost(Exception):
    """The program has ended, or the conversation can no longer be trusted."""


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or bool(_OUT_OF_MEMORY.search(describe(error)))


def absent_reply(error: ModuleNotFoundError) -> Message:
    """It is no failure, since another interpreter may have the package."""
    return Message("ok", {"absent": (error.name or "a module").partition(".")[0]})


def failure_reply(error: BaseException, user_file: str | None) -> Message:
    status, reason = "crashed", describe(error, user_file)
    if isinstance(error, ProgramError | ProgramLost | BadReference | JidoError):
        reason = str(error)
    if isinstance(error, Unsupported):
        status, reason = "unsupported", " ".join(str(error).split())
    elif isinstance(error, BadOutput):
        status, reason = "incorrect", str(error)
    elif isinstance(error, NotImplementedError) or _NO_KERNEL.search(reason):
        status = "unsupported"
    elif is_out_of_memory(error):
        status = "out_of_memory"
    elif "does not require grad" in reason:
        reason += "; autograd is off, so use --backward, or torch.enable_grad() in the function"
    fatal = isinstance(error, ProgramLost | NoGraph)
    return Message("failed", {"status": status, "reason": reason, "fatal": fatal})
