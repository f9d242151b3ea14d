"""`fastdeploy-vl parse` turns documents into Markdown and JSON, and reports how they were read."""

import sys
from collections import Counter
from typing import TYPE_CHECKING, Annotated, Any

import typer

import fastdeploy_vl
from fastdeploy_vl.cli import corpus, options
from fastdeploy_vl.cli.terminal import exit_immediately_on_signal, flush_or_discard, print_note, print_result

if TYPE_CHECKING:
    from fastdeploy_vl.documents.parsing import ParsedDocuments

_READING: options.Flags = {
    "pages": (str, "Such as 1-3,7,9-; by default all."),
    "server": (list[str], "An OpenAI-compatible server's URL. Several share the work."),
    "lora": (str, "A LoRA adapter's folder or id; with --server, the name that it is served under."),
    "family": (
        str,
        "deepseek-ocr, granite-docling, dots.ocr, paddleocr-vl or other, if the name does not say.",
    ),
    "task": (
        str,
        "Reads a page as one region. PaddleOCR-VL: text, table, formula, chart, seal or spotting. "
        "DeepSeek-OCR: text or figure.",
    ),
    "layout_model": (str, "PaddleOCR-VL's layout detector, as a folder or a Hugging Face id."),
    "read": (
        str,
        "auto: the model gets only what a PDF cannot tell. model: it reads every page. "
        "By default FASTDEPLOY_VL_READ, or else auto.",
    ),
    "check": (
        bool,
        "Write each page from its PDF's words, read what is missing, and audit it; on by default.",
    ),
    "prompt": (str, "Replaces the family's prompt."),
    "prompt_file": (str, "The prompt as a text file, or dots.ocr's prompts.py."),
    "dpi": (int, "For PDFs: 200, or 144 for DeepSeek-OCR, granite-docling and PaddleOCR-VL."),
    "headers_footers": (bool, "Keep them in the Markdown."),
    "max_tokens": (int, "The longest reply to a page."),
    "batch_size": (int, "Pages that are with the model at once; by default 8 for each server."),
}
_OUTPUTS: options.Flags = {
    "schema": (str, "A JSON Schema's file: extract its fields into each JSON and into fields.csv."),
    "fields_model": (str, "Another model fills in the schema, from the Markdown."),
    "fields_server": (str, "The OpenAI-compatible server that has --fields-model."),
    "chunks": (bool, "Also write JSON lines for retrieval."),
    "tables": (bool, "Also write each table as CSV."),
    "page_markers": (bool, "Mark where each page begins in the Markdown."),
    "keep_folders": (bool, "Mirror the input's folders."),
    "draw": (bool, "Also save each page with its boxes."),
}


@options.flag_group("spreading", corpus.FLAGS)
@options.flag_group("engine", options.ENGINE)
@options.flag_group("reading", _READING)
@options.flag_group("outputs", _OUTPUTS)
def parse(
    model: Annotated[str, typer.Argument(help="A Hugging Face id, a folder, or the server's name for it.")],
    files: Annotated[
        list[str], typer.Argument(help="PDFs, images and folders, as paths or URLs.", show_default=False)
    ],
    output: Annotated[str, options.flag("The folder to write, as a path or a URL.", "--output", "-o")],
    api_key: Annotated[str | None, options.flag("The server's key.", envvar=options.API_KEY_VARIABLE)] = None,
    fields_api_key: Annotated[
        str | None, options.flag("The key of --fields-server.", envvar="FASTDEPLOY_VL_FIELDS_API_KEY")
    ] = None,
    password: Annotated[
        str | None, options.flag("Opens locked PDFs.", envvar="FASTDEPLOY_VL_PDF_PASSWORD")
    ] = None,
    *,
    outputs: dict[str, Any],
    reading: dict[str, Any],
    engine: dict[str, Any],
    spreading: dict[str, Any],
) -> None:
    """Turn PDFs and images into Markdown and JSON. Running it again resumes."""
    reading["mm_processor_kwargs"] = options.processor_kwargs(engine.pop("mm_processor_kwargs", None))
    reading["predictor_options"] = {name: value for name, value in engine.items() if value != "auto"}
    keywords = {
        "api_key": api_key,
        "fields_api_key": fields_api_key,
        "password": password,
        **outputs,
        **reading,
    }
    if corpus.is_corpus(files, output, spreading):
        raise typer.Exit(corpus.run_corpus(model, files, output, keywords | spreading))

    with exit_immediately_on_signal():
        documents = fastdeploy_vl.parse(model, files, output, **keywords)
    _print_messages(documents)
    has_paths = _print_paths(documents)
    print_note(_summary(documents))
    has_failed = not has_paths or documents.errors or any(document.errors for document in documents)
    raise typer.Exit(1 if has_failed else 0)


def _print_messages(documents: "ParsedDocuments") -> None:
    for document in documents:
        for warning in document.warnings:
            print_note(f"warning: {document.source}: {warning}")
        for error in document.errors:
            print_note(f"error: {document.source}: {error}")
    if documents.fields_csv and documents.fields_csv.name != "fields.csv":
        print_note(f"warning: fields.csv was edited, so the rows are in {documents.fields_csv.name}")


def _print_paths(documents: "ParsedDocuments") -> bool:
    """Prints the paths of the results, and tells whether stdout took them.

    If it did not, the files are there all the same, so the exit status is not 2.
    """
    paths = [document.markdown for document in documents if document.markdown]
    if documents.fields_csv:
        paths.append(documents.fields_csv)
    try:
        for path in paths:
            print_result(str(path))
        sys.stdout.flush()
    except OSError as error:
        flush_or_discard(sys.stdout)
        if not isinstance(error, BrokenPipeError):
            print_note(f"error: cannot write to stdout: {error.strerror}")
        return False
    return True


def _summary(documents: "ParsedDocuments") -> str:
    read = [document for document in documents if not document.errors]
    flagged = [document for document in read if document.warnings]
    failed_count = len(documents) - len(read)
    page_count = sum(len(document.pages) for document in documents)
    noun = "page" if page_count == 1 else "pages"
    return (
        f"files: {len(read)} read ({page_count} {noun}), {len(flagged)} flagged, "
        f"{failed_count} failed, {len(documents.skipped)} skipped; {_pages_by_reader(documents)}"
    )


def _pages_by_reader(documents: "ParsedDocuments") -> str:
    counts = Counter(reader for document in documents for reader in document.read_by.values())
    with_model = counts["model"] + counts["pdf+model"]
    text = f"pages: {counts['pdf']} from the PDF alone, {with_model} with the model"
    if counts["none"]:
        text += f", {counts['none']} blank"
    return text
