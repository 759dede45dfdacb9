"""A case's rates, from its time and the work that it declares, and whether they can be real."""

import math
import re

from jido.analysis import cpu_limits, gpu_limits
from jido.dtypes import DTYPES
from jido.ops import DEFAULT_OPERATIONS, OPERATIONS, Operation, Problem
from jido.schema.device import Device
from jido.schema.machine import Cpu, Machine
from jido.schema.result import Case, Metric, Result, Work

_SHAPE = re.compile(r"[1-9][0-9]{0,9}(x[1-9][0-9]{0,9})*")
_SHARED = ("all_gather", "reduce_scatter", "all_to_all")


def bus_factor(collective: str, ranks: int) -> float:
    """Turns a collective's rate into that of the links, so that rank counts compare."""
    share = (ranks - 1) / ranks
    return 2 * share if collective == "all_reduce" else share if collective in _SHARED else 1.0


def parse_dims(shape: str | None) -> tuple[int, ...]:
    return tuple(map(int, shape.split("x"))) if shape and _SHAPE.fullmatch(shape) else ()


def operation_of(case: Case) -> Operation | None:
    """None for one that is not built in."""
    # Where a file does not say, it is from when no user's operation could have a default's name.
    built_in = case.op in DEFAULT_OPERATIONS if case.built_in is None else case.built_in
    return OPERATIONS.get(case.op) if built_in else None


def operation_key(case: Case) -> tuple[str, int, bool]:
    """Equal for the cases of one operation. A user's never equals the built-in one of its name."""
    return case.op, case.op_version, operation_of(case) is None


def problem_of(case: Case) -> Problem | None:
    """None for an operation that is not built in."""
    op, shape = operation_of(case), parse_dims(case.shape)
    if op is None or len(shape) != len(op.dims):
        return None
    params = {name: value for name, value in case.params.items() if name in op.params}
    known = {name: v for name, v in params.items() if isinstance(v, int) and 0 <= v < 1 << 31}
    if any(known.get(name) == 0 for name in ("stride", "groups", "dilation")):
        return None
    problem = Problem(op, shape, case.dtype or "fp32", known, case.params.get("backward") is True)
    return None if problem.flops < 0 else problem


def has_own_operation(case: Case, result: Result) -> bool:
    return bool(result.settings.op) and case.is_kernel and operation_of(case) is None


def work_in(problem: Problem) -> Work:
    saving = min(problem.op.max_saving, 1e30)  # A file cannot hold infinity.
    return Work(flops=problem.flops, bytes_moved=round(problem.bytes_moved), max_saving=saving)


def work_of(case: Case) -> Work | None:
    """That of jido's own operation, or else what the case declares."""
    problem = None if case.work else problem_of(case)
    return work_in(problem) if problem and problem.dtype in DTYPES else case.work


def tflops_of(case: Case, seconds: float) -> float | None:
    work = case.work or problem_of(case)
    return work.flops / seconds / 1e12 if work and work.flops else None


def bandwidths_of(case: Case, seconds: float) -> list[Metric]:
    """For a copy, `bytes` counts all that is read and written; for a transfer, all that arrives."""
    moved, ranks = case.params.get("bytes"), case.params.get("ranks")
    if not isinstance(moved, int) or not 0 < moved < 1 << 60:
        return []
    gbs = moved / seconds / 1e9
    rates = {"bandwidth": gbs}
    if isinstance(ranks, int) and ranks > 0:
        rates = {"algbw": gbs, "busbw": gbs * bus_factor(case.op, ranks)}
    return [Metric(name=n, value=v, unit="GB/s", higher_is_better=True) for n, v in rates.items()]


def model_rates_of(case: Case, seconds: float) -> list[Metric]:
    """`seconds` is for the whole prompt, for one step of generation, or for one inference."""

    def rate(name: str, unit: str, *counts: str) -> Metric:
        sizes = [size for key in counts if isinstance(size := case.params.get(key), int)]
        amount = math.prod(min(max(size, 0), 1 << 40) for size in sizes)
        return Metric(name=name, value=amount / seconds, unit=unit, higher_is_better=True)

    if case.op == "prompt":
        first = Metric(name="time_to_first_token", value=seconds, unit="s", higher_is_better=False)
        per_s = rate("prompt_tokens_per_s", "tokens/s", "batch", "prompt_tokens")
        return [first, per_s] if "prompt_tokens" in case.params else [first]
    if case.op == "generate":
        return [rate("generation_tokens_per_s", "tokens/s", "batch")]
    if case.op == "train":
        samples = [rate("samples_per_s", "samples/s", "batch")] * ("batch" in case.params)
        tokens = [rate("tokens_per_s", "tokens/s", "batch", "sequence_length")]
        return [*samples, *tokens * ("sequence_length" in case.params), rate("steps_per_s", "1/s")]
    if case.op != "infer":
        return []
    if case.params.keys() & {"streams", "padding"} and case.timing:
        seconds = case.timing.mean_s  # What a server gets includes its slow calls.
    calls = rate("inferences_per_s", "1/s", "streams")
    if not case.samples_per_call:
        return [calls]
    value = calls.value * min(max(case.samples_per_call, 0), 1 << 40)
    return [
        calls,
        Metric(name="samples_per_s", value=value, unit="samples/s", higher_is_better=True),
    ]


def metrics_of(case: Case, seconds: float) -> list[Metric]:
    """Those of any kind of case."""
    if case.is_kernel and (work := work_of(case)):
        gbs = work.bytes_moved / seconds / 1e9
        return [Metric(name="operand_bandwidth", value=gbs, unit="GB/s", higher_is_better=True)]
    of_model = "model" in case.params or case.op == "train"
    return model_rates_of(case, seconds) if of_model else bandwidths_of(case, seconds)


def throughput(case: Case) -> float | None:
    """Samples or generated tokens a second. A model without a batch has one sample in a call."""
    rates = {each.name: each.value for each in case.metrics}
    names = ("samples_per_s", "inferences_per_s", "generation_tokens_per_s", "steps_per_s")
    return next(filter(None, map(rates.get, names)), None)


def headline(case: Case) -> tuple[float, str] | None:
    """The one figure that a case is judged by, and its unit."""
    if case.status != "ok":
        return None
    if case.tflops:
        return case.tflops, "TFLOPS"
    named = (
        each for each in case.metrics if each.name in ("bandwidth", "busbw") and each.value > 0
    )
    return next(((each.value, each.unit) for each in named), None)


def ceiling_tflops(device: Device | None, cpu: Cpu, dtype: str) -> float:
    """The CPU's, where there is no device."""
    if device:
        return gpu_limits.ceiling_tflops(device, dtype)
    return cpu_limits.ceiling_tflops(cpu, dtype)


def beyond_hardware(case: Case, machine: Machine, problem: Problem | None = None) -> str | None:
    """`problem` is needed for an operation that is not built in."""
    figure = headline(case)
    if figure is None:
        return None
    (value, unit), dtype = figure, case.dtype or "fp32"
    # A collective has no one device, and cannot outrun the memory of any.
    own = (each for each in machine.devices if case.device in (each.id, None))
    device = max(own, key=lambda each: each.peak_bandwidth_gbs or 0, default=None)
    if unit != "TFLOPS":
        ceiling = gpu_limits.ceiling_gbs(device)
    else:
        op = problem.op if problem else operation_of(case)
        ceiling = ceiling_tflops(device, machine.cpu, dtype) * (op.max_saving if op else 1.0)
    if value <= ceiling:
        return None
    return (
        f"{value:.4g} {unit} is beyond this {'device' if device else 'CPU'} (at most {ceiling:.4g})"
    )
