"""`fastdeploy-vl parse`."""

from typing import Annotated, Any

import typer

import fastdeploy_vl
from fastdeploy_vl.cli import options
from fastdeploy_vl.cli.terminal import ending_quietly, print_note, print_result

_READING: options.Flags = {
    "pages": (str, "Such as 1-3,7,9-; by default all."),
    "server": (str, "The URL of an OpenAI-compatible server to use."),
    "lora": (str, "A LoRA adapter's folder or id; with --server, the name that it is served under."),
    "family": (str, "granite-docling, dots.ocr, paddleocr-vl or other, if the name does not say."),
    "task": (str, "PaddleOCR-VL reads a page as one region: text, table, formula or chart."),
    "layout_model": (str, "PaddleOCR-VL's layout detector, as a folder or a Hugging Face id."),
    "check": (bool, "Check each page against its ink and PDF text, and read what is missing; on by default."),
    "prompt": (str, "Replaces the family's prompt."),
    "prompt_file": (str, "The prompt as a text file, or dots.ocr's prompts.py."),
    "dpi": (int, "For PDFs: 200, or 144 for granite-docling and PaddleOCR-VL."),
    "draw": (bool, "Also save each page with its boxes."),
    "headers_footers": (bool, "Keep them in the Markdown."),
    "max_tokens": (int, "The longest reply to a page."),
    "batch_size": (int, "Pages that are with the model at once; by default 8."),
}


@options.flag_group("engine", options.ENGINE)
@options.flag_group("reading", _READING)
def parse(
    model: Annotated[str, typer.Argument(help="A Hugging Face id, a folder, or the server's name for it.")],
    files: Annotated[list[str], typer.Argument(help="PDFs, images and folders.", show_default=False)],
    output: Annotated[str, options.flag("The folder to write.", "--output", "-o")],
    api_key: Annotated[str | None, options.flag("The server's key.", envvar=options.API_KEY_VARIABLE)] = None,
    password: Annotated[
        str | None, options.flag("Opens locked PDFs.", envvar="FASTDEPLOY_VL_PDF_PASSWORD")
    ] = None,
    *,
    reading: dict[str, Any],
    engine: dict[str, Any],
) -> None:
    """Turn PDFs and images into Markdown and JSON. Running it again resumes."""
    reading["mm_processor_kwargs"] = options.processor_kwargs(engine.pop("mm_processor_kwargs", None))
    reading["predictor_options"] = {name: value for name, value in engine.items() if value != "auto"}
    with ending_quietly():
        documents = fastdeploy_vl.parse(model, files, output, api_key=api_key, password=password, **reading)
    for document in documents:
        for kind, messages in (("warning", document.warnings), ("error", document.errors)):
            for message in messages:
                print_note(f"{kind}: {document.source}: {message}")
        if document.markdown:
            print_result(str(document.markdown))
    if any(document.errors for document in documents):
        raise typer.Exit(1)
