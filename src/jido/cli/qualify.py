from functools import partial
from typing import Any

import click

from jido.cli.measuring import ResultOptions, result_options
from jido.cli.options import CASE_FAILED, examples, gate_exit_code, many, scoring_options, switch


@click.command(
    epilog=examples(
        "jido qualify --expect 8xH100 --require premium --storage /scratch", "jido qualify --quick"
    )
)
@switch("--list", "listing", help="List the benchmarks and checks, and measure nothing.")
@switch("--dry-run", help="Show this node's steps and their planned times, and measure nothing.")
@switch(
    "--quick", help="Check for faults in about 30 s, and exit non-zero on one. It gives no grade."
)
@click.option("--storage", metavar="DIR", help="Also measure the storage that holds this folder.")
@switch("--compute-only", help="Run only the compute section. You can give several of these flags.")
@switch("--memory-only", help="Run only the memory section.")
@switch("--interconnect-only", help="Run only the interconnect section.")
@switch("--training-only", help="Run only the training step.")
@switch("--storage-only", help="Run only the storage section.")
@click.option(
    "--expect",
    metavar="NxMODEL",
    help="Fail unless the node has this count and model, such as 8xH100, H100 or 8.",
)
@click.option(
    "--require",
    type=click.Choice(["premium", "standard"], case_sensitive=False),
    help="Exit with 3 if the grade is lower, or if health fails.",
)
@scoring_options
@click.option(
    "--soak",
    metavar="TIME",
    help="How long to load all GPUs at once, such as 90, 10m or 2h, up to a week. Default: 30 s, "
    "or 20 s on one GPU.",
)
@many(
    "--device",
    metavar="DEVICES",
    help="Some of the GPUs, such as cuda:0,cuda:1. Default: all of one vendor, NVIDIA's first.",
)
@switch("--cpu", help="Run the same runbook on the CPU.")
@click.option(
    "--timeout",
    metavar="TIME",
    help="How long a step may overrun its plan. Default: 120 s, 60 s on the CPU, or 45 s "
    "with --quick.",
)
@switch("--no-cross-check", help="Do not run nvbandwidth, nccl-tests or mamf-finder.")
@result_options
def qualify(
    results: ResultOptions, listing: bool, dry_run: bool, require: str | None, **options: Any
) -> int:
    """Grade a GPU node, and judge its health.

    It exits with 2 if a step failed, and with 3 if --require or --expect is not met. With
    --quick it exits with 3 if health fails, and with 2 if a GPU is only a little slow.
    """
    from jido.analysis.comparison.gate import qualification_gate
    from jido.analysis.health.verdict import is_fault
    from jido.analysis.runbook import BENCHMARKS
    from jido.cli.output import show
    from jido.qualify import steps
    from jido.qualify.job import make_job
    from jido.report import plan
    from jido.report.scorecard import merged

    if listing:
        show(partial(plan.render_runbook, steps.listing(), len(BENCHMARKS)))
        return 0
    job = make_job({**options, "require": require}, results.resume)
    result = job.result
    if require and result.qualified.scores.profile is None:
        raise click.UsageError(f"--require needs a grade. {result.qualified.scores.notes[0]}")
    if dry_run:
        results.check(result)
        waiting = filter(steps.is_waiting, result.qualified.steps)
        planned = [(step, seconds) for step in waiting if (seconds := job.planned_s(step))]
        show(partial(plan.render_steps, planned, job.left_s()))
        return 0
    results.measure(job)
    code = results.deliver(result)
    faults, health = qualification_gate(result, require), result.qualified.health
    if result.qualified.options.quick and health:
        faults = [text for outcome, text in merged(health.findings) if outcome == "fail"]
        # A job runs at its slowest GPU's pace.
        slow = any(each.code in ("slow", "decay", "throttled") for each in health.findings)
        code = code or (CASE_FAILED if slow or any(map(is_fault, health.findings)) else 0)
    return gate_exit_code(faults) or code
