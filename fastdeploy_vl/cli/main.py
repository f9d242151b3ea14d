"""The commands, and how their errors reach the user."""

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
from fastdeploy_vl.cli.terminal import print_error
from fastdeploy_vl.cli.vllm_flags import VllmCommand

_WITH_FASTDEPLOYS_FLAGS = {"allow_extra_args": True, "ignore_unknown_options": True}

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
    logger = logging.getLogger("fastdeploy_vl")
    logger.addHandler(logging.StreamHandler())
    logger.setLevel(logging.INFO)
    warnings.filterwarnings("ignore", module="PIL")  # we enforce our own limits, and survive bad metadata
    try:
        app(prog_name="fastdeploy-vl")
    except FastDeployVLError as error:
        print_error(error)
        sys.exit(2)
