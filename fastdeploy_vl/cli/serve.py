"""`fastdeploy-vl serve`."""

import logging
import os
import sys
from typing import Annotated, Any

import typer

from fastdeploy_vl.cli import options
from fastdeploy_vl.cli.options import API_KEY_VARIABLE, EngineKind, flag
from fastdeploy_vl.core.errors import FastDeployVLError, InputError
from fastdeploy_vl.core.runtime import import_paddle
from fastdeploy_vl.inputs.access import ImageAccess
from fastdeploy_vl.plugin.installation import check_fastdeploy
from fastdeploy_vl.protocol.limits import REQUEST_LIMITS, ServerLimits

logger = logging.getLogger(__name__)

_FASTDEPLOY_KEY_VARIABLE = "FD_API_KEY"
_EMBEDDED_ONLY = ("device", "kv_cache_bytes", "num_threads")


_LIMITS: options.Flags = {
    "max_concurrency": (int, f"Choices, running or waiting; by default {ServerLimits.max_concurrency}."),
    "max_body_bytes": (int, f"Of a body, or a download; by default {ServerLimits.max_body_bytes}."),
    "max_images": (int, f"In a request; by default {ServerLimits.max_images}."),
    "max_image_pixels": (int, f"Of an image after resizing; by default {ServerLimits.max_image_pixels}."),
}
_CLIENTS: options.Flags = {
    "api_key": (list[str], f"Clients must send it; may be repeated. Or set {API_KEY_VARIABLE}."),
    "allowed_hosts": (list[str], "A proxy's name for this server; may be repeated."),
    "allowed_local_media_path": (str, "Clients may name the files in this folder."),
    "allowed_media_domains": (list[str], "Clients may name this host's URLs; may be repeated."),
}


@options.flag_group("limits", _LIMITS, min=1)
@options.flag_group("settings", options.ENGINE)
@options.flag_group("clients", _CLIENTS)
def serve(
    context: typer.Context,
    model: options.Model,
    engine: Annotated[
        EngineKind, flag("auto is FastDeploy where it and a GPU are present.")
    ] = EngineKind.AUTO,
    host: Annotated[str | None, flag("The address to bind; by default 127.0.0.1.")] = None,
    port: Annotated[int | None, flag("By default 8000; 0 takes a free one.", min=0, max=65535)] = None,
    served_model_name: Annotated[str | None, flag("The name to ask for; without it, any will do.")] = None,
    dry_run: Annotated[bool, flag("Prepare the model and print FastDeploy's command.", "--dry-run")] = False,
    *,
    clients: dict[str, Any],
    settings: dict[str, Any],
    limits: dict[str, Any],
) -> None:
    """Start an OpenAI-compatible server. With FastDeploy as the engine, other flags after MODEL go to it."""
    if model.startswith("-"):
        raise InputError(f"MODEL must come before FastDeploy's flags, such as {model}")
    inherited = dict(os.environ)  # before Paddle's import changes it
    given_keys, hosts = clients.get("api_key", []), clients.get("allowed_hosts", [])
    secret = None if given_keys else inherited.get(API_KEY_VARIABLE)  # never put into a command, or printed
    keys = given_keys if secret is None else [secret]
    given = {"host": host, "port": port, "served_model_name": served_model_name}
    address: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
    for name, value in [*address.items(), *(("api_key", key) for key in keys)]:
        if not str(value).strip():  # as from an unset variable: it would bind every interface, or admit all
            raise InputError(f"{_flag(name)} is empty")
    access = ImageAccess.allowing(
        clients.get("allowed_local_media_path"), clients.get("allowed_media_domains", ())
    )
    own = [_flag(name) for name in settings if name in _EMBEDDED_ONLY]
    if engine is EngineKind.AUTO:
        engine = EngineKind.FASTDEPLOY if dry_run else _choose_engine(context.args, own)

    if engine is EngineKind.EMBEDDED:
        if foreign := ["--dry-run"] * dry_run + context.args:
            raise InputError(f"the embedded engine has no {foreign[0]}: see --help")
        settings["mm_processor_kwargs"] = options.processor_kwargs(settings.get("mm_processor_kwargs"))
        # Whoever set FastDeploy's variable must not get an open server from `--engine auto`.
        keys = keys or list(filter(None, inherited.get(_FASTDEPLOY_KEY_VARIABLE, "").split(",")))
        import_paddle()
        from fastdeploy_vl.server import run

        run.serve(model, access, ServerLimits(**limits), settings, keys, hosts, **address)
        return

    if own:
        raise InputError(f"{own[0]} is for --engine embedded")
    if secret and "," in secret:
        raise InputError(f"{API_KEY_VARIABLE} has a comma, at which FastDeploy would split it into keys")
    if not dry_run:
        check_fastdeploy()
    import_paddle()
    from fastdeploy_vl.plugin.launch import plan_launch

    dtype, ours = (
        settings.pop("dtype", "auto"),
        {name: limits.pop(name) for name in REQUEST_LIMITS if name in limits},
    )
    flags = [word for item in (address | settings | limits).items() for word in _words(*item)] + context.args
    flags += [word for key in given_keys for word in _words("api_key", key)]
    launch = plan_launch(model, flags, access, dtype, hosts, **ours)
    if dry_run:
        assignment = f'{_FASTDEPLOY_KEY_VARIABLE}="${{{API_KEY_VARIABLE}:?}}" ' if secret else ""
        print(assignment + launch.shell_line())
        return
    sys.stderr.flush()
    inherited |= {_FASTDEPLOY_KEY_VARIABLE: secret} if secret else {}
    # FastDeploy replaces this process, so signals and the exit status are its own.
    os.execve(launch.command[0], list(launch.command), {**inherited, **launch.variables})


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
