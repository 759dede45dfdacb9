"""Generation speed. A step reads every active weight and the KV cache, so bandwidth sets it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from jido import tables
from jido.analysis.comparison.compare import contended
from jido.analysis.comparison.ranking import Row
from jido.analysis.footprint import Usage, attended, engine_facts, read_bytes
from jido.analysis.shares import memory_gbs
from jido.harness.placement import Placement
from jido.recommend import estimates, paces, trials
from jido.recommend.evidence import cite
from jido.recommend.fitting import Fit
from jido.recommend.trials import ModelTrial
from jido.schema.device import Device
from jido.schema.machine import Cpu
from jido.schema.recommendation import Basis, Speed

_COPY_SHARE_OF_PEAK = 0.88
_COMPUTE_SHARE = {"llama.cpp": 0.15, "vllm": 0.5, "pytorch": 0.5}
_ALL_REDUCE_S = {True: 30e-6, False: 100e-6}
"""For a layer, with and without a direct link between the GPUs."""
_LEAST_SPREAD, _SPREAD_PER_DOUBLING = 1.15, 0.06
_FLOPS_PER_BYTE = 4
_UNFITTED_TYPE_SPREAD = 0.15
_DOUBTS = {
    "slow_build": ", with a build that lacks this CPU's vector instructions",
    "contended": ", while other processes ran",
}


@dataclass(frozen=True)
class DevicePace:
    """What is known of one device."""

    kind: str
    gbs: float | None
    gflops: float | None
    origin: str
    trials: Sequence[ModelTrial]
    cache_bytes: int = 0
    linked: bool = False
    fitted: Mapping[str, Any] | None = None
    """llama.cpp's `share`, `layer_us` and `spread` on this very device."""
    most_gbs: float | None = None
    """The memory's limit: a GPU's peak, or what was measured of a CPU's."""

    def facts(self, engine: str) -> Mapping[str, Any]:
        return (
            self.fitted
            if engine == "llama.cpp" and self.fitted
            else engine_facts(engine, self.kind)
        )


@dataclass(frozen=True)
class _Step:
    seconds: float
    spread: float
    basis: Basis
    reason: str
    rows: tuple[Row, ...] = ()


def _cpu_pace(cpu: Cpu, measured_gbs: float | None, found: Sequence[ModelTrial]) -> DevicePace:
    facts, cores = tables.load("inference")["cpu"], estimates.thread_count(cpu)[0]
    own = facts["classes"][paces.cpu_class(cpu)]
    usual_gbs = paces.memory_gbs(own, cores)
    if cores * (cpu.sockets or 1) > (cpu.physical_cores or cores) and (cpu.sockets or 1) > 1:
        usual_gbs *= facts["across_sockets"]
    if desktop := paces.is_desktop(cpu):
        known_gbs = measured_gbs and measured_gbs * facts["desktop_measured_share"]
        usual_gbs = known_gbs or min(usual_gbs, facts["desktop_gbs"])
    gbs = paces.decoding_gbs(own, cores, usual_gbs)
    if measured_gbs and not desktop:
        gbs = min(paces.with_measured(facts, own, gbs, measured_gbs), measured_gbs)
    origin = f"the {gbs:.0f} GB/s that such cores usually decode at"
    origin = f"a measured {measured_gbs:.0f} GB/s" if measured_gbs else origin
    cache = max((each.size_bytes for each in cpu.caches), default=0)
    # The fitted rate includes the arithmetic of one sequence, so only a batch may be bound by that.
    gflops = max(cores * facts["core_gflops"], _FLOPS_PER_BYTE * gbs)
    layer_us = 1e6 * paces.cpu_layer_s(facts, cores)
    fitted = {"share": 1.0, "layer_us": layer_us, "spread": facts["spread"]}
    return DevicePace("cpu", gbs, gflops, origin, found, cache, False, fitted, measured_gbs)


def _on_cuda(device: Device) -> Mapping[str, Any]:
    facts = tables.load("inference")["cuda"]
    own = facts["classes"].get(paces.gpu_class(device))
    return {**facts, **(own or {"spread": facts["unlisted_spread"]})}


def pace_of(place: Placement, cpu: Cpu, rows: Sequence[Row]) -> DevicePace:
    streams = (
        row.metric("bandwidth") for row in rows if row.ok and row.case.op in ("read", "copy")
    )
    measured, found = max(filter(None, streams), default=None), trials.read_trials(rows)
    if (device := place.device) is None:
        cores = estimates.thread_count(cpu)[0]
        ceilings = (x for row in rows for x in row.result.ceilings if x.threads >= cores)
        measured = measured or max(filter(None, map(memory_gbs, ceilings)), default=None)
        return _cpu_pace(cpu, measured, found)
    tiers = tables.load("inference")["apple"].get((device.name or "").removeprefix("Apple "), {})
    apple = [gbs for least, gbs in tiers.items() if (device.sm_count or 0) >= int(least)]
    gbs = device.peak_bandwidth_gbs or max(apple, default=None)
    origin = f"a peak of {gbs or 0:.0f} GB/s"
    if measured:
        gbs, origin = measured / _COPY_SHARE_OF_PEAK, f"a measured {measured:.0f} GB/s"
    tflops = (device.peak_tflops or {}).get("fp16")
    linked = bool(device.nvlink_active_links or tables.gpu(device.name).get("linked"))
    fitted = _on_cuda(device) if place.kind == "cuda" else None
    gflops = tflops and tflops * 1e3
    return DevicePace(place.kind, gbs, gflops, origin, found, 0, linked, fitted, gbs)


def _attention_flops(load: Usage) -> float:
    model = load.geometry
    each = 2 * model.heads * (model.head_size + model.value_size)
    return load.batch * attended(model, load.context) * each


def _modelled_s(load: Usage, pace: DevicePace, ranks: int = 1) -> float:
    """Without a bandwidth it is right only in proportion to another load's."""
    facts = pace.facts(load.engine)
    common, experts, cache = read_bytes(load)
    rate = (pace.gbs or 500) * 1e9 * facts["share"]
    # A GPU without a known peak has at least a slow one's 20 operations for a byte.
    gflops = pace.gflops or 20 * (pace.gbs or 500) / _COMPUTE_SHARE[load.engine]
    compute = gflops * 1e9 * (1 if pace.kind == "cpu" else _COMPUTE_SHARE[load.engine])
    model = load.geometry
    flops = 2 * max(model.active_parameters - model.lookup_parameters, 1) * load.batch
    work = max((common + experts) / rate, flops / compute)
    work += max(cache / rate, _attention_flops(load) / compute)
    # Choosing experts about doubles a layer's kernels.
    waits = facts["layer_us"] * 1e-6 * (2 if model.experts else 1)
    waits += _ALL_REDUCE_S[pace.linked] if ranks > 1 else 0.0
    return float(work / ranks + model.layers * waits)


def _along_context(
    trial: ModelTrial, load: Usage, pace: DevicePace
) -> tuple[float, tuple[Row, ...]] | None:
    """Two contexts, where their times clearly differ, tell the weights' cost from attention's."""
    series = [
        each
        for each in pace.trials
        if each.row.ok
        and each.row.result is trial.row.result
        and each.row.case.label == trial.row.case.label
        and each.is_of(trial.load)
        and each.load.batch == trial.load.batch
    ]
    short, long = (end(series, key=lambda each: each.load.context) for end in (min, max))
    low, high = (each.row.case.timing and each.row.case.timing.ci95_s for each in (short, long))
    work = _attention_flops(long.load) - _attention_flops(short.load)
    if not (low and high and low[1] < high[0] and work > 0):
        return None
    slope = (long.row.seconds - short.row.seconds) / work
    rest = short.row.seconds - slope * _attention_flops(short.load)
    if rest <= 0 or slope <= 0:
        return None
    empty, own = (_modelled_s(replace(each, context=0), pace) for each in (load, short.load))
    return rest * empty / own + slope * _attention_flops(load), (short.row, long.row)


def _doubts(trial: ModelTrial) -> str:
    return "".join(_DOUBTS.get(each.code, "") for each in trial.row.case.warnings)


def _usual_spread(load: Usage, pace: DevicePace) -> float:
    """The waits between layers depend on the host, and vary more than reading does."""
    facts = pace.facts(load.engine)
    if not isinstance(facts["spread"], list):
        return float(facts["spread"])
    reading, waiting = facts["spread"]
    share = min(load.geometry.layers * facts["layer_us"] * 1e-6 / _modelled_s(load, pace), 1)
    other_type = 0 if load.weights.name.startswith("Q4") else _UNFITTED_TYPE_SPREAD
    return float(reading + share * (waiting - reading) + other_type)


def _step(load: Usage, pace: DevicePace, ranks: int = 1) -> _Step | None:
    trial, of_ranks = trials.nearest(pace.trials, load), 0.2 if ranks > 1 else 0
    if trial is None:
        spread = _usual_spread(load, pace) + of_ranks
        # The paces are those of one sequence in a dense model.
        spread += (0.4 if load.geometry.experts else 0) + (0.2 if load.batch > 1 else 0)
        step = _Step(_modelled_s(load, pace, ranks), spread, "estimate", f"from {pace.origin}")
        return step if pace.gbs else None
    scaled = trial.row.seconds * _modelled_s(load, pace) / _modelled_s(trial.load, pace)
    time_s, rows = _along_context(trial, load, pace) or (scaled, (trial.row,))
    time_s *= _modelled_s(load, pace, ranks) / _modelled_s(load, pace)
    spread = _LEAST_SPREAD + _SPREAD_PER_DOUBLING * trials.remoteness(trial, load)
    reason = f"scaled from {trial.title}"
    if trial.load.weights.total < pace.cache_bytes < load.weights.total:
        spread, reason = spread + 0.5, reason + ", which fits in the CPU's cache"
    if pace.kind == "cpu" and trial.load.weights.name != load.weights.name:
        spread += 0.4  # Few cores are bound by unpacking the weights, which differs by type.
    reason += _doubts(trial)
    if contended(trial.row.case):
        spread += 0.5
    return _Step(time_s, spread + of_ranks, "predicted", reason, rows)


def _prompt_rate(trial: ModelTrial | None, load: Usage) -> float | None:
    """Prompts are bound by arithmetic, at a share of the peak that only a measurement tells."""
    rate = trial and trial.prompt and trial.prompt.metric("prompt_tokens_per_s")
    if not trial or not rate:
        return None

    def flops(each: Usage) -> float:
        model = each.geometry
        # Only the last token goes through the output layer.
        outer = model.lookup_parameters + model.vocabulary * model.width
        return 2 * max(model.active_parameters - outer, 1) + _attention_flops(each) / each.batch / 2

    return rate if trial.matches(load) else rate * flops(trial.load) / flops(load)


def _as_measured(trial: ModelTrial, load: Usage) -> Speed:
    interval = trial.row.case.timing.ci95_s if trial.row.case.timing else None
    return Speed(
        tokens_per_s=load.batch / trial.row.seconds,
        range=(load.batch / interval[1], load.batch / interval[0]) if interval else None,
        prompt_tokens_per_s=_prompt_rate(trial, load),
        basis="measured",
        reason=f"Measured on {trial.title}{_doubts(trial)}.",
        citations=cite(filter(None, [trial.row, trial.prompt])),
    )


def expect(load: Usage, fit: Fit, by_device: dict[str, DevicePace]) -> Speed | None:
    """GPUs that share out layers work in turn; those that share out tensors work at once."""
    ids = [pool.place.id for pool in fit.pools]
    ranks = len(ids) if load.engine == "vllm" else 1
    layers = dict(zip(ids, fit.layers or [1], strict=False))
    shares = {name: (1 - fit.host_share) * n / sum(layers.values()) for name, n in layers.items()}
    shares.update({"cpu": fit.host_share} if fit.host_share else {})
    alone = len(shares) == ranks == 1
    trial = trials.nearest(by_device[next(iter(shares))].trials, load) if alone else None
    if trial and trial.matches(load):
        return _as_measured(trial, load)
    found = [(share, _step(load, by_device[name], ranks)) for name, share in shares.items()]
    steps = [(share * step.seconds, step) for share, step in found if step]
    if len(steps) < len(found):
        return None
    total = sum(part for part, _ in steps)
    spread = math.prod(step.spread ** (part / total) for part, step in steps)
    reason = " and ".join(dict.fromkeys(step.reason for _, step in steps))
    return Speed(
        tokens_per_s=load.batch / total,
        range=(load.batch / total / spread, load.batch / total * spread),
        prompt_tokens_per_s=_prompt_rate(trial, load),
        basis="predicted" if all(step.basis == "predicted" for _, step in steps) else "estimate",
        reason=f"{reason[0].upper()}{reason[1:]}.",
        citations=cite(row for _, step in steps for row in step.rows),
    )
