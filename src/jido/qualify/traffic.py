"""The memory and interconnect steps."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import compress

from jido.harness.placement import Placement
from jido.harness.process import Failure
from jido.qualify.bench import Bench, NotApplicable, blank_case
from jido.qualify.workers import Fields, NodeWorkers, SetUpFailure
from jido.schema.result import Case
from jido.wire import Message

PAIR_S = 0.1

_BUFFERS = {"copy": 2, "read": 1, "write": 1, "triad": 3}
_SMALLEST_MESSAGE_BYTES = 1 << 10
_SWEEP_FACTOR = 4
# A dozen all-reduces over gigabit Ethernet. Between nodes that is slow, and no hang.
_SLOW_NETWORK_S_PER_BYTE = 2.5e-7
TORCH_DEVICES = {"rocm": "cuda", "metal": "mps"}


def _stream(bench: Bench, name: str, op: str, placement: Placement) -> tuple[Case, Message]:
    size, seconds = bench.scale.stream_bytes, bench.scale.measure_s
    case = blank_case(name, op, placement.id, bytes=_BUFFERS[op] * size)
    return case, Message("stream", {"name": op, "size_bytes": size, "seconds": seconds})


def stream(bench: Bench, name: str, placement: Placement) -> list[Case]:
    return bench.on(placement, *_stream(bench, name, name, placement))


def copies(bench: Bench, name: str, placements: Sequence[Placement]) -> list[Case]:
    """Within each device, all at once."""
    work = {each: _stream(bench, name, "copy", each) for each in placements}
    return bench.on_each(work, bench.scale.measure_s)


def _testable_bytes(bench: Bench, placement: Placement) -> int:
    """Memory that the host or another tenant may need next is not taken from them."""
    device, before = placement.device, bench.result.qualified.before
    state = before.gpus.get(placement.id) if before else None
    if (
        not (device and placement.memory_bytes)
        or device.unified_memory
        or (state and state.tenants)
    ):
        return 2 * bench.scale.stream_bytes
    # Only CUDA and ROCm say how much is free, and refuse what does not fit.
    share = 1.0 if placement.kind in ("cuda", "rocm") else 0.85
    return int(share * placement.memory_bytes)


def memory_test(bench: Bench, name: str, placements: Sequence[Placement]) -> list[Case]:
    seconds, work = bench.scale.memory_test_s, {}
    for each in placements:
        fields = {"size_bytes": _testable_bytes(bench, each), "seconds": seconds}
        work[each] = blank_case(name, name, each.id), Message("test_memory", fields)
    return bench.on_each(work, seconds)


def _torch_name(placement: Placement, index: int = 0) -> str:
    return f"{TORCH_DEVICES.get(placement.kind, placement.kind)}:{index}"


def _transfer(bench: Bench, routes: list[tuple[str, str]], seconds: float) -> Message:
    fields = {"routes": routes, "size_bytes": bench.scale.transfer_bytes, "seconds": seconds}
    return Message("transfer", fields)


def host_copy(bench: Bench, name: str, placement: Placement, there: bool, back: bool) -> list[Case]:
    if placement.device is None or placement.device.unified_memory:
        raise NotApplicable("the host's memory is the device's")
    device = _torch_name(placement, bench.workers.index_of(placement))
    seconds = bench.scale.measure_s / 2
    routes = list(compress([("cpu", device), (device, "cpu")], [there, back]))
    case = blank_case(name, name, placement.id, bytes=len(routes) * bench.scale.transfer_bytes)
    return bench.on(placement, case, _transfer(bench, routes, seconds))


def peer_copy(bench: Bench, name: str, placement: Placement, both: bool) -> list[Case]:
    """To each other GPU in turn."""
    every = bench.workers.placements
    if len(every) < 2:
        raise NotApplicable("there is no other GPU")
    cases = []
    for peer in (each for each in every if each is not placement):
        ends = _torch_name(placement, every.index(placement)), _torch_name(peer, every.index(peer))
        routes = [ends, (ends[1], ends[0])] if both else [ends]
        moved = len(routes) * bench.scale.transfer_bytes
        case = blank_case(name, name, placement.id, bytes=moved, peer=peer.id)
        request = _transfer(bench, routes, PAIR_S)
        cases.append(bench.measure(case, partial(bench.workers.across, request, PAIR_S)))
    return cases


def slowest_rank(workers: NodeWorkers, collective: str, size_bytes: int, seconds: float) -> Fields:
    request = Message(
        "collective", {"name": collective, "size_bytes": size_bytes, "seconds": seconds}
    )
    on_wire_s = size_bytes * _SLOW_NETWORK_S_PER_BYTE if workers.world.address else 0.0
    return slowest_of(workers.together(request, seconds + on_wire_s))


def slowest_of(answers: Sequence[Fields]) -> Fields:
    """An exchange is over when its last rank is done."""
    by_round = zip(*(answer["rounds"] for answer in answers), strict=True)
    rounds = [list(map(max, zip(*ranks, strict=True))) for ranks in by_round]
    return {**answers[0], "rounds": rounds}


def _all_by_nvlink(bench: Bench) -> bool:
    before = bench.result.qualified.before
    paths = [state.paths for state in before.gpus.values()] if before else []
    return bool(paths) and all(
        own and all(path.startswith(("NV", "X")) for path in own.values()) for own in paths
    )


def despite_set_up(bench: Bench, op: str, measure: Callable[[], Fields]) -> Fields:
    """Where the machine's set-up stops NCCL, try again without what it lacks."""
    workers, met = bench.workers, bench.result.qualified.set_up
    slowing = next((each for each in workers.worked_around if each.slows_pcie), None)
    try:
        if not slowing or _all_by_nvlink(bench):
            return measure()
        slowest_rank(workers, op, _SMALLEST_MESSAGE_BYTES * workers.ranks, 0.01)
    except SetUpFailure as failure:
        met[failure.problem.code] = workers.work_around(failure)
        if met[failure.problem.code]:
            return despite_set_up(bench, op, measure)
        raise
    reason = f"{slowing.cause}, so the values were checked and not timed. {slowing.remedy}"
    raise Failure("skipped", reason)


def exchange(bench: Bench, name: str, op: str, size_bytes: int, seconds: float) -> Case:
    ranks = bench.workers.ranks
    if ranks < 2:
        raise NotApplicable("a collective needs two GPUs")
    size = size_bytes - size_bytes % (16 * ranks) or 16 * ranks
    case = blank_case(name, op, None, bytes=size, ranks=ranks)
    measure = partial(slowest_rank, bench.workers, op, size, seconds)
    return bench.measure(case, partial(despite_set_up, bench, op, measure))


def collective(bench: Bench, name: str, placements: Sequence[Placement]) -> list[Case]:
    return [exchange(bench, name, name, bench.scale.message_bytes, bench.scale.measure_s)]


def all_reduce_large(bench: Bench, name: str, placements: Sequence[Placement]) -> list[Case]:
    scale = bench.scale
    return [exchange(bench, name, "all_reduce", scale.large_message_bytes, 2 * scale.measure_s)]


def all_reduce_sweep(bench: Bench, name: str, placements: Sequence[Placement]) -> list[Case]:
    cases: list[Case] = []
    size = _SMALLEST_MESSAGE_BYTES
    while size <= bench.scale.message_bytes and not (cases and cases[-1].status != "ok"):
        cases.append(exchange(bench, name, "all_reduce", size, bench.scale.measure_s / 4))
        size *= _SWEEP_FACTOR
    return cases
