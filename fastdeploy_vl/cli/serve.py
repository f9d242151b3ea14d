"""`fastdeploy-vl serve`."""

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


class Engine(str, Enum):
    AUTO = "auto"
    EMBEDDED = "embedded"
    FASTDEPLOY = "fastdeploy"


def _limit(text: str, name: str) -> Any:
    return typer.Option(
        min=1, help=text, show_default=str(getattr(ServerLimits, name)), rich_help_panel="Limits"
    )


def serve(
    context: typer.Context,
    model: options.Model,
    engine: Annotated[
        Engine, typer.Option(help="auto is FastDeploy where it and a GPU are present.")
    ] = Engine.AUTO,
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
    device: Annotated[str | None, options.engine_flag("auto, cpu, gpu or gpu:N.")] = None,
    dtype: options.DType = "auto",
    quantization: options.Quantization = None,
    max_model_len: options.MaxModelLen = None,
    max_num_seqs: Annotated[int | None, options.engine_flag("Requests that run at once.")] = None,
    max_num_batched_tokens: Annotated[int | None, options.engine_flag("The most tokens in one step.")] = None,
    enable_prefix_caching: Annotated[
        bool | None, options.engine_flag("Reuse the cache for prompts that begin alike.")
    ] = None,
    kv_cache_bytes: options.KvCacheBytes = None,
    num_threads: options.NumThreads = None,
    mm_processor_kwargs: options.MmProcessorKwargs = None,
    max_concurrency: Annotated[int | None, _limit("Choices, running or waiting.", "max_concurrency")] = None,
    max_body_bytes: Annotated[int | None, _limit("Of a body, or a download.", "max_body_bytes")] = None,
    max_images: Annotated[int | None, _limit("In a request.", "max_images")] = None,
    max_image_pixels: Annotated[int | None, _limit("Of an image after resizing.", "max_image_pixels")] = None,
) -> None:
    """Start an OpenAI-compatible server. With FastDeploy as the engine, other flags after MODEL go to it."""
    if model.startswith("-"):
        raise InputError(f"MODEL must come before FastDeploy's flags, such as {model}")
    keys = api_key or ([os.environ[API_KEY_VARIABLE]] if API_KEY_VARIABLE in os.environ else [])
    address = _given(host=host, port=port, served_model_name=served_model_name)
    _refuse_empty(address, keys)
    access = ImageAccess.allowing(allowed_local_media_path, allowed_media_domains or ())
    tuning = _given(
        device=device,
        quantization=quantization,
        max_model_len=max_model_len,
        max_num_seqs=max_num_seqs,
        max_num_batched_tokens=max_num_batched_tokens,
        enable_prefix_caching=enable_prefix_caching,
        kv_cache_bytes=kv_cache_bytes,
        num_threads=num_threads,
        mm_processor_kwargs=mm_processor_kwargs,
    )
    limits = _given(
        max_concurrency=max_concurrency,
        max_body_bytes=max_body_bytes,
        max_images=max_images,
        max_image_pixels=max_image_pixels,
    )
    own = [_flag(name) for name in tuning if name in _EMBEDDED_ONLY]
    inherited = dict(os.environ)  # before Paddle's import changes it
    if engine is Engine.AUTO:
        engine = Engine.FASTDEPLOY if dry_run else _choose_engine(context.args, own)
    if engine is Engine.FASTDEPLOY:
        if own:
            raise InputError(f"{own[0]} is for --engine embedded")
        ours = {name: limits.pop(name) for name in REQUEST_LIMITS if name in limits}
        flags = [word for item in (address | tuning | limits).items() for word in _words(*item)]
        flags += context.args
        flags += [word for key in api_key or () for word in _words("api_key", key)]
        secret = None if api_key else inherited.get(API_KEY_VARIABLE)
        return _serve_with_fastdeploy(model, flags, access, dtype, dry_run, inherited, secret, ours)
    if dry_run or context.args:
        raise InputError(
            f"the embedded engine has no {'--dry-run' if dry_run else context.args[0]}: see --help"
        )
    tuning |= {"dtype": dtype, "mm_processor_kwargs": options.processor_kwargs(mm_processor_kwargs)}
    # Whoever set FastDeploy's variable must not get an open server from `--engine auto`.
    keys = keys or list(filter(None, inherited.get(_FASTDEPLOY_KEY_VARIABLE, "").split(",")))
    return _serve_embedded(model, access, ServerLimits(**limits), tuning, keys, **address)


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


def _choose_engine(its_flags: list[str], our_flags: list[str]) -> Engine:
    """And says why. A flag that only one engine has decides."""
    engine = Engine.EMBEDDED
    try:
        check_fastdeploy()
    except FastDeployVLError as error:
        reason = str(error).partition(":")[0]
    else:
        if our_flags:
            reason = f"{our_flags[0]} was given"
        elif its_flags:
            engine, reason = Engine.FASTDEPLOY, f"{its_flags[0]} was given"
        elif _has_gpu():
            engine, reason = Engine.FASTDEPLOY, "it and a GPU are present"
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
    tuning: dict[str, Any],
    keys: list[str],
    host: str = "127.0.0.1",
    port: int = 8000,
    served_model_name: str | None = None,
) -> None:
    import_paddle()
    from fastdeploy_vl.server import run
    from fastdeploy_vl.server.app import create_app
    from fastdeploy_vl.server.model import ServedModel

    with run.bind(host, port) as listener, ServedModel(model, access, limits, **tuning) as served:
        app = create_app(served, [served_model_name or model], any_name=not served_model_name, api_keys=keys)
        run.run(app, served, listener)


def _serve_with_fastdeploy(
    model: str,
    flags: list[str],
    access: ImageAccess,
    dtype: str,
    dry_run: bool,
    inherited: dict[str, str],
    secret: str | None,
    limits: dict[str, int],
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

    launch = plan_launch(model, flags, access, dtype, **limits)
    if dry_run:
        assignment = f'{_FASTDEPLOY_KEY_VARIABLE}="${{{API_KEY_VARIABLE}:?}}" ' if secret else ""
        print(assignment + launch.shell_line())
        return
    sys.stderr.flush()
    key = {_FASTDEPLOY_KEY_VARIABLE: secret} if secret else {}
    os.execve(launch.command[0], list(launch.command), {**inherited, **launch.variables, **key})
