"""The commands that measure whole models."""

from dataclasses import replace
from typing import Any

import click

from jido.cli.measuring import ResultOptions, result_options
from jido.cli.options import GATE_FAILED, declared_command, examples, switch


@declared_command(
    "jido.models.options:ModelOptions",
    examples(
        "jido model microsoft/resnet-50 --batch 1,8 --dtype fp32,int8",
        "jido model f16.gguf q4.gguf --quality sample.txt",
    ),
)
@click.argument("models", nargs=-1, metavar="MODEL...")
@result_options
def model(results: ResultOptions, **options: Any) -> int:
    """Check and time whole models on every inference engine.

    A MODEL is a name on Hugging Face or its folder (transformers, timm or ONNX), an ONNX file,
    FILE.py or FILE.py:CLASS with a PyTorch module, or a GGUF file or REPO:QUANT.
    """
    from jido.models.job import make_job

    job = make_job(options, results.resume)
    results.measure(job)
    job.require_a_measurement()
    return results.deliver(job.result)


@declared_command(
    "jido.models.options:TuneOptions",
    examples("jido tune model.onnx --max-p99 50ms --write tuned/"),
)
@click.argument("models", nargs=-1, metavar="MODEL")
@switch("--json", "as_json", help="Print the choice and the candidates as JSON.")
@result_options
def tune(results: ResultOptions, write: str | None, as_json: bool, **options: Any) -> int:
    """Find a model's fastest settings within your limits.

    It searches the engine, mode, dtype, threads, streams and batch for the most samples a second.
    For a text generator it seeks the most tokens a second. Give any of these to search only those
    values. MODEL is as for jido model. It exits with 3 if none that it timed meets the limits.
    """
    from jido.cli.output import emit, tell
    from jido.models.job import make_job
    from jido.models.options import TuneOptions
    from jido.models.tuning import write as writing
    from jido.models.tuning.destination import claimed
    from jido.models.tuning.job import TuneJob

    TuneOptions.read(options := {**options, "write": write})  # Before the folder is made.
    folder = click.get_current_context().with_resource(claimed(write))
    job = make_job(options, results.resume, tuning=True)
    try:
        results.measure(job)
    except KeyboardInterrupt:
        if folder:
            tell("Nothing was written. Give --write again when you resume.")
        raise
    job.require_a_measurement()
    tuning = job.result.tuning
    assert tuning
    if as_json:
        emit(tuning.model_dump_json(indent=2) + "\n")
    code = replace(results, quiet=results.quiet or as_json).deliver(job.result)
    if folder and isinstance(job, TuneJob) and tuning.choice:
        tell(f"Wrote {writing.write(job, folder)}")
    if not tuning.choice and (as_json or results.quiet):
        untried = f" Not tried: {', '.join(tuning.untried)}." if tuning.untried else ""
        tell(f"None of the setups that were timed meets the limits.{untried}", "red")
    return code or (0 if tuning.choice else GATE_FAILED)


@declared_command(
    "jido.models.options:ProfileOptions",
    examples("jido profile microsoft/resnet-50", "jido profile trace.json.gz"),
)
@click.argument("models", nargs=-1, metavar="MODEL")
@switch("--json", "as_json", help="Print every row as JSON.")
@result_options
def profile(results: ResultOptions, write: str | None, as_json: bool, **options: Any) -> int:
    """Show where a model's time goes, and what could be saved.

    MODEL is as for jido model, or a trace that PyTorch's or ONNX Runtime's profiler has saved.
    Each option takes one value here.
    """
    from jido.cli.output import emit, tell
    from jido.profiling.job import make_job
    from jido.profiling.replay import check_suite_path, write_suite

    suite = None if write is None else check_suite_path(write)
    job = make_job(options, results.resume)
    results.measure(job)
    assert job.result.profile
    if as_json:
        emit(job.result.profile.model_dump_json(indent=2) + "\n")
    code = replace(results, quiet=results.quiet or as_json).deliver(job.result)
    if suite:
        write_suite(job.result.profile, suite)
        tell(f"Wrote {write}")
    return code
