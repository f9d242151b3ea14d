"""`parse`: checks the options, and chooses the backend and the recipe."""

import contextlib
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from fastdeploy_vl.checkpoint.files import read_text
from fastdeploy_vl.checkpoint.source import open_checkpoint
from fastdeploy_vl.core.errors import CheckpointError, InputError
from fastdeploy_vl.core.runtime import import_paddle
from fastdeploy_vl.core.validation import boolean, brief, user_path, whole_number
from fastdeploy_vl.documents.backends import Backend, Embedded, Server
from fastdeploy_vl.documents.batch import Batch, Settings
from fastdeploy_vl.documents.document import ParsedDocument
from fastdeploy_vl.documents.sources import find_files, page_ranges
from fastdeploy_vl.documents.storage import is_our_output, locked
from fastdeploy_vl.models.recipe import Choices, Recipe
from fastdeploy_vl.models.registry import FAMILIES, RECIPES, recipe_of, served_recipe

if TYPE_CHECKING:
    from fastdeploy_vl.predictor import Predictor

Location: TypeAlias = str | os.PathLike[str]


def parse(
    model: "Location | Predictor",
    files: Location | Iterable[Location],
    output: Location,
    *,
    pages: str | Iterable[int] | None = None,
    server: str | None = None,
    api_key: str | None = None,
    lora: Location | None = None,
    revision: str | None = None,
    family: str | None = None,
    task: str | None = None,
    prompt: str | None = None,
    prompt_file: Location | None = None,
    layout_model: Location | None = None,
    check: bool = True,
    password: str | None = None,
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
    engine = None if named is not None else getattr(model, "engine", None)
    if named is None and (server is not None or engine is None):
        raise InputError(f"model must be a name, or without a server a Predictor, not {brief(model)}")
    predictor_options = {**(predictor_options or {}), **({} if revision is None else {"revision": revision})}
    if predictor_options and (server is not None or named is None):
        raise InputError(f"{', '.join(predictor_options)}: only for a model that parse itself loads")
    if not isinstance(mm_processor_kwargs, Mapping | None):
        raise InputError(f"mm_processor_kwargs must be a dict, not {brief(mm_processor_kwargs)}")
    if not isinstance(lora, str | os.PathLike | None) or lora == "":
        raise InputError(f"lora must be an adapter's name or folder, not {brief(lora)}")
    adapter = None if lora is None else os.fspath(lora)
    if adapter:
        predictor_options.setdefault("lora_modules", {adapter: adapter})
    _check_choice("family", family, list(RECIPES))
    if not isinstance(password, str | None):
        raise InputError("the password must be text")
    folder, paths, ranges = user_path("output", output), _paths(files), page_ranges(pages)
    batch_size = whole_number("batch_size", batch_size, 1, 1024)
    dpi = None if dpi is None else whole_number("dpi", dpi, 1, 2400)
    max_tokens = None if max_tokens is None else whole_number("max_tokens", max_tokens, 1)
    options, check = dict(mm_processor_kwargs or {}), boolean("check", check)

    if server is not None:
        kind, files_at = served_recipe(str(named)), Path(os.path.expanduser(str(named)))
    else:
        import_paddle()
        checkpoint = (
            engine.checkpoint
            if engine
            else open_checkpoint(
                str(named), FAMILIES, weights=False, revision=predictor_options.get("revision")
            )
        )
        kind, files_at = recipe_of(checkpoint), checkpoint.folder
    kind = RECIPES[family] if family else kind
    if not kind.tasks and (task is not None or layout_model is not None):
        raise InputError(f"the family {kind.name} has no tasks and no layout model; is --family needed?")
    _check_choice("task", task, kind.tasks)
    detector = None if layout_model is None else str(user_path("layout_model", layout_model))
    prompt = _given_prompt(prompt, prompt_file, kind)
    recipe = kind.chosen(Choices(named or "", task, prompt, options, detector, server is not None, files_at))
    dpi = dpi or recipe.dpi

    with locked(folder), contextlib.ExitStack() as stack:
        backend: Backend
        if server is not None:
            backend = remote = stack.enter_context(Server(server, adapter or str(named), api_key, max_tokens))
            resolved = None
            if adapter:
                remote.check_listed()
        else:
            from fastdeploy_vl.engine.engine import Engine, EngineOptions

            tuning = EngineOptions(**predictor_options)
            engine = engine or stack.enter_context(contextlib.closing(Engine(str(named), tuning)))
            backend, resolved = (
                Embedded(engine, max_tokens, adapter),
                engine.image_options.overridden(options),
            )
        described = {"model": named, "family": recipe.name, "dpi": dpi} | (
            {"lora": adapter} if adapter else {}
        )
        settings = Settings(
            folder, ranges, dpi, draw, headers_footers, batch_size, described, max_tokens, check, password
        )
        return Batch(backend, recipe.fitted(resolved), settings).run(find_files(paths, is_our_output))


def _given_prompt(prompt: str | None, file: Location | None, recipe: type[Recipe]) -> str | None:
    if file is not None:
        if prompt is not None:
            raise InputError("give a prompt or a prompt file, not both")
        try:
            text = read_text(user_path("prompt_file", file))
        except CheckpointError as error:
            raise InputError(str(error)) from None
        prompt = recipe.prompt_in(text.replace("\r\n", "\n").replace("\r", "\n"))
    if prompt is not None and not (isinstance(prompt, str) and prompt.strip()):
        raise InputError(f"the prompt must be text, not {brief(prompt)}")
    return prompt


def _check_choice(name: str, value: str | None, choices: Sequence[str]) -> None:
    if value is not None and value not in choices:
        raise InputError(f"{name} must be one of {', '.join(choices)}, not {brief(value)}")


def _paths(files: Location | Iterable[Location]) -> list[Path]:
    listed = [files] if isinstance(files, str | os.PathLike) or not isinstance(files, Iterable) else files
    return [user_path("each file", file) for file in listed]
