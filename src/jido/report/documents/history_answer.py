"""What a history opens with: how each of a machine's jobs stands against its normal."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile

from jido.analysis.comparison.history import LEAST_RUNS, Departure
from jido.analysis.comparison.ranking import operation_name
from jido.report import units, view
from jido.report.document import Note, at_most
from jido.report.documents import parts
from jido.report.measured import measured
from jido.schema.result import Result
from jido.wording import some

MAX_CHANGES = 12

_NEWEST = "the newest run"
_TAKES = f"That takes {LEAST_RUNS} earlier runs of the same cases, undisturbed by other work."

Job = Sequence[tuple[Result, Sequence[Departure]]]
"""Its runs in order of time, each with its departures."""


def answer(jobs: Sequence[Job], newest: Result) -> list[Note]:
    """The jobs that are slower come first, since a newer run of another job does not mend them."""
    judged = sorted((job for job in jobs if job[-1][1]), key=lambda job: not _is_slower(job))
    lone = len(jobs) == 1 and jobs[0][-1][0] is newest
    notes = []
    for job in judged:
        notes += _of_job(job, _NEWEST if lone else run_name(job[-1][0]))
    unjudged = [job[-1][0] for job in jobs if not job[-1][1]]
    if not any(job[-1][0] is newest for job in judged):
        notes.append(Note(f"The newest run is not held against a normal. {_TAKES}", "dim"))
    if others := [each for each in unjudged if each is not newest]:
        notes.append(Note(f"Too few runs to judge: {some(map(measured, others), 6, '; ')}.", "dim"))
    return notes


def changed(found: Sequence[Departure]) -> list[Departure]:
    """The slowest first."""
    return sorted((d for d in found if d.verdict in ("faster", "slower")), key=lambda d: d.speed)


def part(departure: Departure) -> str:
    case = departure.cases[0]
    return {
        "run": "the whole run",
        "device": case.device or "the node",
        "backend": case.label,
        "operation": operation_name(case),
        "case": view.full_name(case),
    }[departure.scope]


def run_name(result: Result) -> str:
    return f"the run of {units.moment(result.created_at)} ({measured(result)})"


def _is_slower(job: Job) -> bool:
    return any(each.verdict == "slower" for each in job[-1][1])


def _size(departure: Departure) -> str:
    return units.over_or_under(departure.speed, "its normal")


def _of_job(job: Job, name: str) -> list[Note]:
    last, (whole, *others) = job[-1]
    text = f"{name}'s speed" if name == _NEWEST else f"in {name}, the speed"
    text = view.sentence(f"{text} is {_size(whole)}")
    if whole.verdict == "inconclusive":
        text += " Chance could explain that, and could hide a small change. More runs will tell."
    elif whole.verdict != "same":
        text = units.words(text, _since(job, whole))
    failed = sum(case.failed for case in last.results)
    ran = failed + sum(case.status == "ok" and case.timing is not None for case in last.results)
    by_some = f"That is by {len(whole.cases):,} of its {ran:,} cases"
    by_some += f", and {failed:,} failed." if failed else "."
    by_some *= len(whole.cases) < ran
    notes = [
        Note(
            units.words(f"In {name}, {part(each)} is {_size(each)}.", _since(job, each)),
            parts.TONES[each.verdict],
            each.verdict,
        )
        for each in changed(others)
    ]
    overall = Note(units.words(text, by_some), parts.TONES.get(whole.verdict, ""), whole.verdict)
    began, ended = map(units.moment, whole.normal_dates)
    key = f"The normal is the median of its runs from {began} to {ended}. "
    key += f"From run to run it varies by about {whole.spread:.0%}."
    if notes and not changed([whole]):  # One slow GPU matters more than a normal mean.
        overall = replace(
            overall, text=units.words(f"As a whole, its speed is {_size(whole)}.", by_some)
        )
        return [*at_most(MAX_CHANGES, notes), overall, Note(key, "dim")]
    return [overall, *at_most(MAX_CHANGES, notes), Note(key, "dim")]


def _since(job: Job, now: Departure) -> str:
    """When the change began. An inconclusive run belongs to it, unless nearer to the normal."""

    def then(found: Sequence[Departure]) -> Departure | None:
        return next((d for d in found if (d.scope, part(d)) == (now.scope, part(now))), None)

    def agrees(each: Departure | None) -> bool:
        if each and each.verdict == "inconclusive":
            return abs(each.speed - now.speed) < abs(each.speed - 1)
        return bool(each and each.verdict == now.verdict)

    backwards = ((result, then(found)) for result, found in reversed(job) if found)
    streak = list(takewhile(lambda pair: agrees(pair[1]), backwards))
    if len(streak) < 2:
        return ""
    began = units.moment(streak[-1][0].created_at)
    return f"It has been {now.verdict} for {len(streak):,} runs, since {began}."
