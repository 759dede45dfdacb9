"""A node's steps through the runbook: their order, and what performs each and for how long."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import groupby
from typing import get_args

from jido.analysis.health.node_checks import POST_FLIGHT, PRE_FLIGHT
from jido.analysis.runbook import BY_NAME, Benchmark
from jido.harness.placement import Placement
from jido.qualify import compute, other_tools, shapes, storage, traffic, training
from jido.qualify.scale import Scale
from jido.schema.qualification import RunbookOptions, Section, Step
from jido.schema.result import Case
from jido.worker.runbook.sampling import ROUNDS

# Allowances for what is not measuring: drawing operands and checking answers, and an import.
# On an H100, a step of the runbook took 0.4 s more than it measured for, on average.
_CHECK_S = 0.6
_START_S = 12.0
_PINNING_S = _CHECK_S / (1 << 29)
"""For each byte of a buffer on the host."""


@dataclass(frozen=True)
class StepSize:
    """What the length of a step depends on."""

    benchmark: Benchmark
    own: Placement
    placements: list[Placement]
    scale: Scale

    @property
    def measure_s(self) -> float:
        return self.scale.measure_s + _CHECK_S

    @property
    def peers(self) -> int:
        return len(self.placements) - 1


@dataclass(frozen=True)
class Procedure:
    perform: Callable[..., list[Case]]
    """Takes the bench, the benchmark's name, its device or devices, and its arguments."""
    planned_s: Callable[[StepSize], float]
    """With any search or change of workers that it begins with."""


def _maximum_s(step: StepSize) -> float:
    own, scale, dtype = step.own, step.scale, step.benchmark.arguments["dtype"]
    native = own.native_dtypes if own.device else ["bf16", "fp32"]
    if native is not None and dtype not in native:
        return 0.0
    first = next(p for p in step.placements if shapes.model_of(p) == shapes.model_of(own))
    dtypes = (b.arguments["dtype"] for b in BY_NAME.values() if b.procedure == "maximum")
    alike = (each for each in dtypes if shapes.searches_alike(each, dtype))
    leads = dtype == next(each for each in alike if native is None or each in native)
    search_s = shapes.planned_s(scale, own, dtype, in_full=leads)
    return (search_s if own is first else 0.0) + scale.heat_s + step.measure_s


def _sustained_s(step: StepSize) -> float:
    return _CHECK_S + step.scale.heat_s + step.scale.preheat_s


def _soak_s(step: StepSize) -> float:
    return _CHECK_S + compute.SOAK_HEATS * step.scale.heat_s + step.scale.soak_s


def _host_copy_s(step: StepSize) -> float:
    return step.scale.measure_s + _PINNING_S * step.scale.transfer_bytes if step.own.device else 0.0


def _large_s(step: StepSize) -> float:
    """A quick check's ranks are running already, and have only to meet."""
    meeting_s = _START_S / 2 if step.benchmark.section == "quick" else 0.0
    return _collective_s(step) and _collective_s(step) + meeting_s


def _gradients_s(step: StepSize) -> float:
    """With new workers. A lone one took 4.7 s to start on an H100."""
    return _CHECK_S + 3 * training.STEP_S + (_START_S if step.peers else 5.0)


def _train_alone_s(step: StepSize) -> float:
    return _CHECK_S + step.scale.heat_s + (ROUNDS + 2) * training.STEP_S


def _train_together_s(step: StepSize) -> float:
    return _collective_s(step) and _train_alone_s(step) + _START_S / 2


def _storage_s(step: StepSize) -> float:
    return storage.PASSES_OF[step.benchmark.arguments["how"]] * step.scale.storage_s


def _peer_copy_s(step: StepSize) -> float:
    first = not step.benchmark.arguments["both"] and step.own is step.placements[0]
    return step.peers * 3 * traffic.PAIR_S + (_START_S if first and step.peers else 0.0)


def _collective_s(step: StepSize) -> float:
    return 1.5 * step.measure_s if step.peers or not step.own.device else 0.0


def _sweep_s(step: StepSize) -> float:
    return 3 * _collective_s(step) + 2 * _START_S if _collective_s(step) else 0.0


def _tool_s(tool: str, seconds: Callable[[int], float]) -> Callable[[StepSize], float]:
    """`seconds` takes the number of GPUs."""
    return lambda s: seconds(s.peers + 1) if s.own.device and other_tools.find(tool) else 0.0


PROCEDURES = {
    "sustained": Procedure(compute.sustained, _sustained_s),
    "soak": Procedure(compute.soak, _soak_s),
    "maximum": Procedure(compute.maximum, _maximum_s),
    "fixed": Procedure(compute.fixed, lambda s: s.scale.heat_s + s.measure_s),
    "stream": Procedure(traffic.stream, lambda s: s.measure_s),
    "copies": Procedure(traffic.copies, lambda s: s.measure_s),
    "memory_test": Procedure(traffic.memory_test, lambda s: _CHECK_S + s.scale.memory_test_s),
    "host_copy": Procedure(traffic.host_copy, _host_copy_s),
    "peer_copy": Procedure(traffic.peer_copy, _peer_copy_s),
    "collective": Procedure(traffic.collective, _collective_s),
    "all_reduce_sweep": Procedure(traffic.all_reduce_sweep, _sweep_s),
    "all_reduce_large": Procedure(traffic.all_reduce_large, _large_s),
    "gradients": Procedure(training.gradients, _gradients_s),
    "train_alone": Procedure(training.alone, _train_alone_s),
    "train_together": Procedure(training.together, _train_together_s),
    "storage": Procedure(storage.measure, _storage_s),
    "mamf_finder": Procedure(other_tools.mamf_finder, _tool_s("mamf-finder", lambda n: 45.0)),
    "nvbandwidth": Procedure(other_tools.nvbandwidth, _tool_s("nvbandwidth", lambda n: 6.0 * n)),
    "nccl_tests": Procedure(
        other_tools.nccl_tests, _tool_s("nccl-tests", lambda n: 25.0 if n > 1 else 0.0)
    ),
}


def listing() -> list[tuple[Section, str, str]]:
    """Section, name and description."""
    order = get_args(Section)
    measuring = sorted(BY_NAME.values(), key=lambda each: order.index(each.section))
    rows: list[tuple[Section, str, str]] = []
    rows += (("pre-flight", name, text) for name, (_, text) in PRE_FLIGHT.items())
    rows += ((each.section, each.name, each.description) for each in measuring)
    rows += (("post-flight", name, text) for name, (_, text) in POST_FLIGHT.items())
    return rows


def _is_planned(section: Section, options: RunbookOptions) -> bool:
    if section == "storage":
        return bool(options.storage)
    return options.quick == (section == "quick") and options.sections != ["storage"]


def plan_steps(devices: list[str], options: RunbookOptions) -> list[Step]:
    """A device takes all its own steps in a row, while it is hot."""
    steps = [Step(benchmark=name, section="pre-flight", devices=devices) for name in PRE_FLIGHT]
    planned = (each for each in BY_NAME.values() if _is_planned(each.section, options))
    for scope, group in groupby(planned, key=lambda each: each.scope):
        benchmarks = list(group)
        for own in [devices] if scope == "all" else [[device] for device in devices]:
            steps += (Step(benchmark=b.name, section=b.section, devices=own) for b in benchmarks)
    for step in steps[len(PRE_FLIGHT) :]:
        if options.sections and step.section not in options.sections:
            step.status, step.reason = "skipped", "its section was not asked for"
    return steps + [
        Step(benchmark=name, section="post-flight", devices=devices) for name in POST_FLIGHT
    ]


def is_waiting(step: Step) -> bool:
    return step.benchmark in BY_NAME and step.status == "missing" and step.began_s is None
