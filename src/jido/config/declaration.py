"""How a command's options are declared: once, as the fields of a model.

The field `warm_cache` is the flag `--warm-cache`, the keyword `warm_cache` and a suite's key. A
result stores it if its settings have a field of that name, or of that name and `_s`.
"""

import inspect
import textwrap
from collections.abc import Callable, Mapping
from functools import wraps
from typing import Annotated, Any, ParamSpec, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError
from pydantic.fields import FieldInfo

from jido.config import values
from jido.errors import UsageError, unknown_name

Declared = TypeVar("Declared", bound="Options")
Stored = TypeVar("Stored", bound=BaseModel)
Returned = TypeVar("Returned")
Parameters = ParamSpec("Parameters")


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def option(metavar: str, help: str, default: Any = None) -> Any:
    return Field(default, title=metavar, description=help)


def many(metavar: str, help: str, empty: Callable[[], Any] = list) -> Any:
    """An option that can be repeated."""
    return Field(default_factory=empty, title=metavar, description=help)


def switch(help: str, default: bool | None = False) -> Any:
    """A flag without a value. With a default of None it has a `--no-` form too."""
    return Field(default, description=help)


def read_by(read: Callable[..., Any], *limits: Any) -> BeforeValidator:
    """Marks a field whose value is `read(given, flag, *limits)`."""
    return BeforeValidator(lambda given, info: read(given, flag_of(info.field_name), *limits))


Switch = Annotated[bool, read_by(values.truth)]
Duration = Annotated[float, read_by(values.duration)]
Items = Annotated[list[Any], BeforeValidator(values.as_list)]
Words = Annotated[list[str], read_by(values.words)]


class Options(BaseModel):
    model_config = ConfigDict(extra="forbid", defer_build=True)

    @classmethod
    def read(cls: type[Declared], given: Mapping[str, Any]) -> Declared:
        """An option that is None was not given."""
        try:
            return cls(**{name: value for name, value in given.items() if value is not None})
        except ValidationError as error:
            fault = error.errors()[0]
        name = str(next(iter(fault["loc"]), ""))
        if fault["type"] == "extra_forbidden":
            raise unknown_name("option", name, cls.offered())
        readers_own = fault.get("ctx", {}).get("error")
        raise UsageError(str(readers_own or f"{flag_of(name)}: {fault['msg']}."))

    @classmethod
    def offered(cls) -> dict[str, FieldInfo]:
        """The fields that are flags and keywords. The class's own come before those it inherits."""
        names = [*inspect.get_annotations(cls), *cls.model_fields]
        return {name: field for name in names if (field := cls.model_fields[name]).description}

    def stored_as(self, record: type[Stored], **derived: Any) -> Stored:
        """A record of the options that it has a field for, unless `derived` has that field."""
        own = {name: vars(self).get(name.removesuffix("_s")) for name in record.model_fields}
        fields = {name: value for name, value in (own | derived).items() if value is not None}
        return record(**fields)


def with_keywords(
    declared: type[Options],
) -> Callable[[Callable[Parameters, Returned]], Callable[Parameters, Returned]]:
    """Name what a function's `**options` are, in its signature and its help, and refuse others."""

    def decorate(function: Callable[Parameters, Returned]) -> Callable[Parameters, Returned]:
        signature = inspect.signature(function)
        *own, _ = signature.parameters.values()
        meanings = []
        for name, field in declared.offered().items():
            default = None if field.default_factory else field.default
            own.append(inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default))
            meanings += textwrap.wrap(f"{name}: {field.description}", 96, subsequent_indent="    ")
        signature = signature.replace(parameters=own)

        @wraps(function)
        def checked(*arguments: Parameters.args, **keywords: Parameters.kwargs) -> Returned:
            if unknown := [name for name in keywords if name not in signature.parameters]:
                raise unknown_name("keyword", unknown[0], signature.parameters)
            return function(*arguments, **keywords)

        checked.__doc__ = "\n".join([inspect.getdoc(function) or "", "", *meanings])
        vars(checked)["__signature__"] = signature
        return checked

    return decorate
