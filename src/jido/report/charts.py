"""The charts of one result."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from jido.analysis import methods, stats
from jido.analysis.comparison.compare import has_samples
from jido.analysis.comparison.ranking import Place, rank_run
from jido.analysis.grouping import grouped
from jido.analysis.sweeps import Sweep, sweeps
from jido.hardware.telemetry import HARDWARE_SLOWDOWN, THERMAL_SLOWDOWN
from jido.report import scorecard, units, view
from jido.report.chart import MAX_SERIES, Axis, Bar, Bars, Histogram, Plot, Point, Series
from jido.schema.device import Device
from jido.schema.qualification import Qualification
from jido.schema.result import Case, Result
from jido.schema.tuning import Candidate
from jido.wording import some

_MAX_ROWS = 24
# Over this ratio of rates, the slow series of a plain axis would lie on zero.
_WIDE_RANGE = 10
_TRACE_BUCKETS = 200
_TRACED = {
    "temperature_c": ("Temperature", "°C"),
    "power_w": ("Power", "W"),
    "clock_mhz": ("Clock", "MHz"),
}


def hues(names: Iterable[str]) -> dict[str, int]:
    """So that a backend keeps its colour from chart to chart."""
    return {name: hue for hue, name in enumerate(dict.fromkeys(names))}


def rate_point(x: float, case: Case) -> Point:
    """The rate comes from the median, so its interval is the median's, inverted."""
    found, timing = view.rate(case), case.timing
    if not (found and timing and timing.ci95_s):
        return Point(x, found[0] if found else None)
    work = found[0] * timing.median_s
    return Point(x, found[0], (work / timing.ci95_s[1], work / timing.ci95_s[0]))


def curves(
    title: str, x: Axis, points: Sequence[tuple[float, Case]], hue: Mapping[str, int]
) -> Plot | None:
    """A curve for each implementation. Its emulated points make a curve of their own."""
    rated = [(case, found[1]) for _, case in points if (found := view.rate(case))]
    if not rated:
        return None
    unit, by_label = rated[0][1], grouped(points, lambda point: point[1].label)

    def point(at: float, case: Case, emulated: bool) -> Point:
        alike = case.emulated == emulated and (view.rate(case) or (0, ""))[1] == unit
        return rate_point(at, case) if alike else Point(at, None)

    series = [
        Series(
            name, [point(*each, emulated) for each in by_label[name]], hue[name], "curve", emulated
        )
        for name, emulated in dict.fromkeys((case.label, case.emulated) for case, _ in rated)
    ]
    flops = units.flops_unit([case.tflops for case, _ in rated if case.tflops])
    caption = view.mixed_methods(case for case, _ in rated)
    return _capped(in_unit(Plot(title, x, _rate_axis(unit, series), series, caption), flops))


def _rate_axis(unit: str, series: Sequence[Series]) -> Axis:
    rates = [point.y for each in series for point in each.points if point.y]
    is_wide = bool(rates) and max(rates) > _WIDE_RANGE * min(rates)
    return Axis(unit, log=is_wide, from_zero=True)


def in_unit(plot: Plot, flops: str) -> Plot:
    factor, unit = units.converted(1.0, plot.y.label, flops)

    def scaled(point: Point) -> Point:
        ends = point.interval and (point.interval[0] * factor, point.interval[1] * factor)
        return point._replace(y=point.y and point.y * factor, interval=ends)

    series = [replace(each, points=list(map(scaled, each.points))) for each in plot.series]
    return replace(plot, y=replace(plot.y, label=unit), series=series)


def _capped(plot: Plot) -> Plot:
    if len(plot.series) <= MAX_SERIES:
        return plot
    caption = f"{plot.caption} The first {MAX_SERIES} of {len(plot.series):,} series.".strip()
    return replace(plot, series=plot.series[:MAX_SERIES], caption=caption)


def bars(result: Result) -> Iterator[Bars]:
    hue = hues(case.label for case in result.results)
    if result.qualification:
        yield from _device_bars(result)
        return
    threads_vary = len({case.threads for case in result.results}) > 1
    for task in rank_run(result):
        cases, first = [each.row.case for each in task], task[0].row.case
        if any(map(view.rate, cases)):
            title = units.words(view.title(first, threads_vary), first.dtype)
            drawn = [
                _bar(case.label, case, each.place, hue[case.label], cases)
                for case, each in zip(cases, task, strict=True)
            ]
            yield Bars(title + view.on(first.device), drawn, _cautions(cases))


def _device_bars(result: Result) -> Iterator[Bars]:
    """A qualification has one backend, so its bars are by device."""
    own = (case for case in result.results if "peer" not in case.params and case.device)
    groups = grouped(own, lambda case: str(case.params.get("benchmark") or view.title(case)))
    for name, cases in groups.items():
        if any(map(view.rate, cases)):
            drawn = [_bar(case.device or "", case, None, 0, cases) for case in cases]
            yield Bars(name, drawn, _cautions(cases))


def _cautions(cases: Sequence[Case]) -> str:
    warned = defaultdict(list)
    for case in cases:
        for code in view.doubts(case):
            warned[code].append(case.label)
    said = "; ".join(f"{code}: {some(labels, 6)}" for code, labels in warned.items())
    return units.words(view.mixed_methods(cases), said)


def _bar(name: str, case: Case, place: Place | None, hue: int, peers: Sequence[Case]) -> Bar:
    found = view.rate(case)
    if not found:
        return Bar(name, None, "not timed" if case.status == "ok" else case.status, hue)
    timing = case.timing
    margin = f"±{units.margin(timing.median_s, timing.ci95_s)}" if timing and timing.ci95_s else ""
    rate = view.rate_text(case, view.flops_unit(peers), peers)
    text = units.words(rate, margin, "" if place == "slower" else place)
    return Bar(view.starred(name, case.emulated), found[0], text, hue)


def distributions(result: Result) -> Iterator[Histogram]:
    for case in result.results:
        if has_samples(case) and (timing := case.timing):
            samples, kept = stats.kept_samples(timing.rounds), len(stats.kept(timing.rounds))
            p95_s, _ = view.tails(timing)
            marks = {"median": timing.median_s, "p95": p95_s, "slowest": max(samples)}
            caption = f"{units.count(len(samples), 'sample')} in {units.count(kept, 'round')}: "
            caption += ", ".join(f"{name} {units.duration(s)}" for name, s in marks.items() if s)
            caption += "."
            if case.device not in ("cpu", None):
                caption += f" {view.sentence(methods.case_in_words(case))}"
            caption += "".join(f" {message}" for _, message in view.warnings_of(case))
            if timing.calls_per_sample > 1:
                caption += f" Each is the mean of {timing.calls_per_sample:,} calls."
            if dropped := len(timing.rounds) - kept:
                caption += f" Left out: {units.count(dropped, 'disturbed round')}."
            yield Histogram(view.starred(view.full_name(case), case.emulated), samples, caption)


def sweep_curves(result: Result) -> Iterator[Plot]:
    hue = hues(case.label for case in result.results)
    for sweep in sweeps(result):
        title = f"{sweep.fixed}{view.on(sweep.points[0][1].device)}, by {sweep.axis}"
        if plot := curves(title, _swept_axis(sweep), sweep.points, hue):
            yield plot


def _swept_axis(sweep: Sweep) -> Axis:
    values = sorted({value for value, _ in sweep.points})
    stepped = len(values) > 2 and values[1] - values[0] == values[-1] - values[-2]
    named = units.size if sweep.axis == "bytes" else str
    return Axis(sweep.axis, log=not stepped, marks={value: named(value) for value in values})


def speedups(result: Result) -> Iterator[Plot]:
    """A row for each task, and a dot for each implementation.

    An operation with many tasks has several charts. Each gets its first before any gets a second.
    """
    hue = hues(case.label for case in result.results)
    charts: list[tuple[int, str, dict[str, list[Case]]]] = []
    for device, on_device in view.by_device(result.results).items():
        rows: dict[str, dict[str, list[Case]]] = defaultdict(lambda: defaultdict(list))
        for title, cases in view.by_title(on_device).items():
            for case in cases:
                name = title.removeprefix(case.op).replace(f" model={case.params.get('model')}", "")
                rows[view.work(case)][f"{name} {case.dtype or ''}".strip()].append(case)
        for work, tasks in rows.items():
            compared = [pair for pair in tasks.items() if any(map(_has_speedup, pair[1]))]
            for start in range(0, len(compared), _MAX_ROWS):
                shown, title = dict(compared[start : start + _MAX_ROWS]), work + view.on(device)
                if len(shown) < len(compared):
                    title += f", tasks {start + 1:,} to {start + len(shown):,} of {len(compared):,}"
                charts.append((start, title, shown))
    for _, title, shown in sorted(charts, key=lambda chart: chart[0]):
        yield _speedup_plot(title, shown, hue)


def _has_speedup(case: Case) -> bool:
    return case.status == "ok" and case.speedup is not None and case.speedup.baseline != case.label


def _speedup_plot(title: str, tasks: Mapping[str, Sequence[Case]], hue: Mapping[str, int]) -> Plot:
    shown = tasks.items()
    offsets = hues(case.label for _, cases in shown for case in cases if _has_speedup(case))
    points, names, baselines = defaultdict(list), [], []
    for row, (name, cases) in enumerate(shown):
        own = [case.speedup.baseline or "the baseline" for case in cases if case.speedup]
        emulated = any(case.emulated and case.label in own for case in cases)
        names.append(f"{name} †" if emulated else name)
        baselines += own
        for case in filter(_has_speedup, cases):
            assert case.speedup
            y = row + 0.8 * ((offsets[case.label] + 0.5) / len(offsets) - 0.5)
            points[case.label, case.emulated].append(
                Point(case.speedup.ratio, y, case.speedup.ci95)
            )
    by_call = [case.label for _, cases in shown for case in cases if view.speedup_by_call(case)]
    captions = [
        f"By call time, launching included: {some(by_call)}." if by_call else "",
        "† The baseline is emulated." if any(name.endswith("†") for name in names) else "",
    ]
    series = [
        Series(name, own, hue[name], "dots", emulated) for (name, emulated), own in points.items()
    ]
    x = Axis(f"speed-up over {some(baselines, 2)}", log=True, unit="times as fast")
    return _capped(Plot(title, x, Axis(""), series, units.words(*captions), names))


def speed_against_size(result: Result) -> Iterator[Plot]:
    """For each operation, the workload that most of the GGUF models ran."""
    sizes = {
        model.name: model.size_bytes / 2**30
        for model in result.models
        if model.format == "gguf" and 0 < model.size_bytes < 1 << 60
    }
    hue = hues(sizes)
    groups: dict[str, dict[str, list[Case]]] = defaultdict(lambda: defaultdict(list))
    for case in result.results:
        if case.params.get("model") in sizes and view.rate(case):
            params = {name: value for name, value in case.params.items() if name != "model"}
            workload = view.title(case.model_copy(update={"params": params}))
            groups[case.op][f"{workload}, {case.label}{view.on(case.device)}"].append(case)
    for workloads in groups.values():
        title, cases = max(workloads.items(), key=lambda pair: len(pair[1]))
        named = [(str(case.params["model"]), case) for case in cases]
        if len({name for name, _ in named}) > 1 and (first := view.rate(cases[0])):
            series = [
                Series(name, [rate_point(sizes[name], case)], hue[name], "dots", case.emulated)
                for name, case in named
            ]
            x = Axis("file size, GiB", from_zero=True, unit="GiB")
            yield _capped(Plot(title, x, _rate_axis(first[1], series), series))


def trade_off(result: Result) -> Iterator[Plot]:
    """The setups of `jido tune`. One over the limit on the error says so in its name."""
    tuning, series = result.tuning, []
    cases = {case.case_id: case for case in result.results}
    if not (tuning and (shown := [each for each in tuning.candidates if each.case_id in cases])):
        return

    def point(each: Candidate) -> Point:
        time_s, is_p99 = view.latency(each, cases[each.case_id])
        is_chosen = each.standing == "chosen"
        name = units.joined(is_chosen and "Chosen", view.setup_text(each))
        name += " (p99)" if is_p99 else f" (slowest of {units.count(each.samples, 'call')})"
        return Point(time_s * 1e3, each.samples_per_s, None, name, 1 if is_chosen else None)

    families = grouped(shown, lambda each: f"{each.label} {each.dtype}")
    for hue, (name, own) in enumerate(families.items()):
        error = max(each.error or 0 for each in own)
        named = f"{name} (error {error:.2g})" if error >= 1e-3 else name
        series.append(Series(named, list(map(point, own)), hue, "dots"))
    x, y = (
        Axis("p99 of a call, ms", log=True, unit="ms"),
        _rate_axis(view.rate_unit(shown[0]), series),
    )
    if tuning.max_p99_s:
        rates = [each.samples_per_s for each in shown]
        heights = min(rates) if y.log else 0.0, max(rates)
        ends = [Point(tuning.max_p99_s * 1e3, height) for height in heights]
        series.append(Series("the limit", ends, len(series), "line"))
    caption = "Up and to the left is better."
    if any(each.samples < view.LEAST_FOR_P99 for each in shown):
        caption += " A setup with too few calls for a p99 stands at its slowest call."
    yield _capped(Plot("Throughput against latency", x, y, series, caption))


def traces(qualification: Qualification, devices: Sequence[Device] = ()) -> Iterator[Plot]:
    soaks = (step for step in qualification.steps if step.benchmark == "soak")
    band = next(
        ((s.began_s, s.ended_s) for s in soaks if s.began_s is not None and s.ended_s), None
    )
    slowed = [
        trace.device
        for trace in qualification.traces
        if any((bits or 0) & (THERMAL_SLOWDOWN | HARDWARE_SLOWDOWN) for bits in trace.reasons)
    ]
    in_order = sorted(qualification.traces, key=lambda trace: (len(trace.device), trace.device))
    for field, (title, unit) in _TRACED.items():
        series = [
            Series(trace.device, _thinned(trace.at_s, getattr(trace, field)), hue, "line")
            for hue, trace in enumerate(in_order)
            if any(value is not None for value in getattr(trace, field))
        ]
        caption = ""
        if slowed and field == "clock_mhz":
            caption = f"Held down by heat or by the hardware: {scorecard.devices_text(slowed)}."
        if series:
            y = Axis(unit, from_zero=field != "temperature_c")
            plot = _capped(Plot(title, Axis("seconds"), y, series, caption, band=band))
            limits = {d.power_limit_w for d in devices if d.id in qualification.devices}
            times = [point.x for each in series for point in each.points]
            lines = [
                Series(
                    f"limit, {w:.0f} W",
                    [Point(min(times), w), Point(max(times), w)],
                    0,
                    "line",
                    faint=True,
                )
                for w in sorted(filter(None, limits))
                if field == "power_w" and times
            ]
            yield replace(plot, series=[*plot.series, *lines])


def _thinned(times: Sequence[float], values: Sequence[float | None]) -> list[Point]:
    """A soak may last a week. Each stretch keeps its extremes, so that no spike is lost."""
    points = [Point(at, value) for at, value in zip(times, values, strict=False)]
    size = len(points) // _TRACE_BUCKETS
    if size < 2:
        return points
    kept: list[Point] = []
    for start in range(0, len(points), size):
        read = [point for point in points[start : start + size] if point.y is not None]
        read.sort(key=lambda point: point.y or 0)
        kept += sorted([read[0], read[-1]], key=lambda point: point.x) if read else [points[start]]
    return kept
