"""The sections of a qualification's report."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from statistics import median

from jido.analysis.comparison.compare import with_cases
from jido.analysis.grouping import grouped
from jido.analysis.health.node_checks import Node
from jido.analysis.health.performance_checks import CAUSES
from jido.network_faults import SET_UP
from jido.report import charts, rooflines, scorecard, units
from jido.report.document import (
    Block,
    Cell,
    Fact,
    Facts,
    Note,
    Section,
    Table,
    Tiles,
    Tone,
    at_most,
)
from jido.report.documents import parts
from jido.schema.qualification import Qualification
from jido.schema.result import Case, Result
from jido.wording import some

_NOTABLE_GAP = 0.05

_SEVERITY = ("fail", "warn", "not_checked", "pass")
_MAX_FINDINGS = 40


def facts(result: Result) -> Iterator[Fact]:
    node = Node.of(result)
    if len(node.qualification.scores.per_gpu) > 1:
        yield "Weakest GPU", _weakest(node.qualification)
    if node.gpus and node.qualification.options.needs_pytorch:
        yield "Peaks", _peaks(node)
        yield "Throttled", _throttled(node)
        yield "Power-capped", _capped(node)


def _weakest(qualification: Qualification) -> Cell:
    gpus = qualification.scores.per_gpu
    indices = {
        "Ornn-I": {gpu.device: gpu.ornn_i for gpu in gpus},
        "Ornn-T": {gpu.device: gpu.ornn_t for gpu in gpus},
    }
    lowest: list[tuple[str, str]] = []
    unknown, gaps = [], [0.0]
    for name, given in indices.items():
        scores = {device: score for device, score in given.items() if score is not None}
        if unscored := [device for device in given if device not in scores]:
            unknown.append(f"Unknown by {name}, which {scorecard.devices_text(unscored)} lacks.")
        elif len(scores) > 1:
            device = min(scores, key=scores.__getitem__)
            own = scores.pop(device)
            usual = median(scores.values())
            gaps.append(1 - own / usual if usual > 0 else 0.0)
            gap = f"{units.share(gaps[-1])} under the other GPUs' median"
            lowest.append((device, f"{name} {scorecard.floored(own)} ({gap})"))
    said = [
        f"{device}, with {' and '.join(text for _, text in own)}."
        for device, own in grouped(lowest, lambda pair: pair[0]).items()
    ]
    tone: Tone = "warn" if unknown or max(gaps) >= _NOTABLE_GAP else ""
    return Cell(units.words(*said, *unknown), tone)


def _peaks(node: Node) -> Cell:
    peaks = [(scorecard.peaks(node.qualification, gpu.id), gpu) for gpu in node.gpus]
    said = []
    for at, (what, unit) in enumerate((("temperature", "°C"), ("power", "W"))):
        if not (read := [(value, gpu) for own, gpu in peaks if (value := own[at])]):
            said.append(f"the {what} was not read")
            continue
        value, gpu = max(read, key=lambda pair: pair[0])
        limit = unit == "W" and gpu.power_limit_w and f"(limit {gpu.power_limit_w:.0f} W)"
        said.append(units.words(f"{value:.0f} {unit}", len(peaks) > 1 and f"on {gpu.id}", limit))
    text = ", and ".join(said)
    return Cell(f"{text[0].upper()}{text[1:]}.")


def _longest(node: Node, device: str, reason: str) -> tuple[float, str]:
    """The largest share of a step for which this held the clock down, and that step."""
    shares = (
        ((each.reasons or {}).get(reason, 0.0), step.benchmark)
        for step, each in node.conditions(device)
    )
    return max(shares, default=(0.0, ""))


def _unread(node: Node) -> list[str]:
    return [
        gpu.id
        for gpu in node.gpus
        if all(each.reasons is None for _, each in node.conditions(gpu.id))
    ]


def _answer(node: Node, said: list[str], tone: Tone, otherwise: str) -> Cell:
    """No is said only where every GPU was watched."""
    if unread := _unread(node):
        names = scorecard.devices_text(unread)
        unknown = f"Unknown for {names}: the reasons for a low clock were not read."
        return Cell(units.words(*said, unknown), "warn")
    return Cell(units.words(*said), tone) if said else Cell(otherwise)


def _throttled(node: Node) -> Cell:
    said = []
    for gpu in node.gpus:
        for reason in ("heat", "hardware_slowdown"):
            share, step = _longest(node, gpu.id, reason)
            if share:
                said.append(f"{gpu.id}, for {units.share(share)} of {step}, by {CAUSES[reason]}.")
    health = node.qualification.health
    findings = health.findings if health else []
    flagged = [each.device for each in findings if each.code == "throttled"]
    if flagged and not said:
        said.append(f"{scorecard.devices_text(flagged)}: see Health.")
    elif said and health and not flagged:
        said.append("That was too brief to count against its health.")
    otherwise = "No. Neither heat nor the hardware held a GPU's clock down under load."
    return _answer(node, said, "warn" if flagged or not health else "", otherwise)


def _capped(node: Node) -> Cell:
    lowered = [gpu for gpu in node.gpus if gpu.power_is_lowered]
    said = [
        f"The limit of {scorecard.devices_text([gpu.id for gpu in own])} is lowered "
        f"to {limit:.0f} W from {usual:.0f} W."
        for (limit, usual), own in grouped(
            lowered, lambda gpu: (gpu.power_limit_w or 0, gpu.default_power_limit_w or 0)
        ).items()
    ]
    if reached := [gpu.id for gpu in node.gpus if _longest(node, gpu.id, "power_cap")[0]]:
        names = scorecard.devices_text(reached)
        usual_thing = "" if lowered else ", as a busy GPU normally does"
        said.append(f"{names} ran at the power limit{usual_thing}.")
    otherwise = "No. Every GPU stayed under its power limit."
    return _answer(node, said, "warn" if lowered else "", otherwise)


def sections(result: Result, evidence: Sequence[Case], brief: bool) -> Iterator[Section]:
    qualification = result.qualified
    yield Section("", _scorecard(result, qualification))
    gpus = list(facts(result))
    yield Section("GPUs", [Facts(gpus)] if gpus else [])
    yield Section("Health", _health(result, qualification))
    yield Section("Benchmarks", _benchmarks(result, brief), narrow=True)
    yield Section("Devices", _devices(result, qualification), narrow=True)
    if not brief:
        yield from _charts(result, qualification, evidence)
    yield Section("Manifest", _manifest(result, qualification, brief))
    if not brief:
        yield parts.machine_section(result)


def _charts(
    result: Result, qualification: Qualification, evidence: Sequence[Case]
) -> Iterator[Section]:
    soaked = any(step.benchmark == "soak" for step in qualification.steps)
    note = "The soak is shaded." if soaked else ""
    yield parts.plot_section(
        "Thermal traces", charts.traces(qualification, result.machine.devices), 3, note
    )
    yield replace(parts.plot_section("Sweeps", charts.sweep_curves(result), 1), narrow=True)
    plots = rooflines.of_result(_weakest_first(result, qualification), evidence)
    yield replace(parts.plot_section("Roofline", plots, 1), narrow=True)


def _weakest_first(result: Result, qualification: Qualification) -> Result:
    totals: dict[str | None, float] = {
        each.device: (each.ornn_i or 0) + (each.ornn_t or 0)
        for each in qualification.scores.per_gpu
    }
    return with_cases(result, sorted(result.results, key=lambda case: totals.get(case.device, 0)))


def _scorecard(result: Result, qualification: Qualification) -> list[Block]:
    scores, (grade, health, *_) = qualification.scores, parts.grade_cells(result)
    graded = "quick check" if qualification.options.quick else grade.text
    tiles = [Cell(graded, grade.tone, "grade"), Cell(health.text, health.tone, "health")]
    notes = list(scores.notes)
    if scores.profile:
        tiles += [
            Cell(scorecard.floored(value), "", name, None if value is None else value / 100)
            for name, value in scorecard.indices(scores).items()
        ]
        notes = [scorecard.meaning(), scorecard.against(scores), *notes]
        notes.append("These are not Ornn's official results.")
    return [Tiles(tiles, graded=True), *map(_score_note, notes)]


def _score_note(text: str) -> Note:
    """Results hold this note with its flag, which means nothing to a site's visitor."""
    if "--reference" in text:
        return Note(text.replace("--reference", "reference"), "dim", hint="--reference gives one.")
    return Note(text, "dim")


def _health(result: Result, qualification: Qualification) -> list[Block]:
    health = qualification.health
    merged = scorecard.merged(health.findings if health else [])
    notes = [
        Note(text, parts.TONES[outcome], outcome.replace("_", " "))
        for outcome, text in sorted(merged, key=lambda pair: _SEVERITY.index(pair[0]))
    ]
    if not health:
        notes += parts.failures(result)
    elif not notes and health.verdict == "pass" and result.complete:
        notes.append(Note("No check found a fault.", "good", "pass"))
    if unread := [name for name in result.environment.not_checked if name in SET_UP]:
        text = f"The verdict leaves out what could not be read: {some(unread)}."
        notes.append(Note(text, "warn", "not checked", "Run jido info as root."))
    return [*at_most(_MAX_FINDINGS, notes + parts.machine_findings(result), hint=parts.JSON_HINT)]


def _benchmarks(result: Result, brief: bool) -> list[Block]:
    rows: list[list[Cell | str]] = []
    every = scorecard.lines(result)
    for section, lines in groupby(every, lambda line: line.section):
        rows.append(
            ["Interconnect (bus bandwidth)" if section == "interconnect" else section.title()]
        )
        for line in lines:
            tone: Tone = "bad" if line.failed else "dim"
            # On a phone, a unit in a column of its own would be parted from its figure.
            figure = [line.span, line.unit] if brief else [units.words(line.span, line.unit), ""]
            rows.append([line.name, *figure, Cell(line.detail, tone)])
    optional = [] if brief or any(line.failed for line in every) else [3]
    table = Table(["benchmark", "least to most", "", ""], rows, "<><<", optional)
    blocks: list[Block] = [table.without_empty_columns()] if rows else []
    if (storage := result.qualified.storage) and any(line.section == "storage" for line in every):
        how = (
            "measured past the page cache"
            if storage.direct
            else "and the page cache may have answered"
        )
        blocks.append(
            Note(f"The storage is {storage.file_system or 'of an unknown kind'}, {how}.", "dim")
        )
    return blocks


def _devices(result: Result, qualification: Qualification) -> list[Block]:
    if len(qualification.devices) < 2 or not qualification.options.needs_pytorch:
        return []
    header, rows = scorecard.device_rows(result)
    if qualification.options.quick:
        kept = [
            n for n, name in enumerate(header) if name not in ("Ornn-I", "Ornn-T", "fp8", "peer")
        ]
        header, *rows = ([row[n] for n in kept] for row in (header, *rows))
    findings = qualification.health.findings if qualification.health else []
    tones = {
        each.device: parts.TONES[outcome]
        for outcome in ("warn", "fail")
        for each in findings
        if each.outcome == outcome
    }
    marked = [[Cell(text, tones.get(row[0], "")) for text in row] for row in rows]
    key = "Matmuls are in TFLOPS, and copies in GB/s. Colour marks a health finding."
    least_first = ("W", "°C", "peer", "host", "fp8", "copy", "bf16")
    optional = [header.index(name) for name in least_first if name in header]
    return [Table(header, marked, "<" + ">" * (len(header) - 1), optional), Note(key, "dim")]


def _manifest(result: Result, qualification: Qualification, brief: bool) -> list[Block]:
    """A tally, then each status with the steps that have it for one reason."""
    steps, checks = qualification.steps, qualification.cross_checks
    tally = Counter(step.status for step in steps)
    counts = ", ".join(f"{tally[status]} {status}" for status in ("produced", "skipped", "missing"))
    took = f", in {result.duration_s:.0f} s" if result.duration_s else ""
    notes: list[Block] = [Note(f"{units.count(len(steps), 'step')}: {counts}{took}.")]
    lacking = sorted((s for s in steps if s.status != "produced"), key=lambda step: step.status)
    for (status, reason), own in grouped(lacking, lambda step: (step.status, step.reason)).items():
        names = some((step.benchmark for step in own), 4 if brief else len(own))
        text = f"{names}: {(reason or 'its turn has not come').rstrip('.')}."
        notes.append(Note(text, "bad" if status == "missing" else "dim", status))
    if checks:
        tools = ", ".join(dict.fromkeys(each.tool for each in checks))
        gap = max(abs(c.ours - c.theirs) / (max(c.ours, c.theirs) or 1) for c in checks)
        notes.append(Note(f"Cross-checked with {tools}: {gap:.0%} apart at most."))
    return notes
