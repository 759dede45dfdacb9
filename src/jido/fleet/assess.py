"""A fleet's report, from any folder of results."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from jido.analysis.grouping import grouped, mutually_alike
from jido.analysis.health.node_checks import Node
from jido.analysis.health.performance_checks import CAUSES, likely_causes
from jido.analysis.opening import open_result, results_under
from jido.errors import JidoError
from jido.fleet import outliers
from jido.fleet.digest import Digest, MetricKey, digest, given_name, kind_of_result
from jido.fleet.hosts import load_roster
from jido.fleet.outliers import SlowDevice
from jido.report.scorecard import devices_text
from jido.report.units import three_digits
from jido.schema import ornn, store
from jido.schema.fleet import (
    BETWEEN_FILE,
    Between,
    FleetReport,
    Gap,
    Group,
    Member,
    Outlier,
    Variant,
)
from jido.wording import some

_CAUSE_OF_FINDING = {
    **{code: code for code in ("narrow_link", "slow_link", "dead_link", "other_tenant")},
    "power_capped": "power_cap",
}
_DAMAGED = Member(state="lost", detail="its result is damaged")


def assess(folder: Path) -> FleetReport:
    if not folder.is_dir():
        raise JidoError(f"{folder} is not a folder.")
    roster = load_roster(folder)
    members = roster.nodes if roster else {}
    digests, missing = _read(folder)
    present = {each.name for each in digests}
    for name, member in members.items():
        gone = Member(state="lost", detail="its result is gone or damaged")
        missing.setdefault(name, gone if member.state == "done" else member)
    missing = {name: member for name, member in missing.items() if name not in present}
    if not (digests or missing):
        raise JidoError(f"{folder} holds no result.")
    report = FleetReport(
        groups=[_group(own) for own in sorted(_alike(digests), key=len, reverse=True)],
        missing=missing,
    )
    if roster and roster.between and (folder / BETWEEN_FILE).exists():
        report.between = _between(roster.between, folder / BETWEEN_FILE)
    for name, member in members.items():
        if (member.detail or "").startswith("left out"):
            report.between = report.between or Between(nodes=[])
            report.between.faults.append(f"{name} was {member.detail}")
    named = {each.node for p in (*report.groups, report.between) if p for each in p.outliers}
    report.exclude = sorted({*named, *missing}, key=_natural)
    return report


def _between(names: list[str], file: Path) -> Between:
    try:
        return outliers.judge_between(names, open_result(file).results)
    except JidoError as error:
        return Between(nodes=names, faults=[f"The links were not judged: {error}"])


def _natural(name: str) -> list[str]:
    return [part.zfill(12) if part.isdecimal() else part for part in re.split(r"(\d+)", name)]


def _read(folder: Path) -> tuple[list[Digest], dict[str, Member]]:
    """Each node's latest result of each kind, and the nodes that have none to use."""
    latest: dict[object, Digest] = {}
    known: dict[MetricKey, MetricKey] = {}
    unread: list[Path] = []
    unusable, seen = {}, set()
    for path, result in results_under(folder, samples=False, unread=unread):
        given = given_name(result, path if result.complete else store.set_aside_from(path), folder)
        name = given or f"machine-{result.machine.id}"
        # A host whose hardware has changed has a new id, and is still one node.
        key = given, result.machine.host_id, kind_of_result(result)
        if not result.complete:
            unusable[name] = Member(state="cancelled", detail="its result is unfinished")
        elif key not in latest or latest[key].created_at < result.created_at:
            latest[key] = digest(result, path, name, known)
        seen.add((name, result.machine.host_id))
    for path in map(store.set_aside_from, filter(_was_a_result, unread)):
        unusable[path.relative_to(folder).with_suffix("").as_posix()] = _DAMAGED
    hosts = Counter(name for name, _ in seen)
    for each in latest.values():
        if hosts[each.name] > 1:
            each.name += f"~{(each.host_id or '')[:8]}"
    return sorted(latest.values(), key=lambda each: _natural(each.name)), unusable


def _was_a_result(unread: Path) -> bool:
    """Whole JSON of another kind is no node's. What is cut short or empty is taken to be one's."""
    if unread.suffix != ".json" or not unread.is_file():
        return False
    try:
        document = store.read_json(unread)
    except JidoError:
        return True
    is_jidos = isinstance(document, dict) and document.get("format") == "jido"
    return is_jidos or ornn.is_report(document)


def _lacks_family(node: Digest) -> bool:
    return node.machine.cpu.family is None


def _alike(digests: Sequence[Digest]) -> list[list[Digest]]:
    """By hardware and kind of result. Those that state the CPU's family start the groups."""
    distinct = {each.outline_key: each for each in sorted(digests, key=_lacks_family)}
    groups = mutually_alike(distinct.values(), Digest.is_like)
    numbers = {each.outline_key: n for n, group in enumerate(groups) for each in group}
    return list(grouped(digests, lambda each: numbers[each.outline_key]).values())


def _group(digests: Sequence[Digest]) -> Group:
    baselines, shortfalls = outliers.find(digests)
    by_node = grouped(shortfalls, lambda each: each.node)
    differences = list(_differences(digests))
    named = {f"{metric.name}, {metric.unit}": each for metric, each in baselines.items()}
    group = Group(
        fingerprint=min(digests, key=_lacks_family).machine.fingerprint,
        kind=digests[0].kind,
        hardware=digests[0].hardware,
        nodes=[each.name for each in digests],
        grades=Counter(each.grade for each in digests if each.grade),
        baselines={name: each.value for name, each in named.items()},
        shares={name: each.shares for name, each in named.items()},
        differences=differences,
    )
    # A kernel that fails on most nodes is the software's fault. Failed health is always the node's.
    failing = Counter(what for each in digests for what in each.failures)
    most = {what for what, count in failing.items() if 2 * count > len(digests)}
    common = most if group.kind in ("run", "model") else set()
    for number, node in enumerate(digests):
        faults = [text for what, text in node.failures.items() if what not in common]
        if (slow := by_node.get(number, [])) or faults:
            outlier = Outlier(node=node.name, gaps=_gaps(slow), faults=faults)
            outlier.cause = _cause(node, slow, differences)
            group.outliers.append(outlier)
    if common:
        texts = {what: text for each in digests for what, text in each.failures.items()}
        said = "; ".join(texts[what] for what in sorted(common))
        group.notes.append(f"Failed on most nodes: {said}.")
    group.notes += _caveats(digests)
    return group


def _caveats(digests: Sequence[Digest]) -> Iterator[str]:
    """Where no outlier does not mean that all is well."""
    own = [(each.name, set().union(*each.values.values())) for each in digests]
    shared = Counter(metric for _, metrics in own for metric in metrics)
    if alone := [name for name, metrics in own if all(shared[m] < 2 for m in metrics)]:
        yield f"Not compared, for lack of a node with the same metrics: {some(alone, 12)}."
    apart = [
        f"{each.name} {device}"
        for each in digests
        for device, metrics in each.values.items()
        if each.name not in alone and device and all(shared[m] < 2 for m in metrics)
    ]
    if apart:
        yield f"Not compared, since no other node timed the same work alike: {some(apart, 12)}."
    if len(alone) < len(digests) < outliers.FEW_NODES:
        yield "So few nodes show no spread, and only large gaps are named."
    hosts = Counter(each.host_id for each in digests if each.host_id)
    if twins := [each.name for each in digests if hosts[each.host_id or ""] > 1]:
        yield f"These share a host id, and may be one machine: {some(twins, 12)}."


def _gaps(shortfalls: Sequence[SlowDevice]) -> list[Gap]:
    """Devices share a gap only where their own figures read alike."""

    def reading(each: SlowDevice) -> object:
        percent = round(round(100 * each.gap, 1))
        return each.section, each.metric, percent, three_digits(each.value or 0)

    gaps = []
    for own in grouped(shortfalls, reading).values():
        worst = max(own, key=lambda each: each.gap)
        gaps.append(
            Gap(
                metric=worst.metric.name if worst.metric else f"all {worst.section}",
                devices=[each.device for each in own if each.device],
                gap_pct=round(100 * worst.gap, 1),
                value=worst.value,
                baseline=worst.baseline,
                unit=worst.metric.unit if worst.metric else None,
            )
        )
    return sorted(gaps, key=lambda gap: (gap.value is not None, -gap.gap_pct))


def _recorded_causes(node: Digest, shortfalls: Sequence[SlowDevice]) -> list[str]:
    """Those of each low figure, the worst first, and then all that its health found."""
    recorded = Node.of(open_result(node.path, samples=False))
    found: list[tuple[str, str | None]] = []
    worst_first = sorted(shortfalls, key=lambda each: -each.gap)
    slow = grouped(worst_first, lambda each: each.device)
    for device, own in slow.items():
        whole = {each.section for each in own if not each.metric}
        metrics = [each.metric for each in own if each.metric]
        metrics += (metric for metric in node.values[device] if metric.section in whole)
        benchmarks = dict.fromkeys(metric.benchmark or "" for metric in metrics)
        found += ((cause, device) for cause in likely_causes(recorded, device, benchmarks))
    health = recorded.qualification.health
    for each in health.findings if health else []:
        if (cause := each.cause or _CAUSE_OF_FINDING.get(each.code)) in CAUSES:
            found.append((str(cause), each.device))
    said = []
    for cause, pairs in grouped(found, lambda pair: pair[0]).items():
        devices = [device for _, device in pairs if device not in (None, "cpu")]
        said.append(CAUSES[cause] + (f" ({devices_text(devices)})" if devices else ""))
    # One GPU's cause must not seem to explain another's.
    unexplained = slow.keys() - {device for _, device in found}
    rest = [devices_text(sorted(filter(None, unexplained)))] if any(unexplained) else []
    rest += (
        dict.fromkeys(f"its {each.section}" for each in slow[None]) if None in unexplained else ()
    )
    if said and rest:
        said.append(f"none shows for {' or '.join(rest)}")
    return said


def _cause(
    node: Digest, shortfalls: Sequence[SlowDevice], differences: Sequence[Variant]
) -> str | None:
    """From its telemetry, else from what is different about it."""
    if node.is_qualification and (causes := _recorded_causes(node, shortfalls)):
        return "; ".join(causes)
    if not shortfalls:
        return None
    if node.disturbed:
        return "other processes on the node"
    own = [
        f"{each.name} is {each.value or 'absent'}, not {each.usual or 'absent'}"
        for each in differences
        if node.name in each.nodes
    ]
    return f"unknown, but its {'; '.join(own[:3])}" if own else None


def _differences(digests: Sequence[Digest]) -> Iterator[Variant]:
    for fact in dict.fromkeys(name for each in digests for name in each.facts):
        by_value = defaultdict(list)
        for each in digests:
            by_value[each.facts.get(fact)].append(each.name)
        usual, *others = sorted(by_value, key=lambda value: -len(by_value[value]))
        if "VISIBLE_DEVICES" not in fact:  # They hold each node's own UUIDs.
            yield from (Variant(name=fact, usual=usual, value=v, nodes=by_value[v]) for v in others)
