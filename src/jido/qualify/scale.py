"""How large and how long each benchmark is. A CPU runs the same ones, smaller."""

from dataclasses import dataclass, replace

from jido.analysis.runbook import DECODER
from jido.harness.placement import Placement

_GIB = 1 << 30
# By the least memory for each. An H100 held 31.8 GiB for the first, and an exchange adds 4.5.
_DECODERS = {44: DECODER, 31: (1, *DECODER[1:]), 10: (2, 1024, 8, 1024), 0: (1, 512, 4, 512)}


@dataclass(frozen=True)
class Scale:
    axis: range
    """The sizes that a search may give M, K and N."""
    shapes: int
    """The most that a search from nothing tries. One that starts from another's tries a third."""
    search_s: float
    """For ranking those shapes, each of which is read for `reading_s`."""
    reading_s: float
    leaders: int
    """How many of them are then read hot, for `heat_s` and `hot_reading_s` each."""
    hot_reading_s: float
    longest_call_s: float
    preheat_s: float
    heat_s: float
    """How long a load runs before it is timed. An H100's power cap settles in 0.8 s."""
    measure_s: float
    soak_s: float
    memory_test_s: float
    timeout_s: float
    """How much longer than planned a request may take."""
    fixed: dict[str, str]
    stream_bytes: int
    transfer_bytes: int
    message_bytes: int
    large_message_bytes: int
    decoder: tuple[int, int, int, int] = (2, 128, 2, 128)
    """The training step's batch, length, layers and width."""
    storage_s: float = 1.5
    """For one pass over the storage's file, which has at most `storage_bytes`."""
    storage_bytes: int = 8 * _GIB
    checkpoint_bytes: int = 2 * _GIB
    """A billion parameters in bf16."""


CPU_SCALE = Scale(
    axis=range(256, 2049, 256),
    shapes=51,
    search_s=12.0,
    reading_s=0.05,
    leaders=6,
    hot_reading_s=0.3,
    longest_call_s=0.25,
    preheat_s=3.0,
    heat_s=0.3,
    measure_s=0.7,
    soak_s=8.0,
    memory_test_s=0.5,
    timeout_s=60.0,
    fixed={
        "load": "1024x1024x1024",
        "matmul_medium": "512x512x512",
        "matmul_large": "1024x1024x1024",
        "matmul_prefill": "512x1024x3584",
        "matmul_decode": "16x1024x3584",
        "attention": "1x8x1024x64",
        "conv2d_3x3": "8x128x28x28x128x3",
        "conv2d_1x1": "8x256x28x28x256x1",
    },
    stream_bytes=_GIB // 2,
    transfer_bytes=_GIB // 16,
    message_bytes=_GIB // 32,
    large_message_bytes=_GIB // 8,
)


def quickened(scale: Scale) -> Scale:
    """Copies to the host go one GPU at a time, since two may share a PCIe switch. So they are
    small, and the whole check takes about as long on any number of GPUs."""
    return replace(
        scale,
        soak_s=5.0,
        measure_s=0.2,
        timeout_s=45.0,
        transfer_bytes=min(scale.transfer_bytes, _GIB // 8),
        storage_s=0.3,
    )


def _power_of_two(at_most: int) -> int:
    return 1 << at_most.bit_length() - 1


def scale_for(placements: list[Placement]) -> Scale:
    """One for the whole node, by its smallest GPU, so that their figures compare."""
    if placements[0].device is None:
        return CPU_SCALE
    memory = min(each.memory_bytes or 4 * _GIB for each in placements)
    own_memory = memory // 2 if placements[0].device.unified_memory else memory
    # Metal aborts the process on an array of 4 GiB or more.
    largest = 2 * _GIB if placements[0].kind == "metal" else 8 * _GIB
    return Scale(
        axis=range(1024, (20480 if memory > 30 * _GIB else 8192) + 1, 256),
        shapes=60,
        search_s=3.0,
        reading_s=0.01,
        leaders=3,
        hot_reading_s=0.25,
        longest_call_s=0.02,
        preheat_s=5.0,
        heat_s=0.8,
        measure_s=0.5,
        # A lone GPU is still hot from its own steps. Several have cooled, and must heat their case.
        soak_s=30.0 if len(placements) > 1 else 20.0,
        memory_test_s=5.0,
        timeout_s=120.0,
        fixed={
            "load": "8192x8192x8192",
            "matmul_medium": "4096x4096x4096",
            "matmul_large": "8192x8192x8192",
            "matmul_prefill": "8192x4096x14336",
            "matmul_decode": "16x4096x14336",
            "attention": "4x16x2048x128",
            "conv2d_3x3": "64x128x56x56x128x3",
            "conv2d_1x1": "64x256x28x28x256x1",
        },
        stream_bytes=min(4 * _GIB, largest, _power_of_two(memory // 8)),
        transfer_bytes=min(_GIB // 2, _power_of_two(memory // 16)),
        message_bytes=min(_GIB, _power_of_two(memory // 8)),
        # The published all-reduce figures are for 8 GiB.
        large_message_bytes=min(largest, _power_of_two(memory // 4)),
        decoder=next(shape for gib, shape in _DECODERS.items() if own_memory >= gib * _GIB),
    )
