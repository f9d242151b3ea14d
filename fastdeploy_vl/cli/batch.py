"""`fastdeploy-vl batch` answers a file of requests with the embedded engine."""

from typing import Annotated, Any

import typer

from fastdeploy_vl.cli import options
from fastdeploy_vl.cli.quantized_flags import without_quantized_flags
from fastdeploy_vl.cli.terminal import exit_immediately_on_signal, print_note
from fastdeploy_vl.cli.vllm_flags import split_for_embedded_engine
from fastdeploy_vl.core.errors import InputError
from fastdeploy_vl.core.runtime import import_paddle
from fastdeploy_vl.core.validation import user_path
from fastdeploy_vl.inputs.access import ImageAccess
from fastdeploy_vl.protocol.limits import ServerLimits


@options.flag_group("limits", options.LIMITS, min=1)
@options.flag_group("engine", options.ENGINE)
@options.flag_group("requests", options.SERVED)
def batch(
    context: typer.Context,
    model: options.Model,
    source: Annotated[str, typer.Argument(help="Requests in OpenAI's batch format.", metavar="IN.jsonl")],
    output: Annotated[str, options.flag("The file for the results.", "--output", "-o")],
    *,
    requests: dict[str, Any],
    engine: dict[str, Any],
    limits: dict[str, Any],
) -> None:
    """Answer a file of requests. Running it again resumes. Exits with 1 if a line failed."""
    engine, other_flags = without_quantized_flags(model, engine, context.args)
    implied_limits, unsupported_flags = split_for_embedded_engine(other_flags)
    if unsupported_flags:
        raise InputError(f"batch has no {unsupported_flags[0]}: see --help")
    engine["mm_processor_kwargs"] = options.processor_kwargs(engine.get("mm_processor_kwargs"))
    engine["lora_modules"] = options.lora_modules(requests.get("lora_modules", ()))
    access = ImageAccess.allowing(
        requests.get("allowed_local_media_path"), requests.get("allowed_media_domains", ())
    )
    input_path = user_path("the input", source)
    output_path = user_path("the output", output)
    server_limits = ServerLimits(**implied_limits | limits)
    names = requests.get("served_model_name", ())
    import_paddle()
    from fastdeploy_vl.server.batch import run_batch

    with exit_immediately_on_signal():
        counts = run_batch(model, input_path, output_path, access, server_limits, engine, names, print_note)
    summary = f"{counts['answered']} answered, {counts['reused']} reused, {counts['failed']} failed"
    if counts["kept"]:
        summary += f"; {counts['kept']} others are kept at the end"
    print_note(summary)
    raise typer.Exit(1 if counts["failed"] else 0)
