"""Each node's state while a fleet runs: a live table, or off a terminal a line for each change."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Group
from rich.live import Live
from rich.text import Text

from jido.cli.output import stderr, tell
from jido.report.document import Cell, Table, Tone
from jido.report.terminal_layout import draw
from jido.report.units import plain, shortened
from jido.schema.fleet import Roster

_TONES: dict[str, Tone] = {
    "lost": "bad",
    "running": "",
    "waiting": "dim",
    "cancelled": "warn",
    "done": "good",
}


def table(roster: Roster, phase: str, width: int, height: int) -> list[Text]:
    """Where not all fit, those that need attention come first."""
    nodes, order = list(roster.nodes.items()), list(_TONES)
    tally = Counter[str](member.state for _, member in nodes)
    room = max(height - 3, 1)
    if len(nodes) > room:
        nodes.sort(key=lambda each: order.index(each[1].state))
    shown = {name: shortened(name, width // 2) for name, _ in nodes[:room]}
    # A detail that wrapped would push nodes off the screen.
    most = max(width - max(map(len, shown.values()), default=0) - len("  cancelled  "), 9)
    rows: list[list[Cell | str]] = [
        [shown[name], Cell(each.state, _TONES[each.state]), shortened(each.detail or "", most)]
        for name, each in nodes[:room]
    ]
    counts = ", ".join(f"{tally[state]:,} {state}" for state in order if tally[state])
    head = Text(plain(". ".join(filter(None, [counts, phase]))), "bold")
    return [head, *draw(Table(["", "", ""], rows, "<<<"), width)]


@contextmanager
def live_view(roster: Roster) -> Iterator[Callable[[str], None]]:
    console = stderr()
    if console.is_interactive:
        with Live(console=console, auto_refresh=False, transient=True) as live:
            yield lambda phase: live.update(
                Group(*table(roster, phase, *console.size)), refresh=True
            )
        return
    told: dict[str, str] = {}

    def log(phase: str) -> None:
        for name, member in list(roster.nodes.items()):
            if member.state != told.get(name, "waiting"):
                told[name] = member.state
                why = f" ({member.detail})" if member.detail and member.state != "running" else ""
                tell(f"{name}: {member.state}{why}")
        if phase != told.get("", ""):
            told[""] = phase
            if phase:
                tell(phase)

    yield log
