"""`fastdeploy-vl chat` answers one question, or holds a conversation."""

import contextlib
import io
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import fastdeploy_vl
from fastdeploy_vl import InputError, SamplingParams
from fastdeploy_vl.cli import options
from fastdeploy_vl.cli.boxes import check_drawing, save_drawing
from fastdeploy_vl.cli.options import flag
from fastdeploy_vl.cli.terminal import print_error, printable

if TYPE_CHECKING:
    from fastdeploy_vl.predictor import Stream

Message = dict[str, Any]


@options.flag_group("engine", options.ENGINE, without=("max_num_seqs", "enable_prefix_caching"))
@options.flag_group("sampling", options.SAMPLING)
def chat(
    model: options.Model,
    prompt: Annotated[str | None, typer.Argument(help="Leave it out for a conversation.")] = None,
    image: Annotated[list[str] | None, flag("A path or URL; may be repeated.", "--image", "-i")] = None,
    system: Annotated[str | None, flag("A system message.")] = None,
    draw: Annotated[Path | None, flag("Save the last image here, with DeepSeek-VL2's boxes on it.")] = None,
    lora: Annotated[str | None, flag("A LoRA adapter's folder or Hugging Face id.")] = None,
    *,
    sampling: dict[str, Any],
    engine: dict[str, Any],
) -> None:
    """Ask a model about images, and stream its answer."""
    params = SamplingParams(**sampling)
    engine["mm_processor_kwargs"] = options.processor_kwargs(engine.get("mm_processor_kwargs"))
    # A bad image fails here, before the model loads.
    attachments = [_image_part(location) for location in image or ()]
    if draw:
        if prompt is not None and not attachments:
            raise InputError("--draw needs an --image to draw on")
        if params.skip_special_tokens:
            raise InputError("--draw needs the markers that --skip-special-tokens drops")
        check_drawing(draw, image or ())
    system_messages = [] if system is None else [{"role": "system", "content": system}]
    adapters = {} if lora is None else {lora: lora}
    with fastdeploy_vl.Predictor(model, max_num_seqs=1, lora_modules=adapters, **engine) as predictor:

        def ask(messages: list[Message]) -> str:
            stream = predictor.stream(messages, params, lora=lora)
            reply = _print_reply(stream)
            if draw:
                _draw_on_last_image(draw, messages, reply)
            return reply

        if prompt is None:
            _converse(ask, system_messages, attachments, draw)
        else:
            ask([*system_messages, _user_message(prompt, attachments)])


def _image_part(location: str) -> Message:
    from fastdeploy_vl.inputs.images import load_image

    return {"type": "image", "image": load_image(location)}


def _user_message(text: str, attachments: list[Message]) -> Message:
    return {"role": "user", "content": [*attachments, {"type": "text", "text": text}]}


def _print_reply(stream: "Stream") -> str:
    """Prints the reply as it comes, without the space that models put first. Returns the printed text."""
    shown = ""
    with contextlib.closing(stream):
        for piece in stream:
            text = piece.text if shown else piece.text.lstrip(" ")
            print(printable(text, sys.stdout), end="", flush=True)
            shown += text
    print()
    if piece.reply and piece.reply.finish_reason == "length":
        print(f"(cut off after {len(piece.reply.token_ids)} tokens)", file=sys.stderr)
    return shown


def _draw_on_last_image(path: Path, messages: list[Message], reply: str) -> None:
    """Saves the user's last image with the reply's boxes on it. Does nothing if there is no image."""
    images = []
    for message in messages:
        if message["role"] == "user":
            images += [part["image"] for part in message["content"] if part["type"] == "image"]
    if images:
        save_drawing(path, images[-1], reply)


def _converse(
    ask: Callable[[list[Message]], str],
    system_messages: list[Message],
    attachments: list[Message],
    draw: Path | None,
) -> None:
    """Answers each line of stdin until it ends.

    At a terminal, a failed or interrupted turn is forgotten. In a script it ends the run.
    """
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="surrogateescape")  # Undecodable bytes then give an InputError.
    interactive = sys.stdin.isatty()
    if interactive:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401 (gives `input` line editing)
        print("/image PATH attaches an image, /clear starts over, /exit or Ctrl-D ends.", file=sys.stderr)
    history = list(system_messages)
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
                history = list(system_messages)
                attachments = []
            elif command == "/image":
                location = argument.strip().strip("'\"")
                if draw:
                    check_drawing(draw, [location])
                attachments.append(_image_part(location))
            elif line:
                messages = [*history, _user_message(line, attachments)]
                reply = ask(messages)
                history = [*messages, {"role": "assistant", "content": reply}]
                attachments = []
        except (InputError, KeyboardInterrupt) as error:
            if not interactive:
                raise
            if isinstance(error, InputError):
                print_error(error)
            else:
                print()
