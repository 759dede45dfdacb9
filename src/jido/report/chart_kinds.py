"""The charts that `jido report --chart` offers."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from jido.report import charts, rooflines
from jido.report.chart import Chart
from jido.report.documents.load import latency_charts
from jido.schema.result import Case, Result


@dataclass(frozen=True)
class Kind:
    make: Callable[[Result, Sequence[Case]], Iterable[Chart]]
    """From the chosen cases, and all those that a ceiling may come from."""
    most: int
    needs: str


KINDS = {
    "bars": Kind(lambda result, _: charts.bars(result), 60, "a timed case"),
    "sweep": Kind(lambda result, _: charts.sweep_curves(result), 12, "a run with --sweep"),
    "distribution": Kind(lambda result, _: charts.distributions(result), 8, "a case with samples"),
    "roofline": Kind(rooflines.of_result, 8, "a timed case of a built-in operation"),
    "size": Kind(lambda result, _: charts.speed_against_size(result), 4, "two GGUF models"),
    "trade-off": Kind(lambda result, _: charts.trade_off(result), 1, "a result of jido tune"),
    "latency": Kind(lambda result, _: latency_charts(result), 2, "two levels of jido load"),
    "thermal": Kind(
        lambda result, _: (
            charts.traces(result.qualification, result.machine.devices)
            if result.qualification
            else ()
        ),
        3,
        "a qualification of NVIDIA GPUs",
    ),
}
