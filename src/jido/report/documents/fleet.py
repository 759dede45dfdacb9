"""A fleet's report: which nodes are bad, by how much, and why."""

import math
from collections.abc import Iterator, Sequence
from itertools import groupby

from jido.report import units
from jido.report.chart import HeatMap, Shade, Spot
from jido.report.document import Block, Cell, Document, Facts, Note, Section, Table, Tiles, at_most
from jido.report.documents.parts import JSON_HINT, present
from jido.report.scorecard import devices_text
from jido.schema.fleet import LINK_CAUSE, Between, FleetReport, Gap, Group, Outlier
from jido.wording import some

_MOST_COLUMNS, _MOST_ROWS = 200, 60
_KEY: dict[Shade, str] = {
    "usual": "under 5% low, or higher",
    "unknown": "no figure",
    "low": "5 to 10% low",
    "lower": "10 to 20% low",
    "lowest": "20% low or more, or a fault",
}
"""From the least to the most worth showing."""
_LEAST_GAPS: dict[Shade, int] = {"lowest": 20, "lower": 10, "low": 5}

_MOST_NAMES = 12
_MOST_NOTES, _MOST_LOW_FIGURES = 200, 5000
_WORST_METRICS = 2
_LEAST_IN_A_ROW = 4


def heat_map(group: Group) -> HeatMap | None:
    if len(group.nodes) < 2 or not group.shares:
        return None
    size = math.ceil(len(group.nodes) / _MOST_COLUMNS)
    columns = [range(len(group.nodes))[at : at + size] for at in range(0, len(group.nodes), size)]
    rows = {"faults": _faults(group, columns)}
    for metric in _shown_metrics(group):
        rows[metric] = [_worst(group, metric, own) for own in columns]
    caption = units.words(
        "Each column is a node, in the order of their names, so a bad rack is a wide stripe.",
        "A node has the figure of its weakest device, held against the group's median.",
        size > 1 and f"Here a column stands for {size} neighbours, and shows the worst of them.",
        len(group.shares) > _MOST_ROWS
        and f"These are the {_MOST_ROWS} of {len(group.shares):,} metrics with the widest gaps.",
    )
    return HeatMap([group.nodes[own[0]] for own in columns], rows, _KEY, caption)


def _shown_metrics(group: Group) -> list[str]:
    def least(metric: str) -> float:
        return min((share for share in group.shares[metric] if share is not None), default=1.0)

    kept = set(sorted(group.shares, key=least)[:_MOST_ROWS])
    return [metric for metric in group.shares if metric in kept]


def _faults(group: Group, columns: Sequence[range]) -> list[Spot]:
    counts = {each.node: len(each.faults) for each in group.outliers}
    spots = []
    for own in columns:
        node = max((group.nodes[at] for at in own), key=lambda name: counts.get(name, 0))
        if count := counts.get(node):
            spots.append(Spot("lowest", f"{node}: {units.count(count, 'fault')}"))
        else:
            spots.append(Spot("usual", f"{node}: no fault of its own"))
    return spots


def _shade(share: float | None) -> Shade:
    if share is None:
        return "unknown"
    gap = round(100 * (1 - share))
    return next((shade for shade, least in _LEAST_GAPS.items() if gap >= least), "usual")


def _worst(group: Group, metric: str, places: range) -> Spot:
    shares, order = group.shares[metric], list(_KEY)
    at = max(places, key=lambda at: (order.index(_shade(shares[at])), -(shares[at] or 0)))
    share, name = shares[at], f"{group.nodes[at]}, {metric}"
    if share is None:
        return Spot("unknown", f"{name}: no figure")
    value = units.three_digits(share * group.baselines[metric])
    return Spot(_shade(share), f"{name}: {value}, {share:.0%} of the median")


def _gap(gap: Gap) -> str:
    where = f" on {devices_text(gap.devices)}" if gap.devices and gap.devices != ["cpu"] else ""
    text = f"{gap.metric}{where} is {gap.gap_pct:.0f}% low"
    if gap.value and gap.baseline:
        unit, flops = gap.unit or "", units.flops_unit([gap.value, gap.baseline])
        value, _ = units.converted(gap.value, unit, flops)
        text += f" ({units.three_digits(value)} against {units.rate(gap.baseline, unit, flops)})"
    return text


def _telling(gaps: Sequence[Gap]) -> list[Gap]:
    """Every section's, the worst metrics', and the worst of each device that those leave out."""
    told = [gap for gap in gaps if gap.value is None]
    for place, gap in enumerate(gap for gap in gaps if gap.value is not None):
        named = {device for each in told for device in each.devices}
        if place < _WORST_METRICS or not named.issuperset(gap.devices):
            told.append(gap)
    return told


def _outlier(each: Outlier) -> Note:
    told = _telling(each.gaps)
    rest = len(each.gaps) - len(told)
    more = [f"and {units.count(rest, 'more low figure')}"] if rest else []
    gaps = "; ".join([*map(_gap, told), *more])
    # The node's causes are said once, at the end.
    faults = [text.partition(" Likely cause")[0] if each.cause else text for text in each.faults]
    said = [*faults, f"Against the fleet, {gaps}" if gaps and faults else gaps]
    if each.gaps or each.cause:
        plural = "s" if ";" in (each.cause or "") else ""
        lead = f"Likely cause{plural}"
        if each.faults == faults and not each.gaps and each.cause != LINK_CAUSE:
            lead = "Also found"  # A narrow link is no cause of an Xid.
        said.append(f"{lead}: {each.cause or 'none shows in its record'}")
    text = " ".join(f"{part.rstrip('.')}." for part in said if part)
    return Note(f"{each.node}: {text}", "bad", "failed" if each.faults else "slow")


def _in_a_row(group: Group) -> Iterator[Note]:
    """Nodes with names in a row often share a rack."""
    slow = {each.node for each in group.outliers if each.gaps}
    for is_slow, own in groupby(group.nodes, slow.__contains__):
        names = list(own)
        if is_slow and len(names) >= _LEAST_IN_A_ROW:
            text = f"{names[0]} to {names[-1]}: {len(names):,} nodes in a row are slow."
            yield Note(f"{text} Look at what they share, such as a rack.", "bad", "together")


def _low_figures(outliers: Sequence[Outlier]) -> Section:
    def rate(gap: Gap, value: float | None) -> str:
        flops = units.flops_unit([gap.value or 0, gap.baseline or 0])
        return units.rate(value, gap.unit or "", flops) if value else ""

    rows = [
        [
            each.node,
            devices_text(gap.devices),
            gap.metric,
            f"{gap.gap_pct:.0f}%",
            rate(gap, gap.value),
            rate(gap, gap.baseline),
        ]
        for each in outliers
        for gap in each.gaps
    ]
    header = ["node", "device", "metric", "low by", "its figure", "median"]
    table = Table(header, rows[:_MOST_LOW_FIGURES], "<<<>>>", [5, 4]).without_empty_columns()
    blocks: list[Block] = [table] if rows else []
    if len(rows) > _MOST_LOW_FIGURES:
        blocks.append(Note(f"These are the first {_MOST_LOW_FIGURES:,}.", "dim", hint=JSON_HINT))
    return Section(f"Low figures ({len(rows):,})", blocks, folded=True)


def _picture(group: Group) -> Section:
    drawn = heat_map(group)
    return Section(f"Nodes by metric: {group.hardware} ({group.kind})", [drawn] if drawn else [])


def _group(group: Group) -> Section:
    facts = [
        ("nodes", some(group.nodes, _MOST_NAMES)),
        ("fingerprint", group.fingerprint[:12]),
    ]
    if group.grades:
        facts.append(
            ("grades", ", ".join(f"{count:,} {grade}" for grade, count in group.grades.items()))
        )
    differing = [
        Note(
            f"{each.name} is {each.value or 'absent'} on {some(each.nodes, _MOST_NAMES)}, "
            f"and {each.usual or 'absent'} elsewhere.",
            "warn",
            "differs",
        )
        for each in group.differences
    ]
    blocks: list[Block] = [
        Facts(facts),
        *at_most(20, differing, hint=JSON_HINT),
        *(Note(text, "warn") for text in group.notes),
    ]
    return Section(
        f"{units.count(len(group.nodes), 'node')} of {group.hardware} ({group.kind})", blocks
    )


def _between(between: Between) -> Section:
    rows = [[name, units.three_digits(gbs)] for name, gbs in between.busbw_gbs.items()]
    if pairs := list(between.best_pair_gbs.values()):
        rows.append(["each node's best pair", units.extent(pairs)])
    blocks: list[Block] = [Table(["collective", "bus GB/s"], rows, "<>")] if rows else []
    blocks += (Note(text, "bad", "failed") for text in between.faults)
    if len(between.nodes) == 2:
        blocks.append(Note("It takes three nodes to pin a slow link on one of them.", "dim"))
    return Section(f"Between {units.count(len(between.nodes), 'node')}", blocks)


def _baselines(group: Group) -> Section:
    rows = [[name, units.three_digits(value)] for name, value in group.baselines.items()]
    return Section(
        f"Baselines of {group.hardware} ({group.kind})",
        [Table(["metric", "median"], rows, "<>")],
        folded=True,
    )


def document(report: FleetReport, title: str, baselines: bool) -> Document:
    """`baselines` is for a page, which also has the picture and room for every node."""
    parts: list[Group | Between] = [*report.groups, *filter(None, [report.between])]
    outliers = [each for part in parts for each in part.outliers]
    measured = len({name for group in report.groups for name in group.nodes})
    named = len({each.node for each in outliers})
    # A group has notes where having no outlier does not show that all is well.
    doubted = any(group.notes for group in report.groups) or not measured
    doubted |= bool(report.between and report.between.faults)
    tiles = [
        Cell(f"{measured:,}", note="measured"),
        Cell(f"{named:,}", "bad" if named else "" if doubted else "good", "slow or bad"),
        Cell(f"{len(report.missing):,}", "bad" if report.missing else "good", "no result"),
    ]
    lost = [
        Note(
            f"{name}: {member.detail or 'it has not been measured'}",
            "bad" if member.state == "lost" else "warn",
            member.state,
        )
        for name, member in report.missing.items()
    ]
    most = len(outliers) + len(lost) if baselines else _MOST_NOTES
    bad = [
        *(note for group in report.groups for note in _in_a_row(group)),
        *at_most(most, lost, hint=JSON_HINT),
        *at_most(most, list(map(_outlier, outliers)), hint=JSON_HINT),
    ]
    if report.exclude:
        bad.append(Note("", "dim", hint="jido fleet report FOLDER --exclude lists them for Slurm."))
    sections = [Section("", [Tiles(tiles)]), Section("Nodes to look at", bad)]
    if baselines:
        # A long list would hide the picture.
        at = 1 if len(bad) > _MOST_NAMES else 2
        sections[at:at] = map(_picture, report.groups)
        sections.append(_low_figures(outliers))
    sections += map(_group, report.groups)
    sections += [_between(report.between)] if report.between else []
    sections += [_baselines(group) for group in report.groups if baselines and group.baselines]
    return Document(
        f"Fleet {title}",
        units.count(len(report.groups), "group") + ", by hardware and kind of result",
        present(sections),
    )
