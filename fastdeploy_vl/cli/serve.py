"""`fastdeploy-vl serve`."""

import os
import sys
from enum import Enum
from typing import Annotated

import typer

from fastdeploy_vl.cli import options
from fastdeploy_vl.errors import InputError
from fastdeploy_vl.inputs.access import ImageAccess
from fastdeploy_vl.plugin.installation import check_fastdeploy
from fastdeploy_vl.runtime import import_paddle


class Engine(str, Enum):
    AUTO = "auto"
    FASTDEPLOY = "fastdeploy"


def serve(
    context: typer.Context,
    model: options.Model,
    engine: Annotated[Engine, typer.Option(help="What runs the model.")] = Engine.AUTO,
    host: Annotated[str | None, typer.Option(help="The address to bind; by default 127.0.0.1.")] = None,
    port: Annotated[int | None, typer.Option(min=1, max=65535, help="By default 8000.")] = None,
    dtype: options.DType = "auto",
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Prepare the model and print FastDeploy's command.")
    ] = False,
    allowed_local_media_path: Annotated[
        str | None, typer.Option(metavar="DIR", help="Clients may name the files in this folder.")
    ] = None,
    allowed_media_domains: Annotated[
        list[str] | None, typer.Option(metavar="HOST", help="Clients may name its URLs; may be repeated.")
    ] = None,
) -> None:
    """Start an OpenAI-compatible server. Other flags after MODEL go to FastDeploy."""
    if model.startswith("-"):
        raise InputError(f"MODEL must come before FastDeploy's flags, such as {model}")
    if host == "":  # as from an unset shell variable; it would bind every interface
        raise InputError("--host is empty")
    access = ImageAccess.allowing(allowed_local_media_path, allowed_media_domains or ())
    address = [*(["--host", host] if host else []), *(["--port", str(port)] if port else [])]
    _serve_with_fastdeploy(model, [*address, *context.args], access, dtype, dry_run)


def _serve_with_fastdeploy(
    model: str, flags: list[str], access: ImageAccess, dtype: str, dry_run: bool
) -> None:
    """FastDeploy replaces this process, so signals and the exit status are its own."""
    if not dry_run:
        check_fastdeploy()
    inherited = dict(os.environ)  # before Paddle's import changes it
    import_paddle()
    from fastdeploy_vl.plugin.launch import plan_launch

    launch = plan_launch(model, flags, access, dtype)
    if dry_run:
        print(launch.shell_line())
        return
    sys.stderr.flush()
    os.execve(launch.command[0], list(launch.command), {**inherited, **launch.variables})
