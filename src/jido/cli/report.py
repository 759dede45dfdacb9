import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

import click

from jido.cli.options import examples, many, scoring_options, switch, together
from jido.errors import JidoError, UsageError, failing_to

if TYPE_CHECKING:
    from rich.text import Text

    from jido.analysis.filters import Filter
    from jido.report.document import Document
    from jido.schema.fleet import FleetReport
    from jido.schema.result import Result

_filter_options = together(
    many("--bench", "--op", metavar="NAME", help="Only these operations or benchmarks."),
    many("--dtype", metavar="NAME", help="Only these dtypes."),
    many("--backend", metavar="NAME", help="Only these backends."),
    many("--device", metavar="ID", help="Only these devices: cpu, cuda or cuda:1."),
    many("--shape", metavar="SHAPE", help="Only these shapes."),
    many("--model", metavar="NAME", help="Only these models."),
    many("--case", metavar="ID", help="Only the cases with these ids."),
)


def one_format(**chosen: object) -> None:
    given = [f"--{name}" for name, value in chosen.items() if value not in (None, False)]
    if len(given) > 1:
        raise click.UsageError(f"Choose one of {', '.join(given[:-1])} and {given[-1]}.")


def print_document(
    document: "Document", markdown: bool = False, html: str | None = None, plain: bool = False
) -> None:
    from jido.cli import output
    from jido.report import terminal
    from jido.report.markdown import render

    if html is not None:
        from jido.report.html import page

        output.write_page(page(document), html)
    elif markdown:
        output.emit(render(document))
    else:
        output.show(partial(terminal.render, document), plain)


def print_fleet(folder: Path, markdown: bool, html: str | None, plain: bool) -> "FleetReport":
    from jido.cli import output
    from jido.fleet.assess import assess
    from jido.report.documents.fleet import document

    with output.without_collecting():
        found = assess(folder)
    print_document(document(found, folder.resolve().name, html is not None), markdown, html, plain)
    return found


@click.command(
    epilog=examples(
        "jido report run.json --html run.html", "jido report run.json --chart roofline --dtype bf16"
    )
)
@click.argument("paths", metavar="PATH...", nargs=-1, required=True, type=click.Path())
@many(
    "--chart",
    metavar="KIND",
    help="Draw bars, sweep, distribution, roofline, size, trade-off, latency or thermal.",
)
@click.option("--html", metavar="FILE", help="Write one page that opens offline. Use - for stdout.")
@switch("--markdown", help="Print Markdown for a pull request.")
@switch("--csv", help="Print one row for each case, for a spreadsheet.")
@switch("--json", "as_json", help="Print the whole result as JSON, or a list for several results.")
@switch("--prometheus", help="Print metrics in Prometheus's text format.")
@click.option(
    "-o",
    "--output",
    "textfile",
    metavar="FILE",
    help="With --prometheus: replace this file in one step, as node_exporter's textfile collector "
    "needs.",
)
@switch("--plain", help="Use no colour, and 80 columns on any terminal.")
@switch("--tails", help="Add each case's p95, p99 and number of samples.")
@_filter_options
@click.option(
    "--ceilings", metavar="RESULT", help="Add this machine's qualification to the roofline."
)
@scoring_options
def report(
    paths: tuple[str, ...],
    chart: tuple[str, ...],
    html: str | None,
    markdown: bool,
    csv: bool,
    as_json: bool,
    prometheus: bool,
    textfile: str | None,
    plain: bool,
    tails: bool,
    ceilings: str | None,
    profile: str | None,
    reference: str | None,
    **filters: tuple[str, ...],
) -> None:
    """Show saved results as text, charts or a web page.

    A PATH is a result, finished or not, or a report of ornn-bench, Ornn's GPU benchmark. Several
    files give a comparison of machines. A folder gives each machine's history, and a fleet's folder
    the fleet's report.
    """
    from jido.analysis.filters import Filter
    from jido.analysis.opening import open_paths, open_result, reassess
    from jido.analysis.roofline import check_lender
    from jido.cli import output
    from jido.config.values import words
    from jido.report.documents import history, machines, run
    from jido.schema.fleet import ROSTER_FILE
    from jido.schema.store import to_json

    for_programs = {"json": as_json, "csv": csv, "prometheus": prometheus}
    one_format(**for_programs, plain=plain, markdown=markdown, html=html)
    one_format(chart=bool(chart), **for_programs, markdown=markdown, html=html)
    one_format(tails=tails, chart=bool(chart), **for_programs)
    if textfile is not None and not prometheus:
        raise click.UsageError("--output goes with --prometheus.")
    output.check_page_path(html)
    about_results = (*for_programs.values(), *filters.values(), chart, tails, ceilings)
    is_fleet = len(paths) == 1 and os.path.isfile(os.path.join(paths[0], ROSTER_FILE))
    if is_fleet and not any((*about_results, profile, reference)):
        print_fleet(Path(paths[0]), markdown, html, plain)
        return
    with _unknown_on_failure(textfile):
        with output.without_collecting():
            results = open_paths(paths, unread := list[Path]())
        for result in [result for result in results if result.qualification] or results[:1]:
            reassess(result, profile, reference)
        only = Filter({kind: words(values, f"--{kind}") for kind, values in filters.items()})
        only.check(results)
    is_history = any(map(os.path.isdir, paths))
    single = results[0] if len(results) == 1 and not is_history else None
    for name, given in {"chart": chart, "ceilings": ceilings, "tails": tails}.items():
        if given and not single:
            raise UsageError(f"--{name} takes one result file.")
    lender = open_result(ceilings) if ceilings else None
    if single and lender:
        check_lender(single, lender)

    if as_json:
        documents = ",".join("".join(to_json(only.of(result))) for result in results)
        output.emit(documents if single else f"[{documents}]\n")
    elif prometheus:
        _print_metrics(results, only, textfile, [x.name for x in unread if x.suffix == ".json"])
    elif csv:
        from jido.report.spreadsheet import of_results

        output.emit(of_results(results, only))
    elif single and chart:
        output.show(_charts(single, only, lender, chart), plain)
    elif single:
        brief = html is None and not markdown
        print_document(run.document(single, only, lender, brief, tails), markdown, html, plain)
    else:
        several = history.document if is_history else machines.document
        print_document(several(results, only), markdown, html, plain)


@contextmanager
def _unknown_on_failure(textfile: str | None) -> Iterator[None]:
    """Else the collector would go on serving the last verdict."""
    from jido.report.prometheus import OPENING, of_nothing
    from jido.schema import store

    if textfile is None:
        yield
        return
    path = Path(os.path.realpath(textfile))
    with failing_to(f"write {textfile}", UsageError):
        if store.holds_something(path):
            with path.open("rb") as file:
                if file.read(len(OPENING)) != OPENING.encode():
                    raise UsageError(f"{textfile} holds something else. Choose another --output.")
    try:
        yield
    except JidoError:
        store.replace_file(path, [of_nothing(path.name)])
        raise


def _print_metrics(
    results: Sequence["Result"], only: "Filter", textfile: str | None, unread: list[str]
) -> None:
    from jido.cli import output
    from jido.report.prometheus import of_results
    from jido.schema import store

    if textfile is None:
        output.emit(of_results(results, only, unread=unread))
    else:
        path = Path(os.path.realpath(textfile))
        store.replace_file(path, [of_results(results, only, path.name, unread)])


def _charts(
    whole: "Result", only: "Filter", lender: "Result | None", given: Sequence[str]
) -> Callable[[int], Iterable["Text"]]:
    from jido.cli.output import tell
    from jido.config.values import choose, words
    from jido.report import chart_kinds, terminal

    kinds = [choose("chart", word, chart_kinds.KINDS, {}) for word in words(given, "--chart")]
    evidence = [*whole.results, *(lender.results if lender else [])]
    charts = []
    for name in dict.fromkeys(kinds):
        kind = chart_kinds.KINDS[name]
        found = iter(kind.make(only.of(whole), evidence))
        shown = list(islice(found, kind.most))
        if not shown:
            raise JidoError(f"there is no {name} chart: it needs {kind.needs}.")
        if more := sum(1 for _ in found):
            tell(
                f"{name}: {more:,} more left out. Filters such as --bench and --shape pick others."
            )
        charts += shown
    return partial(terminal.render_charts, charts)
