"""All that a user's script can depend on, as one line for each promise. Run it to print them."""

import inspect
import pkgutil
import re
from importlib import import_module
from pathlib import Path

import click
from pydantic import BaseModel

import jido
import jido.ops
import jido.schema
from jido.cli.main import group
from jido.server.app import create_app

DOCUMENTED = {
    "jido": jido.__all__,
    "jido.ops": jido.ops.__all__,
    "jido.analysis.opening": ["open_paths"],
    "jido.report.document": ["Note", "Section"],
    "jido.report.html": ["run_page", "machines_page", "history_page", "environment"],
}


def commands(command=group, path="jido"):
    yield f"command {path}"
    context = click.Context(command, **group.context_settings)
    arguments = [each for each in command.params if isinstance(each, click.Argument)]
    for position, argument in enumerate(arguments):
        yield f"argument {path} {position}"
        if argument.nargs == -1:
            yield f"argument {path} {position} repeats"
    for option in command.get_params(context):
        if isinstance(option, click.Option):
            for name in (*option.opts, *option.secondary_opts):
                yield from (f"flag {path} {name} {trait}" for trait in _traits(option))
    for name, inner in getattr(command, "commands", {}).items():
        yield from commands(inner, f"{path} {name}")


def _traits(option):
    yield "stands alone" if option.is_flag else "takes a value"
    if option._flag_needs_value:
        yield "may omit its value"
    if not option.required:
        yield "is optional"
    if option.multiple:
        yield "repeats"
    if option.envvar:
        yield f"reads {option.envvar}"
    yield from (f"accepts {choice}" for choice in getattr(option.type, "choices", ()))


def variables():
    for path in Path(jido.__file__).parent.rglob("*.py"):
        names = re.findall(r'"(JIDO_[A-Z_]+)"', path.read_text(encoding="utf-8"))
        yield from (f"variable {name}" for name in names)


def fields():
    for found in pkgutil.walk_packages(jido.schema.__path__, "jido.schema."):
        for model in vars(import_module(found.name)).values():
            if inspect.isclass(model) and issubclass(model, BaseModel) and model is not BaseModel:
                schema = model.model_json_schema(mode="serialization")
                for field, form in schema.get("properties", {}).items():
                    yield f"field {model.__name__}.{field}"
                    for value in _values(form):
                        yield f"field {model.__name__}.{field} may be {value}"
                for member, _ in inspect.getmembers(model, lambda it: isinstance(it, property)):
                    if not hasattr(BaseModel, member):
                        yield f"property {model.__name__}.{member}"


def _values(form):
    yield from form.get("enum", [form["const"]] if "const" in form else [])
    for alternative in form.get("anyOf", []):
        yield from _values(alternative)


def routes():
    from fastapi.openapi.utils import get_openapi

    from jido.server import forms, pages

    hidden = [*pages.router.routes, *forms.router.routes]
    for route in hidden:
        for method in route.methods:
            yield f"route {method} {route.path}"
            for parameter in route.dependant.query_params:
                yield f"route {method} {route.path} takes {parameter.alias}"
    described = get_openapi(title="jido", version="1", routes=create_app(None).routes)
    for path, methods in described["paths"].items():
        for method, operation in methods.items():
            route = f"route {method.upper()} {path}"
            yield route
            yield from (f"{route} takes {each['name']}" for each in operation.get("parameters", []))
            yield from (f"{route} answers {code}" for code in operation["responses"])


def names():
    for module, exported in DOCUMENTED.items():
        for name in exported:
            value, full = getattr(import_module(module), name), f"{module}.{name}"
            yield f"name {full}"
            if callable(value) and not (inspect.isclass(value) and issubclass(value, Exception)):
                yield from (f"name {full} {each}" for each in _parameters(value))
    yield from (f"operation {name}" for name in jido.ops.OPERATIONS)


def _parameters(function):
    parameters = inspect.signature(function).parameters.values()
    for position, each in enumerate(parameters):
        if each.kind is each.VAR_KEYWORD:
            yield "takes other keywords"
        elif each.kind is not each.POSITIONAL_ONLY:
            yield f"takes {each.name}"
        if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD):
            yield f"takes {each.name} at position {position}"
        if each.default is not each.empty:
            yield f"does not need {each.name}"


def promises():
    return {line for part in (commands, variables, fields, routes, names) for line in part()}


if __name__ == "__main__":
    print("\n".join(sorted(promises())))
