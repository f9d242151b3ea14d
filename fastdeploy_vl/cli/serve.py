"""`fastdeploy-vl serve`."""

import contextlib
import logging
import os
import sys
from enum import Enum
from typing import Annotated, Any

import typer

from fastdeploy_vl.cli import options
from fastdeploy_vl.cli.options import API_KEY_VARIABLE
from fastdeploy_vl.core.errors import FastDeployVLError, InputError
from fastdeploy_vl.core.runtime import import_paddle
from fastdeploy_vl.inputs.access import ImageAccess
from fastdeploy_vl.plugin.installation import check_fastdeploy
from fastdeploy_vl.protocol.limits import REQUEST_LIMITS, ServerLimits

logger = logging.getLogger(__name__)

_FASTDEPLOY_KEY_VARIABLE = "FD_API_KEY"
_EMBEDDED_ONLY = ("device", "kv_cache_bytes", "num_threads")


class EngineKind(str, Enum):
    AUTO = "auto"
    EMBEDDED = "embedded"
    FASTDEPLOY = "fastdeploy"


_LIMITS: options.Flags = {
    name: (int, f"{text}; by default {getattr(ServerLimits, name)}.")
    for name, text in {
        "max_concurrency": "Choices, running or waiting",
        "max_body_bytes": "Of a body, or a download",
        "max_images": "In a request",
        "max_image_pixels": "Of an image after resizing",
    }.items()
}


@options.flag_group("limits", _LIMITS, min=1)
@options.flag_group("settings", options.ENGINE)
def serve(
    context: typer.Context,
    model: options.Model,
    engine: Annotated[
        EngineKind, typer.Option(help="auto is FastDeploy where it and a GPU are present.")
    ] = EngineKind.AUTO,
    host: Annotated[str | None, typer.Option(help="The address to bind; by default 127.0.0.1.")] = None,
    port: Annotated[
        int | None, typer.Option(min=0, max=65535, help="By default 8000; 0 takes a free one.")
    ] = None,
    api_key: Annotated[
        list[str] | None,
        typer.Option(help=f"Clients must send it; may be repeated. Or set {API_KEY_VARIABLE}."),
    ] = None,
    served_model_name: Annotated[
        str | None, typer.Option(help="The name that clients must ask for; without it, any will do.")
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Prepare the model and print FastDeploy's command.")
    ] = False,
    allowed_local_media_path: Annotated[
        str | None, typer.Option(metavar="DIR", help="Clients may name the files in this folder.")
    ] = None,
    allowed_media_domains: Annotated[
        list[str] | None, typer.Option(metavar="HOST", help="Clients may name its URLs; may be repeated.")
    ] = None,
    allowed_hosts: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="A proxy's name for this server; may be repeated."),
    ] = None,
    *,
    settings: dict[str, Any],
    limits: dict[str, Any],
) -> None:
    """Start an OpenAI-compatible server. With FastDeploy as the engine, other flags after MODEL go to it."""
    if model.startswith("-"):
        raise InputError(f"MODEL must come before FastDeploy's flags, such as {model}")
    keys = api_key or ([os.environ[API_KEY_VARIABLE]] if API_KEY_VARIABLE in os.environ else [])
    address = _given(host=host, port=port, served_model_name=served_model_name)
    _refuse_empty(address, keys)
    access = ImageAccess.allowing(allowed_local_media_path, allowed_media_domains or ())
    own = [_flag(name) for name in settings if name in _EMBEDDED_ONLY]
    inherited = dict(os.environ)  # before Paddle's import changes it
    if engine is EngineKind.AUTO:
        engine = EngineKind.FASTDEPLOY if dry_run else _choose_engine(context.args, own)
    if engine is EngineKind.FASTDEPLOY:
        if own:
            raise InputError(f"{own[0]} is for --engine embedded")
        ours = {name: limits.pop(name) for name in REQUEST_LIMITS if name in limits}
        dtype = settings.pop("dtype", "auto")
        flags = [word for item in (address | settings | limits).items() for word in _words(*item)]
        flags += context.args
        flags += [word for key in api_key or () for word in _words("api_key", key)]
        secret = None if api_key else inherited.get(API_KEY_VARIABLE)
        return _serve_with_fastdeploy(
            model, flags, access, dtype, dry_run, inherited, secret, ours, allowed_hosts or []
        )
    if dry_run or context.args:
        raise InputError(
            f"the embedded engine has no {'--dry-run' if dry_run else context.args[0]}: see --help"
        )
    settings["mm_processor_kwargs"] = options.processor_kwargs(settings.get("mm_processor_kwargs"))
    # Whoever set FastDeploy's variable must not get an open server from `--engine auto`.
    keys = keys or list(filter(None, inherited.get(_FASTDEPLOY_KEY_VARIABLE, "").split(",")))
    return _serve_embedded(
        model, access, ServerLimits(**limits), settings, keys, allowed_hosts or [], **address
    )


def _refuse_empty(address: dict[str, Any], keys: list[str]) -> None:
    """As from an unset shell variable: the server would bind every interface, or be open to all."""
    for name, value in [*address.items(), *(("api_key", key) for key in keys)]:
        if not str(value).strip():
            raise InputError(f"{_flag(name)} is empty")


def _given(**values: Any) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _words(name: str, value: object) -> list[str]:
    if isinstance(value, bool):
        return [_flag(name if value else f"no_{name}")]
    return [f"{_flag(name)}={value}"] if str(value).startswith("-") else [_flag(name), str(value)]


def _choose_engine(its_flags: list[str], our_flags: list[str]) -> EngineKind:
    """And says why. A flag that only one engine has decides."""
    engine = EngineKind.EMBEDDED
    try:
        check_fastdeploy()
    except FastDeployVLError as error:
        reason = str(error).partition(":")[0]
    else:
        if our_flags:
            reason = f"{our_flags[0]} was given"
        elif its_flags:
            engine, reason = EngineKind.FASTDEPLOY, f"{its_flags[0]} was given"
        elif _has_gpu():
            engine, reason = EngineKind.FASTDEPLOY, "it and a GPU are present"
        else:
            reason = "there is no GPU"
    logger.info("Engine: %s, since %s", engine.value, reason)
    return engine


def _has_gpu() -> bool:
    import_paddle()
    from fastdeploy_vl.ops import native

    return bool(native.gpus())


def _serve_embedded(
    model: str,
    access: ImageAccess,
    limits: ServerLimits,
    settings: dict[str, Any],
    keys: list[str],
    allowed_hosts: list[str],
    host: str = "127.0.0.1",
    port: int = 8000,
    served_model_name: str | None = None,
) -> None:
    import_paddle()
    from fastdeploy_vl.engine.engine import Engine, EngineOptions
    from fastdeploy_vl.protocol.callers import HostRule
    from fastdeploy_vl.server import app, run, service

    with (
        run.bind(host, port) as listener,
        contextlib.closing(Engine(model, EngineOptions(**settings))) as engine,
    ):
        hosts = HostRule(listener.getsockname()[0], allowed_hosts, has_key=bool(keys), own_name=host)
        served, name = service.Service(engine, access, limits), served_model_name or model
        run.run(
            app.create_app(served, [name], any_name=not served_model_name, api_keys=keys, hosts=hosts),
            engine,
            listener,
        )


def _serve_with_fastdeploy(
    model: str,
    flags: list[str],
    access: ImageAccess,
    dtype: str,
    dry_run: bool,
    inherited: dict[str, str],
    secret: str | None,
    limits: dict[str, int],
    allowed_hosts: list[str],
) -> None:
    """FastDeploy replaces this process, so signals and the exit status are its own.

    `secret` is the environment's API key, which stays out of the command line and of what is printed.
    """
    if secret and "," in secret:
        raise InputError(
            f"{API_KEY_VARIABLE} has a comma, at which FastDeploy would split it into shorter keys"
        )
    if not dry_run:
        check_fastdeploy()
    import_paddle()
    from fastdeploy_vl.plugin.launch import plan_launch

    launch = plan_launch(model, flags, access, dtype, allowed_hosts, **limits)
    if dry_run:
        assignment = f'{_FASTDEPLOY_KEY_VARIABLE}="${{{API_KEY_VARIABLE}:?}}" ' if secret else ""
        print(assignment + launch.shell_line())
        return
    sys.stderr.flush()
    key = {_FASTDEPLOY_KEY_VARIABLE: secret} if secret else {}
    os.execve(launch.command[0], list(launch.command), {**inherited, **launch.variables, **key})
