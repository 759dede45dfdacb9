"""One function of jido's as source that runs without jido: with every definition that it uses."""

import ast
import re
import symtable
import sys
from collections import defaultdict
from functools import cache
from pathlib import Path

_ROOT = Path(__file__).parents[3]


def _file(module: str) -> Path | None:
    path = _ROOT.joinpath(*module.split("."))
    return next((x for x in (path.with_suffix(".py"), path / "__init__.py") if x.is_file()), None)


@cache
def _names(module: str) -> dict[str, str | tuple[str | None, ast.alias]]:
    """Each top-level name's source, or the module and the clause that it is imported by."""
    text = (_file(module) or Path(module)).read_text("utf-8")
    found: dict[str, str | tuple[str | None, ast.alias]] = {}
    for node in ast.parse(text).body:
        first = min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))
        source = "\n".join(text.split("\n")[first - 1 : node.end_lineno])
        if isinstance(node, ast.Import | ast.ImportFrom):
            origin = getattr(node, "module", None)
            found.update({(x.asname or x.name).split(".")[0]: (origin, x) for x in node.names})
        elif isinstance(node, ast.FunctionDef | ast.ClassDef):
            found[node.name] = source
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            names = (each for each in ast.walk(node) if isinstance(each, ast.Name))
            found.update({each.id: source for each in names if isinstance(each.ctx, ast.Store)})
    return found


def _globals_in(table: symtable.SymbolTable) -> list[str]:
    own = [x.get_name() for x in table.get_symbols() if x.is_global() and x.is_referenced()]
    return own + [name for inner in table.get_children() for name in _globals_in(inner)]


def bundled(entry_module: str, entry: str) -> tuple[str, str]:
    """Its imports, and its definitions with each after those that it uses."""
    imports: dict[str | None, set[str]] = defaultdict(set)
    homes: dict[str, str] = {}
    definitions: list[str] = []

    def add(module: str, name: str) -> None:
        if name.isidentifier() and name[0] != "_" and isinstance(own.get(name), str):
            module = entry_module
        found = _names(module).get(name)
        if isinstance(found, tuple):
            origin, clause = found
            if origin and origin.split(".")[0] == "jido":
                add(origin, clause.name)
            else:
                imports[origin].add(ast.unparse(clause))
        elif found and name not in homes:
            homes[name] = module
            define(module, found)
        elif found and found != _names(homes[name])[name]:
            raise NameError(f"{module} and {homes[name]} both define {name}")

    def define(module: str, source: str) -> None:
        for name in _globals_in(symtable.symtable(source, module, "exec")):
            found = _names(module).get(name)
            if isinstance(found, tuple) and _file(inner := f"{found[0]}.{found[1].name}"):
                member = re.compile(rf"(?<![\w.]){name}\.(\w+)")  # Of one of jido's modules.
                if inner.startswith("jido."):
                    for each in member.findall(source):
                        add(inner, each)
                    source = member.sub(r"\1", source)
                    continue
            add(module, name)
        if source not in definitions:
            definitions.append(source)

    own = _names(entry_module)
    add(entry_module, entry)
    lines = [f"import {clause}" for clause in sorted(imports.pop(None, ()))]
    lines += [f"from {x} import {', '.join(sorted(imports[x]))}" for x in sorted(imports, key=str)]
    standard = [x for x in lines if x.split()[1].split(".")[0] in sys.stdlib_module_names]
    ordered = [*standard, "", *(each for each in lines if each not in standard)]
    text = re.sub(r"  # (type: ignore|noqa).*", "", "\n\n\n".join(definitions))
    return "\n".join(ordered), text
