"""What the commands that measure share: their result options, and all that follows planning."""

import os
import shlex
from dataclasses import dataclass
from functools import wraps
from typing import TYPE_CHECKING, Any

import click

from jido.cli.options import CASE_FAILED, Command, switch, together
from jido.cli.report import print_document
from jido.cli.upload import chosen_server, send_all, upload_options

if TYPE_CHECKING:
    from jido.client.connection import Server
    from jido.harness.session import Job
    from jido.schema.result import Result

RESULT_OPTIONS = ("output", "resume", "quiet", "upload", "url", "api_key", "publish")


@dataclass(frozen=True)
class ResultOptions:
    output: str | None
    resume: str | None
    quiet: bool
    server: "Server | None"
    publish: bool

    def check(self, result: "Result") -> None:
        """For a dry run, which should fail where the real one would."""
        from jido.harness.session import check_destination

        check_destination(result, self.output)

    def measure(self, job: "Job") -> None:
        """What the result lacks. If that is interrupted, say how to finish it."""
        from jido.cli.output import progress_bar, tell
        from jido.harness.session import execute
        from jido.report.units import count

        result = job.result
        if result.complete:
            tell(f"{_pasteable(result)} is finished already.")
        try:
            with progress_bar() as update:
                execute(job, self.output, lambda now: update(now.doing, now.elapsed_s, now.left_s))
        except KeyboardInterrupt:
            if result.path:
                tell(f"Interrupted after {count(len(result.results), 'case')}.")
                self.say_how_to_finish(result)
            raise

    def say_how_to_finish(self, result: "Result") -> None:
        from jido.cli.output import tell

        if result.settings.model and result.settings.model.tune:
            lead = "Search again, with the exports that are made already: jido tune"
        else:
            lead = f"Finish with: jido {result.kind}"
        tell(f"{lead} --resume {_pasteable(result)}")

    def deliver(self, result: "Result") -> int:
        """Show and upload the result, and return the exit code."""
        from jido.analysis.disqualification import unproven_cases
        from jido.cli.output import tell
        from jido.report.units import count

        # A search expects some of its setups to fail, and lists them.
        failed = 0 if result.tuning else sum(case.failed for case in result.results)
        unproven = len(unproven_cases(result)) if result.settings.check_only else 0
        try:
            if not self.quiet:
                _show(result)
            elif failed:
                tell(
                    f"{count(failed, 'case')} failed. See: jido report {_pasteable(result)}", "red"
                )
            if unproven:
                see = f" See: jido report {_pasteable(result)}" * self.quiet
                tell(f"{count(unproven, 'case')} could not be checked.{see}", "red")
        finally:  # Even if nobody reads the output.
            code = send_all(self.server, [result.path], self.publish)
        steps = result.qualification.steps if result.qualification else []
        troubled = failed or unproven or any(step.failed for step in steps)
        return code or (CASE_FAILED if troubled else 0)


def result_options(command: Command) -> Command:
    """The command gets them as one `ResultOptions`, before its own."""

    @together(
        click.option(
            "-o",
            "--output",
            metavar="FILE",
            help="The file or folder to save the result in. Default: a new file under "
            "jido-results/.",
        ),
        click.option(
            "--resume",
            metavar="FILE",
            help="Finish the interrupted run that is saved in this file. A search begins again.",
        ),
        upload_options,
        switch("-q", "--quiet", help="Show only the progress bar."),
    )
    @wraps(command)
    def gathering(**given: Any) -> Any:
        output, resume, quiet, upload, url, api_key, publish = map(given.pop, RESULT_OPTIONS)
        server = chosen_server(upload, url, api_key, publish)
        return command(ResultOptions(output, resume, quiet, server, publish), **given)

    return gathering


def _show(result: "Result") -> None:
    """A run that would scroll off the terminal is summed up in one screen."""
    from jido.cli.output import screen_size, tell
    from jido.report import terminal
    from jido.report.documents import run, summary

    document, size = run.document(result, brief=True), screen_size()
    # Under the report come the file's name and the shell's prompt.
    if result.kind == "run" and size and terminal.height(document, size[0]) + 2 > size[1]:
        print_document(summary.document(result, f"jido report {_pasteable(result)}", *size))
    else:
        print_document(document)
        tell(f"Saved {_pasteable(result)}")


def _pasteable(result: "Result") -> str:
    """The result's path, ready to paste into a command."""
    path = str(result.path).removeprefix(os.path.join(os.getcwd(), ""))
    path = os.path.join(os.curdir, path) if path.startswith("-") else path
    return path if os.name == "nt" else shlex.quote(path)
