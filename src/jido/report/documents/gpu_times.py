"""What a GPU's cases show beside their times: launching, the clock, the power cap, the kernels."""

from collections.abc import Iterator, Sequence

from jido.analysis.comparison.compare import contended
from jido.analysis.methods import by_call_time
from jido.report import units, view
from jido.report.document import Block, Cell, Note, Section, Table
from jido.schema.result import Case, Result
from jido.wording import some

# A healthy GPU's clock moves by a few steps of 15 MHz without any cause.
_LOW_CLOCK = 0.9
_MOST_KERNELS, _LONGEST_KERNEL = 6, 160


def sections(result: Result, brief: bool) -> Iterator[Section]:
    timed = [case for case in result.results if case.status == "ok" and case.timing]
    yield Section("Launching and clocks", [*_launching(timed), *_low_clocks(result, timed)])
    yield Section("Back to back", _sustained(timed))
    if not brief:
        yield Section("Kernels that ran", _kernels(timed), folded=True)


def _launching(cases: Sequence[Case]) -> list[Note]:
    """A contended call also waits for another process, so it says nothing of this."""
    both = [
        (case, case.timing.median_s, case.clock_timing.median_s)
        for case in cases
        if case.timing and case.clock_timing and not contended(by_call_time(case))
    ]
    launched = [(case, own_s, call_s) for case, own_s, call_s in both if call_s > 2 * own_s]
    if not launched:
        return []
    case, own_s, call_s = max(launched, key=lambda each: each[2] / each[1])
    text = (
        f"Launching is most of the call in {len(launched):,} of {units.count(len(both), 'case')}. "
        f"At worst, in {view.full_name(case)}, the GPU works for {units.duration(own_s)} of a call "
        f"of {units.duration(call_s)}. A faster kernel gains little there, unless calls are fused "
        "or replayed as a graph."
    )
    return [Note(text)]


def _low_clocks(result: Result, cases: Sequence[Case]) -> Iterator[Note]:
    for device in result.machine.devices:
        most = device.max_clock_mhz or 0
        held = [(c.held_clock_mhz, c) for c in cases if c.held_clock_mhz and c.device == device.id]
        low = sorted((each for each in held if each[0] < _LOW_CLOCK * most), key=lambda x: x[0])
        if low:
            named = some(f"{view.full_name(case)} at {mhz:.0f} MHz" for mhz, case in low)
            yield Note(
                f"The clock was well below the GPU's {most:.0f} MHz in "
                f"{units.count(len(low), 'case')}: {named}. Heat, a power limit or a locked clock "
                "can do that, and makes the times longer.",
                "warn",
            )


def _sustained(cases: Sequence[Case]) -> list[Block]:
    own = [case for case in cases if case.sustained_s]
    flops, rows = view.flops_unit(own), list[list[Cell | str]]()
    for device, on_device in view.by_device(own).items():
        for title, peers in view.by_title(on_device).items():
            rows.append([title + view.on(device)])
            rows += (_sustained_row(case, peers, flops) for case in peers)
    header = ["dtype", "backend", "rested", "its rate", "sustained", "its rate", "MHz", "W"]
    key = (
        "Sustained is the time of a call among calls back to back, once the power cap has settled, "
        "with the clock and the power then."
    )
    table = Table(header, rows, "<<>>>>>>", [7, 6, 2]).without_empty_columns()
    return [table, Note(key, "dim")] if rows else []


def _sustained_row(case: Case, peers: Sequence[Case], flops: str) -> list[Cell | str]:
    assert case.timing
    assert case.sustained_s
    rate, rested_s = view.shown_rate(case, peers), case.timing.median_s
    return [
        view.starred(case.dtype, case.emulated),
        case.label,
        units.duration(rested_s),
        units.rate(*rate, flops) if rate else "",
        units.duration(case.sustained_s),
        units.rate(rate[0] * rested_s / case.sustained_s, rate[1], flops) if rate else "",
        *("" if each is None else f"{each:.0f}" for each in (case.gpu_clock_mhz, case.power_w)),
    ]


def _kernels(cases: Sequence[Case]) -> list[Block]:
    """Long names are shortened. The CSV has them as they are stored."""
    rows = [
        [
            view.full_name(case),
            some((units.shortened(name, _LONGEST_KERNEL) for name in case.kernels), _MOST_KERNELS),
        ]
        for case in cases
        if case.kernels
    ]
    return [Table(["case", "kernels"], rows, "<<")] if rows else []
