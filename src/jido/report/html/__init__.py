"""Reports as one HTML file, with nothing to fetch. They read without their one script.

Each page function also takes:

- `nav`: pairs of text and address, for the bar at the top;
- `above`: `Section`s, or `Markup`, to come before the report's own;
- `title`: in place of the report's own;
- `template`: one that extends `jido/report.html`, from `environment(loader)`. It gets any other
  keyword as a variable;
- `hints`: whether to name commands and flags. By default only a page without a `template` does,
  since a site's visitor has neither the command line nor the file.
"""

import base64
import hashlib
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from importlib.resources import files
from typing import Any

from jinja2 import BaseLoader, ChoiceLoader, Environment, PackageLoader, StrictUndefined, Template
from markupsafe import Markup

from jido.analysis.filters import EVERYTHING, Filter
from jido.report.chart import Plot, Series
from jido.report.document import Document, Section, as_cell
from jido.report.documents import history, machines, run
from jido.report.units import plain
from jido.schema.result import Result

_SCRIPT = (files(__name__) / "templates" / "jido" / "page.js").read_text(encoding="utf-8")
_SCRIPT_HASH = base64.b64encode(hashlib.sha256(_SCRIPT.encode()).digest()).decode()

CONTENT_SECURITY_POLICY = (
    "default-src 'none'; style-src 'unsafe-inline'; img-src data:; "
    f"script-src 'sha256-{_SCRIPT_HASH}'"
)
"""All that a page needs. The charts carry style attributes, and no other script can run."""


def _as_text(value: object) -> object:
    """Escaping leaves control characters, and those that reverse the text after them."""
    if isinstance(value, str) and not isinstance(value, Markup):
        return "\n".join(map(plain, value.split("\n")))
    return value


def _svg(subject: Plot | Series) -> Markup:
    from jido.report.html.svg import draw, legend_mark

    return Markup(draw(subject) if isinstance(subject, Plot) else legend_mark(subject))


def environment(loader: BaseLoader | None = None) -> Environment:
    """A new environment with jido's templates, under `jido/`, and those of `loader`."""
    own = PackageLoader(__name__)
    made = Environment(
        loader=ChoiceLoader([loader, own]) if loader else own,
        autoescape=True,
        undefined=StrictUndefined,
        finalize=_as_text,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    made.filters.update(svg=_svg, cell=as_cell, kind=lambda block: type(block).__name__)
    made.globals.update(policy=CONTENT_SECURITY_POLICY, script=Markup(_SCRIPT))
    return made


_shared_environment = cache(environment)


def page(
    document: Document,
    *,
    nav: Sequence[tuple[str, str]] = (),
    above: Sequence[Section] | Markup = (),
    title: str | None = None,
    template: Template | None = None,
    hints: bool | None = None,
    **variables: Any,
) -> str:
    if not isinstance(above, str):
        document, above = replace(document, sections=[*above, *document.sections]), Markup()
    if hints is False or (hints is None and template):
        document = document.without_hints()
    template = template or _shared_environment().get_template("jido/report.html")
    return template.render(
        document=document, nav=nav, above=above, title=title or document.title, **variables
    )


def run_page(
    result: Result, *, only: Filter = EVERYTHING, ceilings: Result | None = None, **extra: Any
) -> str:
    """One result of any kind."""
    return page(run.document(result, only, ceilings), **extra)


def machines_page(
    results: Sequence[Result],
    *,
    only: Filter = EVERYTHING,
    names: Sequence[str] | None = None,
    link: machines.Link | None = None,
    **extra: Any,
) -> str:
    return page(machines.document(results, only, names, link), **extra)


def history_page(
    results: Sequence[Result],
    *,
    only: Filter = EVERYTHING,
    link: machines.Link | None = None,
    **extra: Any,
) -> str:
    return page(history.document(results, only, link), **extra)
