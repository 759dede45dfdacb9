"""Why something failed, in words that can leave the machine.

A reason may quote an exception or a tool, and so a path, a host or a token. No pattern can find
all of those. So the text is never sent: it only chooses one of the reasons below, which have room
for numbers and for jido's own names, and for nothing else.
"""

import builtins
import re
import signal
from dataclasses import dataclass

from jido.analysis.scoring.score import NO_HARDWARE
from jido.backends import BUILT_IN
from jido.dtypes import DTYPES
from jido.ops import OPERATIONS
from jido.wording import REFERENCE_FAILED, SMALLEST_SHAPE_ONLY

WITHHELD = "the details are only in the uploader's file"

_NUMBER = r"(?:\d[\d,]{0,14}(?:\.\d{1,6})?(?:e[+-]\d{1,3})?)"
_DTYPE = f"(?:{'|'.join(DTYPES)})"
_OP = f"(?:{'|'.join(OPERATIONS)})"
_BACKEND = f"(?i:{'|'.join(map(re.escape, BUILT_IN))}|ONNX Runtime|this backend|a program)"
_SIGNAL = f"(?:{'|'.join(signal.Signals.__members__)})"
_TOOL = r"(?:mamf-finder(?:\.py)?|nvbandwidth|nccl-tests|all_reduce_perf)"
_EXCEPTION = "|".join(name for name in vars(builtins) if name.endswith("Error"))

_KNOWN = {
    "no_hardware": re.escape(NO_HARDWARE),
    "smallest_shape_only": re.escape(SMALLEST_SHAPE_ONLY),
    "budget": "the budget was spent; raise --budget, or go on with --resume",
    "too_slow": "(?:a smaller shape shows that it )?would take too long"
    f"|(?:{_NUMBER} calls|one call) would take (?:about )?{_NUMBER} s",
    "too_large": f"it would need about {_NUMBER} GiB of memory",
    "context": f"the model's context holds only {_NUMBER} tokens",
    "no_kernel": rf"(?:{_BACKEND}|{_OP}|{_DTYPE}) has no (?:{_DTYPE}|{_OP}|backward pass)\b"
    "(?: kernel| form| convolution)?",
    "no_module": f"{_BACKEND} cannot run a PyTorch module",
    "no_export": "PyTorch cannot export it to ONNX|it cannot be quantised",
    "wrong_answer": f"relative error {_NUMBER} against float64; {_DTYPE} allows {_NUMBER}"
    f"|it differs by {_NUMBER} from the reference; {_DTYPE} allows {_NUMBER}"
    f"|{_NUMBER} of {_NUMBER} probes went wrong under load"
    f"|an output is off by {_NUMBER}, though most are right"
    f"|{_NUMBER} of {_NUMBER} (?:outputs are NaN or infinite|(?:values|whole numbers) are wrong)",
    "corruption": f"{_NUMBER} of {_NUMBER} (?:words of memory did not hold what was written"
    "|products differed from the first)|the same call gave two answers"
    f"|{_NUMBER} of the product's {_NUMBER} blocks are further from the right answer"
    f"|{_NUMBER} of {_NUMBER} pages did not hold what was written"
    "|the buffer does not hold what was written",
    "no_room": "the folder has too little room",
    "skips_work": f"{_NUMBER} (?:TFLOPS|GB/s) is beyond this (?:CPU|device) "
    rf"\(at most {_NUMBER}\)|it reuses earlier work|it overwrote its operand"
    f"|it launched nothing on the GPU in {_NUMBER} of {_NUMBER} calls"
    f"|its worker's clock shows only {_NUMBER}% of the time"
    "|its worker held back an output",
    "timeout": f"no answer within {_NUMBER} s|not tried, since it hung|not tried after two hangs",
    "out_of_memory": f"stopped at {_NUMBER} GiB, to keep the machine alive|out of memory"
    "|killed by the system for lack of memory|no shape fits in the device's free memory",
    "worker_ended": rf"the worker (?:was killed by {_SIGNAL}\b|exited with status \d{{1,3}}\b)",
    "no_ranks": "the ranks could not meet",
    "not_applicable": "its section was not asked for|it applies to GPUs|there is no other GPU"
    "|a collective needs two GPUs|the host's memory is the device's|--no-cross-check was given"
    f"|{_TOOL} does not run on this device|no worker can use this GPU",
    "not_installed": f"not installed|{_TOOL} is not on the PATH|for jido model only",
    "not_replayed": "it is no kernel|jido has no such operation|it is a small part of the time"
    "|no backend ran it natively|--no-replay was given|the trace is from another machine",
    "disturbed": "every burst was disturbed",
}
_BY_STATUS = {
    "incorrect": ("wrong_answer", "its answer was wrong"),
    "timeout": ("timeout", "it did not answer in time"),
    "out_of_memory": ("out_of_memory", "it ran out of memory"),
    "unsupported": ("no_kernel", "it is not supported"),
}
"""What a case's status says, whatever the words of its reason."""


@dataclass(frozen=True)
class Reason:
    code: str
    text: str


def public_reason(text: str, status: str | None = None) -> Reason:
    if text.startswith(REFERENCE_FAILED):
        return Reason("reference_failed", REFERENCE_FAILED)
    for code, pattern in _KNOWN.items():
        if known := re.search(pattern, text):
            return Reason(code, known[0])
    if status in _BY_STATUS:
        code, meaning = _BY_STATUS[status]
        return Reason(code, f"{meaning}; {WITHHELD}")
    if raised := re.search(rf"\b({_EXCEPTION})\b", text):
        return Reason("exception", f"it raised {raised[0]}; {WITHHELD}")
    return Reason("other", WITHHELD)
