"""What `jido compare` found, with the regressions first."""

from collections import Counter
from collections.abc import Callable, Sequence

from jido.analysis.comparison.compare import contended_cases, is_by_call_time, timed_differently
from jido.analysis.comparison.gap import TimeGap, gap_of_comparison
from jido.analysis.grouping import grouped
from jido.report import units, view
from jido.report.document import (
    Block,
    Cell,
    Document,
    Footnote,
    Note,
    Section,
    Table,
    Tone,
    at_most,
)
from jido.report.documents import parts
from jido.schema.comparison import (
    ComparedCase,
    Comparison,
    Difference,
    Named,
    OperatorChange,
    Unpaired,
)
from jido.schema.result import Case, Total, Verdict
from jido.wording import some

_MAX_LISTED, _MAX_OPERATORS = 20, 10
_UNDISTURBED = "A time by the host's clock is that of the case's least disturbed rounds."
_LEADS: dict[Verdict, tuple[str, Tone]] = {
    "slower": ("{second} is slower: it", "bad"),
    "faster": ("{second} is faster: it", "good"),
    "same": ("They are as good as equal: {second}", ""),
    "inconclusive": ("Neither is shown to be faster overall: {second}", "warn"),
}


def document(comparison: Comparison) -> Document:
    opening = parts.present([Section("", _opening(comparison))])
    by_rounds = any(not case.case_id.startswith("load/") for case in comparison.cases)
    key = [Section("", [Note(_UNDISTURBED, "dim")])] if by_rounds else []
    return Document("jido compare", summary(comparison), [*opening, *sections(comparison), *key])


def _opening(comparison: Comparison) -> list[Note]:
    notes = []
    if gap := gap_of_comparison(comparison):
        notes = [answer(gap, "A", "B")]
        notes += [grounds(gap, "B", "case", view.full_name)] if gap.parts[1:] else []
    if moved := comparison.capacity:
        text = f"A serves {moved.a}, and B {moved.b}."
        notes.insert(0, Note(text, parts.TONES.get(moved.verdict, ""), moved.verdict))
    if any(each.name == "requests" and each.a and each.b for each in comparison.differences):
        notes.append(
            Note("A and B sent different requests, so their times do not compare.", "warn")
        )
    notes += parts.why_inconclusive(comparison.cases)
    notes += not_compared(comparison)
    if by_call := sum(map(is_by_call_time, comparison.cases)):
        text = f"In {units.count(by_call, 'case')} the times are those of whole calls, launching "
        text += "included, since A and B share no time by a device's own clock."
        notes.append(Note(text, "", "call time"))
    for side in "AB":
        if count := contended_cases(comparison, side):
            text = f"{side} was contended in {units.count(count, 'case')}, so its times and totals "
            text += f"may be too high. Measure {side} again on a quiet machine."
            notes.append(Note(text, "warn", "contended"))
    unpaired = (*comparison.changed, *comparison.only_a, *comparison.only_b)
    if barred := [case for case in unpaired if case.disqualified == "B"]:
        text = f"B is disqualified in {units.count(len(barred), 'case')} ({barred[0].reason})"
        notes.append(Note(text, "bad", "unranked"))
    if lost := sum(case.regression and not case.disqualified for case in unpaired):
        notes.append(
            Note(f"B has no time for {units.count(lost, 'case')} that A ran.", "bad", "lost")
        )
    return notes


def not_compared(comparison: Comparison) -> list[Note]:
    unlike = list(filter(timed_differently, comparison.changed))
    if not unlike:
        return []
    text = (
        f"{units.count(len(unlike), 'case')} cannot be compared. {view.full_name(unlike[0])} was "
        f"{unlike[0].reason}. Measure the baseline again, with the same jido and options."
    )
    return [Note(text, "warn", "methods")]


def answer(gap: TimeGap, first: str, second: str) -> Note:
    lead, tone = _LEADS[gap.verdict]
    text = f"{lead.format(second=second)} takes {units.ratio(gap.ratio)} the time of {first}."
    return Note(text, tone, gap.verdict)


def grounds(gap: TimeGap, second: str, noun: str, name: Callable[[Case | Named], str]) -> Note:
    """A mean can hide one part that is far off, so the widest gap each way is named."""
    said = [f"That is the geometric mean of {units.count(len(gap.parts), noun)}."]
    ways: tuple[Verdict, ...] = ("slower", "faster")
    for way in ways:
        if count := gap.counts[way]:
            case, widest = gap.widest(way)
            where = f"{name(case)} ({units.ratio(widest.ratio)})"
            said.append(f"In {count:,}, {second} is {way}, most of all in {where}.")
    return Note(" ".join(said))


def sections(comparison: Comparison) -> list[Section]:
    def having(verdict: str) -> Section:
        cases = [case for case in comparison.cases if case.verdict == verdict]
        blocks: list[Block] = [_table(cases)] if cases else []
        folded = verdict in ("inconclusive", "same")
        return Section(f"{verdict.capitalize()} ({len(cases):,})", blocks, folded)

    differences = [Note(change(each), badge=each.section) for each in comparison.differences]
    found = [
        _operators(comparison.operators),
        Section("Weighted totals", _totals(comparison.totals)),
        _unpaired("Changed status", [x for x in comparison.changed if not timed_differently(x)]),
        having("slower"),
        _unpaired("Only in A", comparison.only_a),
        having("faster"),
        Section("What differs, from A to B", differences),
        _unpaired("Only in B", comparison.only_b),
        having("inconclusive"),
        having("same"),
    ]
    return parts.present(found)


def _operators(changes: Sequence[OperatorChange]) -> Section:
    blocks: list[Block] = []
    for phase, own in grouped(changes, lambda each: each.phase).items():
        before, after = sum(each.time_a_s for each in own), sum(each.time_b_s for each in own)
        times = f"from {units.duration(before)} to {units.duration(after)}"
        text = f"The rows of the {view.phase_name(phase)} went {times}. "
        text += _clear_changes(own)
        rows: list[list[Cell | str]] = [
            [
                view.operator_name(each),
                " to ".join(
                    dict.fromkeys(f"{calls:,.6g}" for calls in (each.calls_a, each.calls_b))
                ),
                *(
                    units.duration(s) if s else units.MISSING
                    for s in (each.time_a_s, each.time_b_s)
                ),
                ("+" if each.change_s > 0 else "-") + units.duration(abs(each.change_s)),
                parts.toned(each.verdict),
                each.layers[0] if len(each.layers) == 1 else "",
            ]
            for each in own[:_MAX_OPERATORS]
        ]
        header = ["operator", "calls", "A", "B", "change", "", "layer"]
        blocks += [Note(text), Table(header, rows, "<>>>><<", [1, 6]).without_empty_columns()]
    return Section("Operators", blocks)


def _clear_changes(changes: Sequence[OperatorChange]) -> str:
    said = []
    for way in ("slower", "faster"):
        if clear := [each for each in changes if each.verdict == way]:
            gained = units.duration(abs(sum(each.change_s for each in clear)))
            said.append(
                f"Clearly {way}, by {gained} in all: {some(map(view.operator_name, clear), 3)}."
            )
    largest = ", ".join(view.operator_name(each) for each in changes[:3] if each.change_s)
    unclear = f"No row changed by more than two runs can. The largest changes: {largest or 'none'}."
    return " ".join(said) or f"{unclear} To settle one, time both versions in one jido run."


def _totals(pairs: Sequence[tuple[Total, Total]]) -> list[Block]:
    rows = [
        [
            view.starred(new.dtype, new.emulated),
            new.backend + view.on(new.device),
            *(units.duration(old.time_s), units.duration(new.time_s)),
            units.ratio(new.time_s / old.time_s),
        ]
        for old, new in pairs
        if old.time_s and new.time_s
    ]
    table = Table(["dtype", "backend", "A", "B", "B/A"], rows, "<<>>>").without_empty_columns()
    return (
        [table, Note("A total has no verdict. Those of its cases follow.", "dim")] if rows else []
    )


def summary(comparison: Comparison) -> str:
    """Every verdict that the report's answer can rest on is counted here."""
    operators = comparison.operators and f"Operators: {_tally(comparison.operators)}."
    if comparison.capacity and not comparison.cases:
        return "B against A, by their capacities. Both held no level long enough to compare times."
    if not comparison.cases:
        alike = " alike" if any(map(timed_differently, comparison.changed)) else ""
        return (
            f"B against A. {operators}" if operators else f"No case was timed{alike} in both runs."
        )
    where = "one machine" if comparison.same_host else "two machines"
    terms = f"B against A, on {where}, with a {comparison.threshold * 100:.3g}% threshold"
    return units.words(f"{terms}: {_tally(comparison.cases)}.", operators)


def _tally(rows: Sequence[ComparedCase | OperatorChange]) -> str:
    verdicts: Counter[str] = Counter(row.verdict for row in rows)
    order = ("faster", "slower", "same", "inconclusive")
    return ", ".join(f"{verdicts[verdict]:,} {verdict}" for verdict in order)


def change(difference: Difference) -> str:
    return f"{difference.name}: {difference.a or 'none'} -> {difference.b or 'none'}"


def describe(case: Unpaired) -> str:
    statuses = " -> ".join(filter(None, [case.status_a, case.status_b]))
    return f"{view.full_name(case)}: {statuses}" + (f" ({case.reason})" if case.reason else "")


def _table(cases: Sequence[ComparedCase]) -> Table:
    """The task with the largest change comes first."""
    rows: list[Sequence[Cell | str]] = []
    largest_first = sorted(cases, key=lambda case: -max(case.ratio, 1 / case.ratio))
    for device, on_device in view.by_device(largest_first).items():
        for title, own in view.by_title(on_device).items():
            rows += [[title + view.on(device)], *map(_row, own)]
    header = ["dtype", "backend", "A", "B", "B/A", "95% interval", "B/A of means", ""]
    return Table(header, rows, "<<>>>>><", [header.index("B/A of means")])


def _row(case: ComparedCase) -> list[Cell | str]:
    decided = case.verdict in ("faster", "slower")
    return [
        case.dtype or "",
        view.label_of(case),
        units.duration(case.time_a_s),
        units.duration(case.time_b_s),
        Cell(units.ratio(case.ratio), parts.TONES[case.verdict] if decided else ""),
        units.span(case.ci95),
        units.ratio(case.mean_ratio) if case.mean_ratio else "",
        Cell("", note=case.note, footnotes=[Footnote(case.note)]) if case.note else "",
    ]


def _unpaired(title: str, cases: Sequence[Unpaired]) -> Section:
    notes = [
        Note(describe(case), "bad", "lost") if case.regression else Note(describe(case), "", "case")
        for case in sorted(cases, key=lambda case: not case.regression)
    ]
    shown = at_most(_MAX_LISTED, notes, hint="--csv has them all.")
    return Section(f"{title} ({len(cases):,})", shown)
