"""Rooflines: a run's cases, or a model's operators, under the machine's limits."""

from collections.abc import Iterator, Sequence

from jido.analysis.grouping import grouped
from jido.analysis.roofline import Ceiling, Roofline, roofline
from jido.report import units, view
from jido.report.chart import Axis, Plot, Point, Series
from jido.report.charts import hues, in_unit
from jido.schema.profile import Operator
from jido.schema.result import Case, Result

_MOST_NUMBERED = 10
_X, _Y = Axis("FLOPs per byte", log=True), Axis("TFLOPS", log=True)
_GREY = 9


def of_result(result: Result, evidence: Sequence[Case]) -> Iterator[Plot]:
    if result.profile:
        yield from of_profile(result)
        return
    for device, cases in view.by_device(result.results).items():
        found = roofline(cases, evidence, device, result.ceilings, result.machine.devices)
        if found.points:
            yield _of_device(view.device_title(result, device) or "Roofline", found)


def _source(ceiling: Ceiling) -> str:
    return units.joined(ceiling.source, *(view.doubts(ceiling.case) if ceiling.case else []))


def _of_device(title: str, found: Roofline) -> Plot:
    # Emulated cases have no ceiling, and the slow ones would squeeze the others together.
    placed = [pair for pair in found.points if not pair[0].emulated] or found.points
    left_out = len(found.points) - len(placed)
    dtypes = {case.dtype or "" for case, _ in placed}
    roofs = {dtype: roof for dtype, roof in found.tflops.items() if dtype in dtypes}
    across = [per_byte for _, per_byte in placed]
    left, right, memory = min(across) / 2, max(across) * 2, found.bandwidth_gbs
    ridges = {dtype: roof.value * 1e3 / memory.value for dtype, roof in roofs.items() if memory}
    left = min([left, *(ridge / 2 for ridge in ridges.values())])
    right = max([right, *(ridge * 2 for ridge in ridges.values())])
    hue = hues([*(view.work(case) for case, _ in placed), *roofs])
    series = []
    for dtype, roof in roofs.items():
        slope = [Point(left, left * memory.value / 1e3)] if memory else []
        flat = [Point(ridges.get(dtype, left), roof.value), Point(right, roof.value)]
        series.append(Series(f"{dtype} ceiling", slope + flat, hue[dtype], "line"))
    series += _dots(placed, hue)
    rates = [case.tflops for case, _ in placed if case.tflops]
    flops = units.flops_unit([*rates, *(roof.value for roof in roofs.values())])
    said = [
        f"{dtype} {units.rate(roof.value, 'TFLOPS', flops)} ({_source(roof)})"
        for dtype, roof in roofs.items()
    ]
    if memory:
        said.append(f"memory {units.three_digits(memory.value)} GB/s ({_source(memory)})")
    caption = units.words(
        "The nearer a dot is to its dtype's line, the less there is to gain.",
        "A case can pass a ceiling by staying in cache, or by saving arithmetic.",
        f"Ceilings: {'; '.join(said) or 'none are known'}.",
        view.mixed_methods(case for case, _ in placed),
        left_out and f"Left out: {units.count(left_out, 'emulated case')}.",
        not memory and "Memory bandwidth was not measured, so there is no slope.",
    )
    hint = "" if memory else "jido qualify measures it, and --ceilings FILE brings it here."
    return in_unit(Plot(title, _X, _Y, series, caption, hint=hint), flops)


def _dots(placed: Sequence[tuple[Case, float]], hue: dict[str, int]) -> list[Series]:
    """Each task's best case in its operation's colour, over the other cases in grey."""
    ranked = sorted(placed, key=lambda pair: -(pair[0].tflops or 0))
    tasks = grouped(ranked, lambda pair: (view.title(pair[0], True), pair[0].dtype)).values()
    bests, others = [own[0] for own in tasks], [pair for own in tasks for pair in own[1:]]
    works = grouped(bests, lambda pair: (view.work(pair[0]), pair[0].dtype))
    leaders = [own[0][0] for own in works.values()][:_MOST_NUMBERED]
    numbers = {id(case): number for number, case in enumerate(leaders, start=1)}
    emulated = placed[0][0].emulated

    def points(own: Sequence[tuple[Case, float]]) -> list[Point]:
        return [
            Point(per_byte, case.tflops, None, view.full_name(case), numbers.get(id(case)))
            for case, per_byte in own
        ]

    series = [
        Series(work, points(own), hue[work], "dots", emulated)
        for work, own in grouped(bests, lambda pair: view.work(pair[0])).items()
    ]
    behind = Series("other backends", points(others), _GREY, "dots", emulated, faint=True)
    return [behind, *series] if others else series


def of_profile(result: Result) -> Iterator[Plot]:
    """For each phase. The heaviest rows have their numbers in the table."""
    operators = result.profile.operators if result.profile else []
    for phase, rows in grouped(operators, lambda row: row.phase).items():
        placed: list[tuple[Operator, Point]] = []
        for number, row in enumerate(rows, start=1):
            if row.flops and row.bytes and row.time_s:
                x, y = row.flops / row.bytes, row.flops / row.time_s / 1e12
                shown = number if len(placed) < _MOST_NUMBERED else None
                placed.append((row, Point(x, y, None, view.operator_name(row), shown)))
        if placed:
            yield _of_phase(f"The {view.phase_name(phase)}", placed)


def _of_phase(title: str, placed: Sequence[tuple[Operator, Point]]) -> Plot:
    heavy = grouped(placed[:_MOST_NUMBERED], lambda pair: pair[0].op)
    series = [
        Series(op, [point for _, point in own], hue, "dots")
        for hue, (op, own) in enumerate(heavy.items())
    ]
    if rest := [point for _, point in placed[_MOST_NUMBERED:]]:
        series.insert(0, Series("other rows", rest, _GREY, "dots", faint=True))
    # The rows' own limits give the two rates that most of the time was held against.
    limited = [(row, row.limit_s) for row, _ in placed if row.limit_s]
    tflops = next(((r.flops or 0) / s / 1e12 for r, s in limited if r.bound == "compute"), None)
    gbs = next(((r.bytes or 0) / s / 1e9 for r, s in limited if r.bound == "memory"), None)
    flops = units.flops_unit([point.y or 0 for _, point in placed])
    across, said = [point.x for _, point in placed], []
    left, right = min(across) / 2, max(across) * 2
    ridge = tflops * 1e3 / gbs if tflops and gbs else right if gbs else left
    if gbs:
        slope = [Point(x, x * gbs / 1e3) for x in (min(left, ridge / 2), ridge)]
        series.append(Series("memory limit", slope, len(heavy), "line"))
        said.append(f"{units.three_digits(gbs)} GB/s, for the heaviest row that waits for memory")
    if tflops:
        flat = [Point(x, tflops) for x in (ridge, max(right, 2 * ridge))]
        series.append(Series("compute limit", flat, len(heavy) + 1, "line"))
        said.append(units.rate(tflops, "TFLOPS", flops))
    caption = f"The limits are {', and '.join(said)}." if said else "The limits are unknown."
    return in_unit(Plot(title, _X, _Y, series, caption), flops)
