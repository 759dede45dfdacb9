from functools import partial
from typing import Any

from jido.cli.measuring import ResultOptions, result_options
from jido.cli.options import declared_command, examples, gate_exit_code, switch
from jido.errors import UsageError


@declared_command(
    "jido.config.options:RunOptions",
    examples(
        "jido run --bench matmul --dtype fp32",
        "jido run --bench softmax --kernel mine.py:softmax --fail-on-slower",
        "jido run --bench softmax --kernel mine.py:softmax --watch",
    ),
)
@switch("--dry-run", help="List the cases and the time expected, and measure nothing.")
@switch("--watch", help="Run again whenever one of your files is saved, with warm workers.")
@result_options
def run(results: ResultOptions, dry_run: bool, watch: bool, **options: Any) -> int:
    """Check and time kernels on every backend and device.

    The result is saved. Options that take a list accept commas, can be repeated, and ignore case.
    """
    if watch:
        from jido.cli.watch import run_on_saves

        if results.resume:
            raise UsageError("--watch starts a new run each time. Leave out --resume.")
        run_on_saves(partial(_once, results, dry_run, options), options)
    return _once(results, dry_run, options)


def _once(results: ResultOptions, dry_run: bool, options: dict[str, Any]) -> int:
    from jido.cli.output import show
    from jido.kernels.job import make_job
    from jido.report import plan as plan_report

    job = make_job(options, results.resume)
    result = job.result
    if job.gated:
        job.check_gate()
    if dry_run:
        results.check(result)
        show(lambda width: plan_report.render(*job.forecast()))
        return 0
    results.measure(job)
    code = results.deliver(result)
    gate = job.gate()
    return gate_exit_code(gate.faults, gate.reach) or code
