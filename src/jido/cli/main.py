"""The `jido` command, and the one place where errors become messages and exit codes."""

import io
import logging
import sys
from typing import Any

import click

import jido
from jido.cli.compare import compare
from jido.cli.fleet import fleet
from jido.cli.info import info
from jido.cli.inspect import inspect
from jido.cli.load import load
from jido.cli.model import model, profile, tune
from jido.cli.qualify import qualify
from jido.cli.recommend import recommend
from jido.cli.report import report
from jido.cli.run import run
from jido.cli.runs import runs
from jido.cli.serve import keys, serve
from jido.cli.setup import setup
from jido.cli.upload import upload
from jido.errors import JidoError
from jido.report.units import plain

INTERRUPTED = 130


@click.group(
    commands=[
        info,
        setup,
        run,
        qualify,
        model,
        tune,
        profile,
        load,
        report,
        recommend,
        compare,
        inspect,
        upload,
        runs,
        serve,
        keys,
        fleet,
    ],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(jido.__version__, prog_name="jido")
def group() -> None:
    """Find this machine's hardware and ML backends, and measure them.

    Start with `jido info`, then `jido run`.
    """


class _Warnings(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        from jido.cli.output import tell

        tell(f"Warning: {record.getMessage()}", "yellow")


class _Outlet(io.FileIO):
    """Drops what cannot be written, so that the command still saves and uploads its result."""

    failure: OSError | None = None

    def write(self, data: Any) -> int:
        if self.failure is None:
            try:
                return super().write(data)
            except OSError as error:
                self.failure = error
        return len(data)


def _guard(name: str) -> _Outlet | None:
    stream = getattr(sys, name)
    if not isinstance(stream, io.TextIOWrapper):
        return None
    stream.reconfigure(errors="replace")
    if stream.isatty():  # Windows' console is no file.
        return None
    outlet = _Outlet(stream.fileno(), "w", closefd=False)
    buffer = io.BufferedWriter(outlet)
    setattr(sys, name, io.TextIOWrapper(buffer, stream.encoding, "replace", line_buffering=True))
    return outlet


def _fail(message: str, code: int) -> int:
    click.echo("Error: " + "\n".join(map(plain, message.split("\n", 1))), err=True)
    return code


def _run() -> int:
    try:
        return group.main(prog_name="jido", standalone_mode=False) or 0
    except click.exceptions.NoArgsIsHelpError as error:
        click.echo(error.format_message())
        return 0
    except click.UsageError as error:
        command = error.ctx.command_path if error.ctx else "jido"
        return _fail(f"{error.format_message()}\nSee {command} --help.", error.exit_code)
    except JidoError as error:
        return _fail(str(error), error.exit_code)
    except MemoryError:
        return _fail("out of memory. Raise the limit (ulimit -v), or give fewer files.", 1)
    except click.Abort:
        return INTERRUPTED


def main() -> None:
    outlet, _ = _guard("stdout"), _guard("stderr")
    logging.getLogger("jido").addHandler(_Warnings())
    try:
        sys.exit(_run())
    finally:  # A command may exit by itself.
        if outlet:
            sys.stdout.flush()
            # A reader that has closed the pipe, as `head` does, wants no more.
            if outlet.failure and not isinstance(outlet.failure, BrokenPipeError):
                sys.exit(_fail(f"cannot write the output: {outlet.failure.strerror}.", 1))
