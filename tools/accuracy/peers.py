"""Has another tool turn PDFs into Markdown: `python peers.py READER FOLDER PDF...`.

It runs in the peers' own environment, and so imports nothing of ours.
"""

import importlib
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeAlias

Convert: TypeAlias = Callable[[str], str]


def _pymupdf4llm() -> Convert:
    """Uses its layout model, on one thread. More threads only spin, which costs a third more CPU time."""
    runtime: Any = importlib.import_module("onnxruntime")
    usual_options = runtime.SessionOptions

    def with_one_thread() -> Any:
        options = usual_options()
        options.intra_op_num_threads = 1
        return options

    runtime.SessionOptions = with_one_thread
    library = importlib.import_module("pymupdf4llm")
    return lambda pdf: str(library.to_markdown(pdf, use_ocr=False, header=False, footer=False))


def _pymupdf4llm_without_layout() -> Convert:
    library = importlib.import_module("pymupdf4llm")
    library.use_layout(False)
    return lambda pdf: str(library.to_markdown(pdf))


def _liteparse() -> Convert:
    parser = importlib.import_module("liteparse").LiteParse(
        ocr_enabled=False, output_format="markdown", quiet=True
    )
    return lambda pdf: "\n\n".join(page.markdown for page in parser.parse(pdf).pages)


READERS = {
    "pymupdf4llm": _pymupdf4llm,
    "pymupdf4llm-without-layout": _pymupdf4llm_without_layout,
    "liteparse": _liteparse,
}


def main() -> None:
    reader, folder, *pdfs = sys.argv[1:]
    convert = READERS[reader]()
    for pdf in pdfs:
        Path(folder, f"{Path(pdf).stem}.md").write_text(convert(pdf), encoding="utf-8")


if __name__ == "__main__":
    main()
