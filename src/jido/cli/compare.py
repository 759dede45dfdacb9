from typing import Any

import click

from jido.cli.options import declared_command, examples, gate_exit_code, switch
from jido.cli.report import one_format, print_document
from jido.errors import JidoError


@declared_command(
    "jido.config.options:GateOptions",
    examples("jido compare before.json after.json --fail-on-slower"),
)
@click.argument("a", type=click.Path())
@click.argument("b", type=click.Path())
@switch("--json", "as_json", help="Print the comparison as JSON.")
@switch("--markdown", help="Print Markdown for a pull request.")
@switch("--csv", help="Print one row for each case, for a spreadsheet.")
def compare(a: str, b: str, as_json: bool, markdown: bool, csv: bool, **options: Any) -> int:
    """Compare two saved runs, case by case.

    Ratios are B's time over A's, and verdicts describe B.
    """
    from jido.analysis.comparison.compare import compare_results
    from jido.analysis.comparison.gate import stored_gate
    from jido.analysis.opening import open_result
    from jido.cli.output import emit
    from jido.config.options import GateOptions
    from jido.report.documents.comparison import document

    one_format(json=as_json, markdown=markdown, csv=csv)
    gate = GateOptions.read(options)
    first, second = open_result(a), open_result(b)
    for path, result in ((a, first), (b, second)):
        if result.qualification and (tool := result.qualification.imported_from):
            raise JidoError(
                f"{path} is a report of {tool}, which has no samples to judge a difference by.\n"
                "jido report A B shows their scores and figures side by side."
            )
    comparison = compare_results(first, second, gate.threshold)
    if as_json:
        click.echo(comparison.model_dump_json(indent=2).encode())
    elif csv:
        from jido.report.spreadsheet import of_comparison

        emit(of_comparison(comparison))
    else:
        print_document(document(comparison), markdown)
    if not (gate.fail_on_slower or gate.fail_on_inconclusive):
        return 0
    outcome = stored_gate(comparison, gate.fail_on_inconclusive)
    return gate_exit_code(outcome.faults, outcome.reach)
