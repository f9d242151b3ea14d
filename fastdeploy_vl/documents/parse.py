"""`parse`: checks the options, and chooses the backend and the reader."""

import contextlib
import logging
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import fastdeploy_vl
from fastdeploy_vl import validation
from fastdeploy_vl.checkpoint.files import read_text
from fastdeploy_vl.checkpoint.source import open_checkpoint
from fastdeploy_vl.documents import dots_prompt, readers
from fastdeploy_vl.documents.backends import Backend, Embedded, Server
from fastdeploy_vl.documents.batch import Batch, Settings
from fastdeploy_vl.documents.document import ParsedDocument
from fastdeploy_vl.documents.readers import DOTS_OCR, FAMILIES, OTHER, PADDLEOCR_VL, TASKS
from fastdeploy_vl.documents.sources import find_files, page_ranges
from fastdeploy_vl.documents.storage import holds_our_pictures, locked
from fastdeploy_vl.errors import CheckpointError, InputError
from fastdeploy_vl.inputs.patches import AreaOptions
from fastdeploy_vl.runtime import import_paddle
from fastdeploy_vl.validation import brief, whole_number

if TYPE_CHECKING:
    from fastdeploy_vl.predictor import Predictor

logger = logging.getLogger(__name__)

Location: TypeAlias = str | os.PathLike[str]


def parse(
    model: "Location | Predictor",
    files: Location | Iterable[Location],
    output: Location,
    *,
    pages: str | Iterable[int] | None = None,
    server: str | None = None,
    api_key: str | None = None,
    family: str | None = None,
    task: str | None = None,
    prompt: str | None = None,
    prompt_file: Location | None = None,
    dpi: int | None = None,
    draw: bool = False,
    headers_footers: bool = False,
    max_tokens: int | None = None,
    batch_size: int = 8,
    mm_processor_kwargs: Mapping[str, Any] | None = None,
    predictor_options: Mapping[str, Any] | None = None,
) -> list[ParsedDocument]:
    """Turns PDFs, images and folders into Markdown and JSON in `output`; docs/documents.md has the options.

    A file or a page that fails is reported in the result's `errors`, and raises nothing.
    """
    named = os.fspath(model) if isinstance(model, str | os.PathLike) else None
    if named is None and (server is not None or not isinstance(model, fastdeploy_vl.Predictor)):
        raise InputError(f"model must be a name, or without a server a Predictor, not {brief(model)}")
    if predictor_options and (server is not None or named is None):
        raise InputError(f"{', '.join(predictor_options)}: only for a model that parse itself loads")
    if not isinstance(mm_processor_kwargs, Mapping | None):
        raise InputError(f"mm_processor_kwargs must be a dict, not {brief(mm_processor_kwargs)}")
    _check_choice("family", family, FAMILIES)
    _check_choice("task", task, list(TASKS))
    folder, paths, ranges = _path("output", output), _paths(files), page_ranges(pages)
    batch_size = whole_number("batch_size", batch_size, 1, 1024)
    dpi = None if dpi is None else whole_number("dpi", dpi, 1, 2400)
    max_tokens = None if max_tokens is None else whole_number("max_tokens", max_tokens, 1)
    prompt, options = _given_prompt(prompt, prompt_file), dict(mm_processor_kwargs or {})

    family = family or (readers.served_family(str(named)) if server is not None else _local_family(model))
    if task is not None and family != PADDLEOCR_VL:
        raise InputError("only PaddleOCR-VL has tasks; if this model is one, say so with --family")
    task_prompt, category = TASKS[task or "text"]
    if family == DOTS_OCR:
        prompt = prompt or dots_prompt.layout_prompt()
    elif family == PADDLEOCR_VL:
        prompt = prompt or task_prompt
        logger.info(
            "PaddleOCR-VL reads each page as one region, with the task '%s'. "
            "For mixed pages, run PaddleOCR's layout pipeline on `fastdeploy-vl serve`.",
            task or "text",
        )
    else:
        prompt = prompt or readers.TRANSCRIBE
        advice = " If the server runs dots.ocr or PaddleOCR-VL, say so with --family." if server else ""
        logger.info("This model transcribes each page, without a layout.%s", advice)
    dpi = dpi or (144 if family == PADDLEOCR_VL else 200)  # as the makers render

    with locked(folder), contextlib.ExitStack() as stack:
        backend: Backend
        area = None
        if server is not None:
            backend = Server(server, str(named), api_key, max_tokens)
        else:
            if isinstance(model, str | os.PathLike):
                model = stack.enter_context(fastdeploy_vl.Predictor(model, **predictor_options or {}))
            backend, area = Embedded(model, max_tokens), model._processor.with_overrides(options)
        reader = readers.Reader(prompt, options, category)
        if family == DOTS_OCR:
            area = area if isinstance(area, AreaOptions) else _served_area(options)
            reader = readers.LayoutReader(prompt, options, area=area)
        described = {"model": named, "family": family, "dpi": dpi}
        settings = Settings(folder, ranges, dpi, draw, headers_footers, batch_size, described, max_tokens)
        return Batch(backend, reader, settings).run(find_files(paths, holds_our_pictures))


def _local_family(model: "Location | Predictor") -> str:
    import_paddle()
    from fastdeploy_vl.models import registry
    from fastdeploy_vl.models.dots_ocr.processor import DotsOcrProcessor
    from fastdeploy_vl.models.paddleocr_vl.processor import PaddleOcrVlProcessor

    if isinstance(model, str | os.PathLike):
        config = open_checkpoint(model, registry.FAMILIES, weights=False).config
        return readers.MODEL_TYPES.get(config["model_type"], OTHER)
    if isinstance(model._processor, DotsOcrProcessor):
        return DOTS_OCR
    return PADDLEOCR_VL if isinstance(model._processor, PaddleOcrVlProcessor) else OTHER


def _served_area(options: Mapping[str, Any]) -> AreaOptions:
    limits = {name: value for name, value in AreaOptions.respelled(options).items() if "_pixels" in name}
    merged = readers.DOTS_AREA.merged_with(limits)
    return validation.parse(AreaOptions, merged, "mm_processor_kwargs", InputError)


def _given_prompt(prompt: str | None, file: Location | None) -> str | None:
    if file is not None:
        if prompt is not None:
            raise InputError("give a prompt or a prompt file, not both")
        try:
            text = read_text(_path("prompt_file", file))
        except CheckpointError as error:
            raise InputError(str(error)) from None
        prompt = dots_prompt.prompt_in(text) or text
    if prompt is not None and not (isinstance(prompt, str) and prompt.strip()):
        raise InputError(f"the prompt must be text, not {brief(prompt)}")
    return prompt


def _check_choice(name: str, value: str | None, choices: Sequence[str]) -> None:
    if value is not None and value not in choices:
        raise InputError(f"{name} must be one of {', '.join(choices)}, not {brief(value)}")


def _paths(files: Location | Iterable[Location]) -> list[Path]:
    listed = [files] if isinstance(files, str | os.PathLike) or not isinstance(files, Iterable) else files
    return [_path("each file", file) for file in listed]


def _path(name: str, value: Location) -> Path:
    if not isinstance(value, str | os.PathLike) or not os.fspath(value) or "\0" in os.fspath(value):
        raise InputError(f"{name} must be a path, not {brief(value)}")
    return Path(os.path.expanduser(value))
