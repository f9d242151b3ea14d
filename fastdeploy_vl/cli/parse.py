"""`fastdeploy-vl parse`."""

from typing import Annotated, Any

import typer

import fastdeploy_vl
from fastdeploy_vl.cli import options
from fastdeploy_vl.cli.terminal import print_note, print_result


def _flag(text: str, *names: str, **more: Any) -> Any:
    return typer.Option(*names, help=text, show_default=False, **more)


@options.flag_group("engine", options.ENGINE)
def parse(
    model: Annotated[str, typer.Argument(help="A Hugging Face id, a folder, or the server's name for it.")],
    files: Annotated[list[str], typer.Argument(help="PDFs, images and folders.", show_default=False)],
    output: Annotated[str, _flag("The folder to write.", "--output", "-o")],
    pages: Annotated[str | None, _flag("Such as 1-3,7,9-; by default all.")] = None,
    server: Annotated[str | None, _flag("An OpenAI-compatible server to use.", metavar="URL")] = None,
    api_key: Annotated[str | None, _flag("The server's key.", envvar=options.API_KEY_VARIABLE)] = None,
    family: Annotated[str | None, _flag("dots.ocr, paddleocr-vl or other, if the name does not say.")] = None,
    task: Annotated[
        str | None, _flag("PaddleOCR-VL reads a page as one region: text (default), table, formula or chart.")
    ] = None,
    prompt: Annotated[str | None, _flag("Replaces the family's prompt.")] = None,
    prompt_file: Annotated[str | None, _flag("The prompt as a text file, or dots.ocr's prompts.py.")] = None,
    dpi: Annotated[int | None, _flag("For PDFs: 200, or 144 for PaddleOCR-VL.")] = None,
    draw: Annotated[bool, _flag("Also save each page with its boxes.", "--draw")] = False,
    headers_footers: Annotated[bool, _flag("Keep them in the Markdown.", "--headers-footers")] = False,
    max_tokens: Annotated[int | None, _flag("The longest reply to a page.")] = None,
    batch_size: Annotated[int, typer.Option(help="Pages that are with the model at once.")] = 8,
    *,
    engine: dict[str, Any],
) -> None:
    """Turn PDFs and images into Markdown and JSON. Running it again resumes."""
    documents = fastdeploy_vl.parse(
        model,
        files,
        output,
        pages=pages,
        server=server,
        api_key=api_key,
        family=family,
        task=task,
        prompt=prompt,
        prompt_file=prompt_file,
        dpi=dpi,
        draw=draw,
        headers_footers=headers_footers,
        max_tokens=max_tokens,
        batch_size=batch_size,
        mm_processor_kwargs=options.processor_kwargs(engine.pop("mm_processor_kwargs", None)),
        predictor_options={name: value for name, value in engine.items() if value != "auto"},
    )
    for document in documents:
        for kind, messages in (("warning", document.warnings), ("error", document.errors)):
            for message in messages:
                print_note(f"{kind}: {document.source}: {message}")
        if document.markdown:
            print_result(str(document.markdown))
    if any(document.errors for document in documents):
        raise typer.Exit(1)
