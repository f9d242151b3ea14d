"""`fastdeploy-vl serve` chooses an engine, and then runs our server or becomes FastDeploy's."""

import logging
import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fastdeploy_vl.cli import options
from fastdeploy_vl.cli.options import API_KEY_VARIABLE, EngineKind, flag
from fastdeploy_vl.cli.quantized_flags import without_quantized_flags
from fastdeploy_vl.cli.vllm_flags import split_for_embedded_engine
from fastdeploy_vl.core.errors import FastDeployVLError, InputError
from fastdeploy_vl.core.runtime import import_paddle
from fastdeploy_vl.inputs.access import ImageAccess
from fastdeploy_vl.plugin.installation import ADAPTER_VARIABLE, CONTROL_ROUTES_VARIABLE, check_fastdeploy
from fastdeploy_vl.protocol.callers import ALLOWED_ORIGINS_VARIABLE, origins_in
from fastdeploy_vl.protocol.limits import REQUEST_LIMITS, ServerLimits

if TYPE_CHECKING:
    from fastdeploy_vl.plugin.launch.command import Launch

logger = logging.getLogger(__name__)

_FASTDEPLOY_KEY_VARIABLE = "FD_API_KEY"
_VLLM_KEY_VARIABLE = "VLLM_API_KEY"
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


@dataclass(frozen=True, repr=False)
class _ServerOptions:
    """The checked options that say where the server listens, whom it answers, and under which names."""

    address: dict[str, Any]  # This has the host and the port, if the user gave them.
    flag_keys: list[str]  # These API keys came from `--api-key`.
    environment_key: str | None  # This API key is never put into a command, or printed.
    model_names: list[str]
    adapters: dict[str, str]  # This has each LoRA adapter's path, by its name.
    allowed_hosts: list[str]
    allowed_origins: Sequence[str]
    image_access: ImageAccess

    @property
    def has_several_models(self) -> bool:
        return len(self.adapters) > 1 or len(self.model_names) > 1


# The flags of each group that the user gives arrive as a dict, in the parameter with the group's name.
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
    environment = dict(os.environ)  # Importing Paddle changes the environment.
    server = _read_server_options(host, port, clients, environment)

    if settings.get("pipeline_parallel_size") == 1:  # Both engines have one stage by default.
        del settings["pipeline_parallel_size"]
    embedded_only = [_flag_name(name) for name in settings if name in _EMBEDDED_ONLY]
    # `context.args` has the words that `serve` does not declare, such as FastDeploy's and vLLM's flags.
    settings, other_flags = without_quantized_flags(model, settings, context.args)
    limits_from_other_flags, fastdeploy_only = split_for_embedded_engine(other_flags)
    if enable_control_routes:
        fastdeploy_only.append("--enable-control-routes")
    if server.has_several_models:
        needs_embedded = [*embedded_only, "a second adapter or name"]
    else:
        needs_embedded = embedded_only
    if engine is EngineKind.AUTO:
        engine = EngineKind.FASTDEPLOY if dry_run else _choose_engine(fastdeploy_only, needs_embedded)

    if engine is EngineKind.EMBEDDED:
        if dry_run:
            fastdeploy_only.insert(0, "--dry-run")
        if fastdeploy_only:
            raise InputError(f"the embedded engine has no {fastdeploy_only[0]}: see --help")
        _serve_embedded(model, server, settings, limits_from_other_flags | limits, environment)
        return

    _check_fastdeploy_options(server, settings, embedded_only)
    if not dry_run:
        check_fastdeploy()
    launch = _plan_fastdeploy(model, server, settings, limits, other_flags)
    launch = _with_plugin_variables(launch, server, enable_control_routes, environment)
    if dry_run:
        _print_command(launch, server, environment)
    else:
        _exec_fastdeploy(launch, server, environment)


def _read_server_options(
    host: str | None, port: int | None, clients: Mapping[str, Any], environment: Mapping[str, str]
) -> _ServerOptions:
    address: dict[str, Any] = {}
    if host is not None:
        _reject_blank("host", [host])
        address["host"] = host
    if port is not None:
        address["port"] = port

    flag_keys = clients.get("api_key", [])
    _reject_blank("api_key", flag_keys)
    environment_key = None if flag_keys else _key_from_environment(environment)
    if environment_key is not None:
        _reject_blank("api_key", [environment_key])

    model_names = clients.get("served_model_name", [])
    _reject_blank("served_model_name", model_names)
    return _ServerOptions(
        address=address,
        flag_keys=flag_keys,
        environment_key=environment_key,
        model_names=model_names,
        image_access=ImageAccess.allowing(
            clients.get("allowed_local_media_path"), clients.get("allowed_media_domains", ())
        ),
        allowed_hosts=clients.get("allowed_hosts", []),
        allowed_origins=origins_in(clients.get("allowed_origins", ())),
        adapters=options.lora_modules(clients.get("lora_modules", ())),
    )


def _key_from_environment(environment: Mapping[str, str]) -> str | None:
    if API_KEY_VARIABLE in environment:
        return environment[API_KEY_VARIABLE]
    # vLLM's variable counts too, so that a user who has set only that gets no server without a key.
    return environment.get(_VLLM_KEY_VARIABLE) or None


def _reject_blank(name: str, values: Sequence[str]) -> None:
    """Rejects a blank value, which an unset shell variable gives.

    A blank host would bind every interface, and a blank key would admit everyone.
    """
    if any(not value.strip() for value in values):
        raise InputError(f"{_flag_name(name)} is empty")


def _serve_embedded(
    model: str,
    server: _ServerOptions,
    settings: dict[str, Any],
    limits: Mapping[str, Any],
    environment: Mapping[str, str],
) -> None:
    settings["mm_processor_kwargs"] = options.processor_kwargs(settings.get("mm_processor_kwargs"))
    if server.adapters:
        settings["lora_modules"] = server.adapters
    keys = _embedded_keys(server, environment)
    import_paddle()
    from fastdeploy_vl.server import run

    run.serve(
        model,
        server.image_access,
        ServerLimits(**limits),
        settings,
        keys,
        server.allowed_hosts,
        **server.address,
        served_model_name=server.model_names,
        origins=server.allowed_origins,
    )


def _embedded_keys(server: _ServerOptions, environment: Mapping[str, str]) -> list[str]:
    """Returns the API keys that the embedded server accepts."""
    if server.flag_keys:
        return server.flag_keys
    if server.environment_key:
        return [server.environment_key]
    # `--engine auto` may choose this engine for a user who has set only FastDeploy's variable.
    fastdeploy_keys = environment.get(_FASTDEPLOY_KEY_VARIABLE, "").split(",")
    return [key for key in fastdeploy_keys if key]


def _check_fastdeploy_options(
    server: _ServerOptions, settings: Mapping[str, Any], embedded_only: Sequence[str]
) -> None:
    """Rejects the options that FastDeploy cannot follow."""
    if "pipeline_parallel_size" in settings:
        raise InputError(
            "FastDeploy has no pipeline parallelism, so --pipeline-parallel-size is for --engine embedded. "
            "FastDeploy splits a model with --tensor-parallel-size"
        )
    if embedded_only:
        raise InputError(f"{embedded_only[0]} is for --engine embedded")
    if server.environment_key and "," in server.environment_key:
        raise InputError(f"{API_KEY_VARIABLE} has a comma, at which FastDeploy would split it into keys")
    if server.has_several_models:
        raise InputError(
            "FastDeploy serves one model under one name, so it takes one adapter, which is merged: "
            "start a server for each, or use --engine embedded"
        )


def _plan_fastdeploy(
    model: str,
    server: _ServerOptions,
    settings: Mapping[str, Any],
    limits: Mapping[str, Any],
    other_flags: Sequence[str],
) -> "Launch":
    """Prepares the model's folder, and returns FastDeploy's command."""
    import_paddle()
    from fastdeploy_vl.plugin.launch.command import plan_launch

    values = dict(server.address)
    if server.adapters:
        values["served_model_name"] = next(iter(server.adapters))
    elif server.model_names:
        values["served_model_name"] = server.model_names[0]
    values.update(settings)
    values.update(limits)

    # These do not go to FastDeploy as they are.
    dtype = values.pop("dtype", "auto")
    revision = values.pop("revision", None)
    request_limits = {name: values.pop(name) for name in REQUEST_LIMITS if name in values}

    flags = []
    for name, value in values.items():
        flags += _flag_words(name, value)
    flags += other_flags
    for key in server.flag_keys:
        flags += _flag_words("api_key", key)

    weights = _weights_folder(model, revision, server.adapters)
    return plan_launch(
        model, flags, server.image_access, dtype, server.allowed_hosts, weights, **request_limits
    )


def _with_plugin_variables(
    launch: "Launch", server: _ServerOptions, enable_control_routes: bool, environment: Mapping[str, str]
) -> "Launch":
    """Adds the variables through which our plugin gets the options that FastDeploy has no flag for."""
    plugin_variables = {
        ALLOWED_ORIGINS_VARIABLE: ",".join(server.allowed_origins),
        ADAPTER_VARIABLE: "".join(server.adapters),  # There is at most one.
        CONTROL_ROUTES_VARIABLE: "1" if enable_control_routes else "",
    }
    variables = dict(launch.variables)
    for name, value in plugin_variables.items():
        if value or name in environment:  # An empty value overrides an inherited one.
            variables[name] = value
    return replace(launch, variables=variables)


def _print_command(launch: "Launch", server: _ServerOptions, environment: Mapping[str, str]) -> None:
    """Prints FastDeploy's command for a shell. A key from the environment appears as its variable."""
    line = launch.shell_line()
    if server.environment_key:
        variable = API_KEY_VARIABLE if API_KEY_VARIABLE in environment else _VLLM_KEY_VARIABLE
        line = f'{_FASTDEPLOY_KEY_VARIABLE}="${{{variable}:?}}" {line}'
    print(line)


def _exec_fastdeploy(launch: "Launch", server: _ServerOptions, environment: Mapping[str, str]) -> None:
    """Replaces this process with FastDeploy, so that signals and the exit status are its own."""
    sys.stderr.flush()
    variables = dict(environment)
    if server.environment_key:
        variables[_FASTDEPLOY_KEY_VARIABLE] = server.environment_key
    variables.update(launch.variables)
    os.execve(launch.command[0], list(launch.command), variables)


def _weights_folder(model: str, revision: str | None, adapters: Mapping[str, str]) -> Path | None:
    """Returns the folder that FastDeploy is to load, or None if that is the model's usual one."""
    if not (revision or adapters):
        return None
    from fastdeploy_vl.conversion.merged import merged_folder
    from fastdeploy_vl.models.registry import open_family
    from fastdeploy_vl.plugin.folder import check_servable

    family = open_family(model, revision)
    check_servable(family.checkpoint)
    if not adapters:
        return family.checkpoint.folder
    [(name, path)] = adapters.items()
    logger.info("FastDeploy gets the model with %s merged, and answers to that name alone", name)
    return merged_folder(family, path)


def _flag_name(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _flag_words(name: str, value: object) -> list[str]:
    """Returns the words of a command line that set an option to this value."""
    if value is True:
        return [_flag_name(name)]
    if value is False:
        return [_flag_name(f"no_{name}")]
    if str(value).startswith("-"):  # As a word of its own, it would be taken for a flag.
        return [f"{_flag_name(name)}={value}"]
    return [_flag_name(name), str(value)]


def _choose_engine(needs_fastdeploy: Sequence[str], needs_embedded: Sequence[str]) -> EngineKind:
    """Resolves `--engine auto`, and logs the reason. The arguments name what only one engine has."""
    engine, reason = _engine_and_reason(needs_fastdeploy, needs_embedded)
    logger.info("Engine: %s, since %s", engine.value, reason)
    return engine


def _engine_and_reason(
    needs_fastdeploy: Sequence[str], needs_embedded: Sequence[str]
) -> tuple[EngineKind, str]:
    try:
        check_fastdeploy()
    except FastDeployVLError as error:
        return EngineKind.EMBEDDED, str(error).partition(":")[0]
    if needs_embedded:
        return EngineKind.EMBEDDED, f"{needs_embedded[0]} was given"
    if needs_fastdeploy:
        return EngineKind.FASTDEPLOY, f"{needs_fastdeploy[0]} was given"
    if _has_gpu():
        return EngineKind.FASTDEPLOY, "it and a GPU are present"
    return EngineKind.EMBEDDED, "there is no GPU"


def _has_gpu() -> bool:
    import_paddle()
    from fastdeploy_vl.ops import native

    return bool(native.gpus())
