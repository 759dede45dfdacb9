"""Read the events of a profiler's trace: PyTorch's or ONNX Runtime's, gzipped or not.

It is read as a stream, and each event is kept in a few words, since traces reach gigabytes.
"""

import gzip
import re
import zlib
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, Literal, NamedTuple

import ijson

from jido.backends.engine import LAYER_MARK, PHASE_MARK
from jido.errors import UsageError, failing_to
from jido.profiling import work
from jido.profiling.work import OperatorWork

MAX_BYTES = 16 << 30
MAX_EVENTS = 50_000_000
MAX_SHAPES = 500_000

_HEAD_BYTES, _TAIL_BYTES = 1 << 18, 1 << 12
_KERNELS = ("kernel", "gpu_memcpy", "gpu_memset", "memcpy", "memset")
_LAUNCHES = ("cuda_runtime", "cuda_driver", "runtime", "xpu_runtime")
# These only hold other operators. What they add is the framework's own time.
_WRAPPERS = re.compile(
    r"autograd::|torch::autograd::|Torch-Compiled|TorchDynamo|CompiledFunction|Pregraph|AOTDisp"
    r"|## Call|Optimizer\.|enumerate\(|.*Backward\d*$|(Loop|If|Scan)$"
)
_RECORD_SHAPES = (
    "Record it again with torch.profiler.profile(record_shapes=True), and save it with "
    "export_chrome_trace."
)

Role = Literal["operator", "maybe_view", "container", "layer", "launch"]


class Span(NamedTuple):
    """An event on a thread of the host. Times are in microseconds."""

    start: float
    length: float
    role: Role
    what: Any
    """An operator's work, a layer's name, or the number that ties a launch to its kernels."""


class DeviceKernel(NamedTuple):
    start: float
    length: float
    name: str


class PassWindow(NamedTuple):
    start: float
    length: float
    phase: str


@dataclass
class TraceEvents:
    engine: str = "pytorch"
    threads: dict[object, list[Span]] = field(default_factory=lambda: defaultdict(list))
    kernels: dict[object, list[DeviceKernel]] = field(default_factory=lambda: defaultdict(list))
    """By their launch."""
    passes: list[PassWindow] = field(default_factory=list)
    devices: set[object] = field(default_factory=set)
    device_name: str | None = None
    host_name: str | None = None
    has_shapes: bool = False


def is_trace(text: str) -> bool:
    path = Path(text)
    return path.name.lower().endswith((".json", ".gz")) and path.name.lower() != "config.json"


class _Limited:
    """Counts what is read, and keeps its two ends, where the trace describes its machine."""

    def __init__(self, file: IO[bytes] | gzip.GzipFile, path: Path) -> None:
        self._file, self._path, self._count = file, path, 0
        self.head = self.tail = b""

    def read(self, size: int) -> bytes:
        chunk = self._file.read(size)
        self._count += len(chunk)
        if self._count > MAX_BYTES:
            raise _too_large(self._path)
        self.head += chunk if len(self.head) < _HEAD_BYTES else b""
        self.tail = self.tail[-_TAIL_BYTES:] + chunk
        # Names of kernels and Python functions are written without any escaping.
        return chunk.translate(_PRINTABLE)


_PRINTABLE = bytes(n if 32 <= n < 127 else 32 if n < 32 else 63 for n in range(256))


def _too_large(path: Path) -> UsageError:
    return UsageError(
        f"{path} is over the limit of {MAX_BYTES >> 30} GiB, {MAX_EVENTS:,} events or "
        f"{MAX_SHAPES:,} distinct calls. Record fewer steps, with torch.profiler.schedule."
    )


def read_trace(path: Path) -> TraceEvents:
    trace = TraceEvents()
    with failing_to(f"read {path}", UsageError), path.open("rb") as raw:
        if path.stat().st_size > MAX_BYTES:
            raise _too_large(path)
        file = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(b"\x1f\x8b") else raw
        try:
            if file.peek(3).startswith(b"\xef\xbb\xbf"):
                file.read(3)
            is_list = file.peek(1024).lstrip().startswith(b"[")
            source = _Limited(file, path)
            _collect(
                ijson.items(source, "item" if is_list else "traceEvents.item", use_float=True),
                trace,
                path,
            )
        except (ijson.JSONError, EOFError, zlib.error, gzip.BadGzipFile, RecursionError) as error:
            cause = str(error).strip().splitlines()[0][:100]
            raise UsageError(f"{path} is not a whole trace in JSON: {cause}") from error
    ends = (source.head + source.tail).decode("latin-1")
    if host := re.search(r'"host_name"\s*:\s*"([^"]{1,255})"', ends):
        trace.host_name = host[1]
    names = dict(
        re.findall(
            r'"id"\s*:\s*(\d+)\s*,\s*"name"\s*:\s*"([^"]{1,200})"\s*,\s*"totalGlobalMem', ends
        )
    )
    used = {names.get(str(each)) for each in trace.devices}
    trace.device_name = used.pop() if len(used) == 1 else None
    if not any(span.role == "operator" for spans in trace.threads.values() for span in spans):
        if '"format":"jido"' in ends.replace(" ", "")[:200]:
            raise UsageError(f"{path} is a result of jido, not a trace. Open it with jido report.")
        raise UsageError(f"{path} has no operators of PyTorch or ONNX Runtime. {_RECORD_SHAPES}")
    if not trace.has_shapes:
        raise UsageError(f"{path} has no shapes. {_RECORD_SHAPES}")
    return trace


def _collect(events: Iterator[Any], trace: TraceEvents, path: Path) -> None:
    known: dict[object, OperatorWork] = {}
    for count, event in enumerate(events):
        if count > MAX_EVENTS or len(known) > MAX_SHAPES:
            raise _too_large(path)
        if not isinstance(event, dict) or event.get("ph") != "X":
            continue
        try:
            start, length = float(event["ts"]), float(event["dur"])
            if 0 <= length < 1e15 and abs(start) < 1e19:
                _add(event, start, length, trace, known)
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise UsageError(
                f"{path} has an event that is not a profiler's: {error!r:.80}"
            ) from error


def _add(
    event: dict[str, Any],
    start: float,
    length: float,
    trace: TraceEvents,
    known: dict[object, OperatorWork],
) -> None:
    kind, name, args = str(event.get("cat")).lower(), str(event["name"]), event.get("args") or {}
    spans = trace.threads[event.get("pid"), event.get("tid")]
    if kind in _KERNELS:
        trace.devices.add(args.get("device"))
        short = re.sub(r"^void ", "", name).replace("(anonymous namespace)::", "")
        short = re.split("[<(]", short)[0].strip()[:100] or name[:100]
        trace.kernels[args.get("correlation")].append(DeviceKernel(start, length, short))
    elif kind in _LAUNCHES:
        spans.append(Span(start, length, "launch", args.get("correlation")))
    elif kind.startswith("gpu_"):
        return  # A copy of an annotation, on the device's own row.
    elif name.startswith((PHASE_MARK, "ProfilerStep#")) or (kind, name) == ("session", "model_run"):
        phase = name.removeprefix(PHASE_MARK) if name.startswith(PHASE_MARK) else "step"
        trace.passes.append(PassWindow(start, length, phase[:40]))
    elif name.startswith(LAYER_MARK):
        spans.append(Span(start, length, "layer", name.removeprefix(LAYER_MARK)[:200]))
    elif kind == "node" and name.endswith("_kernel_time"):
        op, trace.engine = str(args["op_name"]), "onnxruntime"
        if not _WRAPPERS.match(op):
            trace.has_shapes |= "input_type_shape" in args
            key = op, str(args.get("input_type_shape")), str(args.get("output_type_shape"))
            known[key] = known.get(key) or work.of_onnx(op[:100], args)
            layer = Span(start, length, "layer", name.removesuffix("_kernel_time")[:200])
            spans += [layer, Span(start, length, "operator", known[key])]
    elif kind in ("cpu_op", "operator") and not _WRAPPERS.match(name):
        dims = args.get("Input Dims") or args.get("Input dims")
        trace.has_shapes |= bool(dims)
        call = name, str([dims, *map(args.get, ("Input type", "Concrete Inputs", "Input Strides"))])
        known[call] = known.get(call) or work.of_pytorch(name[:100], args)
        # A name without a namespace is an autograd.Function's, or a compiled kernel's.
        role: Role = "operator" if "::" in name else "container"
        spans.append(
            Span(start, length, "maybe_view" if work.may_be_view(name) else role, known[call])
        )
