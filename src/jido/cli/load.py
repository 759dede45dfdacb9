"""The command that puts a language model's server under load."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import click

from jido.cli.measuring import ResultOptions, result_options
from jido.cli.options import GATE_FAILED, declared_command, examples, switch

if TYPE_CHECKING:
    from jido.schema.result import Result


@declared_command(
    "jido.serving.options:LoadOptions",
    examples(
        "jido load http://127.0.0.1:8000 --max-ttft 2s --max-tpot 50ms",
        "jido load http://127.0.0.1:8000 --rate 1,2,4 --inputs prompts.jsonl",
    ),
)
@click.argument("address", required=False, metavar="URL")
@click.option(
    "--server-key",
    metavar="KEY",
    help="The key for URL. Default: $JIDO_SERVER_KEY, or $OPENAI_API_KEY for OpenAI itself and "
    "the server in $OPENAI_BASE_URL.",
)
@switch("--json", "as_json", help="Print the capacity, the points and the notices as JSON.")
@result_options
def load(
    results: ResultOptions,
    address: str | None,
    server_key: str | None,
    as_json: bool,
    **options: Any,
) -> int:
    """Find how many users a language model's server can take.

    URL is any OpenAI-compatible server, such as vLLM, SGLang, llama-server or Ollama. With limits,
    it searches for the most users at which 95% of the requests meet them, and exits with 3 if
    there are none. Without limits, it finds where throughput stops rising.
    """
    from jido.cli.output import tell
    from jido.report.documents.load import sentence
    from jido.serving.job import ServerLost, make_job

    job = make_job(address, options, server_key, results.resume)
    result, shown = job.result, replace(results, quiet=results.quiet or as_json)
    try:
        results.measure(job)
    except ServerLost:
        _emit(result, as_json)
        replace(shown, server=None).deliver(result)
        results.say_how_to_finish(result)
        raise
    _emit(result, as_json)
    job.require_a_measurement()
    code = shown.deliver(result)
    if result.load and result.load.capacity:
        return code
    if shown.quiet:
        tell(sentence(result), "red")
    return code or GATE_FAILED


def _emit(result: "Result", as_json: bool) -> None:
    from jido.cli.output import emit

    if as_json and result.load:
        logs = {"points": {"__all__": {"log"}}, "capacity": {"log"}, "saturation": {"log"}}
        emit(result.load.model_dump_json(indent=2, exclude=logs) + "\n")  # type: ignore[arg-type]
