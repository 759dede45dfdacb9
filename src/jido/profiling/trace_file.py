"""Read the events of a profiler's trace: PyTorch's or ONNX Runtime's, gzipped or not.

It is read as a stream, and each event is kept in a few words, since traces reach gigabytes.
"""

import gzip
import json
import marshal
import re
import zlib
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import IO, Any, Literal, NamedTuple

from jido.backends.engine import LAYER_MARK, PHASE_MARK
from jido.errors import UsageError, failing_to
from jido.profiling.device_tasks import DeviceTask, device_task
from jido.profiling.event_stream import events_in
from jido.profiling.onnx_work import of_onnx
from jido.profiling.pytorch_work import may_be_view, of_pytorch
from jido.profiling.work import OperatorWork
from jido.timing.blocks import collector_paused

MAX_BYTES = 16 << 30
MAX_EVENTS = 50_000_000
MAX_SHAPES = 500_000

_CHUNK_BYTES, _TAIL_BYTES = 1 << 18, 1 << 16
_KERNELS = ("kernel", "gpu_memcpy", "gpu_memset", "memcpy", "memset")
_LAUNCHES = ("runtime", "_driver")
_OF_A_CALL = ("Input Dims", "Input dims", "Input type", "Concrete Inputs", "Input Strides")
# These only hold other operators. What they add is the framework's own time.
_WRAPPERS = re.compile(r"(torch::)?autograd::|TorchDynamo|Pregraph|AOTDisp|## Call|(Loop|If|Scan)$")

Role = Literal["operator", "maybe_view", "container", "layer", "stage", "loading", "launch"]
_WORKING = ("operator", "maybe_view", "container")
_MARKS: list[tuple[re.Pattern[str], tuple[Role | Literal["compiled"], str]]] = [
    (re.compile(r"autograd::engine::evaluate_function|.*Backward\d*$"), ("stage", "backward")),
    (re.compile(r"Optimizer\."), ("stage", "optimizer")),
    (re.compile(r"enumerate\("), ("loading", "data")),
    (re.compile(r"Torch-Compiled|CompiledFunction|## Call Compiled"), ("compiled", "")),
]


class Span(NamedTuple):
    """An event on a thread of the host. Times are in microseconds."""

    start: float
    length: float
    role: Role
    what: Any
    """An operator's work, a mark's text, or the number that ties a launch to its kernels."""


class DeviceKernel(NamedTuple):
    start: float
    length: float
    task: DeviceTask
    launch: int | None
    device: str | None


class PassWindow(NamedTuple):
    start: float
    length: float
    phase: str


@dataclass
class TraceEvents:
    engine: str = "pytorch"
    threads: dict[object, list[Span]] = field(default_factory=lambda: defaultdict(list))
    kernels: list[DeviceKernel] = field(default_factory=list)
    """Those of `device`, copies included."""
    graph_launches: set[int | None] = field(default_factory=set)
    passes: list[PassWindow] = field(default_factory=list)
    device: object = None
    device_count: int = 0
    device_name: str | None = None
    host_name: str | None = None
    has_shapes: bool = False
    launches_kernels: bool = False
    is_compiled: bool = False


def is_trace(text: str) -> bool:
    path = Path(text)
    return path.name.lower().endswith((".json", ".gz")) and path.name.lower() != "config.json"


class _Limited:
    """Counts what is read, and keeps its two ends, where the trace describes its machine."""

    def __init__(self, file: IO[bytes] | gzip.GzipFile, path: Path) -> None:
        self._file, self._path, self._count = file, path, 0
        self.head = self.tail = b""

    def chunks(self) -> Iterator[bytes]:
        while chunk := self._file.read(_CHUNK_BYTES):
            self._count += len(chunk)
            if self._count > MAX_BYTES:
                raise _too_large(self._path)
            self.head = self.head or chunk
            self.tail = self.tail[-_TAIL_BYTES:] + chunk
            # Names of kernels and Python functions are written without any escaping.
            yield chunk.translate(_PRINTABLE)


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
            source = _Limited(file, path)
            with collector_paused():
                _Collector(trace, path).collect(events_in(source.chunks()))
        except UsageError:
            raise
        except (ValueError, EOFError, zlib.error, gzip.BadGzipFile, RecursionError) as error:
            cause = str(error).strip().splitlines()[0][:100]
            raise UsageError(f"{path} is not a whole trace in JSON: {cause}") from error
    ends = (source.head + source.tail).decode("latin-1")
    if host := re.search(r'"host_name"\s*:\s*"([^"]{1,255})"', ends):
        trace.host_name = host[1]
    if trace.kernels:
        _keep_one_device(trace, _device_names(ends))
    elif trace.launches_kernels:
        raise UsageError(
            f"{path} has launches on a device, but no times of kernels that jido can read. "
            "Record it with ProfilerActivity.CUDA, and without hardware counters."
        )
    elif not any(x.role in _WORKING for spans in trace.threads.values() for x in spans):
        if '"format":"jido"' in ends.replace(" ", "")[:200]:
            raise UsageError(f"{path} is a result of jido, not a trace. Open it with jido report.")
        raise UsageError(
            f"{path} has no operators of PyTorch or ONNX Runtime. Record it with "
            "torch.profiler.profile(record_shapes=True), and save it with export_chrome_trace."
        )
    return trace


def _device_names(ends: str) -> dict[str, str]:
    """By their numbers."""
    found = re.search(r'"deviceProperties"\s*:\s*', ends)
    try:
        listed = json.JSONDecoder().raw_decode(ends, found.end())[0] if found else []
        return {str(each["id"]): str(each["name"]).strip()[:200] for each in listed}
    except (ValueError, TypeError, LookupError, RecursionError):
        return {}


def _keep_one_device(trace: TraceEvents, names: dict[str, str]) -> None:
    """The busiest. Several devices work at once, so their times do not add up to a step's."""
    busy_us: dict[object, float] = defaultdict(float)
    for kernel in trace.kernels:
        busy_us[kernel.device] += kernel.length
    named = [each for each in busy_us if each is not None] or [None]
    trace.device, trace.device_count = max(named, key=busy_us.__getitem__), len(named)
    trace.kernels = [each for each in trace.kernels if each.device in (trace.device, None)]
    # ROCm numbers a kernel's device after the host's CPUs, but lists the devices from 0.
    models = set(names.values())
    trace.device_name = models.pop() if len(models) == 1 else names.get(str(trace.device))


class _Collector:
    """Files each event in a trace. What follows from a name or a call is worked out once."""

    def __init__(self, trace: TraceEvents, path: Path) -> None:
        self._trace, self._path = trace, path
        self._known: dict[object, Any] = {}

    def collect(self, events: Iterator[Any]) -> None:
        for count, event in enumerate(events):
            if count > MAX_EVENTS or len(self._known) > MAX_SHAPES:
                raise _too_large(self._path)
            if not isinstance(event, dict) or event.get("ph") != "X":
                continue
            try:
                start, length = float(event["ts"]), float(event["dur"])
                category = str(event.get("cat")).lower()
                if 0 <= length < 1e15 and abs(start) < 1e19 and category != "python_function":
                    self._add(event, category, start, length)
            except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
                raise UsageError(
                    f"{self._path} has an event that is not a profiler's: {error!r:.80}"
                ) from error

    def _add(self, event: dict[str, Any], category: str, start: float, length: float) -> None:
        trace, name, args = self._trace, str(event["name"]), event.get("args") or {}
        if category in _KERNELS:
            key = name, args.get("bytes"), args.get("Collective name")
            task = self._known.get(key) or self._known.setdefault(key, device_task(*key))
            launch, device = _launch_number(args), args.get("device")
            device = None if device is None else str(device)
            trace.kernels.append(DeviceKernel(start, length, task, launch, device))
            return
        # Some releases write a thread's number as text for one category, and not for another.
        spans = trace.threads[str(event.get("pid")), str(event.get("tid"))]
        if category.endswith(_LAUNCHES):
            spans.append(Span(start, length, "launch", launch := _launch_number(args)))
            trace.launches_kernels |= "Launch" in name or category == "mtia_runtime"
            if "GraphLaunch" in name:
                trace.graph_launches.add(launch)
        elif category == "node":
            if name.endswith("_kernel_time"):
                spans += self._node(name, args, start, length)
        elif meaning := _meaning(category, name):
            role, what = meaning
            if role == "pass":
                trace.passes.append(PassWindow(start, length, what))
            elif role == "compiled":
                trace.is_compiled = True
            else:
                spans.append(Span(start, length, role, what or self._work(name, args)))

    def _node(self, name: str, args: dict[str, Any], start: float, length: float) -> list[Span]:
        op, self._trace.engine = str(args["op_name"]), "onnxruntime"
        if _WRAPPERS.match(op):
            return []
        self._trace.has_shapes |= "input_type_shape" in args
        key = op, marshal.dumps((args.get("input_type_shape"), args.get("output_type_shape")), 2)
        known = self._known.get(key) or self._known.setdefault(key, of_onnx(op[:100], args))
        layer = Span(start, length, "layer", name.removesuffix("_kernel_time")[:200])
        return [layer, Span(start, length, "operator", known)]

    def _work(self, name: str, args: dict[str, Any]) -> OperatorWork:
        # Lists have no hash, and marshal writes them several times faster than repr does.
        key = name, marshal.dumps(list(map(args.get, _OF_A_CALL)), 2)
        found: OperatorWork | None = self._known.get(key)
        if found is None:
            self._trace.has_shapes |= any(map(args.get, _OF_A_CALL[:2]))
            found = self._known[key] = of_pytorch(name[:100], args)
        return found


def _launch_number(args: dict[str, Any]) -> int | None:
    number = args.get("correlation")
    return None if number is None else int(number)


@lru_cache(maxsize=1 << 14)
def _meaning(category: str, name: str) -> tuple[Role | Literal["pass", "compiled"], Any] | None:
    """What an event of the host is, with a mark's text. None for one that changes no row."""
    if category.startswith("gpu_"):
        return None  # A copy of an annotation, on the device's own row.
    if name.startswith(PHASE_MARK):
        return "pass", name.removeprefix(PHASE_MARK)[:40]
    if name.startswith("ProfilerStep#") or (category, name) == ("session", "model_run"):
        return "pass", "step"
    if name.startswith(LAYER_MARK):
        return "layer", name.removeprefix(LAYER_MARK)[:200] or "?"
    if category not in ("cpu_op", "operator", "user_annotation"):
        return None
    if marked := next((meaning for pattern, meaning in _MARKS if pattern.match(name)), None):
        return marked
    if category == "user_annotation" or _WRAPPERS.match(name):
        return None
    # A name without a namespace is an autograd.Function's, or a compiled kernel's.
    return "maybe_view" if may_be_view(name) else "operator" if "::" in name else "container", None
