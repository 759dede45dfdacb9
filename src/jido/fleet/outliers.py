"""Find the devices and links that fall short of their fleet, by a baseline they cannot move."""

import math
import re
import warnings
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist, median, median_high

import numpy as np

from jido.analysis.rates import headline
from jido.dtypes import Array
from jido.fleet.digest import Digest, MetricKey
from jido.schema.fleet import LINK_CAUSE, Between, Gap, Outlier
from jido.schema.result import Case

FEW_NODES = 4

_FALSE_ALARMS = 0.01
"""The chance of any, in a fleet with normal noise."""
_MAD_TO_SIGMA = 1.4826
# The least gaps that matter; and those that count where there are too few nodes to show a spread.
_SECTION_GAPS, _METRIC_GAPS = (0.05, 0.12), (0.10, 0.25)
_LEAST_POOLED = 3
_SLOW_LINK = 0.2


@dataclass(frozen=True)
class SlowDevice:
    node: int
    device: str | None
    section: str
    gap: float
    metric: MetricKey | None = None
    """None: the median over its whole section."""
    value: float | None = None
    baseline: float | None = None


@dataclass(frozen=True)
class Baseline:
    value: float
    shares: list[float | None]
    """By node, its weakest device's figure over the value."""


def _centre(logs: Array) -> Array:
    """Of two middle values the higher, so that the slower of two nodes is not half the baseline."""
    centre: Array = np.nanquantile(logs, 0.5, axis=0, method="higher")
    return centre


def _short(gaps: Array, nodes: Array, tests: int, least: tuple[float, float]) -> Array:
    """Which of these gaps, in logarithms, lie beyond their column's own scatter."""
    spread = _MAD_TO_SIGMA * np.nanmedian(np.abs(gaps), axis=0)
    sigmas = NormalDist().inv_cdf(1 - _FALSE_ALARMS / max(tests, 1))
    # A spread from few values is itself uncertain.
    scatter = sigmas * spread * (1 + 6 / np.maximum(np.isfinite(gaps).sum(axis=0), 1))
    matters, plain = (-math.log1p(-share) for share in least)
    short: Array = gaps < -np.where(nodes < FEW_NODES, plain, np.maximum(scatter, matters))
    return short & (nodes > 1)


def find(digests: Sequence[Digest]) -> tuple[dict[MetricKey, Baseline], list[SlowDevice]]:
    """The baselines and the shortfalls. A node's CPU is not held against its GPUs."""
    kinds: dict[str, list[tuple[int, str | None]]] = defaultdict(list)
    for number, each in enumerate(digests):
        for device in each.values:
            kinds[each.models.get(device, "")].append((number, device))
    baselines: dict[MetricKey, Baseline] = {}
    found: list[SlowDevice] = []
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)  # A device may lack a whole section.
        for model, units in kinds.items():
            own, slow = _among(digests, units)
            found += slow
            where = f" on {model}" if model and len(kinds.keys() - {""}) > 1 else ""
            for metric, value in own.items():
                shares = _shares(digests, units, metric, value)
                baselines[metric._replace(name=metric.name + where)] = Baseline(value, shares)
    return baselines, found


def _shares(
    digests: Sequence[Digest],
    units: Sequence[tuple[int, str | None]],
    metric: MetricKey,
    baseline: float,
) -> list[float | None]:
    least: dict[int, float] = {}
    for node, device in units:
        if (value := digests[node].values[device].get(metric)) is not None:
            least[node] = min(value, least.get(node, value))
    return [round(least[n] / baseline, 4) if n in least else None for n in range(len(digests))]


def _among(
    digests: Sequence[Digest], units: Sequence[tuple[int, str | None]]
) -> tuple[dict[MetricKey, float], list[SlowDevice]]:
    rows = [digests[node].values[device] for node, device in units]
    metrics = list(dict.fromkeys(metric for row in rows for metric in row))
    values = np.array([[row.get(metric, np.nan) for metric in metrics] for row in rows])
    owners, logs = np.array([node for node, _ in units]), np.log(values)
    nodes = np.array([len(set(owners[known])) for known in np.isfinite(logs).T])
    centre = _centre(logs)
    gaps = logs - centre
    baselines, found = dict(zip(metrics, map(float, np.exp(centre)), strict=True)), []
    for section in dict.fromkeys(metric.section for metric in metrics):
        columns = [n for n, metric in enumerate(metrics) if metric.section == section]
        pooled = np.nanmedian(gaps[:, columns], axis=1, keepdims=True)
        pooled[np.isfinite(gaps[:, columns]).sum(axis=1) < _LEAST_POOLED] = np.nan
        pooled -= _centre(pooled)
        for row in np.flatnonzero(_short(pooled, nodes[columns].max(), gaps.size, _SECTION_GAPS)):
            found.append(SlowDevice(*units[int(row)], section, 1 - math.exp(pooled[row, 0])))
    for row, column in np.argwhere(_short(gaps, nodes, gaps.size, _METRIC_GAPS)):
        metric, gap = metrics[column], 1 - math.exp(gaps[row, column])
        figures = rows[row][metric], baselines[metric]
        found.append(SlowDevice(*units[int(row)], metric.section, gap, metric, *figures))
    return baselines, found


def judge_between(names: Sequence[str], cases: Sequence[Case]) -> Between:
    """A node with a slow link is slow with every partner. Its partners are fast with others."""
    found, tried = Between(nodes=list(names)), defaultdict(list)
    by_place = {str(place): name for place, name in enumerate(names)}
    for case in cases:
        figure, benchmark = headline(case), str(case.params.get("benchmark"))
        ends = [
            name for end in ("first", "second") if (name := by_place.get(str(case.params.get(end))))
        ]
        for name in ends:
            tried[name].append(figure[0] if figure else 0.0)
        if figure and not ends:
            found.busbw_gbs[benchmark] = max(figure[0], found.busbw_gbs.get(benchmark, 0))
        if case.status != "ok":
            reason = re.sub(r"^node (\d+)", lambda m: by_place.get(m[1], m[0]), case.reason or "")
            found.faults.append(f"{' with '.join(ends) or benchmark}: {reason}")
    found.best_pair_gbs = {name: max(own) for name, own in tried.items() if any(own)}
    if len(tried) < 3 or not found.best_pair_gbs:
        return found
    usual = median_high(found.best_pair_gbs.values())
    spread = _MAD_TO_SIGMA * median(abs(each - usual) for each in found.best_pair_gbs.values())
    for name, own in tried.items():
        if not any(own):
            found.outliers.append(
                Outlier(node=name, faults=["It failed with every partner."], cause=LINK_CAUSE)
            )
        elif len(own) > 1 and usual - max(own) > max(_SLOW_LINK * usual, 4 * spread):
            gap = Gap(
                metric="all-reduce with any partner",
                gap_pct=round(100 - 100 * max(own) / usual, 1),
                value=max(own),
                baseline=usual,
                unit="GB/s",
            )
            found.outliers.append(Outlier(node=name, gaps=[gap], cause=LINK_CAUSE))
    return found
