"""`fastdeploy-vl chat`."""

import contextlib
import io
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import fastdeploy_vl
from fastdeploy_vl import InputError, SamplingParams
from fastdeploy_vl.cli import options
from fastdeploy_vl.cli.boxes import check_drawing, save_drawing
from fastdeploy_vl.cli.terminal import print_error, printable

if TYPE_CHECKING:
    from fastdeploy_vl import Predictor

Message = dict[str, Any]


def _sampling(text: str) -> Any:
    return typer.Option(help=text, rich_help_panel="Sampling")


def chat(
    model: options.Model,
    prompt: Annotated[
        str | None, typer.Argument(help="Leave it out for a conversation.", show_default=False)
    ] = None,
    image: Annotated[
        list[str] | None, typer.Option("--image", "-i", help="A path or URL; may be repeated.")
    ] = None,
    system: Annotated[str | None, typer.Option(help="A system message.")] = None,
    draw: Annotated[
        Path | None, typer.Option(help="Save the last image here, with DeepSeek-VL2's boxes drawn on it.")
    ] = None,
    temperature: Annotated[
        float | None,
        _sampling("0 is greedy, and the default unless --top-p, --top-k, --min-p or --seed is given."),
    ] = None,
    top_p: Annotated[float | None, _sampling("Keep the likeliest tokens that add up to this.")] = None,
    top_k: Annotated[int | None, _sampling("Keep this many tokens.")] = None,
    min_p: Annotated[float | None, _sampling("Drop tokens below this share of the likeliest.")] = None,
    seed: Annotated[int | None, _sampling("Makes sampling repeatable.")] = None,
    max_tokens: Annotated[int | None, _sampling("By default, until the context is full.")] = None,
    stop: Annotated[list[str] | None, _sampling("End before this text; may be repeated.")] = None,
    stop_token_ids: Annotated[list[int] | None, _sampling("End at this token; may be repeated.")] = None,
    ignore_eos: Annotated[bool, _sampling("Go on past the model's own end.")] = False,
    repetition_penalty: Annotated[float, _sampling("Above 1, discourages tokens seen so far.")] = 1.0,
    frequency_penalty: Annotated[float, _sampling("Subtracted for each use of a token in the reply.")] = 0.0,
    presence_penalty: Annotated[float, _sampling("Subtracted for any use of a token in the reply.")] = 0.0,
    skip_special_tokens: Annotated[
        bool | None, _sampling("By default only grounding markers are shown.")
    ] = None,
    device: options.Device = "auto",
    dtype: options.DType = "auto",
    quantization: options.Quantization = None,
    max_model_len: options.MaxModelLen = None,
    max_num_batched_tokens: options.MaxNumBatchedTokens = 2048,
    kv_cache_bytes: options.KvCacheBytes = None,
    num_threads: options.NumThreads = None,
    mm_processor_kwargs: options.MmProcessorKwargs = None,
) -> None:
    """Ask a model about images, and stream its answer."""
    filters: dict[str, Any] = {"top_p": top_p, "top_k": top_k, "min_p": min_p, "seed": seed}
    filters = {name: value for name, value in filters.items() if value is not None}
    params = SamplingParams(
        temperature=float(bool(filters)) if temperature is None else temperature,
        max_tokens=max_tokens,
        stop=stop,
        stop_token_ids=stop_token_ids,
        ignore_eos=ignore_eos,
        repetition_penalty=repetition_penalty,
        frequency_penalty=frequency_penalty,
        presence_penalty=presence_penalty,
        skip_special_tokens=skip_special_tokens,
        **filters,
    )
    overrides = options.processor_kwargs(mm_processor_kwargs)
    # A bad image fails here, before the model loads.
    attachments = [_attachment(location) for location in image or ()]
    if draw:
        if prompt is not None and not attachments:
            raise InputError("--draw needs an --image to draw on")
        if skip_special_tokens:
            raise InputError("--draw needs the markers that --skip-special-tokens drops")
        check_drawing(draw, image or ())
    opening = [] if system is None else [{"role": "system", "content": system}]
    with fastdeploy_vl.Predictor(
        model,
        device=device,
        dtype=dtype,
        quantization=quantization,
        max_model_len=max_model_len,
        max_num_seqs=1,
        max_num_batched_tokens=max_num_batched_tokens,
        kv_cache_bytes=kv_cache_bytes,
        num_threads=num_threads,
        mm_processor_kwargs=overrides,
    ) as predictor:
        if prompt is None:
            _converse(predictor, params, opening, attachments, draw)
        else:
            _answer(predictor, params, [*opening, _question(prompt, attachments)], draw)


def _attachment(location: str) -> Message:
    from fastdeploy_vl.inputs.images import load_image

    return {"type": "image", "image": load_image(location)}


def _question(text: str, attachments: list[Message]) -> Message:
    return {"role": "user", "content": [*attachments, {"type": "text", "text": text}]}


def _answer(
    predictor: "Predictor", params: SamplingParams, messages: list[Message], draw: Path | None
) -> str:
    """Prints the reply as it comes, without the space that models put first."""
    shown = ""
    with contextlib.closing(predictor.stream(messages, params)) as stream:
        for piece in stream:
            text = piece.text if shown else piece.text.lstrip(" ")
            print(printable(text, sys.stdout), end="", flush=True)
            shown += text
    print()
    if piece.reply and piece.reply.finish_reason == "length":
        print(f"(cut off after {len(piece.reply.token_ids)} tokens)", file=sys.stderr)
    parts = [part for message in messages if message["role"] == "user" for part in message["content"]]
    if draw and (images := [part["image"] for part in parts if part["type"] == "image"]):
        save_drawing(draw, images[-1], shown)
    return shown


def _converse(
    predictor: "Predictor",
    params: SamplingParams,
    opening: list[Message],
    attachments: list[Message],
    draw: Path | None,
) -> None:
    """At a terminal, a failed or interrupted turn is forgotten. In a script it ends the run."""
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="surrogateescape")  # so undecodable bytes give an InputError
    interactive = sys.stdin.isatty()
    if interactive:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401 (gives `input` line editing)
        print("/image PATH attaches an image, /clear starts over, /exit or Ctrl-D ends.", file=sys.stderr)
    history = list(opening)
    while True:
        try:
            line = input(">>> " if interactive else "").strip()
        except EOFError:
            return
        command, _, argument = line.partition(" ")
        try:
            if command in ("/exit", "/quit"):
                return
            if command == "/clear":
                history, attachments = list(opening), []
            elif command == "/image":
                location = argument.strip().strip("'\"")
                if draw:
                    check_drawing(draw, [location])
                attachments.append(_attachment(location))
            elif line:
                asked = [*history, _question(line, attachments)]
                answer = _answer(predictor, params, asked, draw)
                history, attachments = [*asked, {"role": "assistant", "content": answer}], []
        except (InputError, KeyboardInterrupt) as error:
            if not interactive:
                raise
            if isinstance(error, InputError):
                print_error(error)
            else:
                print()
