"""`fastdeploy-vl serve`."""

import logging
import os
import sys
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from fastdeploy_vl.cli import options
from fastdeploy_vl.cli.options import API_KEY_VARIABLE, EngineKind, flag
from fastdeploy_vl.cli.quantized_flags import without_quantized_flags
from fastdeploy_vl.cli.vllm_flags import for_embedded
from fastdeploy_vl.core.errors import FastDeployVLError, InputError
from fastdeploy_vl.core.runtime import import_paddle
from fastdeploy_vl.inputs.access import ImageAccess
from fastdeploy_vl.plugin.installation import ADAPTER_VARIABLE, CONTROL_ROUTES_VARIABLE, check_fastdeploy
from fastdeploy_vl.protocol.callers import ALLOWED_ORIGINS_VARIABLE, origins_in
from fastdeploy_vl.protocol.limits import REQUEST_LIMITS, ServerLimits

logger = logging.getLogger(__name__)

_FASTDEPLOY_KEY_VARIABLE, _VLLM_KEY_VARIABLE = "FD_API_KEY", "VLLM_API_KEY"
_EMBEDDED_ONLY = ("pipeline_parallel_size", "device", "kv_cache_bytes", "num_threads")

_LIMITS: options.Flags = {
    "max_concurrency": (int, f"Choices, running or waiting; by default {ServerLimits.max_concurrency}."),
    **options.LIMITS,
}
_CLIENTS: options.Flags = {
    **options.SERVED,
    "api_key": (list[str], f"Clients must send it; may be repeated. Or set {API_KEY_VARIABLE}."),
    "allowed_hosts": (list[str], "A proxy's name for this server; may be repeated."),
    "allowed_origins": (list[str], "Web pages from this origin may call the server; may be repeated."),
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
    dry_run: Annotated[bool, flag("Prepare the model and print FastDeploy's command.", "--dry-run")] = False,
    enable_control_routes: Annotated[
        bool, flag("Let any client pause FastDeploy's engine, and abort requests.", "--enable-control-routes")
    ] = False,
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
    # It is never put into a command, or printed. Whoever set vLLM's variable must not get an open server.
    secret = (
        None if given_keys else inherited.get(API_KEY_VARIABLE, inherited.get(_VLLM_KEY_VARIABLE) or None)
    )
    keys, names = given_keys if secret is None else [secret], clients.get("served_model_name", [])
    address: dict[str, Any] = {
        name: value for name, value in {"host": host, "port": port}.items() if value is not None
    }
    for name, values in {
        "host": [address.get("host", "?")],
        "api_key": keys,
        "served_model_name": names,
    }.items():
        if not all(
            map(str.strip, values)
        ):  # as from an unset variable: it would bind every interface, or admit all
            raise InputError(f"{_flag(name)} is empty")
    access = ImageAccess.allowing(
        clients.get("allowed_local_media_path"), clients.get("allowed_media_domains", ())
    )
    origins, adapters = (
        origins_in(clients.get("allowed_origins", ())),
        options.lora_modules(clients.get("lora_modules", ())),
    )
    if settings.get("pipeline_parallel_size") == 1:  # Both engines have one stage by default.
        del settings["pipeline_parallel_size"]
    own = [_flag(name) for name in settings if name in _EMBEDDED_ONLY]
    settings, other_flags = without_quantized_flags(model, settings, context.args)
    implied_limits, foreign = for_embedded(other_flags)
    if enable_control_routes:
        foreign.append("--enable-control-routes")
    if engine is EngineKind.AUTO:
        several = ["a second adapter or name"] * (len(adapters) > 1 or len(names) > 1)
        engine = EngineKind.FASTDEPLOY if dry_run else _choose_engine(foreign, own + several)

    if engine is EngineKind.EMBEDDED:
        if foreign := ["--dry-run"] * dry_run + foreign:
            raise InputError(f"the embedded engine has no {foreign[0]}: see --help")
        settings["mm_processor_kwargs"] = options.processor_kwargs(settings.get("mm_processor_kwargs"))
        settings |= {"lora_modules": adapters} if adapters else {}
        # Whoever set FastDeploy's variable must not get an open server from `--engine auto`.
        keys = keys or list(filter(None, inherited.get(_FASTDEPLOY_KEY_VARIABLE, "").split(",")))
        import_paddle()
        from fastdeploy_vl.server import run

        own_limits = ServerLimits(**implied_limits | limits)
        run.serve(
            model,
            access,
            own_limits,
            settings,
            keys,
            hosts,
            **address,
            served_model_name=names,
            origins=origins,
        )
        return

    if "pipeline_parallel_size" in settings:
        raise InputError(
            "FastDeploy has no pipeline parallelism, so --pipeline-parallel-size is for --engine embedded. "
            "FastDeploy splits a model with --tensor-parallel-size"
        )
    if own:
        raise InputError(f"{own[0]} is for --engine embedded")
    if secret and "," in secret:
        raise InputError(f"{API_KEY_VARIABLE} has a comma, at which FastDeploy would split it into keys")
    if len(adapters) > 1 or len(names) > 1:
        raise InputError(
            "FastDeploy serves one model under one name, so it takes one adapter, which is merged: "
            "start a server for each, or use --engine embedded"
        )
    if not dry_run:
        check_fastdeploy()
    import_paddle()
    from fastdeploy_vl.plugin.launch.command import plan_launch

    dtype, weights = settings.pop("dtype", "auto"), _weights(model, settings.pop("revision", None), adapters)
    ours = {name: limits.pop(name) for name in REQUEST_LIMITS if name in limits}
    address |= {"served_model_name": next(iter(adapters or names))} if adapters or names else {}
    flags = [word for item in (address | settings | limits).items() for word in _words(*item)] + other_flags
    flags += [word for key in given_keys for word in _words("api_key", key)]
    launch = plan_launch(model, flags, access, dtype, hosts, weights, **ours)
    added = {
        ALLOWED_ORIGINS_VARIABLE: ",".join(origins),
        ADAPTER_VARIABLE: "".join(adapters),
        CONTROL_ROUTES_VARIABLE: "1" if enable_control_routes else "",
    }
    launch = replace(
        launch, variables={**launch.variables, **{k: v for k, v in added.items() if v or k in inherited}}
    )
    if dry_run:
        variable = API_KEY_VARIABLE if API_KEY_VARIABLE in inherited else _VLLM_KEY_VARIABLE
        print((f'{_FASTDEPLOY_KEY_VARIABLE}="${{{variable}:?}}" ' if secret else "") + launch.shell_line())
        return
    sys.stderr.flush()
    inherited |= {_FASTDEPLOY_KEY_VARIABLE: secret} if secret else {}
    # FastDeploy replaces this process, so signals and the exit status are its own.
    os.execve(launch.command[0], list(launch.command), {**inherited, **launch.variables})


def _weights(model: str, revision: str | None, adapters: Mapping[str, str]) -> Path | None:
    """The folder that FastDeploy is to load, unless that is the model's usual one."""
    if not (revision or adapters):
        return None
    from fastdeploy_vl.conversion.merged import merged_folder
    from fastdeploy_vl.models.registry import open_family
    from fastdeploy_vl.plugin.folder import check_servable

    family = open_family(model, revision)
    check_servable(family.checkpoint)
    for name, path in adapters.items():
        logger.info("FastDeploy gets the model with %s merged, and answers to that name alone", name)
        return merged_folder(family, path)
    return family.checkpoint.folder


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
