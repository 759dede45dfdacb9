"""Each fault that the manual says `jido qualify` finds, and how to plant it."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace

from jido.harness.process import Failure
from jido.qualify.bench import Bench, blank_case
from jido.qualify.job import make_job
from jido.wire import Message
from tests.support.standin_node import sampled

SICK = 1
SHM_ERROR = "NCCL: Error while creating shared memory segment /dev/shm/nccl-Ab3dEf (size 9637888)"


@dataclass(frozen=True)
class Fault:
    name: str
    plant: Callable
    code: str
    """Of the finding that shows it."""
    outcome: str = "warn"
    """The least that counts as found."""
    cause: str | None = None
    device: str | None = f"cuda:{SICK}"
    arguments: tuple[str, ...] = ()

    def is_found(self, result):
        return any(
            (each.code, each.device) == (self.code, self.device)
            and each.outcome in (self.outcome, "fail")
            and self.cause in (None, each.cause)
            for each in result.qualification.health.findings
        )


def is_soak(request):
    """It heats for longer than the preheat does. So does a quick check's load."""
    return request.kind == "load" and request.fields["heat_s"] > 1


def is_kernel(request):
    return "problem" in request.fields or request.kind == "train"


def is_gradients(request):
    return request.kind == "gradients"


def is_stream(request):
    return request.kind == "stream"


def is_collective(request):
    return request.kind == "collective"


def is_host_copy(request):
    return request.kind == "transfer" and "cpu" in request.fields["routes"][0]


def planted(speed=1.0, where=is_kernel, gpu=SICK, before=None, in_soak=None, facts=None):
    """`speed` is a factor or a `Failure`. `before` and `in_soak` are notes for the driver."""

    def plant(node):
        def speed_of(own, request):
            if is_soak(request) and own == SICK:
                for what, value in (in_soak or {}).items():
                    node.note(what, SICK, value)
                sampled()
            if gpu not in (own, None) or not where(request):
                return 1.0
            if isinstance(speed, Failure):
                raise speed
            if before and request.kind != "try_shape":
                time.sleep(0.25)  # So that the telemetry sees the step.
            return speed

        for what, value in (before or {}).items():
            node.note(what, SICK, value)
        node.speed = speed_of
        node.clock = lambda own, request: (
            speed if before and own == SICK and where(request) else 1.0
        )
        node.facts = lambda own, request: facts if facts and own == gpu and where(request) else {}

    return plant


HEALTHY = planted()


def shared_memory_of_64_mb(node):
    def speed(gpu, request):
        if is_collective(request) and "NCCL_SHM_DISABLE" not in node.variables:
            raise Failure("crashed", SHM_ERROR) if gpu == SICK else Failure("timeout", "no answer")
        return healthy(gpu, request)

    HEALTHY(node)
    healthy, node.speed = node.speed, speed
    usage = SimpleNamespace(free=64 << 20)
    node.monkeypatch.setattr("jido.hardware.node_health.disk_usage", lambda path: usage)


def is_slow_pair(request):
    return request.fields.get("routes") == [(f"cuda:{SICK}", "cuda:3")]


FAULTS = (
    Fault("One GPU computes 25% slower", planted(0.75), "slow", "fail"),
    Fault("One GPU computes 15% slower", planted(0.85), "slow"),
    Fault("One GPU computes 12% slower", planted(0.88), "slow"),
    Fault("All GPUs compute 30% slower", planted(0.7, gpu=None), "slow", "fail"),
    Fault("All GPUs compute 15% slower", planted(0.85, gpu=None), "slow"),
    Fault("One GPU's memory is 15% slower", planted(0.85, is_stream), "slow"),
    Fault(
        "Heat holds one GPU at 75%", planted(0.75, before={"reasons": 0x28}), "slow", cause="heat"
    ),
    Fault(
        "The power brake holds one at 50%",
        planted(0.5, before={"reasons": 0x88}),
        "slow",
        "fail",
        "hardware_slowdown",
    ),
    Fault(
        "A power cap of 400 W holds one at 70%",
        planted(0.7, before={"limit_w": 400}),
        "slow",
        cause="power_cap",
    ),
    Fault(
        "A locked clock holds one at 60%",
        planted(0.6, before={"reasons": 0x2}),
        "slow",
        "fail",
        "clock_setting",
    ),
    Fault(
        "Another tenant takes half of one",
        planted(0.5, before={"tenant": 4242}),
        "slow",
        "fail",
        "other_tenant",
    ),
    Fault("One GPU loses 20% during the soak", planted([1, 0.9, 0.8], is_soak), "decay"),
    Fault("All lose 15% when loaded together", planted(0.85, is_soak, None), "shared_limit"),
    Fault(
        "A PCIe link has 8 lanes of 16",
        planted(0.5, is_host_copy, before={"width": 8}),
        "narrow_link",
    ),
    Fault(
        "A PCIe link stays a generation low",
        planted(0.5, is_host_copy, before={"generation": 3}),
        "slow_link",
        "fail",
    ),
    Fault("One pair of GPUs copies at half speed", planted(0.5, is_slow_pair), "slow"),
    Fault(
        "An NVLink is down",
        planted(where=is_collective, before={"dead_link": 1}),
        "dead_link",
        "fail",
    ),
    Fault("An NVLink goes down in the run", planted(in_soak={"dead_link": 1}), "dead_link", "fail"),
    Fault(
        "Collectives run at half speed", planted(0.5, is_collective), "slow", "fail", device=None
    ),
    Fault(
        "A rank hangs",
        planted(Failure("timeout", "no answer"), is_collective),
        "test_failed",
        "fail",
        device=None,
    ),
    Fault("A GPU falls off the bus", planted(in_soak={"lost": 1}), "gpu_lost", "fail"),
    Fault(
        "A GPU is missing",
        HEALTHY,
        "not_as_expected",
        "fail",
        device=None,
        arguments=("--expect=5xH100",),
    ),
    Fault("An uncorrected ECC error", planted(in_soak={"ecc": 1}), "new_ecc_errors", "fail"),
    Fault("A row remap fails", planted(in_soak={"remap_failed": 1}), "remap_failed", "fail"),
    Fault("A fatal Xid", planted(in_soak={"xid": 48}), "xid", "fail"),
    Fault(
        "A product of the load is wrong",
        planted(where=is_soak, facts={"mismatched": 1}),
        "wrong_answers",
        "fail",
    ),
    Fault(
        "A word of memory is wrong",
        planted(where=lambda request: request.kind == "test_memory", facts={"mismatched": 1}),
        "wrong_answers",
        "fail",
    ),
    Fault(
        "One GPU's gradients are wrong, in the same way each time",
        planted(where=is_gradients, facts={"digests": ["wrong"] * 2}),
        "wrong_answers",
        "fail",
    ),
    Fault("/dev/shm is too small for NCCL", shared_memory_of_64_mb, "set_up", device=None),
)

# For real workers on the CPU: a sitecustomize.py that makes PyTorch err as bad hardware would.
_BAD_PRODUCT = """
import itertools, torch
calls, mm = itertools.count(), torch.mm
def bad_mm(a, b, out):
    call, kept = next(calls), out[64:96, 32:64].clone()
    mm(a, b, out=out)
    bits = out.view(torch.int16 if out.element_size() == 2 else torch.int32)
    {}
    return out
torch.mm = bad_mm
"""
_STUCK_BIT = """
import torch
xor, first = torch.bitwise_xor, []
def bad_xor(pattern, key, out):
    xor(pattern, key, out=out)
    first.append(out)
    {}
torch.bitwise_xor = bad_xor
"""
_REQUESTS = {
    "load": {"problem": ["matmul", [256, 256, 256], "bf16", {}], "seconds": 0.5, "windows": 6},
    "test_memory": {"size_bytes": 1 << 20, "seconds": 0},
}
CORRUPTIONS = {
    "The last bit of one value flips, in one product of the soak": (
        _BAD_PRODUCT.format("if call == 13: bits[5, 7] ^= 1"),
        "load",
    ),
    "The last bit flips across a tile, in every product": (
        _BAD_PRODUCT.format("bits[64:96, 32:64] ^= 1"),
        "load",
    ),
    "A tile is not written, in one product": (
        _BAD_PRODUCT.format("if call == 13: out[64:96, 32:64] = kept"),
        "load",
    ),
    "One bit of memory is stuck at 1": (
        _STUCK_BIT.format("if out is first[0]: out[99] |= 1 << 40"),
        "test_memory",
    ),
    "Two addresses reach one cell of memory": (
        _STUCK_BIT.format("first[0][99] = out[99]"),
        "test_memory",
    ),
}


def corrupted_case(name, folder, monkeypatch, device="cpu"):
    code, kind = CORRUPTIONS[name]
    job = make_job({"device": device})
    (folder / "sitecustomize.py").write_text(code)
    monkeypatch.setenv("PYTHONPATH", str(folder))
    with job.workers() as workers:
        bench, request = Bench(workers, job.scale, job.result), Message(kind, _REQUESTS[kind])
        return bench.on(job.placements[0], blank_case(kind, kind, device), request)[0]
