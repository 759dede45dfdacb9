"""Sections and cells that several kinds of report have."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import islice
from statistics import geometric_mean

from jido.analysis.comparison.ranking import Ranked
from jido.analysis.filters import Filter
from jido.analysis.grouping import grouped
from jido.analysis.shares import memory_gbs
from jido.analysis.totals import tallies, weighted_totals
from jido.report import devices, scorecard, units, view
from jido.report.chart import Plot
from jido.report.document import Cell, Facts, Note, Plots, Section, Table, Tone, at_most
from jido.schema.result import Case, Result, Ruling
from jido.wording import some

TONES: dict[str | None, Tone] = {
    **dict.fromkeys(("faster", "fastest", "pass", "Premium", "Standard", "matches"), "good"),
    **dict.fromkeys(("inconclusive", "warn", "not_checked", "incomplete"), "warn"),
    **dict.fromkeys(("slower", "fail", "Below", "mismatch", "implausible"), "bad"),
}
EMULATED = "* is emulated: stored in that dtype and computed in another. It never ranks as native."

UNSETTLED = (
    "A gap is inconclusive where too few tasks show it beyond noise and luck. To settle one, run "
    "those two alone with a larger --budget."
)

SLOW_EMULATION = "emulated, so run at the smallest shape only"

JSON_HINT = "--json has them all."

_MAX_PROBLEMS = 8
_MAX_REASONS = 100


def toned(word: str | None, missing: str = "", note: str = "") -> Cell:
    return Cell(word.replace("_", " ") if word else missing, TONES.get(word, ""), note)


def status_cell(case: Case) -> Cell:
    return Cell(case.status.replace("_", " "), "bad" if case.failed else "dim")


def unranked_cell(case: Case) -> Cell:
    if case.status != "ok":
        return status_cell(case)
    return Cell("emulated*" if case.emulated else "not ranked", "dim")


def share_cell(
    own: Sequence[Ranked],
    ranked: Sequence[Ranked],
    tasks: int,
    flops: str,
    peers: Sequence[Case],
    notation: Callable[[float], str] = units.share,
) -> Cell:
    """A backend's or a machine's speed over `tasks` tasks, of which `ranked` has its rows.

    `peers` are the cases of its whole line of the table, which has one unit.
    """
    if failed := [each.row.case for each in own if each.row.case.failed]:
        return Cell(status_cell(failed[0]).text, "bad", f"{len(failed)} of {len(own)}")
    if not ranked:
        best = view.best([each.row.case for each in own])
        rate = view.rate_text(best, flops, peers) if best and view.rate(best) else ""
        return replace(unranked_cell(best), note=rate) if best else Cell("")
    share = 1 / geometric_mean([each.behind.ratio for each in ranked if each.behind])
    places, text = {each.place for each in ranked}, notation(share)
    if "inconclusive" in places:
        text += "?"
    partly = len(ranked) < tasks and f"{len(ranked)} of {tasks}"
    note = units.joined(places == {"same"} and "same", _grounds(ranked, flops, peers), partly)
    if ranked[0].row.case.emulated:
        return Cell(f"{text}*", "dim", note)
    return Cell(text, "", note, share)


def _grounds(ranked: Sequence[Ranked], flops: str, peers: Sequence[Case]) -> str:
    """The figures that a share follows from. One task's best rate could contradict it."""
    mean = "mean " if ranked[1:] else ""
    if any(each.call_times_s for each in ranked):
        pairs = (
            each.call_times_s or (each.row.seconds / each.behind.ratio, each.row.seconds)
            for each in ranked
            if each.behind
        )
        first, own = (units.duration(geometric_mean(side)) for side in zip(*pairs, strict=True))
        how = "by" if all(each.call_times_s for each in ranked) else "partly by"
        return f"{mean}{own} against {first}, {how} call time"
    in_flops = [case for case in peers if case.tflops and case.bound != "memory"][:1]
    rates = [rate for each in ranked if (rate := view.shown_rate(each.row.case, in_flops))]
    if len(rates) < len(ranked) or len({unit for _, unit in rates}) > 1:
        return ""
    return mean + units.rate(geometric_mean(value for value, _ in rates), rates[0][1], flops)


def shares_key(cases: Iterable[Case]) -> str:
    return units.words(
        "Speed as a share of each task's fastest. It and the figure beside it are geometric means "
        "over the tasks that it finished. ? marks one that is inconclusive at some task.",
        any(case.emulated for case in cases) and EMULATED,
    )


def methods_note(cases: Iterable[Case | None]) -> list[Note]:
    return [Note(text, "dim")] if (text := view.mixed_methods(cases)) else []


def present(sections: Iterable[Section]) -> list[Section]:
    return [section for section in sections if section.blocks]


def filter_notes(only: Filter) -> list[Note]:
    chosen = (f"{kind} {' or '.join(own)}" for kind, own in only.words.items() if own)
    text = f"Only the cases with {' and '.join(chosen)} are shown and ranked."
    return [Note(text, "warn", "filtered")] if only else []


def plot_section(title: str, plots: Iterable[Plot], most: int, note: str = "") -> Section:
    """Drawing takes time, and nobody reads a hundred charts."""
    remaining = iter(plots)
    shown = list(islice(remaining, most))
    if more := sum(1 for _ in remaining):
        note += f" {units.count(more, 'more chart')} left out."
    hint = "Filters such as --bench pick others." if more else ""
    notes = [Note(note.strip(), "dim", hint=hint)] if note else []
    return Section(title, [Plots(shown), *notes] if shown else [])


def identity(result: Result) -> str:
    imported = result.qualification and result.qualification.imported_from
    return f"from {imported}" if imported else f"machine {result.machine.id}"


def hardware(result: Result) -> str:
    machine = result.machine
    return units.joined(
        machine.cpu.model,
        machine.cpu.usable_cores and units.count(machine.cpu.usable_cores, "usable core"),
        machine.memory_bytes and units.size(machine.memory_bytes),
    )


def ceilings(result: Result) -> list[Note]:
    """A line for each thread count."""
    notes = []
    for each in result.ceilings:
        tflops = {dtype: rate for dtype, rate in each.tflops.items() if rate}
        flops = units.flops_unit(tflops.values())
        said = [f"{dtype} {units.rate(rate, 'TFLOPS', flops)}" for dtype, rate in tflops.items()]
        gbs = memory_gbs(each)
        said = said or ["compute unknown"]
        said.append(f"memory {units.three_digits(gbs)} GB/s" if gbs else "memory unknown")
        threads = units.count(each.threads, "thread")
        notes.append(Note(f"CPU limits on {threads}: {', '.join(said)}.", "dim"))
    return notes


def totals(result: Result) -> Section:
    """The time of a workload whose cases have counts, the shortest first."""
    found = sorted(weighted_totals(result.results), key=lambda x: (x.time_s is None, x.time_s or 0))
    threads_vary = len({each.threads for each in found}) > 1
    rows: list[list[Cell | str]] = [
        [
            each.dtype or "",
            units.joined(
                view.starred(each.backend, each.emulated) + view.on(each.device),
                threads_vary and f"threads={each.threads}",
            ),
            units.duration(each.time_s) if each.time_s is not None else Cell("unknown", "dim"),
            Cell(
                f"{units.count(each.missing, 'case')} without a time" if each.missing else "", "dim"
            ),
        ]
        for each in found
    ]
    table = Table(["dtype", "backend", "total", ""], rows, "<<><").without_empty_columns()
    key = "Each case's median times its count. For a model this is an estimate: engines fuse."
    key += f" {EMULATED}" if any(each.emulated for each in found) else ""
    key += "" if result.complete else " The run is unfinished, so each total may lack cases."
    counted = (case for case in result.results if case.count is not None)
    notes = [Note(key, "dim"), *methods_note(counted)]
    return Section("Weighted total", [table, *notes] if rows else [])


def solutions(result: Result) -> list[Note]:
    notes, found = [], tallies(result)
    for each in found:
        case, tried = each.first, max(each.tried, 1)
        who = units.words(case.label, len(found) > 1 and case.dtype) + view.on(case.device)
        text = f"{who}: {each.right} of {units.count(each.tried, 'solution')} right"
        text += f" ({each.right / tried:.0%})"
        if each.faster is not None:
            than = f" than {each.baseline}" if each.baseline else ""
            text += f"; {each.faster} right and faster{than} ({each.faster / tried:.0%})"
        text = units.words(
            f"{text}.",
            each.unproven
            and f"{each.unproven} passed a check that proves nothing, or beat the machine's limit.",
            each.left_out
            and f"{units.count(each.left_out, 'problem')} had no solution or did not run.",
        )
        notes.append(Note(text))
    return notes


def machine_section(result: Result) -> Section:
    machine, environment = result.machine, result.environment
    pairs = devices.host_pairs(machine, environment)
    for ids, name, details in devices.device_facts(machine.devices):
        said = (
            f"{label}: {text}" for label, text in details.items() if text and label != "address"
        )
        pairs.append((ids, ". ".join([name, *said])))
    backends = (
        f"{name} {each.version or ''}".strip()
        for name, each in environment.backends.items()
        if each.available
    )
    own = {"Python": environment.python, "jido": environment.jido}
    versions = (f"{name} {version}" for name, version in own.items() if version)
    pairs += [("software", units.joined(*versions)), ("backends", ", ".join(backends))]
    return Section("Machine", [Facts([(name, text) for name, text in pairs if text])])


def _about(cases: Sequence[Case]) -> str:
    if len(cases) == 1:
        return view.full_name(cases[0])
    who, what = (some(map(name, cases)) for name in (view.label_of, view.work))
    return f"{units.count(len(cases), 'case')} ({who}; {what})"


def _said_once(found: Iterable[tuple[str, str, Case]], tone: Tone, badge: str = "") -> list[Note]:
    """Each kind is said once. Messages hold each case's own numbers, so the first is quoted."""
    notes = []
    for own in grouped(found, lambda each: each[0]).values():
        (_, message, first), cases = own[0], [case for _, _, case in own]
        lead = ", the first: " if any(other != message for _, other, _ in own) else ": "
        text = _about(cases) + (lead + message if message else "")
        notes.append(Note(text, tone, badge or status_cell(first).text))
    return notes


def failures(result: Result) -> list[Note]:
    failed = (case for case in result.results if case.failed)
    found = ((c.reason or "", c) for c in failed)
    return _said_once(
        ((f"{c.status} {c.label} {view.cause_of(why)}", why, c) for why, c in found), "bad"
    )


def problems(result: Result) -> list[Note]:
    """The worst first."""
    failed = at_most(_MAX_REASONS, failures(result), "all are under Cases")
    return [*nothing_ran(result), *failed, *warnings(result)]


def contention(cases: Iterable[Case], effect: str) -> list[Note]:
    """One warning if any case was contended. `effect` says what that does to the report."""
    found = [
        (code, message, case)
        for case in cases
        for code, message in view.warnings_of(case)
        if code == "contended"
    ]
    notes = _said_once(found, "warn", "contended")
    return [replace(note, text=f"{effect} {note.text}") for note in notes]


def warnings(result: Result, but: str = "") -> list[Note]:
    """Those of its cases, less any with the code `but`, then those of its machine."""
    every = ((*warning, case) for case in result.results for warning in view.warnings_of(case))
    warned = [each for each in every if each[0] != but]
    wrong = _said_once((each for each in warned if each[0] == "wrong_elsewhere"), "bad", "unranked")
    others = _said_once((each for each in warned if each[0] != "wrong_elsewhere"), "warn", "warn")
    return [
        *wrong,
        *at_most(_MAX_PROBLEMS, others, "all are under Cases"),
        *machine_warnings(result),
    ]


def machine_warnings(result: Result) -> list[Note]:
    return at_most(_MAX_PROBLEMS, machine_findings(result), hint=JSON_HINT)


def nothing_ran(result: Result) -> list[Note]:
    if any(case.status == "ok" for case in result.results):
        return []
    return [Note("No case gave a sound result, so this says nothing of speed.", "bad", "no result")]


def why_not_run(case: Case) -> str:
    if view.is_slow_emulation(case):
        return SLOW_EMULATION
    return case.reason or "no reason was recorded"


def not_run(result: Result) -> list[Note]:
    """Each case that was skipped or is unsupported counts under its own reason."""
    left = [(why_not_run(c), c) for c in result.results if c.status != "ok" and not c.failed]
    left.sort(key=lambda pair: pair[1].status)
    notes = _said_once(((f"{c.status} {view.cause_of(why)}", why, c) for why, c in left), "dim")
    return at_most(_MAX_REASONS, notes, "all are under Cases")


def machine_findings(result: Result) -> list[Note]:
    return [Note(each.message, "warn", "machine") for each in result.environment.findings]


def unfinished(result: Result) -> list[Note]:
    if result.complete or (result.qualification and result.qualification.imported_from):
        return []
    hint = f"jido {result.kind} --resume FILE measures the rest."
    if not result.results:
        hint += " If the file was copied, bring its .journal file too."
    return [Note("Cases may be missing.", "warn", "unfinished", hint)]


def why_inconclusive(rulings: Iterable[Ruling]) -> list[Note]:
    """Each cause once, with what would settle it."""
    whys = [each.why for each in rulings]
    return [
        Note(f"Inconclusive{f' in {count:,} of {len(whys):,}' if whys[1:] else ''}: {why}", "warn")
        for why, count in Counter(filter(None, whys)).most_common()
    ]


def not_slower(same: Sequence[str], inconclusive: Sequence[str]) -> list[str]:
    """Those beside the fastest, in the same words wherever it is named."""
    named = {"same": same, "inconclusive": inconclusive}
    return [f"{verdict}: {', '.join(names)}" for verdict, names in named.items() if names]


def grade_cells(result: Result) -> list[Cell]:
    """The grade, health, both indices, and what they were scored against."""
    scores, health = result.qualified.scores, result.qualified.health
    return [
        toned(scores.grade, "not graded"),
        toned(health.verdict if health else "not_checked"),
        *(Cell(scorecard.floored(each)) for each in (scores.ornn_i, scores.ornn_t)),
        Cell(scorecard.profile_name(scores.profile) if scores.profile else units.MISSING),
    ]


GRADE_HEADER, GRADE_ALIGN = ["grade", "health", "Ornn-I", "Ornn-T", "against"], "<<>><"
