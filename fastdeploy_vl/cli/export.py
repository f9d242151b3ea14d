"""`fastdeploy-vl export` saves an image encoder as a static graph."""

from typing import Annotated

import typer

import fastdeploy_vl
from fastdeploy_vl.cli import options
from fastdeploy_vl.cli.terminal import print_result


def export(
    model: options.Model,
    output: options.Output,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace an earlier export.")] = False,
    revision: options.Revision = None,
) -> None:
    """Save the image encoder as a static graph for paddle.inference."""
    folder = fastdeploy_vl.export_encoder(model, output, overwrite=overwrite, revision=revision)
    print_result(f"wrote encoder.json and encoder.pdiparams to {folder}")
