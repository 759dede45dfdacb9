"""Cases as CSV: one row each, numbers unrounded, and nothing that a spreadsheet would run."""

import csv
import io
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence

from jido.analysis import methods, shares
from jido.analysis.comparison.ranking import rank_run
from jido.analysis.filters import EVERYTHING, Filter
from jido.analysis.operator_kinds import kind_of
from jido.analysis.rates import parse_dims, problem_of
from jido.report import scorecard
from jido.report.units import plain
from jido.schema.comparison import Comparison, Named
from jido.schema.profile import ModelProfile, Operator
from jido.schema.result import Case, Result

Row = Mapping[str, object]

_NAMED = (*(name for name in Named.model_fields if name != "params"), "params", "model")
_OWN = (
    *("status", "reason", "compute_dtype", "emulated", "tflops", "peak_share_pct"),
    *("peak_memory_bytes", "power_w", "energy_j"),
)
_TIMING = ("median_s", "mean_s", "trimmed_mean_s", "p95_s", "p99_s", "method")
_CASE_COLUMNS = (
    *("machine", "fingerprint", "host_id", "run_id", "created_at", *_NAMED, *_OWN, "place"),
    *(*_TIMING, "median_low_s", "median_high_s"),
    *("speedup", "speedup_low", "speedup_high", "verdict", "baseline"),
    *("error_relative", "model_size_bytes", "warnings", "bound"),
)
_LAST_COLUMNS = (
    *("limit_share_pct", "call_median_s", "speedup_method", "sustained_s", "held_clock_mhz"),
    *("gpu_utilization_pct", "kernels"),
)
"""They follow all others, so that a sheet that reads columns by position keeps working."""
_MOST_PARAMETERS = 200
_COMPARED = ("time_a_s", "time_b_s", "ratio", "verdict", "note", "mean_ratio", "resolution", "why")
_COMPARISON_COLUMNS = (
    *(*_NAMED, "status_a", "status_b", "time_a_s", "time_b_s"),
    *("ratio", "ratio_low", "ratio_high", "verdict", "regression", "note"),
    *("mean_ratio", "resolution", "why"),
)
# Where the list separator is a semicolon, a spreadsheet starts a new cell after each one.
_FORMULA = re.compile(
    '(^|;)(?=[\\s"]*[-=+@\N{FULLWIDTH EQUALS SIGN}\N{FULLWIDTH PLUS SIGN}'
    "\N{FULLWIDTH HYPHEN-MINUS}\N{FULLWIDTH COMMERCIAL AT}])"
)


def of_results(results: Sequence[Result], only: Filter = EVERYTHING) -> str:
    return _written(*case_table([only.of(result) for result in results]))


def of_comparison(comparison: Comparison) -> str:
    return _written(*comparison_table(comparison))


def case_table(results: Sequence[Result]) -> tuple[list[str], list[Row]]:
    """After the fixed columns come one for each metric, and one for each dim and parameter."""
    rows = [row for result in results for row in _case_rows(result)]
    sizes = [_sizes(case) for result in results for case in result.results]
    columns = dict.fromkeys(
        [*_CASE_COLUMNS, *_LAST_COLUMNS, *(name for row in rows for name in row)]
    )
    last = (*_LAST_COLUMNS, "chosen") if "chosen" in columns else _LAST_COLUMNS
    renamed = [
        {f"param_{name}" if name in columns else name: value for name, value in each.items()}
        for each in sizes
    ]
    added = list(dict.fromkeys(name for each in renamed for name in each))[:_MOST_PARAMETERS]
    header = [*(name for name in columns if name not in last), *added, *last]
    return header, [{**row, **own} for row, own in zip(rows, renamed, strict=True)]


def operator_table(profile: ModelProfile) -> tuple[list[str], list[Row]]:
    own = [name for name in Operator.model_fields if name not in ("replays", "passes_s")]
    rows: list[Row] = [
        {
            **_fields(row, own),
            "kind": kind_of(row),
            "params": _params(row.params),
            "layers": " | ".join(row.layers),
        }
        for row in profile.operators
    ]
    return ["kind", *own], rows


def _params(params: Mapping[str, object]) -> str:
    return " ".join(f"{name}={value}" for name, value in params.items())


def _sizes(case: Case) -> Row:
    problem, numbers = problem_of(case), parse_dims(case.shape)
    names = problem.op.dims if problem else case.dims or ()
    dims = zip(names, numbers, strict=True) if len(names) == len(numbers) else ()
    return {**dict(dims), **{name: v for name, v in case.params.items() if name != "model"}}


def comparison_table(comparison: Comparison) -> tuple[list[str], list[Row]]:
    rows: list[Row] = [
        {
            **_named(case),
            **_fields(case, _COMPARED),
            **_ends("ratio_low", "ratio_high", case.ci95),
            **{"status_a": "ok", "status_b": "ok", "regression": case.verdict == "slower"},
        }
        for case in comparison.cases
    ]
    rows += [
        {
            **_named(case),
            **_fields(case, ("status_a", "status_b", "regression")),
            "note": case.reason,
        }
        for case in [*comparison.changed, *comparison.only_a, *comparison.only_b]
    ]
    return list(_COMPARISON_COLUMNS), rows


def _fields(record: object, names: Iterable[str]) -> Row:
    return {name: getattr(record, name) for name in names} if record else {}


def _ends(low: str, high: str, interval: tuple[float, float] | None) -> Row:
    return {low: interval[0], high: interval[1]} if interval else {}


def _named(case: Case | Named) -> Row:
    return {
        **_fields(case, Named.model_fields),
        "params": _params(case.params),
        "model": case.params.get("model"),
    }


def _case_rows(result: Result) -> Iterator[Row]:
    places = {id(each.row.case): each.place for task in rank_run(result) for each in task}
    sizes: dict[object, int] = {model.name: model.size_bytes for model in result.models}
    chosen = result.tuning and result.tuning.choice and result.tuning.choice.case_id
    shared = {
        "machine": scorecard.subject(result),
        **_fields(result.machine, ("fingerprint", "host_id")),
        "run_id": result.run_id,
        "created_at": result.created_at.isoformat(),
    }
    for case in result.results:
        yield {
            **shared,
            **_named(case),
            **_fields(case, _OWN),
            **(_figures(case) if case.status == "ok" else {"tflops": None}),
            "bound": case.bound,
            "place": places[id(case)],
            "error_relative": case.error and case.error.relative,
            **_fields(case.quality, ("cosine", "top1_agreement", "perplexity", "kl_divergence")),
            **({} if case.count is None else {"count": case.count}),
            "model_size_bytes": sizes.get(case.params.get("model")),
            "warnings": " ".join(warning.code for warning in case.warnings),
            "limit_share_pct": shares.of_binding_limit(case, result.machine),
            **({"chosen": case.case_id == chosen} if result.tuning else {}),
        }


def _figures(case: Case) -> Row:
    call = methods.call_timing(case)
    row = {
        **_fields(case, ("sustained_s", "held_clock_mhz", "gpu_utilization_pct")),
        "call_median_s": call and call.median_s,
        "kernels": " | ".join(case.kernels) or None,
        **_fields(case.timing, _TIMING),
        **_ends("median_low_s", "median_high_s", case.timing.ci95_s if case.timing else None),
        **_fields(case.speedup, ("verdict", "baseline")),
        **{f"{each.name} ({each.unit})": each.value for each in case.metrics},
    }
    if case.speedup:
        row.update(speedup=case.speedup.ratio, speedup_method=case.speedup.method)
        row.update(_ends("speedup_low", "speedup_high", case.speedup.ci95))
    return row


def _inert(value: object) -> object:
    if isinstance(value, bool):
        return str(value).lower()
    return _FORMULA.sub(r"\1'", plain(value)) if isinstance(value, str) else value


def _written(columns: Sequence[str], rows: Iterable[Row]) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(map(_inert, columns))
    writer.writerows([_inert(row.get(name)) for name in columns] for row in rows)
    return text.getvalue()
