"""The runbook's benchmarks, in the order in which a node takes them: how each is measured, and
how it is judged."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

from jido.analysis import expected
from jido.analysis.grouping import grouped
from jido.schema.device import Device
from jido.schema.qualification import Section
from jido.schema.result import Case, Result

DECODER = (4, 2048, 16, 2048)
"""The training step's batch, length, layers and width: 1.2 billion parameters."""


def decoder_flops(length: int, layers: int, width: int) -> int:
    """For each token, as `jido model --train` counts them. A block has 16 x width x width weights,
    and so has the output's projection."""
    return 6 * 16 * (layers + 1) * width**2 + 12 * layers * width * length


@dataclass(frozen=True)
class Benchmark:
    section: Section
    procedure: str
    """How `qualify` measures it, given `arguments`."""
    name: str
    description: str
    arguments: Mapping[str, Any] = field(default_factory=dict)
    scope: Literal["each", "pairs", "all"] = "each"
    """Each device alone; each with the others in turn; or all at once."""
    expected_range: Callable[[Device, int], expected.Range | None] = lambda gpu, gpus: None
    """For one GPU among so many. Without one, a GPU is held only against those beside it."""
    ranged_shape: tuple[int, ...] | None = None
    """The only shape for which that range holds, if it depends on one."""
    uneven: bool = False
    """Healthy GPUs of one node differ widely in it."""
    link: Literal["host", "peer"] | None = None
    """The link that limits it."""
    term: str | None = None
    """The term of the scores that it measures. Machines are also compared by these."""


def _maximum(dtype: str, term: str | None = None) -> Benchmark:
    return Benchmark(
        "compute",
        "maximum",
        f"matmul_max_{dtype}",
        f"The best {dtype} matmul that a search of shapes finds",
        {"dtype": dtype},
        expected_range=lambda gpu, _: expected.matmul_range(gpu, dtype),
        term=term,
    )


def _load_range(gpu: Device, gpus: int) -> expected.Range | None:
    return expected.load_range(gpu)


def _host_range(gpu: Device, gpus: int) -> expected.Range | None:
    return expected.host_range(gpu)


def _copy_range(gpu: Device, gpus: int) -> expected.Range | None:
    return expected.copy_range(gpu)


def _quick_load_range(gpu: Device, gpus: int) -> expected.Range | None:
    """A quick check has no other matmul, so a model without a figure for the load is held to
    three quarters of the marks for its best shape."""
    best = expected.matmul_range(gpu, "bf16")
    loosely = best and expected.Range(0.75 * best.warn_below, best.basis, 0.75 * best.fail_below)
    return expected.load_range(gpu) or loosely


def _training_range(gpu: Device, gpus: int) -> expected.Range | None:
    """It only warns, since another release of PyTorch has other kernels."""
    if not (tokens := expected.model_facts(gpu).get("healthy", {}).get("train")):
        return None
    tflops = tokens * decoder_flops(*DECODER[1:]) / 1e12
    basis = f"{tflops:.0f} TFLOPS, or {tokens:,} tokens a second, on a healthy one"
    return expected.Range(0.88 * tflops, basis)


def _storage(how: str, description: str) -> Benchmark:
    return Benchmark("storage", "storage", f"storage_{how}", description, {"how": how}, "all")


_fixed = partial(Benchmark, "compute", "fixed")
_stream = partial(Benchmark, "memory", "stream")
# Copies that leave a GPU also depend on where in the host it sits.
_host = partial(Benchmark, "memory", "host_copy", link="host", uneven=True)
_peer = partial(Benchmark, "memory", "peer_copy", scope="pairs", link="peer", uneven=True)
_interconnect = partial(Benchmark, "interconnect", scope="all")
_collective = partial(_interconnect, "collective")
# They have names of their own, so that no score, ranking or comparison takes one for the full test.
_quick = partial(Benchmark, "quick", scope="all")
_quick_host = partial(
    _quick, "host_copy", scope="each", expected_range=_host_range, link="host", uneven=True
)

_MATMUL = {"op": "matmul", "params": {}}
_CONV2D = {"op": "conv2d", "params": {}}

BENCHMARKS = (
    Benchmark(
        "compute",
        "sustained",
        "sustained",
        "A large matmul without pause; also the preheat",
        expected_range=_load_range,
    ),
    _maximum("bf16", term="bf16"),
    _maximum("fp16"),
    _maximum("fp8_e4m3", term="fp8"),
    _maximum("fp8_e5m2", term="fp8"),
    _maximum("tf32"),
    _maximum("fp32"),
    _fixed("matmul_medium", "A square matmul", _MATMUL),
    _fixed(
        "matmul_large", "A square matmul of twice the side", _MATMUL, expected_range=_load_range
    ),
    _fixed("matmul_prefill", "A language model's projection, for a long prompt", _MATMUL),
    _fixed("matmul_decode", "The same for 16 tokens, which memory limits", _MATMUL),
    _fixed("attention", "Fused attention", {"op": "attention", "params": {}}),
    _fixed(
        "attention_causal",
        "The same with a causal mask",
        {"op": "attention", "params": {"causal": True}},
    ),
    # cuDNN picks its algorithm by timing, so two GPUs need not run the same one.
    _fixed("conv2d_3x3", "A 3 x 3 convolution", _CONV2D, uneven=True),
    _fixed("conv2d_1x1", "A 1 x 1 convolution", _CONV2D, uneven=True),
    _stream(
        "copy",
        "A copy within the device, bytes read plus written",
        expected_range=_copy_range,
        term="bw",
    ),
    _stream("read", "Reading alone"),
    _stream("write", "Writing alone"),
    _stream("triad", "Two reads and a write"),
    _host(
        "host_to_device",
        "From pinned host memory",
        {"there": True, "back": False},
        expected_range=_host_range,
    ),
    _host(
        "device_to_host",
        "Back to it",
        {"there": False, "back": True},
        expected_range=_host_range,
    ),
    _host("host_both_ways", "Both at once, summed", {"there": True, "back": True}),
    Benchmark(
        "thermal",
        "soak",
        "soak",
        "The sustained load on all devices at once",
        scope="all",
        expected_range=_load_range,
    ),
    Benchmark(
        "memory",
        "memory_test",
        "memory_test",
        "Patterns written over nearly all of the memory, and read back",
        scope="all",
    ),
    _peer("peer_copy", "To each other GPU", {"both": False}, expected_range=expected.peer_range),
    _peer("peer_both_ways", "To and from each at once, summed", {"both": True}),
    _interconnect("all_reduce_sweep", "all_reduce_sweep", "All-reduce, from 1 KiB up"),
    _interconnect(
        "all_reduce_large",
        "all_reduce_large",
        "All-reduce of one large message",
        expected_range=expected.all_reduce_range,
        term="ar",
    ),
    _collective("all_gather", "All-gather"),
    _collective("reduce_scatter", "Reduce-scatter"),
    _collective("broadcast", "Broadcast"),
    _collective("all_to_all", "All-to-all"),
    _collective("send_recv", "Send and receive round a ring"),
    Benchmark(
        "training",
        "gradients",
        "train_gradients",
        "A decoder's gradients, which must repeat, and be the same on identical GPUs",
        scope="all",
    ),
    Benchmark(
        "training",
        "train_alone",
        "train_alone",
        "Its whole training step, on each device alone",
        expected_range=_training_range,
        ranged_shape=DECODER,
    ),
    Benchmark(
        "training",
        "train_together",
        "train_together",
        "The same on all devices, with gradients exchanged",
        scope="all",
    ),
    _storage("write", "With --storage: large writes past the page cache, in eight streams"),
    _storage("read", "Large reads of the same file"),
    _storage("random_read", "Reads of 4 KiB from anywhere in it, one at a time"),
    _storage("checkpoint", "Writing a new file through the page cache, and syncing it"),
    _quick(
        "soak",
        "quick_load",
        "With --quick, in place of the others: a checked load on all devices at once",
        expected_range=_quick_load_range,
    ),
    _quick("copies", "quick_copy", "A copy within each device", expected_range=_copy_range),
    _quick_host("quick_to_device", "From pinned host memory", {"there": True, "back": False}),
    _quick_host("quick_to_host", "Back to it", {"there": False, "back": True}),
    _quick(
        "all_reduce_large",
        "quick_all_reduce",
        "All-reduce of one large message",
        expected_range=expected.all_reduce_range,
    ),
)


def _cross_check(section: Section, procedure: str, tool: str) -> Benchmark:
    name = f"cross_check_{procedure}"
    return Benchmark(section, procedure, name, f"{tool}, if installed", scope="all")


CROSS_CHECKS = (
    _cross_check("compute", "mamf_finder", "mamf-finder.py"),
    _cross_check("memory", "nvbandwidth", "nvbandwidth"),
    _cross_check("interconnect", "nccl_tests", "nccl-tests"),
)
BY_NAME = {each.name: each for each in (*BENCHMARKS, *CROSS_CHECKS)}


def benchmark_named(name: object) -> Benchmark:
    """A stored result may name one that this version lacks. Nothing is then expected of it."""
    return BY_NAME.get(str(name)) or Benchmark("compute", "unknown", str(name), "")


def by_benchmark(result: Result) -> dict[str, list[Case]]:
    return defaultdict(list, grouped(result.results, lambda c: str(c.params.get("benchmark"))))


def outrun_maxima(result: Result) -> Iterator[tuple[Case, Case]]:
    """Each maximum that another matmul of its device and dtype beats, and the fastest such one."""
    matmuls = (case for case in result.results if case.op == "matmul" and case.tflops)
    for alike in grouped(matmuls, lambda case: (case.device, case.dtype, case.emulated)).values():
        fastest = max(alike, key=lambda case: case.tflops or 0)
        for case in alike:
            searched = benchmark_named(case.params.get("benchmark")).procedure == "maximum"
            if searched and case.tflops != fastest.tflops:
                yield case, fastest
