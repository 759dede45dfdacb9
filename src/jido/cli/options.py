"""Options that several commands take, and the flags of those that a model declares."""

import pkgutil
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from itertools import starmap
from typing import TYPE_CHECKING, Any

import click

if TYPE_CHECKING:
    from pydantic.fields import FieldInfo

Command = Callable[..., Any]
Completion = Callable[[list[click.Parameter]], list[click.Parameter]]

many = partial(click.option, multiple=True)
switch = partial(click.option, is_flag=True)

CASE_FAILED = 2
GATE_FAILED = 3
_MAX_SHOWN = 10


class LazyCommand(click.Command):
    """Completes its parameters when they are first needed: `jido --help` must not load pydantic."""

    def __init__(self, *arguments: Any, complete: Completion, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self._own, self._complete = vars(self).pop("params"), complete

    @cached_property
    def params(self) -> list[click.Parameter]:  # type: ignore[override]
        return self._complete(self._own)


def declared_command(model: str, epilog: str) -> Callable[[Command], LazyCommand]:
    """A command with the options of `model`, given as MODULE:CLASS, before its own."""

    def complete(own: list[click.Parameter]) -> list[click.Parameter]:
        return [*starmap(_flag, pkgutil.resolve_name(model).offered().items()), *own]

    return click.command(cls=LazyCommand, complete=complete, epilog=epilog)


def _flag(name: str, field: "FieldInfo") -> click.Option:
    """It passes on what was typed, for the model to read."""
    from jido.config.declaration import flag_of

    flag, meaning = flag_of(name), field.description
    if field.title:
        repeats = field.default_factory is not None
        return click.Option([flag], metavar=field.title, multiple=repeats, help=meaning)
    both = f"{flag}/{flag_of(f'no_{name}')}" if field.default is None else flag
    return click.Option([both], is_flag=True, default=field.default, help=meaning)


def together(*options: Callable[[Command], Command]) -> Callable[[Command], Command]:
    def add(command: Command) -> Command:
        for option in reversed(options):
            command = option(command)
        return command

    return add


scoring_options = together(
    click.option(
        "--profile",
        metavar="NAME",
        help="The references to score against: h100-sxm (the default) or ornn-0.2.",
    ),
    click.option(
        "--reference",
        metavar="RESULT",
        help="Score against the result of a node that you know to be good.",
    ),
)


def examples(*commands: str) -> str:
    """The end of a command's help. The mark keeps click from wrapping the lines."""
    title = "Examples:" if len(commands) > 1 else "Example:"
    return "\n".join(["\b", title, *(f"  {each}" for each in commands)])


def gate_exit_code(faults: Sequence[str], reach: str | None = None) -> int:
    from jido.cli.output import tell

    if reach:
        tell(reach)
    for fault in faults[:_MAX_SHOWN]:
        tell(f"Gate failed: {fault}", "red")
    if len(faults) > _MAX_SHOWN:
        tell(f"Gate failed: and {len(faults) - _MAX_SHOWN} more", "red")
    return GATE_FAILED if faults else 0
