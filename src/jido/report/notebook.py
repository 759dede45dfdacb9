"""Results in a notebook: as a DataFrame, and drawn."""

from html import escape
from typing import Any

from jido.errors import JidoError
from jido.report import html, spreadsheet
from jido.report.documents import comparison as comparison_report
from jido.schema.comparison import Comparison
from jido.schema.result import Result


def _frame(columns: list[str], rows: list[spreadsheet.Row]) -> Any:
    try:
        import pandas
    except ModuleNotFoundError as error:
        raise JidoError("to_pandas() needs pandas: pip install pandas") from error
    return pandas.DataFrame(rows, columns=columns)


def cases_frame(result: Result) -> Any:
    """For a profile, its operators: the cases are only its plain passes and its replays."""
    if result.profile:
        return _frame(*spreadsheet.operator_table(result.profile))
    return _frame(*spreadsheet.case_table([result]))


def comparison_frame(comparison: Comparison) -> Any:
    return _frame(*spreadsheet.comparison_table(comparison))


def _framed(page: str) -> str:
    """In a frame of its own, so that its styles leave the notebook alone."""
    style = "width: 100%; height: 640px; border: 0; resize: vertical"
    attributes = f'sandbox="allow-scripts" title="jido" style="{style}"'
    return f'<iframe {attributes} srcdoc="{escape(page)}"></iframe>'


def result_html(result: Result) -> str:
    return _framed(html.run_page(result))


def comparison_html(comparison: Comparison) -> str:
    return _framed(html.page(comparison_report.document(comparison)))
