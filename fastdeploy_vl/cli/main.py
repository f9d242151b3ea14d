"""Registers the commands, and turns their errors into messages and exit statuses."""

import errno
import logging
import sys
import warnings
from typing import Annotated

import typer

from fastdeploy_vl import FastDeployVLError, __version__
from fastdeploy_vl.cli.batch import batch
from fastdeploy_vl.cli.chat import chat
from fastdeploy_vl.cli.convert import convert
from fastdeploy_vl.cli.doctor import doctor
from fastdeploy_vl.cli.export import export
from fastdeploy_vl.cli.parse import parse
from fastdeploy_vl.cli.serve import serve
from fastdeploy_vl.cli.terminal import (
    PrintableFormatter,
    flush_or_discard,
    print_error,
    print_note,
    replace_closed_streams,
)
from fastdeploy_vl.cli.vllm_flags import VllmCommand

_WITH_FASTDEPLOYS_FLAGS = {"allow_extra_args": True, "ignore_unknown_options": True}
_ERROR_STATUS = 2
_CLOSED_PIPE_STATUS = 1  # Typer gives the same when a pipe closes during a command.
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)  # The disk, a quota or a file is full.

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.command()(chat)
app.command()(parse)
app.command(cls=VllmCommand, context_settings=_WITH_FASTDEPLOYS_FLAGS)(serve)
app.command(cls=VllmCommand, context_settings=_WITH_FASTDEPLOYS_FLAGS)(batch)
app.command()(convert)
app.command()(export)
app.command(context_settings=_WITH_FASTDEPLOYS_FLAGS)(doctor)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"fastdeploy-vl {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    """Vision-language models on PaddlePaddle."""


def main() -> None:
    replace_closed_streams()
    logger = logging.getLogger("fastdeploy_vl")
    handler = logging.StreamHandler()
    handler.setFormatter(PrintableFormatter())
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    warnings.filterwarnings("ignore", module="PIL")  # We enforce our own limits, and survive bad metadata.
    try:
        _run_command()
    finally:
        flush_or_discard(sys.stderr)


def _run_command() -> None:
    """Runs the command, and turns each failure that is no bug into one line and an exit status."""
    try:
        try:
            app(prog_name="fastdeploy-vl")
        finally:
            _finish_stdout()
    except FastDeployVLError as error:
        print_error(error)
        sys.exit(_ERROR_STATUS)
    except OSError as error:
        if error.errno not in _NO_ROOM:
            raise
        print_note(f"error: cannot write {error.filename or 'the output'}: {error.strerror}")
        sys.exit(_ERROR_STATUS)


def _finish_stdout() -> None:
    """Writes what stdout has buffered. A closed pipe ends the command quietly, as `| head` expects."""
    error = flush_or_discard(sys.stdout)
    if isinstance(error, BrokenPipeError):
        sys.exit(_CLOSED_PIPE_STATUS)
    if error:
        raise FastDeployVLError(f"cannot write to stdout: {error.strerror}")
