"""What launchers put around a tool's output, to say which host or task printed each line."""

import re
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

_HOST = r"\w[\w.@,\[\]-]{0,252}"
_TIME = r" *(?:\d{4}-\d\d-\d\dT[\d:.]{8,18}Z(?: |$))?"
_STREAM = r"\[[\w@,.:-]{1,80}\](?:\[[\w.:-]{1,80}\])?<std(?:out|err)>:"
# What Docker and CI, Open MPI, torchrun, srun, MPICH and a quoted reply put before each line.
_TAG = re.compile(
    rf"{_TIME}(?:{_STREAM}|\[(?:rank|default)\d{{1,6}}\]:|(?:(\d{{1,6}}:|\[\d{{1,6}}\])|>)(?= |$))?"
)
_BEFORE = rf"{_TIME}(?:> )?"
_TASK = re.compile(
    rf"{_BEFORE}(?:(\d{{1,6}}):(?= |$)|\[(\d{{1,6}})\](?= |$)|\[(?:rank|default)(\d{{1,6}})\]:"
    r"|\[[\w@.:-]{1,80},(\d{1,6})\](?:\[[\w.:-]{1,80}\])?<std(?:out|err)>:)"
)
_HOST_PREFIXES = [
    re.compile(rf"{_BEFORE}{style}(?: |$)")
    for style in (
        r"\[pod/([\w./-]{1,320})\]",  # kubectl logs --prefix
        rf"(?![\dx]+ )({_HOST}) +\|",  # Compose, and not a table's numbered row
        # pdsh and clush. The kernel's drivers and mamf-finder label their lines in the same way.
        rf"(?!(?:NVRM|amdgpu|nvidia|kernel|kern|srun|Warning|(?:geo)?mean|median|max|\d+):)({_HOST}):",
    )
]
# clush -b and dshbak
_HEADING = re.compile(rf"^ *-{{15,16}}\n *({_HOST})(?: \(\d+\))?\n *-{{15,16}}$", re.MULTILINE)
_PROMPT = re.compile(r"(?:\[?[\w.-]+@(?P<host>\w[\w.-]*)[: ][^$#]{0,200}[$#]|\$) (?P<typed>\S.*)")
_ELSEWHERE = re.compile(r"(?:sudo )?(?:ssh|(?:kubectl|docker) logs) (?:\S+@)?(\w[\w./-]*)")
_FAILURE = re.compile(
    rf" *(?:(?P<tool>pdsh|clush)(?:@[\w.-]+)?: (?P<host>{_HOST})(?: \(\d+\))?"
    rf"|srun: error: (?:{_HOST}: (?P<task>tasks? [\d,-]+))): (?P<said>.+)"
)


class LauncherFailure(NamedTuple):
    launcher: str
    host: str
    said: str


def failures(text: str) -> Iterator[LauncherFailure]:
    """A host that could not be reached has no output, and must not go unnoticed."""
    for line in filter(None, map(_FAILURE.match, text.split("\n"))):
        yield LauncherFailure(line["tool"] or "srun", line["host"] or line["task"], line["said"])


def _without_tag(line: str) -> str:
    """A launcher tags each write, and nccl-tests writes one row in three parts."""
    prefix = _TAG.match(line)
    if not (prefix and prefix[0].strip()):
        return line
    rest = re.sub(_STREAM, " ", line[prefix.end() :]).removeprefix(" ")
    if prefix[1] and rest.lstrip()[:1].isdecimal():
        return rest.replace(f"{prefix[1]} ", " ")
    return rest


def without_tags(text: str) -> str:
    return "\n".join(map(_without_tag, text.splitlines()))


def by_host(text: str) -> dict[str, str]:
    """Each host's or task's own text, and under "" the rest. Empty where nothing is labelled.

    A carriage return stays within its line: gpu-burn's progress has one prefix for many updates.
    """
    lines = [line.rstrip() for line in text.split("\n") if line.strip()]
    lines = [line for line in lines if not _FAILURE.match(line)]
    rest, *blocks = _HEADING.split("\n".join(lines))
    labelled = [("", rest), *zip(blocks[::2], blocks[1::2], strict=True)] if blocks else []
    labelled = labelled or _by_prefix(lines) or _by_command(lines)
    hosts: dict[str, list[str]] = {}
    for host, own in labelled:
        hosts.setdefault(host, []).append(own)
    return {host: "\n".join(own) for host, own in hosts.items()}


def _by_prefix(lines: Sequence[str]) -> list[tuple[str, str]]:
    for style in (_TASK, *_HOST_PREFIXES):
        prefixes = [style.match(line) for line in lines]
        # Only by starting most lines does a prefix differ from a tool's own label.
        if 2 * sum(map(bool, prefixes)) > len(lines):
            return list(map(_labelled, lines, prefixes))
    return []


def _by_command(lines: Sequence[str]) -> list[tuple[str, str]]:
    """A pasted terminal may hold a launcher's output among others, or visit hosts in turn."""
    starts = [at for at, line in enumerate(lines) if not at or _PROMPT.match(line)]
    labelled: list[tuple[str, str]] = []
    for start, end in pairwise([*starts, len(lines)]) if starts[1:] else ():
        prompt, own = _PROMPT.match(lines[start]), lines[start:end]
        named = prompt and _ELSEWHERE.match(prompt["typed"])
        host = named[1] if named else (prompt and prompt["host"]) or ""
        labelled += _by_prefix(own) or [(host, line) for line in own]
    return labelled if len({host for host, _ in labelled} - {""}) > 1 else []


def _labelled(line: str, prefix: re.Match[str] | None) -> tuple[str, str]:
    if prefix is None:
        return "", line
    if prefix.re is _TASK:  # Its tag stays, since it may come again within the line.
        return f"task {int(prefix[prefix.lastindex or 0])}", line
    return prefix[1], line[prefix.end() :]
